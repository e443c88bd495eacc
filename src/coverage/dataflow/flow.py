"""The dataflow graph: reader -> deduplication -> assessment -> ledger."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import bytewax.operators as op
from bytewax.dataflow import Dataflow
from bytewax.inputs import DynamicSource, StatelessSourcePartition
from bytewax.outputs import FixedPartitionedSink, StatefulSinkPartition
from bytewax.run import cli_main
from polars import col

from ..core.deduplication import get_identity_shard_key
from ..core.records import Disposition
from ..core.step import Shard
from ..ledger.commit_builder import PendingStep
from ..ledger.db.connect import LedgerLocation
from ..policy import Policy
from .commit_coordinator import CommitCoordinator
from .operators import (
    LEDGER_ROUTING_KEY,
    POLL_INTERVAL,
    AssessmentLogic,
    BarrierAligner,
    DeduplicationLogic,
    KeyedBatch,
    OperatorContext,
    ShardBatch,
)
from .shard_keys import get_routing_key


@dataclass
class CoordinatorHooks:
    """The callbacks that start and stop the commit coordinator on Bytewax worker 0, which alone reads and commits."""

    on_start: Callable[[], CommitCoordinator | None]
    """Returns None if the job was stopped before it could start."""
    on_stop: Callable[[], None]
    """Called after the last commit."""
    progress_event: threading.Event
    """Unblocks the source, which blocks Bytewax's thread while there is nothing to emit."""
    coordinator: CommitCoordinator | None = None
    """The result of `on_start`."""


class _StepSourcePartition(StatelessSourcePartition[KeyedBatch]):
    """A Bytewax source partition that emits each step as one batch per shard, or nothing if `hooks` is None."""

    def __init__(self, policy: Policy, hooks: CoordinatorHooks | None, shard_count: int) -> None:
        self._policy, self._hooks = policy, hooks
        self._shards = [Shard(index, shard_count) for index in range(shard_count)]
        self._has_progressed = False
        self._polled_at = datetime.now(UTC)

    def next_batch(self) -> Iterable[KeyedBatch]:
        """Returns the next step's batches, if it is ready. Raises `StopIteration` at the end of the run."""
        self._polled_at = datetime.now(UTC)
        coordinator = self._hooks.coordinator if self._hooks else None
        if coordinator is None or coordinator.is_finished:
            raise StopIteration
        if pending := coordinator.poll_step():
            self._has_progressed = True
            return self._split_step(coordinator.writer.history.history, pending)
        # Waiting blocks Bytewax, so after any progress it first gets one iteration to forward the results.
        is_idle = not self._has_progressed and not coordinator.is_finished
        self._has_progressed = is_idle and coordinator.wait_for_progress(is_only_worker=len(self._shards) == 1)
        return ()

    def _split_step(self, history_id: int, pending: PendingStep) -> list[KeyedBatch]:
        """Returns one keyed batch per shard, with the accepted records of `pending` partitioned by identity."""
        records = pending.records
        if records.height and records["disposition"].max():
            records = records.filter(col("disposition") == Disposition.ACCEPTED)
        keyed_batches = []
        for shard in self._shards:
            batch = ShardBatch(history_id, pending.step, shard)
            if records.height:
                shard_records = shard.filter_rows(records, get_identity_shard_key(self._policy, records))
                if shard_records.height:
                    batch.records[""] = shard_records
            keyed_batches.append((get_routing_key(shard), batch))
        return keyed_batches

    def next_awake(self) -> datetime:
        """Returns the time of the next poll: `POLL_INTERVAL` after the start of the previous one."""
        # Bytewax measures the delay from before `next_batch`, and so would sleep again for as long as that blocked.
        return self._polled_at + POLL_INTERVAL

    def close(self) -> None:
        """Calls the `on_stop` hook, if this partition has hooks."""
        if self._hooks:
            self._hooks.on_stop()


class _StepSource(DynamicSource[KeyedBatch]):
    """The Bytewax source of steps. Only the partition on worker 0 emits any."""

    def __init__(self, policy: Policy, hooks: CoordinatorHooks | None) -> None:
        self._policy, self._hooks = policy, hooks

    def build(self, step_id: str, worker_index: int, worker_count: int) -> _StepSourcePartition:
        """Returns the source partition of a worker. On worker 0 it first starts the coordinator with `on_start`."""
        hooks = self._hooks if worker_index == 0 else None
        if hooks:
            hooks.coordinator = hooks.on_start()
        return _StepSourcePartition(self._policy, hooks, worker_count)


class _LedgerSinkPartition(StatefulSinkPartition[ShardBatch, None]):
    """Submits a step for commit once every shard's results have arrived."""

    def __init__(self, coordinator: CommitCoordinator) -> None:
        self._coordinator, self._aligner = coordinator, BarrierAligner()

    def write_batch(self, values: list[ShardBatch]) -> None:
        """Collects the shard results in `values`, submits each completed step, and records any operator failure."""
        for received in values:
            if received.failure:
                self._coordinator.set_failure(received.failure)
            elif step_batches := self._aligner.add_batch(received):
                pending = self._coordinator.get_pending_step(received.step.until)
                for batch in step_batches:
                    pending.repeated_records += batch.repeated_records
                    pending.assessor_outputs += [(batch.shard.index, output) for output in batch.assessor_outputs]
                self._coordinator.submit_step(pending)

    def snapshot(self) -> None:
        """Returns None: recovery uses the ledger instead of Bytewax snapshots."""


class _LedgerSink(FixedPartitionedSink[ShardBatch, None]):
    """The Bytewax sink that commits steps to the ledger, with one partition in the commit coordinator's process."""

    def __init__(self, hooks: CoordinatorHooks | None) -> None:
        self._hooks = hooks

    def list_parts(self) -> list[str]:
        """Returns the key of the only partition if this process has the commit coordinator, else an empty list."""
        return [LEDGER_ROUTING_KEY] if self._hooks and self._hooks.coordinator else []

    def build_part(self, step_id: str, for_part: str, resume_state: None) -> _LedgerSinkPartition:
        """Returns the sink partition, which submits steps to this process's commit coordinator."""
        assert self._hooks and self._hooks.coordinator
        return _LedgerSinkPartition(self._hooks.coordinator)


def build_dataflow(
    policy: Policy, ledger: LedgerLocation, stop_event: threading.Event, hooks: CoordinatorHooks | None
) -> Dataflow:
    """Returns the Bytewax dataflow that reads, deduplicates, assesses and commits steps under `policy`.

    Its operators retry during an outage of `ledger` until `stop_event` is set.

    `hooks` is None in a process that only runs operators.
    """
    context = OperatorContext(policy, ledger, stop_event, hooks.progress_event if hooks else threading.Event())
    dataflow = Dataflow("coverage")
    steps = op.input("reader", dataflow, _StepSource(policy, hooks))
    deduplicated = op.stateful_batch("identity", steps, lambda _: DeduplicationLogic(context))
    routed = op.map("to_assessment", deduplicated, _drop_previous_key)
    assessed = op.stateful_batch("assessment", routed, lambda _: AssessmentLogic(context))
    op.output("ledger", op.map("to_ledger", assessed, _drop_previous_key), _LedgerSink(hooks))
    return dataflow


def _drop_previous_key(item: tuple[str, KeyedBatch]) -> KeyedBatch:
    """Removes the key that Bytewax adds to a stateful operator's output, which leaves the next routing key."""
    return item[1]


def run_dataflow(
    dataflow: Dataflow, workers_per_process: int = 1, addresses: list[str] | None = None, process_index: int = 0
) -> None:
    """Runs `dataflow` until it ends. In a cluster, this process listens at `addresses[process_index]`."""
    process_id = process_index if addresses else None
    cli_main(dataflow, workers_per_process=workers_per_process, addresses=addresses, process_id=process_id)  # type: ignore[no-untyped-call]
