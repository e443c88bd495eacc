"""A replay's whole input, sorted by observation, and the statistics of the pass over it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import polars as pl
from polars import col

from ...columnar.frames import get_column_or_null
from ...policy import Policy
from ...timestamps import MIN_TIMESTAMP
from ..base import RawRecordLookup, get_clock_times
from ..input_errors import count_refusal_causes
from ..max_gap_check import ContinuousRange, find_continuous_ranges
from ..outliers import OutlierDetector, Spans
from .external_sort import ExternalSorter


@dataclass
class ScanStats:
    """Row counts, refusal causes, time ranges and source gaps that were collected while scanning a replay's input."""

    read_count: int = 0
    already_read_count: int = 0
    before_start_count: int = 0
    refused_count: int = 0
    causes: list[pl.DataFrame] = field(default_factory=list)
    """Columns: cause, count, example."""
    continuous_ranges: list[ContinuousRange] = field(default_factory=list)
    spans: list[Spans] = field(default_factory=list)
    unread_until: list[int] = field(default_factory=list)
    """Timestamps up to which records that precede the history's start may have been expected."""
    losses: list[str] = field(default_factory=list)
    """The messages of the source gaps whose records could have occurred at any time."""

    def merge(self, other: "ScanStats") -> None:
        """Add the counts of `other` to this object's, and concatenate their lists."""
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class SortedInput:
    """Collects decoded records in an external sorter, with their statistics."""

    def __init__(
        self, policy: Policy, directory: Path, outlier_detector: OutlierDetector, low: int, wall_clock: int
    ) -> None:
        """`directory` is for temporary files. The records observed before `low` stay unread."""
        self.directory, self.low, self.wall_clock = directory, low, wall_clock
        self._policy, self._outlier_detector = policy, outlier_detector
        self.sorter, self.stats = ExternalSorter(directory), ScanStats()
        self.latest_plausible = wall_clock + policy.policy.max_clock_skew
        """A record that is stamped later is refused."""

    def add_records(self, records: pl.DataFrame, is_already_read: pl.Expr | None) -> ScanStats:
        """Add `records` to the sorter, and return their statistics. Thread-safe.

        Rows that match `is_already_read` or were observed before `self.low` are counted but not added.
        """
        new_records = records if is_already_read is None else records.filter(~is_already_read)
        is_early = (col("observed_at") < self.low).fill_null(False)
        in_range = new_records.filter(~is_early) if self.low > MIN_TIMESTAMP else new_records
        stats = ScanStats(in_range.height, records.height - new_records.height, new_records.height - in_range.height)
        if stats.before_start_count:
            early = new_records.filter(is_early & pl.lit(get_clock_times(new_records) > MIN_TIMESTAMP))
            occurrences = early.select(
                get_column_or_null(early, "occurred_at", pl.Int64).max().fill_null(MIN_TIMESTAMP)
            )
            stats.unread_until = [occurrences.item()]
        if in_range.is_empty():
            return stats
        # A record with no plausible time is known at the first tick.
        is_timeless = col("observed_at").is_null() | (col("observed_at") > self.latest_plausible)
        self.sorter.add_records(
            in_range.with_columns(seen_at=pl.when(is_timeless).then(MIN_TIMESTAMP).otherwise("observed_at"))
        )
        if "reason" in in_range:
            stats.causes = [count_refusal_causes(in_range)]
            stats.refused_count = int(stats.causes[0]["count"].sum())
        stats.continuous_ranges = find_continuous_ranges(in_range, self._policy.policy.max_gap)
        stats.spans = [self._outlier_detector.find_spans(in_range, self.wall_clock)]
        return stats


class InputScanner(Protocol):
    """The interface of a replay's first pass, which decodes all records of files or topics into a `SortedInput`."""

    def scan_input(self, sorted_input: SortedInput, cursors: dict[str, Any], is_first_input: bool) -> None:
        """Decode the records that `cursors` do not mark as consumed into `sorted_input`. Blocks until all are read.

        `is_first_input` is True if the history has no records yet.
        """

    def detach_raw_bytes(self, records: pl.DataFrame) -> tuple[pl.DataFrame, RawRecordLookup]:
        """Return `records` without a `raw` column, and a function that looks up the raw bytes of selected rows."""

    def build_cursors(self, max_observed_at: int) -> dict[str, Any]:
        """Return the cursors, by name, to commit after consuming the records observed up to `max_observed_at`."""
