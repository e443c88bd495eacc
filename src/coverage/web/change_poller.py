"""Polls the ledger once on behalf of all event streams."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi.concurrency import run_in_threadpool

from ..errors import CoverageError
from ..query.change_feed import ChangePage, FeedVersion, read_changes, read_feed_version
from ..query.ledger import Selection
from .connection_pool import ConnectionPool
from .dependencies import MAX_PAGE_ITEMS

POLL_INTERVAL_SECONDS = 0.25
_MAX_CONCURRENT_READS = 2  # the other pooled connections stay free for ordinary requests


class ChangePoller:
    """Polls the version of the change feed while a stream is subscribed. It belongs to one event loop."""

    def __init__(self, pool: ConnectionPool, is_stopping: Callable[[], bool]) -> None:
        self._pool, self._is_stopping = pool, is_stopping
        self._version: FeedVersion | None = None
        """None before the first poll, and during an outage."""
        self._version_changed = asyncio.Event()
        self._subscriber_count = 0
        self._task: asyncio.Task[None] | None = None
        self._read_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._pending_reads: dict[tuple[Selection, str, FeedVersion | None], asyncio.Task[ChangePage]] = {}

    @asynccontextmanager
    async def subscribe(self) -> AsyncIterator[None]:
        """Registers a subscriber for the duration of the context. The polling task runs while there is at least one."""
        self._subscriber_count += 1
        if self._task is None:
            self._version, self._version_changed = None, asyncio.Event()
            self._task = asyncio.create_task(self._poll_version())
        try:
            yield
        finally:
            self._subscriber_count -= 1
            if not self._subscriber_count:
                self._task.cancel()
                self._task = None

    async def wait_for_version(self, previous: FeedVersion | None) -> FeedVersion | None:
        """Returns the feed's version once it is readable and differs from `previous`, or None when the server stops."""
        while not self._is_stopping():
            if self._version is not None and self._version != previous:
                return self._version
            await self._version_changed.wait()
        return None

    async def read_page(self, selection: Selection, cursor: str) -> ChangePage:
        """Returns the changes after `cursor`. Streams at the same position share one query."""
        key = (selection, cursor, self._version)  # a query that began at an earlier version may lack the newest changes
        if key not in self._pending_reads:
            self._pending_reads[key] = asyncio.create_task(self._query_page(selection, cursor))
            self._pending_reads[key].add_done_callback(lambda _: self._pending_reads.pop(key))
        return await asyncio.shield(self._pending_reads[key])

    async def _query_page(self, selection: Selection, cursor: str) -> ChangePage:
        """Reads one page of the changes after `cursor` on a worker thread, limited by `_MAX_CONCURRENT_READS`."""

        def read_from_pool() -> ChangePage:
            with self._pool.acquire() as ledger:
                return read_changes(ledger, selection, cursor, MAX_PAGE_ITEMS)

        async with self._read_semaphore:
            return await run_in_threadpool(read_from_pool)

    def _query_version(self) -> FeedVersion | None:
        """Returns the change feed's current version, or None if the ledger cannot be read."""
        try:
            with self._pool.acquire() as ledger:
                return read_feed_version(ledger.database)
        except CoverageError:
            return None

    async def _poll_version(self) -> None:
        """Reads the feed's version until cancelled, and wakes the waiters when it changes or the server is stopping."""
        while True:
            version = await run_in_threadpool(self._query_version)
            if version != self._version or self._is_stopping():
                self._version = version
                self._version_changed.set()
                self._version_changed.clear()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
