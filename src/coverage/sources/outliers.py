"""Timestamp outliers: the few first or last records that set neither the start nor the end of a history."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..core.contracts.interfaces import StepSizeHints
from ..policy import Policy
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND
from .base import ReadRange, get_clock_times

_RECORDS_PER_OUTLIER = 20
_WALL_CLOCK_TOLERANCE = 10 * SECOND  # between hosts; a timestamp within it is not worth a finding

Spans = NDArray[np.int64]
"""A row for each run of observations that lie close together: the first, the last, and their count."""


@dataclass(frozen=True)
class ObservedRange:
    """The first and last `observed_at` (microseconds) excluding outliers, and whether each end has outliers."""

    first: int
    last: int
    has_leading_outliers: bool
    has_trailing_outliers: bool


def make_span(first: int, last: int, record_count: int) -> Spans:
    """Return a `Spans` array of one row: `record_count` records observed from `first` to `last` (microseconds)."""
    return np.array([[first, last, record_count]], np.int64)


def flag_outliers(records: pl.DataFrame, min_observed_at: int, max_observed_at: int) -> pl.DataFrame:
    """Return `records` with `is_outlier` true where `observed_at` is outside [`min_observed_at`, `max_observed_at`].

    The column is null for the other rows, and is not added if there is no outlier.
    """
    times = get_clock_times(records)
    is_outlier = pl.Series(
        "is_outlier", (times > MIN_TIMESTAMP) & ((times < min_observed_at) | (times > max_observed_at))
    )
    return records.with_columns(is_outlier.set(~is_outlier, None)) if is_outlier.any() else records


class OutlierDetector:
    """Detects outliers in `observed_at` at the start and the end of an input.

    The first or last records are outliers if they are at most 5% of all records, and their distance from the others
    exceeds both the time span of the others and a minimum that depends on the policy.
    """

    def __init__(self, policy: Policy, contracts: Iterable[StepSizeHints], read_range: ReadRange) -> None:
        self._max_clock_skew = policy.policy.max_clock_skew
        # Where time alone makes nothing expected, an early or late record creates no expectation. It keeps its
        # own tick then, unless it would advance the clock without `--final`, or is more than `max_gap` away.
        is_expected_by_time = any(contract.get_max_step_span(1) is not None for contract in contracts)
        distance = self._max_clock_skew if is_expected_by_time else max(policy.policy.max_gap, self._max_clock_skew)
        self._min_leading_distance = MAX_TIMESTAMP if read_range.start is not None else distance
        self._min_trailing_distance = distance if read_range.is_final else self._max_clock_skew
        if read_range.until is not None or read_range.is_live:
            self._min_trailing_distance = MAX_TIMESTAMP

    def find_spans(self, records: pl.DataFrame, wall_clock: int) -> Spans:
        """Return (first, last, count) for each run of `observed_at` values at most `max_clock_skew` apart.

        Refused `records` and those observed after `wall_clock` are ignored.
        """
        times = get_clock_times(records)
        times = np.sort(
            times[(times > MIN_TIMESTAMP) & (times <= wall_clock)], kind="stable"
        )  # quick on nearly sorted input
        starts = np.flatnonzero(np.diff(times, prepend=MIN_TIMESTAMP) > self._max_clock_skew)
        counts = np.diff(starts, append=len(times))
        return np.stack([times[starts], times[starts + counts - 1], counts], axis=1)

    def find_range(
        self, spans: Iterable[Spans], continues_until: int | None = None, is_contradicted: bool = False
    ) -> ObservedRange | None:
        """Return the time range of `spans` without leading and trailing outliers, or None if `spans` is empty.

        If `continues_until` is set, more records follow up to that timestamp: there are no trailing outliers, and one
        leading outlier is allowed whatever the record count. `is_contradicted` means that records with earlier
        timestamps follow the latest ones, and raises the maximum share of outliers from 5% to under 50%.
        """
        rows = np.concatenate([np.empty((0, 3), np.int64), *spans])
        if not len(rows):
            return None
        firsts, lasts, counts = rows[np.argsort(rows[:, 0], kind="stable")].T
        lasts = np.maximum.accumulate(lasts)
        distances, counts_before, total_count = firsts[1:] - lasts[:-1], np.cumsum(counts)[:-1], int(counts.sum())
        max_count = (total_count - 1) // 2 if is_contradicted else total_count // _RECORDS_PER_OUTLIER
        # Each cut is the index of the span that precedes it, outermost first.
        leading = np.flatnonzero(counts_before <= max(max_count, continues_until is not None))
        trailing = np.flatnonzero(total_count - counts_before <= max_count * (continues_until is None))[::-1]
        leading = leading[distances[leading] > self._min_leading_distance]
        trailing = trailing[distances[trailing] > self._min_trailing_distance]
        while True:
            first = int(firsts[leading[-1] + 1] if len(leading) else firsts[0])
            last = int(lasts[trailing[-1]] if len(trailing) else lasts[-1])
            span = max(last, continues_until or last) - first
            wide_leading, wide_trailing = (cuts[distances[cuts] > span] for cuts in (leading, trailing))
            if len(wide_leading) + len(wide_trailing) == len(leading) + len(trailing):
                return ObservedRange(first, last, bool(len(leading)), bool(len(trailing)))
            leading, trailing = wide_leading, wide_trailing

    def get_max_inlier_timestamp(self, observed: ObservedRange | None, wall_clock: int) -> int:
        """Return the latest `observed_at` that is not an outlier: `observed.last` if there are trailing outliers, else
        `wall_clock` plus a tolerance.
        """
        return observed.last if observed and observed.has_trailing_outliers else wall_clock + _WALL_CLOCK_TOLERANCE
