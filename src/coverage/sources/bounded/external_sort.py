"""Sorts decoded records by observation, in memory that does not grow with the input."""

import io
import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ...columnar.frames import concat_frames, estimate_bytes
from ...columnar.sorting import is_in_order
from ...formats.files.temp_storage import translate_temp_write_errors
from ...timestamps import MAX_TIMESTAMP

SORT_COLUMNS = ["seen_at", "file_number", "position", "item"]
_RUN_BYTES = 3 << 20
_MAX_IN_MEMORY_BYTES = 16 << 20  # the rest is spilled to disk


@dataclass(frozen=True)
class _SortedRun:
    """A chunk of records sorted by `seen_at`, held in memory or in the spill file."""

    min_seen_at: int
    size_bytes: int
    location: pl.DataFrame | tuple[int, int]
    """Its rows, or their length and offset in the spill file."""


class ExternalSorter:
    """Sorts records by `SORT_COLUMNS`, spilling to a temporary file. Add all records before reading any."""

    def __init__(self, directory: Path) -> None:
        """`directory` holds the spill file."""
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115 (see `close`)
        self._lock, self._spilled_bytes, self._added_bytes = threading.Lock(), 0, 0
        self._runs: list[_SortedRun] = []
        self._loaded = pl.DataFrame()

    def add_records(self, records: pl.DataFrame) -> None:
        """Split `records` into sorted runs, and keep them in memory or, over the limit, on disk. Thread-safe."""
        if not records["seen_at"].is_sorted():
            records = records.sort("seen_at", maintain_order=True)
        size_bytes = estimate_bytes(records)
        with self._lock:
            self._added_bytes += size_bytes
            must_spill = self._added_bytes > _MAX_IN_MEMORY_BYTES
        rows_per_run = records.height // (size_bytes // _RUN_BYTES + 1) + 1
        for rows in records.iter_slices(rows_per_run):
            location = self._spill_run(rows) if must_spill else rows
            self._runs.append(_SortedRun(rows["seen_at"][0], size_bytes * rows.height // records.height, location))

    def _spill_run(self, rows: pl.DataFrame) -> tuple[int, int]:
        """Append `rows` to the spill file, and return their length and offset in bytes."""
        buffer = io.BytesIO()
        rows.write_ipc_stream(buffer, compat_level=pl.CompatLevel.newest())
        with self._lock, translate_temp_write_errors():
            offset, unwritten = self._spilled_bytes, buffer.getbuffer()
            self._spilled_bytes += len(unwritten)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        return buffer.tell(), offset

    def _read_run(self, run: _SortedRun) -> pl.DataFrame:
        if isinstance(run.location, tuple):
            return pl.read_ipc_stream(os.pread(self._file.fileno(), *run.location))
        return run.location

    def peek_records(self, budget_bytes: int) -> tuple[pl.DataFrame, int]:
        """Load about `budget_bytes` more of the earliest runs into memory.

        Return all loaded rows, sorted, and the minimum `seen_at` of the unloaded runs (`MAX_TIMESTAMP` if none).
        """
        self._runs.sort(key=lambda run: -run.min_seen_at)
        frames, loaded_bytes = [self._loaded], 0
        while self._runs and loaded_bytes < budget_bytes:
            run = self._runs.pop()
            frames.append(self._read_run(run))
            loaded_bytes += run.size_bytes
        if not self._runs:
            self.close()  # freeing a large file takes a while, which the last steps can hide
        if loaded_bytes:
            self._loaded = concat_frames(frames).rechunk()
            order = [name for name in SORT_COLUMNS if name in self._loaded]
            self._loaded = self._loaded if is_in_order(self._loaded[order]) else self._loaded.sort(order)
        return self._loaded, self._runs[-1].min_seen_at if self._runs else MAX_TIMESTAMP

    def drop_records(self, row_count: int) -> pl.DataFrame:
        """Remove the first `row_count` loaded rows, and return those that remain."""
        self._loaded = self._loaded.slice(row_count)
        return self._loaded

    def close(self) -> None:
        self._file.close()
