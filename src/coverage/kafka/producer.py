"""Writes to one Kafka topic, in order and with no gap."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import tenacity
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]

from ..errors import CoverageError, UsageError
from ..logging_config import log_warning
from .client import KafkaClientFactory

Headers = list[tuple[str, Any]]
Message = tuple[str | bytes, bytes, Headers]
"""Key, value and headers."""
Truncator = Callable[[Message, int], Iterable[Message]]
"""Given a message and a size limit in bytes, returns successively smaller substitutes."""

_ENGINE_SETTINGS = {
    "enable.idempotence": True,
    # A message that failed or timed out while a later one got through would come after it when it is sent again.
    "enable.gapless.guarantee": True,
    "message.timeout.ms": 0,
    "delivery.report.only.error": True,
}
_DEFAULT_SETTINGS: dict[str, Any] = {
    "partitioner": "murmur2_random",  # as Java's clients do
    "compression.type": "lz4",
    "linger.ms": 20,
    "enable.metrics.push": False,
}
_DEFAULT_SIZE_LIMIT_BYTES = 1_000_000  # for a topic whose configuration cannot be read
_MIN_SIZE_LIMIT_BYTES = 1_000  # librdkafka's minimum
_MAX_SIZE_LIMIT_BYTES = 64 << 20  # well below a broker's request limit
_BATCH_OVERHEAD_BYTES = 128
_MESSAGE_TOO_LARGE_ERROR = KafkaError(KafkaError.MSG_SIZE_TOO_LARGE)
_OUTAGE_THRESHOLD_SECONDS = 5.0  # without an acknowledgement
_REQUEST_TIMEOUT_SECONDS = 3
_FLUSH_INTERVAL_SECONDS = 0.2
_METADATA_RETRY_SECONDS = 0.3
_MAX_METADATA_ATTEMPTS = 4  # a broker that creates topics on demand denies them at first
TOPIC_ERRORS = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.TOPIC_EXCEPTION)


class TopicWriter:
    """An idempotent producer that adapts to its topic's message size limit. Not thread-safe."""

    def __init__(self, client_factory: KafkaClientFactory, topic: str) -> None:
        self.client_factory, self.topic = client_factory, topic
        self._failures: list[KafkaError] = []
        self._producer: Producer | None = None
        configured = client_factory.settings.get("message.max.bytes")
        self._max_bytes = _DEFAULT_SIZE_LIMIT_BYTES
        """The size limit of a batch, and so of a message with its key and headers."""
        self._configured_max_bytes = _MAX_SIZE_LIMIT_BYTES
        if configured is not None:
            client_factory.create_client(Producer, {})  # validates the setting
            self._max_bytes = self._configured_max_bytes = int(configured)
        self._get_producer()  # validates the settings

    def _get_producer(self) -> Producer:
        """Return the producer, creating one with the current message size limit if there is none."""
        if self._producer is None:
            failures = self._failures = []
            settings = {"on_delivery": lambda error, _: failures.append(error), "message.max.bytes": self._max_bytes}
            self._producer = self.client_factory.create_client(Producer, _ENGINE_SETTINGS | settings, _DEFAULT_SETTINGS)
        return self._producer

    def _fetch_max_bytes(self) -> int | None:
        """Return the topic's message size limit in bytes, less batch overhead and capped by `message.max.bytes`.

        Blocks. Returns None if the broker is down or denies the request.
        """
        admin, resource = (
            self.client_factory.create_client(AdminClient, {}),
            ConfigResource(ConfigResource.Type.TOPIC, self.topic),
        )
        try:
            config = admin.describe_configs([resource], request_timeout=_REQUEST_TIMEOUT_SECONDS)[resource].result()
            topic_limit = int(config["max.message.bytes"].value)
        except (KafkaException, KeyError):
            return None
        compression_overhead = topic_limit // 1_000  # of incompressible data
        return min(topic_limit - _BATCH_OVERHEAD_BYTES - compression_overhead, self._configured_max_bytes)

    def _set_max_bytes(self, max_bytes: int) -> None:
        """Set the message size limit to `max_bytes`, and discard the producer so that the next one uses it."""
        self._max_bytes = max(max_bytes, _MIN_SIZE_LIMIT_BYTES)
        self.close()

    def _fetch_topic_error(self) -> KafkaError | None:
        """Return the broker's error if the topic is unknown, invalid or not authorized, else None. Blocks."""
        metadata = self._get_producer().list_topics(self.topic, timeout=_REQUEST_TIMEOUT_SECONDS)
        error: KafkaError | None = metadata.topics[self.topic].error
        return error if error is not None and error.code() in TOPIC_ERRORS else None

    def check_topic(self, config_path: str) -> bool:
        """Verify that the topic is accessible, and adopt its size limit. Return False if the broker is unreachable.

        Raises `UsageError`, naming the policy key `config_path`, if the broker rejects the topic.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda error: error is not None),
            stop=tenacity.stop_after_attempt(_MAX_METADATA_ATTEMPTS),
            wait=tenacity.wait_fixed(_METADATA_RETRY_SECONDS),
        )
        try:
            retrying(self._fetch_topic_error)
        except KafkaException:
            return False
        except tenacity.RetryError as error:
            cause = self.client_factory.format_error(error.last_attempt.result())
            raise UsageError(f'{config_path}: cannot write to the topic "{self.topic}": {cause}.') from None
        self._set_max_bytes(self._fetch_max_bytes() or self._max_bytes)
        return True

    def send_messages(
        self,
        messages: list[Message],
        truncate: Truncator,
        terminated: threading.Event,
        on_outage: Callable[[str], None],
    ) -> None:
        """Send `messages` in order, and block until all are acknowledged, retrying through outages.

        `on_outage` receives each outage's description, and `truncate` shortens an oversized message. Raises
        `CoverageError` if `terminated` is set or a message is rejected; a prefix of each key's messages may have been
        delivered.
        """
        while True:
            try:
                return self._produce_messages(messages, truncate, terminated, on_outage)
            except KafkaException as error:
                self.close()
                cause = self.client_factory.format_error(error)
                # The gapless guarantee raises an error of its own, which has the broker's only as text.
                if _MESSAGE_TOO_LARGE_ERROR.str() not in cause or self._max_bytes == _MIN_SIZE_LIMIT_BYTES:
                    raise CoverageError(f'The topic "{self.topic}" refuses a message: {cause}.') from None
            # The topic's limit was lowered, or cannot be read.
            topic_limit = self._fetch_max_bytes() or self._max_bytes
            self._set_max_bytes(topic_limit if topic_limit < self._max_bytes else self._max_bytes // 2)
            log_warning("message_size_limit_lowered", topic=self.topic, max_bytes=self._max_bytes)

    def _produce_messages(
        self,
        messages: list[Message],
        truncate: Truncator,
        terminated: threading.Event,
        on_outage: Callable[[str], None],
    ) -> None:
        """Make one attempt to send `messages`, truncating oversized ones, and wait for their acknowledgement."""
        producer, truncated_count = self._get_producer(), 0

        def try_produce_message(message: Message) -> bool:
            """Enqueue `message` and return True, or return False if it exceeds the size limit."""
            key, value, headers = message
            try:
                producer.produce(self.topic, value, key, headers=headers)
            except BufferError:
                self._wait_for_acknowledgements(producer, terminated, on_outage)
                producer.produce(self.topic, value, key, headers=headers)
            except KafkaException as error:
                if error.args[0].code() == KafkaError.MSG_SIZE_TOO_LARGE:
                    return False
                producer.flush(1)  # raises the cause of a fatal error
                raise
            return True

        for message in messages:
            if not try_produce_message(message):
                if not any(map(try_produce_message, truncate(message, self._max_bytes))):
                    description = f"exceeds {self._max_bytes:,} bytes even when truncated. Raise max.message.bytes"
                    self._set_max_bytes(self._fetch_max_bytes() or self._max_bytes)  # for the next attempt
                    raise CoverageError(f'A message for the topic "{self.topic}" {description}.')
                truncated_count += 1
        self._wait_for_acknowledgements(producer, terminated, on_outage)
        if truncated_count:
            log_warning("messages_truncated", topic=self.topic, count=truncated_count, max_bytes=self._max_bytes)

    def _wait_for_acknowledgements(
        self, producer: Producer, terminated: threading.Event, on_outage: Callable[[str], None]
    ) -> None:
        """Block until the queue of `producer` is empty, calling `on_outage` while that is overdue.

        Raises `KafkaException` if a delivery fails, and `CoverageError` if `terminated` is set.
        """
        started_at = time.monotonic()
        while producer.flush(_FLUSH_INTERVAL_SECONDS) and not self._failures:
            if terminated.is_set():
                raise CoverageError("Stopped before Kafka had answered.")
            if time.monotonic() > started_at + _OUTAGE_THRESHOLD_SECONDS:
                on_outage(self.client_factory.record_outage("Kafka has not acknowledged its messages"))
        if self._failures:
            raise KafkaException(self._failures[0])
        if time.monotonic() > started_at + _OUTAGE_THRESHOLD_SECONDS:
            self.client_factory.record_recovery()

    def close(self) -> None:
        """Discard the producer and its unacknowledged messages. The next `send_messages` creates a new one."""
        if self._producer is not None:
            producer, self._producer = self._producer, None
            producer.purge(blocking=False)
