"""`replay`: past events, from files or topics, through the dataflow into a ledger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from os import PathLike, fspath
from typing import TYPE_CHECKING

from ..clock import get_wall_clock
from ..errors import CoverageError, UsageError
from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger.commit_builder import PendingStep
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation
from ..ledger.history import History
from ..ledger.sink_offsets import begin_suppressed_range, end_suppressed_range
from ..policy import Policy
from ..sinks.manager import SinkManager
from ..sources.base import STEP_BYTES, ReadRange
from ..sources.bounded.file_scan import FileScanner
from ..sources.bounded.reader import BoundedReader
from ..sources.bounded.sorted_input import InputScanner
from ..sources.bounded.topic_scan import TopicScanner
from ..sources.input_files import group_files_by_input
from ..sources.partitioned.reader import PartitionedReader
from ..sources.partitioned.registry import create_kafka_connector
from ..timestamps import floor_to_tick, to_datetime
from .runner import JobRunner, check_start_is_past

if TYPE_CHECKING:
    from bytewax.dataflow import Dataflow

_STOPPED_MESSAGE = "The replay was stopped. Its committed steps are kept; run it again to resume."
SINK_OUTAGE_TIMEOUT_SECONDS = 30

ProgressCallback = Callable[[str, int, int], None]
"""Receives the phase ("reading", then "assessing"), the amount done, and the total. The unit is bytes while files are
read, and records otherwise."""


@dataclass(frozen=True)
class Replayed:
    """The result of one replay."""

    read: int
    """The number of records read, which is the sum of `balance`."""
    balance: dict[str, int]
    """The record counts by disposition: accepted, duplicates, collisions, refused and irrelevant."""
    already_read: int
    """The number of rows that the history had consumed before."""
    unread: int
    """The number of rows observed before `start` or after `until`; for a topic, only those that were fetched."""
    clock: datetime
    sealed: bool


class Replay:
    """A job that reads the finite `inputs`, or else the policy's files or topics, into its history in `ledger`.

    `start` and `until` limit the observation times that are read, and `final` seals the history afterwards.
    `event_time` sorts by `occurred_at`. `announce` also publishes to the policy's outputs and webhooks. `step_bytes` is
    the target size of a step's decoded records.
    """

    def __init__(
        self,
        policy: Policy,
        inputs: Sequence[str | PathLike[str]] = (),
        *,
        ledger: LedgerLocation = DEFAULT_LEDGER,
        start: datetime | str | None = None,
        until: datetime | str | None = None,
        final: bool = False,
        event_time: bool = False,
        announce: bool = False,
        progress: ProgressCallback | None = None,
        step_bytes: int = STEP_BYTES,
    ) -> None:
        if announce and not policy.output.topics and not policy.webhooks:
            raise UsageError("--announce has no destination: the policy has no [output] and no [[webhook]].")
        self._policy, self._ledger, self._step_bytes = policy, ledger, step_bytes
        self._read_range = ReadRange(
            parse_timestamp_argument(start, "--from", policy.timezone),
            parse_timestamp_argument(until, "--until", policy.timezone),
            final,
            by_event_time=event_time,
        )
        check_start_is_past(policy, self._read_range)
        self._files = group_files_by_input(policy, [fspath(path) for path in inputs])
        self._reads_topics = policy.has_topics and not inputs
        if self._reads_topics and any(self._files.values()):
            raise UsageError("A replay reads either topics or files. Name the files to replay them first.")
        self._should_publish, self._on_progress = announce, progress
        self._progress_by_phase = {"reading": 0, "assessing": 0}
        self._runner = JobRunner(policy, ledger)
        self._sinks: SinkManager | None = None

    def run(self, processes: int = 1, workers: int = 1) -> Replayed:
        """Runs the replay in `processes` processes of `workers` threads each, and returns its record counts.

        Blocks until all input is committed. Raises `CoverageError` if it is stopped before that.
        """
        self._runner.run_job(self._start_job, processes, workers)
        initial_history, history = self._runner.initial_history, self._runner.get_completed_history()
        if not initial_history or not history:
            raise CoverageError(_STOPPED_MESSAGE)
        balance = {name: count - initial_history.balance[name] for name, count in history.balance.items()}
        read_count = sum(balance.values())
        return Replayed(
            read=read_count,
            balance=balance,
            already_read=self._reader.stats.already_read_count if isinstance(self._reader, BoundedReader) else 0,
            unread=max(0, self._reader.fetched_count - read_count),
            clock=to_datetime(history.clock),
            sealed=bool(history.sealed),
        )

    def flow(self) -> "Dataflow":
        """Returns the dataflow for `python -m bytewax.run`. Only a cluster's first process reads and writes."""
        return self._runner.build_dataflow(self._start_job)

    def stop(self) -> None:
        """Stops after the steps in flight are committed. May be called from any thread or a signal handler."""
        self._runner.stop_event.set()

    def _start_job(self) -> None:
        """Locks the history, creates the reader, and starts the commit coordinator.

        With `announce` it starts the sinks; otherwise it marks the replayed ticks as not to be published.
        """
        runner = self._runner
        if self._should_publish:
            self._sinks = SinkManager(self._policy, self._ledger)
        runner.lock_history()
        runner.check_history_can_continue(self._read_range)
        self._reader = self._create_reader()
        runner.resources.callback(self._reader.close)
        if isinstance(self._reader, PartitionedReader) and not self._reader.wait_for_start(runner.stop_event):
            return
        history = runner.start_coordinator(self._reader, self._on_commit)
        if self._sinks:
            runner.resources.callback(self._sinks.close)
            self._sinks.start_sinks(runner.database, history, is_live=False)
        else:
            now = get_wall_clock()
            target_tick = floor_to_tick(min(now, self._read_range.until or now))
            runner.database.run_with_retry(lambda: begin_suppressed_range(runner.database, history, target_tick))
        runner.resources.callback(self._finish_publishing)

    def _create_reader(self) -> BoundedReader | PartitionedReader:
        """Returns a streaming reader for topics, or a sorting reader for files and for `event_time`."""
        policy, read_range = self._policy, self._read_range
        history, backend = self._runner.initial_history, self._runner.backend
        if self._reads_topics and not read_range.by_event_time:
            connector = create_kafka_connector(policy, self._runner.read_cursors(), is_live=False)
            return PartitionedReader(policy, [connector], read_range, history, backend, self._step_bytes)
        scan = self._create_scanner()
        return BoundedReader(policy, scan, read_range, history, backend, get_wall_clock(), self._step_bytes)

    def _create_scanner(self) -> InputScanner:
        """Returns the `InputScanner` for the replay's topics or files, with progress reporting."""
        if self._reads_topics:
            return TopicScanner(self._policy, self._on_scan_progress)
        total_bytes = sum(path.stat().st_size for paths in self._files.values() for path in paths if path.is_file())
        on_progress = partial(self._on_scan_progress, total=total_bytes)
        return FileScanner(self._policy, self._files, self._read_range.by_event_time, on_progress)

    def _on_scan_progress(self, increment: int, total: int) -> None:
        """Reports `increment` more of `total` as read. Raises `CoverageError` if the replay has been stopped."""
        if self._runner.stop_event.is_set():
            raise CoverageError(_STOPPED_MESSAGE)
        self._report_progress("reading", increment, total)

    def _on_commit(self, pending: PendingStep, history: History) -> None:
        """Notifies the sinks of the committed step `pending`, and reports its records as assessed."""
        if self._sinks:
            self._sinks.on_commit(history.clock)
        self._report_progress("assessing", pending.records.height, self._reader.total_count)

    def _report_progress(self, phase: str, increment: int, total: int) -> None:
        """Adds `increment` to the amount done in `phase`, and passes the sum and `total` to the progress callback."""
        self._progress_by_phase[phase] += increment
        if self._on_progress:
            self._on_progress(phase, self._progress_by_phase[phase], total)

    def _finish_publishing(self) -> None:
        """If all input is committed, waits for the sinks to deliver, or else closes the range of unpublished ticks."""
        runner = self._runner
        if not (history := runner.get_completed_history()):
            return
        if self._sinks:
            self._sinks.drain_sinks(runner.stop_event, SINK_OUTAGE_TIMEOUT_SECONDS)
        else:
            runner.database.run_with_retry(lambda: end_suppressed_range(runner.database, history, is_live=False))


def replay(
    policy: Policy,
    inputs: Sequence[str | PathLike[str]] = (),
    *,
    ledger: LedgerLocation = DEFAULT_LEDGER,
    start: datetime | str | None = None,
    until: datetime | str | None = None,
    final: bool = False,
    event_time: bool = False,
    announce: bool = False,
    progress: ProgressCallback | None = None,
    processes: int = 1,
) -> Replayed:
    """Read `inputs`, or else the policy's `files` or `topics`, into its history. Blocks until all is committed.

    With `event_time` the records are sorted by `occurred_at`, and their observation times are ignored.
    With `announce` it also publishes to the policy's outputs and webhooks, and blocks until all is delivered.
    `start` and `until` limit the observation times that are read, and `final` seals the history afterwards.
    """
    job = Replay(
        policy,
        inputs,
        ledger=ledger,
        start=start,
        until=until,
        final=final,
        event_time=event_time,
        announce=announce,
        progress=progress,
    )
    return job.run(processes)
