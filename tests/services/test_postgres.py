"""PostgreSQL as it is deployed: behind PgBouncer, in a shared database, with limited roles, and with errors."""

import json
import random
import re
import time
import uuid
from contextlib import closing

import psycopg
import pytest

from coverage_engine import CoverageError, Ledger, UsageError, prune, verify, waive
from coverage_engine.ledger.db.base import UnavailableError
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.ledger.history import try_lock_history
from scripts import services
from tests.helpers.api_client import ApiClient, replay_nordic
from tests.helpers.services import (
    CREATED_DATABASES,
    WorkerProcess,
    create_database,
    execute_admin_sql,
    format_epoch,
    get_history,
    get_workers,
    wait_for_clock,
    wait_until,
)
from tests.helpers.workspace import CONFIG, ROOT, Workspace, format_time_offset, make_event

pytestmark = pytest.mark.services

CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
LIVE_CONTRACT = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "0s"'
SUBJECTS = ["日本語", "é", 'a,"b"', "\\", "NULL", "{x}"]
RECORDS = [make_event(f"{subject}-{n}", subject, 20 * n) for n in range(14) for subject in SUBJECTS]


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True, client_encoding="UTF8") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def get_pooled_url(url):
    return url.replace(services.POSTGRES, services.PGBOUNCER)


def create_encoded_database(encoding):
    name = f"test_{uuid.uuid4().hex}"
    execute_admin_sql(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    CREATED_DATABASES.append(name)
    return f"{services.POSTGRES}/{name}"


def replay_in_two_runs(workspace):
    events = workspace.write_policy(CONTRACT).write_file("events.jsonl", RECORDS)
    workspace.run_replay(events, until=format_time_offset(130), step_bytes=6_000)
    workspace.run_replay(events, final=True, step_bytes=6_000)
    return workspace.query_ledger("assessments")


def append_live_record(path):
    with path.open("a") as file:
        file.write(json.dumps({"id": uuid.uuid4().hex, "subject": "a", "occurredAt": format_epoch(time.time())}) + "\n")


def wait_for_worker_state(workspace, state):
    (worker,) = wait_until(
        lambda: get_workers(workspace), lambda workers: [worker["state"] for worker in workers] == [state]
    )
    return worker


@pytest.fixture(scope="module")
def expected_assessments(tmp_path_factory):
    return replay_in_two_runs(Workspace(tmp_path_factory.mktemp("sqlite")))


def test_pgbouncer_gives_the_same_history_and_keeps_no_session_state(workspace, expected_assessments):
    pooled_url = get_pooled_url(create_database())
    workspace.ledger = f"{pooled_url}?schema=coverage"
    assert replay_in_two_runs(workspace) == expected_assessments
    assert verify(workspace.ledger).passed
    assert ApiClient(workspace).get("assessments")["items"]
    session_state = """
        SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
        UNION ALL SELECT name FROM pg_prepared_statements
        UNION ALL SELECT name FROM pg_cursors WHERE is_holdable
        UNION ALL SELECT relname FROM pg_class WHERE relpersistence = 't'
        UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""
    for _ in range(10):  # so that worker of the pool's server connections is checked
        assert execute_sql(pooled_url, session_state) == []


def test_writer_lock_through_pgbouncer_is_exclusive_and_released_on_sigkill(workspace):
    workspace.ledger = get_pooled_url(create_database())
    log = workspace.write_policy(LIVE_CONTRACT, settings='settle = "0s"').write_file("app.jsonl", "")
    append_live_record(log)
    with WorkerProcess(workspace, log):
        wait_for_clock(workspace, time.time() + 3)
        for _ in range(10):
            with pytest.raises(UsageError, match="Another process is writing the history"):
                workspace.run_replay(log)
    append_live_record(log)
    with WorkerProcess(workspace, log) as restarted:
        wait_until(lambda: get_history(workspace).record_count == 2)
        exit_status, _ = restarted.stop()
        assert exit_status == 0
    assert verify(workspace.ledger).passed


def test_writer_lock_does_not_block_vacuum_and_survives_idle_timeout():
    url = create_database()
    with closing(connect_to_ledger(url, create=True)) as holder:
        execute_admin_sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET idle_in_transaction_session_timeout = '100ms'")
        assert try_lock_history(holder, "test v1")
        execute_sql(url, "SELECT pg_sleep(0.3)")
        horizons = """SELECT backend_xid, backend_xmin FROM pg_stat_activity JOIN pg_locks USING (pid)
            WHERE locktype = 'advisory' AND datname = current_database()"""
        assert execute_sql(url, horizons) == [(None, None)]


def test_a_lost_lock_is_reacquired_before_the_next_transaction():
    url = create_database()
    terminate_holder = """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE locktype = 'advisory' AND datname = current_database()"""
    with closing(connect_to_ledger(url, create=True)) as first:
        assert try_lock_history(first, "test v1")
        execute_sql(url, terminate_holder)
        with closing(connect_to_ledger(url)) as second:
            assert try_lock_history(second, "test v1")
            with pytest.raises(UnavailableError, match="held by another session"), first.open_transaction():
                pass
        with first.open_transaction(), closing(connect_to_ledger(url)) as third:
            assert not try_lock_history(third, "test v1")


def test_an_oversized_index_row_is_a_permanent_error():
    with closing(connect_to_ledger(create_database(), create=True)) as database:
        database.execute("CREATE TABLE long_keys (name TEXT PRIMARY KEY)")
        with pytest.raises(CoverageError, match="index row size") as raised:
            database.execute("INSERT INTO long_keys VALUES (?)", (random.Random(1).randbytes(2_000).hex(),))
    assert raised.value.kind == "permanent"
    assert raised.value.code == "54000"


def test_status_and_metrics_show_transient_and_permanent_errors(workspace):
    workspace.ledger = create_database()
    log = workspace.write_policy(LIVE_CONTRACT, settings='settle = "0s"').write_file("app.jsonl", "")
    append_live_record(log)

    def inject_commit_error(sqlstate):
        body = f"RAISE 'injected' USING ERRCODE = '{sqlstate}';" if sqlstate else ""
        function = f"fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} RETURN NULL; END $$"
        execute_sql(workspace.ledger, f"CREATE OR REPLACE FUNCTION {function}")

    def get_error_kinds():
        metrics = ApiClient(workspace).client.get("/metrics").text
        return re.findall(r'^coverage_worker_ledger_error\{kind="(\w+)".* 1\.0$', metrics, re.MULTILINE)

    with WorkerProcess(workspace, log) as process:
        wait_for_worker_state(workspace, "running")
        inject_commit_error("53100")
        execute_sql(workspace.ledger, "CREATE TRIGGER fail BEFORE UPDATE ON histories EXECUTE FUNCTION fail()")
        assert wait_for_worker_state(workspace, "retrying")["ledger_error"] == {"kind": "transient", "code": "53100"}
        assert get_error_kinds() == ["transient"]
        inject_commit_error(None)
        assert wait_for_worker_state(workspace, "running")["ledger_error"] is None
        inject_commit_error("54000")
        assert process.process.wait(60) == 3
    assert wait_for_worker_state(workspace, "failed")["ledger_error"] == {"kind": "permanent", "code": "54000"}
    assert get_error_kinds() == ["permanent"]
    status = " ".join(workspace.run_cli("status").stdout.split())
    assert "injected" in status
    assert "error is permanent" in status


def test_heartbeat_failure_is_logged_once(workspace):
    workspace.ledger = create_database()
    log = workspace.write_policy(LIVE_CONTRACT, settings='settle = "0s"').write_file("app.jsonl", "")
    append_live_record(log)
    connect_to_ledger(workspace.ledger, create=True).close()
    execute_sql(workspace.ledger, "ALTER TABLE workers ADD CONSTRAINT injected CHECK (false)")
    with WorkerProcess(workspace, log) as process:
        wait_for_clock(workspace, time.time())
        _, events = process.stop()
    assert events.count("report_failed") == 1
    assert "injected" in process.log.read_text()


def test_metrics_classify_missing_database_as_permanent_error(workspace):
    workspace.ledger = f"{services.POSTGRES}/absent"
    assert 'coverage_ledger_error{kind="permanent"} 1.0' in ApiClient(workspace).client.get("/metrics").text


def test_sql_ascii_stores_any_text(workspace, expected_assessments):
    workspace.ledger = create_encoded_database("SQL_ASCII")
    assert replay_in_two_runs(workspace) == expected_assessments
    assert verify(workspace.ledger).passed
    assert {row["group"] for row in ApiClient(workspace).get_all_items("assessments")} == set(SUBJECTS)


def test_latin1_database_is_rejected_before_table_creation(workspace):
    workspace.ledger = create_encoded_database("LATIN1")
    with pytest.raises(UsageError, match=r"has the encoding LATIN1.*ENCODING 'UTF8'"):
        replay_in_two_runs(workspace)
    assert execute_sql(workspace.ledger, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_schema_parameter_avoids_table_name_conflict(workspace, expected_assessments):
    workspace.ledger = url = create_database()
    execute_sql(url, "CREATE TABLE alerts (foreign_column INTEGER)")
    with pytest.raises(CoverageError, match=r'"alerts" already exists.*schema=NAME'):
        replay_in_two_runs(workspace)
    keywords = psycopg.conninfo.make_conninfo(**psycopg.conninfo.conninfo_to_dict(url))
    workspace.ledger = f"""{keywords} schema='Our "ledger"?'"""
    assert replay_in_two_runs(workspace) == expected_assessments
    assert execute_sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("alerts",)]


def test_reader_discovers_single_ledger_schema_and_rejects_several(workspace):
    url = create_database()
    workspace.ledger = f"{url}?options=-csearch_path%3Dfirst"
    execute_sql(url, "CREATE SCHEMA first")
    workspace.write_policy(CONTRACT).run_replay(RECORDS)
    for location in (url, f"{url}?schema=first"):
        with Ledger(location) as ledger:
            assert len(ledger.histories()) == 1
    for location in (f"{url}?schema=second", f"{url}?options=-csearch_path%3Dpublic"):
        with pytest.raises(UsageError, match="There is no ledger"):
            Ledger(location)
    connect_to_ledger(f"{url}?schema=second", create=True).close()
    with pytest.raises(UsageError, match="ledgers in the schemas first, second"):
        Ledger(url)


@pytest.fixture
def role_urls():
    """Runs the SQL of docs/databases.md with unique role names, and returns a URL for worker role."""
    url, suffix = create_database(), uuid.uuid4().hex[:8]
    blocks = re.findall(r"```\w*\n(CREATE ROLE.*?)```", (ROOT / "docs" / "databases.md").read_text(), re.DOTALL)
    setup, grants = (re.sub(r"\bcoverage_(\w+)", rf"coverage_\1_{suffix}", block) for block in blocks)
    names = {role: f"coverage_{role}_{suffix}" for role in ("owner", "writer", "reader", "grafana")}
    urls = {role: url.replace("coverage@", f"{name}@") for role, name in names.items()}
    execute_sql(url, f"REVOKE TEMPORARY ON DATABASE {url.rpartition('/')[2]} FROM PUBLIC; {setup}")
    connect_to_ledger(f"{urls['owner']}?schema=coverage", create=True).close()
    execute_sql(url, grants)
    yield urls
    for name in names.values():
        execute_sql(url, f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def test_documented_roles_have_exactly_their_required_privileges(workspace, role_urls):
    locations = {role: f"{url}?schema=coverage" for role, url in role_urls.items()}
    workspace.ledger = locations["writer"]
    workspace.write_policy(CONTRACT).run_replay(RECORDS, until=format_time_offset(400))
    with pytest.raises(CoverageError, match="must be owner"):
        prune(format_time_offset(300), ledger=locations["writer"])
    with pytest.raises(CoverageError, match="permission denied"):
        waive(locations["reader"], subjects=["é"], reason="sold", author="me")
    assert waive(workspace.ledger, subjects=["é"], reason="sold", author="me").known_at
    ApiClient(workspace).post("acknowledgements", contract="c", duration="1h", reason="known", author="me")
    workspace.ledger = locations["reader"]
    with pytest.raises(CoverageError, match="permission denied"):
        workspace.run_replay(RECORDS)
    ((grafana_role,),) = execute_sql(role_urls["grafana"], "SELECT current_user")
    execute_sql(role_urls["owner"], f"REVOKE USAGE ON SCHEMA coverage FROM {grafana_role}")
    with pytest.raises(UsageError, match="lacks USAGE on the schema coverage"):
        Ledger(locations["grafana"])
    assert workspace.query_ledger("assessments")
    assert verify(workspace.ledger).passed
    assert ApiClient(workspace).get("assessments")["items"]
    assert prune(format_time_offset(300), ledger=locations["owner"])[0].is_done


def test_grafana_role_can_query_dashboard_relations_in_named_schema(workspace, role_urls):
    workspace.ledger = f"{role_urls['writer']}?schema=coverage"
    replay_nordic(workspace)
    dashboard = (CONFIG / "monitoring" / "grafana.json").read_text()
    relations = set(re.findall(r"\b(?:FROM|JOIN) ([a-z_]+)", dashboard))
    assert {"current_assessments", "histories"} <= relations
    row_counts = {name: execute_sql(role_urls["grafana"], f"SELECT count(*) FROM {name}") for name in relations}
    assert row_counts["current_assessments"] == [(1,)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        execute_sql(role_urls["grafana"], "SELECT * FROM refusals")
