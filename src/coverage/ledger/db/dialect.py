"""The parts of the ledger's DDL that differ between databases."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class SqlDialect:
    """One database's column types and SQL fragments."""

    text: str
    """The type of a string that sorts bytewise."""
    blob: str
    boolean: str
    clustered: str
    """The suffix of CREATE TABLE for a table that is stored in the order of its primary key."""
    format_timestamp: Callable[[str], str]
    """Converts an SQL expression in microseconds since the epoch to the timestamp that a view shows."""
    format_json: Callable[[str], str]
    """Converts an SQL expression of JSON text to the type that a view shows."""
    build_append_only_triggers: Callable[[str, str], list[str]]
    """Takes a table and `UPDATE` or `DELETE`, and returns the statements that make the table reject that operation."""
