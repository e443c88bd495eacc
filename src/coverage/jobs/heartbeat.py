"""A live worker's heartbeats, and the tracking of its ledger writes that have not succeeded yet."""

import os
import socket
import threading
import time
from typing import Self

from ..errors import CoverageError
from ..ledger.db.base import get_retried_error
from ..ledger.db.connect import LedgerLocation, connect_to_ledger
from ..ledger.heartbeats import HEARTBEAT_INTERVAL_SECONDS, describe_ledger_error, write_heartbeat
from ..logging_config import log_event, log_warning
from ..policy import Policy
from ..sinks.manager import SinkManager
from ..sources.partitioned.reader import PartitionedReader
from .runner import JobRunner


class WriteStallTracker:
    """Tracks for how long the ledger has blocked a worker's writes. Times are in seconds of the monotonic clock."""

    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner
        self._start_by_write: dict[str, float] = {}
        self._last_commit_at = 0.0

    def begin_write(self, name: str) -> bool:
        """Records the start time of the ledger write `name`, and returns whether this is its first attempt.

        A retry keeps the start time of the first attempt. The writes of steps are tracked by the history's writer.
        """
        is_first_attempt = name not in self._start_by_write
        self._start_by_write.setdefault(name, time.monotonic())
        return is_first_attempt

    def end_write(self, name: str) -> None:
        """Records that the ledger write `name` has succeeded."""
        del self._start_by_write[name]

    def record_commit(self) -> None:
        self._last_commit_at = time.monotonic()

    def get_step_write_start(self) -> float | None:
        """Returns the start of the step's write that is in progress or has failed, if any."""
        return self._runner.coordinator.writer.writing_since if self._runner.coordinator else None

    def get_stall_start(self) -> float | None:
        """Returns the later of the oldest pending write's start and the last commit; None if no write is pending.

        Thread-safe.
        """
        starts = [*self._start_by_write.copy().values(), self.get_step_write_start()]
        earliest_start = min(filter(None, starts), default=None)
        return earliest_start and max(earliest_start, self._last_commit_at)


class HeartbeatReporter:
    """A context manager that writes the worker's status to the ledger periodically, and a final one on exit.

    It has its own thread and connection, so that a stalled step is still reported.
    """

    def __init__(
        self,
        policy: Policy,
        ledger: LedgerLocation,
        runner: JobRunner,
        reader: PartitionedReader,
        sinks: SinkManager,
        stall_tracker: WriteStallTracker,
    ) -> None:
        self._policy, self._runner, self._reader = policy, runner, reader
        self._sinks, self._stall_tracker = sinks, stall_tracker
        self._database = connect_to_ledger(ledger, retry_stop_event=runner.stop_event)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._report_periodically, name="status", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        final_state = "failed" if error else "stopped"
        self._closed.set()
        self._thread.join()
        self._report_status(final_state, error)
        self._database.close()
        log_event(final_state)

    def _report_periodically(self) -> None:
        """Writes a heartbeat (retrying, running or starting) at each interval until the context manager exits."""
        while not self._closed.is_set():
            if error := get_retried_error(self._runner.stop_event):
                self._report_status("retrying", error)
            else:
                self._report_status("running" if self._runner.coordinator else "starting")
            self._closed.wait(HEARTBEAT_INTERVAL_SECONDS)

    def _report_status(self, state: str, error: BaseException | None = None) -> None:
        """Writes a heartbeat with `state`, `error` and the reader's and sinks' status to the ledger.

        A failed write does not raise; only the first of consecutive failures is logged.
        """
        ledger_problems = filter(None, [error and str(error), self._database.describe_blocking_reader()])
        reader_status, sink_status = self._reader.get_status(), self._sinks.get_status()
        status = {
            "state": state,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            **reader_status,
            **sink_status,
            "problems": [*reader_status["problems"], *sink_status["problems"], *ledger_problems],
            "ledger_error": describe_ledger_error(error),
            "last_ledger_outage": self._runner.database.last_outage,
        }
        is_first_attempt = self._stall_tracker.begin_write("heartbeat")
        try:
            write_heartbeat(self._database, self._policy, status)
            self._stall_tracker.end_write("heartbeat")
        except CoverageError as write_error:
            if is_first_attempt:
                log_warning("report_failed", cause=str(write_error))
