"""Assigns a lifecycle's events to the scope, or cohort, of their subject's start."""

import numpy as np
import polars as pl
from polars import col

from ....columnar.frames import concat_frames
from ....columnar.hash_grouping import HashGroups
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick, format_duration
from ...entries import SCOPE_COLUMNS, Role, has_role
from ...findings.items import build_finding_items
from ...state.cohort_index import build_index_keys
from ...state.keyed_state import KeyedState
from ...step import Step
from ..interfaces import FrameWithFindings
from .recurring_subjects import RECURRING_PREFIX, RunAssigner

_PENDING_EVENT_SCHEMA: dict[str, pl.DataType] = {"record": pl.Int64(), "waiting": pl.String()}
"""A row of a subject's keyed state: an event that has no start yet, as JSON. `record` makes `prune` keep it."""
_NOT_STARTED = MAX_TIMESTAMP + 1
"""The `started_at` of a subject without a start. One that started before the step has `MIN_TIMESTAMP`."""


def assign_cohorts(
    step: Step, events: pl.DataFrame, keyed_state: KeyedState, allowed_lateness: int, run_assigner: RunAssigner
) -> FrameWithFindings:
    """Return `events`, and those buffered earlier, in the scope of their subject's first known start.

    `events` are entries with their subject's `key`; so far only the `starts` among them have their scope. An event
    without a start is buffered in `keyed_state`, and is reported after `allowed_lateness` (microseconds). The events of
    subjects with several starts then go through `run_assigner`.
    """
    subjects = HashGroups(events["key"])
    subject_keys = events["key"].gather(subjects.firsts)
    indexed, cohorts = _update_cohort_index(step, events, subjects, subject_keys, keyed_state)
    event_dtype = pl.Struct(
        {name: dtype for name, dtype in events.schema.items() if name not in ("key", *SCOPE_COLUMNS)}
    )
    buffered = _load_pending_events(step, indexed.hstack(cohorts), event_dtype, keyed_state)
    rows = concat_frames([buffered, events.hstack(cohorts[subjects.numbers])])

    precedes_start = col("known_at") < col("started_at")
    # A start that precedes the first accepted one is a collision or its resend. It counts in its own scope.
    is_unassigned_start = col("starts") & precedes_start
    has_scope = is_unassigned_start | col("cohort_window").is_not_null()
    is_delayed = ~is_unassigned_start & precedes_start
    assigned = rows.with_columns(
        *(pl.when(is_unassigned_start).then(name).otherwise(f"cohort_{name}").alias(name) for name in SCOPE_COLUMNS),
        arrived_at=pl.coalesce("arrived_at", pl.when(is_delayed).then("known_at")),
        known_at=pl.when(is_delayed).then("started_at").otherwise("known_at"),
    )
    delayed = _add_timers(rows.filter(is_delayed), allowed_lateness)
    pending = _encode_pending_events(step, delayed.filter(~has_scope), event_dtype)
    keyed_state.put_rows(step, pending, _PENDING_EVENT_SCHEMA, buffered["key"])
    finding_items = [_report_timed_out_events(step, delayed, allowed_lateness)]

    columns, scope_mask = events.drop("key").columns, rows.select(has_scope).to_series()
    recurring_keys = subject_keys.filter(_is_recurring(events, subjects, indexed))
    if recurring_keys.is_empty():
        return FrameWithFindings(assigned[columns].filter(scope_mask), finding_items)
    recurring_mask = rows.select(col("key").is_in(recurring_keys.implode()) & ~is_unassigned_start).to_series()
    recurring = assigned.filter(recurring_mask).select(*columns, "key", has_entries=col("started_at") == MIN_TIMESTAMP)
    recurring_entries = run_assigner.assign_entries(step, recurring)[columns]
    single_run_entries = assigned[columns].filter(scope_mask & ~recurring_mask)
    return FrameWithFindings(concat_frames([single_run_entries, recurring_entries]), finding_items)


def _update_cohort_index(
    step: Step, events: pl.DataFrame, subjects: HashGroups, subject_keys: pl.Series, keyed_state: KeyedState
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Add the new `subjects` of `events`, and their first starts, to the cohort index.

    Returns two frames with a row for each of `subject_keys`: its `key` and its row of the index before the update; and
    its cohort_series, cohort_window and started_at after it.
    """
    index_keys = build_index_keys(subject_keys)
    indexed = keyed_state.cohort_index.lookup_cohorts(index_keys).with_columns(subject_keys)
    first_start_rows = _find_first_starts(events, subjects).set(indexed["window"].is_not_null(), None)
    first_starts = events[[*SCOPE_COLUMNS, "known_at"]][first_start_rows]
    had_no_start = col("window").is_null()
    cohorts = indexed.select(
        *(pl.coalesce(name, first_starts[name]).alias(f"cohort_{name}") for name in SCOPE_COLUMNS),
        started_at=pl.when(had_no_start)
        .then(first_starts["known_at"].fill_null(_NOT_STARTED))
        .otherwise(MIN_TIMESTAMP),
    )
    is_inserted = indexed.select(had_no_start & (first_start_rows.is_not_null() | ~col("is_indexed"))).to_series()
    inserted_keys = index_keys.compress(is_inserted.to_numpy(), axis=0)
    keyed_state.cohort_index.insert_subjects(step, inserted_keys, first_starts.filter(is_inserted))
    return indexed, cohorts


def _load_pending_events(
    step: Step, subjects: pl.DataFrame, event_dtype: pl.Struct, keyed_state: KeyedState
) -> pl.DataFrame:
    """Read from `keyed_state` the events that were buffered because their subject had no start.

    Returns those of `subjects` and those whose timer fires in `step`, with cohort_series, cohort_window and started_at.
    `subjects` has the columns of both results of `_update_cohort_index`. `event_dtype` is the JSON schema of a buffered
    event.
    """
    had_no_start = subjects.filter("is_indexed", col("window").is_null())
    cohorts = had_no_start.select("key", *(f"cohort_{name}" for name in SCOPE_COLUMNS), "started_at")
    state_rows = keyed_state.get_rows(step, cohorts["key"], _PENDING_EVENT_SCHEMA)
    events = state_rows.select("key", col("waiting").str.json_decode(event_dtype)).unnest("waiting")
    events = events.join(cohorts, on="key", how="left", maintain_order="left")
    return events.with_columns(col("started_at").fill_null(_NOT_STARTED))


def _encode_pending_events(step: Step, events: pl.DataFrame, event_dtype: pl.Struct) -> pl.DataFrame:
    """Return the fields `event_dtype` of `events` as rows of keyed state, with the timers that fire after `step`."""
    return events.select(
        "key",
        "record",
        waiting=pl.struct(field.name for field in event_dtype.fields).struct.json_encode(),
        wake=pl.when(col("timer") > step.until).then("timer"),
    )


def _report_timed_out_events(step: Step, events: pl.DataFrame, allowed_lateness: int) -> pl.DataFrame:
    """Return an `unmatched` finding item for each of `events` whose timer fires in `step`, before it has a start."""
    timer = col("timer")
    timed_out = events.filter(timer > step.after, timer <= step.until, timer < col("started_at"))
    message = pl.format(f'An event of "{{}}" has waited {format_duration(allowed_lateness)} for its start.', "subject")
    return build_finding_items(timed_out.drop(SCOPE_COLUMNS), "unmatched", message, known_at=timer)


def _is_recurring(events: pl.DataFrame, subjects: HashGroups, indexed: pl.DataFrame) -> pl.Series:
    """Return whether each of the `subjects` of `events` has had several starts. `indexed` has its cohort index row."""
    is_start = events.select(col("starts") & has_role(Role.EVENT)).to_series()
    new_start_counts = pl.Series(subjects.compute_sums(is_start))
    is_marked = indexed["series"].str.starts_with(RECURRING_PREFIX).fill_null(False)
    return is_marked | (new_start_counts + indexed["window"].is_not_null() > 1)


def _find_first_starts(events: pl.DataFrame, subjects: HashGroups) -> pl.Series:
    """Return the row index in `events` of each subject's first start, by `known_at` and `occurred_at`; else null."""
    candidate_rows = events.select(col("starts") & has_role(Role.EVENT)).to_series().arg_true().to_numpy()
    candidate_subjects = subjects.numbers.take(candidate_rows)
    row_indexes = pl.int_range(events.height, eager=True)
    # Each pass keeps the candidates with their subject's minimum, so the minima of the last pass are row indexes.
    for sort_key in (events["known_at"], events["occurred_at"].fill_null(MIN_TIMESTAMP), row_indexes):
        values = sort_key.gather(candidate_rows).to_numpy()
        minima = np.full(len(subjects.firsts), MAX_TIMESTAMP + 1)
        np.minimum.at(minima, candidate_subjects, values)
        remaining = np.flatnonzero(values == minima.take(candidate_subjects))
        candidate_rows, candidate_subjects = candidate_rows.take(remaining), candidate_subjects.take(remaining)
    return pl.Series(minima).set(pl.Series(minima > MAX_TIMESTAMP), None).cast(pl.UInt32)


def _add_timers(entries: pl.DataFrame, allowed_lateness: int) -> pl.DataFrame:
    """Return `entries` with `timer`: the tick at which an event times out, or null if it is retracted by then."""
    timer = ceil_to_tick(col("known_at") + allowed_lateness)
    retracted_at = pl.when(has_role(Role.RETRACTION)).then("known_at").min().over("record").fill_null(MAX_TIMESTAMP)
    return entries.with_columns(timer=pl.when(has_role(Role.EVENT) & (timer < retracted_at)).then(timer))
