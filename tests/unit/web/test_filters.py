"""Every filter on every endpoint and command, against one reference: the unfiltered rows, filtered in Python."""

import csv
import io
import json
from collections import Counter

import pytest
from typer.testing import CliRunner

from coverage_engine import Selection, UsageError, waive
from coverage_engine.cli.app import app
from coverage_engine.web import schemas
from tests.helpers.api_client import ApiClient
from tests.helpers.services import create_database
from tests.helpers.workspace import Workspace, format_time_offset, make_event

CONTRACTS = """kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "10s"\ntypes = ["event"]
[[contract]]\nid = "batches"\nkind = "population"\ndeclared_by = "declared"\ngroup_by = "batch"
allowed_lateness = "10s"\ntypes = ["receipt"]"""
FRESHNESS_RULE = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "40s"\ntenants = ["north", "south"]'
FIELDS = {"policy": "policy_id", "version": "policy_version", "window": "window_start"}
FILTER_NAMES = ("policy", "version", "contract", "tenant", "environment", "group", "window")
FILTERS = [
    *({"policy": "test"}, {"version": 2}, {"contract": "c"}, {"contract": "batches"}),
    *({"tenant": "north"}, {"tenant": "nosuch"}, {"environment": "live"}, {"environment": "nosuch"}),
    *({"group": "a"}, {"group": "b1"}, {"group": "nosuch"}),
    *({"window": format_time_offset(60)}, {"window": format_time_offset(180)}, {"window": "1970-01-01T00:00:00Z"}),
    {
        "policy": "test",
        "contract": "c",
        "tenant": "south",
        "environment": "live",
        "group": "a",
        "window": format_time_offset(60),
    },
]
with_each_filter = pytest.mark.parametrize("filters", FILTERS, ids=lambda filters: ",".join(map(str, filters.values())))


def create_records():
    records = []
    for index, (tenant, environment) in enumerate([("north", "live"), ("north", "test"), ("south", "live")]):
        namespace = {"tenant": tenant, "environment": environment}
        for subject in "ab":
            records += [
                make_event(f"{index}{subject}{slot}", subject, 30 * slot, 30 * slot + 80 * (slot == 2), **namespace)
                for slot in range(7)
                if slot != index + 3
            ]
        for batch, deadline in (("b1", 50), ("b2", 1_000)):
            declaration = {
                "type": "declared",
                "batch": batch,
                "subjects": ["a", "b"],
                "deadline": format_time_offset(deadline),
            }
            records.append(make_event(f"{index}{batch}", None, 0, **declaration, **namespace))
            records.append(make_event(f"{index}{batch}a", "a", 70, type="receipt", batch=batch, **namespace))
    return records


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def tenants(tmp_path_factory, request):
    """Two policies, of different versions, each with windows and batches in three namespaces."""
    workspace = Workspace(tmp_path_factory.mktemp("tenants"))
    if request.param == "postgresql":
        workspace.ledger = create_database()
    workspace.write_policy(CONTRACTS, FRESHNESS_RULE).run_replay(create_records(), until=format_time_offset(200))
    workspace.write_file(
        "policy.toml",
        workspace.write_policy(CONTRACTS, FRESHNESS_RULE, version=2).policy.read_text().replace('"test"', '"other"'),
    )
    workspace.run_replay(create_records(), until=format_time_offset(200))
    for scope in ({"tenant": "north"}, {"tenant": "south", "environment": "test"}):
        waive(workspace.ledger, policy="test", contract="c", subjects=["b"], reason="Gone", author="Ada", **scope)
    workspace.api = ApiClient(workspace)
    workspace.current, workspace.open = (
        workspace.query_ledger("assessments", current=True),
        workspace.query_ledger("open_scopes"),
    )
    workspace.revisions, workspace.findings = workspace.query_ledger("assessments"), workspace.query_ledger("findings")
    assert workspace.current
    assert workspace.open
    assert workspace.findings
    return workspace


def select_rows(rows, filters):
    """Returns the `rows` that match `filters`. A batch has no window, although its `window_start` is set."""
    return [
        row
        for row in rows
        if all(row[FIELDS.get(name, name)] == value for name, value in filters.items())
        and not ("window" in filters and row["contract"] == "batches")
    ]


def count_keys(rows):
    names = ("policy_id", "contract", "tenant", "environment", "group", "window_start", "known_at", "revision", "kind")
    return Counter(tuple(row.get(name) for name in names) for row in rows)


def sum_columns(rows):
    names = ("expected", "observed", "missing", "waived")
    return {name: sum(row[name] or 0 for row in rows) for name in names}


def invoke_cli(workspace, *arguments, **filters):
    options = [f"--{name.replace('version', 'policy-version')}={value}" for name, value in filters.items()]
    return CliRunner().invoke(app, [*arguments, *options, "--ledger", str(workspace.ledger)])


@pytest.mark.long
@with_each_filter
def test_api_lists_apply_filter(tenants, filters):
    api = tenants.api
    for path, options, rows in (
        ("assessments", {}, tenants.current),
        ("assessments", {"current": False}, tenants.revisions),
        ("open", {}, tenants.open),
        ("findings", {}, tenants.findings),
    ):
        assert count_keys(api.get_all_items(path, **options, **filters)) == count_keys(select_rows(rows, filters)), path
    exported = csv.DictReader(io.StringIO(api.client.get("/api/v1/assessments.csv", params=filters).text))
    assert {row["id"] for row in exported} == {row["id"] for row in select_rows(tenants.current, filters)}
    changes, page = [], {"caught_up": False, "next": None}
    while not page["caught_up"]:
        page = api.get("changes", cursor=page["next"], limit=80, **filters)
        changes += [change["data"] for change in page["items"]]
    assert count_keys(changes) == count_keys(select_rows(tenants.revisions + tenants.findings, filters))
    lines = api.client.get("/api/v1/changes/stream", params=filters | {"follow": False}).text.splitlines()
    assert [json.loads(line[6:]) for line in lines if line.startswith("data: ")] == changes


@with_each_filter
def test_rollups_and_heatmap_apply_filter(tenants, filters, monkeypatch):
    monkeypatch.setattr("coverage_engine.query.rollups._MAX_RECOUNTED_SCOPES", 7)  # cuts pages short
    for options in ({}, {"every": "2m", "as_of": format_time_offset(130)}):
        current = tenants.query_ledger("assessments", Selection(as_of=options.get("as_of")), current=True)
        expected, rollups = select_rows(current, filters), tenants.api.get_all_items("rollups", **options, **filters)
        assert sum_columns(rollups) == sum_columns(expected)
        assert sum(row["scopes"] for row in rollups) == len(expected)
        assert sum(row["stable"] for row in rollups) == sum(row["is_stable"] for row in expected)
    filters = filters | {"contract": "c", "policy": "other" if "version" in filters else "test"}
    expected, heatmap = select_rows(tenants.current, filters), tenants.api.get("heatmap", **filters)
    assert sum_columns(heatmap["windows"]) == sum_columns(expected)
    assert sum(sum(row["missing"]) for row in heatmap["rows"]) == sum_columns(expected)["missing"]
    assert heatmap["subjects"] == len({(row["group"], row["tenant"], row["environment"]) for row in expected})


@pytest.mark.long(except_cases=[0, 6])
@pytest.mark.parametrize("filters", [FILTERS[index] for index in (0, 3, 4, 7, 9, 11, 14)], ids=str)
def test_evidence_missing_and_explain_apply_filter(tenants, filters):
    records = tenants.api.get_all_items("evidence", subject="a")
    assert tenants.api.get_all_items("evidence", subject="a", **filters) == select_rows(records, filters)
    missing, explained = (
        invoke_cli(tenants, "missing", "--json", **filters),
        invoke_cli(tenants, "explain", "a", "--json", **filters),
    )
    if not select_rows(tenants.current + tenants.open, filters):
        assert "No scope" in str(missing.exception)
        assert "No scope" in str(explained.exception)
        return
    assert json.loads(missing.stdout) == select_rows(tenants.query_ledger("missing"), filters)
    assert count_keys(json.loads(explained.stdout)["records"]) == count_keys(
        select_rows(tenants.query_ledger("explain", "a"), filters)
    )


@pytest.mark.long(except_cases=[0])
@with_each_filter
def test_export_history_and_scope_counts_apply_filter(tenants, filters):
    for arguments, rows in (
        (("assessments",), tenants.revisions),
        (("assessments", "--current"), tenants.current),
        (("findings",), tenants.findings),
        (("open",), tenants.open),
    ):
        exported = invoke_cli(tenants, "export", *arguments, **filters).stdout.splitlines()
        assert list(map(json.loads, exported)) == select_rows(rows, filters), arguments
    history = json.loads(invoke_cli(tenants, "history", "--json", **filters).stdout)
    assert count_keys(history) == count_keys(select_rows(tenants.revisions, filters))
    scopes, counts = (
        select_rows(tenants.current + tenants.open, filters),
        tenants.query_ledger("scope_counts", Selection(**filters)),
    )
    assert sum(row["scopes"] for row in counts) == len(scopes)
    assert sum(row["missing"] for row in counts) == sum_columns(scopes)["missing"]


@pytest.mark.parametrize("filters", [{"tenant": "south"}, {"environment": "live"}, {"tenant": "nosuch"}], ids=str)
def test_waiver_or_flow_without_namespace_matches_every_namespace(tenants, filters):
    for path in ("waivers", "freshness/changes"):
        rows = tenants.api.get_all_items(path)
        assert rows
        expected = [row for row in rows if all(row[name] in (None, value) for name, value in filters.items())]
        assert tenants.api.get_all_items(path, **filters) == expected


@pytest.mark.parametrize(
    ("path", "time_field"),
    [
        ("assessments", "window_start"),
        ("rollups", "start"),
        ("findings", "known_at"),
        ("freshness/changes", "known_at"),
    ],
)
def test_from_and_to_split_a_list_at_a_time(tenants, path, time_field):
    filters = {} if time_field == "known_at" else {"contract": "c"}
    rows = tenants.api.get_all_items(path, **filters)
    boundary = max(row[time_field] for row in rows)
    earlier = [row for row in rows if row[time_field] < boundary]
    later = [row for row in rows if row[time_field] == boundary]
    assert earlier, "the fixture must have rows at two times"
    assert tenants.api.get_all_items(path, **filters, **{"from": boundary}) == later
    assert tenants.api.get_all_items(path, **filters, to=boundary) == earlier


def test_from_filters_the_csv_export(tenants):
    parameters = {"contract": "c", "from": format_time_offset(120)}
    exported = csv.DictReader(io.StringIO(tenants.api.client.get("/api/v1/assessments.csv", params=parameters).text))
    assert {row["window_start"] for row in exported} == {format_time_offset(120)}


def test_endpoints_reject_unsupported_filters(tenants):
    client, scope = tenants.api.client, tenants.api.get("assessments")["items"][0]["scope"]
    required = {"scope": scope, "subject": "a", "q": "a", "id": tenants.findings[0]["id"], "contract": "c"}
    for path, operations in client.get("/openapi.json").json()["paths"].items():
        if "get" not in operations:
            continue
        parameters = operations["get"].get("parameters", [])
        arguments = {
            parameter["name"]: required[parameter["name"]] for parameter in parameters if parameter["required"]
        }
        declared = {parameter["name"] for parameter in parameters}
        for name in FILTER_NAMES:
            if name not in declared:
                response = client.get(path, params=arguments | {name: "1"})
                assert response.status_code == 400, (path, name)
                assert f"cannot filter by {name}" in response.json()["detail"]
            elif name in FILTER_NAMES[:3]:
                assert client.get(path, params=arguments | {name: "9"}).status_code == 404, (path, name)


@pytest.mark.parametrize(
    ("arguments", "filters", "message"),
    [
        (("export", "refused"), {"tenant": "north"}, "cannot be filtered by tenant"),
        (("export", "refused"), {"contract": "c"}, "cannot be filtered by contract"),
        (("history", "test/v1/batches/north/live/b1/0"), {"tenant": "south"}, "Leave out --tenant south"),
        (("missing", "a"), {"group": "b"}, "--group names"),
        *(((command,), {"policy": "nosuch"}, "no history of nosuch") for command in ("status", "waivers", "alerts")),
    ],
)
def test_commands_reject_unsupported_filters(tenants, arguments, filters, message):
    error = invoke_cli(tenants, *arguments, **filters).exception
    assert isinstance(error, UsageError)
    assert message in str(error)


def find_undeclared_fields(value, location):
    """Yields the location of each field that a validated response has and its model lacks."""
    if isinstance(value, schemas.ResponseModel):
        yield from (f"{location}.{name}" for name in value.model_extra)
        for name in type(value).model_fields:
            yield from find_undeclared_fields(getattr(value, name), f"{location}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from find_undeclared_fields(item, location)


def test_the_openapi_models_declare_every_field_of_every_response(tenants):
    scope = next(row["scope"] for row in tenants.api.get_all_items("assessments") if row["missing"])
    responses = {
        "histories": (schemas.Histories, {}),
        "overview": (schemas.Listed[schemas.Overview], {}),
        "assessments": (schemas.Paged[schemas.Assessment], {}),
        "open": (schemas.Paged[schemas.Tally], {}),
        "history": (schemas.Paged[schemas.Assessment], {"scope": scope}),
        "missing": (schemas.Paged[schemas.Absence], {"scope": scope}),
        "coverage": (schemas.Coverage, {"scope": scope}),
        "evidence": (schemas.Paged[schemas.Record], {"subject": "a"}),
        "search": (schemas.Listed[schemas.Match], {"q": "a"}),
        "findings": (schemas.Paged[schemas.Finding], {}),
        "freshness": (schemas.Listed[schemas.Freshness], {}),
        "freshness/changes": (schemas.Paged[schemas.FlowChange], {}),
        "rollups": (schemas.Paged[schemas.Rollup], {}),
        "heatmap": (schemas.HeatMap, {"contract": "c", "policy": "test"}),
        "waivers": (schemas.Paged[schemas.Waiver], {}),
        "changes": (schemas.Changes, {}),
    }
    undeclared = set()
    for path, (model, parameters) in responses.items():
        body = tenants.api.get(path, **parameters)
        assert body.get("items", True), f"{path} has no row to compare"
        undeclared.update(find_undeclared_fields(model.model_validate(body), path))
    assert not undeclared, f"web/schemas.py lacks {sorted(undeclared)}"
