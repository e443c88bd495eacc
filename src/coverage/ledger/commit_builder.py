"""Builds those rows of a step that need no read of the ledger, while the previous step is still being committed."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ..columnar.frames import concat_frames, drop_columns, drop_null_columns
from ..columnar.hash_grouping import HashGroups
from ..columnar.sorting import compute_prefix_order
from ..core.assessor import AssessorOutput
from ..core.records import list_occurrence_keys
from ..core.step import Step
from ..timestamps import MAX_TIMESTAMP
from .db.base import Database
from .evidence_reader import EvidenceReader, advance_source_offsets
from .flow_store import FlowChanges, FlowChangeTracker
from .frame_codec import encode_frame
from .hash_chain import compute_table_digests
from .history import History, build_windows
from .rollups import RollupDeltas, compute_rollup_deltas
from .schema import SCOPE_KEY
from .state_backend import EVIDENCE_INDEX_NAME
from .table_write import TableWrite, add_row_numbers

_SCOPE_KEY_WITHIN_HISTORY = SCOPE_KEY[1:]


@dataclass
class PendingStep:
    """A step that is not committed yet: its input records and cursors, and the outputs collected for it so far."""

    step: Step
    records: pl.DataFrame
    get_raw_records: Callable[[pl.DataFrame], pl.Series]
    """Returns the undecoded bytes of a subset of `records`, which must also have the column `row_in_step`."""
    cursors: dict[str, Any]
    repeated_records: list[pl.DataFrame] = field(default_factory=list)
    """The duplicates and collisions that deduplication found."""
    assessor_outputs: list[tuple[int, AssessorOutput]] = field(default_factory=list)
    """The (shard index, output) pairs received from the assessors."""
    finding_items: list[pl.DataFrame] = field(default_factory=list)
    is_submitted: bool = False
    """Whether every shard's output has arrived."""


@dataclass(frozen=True)
class PreparedCommit:
    """A completed step with the writes that `CommitBuilder` built for it."""

    pending_step: PendingStep
    records: pl.DataFrame
    """The step's records with their final dispositions."""
    writes: list[TableWrite]
    table_digests: dict[str, list[Any]]
    """The digests of `writes` for the hash chain. The writer adds no rows to these tables."""
    flow_changes: FlowChanges
    rollup_deltas: RollupDeltas | None


class CommitBuilder:
    """Converts each completed step of one history into table writes. Only the constructor reads the ledger."""

    def __init__(self, database: Database, history: History) -> None:
        self._source_offsets = EvidenceReader(database, history.history).get_source_offsets(history.clock)
        self._flow_tracker = FlowChangeTracker(database, history)
        self._windows = {
            rules.id: windows for rules in history.policy.contracts if (windows := build_windows(history, rules))
        }

    def prepare_commit(self, pending: PendingStep) -> PreparedCommit:
        """Builds the evidence, flow, revision and state writes of `pending`, with their digests and rollup deltas.

        It must be called exactly once for each step, in step order.
        """
        step, outputs = pending.step, [output for _, output in pending.assessor_outputs]
        records = _apply_dispositions(pending.records, pending.repeated_records)
        flow_changes = self._flow_tracker.process_step(step, records)
        writes = [*flow_changes.writes, *self._build_evidence_writes(step, records), *_build_source_writes(pending)]
        rollup_deltas = None
        if (revisions := concat_frames(output.revisions for output in outputs)).height:
            revisions = self._flow_tracker.monitor.mark_stale_revisions(revisions)
            revisions = add_row_numbers(_sort_by_key(revisions, ("known_at", *_SCOPE_KEY_WITHIN_HISTORY)))
            writes.append(TableWrite("revisions", revisions))
            superseded = concat_frames(output.superseded for output in outputs)
            rollup_deltas = compute_rollup_deltas(revisions, superseded, self._windows)
        writes += _build_open_scope_writes(step, outputs)
        writes += _build_entry_writes(pending)
        writes += [write for output in outputs for write in _build_keyed_state_writes(output)]
        return PreparedCommit(pending, records, writes, compute_table_digests(writes), flow_changes, rollup_deltas)

    def _build_evidence_writes(self, step: Step, records: pl.DataFrame) -> list[TableWrite]:
        """Returns the writes that store and index `records`, and advances the source offsets past them."""
        if records.is_empty():
            return []
        self._source_offsets = advance_source_offsets(self._source_offsets, records)
        row = {
            "step": step.until,
            "first_record": records["record"][0],
            "cursors": json.dumps(self._source_offsets),
            "evidence": encode_frame(drop_columns(records, "first", "file_number")),
        }
        index_write = _build_step_index_write(EVIDENCE_INDEX_NAME, list_occurrence_keys(records), step)
        return [TableWrite("steps", pl.DataFrame([row])), index_write]


def _apply_dispositions(records: pl.DataFrame, repeated_records: list[pl.DataFrame]) -> pl.DataFrame:
    """Returns `records` with `disposition` overwritten for the duplicates and collisions in `repeated_records`.

    For a collision, the column `first` is the number of the first record that had the same identity.
    """
    repeats = concat_frames(repeated_records)
    if repeats.is_empty():
        return records
    row_indices = repeats["record"] - records["record"][0]
    dispositions = records["disposition"].clone().scatter(row_indices, repeats["disposition"])
    first_records = pl.repeat(None, records.height, dtype=pl.Int64, eager=True).scatter(row_indices, repeats["first"])
    return drop_null_columns(records.with_columns(dispositions, first=first_records))


def _sort_by_key(rows: pl.DataFrame, key: tuple[str, ...]) -> pl.DataFrame:
    """Returns `rows` sorted by the columns `key`. Sorts dense ranks, since key columns have few distinct values."""
    ranks = [_compute_dense_ranks(rows[name]) for name in key if (rows[name] != rows[name][0]).any()]
    return rows[np.lexsort(ranks[::-1])] if ranks else rows


def _compute_dense_ranks(column: pl.Series) -> NDArray[np.unsignedinteger]:
    """Returns the 1-based rank of each value of `column` among its distinct values.

    The result has the narrowest unsigned type that fits, since NumPy uses radix sort for types of up to 16 bits.
    """
    groups = HashGroups(column)
    ranks = column[groups.firsts].rank("ordinal").to_numpy()
    return ranks.astype(np.min_scalar_type(len(ranks)))[groups.numbers]


def _build_source_writes(pending: PendingStep) -> list[TableWrite]:
    """Returns the writes of the step's population versions, source gaps and cursors."""
    step, writes = pending.step, []
    for contract, population in step.amendments.items():
        row = {"contract": contract, "known_at": step.first_tick, "content": encode_frame(population)}
        writes.append(TableWrite("populations", pl.DataFrame([row])))
    if step.gaps:
        gaps = [(step.first_tick, *gap) for gap in step.gaps]
        writes.append(TableWrite("gaps", pl.DataFrame(gaps, ["known_at", "low", "high"], orient="row")))
    if pending.cursors:
        cursors = {"source": list(pending.cursors), "state": [json.dumps(state) for state in pending.cursors.values()]}
        writes.append(TableWrite("cursors", pl.DataFrame(cursors), ("history", "source")))
    return writes


def _build_open_scope_writes(step: Step, outputs: list[AssessorOutput]) -> list[TableWrite]:
    """Returns the `open_tallies` writes that delete the scopes closed in `outputs` and upsert those still open."""
    key, writes = _SCOPE_KEY_WITHIN_HISTORY, []
    if (closed_scopes := concat_frames(output.closed for output in outputs)).height:
        writes.append(TableWrite("open_tallies", _sort_by_key(closed_scopes.select(key), key), is_delete=True))
    if (open_scopes := concat_frames(output.open for output in outputs)).height:
        open_scopes = open_scopes.with_columns(col("known_at").replace(MAX_TIMESTAMP, step.after))
        writes.append(TableWrite("open_tallies", _sort_by_key(open_scopes, key), SCOPE_KEY))
    return writes


def _build_entry_writes(pending: PendingStep) -> list[TableWrite]:
    """Returns the writes that store each shard's derived entries in `entries` and add the step to the step index.

    The step index (the table `touches`) maps a contract and a key to the steps that have entries under that key.
    """
    step, writes = pending.step, []
    keys_by_contract: dict[str, list[str]] = {}
    for shard, output in pending.assessor_outputs:
        if not output.index_keys:
            continue
        chunk = None if output.entries is None else encode_frame(output.entries)
        row = {"contract": output.contract, "step": step.until, "shard": shard, "due": output.due, "chunk": chunk}
        rows = pl.DataFrame([row], schema_overrides={"due": pl.Int64, "chunk": pl.Binary})
        writes.append(TableWrite("entries", rows))
        keys_by_contract.setdefault(output.contract, []).extend(output.index_keys)
    return writes + [_build_step_index_write(contract, keys, step) for contract, keys in keys_by_contract.items()]


def _build_step_index_write(contract: str, keys: list[str], step: Step) -> TableWrite:
    """Returns the write that adds a (`contract`, key, `step`) row to the step index for each distinct key in `keys`."""
    rows = pl.Series("key", keys, pl.String).unique().sort().to_frame()
    return TableWrite("touches", rows.with_columns(contract=pl.lit(contract), step=pl.lit(step.until, pl.Int64)))


def _build_keyed_state_writes(output: AssessorOutput) -> list[TableWrite]:
    """Returns the writes that upsert the changed keyed state of `output`, and delete the keys with a null state."""
    if output.keyed_state is None:
        return []
    state = output.keyed_state.rechunk()[compute_prefix_order(output.keyed_state["key"])]
    # `+ ""` copies the strings in their new order, so that the writer reads them sequentially.
    state = state.with_columns(col("key", "state") + "", contract=pl.lit(output.contract))
    cleared_keys = state.filter(col("state").is_null()).select("contract", "key")
    return [
        TableWrite("memories", state.drop_nulls("state"), ("history", "contract", "key")),
        TableWrite("memories", cleared_keys, is_delete=True),
    ]
