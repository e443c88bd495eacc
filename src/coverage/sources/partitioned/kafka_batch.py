"""Kafka messages, gathered into columns."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import TIMESTAMP_CREATE_TIME, Message
from numpy.typing import NDArray
from polars import col

from ...formats.envelopes.cloudevents import parse_binary_mode_headers
from ...formats.raw_lines import decode_raw_lines
from ...kafka.client import Partition
from .kafka_position import MessageChecksum, PartitionPosition

_MESSAGE_OVERHEAD_BYTES = 100
_RUN_SCHEMA = {
    "origin": pl.Categorical,
    "partition": pl.Int32,
    "partition_name": pl.Categorical,
    "is_create_time": pl.Boolean,
}


def _read_offsets(messages: list[Any]) -> NDArray[np.int64]:
    """Return the offsets of `messages`, which are of one partition and in ascending order.

    If the first and last offsets show that they are consecutive, the others are computed instead of read.
    """
    first, last = messages[0].offset(), messages[-1].offset()
    return np.arange(first, last + 1) if last - first < len(messages) else np.array(list(map(Message.offset, messages)))


class MessageBatch:
    """Accumulates the Kafka messages of one poll as columns, and advances their partitions' `positions`."""

    def __init__(self, positions: dict[Partition, PartitionPosition], reads_headers: bool, is_bounded: bool) -> None:
        """With `is_bounded`, the messages at or past a position's `end_offset` are left unread."""
        self._positions, self._reads_headers, self._is_bounded = positions, reads_headers, is_bounded
        self._topics = sorted({topic for topic, _ in positions})
        self._values: list[pl.Series] = []
        self._timestamps: list[NDArray[np.int64]] = []
        self._runs: list[tuple[PartitionPosition, bool, NDArray[np.int64]]] = []  # with is_create_time and the offsets
        self._headers: list[Any] = []
        self.size_bytes = 0
        self.missing_offsets: dict[Partition, tuple[int, int]] = {}
        """By partition: the first offset that had no message, and the offset that follows the last such."""

    def add_messages(self, messages: list[Any]) -> None:
        """Append the values, timestamps and headers of `messages`, and advance the positions of their partitions."""
        partition_numbers = list(map(Message.partition, messages))
        topics = list(map(Message.topic, messages)) if self._topics[1:] else None
        start = 0
        # A fetch brings a partition's messages in long runs.
        for key, group in groupby(zip(topics, partition_numbers, strict=True) if topics else partition_numbers):
            partition: Any = key if topics else (self._topics[0], key)
            run = messages[start : start + len(list(group))]
            self._add_run(self._positions[partition], run)
            start += len(run)
        raw = pl.Series("raw", list(map(Message.value, messages)), pl.Binary)
        self._values.append(raw)
        timestamps = map(itemgetter(1), map(Message.timestamp, messages))
        self._timestamps.append(np.fromiter(timestamps, np.int64, len(messages)))
        self._headers += map(Message.headers, messages) if self._reads_headers else ()
        self.size_bytes += int(raw.estimated_size()) + _MESSAGE_OVERHEAD_BYTES * len(messages)

    def _add_run(self, position: PartitionPosition, messages: list[Any]) -> None:
        """Advance `position` past `messages`, which are all of its partition, and record any skipped offsets."""
        offsets = _read_offsets(messages)
        self._runs.append((position, messages[0].timestamp()[0] == TIMESTAMP_CREATE_TIME, offsets))
        read_count = int(np.searchsorted(offsets, position.end_offset)) if self._is_bounded else len(messages)
        if read_count:
            expected = np.append(position.log.next_offset, offsets[: read_count - 1] + 1)
            resume_indexes = np.flatnonzero(offsets[:read_count] > expected)
            if len(resume_indexes):
                self._record_missing_offsets(
                    position, int(expected[resume_indexes[0]]), int(offsets[resume_indexes[-1]])
                )
            position.log.next_offset = int(offsets[read_count - 1]) + 1
            position.log.anchor = MessageChecksum.from_message(messages[read_count - 1])
        if read_count < len(messages):
            self.skip_to(position.partition, position.end_offset)

    def skip_to(self, partition: Partition, offset: int) -> None:
        """Advance `partition` to `offset` (at most its end in a replay), and record the skipped offsets."""
        position = self._positions[partition]
        offset = min(offset, position.end_offset) if self._is_bounded else offset
        if offset > position.log.next_offset:
            self._record_missing_offsets(position, position.log.next_offset, offset)
            position.log.next_offset = offset

    def _record_missing_offsets(self, position: PartitionPosition, first_offset: int, resume_offset: int) -> None:
        """Extend the partition's entry in `missing_offsets` to cover [`first_offset`, `resume_offset`)."""
        first_offset, _ = self.missing_offsets.get(position.partition, (first_offset, resume_offset))
        self.missing_offsets[position.partition] = first_offset, resume_offset

    def build_lines(self) -> Iterator[tuple[str, pl.DataFrame]]:
        """Yield (topic, frame) for each topic with messages: a row per message, as in `PollResult.lines`."""
        if not self._runs:
            return
        lengths = [len(offsets) for _, _, offsets in self._runs]
        runs = [(*position.partition, position.name, is_create_time) for position, is_create_time, _ in self._runs]
        offsets = np.concatenate([offsets for _, _, offsets in self._runs])
        base_offsets = np.repeat([position.log.base_offset for position, _, _ in self._runs], lengths)
        microseconds = np.concatenate(self._timestamps) * 1_000
        columns = [
            *decode_raw_lines(pl.concat(self._values, rechunk=True)),
            pl.Series("position", offsets),
            pl.Series("offset", offsets + base_offsets),
            pl.Series("timestamp", microseconds).scatter(np.flatnonzero(microseconds < 0), None),
        ]
        lines = pl.DataFrame(runs, _RUN_SCHEMA, orient="row")[np.repeat(np.arange(len(runs)), lengths)].hstack(columns)
        if (attributes := parse_binary_mode_headers(self._headers)) is not None:
            lines = lines.hstack(attributes)
        if self._is_bounded:
            is_read = offsets < np.repeat([position.end_offset for position, _, _ in self._runs], lengths)
            lines = lines if is_read.all() else lines.filter(is_read)
        for topic in self._topics:
            topic_lines = lines.filter(col("origin") == topic) if self._topics[1:] else lines
            if topic_lines.height:
                yield topic, topic_lines.with_columns(file=pl.lit(topic))
