"""Source gaps: the time ranges in which records were lost before they were read."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick

SourceGap = tuple[int, int]
"""(`low`, `high`), in microseconds: the lost records would have been known at `low` or later, and neither occurred
nor were observed after `high`. `low` is `MIN_TIMESTAMP` for the records that precede the history's start."""


def overlaps_gap(gaps: Sequence[SourceGap], earliest: pl.Expr, latest: pl.Expr) -> pl.Expr:
    """Return whether one of `gaps` overlaps the closed range from `earliest` to `latest`; false if either is null."""
    if not gaps:
        return pl.lit(False)
    gap_starts, gap_ends = np.array(sorted(gaps), np.int64).T
    running_max_end = pl.Series(np.append(2 * MIN_TIMESTAMP, np.maximum.accumulate(gap_ends)))
    started_gap_count = pl.lit(pl.Series(gap_starts)).search_sorted(latest.fill_null(2 * MIN_TIMESTAMP), side="right")
    return (pl.lit(running_max_end).gather(started_gap_count) >= earliest).fill_null(False)


def find_next_gap_tick(gaps: Sequence[SourceGap], tick: pl.Expr) -> pl.Expr:
    """Return the first tick later than `tick` at which one of `gaps` begins, or null."""
    gap_ticks = pl.Series([*sorted(ceil_to_tick(gap_start) for gap_start, _ in gaps), MAX_TIMESTAMP], dtype=pl.Int64)
    next_gap_tick = pl.lit(gap_ticks).gather(
        pl.lit(gap_ticks).search_sorted(tick.fill_null(MAX_TIMESTAMP - 1), side="right")
    )
    return pl.when(next_gap_tick < MAX_TIMESTAMP).then(next_gap_tick)


def has_gap_starting_in(gaps: Sequence[SourceGap], after: int, until: int) -> bool:
    """Return whether one of `gaps` begins in the ticks (`after`, `until`]."""
    return any(after < gap_start <= until for gap_start, _ in gaps)
