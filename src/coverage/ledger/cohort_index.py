"""Stores the cohort index as a buffered trie over the leading bits of the subjects' hashes.

New index entries are inserted at the root. A node that overflows is flushed into its eight children, so a step writes
few rows, however random its subjects are and however large the index is. Entries only move down, so a lookup that
descends the trie misses none, even during a commit.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..columnar.frames import concat_frames
from ..core.entries import SCOPE_COLUMNS
from ..core.state.cohort_index import (
    COHORT_SCHEMA,
    CohortIndexDelta,
    IndexEntries,
    drop_superseded_entries,
    lookup_cohort_numbers,
    sort_index_entries,
)
from .db.base import Database, join_integers
from .table_write import TableWrite

_BITS_PER_LEVEL = 3
_MIN_NODE_CAPACITY_ENTRIES = 1_024  # the maximum is three times this
_ROWS_PER_QUERY = 256


class CohortIndexStore:
    """Reads and extends one contract's stored cohort index, which maps each subject's hash to its cohort."""

    def __init__(self, database: Database, history: int, contract: str) -> None:
        self._database, self._history, self._contract = database, history, contract

    def lookup_cohorts(self, subjects: IndexEntries) -> tuple[NDArray[np.int64], pl.DataFrame]:
        """Looks up the cohort of each of the sorted `subjects`, and returns (row indices, cohorts).

        `cohorts` is a `COHORT_SCHEMA` frame. Each row index points into it, or is -1 if the subject is not indexed.
        """
        cohort_numbers = self._search_trie(subjects)
        distinct_cohorts = pl.Series(cohort_numbers).unique().sort().to_numpy()
        distinct_cohorts = distinct_cohorts[distinct_cohorts >= 0]
        rows = []
        for offset in range(0, len(distinct_cohorts), _ROWS_PER_QUERY):
            batch = distinct_cohorts[offset : offset + _ROWS_PER_QUERY]
            rows += self._fetch_rows_by_key('series, "window"', "cohorts", "cohort", batch)
        row_indices = np.searchsorted(distinct_cohorts, cohort_numbers, side="right") - 1
        return row_indices, pl.DataFrame(rows, COHORT_SCHEMA, orient="row")

    def _search_trie(self, subjects: IndexEntries) -> NDArray[np.int64]:
        """Returns the cohort number of each of the sorted `subjects`, or -1 if it is not indexed."""
        cohort_numbers, unresolved, depth = np.full(len(subjects), -1), np.arange(len(subjects)), 0
        while len(unresolved):
            search_keys, must_descend = subjects.take(unresolved, axis=0), np.empty(len(unresolved), np.bool_)
            for batch, node_ids, key_counts in _batch_by_node(search_keys, depth):
                stored_node_ids, entries = self._read_nodes(node_ids)
                cohort_numbers[unresolved[batch]] = matches = lookup_cohort_numbers(entries, search_keys[batch])
                is_node_stored = np.isin(node_ids, stored_node_ids, assume_unique=True)
                must_descend[batch] = np.repeat(is_node_stored, key_counts) & (matches < 0)
            unresolved, depth = unresolved.compress(must_descend), depth + 1
        return cohort_numbers

    def build_writes(self, deltas: list[CohortIndexDelta]) -> list[TableWrite]:
        """Returns the table writes that add the cohorts and index entries in one step's `deltas` to the index.

        The new cohorts are numbered consecutively after the highest stored cohort number.
        """
        sql = "SELECT coalesce(max(cohort) + 1, 0) FROM cohorts WHERE history = ? AND contract = ?"
        ((next_number,),) = self._database.fetch_all(sql, (self._history, self._contract))
        offsets = np.cumsum([next_number, *(delta.cohorts.height for delta in deltas[:-1])], dtype=np.uint64)
        renumbered = [
            delta.index_entries + np.array([0, offset], np.uint64)
            for delta, offset in zip(deltas, offsets, strict=True)
        ]
        changed_nodes = list(self._insert_entries(sort_index_entries(np.concatenate(renumbered)), depth=0))
        nodes = pl.DataFrame(changed_nodes, ["node", "slots"], orient="row")
        cohorts = concat_frames(delta.cohorts[SCOPE_COLUMNS] for delta in deltas)
        contract = pl.lit(self._contract).alias("contract")
        return [
            TableWrite("cohorts", cohorts.with_columns(contract, cohort=pl.int_range(pl.len()) + next_number)),
            TableWrite("cohort_members", nodes.with_columns(contract), ("history", "contract", "node")),
        ]

    def _insert_entries(self, new_entries: IndexEntries, depth: int) -> Iterator[tuple[int, bytes]]:
        """Merges the sorted `new_entries` into the nodes at `depth`, and yields (id, bytes) of each changed node.

        A node that exceeds its capacity is emptied, and its entries are inserted recursively at `depth` + 1. The caller
        writes the yielded nodes to the database.
        """
        for batch, node_ids, _ in _batch_by_node(new_entries, depth):
            _, stored_entries = self._read_nodes(node_ids)
            entries = np.concatenate([stored_entries, new_entries[batch]])
            entries = entries.take(np.argsort(entries[:, 0], kind="stable"), axis=0)  # linear on two sorted runs
            entries = drop_superseded_entries(entries)  # a node that is full of one hash could never be split
            ends = np.searchsorted(_compute_node_ids(entries, depth), node_ids, side="right")
            sizes = np.diff(ends, prepend=0)
            # Nodes fill at the same rate. With equal capacities, a whole level would overflow in one step.
            capacities = _MIN_NODE_CAPACITY_ENTRIES + node_ids * 631 % (2 * _MIN_NODE_CAPACITY_ENTRIES + 1)
            is_overflowing = sizes > capacities
            for node_id, end, size in zip(node_ids.tolist(), ends, np.where(is_overflowing, 0, sizes), strict=True):
                yield node_id, entries[end - size : end].astype("<u8", copy=False).tobytes()
            if is_overflowing.any():
                yield from self._insert_entries(entries.compress(np.repeat(is_overflowing, sizes), axis=0), depth + 1)

    def _read_nodes(self, node_ids: NDArray[np.int64]) -> tuple[list[int], IndexEntries]:
        """Reads the trie nodes `node_ids`, and returns (ids of the nodes that exist, their concatenated entries)."""
        rows = self._fetch_rows_by_key("node, slots", "cohort_members", "node", node_ids)
        entries = np.frombuffer(b"".join(content for _, content in rows), "<u8").reshape(-1, 2)
        return [node_id for node_id, _ in rows], entries

    def _fetch_rows_by_key(
        self, select_list: str, table: str, key_column: str, keys: NDArray[np.int64]
    ) -> list[tuple[Any, ...]]:
        """Returns this contract's rows of `table` whose `key_column` is one of `keys`, in key order."""
        sql = f"""SELECT {select_list} FROM {table}
            WHERE history = ? AND contract = ? AND {key_column} IN ({join_integers(keys.tolist())})"""
        return self._database.fetch_all(f"{sql} ORDER BY {key_column}", (self._history, self._contract))


def _compute_node_ids(entries: IndexEntries, depth: int) -> NDArray[np.int64]:
    """Returns the id of each entry's node at `depth`: a 1 bit, followed by the hash bits that lead to the node."""
    prefixed_hashes = entries[:, 0] >> np.uint64(1) | np.uint64(1 << 63)
    return (prefixed_hashes >> np.uint64(63 - depth * _BITS_PER_LEVEL)).view(np.int64)


def _batch_by_node(entries: IndexEntries, depth: int) -> Iterator[tuple[slice, NDArray[np.int64], NDArray[np.intp]]]:
    """Splits the sorted `entries` into batches of at most `_ROWS_PER_QUERY` trie nodes at `depth`.

    Yields (slice of `entries`, node ids, entry count of each node) for each batch.
    """
    node_ids = _compute_node_ids(entries, depth)
    boundaries = np.flatnonzero(np.diff(node_ids, prepend=0, append=0))
    for offset in range(0, len(boundaries) - 1, _ROWS_PER_QUERY):
        batch = boundaries[offset : offset + _ROWS_PER_QUERY + 1]
        yield slice(batch[0], batch[-1]), node_ids.take(batch[:-1]), np.diff(batch)
