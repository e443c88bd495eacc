"""Converts between the core's scope key (`SCOPE_COLUMNS`) and the columns that identify a scope in the tables."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from polars import col

from ..core.entries import NAMESPACE_COLUMNS, SCOPE_COLUMNS, decode_group_key, encode_group_key
from .db.base import Database

STORED_SCOPE_KEY = (*NAMESPACE_COLUMNS, "group", "window_key")
"""Identifies a scope within one contract of one history. An absent tenant or environment is an empty string."""


def add_stored_key_columns(scopes: pl.DataFrame) -> pl.DataFrame:
    """Returns the `SCOPE_COLUMNS` of `scopes`, followed by their `STORED_SCOPE_KEY`."""
    return scopes.select(*SCOPE_COLUMNS, *decode_group_key(), window_key="window")


def fetch_scopes(database: Database, sql: str, parameters: Sequence[Any]) -> pl.DataFrame:
    """Runs `sql`, which selects the `STORED_SCOPE_KEY`, and returns its rows as `SCOPE_COLUMNS`."""
    schema = dict.fromkeys((*NAMESPACE_COLUMNS, "group"), pl.String) | {"window": pl.Int64}
    scopes = database.fetch_frame(sql, parameters, schema).with_columns(col(NAMESPACE_COLUMNS).replace("", None))
    return scopes.with_columns(encode_group_key(scopes, col("group")))[SCOPE_COLUMNS]
