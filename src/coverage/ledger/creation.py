"""The DDL of an empty ledger, and the check of a ledger's format version."""

from ..errors import UsageError
from .db.base import Database
from .db.dialect import SqlDialect
from .schema import build_table_ddl
from .views import build_view_ddl

FORMAT_VERSION = 2


def build_ledger_ddl(dialect: SqlDialect) -> list[str]:
    """Returns the statements that create an empty ledger."""
    format_table = [
        "CREATE TABLE ledger_format (version INTEGER NOT NULL)",
        f"INSERT INTO ledger_format VALUES ({FORMAT_VERSION})",
    ]
    return [*format_table, *build_table_ddl(dialect), *build_view_ddl(dialect)]


def read_format(database: Database) -> int:
    """Returns the format version that the ledger records."""
    ((version,),) = database.fetch_all("SELECT version FROM ledger_format")
    return int(version)


def check_format_version(database: Database) -> None:
    """Raises `UsageError` if a later release wrote the ledger."""
    if (version := read_format(database)) > FORMAT_VERSION:
        raise UsageError(
            f"{database.name} has ledger format {version}, and this release reads format {FORMAT_VERSION}. "
            "Upgrade coverage-engine."
        )
