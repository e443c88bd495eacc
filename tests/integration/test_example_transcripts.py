"""The examples in config/, as transcripts: input in, every assessment out, and nothing else."""

import pytest

from coverage_engine import Selection
from tests.helpers.transcripts import assert_matches_transcript, load_transcript, replay_example


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("name", ["nordic", "devices"])
@pytest.mark.parametrize(("step_bytes", "workers"), [(10**8, 1), (6_000, 1), (20_000, 3)])
def test_example_matches_transcript(workspace, name, step_bytes, workers):
    replay_example(workspace, name, final=True, step_bytes=step_bytes, workers=workers)
    assert_matches_transcript(workspace.query_ledger("assessments"), load_transcript(name))


def test_altered_transcript_fails_comparison(workspace):
    rows, expected = (
        replay_example(workspace, "nordic", final=True).query_ledger("assessments"),
        load_transcript("nordic"),
    )
    for altered in (expected[:-1], [expected[0] | {"observed": 138}, *expected[1:]]):
        with pytest.raises(AssertionError):
            assert_matches_transcript(rows, altered)


def test_nordic_example_reports_findings_and_revision_lineage(workspace):
    replay_example(workspace, "nordic", final=True)
    assert workspace.get_finding_fields("kind", "count") == [("after_stable", 2), ("after_stable", 1)]
    ids = [id_ for (id_,) in workspace.get_assessment_fields("id")]
    assert workspace.get_assessment_fields("supersedes", "superseded_by") == list(
        zip([None, *ids[:-1]], [*ids[1:], None], strict=True)
    )
    assert workspace.get_assessment_fields("is_stable", "corrections") == [
        (False, 0),
        (False, 1),
        (True, 1),
        (True, 2),
        (True, 3),
    ]
    assert workspace.get_assessment_fields("statement")[1:3] == [
        ("Corrected with late data: 139 of 142 accepted, 3 unknown.",),
        ("Stable per policy nordic v3: 139 of 142 accepted, 3 unknown.",),
    ]


def test_nordic_scope_is_open_before_its_deadline(workspace):
    replay_example(workspace, "nordic", until="2026-03-11T09:09:00+01:00")
    assert workspace.query_ledger("assessments") == []
    assert [(row["observed"], row["expected"]) for row in workspace.query_ledger("open_scopes")] == [(137, 142)]


def test_superseded_revision_can_be_explained(workspace):
    replay_example(workspace, "nordic", final=True)
    first = Selection(group="batch-0311", revision=1)
    assert [row["subject"] for row in workspace.query_ledger("missing", first)] == [f"doc-{n}" for n in range(138, 143)]
    assert workspace.query_ledger("missing") == []
    assert [row["id"] for row in workspace.query_ledger("explain", "doc-138", first)] == ["gen-138"]
    receipt = workspace.query_ledger("explain", "doc-138")[-1]
    assert [receipt[name] for name in ("occurred_at", "observed_at", "source_ref", "position")] == [
        *("2026-03-11T08:07:02Z", "2026-03-11T08:24:00Z", "nordic://log/rcpt-138", 283)
    ]


def test_flights_example_counts_departures_per_day(workspace):
    replay_example(workspace, "flights", "departures.csv", final=True)
    assert workspace.get_assessment_fields(
        "group", "expected", "observed", "observed_by_deadline", "limited_by", current=True
    ) == [
        ("2013-02-07", 932, 928, 793, "lateness not measured"),
        ("2013-02-08", 930, 458, 336, "lateness not measured"),
        ("2013-02-09", 684, 291, 203, "lateness not measured"),
        ("2013-02-10", 829, 803, 597, "lateness not measured"),
    ]
