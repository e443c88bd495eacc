"""Reads topics and followed files as steps. The clock is the last tick that every partition has closed."""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ...clock import get_wall_clock
from ...columnar.frames import concat_frames, drop_columns, drop_null_columns
from ...core.contracts import build_contracts
from ...core.source_gaps import SourceGap
from ...errors import UsageError
from ...ledger.history import History
from ...ledger.state_backend import LedgerStateBackend
from ...logging_config import log_event, log_warning
from ...policy import Policy
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, ceil_to_tick, floor_to_tick, format_timestamp
from ..base import InputBatch, RawRecordLookup, ReadRange, build_gap_findings, get_clock_times
from ..input_errors import (
    build_all_refused_error,
    build_early_until_error,
    build_no_start_error,
    build_sealed_error,
    count_refusal_causes,
)
from ..max_gap_check import LocatedTimestamp, check_max_gap, find_continuous_ranges
from ..outliers import OutlierDetector, Spans, flag_outliers, make_span
from ..population_watcher import PopulationWatcher
from ..replay_end import build_final_batch, wait_for_tick
from ..step_cutting import Frontier, StepSizer, cut_steps, get_step_budget
from .connector import SourceConnector
from .partition_buffer import PendingGap
from .partition_set import PartitionSet
from .poll_decoder import PollDecoder

_POLL_TIMEOUT_SECONDS = 0.45  # for one round of polls
_POLL_DEADLINES = (0.5, 0.9, 1.05)  # within a second; the last poll is short, so that little is left to decode
_SHORT_POLL_SECONDS, _TICK_CLOSING_SECONDS = 0.03, 0.3
_MAX_BATCHING_SECONDS = 3.0  # for which a backlog may accumulate before it becomes a step


class PartitionedReader:
    """Merges Kafka partitions and tailed files into steps. Implements `StepReader` and `OrderedInput`.

    The clock is the last tick that every partition has closed. Call `wait_for_start` before `read_batches`.
    """

    def __init__(
        self,
        policy: Policy,
        connectors: list[SourceConnector],
        read_range: ReadRange,
        history: History | None,
        backend: LedgerStateBackend | None,
        step_bytes: int,
    ) -> None:
        """`history` and its `backend` are None for a new history."""
        self._policy, self._read_range, self._history = policy, read_range, history
        self._step_bytes = 2 * get_step_budget(policy, step_bytes)  # these records also hold their raw bytes
        self._contracts = build_contracts(policy)
        self._populations = PopulationWatcher(self._contracts, backend)
        self._sizer = StepSizer(self._contracts.values(), backend.count_key_timers() if backend else 0)
        self._outlier_detector = OutlierDetector(policy, self._contracts.values(), read_range)
        self._decoder = PollDecoder(policy, checks_columns=not (history and history.record_count))
        self.partitions = PartitionSet(policy, connectors, self._decoder, self._step_bytes, self._may_advance_idle)
        self._has_no_step = history is None or history.clock < ceil_to_tick(history.start)
        self._has_logged_waiting = False
        self._taken_count = history.record_count if history else 0
        self._first_observation = MIN_TIMESTAMP  # any that is earlier is an outlier
        self._newest_ahead = MIN_TIMESTAMP  # among the observations that lay past the step that took them
        self._unread_until = MIN_TIMESTAMP  # the newest timestamp that a record before the history's start may concern
        self._batching_since = time.monotonic()
        self.start = history.start if history else MIN_TIMESTAMP
        self.clock = MIN_TIMESTAMP if history is None or self._has_no_step else history.clock
        until = read_range.until
        self._until_tick = MAX_TIMESTAMP if until is None else floor_to_tick(min(until, get_wall_clock()))
        self._end_tick: int | None = None  # known once a replay has fetched all of its input

    @property
    def total_count(self) -> int:
        """An estimate of the total number of records to read, from the partitions' offsets."""
        return self.partitions.estimate_record_count()

    @property
    def fetched_count(self) -> int:
        return self.partitions.fetched_count

    def wait_for_start(self, stop: threading.Event) -> bool:
        """Block until the history's start is known, and check the input so far. Return False if `stop` is set first."""
        is_sealed = bool(self._history and self._history.sealed)
        if is_sealed and (self._read_range.is_live or self._populations.has_amendments):
            raise build_sealed_error(self._policy)
        while not self._is_start_known() or self._needs_more_column_samples():
            if stop.is_set():
                return False
            self._poll_partitions(decodes_ahead=False)
        records = self.partitions.list_decided_records()
        if is_sealed and records:
            raise build_sealed_error(self._policy)
        for message in self._decoder.list_missing_column_errors():
            if self.partitions.has_ended:
                raise UsageError(message)
            log_warning("column_absent", cause=f"In the first {self.fetched_count:,} records: {message}")
        self._decoder.stop_checking_columns()
        if self.partitions.has_ended and records:
            causes = [count_refusal_causes(rows) for rows in records]
            if sum(int(cause["count"].sum()) for cause in causes) == sum(rows.height for rows in records):
                raise build_all_refused_error(causes)
        if self._has_no_step:
            self._choose_start()
        return True

    def _needs_more_column_samples(self) -> bool:
        """Return whether a replay should poll more (up to one step's size) because a policy column has not occurred
        yet.
        """
        buffers = self.partitions.buffers.values()
        has_capacity = sum(buffer.size_bytes for buffer in buffers) < self._step_bytes
        may_read = has_capacity and any(buffer.clock < self._until_tick for buffer in buffers)
        return may_read and not self._read_range.is_live and bool(self._decoder.list_missing_column_errors())

    def _is_start_known(self) -> bool:
        """Return whether enough has been polled from the partitions to determine the history's start."""
        buffers = self.partitions.buffers.values()
        if not buffers:
            return False
        if any(buffer.first_seen_at is None and buffer.clock <= self.clock < self._until_tick for buffer in buffers):
            return self._read_range.is_live and not self._has_no_step
        return not self._read_range.is_live or self._has_start_candidate()

    def _has_start_candidate(self) -> bool:
        """Return whether `--from`, an existing clock or a fetched record provides a start time for the history.

        A single record older than `max_gap` is not sufficient.
        """
        if self._read_range.start is not None or self.clock > MIN_TIMESTAMP:
            return True
        buffers = self.partitions.buffers.values()
        first_timestamps = [buffer.first_seen_at for buffer in buffers if buffer.first_seen_at is not None]
        if len(first_timestamps) == 1 and first_timestamps[0] < get_wall_clock() - self._policy.policy.max_gap:
            # It may come from an unset clock, which only a second record can show.
            times = map(get_clock_times, self.partitions.list_all_records())
            return sum(int(np.count_nonzero(frame_times > MIN_TIMESTAMP)) for frame_times in times) > 1
        return bool(first_timestamps)

    def _may_advance_idle(self) -> bool:
        """Return whether idle partitions may follow the wall clock, which requires a start time. Logs once if not."""
        has_start = self._has_start_candidate()
        if not has_start and not self._has_logged_waiting:
            self._has_logged_waiting = True
            log_event("waiting_for_first_record", hint="The history starts with it. --from TIME starts it without one.")
        return has_start

    def _list_spans(self, *dequeued_frames: pl.DataFrame) -> list[Spans]:
        """Return the `observed_at` spans for outlier detection.

        They cover the history so far (if it has records), `dequeued_frames` (records already removed from the partition
        buffers), and the records that are still buffered.
        """
        frames = [*dequeued_frames, *self.partitions.list_all_records()]
        spans = [self._outlier_detector.find_spans(rows, get_wall_clock()) for rows in frames]
        return [make_span(self.start, self.clock, self._taken_count), *spans] if self._taken_count else spans

    def _choose_start(self) -> None:
        """Set `start` and `clock` of a history that has no step yet, and skip the records before an explicit start."""
        history, partitions, buffers = self._history, self.partitions, self.partitions.buffers
        observed = self._outlier_detector.find_range(
            self._list_spans(), None if partitions.has_ended else get_wall_clock()
        )
        if observed and observed.has_leading_outliers:
            self._first_observation = observed.first
        firsts = {
            name: max(buffer.first_seen_at, self._first_observation)
            for name, buffer in buffers.items()
            if buffer.first_seen_at is not None
        }
        # If retention has truncated partitions, the history starts where all of them have data.
        cut_at = max((first for name, first in firsts.items() if name in partitions.truncated_partitions), default=None)
        explicit_start = max((start for start in (self._read_range.start, cut_at) if start is not None), default=None)
        if not history and explicit_start is None and not firsts:
            raise build_no_start_error()
        self.start = history.start if history else min(firsts.values()) if explicit_start is None else explicit_start
        self.clock = ceil_to_tick(self.start) - SECOND
        if self._until_tick <= self.clock and not history:
            raise build_early_until_error(self.start)
        if explicit_start is not None:
            self._skip_before_start(explicit_start, cut_at, min(firsts.values(), default=explicit_start))
        newest = max(self.start, *(max(buffer.newest_seen_at, buffer.closed_tick) for buffer in buffers.values()))
        if observed and observed.has_trailing_outliers:
            newest = min(newest, observed.last)
        start = LocatedTimestamp(self.start, "--from" if explicit_start else "")
        self._check_max_gap(start, partitions.list_all_records(), min(self._until_tick, newest))

    def _skip_before_start(self, explicit_start: int, cut_at: int | None, first_observation: int) -> None:
        """Drop the records before `self.start` from all buffers, and record the end of the resulting source gap.

        `cut_at` is the first timestamp at which all partitions truncated by retention have data, if there are any.
        """
        if cut_at is not None:
            self._unread_until = max(self.start - 1, cut_at + self._policy.policy.max_clock_skew)
        elif self.partitions.truncated_partitions or first_observation < explicit_start:
            self._unread_until = self.start - 1
        for buffer in self.partitions.buffers.values():
            buffer.skip_before(self.start)
        if explicit_start != self._read_range.start:
            cause = "Retention has removed earlier records of a partition."
            log_warning("start_moved", start=format_timestamp(explicit_start), cause=cause)

    def _check_max_gap(self, start: LocatedTimestamp, frames: list[pl.DataFrame], until: int) -> None:
        """Raise `UsageError` if `frames` leave a gap longer than `max_gap` between `start` and `until`.

        A gap is allowed if no contract expects records during it.
        """
        max_gap = self._policy.policy.max_gap
        if until - start.timestamp > max_gap:
            ranges = [bounds for rows in frames for bounds in find_continuous_ranges(rows, max_gap)]
            check_max_gap(start, ranges, LocatedTimestamp(until, "the clock"), self._contracts.values(), max_gap)

    def _poll_partitions(self, decodes_ahead: bool) -> None:
        """Poll each connector once. With `decodes_ahead`, a backlog is decoded while the next poll is fetched."""
        self.partitions.poll_connectors(self._get_poll_timeout(), self.clock, self._until_tick, decodes_ahead)

    def _get_poll_timeout(self) -> float:
        """Return the next poll's timeout in seconds. When live and caught up, polls are aligned to tick boundaries."""
        if not self._read_range.is_live or self.partitions.has_backlog:
            return _POLL_TIMEOUT_SECONDS
        now = get_wall_clock()
        phase = now % SECOND / SECOND
        if self.clock == floor_to_tick(now) - SECOND and phase < _TICK_CLOSING_SECONDS:
            return _SHORT_POLL_SECONDS
        return next(deadline - phase for deadline in _POLL_DEADLINES if deadline > phase)

    def read_batches(self, stop: threading.Event) -> Iterator[InputBatch]:
        """Return an iterator over the input of each step; an empty one if the history is sealed."""
        return iter(()) if self._history and self._history.sealed else cut_steps(self, self._sizer, stop)

    def wait_for_frontier(self, stop: threading.Event) -> Frontier | None:
        """Poll until a step is due, and return the last tick that it may include; None at the end or on `stop`."""
        self._batching_since, is_live = time.monotonic(), self._read_range.is_live
        while not stop.is_set():
            closed_tick = min(buffer.clock for buffer in self.partitions.buffers.values())
            if is_live:
                closed_tick = min(closed_tick, floor_to_tick(get_wall_clock()))
            elif closed_tick >= self._until_tick:
                self._end_tick = self._find_end_tick() if self._end_tick is None else self._end_tick
                return Frontier(self._end_tick, is_boundary=True) if self.clock < self._end_tick else None
            is_current = is_live and not self.partitions.has_backlog
            if closed_tick > self.clock and (is_current or self._is_step_due(closed_tick)):
                return Frontier(closed_tick, is_boundary=is_current)
            self._poll_partitions(decodes_ahead=True)
            if is_live:
                self._populations.reload_changed_files()
        return None

    def _is_step_due(self, closed_tick: int) -> bool:
        """Return whether a backlog up to `closed_tick` fills a step, or has accumulated for long enough."""
        size_bytes = sum(buffer.estimate_bytes_until(closed_tick) for buffer in self.partitions.buffers.values())
        return size_bytes >= self._step_bytes or time.monotonic() >= self._batching_since + _MAX_BATCHING_SECONDS

    def _find_end_tick(self) -> int:
        """Return the tick at which a replay stops: that of `--until`, or of the last observation that is no outlier."""
        if self._until_tick < MAX_TIMESTAMP:
            return self._until_tick
        newest = max(buffer.newest_seen_at for buffer in self.partitions.buffers.values())
        observed = self._outlier_detector.find_range(self._list_spans())
        if observed and observed.has_trailing_outliers:
            newest = min(newest, observed.last)
        has_new_input = self._has_no_step or self._populations.has_amendments or self.partitions.has_input
        return wait_for_tick(max(self.clock + SECOND * has_new_input, ceil_to_tick(newest)))

    def list_buffered_records(self) -> list[pl.DataFrame]:
        return self.partitions.list_decided_records()

    def take_batch(self, until: int) -> InputBatch:
        """Remove and return all partitions' records and gaps up to the tick `until`, and set `clock` to `until`."""
        after = self.clock
        closed_tick = self._end_tick or min(buffer.clock for buffer in self.partitions.buffers.values())
        start = LocatedTimestamp(after, "the history's clock")
        self._check_max_gap(start, self.partitions.list_all_records(), closed_tick)
        is_last = until == self._end_tick and self._until_tick == MAX_TIMESTAMP  # trailing outliers count at this tick
        frames, pending_gaps = self.partitions.take_until(MAX_TIMESTAMP if is_last else until)
        records, read_originals = _merge_partitions(frames, after, until)
        records = flag_outliers(records, self._first_observation, self._find_max_inlier_timestamp(records, until))
        gaps = [_clip_gap(gap, after, until) for gap in pending_gaps]
        messages = [(low, gap.lost.message) for (low, _), gap in zip(gaps, pending_gaps, strict=True)]
        if self._has_no_step and self._unread_until > MIN_TIMESTAMP:
            skipped = (buffer.newest_skipped_occurrence for buffer in self.partitions.buffers.values())
            gaps.append((MIN_TIMESTAMP, max(self._unread_until, *skipped)))
        self.clock, self._has_no_step, self._taken_count = until, False, self._taken_count + records.height
        cursors, amendments = self.partitions.take_cursors(), self._populations.take_amendments()
        return InputBatch(until, records, read_originals, cursors, amendments, build_gap_findings(messages), gaps)

    def _find_max_inlier_timestamp(self, records: pl.DataFrame, until: int) -> int:
        """Return the timestamp after which one of `records`, which are known by the tick `until`, is an outlier."""
        if self._read_range.is_live or (times := get_clock_times(records)).max(initial=MIN_TIMESTAMP) <= until:
            return MAX_TIMESTAMP
        observed = self._outlier_detector.find_range(self._list_spans(records), is_contradicted=True)
        limit = max(until, self._outlier_detector.get_max_inlier_timestamp(observed, get_wall_clock()))
        self._newest_ahead = int(times[times <= limit].max(initial=self._newest_ahead))
        return limit

    def build_seal(self) -> InputBatch | None:
        """Return the batch that seals the history under `--final`, else None."""
        if not self._read_range.is_final:
            return None
        has_unread = self.partitions.has_input or not self.partitions.has_ended
        seal = build_final_batch(self._read_range, self.clock, has_unread, get_wall_clock())
        # A fast clock does not prolong the input. Further ahead, the records were only not written in order of time.
        has_fast_clock = self.clock < self._newest_ahead <= self.clock + self._policy.policy.max_clock_skew
        return replace(seal, max_input_end=self.clock) if has_fast_clock else seal

    def on_commit(self, cursors: dict[str, Any]) -> None:
        self.partitions.on_commit(cursors)

    def get_status(self) -> dict[str, Any]:
        """Return the `partitions` and the `problems` of a worker's status. May be called from any thread."""
        status = self.partitions.get_status()
        return status | {"problems": [*status["problems"], *list(self._populations.problems.values())]}

    def close(self) -> None:
        self.partitions.close()


def _clip_gap(gap: PendingGap, after: int, until: int) -> SourceGap:
    """Return the (low, high) timestamps of `gap`, with low clamped to (`after`, `until`] and high above `after`."""
    return min(max(gap.low or MIN_TIMESTAMP, after + 1), until), max(gap.high or MIN_TIMESTAMP, after + 1)


def _merge_partitions(frames: list[pl.DataFrame], after: int, until: int) -> tuple[pl.DataFrame, RawRecordLookup]:
    """Return the records of `frames` in order, with ticks in (`after`, `until`], and a lookup of their raw bytes."""
    records = concat_frames(frames)
    if records.is_empty():
        return records, lambda requested: pl.Series(dtype=pl.Binary)
    raw, seen_at = records["raw"], records["seen_at"].to_numpy()
    order = np.argsort(seen_at, kind="stable")  # quick on sorted runs
    known_at = pl.Series("known_at", ceil_to_tick(seen_at[order]).clip(after + SECOND, until))
    records = drop_null_columns(drop_columns(records, "seen_at", "offset", "raw")).rechunk()[order].hstack([known_at])
    return records, lambda requested: raw.gather(order[requested["row_in_step"].to_numpy()])
