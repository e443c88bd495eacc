"""The `sequence` contract, which expects every number of a counter."""

from dataclasses import replace

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....columnar.hash_grouping import HashGroups
from ....columnar.scans import is_run_start
from ....policy import Policy
from ....policy.contracts.sequence import SEQUENCE_NUMBER_LIMIT, Sequence
from ....policy.types import SqlExpression
from ....timestamps import ceil_to_tick
from ...accumulators import COUNTERS, NEWEST, VERSION_TICK_COLUMNS, AccumulatorSchema, get_counter_deltas, is_known_by
from ...entries import SCOPE_COLUMNS, Role, compute_fingerprint, decode_group_key, has_role
from ...findings.items import build_finding_items
from ...records import is_type
from ...state.keyed_state import KeyedState
from ...step import Shard, Step
from ...windows import TumblingWindows
from ..base import Contract, get_entry_columns, join_version_columns
from ..interfaces import ContractInput, FrameWithFindings
from . import ambiguities
from .gap_detection import GapDetectionResult, detect_gaps
from .retraction import redetect_gaps
from .state import EVENT_COLUMNS, SequenceStateStore, StreamState


class SequenceContract(Contract[Sequence]):
    """Checks that every number of each subject's counter arrives, and counts the skipped numbers as missing.

    All entries come from `derive_stateful_entries`, because a number's meaning depends on earlier ones. An
    `EXPECTED_RANGE` entry expects the positions [`low`, `high`) of one `run`, and has the `occurred_at` of the event
    that revealed the gap.
    """

    has_only_derived_entries = True

    def __init__(self, policy: Policy, rules: Sequence) -> None:
        super().__init__(policy, rules)
        self._windows = TumblingWindows(rules.window, rules.timezone or policy.timezone)
        self._subject_slashes = _count_subject_slashes(policy)
        self._stable_delay = rules.watermark_delay + rules.allowed_lateness
        self.columns = {"subject": pl.String(), "sign": pl.Int8(), "is_tail": pl.Boolean()}
        self.columns |= dict.fromkeys(("run", "low", "high", "silent_since"), pl.Int64()) | ambiguities.AMBIGUITY_SCHEMA
        self.trigger_measures = ("observed", "observed_by_deadline", "absent", "waived")
        sums = (*COUNTERS, *self.trigger_measures, "known_by_deadline", "gap_size", "tails", "ambiguous")
        self.accumulator_schema = AccumulatorSchema(sums=sums, maxima=(*NEWEST, "gap_age"))

    def get_record_checks(self, records: pl.DataFrame) -> list[tuple[pl.Expr, str]]:
        """Return the checks that each of `records` has a subject, and a valid sequence number or declared bounds."""
        limit, is_declaration = self.rules.modulus or SEQUENCE_NUMBER_LIMIT, is_type(self.rules.get_declaring_types())
        sources = (input_.get_field_source("sequence") for input_ in self.policy.named_inputs.values())
        paths = dict.fromkeys(
            "its SQL" if isinstance(source, SqlExpression) else " + ".join(source) for source in sources
        )
        field_label = "sequence" if list(paths) == ["sequence"] else f"sequence ({' or '.join(paths)})"
        is_out_of_range = ~_parse_sequence_number(records).is_between(0, limit - 1).fill_null(False)
        first, last = self._get_declared_bounds(records)
        return [
            *super().get_record_checks(records),
            (~is_declaration & get_column_or_null(records, "sequence").is_null(), f"it has no {field_label}"),
            (~is_declaration & is_out_of_range, f"its {field_label} is no whole number from 0 to {limit - 1}"),
            (is_declaration & first.is_null() & last.is_null(), "a declaration needs `first` or `last`"),
            (~is_declaration & (first > last), "its `first` is greater than its `last`"),
        ]

    def _get_declared_bounds(self, records: pl.DataFrame) -> tuple[pl.Expr, pl.Expr]:
        """Return the `first` and `last` numbers that each of `records` declares, or nulls."""
        bounds = {
            requirement.name: self.get_field(records, requirement.name, pl.Int64)
            for requirement in self.rules.get_field_requirements()
        }
        return bounds.get("first", pl.lit(None, pl.Int64)), bounds.get("last", pl.lit(None, pl.Int64))

    def get_last_window_boundary(self, tick: int) -> int:
        """Return the start of the window that contains `tick`."""
        return self._windows.get_bounds(tick)[0]

    def get_record_shard_key(self, records: pl.DataFrame) -> pl.Expr:
        """Return the subject and session of each of `records`, as one string."""
        return _strip_group_suffix(_build_group(records, subject_slashes=0))

    def get_entry_shard_key(self) -> pl.Expr:
        """Return the subject and session of an entry, from its group key."""
        return _strip_group_suffix(decode_group_key()[-1])

    def get_state_shard_key(self) -> pl.Expr:
        """Return the subject and session of a row of keyed state, from its `key`."""
        return _strip_group_suffix(decode_group_key("key")[-1])

    def has_due_timers(self, step: Step, keyed_state: KeyedState) -> bool:
        """Return False: a sequence sets no timers in keyed state."""
        return False

    def map_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return an empty frame. Entries depend on earlier numbers, so `derive_stateful_entries` produces them."""
        return pl.DataFrame()

    def derive_stateful_entries(
        self, contract_input: ContractInput, shard: Shard, keyed_state: KeyedState
    ) -> FrameWithFindings:
        """Run gap detection on the step's records, and update each stream's state in `keyed_state`.

        Returns the event, duplicate, gap and ambiguity entries, and a `sequence_reset` finding item for each restart.
        """
        step, records = contract_input.step, contract_input.records
        first, last = self._get_declared_bounds(records)
        groups = HashGroups(
            records.select(self.get_group_key(records, _build_group(records, subject_slashes=0))).to_series()
        )
        stream_keys = self._build_stream_keys(records[groups.firsts])
        store = SequenceStateStore(step, keyed_state, stream_keys["key"], self.rules)
        rows = records.select(
            *get_entry_columns(records),
            stream=pl.Series(groups.numbers, dtype=pl.UInt32),
            number=pl.when(~is_type(self.rules.get_declaring_types())).then(_parse_sequence_number(records)),
            says_first=first,
            says_last=last,
        )
        result = self._detect_gaps(step, rows, store)
        pinned_series = store.pinned_series
        stream_keys = stream_keys.select(
            "subject", series=stream_keys["series"].scatter(pinned_series["stream"], pinned_series["series"])
        )
        repeats = rows.filter(~has_role(Role.EVENT), col("number").is_not_null()).drop("number", "^says_.*$")
        # An entry that cancels another is not attributed to a record.
        detected_entries = result.entries.with_columns(record=pl.when(col("sign") > 0).then("record"))
        entries = concat_frames([detected_entries, repeats.with_columns(sign=pl.lit(1, pl.Int8), dated="occurred_at")])
        entries, restarts = (
            rows.hstack(stream_keys[rows["stream"]]).with_columns(window=self._windows.get_start(col("dated")))
            for rows in (entries.sort("known_at", maintain_order=True), result.restarts)
        )
        entries = entries.with_columns(pl.coalesce("occurred_at", "dated"))
        message = pl.format(
            'The numbers of "{}" began again at {}, after {}. A new run starts.',
            decode_group_key()[-1],
            "number",
            "after",
        )
        return FrameWithFindings(entries, [build_finding_items(restarts, "sequence_reset", message)])

    def _build_stream_keys(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return each record's `key` in the keyed state, its `series`, and its `subject` if that is not its group."""
        group, subject = _build_group(records, self._subject_slashes), get_column_or_null(records, "subject")
        return records.select(
            key=self.get_group_key(records, _build_group(records, subject_slashes=0)),
            series=self.get_group_key(records, group),
            subject=pl.when(group != subject).then(subject),
        )

    def _detect_gaps(self, step: Step, rows: pl.DataFrame, store: SequenceStateStore) -> GapDetectionResult:
        """Load the streams of `rows` from `store`, apply their events and retractions, and save them."""
        events = rows.filter(has_role(Role.EVENT))["stream", *EVENT_COLUMNS]
        retractions = rows.filter(has_role(Role.RETRACTION))
        if retractions.height:
            is_immediate = col("arrived_at") == col("known_at")
            events = events.join(retractions.filter(is_immediate), on="record", how="anti", maintain_order="left")
            retractions = retractions.filter(~is_immediate)
        retracted_streams = retractions["stream"].unique()
        parts = self._detect_gaps_by_part(step, events, retractions, store.load_streams(events, retracted_streams))
        if streams_requiring_pages := parts[0].streams_requiring_pages:
            complete_streams = pl.concat([retracted_streams, pl.Series(streams_requiring_pages, dtype=pl.UInt32)])
            parts = self._detect_gaps_by_part(step, events, retractions, store.load_streams(events, complete_streams))
        streams = StreamState.concat_states(part.streams for part in parts)
        store.save_streams(streams, cold_before=step.until - self._stable_delay - self._windows.length)
        return GapDetectionResult(
            concat_frames(part.entries for part in parts), concat_frames(part.restarts for part in parts), streams
        )

    def _detect_gaps_by_part(
        self, step: Step, events: pl.DataFrame, retractions: pl.DataFrame, streams: StreamState
    ) -> list[GapDetectionResult]:
        """Run gap detection on `events`, separately for the streams without and with `retractions`.

        Returns the result for the former, followed by that for the latter if there are any. Streams with retractions
        are recomputed from their event log in `streams`.
        """
        if self.policy.has_retractions:
            streams = replace(streams, log=concat_frames([streams.log, events]))
        if retractions.is_empty():
            return [detect_gaps(events, streams, self.rules)]
        retracted_streams = retractions["stream"].unique()
        others = events.filter(~col("stream").is_in(retracted_streams.implode()))
        return [
            detect_gaps(others, streams.filter_streams(retracted_streams, exclude=True), self.rules),
            redetect_gaps(streams.filter_streams(retracted_streams).log, retractions, step.after, self.rules),
        ]

    def get_aggregation_key(self, entries: pl.DataFrame) -> pl.Expr:
        """Return an entry's `record`, or else its `known_at`. Entries are independent, so any key is valid."""
        return pl.coalesce("record", "known_at")

    def is_scope_control(self) -> pl.Expr:
        """Return true for an ambiguity entry, which every update of its scope reads, and for a timer (no role)."""
        return has_role(Role.AMBIGUITY).fill_null(True)

    def get_index_key(self) -> pl.Expr:
        """Return the window's start as a string."""
        return col("window").cast(pl.String)

    def may_have_stored_entries(self, clock: int) -> pl.Expr:
        """Return a predicate for the scopes that are stable by the tick `clock`, and so may have left the cache.

        An uncached scope for which it is true may have stored entries to restore. Any other uncached scope is new.
        """
        return ceil_to_tick(self._windows.get_end(col("window")) + self._stable_delay) <= clock

    def compute_scope_versions(self, scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
        """Return one version for each of `scopes`, with its window's end as the deadline and a learned denominator."""
        return scopes.select(
            "scope",
            since="opened_at",
            window_start="window",
            deadline=self._windows.get_end(col("window")),
            denominator=pl.lit("learned"),
        )

    def compute_deltas(self, entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> FrameWithFindings:
        """Return the change that each of `entries` makes to the counts of observed, missing and waived numbers.

        Also returns the `sequence_ambiguous` finding items of the ticks later than `after`.
        """
        sign, is_event, size = col("sign").cast(pl.Int64), has_role(Role.EVENT), col("high") - col("low")
        on_time = col("occurred_at") <= col("deadline")
        counter_deltas = get_counter_deltas(on_time)
        # `redetect_gaps` has already cancelled the entries of a retracted event.
        counter_deltas |= {name: sign * is_event * counter_deltas[name] for name in ("events", "late")}
        counter_deltas["duplicates"] *= sign
        low, high = (col(name) % self.rules.modulus if self.rules.modulus else col(name) for name in ("low", "high"))
        joined = join_version_columns(entries, versions, "deadline", "first_due").with_columns(
            self._is_waived(entries, versions)
        )
        deltas = joined.select(
            *VERSION_TICK_COLUMNS,
            **counter_deltas,
            observed=sign * is_event,
            observed_by_deadline=sign * (is_event & on_time),
            known_by_deadline=sign * (is_event & on_time & is_known_by(col("deadline"))),
            gap_size=sign * size,
            waived=sign * size * col("is_waived"),
            absent=sign * (compute_fingerprint(high) - compute_fingerprint(low)) * ~col("is_waived"),
            gap_age=col("deadline") - col("silent_since"),
            tails=sign * col("is_tail"),
            ambiguous=sign * col("ambiguous_count"),
        )
        return FrameWithFindings(deltas, [ambiguities.build_ambiguity_findings(entries, versions, after)])

    def _is_waived(self, version_entries: pl.DataFrame, versions: pl.DataFrame) -> pl.Series:
        """Return whether each of `version_entries` is a waived `EXPECTED_RANGE`.

        A waiver may name a subject in all of its sessions, or one session by its group.
        """
        waived = pl.repeat(False, version_entries.height, eager=True).alias("is_waived")
        if not self.waivers:
            return waived
        expected_ranges = version_entries.with_row_index().filter(has_role(Role.EXPECTED_RANGE))
        expected_ranges = join_version_columns(expected_ranges, versions, "series")
        expected_ranges = expected_ranges.select(
            "index", "version", "occurred_at", decode_group_key()[-1], owner=self.get_subject()
        )
        matches_subject = col("subject").is_null() | (col("subject") == col("owner")) | (col("subject") == col("group"))
        pairs = expected_ranges.join(self.waivers.list_active_waivers(versions), on="version")
        return waived.scatter(
            pairs.filter(matches_subject, col("occurred_at").is_between("low", "high", "left"))["index"], True
        )

    def overlaps_source_gap(self) -> pl.Expr:
        """Return a predicate for the scopes whose missing numbers may have been lost in a source gap.

        In addition to the base class's test, it checks the time from the last number received before a skipped range,
        which may precede the window.
        """
        sent_from, latest_arrival = col("deadline") - col("gap_age"), pl.min_horizontal("tick", "first_due")
        overlaps_earlier_gap = pl.any_horizontal(
            False, *((sent_from <= high) & (low <= latest_arrival) for low, high in self.gaps)
        )
        return super().overlaps_source_gap() | (overlaps_earlier_gap & (col("gap_size") > 0))

    def _is_tail_known(self) -> pl.Expr:
        """Return a predicate for the scopes that contain the end of a run whose `last` number is declared."""
        return col("tails") > 0

    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the expressions for a scope's result columns. `expected` counts observed and skipped numbers."""
        return {
            "expected": col("observed") + col("gap_size"),
            "unknown_cause": pl.when(col("ambiguous") > 0).then(pl.lit(ambiguities.UNKNOWN_CAUSE)),
            "denominator": pl.when(self._is_tail_known()).then(pl.lit("declared")).otherwise("denominator"),
            "unexpected": pl.lit(0, pl.Int64),
            "outcomes": pl.lit("{}"),
            "stages": pl.lit("{}"),
        }

    def format_summary(self) -> pl.Expr:
        """Return a text such as "98 of 100 numbers seen", with a note if the counter's last number is not declared."""
        tail = pl.when(~self._is_tail_known()).then(pl.lit(" (the tail is unknown)"))
        parts = (col("observed"), pl.format(" of {}", "expected"), pl.lit(" numbers seen"), tail)
        return pl.concat_str(parts, ignore_nulls=True)

    def list_missing_items(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the missing ranges of numbers. A range that crosses the counter's wraparound is split there."""
        expected_ranges = entries.filter(~self._is_waived(entries, versions), has_role(Role.EXPECTED_RANGE))
        ends = pl.concat(
            expected_ranges.select("version", "run", "subject", low=end, depth=sign * col("sign").cast(pl.Int64))
            for end, sign in (("low", 1), ("high", -1))
        )
        edges = ends.group_by("version", "run", "low").agg(col("subject").max(), col("depth").sum())
        edges = edges.sort("version", "run", "low").with_columns(is_missing=col("depth").cum_sum() > 0)
        gaps = edges.filter(is_run_start("is_missing")).with_columns(high=col("low").shift(-1)).filter("is_missing")
        if modulus := self.rules.modulus:
            cycles = pl.int_ranges(col("low") // modulus, (col("high") - 1) // modulus + 1)
            gaps = gaps.with_columns(cycle=cycles).explode("cycle")
            gaps = gaps.with_columns((col("low", "high") - col("cycle") * modulus).clip(0, modulus))
        return join_version_columns(gaps, versions, *SCOPE_COLUMNS).select(
            "version",
            subject=self.get_subject(),
            first_number="low",
            last_number=col("high") - 1,
            slots=col("high") - col("low"),
        )

    def get_subject(self) -> pl.Expr:
        """Return an entry's subject, which is stored only where it differs from the group."""
        return pl.coalesce("subject", decode_group_key()[-1])


def _build_group(records: pl.DataFrame, subject_slashes: int) -> pl.Expr:
    """Return the group name of each of `records`: "subject/session", or the subject alone if there is no session.

    Slashes in the session are percent-encoded. A subject without a session that has more than `subject_slashes` slashes
    gets a trailing "/", so that it cannot equal another subject's group name.
    """
    subject = get_column_or_null(records, "subject")
    session = get_column_or_null(records, "session").str.replace_many(["%", "/"], ["%25", "%2F"])
    empty_session = pl.when(subject.str.count_matches("/", literal=True) > subject_slashes).then(pl.lit(""))
    return pl.concat_str(subject, pl.coalesce(session, empty_session), separator="/", ignore_nulls=True)


def _strip_group_suffix(group: pl.Expr) -> pl.Expr:
    """Return `group` without trailing slashes, which is equal for a stream's key and the group of its scopes."""
    return group.str.strip_chars_end("/")


def _count_subject_slashes(policy: Policy) -> int:
    """Return the number of slashes that every subject has because each input joins it from a list of paths."""
    sources = (input_.get_field_source("subject") for input_ in policy.named_inputs.values())
    return min(0 if isinstance(source, SqlExpression) else len(source) - 1 for source in sources)


def _parse_sequence_number(records: pl.DataFrame) -> pl.Expr:
    """Return `sequence` as an integer, or null. Accepts "7.0", which a table with a float column writes for 7."""
    return get_column_or_null(records, "sequence").str.strip_chars().str.strip_suffix(".0").cast(pl.Int64, strict=False)
