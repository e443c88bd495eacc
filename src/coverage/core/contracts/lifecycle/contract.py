"""The `lifecycle` contract: each start event must get a terminal outcome."""

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....columnar.hash_grouping import HashGroups
from ....columnar.scans import is_run_start
from ....policy import Policy
from ....policy.contracts.lifecycle import MISMATCHED, Lifecycle
from ....timestamps import MAX_TIMESTAMP, ceil_to_tick
from ...accumulators import COUNTERS, NEWEST, POSTPONED, VERSION_TICK_COLUMNS, AccumulatorSchema, get_counter_deltas
from ...entries import (
    NAMESPACE_COLUMNS,
    Role,
    build_role_column,
    compute_fingerprint,
    decode_group_key,
    get_event_weight,
    has_role,
)
from ...records import DECIMAL, is_type
from ...scopes import conform_to_schema
from ...state.keyed_state import KeyedState
from ...step import Shard, Step
from ...windows import TumblingWindows
from ..base import Contract, get_entry_columns, join_version_columns
from ..interfaces import ContractInput, FrameWithFindings, RowCheck
from ..outcomes import OutcomeMapping
from ..waiver_matching import is_waived
from .cohort_assignment import assign_cohorts
from .findings import report_overdue_runs, report_unmatched_events
from .recurring_subjects import RunAssigner
from .subject_state import compute_run_states, find_deciding_ties, parse_amount


class LifecycleContract(Contract[Lifecycle]):
    """Checks that each run (a subject's start event and the events that follow it) reaches a terminal outcome.

    A scope counts the runs that start in one window. Its deadline is the window's end, or the latest deadline of its
    runs if that is later. An entry's `run` numbers the runs of its subject within the scope, and is null for the first.
    With `group_by`, `start_series` keeps a start's own group key, in case it later opens a run.
    """

    has_only_derived_entries = True
    has_event_denominator = True
    correction_prefix = "Corrected with new data"

    def __init__(self, policy: Policy, rules: Lifecycle) -> None:
        super().__init__(policy, rules)
        self._windows = TumblingWindows(rules.window, rules.timezone or policy.timezone)
        self._outcome_mapping = OutcomeMapping(rules.outcomes | ({MISMATCHED: []} if rules.match else {}), rules.stages)
        self.columns = OutcomeMapping.COLUMNS | {"starts": pl.Boolean(), "deadline": pl.Int64(), "run": pl.UInt32()}
        self.columns |= {"start_series": pl.String()} if rules.group_by else {}
        self.columns |= {"amount": DECIMAL} if rules.match else {}
        common_measures = ("observed", "observed_by_deadline", "unexpected", "missing_fingerprint", "waived")
        self.trigger_measures = (*common_measures, *self._outcome_mapping.measures)
        sums = (*COUNTERS, *self.trigger_measures, "known_by_deadline", "started_runs", "redispatches")
        self.accumulator_schema = AccumulatorSchema(sums, (*NEWEST, POSTPONED))

    # InputValidator

    def get_record_checks(self, records: pl.DataFrame) -> list[RowCheck]:
        """Return the default checks of `records`. With `match`, also require a value on events of the first outcome."""
        checks = super().get_record_checks(records)
        if self.rules.match:
            outcome, types = next(iter(self.rules.outcomes.items()))
            has_no_value = is_type(types) & self.get_field(records, "end_value", DECIMAL).is_null()
            checks.append((has_no_value, f'it has no value for `match` to add up, which the outcome "{outcome}" needs'))
        return checks

    # KeySelector

    def get_record_shard_key(self, records: pl.DataFrame) -> pl.Expr:
        """Return the tenant and environment of `records`, since any two of their subjects may share a scope."""
        return pl.concat_str(get_column_or_null(records, name).fill_null("") for name in NAMESPACE_COLUMNS)

    def get_entry_shard_key(self) -> pl.Expr:
        """Return the tenant and environment of an entry."""
        return pl.concat_str(decode_group_key()[:-1])

    def get_state_shard_key(self) -> pl.Expr:
        """Return the tenant and environment of a row of keyed state."""
        return pl.concat_str(decode_group_key("key")[:-1])

    def get_index_key(self) -> pl.Expr:
        """Return the window's start as a string."""
        return col("window").cast(pl.String)

    def get_subject(self) -> pl.Expr:
        """Return an entry's `subject` column."""
        return col("subject")

    # EntryMapper

    def has_due_timers(self, step: Step, keyed_state: KeyedState) -> bool:
        """Return whether an event that has no start may time out in `step`."""
        return keyed_state.has_due_timers(step)

    def map_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return an empty frame. Entries depend on earlier events, so `derive_stateful_entries` produces them."""
        return pl.DataFrame()

    def derive_stateful_entries(
        self, contract_input: ContractInput, shard: Shard, keyed_state: KeyedState
    ) -> FrameWithFindings:
        """Return the entries of the step's records, and of buffered events, in the cohorts of their starts."""
        records = contract_input.records
        if records.height:
            events = conform_to_schema(self, self._map_events(records))
            subject_keys = records.select(self.get_group_key(records, col("subject"))).to_series()
        else:
            events = conform_to_schema(self, records)
            subject_keys = events["series"]
        run_assigner = RunAssigner(
            self._windows,
            redispatch_grace=self.rules.get_redispatch_grace(),
            amount_tolerance=parse_amount(self.rules.match.tolerance) if self.rules.match else 0,
            cohort_index=keyed_state.cohort_index,
            read_subject_entries=contract_input.read_subject_entries,
        )
        keyed_events = events.with_columns(key=subject_keys)
        return assign_cohorts(contract_input.step, keyed_events, keyed_state, self.rules.allowed_lateness, run_assigner)

    def _map_events(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return an entry for each of `records`, in the scope that it would open if it were a start."""
        rules, is_start = self.rules, is_type(self.rules.starts)
        deadlines = [self.get_field(records, "deadline", pl.Int64)] if rules.deadline else []
        if rules.within is not None:
            deadlines.append(col("occurred_at") + rules.within)
        amounts = [self.get_field(records, name, DECIMAL) for name in ("value", "end_value") if rules.match]
        events = records.select(
            self.get_group_key(records, self.get_field(records, "group") if rules.group_by else pl.lit("")),
            *get_entry_columns(records),
            *self._outcome_mapping.get_entry_columns(records),
            starts=is_start,
            window=self._windows.get_start(col("occurred_at")),
            deadline=pl.when(is_start).then(pl.coalesce(deadlines)),
            amount=pl.coalesce(*amounts, None),
        )
        if rules.group_by:
            events = events.with_columns(start_series=pl.when("starts").then("series"))
        # Ids are needed only to decide between different outcomes.
        return events if len(rules.outcomes) > 1 else events.drop("id", "cause")

    # ScopeAggregator

    def get_aggregation_key(self, entries: pl.DataFrame) -> pl.Expr:
        """Return the subject, whose events together determine the states of its runs."""
        return col("subject")

    def may_have_stored_entries(self, clock: int) -> pl.Expr:
        """Return a predicate for the scopes that can be stable by the tick `clock`, and so may have left the cache.

        An uncached scope for which it is true may have stored entries to restore. Any other uncached scope is new.
        """
        stable_delay = self.rules.watermark_delay + self.rules.allowed_lateness
        return ceil_to_tick(self._windows.get_end(col("window")) + stable_delay) <= clock

    def compute_scope_versions(self, scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
        """Return one version for each of `scopes`, whose deadline is its window's end."""
        return scopes.select(
            "scope",
            since="opened_at",
            window_start="window",
            deadline=self._windows.get_end(col("window")),
            denominator=pl.lit("declared"),
        )

    def compute_deltas(self, entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> FrameWithFindings:
        """Return the deltas of `entries`, and finding items for overdue runs, unmatched events and tied outcomes."""
        entries, runs = _group_runs(entries)
        events = self._select_events(entries, runs)
        run_states = self._compute_run_states(events, versions)
        state_deltas = join_version_columns(self._compute_state_deltas(run_states), versions, "since")
        state_deltas = state_deltas.with_columns(tick=pl.max_horizontal("tick", "since")).drop("since")
        finding_items = [
            report_overdue_runs(self.rules, run_states, versions, self.gaps, after),
            report_unmatched_events(self.rules, entries, versions, after),
        ]
        if len(self.rules.outcomes) > 1 and (ties := find_deciding_ties(events, run_states)) is not None:
            finding_items.append(self._outcome_mapping.report_ties(ties, versions, after))
        counter_deltas = _compute_counter_deltas(entries, runs, versions)
        return FrameWithFindings(concat_frames([counter_deltas, state_deltas]), finding_items)

    def _select_events(self, entries: pl.DataFrame, runs: HashGroups) -> pl.DataFrame:
        """Return the events and retractions of `entries`, ordered by `key_index`, which numbers their `runs`."""
        rows = entries.select(
            "version",
            "role",
            "record",
            "occurred_at",
            *(name for name in self.columns if name not in ("run", "start_series")),
            tick="known_at",
            arrived_at=pl.coalesce("arrived_at", "known_at"),
            weight=get_event_weight(),
            key_index=runs.numbers,
        )
        has_weight = rows["weight"].to_numpy()[runs.order] != 0
        events: pl.DataFrame = rows[runs.order[has_weight]]
        return events

    def _compute_run_states(self, events: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the state of each run of `events` over time, with `is_waived` from the waivers active in `versions`.

        The states include the ticks before their scope version began, so that a waiver changes no deadline or timer.
        """
        tolerance = self.rules.match.tolerance if self.rules.match else None
        run_states = compute_run_states(events, self._outcome_mapping, tolerance)
        if not self.waivers:
            return run_states.with_columns(is_waived=False)
        active_waivers, started_at = self.waivers.list_active_waivers(versions), col("started_at")
        return run_states.with_columns(is_waived=is_waived(run_states, active_waivers, started_at, started_at))

    def _compute_state_deltas(self, run_states: pl.DataFrame) -> pl.DataFrame:
        """Convert `run_states` to deltas of the accumulator's measures, by scope version and tick.

        Each state yields its difference from the previous state of the same start. Where that start stops applying (it
        is retracted, or an earlier start arrives), a further row subtracts the last state.
        """
        one, ended = pl.repeat(1, pl.len(), dtype=pl.Int8), col("ended").cast(pl.Int8)
        measures = {
            "started_runs": one,
            "unexpected": -one,
            "observed": ended,
            "observed_by_deadline": col("ended_by_deadline").cast(pl.Int8),
            "known_by_deadline": col("ended_known_by_deadline").cast(pl.Int8),
            "redispatches": col("start_count") - 1,
            "missing_fingerprint": compute_fingerprint(col("subject")) * (~col("ended") & ~col("is_waived")),
            "waived": (1 - ended) * col("is_waived"),
            **self._outcome_mapping.get_outcome_deltas(ended),
            **{name: col(name).cast(pl.Int8) for name in self._outcome_mapping.get_stage_filters()},
        }
        values = run_states.select(*VERSION_TICK_COLUMNS, "until", "start_interval", "deadline", **measures)
        values = values.with_columns(is_first=is_run_start("start_interval"))
        differences = (col(name) - pl.when("is_first").then(0).otherwise(col(name).shift()) for name in measures)
        postponed_deadline = pl.when("is_first").then("deadline").alias(POSTPONED)
        is_last = col("is_first").shift(-1, fill_value=True)
        reversals = values.filter(is_last, col("until") < MAX_TIMESTAMP).select(
            "version", -col(*measures), tick="until"
        )
        return concat_frames([values.select(*VERSION_TICK_COLUMNS, *differences, postponed_deadline), reversals])

    def get_min_observed_at(self, is_gap_before_start: bool) -> pl.Expr:
        """Return the earliest `observed_at` that a record of each scope could have, for the source gap check.

        It is `window_start` for records before the history's start (`is_gap_before_start`). For lost records it is
        `allowed_lateness` earlier, because an end event may arrive before its start.
        """
        return col("window_start") - (0 if is_gap_before_start else self.rules.allowed_lateness)

    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the expressions for a scope's result columns: expected, unknown_cause, outcomes and stages.

        `expected` is the count of started runs. If that is 0, `unknown_cause` is "no start".
        """
        cause = pl.when(col("started_runs") == 0).then(pl.lit("no start"))
        return {"expected": col("started_runs"), "unknown_cause": cause, **self._outcome_mapping.extract_output()}

    def format_summary(self) -> pl.Expr:
        """Return the outcome counts as text, followed by the count of redispatches if there are any."""
        count = col("redispatches")
        unit = pl.when(count > 1).then(pl.lit("redispatches")).otherwise(pl.lit("redispatch"))
        suffix = pl.when(count > 0).then(pl.format(", {} {}", count, unit))
        return pl.concat_str(self._outcome_mapping.format_summary(), suffix, ignore_nulls=True)

    # ScopeInspector

    def list_missing_items(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the runs that have neither an outcome nor a waiver, with their `deadline` and count of `events`."""
        run_states = self._compute_run_states(self._select_events(*_group_runs(entries)), versions)
        is_current = col("until") > MAX_TIMESTAMP
        missing = run_states.filter(is_current, ~col("ended"), ~col("is_waived")).sort("version", "deadline", "subject")
        return missing.select("version", "subject", "deadline", events=col("other_event_count").cast(pl.Int64))


def _group_runs(entries: pl.DataFrame) -> tuple[pl.DataFrame, HashGroups]:
    """Return `entries` and their grouping by scope version, subject and run.

    Each `REASSIGNMENT` entry is converted to a `RETRACTION` with `is_reassigned` set, since it removes its event from a
    run.
    """
    is_reassigned = has_role(Role.REASSIGNMENT)
    role = pl.when(is_reassigned).then(build_role_column(Role.RETRACTION)).otherwise("role")
    entries = entries.with_columns(role=role, is_reassigned=is_reassigned)
    return entries, HashGroups(entries["version"], entries["subject"], entries["run"])


def _compute_counter_deltas(entries: pl.DataFrame, runs: HashGroups, versions: pl.DataFrame) -> pl.DataFrame:
    """Return the deltas of `COUNTERS` and `unexpected` for `entries` and `runs`, as `_group_runs` returns them.

    Each run that has an event adds 1 to `unexpected`, which its state subtracts for as long as it has a start.
    """
    presence_deltas = runs.compute_presence_deltas(entries.select(get_event_weight()).to_series().to_numpy())
    counter_deltas = get_counter_deltas(col("occurred_at") <= col("deadline"))
    counter_deltas["retracted"] &= ~col("is_reassigned")
    rows = join_version_columns(entries.drop("deadline"), versions, "deadline", "first_due")
    return rows.select(*VERSION_TICK_COLUMNS, unexpected=presence_deltas, **counter_deltas)
