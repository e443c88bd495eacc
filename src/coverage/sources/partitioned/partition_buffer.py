"""One partition or followed file: its clock, and the records that wait for the clocks of the others."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ...columnar.frames import concat_frames, estimate_bytes
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, ceil_to_tick
from ..base import get_clock_times
from .connector import LostRange
from .monotone_fit import fit_isotonic_regression

_MAX_CONFIRMATION_AGE = 2 * SECOND
"""Beyond the settle time. Within it, a partition's records are so new that the wall clock confirms them."""


@dataclass
class PendingGap:
    """A `LostRange` with its time bounds `low` and `high` (microseconds), each None until adjacent records set it."""

    lost: LostRange
    low: int | None = None
    high: int | None = None


class PartitionBuffer:
    """Buffers one partition's records, and assigns each a non-decreasing timestamp `seen_at`.

    A record is *undecided* until later records, the source or the wall clock confirm its observation time. It is then
    *decided*: it has its `seen_at`, and `take_until` can return it.
    """

    def __init__(self, offset: int, closed_tick: int, max_clock_skew: int, settle: int) -> None:
        self.next_offset = offset
        """The offset after all that has been added."""
        self.closed_tick = closed_tick
        """No further record can be known at this tick or before."""
        self.first_seen_at: int | None = None
        self.newest_seen_at = MIN_TIMESTAMP
        self.has_ended = False
        self.size_bytes = 0
        """The estimated size of the decided records."""
        self.newest_skipped_occurrence = MIN_TIMESTAMP
        """The latest `occurred_at` of the records that `skip_before` has dropped."""
        self.undecided = pl.DataFrame()
        self._max_clock_skew, self._settle = max_clock_skew, settle
        self._skip_limit = self._confirmed_tick = MIN_TIMESTAMP
        self._decided: deque[tuple[pl.DataFrame, int]] = deque()
        self._gaps: list[PendingGap] = []

    @property
    def clock(self) -> int:
        """The last tick whose records and source gaps are all final; `MAX_TIMESTAMP` once the partition has ended."""
        if self.has_ended:
            return MAX_TIMESTAMP
        unbounded = (ceil_to_tick(gap.low) - SECOND for gap in self._gaps if gap.low is not None and gap.high is None)
        return min([self.closed_tick, *unbounded])

    @property
    def cursor_offset(self) -> int:
        """The offset from which a restart must read: that of the first buffered record or gap, else `next_offset`."""
        first_rows = self._decided[0][0] if self._decided else self.undecided
        buffered = [first_rows["offset"][0]] if first_rows.height else []
        return min([*buffered, *(gap.lost.first_offset for gap in self._gaps)], default=self.next_offset)

    @property
    def has_input(self) -> bool:
        """Whether a record or a gap has yet to be taken."""
        return bool(self._decided or self._gaps or self.undecided.height)

    @property
    def decided(self) -> list[pl.DataFrame]:
        """The buffered frames whose records have been assigned a `seen_at`, in order."""
        return [rows for rows, _ in self._decided]

    def estimate_bytes_until(self, tick: int) -> int:
        """Return the total size in bytes of the buffered frames whose first `seen_at` is at or before `tick`."""
        return sum(size for rows, size in self._decided if rows["seen_at"][0] <= tick)

    def add_records(self, records: pl.DataFrame, wall_clock: int, lookahead_count: int) -> None:
        """Buffer `records`; assign `seen_at` to those that are confirmed or followed by `lookahead_count` records."""
        self.undecided = concat_frames([self.undecided, records])
        is_current = self._confirmed_tick >= wall_clock - self._settle - _MAX_CONFIRMATION_AGE
        self._decide_records(wall_clock, MAX_TIMESTAMP if is_current else self.closed_tick, lookahead_count)

    def add_gap(self, lost: LostRange, wall_clock: int) -> None:
        """Buffer `lost` as a pending source gap. Call this before adding the records of the same poll."""
        high = wall_clock + self._max_clock_skew if lost.resume_offset is None else None
        self._gaps.append(PendingGap(lost, high=high))
        if self.undecided.is_empty() and lost.first_offset <= self.next_offset:
            self._gaps[-1].low = self._get_min_next_seen_at()

    def decide_until(self, tick: int, wall_clock: int) -> None:
        """Assign `seen_at` to the buffered records up to `tick`, up to which the source has delivered everything."""
        self._decide_records(wall_clock, tick, lookahead_count=None)

    def advance_idle_watermark(self, tick: int, wall_clock: int) -> None:
        """Advance `closed_tick` to `tick` for a caught-up partition, and bound its gaps. Call `decide_until` first."""
        self._set_remaining_gap_bounds(wall_clock)
        self._confirmed_tick, self.closed_tick = tick, max(self.closed_tick, tick)

    def mark_ended(self, wall_clock: int) -> None:
        """Mark the partition as fully read: assign `seen_at` to all remaining records, and bound all pending gaps."""
        self.decide_until(MAX_TIMESTAMP, wall_clock)
        self._set_remaining_gap_bounds(wall_clock)
        self.has_ended = True

    def skip_before(self, timestamp: int) -> None:
        """Drop the buffered and future records whose `observed_at` and `seen_at` are both before `timestamp`."""
        self._skip_limit, decided = timestamp, self.decided
        self._decided, self.size_bytes = deque(), 0
        for rows in decided:
            self._append_decided_records(rows)

    def take_until(self, until: int) -> tuple[list[pl.DataFrame], list[PendingGap]]:
        """Remove and return the records and the gaps up to the tick `until`, which must not be past `clock`."""
        taken = []
        while self._decided and self._decided[0][0]["seen_at"][0] <= until:
            rows, size = self._decided.popleft()
            taken_count = rows["seen_at"].search_sorted(until, side="right")
            remaining_size = size * (rows.height - taken_count) // rows.height
            taken.append(rows.head(taken_count))
            self.size_bytes -= size - remaining_size
            if taken_count < rows.height:
                self._decided.appendleft((rows.slice(taken_count), remaining_size))
        gaps = [gap for gap in self._gaps if gap.low is not None and gap.low <= until and gap.high is not None]
        self._gaps = [gap for gap in self._gaps if gap not in gaps]
        return taken, gaps

    def _get_min_next_seen_at(self) -> int:
        """Return the lowest `seen_at` that the next record can get."""
        return max(self.newest_seen_at, self.closed_tick + 1)

    def _set_remaining_gap_bounds(self, wall_clock: int) -> None:
        """Set each gap's missing bounds: `low` to the next possible `seen_at`, `high` to `wall_clock` plus the skew."""
        for gap in self._gaps:
            gap.low = self._get_min_next_seen_at() if gap.low is None else gap.low
            gap.high = wall_clock + self._max_clock_skew if gap.high is None else gap.high

    def _set_gap_bounds(self, offsets: pl.Series, seen_at: NDArray[np.int64], timed_rows: NDArray[np.intp]) -> None:
        """Set the time bounds of pending gaps from the `seen_at` of the records just before and after them.

        `offsets` and `seen_at` describe the newly decided records; `timed_rows` indexes those with a valid timestamp.
        """
        for gap in self._gaps:
            before_count = offsets.search_sorted(gap.lost.first_offset)
            if gap.low is None and (before_count < len(offsets) or self.undecided.is_empty()):
                gap.low = int(seen_at[before_count - 1]) if before_count else self._get_min_next_seen_at()
            if gap.high is None and gap.lost.resume_offset is not None:
                following = timed_rows[timed_rows >= offsets.search_sorted(gap.lost.resume_offset)]
                # A lost record may have come from a producer whose clock is fast.
                gap.high = int(seen_at[following[0]]) + self._max_clock_skew if len(following) else None

    def _append_decided_records(self, rows: pl.DataFrame) -> None:
        """Queue the decided `rows`, except those that `skip_before` excludes, and update `size_bytes`."""
        if rows["seen_at"][0] < self._skip_limit:
            rows = self._drop_early_records(rows)
        if rows.height:
            size_bytes = estimate_bytes(rows)
            self._decided.append((rows, size_bytes))
            self.size_bytes += size_bytes

    def _drop_early_records(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` without those before the `skip_before` limit, and update `newest_skipped_occurrence`.

        A row without a valid timestamp is dropped if a later row is dropped.
        """
        times, is_before_limit = get_clock_times(rows), (rows["seen_at"] < self._skip_limit).to_numpy()
        is_early = is_before_limit & (times > MIN_TIMESTAMP) & (times < self._skip_limit)
        if not is_early.any():
            return rows
        newest = rows["occurred_at"].filter(is_early).drop_nulls().to_numpy() if "occurred_at" in rows else times[:0]
        self.newest_skipped_occurrence = int(newest.max(initial=self.newest_skipped_occurrence))
        precedes_early = np.logical_or.accumulate(is_early[::-1])[::-1]
        return rows.filter(~(precedes_early & (times < self._skip_limit)))

    def _decide_records(self, wall_clock: int, trusted_tick: int, lookahead_count: int | None) -> None:
        """Assign `seen_at` to a prefix of `undecided` by isotonic regression, queue it, and advance `closed_tick`.

        The prefix has the records whose fitted tick is at most `trusted_tick`, and those that are followed by at least
        `lookahead_count` records (unless that is None).
        """
        records, min_seen_at = self.undecided, self._get_min_next_seen_at()
        if records.is_empty():
            return
        times = get_clock_times(records)
        timed_rows = np.flatnonzero((times > MIN_TIMESTAMP) & (times <= wall_clock))
        timestamps = np.maximum(times[timed_rows], min_seen_at)
        fit = fit_isotonic_regression(ceil_to_tick(timestamps))
        timed_count = int(np.searchsorted(fit, trusted_tick, side="right"))
        if lookahead_count is not None:
            timed_count = max(timed_count, int(np.searchsorted(timed_rows, records.height - lookahead_count)))
        row_count = records.height
        if timed_count < len(timed_rows):  # a message may give several records, and those stay together
            row_count = records["offset"].search_sorted(records["offset"][int(timed_rows[timed_count])])
            timed_count = int(np.searchsorted(timed_rows, row_count))
        if not row_count:
            return
        # A timestamp that the fit contradicts takes that of the records before it, as far as the fit allows.
        is_fitted = ceil_to_tick(timestamps) == fit
        seen_at = np.full(row_count, min_seen_at)
        seen_at[timed_rows[:timed_count]] = np.maximum(np.where(is_fitted, timestamps, fit - SECOND + 1), min_seen_at)[
            :timed_count
        ]
        seen_at = np.maximum.accumulate(seen_at)
        decided, self.undecided = records.head(row_count), records.slice(row_count)
        self._set_gap_bounds(decided["offset"], seen_at, timed_rows[:timed_count])
        if timed_count:
            if self.first_seen_at is None:
                self.first_seen_at = int(timestamps[is_fitted.argmax()])
                seen_at[timed_rows[0] :] = np.maximum(seen_at[timed_rows[0] :], self.first_seen_at)
            self.newest_seen_at = int(seen_at[-1])
            self.closed_tick = max(self.closed_tick, ceil_to_tick(self.newest_seen_at) - SECOND)
        elif self.first_seen_at is None and (times[:row_count] > wall_clock).any():
            self.first_seen_at = wall_clock
        decided = decided.hstack([pl.Series("seen_at", seen_at)])
        if "input" in decided or "item" in decided:
            decided = decided.with_columns(col("seen_at").max().over("offset"))
        self._append_decided_records(decided)
