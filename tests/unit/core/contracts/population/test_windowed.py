"""The `population` contract with a `window`: the rules that the reference model does not cover."""

import pytest

from coverage_engine import Selection, UsageError
from tests.helpers.workspace import format_time_offset, make_event

ROSTER_RULES = 'kind = "population"\nexpected = "roster.csv"\nallowed_lateness = "0s"\n'
MINUTE_RULES = ROSTER_RULES + 'window = "1m"\n'
DAILY_RULES = ROSTER_RULES + 'window = "1d"\ndue = "6h"\n'
STOCKHOLM_INPUT = '[input]\ntimezone = "Europe/Stockholm"'


def write_policy_and_roster(workspace, rules, *rows, tables=""):
    """Write a policy with `rules` and `tables`, and a roster of the CSV `rows`. Return the workspace."""
    workspace.write_policy(rules, tables).write_file("roster.csv", list(rows or ["subject", "a", "b"]))
    return workspace


def make_report(subject, time, **fields):
    """Return a record of `subject` that occurred at the timestamp text `time`."""
    return {"subject": subject, "occurredAt": time, **fields}


def test_due_is_local_time_across_dst_transition(workspace):
    write_policy_and_roster(workspace, DAILY_RULES, tables=STOCKHOLM_INPUT).run_replay(
        [make_report("a", "2026-03-27 12:00")], until="2026-03-30 06:00"
    )
    assert workspace.get_assessment_fields("deadline", "observed") == [
        ("2026-03-28T05:00:00Z", 1),
        ("2026-03-29T04:00:00Z", 0),
        ("2026-03-30T04:00:00Z", 0),
    ]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("days", "expected_days"),
    [
        ('["mon", "fri"]', [3, 6]),
        ('{ holidays = [2026-04-03, "2026-04-06"] }', [2, 4, 5, 7]),
        ('{ weekdays = ["mon", "tue", "fri"], holidays = [2026-04-06] }', [3, 7]),
    ],
)
def test_days_excludes_weekdays_and_holidays(workspace, days, expected_days):
    write_policy_and_roster(workspace, DAILY_RULES + f"days = {days}", tables=STOCKHOLM_INPUT)
    workspace.run_replay([make_report("a", "2026-04-02 12:00")], until="2026-04-08 12:00")
    declared_windows = [
        start for start, expected in workspace.get_assessment_fields("window_start", "expected") if expected == 2
    ]
    assert declared_windows == [f"2026-04-0{day - 1}T22:00:00Z" for day in expected_days]
    assert workspace.get_assessment_fields("verdict")[0] == ("incomplete" if 2 in expected_days else "unknown",)


@pytest.mark.long(except_cases=[0, 2])
@pytest.mark.parametrize(("window", "period"), [("1d", "2026-01-31"), ("1d", 20260131), ("1mo", "2026-01")])
def test_period_selects_window_and_seal_does_not_declare_next(workspace, window, period):
    write_policy_and_roster(workspace, ROSTER_RULES + f'window = "{window}"\ndue = "6h"\nperiod = "date"')
    events = [make_report("a", "2026-02-01T01:00:00Z", date=period), make_report("b", "2026-02-01T02:00:00Z")]
    assert workspace.run_replay(events, final=True).balance["refused"] == 1
    assert workspace.get_assessment_fields("deadline", "expected", "observed") == [("2026-02-01T06:00:00Z", 2, 1)]


def test_window_before_history_start_has_no_denominator(workspace):
    write_policy_and_roster(workspace, MINUTE_RULES).run_replay(
        [make_event("1", "a", -600, observed=10), make_event("2", "a", 20)], until=format_time_offset(60)
    )
    assert workspace.get_assessment_fields("window_start", "verdict", "denominator") == [
        (format_time_offset(-600), "unknown", "none"),
        (format_time_offset(0), "incomplete", "declared"),
    ]


def test_amendment_corrects_only_changed_windows(workspace):
    events = [make_event(f"e{time}", subject, time) for time, subject in ((0, "a"), (70, "a"), (80, "c"), (130, "a"))]
    write_policy_and_roster(workspace, MINUTE_RULES).run_replay(events, until=format_time_offset(190))
    workspace.write_file(
        "roster.csv",
        [
            "subject,valid_from,valid_to",
            "a,,",
            f"b,,{format_time_offset(120)}",
            f"c,{format_time_offset(60)},{format_time_offset(120)}",
        ],
    )
    workspace.run_replay(events, until=format_time_offset(240), workers=3)
    assert workspace.get_assessment_fields("window_start", "known_at", "expected", "observed", "unexpected") == [
        (format_time_offset(0), format_time_offset(60), 2, 1, 0),
        (format_time_offset(60), format_time_offset(120), 2, 1, 1),
        (format_time_offset(120), format_time_offset(180), 2, 1, 0),
        (format_time_offset(60), format_time_offset(191), 3, 2, 0),
        (format_time_offset(120), format_time_offset(191), 1, 1, 0),
        (format_time_offset(180), format_time_offset(240), 1, 0, 0),
    ]
    missing_by_revision = [
        workspace.query_ledger("missing", Selection(window=format_time_offset(120), revision=revision))
        for revision in (1, 2)
    ]
    assert [[row["subject"] for row in rows] for rows in missing_by_revision] == [["b"], []]


def test_amendment_applies_to_event_declared_windows(workspace):
    write_policy_and_roster(
        workspace, MINUTE_RULES + 'due = "30s"\nperiod = "date"', "tenant,subject", "x,a", "x,b", "y,a"
    )
    events = [make_event(str(date), "a", 5, tenant="x", date=format_time_offset(date)) for date in (-60, 0)]
    workspace.run_replay(
        [*events, make_event("y", "a", 5, tenant="y", date=format_time_offset(-60))], until=format_time_offset(40)
    )
    workspace.write_file(
        "roster.csv",
        ["tenant,subject,valid_to", "x,a,", f"x,b,{format_time_offset(-60)}", f"y,a,{format_time_offset(-60)}"],
    )
    workspace.run_replay(events, until=format_time_offset(90))
    assert workspace.get_assessment_fields("tenant", "window_start", "known_at", "expected") == [
        ("x", format_time_offset(-60), format_time_offset(30), 2),
        ("y", format_time_offset(-60), format_time_offset(30), 1),
        ("x", format_time_offset(-60), format_time_offset(41), 1),
        ("y", format_time_offset(-60), format_time_offset(41), 0),
        ("x", format_time_offset(0), format_time_offset(90), 1),
    ]


def test_roster_with_group_by_has_scope_per_group(workspace):
    write_policy_and_roster(
        workspace, MINUTE_RULES + 'group_by = "region"', "group,subject", "north,a", "south,a", "south,b"
    )
    workspace.run_replay([make_event("1", "a", 0, region="north")], until=format_time_offset(60), workers=3)
    assert workspace.get_assessment_fields("group", "expected", "observed") == [("north", 1, 1), ("south", 2, 0)]


def test_markdown_fences_in_roster_file_are_ignored(workspace):
    write_policy_and_roster(workspace, MINUTE_RULES, "```csv", "subject", "a", "b", "```").run_replay(
        [make_event("1", "a", 0)], until=format_time_offset(60)
    )
    assert workspace.get_assessment_fields("expected", "observed") == [(2, 1)]


def test_input_gap_longer_than_max_gap_is_rejected(workspace):
    with pytest.raises(UsageError, match=r"Nothing was observed between .*row 1 .* and .*row 2"):
        write_policy_and_roster(workspace, MINUTE_RULES).run_replay(
            [make_report("a", "1970-01-01T00:00:01Z"), make_report("a", format_time_offset(0))]
        )


@pytest.mark.parametrize(
    ("rules", "rows", "message"),
    [
        (ROSTER_RULES + 'due = "6h"', [], "`due` belongs to a recurring roster"),
        (DAILY_RULES.replace("expected", "declared_by"), [], "needs a roster in `expected`"),
        (ROSTER_RULES + 'window = "1w"\ndays = ["mon"]', [], "`days` needs a window of at most a day"),
        (DAILY_RULES + 'days = ["monday"]', [], 'not "monday"'),
        (DAILY_RULES + 'days = { holidays = ["Easter"] }', [], '"Easter" is no date'),
        (DAILY_RULES + 'period = "d"\ntimezone = "Asia/Tokyo"', [], 'each input needs timezone = "Asia/Tokyo"'),
        (DAILY_RULES, ["subject,valid_to", "a,", f"a,{format_time_offset(0)}"], "another row lists this subject"),
        (DAILY_RULES + 'group_by = "region"', [], 'needs the column "group"'),
    ],
)
def test_invalid_roster_policy_or_file_is_rejected(workspace, rules, rows, message):
    with pytest.raises(UsageError, match=message):
        write_policy_and_roster(workspace, rules, *rows).run_replay([make_event("1", "a", 0)])
