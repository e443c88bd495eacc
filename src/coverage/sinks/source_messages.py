"""Reads the Kafka messages of refused records back from their topics, for their keys and headers.

A record may be refused as late as its commit, so keeping them instead would cost time and memory for every record.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from ..errors import CoverageError
from ..formats.envelopes.cloudevents import parse_binary_mode_headers
from ..formats.envelopes.registry import ENVELOPES
from ..formats.envelopes.unbatching import JsonParser
from ..formats.raw_lines import decode_raw_lines
from ..kafka.client import KafkaClientFactory
from ..kafka.producer import TOPIC_ERRORS, Headers
from ..policy import Policy
from ..policy.connections import ENGINE_KAFKA_SETTINGS

_REQUEST_TIMEOUT_SECONDS = 10
_MESSAGES_PER_BATCH = 500
_MIN_SEEK_OFFSETS = 2_000  # a shorter distance is consumed instead
_DEFAULT_CONSUMER_SETTINGS = {
    "fetch.wait.max.ms": 20,
    "fetch.queue.backoff.ms": 10,
    "queued.max.messages.kbytes": 1_024,
    "max.partition.fetch.bytes": 256 << 10,
    "enable.metrics.push": False,
}

RecordKey = tuple[int, bytes]
"""The offset of a refused record, and its content as the ledger has it. A message may hold several records."""


class SourceMessage(NamedTuple):
    """The key, value and headers of a message in an input Kafka topic."""

    key: bytes | None
    value: bytes
    headers: Headers


class SourceMessageReader:
    """Fetches the original Kafka messages of refused records by offset. Not thread-safe."""

    def __init__(self, client_factory: KafkaClientFactory, policy: Policy) -> None:
        self._client_factory, self._group_id = (
            client_factory,
            f"coverage-engine.{policy.policy.id}.v{policy.policy.version}",
        )
        envelopes = (ENVELOPES[str(input_.format)] for input_ in policy.named_inputs.values())
        self._unbatchers = {envelope.unbatch for envelope in envelopes if envelope.unbatch}
        self._consumer: Consumer | None = None
        self._json_parser: JsonParser | None = None

    def fetch_messages(
        self, topic: str, partition: int, records: set[RecordKey], terminated: threading.Event
    ) -> dict[RecordKey, SourceMessage]:
        """Fetches the original message of each of `records` from `partition` of `topic`, by record key.

        Omits records that are no longer at their offset, as after retention, compaction or topic deletion. Blocks, and
        raises `CoverageError` if the broker is unavailable or `terminated` is set.
        """
        if self._consumer is None:
            self._consumer = self._client_factory.create_client(
                Consumer, ENGINE_KAFKA_SETTINGS, _DEFAULT_CONSUMER_SETTINGS | {"group.id": self._group_id}
            )
        found: dict[RecordKey, SourceMessage] = {}
        try:
            offsets = self._select_retained_offsets(self._consumer, topic, partition, {offset for offset, _ in records})
            for messages in self._consume_offsets(self._consumer, topic, partition, offsets, terminated):
                found |= self._match_records(messages, records)
        except KafkaException as error:
            cause = self._client_factory.format_error(error)
            raise CoverageError(f'Cannot read refused messages back from the topic "{topic}": {cause}.') from None
        finally:
            self._consumer.unassign()
        return found

    @staticmethod
    def _select_retained_offsets(consumer: Consumer, topic: str, partition: int, offsets: set[int]) -> list[int]:
        """Returns those of `offsets` that are within the partition's log, in ascending order."""
        metadata = consumer.list_topics(topic, timeout=_REQUEST_TIMEOUT_SECONDS).topics[topic]
        if metadata.error and metadata.error.code() not in TOPIC_ERRORS:
            raise KafkaException(metadata.error)
        if metadata.error or partition not in metadata.partitions:
            return []
        start_offset, end_offset = consumer.get_watermark_offsets(
            TopicPartition(topic, partition), timeout=_REQUEST_TIMEOUT_SECONDS
        )
        return sorted(offset for offset in offsets if start_offset <= offset < end_offset)

    @staticmethod
    def _consume_offsets(
        consumer: Consumer, topic: str, partition: int, offsets: list[int], terminated: threading.Event
    ) -> Iterator[list[Any]]:
        """Yields the messages at `offsets`, in batches."""
        offset_set, next_offset = set(offsets), -_MIN_SEEK_OFFSETS
        deadline = time.monotonic() + _REQUEST_TIMEOUT_SECONDS
        while (index := bisect_left(offsets, next_offset)) < len(offsets):
            if offsets[index] - next_offset >= _MIN_SEEK_OFFSETS:
                next_offset = offsets[index]
                consumer.assign([TopicPartition(topic, partition, next_offset)])
            messages = []
            for message in consumer.consume(_MESSAGES_PER_BATCH, 0.02):
                error, offset = message.error(), message.offset() or 0
                if error and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    return
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                next_offset = max(next_offset, offset if error else offset + 1)
                deadline = time.monotonic() + _REQUEST_TIMEOUT_SECONDS
                if not error and offset in offset_set:
                    messages.append(message)
            if terminated.is_set() or time.monotonic() > deadline:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            yield messages

    def _match_records(self, messages: list[Any], records: set[RecordKey]) -> dict[RecordKey, SourceMessage]:
        """Returns, by record key, the `messages` (or events batched in them) that match one of `records`.

        Both offset and content must match, since a recreated or truncated topic reuses offsets.
        """
        found, enveloped = {}, []
        for message in messages:
            original = SourceMessage(message.key(), message.value() or b"", message.headers() or [])
            if (message.offset(), original.value) in records:
                found[message.offset(), original.value] = original
            else:
                enveloped.append((message.offset(), original))
        for index, content, is_batch_item in self._unbatch_messages([original for _, original in enveloped]):
            offset, original = enveloped[index]
            if (offset, content) in records:
                if is_batch_item:  # the batch's content type does not describe one of its events
                    headers = [(name, value) for name, value in original.headers if name.lower() != "content-type"]
                    original = SourceMessage(original.key, content, headers)
                found[offset, content] = original
        return found

    def _unbatch_messages(self, messages: list[SourceMessage]) -> Iterator[tuple[int, bytes, bool]]:
        """Yields for each event the index of its message, its content, and whether it is an item of a batch."""
        if not messages:
            return
        lines = decode_raw_lines(pl.Series([message.value for message in messages], dtype=pl.Binary)).with_row_index(
            "message"
        )
        if (attributes := parse_binary_mode_headers([message.headers for message in messages])) is not None:
            lines = lines.hstack(attributes)
        for unbatch in self._unbatchers:
            self._json_parser = self._json_parser or JsonParser()
            events = unbatch(self._json_parser, lines)
            is_batch_item = pl.col("item").is_not_null() if "item" in events else pl.lit(False)
            yield from events.select("message", "raw", is_batch_item).iter_rows()

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
