"""The unit of work of the core: a step (a micro-batch), and the shard that processes it."""

from dataclasses import dataclass, field

import polars as pl

from ..timestamps import MAX_TIMESTAMP, SECOND


@dataclass(frozen=True)
class Step:
    """One micro-batch: the tick range (`after`, `until`], with its amendments, source gaps and waivers.

    Its records are passed separately.

    All times are microseconds since the epoch.
    """

    after: int
    until: int
    start: int
    """The start of the history. Nothing is expected before it."""
    opened: int
    """Windows that start at or before this timestamp were open before the step."""
    opens: int
    """Windows that start at or before this timestamp are open after the step."""
    committed: int
    """The state backend has every step up to this tick. Later steps are still in flight."""
    amendments: dict[str, pl.DataFrame] = field(default_factory=dict)
    """By contract: a population file's new content, known from the first tick."""
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """Source gaps: ranges of observation time in which records were lost. Each begins in this step."""
    waivers: pl.DataFrame | None = None
    """Waiver requests (`WAIVER_REQUEST_SCHEMA`), known from the first tick."""
    input_end: int | None = None
    """The input's last timestamp, set only if `is_seal`. No slot or window that begins after it is expected."""

    @property
    def first_tick(self) -> int:
        """The first tick of the step, one second later than `after`."""
        return self.after + SECOND

    @property
    def is_seal(self) -> bool:
        """Whether this is the end-of-input step, which fires all remaining timers."""
        return self.until == MAX_TIMESTAMP


@dataclass(frozen=True)
class InputEnd:
    """The last timestamp of a sealed history's input, and the tick at which it became known."""

    timestamp: int
    """The `input_end` of the step that sealed it."""
    known_at: int
    """The first tick of the step that sealed the history."""


@dataclass(frozen=True)
class Shard:
    """One of `count` hash partitions of the data, identified by its zero-based `index`."""

    index: int = 0
    count: int = 1

    def filter_rows(self, frame: pl.DataFrame, key: pl.Expr) -> pl.DataFrame:
        """Return the rows of `frame` whose `key` hashes to this shard."""
        if self.count == 1 or frame.is_empty():
            return frame
        return frame.filter(key.hash() % self.count == self.index)
