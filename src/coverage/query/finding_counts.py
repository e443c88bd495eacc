"""Counts findings and refused records by kind."""

from threading import Lock
from typing import Literal

import polars as pl
from polars import col

from ..ledger.db.base import Database
from ..ledger.history import History
from ..timestamps import MIN_TIMESTAMP
from .sql import WhereClause, build_query
from .typed_frames import fetch_typed_frame

_KEY_COLUMNS = {"policy_id": "h.policy_id", "policy_version": "h.policy_version", "kind": "r.kind"}
_TICK_COUNT_SCHEMA = {"known_at": pl.Int64, "source": pl.String, "kind": pl.String, "count": pl.Int64}
_MAX_CACHED_CHUNKS = 100


def count_findings(database: Database, where: WhereClause) -> pl.DataFrame:
    """Returns the number of findings that match `where`, grouped by policy version and kind.

    The columns are those of `Ledger.finding_counts`. A `where` without parameters selects whole histories, so their
    stored totals are read instead of their findings.
    """
    if where.parameters:
        sums = {"findings": "count(*)", "count": 'CAST(sum(r."count") AS BIGINT)', "message": "min(r.message)"}
        columns = _KEY_COLUMNS | sums
        sql = f"{build_query(columns, 'finding_rows', where)} GROUP BY 1, 2, 3"
    else:
        first_message = """(SELECT message FROM finding_rows f WHERE f.history = r.history AND f.kind = r.kind
            ORDER BY f.known_at, f."row" LIMIT 1)"""
        columns = _KEY_COLUMNS | {"findings": "r.findings", "count": 'r."count"', "message": first_message}
        tables = "finding_totals r JOIN histories h USING (history)"
        sql = f"SELECT {', '.join(columns.values())} FROM {tables} WHERE {where}"
    return fetch_typed_frame(database, columns, f"{sql} ORDER BY 1, 2, 3", where.parameters)


def read_finding_totals(database: Database, history: History, measure: Literal["findings", "count"]) -> dict[str, int]:
    """Returns the stored finding totals of `history` by kind.

    `measure` selects the number of findings ("findings") or of the records and subjects that they concern ("count").
    """
    sql = f'SELECT kind, "{measure}" FROM finding_totals WHERE history = ?'
    return dict(database.fetch_all(sql, (history.history,)))


class FindingCountCache:
    """Caches the counts of findings and refusals of each tick. A call reads only the ticks since the last call."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._cached: dict[tuple[int, str, int], tuple[History, pl.DataFrame]] = {}

    def count_by_kind(
        self, database: Database, history: History, tick: int, source: Literal["findings", "refusals"]
    ) -> dict[str, int]:
        """Returns, by kind, the number of records or subjects in `history`'s findings or refusals up to `tick`.

        `source` selects findings or refusals. `tick` is in microseconds, and inclusive.
        """
        key = (history.history, history.label, history.start)
        with self._lock:
            cached_history, rows = self._cached.get(key, (None, pl.DataFrame(schema=_TICK_COUNT_SCHEMA)))
            if cached_history is None or cached_history.clock < history.clock:
                new_rows = _read_tick_counts(database, history, cached_history)
                rows = pl.concat([rows, new_rows], rechunk=rows.n_chunks() > _MAX_CACHED_CHUNKS)
                self._cached[key] = (history, rows)
        counts = rows.filter(col("known_at") <= tick, source=source).group_by("kind").agg(col("count").sum())
        return dict(counts.sort("kind").iter_rows())


def _read_tick_counts(database: Database, history: History, previous: History | None) -> pl.DataFrame:
    """Returns the counts by tick, source and kind that `history` has gained since its `previous` state."""
    sql = """SELECT known_at, 'findings', kind, CAST(sum("count") AS BIGINT) FROM finding_rows
        WHERE history = ? AND known_at > ? AND known_at <= ? GROUP BY known_at, kind
        UNION ALL SELECT known_at, 'refusals', kind, count(*) FROM refusals
        WHERE history = ? AND record >= ? AND record < ? GROUP BY known_at, kind"""
    tick_range = (previous.clock if previous else MIN_TIMESTAMP, history.clock)
    record_range = (previous.record_count if previous else 0, history.record_count)
    return database.fetch_frame(sql, (history.history, *tick_range, history.history, *record_range), _TICK_COUNT_SCHEMA)
