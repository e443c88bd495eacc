"""Replays the example policies in config/, and compares their assessments with the stored transcripts."""

import pytest

from coverage_engine import Ledger, load_policy
from tests.helpers.transcripts import load_transcript
from tests.helpers.workspace import CONFIG, frame_to_dicts


def replay_example(workspace, name, **options):
    """Replay the policy in config/`name` with `options`, and return the workspace."""
    workspace.policy = CONFIG / name / "policy.toml"
    workspace.run_replay(**options)
    return workspace


def check_transcript(workspace, name):
    """Assert that the workspace's assessments equal the transcript of the example `name`."""
    expected = load_transcript(name)
    assert workspace.get_assessment_fields(*expected[0]) == [tuple(row.values()) for row in expected]


def list_finding_subjects(workspace):
    """Return (kind, known_at, subject of the first record) for each finding."""
    return [
        (kind, time, records[0]["subject"])
        for kind, time, records in workspace.get_finding_fields("kind", "known_at", "records")
    ]


EXPECTED_ORDER_FINDINGS = [
    ("unmatched", "2026-03-09T20:00:01Z", "A-0999"),
    ("overdue", "2026-03-10T11:30:00Z", "A-1002"),
    ("overdue", "2026-03-11T12:00:00Z", "A-1007"),
]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("name", "missing"), [
    ("orders", ["A-1002"]), ("shops", ["kiruna"]), ("pages", [None]), ("agents", ["run-4", "run-5", "worker-2"])
])  # fmt: skip
@pytest.mark.parametrize(("step_bytes", "workers"), [(10**8, 1), (600, 3)])
def test_example_replay_matches_transcript(workspace, name, missing, step_bytes, workers):
    check_transcript(replay_example(workspace, name, final=True, step_bytes=step_bytes, workers=workers), name)
    with Ledger(workspace.ledger) as ledger:
        assert [row["subject"] for row in frame_to_dicts(ledger.missing().sort("subject"))] == missing


def test_orders_example_raises_expected_findings(workspace):
    assert list_finding_subjects(replay_example(workspace, "orders", final=True)) == EXPECTED_ORDER_FINDINGS


def test_orders_file_and_topic_policies_have_equal_rules():
    assert (
        load_policy(CONFIG / "orders/policy.toml").serialize_rules()
        == load_policy(CONFIG / "orders/topics.toml").serialize_rules()
    )


def test_open_scope_lists_missing_and_overdue_runs(workspace):
    replay_example(workspace, "agents")
    assert workspace.query_ledger("assessments") == []
    assert list_finding_subjects(workspace) == [
        ("overdue", "2026-03-11T08:32:00Z", "run-2"),
        ("overdue", "2026-03-11T08:51:00Z", "run-4"),
    ]
    assert [
        (row["subject"], row["deadline"]) for row in workspace.query_ledger("missing") if row["contract"] == "runs"
    ] == [("run-4", "2026-03-11T08:51:00Z"), ("run-5", "2026-03-11T09:08:00Z")]
    assert [row["statement"] for row in workspace.query_ledger("open_scopes") if row["contract"] == "runs"] == [
        "Open, so far: 2 of 5 succeeded, 1 failed, 1 redispatch, 2 unknown."
    ]
