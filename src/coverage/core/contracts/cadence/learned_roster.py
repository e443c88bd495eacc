"""The learned roster of a `cadence`: a subject is expected for `forget_after` after each of its readings."""

import polars as pl
from polars import col

from ....columnar.frames import concat_frames
from ....columnar.intervals import split_intervals_by_min
from ....columnar.scans import is_run_start
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick, format_duration
from ...entries import decode_group_key
from ...findings.items import build_finding_items
from ...state.keyed_state import KeyedState
from ...step import Step
from ...windows import TumblingWindows
from ..interfaces import FrameWithFindings

_EXPECTED_RANGE_SCHEMA: dict[str, pl.DataType] = {"low": pl.Int64(), "high": pl.Int64(), "entered": pl.Int64()}
"""A row of a subject's keyed state: a half-open time range in which it is expected, and the timestamp up to which its
ranges have been emitted as entries."""


def learn_expected_ranges(
    step: Step, readings: pl.DataFrame, keyed_state: KeyedState, windows: TumblingWindows, forget_after: int
) -> FrameWithFindings:
    """Return the time ranges that become expected in open windows in `step`, and add `readings` to `keyed_state`.

    Columns: series, window, known_at, low, high. `forget_after` is in microseconds.
    """
    stored_ranges = keyed_state.get_rows(step, readings["series"], _EXPECTED_RANGE_SCHEMA).rename({"key": "series"})
    new_ranges = readings.select(
        "series", "known_at", low=col("occurred_at") + 1, high=col("occurred_at") + 1 + forget_after
    )
    ranges = concat_frames([stored_ranges.with_columns(known_at=pl.lit(step.after, pl.Int64)), new_ranges])
    if ranges.is_empty():
        schema = {"series": pl.String} | dict.fromkeys(("window", "known_at", "low", "high"), pl.Int64)
        return FrameWithFindings(pl.DataFrame(schema=schema))
    subjects = _compute_emit_bounds(step, stored_ranges, readings, windows)
    ranges = ranges.select("series", "low", "high", "known_at")
    ranges = ranges.join(subjects.select("series", "subject_index"), on="series")
    disjoint_ranges = split_intervals_by_min(ranges, "subject_index", "known_at")
    disjoint_ranges = disjoint_ranges.join(subjects, on="subject_index", maintain_order="left")
    _store_ranges(step, disjoint_ranges, keyed_state)

    is_new = col("known_at") > step.after
    emit_from = pl.when(is_new).then(step.start).otherwise(col("entered").clip(lower_bound=step.start))
    emitted_ranges = disjoint_ranges.select(
        "series", "known_at", low=pl.max_horizontal("low", emit_from), high=pl.min_horizontal("high", "emit_until")
    )
    known_at = pl.max_horizontal("known_at", "window").clip(step.first_tick, step.until)
    ranges_by_window = windows.expand_ranges(emitted_ranges).with_columns(known_at=known_at)
    return FrameWithFindings(ranges_by_window, [_report_expired_subjects(step, ranges, forget_after)])


def _compute_emit_bounds(
    step: Step, stored_ranges: pl.DataFrame, readings: pl.DataFrame, windows: TumblingWindows
) -> pl.DataFrame:
    """Return, for each subject, the timestamps up to which its expected ranges are emitted as entries.

    Columns: subject_index, series, entered (the bound before `step`), emit_until (the bound after `step`).
    """
    rows = concat_frames([stored_ranges.select("series", "entered"), readings.select("series", "window")])
    rows = rows.with_columns(pl.lit(None, pl.Int64).alias(name) for name in ("entered", "window") if name not in rows)
    # A reading that is a little ahead of the clock opens its own window.
    last_window = pl.max_horizontal(col("window"), windows.get_bounds(step.opens)[0])
    return (
        rows.group_by("series")
        .agg(col("entered", "window").max())
        .with_columns(col("entered").fill_null(MIN_TIMESTAMP), last_window=last_window)
        .select("series", "entered", emit_until=pl.max_horizontal("entered", windows.get_end(col("last_window"))))
        .with_row_index("subject_index")
    )


def _store_ranges(step: Step, disjoint_ranges: pl.DataFrame, keyed_state: KeyedState) -> None:
    """Merge adjacent `disjoint_ranges` of each subject, and write the result to `keyed_state`.

    Each row's timer fires at the next window that it has not been emitted for, or at its expiry if that is earlier.
    """
    starts_range = is_run_start("subject_index") | (col("low") > col("high").shift())
    merged_ranges = (
        disjoint_ranges.with_columns(range_index=starts_range.cum_sum())
        .group_by("range_index", maintain_order=True)
        .agg(col("low").min(), col("high").max(), key=col("series").first(), entered=col("emit_until").first())
    )
    expires_at = ceil_to_tick(col("high"))
    timer = pl.min_horizontal(
        pl.when(col("high") > col("entered")).then("entered"), pl.when(expires_at > step.until).then(expires_at)
    )
    keyed_state.put_rows(step, merged_ranges.with_columns(wake=timer), _EXPECTED_RANGE_SCHEMA, merged_ranges["key"])


def _report_expired_subjects(step: Step, ranges: pl.DataFrame, forget_after: int) -> pl.DataFrame:
    """Return a `subject_forgotten` finding item for each subject whose latest of `ranges` ends in `step`."""
    extensions = ranges.sort("subject_index", "known_at", "high")
    extensions = extensions.filter(col("high") == col("high").cum_max().over("subject_index"))
    extensions = extensions.filter(is_run_start("subject_index") | is_run_start("high"))
    has_successor = col("subject_index") == col("subject_index").shift(-1)
    extended_at = pl.when(has_successor).then(col("known_at").shift(-1)).otherwise(MAX_TIMESTAMP)
    expires_at = ceil_to_tick(col("high"))
    expired = extensions.filter(expires_at > col("known_at"), expires_at < extended_at, expires_at <= step.until)
    subject, duration = decode_group_key()[-1], format_duration(forget_after)
    message = pl.format(f'"{{}}" has been silent for {duration}, and owes nothing more until it sends again.', subject)
    return build_finding_items(
        expired, "subject_forgotten", message, known_at=expires_at, subject=subject, series=pl.lit(None)
    )
