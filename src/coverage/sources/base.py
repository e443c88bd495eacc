"""What every reader gives the dataflow: the input of one step at a time."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ..core.findings.items import build_finding_items
from ..core.records import Disposition
from ..core.source_gaps import SourceGap
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick

STEP_BYTES = 50 << 20
"""The default size of a step's decoded records. A tick is never split, so a step of one tick may be larger."""

RawRecordLookup = Callable[[pl.DataFrame], pl.Series]
"""Returns the raw bytes of some records of a step, each of which has its `row_in_step`."""


@dataclass(frozen=True)
class ReadRange:
    """Which part of the input a job reads. Timestamps are in microseconds."""

    start: int | None = None
    """`--from`."""
    until: int | None = None
    is_final: bool = False
    is_live: bool = False
    """The input has no end."""
    by_event_time: bool = False
    """`--event-time`: records are ordered by `occurred_at`, and their observation times are ignored."""


def _read_no_originals(records: pl.DataFrame) -> pl.Series:
    """Return an empty binary series. This is the `RawRecordLookup` of a batch without records."""
    return pl.Series(dtype=pl.Binary)


@dataclass(frozen=True)
class InputBatch:
    """The input of one step: every record whose `known_at` is after the previous batch, up to and including `until`."""

    until: int
    """A tick; `MAX_TIMESTAMP` in the batch that seals the history."""
    records: pl.DataFrame = field(default_factory=pl.DataFrame)
    read_originals: RawRecordLookup = _read_no_originals
    cursors: dict[str, Any] = field(default_factory=dict)
    """The cursors that have changed, by name. They are committed with the step."""
    amendments: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The new content of each population file that has changed, by contract."""
    finding_items: list[pl.DataFrame] = field(default_factory=list)
    gaps: list[SourceGap] = field(default_factory=list)
    waivers: pl.DataFrame | None = None
    input_end: int | None = None
    """Only of the batch that seals: the input's last timestamp, if that is not its newest accepted `occurred_at`."""
    max_input_end: int = MAX_TIMESTAMP
    """The upper bound on the input's end when that is derived from the newest accepted `occurred_at`."""


class StepReader(Protocol):
    """The interface of a reader that yields one `InputBatch` for each step (ledger transaction) of a history."""

    start: int
    """The history's first timestamp."""
    clock: int
    """The tick after which the next batch begins."""

    def read_batches(self, stop: threading.Event) -> Iterator[InputBatch]:
        """Yield each step's input. Runs on its own thread, and blocks until a batch is complete or `stop` is set."""

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Receive the `cursors` of a batch that is durable. Is called on the writer's thread, and must not block."""


def get_clock_times(records: pl.DataFrame) -> NDArray[np.int64]:
    """Return each record's `observed_at` in microseconds, or `MIN_TIMESTAMP` if it is null or the record is refused."""
    if "observed_at" not in records:
        return np.full(records.height, MIN_TIMESTAMP)
    dispositions, observed_at = records["disposition"].to_numpy(), records["observed_at"]
    is_valid = (dispositions == Disposition.ACCEPTED.value) | (dispositions == Disposition.IRRELEVANT.value)
    if observed_at.has_nulls():
        observed_at = observed_at.fill_null(MIN_TIMESTAMP)
    return np.where(is_valid, observed_at.to_numpy(), MIN_TIMESTAMP)


def build_gap_findings(gaps: list[tuple[int, str]]) -> list[pl.DataFrame]:
    """Return the `source_gap` finding items for `gaps`, which are (timestamp at which it is known, message) pairs."""
    if not gaps:
        return []
    rows = pl.DataFrame(
        [(ceil_to_tick(timestamp), message) for timestamp, message in gaps], ["known_at", "cause"], orient="row"
    )
    return [build_finding_items(rows, "source_gap", col("cause"))]
