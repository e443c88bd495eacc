"""config/qapu.toml as the window service, on a real broker."""

import json
import sqlite3
import sys
import time
from contextlib import closing, contextmanager

import psycopg
import pytest

from scripts import services
from tests.helpers.services import (
    KafkaTopic,
    WorkerProcess,
    create_database,
    format_epoch,
    get_history,
    get_workers,
    parse_epoch,
    wait_for_clock,
    wait_until,
)
from tests.helpers.workspace import CONFIG

pytestmark = pytest.mark.services

# The examples in the service's specification.
CONTEXT = {
    **{"device_id": "400000011D081B70", "raw_id": 12345, "stream_id": 9823412},
    **{"device_time": "2026-03-11T15:22:06Z", "stream_time": "2026-03-11T15:22:12.400Z"},
    **{"iccid": None, "imei": None, "firmware": "2.3.0"},
}
META = {
    **{"trace_id": "01a2b3c4d5e6f7g8h9i0", "producer_service": "window-service"},
    **{"produced_at": "2026-03-11T15:22:12.300Z", "process_ms": 220},
}
READY = {
    **{"event": "window.ready.v1", "meta": META, "context": CONTEXT},
    "data": {
        **{"current_stage": "windowed", "state_version": 6, "window_slot": "2026-03-11T15:15:00Z"},
        **{"window_size_min": 15, "windows_updated": 2},
    },
    "error": None,
}
FAILED = {
    **{"event": "window.failed.v1", "meta": META, "context": CONTEXT},
    "data": {"window_slot": "2026-03-11T15:15:00Z", "failed_step": "aggregation_write"},
    "error": {
        **{"failed_stage": "window", "error_code": "WINDOW_DB_TIMEOUT"},
        **{"error_message": "Database write timed out after 5000ms", "failed_at": "2026-03-11T15:22:12Z"},
    },
}


def get_schema(value):
    """Returns the keys of a JSON value in order, and the types of its values."""
    return [(key, get_schema(member)) for key, member in value.items()] if isinstance(value, dict) else type(value)


def make_synth_event(
    stream_id, temperature=None, state_version=None, event="synth.ready.v1", service="synth-service", **context
):
    data = {"state_version": state_version, "measurements": {"temperature": temperature}}
    return {
        "event": event,
        "meta": {"trace_id": f"trace-{stream_id}", "producer_service": service},
        "context": CONTEXT | {"stream_id": stream_id} | context,
        "data": {name: value for name, value in data.items() if value is not None},
        "error": None,
    }


class QapuTopics:
    def __init__(self, workspace):
        self.workspace, self.synth, self.window, self.letters = workspace, KafkaTopic(2), KafkaTopic(2), KafkaTopic(1)
        policy = (CONFIG / "qapu.toml").read_text()
        # The examples are dated in the past, and a single record older than `max_gap` does not start a history.
        policy = policy.replace("[policy]\n", '[policy]\nmax_gap = "36500d"\n')
        for name, topic in (("synth", self.synth), ("window", self.window), ("dlq.window", self.letters)):
            policy = policy.replace(f'"qapu.{name}"', f'"{topic.name}"')
        workspace.write_file("policy.toml", policy)

    def wait_for_responses(self, count):
        return wait_until(self.window.read_values, lambda values: len(values) >= count)

    def read_temperature_stats(self, method):
        rows = self.workspace.query_ledger(method)
        return [row["stats"]["data.measurements.temperature"] for row in rows]


@pytest.fixture
def qapu(workspace, monkeypatch):
    monkeypatch.setenv("KAFKA_BOOTSTRAP_SERVERS", services.BROKERS)
    return QapuTopics(workspace)


@contextmanager
def lock_ledger(ledger):
    if str(ledger).startswith("postgresql:"):
        with psycopg.connect(ledger) as connection:
            connection.execute("LOCK TABLE histories IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(ledger, 30, isolation_level=None)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield


def test_each_event_gets_a_ready_response_once_its_open_window_is_readable(workspace, qapu):
    # Ahead of the wall clock, within the skew, so that the window is open for as long as the test takes.
    occurred = int(time.time()) + 200
    times = {"device_time": format_epoch(occurred), "stream_time": format_epoch(time.time())}
    first, second = (
        make_synth_event(1, 20, **times),
        make_synth_event(2, 23.5, state_version=8, firmware='ş"\\', extra=[2**63], **times),
    )
    with WorkerProcess(workspace) as worker:
        qapu.synth.send_records([first])
        (ready,) = qapu.wait_for_responses(1)
        assert [(stats["count"], stats["mean"]) for stats in qapu.read_temperature_stats("open_scopes")] == [(1, 20)]
        replayed = first | {"meta": {"trace_id": "replayed", "producer_service": "observer"}}
        qapu.synth.send_records(
            [second, make_synth_event(3, **times), make_synth_event(4, 1, event="synth.failed.v1", **times), replayed]
        )
        qapu.wait_for_responses(4)
        assert worker.stop()[0] == 0
    assert get_schema(ready) == get_schema(READY)
    assert ready["data"] == READY["data"] | {"window_slot": format_epoch(occurred // 900 * 900), "windows_updated": 1}
    assert ready["meta"]["producer_service"] == "window-service"
    assert len(ready["meta"]["produced_at"]) == 24
    consumed = parse_epoch(ready["meta"]["produced_at"]) - ready["meta"]["process_ms"] / 1_000
    assert parse_epoch(times["stream_time"]) < consumed < parse_epoch(ready["meta"]["produced_at"]) < time.time()
    assert [
        (sent["meta"]["trace_id"], sent["data"]["state_version"], sent["context"])
        for sent in qapu.wait_for_responses(4)
    ] == [
        ("trace-1", 6, first["context"]),
        ("trace-2", 9, second["context"]),
        ("trace-3", 6, make_synth_event(3, **times)["context"]),
        ("replayed", 6, first["context"]),
    ]
    assert [(stats["count"], stats["mean"]) for stats in qapu.read_temperature_stats("open_scopes")] == [(2, 21.75)]
    assert get_history(workspace).balance == {
        "accepted": 3,
        "duplicates": 1,
        "collisions": 0,
        "refused": 0,
        "irrelevant": 1,
    }
    assert [(sent.key(), sent.headers()) for sent in qapu.window.read_messages()] == [
        (b"400000011D081B70", [("id", f"{qapu.synth.name}/0/{offset}/ready".encode())]) for offset in (0, 1, 2, 4)
    ]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("has_history", [True, False])
def test_write_timeout_sends_failed_then_ready_with_correct_statistics(workspace, qapu, database, has_history):
    workspace.ledger = create_database() if database == "postgresql" else workspace.ledger
    with WorkerProcess(workspace) as worker:
        if has_history:
            qapu.synth.send_records([make_synth_event(1, 10)])
            qapu.wait_for_responses(1)
            wait_for_clock(workspace, time.time())
        else:
            wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["partitions"])
        with lock_ledger(workspace.ledger):
            qapu.synth.send_records([make_synth_event(2, 30)])
            time.sleep(6)
            while_locked = qapu.wait_for_responses(has_history + 1)
        qapu.wait_for_responses(has_history + 2)
        assert worker.stop()[0] == 0
    failed, ready = qapu.window.read_values()[has_history:]
    assert while_locked[has_history:] == [failed]
    assert get_schema(failed) == get_schema(FAILED)
    assert get_schema(ready) == get_schema(READY)
    assert failed["data"] == FAILED["data"]
    assert failed["error"] | {"failed_at": 0} == FAILED["error"] | {"failed_at": 0}
    assert failed["context"] == make_synth_event(2)["context"]
    assert failed["meta"]["trace_id"] == "trace-2"
    assert ready["context"] == failed["context"]
    assert ready["data"]["window_slot"] == "2026-03-11T15:15:00Z"
    stats = qapu.read_temperature_stats("assessments")[-1]
    assert (stats["count"], stats["mean"], stats["max"]) == ((2, 20, 30) if has_history else (1, 30, 30))


def test_a_lock_shorter_than_the_write_timeout_sends_no_failure(workspace, qapu):
    with WorkerProcess(workspace):
        qapu.synth.send_records([make_synth_event(1, 10)])
        wait_for_clock(workspace, time.time())
        with lock_ledger(workspace.ledger):
            qapu.synth.send_records([make_synth_event(2, 30)])
            time.sleep(2)
        assert [sent["event"] for sent in qapu.wait_for_responses(2)] == ["window.ready.v1"] * 2


def test_refused_event_is_a_dead_letter_and_gets_no_ready_response(workspace, qapu):
    invalid_records = [
        make_synth_event(2, "warm"),
        make_synth_event(1, 99),
        make_synth_event(3, device_id=None),
        b"{not json",
    ]
    qapu.synth.send_records([make_synth_event(1, 10), *invalid_records])
    with WorkerProcess(workspace) as worker:
        wait_until(qapu.letters.count_messages, (4).__eq__)
        assert worker.stop()[0] == 0
    assert [letter.value() for letter in qapu.letters.read_messages()] == [
        *(json.dumps(record).encode() for record in invalid_records[:3]),
        invalid_records[3],
    ]
    ready, *failed = qapu.window.read_values()
    assert ready["event"] == "window.ready.v1"
    assert [get_schema(sent) for sent in failed] == [get_schema(FAILED)] * 2
    assert [(sent["data"]["failed_step"], sent["error"]["error_code"]) for sent in failed] == [
        ("aggregation_calculation", "WINDOW_INVALID_EVENT"),
        ("aggregation_calculation", "WINDOW_ID_COLLISION"),
    ]
    assert 'data.measurements.temperature "warm" is no number' in failed[0]["error"]["error_message"]


BREAK_STATISTICS_CODE = "from coverage_engine.core.statistics import Statistic; Statistic.aggregate_readings = None"
BREAK_WRITES_CODE = "from coverage_engine.ledger.db.sqlite import SqliteDatabase; SqliteDatabase.insert_rows = None"


@pytest.mark.parametrize(
    ("fault", "step", "code"),
    [
        (BREAK_STATISTICS_CODE, "aggregation_calculation", "WINDOW_CALCULATION_FAILED"),
        (BREAK_WRITES_CODE, "aggregation_write", "WINDOW_DB_ERROR"),
    ],
)
def test_failed_run_sends_failed_and_the_next_run_sends_ready(workspace, qapu, fault, step, code):
    qapu.synth.send_records([make_synth_event(1, 10)])
    program = f"{fault}; from coverage_engine.cli import main; main()"
    with WorkerProcess(
        workspace, command=[sys.executable, "-c", program, "run", workspace.policy, "--ledger", workspace.ledger]
    ) as worker:
        assert worker.process.wait(90) != 0
    (failed,) = qapu.window.read_values()
    assert get_schema(failed) == get_schema(FAILED)
    assert failed["data"]["failed_step"] == step
    assert failed["error"]["error_code"] == code
    with WorkerProcess(workspace):
        assert qapu.wait_for_responses(2)[1]["event"] == "window.ready.v1"


def test_replayed_events_get_no_response(workspace, qapu):
    measured = {"data": {"measurements": {"temperature": 10, "humidity": 40, "battery": 3}}}
    qapu.synth.send_records([make_synth_event(1) | measured, make_synth_event(2, "warm")])
    workspace.run_replay()
    with WorkerProcess(workspace) as worker:
        qapu.synth.send_records([make_synth_event(3, 30)])
        qapu.wait_for_responses(1)
        assert worker.stop()[0] == 0
    assert [sent["context"]["stream_id"] for sent in qapu.window.read_values()] == [3]
    assert qapu.letters.count_messages() == 0


def test_worker_responds_only_to_events_after_its_start(workspace, qapu):
    workspace.write_file(
        "policy.toml", workspace.policy.read_text().replace("[kafka]", f'[kafka]\ngroup.id = "{qapu.synth.name}"')
    )
    qapu.synth.send_records([make_synth_event(1, 10), make_synth_event(2, 20, stream_time="2026-03-11T15:23:00Z")])
    with WorkerProcess(workspace, "--from", "2026-03-11T15:22:30Z") as worker:
        qapu.wait_for_responses(1)
        assert worker.stop()[0] == 0
    assert [sent["context"]["stream_id"] for sent in qapu.window.read_values()] == [2]
