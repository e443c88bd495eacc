"""What `wait` requires by default, and the counts that it prints."""

import json

import pytest
from typer.testing import CliRunner

from coverage_engine import waive
from coverage_engine.cli.app import app
from tests.helpers.workspace import format_time_offset, make_event

BATCH_CONTRACT = 'kind = "population"\ndeclared_by = "declared"\nallowed_lateness = "1m"\n'


def replay_batch(workspace, arrived_subjects, settings=""):
    declaration = make_event("d", "batch", 0, type="declared", subjects=["a", "b"], deadline=format_time_offset(60))
    workspace.write_policy(BATCH_CONTRACT + settings).run_replay(
        [declaration, *(make_event(name, name, 1) for name in arrived_subjects)], final=True
    )


def run_wait(workspace, *options):
    return CliRunner().invoke(app, ["wait", "--contract", "c", "--ledger", str(workspace.ledger), *options])


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("arrived_subjects", "settings", "options", "exit_code", "verdict"),
    [
        ("", "", (), 1, "Not stable and complete: 1 of 1 scope."),
        ("ab", "", (), 0, "1 scope matched: stable and complete."),
        ("", "target = 0.5", (), 1, "Not stable and on target: 1 of 1 scope."),
        ("a", "target = 0.5", (), 0, "1 scope matched: stable and on target."),
        ("", "", ("--require", "stable"), 0, "1 scope matched: stable."),
    ],
)
def test_wait_requires_stable_and_complete_or_target_by_default(
    workspace, arrived_subjects, settings, options, exit_code, verdict
):
    replay_batch(workspace, arrived_subjects, settings)
    result = run_wait(workspace, *options)
    assert result.exit_code == exit_code
    assert verdict in result.stdout
    assert f"{len(arrived_subjects)} of 2 observed, {2 - len(arrived_subjects)} missing." in result.stdout


def test_wait_counts_waived_subjects_as_complete(workspace_per_database):
    replay_batch(workspace_per_database, "a")
    waive(workspace_per_database.ledger, subjects=["b"], reason="Sent by post", author="Ada")
    assert "1 of 2 observed, 0 missing, 1 waived." in run_wait(workspace_per_database).stdout
    result = json.loads(run_wait(workspace_per_database, "--json").stdout)
    assert result["is_met"]
    assert result["counts"] == {"expected": 2, "observed": 1, "missing": 0, "waived": 1, "unknown": 0}


@pytest.mark.parametrize("settings", ["", "target = 0.5"])
def test_wait_fails_on_unknown_verdict(workspace, settings):
    workspace.write_policy(f'kind = "cadence"\nwindow = "1m"\nallowed_lateness = "1m"\n{settings}')
    workspace.run_replay([make_event("1", "a", 1)], final=True)
    result = run_wait(workspace)
    assert result.exit_code == 1
    assert "Completeness is unknown for 1 scope." in result.stdout
