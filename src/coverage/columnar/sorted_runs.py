"""An in-memory log-structured multimap, in which the cost of a lookup depends on the rows that it returns."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from .frames import concat_frames
from .sorting import compute_sort_order

Keys = NDArray[np.uint64]
_MAX_RUNS = 5
_MAX_CHUNKS = 8  # per run; Polars gathers from this many without a binary search
_SMALL_RUN_ROWS = 20_000
_MAX_MERGE_ROWS = 2_000_000  # bounds the duration and the memory of one merge


@dataclass
class _SortedRun:
    """Rows in insertion order, with a sorted index of their keys."""

    keys: Keys
    """The key of each row, in ascending order."""
    order: NDArray[np.uint32]
    """The index in `rows` of each key."""
    rows: pl.DataFrame
    timestamp: int
    """The timestamp with which the newest of `rows` were added."""


class SortedRuns:
    """A multimap from 64-bit keys to frame rows, stored as sorted runs. Lookups return rows in insertion order."""

    def __init__(self, key_column: str | None = None) -> None:
        """Create an empty multimap. If `key_column` is given, lookups return each row's key in that column."""
        self._runs: list[_SortedRun] = []
        self._key_column = key_column

    def __len__(self) -> int:
        return sum(len(run.keys) for run in self._runs)

    def add_rows(self, keys: Keys, rows: pl.DataFrame, timestamp: int = 0) -> None:
        """Append `rows`, each under its element of `keys`, as a new run, and merge adjacent small runs.

        `timestamp` is stored with the run, and determines when `expire_runs` drops it.
        """
        if rows.is_empty():
            return
        order = compute_sort_order(keys)
        self._runs.append(_SortedRun(keys.take(order), order.astype(np.uint32), rows, timestamp))
        # Most rows are evicted soon, so large runs are merged only when there are more than `_MAX_RUNS`.
        while merged_sizes := [len(older.keys) + len(newer.keys) for older, newer in pairwise(self._runs)]:
            if min(merged_sizes) > (_MAX_MERGE_ROWS if len(self._runs) > _MAX_RUNS else _SMALL_RUN_ROWS):
                break
            index = merged_sizes.index(min(merged_sizes))
            self._runs[index : index + 2] = [_merge_runs(*self._runs[index : index + 2])]

    def find_keys(self, keys: Keys) -> list[pl.DataFrame]:
        """Return the rows that have one of `keys`, as one frame for each run that has any."""
        keys = keys if (keys[1:] >= keys[:-1]).all() else np.sort(keys)
        return self._search_ranges(keys, keys)

    def find_ranges(self, lows: Keys, highs: Keys) -> list[pl.DataFrame]:
        """Return the rows whose key is in one of the closed ranges from `lows` to `highs`, each row once."""
        # Sorting the bounds separately gives different ranges with the same union.
        return self._search_ranges(np.sort(lows), np.sort(highs))

    def _search_ranges(self, lows: Keys, highs: Keys) -> list[pl.DataFrame]:
        """Return, as one frame per run, the rows with a key in a closed range from `lows` to `highs` (both sorted)."""
        found = []
        for run in self._runs:
            # Where keys increase with time, most ranges lie entirely outside an older run.
            overlapping = slice(np.searchsorted(highs, run.keys[0]), np.searchsorted(lows, run.keys[-1], side="right"))
            starts = _search_sorted(run.keys, lows[overlapping], "left")
            has_match = run.keys.take(starts) <= highs[overlapping]
            if has_match.any():
                stops = _search_sorted(run.keys, highs[overlapping][has_match], "right")
                found.append(self._gather_rows(run, _expand_index_ranges(starts[has_match], stops)))
        return found

    def _gather_rows(self, run: _SortedRun, key_indexes: NDArray[np.intp]) -> pl.DataFrame:
        """Return the rows of `run` whose keys are at `key_indexes`, in insertion order."""
        rows = run.order.take(key_indexes)
        if self._key_column is None:
            return run.rows[np.sort(rows)]
        order = np.argsort(rows)
        return run.rows[rows.take(order)].hstack([pl.Series(self._key_column, run.keys.take(key_indexes.take(order)))])

    def get_all_rows(self) -> pl.DataFrame:
        """Return the rows of all runs as one frame, in insertion order."""
        return concat_frames(run.rows for run in self._runs)

    def retain_ranges(self, lows: Keys, highs: Keys) -> None:
        """Compact the runs by dropping the rows whose key is outside the sorted closed ranges from `lows` to `highs`.

        A run is compacted only when at least half of its rows are outside.
        """
        for run in self._runs:
            starts, stops = np.searchsorted(run.keys, lows), np.searchsorted(run.keys, highs, side="right")
            if 2 * (stops - starts).sum() <= len(run.keys):
                retained_indexes = _expand_index_ranges(starts, stops)
                is_retained = np.zeros(len(run.keys), np.bool_)
                is_retained[run.order[retained_indexes]] = True
                renumbered = np.cumsum(is_retained, dtype=np.uint32) - np.uint32(1)
                run.keys, run.order, run.rows = (
                    run.keys[retained_indexes],
                    renumbered[run.order[retained_indexes]],
                    run.rows.filter(is_retained),
                )
        self._runs = [run for run in self._runs if len(run.keys)]

    def expire_runs(self, timestamp: int) -> int | None:
        """Drop the runs with no row newer than `timestamp`. Return the newest dropped timestamp, or None."""
        dropped = [run.timestamp for run in self._runs if run.timestamp <= timestamp]
        self._runs = [run for run in self._runs if run.timestamp > timestamp]
        return max(dropped, default=None)


def _search_sorted(keys: Keys, search_keys: Keys, side: Literal["left", "right"]) -> NDArray[np.intp]:
    """Return the insertion indexes of `search_keys` in `keys`, in half the time of `np.searchsorted`."""
    return pl.Series(keys).search_sorted(pl.Series(search_keys), side).to_numpy().astype(np.intp)


def _merge_runs(older: _SortedRun, newer: _SortedRun) -> _SortedRun:
    """Return one run with the rows of `older` followed by those of `newer`, and with the timestamp of `newer`."""
    keys = np.concatenate([older.keys, newer.keys])
    order = np.concatenate([older.order, newer.order + np.uint32(len(older.keys))])
    merge_order = np.argsort(keys, kind="stable")  # linear on two sorted runs
    rows = concat_frames([older.rows, newer.rows])
    rows = rows.rechunk() if rows.height <= _SMALL_RUN_ROWS or rows.n_chunks() > _MAX_CHUNKS else rows
    return _SortedRun(keys.take(merge_order), order.take(merge_order), rows, newer.timestamp)


def _expand_index_ranges(starts: NDArray[np.intp], stops: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the sorted, distinct indexes in the half-open ranges [`starts`, `stops`). `starts` must be sorted."""
    max_stops = np.maximum.accumulate(stops)
    starts = np.maximum(starts, np.concatenate([[0], max_stops])[:-1])
    lengths = max_stops - starts
    indexes: NDArray[np.intp] = np.repeat(max_stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
    return indexes


def evaluate_keys(frame: pl.DataFrame, key: pl.Expr) -> Keys:
    """Return the value of the UInt64 expression `key` for each row of `frame`."""
    return frame.select(key).to_series().to_numpy()
