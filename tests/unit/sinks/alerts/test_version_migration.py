"""A change of the policy resolves an alert only on proof that its cause has ended."""

from contextlib import closing

import pytest

from coverage_engine import load_policy, reassess, waive
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import format_time_offset, make_event

FIRING, RESOLVED = "alert.firing", "alert.resolved"
CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "1m"\nexpected = "roster.csv"\n'
FRESHNESS_RULE = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "40s"\n'
RECORDS_WITH_GAP = [make_event(f"a{second}", "a", second) for second in range(0, 400, 30) if second != 30]
LATE_READING = make_event("a30", "a", 30, 250)


@pytest.fixture
def receiver():
    with closing(WebhookServer().start()) as receiver:
        yield receiver


@pytest.fixture
def workspace_with_alert(workspace_per_database, receiver):
    workspace_per_database.write_policy(CADENCE_RULES, receiver.format_policy_table()).write_file(
        "roster.csv", "subject\na\n"
    )
    workspace_per_database.run_replay(RECORDS_WITH_GAP, until=format_time_offset(130), announce=True)
    assert get_notification_types(receiver) == [FIRING]
    return workspace_per_database


def get_notification_types(receiver):
    return [body["type"] for body in receiver.get_bodies()]


@pytest.mark.long(except_cases=[4])
@pytest.mark.parametrize("is_reassessed", [False, True])
@pytest.mark.parametrize("window", ["1m", "2m", "30s"])
def test_an_inherited_alert_fires_until_the_gap_is_filled(workspace_with_alert, receiver, window, is_reassessed):
    workspace = workspace_with_alert.write_policy(
        CADENCE_RULES.replace('window = "1m"', f'window = "{window}"'), receiver.format_policy_table(), version=2
    )
    if is_reassessed:
        reassess(load_policy(workspace.policy), workspace.ledger)
    for until in (200,) if is_reassessed else (10, 200):
        workspace.run_replay([*RECORDS_WITH_GAP, LATE_READING], until=format_time_offset(until), announce=True)
        assert get_notification_types(receiver) == [FIRING], f"until={until}"
    workspace.run_replay([*RECORDS_WITH_GAP, LATE_READING], until=format_time_offset(260), announce=True)
    assert get_notification_types(receiver) == [FIRING, RESOLVED]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("start", [45, 180])
def test_a_version_that_starts_after_the_gap_resolves_nothing(workspace_with_alert, receiver, start):
    workspace = workspace_with_alert.write_policy(CADENCE_RULES, receiver.format_policy_table(), version=2)
    workspace.run_replay(
        RECORDS_WITH_GAP, start=format_time_offset(start), until=format_time_offset(310), announce=True
    )
    assert get_notification_types(receiver) == [FIRING]
    waive(workspace.ledger, subjects=["a"], reason="lost", author="ops", version=1)
    workspace.run_replay(RECORDS_WITH_GAP, until=format_time_offset(320), announce=True)
    assert get_notification_types(receiver) == [FIRING, RESOLVED]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("change", ["cadence", "roster"])
def test_a_version_that_does_not_expect_the_reading_resolves_once_it_has_assessed_it(
    workspace_with_alert, receiver, change
):
    workspace = workspace_with_alert.write_policy(
        CADENCE_RULES.replace("30s", "1m"), receiver.format_policy_table(), version=2
    )
    records = RECORDS_WITH_GAP
    if change == "roster":
        workspace.write_file("roster.csv", "subject\nb\n")
        records = [record | {"subject": "b"} for record in RECORDS_WITH_GAP]
    workspace.run_replay(records, until=format_time_offset(10), announce=True)
    assert get_notification_types(receiver) == [FIRING]
    workspace.run_replay(records, until=format_time_offset(130), announce=True)
    assert get_notification_types(receiver) == [FIRING, RESOLVED]


def test_an_inherited_flow_alert_ignores_freshness_that_precedes_it(workspace, receiver):
    records = [make_event("1", "a", 0), make_event("2", "a", 200)]
    for version, until in ((1, 100), (2, 10), (2, 150), (2, 210)):
        assert RESOLVED not in get_notification_types(receiver)
        workspace.write_file(
            "policy.toml",
            f'[policy]\nid = "test"\nversion = {version}\n{FRESHNESS_RULE}{receiver.format_policy_table()}',
        )
        workspace.run_replay(records, until=format_time_offset(until), announce=True)
    assert get_notification_types(receiver) == [FIRING, RESOLVED]


def test_an_alert_is_resolved_after_its_condition_was_deselected(workspace_with_alert, receiver):
    workspace = workspace_with_alert.write_policy(CADENCE_RULES, receiver.format_policy_table('on = "stale_flow"'))
    workspace.run_replay([*RECORDS_WITH_GAP, LATE_READING], until=format_time_offset(260), announce=True)
    assert get_notification_types(receiver) == [FIRING, RESOLVED]
