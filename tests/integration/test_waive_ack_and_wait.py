"""`waive`, `ack` and `wait`, from the command line and the API."""

import json
import time

import httpx
import pytest

from coverage_engine import Ledger, Selection, UsageError
from coverage_engine.query.wait import wait_for_scopes
from tests.helpers.api_client import AUTH_HEADERS, NORDIC_SCOPE_ID, ApiClient, replay_nordic
from tests.helpers.services import WorkerProcess, format_epoch, wait_for_clock, wait_until
from tests.helpers.workspace import format_time_offset, make_event

READINGS_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "1m"'
WAIVED_STATEMENT = 'Corrected by a waiver, granted by Ada ("Sent by post"): 141 of 142 accepted, 1 waived.'
REVOKED_STATEMENT = 'Corrected by the revocation of a waiver, by Bo ("It was not"): 141 of 142 accepted, 1 unknown.'


def test_waive_command_appends_corrections_for_grant_and_revocation(workspace):
    replay_nordic(workspace, until=format_time_offset(32 * 60))
    waive_run = workspace.run_cli("waive", "doc-142", "--reason", "Sent by post", "--author", "Ada")
    assert "Waiver 1 of nordic v3 is granted, as known at 2026-03-11 09:32:01" in waive_run.stdout
    assert workspace.query_ledger("missing") == []
    workspace.run_cli("waive", "--revoke", 1, "--reason", "It was not", "--author", "Bo")
    assert workspace.get_assessment_fields("revision", "status", "verdict", "statement")[4:] == [
        (5, "corrected", "complete", WAIVED_STATEMENT),
        (6, "corrected", "incomplete", REVOKED_STATEMENT),
    ]
    assert all(text in workspace.run_cli("waivers").stdout for text in ("doc-142", "Sent by post", "Bo"))


def test_api_grants_and_revokes_waiver(workspace):
    api = ApiClient(replay_nordic(workspace, until=format_time_offset(32 * 60)))
    assert api.post("waivers", subjects=["doc-142"], reason="Sent by post", author="Ada")["corrections"] == 1
    assert [(row["waived"], row["missing"]) for row in api.get_all_items("rollups")] == [(1, 0)]
    api.post("revocations", number=1, reason="It was not", author="Bo")
    assert [row["statement"] for row in api.get_all_items("history", scope=NORDIC_SCOPE_ID)[4:]] == [
        WAIVED_STATEMENT,
        REVOKED_STATEMENT,
    ]
    assert [len(api.get_all_items("missing", scope=NORDIC_SCOPE_ID, revision=revision)) for revision in (4, 5, 6)] == [
        1,
        0,
        1,
    ]
    revokers = [
        [row["revoked_by"] for row in api.get_all_items("waivers", as_of=format_time_offset(1920 + second))]
        for second in range(3)
    ]
    assert revokers == [[], [None], ["Bo"]]
    repeated_response = api.client.post(
        "/api/v1/revocations", json={"number": 1, "reason": "x", "author": "x"}, headers=AUTH_HEADERS
    )
    assert repeated_response.status_code == 400
    assert repeated_response.json() == {"detail": "Waiver 1 is already revoked."}


@pytest.mark.long
def test_running_worker_applies_waiver_and_serves_metrics(workspace):
    now = time.time()
    workspace.write_policy('kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "0s"')
    declaration = {"id": "1", "type": "Declared", "batch": "b", "subjects": ["a"], "deadline": format_epoch(now - 8)}
    events = workspace.write_file(
        "live.jsonl", [declaration | {"occurredAt": format_epoch(now - 9), "observedAt": format_epoch(now - 9)}]
    )
    with WorkerProcess(workspace, events, "--metrics", 0) as worker:
        wait_for_clock(workspace, now - 5)
        ApiClient(workspace).post("waivers", subjects=["a"], reason="Cancelled", author="Ada")
        assert wait_until(lambda: workspace.get_assessment_fields("waived")[1:]) == [(1,)]
        url = json.loads(worker.log.read_text().splitlines()[0])["url"]
        wait_until(lambda: httpx.get(f"{url}/readyz", trust_env=False).status_code == 200)
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text
        assert 'coverage_worker_state{policy="test",state="running",version="1"} 1.0' in metrics
        assert worker.stop()[0] == 0


def test_acknowledgement_changes_no_assessment(workspace):
    api = ApiClient(replay_nordic(workspace))
    acknowledgement = api.post("acknowledgements", contract="receipts", duration="2h", reason="Known", author="Ada")
    assert acknowledgement["policy_id"] == "nordic"
    assert acknowledgement["author"] == "Ada"
    assert (
        "Silenced the alerts of"
        in workspace.run_cli("ack", "--contract", "receipts", "--for", "1h", "--reason", "x").stdout
    )
    assert workspace.run_cli("ack", "0123456789ab", "--reason", "x").returncode == 2
    assert len(workspace.get_assessment_fields("id")) == 5


def test_wait_returns_when_all_matching_scopes_are_stable(workspace):
    events = workspace.write_policy(READINGS_CONTRACT).write_file(
        "all.jsonl", [make_event("1", "a", 1), make_event("2", "a", 31), make_event("3", "b", 2)]
    )
    workspace.run_replay(events, until=format_time_offset(10))
    pending_replay_ends = [format_time_offset(70), format_time_offset(120)]
    window = Selection(contract="c", window=format_time_offset(0))
    with Ledger(workspace.ledger) as ledger:
        stable = wait_for_scopes(
            ledger,
            window,
            ["stable"],
            600,
            sleep=lambda _: workspace.run_replay(events, until=pending_replay_ends.pop(0)),
        )
        complete = wait_for_scopes(ledger, window, ["stable", "complete"], 0)
    assert stable.is_met
    assert stable.scopes == 2
    assert pending_replay_ends == []
    assert not complete.is_met
    assert complete.examples["group"].to_list() == ["b"]
    arguments = ("wait", "--contract", "c", "--require", "stable", "--timeout", 0, "--window")
    matching_run = workspace.run_cli(*arguments, format_time_offset(0))
    unmatched_run = workspace.run_cli(*arguments, format_time_offset(-60))
    assert matching_run.returncode == 0
    assert unmatched_run.returncode == 1
    assert "no scope matches" in unmatched_run.stdout


@pytest.mark.parametrize(
    ("selection", "require", "error_pattern"),
    [
        (Selection(contract="cc"), "stable", 'no contract "cc"'),
        (Selection(contract="c"), "stabel", 'Did you mean "stable"'),
        (Selection(contract="c"), "target", "has no `target`"),
        (Selection(contract="c", window=format_time_offset(7)), "stable", f"starts at {format_time_offset(0)}"),
    ],
)
def test_wait_rejects_unsatisfiable_request(workspace, selection, require, error_pattern):
    workspace.write_policy(READINGS_CONTRACT).run_replay([make_event("1", "a", 1)])
    with Ledger(workspace.ledger) as ledger, pytest.raises(UsageError, match=error_pattern):
        wait_for_scopes(ledger, selection, [require], 0)
