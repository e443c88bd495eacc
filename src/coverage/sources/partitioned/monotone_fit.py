"""The non-decreasing clock that the timestamps of a partition, in their order, agree on."""

import numpy as np
from numpy.typing import NDArray


def fit_isotonic_regression(ticks: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the lowest isotonic median regression of `ticks`.

    The fit reaches a tick at the first index from which on, for every length, most of `ticks` have reached it. So a
    minority of early or late values moves it nowhere, whatever the size of their error. Sorted input is its own fit.
    """
    highest_before = np.maximum.accumulate(ticks)
    lowest_after = np.minimum.accumulate(ticks[::-1])[::-1]
    rows = np.flatnonzero(highest_before > lowest_after)
    if not len(rows):
        return ticks
    distinct_ticks, ranks = np.unique(ticks[rows], return_inverse=True)
    # A segment ends where nothing before it is higher than anything after it; each is fitted by itself.
    segment_starts = np.flatnonzero(np.append(True, highest_before[rows[:-1]] <= lowest_after[rows[1:]]))
    segment_lengths = np.diff(segment_starts, append=len(rows))
    low = np.repeat(np.minimum.reduceat(ranks, segment_starts), segment_lengths)
    high = np.repeat(np.maximum.reduceat(ranks, segment_starts), segment_lengths)
    fit = ticks.copy()
    while len(rows):  # a binary search on the rank of every row at once
        middle = (low + high + 1) // 2
        is_below = _find_rows_below(ranks < middle, np.flatnonzero(np.diff(low, prepend=-1)))
        low, high = np.where(is_below, low, middle), np.where(is_below, middle - 1, high)
        is_open = low < high
        fit[rows[~is_open]] = distinct_ticks[low[~is_open]]
        rows, ranks, low, high = rows[is_open], ranks[is_open], low[is_open], high[is_open]
    return fit


def _find_rows_below(votes_below: NDArray[np.bool_], segment_starts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return a mask of the rows whose fitted value is below the binary search's current threshold.

    In each segment (beginning at `segment_starts`), it selects the longest prefix that maximizes the number of True
    minus the number of False values in `votes_below`.
    """
    row_count = len(votes_below)
    indexes, votes = np.arange(row_count), np.where(votes_below, 1, -1)
    majorities = np.cumsum(votes)
    best_majority, last_index = np.divmod(
        np.maximum.reduceat(majorities * row_count + indexes, segment_starts), row_count
    )
    beats_empty_prefix = best_majority >= (majorities - votes)[segment_starts]
    prefix_ends = np.where(beats_empty_prefix, last_index, -1)
    return indexes <= np.repeat(prefix_ends, np.diff(segment_starts, append=row_count))
