"""The interface of a source that is read in order, partition by partition: Kafka topics, or a followed file.

A connector fetches bytes and proves their continuity. Decoding, partition clocks, gaps and steps are built above it.
After a poll each partition is in one of three states:

    caught up     it is in `confirmed_ticks`, or in a replay in `ended`
    behind        it is in neither
    unreadable    it is in neither, and the connector's status has an `outage`
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import polars as pl

Cursor = dict[str, Any]
"""A partition's position and the proof of its continuity, as JSON. It has at least `offset`."""


@dataclass(frozen=True)
class LostRange:
    """Records of a partition that were lost before they were read, or that cannot be shown not to have been."""

    partition: str
    message: str
    first_offset: int
    """The records with lower offsets precede the lost ones."""
    resume_offset: int | None
    """The records from this offset on follow them. None if nothing shows when the last of them was written."""


@dataclass(frozen=True)
class PartitionStart:
    """The offset at which a connector begins to read a partition, and any earlier range that retention deleted."""

    offset: int
    deleted_range: LostRange | None = None
    """For a partition without a cursor, the offsets before `offset` that retention has deleted; otherwise None."""


@dataclass
class PollResult:
    """The output of one `SourceConnector.poll`: fetched lines, lost ranges and the progress of each partition.

    Dictionaries are keyed by partition name. A partition's offsets never decrease during a connector's lifetime.
    """

    opened: dict[str, PartitionStart] = field(default_factory=dict)
    """The start of each newly opened partition. It is reported once, before or with the first records."""
    lost_ranges: list[LostRange] = field(default_factory=list)
    lines: list[tuple[list[str], pl.DataFrame]] = field(default_factory=list)
    """Each frame with the inputs that read it. Columns: those that a decoder takes, `partition_name`, `offset` and
    `raw`, which is null for a tombstone."""
    next_offsets: dict[str, int] = field(default_factory=dict)
    """The next offset to read in each partition."""
    confirmed_ticks: dict[str, int] = field(default_factory=dict)
    """Every record that was written up to this tick has been returned or reported as lost."""
    ended: set[str] = field(default_factory=set)
    has_more: bool = False
    """A backlog remains, so the next poll will not have to wait."""


@dataclass(frozen=True)
class ConnectorStatus:
    """A connector's end offsets by partition name, and the description of its current outage, if any."""

    end_offsets: dict[str, int]
    """The last known end of each partition."""
    outage: str | None
    """Why the source cannot be read, if it cannot."""


class SourceConnector(Protocol):
    """The interface of a source that fetches raw records in offset order from one or more partitions.

    Only `on_commit` and `get_status` may be called from another thread.
    """

    def poll(self, timeout_seconds: float, budget_bytes: int, paused: set[str], /) -> PollResult:
        """Block until about `budget_bytes` are read, a partition is confirmed, or `timeout_seconds` have passed.

        The `paused` partitions are not read.
        """

    def build_cursor(self, partition: str, offset: int, /) -> Cursor:
        """Return the cursor from which a new connector continues `partition` at `offset`. Does not block."""

    def on_commit(self, cursors: dict[str, Cursor]) -> None:
        """Receive those of its `cursors` that have become durable. Does not block."""

    def get_status(self) -> ConnectorStatus:
        """Return the last known end offsets and the current outage, if any."""

    def close(self) -> None:
        """Release the connector's files or connections."""
