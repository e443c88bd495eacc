"""The queries of `verify`. They return rows as they are stored, so that an edited row is reported and not rejected."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from .db.base import Database
from .raw_table_reader import RawTableReader
from .schema import APPEND_ONLY_TABLES
from .state_backend import LedgerStateBackend
from .views import build_latest_revision_condition

_MAX_OUT_OF_RANGE_TICKS = 3


def list_orphaned_history_ids(database: Database) -> list[int]:
    """Return the history ids that have rows in the table `contracts` but no row in the table `histories`."""
    sql = "SELECT DISTINCT history FROM contracts EXCEPT SELECT history FROM histories"
    return [history_id for (history_id,) in database.fetch_all(sql)]


def has_any_history(database: Database) -> bool:
    """Return whether the table `histories` has at least one row."""
    return bool(database.fetch_all("SELECT 1 FROM histories"))


def find_history_ids_by_link_hash(database: Database, link_hash: str) -> set[int]:
    """Return the ids of the histories whose hash chain has a link with the hash `link_hash`."""
    rows = database.fetch_all("SELECT history FROM links WHERE hash = ?", (link_hash,))
    return {history_id for (history_id,) in rows}


class AuditReader:
    """Reads the raw rows of the history `history_id`. All ticks are in microseconds since the epoch.

    While an iterator that it returned is not exhausted, no other query may run on `database`.
    """

    def __init__(self, database: Database, history_id: int) -> None:
        self._database = database
        self._history_id = history_id
        self._table_readers: dict[str, RawTableReader] = {}

    def _get_table_reader(self, table: str) -> RawTableReader:
        """Return the cached `RawTableReader` of `table`, creating it on first use."""
        if table not in self._table_readers:
            self._table_readers[table] = RawTableReader(self._database, table, self._history_id)
        return self._table_readers[table]

    def iter_chained_rows(self, table: str, after: int, until: int) -> Iterator[pl.DataFrame]:
        """Yield the rows of the append-only `table` whose tick is in (`after`, `until`], ordered by tick.

        `until` = `MAX_TIMESTAMP` selects the rows of the step that sealed the history. The rows of steps committed
        after the seal are then excluded, since those steps have their own hash chain links.
        """
        tick_column = APPEND_ONLY_TABLES[table][0]
        condition = f'"{tick_column}" > ? AND "{tick_column}" <= ?'
        if until == MAX_TIMESTAMP:
            later_steps = LedgerStateBackend(self._database, self._history_id).list_steps_after_seal()
            if later_steps:
                condition += f' AND "{tick_column}" NOT IN ({", ".join(map(str, later_steps))})'
        return self._get_table_reader(table).iter_frames(condition, (after, until), tick_column)

    def list_out_of_range_ticks(self, table: str, until: int) -> list[Any]:
        """Return the distinct ticks of the append-only `table` that are null or outside (`MIN_TIMESTAMP`, `until`].

        At most `_MAX_OUT_OF_RANGE_TICKS` are returned.
        """
        tick = f'"{APPEND_ONLY_TABLES[table][0]}"'
        sql = f"""SELECT DISTINCT {tick} FROM {table}
            WHERE history = ? AND ({tick} IS NULL OR {tick} <= ? OR {tick} > ?) LIMIT {_MAX_OUT_OF_RANGE_TICKS}"""
        return [value for (value,) in self._database.fetch_all(sql, (self._history_id, MIN_TIMESTAMP, until))]

    def create_empty_frame(self, table: str) -> pl.DataFrame:
        """Return a frame with the schema of `table` and no rows."""
        return self._get_table_reader(table).fetch_frame("false")

    def iter_rows_known_after(self, table: str, after: int) -> Iterator[pl.DataFrame]:
        """Yield the rows of `table` whose `known_at` is later than `after`, ordered by `known_at`."""
        return self._get_table_reader(table).iter_frames("known_at > ?", (after,), "known_at")

    def read_rows_known_between(self, table: str, after: int, until: int) -> pl.DataFrame:
        """Return the rows of `table` whose `known_at` is in (`after`, `until`]."""
        return self._get_table_reader(table).fetch_frame("known_at > ? AND known_at <= ?", (after, until))

    def read_state_table(self, table: str) -> pl.DataFrame:
        """Return the rows of the mutable `table`, without the zero counts that updates leave in `scope_counts`."""
        return self._get_table_reader(table).fetch_frame("scopes <> 0" if table == "scope_counts" else "true")

    def read_candidate_revisions(self, contract_id: str, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return all revisions of `scopes` in the contract `contract_id`.

        The query filters only by window and group, so the result may also include revisions of other scopes.
        """
        backend = LedgerStateBackend(self._database, self._history_id)
        return self._get_table_reader("revisions").fetch_frame(*backend.build_scope_predicate(contract_id, scopes))

    def compute_finding_totals(self, schema: pl.Schema) -> pl.DataFrame:
        """Aggregate `finding_rows` into the expected rows of `finding_totals`, as a frame with `schema`.

        Columns: the finding kind, the number of findings, and the sum of their `count`.
        """
        sql = 'SELECT kind, count(*), CAST(sum("count") AS BIGINT) FROM finding_rows WHERE history = ? GROUP BY kind'
        return self._database.fetch_frame(sql, (self._history_id,), schema)

    def iter_scope_states(self, contract_id: str, schema: Mapping[str, Any]) -> Iterator[pl.DataFrame]:
        """Yield frames with one row per scope of `contract_id`: its latest revision, or its running tally if open.

        `schema` selects columns that both `revisions` and `open_tallies` have. A scope that was corrected after its
        stable revision is returned with the status "stable".
        """
        status = "CASE WHEN after_stable THEN 'stable' ELSE status END"
        columns = ", ".join(status if name == "status" else name for name in schema)
        for table, condition in (("revisions", build_latest_revision_condition()), ("open_tallies", "true")):
            sql = f"SELECT {columns} FROM {table} r WHERE history = ? AND contract = ? AND {condition}"
            yield from self._database.iter_frames(sql, (self._history_id, contract_id), schema)
