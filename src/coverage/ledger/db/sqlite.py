"""The `Database` implementation for one SQLite file."""

import fcntl
import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import polars as pl

from ...errors import UsageError
from ..creation import build_ledger_ddl, check_format_version
from .base import ROWS_PER_BATCH, Database, RowBatches, build_placeholders, build_upsert_clause, quote_identifiers
from .dialect import SqlDialect
from .sqlite_errors import translate_sqlite_error
from .sqlite_wal import WalCheckpointer

_ROWS_PER_STATEMENT = 128
_ROWS_PER_SLICE = 64 * _ROWS_PER_STATEMENT
_LARGE_TICK_ROWS = 3_000
_BUSY_TIMEOUT_SECONDS = 10

_DIALECT = SqlDialect(
    text="TEXT",
    blob="BLOB",
    boolean="INTEGER",
    clustered="WITHOUT ROWID",
    format_timestamp=lambda sql: f"replace(strftime('%Y-%m-%dT%H:%M:%fZ', ({sql}) / 1e6, 'unixepoch'), '.000Z', 'Z')",
    format_json=lambda sql: sql,
    build_append_only_triggers=lambda table, operation: [
        f"CREATE TRIGGER {table}_refuse_{operation.lower()} BEFORE {operation} ON {table} "
        "BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
    ],
)


def _find_constant_columns(rows: pl.DataFrame) -> dict[str, Any]:
    """Returns the value of each column that has the same value in all `rows`."""
    first_row = rows.row(0, named=True)
    candidates = [name for name, last_value in rows.row(-1, named=True).items() if first_row[name] == last_value]
    if rows.height > 2 and candidates:
        is_constant = rows[candidates].select(pl.all().eq_missing(pl.all().first()).all())
        candidates = list(compress(candidates, is_constant.row(0)))
    return {name: first_row[name] for name in candidates}


def _split_at_large_ticks(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yields consecutive slices of `rows`, isolating each run of over `_LARGE_TICK_ROWS` rows with equal `known_at`.

    Many columns are constant within such a slice, so `_insert_in_batches` binds them once per statement.
    """
    boundaries = {0, rows.height}
    if rows.height > _LARGE_TICK_ROWS and "known_at" in rows:
        ticks = rows["known_at"].rle().struct.unnest().select("len", end=pl.col("len").cum_sum())
        for row_count, end in ticks.filter(pl.col("len") > _LARGE_TICK_ROWS).rows():
            boundaries |= {end - row_count, end}
    return (rows[start:end] for start, end in pairwise(sorted(boundaries)))


def _build_insert_statements(
    table: str, constant_columns: list[str], varying_columns: list[str], upsert_clause: str
) -> dict[int, str]:
    """Returns multi-row INSERT statements by their row count, largest first.

    Their parameters are the value of each constant column, and then the varying values row by row.
    """
    column_list = quote_identifiers([*constant_columns, *varying_columns])
    value_columns = [f"column{index + 1}" for index in range(len(varying_columns))]
    select_list = ", ".join([*"?" * len(constant_columns), *value_columns])
    # Without OR ROLLBACK, SQLite would first copy each page that the statement changes to a statement journal.
    insert = f"INSERT OR ROLLBACK INTO {table} ({column_list}) SELECT {select_list}"
    row = f"({build_placeholders(len(varying_columns))})"
    # Only a few row counts, so that SQLite compiles only a few statements.
    return {
        row_count: f"{insert} FROM (VALUES {', '.join([row] * row_count)}) WHERE true{upsert_clause}"
        for row_count in (_ROWS_PER_STATEMENT, 8, 1)
    }


class SqliteDatabase(Database):
    """A ledger in the SQLite file `path`. With `create`, a missing or empty file becomes an empty ledger."""

    dialect = _DIALECT

    def __init__(self, path: Path, create: bool) -> None:
        self.name, self._path, self._locks = str(path), path, ExitStack()
        try:
            uri = f"{path.resolve().as_uri()}?mode={'rwc' if create else 'rw'}"
            self._connection = sqlite3.connect(
                uri, _BUSY_TIMEOUT_SECONDS, uri=True, isolation_level=None, check_same_thread=False
            )
            self._checkpointer = WalCheckpointer(self._connection, path)
            if create and not self._list_tables():
                self._create_ledger()
            if "ledger_format" not in self._list_tables():
                raise UsageError(f"{path} is not a coverage-engine ledger.")
            self._connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA cache_size = -32768; PRAGMA temp_store = MEMORY"
            )
        except sqlite3.Error as error:
            raise translate_sqlite_error(error, path, is_opening=True) from None
        check_format_version(self)

    @staticmethod
    def has_ledger(path: Path) -> bool:
        """Returns whether the file `path` may hold a ledger: False only if it is missing or has no tables."""
        if not path.exists():
            return False
        try:
            with closing(
                sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", _BUSY_TIMEOUT_SECONDS, uri=True)
            ) as connection:
                return connection.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
        except sqlite3.Error:
            return True  # the constructor then reports the error

    def _list_tables(self) -> list[str]:
        return [name for (name,) in self._connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]

    def _create_ledger(self) -> None:
        """Enables WAL mode and creates the ledger's schema, unless a concurrent process has already created it."""
        self._connection.executescript("PRAGMA page_size = 16384; PRAGMA journal_mode = WAL")
        with self.open_transaction():
            for statement in () if self._list_tables() else build_ledger_ddl(_DIALECT):
                self._connection.execute(statement)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Waits until the connection is free, and raises the block's `sqlite3.Error` as a `CoverageError`."""
        self._join_read_ahead()
        try:
            yield
        except sqlite3.Error as error:
            raise translate_sqlite_error(error, self._path) from error

    @contextmanager
    def _checkpoint_after_write(self) -> Iterator[None]:
        """Runs a block that writes, and then checkpoints the WAL if the write is committed and one is due."""
        with self._translate_errors():
            yield
            if not self._connection.in_transaction:
                self._checkpointer.checkpoint_if_due()

    def is_in_transaction(self) -> bool:
        with self._translate_errors():
            return self._connection.in_transaction

    def get_wal_size(self) -> int:
        return self._checkpointer.get_wal_size()

    def describe_blocking_reader(self) -> str | None:
        return self._checkpointer.describe_blocking_reader()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        with self._checkpoint_after_write(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def open_snapshot(self) -> Iterator[None]:
        with self._translate_errors(), self._connection:
            self._connection.execute("BEGIN")
            yield

    @contextmanager
    def disable_append_only(self, table: str) -> Iterator[None]:
        triggers = self.fetch_all(
            "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ?", (table,)
        )
        for name, _ in triggers:
            self.execute(f"DROP TRIGGER {quote_identifiers([name])}")
        yield
        for _, sql in triggers:
            self.execute(sql)

    def get_column_types(self, table: str) -> dict[str, str]:
        return dict(self.fetch_all("SELECT name, upper(type) FROM pragma_table_info(?)", (table,)))

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        with self._checkpoint_after_write():
            return self._connection.execute(sql, parameters).rowcount

    def iter_batches(self, sql: str, parameters: Sequence[Any] = (), size: int = ROWS_PER_BATCH) -> RowBatches:
        with self._translate_errors():
            cursor = self._connection.execute(sql, parameters)
            while batch := cursor.fetchmany(size):
                yield batch

    def delete_rows(self, table: str, keys: pl.DataFrame) -> None:
        """Deletes the rows of `table` that match a row of `keys` in all of its columns.

        The column with the most distinct values becomes an IN list, and one DELETE runs per combination of the other
        columns, because an IN list of composite keys would cause a full table scan.
        """
        list_column = max(keys, key=pl.Series.n_unique).name
        group_columns = [name for name in keys.columns if name != list_column]
        in_predicate, _ = self.build_in_predicate(f'"{list_column}"', ())
        condition = " AND ".join([*(f'"{name}" = ?' for name in group_columns), in_predicate])
        groups = keys.group_by(group_columns).agg(list_column).iter_rows()
        parameter_rows = ((*group_values, json.dumps(values)) for *group_values, values in groups)
        with self._checkpoint_after_write():
            self._connection.executemany(f"DELETE FROM {table} WHERE {condition}", parameter_rows)

    def insert_rows(self, table: str, rows: pl.DataFrame, upsert_key: Sequence[str] = ()) -> None:
        for row_slice in _split_at_large_ticks(rows.with_columns(pl.col(pl.Boolean).cast(pl.Int8))):
            self._insert_in_batches(table, row_slice, upsert_key)

    def _insert_in_batches(self, table: str, rows: pl.DataFrame, upsert_key: Sequence[str]) -> None:
        """Inserts `rows` into `table` with multi-row INSERTs, binding each constant column once per statement.

        If `upsert_key` is not empty, existing rows with the same key are updated.
        """
        constants = _find_constant_columns(rows)
        if len(constants) == rows.width:
            constants.popitem()  # VALUES needs a column
        varying_columns = [name for name in rows.columns if name not in constants]
        upsert_clause = build_upsert_clause(rows.columns, upsert_key)
        statements = _build_insert_statements(table, list(constants), varying_columns, upsert_clause)
        width = len(varying_columns)
        with self._checkpoint_after_write():
            for row_slice in rows.iter_slices(_ROWS_PER_SLICE):
                values: list[Any] = [None] * (row_slice.height * width)  # in row-major order
                for index, name in enumerate(varying_columns):
                    values[index::width] = row_slice[name].to_list()
                start = 0
                while start < len(values):
                    row_count = next(count for count in statements if start + count * width <= len(values))
                    stop = start + row_count * width
                    self._connection.execute(statements[row_count], [*constants.values(), *values[start:stop]])
                    start = stop

    def build_in_predicate(self, column: str, values: Collection[str]) -> tuple[str, Any]:
        return f"{column} IN (SELECT value FROM json_each(?))", json.dumps(list(values))

    def build_values_table(self, values: pl.Series) -> tuple[str, Any]:
        return "json_each(?, '$.v') listed", values.implode().to_frame("v").write_ndjson()

    def try_lock(self, name: str) -> bool:
        """Tries to `flock` the lock file for `name` next to the database. Returns False if it is held elsewhere."""
        path = Path(f"{self._path.resolve()}-{name}.lock")
        try:
            handle = self._locks.enter_context(path.open("w"))
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise UsageError(f"Cannot write beside the ledger {self.name}: {error.strerror}.") from None
        self._locks.callback(path.unlink, missing_ok=True)
        return True

    def close(self) -> None:
        self._join_read_ahead(cancel=True)
        self._connection.close()
        self._locks.close()
