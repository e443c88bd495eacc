"""The building blocks of a migration. All steps run in one transaction, and the views are replaced after them."""

import re
from collections.abc import Callable
from typing import Any

from ..db.base import Database
from ..schema import build_table_ddl

MigrationStep = Callable[[Database], None]
JsonObject = dict[str, Any]


def execute_sql(*statements: str) -> MigrationStep:
    """Returns a step that runs `statements`, in which `{text}`, `{blob}` and `{boolean}` are the database's types."""

    def execute_statements(database: Database) -> None:
        """Executes `statements` on `database`, substituting its dialect's type names for the placeholders."""
        for statement in statements:
            database.execute(statement.format(**vars(database.dialect)))

    return execute_statements


def add_column(table: str, definition: str) -> MigrationStep:
    """Returns a step that adds a column such as `cause {text}`.

    In a hash-chained table the column must stay NULL in the existing rows, since no digest covers a NULL column.
    """
    return execute_sql(f"ALTER TABLE {table} ADD COLUMN {definition}")


def create_table(table: str) -> MigrationStep:
    """Returns a step that creates `table` with its indexes and triggers, as `schema.py` defines them."""
    references_table = re.compile(rf"(CREATE TABLE|\bON) {table}\b").search

    def execute_ddl(database: Database) -> None:
        """Executes the DDL statements that create `table` and its indexes and triggers on `database`."""
        for statement in filter(references_table, build_table_ddl(database.dialect)):
            database.execute(statement)

    return execute_ddl
