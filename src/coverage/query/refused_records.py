"""Reads refused records."""

from collections.abc import Iterator

import polars as pl
from polars import col

from ..ledger.db.base import Database, Schema, quote_identifiers
from ..timestamps import cast_to_datetime
from .sql import OrderClause, WhereClause

_SCHEMA: Schema = {
    "policy_id": pl.String,
    "policy_version": pl.Int64,
    "known_at": pl.Int64,
    "kind": pl.String,
    "origin": pl.String,
    "partition": pl.Int64,
    "position": pl.Int64,
    "subject": pl.String,
    "reason": pl.String,
    "content": pl.Binary,
}
_INPUT_ORDER = OrderClause(("history", "record"))


def iter_refused_records(database: Database, where: WhereClause) -> Iterator[pl.DataFrame]:
    """Yields the refused records that match `where`, in input order, in frames of bounded size."""
    tables = "refusals r JOIN histories h ON h.history = r.history"
    sql = f"SELECT {quote_identifiers(list(_SCHEMA))} FROM {tables} WHERE {where} ORDER BY {_INPUT_ORDER}"
    for frame in database.iter_frames(sql, where.parameters, _SCHEMA):
        yield frame.with_columns(cast_to_datetime(col("known_at")))
