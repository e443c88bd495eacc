"""The `cadence` contract: slots across DST transitions, and the list of missing slots."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.helpers.workspace import format_time_offset, make_event

DAILY_RULES = 'kind = "cadence"\nwindow = "1d"\nevery = "15m"\nallowed_lateness = "1h"\n'
STOCKHOLM = ZoneInfo("Europe/Stockholm")


def list_quarter_hours(day):
    """Return the start of each quarter hour of the Stockholm date `day`, as ISO timestamps with their offset."""
    start = datetime.fromisoformat(day).replace(tzinfo=STOCKHOLM).astimezone(UTC)
    times = ((start + timedelta(minutes=15 * index)).astimezone(STOCKHOLM).isoformat() for index in range(110))
    return [time for time in times if time.startswith(day)]


def replay_day(workspace, times, rules=DAILY_RULES):
    """Replay one reading at each of `times`, and return the current (expected, observed) of each scope."""
    readings = [{"subject": "meter", "occurredAt": time} for time in times]
    workspace.write_policy(rules, '[input]\ntimezone = "Europe/Stockholm"').run_replay(readings, final=True)
    return workspace.get_assessment_fields("expected", "observed", current=True)


@pytest.mark.parametrize(("day", "slots"), [("2026-03-29", 92), ("2026-10-25", 100)])
def test_expected_slots_follow_dst_transitions(workspace, day, slots):
    assert replay_day(workspace, list_quarter_hours(day)) == [(slots, slots)]


@pytest.mark.parametrize("jitter", ["0s", "30s"])
def test_missing_reading_in_repeated_dst_hour_is_one_gap(workspace, jitter):
    times = [time for time in list_quarter_hours("2026-10-25") if time != "2026-10-25T02:00:00+01:00"]
    assert replay_day(workspace, times, DAILY_RULES + f'jitter = "{jitter}"') == [(100, 99)]
    assert [(row["gap_start"], row["gap_end"], row["slots"]) for row in workspace.query_ledger("missing")] == [
        ("2026-10-25T01:00:00Z", "2026-10-25T01:15:00Z", 1)
    ]


@pytest.mark.parametrize(("clock", "gaps"), [(119, []), (120, [(60, 120)]), (330, [(60, 120), (180, 300)])])
def test_list_missing_omits_slots_that_are_not_due(workspace, clock, gaps):
    workspace.write_policy('kind = "cadence"\nwindow = "15m"\nevery = "1m"\nallowed_lateness = "1m"')
    workspace.run_replay([make_event("1", "a", 0), make_event("2", "a", 130)], until=format_time_offset(clock))
    assert [(row["gap_start"], row["gap_end"]) for row in workspace.query_ledger("missing")] == [
        (format_time_offset(start), format_time_offset(end)) for start, end in gaps
    ]
