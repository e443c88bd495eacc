"""Wrong timestamps neither move the clock nor make anything owed, from a file and from a topic."""

import json
import shutil
import time

import pytest

from tests.helpers.services import KafkaTopic, format_epoch, get_history, parse_epoch
from tests.helpers.workspace import CASES, ORIGIN, Workspace, format_time_offset, make_event

LEARNED = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"'
ROSTERED = f'{LEARNED}\nexpected = "roster.csv"'
BATCHES = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1m"'
UNSET_CLOCK_SECONDS = -ORIGIN.timestamp()


@pytest.fixture(params=["file", pytest.param("topic", marks=pytest.mark.services)])
def replay_records(workspace, request):
    """A function of a contract, its records and the options of `replay`."""
    topic = KafkaTopic(1) if request.param == "topic" else None
    workspace.write_file("roster.csv", "subject\na\n")

    def replay(contract, records, **options):
        if topic is None:
            return workspace.write_policy(contract).run_replay(records, **options)
        topic.send_records(records)
        return workspace.write_policy(contract, topic.format_policy_tables()).run_replay(**options)

    return replay


def make_readings(count, subject="a", first_second=0):
    return [make_event(f"{subject}{index}", subject, first_second + 20 * index) for index in range(count)]


def sum_missing(workspace):
    return sum(missing or 0 for (missing,) in workspace.get_assessment_fields("missing", current=True))


def test_timestamp_of_an_unset_clock_creates_no_slots(tmp_path):
    workspace = Workspace(shutil.copytree(CASES / "unset-clock-row", tmp_path / "case"))
    workspace.run_replay(final=True)
    assert sum_missing(workspace) == 1
    assert ("clock_skew", 1) in workspace.get_finding_fields("kind", "count")
    assert ("subject_forgotten",) not in workspace.get_finding_fields("kind")


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("contract", [LEARNED, ROSTERED], ids=["learned", "rostered"])
@pytest.mark.parametrize("final", [False, True])
def test_outliers_at_both_ends_count_and_set_neither_the_start_nor_the_end(workspace, replay_records, contract, final):
    early, late = make_event("early", "a", UNSET_CLOCK_SECONDS), make_event("late", "a", 5 * 3_600)
    run = replay_records(contract, [early, *make_readings(60), late], final=final)
    assert run.balance["accepted"] == 62
    assert get_history(workspace).to_dict()["start"] == format_time_offset(0)
    assert final or get_history(workspace).to_dict()["clock"] == format_time_offset(1_180)
    assert sum_missing(workspace) == 0
    assert len(workspace.query_ledger("assessments", current=True)) + len(workspace.query_ledger("open_scopes")) <= 22
    named = [
        record["id"]
        for kind, records in workspace.get_finding_fields("kind", "records")
        if kind == "clock_skew"
        for record in records
    ]
    assert named == ["early", "late"]


def test_more_than_one_record_in_twenty_is_no_outlier(workspace, replay_records):
    replay_records(ROSTERED, [*make_readings(30), *make_readings(32, first_second=3_000)[30:]])
    assert get_history(workspace).to_dict()["clock"] == format_time_offset(3_620)
    assert sum_missing(workspace) == 150
    assert workspace.get_finding_fields("kind") == []


def test_until_confirms_a_trailing_outlier(workspace, replay_records):
    replay_records(ROSTERED, [*make_readings(30), make_event("last", "a", 3_600)], until=format_time_offset(3_601))
    assert sum_missing(workspace) == 150
    assert workspace.get_finding_fields("kind") == []


def test_final_gives_the_late_receipt_of_a_batch_its_own_tick(workspace, replay_records):
    declaration = make_event("b", None, -3_600, type="Declared", batch="b", deadline=format_time_offset(60), count=41)
    receipts = [make_event(f"e{index}", f"s{index}", index, batch="b") for index in range(40)]
    replay_records(BATCHES, [declaration, *receipts, make_event("late", "s40", 50, 86_400, batch="b")], final=True)
    assert workspace.get_assessment_fields("known_at", "observed") == [
        (format_time_offset(60), 40),
        (format_time_offset(120), 40),
        (format_time_offset(86_400), 41),
    ]
    assert workspace.get_finding_fields("kind") == [("after_stable",)]


@pytest.mark.parametrize("final", [False, True])
def test_record_past_the_wall_clock_counts_without_advancing_the_clock(workspace, replay_records, final):
    now = int(time.time()) - 1
    seconds = [*range(now - 1_200, now + 1, 20), now + 240]
    records = [
        {"id": second, "subject": "a", "occurredAt": format_epoch(second), "observedAt": format_epoch(second)}
        for second in seconds
    ]
    assert replay_records(ROSTERED, records, final=final).balance["accepted"] == len(records)
    assert final or parse_epoch(get_history(workspace).to_dict()["clock"]) == now
    assert sum_missing(workspace) == 0
    assert ("clock_skew", 1) in workspace.get_finding_fields("kind", "count")


def test_until_with_final_expects_the_slots_up_to_it(workspace, replay_records):
    replay_records(ROSTERED, make_readings(4), until=format_time_offset(120), final=True)
    assert workspace.get_assessment_fields("observed", "expected", "is_stable", current=True) == [
        (3, 3, True),
        (1, 3, True),
    ]


def test_a_record_that_until_leaves_unread_is_never_called_missing(workspace, replay_records):
    replay_records(
        ROSTERED, [*make_readings(5), make_event("late", "a", 100, 130)], until=format_time_offset(120), final=True
    )
    assert workspace.get_assessment_fields("verdict", "limited_by", current=True) == [
        ("complete", None),
        ("unknown", "source gap"),
    ]
    assert workspace.get_finding_fields("kind") == [("source_gap",)]


def make_mirrored_readings():
    """Two subjects, one after the other, all observed a month later. `b` lacks its fifth reading."""
    readings = [*make_readings(9), *(reading for reading in make_readings(9, "b") if reading["id"] != "b4")]
    return [reading | {"observedAt": format_time_offset(30 * 86_400)} for reading in readings]


def test_event_time_assesses_a_backfill_by_occurrence(workspace, replay_records):
    workspace.write_file("roster.csv", "subject\na\nb\nsilent\n")
    replay_records(ROSTERED, make_mirrored_readings(), event_time=True, final=True)
    missing = workspace.get_assessment_fields("group", "missing", current=True)
    assert {name: sum(count for group, count in missing if group == name) for name, _ in missing} == {
        "a": 0,
        "b": 1,
        "silent": 9,
    }
    assert set(workspace.get_assessment_fields("late", "limited_by")) == {(0, "lateness not measured")}
    assert workspace.run_cli("verify").returncode == 0


@pytest.mark.long
def test_an_event_time_replay_continues_without_reading_a_record_twice(workspace, replay_records):
    records = [*make_mirrored_readings(), make_event("a0", "collides", 1), {"id": "broken"}]
    first = replay_records(LEARNED, records, event_time=True, until=format_time_offset(70))
    inputs = list(workspace.directory.glob("events*.jsonl"))
    second, third = (workspace.run_replay(*inputs, event_time=True) for _ in range(2))
    assert [run.read for run in (first, second, third)] == [10, 9, 0]
    assert get_history(workspace).duplicates == 0
    assert [json.loads(row["content"])["id"] for row in workspace.query_ledger("refused")] == ["broken", "a0"]


def test_the_summary_of_a_backfill_suggests_event_time(workspace):
    workspace.write_policy(ROSTERED).write_file("roster.csv", "subject\na\nb\n")
    events = workspace.write_file("events.jsonl", make_mirrored_readings())
    assert "replay it with --event-time" in " ".join(
        workspace.run_cli("replay", workspace.policy, events).stdout.split()
    )
    workspace.ledger = workspace.directory / "by-event-time.db"
    assert "--event-time" not in workspace.run_cli("replay", workspace.policy, events, "--event-time").stdout
