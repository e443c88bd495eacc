"""The thread and the retry loop of a sink, which keep an unavailable receiver from blocking anything else."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing

import tenacity

from ..errors import CoverageError
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation, connect_to_ledger
from ..ledger.history import History
from ..logging_config import log_event, log_warning

_MIN_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0


class SinkDisabledError(CoverageError):
    """Raised when the receiver accepts no more requests. The task exits; undelivered messages stay in the ledger."""


class PartialDeliveryError(CoverageError):
    """Raised when only some messages were delivered. `request_poll` interrupts the backoff after this error."""


class BackgroundTask(ABC):
    """Polls the ledger for work on its own thread and connection, and retries failures with exponential backoff."""

    poll_interval_seconds = 1.0
    """The longest time between two polls; `request_poll` shortens it."""
    history: History
    """Set by `register_history`."""

    def __init__(self, name: str, ledger: LedgerLocation) -> None:
        self.name, self._ledger = name, ledger
        self.error_message: str | None = None
        self.failing_since: float | None = None
        """In seconds of the monotonic clock."""
        self.is_disabled = False
        self.is_drained = False
        """`request_drain` was called, and no work is left."""
        self._poll_requested = threading.Event()
        self._drain_requested = threading.Event()
        self._terminated = threading.Event()
        self._backoff_interrupt = self._terminated
        self._work_units: Generator[None, None, None] | None = None
        self.thread = threading.Thread(target=self._run_until_stopped, name=name, daemon=True)

    def register_history(self, database: Database, history: History) -> None:
        """Sets the `history` that this task publishes.

        Called before the thread starts, in a transaction on the `database` connection that holds the history's lock.
        """
        self.history = history

    def _restore_state(self, database: Database) -> None:  # noqa: B027
        """Loads a subclass's state from `database`. Called on each new connection: at startup and after a failure."""

    @abstractmethod
    def _process_pending(self, database: Database) -> Iterator[None]:
        """Does all pending work, and yields after each unit. If it raises, it is called again after a backoff."""

    def _release_resources(self) -> None:  # noqa: B027
        """Closes a subclass's clients. Called on the task's thread just before it exits."""

    def request_poll(self) -> None:
        """Wakes the thread, so that it polls the ledger before `poll_interval_seconds` has elapsed."""
        self._poll_requested.set()

    def request_drain(self) -> None:
        """Makes the thread end once all pending work is done."""
        self._drain_requested.set()
        self.request_poll()

    def terminate(self) -> None:
        """Makes the thread end after the current unit of work. The rest stays pending in the ledger."""
        self._terminated.set()
        self.request_poll()

    def set_error(self, message: str | None) -> None:
        """Stores the failure `message`, or clears it if None. Logs each transition between failing and healthy."""
        if message is None and self.error_message is not None:
            log_event("outlet_available", outlet=self.name)
        elif message is not None and self.error_message is None:
            log_warning("outlet_unavailable", outlet=self.name, cause=message)
        self.failing_since = None if message is None else self.failing_since or time.monotonic()
        self.error_message = message

    def _run_until_stopped(self) -> None:
        """Runs the thread's main loop, retrying failures, until the task is drained, terminated or disabled."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_not_exception_type(SinkDisabledError),
            wait=tenacity.wait_exponential(multiplier=_MIN_BACKOFF_SECONDS, max=_MAX_BACKOFF_SECONDS),
            before_sleep=self._record_failure,
            sleep=self._wait_for_backoff,
        )
        try:
            while not self.is_drained and not self._terminated.is_set():
                retrying(self._process_next_unit)  # each success resets the backoff
        except SinkDisabledError as error:
            log_warning("outlet_disabled", outlet=self.name, cause=str(error))
            self.is_disabled, self.error_message = True, str(error)
        if self._work_units:
            self._work_units.close()
        self._release_resources()

    def _process_next_unit(self) -> None:
        """Runs one unit of work and clears the error, reconnecting first if needed. Does nothing once terminated."""
        if self._terminated.is_set():
            return
        self._work_units = self._work_units or self._iter_work_units()
        next(self._work_units)
        self.set_error(None)

    def _record_failure(self, attempt: tenacity.RetryCallState) -> None:
        """Stores the error of `attempt`, forces a reconnect, and selects the event that can interrupt the backoff."""
        error = attempt.outcome.exception() if attempt.outcome else None
        self._work_units = None
        self._backoff_interrupt = self._poll_requested if isinstance(error, PartialDeliveryError) else self._terminated
        if not self._terminated.is_set():
            self.set_error(str(error) if isinstance(error, CoverageError) else repr(error))

    def _wait_for_backoff(self, seconds: float) -> None:
        self._backoff_interrupt.wait(seconds)

    def _iter_work_units(self) -> Generator[None, None, None]:
        """Connects to the ledger and polls it indefinitely. Yields after each unit of work and after each poll."""
        with closing(connect_to_ledger(self._ledger)) as database:
            self._restore_state(database)
            while True:
                self._poll_requested.clear()
                is_last_poll = self._drain_requested.is_set()
                yield from self._process_pending(database)
                self.is_drained = is_last_poll
                yield
                self._poll_requested.wait(self.poll_interval_seconds)
