"""The interface between the ledger and its database. SQL is written once, with `?` for each parameter."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import chain
from typing import Any, TypeVar

import polars as pl
import tenacity

from ...clock import get_wall_clock
from ...errors import CoverageError
from ...logging_config import log_event, log_warning
from ...timestamps import floor_to_tick, format_timestamp
from .dialect import SqlDialect
from .read_ahead import ReadAheadBuffer

_MIN_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
ROWS_PER_BATCH = 20_000
Result = TypeVar("Result")
RowBatches = Generator[list[Any], None, None]
Schema = Mapping[str, pl.DataType | type[pl.DataType]]


class LedgerError(CoverageError):
    """An error that the database reported. `code` is its SQLSTATE, or the name of SQLite's result code."""

    kind = "permanent"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class UnavailableError(LedgerError):
    """A transient database error: a retry may succeed."""

    kind = "transient"


_retried_errors: dict["Database", UnavailableError] = {}


def get_retried_error(stop_event: threading.Event) -> UnavailableError | None:
    """Returns the error being retried by a connection whose `retry_stop_event` is `stop_event`, or None.

    This function is thread-safe.
    """
    retried = _retried_errors.copy()
    return next((error for database, error in retried.items() if database.retry_stop_event is stop_event), None)


class Database(ABC):
    """Abstract connection to a ledger's database, for use by one thread at a time.

    Every method blocks, and raises `CoverageError` on failure.
    """

    dialect: SqlDialect
    name: str
    """The location to show in messages, without credentials."""
    retry_stop_event: threading.Event | None = None
    """`run_with_retry` retries until this event is set. If it is None, there are no retries."""
    last_outage: str | None = None
    """The start and end of the last outage that `run_with_retry` recovered from, as text."""
    _read_ahead: ReadAheadBuffer | None = None

    @abstractmethod
    def is_in_transaction(self) -> bool:
        """Returns whether a transaction is open on this connection."""

    @abstractmethod
    def open_transaction(self) -> AbstractContextManager[None]:
        """Opens a write transaction. A normal exit commits it durably; an exception rolls it back."""

    @abstractmethod
    def open_snapshot(self) -> AbstractContextManager[None]:
        """Opens a read-only transaction, in which all queries see the same state. It blocks no writer."""

    @abstractmethod
    def disable_append_only(self, table: str) -> AbstractContextManager[None]:
        """Allows UPDATE and DELETE on the append-only `table` within the block. Needs a transaction."""

    @abstractmethod
    def get_column_types(self, table: str) -> dict[str, str]:
        """Returns the upper-case SQL type of each column of `table`."""

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Executes one statement, and returns the number of rows that it changed."""

    @abstractmethod
    def iter_batches(self, sql: str, parameters: Sequence[Any] = (), size: int = ROWS_PER_BATCH) -> RowBatches:
        """Yields the rows of one query, `size` at a time. Its read transaction is open until the last batch."""

    @abstractmethod
    def insert_rows(self, table: str, rows: pl.DataFrame, upsert_key: Sequence[str] = ()) -> None:
        """Inserts `rows` into `table`. If `upsert_key` (the primary key) is given, rows with equal keys are updated."""

    @abstractmethod
    def delete_rows(self, table: str, keys: pl.DataFrame) -> None:
        """Deletes the rows of `table` that match a row of `keys` in all of its columns."""

    @abstractmethod
    def build_in_predicate(self, column: str, values: Collection[str]) -> tuple[str, Any]:
        """Returns an SQL predicate equivalent to `column IN values`, and the one bind parameter that holds `values`."""

    @abstractmethod
    def build_values_table(self, values: pl.Series) -> tuple[str, Any]:
        """Returns an SQL FROM item that exposes `values` as the column `listed.value`, and its one bind parameter."""

    @abstractmethod
    def try_lock(self, name: str) -> bool:
        """Acquires the lock `name` until `close` or the end of the process. Returns False if it is held elsewhere."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connection and releases its locks."""

    def prefer_index_scans(self) -> None:  # noqa: B027
        """Makes the query planner prefer index scans in later queries, for pagination. The default does nothing."""

    def get_wal_size(self) -> int | None:
        """Returns the size in bytes of the ledger's write-ahead log, or None if the log is shared (PostgreSQL)."""
        return None

    def describe_blocking_reader(self) -> str | None:
        """Returns a warning message if a long read transaction is blocking WAL checkpoints, or else None."""
        return None

    def lock_ledger(self) -> None:
        """Blocks until this transaction holds the ledger-wide lock, which it keeps until it ends."""
        self.execute("UPDATE ledger_format SET version = version")

    def run_with_retry(self, action: Callable[[], Result]) -> Result:
        """Returns the result of `action`, retrying `UnavailableError` with backoff until `retry_stop_event` is set."""
        if self.retry_stop_event is None:
            return action()
        outage_start: int | None = None

        def record_failure(attempt: tenacity.RetryCallState) -> None:
            """Records the error of the failed `attempt` for `get_retried_error`, and logs the start of the outage."""
            nonlocal outage_start
            error = attempt.outcome and attempt.outcome.exception()
            assert isinstance(error, UnavailableError)
            if outage_start is None:
                outage_start = floor_to_tick(get_wall_clock())
                log_warning("ledger_unavailable", cause=str(error))
            _retried_errors[self] = error

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=tenacity.wait_exponential(_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS),
            sleep=tenacity.sleep_using_event(self.retry_stop_event),
            stop=tenacity.stop_when_event_set(self.retry_stop_event),
            before_sleep=record_failure,
            reraise=True,
        )
        try:
            result = retrying(action)
        finally:
            _retried_errors.pop(self, None)
        if outage_start is not None:
            outage_end = floor_to_tick(get_wall_clock())
            self.last_outage = f"{format_timestamp(outage_start)} to {format_timestamp(outage_end)}"
            log_event("ledger_available")
        return result

    def fetch_all(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Returns all rows of a query, as tuples."""
        return [row for batch in self.iter_batches(sql, parameters) for row in batch]

    def iter_frames(self, sql: str, parameters: Sequence[Any], schema: Schema) -> Iterator[pl.DataFrame]:
        """Yields the rows of a query as frames with `schema`. An empty result yields one empty frame.

        Outside an explicit transaction, the read transaction ends however slowly the frames are consumed.
        """
        owns_transaction = not self.is_in_transaction()
        batches = self.iter_batches(sql, parameters, ROWS_PER_BATCH)
        first_batch = next(batches, [])
        frames = _convert_batches(first_batch, batches, schema)
        if len(first_batch) < ROWS_PER_BATCH:
            return iter(list(frames))
        if not owns_transaction:
            return frames
        self._read_ahead = ReadAheadBuffer(frames)
        return iter(self._read_ahead)

    def _join_read_ahead(self, cancel: bool = False) -> None:
        """Waits for the read-ahead thread to release the connection. With `cancel`, cancels its query first."""
        if self._read_ahead:
            if cancel:
                self._read_ahead.cancel()
            self._read_ahead.join()

    def fetch_frame(self, sql: str, parameters: Sequence[Any], schema: Schema) -> pl.DataFrame:
        """Returns all rows of a query as one frame with `schema`."""
        return _build_frame(self.fetch_all(sql, parameters), schema)


def _convert_batches(
    first_batch: list[Any], batches: RowBatches, schema: Schema
) -> Generator[pl.DataFrame, None, None]:
    """Yields `first_batch` and then each of `batches` as a frame, and closes `batches`."""
    with closing(batches):
        yield from (_build_frame(batch, schema) for batch in chain([first_batch], batches))


def _build_frame(rows: list[Any], schema: Schema) -> pl.DataFrame:
    """Returns the tuples `rows` as a DataFrame with `schema`. Values that cannot be cast become null."""
    columns = zip(schema.items(), transpose_rows(rows, len(schema)), strict=True)
    return pl.DataFrame([pl.Series(name, values, dtype, strict=False) for (name, dtype), values in columns])


def transpose_rows(rows: list[Any], column_count: int) -> Iterable[tuple[Any, ...]]:
    """Returns the values of each of the `column_count` columns of `rows`, which may be empty."""
    return zip(*rows, strict=True) if rows else [()] * column_count


def quote_identifiers(names: Iterable[str]) -> str:
    """Returns `names` as a comma-separated list of quoted SQL identifiers. They must not come from a user."""
    return ", ".join(f'"{name}"' for name in names)


def join_integers(numbers: Iterable[int]) -> str:
    """Returns `numbers` as the literals of an SQL IN list, or `NULL`, which matches nothing, if there are none."""
    return ", ".join(str(int(number)) for number in numbers) or "NULL"


def build_placeholders(count: int) -> str:
    """Returns a comma-separated list of `count` parameter placeholders."""
    return ", ".join("?" * count)


def build_upsert_clause(columns: Sequence[str], key: Sequence[str]) -> str:
    """Returns an ON CONFLICT (`key`) clause that updates the non-key `columns`, or "" if `key` is empty."""
    updates = ", ".join(f'"{name}" = excluded."{name}"' for name in columns if name not in key)
    return f" ON CONFLICT ({quote_identifiers(key)}) DO UPDATE SET {updates}" if key else ""
