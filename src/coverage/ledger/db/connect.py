"""Opens the database at a ledger's path or URL."""

import threading
from contextlib import ExitStack, closing
from os import PathLike, fspath
from pathlib import Path

from ...errors import UsageError
from ..migrations import is_outdated, migrate_ledger
from .base import Database
from .connection_string import is_connection_string, parse_connection_string
from .sqlite import SqliteDatabase

LedgerLocation = str | PathLike[str]
DEFAULT_LEDGER = "coverage.db"


def connect_to_ledger(
    location: LedgerLocation,
    create: bool = False,
    retry_stop_event: threading.Event | None = None,
    will_write: bool = False,
) -> Database:
    """Returns a connection to the ledger at `location`.

    A missing ledger is created if `create` is true, and otherwise raises `UsageError`.
    `retry_stop_event` and `will_write` are as for `connect_if_exists`.
    """
    database = _open_and_migrate(fspath(location), retry_stop_event, create=create, will_write=create or will_write)
    if database is None:
        display_name = get_display_name(location)
        raise UsageError(f"There is no ledger at {display_name}. `replay` or `run` makes one; --ledger names another.")
    return database


def connect_if_exists(
    location: LedgerLocation, retry_stop_event: threading.Event | None = None, will_write: bool = False
) -> Database | None:
    """Returns a connection to the ledger, or None if there is none.

    With `retry_stop_event`, transient errors are retried until that event is set. With `will_write`, for a caller
    that writes a history, only the PostgreSQL schema in which the ledger would be created is searched.
    """
    return _open_and_migrate(fspath(location), retry_stop_event, create=False, will_write=will_write)


def get_display_name(location: LedgerLocation) -> str:
    """Returns `location` without credentials. Raises `UsageError` for a malformed connection string."""
    text = fspath(location)
    return parse_connection_string(text).display_name if is_connection_string(text) else text


def _open_and_migrate(
    location: str, stop_event: threading.Event | None, create: bool, will_write: bool
) -> Database | None:
    """Returns a connection, or None if there is no ledger. A ledger of an earlier format is migrated first."""

    def open_database() -> Database | None:
        """Opens `location` with the PostgreSQL or SQLite backend. Returns None if it has no ledger."""
        if is_connection_string(location):
            return _open_postgres(location, stop_event, create, will_write)
        return _open_sqlite(Path(location), stop_event, create)

    database = open_database()
    if database is None or not is_outdated(database):
        return database
    with closing(database):
        database.run_with_retry(lambda: migrate_ledger(database))
    return open_database()


def _open_postgres(
    location: str, stop_event: threading.Event | None, create: bool, will_write: bool
) -> Database | None:
    """Connects to the PostgreSQL ledger at `location`. Returns None if it is missing and `create` is false.

    With `will_write`, other schemas are not searched. Transient errors are retried until `stop_event` is set.
    """
    from .postgres import PostgresDatabase

    database = PostgresDatabase(parse_connection_string(location))
    database.retry_stop_event = stop_event
    with ExitStack() as on_failure:
        on_failure.callback(database.close)
        database.select_schema(may_search=not will_write)
        if create:
            database.run_with_retry(database.create_ledger)
        if not database.has_ledger():
            return None
        on_failure.pop_all()
    return database


def _open_sqlite(path: Path, stop_event: threading.Event | None, create: bool) -> Database | None:
    """Opens the SQLite ledger at `path`. Returns None if it is missing and `create` is false."""
    if not create and not SqliteDatabase.has_ledger(path):
        return None
    database = SqliteDatabase(path, create)
    database.retry_stop_event = stop_event
    return database
