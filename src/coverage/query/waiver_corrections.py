"""Counts the corrections that granting or revoking a waiver caused."""

import polars as pl
from polars import col

from ..core.contracts import build_contracts
from ..core.entries import NAMESPACE_COLUMNS, encode_group_key
from ..ledger.db.base import Database
from ..ledger.history import History
from ..ledger.waiver_store import WaiverStore
from ..timestamps import SECOND

_SCOPE_SCHEMA = {
    **dict.fromkeys(("tenant", "environment", "group"), pl.String),
    **dict.fromkeys(("window_start", "deadline"), pl.Int64),
}


def count_waiver_corrections(database: Database, history: History, contract: str, tick: int) -> int:
    """Returns the number of `contract`'s corrections at `tick` whose scope has a waiver granted or revoked then."""
    sql = """SELECT tenant, environment, "group", window_start, deadline FROM revisions
        WHERE history = ? AND known_at = ? AND contract = ? AND status = 'corrected'"""
    corrections = database.fetch_frame(sql, (history.history, tick, contract), _SCOPE_SCHEMA)
    if corrections.is_empty():
        return 0
    corrections = corrections.with_columns(col(NAMESPACE_COLUMNS).replace("", None))
    scope_versions = corrections.select(
        encode_group_key(corrections, col("group")),
        "window_start",
        "deadline",
        scope=pl.row_index(),
        since=pl.lit(tick, pl.Int64),
        until=pl.lit(tick + SECOND, pl.Int64),
    )
    waivers = build_contracts(history.policy)[contract].waivers
    waivers.add_requests(WaiverStore(database, history.history).get_applied_requests(tick))
    return waivers.split_scope_versions(scope_versions)["waiver"].count()
