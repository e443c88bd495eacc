"""Converts between timestamps and the indexes of the slots in a window."""

from collections.abc import Callable
from functools import cache

import polars as pl
from polars import col

from ...entries import Role, build_role_column
from ...windows import TumblingWindows


class SlotGrid:
    """Divides windows into slots. Each expression reads `window`, and the slot length `every` in microseconds."""

    def __init__(self, windows: TumblingWindows) -> None:
        self._windows = windows

    def get_slot_at(self, timestamp: pl.Expr) -> pl.Expr:
        """Return the index of the slot that contains `timestamp`."""
        return self._windows.get_elapsed_time(timestamp, col("every")) // col("every")

    def get_first_slot_at_or_after(self, timestamp: pl.Expr) -> pl.Expr:
        """Return the index of the first slot that begins at or after `timestamp`."""
        return -(-self._windows.get_elapsed_time(timestamp, col("every")) // col("every"))

    def get_slot_start(self, slot: pl.Expr) -> pl.Expr:
        """Return the timestamp at which the slot with the index `slot` begins."""
        return self._windows.add_elapsed_time(slot * col("every"), col("every"))

    def clip_to_window(self, timestamp: pl.Expr) -> pl.Expr:
        """Return `timestamp`, limited to the range from the window's start to its end."""
        return timestamp.clip(col("window"), self._windows.get_end(col("window")))

    def build_expected_ranges(self, ranges: pl.DataFrame, get_end_slot: Callable[[pl.Expr], pl.Expr]) -> pl.DataFrame:
        """Return the time `ranges` as `EXPECTED_RANGE` entries, whose `low` and `high` are slot indexes.

        `get_end_slot` maps a range's `high` to the first slot that the range excludes.
        """
        clipped = ranges.with_columns(self.clip_to_window(col("low", "high")))
        return clipped.with_columns(
            build_role_column(Role.EXPECTED_RANGE),
            low=self.get_first_slot_at_or_after(col("low")),
            high=get_end_slot(col("high")),
        )


@cache
def get_slot_timestamp() -> pl.Expr:
    """Return a timestamp in an entry's slot: `placed_at` if jitter has shifted the entry, and else `occurred_at`."""
    return pl.coalesce("placed_at", "occurred_at")
