"""Two versions of a policy in one ledger, and as-of queries."""

from contextlib import closing

import pytest

from coverage_engine import Ledger, Selection, UsageError, load_policy, reassess, waive
from coverage_engine.ledger.heartbeats import write_heartbeat
from coverage_engine.ledger.waiver_store import WaiverRequest, WaiverStore
from tests.helpers.api_client import ApiClient, replay_nordic
from tests.helpers.audit import DATABASES, READINGS_CONTRACT, fetch_rows, get_verification_errors, use_database
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import format_time_offset, make_event, parse_time_offset

RECORDS = [make_event(f"e{n}", "a", 20 * n + 1) for n in (0, 2, 3, 6)]


def list_versions_and_windows(rows):
    return [(row["policy_version"], parse_time_offset(row["window_start"])) for row in rows]


@pytest.mark.parametrize("database", DATABASES)
def test_scope_stays_with_old_version_until_new_version_assesses_it(workspace, database):
    use_database(database, workspace).write_policy(READINGS_CONTRACT).run_replay(RECORDS, until=format_time_offset(150))
    reassess(
        load_policy(workspace.write_policy(READINGS_CONTRACT + 'watermark_delay = "25s"', version=2).policy),
        workspace.ledger,
    )
    for time, expected in ((70, [(1, 0)]), (90, [(2, 0)])):
        assert (
            list_versions_and_windows(
                workspace.query_ledger("assessments", Selection(as_of=format_time_offset(time)), current=True)
            )
            == expected
        )
        assert (
            list_versions_and_windows(ApiClient(workspace).get_all_items("assessments", as_of=format_time_offset(time)))
            == expected
        )


@pytest.mark.parametrize("database", DATABASES)
def test_open_scopes_exclude_replaced_versions(workspace, database):
    use_database(database, workspace).write_policy(READINGS_CONTRACT).run_replay(RECORDS, until=format_time_offset(150))
    workspace.write_policy(READINGS_CONTRACT.replace('window = "1m"', 'window = "5m"'), version=2).run_replay(
        RECORDS, until=format_time_offset(100)
    )
    assert list_versions_and_windows(workspace.query_ledger("open_scopes")) == [(1, 120), (2, 0)]
    workspace.run_replay(RECORDS, until=format_time_offset(150))
    assert (
        list_versions_and_windows(workspace.query_ledger("open_scopes"))
        == list_versions_and_windows(ApiClient(workspace).get_all_items("open"))
        == [(2, 0)]
    )
    assert fetch_rows(workspace, "SELECT policy_version FROM open_scopes") == [(2,)]
    assert list_versions_and_windows(workspace.query_ledger("open_scopes", Selection(version=1))) == [(1, 120)]
    workspace.write_policy(READINGS_CONTRACT.replace('window = "1m"', 'window = "5m"'), version=3).run_replay(
        RECORDS, until=format_time_offset(30)
    )
    assert list_versions_and_windows(workspace.query_ledger("open_scopes")) == [(3, 0)]


def test_as_of_excludes_later_events_and_revisions(workspace):
    replay_nordic(workspace)
    (open_scope,) = workspace.query_ledger("open_scopes", Selection(as_of="2026-03-11 09:09"))
    assert open_scope["observed"] == 137
    assert open_scope["expected"] == 142
    successors = workspace.get_assessment_fields("superseded_by", selection=Selection(as_of="2026-03-11 09:25"))
    assert successors == [("nordic/v3/receipts///batch-0311/0/2",), (None,)]


def test_as_of_excludes_later_refused_records(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay([*RECORDS, make_event("early", "a", 900, 100)])
    assert [
        len(workspace.query_ledger("refused", Selection(as_of=format_time_offset(time)))) for time in (99, 100)
    ] == [0, 1]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("method", ["assessments", "open_scopes", "findings", "history", "missing"])
def test_unknown_contract_or_version_raises_usage_error(workspace, method):
    workspace.write_policy(READINGS_CONTRACT).run_replay(RECORDS)
    selection_by_message = {'Did you mean "c"': Selection(contract="cc"), "It holds test v1": Selection(version=2)}
    for message, selection in selection_by_message.items():
        with pytest.raises(UsageError, match=message):
            workspace.query_ledger(method, selection)


@pytest.mark.long
def test_waiver_applied_by_final_replay_keeps_its_tick_in_reassessment(workspace):
    workspace.write_policy(READINGS_CONTRACT + 'forget_after = "20s"').run_replay(
        RECORDS, until=format_time_offset(900)
    )
    with Ledger(workspace.ledger) as ledger:
        WaiverStore(ledger.database, 1).store_request(WaiverRequest("c", "no such meter", "ops", ["z"]))
    workspace.run_replay(RECORDS, final=True)
    assert (
        parse_time_offset(waive(workspace.ledger, subjects=["a"], reason="gone", author="ops").known_at.isoformat())
        == 902
    )
    reassess(
        load_policy(workspace.write_policy(READINGS_CONTRACT + 'forget_after = "20s"', version=2).policy),
        workspace.ledger,
    )
    assert {row[0] for row in workspace.get_assessment_fields("verdict", current=True)} == {"complete"}
    assert get_verification_errors(workspace) == []


def test_waiver_targets_running_version_and_reassess_applies_it(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay(RECORDS, until=format_time_offset(150))
    old, new = (
        load_policy(workspace.policy),
        load_policy(workspace.write_policy(READINGS_CONTRACT + "target = 0.5", version=2).policy),
    )
    reassess(new, workspace.ledger)
    with Ledger(workspace.ledger) as ledger:
        write_heartbeat(ledger.database, old, {"state": "running"})
    assert waive(workspace.ledger, subjects=["a"], reason="gone", author="ops").policy_version == 1
    reassess(new, workspace.ledger)
    assert workspace.get_assessment_fields("policy_version", "verdict", current=True) == [(2, "complete")] * 2


@pytest.fixture
def webhook_server():
    with closing(WebhookServer().start()) as started:
        yield started


@pytest.mark.long
@pytest.mark.parametrize("database", DATABASES)
def test_alerts_migrate_to_new_version(workspace, database, webhook_server):
    tables = webhook_server.format_policy_table() + '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "30s"'
    records = [*RECORDS[:3], make_event("late", "a", 21, 130), make_event("b", "a", 131)]
    use_database(database, workspace).write_policy(READINGS_CONTRACT, tables).run_replay(
        records, until=format_time_offset(125), announce=True
    )
    reassess(
        load_policy(workspace.write_policy(READINGS_CONTRACT + "target = 0.5", tables, version=2).policy),
        workspace.ledger,
    )
    workspace.run_replay(records, until=format_time_offset(140), announce=True)
    notifications = [
        (parse_time_offset(body["timestamp"]), body["type"], body["data"]["condition"])
        for body in webhook_server.get_bodies()
    ]
    assert [notification for notification in notifications if notification[0] > 60] == [
        (92, "alert.firing", "stale_flow"),
        (131, "alert.resolved", "stale_flow"),
    ]
    waive(workspace.ledger, subjects=["a"], reason="gone", author="ops")
    workspace.run_replay(records, until=format_time_offset(150), announce=True)
    assert webhook_server.get_notifications()[-1] == ("alert.resolved", "c: all 2 scopes are now complete.")


def test_an_alert_that_the_new_version_does_not_raise_is_resolved(workspace, webhook_server):
    freshness_rule = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "30s"'
    workspace.write_policy(READINGS_CONTRACT, webhook_server.format_policy_table() + freshness_rule).run_replay(
        RECORDS[:3], until=format_time_offset(100), announce=True
    )
    relaxed_workspace = workspace.write_policy(
        READINGS_CONTRACT.replace("20s", "30s"),
        webhook_server.format_policy_table() + freshness_rule.replace("30s", "1h"),
        version=2,
    )
    reassess(load_policy(relaxed_workspace.policy), workspace.ledger)
    firing_count = len(webhook_server.get_notifications())
    workspace.run_replay(RECORDS[:3], until=format_time_offset(101), announce=True)
    assert (
        webhook_server.get_notifications()[firing_count:]
        == [("alert.resolved", "Policy test v2 is now current, and does not fire this alert.")] * 2
    )


@pytest.mark.services
def test_postgresql_plans_current_assessments_without_anti_join(workspace):
    """An anti-join is quadratic while the table has no statistics."""
    use_database("postgresql", workspace).write_policy(READINGS_CONTRACT).run_replay(RECORDS)
    plan = "\n".join(line for (line,) in fetch_rows(workspace, "EXPLAIN SELECT id FROM current_assessments"))
    assert "Anti Join" not in plan
    assert "revisions_by_scope" in plan
