"""Checkpoints of a SQLite ledger's write-ahead log (WAL).

SQLite 3.7.0 to 3.51.2 can lose commits when one connection resets the WAL while another starts a checkpoint
(sqlite.org/wal.html#walresetbug). Only the holder of the write lock can reset the WAL. So automatic checkpoints, which
run without that lock, are off, and every checkpoint runs here while a second connection holds it.

Bundling a newer SQLite would be worse. Two SQLite libraries in one process do not see each other's POSIX locks, so a
host program's own `sqlite3` connection would delete the WAL when it closes.
"""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

MAX_WAL_BYTES = 16 << 20  # a larger WAL is checkpointed, and the commit that resets it truncates it
BLOCKED_WARNING_SECONDS = 60.0


class WalCheckpointer:
    """Runs manual WAL checkpoints for `connection` to the SQLite file `path`, and disables the automatic ones."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path.resolve()
        self._blocked_since: float | None = None  # by the monotonic clock
        connection.executescript(f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {MAX_WAL_BYTES}")

    def get_wal_size(self) -> int:
        """Returns the WAL's size in bytes."""
        try:
            return Path(f"{self._path}-wal").stat().st_size
        except OSError:
            return 0

    def checkpoint_if_due(self) -> None:
        """Checkpoints a WAL that exceeds `MAX_WAL_BYTES`. Call it after each commit.

        It waits for no reader or writer, and never raises, since the commit is already durable.
        """
        if self.get_wal_size() <= MAX_WAL_BYTES:
            self._blocked_since = None
            return
        uri = f"{self._path.as_uri()}?mode=rw"
        # If another connection holds the write lock, that one checkpoints after its own commit.
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, 0, uri=True, isolation_level=None)) as lock_holder:
            lock_holder.execute("BEGIN IMMEDIATE")
            ((_, frame_count, copied_count),) = self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            is_blocked = copied_count < frame_count
            self._blocked_since = (self._blocked_since or time.monotonic()) if is_blocked else None

    def describe_blocking_reader(self) -> str | None:
        """Returns a warning if a reader has blocked this connection's checkpoints for `BLOCKED_WARNING_SECONDS`."""
        blocked_seconds = time.monotonic() - self._blocked_since if self._blocked_since else None
        if blocked_seconds is None or blocked_seconds < BLOCKED_WARNING_SECONDS:
            return None
        return (
            f"A reader's open transaction has blocked checkpoints for {blocked_seconds:,.0f} s, and {self._path}-wal "
            f"has grown to {self.get_wal_size() >> 20:,} MiB. It shrinks when that transaction ends."
        )
