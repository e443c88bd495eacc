"""The contract tests of `Database`, for SQLite and, with the mark `services`, for PostgreSQL."""

from contextlib import closing

import pytest

from coverage_engine import CoverageError, Replay, Selection, UsageError, load_policy
from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.helpers.services import create_database, execute_admin_sql
from tests.helpers.transcripts import assert_matches_transcript, load_transcript, replay_example
from tests.helpers.workspace import CONFIG, format_time_offset, make_event

CADENCE_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
RECORDS = [make_event(f"e{n}", "a", 20 * n + 1) for n in range(9)]


@pytest.fixture
def workspace(workspace_per_database):
    return workspace_per_database


def execute_sql(workspace, sql):
    """Returns the rows of a SELECT, or the changed row count of another statement."""
    with closing(connect_to_ledger(workspace.ledger)) as database:
        return database.fetch_all(sql) if sql.startswith("SELECT") else database.execute(sql)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("name", ["nordic", "devices"])
def test_a_history_is_stored_read_back_and_continued(workspace, name):
    replay_example(workspace, name, until="2026-03-11T08:20:00Z", step_bytes=20_000)
    replay_example(workspace, name, final=True, step_bytes=20_000)
    assert_matches_transcript(workspace.query_ledger("assessments"), load_transcript(name))
    assert workspace.query_ledger("open_scopes") == []
    assert workspace.run_replay(CONFIG / name / "events.jsonl", final=True).read == 0


def test_evidence_queries_and_sql_views_return_expected_rows(workspace):
    replay_example(workspace, "nordic", final=True)
    assert len(workspace.query_ledger("missing", Selection(revision=1))) == 5
    assert [row["id"] for row in workspace.query_ledger("explain", "doc-138")] == ["gen-138", "rcpt-138"]
    assert execute_sql(workspace, "SELECT revision, verdict, missing FROM current_assessments") == [(5, "complete", 0)]
    stable_revision_sql = "SELECT revision FROM assessments WHERE known_at = '2026-03-11T08:30:00Z' AND is_stable"
    assert execute_sql(workspace, stable_revision_sql) == [(3,)]
    assert execute_sql(workspace, "SELECT outcomes ->> 'rejected' FROM current_assessments")[0][0] in (1, "1")
    assert [(row["kind"], row["count"]) for row in workspace.query_ledger("finding_counts")] == [("after_stable", 3)]


def test_special_characters_round_trip_in_results_and_keyed_state(workspace):
    subjects = ['a,"b"', "\\N", "NULL", "é\né", "?%s$1", "\\."]
    workspace.write_policy(CADENCE_CONTRACT).run_replay(
        [*(make_event(subject, subject, 1) for subject in subjects), make_event("nul", "a\x00", 1), "{\x00"],
        until=format_time_offset(30),
    )
    assert [row["group"] for row in workspace.query_ledger("open_scopes")] == sorted(subjects)
    workspace.run_replay(workspace.write_file("more.jsonl", [make_event("later", "\\N", 130)]))
    assert len(workspace.get_assessment_fields("id", current=True)) == 2 * len(subjects)
    assert workspace.query_ledger("refused")[0]["content"] == "{\x00"


def test_second_writer_is_locked_out_and_stale_writer_is_fenced(workspace):
    policy, events = (
        load_policy(workspace.write_policy(CADENCE_CONTRACT).policy),
        workspace.write_file("events.jsonl", RECORDS),
    )
    workspace.run_replay(events, until=format_time_offset(10))

    def simulate_second_writer(phase, done, total):
        with pytest.raises(UsageError, match="Another process is writing the history test v1"):
            workspace.run_replay(events)
        execute_sql(workspace, "UPDATE histories SET clock = clock + 1000000")

    with pytest.raises(CoverageError, match="Another writer has moved"):
        Replay(policy, [events], ledger=workspace.ledger, progress=simulate_second_writer).run()
    assert workspace.get_assessment_fields("id") == []


@pytest.mark.parametrize(
    "statement", ["UPDATE revisions SET observed = 9", "DELETE FROM revisions", "DELETE FROM steps"]
)
def test_append_only_tables_reject_update_and_delete(workspace, statement):
    workspace.write_policy(CADENCE_CONTRACT).run_replay(RECORDS)
    with pytest.raises(CoverageError, match="append-only"):
        execute_sql(workspace, statement)


def test_newer_format_is_rejected(workspace):
    workspace.write_policy(CADENCE_CONTRACT).run_replay(RECORDS)
    execute_sql(workspace, "UPDATE ledger_format SET version = 3")
    with pytest.raises(UsageError, match="has ledger format 3"):
        workspace.run_replay(RECORDS)


@pytest.mark.services
def test_replay_into_read_only_postgresql_fails_with_cause():
    url, policy = create_database(), load_policy(CONFIG / "nordic" / "policy.toml")
    Replay(policy, [CONFIG / "nordic" / "events.jsonl"], ledger=url, until="2026-03-11T08:20:00Z").run()
    execute_admin_sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    with pytest.raises(CoverageError, match="read-only"):
        Replay(policy, [CONFIG / "nordic" / "events.jsonl"], ledger=url, final=True).run()
