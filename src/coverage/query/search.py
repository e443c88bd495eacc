"""Substring search for subjects and batches: in recent scopes, in rosters and in recent evidence."""

import polars as pl
from polars import col

from ..ledger.db.base import Database
from ..ledger.frame_codec import scan_columns
from ..ledger.history import History
from ..ledger.state_backend import LedgerStateBackend
from ..timestamps import MAX_TIMESTAMP
from .pagination import MAX_SCANNED_ROWS
from .recompute.explain import add_policy_columns
from .recompute.subject_evidence import iter_chunk_ranges
from .sql import OrderClause, WhereClause, build_contract_filter

_MATCH_SCHEMA = {"name": pl.String, "type": pl.String, "contract": pl.String}


def search_names(
    database: Database, histories: list[History], text: str, as_of: int | None, limit: int
) -> pl.DataFrame:
    """Returns up to `limit` names that contain `text`, ignoring case, shortest first.

    Columns: name, type ("subject" or "batch"), contract (of a batch), policy_id, policy_version.
    """
    results = [pl.DataFrame(schema=_MATCH_SCHEMA | {"policy_id": pl.String, "policy_version": pl.Int64})]
    contains_text = col("name").str.contains(f"(?i){pl.escape_regex(text)}")
    for history in histories:
        tick, backend = MAX_TIMESTAMP if as_of is None else as_of, LedgerStateBackend(database, history.history)
        recent = scan_columns(next(iter_chunk_ranges(database, history.history, tick)).chunks, {"subject": pl.String()})
        names = [recent.select(name="subject", type=pl.lit("subject"))]
        for rules in history.policy.contracts:
            if population := backend.get_population(rules.id, tick):
                names.append(population[1].lazy().select(name="subject", type=pl.lit("subject")))
            labels = {"type": "subject"} if rules.is_windowed else {"type": "batch", "contract": rules.id}
            label_columns = {name: pl.lit(value) for name, value in labels.items()}
            groups = _list_candidate_groups(database, history.history, rules.id, text, limit)
            names.append(pl.LazyFrame({"name": groups}, {"name": pl.String}).with_columns(**label_columns))
        matches = pl.concat(names, how="diagonal").filter(contains_text).unique().collect()
        results.append(add_policy_columns(history, matches))
    return pl.concat(results, how="diagonal").sort(col("name").str.len_chars(), "name", "policy_id", "type").head(limit)


def _list_candidate_groups(database: Database, history: int, contract: str, text: str, limit: int) -> list[str]:
    """Returns group names of `contract` that may contain `text`. The caller must filter and deduplicate them.

    It searches the latest window (or all batches) of the assessed scopes and of the open scopes. Two queries on each
    return up to 10 * `limit` names: the first names that sort at or after `text`, which include the prefix matches; and
    the case-insensitive substring matches among the `MAX_SCANNED_ROWS` names that sort last.
    """
    results = []
    for table in ("revisions", "open_tallies"):
        where = build_contract_filter(history, contract)
        if not (latest := OrderClause(("window_key",), descending=True).fetch_key_at(database, table, where, 0)):
            continue
        where &= WhereClause("r.window_key = ?", parameters=latest)
        groups = f'SELECT r."group" AS name FROM {table} r WHERE {where}'
        prefix_sql = f'{groups} AND r."group" >= ? ORDER BY r."group" LIMIT {10 * limit}'
        results += database.fetch_all(prefix_sql, (*where.parameters, text))
        last_groups = f'({groups} ORDER BY r."group" DESC LIMIT {MAX_SCANNED_ROWS}) last'
        substring_sql = (
            f"SELECT name FROM {last_groups} WHERE replace(lower(name), ?, '') <> lower(name) LIMIT {10 * limit}"
        )
        results += database.fetch_all(substring_sql, (*where.parameters, text.lower()))
    return [name for (name,) in results]
