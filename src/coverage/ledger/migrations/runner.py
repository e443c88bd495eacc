"""Runs the migration's steps in one transaction."""

from ...errors import CoverageError, HistoryBusyError
from ...logging_config import log_event
from ..baselines import record_baseline
from ..creation import FORMAT_VERSION, read_format
from ..db.base import Database
from ..db.postgres_overflow import OVERFLOW_FUNCTION
from ..db.sqlite import SqliteDatabase
from ..history import list_histories, try_lock_history
from ..views import build_view_ddl
from . import postgres
from .format_2 import MIGRATION_STEPS

_FAILURE_ADVICE = (
    "Nothing was changed. Run `coverage-engine status` on it once with write access: on PostgreSQL as the role that "
    "owns its tables, on the primary. To leave it as it is, migrate a copy."
)


def is_outdated(database: Database) -> bool:
    """Returns whether the ledger has an earlier format than `FORMAT_VERSION`."""
    return read_format(database) < FORMAT_VERSION


def migrate_ledger(database: Database) -> None:
    """Migrates the ledger to `FORMAT_VERSION` atomically. Close `database` afterwards, to release its locks."""
    try:
        with database.open_transaction():
            if not isinstance(database, SqliteDatabase):
                postgres.begin_migration(database)
            database.lock_ledger()  # waits for a concurrent migration
            if not is_outdated(database):
                return
            _lock_histories(database)
            _migrate_tables(database)
            database.execute("UPDATE ledger_format SET version = ?", (FORMAT_VERSION,))
    except CoverageError as error:
        advice = "" if isinstance(error, HistoryBusyError) else f"\n{_FAILURE_ADVICE}"
        # The class decides the exit status, and whether a worker retries.
        error.args = (
            f"{database.name} must be migrated to ledger format {FORMAT_VERSION}, which failed. {error}{advice}",
        )
        raise
    log_event("ledger_migrated", ledger=database.name, format=FORMAT_VERSION)


def _lock_histories(database: Database) -> None:
    """Acquires the writer lock of every history. Raises `HistoryBusyError` if another process holds one."""
    # A worker that waits for its first record has no history yet.
    select = "SELECT policy_id, policy_version FROM"
    for policy_id, version in database.fetch_all(f"{select} histories UNION {select} workers"):
        label = f"{policy_id} v{version}"
        if not try_lock_history(database, label):
            raise HistoryBusyError(
                f"A process of an earlier release is writing the history {label}. Stop it, then run this again."
            )


def _migrate_tables(database: Database) -> None:
    """Runs the migration steps, records each history's baseline, and replaces the views."""
    is_postgres = not isinstance(database, SqliteDatabase)
    earlier_relations = postgres.list_relations(database) if is_postgres else set()
    if is_postgres:
        database.execute(OVERFLOW_FUNCTION)
    for step in MIGRATION_STEPS:
        step(database)
    for history in list_histories(database):
        record_baseline(database, history)
    for statement in build_view_ddl(database.dialect):
        name, _, query = statement.removeprefix("CREATE VIEW ").partition(" AS ")
        if is_postgres:
            postgres.replace_view(database, name, query)
        else:
            database.execute(f"DROP VIEW IF EXISTS {name}")
            database.execute(statement)
    if is_postgres:
        postgres.copy_grants(database, postgres.list_relations(database) - earlier_relations)
        postgres.fence_earlier_writers(database)
