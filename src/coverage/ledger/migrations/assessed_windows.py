"""Fills in what format 1 did not record: which contracts have windows, and when each assessed window ends."""

import polars as pl
from polars import col

from ...timestamps import MIN_TIMESTAMP
from ..db.base import Database
from ..history import History, build_windows

_FIRST_RESULTS = (
    "SELECT window_key, min(known_at) FROM revisions WHERE history = ? AND contract = ? GROUP BY window_key"
)


def fill_assessed_windows(database: Database) -> None:
    """Sets `contracts.is_windowed`, and fills `assessed_windows` from the stored revisions."""
    for row in database.fetch_all("SELECT history, policy_id, policy_version, rules FROM histories"):
        history = History(row[0], row[1], row[2], row[3], start=MIN_TIMESTAMP, clock=MIN_TIMESTAMP)
        for contract, rules in history.contracts.items():
            key = (history.history, contract)
            if (windows := build_windows(history, rules)) is None:
                with database.disable_append_only("contracts"):
                    database.execute("UPDATE contracts SET is_windowed = false WHERE history = ? AND contract = ?", key)
                continue
            rows = database.fetch_frame(_FIRST_RESULTS, key, {"window_key": pl.Int64, "known_at": pl.Int64})
            if rows.height:
                rows = rows.with_columns(
                    history=history.history, contract=pl.lit(contract), window_end=windows.get_end(col("window_key"))
                )
                database.insert_rows("assessed_windows", rows)
