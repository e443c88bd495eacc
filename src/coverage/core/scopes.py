"""Reads the entries of scopes, and numbers the scopes that a batch of entries belongs to."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import polars as pl
from polars import col

from ..columnar.frames import concat_frames, drop_null_columns
from ..columnar.hash_grouping import HashGroups
from ..timestamps import MAX_TIMESTAMP
from .contracts.interfaces import ContractContext, EntryMapper, ScopeAggregator
from .entries import ENTRY_SCHEMA, SCOPE_COLUMNS
from .records import Disposition
from .revisions import SCOPE_STATE_SCHEMA
from .state.backend import StateBackend


def conform_to_schema(contract: ContractContext, entries: pl.DataFrame) -> pl.DataFrame:
    """Return `entries` cast to the entry schema of `contract`, with missing columns added as nulls.

    Any other column is dropped, except `scope`.
    """
    schema = ENTRY_SCHEMA | contract.columns | ({"scope": pl.UInt32()} if "scope" in entries else {})
    if entries.is_empty():
        return _build_empty_frame(tuple(schema.items())).clone()
    actual_schema = entries.schema
    missing_columns = [
        col(name).cast(dtype) if name in actual_schema else _build_null_column(name, dtype)
        for name, dtype in schema.items()
        if actual_schema.get(name) != dtype
    ]
    return (entries.with_columns(missing_columns) if missing_columns else entries)[list(schema)]


@cache
def _build_null_column(name: str, dtype: pl.DataType) -> pl.Expr:
    """Return a cached expression for a column `name` of `dtype` whose values are all null."""
    return pl.lit(None, dtype).alias(name)


@cache
def _build_empty_frame(schema: tuple[tuple[str, pl.DataType], ...]) -> pl.DataFrame:
    """Return a cached frame with no rows and the (name, type) pairs of `schema`."""
    return pl.DataFrame(schema=schema)


def filter_counted_records(contract: EntryMapper, records: pl.DataFrame) -> pl.DataFrame:
    """Return those of the valid `records` that `contract` counts, without the `for:` columns."""
    is_counted = records.get_column(f"for:{contract.rules.id}", default=None)
    unflagged = records[[name for name in records.columns if not name.startswith("for:")]]
    if is_counted is None:
        return unflagged.clear()
    return unflagged if is_counted.all() else unflagged[is_counted.arg_true()]


def iter_step_entries(contract: EntryMapper, backend: StateBackend, steps: list[int]) -> Iterator[pl.DataFrame]:
    """Yield the entries of the committed `steps` in batches. A stable sort by `known_at` restores their order."""
    evidence_batches = () if contract.has_only_derived_entries else backend.read_evidence(steps)
    for _, evidence in evidence_batches:
        records = filter_counted_records(contract, evidence.filter(col("disposition") <= Disposition.COLLISION))
        if records.height:
            yield conform_to_schema(contract, contract.map_records(records))
    for entries in backend.read_derived_entries(contract.rules.id, steps):
        yield conform_to_schema(contract, entries)


def read_scope_entries(contract: EntryMapper, backend: StateBackend, scopes: pl.DataFrame) -> pl.DataFrame:
    """Return all committed entries of `scopes`, sorted by `known_at`. A pruned scope has none."""
    return sort_entries(contract, concat_frames(map(drop_null_columns, iter_scope_entries(contract, backend, scopes))))


def sort_entries(contract: EntryMapper, entries: pl.DataFrame) -> pl.DataFrame:
    """Return `entries` in the schema of `contract`, stably sorted by `known_at`."""
    return conform_to_schema(contract, entries).sort("known_at", maintain_order=True)


def iter_scope_entries(contract: EntryMapper, backend: StateBackend, scopes: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Return an iterator over unsorted batches of the committed entries of `scopes`, omitting pruned scopes."""
    scopes = scopes.join(backend.filter_pruned_scopes(contract.rules.id, scopes), on=SCOPE_COLUMNS, how="anti")
    keys = scopes.select(contract.get_index_key().unique()).to_series().to_list()
    chunks = iter_step_entries(contract, backend, backend.list_steps_by_key(contract.rules.id, keys))
    return (chunk.join(scopes, on=SCOPE_COLUMNS, how="semi", maintain_order="left") for chunk in chunks)


def number_scopes(
    contract: ScopeAggregator, entries: pl.DataFrame, triggered_scopes: list[pl.DataFrame]
) -> tuple[pl.DataFrame, pl.Series]:
    """Return the distinct scopes of `entries` and `triggered_scopes`, and the scope number of each entry.

    Columns: scope (the row index), series, window, first_entry_at (`MAX_TIMESTAMP` without an entry), and
    is_reconfigured (one of its `entries` is a control entry).
    """
    all_scopes = concat_frames([entries[SCOPE_COLUMNS], *(triggered[SCOPE_COLUMNS] for triggered in triggered_scopes)])
    groups = HashGroups(*all_scopes)
    scope_numbers = pl.Series("scope", groups.numbers[: entries.height], pl.UInt32)
    scopes = all_scopes[groups.firsts].with_row_index("scope")
    first_entry_at, is_reconfigured = np.full(scopes.height, MAX_TIMESTAMP), np.zeros(scopes.height, np.bool_)
    np.minimum.at(first_entry_at, scope_numbers.to_numpy(), entries["known_at"].to_numpy())
    is_reconfigured[scope_numbers.filter(entries.select(contract.is_scope_control()).to_series()).to_numpy()] = True
    return scopes.with_columns(first_entry_at=first_entry_at, is_reconfigured=is_reconfigured), scope_numbers


def add_default_state(contract: ScopeAggregator, scopes: pl.DataFrame) -> pl.DataFrame:
    """Return `scopes` with the initial `SCOPE_STATE_SCHEMA` values wherever a scope has no state."""
    schema = SCOPE_STATE_SCHEMA | contract.accumulator_schema.schema
    missing_columns = [_build_null_column(name, dtype) for name, dtype in schema.items() if name not in scopes]
    return (scopes.with_columns(missing_columns) if missing_columns else scopes).with_columns(
        col("revision", "corrections").fill_null(0),
        col("stable").fill_null(False),
        col("opened_at").fill_null(col("first_entry_at")),
    )
