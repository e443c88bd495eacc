"""Classifies PostgreSQL's errors as transient or permanent."""

import re

import psycopg

from ...errors import CoverageError, UsageError
from .base import LedgerError, UnavailableError

# SQLSTATE classes and codes. Every other error is permanent.
_TRANSIENT_SQLSTATES = (
    "08",  # connection exception; PgBouncer reports its own errors as 08P01
    "25006",  # read-only transaction, as during a failover
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout
    "40",  # serialization failure, deadlock
    "53",  # insufficient disk, memory or connections
    "55006",  # object in use
    "55P03",  # lock_timeout
    "57",  # shutdown, startup, statement_timeout
    "58030",  # I/O error
)
# libpq gives no SQLSTATE for a failed connection attempt, so only the text tells a rejection from an outage.
_REJECTED_CONNECTION = re.compile(
    r'authentication failed|no password supplied|(database|role) ".*" does not exist|no pg_hba\.conf entry'
    r"|permission denied for database|not permitted to log in|invalid (\w+ value|integer value|port number)"
    r"|no such (database|user)|unsupported startup parameter"
)
UTF8_REQUIRED = "A ledger needs a database that was created with ENCODING 'UTF8'."
_HINTS = {
    "22P05": f" {UTF8_REQUIRED} Move it to one with pg_dump.",
    "42501": " docs/databases.md lists the privileges that each command needs.",
    **dict.fromkeys(("42P07", "42723", "42710"), " Give the ledger its own schema: add schema=NAME to --ledger."),
}


def translate_postgres_error(error: psycopg.Error, ledger_name: str) -> CoverageError:
    """Returns `UnavailableError` if a retry may succeed, `UsageError` for a rejected login, else `LedgerError`."""
    sqlstate = error.sqlstate
    cause = " ".join(str(error).split())
    if sqlstate is None:
        is_transient = isinstance(error, psycopg.OperationalError)
    else:
        is_transient = sqlstate.startswith(_TRANSIENT_SQLSTATES)
    if sqlstate in (None, "08P01") and _REJECTED_CONNECTION.search(cause):
        return UsageError(f"Cannot open the ledger {ledger_name}: {cause}")
    if sqlstate:
        cause = f"{cause.removesuffix('.')} (SQLSTATE {sqlstate}).{_HINTS.get(sqlstate, '')}"
    if is_transient:
        return UnavailableError(f"The ledger {ledger_name} is unavailable: {cause}", sqlstate)
    return LedgerError(f"The ledger {ledger_name} failed: {cause}", sqlstate)
