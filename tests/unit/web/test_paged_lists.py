"""The API's pages and summaries, compared with unpaged queries. PostgreSQL runs with the services."""

import json
from collections import Counter

import pytest

from coverage_engine import Selection
from coverage_engine.query import paged_lists, rollups
from coverage_engine.query.recompute import subject_evidence
from tests.helpers.api_client import ApiClient, write_fleet_events
from tests.helpers.services import create_database
from tests.helpers.workspace import Workspace, format_time_offset, parse_time_offset

UNTIL = format_time_offset(290)
AS_OF_TIMES = [None, format_time_offset(100), format_time_offset(200)]


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def fleet(tmp_path_factory, request):
    workspace = Workspace(tmp_path_factory.mktemp("fleet"))
    if request.param == "postgresql":
        workspace.ledger = create_database()
    workspace.events = write_fleet_events(workspace)
    workspace.run_replay(workspace.events, until=format_time_offset(125), step_bytes=60_000)
    workspace.run_replay(workspace.events, until=UNTIL, step_bytes=60_000)
    workspace.api = ApiClient(workspace)
    return workspace


@pytest.fixture(params=["default", "small"])
def scan_limits(request, monkeypatch):
    """Small scan limits truncate pages, as a large ledger does."""
    if request.param == "small":
        for name, value in {"MAX_SCANNED_ROWS": 150, "_MIN_LARGE_WINDOW_SCOPES": 50, "_MAX_SCANNED_WINDOWS": 2}.items():
            monkeypatch.setattr(paged_lists, name, value)
        monkeypatch.setattr(subject_evidence, "_BYTES_PER_RANGE", 1)
        monkeypatch.setattr(subject_evidence, "_MAX_SCAN_BYTES_PER_PAGE", 1)
        monkeypatch.setattr(rollups, "_PERIODS_PER_READ", 1)


def list_current_assessments(workspace, as_of=None):
    return workspace.query_ledger("assessments", Selection(as_of=as_of), current=True)


def list_ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.long(except_cases=[0, 2, 4, 15])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"order": "asc", "as_of": format_time_offset(200)},
        {"verdict": "incomplete"},
        {"verdict": "unknown", "as_of": format_time_offset(200)},
        {"is_stable": False, "status": "corrected"},
        {"group": "d041", "limit": 1},
        {"window": format_time_offset(60), "order": "asc"},
        {"current": False, "group": "d007", "limit": 2},
        {
            "current": False,
            "status": "preliminary",
            "from": format_time_offset(60),
            "to": format_time_offset(180),
            "order": "asc",
        },
    ],
    ids=str,
)
def test_assessment_pages_return_each_match_once_in_order(fleet, scan_limits, parameters):
    rows = fleet.query_ledger(
        "assessments", Selection(as_of=parameters.get("as_of")), current=parameters.get("current", True)
    )
    field_filters = {
        name: parameters[name] for name in ("verdict", "status", "is_stable", "group") if name in parameters
    }
    low, high = (
        parameters.get("from", parameters.get("window", "")),
        parameters.get("to", format_time_offset(61) if "window" in parameters else "3"),
    )
    matches = [row for row in rows if row.items() >= field_filters.items() and low <= row["window_start"] < high]
    matches.sort(
        key=lambda row: (row["window_start"], row["group"], row["revision"]), reverse="order" not in parameters
    )
    assert matches
    assert list_ids(fleet.api.get_all_items("assessments", **{"limit": 90} | parameters)) == list_ids(matches)


@pytest.mark.parametrize("as_of", AS_OF_TIMES)
@pytest.mark.parametrize(("every", "length"), [(None, 60), ("2m", 120)])
def test_rollups_sum_current_assessments(fleet, scan_limits, as_of, every, length):
    totals = {}
    for row in list_current_assessments(fleet, as_of):
        counts = {name: row[name] or 0 for name in ("expected", "observed", "missing")}
        counts |= {"scopes": 1, row["verdict"]: 1, "stable" if row["is_stable"] else row["status"]: 1}
        totals.setdefault(
            format_time_offset(parse_time_offset(row["window_start"]) // length * length), Counter()
        ).update(counts)
    rollup_rows = fleet.api.get_all_items("rollups", every=every, as_of=as_of, limit=2)
    assert [row["start"] for row in rollup_rows] == sorted(totals, reverse=True)
    for row in rollup_rows:
        counts = {name: count for name, count in row.items() if isinstance(count, int) and name != "policy_version"}
        assert Counter(counts) == totals[row["start"]]


@pytest.mark.parametrize("as_of", AS_OF_TIMES)
def test_heatmap_cells_match_current_assessments(fleet, as_of):
    heatmap = fleet.api.get("heatmap", contract="c", rows=200, as_of=as_of)
    cells = {
        (row["first"]["group"], window["start"]): None if row["unknown"][number] else row["missing"][number]
        for row in heatmap["rows"]
        for number, window in enumerate(heatmap["windows"])
        if row["scopes"][number]
    }
    assert cells == {
        (row["group"], row["window_start"]): row["missing"] for row in list_current_assessments(fleet, as_of)
    }


def test_heatmap_aggregates_row_buckets_and_orders_by_missing(fleet):
    heatmap = fleet.api.get("heatmap", contract="c", rows=6, prefix="d")
    assert [(row["first"]["group"], row["silent"][2]) for row in heatmap["rows"][1:4]] == [
        ("d020", 0),
        ("d040", 20),
        ("d060", 0),
    ]
    worst = fleet.api.get("heatmap", contract="c", order="missing", count=20, windows=1, to=format_time_offset(180))
    assert [row["first"]["group"] for row in worst["rows"]] == [f"d0{number}" for number in range(40, 60)]


@pytest.mark.long(except_cases=[0])
def test_open_scopes_as_of_match_ledger_stopped_at_that_time(fleet, scan_limits, workspace):
    workspace.policy = fleet.policy
    workspace.run_replay(fleet.events, until=format_time_offset(150))
    expected_scopes = ApiClient(workspace).get_all_items("open", limit=70)
    assert len(expected_scopes) == 121
    assert fleet.api.get_all_items("open", as_of=format_time_offset(150), limit=70) == expected_scopes
    assert (
        fleet.api.get("coverage", scope=expected_scopes[7]["scope"], as_of=format_time_offset(150)).items()
        >= expected_scopes[7].items()
    )


def test_evidence_pages_are_ordered_newest_first(fleet, scan_limits):
    events = [json.loads(line) for line in fleet.events.read_text().splitlines()]
    known = sorted((row["observedAt"], row["id"]) for row in events if row["subject"] == "d007")
    for as_of in (UNTIL, format_time_offset(100)):
        rows = fleet.api.get_all_items("evidence", subject="d007", limit=4, as_of=as_of)
        assert sorted((row["known_at"], row["id"]) for row in rows) == [row for row in known if row[0] <= as_of]
        assert rows == sorted(rows, key=lambda row: row["known_at"], reverse=True)


def test_findings_paginate_in_ascending_and_descending_order(fleet, scan_limits):
    rows = fleet.query_ledger("findings")
    assert len(rows) > 10
    assert list_ids(fleet.api.get_all_items("findings", limit=7, order="asc")) == list_ids(rows)
    last = rows[-1]
    assert (
        list_ids(fleet.api.get_all_items("findings", group=last["group"], window=last["window_start"]))[0] == last["id"]
    )
    assert fleet.api.get_all_items("findings/records", id=last["id"]) == last["records"]


def test_change_feed_returns_each_change_once_and_resumes_from_cursor(fleet):
    changes, page = [], {"next": None, "caught_up": False}
    while not page["caught_up"]:
        page = fleet.api.get("changes", cursor=page["next"], limit=333)
        changes += page["items"]
    for kind in ("assessment", "finding"):
        assert list_ids(change["data"] for change in changes if change["type"] == kind) == list_ids(
            fleet.query_ledger(f"{kind}s")
        )
    assert fleet.api.get("changes", cursor=page["next"]) == {"items": [], "next": page["next"], "caught_up": True}
    streamed = fleet.api.client.get(
        "/api/v1/changes/stream?follow=false", headers={"Last-Event-ID": changes[-4]["cursor"]}
    ).text
    data = [json.loads(line[6:]) for line in streamed.splitlines() if line.startswith("data: ")]
    assert data == [change["data"] for change in changes[-3:]]
