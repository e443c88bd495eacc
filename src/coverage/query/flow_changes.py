"""Queries on the state changes of a history's flows."""

import polars as pl

from ..core.flow_freshness import FLOW_COLUMNS
from ..ledger.db.base import Database, quote_identifiers
from ..ledger.flow_store import FLOW_CHANGE_SCHEMA


def read_flow_changes(database: Database, history: int, after: int, until: int, limit: int) -> pl.DataFrame:
    """Returns the first `limit` flow state changes in the ticks (`after`, `until`], with `FLOW_CHANGE_SCHEMA`."""
    sql = f"""SELECT {quote_identifiers(list(FLOW_CHANGE_SCHEMA))} FROM flow_rows
        WHERE history = ? AND known_at > ? AND known_at <= ? ORDER BY known_at, "row" LIMIT ?"""
    return database.fetch_frame(sql, (history, after, until, limit), FLOW_CHANGE_SCHEMA)


def find_last_flow_change(
    database: Database, history: int, flow: tuple[str, ...], tick: int
) -> tuple[str, int | None] | None:
    """Returns the `state` and `newest_occurred_at` of the last change of `flow` at or before `tick`, if there is one.

    `flow` has the values of `FLOW_COLUMNS`.
    """
    is_same_flow = " AND ".join(f'"{name}" = ?' for name in FLOW_COLUMNS)
    sql = f"""SELECT state, newest_occurred_at FROM flow_rows
        WHERE history = ? AND {is_same_flow} AND known_at <= ? ORDER BY known_at DESC LIMIT 1"""
    rows = database.fetch_all(sql, (history, *flow, tick))
    return rows[0] if rows else None
