"""Reads a query's result to its end on a thread, so that its transaction never waits for the consumer."""

import io
import os
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from queue import SimpleQueue
from typing import IO, NamedTuple

import polars as pl

from ...errors import CoverageError, translate_disk_full

_MAX_QUEUED_FRAMES = 2  # further frames are spilled to disk


class _SpilledFrame(NamedTuple):
    """The location of one frame in the spill file."""

    offset: int
    byte_count: int


class ReadAheadBuffer:
    """An iterable that prefetches the generator `frames` on a background thread, and then closes it.

    Up to `_MAX_QUEUED_FRAMES` unconsumed frames are buffered in memory; the rest are spilled to a temporary file.
    """

    def __init__(self, frames: Generator[pl.DataFrame, None, None]) -> None:
        self._queue: SimpleQueue[pl.DataFrame | _SpilledFrame | BaseException | None] = SimpleQueue()
        self._spill_file: IO[bytes] | None = None
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._enqueue_frames, args=(frames,), name="read-ahead", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yields the frames in order and re-raises any query error. On exit, stops the thread and closes the file."""
        try:
            while (item := self._queue.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield self._load_frame(item) if isinstance(item, _SpilledFrame) else item
        finally:
            self.cancel()
            self.join()
            if self._spill_file:
                self._spill_file.close()

    def join(self) -> None:
        """Blocks until the query has ended, and its connection is free."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def cancel(self) -> None:
        """Ends the query after its current frame. A consumer that reads past that frame gets `CoverageError`."""
        self._cancelled.set()

    def _enqueue_frames(self, frames: Generator[pl.DataFrame, None, None]) -> None:
        """Enqueues each frame or its spill location, and then None, or the exception that ended the query."""
        try:
            with closing(frames):
                for frame in frames:
                    if self._cancelled.is_set():
                        raise CoverageError("The ledger was closed before the result was read to its end.")
                    self._queue.put(frame if self._queue.qsize() < _MAX_QUEUED_FRAMES else self._spill_frame(frame))
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def _spill_frame(self, frame: pl.DataFrame) -> _SpilledFrame:
        """Appends `frame` to the spill file, and returns its location."""
        content = frame.write_ipc_stream(None, compression="zstd").getvalue()
        with translate_disk_full(f"the temporary directory {tempfile.gettempdir()}", " TMPDIR names another."):
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by the consumer)
            offset = self._spill_file.tell()
            self._spill_file.write(content)
            self._spill_file.flush()
        return _SpilledFrame(offset, len(content))

    def _load_frame(self, spilled: _SpilledFrame) -> pl.DataFrame:
        """Reads the frame at the location `spilled` from the spill file."""
        assert self._spill_file
        return pl.read_ipc_stream(io.BytesIO(os.pread(self._spill_file.fileno(), spilled.byte_count, spilled.offset)))
