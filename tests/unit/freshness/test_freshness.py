"""Freshness rules, flow state changes, artifacts and the gate."""

import json
import math
import random
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coverage_engine import Ledger, UsageError, gate, load_policy
from tests.helpers.workspace import CONFIG, Workspace, format_time_offset, make_event, parse_time_offset

CADENCE_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "1m"\nallowed_lateness = "0s"\ntypes = "Ping"'
DAY = 86_400


def format_freshness_rule(type_="Ping", source="svc", **keys):
    keys = {"source": source, "type": type_} | (keys or {"max_age": "90s"})
    return "[[freshness]]\n" + "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None
    )


def make_ping_event(id_, occurred, observed=None, **fields):
    return make_event(id_, "a", occurred, observed, source="svc", type="Ping") | fields


def get_gate_causes(workspace, time):
    return gate(load_policy(workspace.policy), workspace.ledger, format_time_offset(time)).causes


def list_flow_changes(workspace):
    with Ledger(workspace.ledger) as ledger:
        rows = ledger.database.fetch_all("SELECT known_at, tenant, state FROM flow_changes ORDER BY 1, 2")
    return [(parse_time_offset(tick), tenant, state) for tick, tenant, state in rows]


def test_repeated_events_keep_flow_fresh_while_batch_is_incomplete(workspace):
    rules = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1h"\ntypes = "Ping"'
    workspace.write_policy(
        rules, format_freshness_rule() + format_freshness_rule("Declared", accepted_stale="Once a day.")
    )
    documents = [f"doc-{number}" for number in range(1, 143)]
    declared = make_ping_event("d", 0, type="Declared", batch="b", subjects=documents, deadline=format_time_offset(60))
    receipts = [make_ping_event(name, 10, subject=name, batch="b") for name in documents[:137]]
    retries = [make_ping_event(f"again-{minute}", 60 * minute, subject="doc-137", batch="b") for minute in range(1, 30)]
    workspace.run_replay([declared, *receipts, *retries], until=format_time_offset(1_800))
    assert workspace.get_assessment_fields("revision", "observed", "expected", "limited_by") == [(1, 137, 142, None)]
    assert get_gate_causes(workspace, 1_800) == []
    assert list_flow_changes(workspace) == [(10, None, "fresh")]
    status = json.loads(workspace.run_cli("status", "--json", "--at", format_time_offset(1_800)).stdout)
    questions = status["histories"][0]["questions"]
    answers = {name: check["answer"] for name, check in questions.items()}
    assert answers == {"valid": "yes", "correlated": "yes", "fresh": "yes", "complete": "no", "stable": "no"}


def test_freshness_uses_event_time_not_observation_time(workspace):
    workspace.write_policy(CADENCE_CONTRACT, format_freshness_rule()).run_replay([make_ping_event("old", -7 * DAY, 0)])
    assert get_gate_causes(workspace, 1) == [
        "The flow svc/Ping is stale: its newest event occurred at 2026-03-04T08:00:00Z, 7d earlier, "
        "and its max_age is 90s."
    ]
    assert list_flow_changes(workspace) == [(0, None, "stale")]
    assert ("stale_flow",) in workspace.get_finding_fields("kind")


def test_gate_measures_age_beyond_history_clock(workspace):
    workspace.write_policy(CADENCE_CONTRACT, format_freshness_rule()).run_replay([make_ping_event("1", 0)])
    assert get_gate_causes(workspace, 90) == []
    assert len(get_gate_causes(workspace, 91)) == 1
    assert workspace.run_cli("gate", workspace.policy).returncode == 1


@pytest.mark.parametrize(("reason", "status"), [("Silent while nothing fails.", 0), (" ", 1), (True, 1)])
def test_accepted_stale_requires_a_reason(workspace, reason, status):
    workspace.write_policy(
        CADENCE_CONTRACT, format_freshness_rule() + format_freshness_rule("Failed", accepted_stale=reason)
    ).run_replay([make_ping_event("1", 0)])
    result = workspace.run_cli("gate", workspace.policy, "--at", format_time_offset(5))
    assert result.returncode == status
    assert ("svc/Failed is booked as silent, with no reason." in result.stdout) == bool(status)
    assert "Booked and never observed: svc/Failed." in result.stdout


def test_freshness_is_tracked_per_tenant(workspace):
    workspace.write_policy(CADENCE_CONTRACT, format_freshness_rule(max_age="90s", tenants=["busy", "quiet", "never"]))
    events = [make_ping_event(f"b{time}", time, tenant="busy") for time in range(0, 301, 30)]
    workspace.run_replay(
        [*events, make_ping_event("q0", 0, tenant="quiet"), make_ping_event("q1", 290, tenant="quiet")]
    )
    assert list_flow_changes(workspace) == [
        *((0, "busy", "fresh"), (0, "quiet", "fresh")),
        *((91, "never", "stale"), (91, "quiet", "stale"), (290, "quiet", "fresh")),
    ]
    assert get_gate_causes(workspace, 300) == ["The live flow svc/Ping (tenant never) has had no event."]
    assert "svc/Ping (tenant quiet) is stale" in get_gate_causes(workspace, 200)[0]
    limited = [
        (tenant, parse_time_offset(tick), limited_by)
        for tenant, tick, limited_by in workspace.get_assessment_fields("tenant", "known_at", "limited_by")
        if limited_by
    ]
    assert limited == [("quiet", tick, "stale flow svc/Ping (tenant quiet)") for tick in (120, 180, 240)]


def test_open_scope_limited_by_names_stale_flow(workspace):
    workspace.write_policy(CADENCE_CONTRACT.replace('"1m"', '"1h"'), format_freshness_rule()).run_replay(
        [make_ping_event("1", 0)], until=format_time_offset(100)
    )
    assert [row["limited_by"] for row in workspace.query_ledger("open_scopes")] == ["stale flow svc/Ping"]
    workspace.run_replay([make_ping_event("2", 110)])
    assert [row["limited_by"] for row in workspace.query_ledger("open_scopes")] == [None]


def test_gate_fails_without_ledger_or_freshness_rule(workspace):
    workspace.write_policy(
        CADENCE_CONTRACT,
        '[input]\nsources = ["svc", "forgotten"]\n'
        + format_freshness_rule()
        + format_freshness_rule(None, "mute", no_events="Read only."),
    )
    assert get_gate_causes(workspace, 0)[0].startswith("There is no ledger")
    workspace.run_replay(
        [
            make_ping_event("1", 0),
            make_ping_event("2", 1, type="New"),
            make_ping_event("3", 2, type="New"),
            make_ping_event("4", 3, source="mute"),
        ]
    )
    assert get_gate_causes(workspace, 5) == [
        "The flow mute/Ping was observed, and its source is booked with no_events.",
        "The flow svc/New was observed, and has no booking.",
        "The registered source forgotten has no booking.",
    ]
    assert [(kind, parse_time_offset(tick)) for kind, tick in workspace.get_finding_fields("kind", "known_at")] == [
        ("unbooked_flow", 1),
        ("unbooked_flow", 3),
    ]


def test_refused_filtered_and_duplicate_records_do_not_refresh_flow(workspace):
    workspace.write_policy(
        CADENCE_CONTRACT, "[input]\nwhere = \"coalesce(environment, '') <> 'staging'\"\n" + format_freshness_rule()
    )
    workspace.run_replay(
        [
            make_ping_event("1", 0),
            make_ping_event("1", 100),
            make_ping_event("2", 101, environment="staging"),
            make_ping_event("3", 900, 102),
            make_ping_event("1", 0, 103),
        ]
    )
    assert list_flow_changes(workspace) == [(0, None, "fresh"), (91, None, "stale")]


def test_status_reports_delay_skew_and_uncorrelated_events_per_source(workspace):
    workspace.write_policy(CADENCE_CONTRACT, format_freshness_rule()).run_replay(
        [
            make_ping_event("1", 0, 10),
            make_ping_event("2", 14, 12),
            make_ping_event("3", 20, 21, type="Up", subject=None),
        ]
    )
    (history,) = json.loads(workspace.run_cli("status", "--json").stdout)["histories"]
    assert [list(source.values()) for source in history["sources"]] == [["svc", 3, 1, 3.0, 10.0, 2.0]]
    assert history["questions"]["correlated"] == {"answer": "no", "detail": "1 events with no subject."}


def run_gate_on_artifacts(workspace, **files):
    """Writes a policy with an artifact for each of `files`, given as (content, TOML keys), and returns its `Gate`."""
    text = '[policy]\nid = "a"\nversion = 1\n'
    for name, (content, keys) in files.items():
        workspace.write_file(f"{name}.json", content if isinstance(content, str) else json.dumps(content))
        text += f'[[artifact]]\nid = "{name}"\nfile = "{name}.json"\n{keys}\n'
    workspace.write_file("policy.toml", text)
    return gate(load_policy(workspace.policy), workspace.ledger, format_time_offset(0))


def test_artifact_inherits_age_of_oldest_transitive_source(workspace):
    result = run_gate_on_artifacts(
        workspace,
        dashboard=({"generatedAt": format_time_offset(-60)}, 'max_age = "12h"\nsources = ["report", "logo"]'),
        report=({"generatedAt": format_time_offset(-120)}, 'max_age = "2d"\nsources = "inventory"'),
        inventory=({"validAt": format_time_offset(-DAY)}, 'max_age = "2d"'),
        logo=("<svg/>", 'no_timestamp = "It never changes."'),
    )
    assert result.causes == [
        "The artifact dashboard is stale: it is valid at 2026-03-10T08:00:00Z through its source inventory, "
        "1d earlier, and its max_age is 12h."
    ]


def test_refreshed_source_does_not_refresh_dependent_artifact(workspace):
    built = {
        "generatedAt": format_time_offset(-60),
        "sources": [{"id": "inventory", "validAt": format_time_offset(-DAY)}],
    }
    result = run_gate_on_artifacts(
        workspace, page=(built, 'max_age = "1h"'), inventory=({"validAt": format_time_offset(-1)}, 'max_age = "1h"')
    )
    assert [(artifact.id, artifact.state) for artifact in result.artifacts] == [
        ("page", "stale"),
        ("inventory", "fresh"),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "is malformed"),
        ({"validAt": "soon"}, 'validAt: "soon" is no time'),
        ({"validAt": format_time_offset(DAY)}, "validAt is in the future"),
        ({"generatedAt": format_time_offset(0)}, "has no validAt"),
        (
            {"validAt": format_time_offset(0), "sources": [{"id": "stranger"}]},
            "requires stranger, which is booked neither",
        ),
        ({"validAt": format_time_offset(0), "sources": [{"id": "page"}]}, "which in turn requires it"),
    ],
)
def test_invalid_source_manifest_fails_dependent_artifact(workspace, content, cause):
    result = run_gate_on_artifacts(
        workspace, source=(content, 'max_age = "1h"'), page=({}, 'max_age = "1h"\nsources = "source"')
    )
    assert cause in result.causes[0]
    assert result.causes[1:] == ["The artifact page requires source, which fails."]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (format_freshness_rule(max_age="1m", accepted_stale="x"), r"freshness\[1\]: needs exactly one of"),
        (format_freshness_rule() + format_freshness_rule(), '"svc/Ping" is booked twice'),
        (format_freshness_rule(max_age="0s"), "must be longer than 0s"),
        (format_freshness_rule(maxage="1m"), 'Did you mean "max_age"'),
    ],
)
def test_invalid_freshness_rule_raises_usage_error(workspace, tables, message):
    with pytest.raises(UsageError, match=message):
        load_policy(workspace.write_policy(CADENCE_CONTRACT, tables).policy)


def test_freshness_example_reports_stale_flow_and_artifact(workspace):
    policy = CONFIG / "freshness" / "policy.toml"
    assert workspace.run_cli("replay", policy).returncode == 0
    result = json.loads(workspace.run_cli("gate", policy, "--at", format_time_offset(3_600), "--json").stdout)
    assert [flow["name"] for flow in result["flows"] if flow["cause"]] == ["webhooks/Heartbeat (tenant south)"]
    assert [artifact["state"] for artifact in result["artifacts"]] == ["fresh", "stale"]


@pytest.mark.long
@given(seed=st.integers(0, 2**32))
def test_flow_changes_match_per_tick_reference_model(seed):
    rng = random.Random(seed)
    times = [
        (time := rng.uniform(0, 400) // 0.5 / 2, time + rng.choice([0, 1, 25, 60])) for _ in range(rng.randint(1, 25))
    ]
    events = [(occurred, observed, rng.choice("xy")) for occurred, observed in times]
    start, expected = min(observed for _, observed, _ in events), []
    for tenant in "xy":
        previous_state = None
        for tick in range(math.ceil(start), 501):
            known = [
                occurred for occurred, observed, event_tenant in events if event_tenant == tenant and observed <= tick
            ]
            state = "stale" if tick - max(known, default=start) > 30 else "fresh" if known else None
            expected += [(tick, tenant, state)] if state != previous_state else []
            previous_state = state
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory).write_policy(
            CADENCE_CONTRACT, format_freshness_rule(max_age="30s", tenants=["x", "y"])
        )
        records = [
            make_ping_event(str(n), occurred, observed, tenant=event_tenant)
            for n, (occurred, observed, event_tenant) in enumerate(events)
        ]
        for until in (rng.randint(math.ceil(start), 500), 500):
            workspace.run_replay(records, until=format_time_offset(until), step_bytes=rng.choice([300, 10**8]))
        assert list_flow_changes(workspace) == sorted(expected)
