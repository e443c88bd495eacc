"""Checkpointing and truncation of a SQLite ledger's write-ahead log, and the readers that can block them."""

import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import polars as pl
import pytest

from coverage_engine import CoverageError, Ledger, Worker, load_policy
from coverage_engine.ledger.db import base as database_module
from coverage_engine.ledger.db import sqlite, sqlite_wal
from coverage_engine.ledger.db.base import UnavailableError
from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.helpers.api_client import ApiClient
from tests.helpers.services import get_workers, wait_until
from tests.helpers.workspace import format_time_offset, make_event

CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
RECORDS = [make_event(f"{device}-{n}", f"d{device}", 20 * n) for n in range(30) for device in range(10)]
MAX_WAL_BYTES = 1 << 17


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(sqlite_wal, "MAX_WAL_BYTES", MAX_WAL_BYTES)
    monkeypatch.setattr(sqlite_wal, "BLOCKED_WARNING_SECONDS", 0)
    monkeypatch.setattr(database_module, "ROWS_PER_BATCH", 5)


@pytest.fixture
def writer(workspace):
    with closing(connect_to_ledger(workspace.ledger, create=True)) as database:
        database.execute("CREATE TABLE filler (content BLOB)")
        yield database


def write_filler(database, commit_count=30):
    """Grows the WAL by `commit_count` commits of 20 kB each."""
    for _ in range(commit_count):
        database.execute("INSERT INTO filler VALUES (randomblob(20000))")


def reset_wal(database):
    """Commits twice: the first commit checkpoints the WAL, and the second truncates it."""
    for _ in range(2):
        database.execute("UPDATE ledger_format SET rowid = rowid + 1")


def open_read_transaction(path):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute("BEGIN")
    connection.execute("SELECT * FROM histories").fetchall()
    return closing(connection)


def test_wal_is_truncated_after_external_read_transaction_ends(workspace, writer):
    with open_read_transaction(workspace.ledger):
        write_filler(writer)
        assert writer.get_wal_size() > 5 * MAX_WAL_BYTES
        assert "has blocked checkpoints" in writer.describe_blocking_reader()
    reset_wal(writer)
    assert writer.get_wal_size() <= MAX_WAL_BYTES
    assert writer.describe_blocking_reader() is None


def test_a_paused_export_holds_no_transaction_and_stays_consistent(workspace_per_database):
    workspace = workspace_per_database.write_policy(CONTRACT)
    workspace.run_replay(RECORDS[:200], until=format_time_offset(400))
    with Ledger(workspace.ledger) as reader:
        expected = reader.assessments()
        batches = reader.iter_assessments()
        first_batch = next(batches)
        assert expected.height > 10 * first_batch.height, "some frames must be spilled"
        assert not reader.database.is_in_transaction()
        workspace.run_replay(
            workspace.write_file("late.jsonl", [make_event("late", "d0", 1, 401), *RECORDS[200:]]), final=True
        )
        assert reader.assessments().height > expected.height
        assert pl.concat([first_batch, *batches]).equals(expected)


def test_a_paused_export_does_not_block_checkpoints(workspace, writer):
    workspace.write_policy(CONTRACT).run_replay(RECORDS)
    with Ledger(workspace.ledger) as reader:
        batches = reader.iter_assessments()
        next(batches)

        def get_wal_size_after_reset():
            reset_wal(writer)
            return writer.get_wal_size()

        write_filler(writer)
        assert wait_until(get_wal_size_after_reset, lambda size: size <= MAX_WAL_BYTES)


def test_reading_unfinished_result_after_close_raises(workspace):
    infinite_query = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT x FROM n"
    with closing(connect_to_ledger(workspace.ledger, create=True)) as database:
        frames = database.iter_frames(infinite_query, (), {"x": pl.Int64})
    with pytest.raises(CoverageError, match="closed before the result was read"):
        list(frames)


def test_checkpoints_run_only_under_the_write_lock(workspace, writer):
    """The lock excludes the concurrent reset which SQLite's WAL-reset bug needs."""
    lock_attempts = []

    def try_write_lock(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(workspace.ledger, 0, isolation_level=None)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    lock_attempts.append("acquired")
                except sqlite3.OperationalError as error:
                    lock_attempts.append(error.sqlite_errorname)

    writer._connection.set_trace_callback(try_write_lock)
    write_filler(writer)
    assert set(lock_attempts) == {"SQLITE_BUSY"}
    assert writer.fetch_all("PRAGMA wal_autocheckpoint") == [(0,)]


def test_closing_second_sqlite3_connection_in_process_loses_no_commit(workspace):
    program = """
import os, sqlite3, sys
from coverage_engine.ledger.db.connect import connect_to_ledger
database = connect_to_ledger(sys.argv[1], create=True)
own_connection = sqlite3.connect(sys.argv[1])
own_connection.execute("SELECT * FROM current_assessments").fetchall()
own_connection.close()
database.execute("INSERT INTO cursors VALUES (1, 'source', '{}')")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program, workspace.ledger], check=True)
    with closing(connect_to_ledger(workspace.ledger)) as database:
        assert database.fetch_all("SELECT source FROM cursors") == [("source",)]


def test_status_and_metrics_show_a_blocking_reader(workspace, writer):
    log = workspace.write_policy(CONTRACT).write_file("app.jsonl", "")
    worker = Worker(load_policy(workspace.policy), [log], ledger=workspace.ledger)
    with open_read_transaction(workspace.ledger), ThreadPoolExecutor(1) as pool:
        write_filler(writer)
        worker_future = pool.submit(worker.run)
        try:
            wait_until(lambda: get_workers(workspace), lambda workers: "has blocked checkpoints" in json.dumps(workers))
            metrics = ApiClient(workspace).client.get("/metrics").text.splitlines()
        finally:
            worker.stop()
        worker_future.result()
    (wal_size,) = (float(line.split()[1]) for line in metrics if line.startswith("coverage_ledger_wal_bytes"))
    assert wal_size > 5 * MAX_WAL_BYTES


def test_errors_are_classified_by_result_code(workspace, monkeypatch):
    monkeypatch.setattr(sqlite, "_BUSY_TIMEOUT_SECONDS", 0)
    with (
        closing(connect_to_ledger(workspace.ledger, create=True)) as first,
        closing(connect_to_ledger(workspace.ledger)) as second,
    ):
        with first.open_transaction(), pytest.raises(UnavailableError) as busy:
            second.execute("DELETE FROM cursors")
        with pytest.raises(CoverageError) as violation:
            second.execute("INSERT INTO ledger_format VALUES (NULL)")
    assert busy.value.kind == "transient"
    assert busy.value.code == "SQLITE_BUSY"
    assert violation.value.kind == "permanent"
    assert violation.value.code == "SQLITE_CONSTRAINT_NOTNULL"
