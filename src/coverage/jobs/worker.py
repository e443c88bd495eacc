"""`run`: the long-lived worker."""

import time
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from os import PathLike, fspath
from typing import TYPE_CHECKING

import polars as pl

from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger.commit_builder import PendingStep
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation
from ..ledger.history import History
from ..logging_config import log_event
from ..policy import Policy
from ..sinks.manager import SinkManager
from ..sinks.record_observer import RecordObserver
from ..sources.base import STEP_BYTES, ReadRange
from ..sources.input_files import group_files_by_input
from ..sources.partitioned.reader import PartitionedReader
from ..sources.partitioned.registry import create_connectors
from ..timestamps import format_timestamp
from .heartbeat import HeartbeatReporter, WriteStallTracker
from .runner import JobRunner, check_start_is_past

if TYPE_CHECKING:
    from bytewax.dataflow import Dataflow

_PROGRESS_LOG_INTERVAL_SECONDS = 60
_SINK_SHUTDOWN_TIMEOUT_SECONDS = 10


class Worker:
    """Reads the policy's topics, or tails its files or `inputs`, into `ledger` until `stop` is called.

    `start` is where a new history begins. `step_bytes` is the target size of a step's decoded records.
    """

    def __init__(
        self,
        policy: Policy,
        inputs: Sequence[str | PathLike[str]] = (),
        *,
        ledger: LedgerLocation = DEFAULT_LEDGER,
        start: datetime | str | None = None,
        step_bytes: int = STEP_BYTES,
    ) -> None:
        self._policy, self._ledger, self._step_bytes = policy, ledger, step_bytes
        self._read_range = ReadRange(parse_timestamp_argument(start, "--from", policy.timezone), is_live=True)
        check_start_is_past(policy, self._read_range)
        self._files = group_files_by_input(policy, [fspath(path) for path in inputs])
        self._reads_topics = policy.has_topics and not inputs
        self._runner = JobRunner(policy, ledger)
        self._stall_tracker = WriteStallTracker(self._runner)
        self._observers: list[RecordObserver] = []
        self._progress_logged_at = 0.0

    def run(self, processes: int = 1) -> None:
        """Runs the worker in `processes` processes until `stop` is called. Retries after broker or ledger outages."""
        self._runner.run_job(self._start_job, processes)

    def flow(self) -> "Dataflow":
        """Returns the dataflow for `python -m bytewax.run`. Only a cluster's first process reads and writes."""
        return self._runner.build_dataflow(self._start_job)

    def stop(self) -> None:
        """Stops after the steps in flight are committed. May be called from any thread or a signal handler."""
        self._runner.stop_event.set()

    def _start_job(self) -> None:
        """Locks the history, then starts the reader, the heartbeat thread, the commit coordinator and the sinks."""
        policy, runner = self._policy, self._runner
        sinks = SinkManager(policy, self._ledger)
        runner.lock_history(create_ledger=True)
        runner.check_history_can_continue(self._read_range)
        reader = self._create_reader()
        self._start_observers(sinks, reader)
        runner.resources.enter_context(
            HeartbeatReporter(policy, self._ledger, runner, reader, sinks, self._stall_tracker)
        )
        initial_clock = runner.initial_history and format_timestamp(runner.initial_history.clock)
        log_event("started", policy=policy.label, ledger=runner.database.name, clock=initial_clock)
        if not reader.wait_for_start(runner.stop_event):
            return
        self._stall_tracker.begin_write("start")
        history = runner.start_coordinator(reader, partial(self._on_commit, sinks))
        runner.resources.push(lambda _type, error, _traceback: self._close_sinks(sinks, error))
        sinks.start_sinks(runner.database, history, is_live=True)
        self._stall_tracker.end_write("start")

    def _create_reader(self) -> PartitionedReader:
        """Returns a live reader of the policy's topics and files that resumes from the stored cursors."""
        policy, runner = self._policy, self._runner
        connectors = create_connectors(policy, self._files, self._reads_topics, runner.read_cursors(), is_live=True)
        reader = PartitionedReader(
            policy, connectors, self._read_range, runner.initial_history, runner.backend, self._step_bytes
        )
        runner.resources.callback(reader.close)
        return reader

    def _start_observers(self, sinks: SinkManager, reader: PartitionedReader) -> None:
        """Subscribes the sinks' record observers, if there are any, to what `reader` fetches."""

        def notify_observers(partition: str, records: pl.DataFrame) -> None:
            """Passes the `records` of `partition` to each observer, unless all precede a new history's start."""
            # The records that precede a new history's start are never committed, and may be a whole topic.
            if reader.clock >= reader.start or (records["observed_at"] >= reader.start).any():
                for observer in self._observers:
                    observer.on_fetch(partition, records)

        self._observers = sinks.start_observers(self._stall_tracker.get_stall_start)
        for observer in self._observers:
            self._runner.resources.callback(observer.close)
        if self._observers:
            reader.partitions.on_consumed = notify_observers

    def _on_commit(self, sinks: SinkManager, pending: PendingStep, history: History) -> None:
        """Notifies the stall tracker, the observers and `sinks` of a committed step, and logs progress periodically."""
        self._stall_tracker.record_commit()
        for observer in self._observers:
            observer.on_commit(pending.cursors)
        sinks.on_commit(history.clock)
        if time.monotonic() > self._progress_logged_at + _PROGRESS_LOG_INTERVAL_SECONDS:
            self._progress_logged_at = time.monotonic()
            log_event("progress", clock=format_timestamp(history.clock), read=history.record_count, **history.balance)

    def _close_sinks(self, sinks: SinkManager, error: BaseException | None) -> None:
        """Closes `sinks`. If the job has failed with `error`, first notifies the observers of the failure."""
        if error:
            was_writing = self._stall_tracker.get_step_write_start() is not None
            for observer in self._observers:
                observer.on_failure(was_writing, _SINK_SHUTDOWN_TIMEOUT_SECONDS)
        sinks.close(_SINK_SHUTDOWN_TIMEOUT_SECONDS)
