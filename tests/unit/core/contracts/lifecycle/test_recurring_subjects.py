"""The runs of lifecycle subjects that have several starts, and tied outcomes."""

import random
import shutil
from unittest.mock import patch

import polars as pl
import pytest

from coverage_engine.core.contracts.lifecycle import cohort_assignment
from tests.helpers.audit import get_verification_errors
from tests.helpers.workspace import ROOT, format_time_offset, make_event

HOUR_SECONDS, DAY_SECONDS = 3_600, 86_400
MIDNIGHT_OFFSET_SECONDS = -8 * HOUR_SECONDS
NIGHTLY_RULES = """kind = "lifecycle"\nstarts = "start"\noutcomes = { ok = "success", failed = "failure" }
    within = "1h"\nwindow = "1d"\nallowed_lateness = "10m"\n"""
RETRACTION_INPUT = '[input]\nretracted_by = "retraction"'


def create_event(type_, day, offset=0, delay=0, subject="backup", **fields):
    """Return an event that occurred `offset` seconds after 08:00 on `day`, and was observed `delay` seconds later."""
    occurred = day * DAY_SECONDS + offset
    return make_event(f"{type_}-{subject}-{day}-{offset}", subject, occurred, occurred + delay, type=type_, **fields)


def create_runs(*days):
    """Return a start and a success event for each of `days`."""
    return [create_event(type_, day, offset) for day in days for type_, offset in (("start", 0), ("success", 540))]


def get_counts_by_day(workspace, *names):
    """Return the fields `names` of each cohort's current revision, by the index of its day."""
    days = {format_time_offset(MIDNIGHT_OFFSET_SECONDS + day * DAY_SECONDS): day for day in range(40)}
    return {
        days[window]: tuple(values)
        for window, *values in workspace.get_assessment_fields("window_start", *names, current=True)
    }


def replay_case(workspace, name):
    """Copy the directory tests/cases/`name` into the workspace, and replay it with `final`."""
    shutil.copytree(ROOT / "tests" / "cases" / name, workspace.directory, dirs_exist_ok=True)
    workspace.run_replay(final=True)


def test_each_start_of_recurring_subject_opens_run(workspace):
    replay_case(workspace, "lifecycle-recurring-subject")
    counts = sorted(workspace.get_assessment_fields("window_start", "expected", "observed", current=True))
    assert counts == [(f"2026-03-{day:02}T00:00:00Z", 3, 2 if day == 12 else 3) for day in range(9, 15)]
    assert workspace.get_finding_fields("kind", "known_at") == [("overdue", "2026-03-12T06:00:00Z")]
    assert [(row["subject"], row["deadline"]) for row in workspace.query_ledger("missing")] == [
        ("backup", "2026-03-12T06:00:00Z")
    ]


@pytest.mark.long(except_cases=[0, 2])
@pytest.mark.parametrize(
    ("settings", "offset", "expected", "redispatches"),
    [
        ("", HOUR_SECONDS + 600, 1, 1),
        ("", HOUR_SECONDS + 601, 2, 0),
        ('redispatch_grace = "6h"', 7 * HOUR_SECONDS, 1, 1),
        ('redispatch_grace = "0s"', HOUR_SECONDS + 1, 2, 0),
    ],
)
def test_start_within_redispatch_grace_is_redispatch(workspace, settings, offset, expected, redispatches):
    records = [create_event("start", 0), create_event("start", 0, offset), create_event("success", 0, offset + 60)]
    workspace.write_policy(NIGHTLY_RULES + settings).run_replay(records, final=True)
    assert workspace.get_assessment_fields("expected", "observed", "redispatches", current=True) == [
        (expected, 1, redispatches)
    ]


def test_long_allowed_lateness_does_not_merge_runs(workspace):
    workspace.write_policy(NIGHTLY_RULES.replace("10m", "3d")).run_replay(
        [create_event("start", 0), *create_runs(1)], final=True
    )
    assert get_counts_by_day(workspace, "verdict") == {0: ("incomplete",), 1: ("complete",)}


def test_late_end_turns_redispatch_into_new_run(workspace):
    records = [
        create_event("start", 0),
        create_event("start", 0, 120),
        create_event("success", 0, 60, delay=DAY_SECONDS),
    ]
    workspace.write_policy(NIGHTLY_RULES).run_replay(records, final=True)
    counts = workspace.get_assessment_fields("expected", "observed", "redispatches")
    assert counts[0] == (1, 0, 1)
    assert counts[-1] == (2, 1, 0)
    assert [row["deadline"] for row in workspace.query_ledger("missing")] == [format_time_offset(HOUR_SECONDS + 120)]


def test_end_before_its_start_does_not_change_previous_run(workspace):
    records = [*create_runs(0, 1), create_event("start", 2, delay=120), create_event("failure", 2, 60)]
    workspace.write_policy(NIGHTLY_RULES).run_replay(records, final=True)
    assert get_counts_by_day(workspace, "outcomes", "unexpected", "corrections") == {
        0: ({"ok": 1, "failed": 0}, 0, 0),
        1: ({"ok": 1, "failed": 0}, 0, 0),
        2: ({"ok": 0, "failed": 1}, 0, 0),
    }
    assert workspace.get_finding_fields("kind") == []


def test_end_without_start_is_unmatched_after_restart(workspace):
    records = [*create_runs(0, 1, 3), create_event("failure", 2, 60)]
    workspace.write_policy(NIGHTLY_RULES).run_replay(records, until=format_time_offset(2 * DAY_SECONDS + 100))
    workspace.run_replay(records, final=True)
    assert workspace.get_finding_fields("kind", "known_at") == [
        ("unmatched", format_time_offset(2 * DAY_SECONDS + 660))
    ]
    counts = get_counts_by_day(workspace, "expected", "observed", "unexpected")
    assert counts == {0: (1, 1, 0), 1: (1, 1, 0), 2: (None, 0, 1), 3: (1, 1, 0)}
    assert get_counts_by_day(workspace, "verdict")[2] == ("unknown",)


def test_late_start_reassigns_end_from_previous_run(workspace):
    records = [create_event("start", 0), create_event("success", 1, 540), create_event("start", 1, delay=HOUR_SECONDS)]
    workspace.write_policy(NIGHTLY_RULES).run_replay(records, final=True)
    assert get_counts_by_day(workspace, "observed", "events", "retracted") == {0: (0, 1, 0), 1: (1, 2, 0)}
    effects = {
        (row["window_start"], row["effect"])
        for row in workspace.query_ledger("explain", "backup")
        if row["type"] == "success"
    }
    assert effects == {
        (format_time_offset(MIDNIGHT_OFFSET_SECONDS), "counted"),
        (format_time_offset(MIDNIGHT_OFFSET_SECONDS), "reassigned"),
        (format_time_offset(MIDNIGHT_OFFSET_SECONDS + DAY_SECONDS), "counted"),
    }


def test_retraction_of_end_merges_adjacent_runs(workspace):
    records = [create_event("start", 0), create_event("success", 0, 60), create_event("start", 0, 120)]
    retraction = create_event("retraction", 1, retracts=records[1]["id"])
    workspace.write_policy(NIGHTLY_RULES, RETRACTION_INPUT).run_replay([*records, retraction], final=True)
    assert workspace.get_assessment_fields("expected", "observed", "redispatches", "retracted", current=True) == [
        (1, 0, 1, 1)
    ]


def test_amounts_are_summed_per_run(workspace):
    records = [create_event("start", day, amount=100) for day in range(3)]
    records += [create_event("success", day, 60, amount=amount) for day, amount in enumerate([100, 60, 100])]
    workspace.write_policy(NIGHTLY_RULES + 'match = { value = "amount" }').run_replay(records, final=True)
    assert get_counts_by_day(workspace, "verdict") == {0: ("complete",), 1: ("incomplete",), 2: ("complete",)}


def test_waiver_covers_only_runs_in_its_range(workspace):
    workspace.write_policy(NIGHTLY_RULES).run_replay([create_event("start", day) for day in range(3)], final=True)
    span = (
        "--from",
        format_time_offset(DAY_SECONDS - HOUR_SECONDS),
        "--until",
        format_time_offset(DAY_SECONDS + HOUR_SECONDS),
    )
    result = workspace.run_cli(
        "waive", "backup", "--contract", "c", *span, "--reason", "maintenance", "--author", "ops"
    )
    assert result.returncode == 0, result.stderr
    assert get_counts_by_day(workspace, "missing", "waived") == {0: (1, 0), 1: (0, 1), 2: (1, 0)}


@pytest.mark.long
def test_runs_are_independent_of_arrival_order(workspace_per_database):
    rng, unfinished_days = random.Random(1), {0, 4, 5}
    events = [
        record
        for record in create_runs(*range(12))
        if record["id"] not in {f"success-backup-{day}-540" for day in unfinished_days}
    ]
    records = [
        record | {"observedAt": format_time_offset(12 * DAY_SECONDS + rng.randrange(DAY_SECONDS))} for record in events
    ]
    workspace = workspace_per_database.write_policy(NIGHTLY_RULES)
    workspace.run_replay(records, until=format_time_offset(12 * DAY_SECONDS + DAY_SECONDS // 2), step_bytes=600)
    workspace.run_replay(records, final=True, step_bytes=600)
    counts = get_counts_by_day(workspace, "expected", "observed", "unexpected")
    assert counts == {day: (1, int(day not in unfinished_days), 0) for day in range(12)}
    assert get_verification_errors(workspace) == []


def test_runs_continue_after_earlier_cohorts_are_pruned(workspace):
    workspace.write_policy(NIGHTLY_RULES).run_replay(
        create_runs(0, 1, 2), until=format_time_offset(3 * DAY_SECONDS - HOUR_SECONDS)
    )
    assert (
        workspace.run_cli("prune", "--before", format_time_offset(3 * DAY_SECONDS - HOUR_SECONDS), "--yes").returncode
        == 0
    )
    later = [create_event("success", 3, 60), create_event("start", 3, delay=120), create_event("start", 4)]
    workspace.run_replay(
        workspace.write_file("later.jsonl", [*later, create_event("success", 1, 30, delay=3 * DAY_SECONDS + 60)]),
        final=True,
    )
    assert get_counts_by_day(workspace, "observed") == {0: (1,), 1: (1,), 2: (1,), 3: (1,), 4: (0,)}
    assert [kind for (kind,) in workspace.get_finding_fields("kind")] == ["pruned_scope", "overdue"]


@pytest.mark.long(except_cases=[1])
@pytest.mark.parametrize("step_bytes", [100, 10**8])
def test_runs_merged_by_format_1_are_split_at_next_start(workspace, step_bytes):
    records = [*create_runs(0, 2, 3), create_event("start", 1)]
    with patch.object(cohort_assignment, "_is_recurring", lambda _, __, indexed: pl.Series([False] * indexed.height)):
        workspace.write_policy(NIGHTLY_RULES).run_replay(records, until=format_time_offset(2 * DAY_SECONDS + 60))
    assert get_counts_by_day(workspace, "expected") == {0: (1,)}
    workspace.run_replay(records, final=True, step_bytes=step_bytes)
    assert get_counts_by_day(workspace, "expected", "observed") == {0: (1, 1), 1: (1, 0), 2: (1, 1), 3: (1, 1)}
    assert ("overdue", format_time_offset(3 * DAY_SECONDS)) in workspace.get_finding_fields("kind", "known_at")


def test_tied_outcomes_raise_outcome_conflict(workspace):
    replay_case(workspace, "lifecycle-outcome-tie")
    (conflict,) = [finding for finding in workspace.query_ledger("findings") if finding["kind"] == "outcome_conflict"]
    assert conflict["message"].startswith('"p2" has the outcomes "failed" (id "evt_Y") and "paid" (id "evt_D") at ')
    assert [record["id"] for record in conflict["records"]] == ["evt_Y"]


@pytest.mark.parametrize(("causation_id", "expected_kinds"), [(None, [("outcome_conflict",)]), ("z", [])])
def test_tie_in_batch_is_reported_once_unless_causation_resolves_it(workspace, causation_id, expected_kinds):
    workspace.write_policy("""kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1m"
        outcomes = { ok = "success", failed = "failure" }""")
    declarations = [
        make_event(f"d{time}", None, time, type="Declared", subjects=["s"], deadline=format_time_offset(100 + time))
        for time in (0, 50)
    ]
    ends = [
        make_event("z", "s", 10, type="failure"),
        make_event("a", "s", 10, type="success", causationId=causation_id),
    ]
    workspace.run_replay([record | {"batch": "b"} for record in (*declarations, *ends)], final=True)
    assert workspace.get_finding_fields("kind") == expected_kinds
