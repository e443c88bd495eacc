"""Restores the ledgers that the last release of format 1 wrote. fixtures/format1/generate.py made them."""

import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

from coverage_engine import verify
from tests.fixtures.format1.scenarios import ALL_SCENARIOS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"


def restore_fixture(workspace, name):
    """Puts the unmigrated ledger, the policy and the inputs into `workspace`. Returns what the release exported."""

    def read_file(file_name):
        return lzma.decompress((FIXTURES / name / file_name).read_bytes())

    ALL_SCENARIOS[name].write_files(workspace.directory)
    if isinstance(workspace.ledger, Path):
        workspace.ledger.write_bytes(read_file("sqlite.db.xz"))
        return json.loads(read_file("sqlite.json.xz"))
    with psycopg.connect(workspace.ledger) as connection:
        connection.execute(read_file("postgresql.sql.xz"))
    return json.loads(read_file("postgresql.json.xz"))


def execute_unmigrated(workspace, *statements):
    """Runs SQL without the engine, which would migrate the ledger. Returns the rows of the last statement."""
    is_sqlite = isinstance(workspace.ledger, Path)
    with closing(sqlite3.connect(workspace.ledger) if is_sqlite else psycopg.connect(workspace.ledger)) as connection:
        with connection:
            for statement in statements:
                cursor = connection.execute(statement)
                rows = cursor.fetchall() if is_sqlite or cursor.description else []
        return rows


def build_disable_trigger_sql(workspace, table):
    """Returns the SQL after which `table` can be updated."""
    if isinstance(workspace.ledger, Path):
        return f"DROP TRIGGER {table}_refuse_update"
    return f"ALTER TABLE {table} DISABLE TRIGGER USER"


def assert_verified(workspace, heads=()):
    """Returns the `Verified` of the highest version."""
    verification = verify(workspace.ledger, heads=heads)
    assert verification.passed, verification
    assert all(history.is_recomputed for history in verification.histories)
    return verification.histories[-1]
