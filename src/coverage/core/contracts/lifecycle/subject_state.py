"""Computes the state of each run of a lifecycle over time.

events            the event and retraction entries, ordered by run (`key_index`), and within a run by arrival
start interval    a range of ticks in which one start of a run applies: the earliest that is not retracted
run state         the state of a run from `tick` up to `until`, within one start interval
"""

from fractions import Fraction

import numpy as np
import polars as pl
from polars import col

from ....columnar.frames import concat_frames
from ....columnar.intervals import split_intervals_by_min
from ....columnar.sorting import sort_by_columns
from ....timestamps import MAX_TIMESTAMP, ceil_to_tick
from ...records import DECIMAL
from ..outcomes import OutcomeMapping, find_outcome_at, find_ties, pair_retractions

_PHYSICAL_UNITS_PER_ONE = 10**DECIMAL.scale


def compute_run_states(events: pl.DataFrame, outcome_mapping: OutcomeMapping, tolerance: str | None) -> pl.DataFrame:
    """Return the run states that `events` give. `tolerance` is that of `match` as a decimal text, or None without it.

    Columns: key_index, start_interval, version, tick, until; the start's subject, record, started_at and deadline;
    start_count, other_event_count, ended, ended_by_deadline, ended_known_by_deadline, outcome, and one for each stage.
    With a `tolerance` also the start's `value`, the `sum` of the ends' values, reached and mismatched.
    """
    weight = col("weight")
    stage_deltas = {name: weight * in_stage for name, in_stage in outcome_mapping.get_stage_filters().items()}
    deltas = {"start_count": weight * col("starts"), "other_event_count": weight * ~col("starts"), **stage_deltas}
    end_weights = _get_end_weights()
    for suffix, end_weight in end_weights.items():
        if tolerance is None:
            deltas[f"unconditional_ends{suffix}"] = end_weight
        else:
            deltas[f"unconditional_ends{suffix}"] = end_weight * col("amount").is_null()
            deltas[f"partial_ends{suffix}"] = end_weight * col("amount").is_not_null()
            deltas[f"sum{suffix}"] = col("amount").to_physical().fill_null(0) * end_weight
    rows = _expand_to_start_intervals(events, _find_start_intervals(events))
    is_last, next_tick = col("start_interval").ne_missing(col("start_interval").shift(-1)), col("tick").shift(-1)
    run_states = (
        _add_running_sums(rows, deltas)
        .drop("role", "occurred_at", "arrived_at", "weight", "starts", "outcome", "stage_type", "amount", strict=False)
        .filter(is_last | (col("tick") < next_tick))
        .with_columns(col(list(stage_deltas)) > 0, until=pl.when(is_last).then("until").otherwise(next_tick))
    )
    for suffix in end_weights:
        run_states = _add_end_state(run_states, suffix, tolerance)
    return run_states.with_columns(
        col("ended_by_deadline") & col("ended"),
        col("ended_known_by_deadline") & col("ended_by_deadline") & col("ended"),
        outcome=pl.when("ended").then(_resolve_outcomes(events, run_states, outcome_mapping)),
    )


def find_deciding_ties(events: pl.DataFrame, run_states: pl.DataFrame) -> pl.DataFrame | None:
    """Return the tick ranges of `find_ties` in which a tie among `events` decides the outcome of one of `run_states`.

    Returns None if `events` has no tie.
    """
    cases = [(events, col("ended"))]
    if "amount" in events:
        cases = [(events, col("reached") & ~col("mismatched")), (_mask_partial_ends(events), ~col("reached"))]
    overlaps = []
    for deciding_events, applies in cases:
        if (ties := find_ties(deciding_events)) is not None:
            tick_ranges = run_states.filter(applies).select("key_index", low="tick", high="until")
            overlap = ties.join(tick_ranges, on="key_index").with_columns(
                tick=pl.max_horizontal("tick", "low"), until=pl.min_horizontal("until", "high")
            )
            overlaps.append(overlap.filter(col("tick") < col("until")))
    return concat_frames(overlaps) if overlaps else None


def parse_amount(text: str) -> int:
    """Convert the decimal `text` to an unscaled `DECIMAL` integer: its value times 10 ** `DECIMAL.scale`."""
    return int(Fraction(text) * _PHYSICAL_UNITS_PER_ONE)


def format_amount(units: pl.Expr) -> pl.Expr:
    """Format `units`, an unscaled `DECIMAL` integer, as a decimal text without trailing zeros."""
    digits = units.abs().cast(pl.String).str.zfill(DECIMAL.scale + 1)
    text = pl.format("{}.{}", digits.str.head(-DECIMAL.scale), digits.str.tail(DECIMAL.scale))
    sign = pl.when(units < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    return sign + text.str.replace(r"\.?0*$", "")


def _get_end_weights() -> dict[str, pl.Expr]:
    """Return expressions for an event's `weight` if it is terminal (else 0), keyed by column name suffix.

    "" counts every terminal event, "_by_deadline" those that occurred by the deadline, and "_known_by_deadline" those
    that had also arrived by then.
    """
    end_weight = col("weight") * col("outcome").is_not_null()
    on_time_weight = end_weight * (col("occurred_at") <= col("deadline"))
    return {
        "": end_weight,
        "_by_deadline": on_time_weight,
        "_known_by_deadline": on_time_weight * (col("arrived_at") <= ceil_to_tick(col("deadline"))),
    }


def _find_start_intervals(events: pl.DataFrame) -> pl.DataFrame:
    """Return the tick ranges in which each start among `events` is the earliest unretracted start of its run.

    Columns: key_index, since, until, version, and the start's subject, record, started_at, deadline and value.
    """
    starts = events.drop("id", "cause", "outcome", "stage_type", "weight", strict=False).filter("starts")
    lifetimes = pair_retractions(starts).with_columns(low="tick", high=col("retracted_at").fill_null(MAX_TIMESTAMP + 1))
    lifetimes = lifetimes.filter(col("low") < col("high"))
    ranked = sort_by_columns(lifetimes, "occurred_at", "record").with_columns(rank=pl.int_range(pl.len()))
    intervals = split_intervals_by_min(ranked, "key_index", "rank")
    value_columns = [col("amount").to_physical().alias("value")] if "amount" in events else []
    start_columns = ranked.select("version", "subject", "record", "deadline", *value_columns, started_at="occurred_at")
    return intervals.select("key_index", since="low", until="high").hstack(start_columns[intervals["rank"]])


def _expand_to_start_intervals(events: pl.DataFrame, intervals: pl.DataFrame) -> pl.DataFrame:
    """Join each of `events` to every one of its run's start `intervals` that ends after the event's `tick`.

    Adds `start_interval`, the row index in `intervals`, and raises `tick` to at least the interval's `since`.
    """
    events_per_run = np.bincount(events["key_index"].to_numpy())
    interval_runs = intervals["key_index"].to_numpy()
    event_counts, end_rows = events_per_run[interval_runs], np.cumsum(events_per_run)[interval_runs]
    interval_indexes = np.repeat(np.arange(intervals.height), event_counts)
    event_rows = np.repeat(end_rows - np.cumsum(event_counts), event_counts) + np.arange(len(interval_indexes))
    event_columns = events.drop(*intervals.columns, "id", "cause", strict=False)
    expanded: pl.DataFrame = event_columns[event_rows].hstack(intervals[interval_indexes])
    expanded = expanded.with_columns(start_interval=interval_indexes).filter(col("tick") < col("until"))
    return expanded.with_columns(tick=pl.max_horizontal("tick", "since"))


def _add_running_sums(rows: pl.DataFrame, deltas: dict[str, pl.Expr]) -> pl.DataFrame:
    """Return `rows` with a column for each of `deltas`: its running sum within the row's start interval."""
    intervals = rows["start_interval"].to_numpy()
    first_rows = np.flatnonzero(np.diff(intervals, prepend=-1))

    def compute_interval_sums(column: pl.Series) -> pl.Series:
        """Return the cumulative sum of `column`, restarted at the first row of each start interval."""
        if column.dtype == pl.Int128:  # NumPy has no such type
            amount_sums = column.cum_sum()
            return amount_sums - (amount_sums.gather(first_rows) - column.gather(first_rows)).gather(intervals)
        values = column.fill_null(0).to_numpy()
        sums = np.cumsum(values, dtype=np.int32)
        offsets = sums.take(first_rows) - values.take(first_rows)
        return pl.Series(column.name, sums - offsets.take(intervals))

    return rows.with_columns(map(compute_interval_sums, rows.select(**deltas)))


def _add_end_state(run_states: pl.DataFrame, suffix: str, tolerance: str | None) -> pl.DataFrame:
    """Return `run_states` with `ended`, and with a `tolerance` also `reached` and `mismatched`, each plus `suffix`.

    An end without a value ends its run unconditionally. The others do once their sum has reached the start's value.
    """
    has_unconditional_end = col(f"unconditional_ends{suffix}") > 0
    if tolerance is None:
        return run_states.with_columns(has_unconditional_end.alias(f"ended{suffix}"))
    max_difference = pl.lit(parse_amount(tolerance), pl.Int128)
    difference = col(f"sum{suffix}") - col("value")
    run_states = run_states.with_columns(excess=pl.when(col("value") < 0).then(0 - difference).otherwise(difference))
    is_reached = (col(f"partial_ends{suffix}") > 0) & (col("excess") >= 0 - max_difference)
    return run_states.with_columns(
        is_reached.alias(f"reached{suffix}"),
        (is_reached & (col("excess") > max_difference)).alias(f"mismatched{suffix}"),
        (has_unconditional_end | is_reached).alias(f"ended{suffix}"),
    )


def _mask_partial_ends(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with a null `outcome` wherever `amount` is set, so only unconditional ends keep an outcome."""
    return events.with_columns(pl.when(col("amount").is_null()).then("outcome"))


def _resolve_outcomes(events: pl.DataFrame, run_states: pl.DataFrame, outcome_mapping: OutcomeMapping) -> pl.Expr:
    """Return the outcome that `events` give each of `run_states`. It is undefined for a run that has not ended."""
    latest_outcome = pl.lit(find_outcome_at(events, run_states))
    if "amount" not in events:
        return latest_outcome
    unconditional_outcome = find_outcome_at(_mask_partial_ends(events), run_states)
    mismatched_outcome = len(outcome_mapping.outcome_names) - 1
    return (
        pl.when("mismatched")
        .then(mismatched_outcome)
        .when("reached")
        .then(latest_outcome)
        .otherwise(unconditional_outcome)
    )
