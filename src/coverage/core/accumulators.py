"""Accumulators: computes each scope version's measures at each tick from the deltas that entries add."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ..columnar.hash_grouping import HashGroups
from ..columnar.sorting import compute_lexical_order
from ..timestamps import MIN_TIMESTAMP, ceil_to_tick
from .entries import Role, get_event_weight, has_role
from .statistics import PartialAggregates, Statistic

VERSION_TICK_COLUMNS = ["version", "tick"]
COUNTERS = ("events", "duplicates", "collisions", "late", "retracted")
NEWEST = ("newest_occurred_at", "newest_observed_at")
POSTPONED = "postponed_to"
"""An optional maximum measure. It postpones the deadline and the stable result, but not the first result."""


def is_known_by(deadline: pl.Expr) -> pl.Expr:
    """Return an expression for whether an entry's record was known by `deadline`, rounded up to a tick."""
    return (pl.coalesce("arrived_at", "known_at") <= ceil_to_tick(deadline)).fill_null(False)


def get_counter_deltas(on_time: pl.Expr) -> dict[str, pl.Expr]:
    """Return, by column name, an expression for each entry's contribution to `COUNTERS` and `NEWEST`.

    `on_time` is true for an entry whose event occurred by its deadline. Only such an event can count as `late`.
    """
    is_event = has_role(Role.EVENT)
    is_late = (on_time & (pl.coalesce("arrived_at", "known_at") > col("first_due"))).fill_null(False)
    return {
        "events": get_event_weight(),
        "duplicates": has_role(Role.DUPLICATE),
        "collisions": has_role(Role.COLLISION),
        "late": get_event_weight() * is_late,
        "retracted": has_role(Role.RETRACTION),
        "newest_occurred_at": pl.when(is_event).then("occurred_at"),
        "newest_observed_at": pl.when(is_event).then("observed_at"),
    }


@dataclass(frozen=True)
class AccumulatorSchema:
    """Declares the measures (sums, maxima and statistics) that a scope accumulates, and aggregates their deltas."""

    sums: tuple[str, ...]
    maxima: tuple[str, ...] = NEWEST
    statistics: tuple[Statistic, ...] = ()

    @cached_property
    def initial_values(self) -> dict[str, float]:
        """The value of each measure before any delta."""
        parts = {name: value for statistic in self.statistics for name, value in statistic.initial_values.items()}
        return dict.fromkeys(self.sums, 0) | dict.fromkeys(self.maxima, MIN_TIMESTAMP) | parts

    @cached_property
    def initial_row(self) -> pl.DataFrame:
        """`initial_values` as a frame of one row."""
        return pl.DataFrame([self.initial_values], self.schema)

    @cached_property
    def schema(self) -> dict[str, pl.DataType]:
        """The Polars type of each measure by name: Int64 if its initial value is an integer, else Float64."""
        return {
            name: pl.Int64() if isinstance(value, int) else pl.Float64() for name, value in self.initial_values.items()
        }

    def reduce_deltas(self, deltas: pl.DataFrame, is_counted: pl.Series) -> pl.DataFrame:
        """Return one merged delta for each scope version and tick, from the `deltas` where `is_counted` is true."""
        groups = HashGroups(deltas["version"], deltas["tick"].set(~is_counted, MIN_TIMESTAMP))
        measures = [
            *(pl.Series(name, groups.compute_sums(deltas[name])) for name in self.sums),
            *(pl.Series(name, groups.compute_maxima(deltas[name], MIN_TIMESTAMP)) for name in self.maxima),
            *(
                part
                for statistic in self.statistics
                for part in statistic.aggregate_readings(deltas, groups.numbers, len(groups.firsts))
            ),
        ]
        return deltas[VERSION_TICK_COLUMNS][groups.firsts].hstack(measures).filter(is_counted.gather(groups.firsts))

    def accumulate_deltas(self, *delta_frames: pl.DataFrame) -> pl.DataFrame:
        """Return the accumulator value at each scope version and tick of `delta_frames`, sorted by both.

        A frame may omit a measure that it does not change.
        """
        versions, ticks = (
            np.concatenate([frame[name].to_numpy() for frame in delta_frames]) for name in VERSION_TICK_COLUMNS
        )
        order = compute_lexical_order(versions, ticks)
        versions, ticks, rows = versions[order], ticks[order], np.arange(len(order))
        sorted_indexes = np.empty_like(rows)
        sorted_indexes[order] = rows
        indexes_by_frame = np.split(sorted_indexes, np.cumsum([frame.height for frame in delta_frames])[:-1])
        is_version_start = np.diff(versions.astype(np.int64), prepend=-1) != 0
        version_starts = np.maximum.accumulate(np.where(is_version_start, rows, 0))
        is_tick_start = is_version_start | (ticks != np.roll(ticks, 1))
        tick_ends = np.flatnonzero(np.roll(is_tick_start, -1))
        strides = _compute_scan_strides(rows - version_starts)

        def gather_sorted_deltas(name: str) -> NDArray[Any]:
            """Return the deltas of the measure `name` in sorted order, with its initial value where one is absent."""
            initial = self.initial_values[name]
            values = np.full(len(order), initial)
            for frame, indexes in zip(delta_frames, indexes_by_frame, strict=True):
                if name in frame:
                    column = frame[name]
                    values[indexes] = (column.fill_null(initial) if column.has_nulls() else column).to_numpy()
            return values

        result = {"version": versions[tick_ends], "tick": ticks[tick_ends]}
        sum_starts = version_starts[tick_ends]
        for name in self.sums:
            totals = np.concatenate([[0], np.cumsum(gather_sorted_deltas(name))])
            result[name] = totals[tick_ends + 1] - totals[sum_starts]
        scans = [
            ({name: name for name in self.maxima}, _merge_maxima),
            *((statistic.columns, statistic.merge_parts) for statistic in self.statistics),
        ]
        for columns, merge in scans:
            parts = {part: gather_sorted_deltas(name) for part, name in columns.items()}
            parts = _compute_prefix_scan(parts, strides, merge)
            result |= {columns[part]: values[tick_ends] for part, values in parts.items()}
        return pl.DataFrame([pl.Series(name, values) for name, values in result.items()])


def _merge_maxima(earlier: PartialAggregates, later: PartialAggregates) -> PartialAggregates:
    """Return the elementwise maximum of `earlier` and `later` for each measure."""
    return {name: np.maximum(earlier[name], later[name]) for name in earlier}


def _compute_scan_strides(rank: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """Return, for each level k, the indexes of the rows whose `rank` in their scope version is at least 2**k."""
    strides, rows = list[NDArray[np.intp]](), np.flatnonzero(rank)
    while len(rows):
        strides.append(rows)
        rows = rows[rank[rows] >= 1 << len(strides)]
    return strides


def _compute_prefix_scan(
    parts: PartialAggregates,
    strides: list[NDArray[np.intp]],
    merge: Callable[[PartialAggregates, PartialAggregates], PartialAggregates],
) -> PartialAggregates:
    """Merge each row of `parts`, in place, with the preceding rows of its scope version, and return `parts`.

    This Hillis-Steele scan is ten times faster than a window function.
    """
    for level, rows in enumerate(strides):
        before = rows - (1 << level)
        earlier = {part: values[before] for part, values in parts.items()}
        later = {part: values[rows] for part, values in parts.items()}
        for part, values in merge(earlier, later).items():
            parts[part][rows] = values
    return parts
