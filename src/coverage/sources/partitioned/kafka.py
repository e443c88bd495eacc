"""Kafka topics as a source: one consumer that is assigned every partition."""

import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, Message, TopicPartition

from ...clock import get_wall_clock
from ...errors import CoverageError, UsageError
from ...kafka.client import (
    EARLIEST,
    LATEST,
    EndOffsetRequest,
    KafkaClientFactory,
    Partition,
    TopicIdentity,
    UnreachableError,
)
from ...logging_config import log_event, log_warning
from ...policy import Policy
from ...policy.connections import ENGINE_KAFKA_SETTINGS, expand_environment_variables
from ...timestamps import SECOND, floor_to_tick
from .connector import ConnectorStatus, Cursor, PartitionStart, PollResult
from .kafka_batch import MessageBatch
from .kafka_position import LogPosition, MessageChecksum, PartitionPosition

_MESSAGES_PER_CALL = 1_000  # few enough to stay in the processor's cache
_ANCHOR_TIMEOUT_SECONDS = 15
_REPLAY_CONNECT_TIMEOUT_SECONDS = 20
_REPLAY_STALL_WARNING_SECONDS = 3
_REPLAY_STALL_TIMEOUT_SECONDS = 90  # longer than a producer's default `transaction.timeout.ms`
# After an outage, producers still hold what they could not send. librdkafka's back off for up to 10 s.
_RECOVERY_SECONDS = 12
_CAUGHT_UP_SECONDS = 5  # for so long after a confirmation, a partition's messages are too new to have been compacted
_DEFAULTS = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "queued.max.messages.kbytes": 16_384,
    "max.partition.fetch.bytes": 256 << 10,  # what one partition is read ahead of the others waits in memory
    "enable.metrics.push": False,
}
_OFFSET_ERRORS = (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION)


class _ReconnectRequiredError(Exception):
    """Raised when the consumer must reconnect and verify its positions, e.g. after a topic was recreated."""


class KafkaConnector:
    """A `SourceConnector` that reads all partitions of the policy's topics with one Kafka consumer.

    If `is_live`, it requests the end offsets once a second, and confirms a tick for a partition after reading up to its
    end offset. Otherwise each partition ends at its initial end offset. After an outage, a topic change or an
    out-of-range offset, it discards the poll, reconnects and verifies each position.
    """

    def __init__(self, policy: Policy, cursors: dict[str, Any], is_live: bool) -> None:
        self._inputs: dict[str, list[str]] = defaultdict(list)
        for name, input_ in policy.named_inputs.items():
            for topic in dict.fromkeys(input_.topics or ()):
                self._inputs[expand_environment_variables(topic, f"{name}.topics")].append(name)
        self._clients, self._is_live = KafkaClientFactory(policy, list(self._inputs)), is_live
        self._reads_headers = any(input_.format == "cloudevents" for input_ in policy.named_inputs.values())
        self._settle, self._created_at = policy.policy.settle, time.monotonic()
        self._defaults = _DEFAULTS | {"group.id": f"coverage-engine.{policy.policy.id}.v{policy.policy.version}"}
        self._consumer: Consumer = self._clients.create_client(Consumer, ENGINE_KAFKA_SETTINGS, self._defaults)
        stored = (
            PartitionPosition.from_cursor(state) for state in cursors.values() if state.get("topic") in self._inputs
        )
        self._positions = {position.partition: position for position in stored}
        self._opened: set[Partition] = set()
        self._assigned: set[Partition] = set()  # empty while it is not connected
        self._paused: set[Partition] = set()
        self._identities: dict[str, TopicIdentity] = {}
        self._unconfirmed: dict[Partition, deque[tuple[int, int]]] = defaultdict(deque)  # (end offset, tick)
        self._confirmed_at: dict[Partition, float] = {}
        self._forbidden_topics: set[str] = set()
        self._end_offset_request: EndOffsetRequest | None = None
        self._probed_offsets: dict[Partition, int] = {}
        self._next_request_at = 0
        self._stalled_seconds, self._stall_cause = 0.0, ""
        self._uncommitted: deque[dict[str, Any]] = deque()
        self._commits_offsets = True

    def poll(self, timeout_seconds: float, budget_bytes: int, paused: set[str]) -> PollResult:
        """Connect if necessary, or else fetch about `budget_bytes` from the partitions that are not `paused`.

        A fetch waits up to `timeout_seconds`. After a connection error the positions are rolled back and the result has
        no records. A replay raises if it cannot connect or stalls for too long.
        """
        started_at, saved_positions = (
            time.monotonic(),
            {key: replace(position.log) for key, position in self._positions.items()},
        )
        try:
            result = (
                self._fetch_messages(timeout_seconds, budget_bytes, paused)
                if self._assigned
                else self._connect_consumer()
            )
        except (UnreachableError, _ReconnectRequiredError) as error:
            for partition, log_position in saved_positions.items():
                self._positions[partition].log = log_position
            self._replace_consumer()
            is_overdue = time.monotonic() > self._created_at + _REPLAY_CONNECT_TIMEOUT_SECONDS
            if isinstance(error, UnreachableError) and is_overdue and not self._is_live and not self._opened:
                raise
            time.sleep(timeout_seconds)
            result = PollResult()
        result.next_offsets = {self._positions[key].name: self._positions[key].buffer_offset for key in self._opened}
        result.ended = {self._positions[key].name for key in self._opened if self._has_ended(key)}
        if not self._is_live:
            has_progress = any(
                self._positions[key].log.next_offset != log.next_offset for key, log in saved_positions.items()
            )
            self._check_replay_stall(0 if has_progress else time.monotonic() - started_at)
        return result

    def _has_ended(self, partition: Partition) -> bool:
        """Return whether this is a replay and `partition` has been read up to its end offset."""
        position = self._positions[partition]
        return not self._is_live and position.log.next_offset >= position.end_offset

    def _connect_consumer(self) -> PollResult:
        """Verify each stored position against the broker, reset the invalid ones, and assign all partitions.

        Return the newly opened partitions and the lost ranges.
        """
        is_resumed = bool(self._opened) or (self._is_live and bool(self._positions))
        topics = self._clients.describe_topics(is_required=not is_resumed)
        cluster_id = self._clients.get_cluster_id(self._consumer)
        identities = {topic: TopicIdentity(cluster_id, topic_id) for topic, (topic_id, _) in topics.items()}
        existing = [(topic, number) for topic, (_, count) in topics.items() for number in range(count)]
        start_offsets, end_offsets = (self._clients.list_offsets(existing, spec) for spec in (EARLIEST, LATEST))
        anchors = {
            key: anchor
            for key in self._positions.keys() & start_offsets.keys()
            if (anchor := self._positions[key].log.anchor) and start_offsets[key] <= anchor.offset
            if self._positions[key].log.identity == identities[key[0]]
        }
        broken = {key for key, anchor in anchors.items() if anchor.offset >= end_offsets[key]}
        broken |= self._find_broken_anchors({key: anchors[key] for key in anchors.keys() - broken})
        result = PollResult()
        # A partition that a topic has lost by being created again stays, as an empty one.
        for key in sorted({*existing, *self._positions}):
            start_offset, end_offset, identity = start_offsets.get(key, 0), end_offsets.get(key, 0), identities[key[0]]
            is_new = key not in self._positions
            position = self._positions.setdefault(key, PartitionPosition(key, LogPosition(identity, start_offset)))
            if key not in self._opened:
                deleted_range = position.build_retention_loss(0, start_offset) if is_new and start_offset else None
                result.opened[position.name], position.end_offset = (
                    PartitionStart(position.buffer_offset, deleted_range),
                    end_offset,
                )
            if lost := position.resume_in_log(identity, start_offset, end_offset, has_anchor=key not in broken):
                result.lost_ranges.append(lost)
        self._consumer.assign([TopicPartition(*key, self._positions[key].log.next_offset) for key in existing])
        self._identities, self._assigned, self._opened = identities, set(existing), set(self._positions)
        self._record_recovery()
        offsets = {self._positions[key].name: self._positions[key].log.next_offset for key in existing}
        log_event("partitions_assigned", offsets=offsets)
        return result

    def _find_broken_anchors(self, anchors: dict[Partition, MessageChecksum]) -> set[Partition]:
        """Fetch the last-read message (anchor) of each partition in `anchors` again, and compare its checksum.

        Return the partitions where it differs, or is missing although the topic is not compacted.
        """
        broken, unchecked, deadline = set(), dict(anchors), time.monotonic() + _ANCHOR_TIMEOUT_SECONDS
        starts = [TopicPartition(*key, anchor.offset) for key, anchor in anchors.items()]
        self._consumer.assign(starts)
        while unchecked:
            if time.monotonic() > deadline:
                raise UnreachableError(
                    self._clients.record_outage(f"No answer for {self._positions[min(unchecked)].name}")
                )
            message: Any = self._consumer.poll(0.1)
            error = message and message.error()
            if message is None or (error and not self._is_position_event(message)):
                if self._forbidden_topics:
                    raise _ReconnectRequiredError
                continue
            partition = (message.topic(), message.partition())
            if (anchor := unchecked.pop(partition, None)) is None:
                continue
            self._consumer.incremental_unassign([TopicPartition(*partition)])
            if error or message.offset() > anchor.offset:
                is_intact = self._clients.may_compact(partition[0])
            else:
                is_intact = MessageChecksum.from_message(message).checksum == anchor.checksum
            broken |= set() if is_intact else {partition}
        return broken

    def _replace_consumer(self) -> None:
        """Discard the assignment state, and recreate an assigned consumer, whose buffered messages may be stale."""
        if self._assigned or self._consumer.assignment():
            threading.Thread(target=self._consumer.close, daemon=True).start()  # waits for a broker that may be down
            self._consumer = self._clients.create_client(Consumer, ENGINE_KAFKA_SETTINGS, self._defaults)
        self._assigned, self._paused, self._end_offset_request, self._confirmed_at = set(), set(), None, {}
        self._unconfirmed.clear()

    def _fetch_messages(self, timeout_seconds: float, budget_bytes: int, paused: set[str]) -> PollResult:
        """Consume messages until `budget_bytes` are read, a tick is confirmed, or `timeout_seconds` have passed.

        Return them with the confirmed ticks and the ranges lost to compaction. `paused` partitions are not read.
        """
        result, deadline = PollResult(), time.monotonic() + timeout_seconds
        self._set_paused_partitions(
            {key for key in self._assigned if self._positions[key].name in paused or self._has_ended(key)}
        )
        self._commit_offsets(wait=False)
        batch = MessageBatch(self._positions, self._reads_headers, is_bounded=not self._is_live)
        confirmed: dict[Partition, int] = {}
        while batch.size_bytes < budget_bytes and not confirmed and (remaining := deadline - time.monotonic()) > 0:
            remaining = min(remaining, self._poll_end_offsets() if self._is_live else 0.1)
            if messages := self._consumer.consume(_MESSAGES_PER_CALL, remaining):
                self._add_messages(messages, batch)
            confirmed = self._take_confirmations()
            if all(map(self._has_ended, self._assigned)):
                break
        if batch.size_bytes:  # they count only once the topic is known not to have changed under the consumer
            self._check_topics(self._clients.describe_topics(is_required=False))
        for partition, (first, resume) in batch.missing_offsets.items():
            is_caught_up = time.monotonic() < self._confirmed_at.get(partition, 0) + _CAUGHT_UP_SECONDS
            if not is_caught_up and self._clients.may_compact(partition[0]):
                cause = f"offsets between {first} and {resume - 1} may have been compacted before they were read"
                result.lost_ranges.append(self._positions[partition].build_lost_range(cause, first, resume))
        self._confirmed_at |= dict.fromkeys(confirmed, time.monotonic())
        result.confirmed_ticks = {self._positions[key].name: tick for key, tick in confirmed.items()}
        has_remainder = not self._is_live and batch.size_bytes > 0 and not all(map(self._has_ended, self._assigned))
        result.has_more = batch.size_bytes >= budget_bytes or has_remainder
        result.lines = [(self._inputs[topic], lines) for topic, lines in batch.build_lines()]
        return result

    def _check_topics(self, topics: dict[str, tuple[str, int]]) -> None:
        """Raise `_ReconnectRequiredError` if a topic has been created again or, live, has gained a partition."""
        for topic, (topic_id, partition_count) in topics.items():
            has_grown = self._is_live and (topic, partition_count - 1) not in self._assigned
            if has_grown or topic_id != self._identities[topic].topic_id:
                raise _ReconnectRequiredError

    def _set_paused_partitions(self, paused: set[Partition]) -> None:
        """Pause the partitions in `paused` on the consumer, and resume all others."""
        if newly_paused := paused - self._paused:
            self._consumer.pause([TopicPartition(*key) for key in newly_paused])
        if resumed := self._paused - paused:
            self._consumer.resume([TopicPartition(*key) for key in resumed])
        self._paused = paused

    def _add_messages(self, messages: list[Any], batch: MessageBatch) -> None:
        """Add the data `messages` to `batch`, and handle the error and end-of-partition events among them.

        Raises `_ReconnectRequiredError` if an offset is out of range.
        """
        error_events = [message for message in messages if message.error()] if any(map(Message.error, messages)) else []
        batch.add_messages([message for message in messages if not message.error()] if error_events else messages)
        for event in filter(self._is_position_event, error_events):
            if event.error().code() in _OFFSET_ERRORS:
                raise _ReconnectRequiredError
            batch.skip_to((event.topic(), event.partition()), event.offset())
        if self._forbidden_topics:
            readable = (m for m in messages if not m.error() or m.error().code() == KafkaError._PARTITION_EOF)
            self._forbidden_topics -= set(map(Message.topic, readable))

    def _is_position_event(self, event: Any) -> bool:
        """Return True if the Kafka error `event` is an end of partition or an invalid offset.

        Authorization errors are recorded and return False (a forbidden topic raises in a replay). Other errors raise.
        """
        error = event.error()
        if error.code() in (KafkaError._PARTITION_EOF, *_OFFSET_ERRORS):
            return True
        if error.fatal():
            raise CoverageError(f"Kafka failed: {self._clients.format_error(error)}")
        if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            if self._commits_offsets:
                log_warning(
                    "offset_commit_forbidden", cause="Lag tools need the Read ACL on the group. Nothing else does."
                )
            self._commits_offsets = False
        elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            cause = f'Cannot read the topic "{event.topic()}": the Kafka principal lacks the Read ACL on it'
            if not self._is_live:
                raise UsageError(f"{cause}.")
            self._forbidden_topics.add(event.topic())
            self._clients.record_outage(cause)
        else:
            raise UnreachableError(self._clients.record_outage(error))
        return False

    def _record_recovery(self) -> None:
        """Clear the recorded outage, unless access to a topic is still denied."""
        if not self._forbidden_topics:
            self._clients.record_recovery()

    def _poll_end_offsets(self) -> float:
        """Apply the response to the pending end-offset request, or send a new request once a second.

        Return the number of seconds until this should be called again.
        """
        now = get_wall_clock()
        if self._end_offset_request and self._end_offset_request.is_done():
            request, self._end_offset_request = self._end_offset_request, None
            self._apply_end_offsets(request)
            return 0
        if self._end_offset_request is None and now >= self._next_request_at:
            self._end_offset_request = self._clients.request_end_offsets(sorted(self._assigned), now)
            self._probed_offsets = {key: position.log.next_offset for key, position in self._positions.items()}
            self._next_request_at = floor_to_tick(now - self._settle) + SECOND + self._settle
        if self._end_offset_request is None:
            return (self._next_request_at - now) / SECOND
        return 0.01 if now - self._end_offset_request.requested_at < SECOND else 0.2

    def _apply_end_offsets(self, request: EndOffsetRequest) -> None:
        """Store the end offsets in the answered request `request`, each with the tick that reaching it will confirm.

        Raises if the response was slow, a topic has changed, or an end offset is below the position already read.
        """
        self._check_topics(self._clients.read_descriptions(request.topic_futures, is_required=False))
        ends = self._clients.read_offsets(request.end_offset_futures)
        if request.latency > 2 * SECOND:
            raise UnreachableError(self._clients.record_outage("It is slow to answer"))
        if any(end < self._probed_offsets[key] for key, end in ends.items()):
            raise _ReconnectRequiredError
        self._record_recovery()
        is_recovering = (
            self._clients.last_failure_at and time.monotonic() < self._clients.last_failure_at + _RECOVERY_SECONDS
        )
        for partition, position in self._positions.items():
            position.end_offset = ends.get(partition, 0)
            if not is_recovering:
                self._unconfirmed[partition].append(
                    (position.end_offset, floor_to_tick(request.requested_at - self._settle))
                )

    def _take_confirmations(self) -> dict[Partition, int]:
        """Dequeue the (end offset, tick) pairs that reading has reached, and return the latest tick by partition."""
        confirmed = {}
        for partition, unconfirmed in self._unconfirmed.items():
            while unconfirmed and unconfirmed[0][0] <= self._positions[partition].log.next_offset:
                confirmed[partition] = unconfirmed.popleft()[1]
        return confirmed

    def _check_replay_stall(self, idle_seconds: float) -> None:
        """Add `idle_seconds` to a replay's stall time (0 resets it); log a warning, then raise at the timeout."""
        pending = sorted(key for key in self._opened - self._paused if not self._has_ended(key))
        if not idle_seconds or not pending:
            self._stalled_seconds, self._stall_cause = 0, ""
            return
        self._stalled_seconds += idle_seconds
        if self._stalled_seconds > _REPLAY_STALL_WARNING_SECONDS and not self._stall_cause:
            self._stall_cause = self._find_stall_cause(pending)
            log_warning("replay_waiting", cause=self._stall_cause)
        if self._stalled_seconds > _REPLAY_STALL_TIMEOUT_SECONDS:
            raise CoverageError(
                f"The replay made no progress for {_REPLAY_STALL_TIMEOUT_SECONDS} s. {self._find_stall_cause(pending)} "
                "What it had committed stands; run it again to continue."
            )

    def _find_stall_cause(self, pending: list[Partition]) -> str:
        """Return a message that explains why the `pending` partitions deliver nothing, e.g. an open transaction."""
        try:
            stable_offsets = self._clients.list_offsets(pending, LATEST, IsolationLevel.READ_COMMITTED)
        except UnreachableError as error:
            return str(error)
        for partition, offset in stable_offsets.items():
            if offset < self._positions[partition].end_offset:
                return f"An open transaction holds {partition[0]} partition {partition[1]} at offset {offset}."
        return f"{pending[0][0]} partition {pending[0][1]} delivers no message."

    def build_cursor(self, name: str, offset: int) -> Cursor:
        """Return the cursor that resumes the partition `name`, formatted as `topic[number]`, at `offset`."""
        topic, _, number = name.removesuffix("]").rpartition("[")
        return self._positions[topic, int(number)].build_cursor(offset)

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Queue `cursors`, which the ledger has stored, for the next offset commit to the consumer group."""
        self._uncommitted.append(cursors)

    def _commit_offsets(self, wait: bool) -> None:
        """Commit the queued offsets to the consumer group, synchronously if `wait`. Errors are ignored.

        The engine never reads these offsets; they are for lag monitoring tools.
        """
        cursors: dict[str, Any] = {}
        while self._uncommitted and self._clients.outage is None:
            cursors |= self._uncommitted.popleft()
        offsets = [
            TopicPartition(cursor["topic"], cursor["partition"], cursor["offset"])
            for cursor in cursors.values()
            if (cursor.get("topic"), cursor.get("partition")) in self._assigned
        ]
        if offsets and self._commits_offsets:
            with suppress(KafkaException):
                self._consumer.commit(offsets=offsets, asynchronous=not wait)  # type: ignore[call-overload]

    def get_status(self) -> ConnectorStatus:
        ends = {position.name: position.end_offset for position in list(self._positions.values())}
        return ConnectorStatus(ends, self._clients.outage and f"Kafka: {self._clients.outage}")

    def close(self) -> None:
        """Commit the queued offsets and close the consumer, waiting at most 5 seconds."""

        def commit_and_close() -> None:
            self._commit_offsets(wait=True)
            self._consumer.close()

        # Both wait for a broker that may be down.
        closing = threading.Thread(target=commit_and_close, daemon=True)
        closing.start()
        closing.join(timeout=5)
