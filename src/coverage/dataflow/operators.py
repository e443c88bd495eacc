"""The two keyed operators. Each shard gets one batch per step from every upstream shard, even an empty one."""

import math
import threading
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl
from bytewax.operators import StatefulBatchLogic

from ..columnar.frames import concat_frames
from ..core.assessor import Assessor, AssessorOutput
from ..core.contracts import build_contracts
from ..core.contracts.base import Contract
from ..core.deduplication import Deduplicator
from ..core.scopes import filter_counted_records
from ..core.step import Shard, Step
from ..errors import UsageError
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation, connect_to_ledger
from ..ledger.history import list_histories
from ..ledger.state_backend import LedgerStateBackend
from ..ledger.waiver_store import WaiverStore
from ..policy import Policy
from ..policy.model import diff_rules
from ..runtime import get_cpu_count
from .shard_keys import get_routing_key

POLL_INTERVAL = timedelta(milliseconds=5)
LEDGER_ROUTING_KEY = "ledger"
_MAX_ASSESSOR_THREADS = min(4, get_cpu_count())


@dataclass(frozen=True)
class ShardBatch:
    """One shard's part of a step, as it passes through the operators."""

    history_id: int
    step: Step
    shard: Shard
    records: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The records: under the key "" before deduplication, and by contract id after it."""
    repeated_records: list[pl.DataFrame] = field(default_factory=list)
    """The duplicates and collisions."""
    assessor_outputs: list[AssessorOutput] = field(default_factory=list)
    failure: BaseException | None = None
    """An operator's error is forwarded to the sink, which ends the run. If raised, Bytewax would print a traceback."""


KeyedBatch = tuple[str, ShardBatch]
"""A batch with the routing key of its next operator."""


@dataclass(frozen=True)
class OperatorContext:
    """The policy, ledger location and thread events that all operators of one process share."""

    policy: Policy
    ledger: LedgerLocation
    stop_event: threading.Event
    """Ends the retries during a ledger outage."""
    progress_event: threading.Event
    """Set when an operator has output."""


class BarrierAligner:
    """Buffers the batches of each step until every shard has sent one.

    Each shard sends its batches in step order, so steps complete in order.
    """

    def __init__(self) -> None:
        self._batches_by_step: dict[int, list[ShardBatch]] = defaultdict(list)

    def add_batch(self, batch: ShardBatch) -> list[ShardBatch] | None:
        """Buffers `batch`. Returns and removes all batches of its step if every shard has now sent one, else None."""
        step_batches = self._batches_by_step[batch.step.until]
        step_batches.append(batch)
        return self._batches_by_step.pop(batch.step.until) if len(step_batches) == batch.shard.count else None


class _AsyncLogic(StatefulBatchLogic[ShardBatch, KeyedBatch, None]):
    """The base class of the Bytewax operators, which process their batches on a background thread.

    An operator's state is only a cache of the ledger, so it takes no snapshot.
    """

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._databases: list[Database] = []
        self._has_failed = False
        self._executor = ThreadPoolExecutor(1, type(self).__name__)
        self._pending_outputs: deque[Future[list[ShardBatch]]] = deque()

    @abstractmethod
    def _process_batch(self, batch: ShardBatch) -> list[ShardBatch]:
        """Processes one input `batch` on the background thread, and returns the batches to emit downstream."""

    @abstractmethod
    def _get_output_key(self, batch: ShardBatch) -> str:
        """Returns the routing key with which `batch` is emitted."""

    def on_batch(self, values: list[ShardBatch]) -> tuple[Iterable[KeyedBatch], bool]:
        """Submits the batches `values` to the background thread, and returns the output that is already finished."""
        future = self._executor.submit(self._process_until_failure, values)
        future.add_done_callback(lambda _: self._context.progress_event.set())
        self._pending_outputs.append(future)
        return self.on_notify()

    def notify_at(self) -> datetime | None:
        """Returns the time at which Bytewax should next call `on_notify`, or None if no output is pending."""
        return datetime.now(UTC) + POLL_INTERVAL if self._pending_outputs else None

    def on_notify(self) -> tuple[Iterable[KeyedBatch], bool]:
        """Returns the finished output batches in order, with their routing keys, and the flag to retain this logic."""
        outputs: list[ShardBatch] = []
        while self._pending_outputs and self._pending_outputs[0].done():
            outputs += self._pending_outputs.popleft().result()
        return [(self._get_output_key(batch), batch) for batch in outputs], StatefulBatchLogic.RETAIN

    def _process_until_failure(self, batches: list[ShardBatch]) -> list[ShardBatch]:
        """Processes `batches` in order, and returns their output batches.

        An exception is returned as a batch with `failure` set, and all later input is dropped.
        """
        outputs: list[ShardBatch] = []
        for batch in batches:
            if self._has_failed:
                break
            try:
                outputs += [batch] if batch.failure else self._process_batch(batch)
            except BaseException as error:
                self._has_failed = True
                outputs.append(ShardBatch(batch.history_id, batch.step, batch.shard, failure=error))
        return outputs

    def _open_connection(self, history_id: int) -> Database:
        """Opens a ledger connection. Raises `UsageError` if the rules of `history_id` differ from this policy's."""
        policy = self._context.policy
        database = connect_to_ledger(self._context.ledger, retry_stop_event=self._context.stop_event)
        self._databases.append(database)
        stored_rules = next(history.rules for history in list_histories(database) if history.history == history_id)
        if diff_rules(stored_rules, policy.serialize_rules()):
            raise UsageError("The processes of this cluster were given different policies. Give all the same file.")
        return database

    def on_eof(self) -> tuple[Iterable[KeyedBatch], bool]:
        """Closes the ledger connections at the end of input, and tells Bytewax to discard this logic."""
        for database in self._databases:
            database.close()
        return (), StatefulBatchLogic.DISCARD

    def snapshot(self) -> None:
        """Returns None: the state is restored from the ledger instead of Bytewax snapshots."""


class DeduplicationLogic(_AsyncLogic):
    """Deduplicates one shard's records, and repartitions them by each contract's shard key."""

    def __init__(self, context: OperatorContext) -> None:
        super().__init__(context)
        self._contracts = build_contracts(context.policy)
        self._deduplicator: Deduplicator | None = None

    def _get_output_key(self, batch: ShardBatch) -> str:
        """Returns the routing key of the shard that assesses `batch`."""
        return get_routing_key(batch.shard)

    def _process_batch(self, batch: ShardBatch) -> list[ShardBatch]:
        """Deduplicates the records of `batch`, and returns one batch per shard with each contract's records for it."""
        if self._deduplicator is None:
            backend = LedgerStateBackend(self._open_connection(batch.history_id), batch.history_id)
            self._deduplicator = Deduplicator(self._context.policy, backend, batch.shard, batch.step.after)
        shard_count = batch.shard.count
        outputs = [ShardBatch(batch.history_id, batch.step, Shard(index, shard_count)) for index in range(shard_count)]
        for records in batch.records.values():
            result = self._deduplicator.deduplicate_records(batch.step, records)
            outputs[batch.shard.index].repeated_records.append(result.repeats)
            for contract_id, contract in self._contracts.items():
                counted = filter_counted_records(contract, result.records)
                if counted.is_empty():
                    continue
                for output in outputs:
                    shard_key = contract.get_record_shard_key(counted)
                    output.records[contract_id] = output.shard.filter_rows(counted, shard_key)
        return outputs


class AssessmentLogic(_AsyncLogic):
    """Runs every contract's assessor for one shard, once a step's batches from all shards have arrived."""

    def __init__(self, context: OperatorContext) -> None:
        super().__init__(context)
        self._aligner = BarrierAligner()
        self._assessor_groups: list[dict[str, Assessor]] = []  # each group shares a thread and a connection
        self._assessor_executor = ThreadPoolExecutor(_MAX_ASSESSOR_THREADS, "assessor")

    def _get_output_key(self, batch: ShardBatch) -> str:
        """Returns the routing key of the ledger sink, which receives every batch."""
        return LEDGER_ROUTING_KEY

    def _process_batch(self, batch: ShardBatch) -> list[ShardBatch]:
        """Buffers `batch`. Returns its step's result once every shard's batch has arrived, else an empty list."""
        step_batches = self._aligner.add_batch(batch)
        return [self._assess_step(step_batches)] if step_batches else []

    def _assess_step(self, batches: list[ShardBatch]) -> ShardBatch:
        """Runs all assessors on `batches`, which belong to one step, and returns one batch with their outputs."""
        first_batch = batches[0]
        if not self._assessor_groups:
            contracts = list(build_contracts(self._context.policy).values())
            group_size = math.ceil(len(contracts) / _MAX_ASSESSOR_THREADS) or 1
            self._assessor_groups = [
                self._create_assessors(first_batch, contracts[index : index + group_size])
                for index in range(0, len(contracts), group_size)
            ]

        def run_assessors(assessors: dict[str, Assessor]) -> list[AssessorOutput | None]:
            """Processes the step with each of `assessors` (by contract id) in sequence, and returns their outputs."""
            return [
                assessor.process_step(first_batch.step, _merge_records(batches, contract_id))
                for contract_id, assessor in assessors.items()
            ]

        outputs_by_group = self._assessor_executor.map(run_assessors, self._assessor_groups)
        return ShardBatch(
            first_batch.history_id,
            replace(first_batch.step, amendments={}),
            first_batch.shard,
            repeated_records=[frame for batch in batches for frame in batch.repeated_records],
            assessor_outputs=[output for outputs in outputs_by_group for output in outputs if output],
        )

    def _create_assessors(self, batch: ShardBatch, contracts: list[Contract[Any]]) -> dict[str, Assessor]:
        """Returns an assessor for each of `contracts`, by contract id. All share one new ledger connection.

        Each assessor restores the state that was committed before the step of `batch`.
        """
        database = self._open_connection(batch.history_id)
        backend, waiver_store = LedgerStateBackend(database, batch.history_id), WaiverStore(database, batch.history_id)
        return {
            contract.rules.id: Assessor(contract, backend, waiver_store, batch.shard, batch.step.after)
            for contract in contracts
        }


def _merge_records(batches: list[ShardBatch], contract_id: str) -> pl.DataFrame:
    """Returns the records for `contract_id` in all `batches`, sorted by `known_at` and record number.

    The retracted copy of a record follows its original.
    """
    frames = [batch.records[contract_id] for batch in batches if contract_id in batch.records]
    records = concat_frames(frames)
    return records.sort("known_at", "record", "disposition") if len(frames) > 1 else records
