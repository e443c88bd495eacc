"""The `population` contract with a `window`: a roster that is declared as a batch in every window."""

from dataclasses import replace
from datetime import date

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....policy import Policy
from ....policy.contracts import FieldRequirement, Population
from ....policy.contracts.population import WEEKDAYS
from ....timestamps import MIN_TIMESTAMP, SECOND, cast_to_datetime, ceil_to_tick
from ...entries import NAMESPACE_COLUMNS, SCOPE_COLUMNS, Role, build_role_column, decode_group_key, has_role
from ...state.keyed_state import KeyedState
from ...step import Shard, Step
from ...windows import TumblingWindows
from .. import out_of_range_scopes
from ..interfaces import ContractInput, FrameWithFindings, RowCheck
from ..out_of_range_scopes import AFTER_END_CAUSE, MARKER_ROLES, UNLISTED_CAUSE
from ..roster_validity import (
    expand_to_windows,
    find_changed_ranges,
    get_max_expected_duration,
    get_validity_checks,
    get_validity_ranges,
)
from ..unlisted_subjects import append_similar_subject_hints, find_unlisted_events, report_unlisted_subjects
from .contract import PopulationContract

_MAX_MEMBERS_PER_STEP = 500_000
_EVENT_DECLARED_SCHEMA: dict[str, pl.DataType] = {"window": pl.Int64()}
"""A row of a group's keyed state: a window that an event has declared."""


class RosterContract(PopulationContract):
    """A `population` contract that expects every subject of a roster to reach an outcome in every window.

    Each window is declared as a batch when the clock reaches it, from the window in which the history starts. An event
    may declare a window earlier. Keyed state then records that window, so that it is declared only once.
    """

    scope_control_roles = (*PopulationContract.scope_control_roles, *MARKER_ROLES)
    has_roster = True

    def __init__(self, policy: Policy, rules: Population) -> None:
        super().__init__(policy, rules)
        assert rules.window is not None
        self._timezone = rules.timezone or policy.timezone or "UTC"
        self._windows = TumblingWindows(rules.window, self._timezone)
        self._cached_ranges: tuple[pl.DataFrame, pl.DataFrame] | None = None
        """A population, and its validity ranges on this shard."""

    # InputValidator

    def get_population_fields(self) -> list[FieldRequirement]:
        """Return the columns of a roster file."""
        return [
            FieldRequirement("subject", (), required=True),
            *([FieldRequirement("group", (), required=True)] if self.rules.group_by else []),
            *(FieldRequirement(name, (), "time") for name in ("valid_from", "valid_to")),
            *(FieldRequirement(name, ()) for name in NAMESPACE_COLUMNS),
        ]

    def get_population_checks(self, population: pl.DataFrame) -> list[RowCheck]:
        """Return the checks of the validity ranges that `population` gives each subject in each group."""
        subject = pl.struct(self.get_group_key(population, col("subject")), get_column_or_null(population, "group"))
        return get_validity_checks(population, subject)

    # StepSizeHints

    def get_max_step_span(self, subject_count: int) -> int | None:
        """Return the span, in microseconds, whose windows have at most `_MAX_MEMBERS_PER_STEP` members together."""
        if self.population is None:
            return None
        return self._windows.length * self.get_windows_per_step(_MAX_MEMBERS_PER_STEP, self.population.height)

    def get_expected_duration(self, gap_start: int, gap_end: int) -> int:
        """Return the longest overlap, in microseconds, of a subject's validity with `gap_start` to `gap_end`."""
        return get_max_expected_duration(self.population, gap_start, gap_end)

    # KeySelector

    def get_state_shard_key(self) -> pl.Expr:
        """Return the group of a row of keyed state, or a constant without `group_by`."""
        return decode_group_key("key")[-1] if self.rules.group_by else pl.lit(0)

    def get_index_key(self) -> pl.Expr:
        """Return the window's start as a string."""
        return col("window").cast(pl.String)

    # EntryMapper

    def has_due_timers(self, step: Step, keyed_state: KeyedState) -> bool:
        """Return whether the clock declares a window in `step`."""
        low, high = self._get_clock_declared_range(step)
        return low < high

    def map_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return an entry for each of `records`, in the window of its `period` or else of its `occurred_at`."""
        group = self.get_field(records, "group") if self.rules.group_by else pl.lit("")
        timestamp = self.get_field(records, "period", pl.Int64) if self.rules.period else col("occurred_at")
        entries = concat_frames([self._map_events(records, group)])
        return entries.hstack(records.select(window=self._windows.get_start(timestamp)))

    def derive_stateful_entries(
        self, contract_input: ContractInput, shard: Shard, keyed_state: KeyedState
    ) -> FrameWithFindings:
        """Return the step's markers, declarations and members, and finding items for subjects not on the roster."""
        step = contract_input.step
        flagged = out_of_range_scopes.add_outlier_flags(contract_input.entries, contract_input.records)
        entries, outlier_markers = out_of_range_scopes.split_outliers(flagged)
        if self.population is None:
            return FrameWithFindings(outlier_markers)
        if self._cached_ranges is None or self._cached_ranges[0] is not self.population:
            self._cached_ranges = self.population, self._get_validity_ranges(self.population, shard)
        roster = self._cached_ranges[1]
        before_start_markers = self._build_before_start_markers(step, entries)
        declarations = self._declare_windows(replace(contract_input, entries=entries), roster, shard, keyed_state)
        # In a declared window, `compute_deltas` reports each subject that the declaration does not list.
        unlisted = find_unlisted_events(entries, roster, self._windows, margin=0)
        return FrameWithFindings(
            concat_frames([outlier_markers, before_start_markers, declarations]),
            [report_unlisted_subjects(step, unlisted, self.get_subject(), self.population, keyed_state)],
        )

    def _build_before_start_markers(self, step: Step, entries: pl.DataFrame) -> pl.DataFrame:
        """Return a `BEFORE_START` entry for each scope of `entries` whose deadline precedes the history's start."""
        before_start = entries.filter(entries["window"] < self._get_first_window(step))
        if before_start.height:
            before_start = before_start.filter(self._compute_deadlines(before_start["window"]) < step.start)
        return out_of_range_scopes.build_markers(before_start, Role.BEFORE_START)

    def _get_first_window(self, step: Step) -> int:
        """Return the start of the window in which the history of `step` starts."""
        return self._windows.get_bounds(step.start)[0]

    def _get_first_undeclared_window(self, step: Step, clock: int) -> int:
        """Return the start of the first window that the clock has not declared by the tick `clock`."""
        if clock < step.start:
            return self._get_first_window(step)
        if self.rules.period:
            return self._windows.get_bounds(clock)[0]
        return self._windows.get_bounds(max(clock - SECOND, step.start))[1]

    def _get_clock_declared_range(self, step: Step) -> tuple[int, int]:
        """Return the half-open range of the windows that the clock declares in `step`. It is empty for a seal."""
        low = self._get_first_undeclared_window(step, step.after)
        return low, low if step.is_seal else self._get_first_undeclared_window(step, step.until)

    def _get_declaration_tick(self, step: Step) -> pl.Expr:
        """Return the tick at which the clock declares a `window`: its first, or with a `period` its last.

        A `period` is often reported only after it has ended.
        """
        tick = self._windows.get_end(col("window")) if self.rules.period else col("window") + SECOND
        is_declared_at_start = (col("window") == self._get_first_window(step)) & (self.rules.period is None)
        return pl.when(is_declared_at_start).then(ceil_to_tick(step.start)).otherwise(tick)

    def _declare_windows(
        self, contract_input: ContractInput, roster: pl.DataFrame, shard: Shard, keyed_state: KeyedState
    ) -> pl.DataFrame:
        """Return the declarations and members of the windows that open, and of those that an amendment changes.

        `roster` has the validity ranges on `shard`.
        """
        step, previous_population = contract_input.step, contract_input.previous_population
        low, high = self._get_clock_declared_range(step)
        event_declared = self._find_event_declared_scopes(contract_input, keyed_state, low)
        if event_declared.is_empty() and low == high and previous_population is None:
            return pl.DataFrame()
        old_roster = roster.clear()
        if previous_population is not None:
            old_roster = self._get_validity_ranges(previous_population, shard)

        group_keys = pl.concat(rows["series"].unique() for rows in (roster, old_roster, event_declared))
        already_declared = _load_event_declared_scopes(step, keyed_state, group_keys)
        is_reached_by_clock = col("window").is_between(self._get_first_window(step), high, closed="left")
        retained = concat_frames([already_declared, event_declared.select(SCOPE_COLUMNS)]).filter(~is_reached_by_clock)
        state_rows = retained.select("window", key="series", wake=pl.lit(None, pl.Int64))
        changed_keys = pl.concat([already_declared["series"], retained["series"]])
        keyed_state.put_rows(step, state_rows, _EVENT_DECLARED_SCHEMA, changed_keys)

        clock_declared = self._list_scopes(roster, low, high).with_columns(known_at=self._get_declaration_tick(step))
        new_scopes = concat_frames([clock_declared, event_declared]).group_by(SCOPE_COLUMNS).agg(col("known_at").min())
        new_scopes = new_scopes.join(already_declared, on=SCOPE_COLUMNS, how="anti")
        entries = [self._build_declarations(new_scopes, roster, include_empty=False)]
        if previous_population is not None and previous_population.height:
            amended_scopes = self._find_amended_scopes(step, old_roster, roster, already_declared, low)
            entries.append(self._build_declarations(amended_scopes, roster, include_empty=True))
        return concat_frames(entries)

    def _find_event_declared_scopes(
        self, contract_input: ContractInput, keyed_state: KeyedState, first_undeclared: int
    ) -> pl.DataFrame:
        """Return the scopes (series, window, known_at) that have an event in this step and are not yet declared.

        A scope qualifies if its window has begun and starts at or after `first_undeclared`, or precedes the history's
        first window but has its deadline at or after the history's start.
        """
        step = contract_input.step
        events = contract_input.entries.select(*SCOPE_COLUMNS, "known_at", "role").filter(has_role(Role.EVENT))
        is_before_start = col("window") < self._get_first_window(step)
        is_undeclared = is_before_start | col("window").is_between(first_undeclared, col("known_at"))
        scopes = events.filter(is_undeclared).group_by(SCOPE_COLUMNS).agg(col("known_at").min())
        if scopes.is_empty():
            return scopes
        scopes = scopes.filter(self._compute_deadlines(scopes["window"]) >= step.start)
        already_declared = _load_event_declared_scopes(step, keyed_state, scopes["series"])
        return scopes.join(already_declared, on=SCOPE_COLUMNS, how="anti")

    def _find_amended_scopes(
        self,
        step: Step,
        old_roster: pl.DataFrame,
        new_roster: pl.DataFrame,
        event_declared: pl.DataFrame,
        first_undeclared: int,
    ) -> pl.DataFrame:
        """Return the declared scopes (series, window, known_at) whose members differ between the two rosters.

        The declared scopes are those of the windows before `first_undeclared`, and those in `event_declared`.
        """
        changed_rows = concat_frames([old_roster, new_roster]).unique(keep="none")
        changed_ranges = find_changed_ranges(old_roster, new_roster)
        changed_windows = expand_to_windows(
            changed_ranges, self._windows, self._get_first_window(step), first_undeclared
        )
        candidates = concat_frames([changed_windows.select(SCOPE_COLUMNS), event_declared]).unique()
        changed_members = self._list_members(candidates, changed_rows).unique(keep="none")
        return changed_members.select(SCOPE_COLUMNS).unique().with_columns(known_at=pl.lit(step.first_tick, pl.Int64))

    def _get_validity_ranges(self, population: pl.DataFrame, shard: Shard) -> pl.DataFrame:
        """Return the validity ranges (series, subject, low, high) of the rows of `population` on `shard`."""
        group = col("group") if self.rules.group_by else pl.lit("")
        ranges = get_validity_ranges(population, self.get_group_key(population, group))
        return shard.filter_rows(ranges, self.get_entry_shard_key())

    def _list_scopes(self, roster: pl.DataFrame, range_start: int, range_end: int) -> pl.DataFrame:
        """Return (series, window) for each group of `roster` in each window from `range_start` up to `range_end`."""
        windows = self._windows.expand_ranges(pl.DataFrame({"low": [range_start], "high": [range_end]})).select(
            "window"
        )
        return roster.select(col("series").unique()).join(windows, how="cross")

    def _list_members(self, scopes: pl.DataFrame, roster: pl.DataFrame) -> pl.DataFrame:
        """Return a row for each pair of one of `scopes` and a subject of `roster` that is valid for its whole window.

        Scopes on a day that `days` excludes get no rows.
        """
        expected_scopes = scopes.filter(self._is_expected_day()).with_columns(end=self._windows.get_end(col("window")))
        pairs = expected_scopes.join(roster, on="series")
        return pairs.filter(col("low") <= col("window"), col("end") <= col("high")).drop("low", "high", "end")

    def _is_expected_day(self) -> pl.Expr:
        """Return whether a `window` starts on one of the weekdays in `days`, and on none of its holidays."""
        if (days := self.rules.days) is None:
            return pl.lit(True)
        local_date = cast_to_datetime(col("window")).dt.convert_time_zone(self._timezone).dt.date()
        holidays = pl.Series([date.fromisoformat(holiday) for holiday in days.holidays], dtype=pl.Date)
        iso_weekdays = [WEEKDAYS.index(name) + 1 for name in days.weekdays]
        return local_date.dt.weekday().is_in(iso_weekdays) & ~local_date.is_in(holidays.implode())

    def _build_declarations(self, scopes: pl.DataFrame, roster: pl.DataFrame, include_empty: bool) -> pl.DataFrame:
        """Return a `DECLARATION` entry for each of `scopes`, and a `MEMBER` entry for each of its subjects in `roster`.

        A scope without members is omitted unless `include_empty` is true.
        """
        scopes = scopes.with_columns(
            deadline=self._compute_deadlines(scopes["window"]), edition=pl.lit(self.population_version, pl.Int64)
        )
        members = self._list_members(scopes, roster)
        member_counts = members.group_by(SCOPE_COLUMNS).agg(count=pl.len().cast(pl.Int64))
        declarations = scopes.join(member_counts, on=SCOPE_COLUMNS, how="left" if include_empty else "inner")
        declarations = declarations.with_columns(
            build_role_column(Role.DECLARATION), col("count").fill_null(0), by_list=True
        )
        return concat_frames([declarations, members.with_columns(build_role_column(Role.MEMBER))])

    def _compute_deadlines(self, window_starts: pl.Series) -> pl.Series:
        """Return the end of each window plus `due`.

        For a window longer than an hour `due` is local time, so "6h" after a day is 06:00 also across a DST change.
        """
        ends = window_starts.to_frame("window").select(window=self._windows.get_end(col("window")))
        return ends.select(
            self._windows.add_elapsed_time(pl.lit(self.rules.due), pl.lit(self._windows.length))
        ).to_series()

    # ScopeAggregator

    def may_have_stored_entries(self, clock: int) -> pl.Expr:
        """Return a predicate for the scopes whose window has ended by the tick `clock`, and so may have left the cache.

        An uncached scope for which it is true may have stored entries to restore. Any other uncached scope is new.
        """
        return self._windows.get_end(col("window")) <= clock

    def compute_scope_versions(self, scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
        """Return the batch versions of `scopes`, with the deadline of their window even where nothing is declared."""
        versions = super().compute_scope_versions(scopes, control_entries.filter(~has_role(*MARKER_ROLES)))
        window_starts = scopes["window"].gather(versions["scope"])
        versions = versions.with_columns(window_start=window_starts, deadline=self._compute_deadlines(window_starts))
        versions = out_of_range_scopes.apply_markers(versions, control_entries)
        first_truncated = self.get_first_window_after_input_end()
        versions = out_of_range_scopes.apply_input_end(versions, scopes, self.input_end, first_truncated)
        is_within_input = col("input_end").is_null()
        return versions.with_columns(
            pl.when(is_within_input).then(col("edition", "count")),
            col("has_member_list") & is_within_input,
            pl.when(is_within_input).then("denominator").otherwise(pl.lit("none")),
        )

    def get_first_window_after_input_end(self) -> int | None:
        """Return the start of the first window that begins after `input_end`, or None before the input has ended."""
        return None if self.input_end is None else self._windows.get_bounds(self.input_end.timestamp)[1]

    def is_void(self) -> pl.Expr:
        """Return whether a scope begins after the input's end and has no record."""
        return col("input_end").is_not_null() & out_of_range_scopes.has_no_records()

    def compute_deltas(self, entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> FrameWithFindings:
        """Return the deltas and finding items that `PopulationContract` computes from the non-marker `entries`.

        Each `unexpected_subject` message also names a similar roster row, if any, and `before_start` items are added.
        """
        deltas = super().compute_deltas(entries.filter(~has_role(*MARKER_ROLES)), versions, after)
        finding_items = deltas.finding_items
        if self.population is not None:
            finding_items = [append_similar_subject_hints(items, self.population) for items in finding_items]
        before_start_items = out_of_range_scopes.report_before_start(versions, after)
        return FrameWithFindings(deltas.frame, [*finding_items, *before_start_items])

    def _get_required_waiver_span(self) -> tuple[pl.Expr, pl.Expr]:
        """Return the first and the last timestamp of a `window`, since a waiver must cover all of it."""
        return col("window"), self._windows.get_end(col("window")) - 1

    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the result columns of `PopulationContract`, with the `unknown_cause` of a roster's window.

        The cause is set if the window precedes the history, has only outliers, follows the input's end, or is
        undeclared.
        """
        cause = pl.coalesce(
            out_of_range_scopes.get_marker_cause(),
            pl.when(col("input_end").is_not_null()).then(pl.lit(AFTER_END_CAUSE)),
            pl.when(col("count").is_null()).then(pl.lit(UNLISTED_CAUSE)),
        )
        return super().extract_output() | {"unknown_cause": cause}

    # ScopeInspector

    def get_min_event_time(self, window: int) -> int:
        """Return a lower bound on `occurred_at` for the events of the window that starts at `window`.

        With a `period` it is `MIN_TIMESTAMP`, because that field selects the window regardless of `occurred_at`.
        """
        return MIN_TIMESTAMP if self.rules.period else window


def _load_event_declared_scopes(step: Step, keyed_state: KeyedState, group_keys: pl.Series) -> pl.DataFrame:
    """Return the scopes (series, window) of `group_keys` that `keyed_state` records as declared by an event."""
    return keyed_state.get_rows(step, group_keys, _EVENT_DECLARED_SCHEMA).rename({"key": "series"})


def create_population_contract(policy: Policy, rules: Population) -> PopulationContract:
    """Return a `RosterContract` if `rules` has a `window`, and else a contract on batches."""
    return RosterContract(policy, rules) if rules.window else PopulationContract(policy, rules)
