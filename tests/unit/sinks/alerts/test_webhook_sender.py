"""Signatures, rate limits and response statuses of webhooks."""

import base64
import time
from contextlib import ExitStack, closing
from itertools import pairwise

import pytest
from standardwebhooks import Webhook

from coverage_engine import CoverageError
from coverage_engine.jobs import replay
from coverage_engine.sinks import background_task
from coverage_engine.sinks.alerts import webhook_sender
from coverage_engine.sinks.alerts.webhook_client import parse_retry_after
from tests.helpers.api_client import ApiClient
from tests.helpers.services import WorkerProcess, format_epoch, get_workers, wait_until
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import format_time_offset, make_event

ROSTER_RULES = 'kind = "population"\nwindow = "1m"\ndue = "0s"\nallowed_lateness = "1m"\nexpected = "roster.csv"'
ENCODED_KEY = base64.b64encode(b"a key of twenty-six bytes.").decode()


@pytest.fixture
def start_receiver(monkeypatch):
    monkeypatch.setattr(background_task, "_MIN_BACKOFF_SECONDS", 0.01)
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(WebhookServer(*arguments).start()))


def fire_alerts(workspace, tables, alert_count):
    workspace.write_policy(ROSTER_RULES, tables).write_file("roster.csv", "subject\npresent\nabsent\n")
    workspace.run_replay([make_event("1", "present", 0)], until=format_time_offset(60 * alert_count), announce=True)


def get_timestamps(receiver):
    return [body["timestamp"] for body in receiver.get_bodies()]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("secret", [f"whsec_{ENCODED_KEY}", ENCODED_KEY, ENCODED_KEY.rstrip("="), "0123456789abcdef"])
def test_the_standard_library_verifies_with_the_configured_secret(workspace, start_receiver, secret):
    receiver = start_receiver()
    fire_alerts(workspace, receiver.format_policy_table(f'secret = "{secret}"'), 1)
    ((headers, body),) = receiver.requests
    assert Webhook(secret).verify(body, dict(headers))["type"] == "alert.firing"


@pytest.mark.parametrize(
    ("header", "expected_delay"),
    [
        ("120", 120),
        ("Thu, 01 Jan 1970 00:01:00 GMT", 50),
        ("Thu Jan  1 00:01:00 1970", 50),
        ("Thu, 01 Jan 1970 00:00:00 GMT", 0),
        ("9" * 400, 86_400),
        *((malformed, 0) for malformed in ("", "-5", "nan", "soon")),
    ],
)
def test_retry_after_is_seconds_or_a_date(header, expected_delay):
    assert parse_retry_after(header, now=10) == expected_delay


@pytest.mark.parametrize("status", [429, 503])
def test_no_request_is_sent_before_retry_after_has_elapsed(workspace, start_receiver, status):
    request_times = []

    def get_response(_):
        request_times.append(time.monotonic())
        return (status, {"Retry-After": "1"}) if len(request_times) == 1 else 200

    receiver = start_receiver(get_response)
    fire_alerts(workspace, receiver.format_policy_table(), 2)
    assert request_times[1] - request_times[0] >= 1
    assert get_timestamps(receiver) == [format_time_offset(60), format_time_offset(120)]


def test_slack_webhooks_of_one_url_share_one_rate_limit(workspace, start_receiver, monkeypatch):
    assert webhook_sender._MIN_INTERVAL_SECONDS["slack"] == 1
    monkeypatch.setitem(webhook_sender._MIN_INTERVAL_SECONDS, "slack", 0.2)
    request_times = []
    receiver = start_receiver(lambda _: request_times.append(time.monotonic()) or 200)
    fire_alerts(
        workspace,
        receiver.format_policy_table('format = "slack"', "first")
        + receiver.format_policy_table('format = "slack"', "second"),
        2,
    )
    assert len(request_times) == 4
    assert min(later - earlier for earlier, later in pairwise(request_times)) >= 0.2


def test_a_410_disables_the_webhook_and_keeps_its_messages(workspace, start_receiver):
    removed, replacement = start_receiver(lambda _: 410), start_receiver()
    with pytest.raises(CoverageError, match=r"webhook ops: .* HTTP 410, so the webhook is disabled"):
        fire_alerts(workspace, removed.format_policy_table(), 3)
    assert len(removed.attempts) == 1
    fire_alerts(workspace, replacement.format_policy_table(), 3)
    assert get_timestamps(replacement) == [format_time_offset(60), format_time_offset(120), format_time_offset(180)]


def test_a_disabled_webhook_shows_in_status_and_metrics(workspace, start_receiver):
    receiver = start_receiver(lambda _: 410)
    workspace.write_policy(ROSTER_RULES, receiver.format_policy_table()).write_file("roster.csv", "subject\nabsent\n")
    with WorkerProcess(
        workspace, workspace.write_file("app.jsonl", ""), "--from", format_epoch(int(time.time()) - 180)
    ) as worker:
        wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["problems"])
        metrics = ApiClient(workspace).client.get("/metrics").text
        exit_status, log_events = worker.stop()
    for name in ("failing", "disabled"):
        assert f'coverage_outlet_{name}{{outlet="webhook ops",policy="test",version="1"}} 1.0' in metrics
    assert "the webhook is disabled" in " ".join(workspace.run_cli("status").stdout.split())
    assert exit_status == 0
    assert log_events.count("outlet_disabled") == len(receiver.attempts) == 1


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("status", [403, 500])
def test_a_message_that_always_fails_does_not_block_other_alerts(workspace, start_receiver, monkeypatch, status):
    monkeypatch.setattr(replay, "SINK_OUTAGE_TIMEOUT_SECONDS", 1)
    receiver = start_receiver(lambda body: status if body["timestamp"] == format_time_offset(60) else 200)
    with pytest.raises(CoverageError, match=f"HTTP {status}"):
        fire_alerts(workspace, receiver.format_policy_table(), 3)
    assert get_timestamps(receiver) == [format_time_offset(120), format_time_offset(180)]


def test_removing_a_webhook_logs_its_dropped_deliveries(workspace, start_receiver, caplog):
    receiver = start_receiver()
    fire_alerts(workspace, receiver.format_policy_table(id_="old"), 2)
    fire_alerts(workspace, receiver.format_policy_table(id_="new"), 2)
    (details,) = [record.details for record in caplog.records if record.message == "deliveries_dropped"]
    assert details["webhook"] == "old"
    assert details["alerts"] == 2
