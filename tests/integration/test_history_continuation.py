"""A history across several replays: skipped input, continuation, amendments, sealing and rejected calls."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from coverage_engine import CoverageError, Ledger, Selection, UsageError
from tests.helpers.workspace import CONFIG, ROOT, format_time_offset, make_event

READINGS = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
RECORDS = [make_event(f"e{n}", "a", 20 * n + 1) for n in range(9)]
DEVICES = (CONFIG / "devices" / "policy.toml", CONFIG / "devices" / "events.jsonl")


def dump_database(ledger):
    with closing(sqlite3.connect(ledger)) as connection:
        return list(connection.iterdump())


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("options", [{}, {"final": True}, {"until": format_time_offset(100)}])
def test_repeated_replay_does_not_change_ledger(workspace, options):
    first = workspace.write_policy(READINGS).run_replay([*RECORDS, "broken"], **options)
    before = dump_database(workspace.ledger)
    again = workspace.run_replay(workspace.write_file("renamed.jsonl", [*RECORDS, "broken"]), **options)
    assert again.read == 0
    assert again.already_read == first.read
    assert dump_database(workspace.ledger) == before


def test_appended_file_is_read_from_stored_offset(workspace):
    content = "".join(json.dumps(record) + "\n" for record in RECORDS)
    workspace.write_policy(READINGS).run_replay(workspace.write_file("log.jsonl", content[: len(content) // 2]))
    grown = workspace.run_replay(workspace.write_file("log.jsonl", content), final=True)
    assert grown.already_read == 4
    assert grown.balance["accepted"] == 5
    assert grown.balance["duplicates"] == 0
    assert workspace.get_assessment_fields("verdict", current=True) == [("complete",)] * 3


def test_identical_files_are_both_read_when_file_name_is_subject(workspace):
    workspace.write_policy(READINGS, '[input.fields]\nsubject = "_file"')
    workspace.run_replay(
        *(workspace.write_file(name, f"occurredAt\n{format_time_offset(1)}\n") for name in ("x.csv", "y.csv")),
        final=True,
    )
    assert workspace.get_assessment_fields("group", "events", current=True) == [("x.csv", 1), ("y.csv", 1)]


def test_end_of_file_leaves_scopes_open_for_later_replay(workspace):
    workspace.write_policy(READINGS).run_replay(RECORDS[:1] + RECORDS[2:5])
    assert [row["window_start"] for row in workspace.query_ledger("open_scopes")] == [format_time_offset(60)]
    workspace.run_replay(workspace.write_file("late.jsonl", RECORDS[1:2]))
    assert workspace.get_assessment_fields("status", "known_at", "missing") == [
        ("preliminary", format_time_offset(60), 1),
        ("corrected", format_time_offset(82), 0),
    ]


def test_sealed_history_rejects_new_input(workspace):
    workspace.write_policy(READINGS).run_replay(RECORDS[:3], final=True)
    with pytest.raises(UsageError, match=r"sealed.*Raise the policy's `version`"):
        workspace.run_replay(RECORDS)


def test_changed_rule_requires_new_version_and_views_show_latest_version(workspace):
    workspace.write_policy(READINGS).run_replay(RECORDS, final=True)
    with pytest.raises(UsageError, match=r'contract\.c\.every: "20s" -> "30s"'):
        workspace.write_policy(READINGS.replace("20s", "30s")).run_replay(RECORDS)
    workspace.write_policy(READINGS.replace("20s", "30s"), version=2).run_replay(RECORDS, until=format_time_offset(60))
    assert workspace.get_assessment_fields("window_start", "policy_version", current=True) == [
        (format_time_offset(60), 1),
        (format_time_offset(120), 1),
        (format_time_offset(0), 2),
    ]


def test_edited_roster_is_applied_as_amendment(workspace):
    workspace.write_policy(READINGS + 'expected = "roster.csv"').write_file("roster.csv", "subject\na\nb\n")
    workspace.run_replay(RECORDS, until=format_time_offset(200))
    workspace.write_file("roster.csv", f"subject,valid_to\na,\nb,{format_time_offset(80)}\n")
    workspace.run_replay(RECORDS)
    corrections = [
        row
        for row in workspace.get_assessment_fields("known_at", "group", "window_start", "expected", "statement")
        if row[0] > format_time_offset(200)
    ]
    assert [row[1:4] for row in corrections] == [("b", format_time_offset(60), 1), ("b", format_time_offset(120), None)]
    assert corrections[1][4] == "Corrected by an amendment: 0 slots filled; unknown completeness."


def test_edited_batch_file_is_applied_as_amendment(workspace):
    workspace.write_policy('kind = "population"\nexpected = "due.csv"\nallowed_lateness = "1h"')
    workspace.write_file("due.csv", f"subject,deadline\na,{format_time_offset(10)}\nb,{format_time_offset(50)}\n")
    events = [make_event("1", "a", 20), make_event("2", "c", 30)]
    workspace.run_replay(events, until=format_time_offset(60))
    workspace.write_file("due.csv", f"subject,deadline\na,{format_time_offset(10)}\nc,{format_time_offset(50)}\n")
    workspace.run_replay(events)
    revisions = workspace.get_assessment_fields("known_at", "observed", "observed_by_deadline", "unexpected")
    assert revisions == [(format_time_offset(50), 1, 0, 1), (format_time_offset(61), 2, 1, 0)]
    assert [row["subject"] for row in workspace.query_ledger("missing", Selection(revision=1))] == ["b"]


def test_non_database_file_is_rejected_as_ledger(workspace):
    workspace.ledger = workspace.write_policy(READINGS).write_file("notes.txt", "not a database, " * 20)
    with pytest.raises(UsageError, match="not a database"):
        workspace.run_replay(RECORDS)


def read_results(ledger):
    with Ledger(ledger) as reader:
        return reader.assessments().rows(), reader.findings().rows(), reader.histories()[0].balance


@pytest.mark.long
def test_killed_and_resumed_replay_matches_uninterrupted_replay(workspace):
    def build_command(ledger):
        paths = ", ".join(repr(str(path)) for path in DEVICES)
        call = f"flows.replay:flow({paths}, ledger={str(ledger)!r}, final=True, step_bytes=3000)"
        return [sys.executable, "-m", "bytewax.run", call]

    def read_clocks():
        try:
            with Ledger(workspace.ledger) as reader:
                return [history.clock for history in reader.histories()]
        except CoverageError:
            return None

    subprocess.run(build_command(workspace.directory / "whole.db"), cwd=ROOT, check=True)
    rng, kill_count = random.Random(1), 0
    while kill_count < 8:
        before = read_clocks()
        environment = os.environ | {"TMPDIR": str(workspace.directory)}
        process = subprocess.Popen(build_command(workspace.ledger), cwd=ROOT, env=environment)
        while read_clocks() == before and process.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.random() * 0.08)
        process.kill()
        if process.wait() == 0:
            break
        kill_count += 1
    subprocess.run(build_command(workspace.ledger), cwd=ROOT, check=True)
    assert kill_count >= 2
    assert read_results(workspace.ledger) == read_results(workspace.directory / "whole.db")


def test_records_before_start_give_unknown_instead_of_missing(workspace):
    workspace.write_policy(READINGS + 'expected = "roster.csv"').write_file("roster.csv", "subject\na\n")
    workspace.run_replay(RECORDS, start=format_time_offset(30), until=format_time_offset(100))
    assert workspace.run_replay(RECORDS, final=True).unread == 2
    assert workspace.get_assessment_fields("verdict", "limited_by", current=True) == [
        ("unknown", "source gap"),
        *[("complete", None)] * 2,
    ]


def test_start_in_future_is_rejected(workspace):
    with pytest.raises(UsageError, match="in the future"):
        workspace.write_policy(READINGS).run_replay(RECORDS, start="2462-01-01T00:00:00Z")


def test_invalid_row_appended_to_file_is_refused(workspace):
    workspace.write_policy(READINGS).run_replay(RECORDS)
    assert workspace.run_replay([*RECORDS, "broken"]).balance["refused"] == 1


def test_history_command_formats_deadline_in_year_9999(workspace):
    workspace.write_policy(
        'kind = "population"\nexpected = "due.csv"\nallowed_lateness = "1h"', '[input]\ntimezone = "Asia/Tokyo"'
    )
    workspace.write_file("due.csv", "subject,deadline\na,9999-12-31T23:59:59Z\n")
    workspace.run_replay(RECORDS, final=True)
    assert workspace.run_cli("history").returncode == 0


def test_file_argument_is_assigned_to_input_by_directory(workspace):
    workspace.write_policy(READINGS, '[inputs.x]\nfiles = "x/*.jsonl"\n[inputs.y]\nfiles = "y/*.jsonl"')
    (workspace.directory / "y").mkdir()
    workspace.run_replay(workspace.write_file("y/1.jsonl", RECORDS[:1]))
    assert [row["source"] for row in workspace.query_ledger("explain", "a")] == ["y"]
