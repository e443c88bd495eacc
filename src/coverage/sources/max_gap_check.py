"""Refuses an input with a gap longer than `max_gap`, so that a wrong date does not open decades of empty windows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from ..core.contracts.interfaces import StepSizeHints
from ..core.findings.aggregation import format_location
from ..errors import UsageError
from ..timestamps import MIN_TIMESTAMP, format_duration, format_timestamp
from .base import get_clock_times

_LOCATION_COLUMNS = ("observed_at", "origin", "partition", "position")


@dataclass(frozen=True, order=True)
class LocatedTimestamp:
    """A timestamp in microseconds, with the record or option that gave it."""

    timestamp: int
    location: str

    def __str__(self) -> str:
        return f"{self.location} ({format_timestamp(self.timestamp)})"


ContinuousRange = tuple[LocatedTimestamp, LocatedTimestamp]


def find_continuous_ranges(records: pl.DataFrame, max_gap: int) -> list[ContinuousRange]:
    """Return the first and last `observed_at` of each run of `records` with no gap over `max_gap` microseconds."""
    times = get_clock_times(records)
    rows = np.flatnonzero(times > MIN_TIMESTAMP)
    if not len(rows):
        return []
    rows = rows[np.argsort(times[rows], kind="stable")]  # quick, since they are mostly in order
    before_gaps = np.flatnonzero(np.diff(times[rows]) > max_gap)
    bound_rows = rows[np.stack([np.append(0, before_gaps + 1), np.append(before_gaps, -1)], axis=1).ravel()]
    bound_records = records[[name for name in _LOCATION_COLUMNS if name in records]][bound_rows]
    bounds = [
        LocatedTimestamp(*row) for row in bound_records.select("observed_at", format_location(bound_records)).rows()
    ]
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def check_max_gap(
    start: LocatedTimestamp,
    ranges: list[ContinuousRange],
    end: LocatedTimestamp,
    contracts: Iterable[StepSizeHints],
    max_gap: int,
) -> None:
    """Raise `UsageError` if `ranges` leave a gap between `start` and `end` in which a contract expects records for
    longer than `max_gap` microseconds.
    """
    previous = start
    for range_start, range_end in [
        *sorted(bounds for bounds in ranges if bounds[0].timestamp <= end.timestamp),
        (end, end),
    ]:
        durations = (
            contract.get_expected_duration(previous.timestamp, range_start.timestamp) for contract in contracts
        )
        if range_start.timestamp - previous.timestamp > max_gap and any(duration > max_gap for duration in durations):
            raise UsageError(
                f"Nothing was observed between {previous} and {range_start}, and the roster would expect records "
                "for all of that gap. If a date is wrong, correct it or start later with --from; if not, raise "
                f"`max_gap` in [policy], which is {format_duration(max_gap)}."
            )
        previous = max(previous, range_end)
