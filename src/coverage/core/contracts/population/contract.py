"""The `population` contract on batches: each subject of a declared set must reach a terminal outcome."""

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ....columnar.hash_grouping import HashGroups
from ....columnar.scans import compute_running_sum, is_run_start
from ....policy import Policy
from ....policy.contracts import FieldRequirement, Population
from ....timestamps import DAY, MIN_TIMESTAMP
from ...accumulators import COUNTERS, VERSION_TICK_COLUMNS, AccumulatorSchema, get_counter_deltas, is_known_by
from ...entries import SCOPE_COLUMNS, Role, compute_fingerprint, get_event_weight, has_role
from ...findings.items import build_finding_items
from ...records import is_type
from ...state.keyed_state import KeyedState
from ...step import Shard, Step
from ..base import Contract, get_entry_columns, join_version_columns
from ..interfaces import ContractInput, FrameWithFindings, RowCheck
from ..outcomes import OutcomeMapping, find_ties, resolve_conflicting_outcomes
from ..waiver_matching import is_waived
from .batch_assignment import assign_batches_by_subject
from .declarations import (
    DECLARATION_COLUMNS,
    build_amendment_entries,
    build_declaration_entries,
    compute_batch_versions,
    get_batch_name,
    get_declaration_checks,
)

_MAX_EVENT_LEAD_MICROSECONDS = DAY
"""How long before the first record of a batch a lost record is still assumed to have been one of its events."""


class PopulationContract(Contract[Population]):
    """Counts the outcomes of batches, which events or a population file declare.

    Its own measures are `subjects`, the count of subjects that have an event, and `missing_fingerprint`, which changes
    whenever the set of missing subjects does.
    """

    scope_control_roles: tuple[Role, ...] = (Role.DECLARATION, Role.DECLARATION_RETRACTION)

    def __init__(self, policy: Policy, rules: Population) -> None:
        super().__init__(policy, rules)
        self._outcome_mapping = OutcomeMapping(rules.outcomes, rules.stages)
        self.columns = OutcomeMapping.COLUMNS | DECLARATION_COLUMNS
        common_measures = ("observed", "observed_by_deadline", "unexpected", "missing_fingerprint", "waived")
        self.trigger_measures = (*common_measures, *self._outcome_mapping.measures)
        sums = (*COUNTERS, *self.trigger_measures, "subjects", "known_by_deadline")
        self.accumulator_schema = AccumulatorSchema(sums=sums)

    # InputValidator

    def get_record_checks(self, records: pl.DataFrame) -> list[RowCheck]:
        """Return the default checks for the events among `records`, and the declaration checks for the others."""
        is_declaration = self._is_declaration()
        checks = [(~is_declaration & is_invalid, reason) for is_invalid, reason in super().get_record_checks(records)]
        if self.rules.declared_by:
            subjects = self.get_field(records, "subjects", pl.List(pl.String))
            count = self.get_field(records, "count", pl.Int64)
            for is_invalid, reason in get_declaration_checks(self.rules, subjects, count):
                checks.append((is_declaration & is_invalid, reason))
        return checks

    def get_population_fields(self) -> list[FieldRequirement]:
        """Return the field requirements for the columns of a population file that lists batches."""
        return [
            FieldRequirement("subject", (), required=True),
            FieldRequirement("group", (), required=self.rules.group_by is not None),
            FieldRequirement("deadline", (), "time", required=True),
            FieldRequirement("tenant", ()),
            FieldRequirement("environment", ()),
        ]

    def get_population_checks(self, population: pl.DataFrame) -> list[RowCheck]:
        """Return checks that `population` lists a subject once per batch, and without `group_by` once in all."""
        keyed = population.with_columns(
            self.get_group_key(population, col("subject")), get_column_or_null(population, "group")
        )
        subject_keys, batch_names = keyed["series"], keyed["group"]
        repeats_in_batch = pl.lit(HashGroups(subject_keys, batch_names).find_repeats())
        checks = [(repeats_in_batch, "an earlier row gives this subject another deadline")]
        if self.rules.group_by is None:
            reason = "this subject is in two groups, so the contract needs `group_by` to tell their events apart"
            checks.append((pl.lit(HashGroups(subject_keys).find_repeats()), reason))
        return checks

    # KeySelector

    def get_record_shard_key(self, records: pl.DataFrame) -> pl.Expr:
        """Return the batch name. Without `group_by` an event may belong to any batch, so the key is constant."""
        return self.get_field(records, "group") if self.rules.group_by else pl.lit(0)

    def get_entry_shard_key(self) -> pl.Expr:
        """Return the batch name, or a constant without `group_by`."""
        return get_batch_name(col("series")) if self.rules.group_by else pl.lit(0)

    def get_index_key(self) -> pl.Expr:
        """Return the group key, which identifies a batch."""
        return col("series")

    def get_subject(self) -> pl.Expr:
        """Return an entry's `subject` column."""
        return col("subject")

    # EntryMapper

    def has_due_timers(self, step: Step, keyed_state: KeyedState) -> bool:
        """Return whether an event that no batch lists may time out in `step`."""
        return self.rules.group_by is None and keyed_state.has_due_timers(step)

    def map_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return the entries of the declarations among `records`, and with `group_by` also those of the events."""
        declarations = self._map_declarations(records.filter(self._is_declaration()))
        events = self._map_events(records, self.get_field(records, "group")) if self.rules.group_by else None
        return concat_frames(_add_zero_window(entries) for entries in (declarations, events) if entries is not None)

    def derive_stateful_entries(
        self, contract_input: ContractInput, shard: Shard, keyed_state: KeyedState
    ) -> FrameWithFindings:
        """Return the entries of an amended population file, and without `group_by` the events in their batches."""
        step, amendments = contract_input.step, pl.DataFrame()
        if contract_input.previous_population is not None and self.population is not None:
            old_members = self._select_members(contract_input.previous_population)
            amendments = build_amendment_entries(old_members, self._select_members(self.population), step.first_tick)
            amendments = shard.filter_rows(amendments, self.get_entry_shard_key())
        assigned = FrameWithFindings(pl.DataFrame())
        if self.rules.group_by is None:
            assigned = assign_batches_by_subject(
                step,
                declarations=concat_frames([contract_input.entries, amendments]),
                events=self._map_events(contract_input.records, col("subject")),
                keyed_state=keyed_state,
                allowed_lateness=self.rules.allowed_lateness,
                single_batch=self._find_single_batch(),
                has_retractions=self.policy.has_retractions,
            )
        entries = _add_zero_window(concat_frames([amendments, assigned.frame]))
        return FrameWithFindings(entries, assigned.finding_items)

    def _is_declaration(self) -> pl.Expr:
        """Return a predicate for the records whose type is in `declared_by`."""
        return is_type(self.rules.get_declaring_types())

    def _map_events(self, records: pl.DataFrame, group: pl.Expr) -> pl.DataFrame | None:
        """Return an entry in `group` for each of `records` that is no declaration, or None if there is none."""
        if records.is_empty():
            return None
        entries = records.select(
            self.get_group_key(records, group),
            *get_entry_columns(records),
            *self._outcome_mapping.get_entry_columns(records),
        )
        events = drop_null_columns(entries).filter(~records.select(self._is_declaration()).to_series())
        return events if events.height else None

    def _map_declarations(self, records: pl.DataFrame) -> pl.DataFrame | None:
        """Return the declaration and member entries of the declaring `records`, or None if there are none."""
        if records.is_empty():
            return None
        default_batch_name = pl.coalesce(
            get_column_or_null(records, name).cast(pl.String) for name in ("correlation_id", "subject", "id", "digest")
        )
        batch_name = self.get_field(records, "group") if self.rules.group_by else default_batch_name
        declarations = records.select(
            self.get_group_key(records, batch_name),
            *get_entry_columns(records),
            deadline=self.get_field(records, "deadline", pl.Int64),
            subjects=self.get_field(records, "subjects", pl.List(pl.String)),
            count=self.get_field(records, "count", pl.Int64),
        )
        return build_declaration_entries(declarations)

    def _select_members(self, population: pl.DataFrame) -> pl.DataFrame:
        """Return the columns series, subject and deadline of the rows of a population file."""
        batch_name = get_column_or_null(population, "group").fill_null("")
        return population.select(self.get_group_key(population, batch_name), "subject", "deadline")

    def _find_single_batch(self) -> str | None:
        """Return the group key of the population file's batch if it has exactly one, and else None."""
        if self.population is None:
            return None
        group_keys = self._select_members(self.population)["series"].unique().to_list()
        return group_keys[0] if len(group_keys) == 1 else None

    # ScopeAggregator

    def get_aggregation_key(self, entries: pl.DataFrame) -> pl.Expr:
        """Return the subject, which counts once however many events it has."""
        return col("subject")

    def compute_scope_versions(self, scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
        """Return a version of each of `scopes` for each declaration among `control_entries` that takes effect."""
        return compute_batch_versions(scopes, control_entries)

    def compute_deltas(self, entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> FrameWithFindings:
        """Return the deltas of `entries`, and finding items for unexpected subjects and tied outcomes."""
        rows, subjects = self._group_entries_by_subject(entries, versions)
        deltas = self._add_subject_deltas(rows, subjects)
        deltas, conflicting = self._outcome_mapping.add_outcome_deltas(deltas, subjects)
        is_unlisted = ~col("is_member") | ~col("has_member_list")
        unlisted = deltas.filter(col("tick") > after, col("subjects") != 0, is_unlisted)
        unlisted_deltas = _add_within_count_flag(unlisted, versions) if unlisted.height else None
        delta_frames = [
            deltas.select(*VERSION_TICK_COLUMNS, *self.accumulator_schema.initial_values),
            resolve_conflicting_outcomes(conflicting.filter("is_member"), self._outcome_mapping),
            self._compute_count_only_waived_deltas(unlisted_deltas, versions) if self.waivers else None,
        ]
        finding_items = [] if unlisted_deltas is None else [_report_unexpected_subjects(unlisted_deltas)]
        # By `known_at`, so that a new scope version does not report an earlier tie again.
        if conflicting.height and (ties := find_ties(conflicting.with_columns(tick="known_at"))) is not None:
            finding_items.append(self._outcome_mapping.report_ties(ties, versions, after))
        return FrameWithFindings(concat_frames(delta_frames), finding_items)

    def _group_entries_by_subject(
        self, entries: pl.DataFrame, versions: pl.DataFrame
    ) -> tuple[pl.DataFrame, HashGroups]:
        """Return `entries` with the columns of their subject, and their grouping by scope version and subject.

        Added columns: key_index, weight, is_member, subject_deadline, is_waived, and is_member_entry (the entry lists
        its subject in the version's declaration).
        """
        subjects = HashGroups(entries["version"], entries["subject"])
        rows = entries.drop("count").rename({"deadline": "entry_deadline", "edition": "entry_declaration"})
        rows = join_version_columns(rows, versions, "edition", "deadline", "has_member_list", "first_due")
        is_member_entry = (has_role(Role.MEMBER) & (col("entry_declaration") == col("edition"))).fill_null(False)
        rows = rows.with_columns(is_member_entry=is_member_entry, key_index=subjects.numbers, weight=get_event_weight())
        member_deadlines = rows.select(pl.when("is_member_entry").then("entry_deadline")).to_series()
        subject_deadlines = pl.Series(subjects.compute_maxima(member_deadlines, MIN_TIMESTAMP)[subjects.numbers])
        is_listed = subject_deadlines > MIN_TIMESTAMP
        rows = rows.with_columns(
            is_member=is_listed | ~rows["has_member_list"],
            subject_deadline=pl.when(is_listed).then(subject_deadlines).otherwise("deadline"),
        )
        return rows.with_columns(is_waived=self._is_waived(rows, versions)), subjects

    def _is_waived(self, rows: pl.DataFrame, versions: pl.DataFrame) -> pl.Series | pl.Expr:
        """Return whether a waiver that is active in its scope version covers the subject of each of `rows`."""
        if not self.waivers:
            return pl.lit(False)
        subjects = join_version_columns(rows, versions, "window")
        return is_waived(subjects, self.waivers.list_active_waivers(versions), *self._get_required_waiver_span())

    def _get_required_waiver_span(self) -> tuple[pl.Expr, pl.Expr]:
        """Return the first and the last timestamp that a waiver must cover. For a batch both are `subject_deadline`."""
        return col("subject_deadline"), col("subject_deadline")

    def _add_subject_deltas(self, rows: pl.DataFrame, subjects: HashGroups) -> pl.DataFrame:
        """Return the `rows` of `_group_entries_by_subject` with the deltas of all measures but the outcomes."""
        is_member = col("is_member")
        is_observed = is_member & col("outcome").is_not_null()
        is_on_time = is_observed & (col("occurred_at") <= col("subject_deadline")).fill_null(False)
        # Each of these measures counts the subjects that have at least one event which passes its filter.
        filters = {
            "subjects": pl.lit(True),
            "observed": is_observed,
            "observed_by_deadline": is_on_time,
            "known_by_deadline": is_on_time & is_known_by(col("subject_deadline")),
            **{name: is_member & in_stage for name, in_stage in self._outcome_mapping.get_stage_filters().items()},
        }
        weights = rows.select(**{name: col("weight") * passes for name, passes in filters.items()})
        deltas = rows.with_columns(
            *(pl.Series(column.name, subjects.compute_presence_deltas(column.to_numpy())) for column in weights),
            **get_counter_deltas(col("occurred_at") <= col("deadline")),
        )
        expected_delta = pl.when("has_member_list").then(col("is_member_entry").cast(pl.Int8)).otherwise("subjects")
        missing_delta = expected_delta - col("observed")
        listed_missing_delta = missing_delta * (col("has_member_list") & ~col("is_waived"))
        return deltas.with_columns(
            unexpected=col("subjects") * ~is_member,
            waived=missing_delta * col("is_waived"),
            missing_fingerprint=compute_fingerprint(col("subject")) * listed_missing_delta,
        )

    def _compute_count_only_waived_deltas(
        self, unlisted_deltas: pl.DataFrame | None, versions: pl.DataFrame
    ) -> pl.DataFrame:
        """Return the `waived` deltas for the batches of `versions` that declare a count and no subject list.

        A waiver without a subject waives the whole count. Each subject in `unlisted_deltas` that is within the count is
        subtracted, because it has events and is counted individually.
        """
        count_only = versions.filter(col("count").is_not_null(), ~col("has_member_list"))
        count_only = count_only.with_columns(subject=pl.lit(None, pl.String))
        active_waivers = self.waivers.list_active_waivers(versions)
        waived_versions = count_only.filter(is_waived(count_only, active_waivers, col("deadline"), col("deadline")))
        increments = waived_versions.select("version", tick="since", waived="count")
        if unlisted_deltas is None:
            return increments
        named = unlisted_deltas.join(waived_versions, on="version", how="semi").filter("is_within_count")
        return concat_frames([increments, named.select(*VERSION_TICK_COLUMNS, waived=-col("subjects"))])

    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the expressions for a scope's result columns: expected, unknown_cause, outcomes and stages.

        `expected` is the declared count. `unknown_cause` is "count exceeded" if a batch without a subject list has more
        subjects with events than that.
        """
        is_count_exceeded = ~col("has_member_list") & (col("subjects") > col("count"))
        cause = pl.when(is_count_exceeded).then(pl.lit("count exceeded"))
        return {"expected": col("count"), "unknown_cause": cause, **self._outcome_mapping.extract_output()}

    def get_min_observed_at(self, is_gap_before_start: bool) -> pl.Expr:
        """Return the earliest `observed_at` that a record of each scope could have, for the source gap check.

        With a `window` it is the window's start. A batch's events may precede its declaration and its first record: by
        `allowed_lateness` for records before the history's start (`is_gap_before_start`), and by at least a day for
        lost records. For a batch from a file it is a day before the deadline if `is_gap_before_start`, and else
        `MIN_TIMESTAMP`.
        """
        if self.rules.window:
            return super().get_min_observed_at(is_gap_before_start)
        started_at = pl.when(col("window_start").is_not_null()).then(pl.min_horizontal("window_start", "opened_at"))
        if is_gap_before_start:
            return pl.coalesce(started_at - self.rules.allowed_lateness, col("deadline") - _MAX_EVENT_LEAD_MICROSECONDS)
        max_lead = max(self.rules.allowed_lateness, _MAX_EVENT_LEAD_MICROSECONDS)
        return (started_at - max_lead).fill_null(MIN_TIMESTAMP)

    def format_summary(self) -> pl.Expr:
        """Return the outcome counts as text."""
        return self._outcome_mapping.format_summary()

    # ScopeInspector

    def filter_unresolved_entries(self, entry_frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
        """Return `entry_frames` without the subjects that have an outcome and no retraction, which are nearly all."""
        if not entry_frames:
            return entry_frames
        key = [*SCOPE_COLUMNS, "subject"]
        entries = pl.concat(frame.lazy() for frame in entry_frames)
        retracted = entries.filter(has_role(Role.RETRACTION)).select(key)
        ended = entries.filter(has_role(Role.EVENT), col("outcome").is_not_null()).select(key)
        resolved = ended.join(retracted, on=key, how="anti")
        return [entries.join(resolved, on=key, how="anti", maintain_order="left").collect()]

    def list_missing_items(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the members of `versions` that have neither a terminal outcome nor a waiver.

        Columns: version, subject, deadline, events (a count). For a batch that declares only a count, the result has
        only the subjects that have an event.
        """
        rows, _ = self._group_entries_by_subject(entries, versions)
        members = (
            rows.filter("is_member", ~col("is_waived"))
            .group_by("version", "subject")
            .agg(
                is_listed=col("is_member_entry").any(),
                deadline=col("subject_deadline").max(),
                events=get_event_weight().sum(),
                terminal_events=(get_event_weight() * col("outcome").is_not_null()).sum(),
            )
        )
        missing = members.filter(col("is_listed") | (col("events") > 0), col("terminal_events") == 0)
        return missing.select("version", "subject", "deadline", "events").sort("version", "subject")


def _add_zero_window(entries: pl.DataFrame) -> pl.DataFrame:
    """Return `entries` with `window` = 0, the window of every batch."""
    return entries.with_columns(window=pl.lit(0, pl.Int64)) if entries.height else entries


def _add_within_count_flag(deltas: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
    """Return `deltas`, sorted, with the Boolean column `is_within_count`.

    It is True where the subject that a row adds or removes is within the `count` that its row of `versions` declares.
    """
    ordered = deltas.sort("version", "tick", "known_at", "record")
    initial_counts = versions.rename({"subjects": "initial_subjects"})
    ordered = join_version_columns(ordered, initial_counts, *SCOPE_COLUMNS, "count", "initial_subjects")
    subject_count = col("initial_subjects") + compute_running_sum(
        col("subjects").cast(pl.Int64), is_run_start("version")
    )
    is_removal = col("subjects") < 0
    return ordered.with_columns(is_within_count=subject_count + is_removal <= col("count"))


def _report_unexpected_subjects(deltas: pl.DataFrame) -> pl.DataFrame:
    """Return a finding item for each subject that `deltas` add and that is no member, or exceeds the declared count."""
    message = (
        pl.when("is_member")
        .then(pl.format("More subjects have events than the {} that were declared, so the count is in doubt.", "count"))
        .otherwise(pl.format('The subject "{}" is not in the declared population.', "subject"))
    )
    unexpected = deltas.filter(~col("is_member") | ~col("is_within_count"), col("subjects") > 0)
    return build_finding_items(unexpected, "unexpected_subject", message, known_at=col("tick"))
