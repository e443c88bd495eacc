"""What people are notified of through a real Alertmanager."""

import json
import socket
import subprocess
import time
from contextlib import closing

import httpx
import pytest

from coverage_engine import CoverageError
from coverage_engine.clock import get_wall_clock
from coverage_engine.jobs import replay
from coverage_engine.ledger.acknowledgements import acknowledge_alerts
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.query.alerts import list_alerts
from scripts import services
from tests.helpers.services import WorkerProcess, format_epoch, wait_until
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import format_time_offset, make_event

pytestmark = pytest.mark.services

BATCH_RULES = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1h"\n'
RECORDS = [
    make_event("d1", None, 0, type="Declared", batch="first", subjects=["a"], deadline=format_time_offset(10)),
    make_event("d2", None, 0, type="Declared", batch="second", subjects=["b"], deadline=format_time_offset(20)),
    make_event("a", "a", 100, batch="first"),
    make_event("b", "b", 200, batch="second"),
]


class Alertmanager:
    """One node on loopback that notifies `receiver` of each policy's alerts, and repeats that every second."""

    def __init__(self, directory, receiver):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.directory, self.receiver, self.api_url = directory, receiver, f"http://127.0.0.1:{self.port}/api/v2"
        timing = {"group_wait": "300ms", "group_interval": "300ms", "repeat_interval": "1s"}
        config = {
            "global": {"resolve_timeout": "1s"},
            "route": {"receiver": "people", "group_by": ["policy"], **timing},
            "receivers": [{"name": "people", "webhook_configs": [{"url": receiver.url, "send_resolved": True}]}],
        }
        (directory / "alertmanager.yml").write_text(json.dumps(config))

    def start(self):
        options = ["--config.file=alertmanager.yml", "--storage.path=alertmanager", "--cluster.listen-address="]
        command = ["prometheus-alertmanager", *options, f"--web.listen-address=127.0.0.1:{self.port}"]
        self.process = subprocess.Popen(command, cwd=self.directory, stderr=subprocess.DEVNULL)
        wait_until(lambda: services.is_port_open(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def format_policy_table(self, webhook_id="manager", repeat="200ms"):
        settings = f'format = "alertmanager"\nurl = "{self.api_url}/alerts"\nrepeat = "{repeat}"'
        return f'[[webhook]]\nid = "{webhook_id}"\n{settings}\n'

    def get_states(self):
        """Returns the state of each unresolved alert, by batch."""
        alerts = httpx.get(f"{self.api_url}/alerts").json()
        return {get_batch(alert): alert["status"]["state"] for alert in alerts}

    def get_active_silences(self):
        return [each for each in httpx.get(f"{self.api_url}/silences").json() if each["status"]["state"] == "active"]

    def get_notified_batches(self, status):
        """Returns the batches that any notification has listed with `status`."""
        alerts = [alert for body in self.receiver.get_bodies() for alert in body["alerts"]]
        return {get_batch(alert) for alert in alerts if alert["status"] == status}

    def wait_for_notifications(self, count):
        """Returns the next `count` notifications."""
        start = len(self.receiver.requests)
        wait_until(lambda: len(self.receiver.requests) >= start + count)
        return self.receiver.get_bodies()[start : start + count]


def get_batch(alert):
    return alert["annotations"]["summary"].split(":")[0].removeprefix("c ")


@pytest.fixture
def manager(tmp_path):
    with closing(WebhookServer().start()) as receiver:
        manager = Alertmanager(tmp_path, receiver)
        manager.start()
        yield manager
        manager.kill()


def acknowledge_batch(workspace, batch=None, **options):
    with closing(connect_to_ledger(workspace.ledger)) as database:
        alert_id = next((each["id"] for each in list_alerts(database) if f"c {batch}:" in each["summary"]), None)
        acknowledge_alerts(database, alert=alert_id, reason="known", author="operator", **options)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_worker_that_ends_resolves_nothing(workspace, manager, ending):
    now = int(time.time())
    declaration = RECORDS[0] | {
        "occurredAt": format_epoch(now),
        "observedAt": format_epoch(now),
        "deadline": format_epoch(now + 1),
    }
    path = workspace.write_policy(BATCH_RULES, manager.format_policy_table()).write_file("app.jsonl", [declaration])
    with WorkerProcess(workspace, path) as worker:
        wait_until(lambda: manager.get_notified_batches("firing"))
        getattr(worker, ending)()
    assert {body["status"] for body in manager.wait_for_notifications(3)} == {"firing"}
    with path.open("a") as file:
        file.write(json.dumps({"subject": "a", "batch": "first", "occurredAt": format_epoch(time.time())}) + "\n")
    with WorkerProcess(workspace, path):
        assert wait_until(lambda: manager.get_notified_batches("resolved")) == {"first"}


def test_an_acknowledgement_is_a_silence_and_the_resolution_is_still_notified(workspace_per_database, manager):
    workspace = workspace_per_database.write_policy(BATCH_RULES, manager.format_policy_table())
    workspace.run_replay(RECORDS, until=format_time_offset(30), announce=True)
    wait_until(lambda: manager.get_notified_batches("firing") == {"first", "second"})
    acknowledge_batch(workspace, "first")
    for _ in range(2):
        workspace.run_replay(RECORDS, until=format_time_offset(30), announce=True)
    assert [silence["comment"] for silence in manager.get_active_silences()] == ["Acknowledged by operator: known"]
    assert manager.get_states() == {"first": "suppressed", "second": "active"}
    assert [get_batch(alert) for alert in manager.wait_for_notifications(3)[-1]["alerts"]] == ["second"]
    assert manager.get_notified_batches("resolved") == set()
    workspace.run_replay(RECORDS, until=format_time_offset(110), announce=True)
    assert wait_until(lambda: manager.get_notified_batches("resolved")) == {"first"}
    assert manager.get_active_silences() == []


def test_a_contract_acknowledgement_silences_new_alerts_until_it_is_ended(workspace, manager):
    workspace.write_policy(BATCH_RULES, manager.format_policy_table()).run_replay(
        RECORDS, until=format_time_offset(5), announce=True
    )
    acknowledge_batch(workspace, contract="c", until=get_wall_clock() + 10**9)
    for _ in range(2):
        workspace.run_replay(RECORDS, until=format_time_offset(30), announce=True)
    assert len(httpx.get(f"{manager.api_url}/silences").json()) == 2, "an unchanged silence was replaced"
    assert manager.get_states() == {"first": "suppressed", "second": "suppressed"}
    assert manager.receiver.requests == []
    acknowledge_batch(workspace, contract="c", until=get_wall_clock())
    workspace.run_replay(RECORDS, until=format_time_offset(30), announce=True)
    wait_until(lambda: manager.get_notified_batches("firing") == {"first", "second"})
    assert manager.get_notified_batches("resolved") == set()


def test_a_restarted_alertmanager_gets_its_alerts_and_silences_back(workspace, manager):
    workspace.write_policy(BATCH_RULES, manager.format_policy_table())
    now = int(time.time())
    times = {"occurredAt": format_epoch(now), "observedAt": format_epoch(now)}
    declarations = [
        record | times | {"deadline": format_epoch(now + 1 + index)} for index, record in enumerate(RECORDS[:2])
    ]
    with WorkerProcess(workspace, workspace.write_file("app.jsonl", declarations)):
        wait_until(lambda: len(manager.get_states()) == 2)
        acknowledge_batch(workspace, "first")
        expected_states = {"first": "suppressed", "second": "active"}
        wait_until(manager.get_states, expected_states.__eq__)
        manager.kill()
        manager.start()
        wait_until(manager.get_states, expected_states.__eq__)
        manager.wait_for_notifications(2)
    assert manager.get_notified_batches("resolved") == set()


def test_a_resolution_after_a_restart_does_not_resolve_its_group(workspace, manager):
    workspace.write_policy(BATCH_RULES, manager.format_policy_table(repeat="1h")).run_replay(
        RECORDS, until=format_time_offset(30), announce=True
    )
    manager.kill()
    manager.start()
    workspace.run_replay(RECORDS, until=format_time_offset(110), announce=True)
    manager.wait_for_notifications(2)
    assert {body["status"] for body in manager.receiver.get_bodies()} == {"firing"}
    assert manager.get_states() == {"second": "active"}


def test_a_new_version_and_a_renamed_webhook_continue_the_same_alerts(workspace, manager):
    workspace.write_policy(BATCH_RULES, manager.format_policy_table()).run_replay(
        RECORDS, until=format_time_offset(30), announce=True
    )
    workspace.write_policy(BATCH_RULES + "target = 0.9", manager.format_policy_table("renamed"), version=2)
    for until in (5, 30):
        workspace.run_replay(RECORDS, until=format_time_offset(until), announce=True)
        manager.wait_for_notifications(1)
    assert manager.get_notified_batches("resolved") == set()
    assert len(httpx.get(f"{manager.api_url}/alerts").json()) == 2
    workspace.run_replay(RECORDS, until=format_time_offset(110), announce=True)
    assert wait_until(lambda: manager.get_notified_batches("resolved")) == {"first"}


def test_alerts_are_sent_when_the_receiver_has_no_silence_api(workspace, monkeypatch):
    monkeypatch.setattr(replay, "SINK_OUTAGE_TIMEOUT_SECONDS", 1)
    with closing(WebhookServer().start()) as receiver:
        table = receiver.format_policy_table('format = "alertmanager"').replace("/hook", "/api/v2/alerts")
        workspace.write_policy(BATCH_RULES, table).run_replay(RECORDS, until=format_time_offset(15), announce=True)
        acknowledge_batch(workspace, "first")
        with pytest.raises(CoverageError, match=r"Cannot update Alertmanager's silences: .* HTTP 501"):
            workspace.run_replay(RECORDS, until=format_time_offset(30), announce=True)
    assert [get_batch(alert) for alert in receiver.get_bodies()[-1]] == ["second"]
