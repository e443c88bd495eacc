"""Checks a history's totals against the rows that they count. This needs no evidence, under any rules version."""

from collections.abc import Iterator

import polars as pl
from polars import col

from ..columnar.frames import concat_frames
from ..core.assessment_rows import compute_scope_count_deltas
from ..core.revisions import SCOPE_STATE_SCHEMA
from ..ledger.audit_reader import AuditReader
from ..ledger.db.base import Database
from ..ledger.history import History
from .hash_chain_check import IntegrityViolation
from .row_diff import find_row_differences

_PUBLISHED_PREFIX = "shown_"
_PUBLISHED_SCHEMA = {
    name.removeprefix(_PUBLISHED_PREFIX): dtype
    for name, dtype in SCOPE_STATE_SCHEMA.items()
    if name.startswith(_PUBLISHED_PREFIX)
}


def check_totals(database: Database, history: History) -> Iterator[IntegrityViolation]:
    """Yield a violation for each wrong row of `scope_counts` and `finding_totals`."""
    reader = AuditReader(database, history.history)
    stored_counts = reader.read_state_table("scope_counts")
    partial_counts = [counts for contract_id in history.contracts for counts in _count_scopes(reader, contract_id)]
    counts = concat_frames([stored_counts.clear(), *partial_counts]).group_by("contract", "status", "verdict").sum()
    yield from find_row_differences("scope_counts", stored_counts, counts.select(stored_counts.columns))

    stored_totals = reader.read_state_table("finding_totals")
    totals = reader.compute_finding_totals(stored_totals.schema)
    yield from find_row_differences("finding_totals", stored_totals, totals)


def _count_scopes(reader: AuditReader, contract_id: str) -> Iterator[pl.DataFrame]:
    """Yield partial sums of `scope_counts`, from the latest revisions and the open scopes of one contract."""
    for rows in reader.iter_scope_states(contract_id, _PUBLISHED_SCHEMA):
        states = rows.select(pl.all().name.prefix(_PUBLISHED_PREFIX))
        counts = compute_scope_count_deltas(contract_id, states.clear(), states)
        yield counts.with_columns(col("scopes").cast(pl.Int64))
