"""Starts, monitors and stops the sinks of a job."""

import threading
import time
from collections.abc import Callable
from typing import Any

from ..errors import CoverageError
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation
from ..ledger.history import History
from ..ledger.sink_offsets import SinkOffsetStore, end_suppressed_range
from ..policy import Policy
from ..policy.outputs import TRIGGERING_OUTPUTS
from ..timestamps import MIN_TIMESTAMP, format_timestamp
from .background_task import BackgroundTask
from .outbox import OutboxSink
from .record_observer import RecordObserver, RecordObserverFactory

_POLL_INTERVAL_SECONDS = 0.02
_JOIN_TIMEOUT_SECONDS = 1.0


class SinkManager:
    """Starts, monitors and stops the sinks for a policy's `[output]` topics and webhooks.

    The constructor validates their settings and writes nothing.
    """

    def __init__(self, policy: Policy, ledger: LedgerLocation) -> None:
        self._sinks: list[OutboxSink] = []
        self._senders: list[BackgroundTask] = []
        # The HTTP and Kafka clients are slow to import, and most replays need neither.
        if policy.webhooks:
            from .alerts.factory import create_alert_evaluator, create_webhook_senders

            senders = create_webhook_senders(policy, ledger)
            self._senders += senders
            self._sinks.append(create_alert_evaluator(policy, ledger, senders))
        if policy.output.topics:
            from .registry import create_kafka_sinks

            self._sinks += create_kafka_sinks(policy, ledger)
        self._tasks: list[BackgroundTask] = [*self._sinks, *self._senders]

    def start_observers(self, get_stall_start: Callable[[], float | None]) -> list[RecordObserver]:
        """Returns an observer for each sink that is a `RecordObserverFactory`. The caller notifies and closes them."""
        return [sink.start_observer(get_stall_start) for sink in self._sinks if isinstance(sink, RecordObserverFactory)]

    def start_sinks(self, database: Database, history: History, is_live: bool) -> None:
        """Registers `history` with each sink and webhook sender, and starts their threads.

        Call it before the job's first step, with the `database` connection that holds the lock of `history`. `is_live`
        is True for a live worker and False for a replay.
        """
        database.run_with_retry(lambda: end_suppressed_range(database, history, is_live))
        database.run_with_retry(lambda: self._register_tasks(database, history))
        for task in self._tasks:
            task.thread.start()

    def _register_tasks(self, database: Database, history: History) -> None:
        """Registers `history` with each task, in one transaction.

        Also deletes the offset of each alert or triggering sink that is no longer configured, so that it does not send
        a stale backlog if it is configured again.
        """
        offset_store = SinkOffsetStore(database, history.history)
        with database.open_transaction():
            for removed_name in offset_store.read_offsets().keys() - {sink.name for sink in self._sinks}:
                if removed_name.startswith(("alerts", *TRIGGERING_OUTPUTS)):
                    offset_store.delete_offset(removed_name)
            for task in self._tasks:
                task.register_history(database, history)

    def on_commit(self, clock: int) -> None:
        """Makes the sinks publish up to `clock`, the last tick that the ledger has committed."""
        for sink in self._sinks:
            sink.on_commit(clock)

    def get_status(self) -> dict[str, Any]:
        """Returns each task's status (`outlets`) and error message (`problems`) for the heartbeat. Thread-safe."""
        clocks = {sink.name: format_timestamp(sink.offset) for sink in self._sinks if sink.offset > MIN_TIMESTAMP}
        statuses, problems = [], []
        for task in self._tasks:
            message = task.error_message
            statuses.append(
                {"name": task.name, "clock": clocks.get(task.name), "problem": message, "disabled": task.is_disabled}
            )
            if message:
                problems.append(f"{task.name}: {message}")
        return {"outlets": statuses, "problems": problems}

    def drain_sinks(self, stop_event: threading.Event, outage_timeout_seconds: float) -> None:
        """Blocks until everything is delivered.

        Raises `CoverageError` if `stop_event` is set, or if a sink fails continuously for `outage_timeout_seconds`.
        """
        started_at = time.monotonic()

        def should_stop_waiting(task: BackgroundTask) -> bool:
            """Returns whether a stop was requested, or `task` has failed for longer than the outage timeout."""
            failing_since = task.failing_since
            outage_seconds = 0 if failing_since is None else time.monotonic() - max(failing_since, started_at)
            return stop_event.is_set() or outage_seconds > outage_timeout_seconds

        self._wait_until_drained(should_stop_waiting)
        if undrained := [task for task in self._tasks if not task.is_drained]:
            causes = "".join(f"\n  {task.name}: {task.error_message or 'It was stopped.'}" for task in undrained)
            raise CoverageError(
                f"Everything is stored, but not all is announced. `run` or `replay --announce` sends the rest.{causes}"
            )

    def close(self, timeout_seconds: float = 0) -> None:
        """Stops the sinks. What they cannot deliver within `timeout_seconds` is left for the next run."""
        deadline = time.monotonic() + timeout_seconds
        self._wait_until_drained(lambda task: task.error_message is not None or time.monotonic() > deadline)
        for task in self._tasks:
            task.terminate()
        for sink in self._sinks:
            if sink.thread.is_alive():
                sink.thread.join(_JOIN_TIMEOUT_SECONDS)

    def _wait_until_drained(self, should_stop_waiting: Callable[[BackgroundTask], bool]) -> None:
        """Requests a drain, and blocks until each task has exited or `should_stop_waiting` returns True for it.

        The sinks are drained before the webhook senders, since the alert evaluator creates the senders' work.
        """
        for tasks in (self._sinks, self._senders):
            for task in tasks:
                task.request_drain()
            while any(task.thread.is_alive() and not should_stop_waiting(task) for task in tasks):
                time.sleep(_POLL_INTERVAL_SECONDS)
