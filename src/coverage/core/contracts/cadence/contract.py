"""The `cadence` contract: each subject must report once in every slot."""

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....columnar.hash_grouping import HashGroups
from ....columnar.sorting import sort_by_columns
from ....policy import Policy
from ....policy.contracts import Cadence, FieldRequirement
from ....timestamps import MIN_TIMESTAMP, ceil_to_tick
from ...accumulators import COUNTERS, AccumulatorSchema
from ...entries import NAMESPACE_COLUMNS, SCOPE_COLUMNS, Role, decode_group_key, has_role
from ...state.keyed_state import KeyedState
from ...statistics import Statistic
from ...step import Shard, Step
from ...windows import TumblingWindows
from .. import out_of_range_scopes
from ..base import Contract, get_entry_columns, join_version_columns
from ..interfaces import ContractInput, FrameWithFindings, RowCheck
from ..out_of_range_scopes import AFTER_END_CAUSE, MARKER_ROLES, UNLISTED_CAUSE
from ..roster_validity import get_max_expected_duration, get_validity_checks
from ..unlisted_subjects import find_unlisted_events, report_unlisted_subjects
from .declared_roster import CadenceRoster
from .jitter import JitterSlotAssigner
from .learned_roster import learn_expected_ranges
from .slot_counter import SlotCounter
from .slots import SlotGrid, get_slot_timestamp

_MAX_SCOPES_PER_STEP = 150_000


class CadenceContract(Contract[Cadence]):
    """Counts the filled slots of each subject in each window. The roster is declared in a file, or learned.

    An `EXPECTED_RANGE` entry expects the slots from `low` up to `high`. Its `edition` is the roster's version, and the
    ranges of one version never overlap. The contract's own measures are:

        expected_slots         the slots in expected ranges
        resolved_slots         those of them that have a reading or are optional
        missing_fingerprint    changes whenever the set of missing slots does
        readings_fingerprint   changes whenever the set of readings behind the statistics does
    """

    scope_control_roles = (Role.EXPECTED_RANGE, Role.RETRACTION, *MARKER_ROLES)
    has_roster = True
    matches_waivers_by_group = True

    def __init__(self, policy: Policy, rules: Cadence) -> None:
        super().__init__(policy, rules)
        self._windows = TumblingWindows(rules.window, rules.timezone or policy.timezone)
        self._slots = SlotGrid(self._windows)
        self._cached_roster: CadenceRoster | None = None
        self._stable_delay = rules.jitter + rules.watermark_delay + rules.allowed_lateness
        """The microseconds from a window's end until it is stable."""
        anchor_retention = self._windows.length + self._stable_delay
        self._slot_assigner = JitterSlotAssigner(self._windows, rules.jitter, anchor_retention, policy.has_retractions)
        self.has_only_derived_entries = rules.jitter > 0
        self._has_learned_roster = rules.expected is None and rules.every is not None
        value_paths = dict.fromkeys(rules.values or ())
        self._statistics = tuple(Statistic(f"value{index}", path) for index, path in enumerate(value_paths))
        self.columns = dict.fromkeys(("edition", "every", "low", "high", "placed_at"), pl.Int64())
        self.columns |= {statistic.name: pl.Float64() for statistic in self._statistics}
        self.trigger_measures = ("observed", "missing_fingerprint", "readings_fingerprint", "waived")
        sums = (*COUNTERS, *self.trigger_measures, "known_by_deadline", "expected_slots", "resolved_slots")
        self.accumulator_schema = AccumulatorSchema(sums=sums, statistics=self._statistics)

    # InputValidator

    def get_population_fields(self) -> list[FieldRequirement]:
        """Return the columns of a roster file."""
        return [
            FieldRequirement("subject", (), required=True),
            FieldRequirement("every", (), "duration"),
            *(FieldRequirement(name, (), "time") for name in ("valid_from", "valid_to")),
            *(FieldRequirement(name, ()) for name in NAMESPACE_COLUMNS),
        ]

    def get_population_checks(self, population: pl.DataFrame) -> list[RowCheck]:
        """Return the checks of the slot length and the validity range of each row of `population`."""
        every = get_column_or_null(population, "every", pl.Int64)
        slot_lengths = population.select(every.drop_nulls().unique()).to_series()
        invalid_lengths = [length for length in slot_lengths if not self.rules.divides_window(length)]
        subject = self.get_group_key(population, col("subject"))
        first_every = every.first().over(subject) if "every" in population else every
        return [
            (every.is_in(invalid_lengths), f'its `every` does not divide the window of "{self.rules.window}"'),
            (every <= 2 * self.rules.jitter, "its `every` is not more than twice the contract's `jitter`"),
            (every.ne_missing(first_every), "an earlier row gives this subject another `every`"),
            *get_validity_checks(population, subject),
        ]

    # StepSizeHints

    def get_max_step_span(self, subject_count: int) -> int | None:
        """Return the span, in microseconds, in which at most `_MAX_SCOPES_PER_STEP` scopes open; None if none do."""
        if self._has_learned_roster:
            roster_size = subject_count
        else:
            roster_size = 0 if self.population is None else self.population.height
        if not roster_size:
            return None
        return self._windows.length * self.get_windows_per_step(_MAX_SCOPES_PER_STEP, roster_size)

    def get_last_window_boundary(self, tick: int) -> int:
        """Return the latest tick at or before `tick` that equals a window's end plus `jitter`."""
        jitter = ceil_to_tick(self.rules.jitter)
        return self._windows.get_bounds(tick - jitter)[0] + jitter

    def get_expected_duration(self, gap_start: int, gap_end: int) -> int:
        """Return the most microseconds between `gap_start` and `gap_end` in which a subject is expected to report."""
        if self._has_learned_roster:
            return min(gap_end - gap_start, self.rules.forget_after)
        return get_max_expected_duration(self.population, gap_start, gap_end)

    # KeySelector

    def get_record_shard_key(self, records: pl.DataFrame) -> pl.Expr:
        """Return the subject of each of `records`."""
        return get_column_or_null(records, "subject")

    def get_entry_shard_key(self) -> pl.Expr:
        """Return the subject of an entry."""
        return self.get_subject()

    def get_state_shard_key(self) -> pl.Expr:
        """Return the subject of a row of keyed state, which is the last part of its `key`."""
        return decode_group_key("key")[-1]

    def get_index_key(self) -> pl.Expr:
        """Return the window's start as a string."""
        return col("window").cast(pl.String)

    def get_subject(self) -> pl.Expr:
        """Return an entry's group, which is its subject."""
        return decode_group_key()[-1]

    # EntryMapper

    def has_due_timers(self, step: Step, keyed_state: KeyedState) -> bool:
        """Return whether a timer of the learned roster fires in `step`, or a window of the declared roster opens."""
        if self._has_learned_roster:
            return not step.is_seal and keyed_state.has_due_timers(step)
        if self.population is None or step.opens <= step.opened:
            return False
        next_window = self._windows.get_bounds(step.opened)[1]
        return step.opens >= next_window

    def map_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return an entry for each of `records`; with `jitter` none, since a slot then depends on earlier readings."""
        return pl.DataFrame() if self.rules.jitter else self._map_readings(records)

    def _map_readings(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return an entry with the statistics' values for each of `records`, in the window of its `occurred_at`."""
        values = (
            self.get_field(records, f"value:{statistic.label}", pl.Float64).alias(statistic.name)
            for statistic in self._statistics
        )
        return records.select(
            self.get_group_key(records, col("subject")),
            *get_entry_columns(records),
            *values,
            window=self._windows.get_start(col("occurred_at")),
        )

    def derive_stateful_entries(
        self, contract_input: ContractInput, shard: Shard, keyed_state: KeyedState
    ) -> FrameWithFindings:
        """Return the step's `EXPECTED_RANGE` and marker entries, and finding items for unlisted or forgotten subjects.

        With `jitter`, the result also has the step's readings, each assigned to a slot. Updates `keyed_state`.
        """
        step, records = contract_input.step, contract_input.records
        readings, assigned_readings = contract_input.entries, None
        if not self.rules.jitter:
            readings = out_of_range_scopes.add_outlier_flags(readings, records)
        elif records.height:
            readings = out_of_range_scopes.add_outlier_flags(self._map_readings(records), records)
            assigned_readings = self._assign_slots(step, readings, keyed_state)
        inliers, outlier_markers = out_of_range_scopes.split_outliers(
            readings if assigned_readings is None else assigned_readings
        )
        entries = [assigned_readings, outlier_markers, self._build_before_start_markers(step, inliers)]
        if self._has_learned_roster:
            learned = self._learn_expected_ranges(step, readings, keyed_state)
            return FrameWithFindings(concat_frames([*entries, learned.frame]), learned.finding_items)
        if (roster := self._get_roster()) is None:
            return FrameWithFindings(concat_frames(entries))
        previous = contract_input.previous_population
        previous_roster = None if previous is None or previous.is_empty() else self._build_roster(previous)
        unlisted = find_unlisted_events(inliers, roster.validity_ranges, self._windows, self.rules.jitter)
        return FrameWithFindings(
            concat_frames([*entries, roster.build_expected_ranges(step, inliers, previous_roster, shard)]),
            [report_unlisted_subjects(step, unlisted, self.get_subject(), roster.population, keyed_state)],
        )

    def derive_after_migration(self, step: Step, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return the `BEFORE_START` entries of `scopes`, which earlier rules versions did not derive."""
        return self._build_before_start_markers(step, scopes.with_columns(known_at=pl.lit(step.first_tick, pl.Int64)))

    def _build_before_start_markers(self, step: Step, entries: pl.DataFrame) -> pl.DataFrame:
        """Return a `BEFORE_START` entry for each scope of `entries` whose window ended before the history's start."""
        before_start = entries.filter(entries["window"] < self._windows.get_bounds(step.start)[0])
        return out_of_range_scopes.build_markers(before_start, Role.BEFORE_START)

    def _learn_expected_ranges(self, step: Step, readings: pl.DataFrame, keyed_state: KeyedState) -> FrameWithFindings:
        """Return the `EXPECTED_RANGE` entries that the learned roster adds in `step`, once it has seen `readings`."""
        is_outlier = get_column_or_null(readings, "is_outlier", pl.Boolean).fill_null(False)
        events = readings.lazy().filter(has_role(Role.EVENT) & ~is_outlier)
        event_times = events.select("series", "window", "known_at", "occurred_at").collect()
        learned = learn_expected_ranges(step, event_times, keyed_state, self._windows, self.rules.forget_after)
        time_ranges = learned.frame.with_columns(every=pl.lit(self.rules.every, pl.Int64), edition=0)
        slot_ranges = self._slots.build_expected_ranges(time_ranges, self._slots.get_first_slot_at_or_after)
        return FrameWithFindings(slot_ranges.filter(col("low") < col("high")), learned.finding_items)

    def _get_roster(self) -> CadenceRoster | None:
        """Return the declared roster of the current `population`, or None if there is none."""
        if self.population is None:
            return None
        if self._cached_roster is None or self._cached_roster.population is not self.population:
            self._cached_roster = self._build_roster(self.population)
        return self._cached_roster

    def _build_roster(self, population: pl.DataFrame) -> CadenceRoster:
        """Return a `CadenceRoster` built from the roster rows `population`."""
        group_key = self.get_group_key(population, col("subject"))
        return CadenceRoster(population, self.population_version, group_key, self.rules.every, self._windows)

    def _assign_slots(self, step: Step, readings: pl.DataFrame, keyed_state: KeyedState) -> pl.DataFrame:
        """Return `readings` in the windows of their slots under `jitter`, and the roster's `OPTIONAL_SLOT` entries."""
        roster = self._get_roster()
        if roster is not None and roster.has_own_rates:
            rates = roster.get_rates(readings)
        else:
            rates = pl.repeat(self.rules.every, readings.height, dtype=pl.Int64, eager=True).to_frame("every")
        if "is_outlier" in readings:  # it would become its subject's latest reading, and the anchor of all others
            rates = rates.with_columns(pl.when(~readings["is_outlier"].fill_null(False)).then("every"))
        readings = readings.hstack(self._slot_assigner.assign_slots(step, readings, rates, keyed_state))
        readings = readings.with_columns(window=self._windows.get_start(get_slot_timestamp()))
        return readings if roster is None else concat_frames([readings, roster.build_optional_slots(step, readings)])

    # ScopeAggregator

    def get_aggregation_key(self, entries: pl.DataFrame) -> pl.Expr:
        """Return a key that is equal for all entries of one slot, or the entry's `record` if there are no slots.

        The key is the index, within the window, of a time span whose length is a multiple of each slot length of the
        subject.
        """
        span = pl.lit(self.rules.every, pl.Int64)
        if (roster := self._get_roster()) is not None and roster.has_own_rates:
            spans = roster.aggregation_spans
            span = col("series").replace_strict(spans["series"], spans["every"], default=span, return_dtype=pl.Int64)
        return pl.coalesce(self._windows.get_elapsed_time(get_slot_timestamp(), span) // span, "record")

    def may_have_stored_entries(self, clock: int) -> pl.Expr:
        """Return a predicate for the scopes that are stable by the tick `clock`, and so may have left the cache.

        An uncached scope for which it is true may have stored entries to restore. Any other uncached scope is new.
        """
        return ceil_to_tick(self._windows.get_end(col("window")) + self._stable_delay) <= clock

    def compute_scope_versions(self, scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
        """Return a version of each of `scopes` as it opens, at each new roster version, and at each retraction.

        A retraction needs a new accumulator, since a reading cannot be subtracted from the statistics.
        """
        initial_versions = scopes.select(
            "scope", since="opened_at", edition=pl.lit(0, pl.Int64), every=pl.lit(None, pl.Int64)
        )
        retractions = control_entries.filter(has_role(Role.RETRACTION)).select("scope", since="known_at")
        versions = concat_frames([initial_versions, _list_roster_versions(control_entries), retractions])
        versions = sort_by_columns(versions, "scope", "since")
        # A retraction's row takes its roster version from the row before it.
        source_rows = versions.select(pl.when(col("edition").is_not_null()).then(pl.row_index()).forward_fill())
        versions = versions.with_columns(
            versions["edition", "every"][source_rows.to_series()],
            window_start=scopes["window"].gather(versions["scope"]),
        )
        roster_denominator = pl.when(col("every").is_not_null()).then(pl.lit("declared")).otherwise(pl.lit("none"))
        versions = out_of_range_scopes.apply_markers(versions, control_entries).with_columns(
            col("every").fill_null(pl.lit(self.rules.every, pl.Int64)),
            deadline=self._windows.get_end(col("window_start")) + self.rules.jitter,
            denominator=pl.when(out_of_range_scopes.get_marker_cause().is_not_null())
            .then(pl.lit("none"))
            .otherwise(pl.lit("learned") if self._has_learned_roster else roster_denominator),
        )
        return out_of_range_scopes.apply_input_end(
            versions, scopes, self.input_end, self.get_first_window_after_input_end()
        )

    def get_first_window_after_input_end(self) -> int | None:
        """Return the start of the first window that ends after `input_end`, or None before the input has ended."""
        return None if self.input_end is None else self._windows.get_bounds(self.input_end.timestamp + 1)[0]

    def is_void(self) -> pl.Expr:
        """Return a predicate for the scopes that have no expected slot and no record once the input has ended."""
        return col("input_end").is_not_null() & (col("expected_slots") == 0) & out_of_range_scopes.has_no_records()

    def _create_slot_counter(self) -> SlotCounter:
        """Return a `SlotCounter` that uses the contract's current waivers and end of input."""
        return SlotCounter(self._slots, self.waivers, has_input_ended=self.input_end is not None)

    def compute_deltas(self, entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> FrameWithFindings:
        """Return the deltas of the readings and expected ranges in `entries`, and the `before_start` finding items."""
        deltas = self._create_slot_counter().compute_deltas(entries, versions, self._statistics)
        return FrameWithFindings(deltas, out_of_range_scopes.report_before_start(versions, after))

    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the expressions for a scope's result columns, by column name.

        `expected` counts the slots that are in an expected range or are filled, less the empty optional slots.
        `unknown_cause` says why a scope has no denominator.
        """
        slot_count = col("expected_slots") + col("observed") - col("resolved_slots")
        expected = pl.when(col("denominator") != "none").then(slot_count)
        causes = [
            out_of_range_scopes.get_marker_cause(),
            pl.when(col("input_end").is_not_null(), expected == 0).then(pl.lit(AFTER_END_CAUSE)),
        ]
        if self.rules.expected:
            # A roster row without `every` has a roster version, but no denominator.
            is_unlisted = (col("denominator") == "none") & ((col("edition") == 0) | col("every").is_not_null())
            causes.append(pl.when(is_unlisted).then(pl.lit(UNLISTED_CAUSE)))
        return {
            "expected": expected,
            "unknown_cause": pl.coalesce(causes),
            "observed_by_deadline": col("observed"),
            "unexpected": pl.lit(0, pl.Int64),
            "outcomes": pl.lit("{}"),
            "stages": pl.lit("{}"),
        }

    def format_summary(self) -> pl.Expr:
        """Return a text such as "14 of 15 slots filled", or "14 readings" where there are no slots."""
        reading_unit = pl.when(col("observed") == 1).then(pl.lit(" reading")).otherwise(pl.lit(" readings"))
        is_singular = pl.coalesce("expected", "observed") == 1
        slot_unit = pl.when(is_singular).then(pl.lit(" slot filled")).otherwise(pl.lit(" slots filled"))
        unit = pl.when(col("every").is_null()).then(reading_unit).otherwise(slot_unit)
        return pl.concat_str("observed", pl.format(" of {}", "expected"), unit, ignore_nulls=True)

    # ScopeInspector

    def get_min_event_time(self, window: int) -> int:
        """Return a lower bound on `occurred_at` for the readings of the window that starts at `window`.

        With `jitter` it is `MIN_TIMESTAMP`, because an earlier reading may be shifted into the window.
        """
        return MIN_TIMESTAMP if self.rules.jitter else window

    def list_missing_items(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return each range of consecutive empty slots of `versions` that the watermark has passed.

        Columns: version, subject, gap_start, gap_end, slots (the slot count).
        """
        delay = self.rules.watermark_delay + self.rules.jitter
        empty_ranges = self._create_slot_counter().list_empty_ranges(entries, versions, delay)
        return join_version_columns(empty_ranges, versions, *SCOPE_COLUMNS, "every").select(
            "version",
            subject=self.get_subject(),
            gap_start=self._slots.get_slot_start(col("low")),
            gap_end=self._slots.get_slot_start(col("low") + col("slots")),
            slots="slots",
        )


def _list_roster_versions(control_entries: pl.DataFrame) -> pl.DataFrame:
    """Return a row (scope, edition, since, every) for each roster version in each scope of `control_entries`."""
    ranges = control_entries["scope", "edition", "every", "known_at"].filter(col("edition") > 0)
    groups = HashGroups(ranges["scope"], ranges["edition"])
    first_known_at = -groups.compute_maxima(-ranges["known_at"], MIN_TIMESTAMP)
    every = pl.Series(groups.compute_maxima(ranges["every"], 0)).replace(0, None)
    roster_versions = ranges["scope", "edition"][groups.firsts].with_columns(since=first_known_at, every=every)
    return sort_by_columns(roster_versions, "scope", "edition")
