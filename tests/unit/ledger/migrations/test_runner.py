"""Opening a ledger of format 1 migrates it atomically, or fails with advice and leaves it unchanged."""

import fcntl
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest

from coverage_engine import CoverageError, UsageError
from coverage_engine.ledger.migrations import postgres
from tests.fixtures.format1.scenarios import SCENARIOS, format_time
from tests.helpers.format1 import assert_verified, execute_unmigrated, restore_fixture
from tests.helpers.restricted_cli import UNPRIVILEGED_PREFIX, run_restricted_cli, skip_unless_runnable
from tests.helpers.services import create_database, execute_admin_sql
from tests.helpers.workspace import Workspace

FIXTURE = "cadence-learned"
# Kills the process when the migration is about to run the statement that begins with argv[2].
KILLED_MIGRATION = """
import os, signal, sys
from coverage_engine.ledger.db import connect

def migrate_until_killed(database, migrate_ledger=connect.migrate_ledger):
    def execute_or_kill(sql, parameters=(), execute=database.execute):
        if sql.startswith(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return execute(sql, parameters)
    if isinstance(database, connect.SqliteDatabase):
        database.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the disk
    database.execute = execute_or_kill
    migrate_ledger(database)

connect.migrate_ledger = migrate_until_killed
connect.connect_to_ledger(sys.argv[1])
"""
SQLITE_SCHEMA = """SELECT m.type, m.name, c.name, c.type, c."notnull", c.pk
    FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c"""
POSTGRESQL_SCHEMA = """
    SELECT table_name::text, column_name::text, concat(data_type, is_nullable, collation_name)
    FROM information_schema.columns WHERE table_schema = current_schema()
    UNION SELECT tablename::text, indexname::text, indexdef FROM pg_indexes WHERE schemaname = current_schema()
    UNION SELECT tgrelid::regclass::text, tgname::text, '' FROM pg_trigger"""


@pytest.fixture
def postgresql_workspace(workspace):
    workspace.ledger = create_database()
    return workspace


def describe_schema(workspace):
    """Returns the columns, indexes and triggers, in no order."""
    return set(
        execute_unmigrated(workspace, SQLITE_SCHEMA if isinstance(workspace.ledger, Path) else POSTGRESQL_SCHEMA)
    )


def read_format(workspace):
    return execute_unmigrated(workspace, "SELECT version FROM ledger_format")[0][0]


@contextmanager
def hold_format1_lock(workspace, name):
    """Holds the writer lock `name` in the way that the format 1 release does."""
    if isinstance(workspace.ledger, Path):
        with Path(f"{workspace.ledger}-{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
    else:
        with psycopg.connect(workspace.ledger, autocommit=True) as connection:
            connection.execute("SELECT pg_advisory_lock(hashtextextended(current_schema() || '/' || %s, 0))", [name])
            yield
            connection.execute("SELECT pg_advisory_unlock_all()")


def test_a_migrated_ledger_has_the_schema_of_a_new_one(workspace_per_database, tmp_path_factory):
    restore_fixture(workspace_per_database, FIXTURE)
    workspace_per_database.query_ledger("assessments")
    new_workspace = Workspace(tmp_path_factory.mktemp("new"))
    new_workspace.ledger = (
        new_workspace.ledger if isinstance(workspace_per_database.ledger, Path) else create_database()
    )
    SCENARIOS[FIXTURE].write_files(new_workspace.directory)
    new_workspace.run_replay(new_workspace.directory / "before.jsonl", until=format_time(60))
    assert describe_schema(workspace_per_database) == describe_schema(new_workspace)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("statement", ["INSERT INTO baselines", "UPDATE ledger_format SET version = ?"])
def test_killed_migration_is_rolled_back(workspace_per_database, statement):
    released, schema = restore_fixture(workspace_per_database, FIXTURE), describe_schema(workspace_per_database)
    links = execute_unmigrated(workspace_per_database, "SELECT * FROM links")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_MIGRATION, workspace_per_database.ledger, statement], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    assert read_format(workspace_per_database) == 1
    assert describe_schema(workspace_per_database) == schema
    assert execute_unmigrated(workspace_per_database, "SELECT * FROM links") == links
    assert assert_verified(workspace_per_database, released["heads"]).links == len(links) + 1


def test_concurrent_readers_migrate_once(workspace_per_database):
    released = restore_fixture(workspace_per_database, FIXTURE)
    with ThreadPoolExecutor(4) as executor:
        row_counts = set(executor.map(lambda _: len(workspace_per_database.query_ledger("assessments")), range(4)))
    assert row_counts == {len(released["assessments"])}
    verified = assert_verified(workspace_per_database, released["heads"])
    assert verified.links == verified.chain_only_links + 1


@pytest.mark.parametrize("version", [1, 7], ids=["with a history", "waiting for its first record"])
def test_migration_fails_while_earlier_release_holds_writer_lock(workspace_per_database, version):
    restore_fixture(workspace_per_database, FIXTURE)
    execute_unmigrated(workspace_per_database, """INSERT INTO workers VALUES ('test', 7, 0, '{"state": "starting"}')""")
    with hold_format1_lock(workspace_per_database, f"test-v{version}"):
        with pytest.raises(UsageError, match=rf"earlier release is writing the history test v{version}\. Stop it"):
            workspace_per_database.query_ledger("assessments")
        assert read_format(workspace_per_database) == 1
    assert_verified(workspace_per_database)


@skip_unless_runnable(UNPRIVILEGED_PREFIX)
def test_migration_of_read_only_file_fails_with_advice(workspace):
    restore_fixture(workspace, FIXTURE)
    content = workspace.ledger.read_bytes()
    workspace.ledger.chmod(0o444)
    result = run_restricted_cli(workspace, ["status"], UNPRIVILEGED_PREFIX)
    assert result.returncode == 2
    assert "must be migrated to ledger format 2" in result.stderr
    assert f"{workspace.ledger} is read-only" in result.stderr
    assert "migrate a copy" in result.stderr
    assert workspace.ledger.read_bytes() == content


@pytest.mark.services
def test_migration_on_read_only_server_fails_with_advice(postgresql_workspace):
    restore_fixture(postgresql_workspace, FIXTURE)
    execute_admin_sql(
        f"ALTER DATABASE {postgresql_workspace.ledger.rpartition('/')[2]} SET default_transaction_read_only = on"
    )
    with pytest.raises(CoverageError, match=r"(?s)must be migrated.*read-only.*on the primary"):
        postgresql_workspace.query_ledger("assessments")


@pytest.mark.services
def test_read_only_role_cannot_migrate_and_keeps_its_grants(postgresql_workspace):
    workspace, role = postgresql_workspace, f"reader_{uuid.uuid4().hex}"
    released = restore_fixture(workspace, FIXTURE)
    execute_unmigrated(
        workspace,
        f"CREATE ROLE {role}",
        "CREATE VIEW report AS SELECT id, missing FROM current_assessments",
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}",
        f"ALTER ROLE {role} LOGIN",
    )
    reader = Workspace(workspace.directory)
    reader.ledger = f"{workspace.ledger}?user={role}"
    report = execute_unmigrated(reader, "SELECT * FROM report ORDER BY id")
    with pytest.raises(CoverageError, match=r"(?s)must be migrated.*permission denied.*role that owns its tables"):
        reader.query_ledger("assessments")
    workspace.query_ledger("assessments")
    assert execute_unmigrated(reader, "SELECT * FROM report ORDER BY id") == report
    assert execute_unmigrated(reader, "SELECT count(known_by_deadline) FROM assessments") == [(0,)]
    assert_verified(reader, released["heads"])


@pytest.mark.services
def test_migration_times_out_on_table_lock(postgresql_workspace, monkeypatch):
    monkeypatch.setattr(postgres, "_LOCK_TIMEOUT", "50ms")
    restore_fixture(postgresql_workspace, FIXTURE)
    with closing(psycopg.connect(postgresql_workspace.ledger)) as connection:
        connection.execute("SELECT count(*) FROM assessments")
        with pytest.raises(CoverageError, match=r"must be migrated.*lock timeout"):
            postgresql_workspace.query_ledger("assessments")
    assert_verified(postgresql_workspace)


@pytest.mark.services
def test_an_earlier_worker_that_reconnects_cannot_commit(postgresql_workspace):
    restore_fixture(postgresql_workspace, FIXTURE)
    postgresql_workspace.query_ledger("assessments")
    earlier_link = """INSERT INTO links SELECT history, 99, "after", "until", content, hash FROM links LIMIT 1"""
    with pytest.raises(psycopg.errors.CheckViolation, match="migrated"):
        execute_unmigrated(postgresql_workspace, earlier_link)
