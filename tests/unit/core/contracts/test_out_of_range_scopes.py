"""Nothing is expected before a history's start, after its input's end, or because of a timestamp outlier."""

import pytest

from benchmarks import workloads
from coverage_engine import Selection, load_policy, prune, reassess, waive
from tests.helpers.audit import edit_policy, get_verification_errors
from tests.helpers.workspace import CASES, format_time_offset, make_event, parse_time_offset

LEARNED_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "30s"\n'
DECLARED_RULES = LEARNED_RULES + 'expected = "roster.csv"\n'
RECURRING_RULES = 'kind = "population"\nwindow = "1m"\nexpected = "roster.csv"\nallowed_lateness = "30s"\n'
parametrize_rules = pytest.mark.parametrize(
    "rules", [LEARNED_RULES, DECLARED_RULES, RECURRING_RULES], ids=["learned", "declared", "recurring"]
)


def write_policy_and_roster(workspace, rules):
    """Write a policy with `rules`, and a roster of the subject "a". Return the workspace."""
    workspace.write_policy(rules).write_file("roster.csv", ["subject", "a"])
    return workspace


def replay_case(workspace, name, **options):
    """Replay the policy in tests/cases/`name` with `options`, and return the workspace."""
    workspace.policy = CASES / name / "policy.toml"
    workspace.run_replay(**options)
    return workspace


def list_verdicts(workspace, **selection):
    """Return the sorted (window start in seconds, verdict, limited_by) of the current revisions in `selection`."""
    rows = workspace.query_ledger("assessments", Selection(**selection), current=True)
    return sorted((parse_time_offset(row["window_start"]), row["verdict"], row["limited_by"]) for row in rows)


def test_final_expects_no_slot_after_last_reading(workspace):
    replay_case(workspace, "cadence-final-trailing-slots", final=True)
    assert sum(row["slots"] for row in workspace.query_ledger("missing")) == 15
    for limit in ([], ["--limit", "1"]):
        lines = workspace.run_cli("missing", *limit).stdout.splitlines()
        (gap,) = [line.split() for line in lines if line.startswith("a ")]
        assert gap[-1] == "15"
        assert lines[0].endswith("4 windows: 15 unknown")


def test_final_with_until_expects_slots_up_to_until(workspace):
    write_policy_and_roster(workspace, DECLARED_RULES).run_replay(
        [make_event("1", "a", 0)], until=format_time_offset(100), final=True
    )
    assert workspace.get_assessment_fields("expected", "observed", current=True) == [(3, 1), (2, 0)]


@pytest.mark.long
@parametrize_rules
def test_window_after_input_end_is_corrected_or_dropped(workspace_per_database, rules):
    """The last record is observed three windows after it occurred."""
    workspace = write_policy_and_roster(workspace_per_database, rules)
    events = [make_event("1", "a", 0), make_event("2", "a", 20, observed=190)]
    workspace.run_replay(events)
    assert list_verdicts(workspace)[1:] == [(60, "incomplete", None), (120, "incomplete", None)]
    workspace.run_replay(events, final=True)
    after_end = [(window, "unknown", "after the input's end") for window in (60, 120)]
    assert list_verdicts(workspace) == [(0, "complete", None), *after_end]
    assert workspace.query_ledger("open_scopes") == []
    assert workspace.query_ledger("missing") == []
    assert sum(row["scopes"] for row in workspace.query_ledger("scope_counts")) == 3
    statements = [
        row["statement"] for row in workspace.query_ledger("history", Selection(window=format_time_offset(120)))
    ]
    assert statements[1].startswith("Corrected at the end of the input")
    assert len(workspace.query_ledger("missing", Selection(window=format_time_offset(120), revision=1))) == 1
    assert [
        parse_time_offset(row["window_start"])
        for row in workspace.query_ledger("open_scopes", Selection(as_of=format_time_offset(185)))
    ] == [180]
    assert workspace.query_ledger("open_scopes", Selection(as_of=format_time_offset(195))) == []

    waive(workspace.ledger, subjects=["a"], reason="maintenance", author="operator")
    assert sum(row["scopes"] for row in workspace.query_ledger("scope_counts")) == 3
    assert get_verification_errors(workspace) == []
    reassess(load_policy(edit_policy(workspace, {"version = 1": "version = 2"}).policy), workspace.ledger)
    assert list_verdicts(workspace, version=2) == list_verdicts(workspace, version=1)
    prune(format_time_offset(100), workspace.ledger, version=1)
    assert get_verification_errors(workspace, version=1) == []


@pytest.mark.long
def test_seal_that_only_drops_scopes_advances_clock(workspace):
    write_policy_and_roster(workspace, DECLARED_RULES.replace("30s", "0s"))
    workspace.run_replay(
        [make_event("1", "a", 0), make_event("2", "a", 20), make_event("3", "a", 40, observed=65)], final=True
    )
    waive(workspace.ledger, subjects=["a"], reason="maintenance", author="operator")
    assert [(row["status"], row["scopes"]) for row in workspace.query_ledger("scope_counts")] == [("stable", 1)]
    assert get_verification_errors(workspace) == []


def test_telemetry_benchmark_missing_total_equals_dropped_count(workspace):
    workload = workloads.generate_workload("telemetry", 6_000, 1, workspace.directory)
    workspace.policy = workload.policy
    workspace.run_replay(workload.events, final=True)
    assert workloads.check_missing_total(workload, 6_000, workspace.ledger) > 0
    with pytest.raises(SystemExit, match="the generator dropped"):
        workloads.check_missing_total(workload, 6_001, workspace.ledger)


def test_backfill_before_start_is_unknown(workspace):
    replay_case(workspace, "backfill-before-start")
    assert workspace.get_assessment_fields("verdict", "observed", "limited_by") == [
        ("unknown", 3, "before the history's start")
    ]
    assert "before_start" in [kind for (kind,) in workspace.get_finding_fields("kind")]


@pytest.mark.long(except_cases=[0])
@parametrize_rules
@pytest.mark.parametrize("step_bytes", [300, 10**8])
def test_window_before_start_is_unknown_and_reported_once(workspace, rules, step_bytes):
    backfill = [make_event(f"old-{index}", "a", -120 + 20 * index, observed=5 + index) for index in range(3)]
    write_policy_and_roster(workspace, rules).run_replay(
        [*backfill, make_event("new", "a", 10)], final=True, step_bytes=step_bytes
    )
    assert list_verdicts(workspace)[0] == (-120, "unknown", "before the history's start")
    findings = [
        finding
        for finding in workspace.get_finding_fields("kind", "window_start", "count")
        if finding[0] == "before_start"
    ]
    assert findings == [("before_start", format_time_offset(-120), 1)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    "rules",
    [LEARNED_RULES + 'forget_after = "1h"', LEARNED_RULES + 'jitter = "2s"', DECLARED_RULES, RECURRING_RULES],
    ids=["learned", "jitter", "declared", "recurring"],
)
def test_timestamp_outliers_are_counted_without_denominator(workspace, rules):
    readings = [make_event(f"e{time}", "a", time) for time in range(5, 900, 20)]
    outliers = [make_event("first", "a", -86_400), make_event("last", "a", 86_400)]
    write_policy_and_roster(workspace, rules).run_replay([*readings, *outliers], final=True)
    verdicts = list_verdicts(workspace)
    assert [verdicts[0], verdicts[-1]] == [(time, "unknown", "timestamp outlier") for time in (-86_400, 86_400)]
    assert verdicts[1:-1] == [(window, "complete", None) for window in range(0, 900, 60)]
    assert {kind for (kind,) in workspace.get_finding_fields("kind")} <= {"clock_skew", "after_stable"}
    assert get_verification_errors(workspace) == []
