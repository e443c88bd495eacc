"""A history continues under changed rules, and `verify` checks both sides of the change."""

import json

import pytest
from polars import col, lit

from coverage_engine import Selection, prune, verify
from coverage_engine.core.contracts.cadence.contract import CadenceContract
from tests.fixtures.format1.scenarios import UPGRADE_SECOND, format_time
from tests.helpers.audit import get_verification_errors, tamper_with_table
from tests.helpers.format1 import assert_verified, build_disable_trigger_sql, execute_unmigrated, restore_fixture
from tests.helpers.workspace import ORIGIN, Workspace, parse_time_offset

MIGRATION_TICK = int(ORIGIN.timestamp() + UPGRADE_SECOND) * 1_000_000
NEXT_TICK = format_time(UPGRADE_SECOND + 1)


def continue_history(workspace, *stops, **options):
    """Replay up to each of the seconds `stops`, with a restart after each, and then until all scopes are stable."""
    inputs = [workspace.directory / "before.jsonl", workspace.directory / "after.jsonl"]
    for second in (*stops, 7200):
        workspace.run_replay(*inputs, until=format_time(second), **options)


def read_scope(workspace, group, window_second):
    return workspace.query_ledger("assessments", Selection(group=group, window=format_time(window_second)))


def test_links_record_rules_version_and_verify_reports_both_ranges(workspace):
    released = restore_fixture(workspace, "cadence-learned")
    ((earlier_count,),) = execute_unmigrated(workspace, "SELECT count(*) FROM links")
    continue_history(workspace)
    contents = execute_unmigrated(workspace, 'SELECT content FROM links ORDER BY "number"')
    versions = [json.loads(content).get("rules_version") for (content,) in contents]
    assert versions == [None] * earlier_count + [2] * (len(contents) - earlier_count)

    later_count = len(workspace.query_ledger("assessments")) - len(released["assessments"])
    printed = workspace.run_cli("verify").stdout
    assert f"hash chain alone: {earlier_count} links that earlier rules wrote, up to 2026-03-11 08:55:00 UTC" in printed
    assert f"Recomputed from the evidence since then: {later_count} revisions" in printed
    (history,) = json.loads(workspace.run_cli("verify", "--json").stdout)["histories"]
    assert history["chain_only_links"] == earlier_count
    assert history["migrated_at"] == format_time(UPGRADE_SECOND)


@pytest.mark.long(except_cases=[0, 3])
@pytest.mark.parametrize(
    ("table", "change", "expected_error"),
    [
        ("revisions", 'observed = observed + 1 WHERE "row" = 1', "rows of `revisions` were edited"),
        ("steps", "cursors = '[]'", "rows of `steps` were edited"),
        ("links", """content = content || ' ' WHERE "number" = 2""", "Link 2 does not have the hash"),
        (None, "histories SET accepted = accepted + 1", "count of records"),
        (None, "scope_counts SET missing = missing + 1", "The count of scopes"),
        (None, "open_tallies SET observed = observed - 1", "The count of scopes"),
        (None, "finding_totals SET findings = findings + 1", "The count of findings"),
    ],
)
def test_verify_detects_tampering_before_migration(workspace_per_database, table, change, expected_error):
    restore_fixture(workspace_per_database, "cadence-learned")
    disable_trigger_sql = [build_disable_trigger_sql(workspace_per_database, table)] if table else []
    execute_unmigrated(
        workspace_per_database, *disable_trigger_sql, f"UPDATE {table} SET {change}" if table else f"UPDATE {change}"
    )
    assert expected_error in "\n".join(get_verification_errors(workspace_per_database))


@pytest.mark.long(except_cases=[0, 4])
@pytest.mark.parametrize(
    ("table", "statement", "expected_error"),
    [
        ("revisions", f"UPDATE revisions SET observed = 9 WHERE known_at <= {MIGRATION_TICK}", "were edited"),
        ("revisions", f"UPDATE revisions SET observed = 9 WHERE known_at > {MIGRATION_TICK}", "the evidence gives"),
        ("baselines", "DELETE FROM baselines WHERE part = 1", "rows of `baselines`"),
        ("baselines", "UPDATE baselines SET clock = clock + 1", "rows of `baselines`"),
        ("links", f'DELETE FROM links WHERE "until" > {MIGRATION_TICK} OR "after" = "until"', "migration's link"),
        ("flows", "UPDATE flows SET events = events + 1", "The flow"),
        ("open_tallies", "UPDATE open_tallies SET events = events + 1", "The running tally"),
    ],
)
def test_verify_detects_tampering_after_migration(workspace_per_database, table, statement, expected_error):
    restore_fixture(workspace_per_database, "cadence-learned")
    workspace_per_database.run_replay(workspace_per_database.directory / "before.jsonl", until=format_time(3700))
    tamper_with_table(workspace_per_database, table, statement)
    assert expected_error in "\n".join(get_verification_errors(workspace_per_database))


def test_unstable_scope_is_corrected_when_new_rules_change_its_result(workspace_per_database):
    released = restore_fixture(workspace_per_database, "backfill-before-start")
    continue_history(workspace_per_database)
    preliminary, corrected, stable = read_scope(workspace_per_database, "a", 600)
    assert preliminary["verdict"] == "complete"
    assert corrected["known_at"] == NEXT_TICK
    assert corrected["verdict"] == stable["verdict"] == "unknown"
    assert corrected["statement"].startswith("Corrected by an engine upgrade: ")
    assert [corrected["revision"], stable["revision"], stable["corrections"]] == [2, 3, 1]
    assert_verified(workspace_per_database, released["heads"])


def test_changed_source_gap_rule_continues_revision_numbers(workspace, monkeypatch):
    """Rules version 1 made each scope that overlaps a gap unknown, even a complete one."""
    released = restore_fixture(workspace, "kafka-gap")
    monkeypatch.setenv("FIXTURE_TOPIC", "unread")
    monkeypatch.setenv("FIXTURE_BROKERS", "unread")
    workspace.run_replay(workspace.directory / "after.jsonl", until=format_time(7200))
    rows = read_scope(workspace, "a", 2400)
    assert [(row["revision"], row["verdict"]) for row in rows] == [(1, "unknown"), (2, "complete"), (3, "complete")]
    assert rows[1]["known_at"] == NEXT_TICK
    assert rows[1]["statement"].startswith("Corrected by an engine upgrade: ")
    stable_verdicts = [row["verdict"] for row in read_scope(workspace, "a", 1800)]
    assert stable_verdicts == ["unknown", "unknown"], "a stable scope must not be reevaluated"
    assert_verified(workspace, released["heads"])


@pytest.mark.long
@pytest.mark.parametrize(("shift", "stable_second"), [(1200, 5100), (-1200, UPGRADE_SECOND + 1)])
def test_timer_of_moved_deadline_survives_restarts(workspace, monkeypatch, shift, stable_second):
    """A patched rule moves the deadline of a scope that has a result, and would have been stable at second 3,900."""
    compute_versions = CadenceContract.compute_scope_versions

    def compute_shifted_versions(*arguments):
        return compute_versions(*arguments).with_columns(col("deadline") + shift * 1_000_000)

    monkeypatch.setattr(CadenceContract, "compute_scope_versions", compute_shifted_versions)
    monkeypatch.setattr(CadenceContract, "may_have_stored_entries", lambda *_: lit(True))
    restore_fixture(workspace, "cadence-declared")
    for second in (3310, 4600, 5200):
        workspace.run_replay(workspace.directory / "before.jsonl", until=format_time(second))
    rows = read_scope(workspace, "a", 2400)
    assert [row["revision"] for row in rows] == list(range(1, len(rows) + 1))
    assert [parse_time_offset(row["known_at"]) for row in rows if row["status"] == "stable"] == [stable_second]
    assert_verified(workspace)


def test_stable_scope_is_reevaluated_only_on_new_event(workspace):
    restore_fixture(workspace, "backfill-before-start")
    continue_history(workspace)
    _, stable, corrected = read_scope(workspace, "a", 0)
    assert stable["verdict"] == "complete"
    assert parse_time_offset(corrected["known_at"]) == 3500
    assert corrected["after_stable"]
    assert corrected["verdict"] == "unknown"


@pytest.mark.long
@pytest.mark.parametrize("name", ["backfill-before-start", "sequence-long-outage", "lifecycle-recurring-subject"])
def test_migrated_history_is_independent_of_restarts_shards_and_pruning(workspace, tmp_path_factory, name):
    released, restarted = restore_fixture(workspace, name), Workspace(tmp_path_factory.mktemp("restarted"))
    restore_fixture(restarted, name)
    continue_history(workspace)
    continue_history(restarted, 3301, 3700, workers=2)
    assert restarted.query_ledger("assessments") == workspace.query_ledger("assessments")
    assert restarted.query_ledger("scope_counts") == workspace.query_ledger("scope_counts")
    assert_verified(restarted, released["heads"])
    prune(format_time(3600), workspace.ledger)
    assert verify(workspace.ledger).histories[0].is_pruned
    assert assert_verified(workspace, released["heads"]).revisions > 0
