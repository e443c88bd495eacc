"""The interface of a sink that follows a live worker's records before they are committed."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import polars as pl


class RecordObserver(Protocol):
    """A listener that a live worker notifies of fetched and of committed records, from different threads."""

    def on_fetch(self, partition: str, records: pl.DataFrame) -> None:
        """Handles decoded `records`, sorted by `offset`, that were fetched from the partition named `partition`."""

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Handles the commit of a step. `cursors` maps each partition name to its committed source offset."""

    def on_failure(self, was_writing: bool, timeout_seconds: float) -> None:
        """Handles a failure of the worker, blocking for at most `timeout_seconds`.

        `was_writing` is True if the failure occurred during a ledger write.
        """

    def close(self) -> None: ...


@runtime_checkable
class RecordObserverFactory(Protocol):
    """The interface of a sink that creates a `RecordObserver` for a live worker to notify."""

    def start_observer(self, get_stall_start: Callable[[], float | None]) -> RecordObserver:
        """Starts and returns an observer.

        `get_stall_start` returns the monotonic time in seconds at which the pending ledger write began, or None.
        """
