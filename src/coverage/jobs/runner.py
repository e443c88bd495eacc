"""The parts that every job is composed of: locking a history, and running a reader through the dataflow into it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from os import fspath
from typing import TYPE_CHECKING, Any

from ..clock import get_wall_clock
from ..dataflow.commit_coordinator import CommitCoordinator
from ..dataflow.flow import CoordinatorHooks, build_dataflow, run_dataflow
from ..dataflow.local_cluster import spawn_workers
from ..errors import CoverageError, HistoryBusyError, UsageError
from ..ledger.commit_builder import CommitBuilder, PendingStep
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation, connect_if_exists, connect_to_ledger
from ..ledger.history import History, check_reassessment_finished, find_history, get_or_create_history, try_lock_history
from ..ledger.state_backend import LedgerStateBackend
from ..ledger.waiver_store import WaiverStore
from ..ledger.writer import HistoryWriter
from ..policy import Policy
from ..sources.base import ReadRange, StepReader
from ..timestamps import format_timestamp

if TYPE_CHECKING:
    from bytewax.dataflow import Dataflow

CommitListener = Callable[[PendingStep, History], None]
"""Is called on the writer's thread with each committed step, and the history after it."""
ReaderFactory = Callable[[History | None, LedgerStateBackend | None], StepReader]
"""Returns a reader that continues the history with this state backend. Both are None for a new history."""


class JobRunner:
    """Owns the connections, the history's lock and the commit coordinator of one job.

    A job passes a `start_job` function to `run_job` or `build_dataflow`. That calls `lock_history`, creates a reader,
    and calls `start_coordinator`, unless the job is stopped first. What it adds to `resources` is closed at the end.
    """

    database: Database
    """The connection that holds the history's lock, once the ledger exists."""

    def __init__(self, policy: Policy, ledger: LedgerLocation) -> None:
        self._policy, self._ledger = policy, ledger
        self.stop_event = threading.Event()
        """Stops the job, after the steps in flight are committed."""
        self.resources = ExitStack()
        self.initial_history: History | None = None
        """The history before the job's first step. For a new one, it is None until `start_coordinator`."""
        self.backend: LedgerStateBackend | None = None
        """The state of the history, unless that is new."""
        self.coordinator: CommitCoordinator | None = None
        self._progress_event = threading.Event()
        self._has_started = self._has_lock = False

    def lock_history(self, create_ledger: bool = False) -> None:
        """Locks the policy's history, and sets `initial_history` and `backend` if it exists.

        Without `create_ledger`, a missing ledger is created only by `start_coordinator`, so that invalid input leaves
        no ledger behind. With it, this also retries through an outage. Raises `HistoryBusyError`.
        """
        if create_ledger:
            self._acquire_lock(connect_to_ledger(self._ledger, create=True, retry_stop_event=self.stop_event))
        elif database := connect_if_exists(self._ledger, will_write=True):
            self._acquire_lock(database)

    def _acquire_lock(self, database: Database) -> None:
        """Locks the history in `database` and loads it if it exists. Raises `HistoryBusyError` if it is locked."""
        self.database = self.resources.enter_context(closing(database))
        if not database.run_with_retry(lambda: try_lock_history(database, self._policy.label)):
            raise HistoryBusyError(f"Another process is writing the history {self._policy.label} in {database.name}.")
        self._has_lock = True
        self.initial_history = find_history(database, self._policy)
        if self.initial_history:
            self.backend = LedgerStateBackend(database, self.initial_history.history)

    def read_cursors(self) -> dict[str, Any]:
        """Returns the committed source offsets by name; none for a new history."""
        return self.backend.get_cursors() if self.backend else {}

    def check_history_can_continue(self, read_range: ReadRange) -> None:
        """Raises `UsageError` if the locked history is being reassessed, or starts before `read_range.start`."""
        if not (history := self.initial_history):
            return
        check_reassessment_finished(history, self.read_cursors())
        if read_range.start is not None and read_range.start > history.start:
            raise UsageError(
                f"The history {history.label} starts at {format_timestamp(history.start)}, which --from cannot change."
            )

    def start_coordinator(self, reader: StepReader, on_commit: CommitListener | None = None) -> History:
        """Creates the ledger and the history if they are missing, and starts `reader`. Returns `initial_history`."""
        if not self._has_lock:
            self._acquire_lock(connect_to_ledger(self._ledger, create=True))
            if self.initial_history:
                raise UsageError(f"Another process has just begun the history {self._policy.label}. Run this again.")
        database = self.database
        database.retry_stop_event = self.stop_event
        history = self.initial_history or get_or_create_history(database, self._policy, reader.start, reader.clock)
        self.initial_history = history
        reader_database = connect_to_ledger(self._ledger, retry_stop_event=self.stop_event)
        self.resources.callback(reader_database.close)
        writer = HistoryWriter(database, history)

        def notify_commit(pending: PendingStep) -> None:
            """Passes the committed step `pending` to the reader, and to `on_commit` if that is set."""
            reader.on_commit(pending.cursors)
            if on_commit:
                on_commit(pending, writer.history)

        self.coordinator = CommitCoordinator(
            reader,
            CommitBuilder(database, history),
            writer,
            WaiverStore(reader_database, history.history),
            self.stop_event,
            self._progress_event,
            notify_commit,
        )
        self.resources.callback(self.coordinator.close)
        return history

    def get_completed_history(self) -> History | None:
        """Returns the history if all of the reader's input is committed, else None."""
        coordinator = self.coordinator
        if coordinator and coordinator.is_complete and coordinator.is_finished and not coordinator.failure:
            return coordinator.writer.history
        return None

    def build_dataflow(self, start_job: Callable[[], None]) -> "Dataflow":
        """Returns a dataflow for `python -m bytewax.run`, which calls `start_job` in the cluster's first process."""
        hooks = CoordinatorHooks(lambda: self._start_once(start_job), self._finish_job, self._progress_event)
        return build_dataflow(self._policy, self._ledger, self.stop_event, hooks)

    def run_job(self, start_job: Callable[[], None], process_count: int = 1, workers_per_process: int = 1) -> None:
        """Calls `start_job`, and blocks until the input ends or the job is stopped. Raises the job's failure."""
        with self.resources:
            if coordinator := self._start_once(start_job):
                hooks = CoordinatorHooks(lambda: coordinator, lambda: None, self._progress_event)
                dataflow = build_dataflow(self._policy, self._ledger, self.stop_event, hooks)
                with spawn_workers(process_count, self._policy.serialize_rules(), fspath(self._ledger)) as addresses:
                    run_dataflow(dataflow, workers_per_process, addresses)
                self._finish_job()

    def _start_once(self, start_job: Callable[[], None]) -> CommitCoordinator | None:
        """Calls `start_job` on the first call only. Returns the coordinator, or None if the job started none."""
        if not self._has_started:
            self._has_started = True
            start_job()
        return self.coordinator

    def _finish_job(self) -> None:
        """Closes `resources`, and raises the coordinator's exception if it has failed."""
        with self.resources:
            if self.coordinator and self.coordinator.failure:
                raise self.coordinator.failure


def check_start_is_past(policy: Policy, read_range: ReadRange) -> None:
    """Raises `UsageError` if `read_range.start` is more than `max_clock_skew` in the future."""
    if read_range.start is not None and read_range.start > get_wall_clock() + policy.policy.max_clock_skew:
        raise UsageError(f"--from {format_timestamp(read_range.start)} is in the future.")


def run_reader(policy: Policy, ledger: LedgerLocation, create_reader: ReaderFactory, process_count: int = 1) -> History:
    """Commits all input of one reader to the history of `policy`, with no sinks. Returns the history after that."""
    runner = JobRunner(policy, ledger)

    def start_job() -> None:
        runner.lock_history()
        runner.start_coordinator(create_reader(runner.initial_history, runner.backend))

    runner.run_job(start_job, process_count)
    if not (history := runner.get_completed_history()):
        raise CoverageError(f"Processing of {policy.label} was stopped. Run the command again to resume.")
    return history
