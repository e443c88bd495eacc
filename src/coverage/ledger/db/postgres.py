"""The `Database` implementation for one schema of a PostgreSQL database.

Nothing depends on session state, so that a pooler may run each transaction on another server connection: every
statement runs in a transaction with its own settings, and there are no named prepared statements or temporary tables.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import polars as pl
import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Identifier

from ...errors import UsageError
from ..creation import build_ledger_ddl, check_format_version
from .base import ROWS_PER_BATCH, Database, RowBatches, UnavailableError, build_upsert_clause, quote_identifiers
from .connection_string import ConnectionSettings
from .dialect import SqlDialect
from .postgres_errors import UTF8_REQUIRED, translate_postgres_error
from .postgres_locks import AdvisoryLocks
from .postgres_overflow import OVERFLOW_FUNCTION, OverflowTables

_DIALECT = SqlDialect(
    text='TEXT COLLATE "C"',
    blob="BYTEA",
    boolean="BOOLEAN",
    clustered="",
    format_timestamp=lambda sql: f"(TIMESTAMPTZ 'epoch' + ({sql}) * INTERVAL '1 microsecond')",
    format_json=lambda sql: f"CAST({sql} AS json)",
    build_append_only_triggers=lambda table, operation: [
        f"CREATE TRIGGER refuse_{operation.lower()} BEFORE {operation}{' OR TRUNCATE' * (operation == 'DELETE')} "
        f"ON {table} EXECUTE FUNCTION refuse_change()"
    ],
)
_APPEND_ONLY_FUNCTION = """CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE 'the ledger is append-only'; END $$"""
# These columns hold compressed or random bytes, so TOAST compression would only waste CPU time.
_DISABLE_COMPRESSION = [
    f"ALTER TABLE {table} ALTER {column} SET STORAGE EXTERNAL"
    for table, column in {"steps": "evidence", "entries": "chunk", "cohort_members": "slots"}.items()
]
# With these keepalives both sides detect a dead peer within 30 s, so that its lock is released.
_DEFAULT_PARAMETERS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
}
_LOCAL_SETTINGS = {
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "4",
    "jit": "off",
}
_NON_INDEX_PLANS = ("seqscan", "bitmapscan", "sort", "incremental_sort", "hashjoin", "mergejoin", "material")
_ROWS_PER_STATEMENT = 5_000  # a message may have 1 GB, and a row of cohort_members 50 KB
_UNICODE_ENCODINGS = ("UTF8", "SQL_ASCII")  # SQL_ASCII stores the client's UTF-8 unchanged
_LEDGER_SCHEMAS = """SELECT nspname::text, has_schema_privilege(n.oid, 'USAGE')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relname = 'ledger_format' AND relkind = 'r'"""

Connection = psycopg.Connection[Any]


def _number_placeholders(sql: str) -> str:
    """Returns `sql` with each `?` replaced by `$1`, `$2` and so on."""
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def _encode_array(values: pl.Series) -> str | list[bytes | None]:
    """Returns `values` as a PostgreSQL array parameter: a list for binary values, or else an array literal.

    Building the literal in Polars is faster than psycopg's per-element conversion.
    """
    if values.dtype == pl.Binary:
        return values.to_list()
    escaped = values.cast(pl.String).str.replace_many(["\\", '"'], ["\\\\", '\\"'])
    elements = ('"' + escaped + '"').fill_null("NULL")
    return f"{{{elements.str.join(',').item()}}}"


class PostgresDatabase(Database):
    """A ledger in PostgreSQL. It connects on first use, and reconnects after a lost connection."""

    dialect = _DIALECT

    def __init__(self, settings: ConnectionSettings) -> None:
        self.name, self._named_schema = settings.display_name, settings.schema
        defaults = {"application_name": "coverage-engine", **_DEFAULT_PARAMETERS}
        self._parameters: dict[str, Any] = defaults | settings.parameters | {"client_encoding": "UTF8"}
        self._local_settings = dict(_LOCAL_SETTINGS)
        self._connection: Connection | None = None
        self._locks = AdvisoryLocks(self._begin_on_new_connection, self.name)
        self._column_types_by_table: dict[str, dict[str, str]] = {}
        self._overflow = OverflowTables(self)
        self._cursor_numbers = count()
        self._schema: str | None = None

    def _open_connection(self) -> Connection:
        """Opens an autocommit connection that uses `$n` placeholders and no named prepared statements."""
        connection = psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._parameters
        )
        connection.server_cursor_factory = psycopg.RawServerCursor
        return connection

    def _begin_transaction(self, connection: Connection, isolation: str = "READ COMMITTED") -> None:
        """Begins a transaction on `connection` at the level `isolation`, and applies the SET LOCAL settings."""
        assignments = (f"SET LOCAL {name} = {value}" for name, value in self._local_settings.items())
        connection.execute("; ".join([f"BEGIN ISOLATION LEVEL {isolation}", *assignments]))

    def _begin_on_new_connection(self) -> Connection:
        """Opens a new connection, begins a READ COMMITTED transaction on it, and returns the connection."""
        self._begin_transaction(connection := self._open_connection())
        return connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raises the block's `psycopg.Error` as a `CoverageError`, and disconnects if the connection is unusable."""
        try:
            yield
        except psycopg.Error as error:
            translated = translate_postgres_error(error, self.name)
            is_connection_lost = self._connection is not None and self._connection.closed
            # After a failover, another server may take the writes, and it must then hold the locks too.
            if is_connection_lost or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                self._close_connections()
            raise translated from (None if isinstance(translated, UnavailableError | UsageError) else error)

    @contextmanager
    def _ensure_transaction(self, isolation: str = "READ COMMITTED") -> Iterator[Connection]:
        """Joins the open transaction, or else runs the block in a new one."""
        is_nested = self.is_in_transaction()
        with self._translate_errors():
            connection = self._connection = self._connection or self._open_connection()
            if is_nested:
                yield connection
                return
            try:
                self._begin_transaction(connection, isolation)
                yield connection
                connection.commit()
            except BaseException:
                with suppress(psycopg.Error):
                    connection.rollback()
                raise

    def is_in_transaction(self) -> bool:
        self._join_read_ahead()
        statuses = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
        return self._connection is not None and self._connection.info.transaction_status in statuses

    def prefer_index_scans(self) -> None:
        """Disables non-index plans in later transactions, so that stale statistics cannot cause a full table scan."""
        self._local_settings |= {f"enable_{plan}": "off" for plan in _NON_INDEX_PLANS}

    def select_schema(self, may_search: bool) -> None:
        """Sets the schema for later queries. Must be called before any other method.

        The schema is the connection string's `schema`, or else the first in the search path. If `may_search` is true,
        the connection string has no `schema` or `options`, and exactly one schema has a ledger, that one is used.
        Raises `UsageError` if that search finds several ledgers and none is in the default schema.
        """
        schema = self._named_schema or self.fetch_all("SELECT current_schema()::text")[0][0]
        if may_search and not self._named_schema and "options" not in self._parameters:
            ledger_schemas = sorted(name for name, _ in self.fetch_all(_LEDGER_SCHEMAS))
            if len(ledger_schemas) == 1:
                schema = ledger_schemas[0]
            elif ledger_schemas and schema not in ledger_schemas:
                raise UsageError(
                    f"{self.name} has ledgers in the schemas {', '.join(ledger_schemas)}. Add schema=NAME to --ledger."
                )
        self._schema = schema
        if schema:
            self._local_settings["search_path"] = f"{Identifier(schema).as_string()}, pg_temp"

    def has_ledger(self) -> bool:
        """Returns whether the selected schema has a ledger. Raises `UsageError` if it has one that is unreadable."""
        has_usage = dict(self.fetch_all(_LEDGER_SCHEMAS)).get(self._schema)
        if has_usage is None:
            return False
        if not has_usage:
            raise UsageError(f"Cannot open the ledger {self.name}: the role lacks USAGE on the schema {self._schema}.")
        check_format_version(self)
        return True

    def create_ledger(self) -> None:
        """Creates the schema and the ledger in it, unless they exist. Concurrent calls are safe."""
        if self.has_ledger():
            return
        if self._schema is None:
            raise UsageError(f"The search path in {self.name} has no usable schema. Add schema=NAME to --ledger.")
        ((encoding,),) = self.fetch_all("SELECT current_setting('server_encoding')")
        if encoding not in _UNICODE_ENCODINGS:
            raise UsageError(f"{self.name} has the encoding {encoding}, which cannot store all text. {UTF8_REQUIRED}")
        with self._ensure_transaction() as connection:
            connection.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", [f"{self._schema}/creation"])
            # IF NOT EXISTS would need the privilege CREATE on the database even for an existing schema.
            if not self.fetch_all("SELECT 1 FROM pg_namespace WHERE nspname = ?", (self._schema,)):
                connection.execute(f"CREATE SCHEMA {Identifier(self._schema).as_string()}")
            if self.has_ledger():  # a concurrent call held the lock first
                return
            functions = (_APPEND_ONLY_FUNCTION, OVERFLOW_FUNCTION)
            for statement in (*functions, *build_ledger_ddl(_DIALECT), *_DISABLE_COMPRESSION):
                connection.execute(statement)

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        with self._translate_errors():
            self._locks.ensure_held()
        with self._ensure_transaction():
            yield

    @contextmanager
    def open_snapshot(self) -> Iterator[None]:
        with self._ensure_transaction("REPEATABLE READ READ ONLY"):
            yield

    @contextmanager
    def disable_append_only(self, table: str) -> Iterator[None]:
        self.execute(f"ALTER TABLE {table} DISABLE TRIGGER USER")
        yield
        self.execute(f"ALTER TABLE {table} ENABLE TRIGGER USER")

    def get_column_types(self, table: str) -> dict[str, str]:
        select = "SELECT column_name::text, upper(data_type) FROM information_schema.columns"
        return dict(self.fetch_all(f"{select} WHERE table_schema = current_schema() AND table_name = ?", (table,)))

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        with self._ensure_transaction() as connection:
            return connection.execute(_number_placeholders(sql), parameters).rowcount

    def fetch_all(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        def run_query() -> list[Any]:
            """Executes `sql` in the open transaction or a new one, and returns all rows."""
            with self._ensure_transaction() as connection:
                return connection.execute(_number_placeholders(sql), parameters, binary=True).fetchall()

        return run_query() if self.is_in_transaction() else self.run_with_retry(run_query)

    def iter_batches(self, sql: str, parameters: Sequence[Any] = (), size: int = ROWS_PER_BATCH) -> RowBatches:
        with self._ensure_transaction() as connection, connection.cursor(f"rows{next(self._cursor_numbers)}") as cursor:
            cursor.execute(_number_placeholders(sql), parameters)
            while batch := cursor.fetchmany(size):
                yield batch

    def _get_cached_column_types(self, table: str, columns: Sequence[str]) -> list[str]:
        """Returns the lower-case SQL types of these `columns` of `table`."""
        if not self._column_types_by_table.get(table, {}).keys() >= set(columns):  # a migration adds columns
            self._column_types_by_table[table] = self.get_column_types(table)
        return [self._column_types_by_table[table][name].lower() for name in columns]

    def _copy_rows(self, table: str, rows: pl.DataFrame) -> None:
        """Inserts `rows` with COPY: as CSV, or as binary if they have bytes, which CSV would double in size."""
        has_bytes = pl.Binary in rows.dtypes
        sql = f"COPY {table} ({quote_identifiers(rows.columns)}) FROM STDIN (FORMAT {'binary' if has_bytes else 'csv'})"
        types = self._get_cached_column_types(table, rows.columns) if has_bytes else []
        with self._ensure_transaction() as connection, connection.cursor().copy(sql) as copy:
            if has_bytes:
                copy.set_types(types)
                for row in rows.iter_rows():
                    copy.write_row(row)
            else:
                copy.write(rows.write_csv(include_header=False))

    def _execute_with_rows(self, prefix: str, suffix: str, table: str, rows: pl.DataFrame) -> None:
        """Executes the statement `prefix` + SELECT + `suffix` for each batch of `rows`, in one transaction.

        The SELECT returns the batch's rows, cast to the column types of `table`.
        """
        arrays = ", ".join(f"CAST(? AS {name}[])" for name in self._get_cached_column_types(table, rows.columns))
        with self._ensure_transaction():
            for batch in rows.iter_slices(_ROWS_PER_STATEMENT):
                self.execute(f"{prefix}SELECT * FROM unnest({arrays}){suffix}", list(map(_encode_array, batch)))

    def insert_rows(self, table: str, rows: pl.DataFrame, upsert_key: Sequence[str] = ()) -> None:
        if rows.is_empty():
            return
        if (is_oversized := self._overflow.find_oversized_rows(table, rows)) is not None:
            oversized = rows.filter(is_oversized)
            with self._ensure_transaction():
                if upsert_key:
                    self.delete_rows(table, oversized.select(upsert_key))
                self._copy_rows(self._overflow.ensure_table(table), oversized)
                self.insert_rows(table, rows.filter(~is_oversized), upsert_key)
        elif upsert_key:
            prefix = f"INSERT INTO {table} ({quote_identifiers(rows.columns)}) "
            self._execute_with_rows(prefix, build_upsert_clause(rows.columns, upsert_key), table, rows)
        else:
            self._copy_rows(table, rows)

    def delete_rows(self, table: str, keys: pl.DataFrame) -> None:
        if keys.height:
            self._execute_with_rows(
                f"DELETE FROM {table} WHERE ({quote_identifiers(keys.columns)}) IN (", ")", table, keys
            )

    def build_in_predicate(self, column: str, values: Collection[str]) -> tuple[str, Any]:
        return f"{column} = ANY(CAST(? AS text[]))", list(values)

    def build_values_table(self, values: pl.Series) -> tuple[str, Any]:
        return "unnest(CAST(? AS text[])) listed(value)", values.to_list()

    def try_lock(self, name: str) -> bool:
        self.execute("DELETE FROM cursors WHERE false")  # fails early on a read-only server
        with self._translate_errors():
            return self._locks.acquire(name)

    def _close_connections(self) -> None:
        """Closes the query connection and the advisory lock connection. The next use reconnects."""
        self._locks.disconnect()
        if self._connection:
            self._connection.close()
        self._connection = None

    def close(self) -> None:
        self._join_read_ahead(cancel=True)
        self._close_connections()
