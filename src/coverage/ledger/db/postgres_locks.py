"""Writers' locks on PostgreSQL: transaction-level advisory locks, in a transaction that stays open.

A pooler in transaction mode keeps that transaction on one server connection, and closes the connection when its client
dies, so the locks are released at once. The transaction has no transaction id and no snapshot, so it delays no VACUUM.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import sql

from .base import UnavailableError

# Every release must use this key: it is how a migration detects a live writer of an earlier one.
_TRY_LOCK = sql.SQL("SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || '/' || {}, 0))")
_DISABLE_TIMEOUTS = """SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"""


class AdvisoryLocks:
    """Holds named PostgreSQL advisory locks on a dedicated connection. Methods may raise `psycopg.Error`."""

    def __init__(self, begin_transaction: Callable[[], psycopg.Connection[Any]], ledger_name: str) -> None:
        """`begin_transaction` returns a new connection, in a READ COMMITTED transaction on the ledger's schema."""
        self._begin_transaction, self._ledger_name = begin_transaction, ledger_name
        self._connection: psycopg.Connection[Any] | None = None
        self._names: list[str] = []

    def acquire(self, name: str) -> bool:
        """Acquires the lock `name`. Returns False if another connection holds it."""
        self.ensure_held()
        if is_acquired := self._try_lock(name):
            self._names.append(name)
        return is_acquired

    def ensure_held(self) -> None:
        """Reacquires the locks if the connection was lost. Raises `UnavailableError` if another session holds one."""
        if self._connection:
            with suppress(psycopg.Error):
                self._connection.execute("SELECT 1")
                return
            self.disconnect()
        for name in self._names:
            if not self._try_lock(name):
                self.disconnect()
                # Our own lost session may still hold it. If another writer does, the next commit is fenced.
                raise UnavailableError(f"The lock on {name} in {self._ledger_name} is held by another session.")

    def _try_lock(self, name: str) -> bool:
        """Tries to acquire the advisory lock `name` without blocking, connecting if needed. Returns True on success."""
        try:
            if self._connection is None:
                self._connection = self._begin_transaction()
                self._connection.execute(_DISABLE_TIMEOUTS)
            # Without parameters: the extended protocol would keep the statement's snapshot until the next statement.
            ((is_acquired,),) = self._connection.execute(_TRY_LOCK.format(sql.Literal(name)))
        except psycopg.Error:
            self.disconnect()
            raise
        return bool(is_acquired)

    def disconnect(self) -> None:
        """Closes the lock connection, which releases all locks. The next `ensure_held` reacquires them."""
        if self._connection:
            # The server frees a lock only a moment after its session has gone, and the next writer may be quicker.
            with suppress(psycopg.Error):
                self._connection.rollback()
            self._connection.close()
        self._connection = None
