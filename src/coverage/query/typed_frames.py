"""Reads query results as frames with the public types: UTC datetimes and Booleans, where the ledger has integers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import polars as pl
from polars import col

from ..assessment.columns import ColumnType, list_public_names
from ..ledger import views
from ..ledger.db.base import Database, Schema
from ..timestamps import cast_to_datetime

_BOOLEAN_COLUMNS = frozenset(list_public_names(ColumnType.BOOLEAN))
_INTEGER_COLUMNS = frozenset(
    (
        *list_public_names(ColumnType.COUNT, ColumnType.INTEGER, ColumnType.TIMESTAMP, ColumnType.BOOLEAN),
        *("count", "findings", "scopes"),
        *("_history", "_window", "_window_key", "_revision", "_known_at", "_row", "_is_selected"),
    )
)


def build_schema(column_names: Iterable[str]) -> Schema:
    """Returns the types in which the database gives the columns with `column_names`."""
    return {name: pl.Int64 if name in _INTEGER_COLUMNS else pl.String for name in column_names}


def cast_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns `frame` with its integer timestamp columns cast to UTC datetimes, and its 0/1 columns to Booleans."""
    return frame.with_columns(
        cast_to_datetime(col([name for name in frame.columns if name in views.TIMESTAMP_COLUMNS])),
        col([name for name in frame.columns if name in _BOOLEAN_COLUMNS]).cast(pl.Boolean),
    )


def iter_typed_frames(
    database: Database, columns: dict[str, str], sql: str, parameters: Sequence[Any]
) -> Iterator[pl.DataFrame]:
    """Yields the result of `sql`, which selects `columns`, in one or more frames of bounded size."""
    return map(cast_columns, database.iter_frames(sql, parameters, build_schema(columns)))


def fetch_typed_frame(database: Database, columns: dict[str, str], sql: str, parameters: Sequence[Any]) -> pl.DataFrame:
    """Returns the whole result of `sql`, which selects `columns`. For small results."""
    return cast_columns(database.fetch_frame(sql, parameters, build_schema(columns)))
