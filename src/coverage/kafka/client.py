"""Creates Kafka clients, and asks the broker for partitions, offsets and topic settings."""

import logging
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]

from ..clock import get_wall_clock
from ..errors import CoverageError, UsageError
from ..logging_config import log_event, log_warning
from ..policy import Policy
from ..policy.connections import expand_environment_variables

Partition = tuple[str, int]
EARLIEST, LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
_TIMEOUT_SECONDS = 4
_SECRET_KEY_PATTERN = re.compile(r"password|secret|passphrase|jaas|\.key|oauthbearer\.config|assertion")
_CONFIG_CACHE_SECONDS = 5
_TOPIC_ERRORS = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.TOPIC_EXCEPTION)


class UnreachableError(CoverageError):
    """Raised when the Kafka broker or a topic is unavailable. The operation can be retried."""


@dataclass(frozen=True)
class TopicIdentity:
    """The cluster id and topic id, which distinguish a topic from a recreated one with the same name."""

    cluster_id: str
    topic_id: str


class EndOffsetRequest:
    """The futures of an asynchronous request for partition end offsets and topic descriptions, with its timing."""

    def __init__(
        self, requested_at: int, end_offset_futures: dict[Any, Future[Any]], topic_futures: dict[str, Future[Any]]
    ) -> None:
        self.requested_at = requested_at
        self.end_offset_futures = end_offset_futures
        self.topic_futures = topic_futures
        self._answered_at: list[int] = []
        for future in (*end_offset_futures.values(), *topic_futures.values()):
            future.add_done_callback(lambda _: self._answered_at.append(get_wall_clock()))

    def is_done(self) -> bool:
        """Return whether every future has completed, successfully or not."""
        return len(self._answered_at) == len(self.end_offset_futures) + len(self.topic_futures)

    @property
    def latency(self) -> int:
        """The microseconds from `requested_at` until the latest response arrived."""
        return max(self._answered_at, default=self.requested_at) - self.requested_at


class KafkaClientFactory:
    """Creates clients with the policy's settings, makes admin requests about `topics`, and tracks outages."""

    def __init__(self, policy: Policy, topics: list[str]) -> None:
        self._topics = topics
        settings = {key: expand_environment_variables(value, f'kafka."{key}"') for key, value in policy.kafka.items()}
        self._servers = settings.get("bootstrap.servers") or settings.get("metadata.broker.list")
        if not self._servers:
            raise UsageError('The policy reads topics, so it needs [kafka] with "bootstrap.servers".')
        self._secrets = [value for key, value in settings.items() if value and _SECRET_KEY_PATTERN.search(key)]
        self.outage: str | None = None
        self.last_failure_at = 0.0
        """When the broker last failed to answer, by the monotonic clock."""
        self._last_error = ""
        self._compaction: dict[str, tuple[bool, float]] = {}
        # Its warnings repeat what `_on_error` receives, so only `debug` shows them.
        client_log = logging.Logger("librdkafka")
        client_log.addHandler(_ClientLogHandler(self) if "debug" in settings else logging.NullHandler())
        self.settings: dict[str, Any] = {
            "reconnect.backoff.max.ms": 2_000,
            **settings,
            "error_cb": self._on_error,
            "logger": client_log,
        }
        self._admin: AdminClient = self.create_client(AdminClient, {})

    def create_client(self, client_class: Any, settings: dict[str, Any], defaults: dict[str, Any] | None = None) -> Any:
        """Return a new `client_class`, configured by `defaults`, then the policy, then `settings` (the last wins).

        Raises `UsageError` if the configuration is invalid.
        """
        try:
            return client_class((defaults or {}) | self.settings | settings)
        except KafkaException as error:
            raise UsageError(f"[kafka]: {self.format_error(error)}") from None

    def format_error(self, error: object) -> str:
        """Return the message of `error`, with the configured secrets replaced by `***`."""
        cause = error.args[0] if isinstance(error, KafkaException) else error
        text = cause.str() if isinstance(cause, KafkaError) else str(cause)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _on_error(self, error: KafkaError) -> None:
        """Store librdkafka's `error` for outage messages, unless it is the generic "all brokers down"."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = self.format_error(error)

    def record_outage(self, error: object) -> str:
        """Set `outage` to a description of `error`, and return it. Logs a warning if the outage is new."""
        self._admin.poll(0)
        cause = " ".join(filter(None, (self.format_error(error) + ".", self._last_error)))
        if isinstance(error, KafkaException) and error.args[0].code() == KafkaError._TIMED_OUT:
            # Both an authentication failure and a protocol mismatch are reported only as a timeout.
            cause = self._last_error or f"No answer from {self._servers}. Is it up, and is security.protocol right?"
        if self.outage is None:
            log_warning("broker_unavailable", cause=cause)
        self.outage, self.last_failure_at = cause, time.monotonic()
        return cause

    def record_recovery(self) -> None:
        """Clear `outage`, and log the recovery if there was an outage."""
        self._admin.poll(0)
        if self.outage is not None:
            log_event("broker_available")
        self.outage, self._last_error = None, ""

    def _request_offsets(
        self, partitions: list[Partition], spec: Any, isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED
    ) -> dict[Any, Future[Any]]:
        """Request the offset `spec` (e.g. `LATEST`) of `partitions` without blocking. Return a future for each.

        The default `isolation` includes the records of open transactions, so that readers wait for them.
        """
        specs = {TopicPartition(*partition): spec for partition in partitions}
        return (
            self._admin.list_offsets(specs, isolation_level=isolation, request_timeout=_TIMEOUT_SECONDS)
            if specs
            else {}
        )

    def _request_descriptions(self) -> dict[str, Future[Any]]:
        """Request the metadata of all configured topics without blocking. Return a future for each topic name."""
        return self._admin.describe_topics(TopicCollection(self._topics), request_timeout=_TIMEOUT_SECONDS)

    def request_end_offsets(self, partitions: list[Partition], now: int) -> EndOffsetRequest:
        """Request the end offsets of `partitions` and the topics' metadata without blocking. `now` is the send time."""
        return EndOffsetRequest(now, self._request_offsets(partitions, LATEST), self._request_descriptions())

    def list_offsets(
        self, partitions: list[Partition], spec: Any, isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED
    ) -> dict[Partition, int]:
        """Return the offset `spec` (`EARLIEST` or `LATEST`) of each partition. Blocks; raises `UnreachableError`."""
        return self.read_offsets(self._request_offsets(partitions, spec, isolation))

    def read_offsets(self, requests: dict[Any, Future[Any]]) -> dict[Partition, int]:
        """Wait for the futures in `requests`, and return the offsets by partition. Raises `UnreachableError`."""
        with self._translate_errors():
            return {(key.topic, key.partition): future.result().offset for key, future in requests.items()}

    def describe_topics(self, is_required: bool) -> dict[str, tuple[str, int]]:
        """Return (topic id, partition count) by name for all configured topics. Blocks; raises `UnreachableError`.

        If `is_required`, a missing or forbidden topic raises `UsageError` instead.
        """
        return self.read_descriptions(self._request_descriptions(), is_required)

    def read_descriptions(self, requests: dict[str, Future[Any]], is_required: bool) -> dict[str, tuple[str, int]]:
        """Return each topic's id and partition count. Blocks; raises `UnreachableError`.

        An absent or forbidden topic is a `UsageError` if `is_required`, and otherwise an outage.
        """
        descriptions = {}
        for topic, future in requests.items():
            if isinstance(error := future.exception(), KafkaException) and error.args[0].code() in _TOPIC_ERRORS:
                cause = f'Cannot read the topic "{topic}": {self.format_error(error)}'
                if error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    cause += ". The Kafka principal needs the Read ACL on it"
                raise UsageError(f"{cause}.") if is_required else UnreachableError(self.record_outage(cause))
            with self._translate_errors():
                descriptions[topic] = str(future.result().topic_id), len(future.result().partitions)
        return descriptions

    def get_cluster_id(self, consumer: Any) -> str:
        """Return the Kafka cluster id. Blocks; raises `UnreachableError`.

        The request uses `consumer` so that it connects, which avoids a one-second delay on its first assignment.
        """
        with self._translate_errors():
            return str(consumer.list_topics(self._topics[0], _TIMEOUT_SECONDS).cluster_id)

    def may_compact(self, topic: str) -> bool:
        """Return True if the `cleanup.policy` of `topic` includes compaction, or reading it is not authorized.

        The result is cached briefly. Blocks; raises `UnreachableError`.
        """
        is_compacted, expires_at = self._compaction.get(topic, (True, 0.0))
        if time.monotonic() < expires_at:
            return is_compacted
        resource = ConfigResource(ResourceType.TOPIC, topic)
        future = self._admin.describe_configs([resource], request_timeout=_TIMEOUT_SECONDS)[resource]
        error = future.exception()
        if isinstance(error, KafkaException) and error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            if not expires_at:
                cause = f'Without the DescribeConfigs ACL on "{topic}", an offset with no message counts as compacted.'
                log_warning("topic_config_forbidden", cause=cause)
            is_compacted = True
        else:
            with self._translate_errors():
                is_compacted = "compact" in future.result()["cleanup.policy"].value
        self._compaction[topic] = is_compacted, time.monotonic() + _CONFIG_CACHE_SECONDS
        return is_compacted

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert a `KafkaException` in the `with` block to `UnreachableError`, and record the outage."""
        try:
            yield
        except KafkaException as error:
            raise UnreachableError(f"Cannot reach Kafka: {self.record_outage(error)}") from None


class _ClientLogHandler(logging.Handler):
    """Forwards librdkafka's log records to the engine's log, with secrets redacted."""

    def __init__(self, clients: KafkaClientFactory) -> None:
        super().__init__()
        self._clients = clients

    def emit(self, record: logging.LogRecord) -> None:
        log_event("librdkafka", message=self._clients.format_error(record.getMessage()))
