"""Connects a history's reader to its writer, which share a process. Uncommitted steps apply backpressure."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import Empty, SimpleQueue

import polars as pl

from ..core.step import Step
from ..ledger.commit_builder import CommitBuilder, PendingStep, PreparedCommit
from ..ledger.waiver_store import WaiverStore
from ..ledger.writer import HistoryWriter
from ..sources.base import InputBatch, StepReader, get_clock_times
from ..timestamps import MAX_TIMESTAMP

MAX_STEPS_IN_FLIGHT = 3  # one is assessed while those before it are prepared and written
_POLL_INTERVAL_SECONDS = 0.2  # how soon a blocked thread notices that the run has ended


class CommitCoordinator:
    """Turns input batches into steps, bounds the steps in flight, and commits them in order.

    It owns three threads, for `reader`, `builder` and `writer`. Once `stop_event` is set it starts no further step.
    It sets `progress_event` when a batch is ready, a step is committed, or it has failed. `on_commit` is called on
    the writer's thread after each commit.
    """

    def __init__(
        self,
        reader: StepReader,
        builder: CommitBuilder,
        writer: HistoryWriter,
        waiver_store: WaiverStore,
        stop_event: threading.Event,
        progress_event: threading.Event,
        on_commit: Callable[[PendingStep], None],
    ) -> None:
        self._reader, self._builder, self.writer = reader, builder, writer
        self._waiver_store, self._on_commit = waiver_store, on_commit
        self._stop_event, self._progress_event = stop_event, progress_event
        self.is_complete = False
        """The reader reached the end of its input."""
        self.failure: BaseException | None = None
        """The first error of any thread or operator."""
        self._last_tick = writer.history.clock
        self._opened_until = writer.history.opened
        self._next_record_number = writer.history.record_count
        self._batch_queue: SimpleQueue[InputBatch | None] = SimpleQueue()
        self._batch_consumed = threading.Semaphore(0)
        self._deferred_sealing_batch: InputBatch | None = None
        self._steps_in_flight: dict[int, PendingStep] = {}
        self._is_exhausted = False
        self._closed = threading.Event()
        self._builder_executor = ThreadPoolExecutor(1, "builder")
        self._writer_executor = ThreadPoolExecutor(1, "ledger")
        self._reader_thread = threading.Thread(target=self._read_batches, name="reader", daemon=True)
        self._reader_thread.start()

    @property
    def is_finished(self) -> bool:
        """Whether the run has failed, or no further step will start and all started steps are committed."""
        return self.failure is not None or (self._is_exhausted and not self._steps_in_flight)

    def _read_batches(self) -> None:
        """Enqueues each batch of the reader with any pending waivers, then None. Runs on the reader thread.

        An exception is recorded with `set_failure`.
        """
        try:
            for batch in self._reader.read_batches(self._closed):
                waivers = self._waiver_store.poll_pending_requests()
                if not self._enqueue_batch(batch if waivers is None else replace(batch, waivers=waivers)):
                    return
            self._enqueue_batch(None)
        except BaseException as error:
            self.set_failure(error)

    def _enqueue_batch(self, batch: InputBatch | None) -> bool:
        """Enqueues `batch` (None at the end of input), blocks until it is consumed, and returns True.

        Returns False if the coordinator is closed first.
        """
        self._batch_queue.put(batch)
        self._progress_event.set()
        while not self._closed.is_set():
            if self._batch_consumed.acquire(timeout=_POLL_INTERVAL_SECONDS):
                return True
        return False

    def wait_for_progress(self, is_only_worker: bool) -> bool:
        """Waits up to `_POLL_INTERVAL_SECONDS` for `progress_event`, clears it, and returns whether it was set.

        Unless `is_only_worker`, it returns False at once while a step is being assessed, because other Bytewax workers
        cannot set the event.
        """
        can_block = is_only_worker or all(pending.is_submitted for pending in list(self._steps_in_flight.values()))
        if has_progressed := can_block and self._progress_event.wait(_POLL_INTERVAL_SECONDS):
            self._progress_event.clear()
        return has_progressed

    def poll_step(self) -> PendingStep | None:
        """Starts and returns the next step without blocking.

        Returns None if no batch is ready, `MAX_STEPS_IN_FLIGHT` steps are uncommitted, or the input has ended or been
        stopped. A batch that seals the history is deferred until all earlier steps are committed.
        """
        self._is_exhausted |= self._stop_event.is_set()
        if self._is_exhausted or len(self._steps_in_flight) >= MAX_STEPS_IN_FLIGHT:
            return None
        try:
            batch = self._deferred_sealing_batch or self._batch_queue.get_nowait()
        except Empty:
            return None
        # The input's end follows from the accepted records, which are known only once their steps are committed.
        if batch and batch.until == MAX_TIMESTAMP and self._steps_in_flight:
            self._deferred_sealing_batch = batch
            return None
        self._deferred_sealing_batch = None
        self._batch_consumed.release()
        if batch is None:
            self._is_exhausted = self.is_complete = True
            return None
        return self._start_step(batch)

    def _start_step(self, batch: InputBatch) -> PendingStep:
        """Builds the step for `batch`, numbers its records, registers it as in flight, and returns it."""
        history, records = self.writer.history, batch.records
        step = Step(
            self._last_tick,
            batch.until,
            history.start,
            self._opened_until,
            self._compute_opened_until(batch),
            history.clock,
            batch.amendments,
            batch.gaps,
            batch.waivers,
            self._get_input_end(batch),
        )
        first_record_number = self._next_record_number
        self._next_record_number += records.height
        self._last_tick, self._opened_until = step.until, step.opens
        if records.height:
            records = records.with_columns(record=pl.int_range(first_record_number, self._next_record_number))
        pending = PendingStep(step, records, batch.read_originals, batch.cursors, finding_items=batch.finding_items)
        self._steps_in_flight[step.until] = pending
        return pending

    def _get_input_end(self, batch: InputBatch) -> int | None:
        """Returns the input's last timestamp if `batch` seals the history, else None."""
        if batch.until != MAX_TIMESTAMP or batch.input_end is not None:
            return batch.input_end
        history = self.writer.history
        newest_occurred_at = history.start - 1 if history.newest_occurred_at is None else history.newest_occurred_at
        return min(newest_occurred_at, batch.max_input_end)

    def _compute_opened_until(self, batch: InputBatch) -> int:
        """Returns `Step.opens` for `batch`: windows that start at or before this timestamp are open after its step.

        The clock is rounded up, so the window that starts on its tick is open only if that tick has an observation.
        """
        if batch.until == MAX_TIMESTAMP or self.writer.history.sealed:
            return self._opened_until
        has_observation_on_tick = (get_clock_times(batch.records) == batch.until).any()
        return batch.until if has_observation_on_tick else batch.until - 1

    def get_pending_step(self, until: int) -> PendingStep:
        """Returns the step in flight whose last tick is `until`."""
        return self._steps_in_flight[until]

    def submit_step(self, pending: PendingStep) -> None:
        """Schedules the commit of an assessed step, and returns at once. Steps are committed in submission order."""
        pending.is_submitted = True
        prepared = self._builder_executor.submit(self._builder.prepare_commit, pending)
        self._writer_executor.submit(self._commit_step, pending, prepared)

    def _commit_step(self, pending: PendingStep, prepared: Future[PreparedCommit]) -> None:
        """Waits for `prepared`, writes it unless the run has failed, and removes `pending` from the steps in flight.

        An exception is recorded with `set_failure`.
        """
        try:
            commit = prepared.result()
            if self.failure is None:
                self.writer.commit_step(commit)
                self._on_commit(pending)
                del self._steps_in_flight[pending.step.until]
                self._progress_event.set()
        except BaseException as error:
            self.set_failure(error)

    def set_failure(self, error: BaseException) -> None:
        """Records `error` as the run's failure, unless one is already recorded. No further step is then committed."""
        self.failure = self.failure or error
        self._progress_event.set()

    def close(self) -> None:
        """Blocks until the submitted steps are processed and the threads have stopped."""
        self._closed.set()
        self._writer_executor.shutdown()
        self._builder_executor.shutdown()
        self._reader_thread.join()
