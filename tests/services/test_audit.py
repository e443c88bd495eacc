"""`verify`, `reassess` and `init` against a real Kafka broker and a real PostgreSQL server."""

import shutil
import subprocess
import threading
import time
import tomllib
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition

from coverage_engine import load_policy, reassess, verify
from scripts import services
from tests.helpers.audit import fetch_rows, get_verification_errors
from tests.helpers.cli import run_cli
from tests.helpers.services import (
    KafkaTopic,
    WorkerProcess,
    create_database,
    format_epoch,
    get_history,
    parse_epoch,
    wait_for_clock,
    wait_until,
)
from tests.helpers.workspace import format_time_offset, make_event

pytestmark = pytest.mark.services

CADENCE_CONTRACT = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "2s"\nvalues = "v"\n'


def find_postgres_program(name):
    return shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_verify_passes_after_repeated_worker_kills(workspace, database):
    topic = KafkaTopic(2)
    stop_event = threading.Event()
    sent_records = []
    heads = []
    workspace.write_policy(CADENCE_CONTRACT, topic.format_policy_tables())
    workspace.ledger = create_database() if database == "postgresql" else workspace.ledger

    def produce_records():
        while not stop_event.wait(0.05):
            index = len(sent_records)
            reading = {"id": index - (index % 11 == 0), "subject": f"d{index % 5}", "v": index / 7}
            sent_records.append(
                b"{" if index % 37 == 5 else reading | {"occurredAt": format_epoch(time.time() - 6 * (index % 13 == 0))}
            )
            topic.send_records(sent_records[-1:], index % 2)

    producer = threading.Thread(target=produce_records)
    producer.start()
    try:
        for restart_index, processes in enumerate((1, 2, 1, 1)):
            with WorkerProcess(workspace, "--processes", processes):
                wait_for_clock(workspace, time.time() + 1)
                verification = verify(workspace.ledger, heads=heads)
                assert verification.passed, verification
                heads.append(verification.histories[0].head)
                time.sleep(0.23 * restart_index)
    finally:
        stop_event.set()
        producer.join()
    with WorkerProcess(workspace):
        wait_until(lambda: get_history(workspace).record_count == len(sent_records))
    (result,) = verify(workspace.ledger).histories
    assert get_verification_errors(workspace, heads=heads) == []
    assert result.revisions == len(workspace.get_assessment_fields("id"))
    assert {kind for (kind,) in workspace.get_finding_fields("kind")} >= {"invalid", "collision", "after_stable"}


def test_reassess_preserves_source_gap_and_takes_over_offsets(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(CADENCE_CONTRACT, topic.format_policy_tables())
    topic.send_records([make_event(index, "a", index, v=index) for index in range(4)])
    workspace.run_replay()
    topic.send_records([make_event(index, "a", index) for index in range(4, 12)])
    (deletion,) = topic.admin.delete_records([TopicPartition(topic.name, 0, 8)]).values()
    deletion.result()
    workspace.run_replay()
    assert workspace.get_finding_fields("kind") == [("source_gap",)]
    assert get_verification_errors(workspace) == []
    reassess(
        load_policy(
            workspace.write_policy(CADENCE_CONTRACT + "target = 0.5", topic.format_policy_tables(), version=2).policy
        ),
        workspace.ledger,
    )
    topic.send_records([make_event(12, "a", 12)])
    assert workspace.run_replay(until=format_time_offset(20)).read == 1
    assert fetch_rows(workspace, "SELECT policy_version, kind FROM findings ORDER BY 1") == [
        (1, "source_gap"),
        (2, "source_gap"),
    ]


def test_init_samples_binary_cloudevents_topic_without_printing_secret(workspace, monkeypatch):
    topic = KafkaTopic(2)
    for index in range(12):
        attributes = {
            "specversion": "1.0",
            "id": str(index),
            "source": "s",
            "type": "t",
            "subject": "a",
            "time": format_time_offset(60 * index),
        }
        headers = {f"ce_{name}": value for name, value in attributes.items()} | {"content-type": "application/json"}
        topic.send_records(
            [{"volts": index * index}],
            index % 2,
            headers=headers,
            timestamp=int(parse_epoch(format_time_offset(60 * index + 4)) * 1_000),
        )
    init_run = run_cli("init", topic.name, "--brokers", services.BROKERS, "--kafka", "sasl.password=hunter2")
    assert init_run.returncode == 0
    assert "hunter2" not in init_run.stdout + init_run.stderr
    contract = tomllib.loads(workspace.write_file("policy.toml", init_run.stdout).read_text())["contract"][0]
    assert [contract[key] for key in ("every", "values", "allowed_lateness")] == ["1m", ["data.volts"], "5s"]
    monkeypatch.setenv("KAFKA_SASL_PASSWORD", "hunter2")
    assert workspace.run_replay(final=True).balance["accepted"] == 12
    assert run_cli("init", f"{topic.name}-not", "--brokers", services.BROKERS).returncode == 2


def test_restored_postgres_dump_verifies_and_resumes(workspace):
    records = [make_event(index, "a", index, v=index) for index in range(20)]
    dump_path = workspace.directory / "copy.dump"
    workspace.ledger = create_database()
    workspace.write_policy(CADENCE_CONTRACT).run_replay(records, until=format_time_offset(10))
    (result_at_dump,) = verify(workspace.ledger).histories
    subprocess.run(
        [find_postgres_program("pg_dump"), "--format=custom", f"--file={dump_path}", workspace.ledger], check=True
    )
    workspace.run_replay(records, final=True)
    expected_assessments = workspace.query_ledger("assessments")
    workspace.ledger = create_database()
    subprocess.run([find_postgres_program("pg_restore"), f"--dbname={workspace.ledger}", dump_path], check=True)
    workspace.run_replay(records, final=True)
    assert workspace.query_ledger("assessments") == expected_assessments
    assert get_verification_errors(workspace, heads=[result_at_dump.head]) == []
