"""Waivers of empty slots and of skipped numbers."""

import pytest

from coverage_engine import Selection, revoke, waive
from tests.helpers.workspace import format_time_offset, make_event, parse_time_offset

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
SEQUENCE_RULES = 'kind = "sequence"\nwindow = "1m"\nallowed_lateness = "1m"\n'
ATTRIBUTION = {"reason": "mast down", "author": "ops"}


def make_readings(subject, *times, **fields):
    """Return an event of `subject` at each of `times`, in seconds."""
    return [make_event(f"{subject}{time}{fields}", subject, time, **fields) for time in times]


def make_numbered_events(subject, *specs, **fields):
    """Return an event of `subject` for each (number, second) in `specs`."""
    return [
        make_event(f"{subject}{number}{fields}", subject, time, sequence=number, **fields) for number, time in specs
    ]


def list_current_counts(workspace, *names):
    """Return each current assessment's fields `names`, its window start (in seconds), `missing` and `waived`."""
    return [
        (*(row[name] for name in names), parse_time_offset(row["window_start"]), row["missing"], row["waived"])
        for row in sorted(workspace.query_ledger("assessments", current=True), key=lambda row: row["id"])
    ]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "end", [{"until": format_time_offset(130)}, {"until": format_time_offset(900)}, {"final": True}]
)
def test_waiver_covers_slots_in_its_time_range_until_revoked(workspace, end, workers):
    workspace.write_policy(CADENCE_RULES + 'expected = "roster.csv"').write_file(
        "roster.csv", f"subject,valid_to\na,{format_time_offset(120)}\nb,{format_time_offset(120)}\n"
    )
    workspace.run_replay(make_readings("a", 0, 100) + make_readings("b", 1), workers=workers, **end)
    first = waive(
        workspace.ledger, subjects=["a"], start=format_time_offset(30), until=format_time_offset(100), **ATTRIBUTION
    )
    waive(workspace.ledger, subjects=["a"], start=format_time_offset(60), until=format_time_offset(80), **ATTRIBUTION)
    assert list_current_counts(workspace, "group") == [("a", 0, 1, 1), ("a", 60, 0, 2), ("b", 0, 2, 0), ("b", 60, 3, 0)]
    assert [(row["gap_start"], row["slots"]) for row in workspace.query_ledger("missing", Selection(group="a"))] == [
        (format_time_offset(20), 1)
    ]
    assert workspace.get_assessment_fields(
        "verdict", "statement", selection=Selection(group="a", window=format_time_offset(60)), current=True
    ) == [("complete", 'Corrected by a waiver, granted by ops ("mast down"): 1 of 3 slots filled, 2 waived.')]
    revoke(workspace.ledger, first.number, **ATTRIBUTION)
    assert list_current_counts(workspace, "group")[:2] == [("a", 0, 2, 0), ("a", 60, 1, 1)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("workers", [1, 3])
def test_subject_waiver_applies_to_later_windows_and_events_still_count(workspace, workers):
    events = (
        make_readings("a", 0, 130, tenant="x")
        + make_readings("a", 1, tenant="y")
        + [make_event("late", "a", 25, 170, tenant="x")]
    )
    workspace.write_policy(CADENCE_RULES).run_replay(events, until=format_time_offset(30))
    waive(workspace.ledger, subjects=["a"], tenant="x", **ATTRIBUTION)
    assert [(row["tenant"], row["waived"]) for row in workspace.query_ledger("open_scopes")] == [("x", 2), ("y", 0)]
    workspace.run_replay(events, until=format_time_offset(180), workers=workers, step_bytes=200)
    assert list_current_counts(workspace, "tenant") == [
        ("x", 0, 0, 1),
        ("x", 60, 0, 3),
        ("x", 120, 0, 2),
        ("y", 0, 2, 0),
        ("y", 60, 3, 0),
        ("y", 120, 3, 0),
    ]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("clock", [70, 900])
def test_waiver_covers_sequence_gaps_revealed_in_its_time_range(workspace, clock, workers):
    events = make_numbered_events("a", (0, 1), (4, 10), (6, 40)) + make_numbered_events("b", (0, 1), (2, 10))
    workspace.write_policy(SEQUENCE_RULES).run_replay(events, until=format_time_offset(clock))
    waiver = waive(
        workspace.ledger, subjects=["a"], start=format_time_offset(5), until=format_time_offset(20), **ATTRIBUTION
    )
    assert list_current_counts(workspace, "group") == [("a", 0, 1, 3), ("b", 0, 1, 0)]
    assert [(row["subject"], row["first_number"]) for row in workspace.query_ledger("missing")] == [("a", 5), ("b", 1)]
    workspace.run_replay(events, [make_event("late", "a", 5, clock + 20, sequence=2)], workers=workers)
    assert list_current_counts(workspace, "observed")[0] == (4, 0, 1, 2)
    revoke(workspace.ledger, waiver.number, **ATTRIBUTION)
    assert list_current_counts(workspace, "observed")[0] == (4, 0, 3, 0)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("name", "waived"), [("a", [1, 8]), ("a/y", [0, 8])])
def test_waiver_matches_all_sessions_by_subject_or_one_by_group(workspace, name, waived):
    events = make_numbered_events("a", (7, 1), (9, 2), session="x") + make_numbered_events(
        "a", (0, 3), (2, 4), session="y"
    )
    workspace.write_policy(SEQUENCE_RULES + "last = 9").run_replay(events, final=True)
    result = waive(workspace.ledger, subjects=[name], **ATTRIBUTION)
    assert result.corrections == sum(count > 0 for count in waived)
    assert [counts[-1] for counts in list_current_counts(workspace)] == waived
