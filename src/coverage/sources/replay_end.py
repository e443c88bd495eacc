"""Where a replay's clock stops, and how `--final` seals its history."""

import time
from dataclasses import replace

from ..clock import get_wall_clock
from ..timestamps import MAX_TIMESTAMP, SECOND, format_timestamp
from .base import InputBatch, ReadRange, build_gap_findings


def wait_for_tick(tick: int) -> int:
    """Sleep until the wall clock reaches `tick` (microseconds), but for at most one second. Return `tick`."""
    time.sleep(min(max(tick - get_wall_clock(), 0), SECOND) / SECOND)
    return tick


def build_final_batch(read_range: ReadRange, clock: int, has_unread: bool, wall_clock: int) -> InputBatch:
    """Return the batch that seals a history at `clock`. `has_unread` says that `--until` left records unread."""
    if read_range.until is None:
        return InputBatch(MAX_TIMESTAMP)
    seal = InputBatch(MAX_TIMESTAMP, input_end=min(read_range.until, wall_clock) - 1)
    if not has_unread:
        return seal
    message = f"The records observed after --until {format_timestamp(clock)} were left unread, and may have been owed."
    return replace(seal, gaps=[(clock + 1, MAX_TIMESTAMP)], finding_items=build_gap_findings([(clock + 1, message)]))
