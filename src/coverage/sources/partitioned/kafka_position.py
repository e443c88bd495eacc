"""The read position of a Kafka partition, with the data that detects a recreated topic or a truncated log."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from ...kafka.client import Partition, TopicIdentity
from .connector import LostRange


def format_partition(partition: Partition) -> str:
    return f"{partition[0]}[{partition[1]}]"


@dataclass(frozen=True)
class MessageChecksum:
    """The offset, leader epoch and checksum (of timestamp and value) of a Kafka message.

    It is stored for a partition's last fetched message, and compared on reconnecting to detect log truncation.
    """

    offset: int
    leader_epoch: int | None
    checksum: str

    @classmethod
    def from_message(cls, message: Any) -> "MessageChecksum":
        checksum = xxhash.xxh3_64_hexdigest(b"%d:%b" % (message.timestamp()[1], message.value() or b""))
        return cls(message.offset(), message.leader_epoch(), checksum)


@dataclass
class LogPosition:
    """The next offset to read in one Kafka log, with the topic's identity and the last fetched message's checksum.

    A partition starts a new log when its topic is recreated or it is truncated.
    """

    identity: TopicIdentity | None
    """The cluster id and topic id. None for a cursor of ledger format 1; `resume_in_log` then sets the broker's."""
    next_offset: int
    anchor: MessageChecksum | None = None
    """The checksum of the last fetched message, if any. It is compared on reconnecting to detect truncation."""
    base_offset: int = 0
    """Added to a Kafka offset to give its buffer offset, so that buffer offsets increase across replaced logs."""


@dataclass
class PartitionPosition:
    """The read position of one Kafka partition: in its current log, and in the logs that this has replaced."""

    partition: Partition
    log: LogPosition
    end_offset: int = 0
    """The last known end of the log; in a replay, the one at which it stops."""
    earlier_logs: list[LogPosition] = field(default_factory=list)
    """The positions in replaced logs whose records may still be buffered, oldest first."""

    @classmethod
    def from_cursor(cls, cursor: dict[str, Any]) -> "PartitionPosition":
        identity = TopicIdentity(cursor["cluster_id"], cursor["topic_id"]) if "topic_id" in cursor else None
        anchor = MessageChecksum(**cursor["anchor"]) if "anchor" in cursor else None
        return cls((cursor["topic"], cursor["partition"]), LogPosition(identity, cursor["offset"], anchor))

    @property
    def name(self) -> str:
        return format_partition(self.partition)

    @property
    def buffer_offset(self) -> int:
        """The next offset to read plus the log's `base_offset`, which keeps increasing when the log is replaced."""
        return self.log.base_offset + self.log.next_offset

    def build_cursor(self, buffer_offset: int) -> dict[str, Any]:
        """Return the JSON cursor (topic, partition, Kafka offset, log identity) that resumes at `buffer_offset`."""
        log = next(log for log in (self.log, *reversed(self.earlier_logs)) if log.base_offset <= buffer_offset)
        cursor = {"topic": self.partition[0], "partition": self.partition[1], "offset": buffer_offset - log.base_offset}
        cursor |= asdict(log.identity) if log.identity else {}
        cursor |= {"anchor": asdict(log.anchor)} if log.anchor else {}
        return cursor | ({"base_offset": log.base_offset} if log.base_offset else {})

    def build_lost_range(self, cause: str, first_offset: int, resume_offset: int | None) -> LostRange:
        """Return a `LostRange` with `cause` for the current log's offsets [`first_offset`, `resume_offset`)."""
        base = self.log.base_offset
        message = f"{self.partition[0]} partition {self.partition[1]}: {cause}."
        return LostRange(self.name, message, base + first_offset, resume_offset and base + resume_offset)

    def build_retention_loss(self, first_offset: int, log_start_offset: int) -> LostRange:
        """Return a `LostRange` for the offsets [`first_offset`, `log_start_offset`), which retention has deleted."""
        cause = f"offsets {first_offset} to {log_start_offset - 1} were removed before they were read"
        return self.build_lost_range(cause, first_offset, log_start_offset)

    def resume_in_log(
        self, identity: TopicIdentity, start_offset: int, end_offset: int, has_anchor: bool
    ) -> LostRange | None:
        """Update the position for the broker's log `identity`, which has the offsets [`start_offset`, `end_offset`).

        Return the lost range, if any. `has_anchor` is False if the last fetched message is missing or has changed.
        """
        log, lost = self.log, None
        if cause := self._find_discontinuity(identity, end_offset, has_anchor):
            lost = self.build_lost_range(f"{cause}, so whatever had not been read is lost", log.next_offset, None)
            self.earlier_logs.append(log)
            self.log, self.end_offset = LogPosition(identity, start_offset, None, self.buffer_offset + 1), end_offset
        else:
            lost = self.build_retention_loss(log.next_offset, start_offset) if log.next_offset < start_offset else None
            self.log = replace(log, identity=identity, next_offset=max(log.next_offset, start_offset))
        return lost

    def _find_discontinuity(self, identity: TopicIdentity, end_offset: int, has_anchor: bool) -> str | None:
        """Return why the broker's log is not the one that was read (other cluster, recreated, truncated), or None."""
        known, offset = self.log.identity or identity, self.log.next_offset
        if known.cluster_id != identity.cluster_id:
            return f"the cursor at offset {offset} is of the cluster {known.cluster_id}, not {identity.cluster_id}"
        if known.topic_id != identity.topic_id:
            return f"the topic was deleted and created again after it was read up to offset {offset}"
        if end_offset < offset:
            return f"the log was truncated to offset {end_offset} after it was read up to offset {offset}"
        if not has_anchor:
            return f"the log was truncated and written again after it was read up to offset {offset}"
        return None
