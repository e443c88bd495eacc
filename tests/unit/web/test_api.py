"""The API's responses for the Nordic example, its errors and its access control."""

import csv
import io
import json

import pytest

from coverage_engine import UsageError
from coverage_engine.web.auth import AccessPolicy
from tests.helpers.api_client import AUTH_HEADERS, NORDIC_SCOPE_ID, TOKEN, ApiClient, replay_nordic
from tests.helpers.workspace import CONFIG, Workspace, format_time_offset, make_event

MISSING_SUBJECTS = [f"doc-{number}" for number in range(138, 143)]
CADENCE_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "0s"'


@pytest.fixture(scope="module")
def nordic(tmp_path_factory):
    return replay_nordic(Workspace(tmp_path_factory.mktemp("nordic")))


@pytest.fixture(scope="module")
def api(nordic):
    return ApiClient(nordic)


def select_fields(rows, *names):
    """Returns the values of the fields `names` of each of `rows`."""
    return [tuple(row[name] for name in names) for row in rows]


def test_assessments_returns_latest_revision_as_of_requested_time(api):
    assert select_fields(api.get_all_items("assessments"), "scope", "revision") == [(NORDIC_SCOPE_ID, 5)]
    assert select_fields(api.get_all_items("assessments", as_of="2026-03-11 09:25"), "observed", "superseded_by") == [
        (139, None)
    ]
    assert api.get_all_items("assessments", as_of="2026-03-11 09:09") == []
    history = api.get_all_items("history", scope=NORDIC_SCOPE_ID, as_of="2026-03-11T08:25:00Z")
    assert select_fields(history, "id", "superseded_by") == [
        (f"{NORDIC_SCOPE_ID}/1", f"{NORDIC_SCOPE_ID}/2"),
        (f"{NORDIC_SCOPE_ID}/2", None),
    ]


def test_coverage_as_of_before_deadline_returns_open_scope(api):
    view = api.get("coverage", scope=NORDIC_SCOPE_ID, as_of="2026-03-11 09:09")
    assert view["status"] == "open"
    assert view["id"] is None
    assert view["observed"] == 137
    assert view["expected"] == 142
    assert [row["subject"] for row in view["lacking"]["items"]] == MISSING_SUBJECTS
    assert select_fields(api.get_all_items("open", as_of="2026-03-11 09:09"), "scope", "observed") == [
        (NORDIC_SCOPE_ID, 137)
    ]
    assert api.get_all_items("open", as_of="2026-03-11 09:10") == []


def test_coverage_of_superseded_revision_has_all_fields(api):
    view = api.get("coverage", scope=f"{NORDIC_SCOPE_ID}/2")
    expected_fields = json.loads((CONFIG / "nordic" / "expected.jsonl").read_text().splitlines()[1])
    assert view.items() >= expected_fields.items()
    assert view["stable_due"] == format_time_offset(1800)
    assert view["watermark"] == format_time_offset(1440)
    assert view["allowed_lateness_s"] == 1200
    assert view["policy_version"] == 3
    assert [cursor["row"] for cursor in view["cursors"]] == [284]
    assert [
        row["subject"] for row in api.get_all_items("missing", scope=NORDIC_SCOPE_ID, revision=1, limit=2)
    ] == MISSING_SUBJECTS


def test_search_finds_a_subject_and_its_evidence(api):
    assert select_fields(api.get("search", q="C-138")["items"], "name", "type") == [("doc-138", "subject")]
    assert select_fields(api.get("search", q="batch")["items"], "name", "type") == [("batch-0311", "batch")]
    assert select_fields(api.get_all_items("evidence", subject="doc-138"), "id", "effect", "scope") == [
        ("rcpt-138", "counted", NORDIC_SCOPE_ID),
        ("gen-138", "counted", NORDIC_SCOPE_ID),
        (None, "listed", NORDIC_SCOPE_ID),
    ]


def test_overview_health_checks_are_independent(api):
    def get_check_answers(as_of):
        return [check["answer"] for check in api.get("overview", as_of=as_of)["items"][0]["questions"]]

    assert get_check_answers("2026-03-11 09:09") == ["yes", "yes", "unknown", "unknown", "unknown"]
    assert get_check_answers("2026-03-11 09:15") == ["yes", "yes", "unknown", "no", "no"]
    assert get_check_answers("2026-03-11 09:30") == ["yes", "yes", "unknown", "no", "yes"]
    assert get_check_answers(None) == ["yes", "yes", "unknown", "yes", "yes"]


def test_overview_as_of_counts_only_findings_known_then(workspace):
    freshness_rules = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "30s"'
    workspace.write_policy(CADENCE_CONTRACT, freshness_rules).run_replay(
        [make_event("1", "a", 1), make_event("1", "b", 70), make_event("2", "a", 100)]
    )
    api = ApiClient(workspace)
    answers = [api.get("overview", as_of=format_time_offset(second))["items"][0]["questions"] for second in (10, 80)]
    assert [(checks[0]["answer"], checks[2]["answer"]) for checks in answers] == [("yes", "yes"), ("no", "no")]
    assert select_fields(api.get("freshness", as_of=format_time_offset(80))["items"][0]["flows"], "name", "state") == [
        ("input/event", "stale")
    ]
    assert [row["state"] for row in api.get_all_items("freshness/changes", order="asc")] == ["fresh", "stale", "fresh"]
    assert [api.get_all_items("open", as_of=format_time_offset(second))[0]["limited_by"] for second in (10, 50)] == [
        None,
        "stale flow input/event",
    ]


def test_advice_returns_corrections_by_allowed_lateness(api):
    curve = api.get("advice", contract="receipts")["curve"]
    corrected = {row["allowed_lateness_s"]: row["stable_corrected"] for row in curve if row["watermark_delay_s"] == 0}
    assert corrected[1200] == 1
    assert corrected[1800] == 0


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("assessments?limit=1001", 422, "limit: Input should be less than or equal to 1000"),
        ("assessments?as_of=noon", 400, 'as_of: "noon" is no time'),
        ("assessments?cursor=abc", 400, "That cursor did not come from this list"),
        ("assessments?contract=reciepts", 404, 'Did you mean "receipts"?'),
        ("findings?policy=other", 404, "It holds nordic v3"),
        ("missing?scope=nordic/v3/receipts///batch-9999/0", 404, "There is no such scope"),
        ("history?scope=nordic/v3/receipts///batch-9999/0", 404, "There is no such scope"),
        (f"missing?scope={NORDIC_SCOPE_ID}&revision=6", 404, "There is no such revision"),
        ("rollups?every=7m", 400, "divide an hour or a day"),
        ("changes/stream?cursor=abc", 400, "That cursor"),
    ],
)
def test_invalid_request_returns_status_and_cause(api, path, status, message):
    response = api.client.get(f"/api/v1/{path}")
    assert response.status_code == status
    assert message in response.json()["detail"]


def test_special_characters_are_escaped_in_csv_and_scope_ids(workspace):
    names = ["=1+1", "<script>alert(1)</script>", "a/b%2F'--"]
    workspace.write_policy(CADENCE_CONTRACT).run_replay(
        [make_event(name, name, 0) for name in names], until=format_time_offset(60), final=True
    )
    api = ApiClient(workspace)
    exported = csv.DictReader(io.StringIO(api.client.get("/api/v1/assessments.csv").text))
    assert [row["group"] for row in exported] == [names[1], "'=1+1", names[2]]
    for row in api.get_all_items("assessments"):
        assert row["id"] == f"{row['scope']}/1"
        assert api.get_all_items("missing", scope=row["scope"])[0]["subject"] == row["group"]


ON_LOOPBACK, WITH_TOKEN = AccessPolicy(), AccessPolicy(token=TOKEN)
SHARED, PROXIED = AccessPolicy("0.0.0.0", TOKEN), AccessPolicy(token=TOKEN, allowed_hosts=("coverage.example",))


@pytest.mark.parametrize(
    ("access", "request_", "headers", "status"),
    [
        (ON_LOOPBACK, "GET /api/v1/histories", {}, 200),
        (ON_LOOPBACK, "GET /api/v1/histories", {"Host": "[::1]:8470", "Origin": "http://[::1]:8470"}, 200),
        (ON_LOOPBACK, "GET /api/v1/histories", {"Host": "rebound.example"}, 403),
        (ON_LOOPBACK, "GET /api/v1/histories", {"Origin": "http://localhost:3000"}, 403),
        (ON_LOOPBACK, "GET /api/v1/histories", {"Origin": "null"}, 403),
        (ON_LOOPBACK, "POST /api/v1/waivers", {"Authorization": "Bearer "}, 403),
        (WITH_TOKEN, "GET /api/v1/histories", {}, 200),
        (WITH_TOKEN, "POST /api/v1/waivers", {}, 401),
        (WITH_TOKEN, "POST /api/v1/waivers", {"Authorization": "Bearer wrong"}, 401),
        (WITH_TOKEN, "POST /api/v1/waivers", AUTH_HEADERS | {"Origin": "http://other.example"}, 403),
        (WITH_TOKEN, "POST /api/v1/waivers", AUTH_HEADERS, 422),
        (SHARED, "GET /api/v1/histories", {}, 401),
        (SHARED, "GET /metrics", {}, 401),
        (SHARED, "GET /metrics", AUTH_HEADERS | {"Host": "any.example"}, 200),
        (SHARED, "GET /", {}, 200),
        (SHARED, "GET /readyz", {}, 200),
        (PROXIED, "GET /api/v1/histories", {}, 401),
        (PROXIED, "GET /api/v1/histories", AUTH_HEADERS | {"Origin": "https://coverage.example"}, 200),
        (PROXIED, "GET /api/v1/histories", AUTH_HEADERS | {"Host": "other.example"}, 403),
    ],
)
def test_auth_middleware_checks_host_origin_and_token(nordic, access, request_, headers, status):
    response = ApiClient(nordic, access).client.request(*request_.split(), headers=headers)
    assert response.status_code == status
    assert response.headers["x-content-type-options"] == "nosniff"


def test_oversized_request_body_returns_413(api):
    assert api.client.post("/api/v1/waivers", json={"reason": "x" * 2**20}, headers=AUTH_HEADERS).status_code == 413


@pytest.mark.parametrize("access", [{"host": "0.0.0.0"}, {"host": ""}, {"allowed_hosts": ("x",)}, {"token": "short"}])
def test_access_policy_rejects_missing_or_short_token(access):
    with pytest.raises(UsageError, match="token"):
        AccessPolicy(**access)


def test_missing_ledger_fails_readiness_but_not_liveness(workspace):
    client = ApiClient(workspace).client
    assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/api/v1/histories")] == [200, 503, 503]
    assert "coverage_ledger_up 0.0" in client.get("/metrics").text
