"""Reads a history's stored evidence again. Each record keeps its number and its tick; steps are cut anew."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from polars import col

from ..columnar.frames import concat_frames, estimate_bytes
from ..core.contracts import build_contracts
from ..core.records import Disposition
from ..errors import CoverageError
from ..ledger.history import History
from ..ledger.state_backend import LedgerStateBackend
from ..policy import Policy
from ..timestamps import MAX_TIMESTAMP, SECOND, ceil_to_tick
from .base import STEP_BYTES, InputBatch
from .step_cutting import Frontier, StepSizer, cut_steps, get_step_budget

PopulationVersions = dict[str, dict[int, pl.DataFrame]]
"""By contract: each content of its population file, by the tick from which it is known."""


class IncompleteEvidenceError(CoverageError):
    """Raised when the record numbers in a history's stored evidence are not consecutive."""


def iter_decoded_records(
    backend: LedgerStateBackend, source: History, after: int
) -> Iterator[tuple[int, pl.DataFrame]]:
    """Yield the records of `source` known later than the tick `after`, as they were before deduplication.

    Each frame comes with its last tick. A record that a finding quotes has its raw bytes in `original`.
    """
    steps = [step for step in backend.list_steps_after(after) if step <= source.clock]
    was_deduplicated = col("disposition") <= Disposition.COLLISION
    disposition = pl.when(was_deduplicated).then(Disposition.ACCEPTED).otherwise("disposition").cast(pl.UInt8)
    for last_tick, evidence in backend.read_evidence(steps):
        records = evidence.filter(col("known_at") > after).with_columns(disposition=disposition)
        if records.height and (originals := backend.read_raw_records(records, last_tick)).height:
            records = records.join(originals, on="record", how="left", maintain_order="left")
        yield last_tick, records


class WaiverReader:
    """A `StepReader` that yields one step without records, one tick long, for each frame of waiver requests.

    A None in `batches` yields a step that applies the requests that are pending in the ledger.
    """

    def __init__(self, history: History, batches: Sequence[pl.DataFrame | None]) -> None:
        self.start, self.clock, self._batches = history.start, history.clock, batches

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Do nothing: this reader has no cursors."""
        pass

    def read_batches(self, stop: threading.Event) -> Iterator[InputBatch]:
        """Yield one batch for each frame of waiver requests, at consecutive ticks after `clock`."""
        for number, requests in enumerate(self._batches, 1):
            yield InputBatch(self.clock + number * SECOND, waivers=requests)


class LedgerReader:
    """Reads the stored evidence of the history `source` as steps. Implements `StepReader` and `OrderedInput`."""

    def __init__(
        self,
        policy: Policy,
        backend: LedgerStateBackend,
        source: History,
        target: History | None,
        population_versions: PopulationVersions,
        redecode: Callable[[pl.DataFrame], pl.DataFrame] = lambda records: records,
        step_bytes: int = STEP_BYTES,
    ) -> None:
        """Read the evidence that `source` has in `backend` and `target` lacks, to be assessed under `policy`."""
        self._backend, self.source, self._redecode = backend, source, redecode
        self._step_bytes = get_step_budget(policy, step_bytes)
        self.start = source.start
        self.clock = target.clock if target else ceil_to_tick(source.start) - SECOND
        self._is_target_sealed = bool(target and target.sealed)
        self._next_record = target.record_count if target else 0
        self._end_tick = backend.get_seal_tick() if source.sealed else source.clock
        self._chunks = iter_decoded_records(backend, source, self.clock)
        self._loaded, self._loaded_until = pl.DataFrame(), self.clock
        self._finding_items = backend.read_source_finding_items()
        contracts = build_contracts(policy)
        for name, versions in population_versions.items():
            if versions:
                contracts[name].population = max(versions.values(), key=len)
        self._sizer = StepSizer(contracts.values(), backend.count_key_timers())
        self.waivers_after_seal: list[pl.DataFrame] = []
        """No batch holds these, since the tick that follows the seal is known only once the seal is committed."""
        self._side_inputs = self._read_side_inputs(population_versions, list(contracts))

    def _read_side_inputs(
        self, population_versions: PopulationVersions, contract_ids: list[str]
    ) -> dict[int, InputBatch]:
        """Return a batch of population amendments, source gaps and waivers for each tick that has any.

        Waivers that were applied after the seal are appended to `waivers_after_seal` instead.
        """
        side_inputs: dict[int, InputBatch] = defaultdict(lambda: InputBatch(0))
        for name, versions in population_versions.items():
            for tick, population in versions.items():
                side_inputs[tick].amendments[name] = population
        for tick, low, high in self._backend.list_source_gaps_with_ticks():
            side_inputs[tick].gaps.append((low, high))
        ticks_after_seal = self._backend.list_steps_after_seal() if self.source.sealed else []
        waivers = self._backend.read_applied_waivers(self.source.clock).filter(col("contract").is_in(contract_ids))
        for (tick,), requests in waivers.partition_by("known_at", as_dict=True, include_key=False).items():
            if tick in ticks_after_seal:
                self.waivers_after_seal.append(requests)
            else:
                side_inputs[tick] = replace(side_inputs[tick], waivers=requests)
        return side_inputs

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Do nothing: this reader has no cursors."""
        pass

    def read_batches(self, stop: threading.Event) -> Iterator[InputBatch]:
        """Return an iterator over the input of each step; an empty one if the target history is sealed."""
        return iter(()) if self._is_target_sealed else cut_steps(self, self._sizer, stop)

    def wait_for_frontier(self, stop: threading.Event) -> Frontier | None:
        """Load more evidence, and return the last tick that the next step may include; None once all is read.

        A step ends before any tick that has amendments, gaps or waivers, since these must begin a step.
        """
        if self.clock >= self._end_tick:
            self._require_record_number(self.source.record_count)
            return None
        while self._loaded_until < self._end_tick and (
            self._loaded_until == self.clock or 2 * estimate_bytes(self._loaded) < self._step_bytes
        ):
            self._loaded_until, records = next(self._chunks, (self._end_tick, pl.DataFrame()))
            if records.height:
                self._loaded = concat_frames([self._loaded, self._redecode(records)])
        boundaries = [tick - SECOND for tick in self._side_inputs if tick - SECOND > self.clock]
        tick = min([self._loaded_until, *boundaries])
        return Frontier(tick, is_boundary=tick == self._end_tick or tick in boundaries)

    def list_buffered_records(self) -> list[pl.DataFrame]:
        return [self._loaded]

    def take_batch(self, until: int) -> InputBatch:
        """Remove and return the loaded input known up to the tick `until`, and set `clock` to `until`."""
        row_count = self._loaded["known_at"].search_sorted(until, side="right") if self._loaded.height else 0
        records, self._loaded = self._loaded.head(row_count).rechunk(), self._loaded.slice(row_count)
        if row_count:
            self._require_record_number(records["record"][-1] + 1 - row_count)
        self._next_record += row_count
        originals = records.get_column("original", default=pl.Series(dtype=pl.Binary))
        finding_items = self._finding_items.filter(col("known_at") > self.clock, col("known_at") <= until)
        side_inputs, self.clock = self._side_inputs.get(self.clock + SECOND, InputBatch(0)), until
        return replace(
            side_inputs,
            until=until,
            records=records.drop("original", strict=False) if row_count else pl.DataFrame(),
            read_originals=lambda requested: originals.gather(requested["row_in_step"], null_on_oob=True),
            finding_items=[finding_items] if finding_items.height else [],
        )

    def build_seal(self) -> InputBatch | None:
        """Return the batch that seals the target history, or None if the source history is not sealed."""
        if not self.source.sealed:
            return None
        # An end that followed from the accepted records is found anew, since other rules may accept others.
        input_end = self._backend.get_input_end()
        input_end = None if input_end == self.source.newest_occurred_at else input_end
        return replace(self.take_batch(MAX_TIMESTAMP), input_end=input_end)

    def _require_record_number(self, record_number: int) -> None:
        """Raise `IncompleteEvidenceError` unless `record_number` is the number of the next expected record."""
        if record_number != self._next_record:
            raise IncompleteEvidenceError(
                f"The evidence of {self.source.label} is not whole from record {self._next_record}."
            )
