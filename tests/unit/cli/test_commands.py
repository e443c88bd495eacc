"""The output and the exit status of the commands that replay, query and export."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import polars as pl
import pytest
import typer.main

from coverage_engine.cli.app import app
from tests.helpers.cli import run_cli
from tests.helpers.workspace import CONFIG, Workspace, format_time_offset, make_event

NORDIC_FILES = (CONFIG / "nordic" / "policy.toml", CONFIG / "nordic" / "events.jsonl")
ALL_SELECTION_OPTIONS = (
    "--policy --policy-version --contract --tenant --environment --group --window --revision --as-of"
)


@pytest.fixture(scope="module")
def nordic_workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("nordic"))
    workspace.replay_output = workspace.run_cli("replay", *NORDIC_FILES, "--final").stdout
    return workspace


def test_replay_prints_balance_and_findings(nordic_workspace):
    assert (
        "287 records read = 286 accepted + 1 duplicates + 0 collisions + 0 refused + 0 irrelevant"
        in nordic_workspace.replay_output
    )
    assert [line.split()[:3] for line in nordic_workspace.replay_output.splitlines() if "after_stable" in line] == [
        ["after_stable", "2", "3"]
    ]


def test_query_commands_print_tables(nordic_workspace):
    assert "09:24:00 incomplete 139 137 Corrected with late data" in " ".join(
        nordic_workspace.run_cli("history", "batch-0311").stdout.split()
    )
    assert "doc-142" in nordic_workspace.run_cli("missing", "--as-of", "2026-03-11 09:15").stdout
    explanation = nordic_workspace.run_cli("explain", "doc-138").stdout
    assert all(text in explanation for text in ("09:07:02", "09:24:00", "nordic://log/rcpt-138", "row 283"))
    assert "sealed" in nordic_workspace.run_cli("status").stdout


def test_query_commands_print_json(nordic_workspace):
    first_revision = json.loads(nordic_workspace.run_cli("history", "--json").stdout)[0]
    assert len(json.loads(nordic_workspace.run_cli("missing", first_revision["id"], "--json").stdout)) == 5
    explanation = json.loads(nordic_workspace.run_cli("explain", first_revision["id"], "--json").stdout)
    assert len(explanation["records"]) == 282
    assert explanation["cursors"] == [{"file": str(NORDIC_FILES[1]), "row": 282}]
    assert json.loads(nordic_workspace.run_cli("status", "--json").stdout)["histories"][0]["scopes"]["stable"] == 1


def test_export_formats_match_sql_views(nordic_workspace):
    jsonl_rows = [json.loads(line) for line in nordic_workspace.run_cli("export", "assessments").stdout.splitlines()]
    csv_rows = list(
        csv.DictReader(io.StringIO(nordic_workspace.run_cli("export", "assessments", "--format", "csv").stdout))
    )
    nordic_workspace.run_cli("export", "assessments", "--format", "parquet", "--current", "-o", "current.parquet")
    with closing(sqlite3.connect(nordic_workspace.ledger)) as connection:
        view_rows = connection.execute("SELECT id, known_at, missing FROM assessments ORDER BY revision").fetchall()
        assert connection.execute("SELECT revision FROM current_assessments").fetchall() == [(5,)]
        assert connection.execute('SELECT sum("count") FROM findings').fetchall() == [(3,)]
    assert [(row["id"], row["known_at"], row["missing"]) for row in jsonl_rows] == view_rows
    assert [(row["id"], row["known_at"], int(row["missing"])) for row in csv_rows] == view_rows
    assert pl.read_parquet(nordic_workspace.directory / "current.parquet")["id"].to_list() == [view_rows[-1][0]]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing", "batch-9999"], "No scope"),
        (["history", "--as-of", "noon"], '--as-of: "noon" is no time'),
        (["replay", NORDIC_FILES[0], "absent.jsonl"], "No such file"),
        (["replay", *NORDIC_FILES, "--until", "noon"], '--until: "noon" is no time'),
    ],
)
def test_invalid_arguments_exit_2_without_traceback(nordic_workspace, arguments, expected_message):
    process = nordic_workspace.run_cli(*arguments)
    assert process.returncode == 2
    assert expected_message in process.stderr
    assert "Traceback" not in process.stderr


def test_read_command_does_not_create_ledger(workspace):
    assert run_cli("status", cwd=workspace.directory).returncode == 2
    assert list(workspace.directory.iterdir()) == []


def test_output_escapes_markup_control_codes_and_formulas(workspace):
    subjects = ["=1+1", "[bold]x[/]", "\x1b[2Jx", "a/b%2F'--"]
    workspace.write_policy('kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "0s"')
    workspace.run_replay(
        [make_event(subject, subject, 0) for subject in subjects], until=format_time_offset(60), final=True
    )
    output = workspace.run_cli("history").stdout
    assert "[bold]x[/]" in output
    assert "\x1b" not in output
    assert ",'=1+1," in workspace.run_cli("export", "assessments", "--format", "csv").stdout
    ((assessment_id, _),) = [row for row in workspace.get_assessment_fields("id", "group") if row[1] == subjects[3]]
    assert json.loads(workspace.run_cli("missing", assessment_id, "--json").stdout)[0]["subject"] == subjects[3]


def test_missing_with_limit_shows_gap_and_full_count(workspace):
    workspace.write_policy('kind = "cadence"\nwindow = "2m"\nevery = "20s"\nallowed_lateness = "1m"')
    times = dict.fromkeys("abc", (0, 20, 40, 60, 80)) | {"z": (0, 40, 80)}
    workspace.run_replay(
        [make_event(f"{name}{time}", name, time) for name in times for time in times[name]],
        until=format_time_offset(90),
    )
    output = workspace.run_cli("missing", "--limit", 1).stdout
    assert "c / z from 2026-03-11 08:00:00 (policy test v1), still open: 2 unknown" in output
    assert "Only the first 1 rows" in output


def test_explain_prints_session_and_sequence_number(workspace):
    workspace.write_policy('kind = "sequence"\nwindow = "1m"\nallowed_lateness = "1m"')
    workspace.run_replay([make_event("e", "a", 1, sequence=7, session="x")])
    assert "  session    x\n  sequence   7\n" in workspace.run_cli("explain", "a").stdout


@pytest.mark.parametrize(
    ("command_name", "expected_options"),
    [
        ("status", "--policy --policy-version"),
        ("waivers", "--policy --policy-version"),
        ("waive", "--policy --policy-version --contract --tenant --environment --group"),
        ("wait", "--policy --policy-version --contract --tenant --environment --group --window"),
        ("export", "--policy --policy-version --contract --tenant --environment --group --window --as-of"),
        ("history", "--policy --policy-version --contract --tenant --environment --group --window --as-of"),
        ("missing", ALL_SELECTION_OPTIONS),
        ("explain", ALL_SELECTION_OPTIONS),
    ],
)
def test_command_has_exactly_its_selection_options(command_name, expected_options):
    command = typer.main.get_command(app).commands[command_name]
    options = {option for parameter in command.params for option in parameter.opts}
    assert options & set(ALL_SELECTION_OPTIONS.split()) == set(expected_options.split())
