"""All partitions of all connectors: polls and decodes them into their buffers, and tracks their cursors."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import polars as pl

from ...clock import get_wall_clock
from ...formats.decoder import DECODER_THREAD_COUNT
from ...logging_config import log_warning
from ...policy import Policy
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, format_timestamp
from .connector import Cursor, PollResult, SourceConnector
from .partition_buffer import PartitionBuffer, PendingGap
from .poll_decoder import PollDecoder

_MAX_POLL_BYTES = 24 << 20
_DECODER_COUNT = max(1, DECODER_THREAD_COUNT - 1)  # fetching takes a core
# The records that must follow a timestamp in a backlog before it counts as confirmed; all partitions share a budget.
_MIN_LOOKAHEAD, _MAX_LOOKAHEAD, _TOTAL_LOOKAHEAD = 500, 10_000, 120_000
_MAX_NORMAL_LAG = 3 * SECOND  # beyond the settle time; the slowest partition that lags more is said to hold the clock


class PartitionSet:
    """Polls all connectors, decodes their records into one `PartitionBuffer` per partition, and tracks cursors.

    Only `on_commit`, `get_status` and `estimate_record_count` may be called from another thread.
    """

    def __init__(
        self,
        policy: Policy,
        connectors: list[SourceConnector],
        decoder: PollDecoder,
        step_bytes: int,
        may_advance_idle: Callable[[], bool],
    ) -> None:
        """`may_advance_idle` says whether the wall clock may move the clock of a partition that is caught up."""
        self._settings, self._connectors, self._decoder = policy.policy, connectors, decoder
        self._step_bytes, self._may_advance_idle = step_bytes, may_advance_idle
        self._executor = ThreadPoolExecutor(_DECODER_COUNT, "decoder")
        self._decoding: deque[tuple[SourceConnector, PollResult, Future[dict[str, pl.DataFrame]]]] = deque()
        self._owners: dict[str, SourceConnector] = {}
        self._tie_order: dict[str, tuple[str, int]] = {}
        self._opened_offsets: dict[str, int] = {}
        self._taken_offsets: dict[str, int] = {}
        self._committed_offsets: dict[str, int] = {}
        self.buffers: dict[str, PartitionBuffer] = {}
        self.truncated_partitions: set[str] = set()
        """The partitions whose first records retention had deleted before the history started."""
        self.has_backlog = False
        self.fetched_count = 0
        self.on_consumed: Callable[[str, pl.DataFrame], None] = lambda partition, records: None
        """Receives each partition's decoded records before they are stored. Must not block."""

    @property
    def has_ended(self) -> bool:
        return all(buffer.has_ended for buffer in self.buffers.values())

    @property
    def has_input(self) -> bool:
        return any(buffer.has_input for buffer in self.buffers.values())

    def list_decided_records(self) -> list[pl.DataFrame]:
        """Return the buffered frames of all partitions whose records have been assigned a `seen_at`."""
        return [rows for buffer in self.buffers.values() for rows in buffer.decided]

    def list_all_records(self) -> list[pl.DataFrame]:
        """Return the buffered frames of all partitions, including the records that have no `seen_at` yet."""
        return [*self.list_decided_records(), *(buffer.undecided for buffer in self.buffers.values())]

    def poll_connectors(self, timeout_seconds: float, clock: int, end_tick: int, decodes_ahead: bool) -> None:
        """Poll each connector once. `clock` is the history's, and no partition is read past `end_tick`.

        With `decodes_ahead`, the polls of a backlog are decoded while the next are fetched, and are buffered later.
        """
        paused, self.has_backlog = self._list_partitions_to_pause(clock, end_tick), False
        budget_bytes = min(_MAX_POLL_BYTES, self._step_bytes)
        for connector in self._connectors:
            result = connector.poll(timeout_seconds / len(self._connectors), budget_bytes, paused)
            self._decoding.append((connector, result, self._executor.submit(self._decoder.decode_result, result)))
            self.has_backlog |= result.has_more
        max_pending_count = _DECODER_COUNT if self.has_backlog and decodes_ahead else 0
        while len(self._decoding) > max_pending_count:
            connector, result, records = self._decoding.popleft()
            self._open_partitions(connector, result, clock)
            self._apply_poll_result(result, records.result())

    def _list_partitions_to_pause(self, clock: int, end_tick: int) -> set[str]:
        """Return the names of the partitions not to poll: those whose clock has reached `end_tick`, and those that
        exceed their memory quota while ahead of both the slowest partition and the history's `clock`.
        """
        open_ticks = (buffer.closed_tick for buffer in self.buffers.values() if not buffer.has_ended)
        slowest_tick = max(min(open_ticks, default=MIN_TIMESTAMP), clock)
        share_bytes = 2 * max(self._step_bytes // max(len(self.buffers), 1), self._step_bytes // 8)
        return {
            name
            for name, buffer in self.buffers.items()
            if buffer.clock >= end_tick or (buffer.size_bytes > share_bytes and buffer.clock > slowest_tick)
        }

    def _open_partitions(self, connector: SourceConnector, result: PollResult, clock: int) -> None:
        """Create a buffer, closed up to the tick `clock`, for each partition of `connector` in `result.opened`.

        Records deleted by retention become a lost range if the history has started, else go in `truncated_partitions`.
        """
        for name, start in result.opened.items():
            cursor = connector.build_cursor(name, start.offset)
            self._owners[name], self._tie_order[name] = (
                connector,
                (cursor.get("topic", name), cursor.get("partition", 0)),
            )
            self._committed_offsets[name] = self._opened_offsets[name] = start.offset
            self.buffers[name] = PartitionBuffer(
                start.offset, clock, self._settings.max_clock_skew, self._settings.settle
            )
            if start.deleted_range and clock > MIN_TIMESTAMP:
                result.lost_ranges.append(start.deleted_range)
            elif start.deleted_range:
                self.truncated_partitions.add(name)

    def _apply_poll_result(self, result: PollResult, records: dict[str, pl.DataFrame]) -> None:
        """Add the decoded `records` and the gaps, offsets, confirmed ticks and ends in `result` to the buffers."""
        now, buffers = get_wall_clock(), self.buffers
        for lost in result.lost_ranges:
            buffers[lost.partition].add_gap(lost, now)
            log_warning("source_gap", cause=lost.message)
        lookahead_count = min(max(_TOTAL_LOOKAHEAD // max(len(buffers), 1), _MIN_LOOKAHEAD), _MAX_LOOKAHEAD)
        for name, rows in records.items():
            buffers[name].add_records(rows, now, lookahead_count)
            self.fetched_count += rows.height
            self.on_consumed(name, rows)
        for name, offset in result.next_offsets.items():
            buffers[name].next_offset = offset
        for name, tick in result.confirmed_ticks.items():
            buffers[name].decide_until(tick, now)
        if result.confirmed_ticks and self._may_advance_idle():
            for name, tick in result.confirmed_ticks.items():
                buffers[name].advance_idle_watermark(tick, now)
        for name in result.ended:
            buffers[name].mark_ended(now)

    def take_until(self, tick: int) -> tuple[list[pl.DataFrame], list[PendingGap]]:
        """Remove and return the records and gaps up to `tick`, by topic and then by partition."""
        taken = [self.buffers[name].take_until(tick) for name in sorted(self.buffers, key=self._tie_order.__getitem__)]
        return [rows for frames, _ in taken for rows in frames], [gap for _, gaps in taken for gap in gaps]

    def take_cursors(self) -> dict[str, Cursor]:
        """Return the cursors that have moved since the last call."""
        offsets = {name: buffer.cursor_offset for name, buffer in self.buffers.items()}
        moved = {name: offset for name, offset in offsets.items() if offset != self._taken_offsets.get(name)}
        self._taken_offsets |= moved
        return {name: self._owners[name].build_cursor(name, offset) for name, offset in moved.items()}

    def on_commit(self, cursors: dict[str, Cursor]) -> None:
        """Record the committed offsets in `cursors`, and pass each cursor to its partition's connector."""
        self._committed_offsets |= {name: cursor["offset"] for name, cursor in cursors.items()}
        for connector in self._connectors:
            if own_cursors := {name: cursor for name, cursor in cursors.items() if self._owners[name] is connector}:
                connector.on_commit(own_cursors)

    def _get_end_offsets(self) -> dict[str, int]:
        return {name: end for connector in self._connectors for name, end in connector.get_status().end_offsets.items()}

    def estimate_record_count(self) -> int:
        """Return an estimate of the total records to read: the sum of each partition's end minus start offset."""
        end_offsets = self._get_end_offsets()
        return sum(end_offsets.get(name, offset) - offset for name, offset in list(self._opened_offsets.items()))

    def get_status(self) -> dict[str, Any]:
        """Return `partitions` (name, offset, lag, clock, holds_clock of each) and `problems` (connector outages)."""
        end_offsets, buffers = self._get_end_offsets(), dict(self.buffers)
        slowest_tick = min((buffer.clock for buffer in buffers.values()), default=MAX_TIMESTAMP)
        is_clock_held = slowest_tick < get_wall_clock() - self._settings.settle - _MAX_NORMAL_LAG
        partitions = [
            {
                "name": name,
                "offset": self._committed_offsets.get(name),
                "lag": max(0, end_offsets.get(name, 0) - self._committed_offsets.get(name, 0)),
                "clock": format_timestamp(buffer.closed_tick) if buffer.closed_tick > MIN_TIMESTAMP else None,
                "holds_clock": is_clock_held and buffer.clock == slowest_tick,
            }
            for name, buffer in buffers.items()
        ]
        outages = [connector.get_status().outage for connector in self._connectors]
        return {"partitions": partitions, "problems": list(filter(None, outages))}

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        for connector in self._connectors:
            connector.close()
