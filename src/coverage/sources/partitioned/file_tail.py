"""A growing JSON Lines file as a source, through its rotations."""

import os
import time
from collections import deque
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import polars as pl
import xxhash
from polars import col

from ...clock import get_wall_clock
from ...errors import UsageError
from ...file_access import is_ledger_file
from ...formats.files.jsonl import MAX_LINE_BYTES, JsonLinesFile
from ...formats.files.lines import split_by_line_count
from ...formats.raw_lines import decode_raw_lines
from ...policy import Policy
from ...timestamps import SECOND, floor_to_tick
from ..file_fingerprints import FileOffsetTracker
from .connector import ConnectorStatus, Cursor, LostRange, PartitionStart, PollResult
from .log_reader import DECOMPRESSORS, LineBlock, LogReader
from .rotation import (
    MAX_PREDECESSORS,
    FileCursor,
    SuccessorFile,
    list_recent_fingerprints,
    list_siblings,
    plan_reading,
    sort_oldest_first,
)

_POLL_INTERVAL_SECONDS = 0.1  # seconds between reads of a file that has not grown
_WATCH_INTERVAL = 2 * SECOND  # a file is taken to be rotated at most once in this time
_MAX_BANNER_ROWS = 64  # so many first lines may be the same in each file


@dataclass(frozen=True)
class _Checkpoint:
    """The file cursor at a partition `offset`, with the hash state and `content` needed to derive later cursors."""

    offset: int
    cursor: FileCursor
    hasher: xxhash.xxh3_128 | None = None
    content: bytes = b""


class FileTailConnector:
    """A `SourceConnector` that tails one JSON Lines file across log rotations, as a single partition.

    Its offset is the total number of bytes read, plus 1 for each switch to the next file.
    """

    def __init__(self, policy: Policy, inputs: list[str], path: Path, cursors: dict[str, Any]) -> None:
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", *DECOMPRESSORS) or path.is_dir():
            raise UsageError(f"`run` follows JSON Lines files, which {path} is not. `replay` reads other files.")
        if is_ledger_file(path):
            raise UsageError(f"Cannot follow {path}: It is a file of a ledger or of another SQLite database.")
        self._inputs, self._path, self._settle = inputs, path, policy.policy.settle
        # A symlink keeps its partition when it is pointed at another file.
        partitions_of_path = (
            partition for partition, cursor in cursors.items() if cursor.get("path") == str(path.absolute())
        )
        self._partition = next(partitions_of_path, str(path.resolve()))
        if not path.exists() and self._partition not in cursors:
            raise UsageError(f"Cannot follow {path}: No such file. Create the file first; it may be empty.")
        stored = cursors.get(self._partition, {})
        self._offset_tracker = FileOffsetTracker(cursors)
        self._offset: int = stored.get("offset", 0)
        self._cursor = FileCursor(**{key.name: stored[key.name] for key in fields(FileCursor) if key.name in stored})
        self._checkpoints = deque([_Checkpoint(self._offset, self._cursor)])
        self._reader: LogReader | None = None
        self._previous_reader: LogReader | None = None
        self._successors: deque[SuccessorFile] = deque()
        self._outage: str | None = None
        self._committed_offset = self._confirmed_tick = self._watched_at = self._scanned_at_ns = 0
        self._is_opened = False

    def poll(self, timeout_seconds: float, budget_bytes: int, paused: set[str]) -> PollResult:
        """Read about `budget_bytes` of new lines, unless `paused`, waiting up to `timeout_seconds` for any progress."""
        result, deadline = PollResult(), time.monotonic() + timeout_seconds
        if not self._is_opened:
            self._is_opened, result.opened[self._partition] = True, PartitionStart(self._offset)
        while len(self._checkpoints) > 1 and self._checkpoints[1].offset <= self._committed_offset:
            self._checkpoints.popleft()
        while True:
            if self._partition not in paused:
                self._poll_file(result, budget_bytes)
            has_result = (
                result.lines or result.lost_ranges or result.confirmed_ticks or result.opened or result.has_more
            )
            remaining = deadline - time.monotonic()
            if has_result or remaining <= 0:
                break
            time.sleep(min(_POLL_INTERVAL_SECONDS, remaining))
        result.next_offsets[self._partition] = self._offset
        return result

    def _poll_file(self, result: PollResult, budget_bytes: int) -> None:
        """Read up to `budget_bytes` into `result`, and confirm the latest settled tick if the end of the file is
        reached.

        An `OSError` is recorded as an outage.
        """
        tick = floor_to_tick(get_wall_clock() - self._settle)
        try:
            is_caught_up = self._read_available_lines(result, budget_bytes)
        except OSError as error:
            self._outage = f"Cannot read {error.filename or self._path}: {error.strerror}."
            return
        self._outage, result.has_more = None, not is_caught_up
        if is_caught_up and tick > self._confirmed_tick:
            result.confirmed_ticks[self._partition] = self._confirmed_tick = tick

    def _read_available_lines(self, result: PollResult, budget_bytes: int) -> bool:
        """Read up to `budget_bytes` of the current file into `result`, or switch to the next file after a rotation.

        Return True if everything written so far has been read.
        """
        if self._reader is None and not self._successors:
            self._locate_cursor_file()
        if self._report_late_write(result):
            return False
        start_offset, checked_at = self._offset, get_wall_clock()
        is_finished = bool(self._successors) and not self._is_awaiting_writer()
        if reader := self._reader:
            content = reader.fetch_bytes(budget_bytes)
            if not self._verify_reader(reader):
                return False
            is_at_end = len(content) < budget_bytes
            lines = self._consume_content(result, reader, content, is_last=is_at_end and is_finished)
            if not is_at_end or (lines and lines.is_truncated):
                return False
        if is_finished:
            # A gap is reported alone, so that its offset is the end of the earlier file.
            if self._offset == start_offset:
                self._open_successor(result)
            return False
        if self._successors:
            return True
        if reader and os.path.samestat(self._path.stat(), reader.opening_status):
            self._watched_at = checked_at
            return True
        self._path.stat()  # nothing can be located while it is absent
        self._locate_cursor_file()
        return False

    def _locate_cursor_file(self) -> None:
        """Open the file that the cursor points into and all later files. Raises `OSError` if none is readable."""
        if self._cursor == FileCursor():
            self._start_first_file()
            return
        current = self._reader
        was_watched = get_wall_clock() - self._watched_at < _WATCH_INTERVAL
        plan = plan_reading(self._path, self._cursor, current, was_watched)
        if current and plan.anchor not in (None, current):
            current.close()
        self._reader, self._successors = plan.anchor or current, deque(plan.successors)
        self._cursor = replace(self._cursor, is_copy=plan.is_copy)
        if plan.anchor and self._cursor.modified_ns is None:
            self._cursor = replace(self._cursor, modified_ns=plan.anchor.opening_status.st_mtime_ns)

    def _start_first_file(self) -> None:
        """Open the first file when there is no cursor: after the bytes that a replay consumed, else at byte 0.

        The replayed file may have been rotated since, so the rotated files are searched too.
        """
        rotations = sort_oldest_first([file for file in list_siblings(self._path) if file.is_rotation])
        paths = [*(file.path for file in rotations), self._path]
        index, byte_count = len(rotations), 0
        for candidate, path in enumerate(paths):
            if path.suffix not in DECOMPRESSORS and os.access(path, os.R_OK):
                file = JsonLinesFile(str(path), path)
                if replayed_count := min(
                    self._offset_tracker.count_consumed_bytes(file, name) for name in self._inputs
                ):
                    index, byte_count = candidate, replayed_count
        predecessors = list_recent_fingerprints(rotations[:index])
        self._reader = reader = LogReader(paths[index])
        reader.skip_bytes(byte_count)
        self._cursor = FileCursor(modified_ns=reader.opening_status.st_mtime_ns, predecessors=predecessors)
        self._offset += reader.position
        self._add_checkpoint(reader)

    def _verify_reader(self, reader: LogReader) -> bool:
        """Return whether `reader` is still the cursor's file. If it was rewritten or replaced, it is discarded."""
        if reader.is_rewritten():
            reader.close()
            for successor in self._successors:
                successor.reader.close()
            self._reader, self._successors = None, deque()
            return False
        if reader.row > _MAX_BANNER_ROWS or self._successors:
            return True
        # What was read so far may be in the file again after a truncation, which then shows only in the copy.
        status, now_ns = reader.get_status(), time.time_ns()
        may_have_changed = status.st_size > reader.position or status.st_ctime_ns > self._scanned_at_ns - 10**9
        if may_have_changed and self._path.exists() and os.path.samestat(self._path.stat(), status):
            if any(file.is_rotation and file.is_newer_than(self._cursor) for file in list_siblings(self._path)):
                self._locate_cursor_file()
                if self._successors and self._reader is reader:  # its path now refers to the last successor
                    reader.close()
                    self._reader = None
            self._scanned_at_ns = now_ns
        return self._reader is reader

    def _is_awaiting_writer(self) -> bool:
        """Return whether the new file after a rotation is still unwritten, so that the old file may still grow."""
        reader, successor = self._reader, self._successors[0]
        if not reader or reader.is_compressed or successor.gap or not reader.get_status().st_nlink:
            return False
        status = successor.reader.get_status()
        is_untouched = not status.st_size and status.st_mtime_ns == successor.reader.opening_status.st_mtime_ns
        return is_untouched and os.path.samestat(self._path.stat(), status)

    def _open_successor(self, result: PollResult) -> None:
        """Switch to the next file after a rotation, and add a `LostRange` to `result` if lines may have been lost."""
        finished, successor = self._reader, self._successors.popleft()
        gap, fingerprint = successor.gap, finished.get_fingerprint() if finished else self._cursor.fingerprint
        if finished and finished.damage:
            gap = f"The rest of {finished.path} cannot be read: {finished.damage}."
        if gap:
            result.lost_ranges.append(LostRange(self._partition, gap, self._offset, self._offset + 1))
        if self._previous_reader:
            self._previous_reader.close()
        self._previous_reader, self._reader = finished, successor.reader
        predecessors = [*self._cursor.predecessors, *([fingerprint] if fingerprint else [])]
        self._cursor = replace(self._cursor, predecessors=predecessors[-MAX_PREDECESSORS:])
        if successor.reader.path == self._path:
            self._cursor = replace(self._cursor, modified_ns=successor.reader.opening_status.st_mtime_ns, is_copy=False)
        self._offset += 1
        self._add_checkpoint(successor.reader)

    def _report_late_write(self, result: PollResult) -> bool:
        """Add a `LostRange` to `result` and return True if the previous file has grown since the switch to the next."""
        previous = self._previous_reader
        if not previous or previous.is_compressed:
            return False
        status = previous.get_status()
        unread_count = status.st_size - previous.position
        if unread_count > 0:
            previous.skip_bytes(unread_count)
            message = f"Lines were appended to a rotation of {self._path} after the next file began."
            result.lost_ranges.append(LostRange(self._partition, message, self._offset, self._offset))
            self._cursor = replace(
                self._cursor, predecessors=[*self._cursor.predecessors[:-1], previous.get_fingerprint()]
            )
        elif not status.st_nlink:  # an open descriptor would keep its disk space allocated
            previous.close()
            self._previous_reader = None
        return unread_count > 0

    def _consume_content(
        self, result: PollResult, reader: LogReader, content: bytes, is_last: bool
    ) -> LineBlock | None:
        """Append the complete lines of `content` to `result`, advance the offset, and return those lines, if any.

        `content` was fetched from `reader`. With `is_last`, an unterminated final line counts as complete.
        """
        start_position, start_hasher = reader.position, reader.hasher.copy()
        lines = reader.consume_bytes(content, is_last)
        byte_count = reader.position - start_position
        if lines:
            hole = b"" if lines.is_truncated else bytes(byte_count - len(lines.content))
            cursor = replace(self._build_cursor(reader), bytes=start_position)
            self._checkpoints.append(_Checkpoint(self._offset, cursor, start_hasher, hole + lines.content))
            offset, row = self._offset + len(hole), lines.first_row
            for run, line_count in split_by_line_count(lines.content):
                if lines.is_truncated or not run.isspace():
                    frame = self._build_frame(replace(lines, content=run, first_row=row), offset)
                    result.lines.append((self._inputs, frame))
                offset, row = offset + len(run), row + line_count
        if byte_count:
            self._offset += byte_count
            self._add_checkpoint(reader)
        return lines

    def _build_cursor(self, reader: LogReader) -> FileCursor:
        """Return a copy of the current file cursor with the position, digests and identity of `reader`."""
        return replace(
            self._cursor,
            bytes=reader.position,
            head=reader.get_head(),
            checksum=reader.hasher.hexdigest(),
            fingerprint=reader.get_fingerprint(),
            identity=reader.identity,
            is_compressed=reader.is_compressed,
        )

    def _add_checkpoint(self, reader: LogReader) -> None:
        """Update the file cursor from `reader`, and store it as the checkpoint of the current partition offset."""
        self._cursor = self._build_cursor(reader)
        self._checkpoints.append(_Checkpoint(self._offset, self._cursor))

    def _build_frame(self, lines: LineBlock, offset: int) -> pl.DataFrame:
        """Return the columns of `PollResult.lines`, for `lines` that begin at the partition's `offset`."""
        parts = lines.content.removesuffix(b"\n").split(b"\n")
        raw = pl.Series(parts, dtype=pl.Binary)
        size = raw.bin.size().cast(pl.Int64) + 1
        if b"\0" in lines.content:
            raw = pl.Series([part.lstrip(b"\0") for part in parts], dtype=pl.Binary)
        frame = decode_raw_lines(raw).with_columns(
            position=pl.int_range(lines.first_row, lines.first_row + len(raw)),
            offset=size.cum_sum() - size + offset,
            origin=pl.lit(str(self._path), pl.Categorical),
            file=pl.lit(self._path.name),
            partition_name=pl.lit(self._partition, pl.Categorical),
        )
        if lines.is_truncated:
            reason = f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB, so only its beginning is kept"
            return frame.with_columns(unreadable=pl.lit(reason))
        return frame.filter(col("text") != "")

    def build_cursor(self, partition: str, offset: int) -> Cursor:
        """Return the JSON cursor that resumes at `offset`, derived from the last checkpoint at or before it."""
        checkpoint = next(checkpoint for checkpoint in reversed(self._checkpoints) if checkpoint.offset <= offset)
        cursor, byte_count = checkpoint.cursor, offset - checkpoint.offset
        if checkpoint.hasher:
            hasher = checkpoint.hasher.copy()
            hasher.update(memoryview(checkpoint.content)[:byte_count])
            cursor = replace(cursor, bytes=cursor.bytes + byte_count, checksum=hasher.hexdigest())
        return {"offset": offset, "path": str(self._path.absolute()), **asdict(cursor)}

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Record the committed offset in `cursors`, so that the next poll can discard older checkpoints."""
        self._committed_offset = cursors[self._partition]["offset"]

    def get_status(self) -> ConnectorStatus:
        return ConnectorStatus({self._partition: self._offset}, self._outage)

    def close(self) -> None:
        for reader in (self._reader, self._previous_reader, *(successor.reader for successor in self._successors)):
            if reader:
                reader.close()
