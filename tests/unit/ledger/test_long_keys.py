"""Keys at the documented limits are stored, though they exceed a PostgreSQL B-tree entry."""

import random
import string
import uuid
from contextlib import closing

import polars as pl
import pytest

from coverage_engine import CoverageError, Selection, prune, waive
from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.fixtures.format1.scenarios import build_event, format_time
from tests.helpers.audit import fetch_rows
from tests.helpers.format1 import assert_verified, execute_unmigrated, restore_fixture
from tests.helpers.services import create_database
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import Workspace, format_time_offset, make_event

pytestmark = pytest.mark.services

RANDOM = random.Random(0)  # random text, since PostgreSQL compresses an index entry
SUBJECT, TENANT, ENVIRONMENT, SESSION = ("".join(RANDOM.choices(string.ascii_letters, k=1000)) for _ in range(4))
SOURCE, TYPE = ("".join(chr(RANDOM.randrange(0x4E00, 0x9FFF)) for _ in range(450)) for _ in range(2))
LONG_FIELDS = {"tenant": TENANT, "environment": ENVIRONMENT, "source": SOURCE, "type": TYPE, "session": SESSION}
WINDOWS = 'window = "1m"\nallowed_lateness = "1m"'
CONTRACTS = f"""kind = "cadence"\nevery = "20s"\njitter = "2s"\nforget_after = "1m"\n{WINDOWS}
[[contract]]\nid = "numbers"\nkind = "sequence"\n{WINDOWS}
[[contract]]\nid = "runs"\nkind = "lifecycle"\nstarts = "{TYPE}"\noutcomes = {{ done = "Done" }}
within = "5s"\n{WINDOWS}
[[contract]]\nid = "batches"\nkind = "population"\ndeclared_by = "Declared"\ngroup_by = "session"
allowed_lateness = "1m"
"""
FRESHNESS_RULE = f'[[freshness]]\nsource = "{SOURCE}"\ntype = "{TYPE}"\nmax_age = "30s"\ntenants = ["{TENANT}"]\n'


def build_events():
    """Returns events with long and short keys. Each subject's second event arrives after its window is stable."""
    declaration = {"type": "Declared", "deadline": format_time_offset(30), "subjects": [SUBJECT, "absent"]}
    events = [make_event("declaration", "batch", 0, sequence=0, **LONG_FIELDS | declaration)]
    for number in range(8):
        times = (20 * number + 5, 200 if number == 1 else None)
        events.append(make_event(f"long-{number}", SUBJECT, *times, sequence=number, **LONG_FIELDS))
        events.append(make_event(f"short-{number}", "short", *times, sequence=number, session="s"))
    return events


def write_history(workspace):
    """Replays the events with a waiver, and returns the sorted types of the webhook messages."""
    webhook_server = WebhookServer().start()
    workspace.write_policy(
        CONTRACTS, FRESHNESS_RULE + webhook_server.format_policy_table('on = ["incomplete", "stale_flow", "finding"]')
    )
    for second in (50, 130, 210):
        workspace.run_replay(build_events(), until=format_time_offset(second), announce=True)
    waive(workspace.ledger, subjects=["absent"], contract="batches", reason="sold", author="operator")
    workspace.run_replay(build_events(), final=True, announce=True)
    webhook_server.close()
    return sorted(body["type"] for body in webhook_server.get_bodies())


def list_overflow_tables(workspace):
    return {name for (name,) in fetch_rows(workspace, "SELECT inhparent::regclass::text FROM pg_inherits")}


def test_long_keys_give_same_results_on_postgresql_and_sqlite(workspace, tmp_path_factory):
    server = Workspace(tmp_path_factory.mktemp("server"))
    server.ledger = create_database()
    assert write_history(server) == write_history(workspace)
    for method in ("assessments", "open_scopes", "scope_counts", "missing"):
        assert server.query_ledger(method) == workspace.query_ledger(method), method
    selection = Selection(
        contract="c", tenant=TENANT, environment=ENVIRONMENT, group=SUBJECT, window=format_time_offset(0)
    )
    assert server.get_assessment_fields("revision", "observed", selection=selection) == [(1, 2), (2, 2), (3, 3)]
    assert list_overflow_tables(server) >= {
        "revisions",
        "open_tallies",
        "alert_scopes",
        "memories",
        "flows",
        "flow_rows",
    }
    assert_verified(server)
    assert prune(format_time_offset(150), server.ledger)[0].is_done
    assert_verified(server)
    with closing(connect_to_ledger(server.ledger)) as database, pytest.raises(CoverageError, match="append-only"):
        database.execute("DELETE FROM revisions_overflow")


def test_non_owner_role_stores_long_keys_in_migrated_ledger(workspace):
    workspace.ledger = create_database()
    released = restore_fixture(workspace, "cadence-learned")
    role = f"writer_{uuid.uuid4().hex}"
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    execute_unmigrated(workspace, f"CREATE ROLE {role} LOGIN", grant)
    workspace.query_ledger("assessments")
    workspace.ledger += f"?user={role}"
    workspace.run_replay(workspace.directory / "before.jsonl", until=format_time(3310))
    assert list_overflow_tables(workspace) == set()
    workspace.run_replay(
        [build_event(SUBJECT, second) | LONG_FIELDS for second in (3400, 3500)], until=format_time(3700)
    )
    assert workspace.get_assessment_fields("observed", selection=Selection(group=SUBJECT)) == [(2,)]
    assert_verified(workspace, released["heads"])


def test_upsert_of_long_key_replaces_row_in_parent_or_overflow_table():
    """Format 1 stored a long key in the table itself if it could be compressed."""
    sources = ["a" * 4000, SUBJECT + TENANT + ENVIRONMENT, "short"]
    with closing(connect_to_ledger(create_database(), create=True)) as database:
        database.execute("INSERT INTO cursors VALUES (1, ?, 'first')", (sources[0],))
        for state in ("second", "third"):
            cursors = pl.DataFrame({"history": 1, "source": sources, "state": state})
            database.insert_rows("cursors", cursors, upsert_key=("history", "source"))
        assert sorted(database.fetch_all("SELECT source, state FROM cursors")) == [
            (name, "third") for name in sorted(sources)
        ]
