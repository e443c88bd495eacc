"""Trigger evaluation for all contract kinds: turns accumulators into revisions, by the table in docs/concepts.md.

The frames of this module:

    scopes      scope (the row index), series, window, and `SCOPE_STATE_SCHEMA` at the step's start
    versions    scope versions: version (the row index), scope, the ticks [since, until), first_due, stable_due, the
                contract's columns, and the measures at the step's start
    values      accumulator values: a version's columns and measures at a `tick`, and its scope's state after that tick
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from polars import col

from ..columnar.frames import concat_frames, drop_columns, get_column_or_null
from ..columnar.scans import compute_running_sum, is_run_start
from ..columnar.sorting import sort_by_columns
from ..timestamps import MAX_TIMESTAMP, SECOND, ceil_to_tick, format_duration
from .accumulators import POSTPONED, VERSION_TICK_COLUMNS
from .contracts.base import join_version_columns
from .contracts.interfaces import ScopeAggregator
from .entries import SCOPE_COLUMNS, Role, has_role
from .findings.items import build_empty_finding_items, build_finding_items
from .source_gaps import find_next_gap_tick

SCOPE_STATE_SCHEMA = {
    "revision": pl.Int64(),
    "corrections": pl.Int64(),
    "stable": pl.Boolean(),
    "trigger_hash": pl.UInt64(),  # of the deadline, `expected` and the trigger measures; a change is a correction
    "opened_at": pl.Int64(),
    # The current values in the ledger: those of the latest revision, or of the open accumulator.
    "shown_status": pl.String(),
    "shown_expected": pl.Int64(),
    "shown_observed": pl.Int64(),
    "shown_waived": pl.Int64(),
    "shown_deadline": pl.Int64(),
    "wake": pl.Int64(),  # the tick of the scope's next timer
}


@dataclass(frozen=True)
class RevisionResult:
    """The output of `compute_revisions`: the new revisions, each scope's latest state, finding items and timers."""

    revisions: pl.DataFrame
    """The accumulator values that are published, with `status` and `after_stable`."""
    latest: pl.DataFrame
    """Each scope's last accumulator value."""
    finding_items: list[pl.DataFrame]
    key_timers: pl.DataFrame
    """The finding items that are dated after the step. Each sets a timer for its subject."""


def compute_scope_versions(
    contract: ScopeAggregator, scopes: pl.DataFrame, entries: pl.DataFrame, after: int
) -> pl.DataFrame:
    """Return the versions of `scopes` that are valid after the tick `after`, with due ticks and initial measures.

    A scope version is a tick range [since, until) in which the scope's deadline, denominator and waivers are fixed. The
    versions are computed from the control entries (such as declarations) among `entries`.
    """
    control_entries = entries.filter(contract.is_scope_control())
    versions = sort_by_columns(contract.compute_scope_versions(scopes, control_entries), "scope", "since")
    has_next_version = col("scope") == col("scope").shift(-1)
    until = pl.when(has_next_version).then(col("since").shift(-1)).otherwise(MAX_TIMESTAMP + SECOND)
    if contract.waivers:
        bounded = versions.with_columns(scopes["series"].gather(versions["scope"]), until=until)
        versions = contract.waivers.split_scope_versions(bounded.filter(col("until") > col("since"))).drop("series")
    first_due = col("deadline") + contract.rules.watermark_delay
    versions = (
        versions.with_columns(until=until, first_due=ceil_to_tick(first_due))
        .with_columns(stable_due=_get_stable_due_tick(contract, col("deadline")))
        .filter(col("until") > col("since"), col("until") > after + SECOND)
        .with_row_index("version")
        .rechunk()
    )
    # A version that begins in this step takes its measures from an appended row of initial values.
    initial_row = contract.accumulator_schema.initial_row
    measures = scopes[initial_row.columns].vstack(initial_row).rechunk()
    measure_rows = np.where(versions["since"].to_numpy() <= after, versions["scope"].to_numpy(), scopes.height)
    return versions.hstack(scopes[SCOPE_COLUMNS][versions["scope"]]).hstack(measures[measure_rows])


def expand_to_versions(entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
    """Return a copy of each of `entries` for every scope version in `versions` that it counts in.

    Each copy has `version`, and `tick`: the later of the entry's `known_at` and the version's `since`.
    """
    scope, known_at = entries["scope"].to_numpy(), entries["known_at"].to_numpy()
    version_counts = np.bincount(versions["scope"].to_numpy(), minlength=scope.max(initial=0) + 1)
    # An entry counts in its scope's last version, and in each earlier one that ends after the entry's `known_at`.
    first_versions, until = np.cumsum(version_counts) - version_counts, versions["until"].to_numpy()
    version_indexes = (first_versions + version_counts - 1)[scope]
    copy_counts, pending_rows = np.ones(len(scope), np.int64), np.flatnonzero(version_counts[scope] > 1)
    while len(pending_rows):
        previous_version = version_indexes[pending_rows] - copy_counts[pending_rows]
        pending_rows = pending_rows[
            (previous_version >= first_versions[scope[pending_rows]])
            & (known_at[pending_rows] < until[previous_version])
        ]
        copy_counts[pending_rows] += 1
    if copy_counts.sum() > len(scope):
        entries = entries[np.repeat(np.arange(len(scope)), copy_counts)]
        version_indexes = np.repeat(version_indexes + 1 - np.cumsum(copy_counts), copy_counts) + np.arange(
            entries.height
        )
    version_column = pl.Series("version", version_indexes, pl.UInt32)
    tick = pl.max_horizontal("known_at", pl.lit(versions["since"].gather(version_column)))
    return drop_columns(entries, *SCOPE_COLUMNS, "scope").with_columns(version_column, tick=tick)


def compute_revisions(
    contract: ScopeAggregator, scopes: pl.DataFrame, entries: pl.DataFrame, after: int, until: int
) -> RevisionResult:
    """Return the revisions of `scopes` in the ticks (`after`, `until`].

    `entries` must include all control entries of `scopes`. If it includes one entry of an aggregation key (such as a
    subject), it must include all entries of that key.
    """
    versions = compute_scope_versions(contract, scopes, entries, after)
    version_entries = expand_to_versions(entries, versions)
    deltas = contract.compute_deltas(version_entries, versions, after)
    versions = _apply_postponed_deadlines(contract, versions, scopes, deltas.frame, after)
    versions = _add_trigger_ticks(versions, scopes, after, until)
    values = _compute_accumulator_values(contract, deltas.frame, versions, after, until)
    timer_ticks = [col("first_tick"), col("stable_tick"), _get_undeclared_group_tick(contract)]
    if POSTPONED in values:
        values = values.with_columns(deadline=pl.max_horizontal("deadline", POSTPONED))
        # This timer keeps even a stable scope cached until its key timers have fired.
        timer_ticks.append(_get_stable_due_tick(contract, col("deadline")))
    # Without `rechunk`, one column in two chunks would make Polars split all the others.
    values = _evaluate_triggers(contract, values, scopes).rechunk()
    latest = values[np.flatnonzero(np.diff(values["scope"].to_numpy(), append=-1))]
    undeclared_items = _report_undeclared_groups(contract, versions, scopes)
    future_timers = [pl.when(tick > until).then(tick) for tick in timer_ticks]
    return RevisionResult(
        revisions=values.filter(col("status").is_not_null()),
        latest=latest.with_columns(wake=pl.min_horizontal(future_timers)),
        finding_items=[
            *(items.filter(col("known_at") <= until) for items in deltas.finding_items),
            _report_after_stable(version_entries, versions, after),
            undeclared_items.filter(col("known_at") > after, col("known_at") <= until)
            if undeclared_items.height
            else undeclared_items,
        ],
        key_timers=concat_frames(items.filter(col("known_at") > until) for items in deltas.finding_items),
    )


def _get_stable_due_tick(contract: ScopeAggregator, deadline: pl.Expr) -> pl.Expr:
    """Return the tick at which stable is due: `deadline` plus `watermark_delay` plus `allowed_lateness`."""
    delay: int = contract.rules.watermark_delay + contract.rules.allowed_lateness
    return ceil_to_tick(deadline + delay)


def _apply_postponed_deadlines(
    contract: ScopeAggregator, versions: pl.DataFrame, scopes: pl.DataFrame, deltas: pl.DataFrame, after: int
) -> pl.DataFrame:
    """Return `versions` with `stable_due` delayed by the deadline postponements in `deltas` later than `after`.

    A postponement applies only if it is known by the tick at which stable was due before it. A scope that is already
    stable in `scopes` keeps its `stable_due`.
    """
    if POSTPONED not in versions:
        return versions
    initial_deadlines = versions.select("version", pl.max_horizontal(POSTPONED, "deadline"), tick="since")
    postponements = deltas.select(*VERSION_TICK_COLUMNS, POSTPONED).filter(
        col(POSTPONED).is_not_null(), col("tick") > after
    )
    deadlines = (
        concat_frames([initial_deadlines, postponements])
        .group_by(VERSION_TICK_COLUMNS)
        .max()
        .sort(VERSION_TICK_COLUMNS)
    )
    deadlines = deadlines.with_columns(due=_get_stable_due_tick(contract, col(POSTPONED).cum_max().over("version")))
    is_last = col("version").ne_missing(col("version").shift(-1))
    effective = deadlines.filter(is_last | (col("due") < col("tick").shift(-1))).filter(is_run_start("version"))
    was_stable = pl.lit(scopes["stable"].gather(versions["scope"]))
    return versions.with_columns(stable_due=pl.when(was_stable).then("stable_due").otherwise(effective["due"]))


def _add_trigger_ticks(versions: pl.DataFrame, scopes: pl.DataFrame, after: int, until: int) -> pl.DataFrame:
    """Return `versions` with the columns first_tick, stable_tick and visible_from for the step (`after`, `until`].

    `first_tick` is the first tick at which the scope can emit a revision. `stable_tick` is the tick of its stable
    revision, or null if it is already stable. `visible_from` is the earlier of `first_tick` and `until`.
    """

    def get_firing_tick(due_column: str) -> pl.Expr:
        """Return each scope's first tick after `after` at which a valid version has reached its `due_column`."""
        tick = pl.max_horizontal(due_column, "since", after + SECOND)  # after a migration, `due_column` may have passed
        return pl.when(col(due_column).is_not_null() & (tick < col("until"))).then(tick).min().over("scope")

    ticks = versions.hstack(scopes["revision", "stable"][versions["scope"]]).select(
        first_tick=pl.when(col("revision") > 0).then(after + SECOND).otherwise(get_firing_tick("first_due")),
        stable_tick=pl.when(~col("stable")).then(get_firing_tick("stable_due")),
    )
    # An accumulator is not visible before its first result or the step's end, so earlier deltas are merged.
    return versions.hstack(ticks.with_columns(visible_from=pl.min_horizontal("first_tick", until)))


def _compute_accumulator_values(
    contract: ScopeAggregator, deltas: pl.DataFrame, versions: pl.DataFrame, after: int, until: int
) -> pl.DataFrame:
    """Return each version's accumulator value at every tick in (`after`, `until`] at which a trigger may fire."""
    accumulator_schema = contract.accumulator_schema
    visible_tick = pl.max_horizontal("tick", "visible_from").alias("tick")
    is_valid = (col("tick") >= col("since")) & (col("tick") < col("until")) & (col("tick") <= until)
    delta_ticks = join_version_columns(deltas[VERSION_TICK_COLUMNS], versions, "visible_from", "until").with_columns(
        visible_tick, new=col("tick") > after
    )
    # A scope that is restored for a waiver already has the version of the next tick.
    is_counted = delta_ticks.select(col("new") & (col("tick") < col("until")) & (col("tick") <= until)).to_series()
    version_ticks = versions["version", "since", "until", "visible_from", "stable_tick"]
    initial_values = (
        version_ticks.with_columns(tick="since")
        .with_columns(visible_tick)
        .hstack(versions[list(accumulator_schema.initial_values)])
        .filter(is_valid)
    )
    timer_ticks = version_ticks.with_columns(tick="stable_tick").filter(is_valid)
    if contract.gaps:  # the verdict may change at the first gap after a result
        at_gap = version_ticks.with_columns(
            tick=find_next_gap_tick(contract.gaps, pl.max_horizontal("visible_from", "since"))
        )
        timer_ticks = concat_frames([timer_ticks, at_gap.filter(is_valid)])
    values = accumulator_schema.accumulate_deltas(
        initial_values,
        accumulator_schema.reduce_deltas(deltas.with_columns(delta_ticks["tick"]), is_counted),
        timer_ticks,
    )
    return join_version_columns(values, versions, *(name for name in versions.columns if name not in values))


def _evaluate_triggers(contract: ScopeAggregator, values: pl.DataFrame, scopes: pl.DataFrame) -> pl.DataFrame:
    """Return the accumulator `values` with the `status` of the revision that each row emits, or null for none.

    Each row also gets its scope's state after that tick, starting from the state in `scopes`.
    """
    values = values.hstack(scopes[[name for name in SCOPE_STATE_SCHEMA if name != "wake"]][values["scope"]])
    is_scope_start, tick = is_run_start("scope"), col("tick")
    trigger_hash = pl.struct("deadline", *contract.trigger_measures, expected=contract.get_expected_count()).hash()
    values = values.with_columns(
        new_trigger_hash=trigger_hash,
        is_dropped=_is_dropped(contract),
        after_stable=col("stable") | (tick > col("stable_tick")).fill_null(False),
    )
    has_changed = col("new_trigger_hash").ne_missing(
        pl.when(is_scope_start).then("trigger_hash").otherwise(col("new_trigger_hash").shift())
    )
    allows_correction = ~col("after_stable") if contract.rules.after_stable == "report" else pl.lit(True)
    status = (
        pl.when("is_dropped")
        .then(None)
        .when(tick == col("stable_tick"))
        .then(pl.lit("stable"))
        .when((tick == col("first_tick")) & (col("revision") == 0))
        .then(pl.lit("preliminary"))
        .when((tick >= col("first_tick")) & has_changed & allows_correction)
        .then(pl.lit("corrected"))
    )
    is_visible = col("status").is_not_null() | col("is_dropped") | (tick < col("first_tick")).fill_null(True)
    is_stable = col("after_stable") | col("status").eq_missing("stable")
    visible_status = pl.when(is_stable).then(pl.lit("stable")).otherwise(col("status").fill_null("open"))
    visible_columns = {
        "shown_status": pl.when(~col("is_dropped")).then(visible_status),
        "shown_expected": contract.get_expected_count(),
        "shown_observed": col("observed"),
        "shown_waived": get_column_or_null(values, "waived", pl.Int64).fill_null(0),
        "shown_deadline": col("deadline"),
    }
    # `apply_published_states` clears the hash of a scope whose result under an earlier rules version differs.
    is_reevaluated = is_scope_start & col("trigger_hash").is_null() & (col("revision") > 0)
    values = values.with_columns(status=status, is_reevaluated=is_reevaluated).with_columns(
        pl.when(is_visible).then(new).otherwise(name).alias(name) for name, new in visible_columns.items()
    )
    is_revision, is_correction = col("status").is_not_null(), col("status").eq_missing("corrected")
    last_visible_rows = values.select(
        pl.when(is_visible | is_scope_start).then(pl.row_index()).forward_fill()
    ).to_series()
    return values.with_columns(
        *values[list(visible_columns)][last_visible_rows],
        revision=col("revision") + compute_running_sum(is_revision.cast(pl.Int64), is_scope_start),
        corrections=col("corrections") + compute_running_sum(is_correction.cast(pl.Int64), is_scope_start),
        stable=is_stable,
        trigger_hash="new_trigger_hash",
    )


def _is_dropped(contract: ScopeAggregator) -> pl.Expr:
    """Return an expression for whether a scope is deleted: the end of input voided it before its first revision."""
    if contract.input_end is None:
        return pl.lit(False)
    is_unpublished = (col("revision") == 0) & (col("first_tick") >= contract.input_end.known_at)
    return (contract.is_void() & is_unpublished).fill_null(False)


def _get_undeclared_group_tick(contract: ScopeAggregator) -> pl.Expr:
    """Return the tick at which a scope that has never had a deadline is reported as `undeclared_group`."""
    never_declared = col("deadline").is_null() & (col("since") == col("opened_at"))
    return pl.when(never_declared).then(ceil_to_tick(col("opened_at") + contract.rules.allowed_lateness))


def _report_undeclared_groups(contract: ScopeAggregator, versions: pl.DataFrame, scopes: pl.DataFrame) -> pl.DataFrame:
    """Return an `undeclared_group` item for each scope that has no deadline `allowed_lateness` after it opened."""
    if not versions["deadline"].has_nulls():
        return build_empty_finding_items()
    undeclared = versions.filter(col("deadline").is_null())
    undeclared = undeclared.hstack(scopes.select("opened_at")[undeclared["scope"]]).with_columns(
        known_at=_get_undeclared_group_tick(contract)
    )
    allowed_lateness = format_duration(contract.rules.allowed_lateness)
    message = f"This group has had events for {allowed_lateness}, and nothing declares what it should hold."
    return build_finding_items(undeclared.filter(col("known_at") < col("until")), "undeclared_group", message)


def _report_after_stable(version_entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> pl.DataFrame:
    """Return an `after_stable` item for each accepted entry known later than both `after` and its `stable_due`."""
    is_accepted = (
        has_role(Role.EVENT, Role.DECLARATION, Role.RETRACTION, Role.DECLARATION_RETRACTION)
        & col("record").is_not_null()
    )
    known_at = version_entries["known_at"]
    late_entries = version_entries.filter(
        (known_at > after) & (known_at > versions["stable_due"].gather(version_entries["version"]))
    )
    if late_entries.is_empty():
        return build_empty_finding_items()
    late_entries = late_entries.filter(is_accepted & (col("tick") == col("known_at")))
    return build_finding_items(
        join_version_columns(late_entries, versions, *SCOPE_COLUMNS),
        "after_stable",
        "An event became known after stable was due.",
    )
