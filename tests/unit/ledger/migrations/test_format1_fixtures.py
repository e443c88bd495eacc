"""Ledgers of format 1 open, verify and continue."""

import json
import lzma
import time

import pytest

from coverage_engine import Policy, Selection, UsageError, load_policy, prune, reassess, waive
from coverage_engine.policy.model import diff_rules
from scripts import services
from tests.fixtures.format1.scenarios import (
    ALL_SCENARIOS,
    SCENARIOS,
    build_numbered_lines,
    format_time,
    produce_lines,
)
from tests.helpers.format1 import FIXTURES, assert_verified, execute_unmigrated, restore_fixture
from tests.helpers.services import KafkaTopic, WorkerProcess, get_history, wait_for_clock, wait_until
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import Workspace

END = format_time(5400)
COUNTS = ("verdict", "expected", "observed", "missing", "waived", "events")
UNSEALED = [name for name in SCENARIOS if name not in ("sealed", "pruned")]


def select_fields(rows, released_rows):
    """Returns `rows` without the fields that `released_rows` do not have."""
    return [{name: row[name] for name in released_rows[0]} for row in rows] if released_rows else rows


def get_current_counts(workspace, version=1):
    """Returns the `COUNTS` of each scope's latest revision, by group and window."""
    rows = workspace.query_ledger("assessments", Selection(version=version))
    return {(row["group"], row["window_start"]): [row[name] for name in COUNTS] for row in rows}


def list_inputs(workspace):
    return [workspace.directory / "before.jsonl", workspace.directory / "after.jsonl"]


def waive_subject(workspace, subject):
    return waive(workspace.ledger, subjects=[subject], reason="maintenance", author="operator")


def assert_evidence_matches_release(workspace, released):
    """Asserts that `missing` and `explain` match the release for its first and last incomplete revision."""
    incomplete = [row for row in released["assessments"] if row["missing"]]
    for revision in (incomplete[0], incomplete[-1]):
        selection, expected = Selection.from_assessment_id(revision["id"]), released["missing"][revision["id"]]
        assert select_fields(workspace.query_ledger("missing", selection), expected) == expected
        effects = [row["effect"] for row in workspace.query_ledger("explain", None, selection)]
        assert effects.count("counted") == (0 if expected[0]["pruned"] else revision["events"])


@pytest.mark.long(except_cases=[0, 2])
@pytest.mark.parametrize("name", ALL_SCENARIOS)
def test_a_fixture_exports_the_same_rows_and_verifies(workspace_per_database, name):
    released = restore_fixture(workspace_per_database, name)
    for export in ("assessments", "findings", "open_scopes", "refused"):
        assert select_fields(workspace_per_database.query_ledger(export), released[export]) == released[export], export
    verified = assert_verified(workspace_per_database, released["heads"])
    assert verified.chain_only_links == verified.links - 1
    assert verified.revisions == 0


@pytest.mark.long
@pytest.mark.parametrize("name", UNSEALED)
def test_continued_fixture_has_same_counts_as_reassessment(workspace_per_database, name):
    workspace, released = workspace_per_database, restore_fixture(workspace_per_database, name)
    replayed = workspace.run_replay(*list_inputs(workspace), until=END, workers=2)
    assert replayed.read == len(list_inputs(workspace)[1].read_text().splitlines()) - replayed.unread
    assert waive_subject(workspace, SCENARIOS[name].waived_subjects[1]).corrections > 0
    workspace.run_replay(*list_inputs(workspace), final=True)
    later_count = len(workspace.query_ledger("assessments")) - len(released["assessments"])
    assert assert_verified(workspace, released["heads"]).revisions == later_count
    assert all(row["is_stable"] for row in workspace.query_ledger("assessments", current=True))
    assert_evidence_matches_release(workspace, released)

    workspace.write_file("policy.toml", workspace.policy.read_text().replace("version = 1", "version = 2"))
    reassess(load_policy(workspace.policy), workspace.ledger)
    assert get_current_counts(workspace) == get_current_counts(workspace, version=2)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("name", ["population-batch", "sequence", "lifecycle", "pruned"])
def test_continued_fixture_verifies_after_pruning(workspace_per_database, name):
    workspace, released = workspace_per_database, restore_fixture(workspace_per_database, name)
    workspace.run_replay(*list_inputs(workspace), until=format_time(4000))
    assert_evidence_matches_release(workspace, released)
    (pruning,) = prune(format_time(3600), workspace.ledger)
    assert pruning.records > 0
    workspace.run_replay(*list_inputs(workspace), final=True)
    assert assert_verified(workspace, released["heads"]).revisions > 0


def test_sealed_fixture_accepts_waiver_and_rejects_input(workspace_per_database):
    released = restore_fixture(workspace_per_database, "sealed")
    with pytest.raises(UsageError, match="sealed"):
        workspace_per_database.run_replay(*list_inputs(workspace_per_database))
    waived = waive_subject(workspace_per_database, "c")
    assert waived.corrections > 0
    assert assert_verified(workspace_per_database, released["heads"]).revisions == waived.corrections
    assert_evidence_matches_release(workspace_per_database, released)


def test_migrated_alerts_are_resolved_and_not_resent(workspace_per_database, monkeypatch):
    released, webhook_server = restore_fixture(workspace_per_database, "alerts"), WebhookServer().start()
    monkeypatch.setenv("FIXTURE_WEBHOOK_URL", webhook_server.url)
    workspace_per_database.run_replay(*list_inputs(workspace_per_database), until=format_time(3400), announce=True)
    waive_subject(workspace_per_database, "c")
    workspace_per_database.run_replay(*list_inputs(workspace_per_database), until=format_time(3500), announce=True)
    webhook_server.close()
    message_ids = {body["id"] for body in webhook_server.get_bodies()}
    assert message_ids.isdisjoint(body["id"] for body in released["delivered"])
    assert message_ids >= {f"{alert_id}-resolved" for alert_id in released["firing_alerts"]}
    assert execute_unmigrated(workspace_per_database, "SELECT reason FROM acknowledgements") == [("known",)]
    assert_verified(workspace_per_database, released["heads"])


def test_file_tail_resumes_from_format1_cursor(workspace_per_database):
    workspace, released = workspace_per_database, restore_fixture(workspace_per_database, "followed-file")
    for file_name, text in released["files"].items():
        workspace.write_file(file_name, text)
    log = workspace.directory.resolve() / "app.jsonl"
    execute_unmigrated(workspace, f"UPDATE cursors SET source = '{log}' WHERE source = '{released['followed_path']}'")
    with log.open("a") as file:
        file.write(build_numbered_lines([5]))
    with WorkerProcess(workspace, log):
        wait_until(lambda: get_history(workspace).record_count > 5)
        wait_for_clock(workspace, time.time())
    assert get_history(workspace).balance["accepted"] == get_history(workspace).record_count == 6
    assert ("source_gap",) not in workspace.get_finding_fields("kind")


@pytest.mark.services
@pytest.mark.parametrize("name", ["kafka", "kafka-gap"])
def test_kafka_source_resumes_from_format1_cursors(workspace_per_database, monkeypatch, name):
    workspace, released, topic = (
        workspace_per_database,
        restore_fixture(workspace_per_database, name),
        KafkaTopic(2, **{"retention.ms": "-1"}),
    )
    monkeypatch.setenv("FIXTURE_TOPIC", topic.name)
    monkeypatch.setenv("FIXTURE_BROKERS", services.BROKERS)
    renaming = f"'{released['topic']}', '{topic.name}'"
    execute_unmigrated(
        workspace, f"UPDATE cursors SET source = replace(source, {renaming}), state = replace(state, {renaming})"
    )
    for path in list_inputs(workspace):
        produce_lines(topic.producer, topic.name, path)
    assert workspace.run_replay(final=True).read == len(list_inputs(workspace)[1].read_text().splitlines())
    assert workspace.get_finding_fields("kind").count(("source_gap",)) == (name == "kafka-gap")
    assert_verified(workspace, released["heads"])


RELEASED_EXAMPLES = json.loads(lzma.decompress((FIXTURES / "example-rules.json.xz").read_bytes()))


@pytest.mark.parametrize("name", RELEASED_EXAMPLES)
def test_the_stored_rules_of_a_released_policy_still_match_it(tmp_path, monkeypatch, name):
    monkeypatch.setenv("KAFKA_BOOTSTRAP_SERVERS", services.BROKERS)
    text, stored_rules = RELEASED_EXAMPLES[name]
    current_rules = load_policy(Workspace(tmp_path).write_file("policy.toml", text)).serialize_rules()
    assert diff_rules(stored_rules, current_rules) == []
    assert diff_rules(Policy.from_rules(stored_rules).serialize_rules(), current_rules) == []
