"""A worker under seeded faults, against a replay of the same topic without faults."""

import json
import os
import random
import threading
import time
from collections import Counter, defaultdict

import pytest

from scripts import services
from tests.helpers.services import (
    KafkaTopic,
    WorkerProcess,
    create_database,
    format_epoch,
    get_history,
    wait_for_clock,
    wait_until,
)

pytestmark = pytest.mark.services

FAULT_COUNT = int(os.environ.get("FAULTS", "50"))
RULES = """kind = "cadence"\nwindow = "5s"\nevery = "1s"\nallowed_lateness = "5s"\nvalues = "value"\ntypes = "Reading"
[[contract]]\nid = "batches"\nkind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "5s"
"""


def produce_records(topic, stop, sent_counts):
    """Sends late, duplicate, colliding and invalid records until `stop`, counted by disposition in `sent_counts`.

    Every partition gets some each second.
    """
    rng = random.Random(7)
    while not stop.wait(0.05):
        number, now = sum(sent_counts.values()), time.time()
        record = {"id": number, "type": "Reading", "subject": f"d{rng.randrange(12)}", "batch": number // 100}
        record |= {"occurredAt": format_epoch(now - rng.choice([0, 0, 0, 7, 40])), "value": rng.randrange(100)}
        if number % 97 == 0:
            record |= {"type": "Declared", "deadline": format_epoch(now + 6), "subjects": [f"d{n}" for n in range(13)]}
        values = [("accepted", json.dumps(record))]
        values += rng.choices(
            [
                [],
                [("duplicates", values[0][1])],
                [("collisions", json.dumps(record | {"subject": "other"}))],
                [("refused", "{")],
            ],
            [20, 1, 1, 1],
        )[0]
        for disposition, value in values:
            topic.producer.produce(topic.name, value, partition=number % 3)
            sent_counts[disposition] += 1
        topic.producer.poll(0)


def test_worker_under_faults_matches_a_fault_free_replay(workspace):
    topic, workspace.ledger = KafkaTopic(3), create_database()
    workspace.write_policy(RULES, topic.format_policy_tables(), 'settle = "20s"')
    rng, stop, sent_counts = random.Random(1), threading.Event(), Counter()
    producer = threading.Thread(target=produce_records, args=(topic, stop, sent_counts))
    producer.start()
    worker = WorkerProcess(workspace)
    faults = ["broker"] * (FAULT_COUNT // 12) + ["database"] * (FAULT_COUNT // 4) + ["rescale"] * (FAULT_COUNT // 4)
    faults += ["kill"] * (FAULT_COUNT - len(faults))
    rng.shuffle(faults)
    processes = 1
    try:
        for fault in faults:
            before = wait_until(lambda: get_history(workspace)).clock
            wait_for_clock(workspace, before / 1e6 + 1)  # so that each fault hits a worker that is processing
            time.sleep(rng.random())
            assert worker.process.poll() is None, worker.log.read_text()
            if fault == "broker":
                services.stop_kafka()
                services.start_kafka()
            elif fault == "database":
                services.stop_postgres("immediate")
                services.start_postgres()
            else:
                processes = processes % 3 + 1 if fault == "rescale" else processes
                worker.kill()
                worker = WorkerProcess(workspace, "--processes", processes)
        stop.set()
        producer.join()
        assert topic.producer.flush(60) == 0
        history = wait_until(
            lambda: get_history(workspace), lambda history: history.record_count >= sum(sent_counts.values())
        )
        assert worker.stop()[0] == 0
    finally:
        stop.set()
        worker.kill()
        services.start_kafka()
        services.start_postgres()
    assert history.balance == {**sent_counts, "irrelevant": 0}
    live_assessments, revisions_by_scope = workspace.query_ledger("assessments"), defaultdict(list)
    for row in live_assessments:
        revisions_by_scope[row["contract"], row["group"], row["id"].rpartition("/")[0]].append(row["revision"])
    assert all(revisions == list(range(1, len(revisions) + 1)) for revisions in revisions_by_scope.values())
    clock, workspace.ledger = get_history(workspace).clock, workspace.directory / "undisturbed.db"
    workspace.run_replay(until=format_epoch(clock / 1e6))
    assert len(live_assessments) > 20 * FAULT_COUNT
    assert live_assessments == workspace.query_ledger("assessments")
