"""A pool of ledger connections, with one for each request in progress."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import fspath
from pathlib import Path
from queue import Empty, LifoQueue
from threading import BoundedSemaphore

from ..errors import UsageError
from ..ledger.db.base import UnavailableError
from ..ledger.db.connect import LedgerLocation
from ..query.ledger import Ledger

_MAX_CONNECTIONS = 6  # each may hold a step's evidence in memory


class ConnectionPool:
    """A thread-safe pool of up to `_MAX_CONNECTIONS` read connections to the ledger at `location`."""

    def __init__(self, location: LedgerLocation) -> None:
        self.location = location
        # Each with the inode of its SQLite file, which may be replaced while the server runs.
        self._idle: LifoQueue[tuple[Ledger, int | None]] = LifoQueue()
        self._semaphore = BoundedSemaphore(_MAX_CONNECTIONS)

    @contextmanager
    def acquire(self) -> Iterator[Ledger]:
        """Yields a connection, and blocks until one is free. Raises `UnavailableError` if none can be opened."""
        with self._semaphore:
            ledger, inode = self._get_connection()
            try:
                ledger.database.prefer_index_scans()  # every page walks an index and stops early
                yield ledger
            finally:
                self._idle.put((ledger, inode))

    def _get_connection(self) -> tuple[Ledger, int | None]:
        """Returns (connection, inode of the SQLite file or None), reusing an idle connection if there is one.

        Idle connections to a file that has since been replaced are closed.
        """
        inode = None
        with suppress(OSError):
            inode = Path(fspath(self.location)).stat().st_ino
        with suppress(Empty):
            while True:
                ledger, opened_inode = self._idle.get_nowait()
                if opened_inode == inode:
                    return ledger, inode
                ledger.close()
        try:
            return Ledger(self.location), inode
        except UsageError as error:
            raise UnavailableError(str(error)) from error

    def close(self) -> None:
        """Closes all idle connections."""
        while not self._idle.empty():
            ledger, _ = self._idle.get()
            ledger.close()
