"""Waivers in the contracts that count subjects: batches, recurring rosters and lifecycles."""

import pytest

from coverage_engine import Selection, revoke, waive
from tests.helpers.workspace import CONFIG, format_time_offset, make_event

ATTRIBUTION = {"reason": "known outage", "author": "ops"}
BATCHES = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1m"\n'
OUTCOMES = 'stages = { made = "Made" }\noutcomes = { done = "Done" }\n'
ROSTER = 'kind = "population"\nexpected = "roster.csv"\nwindow = "1m"\nallowed_lateness = "10s"\n'
LIFECYCLE = 'kind = "lifecycle"\nstarts = "Made"\nwindow = "1m"\nwithin = "2m"\nallowed_lateness = "10s"\n'


def make_typed_event(type_, subject, time, **fields):
    return make_event(f"{type_}-{subject}-{time}", subject, time, type=type_, **fields)


def list_missing_subjects(workspace, **selection):
    return [row["subject"] for row in workspace.query_ledger("missing", Selection(**selection))]


def test_waived_subject_counts_as_observed_when_it_arrives(workspace):
    workspace.policy, events = CONFIG / "nordic" / "policy.toml", CONFIG / "nordic" / "events.jsonl"
    workspace.run_replay(events, until="2026-03-11T08:26:00Z")
    assert waive(workspace.ledger, subjects=["doc-142", "doc-001", "nobody"], **ATTRIBUTION).corrections == 1
    assert workspace.get_assessment_fields("statement")[-1] == (
        'Corrected by a waiver, granted by ops ("known outage"): 139 of 142 accepted, 1 waived, 2 unknown.',
    )
    assert list_missing_subjects(workspace) == ["doc-140", "doc-141"]
    assert list_missing_subjects(workspace, revision=2) == ["doc-140", "doc-141", "doc-142"]
    workspace.run_replay(events, final=True)
    assert workspace.get_assessment_fields("observed", "waived", "missing")[-1] == (142, 0, 0)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("final", [False, True])
def test_waiver_completes_stable_batch_until_revoked(workspace, final):
    declared = make_event(
        "d", None, 0, type="Declared", batch="b", deadline=format_time_offset(10), subjects=["x", "y"]
    )
    end = {"final": True} if final else {"until": format_time_offset(500)}
    workspace.write_policy(BATCHES + OUTCOMES).run_replay(
        [declared, make_typed_event("Done", "x", 1, batch="b")], **end
    )
    revoke(workspace.ledger, waive(workspace.ledger, subjects=["y"], **ATTRIBUTION).number, **ATTRIBUTION)
    assert workspace.get_assessment_fields("status", "verdict", "waived", "missing") == [
        ("preliminary", "incomplete", 0, 1),
        ("stable", "incomplete", 0, 1),
        ("corrected", "complete", 1, 0),
        ("corrected", "incomplete", 0, 1),
    ]
    assert [list_missing_subjects(workspace, revision=revision) for revision in (2, 3, 4)] == [["y"], [], ["y"]]


def test_time_range_waives_file_subjects_by_deadline(workspace):
    workspace.write_policy('kind = "population"\nexpected = "due.csv"\nallowed_lateness = "0s"')
    workspace.write_file(
        "due.csv", ["subject,deadline", *(f"s{time},{format_time_offset(time)}" for time in (10, 20, 30, 40))]
    )
    workspace.run_replay([make_typed_event("Done", "s10", 0)], until=format_time_offset(100))
    waive(workspace.ledger, start=format_time_offset(10), until=format_time_offset(30), **ATTRIBUTION)
    assert workspace.get_assessment_fields("observed", "waived", "missing")[-1] == (1, 1, 2)
    assert list_missing_subjects(workspace) == ["s30", "s40"]


def test_count_only_batch_waives_seen_subjects_by_name_and_unnamed_by_time_range(workspace):
    declared = make_event("d", None, 0, type="Declared", batch="b", deadline=format_time_offset(10), count=3)
    workspace.write_policy(BATCHES + OUTCOMES).run_replay(
        [declared, make_typed_event("Made", "x", 1, batch="b")], until=format_time_offset(20)
    )
    waive(workspace.ledger, subjects=["x", "never-seen"], **ATTRIBUTION)
    waive(workspace.ledger, start=format_time_offset(0), until=format_time_offset(60), **ATTRIBUTION)
    workspace.run_replay(
        [make_typed_event("Done", subject, 30 + n, batch="b") for n, subject in enumerate("yzxw")], step_bytes=100
    )
    assert workspace.get_assessment_fields("expected", "observed", "waived") == [
        (3, 0, 0),
        (3, 0, 1),
        (3, 0, 3),
        (3, 1, 2),
        (3, 2, 1),
        (3, 3, 0),
        (None, 4, 0),
    ]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("workers", [1, 3])
def test_roster_waiver_is_limited_to_time_range_and_tenant(workspace, workers):
    workspace.write_policy(ROSTER).write_file("roster.csv", ["tenant,subject", "north,a", "north,b", "south,b"])
    workspace.run_replay(
        [make_typed_event("Done", "a", 0, tenant="north")], until=format_time_offset(150), workers=workers
    )
    waive(
        workspace.ledger,
        subjects=["b"],
        tenant="north",
        start=format_time_offset(30),
        until=format_time_offset(240),
        **ATTRIBUTION,
    )
    workspace.run_replay(
        [make_typed_event("Done", "b", 190, tenant="north")], until=format_time_offset(320), workers=workers
    )
    assessments = sorted(workspace.get_assessment_fields("tenant", "window_start", "waived", current=True))
    assert [waived for *_, waived in assessments] == [0, 1, 1, 0, 0] + [0] * 5
    assert list_missing_subjects(workspace, tenant="north", window=format_time_offset(60)) == ["a"]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("workers", [1, 3])
def test_waiver_suppresses_overdue_finding_of_waived_runs_only(workspace, workers):
    runs = [make_typed_event("Made", subject, time) for subject, time in (("a", 0), ("b", 20), ("c", 30), ("d", 40))]
    workspace.write_policy(LIFECYCLE + 'outcomes = { done = "Done" }').run_replay(
        runs, until=format_time_offset(130), workers=workers
    )
    waive(workspace.ledger, subjects=["b"], **ATTRIBUTION)
    waive(workspace.ledger, start=format_time_offset(40), until=format_time_offset(41), **ATTRIBUTION)
    workspace.run_replay([make_typed_event("Done", "d", 155)], final=True, workers=workers)
    assert [(time, records[0]["subject"]) for time, records in workspace.get_finding_fields("known_at", "records")] == [
        (format_time_offset(120), "a"),
        (format_time_offset(150), "c"),
    ]
    assert workspace.get_assessment_fields("known_at", "status", "deadline", "observed", "waived") == [
        (format_time_offset(60), "preliminary", format_time_offset(160), 0, 0),
        (format_time_offset(131), "corrected", format_time_offset(160), 0, 1),
        (format_time_offset(132), "corrected", format_time_offset(160), 0, 2),
        (format_time_offset(155), "corrected", format_time_offset(160), 1, 1),
        (format_time_offset(170), "stable", format_time_offset(160), 1, 1),
    ]
    assert list_missing_subjects(workspace) == ["a", "c"]


def test_waiver_does_not_change_cohort_deadline(workspace):
    workspace.write_policy(LIFECYCLE + 'outcomes = { done = "Done" }', '[input]\nretracted_by = "Retracted"')
    retraction = make_event("r", None, 55, type="Retracted", retracts="Made-b-50")
    workspace.run_replay(
        [make_typed_event("Made", "a", 0), make_typed_event("Made", "b", 50), retraction], until=format_time_offset(70)
    )
    waive(workspace.ledger, subjects=["a"], **ATTRIBUTION)
    assert workspace.get_assessment_fields("deadline", "expected", "waived") == [
        (format_time_offset(170), 1, 0),
        (format_time_offset(170), 1, 1),
    ]
