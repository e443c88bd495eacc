"""The window that starts at the Unix epoch is not confused with a batch, whose window key is also 0."""

import pytest

from coverage_engine import Selection
from tests.helpers.api_client import ApiClient
from tests.helpers.audit import get_verification_errors

EPOCH = "1970-01-01T00:00:00Z"
CADENCE = 'kind = "cadence"\nwindow = "1h"\nevery = "30m"\nallowed_lateness = "1m"'


def format_time(minutes):
    return f"1970-01-01T{minutes // 60:02}:{minutes % 60:02}:00Z"


def create_reading(subject, occurred, observed):
    times = {"occurredAt": format_time(occurred), "observedAt": format_time(observed)}
    return {"id": f"{subject}{occurred}", "subject": subject, **times}


@pytest.fixture
def epoch_workspace(workspace_per_database):
    readings = [create_reading("a", *times) for times in ((0, 0), (60, 60), (30, 70), (90, 90))]
    workspace_per_database.write_policy(CADENCE).run_replay(readings, until=format_time(130))
    return workspace_per_database


def test_findings_and_evidence_have_epoch_window_start(epoch_workspace):
    api = ApiClient(epoch_workspace)
    assert epoch_workspace.get_finding_fields("kind", "window_start") == [("after_stable", EPOCH)]
    assert [row["window_start"] for row in api.get_all_items("findings", window=EPOCH)] == [EPOCH]
    expected = [EPOCH, format_time(60), EPOCH, format_time(60)]
    assert [row["window_start"] for row in epoch_workspace.query_ledger("explain", "a")] == expected
    assert [row["window_start"] for row in api.get_all_items("evidence", subject="a")] == expected[::-1]


def test_lists_and_rollups_index_epoch_window_by_start(epoch_workspace):
    api, next_window = ApiClient(epoch_workspace), format_time(60)
    assert [(row["start"], row["scopes"]) for row in api.get_all_items("rollups")] == [(next_window, 1), (EPOCH, 1)]
    assert [row["start"] for row in api.get("heatmap", contract="c")["windows"]] == [EPOCH, next_window]
    assert [row["window_start"] for row in api.get_all_items("assessments", to=next_window)] == [EPOCH]
    assert [row["window_start"] for row in api.get_all_items("assessments", **{"from": next_window})] == [next_window]
    assert get_verification_errors(epoch_workspace) == []


def test_as_of_query_returns_open_epoch_scope(epoch_workspace):
    for minutes, window in ((0, EPOCH), (65, format_time(60))):
        scopes = epoch_workspace.query_ledger("open_scopes", Selection(as_of=format_time(minutes)))
        assert [row["window_start"] for row in scopes] == [window]
    assert ApiClient(epoch_workspace).get_all_items("assessments", as_of=EPOCH) == []


def test_flow_reports_newest_event_at_epoch(workspace):
    freshness_rule = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "1m"'
    workspace.write_policy(CADENCE, freshness_rule).run_replay([create_reading("a", 0, 0)])
    (freshness,) = ApiClient(workspace).get("freshness")["items"]
    assert [flow["newest_occurred_at"] for flow in freshness["flows"]] == [EPOCH]
