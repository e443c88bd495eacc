"""The Kafka output, and alerts from a live worker, on a real broker."""

import json
import random
import socket
import threading
import time
from collections import defaultdict
from contextlib import closing

import pytest
from cloudevents.core.bindings.kafka import KafkaMessage, from_kafka_event

from coverage_engine import UsageError
from coverage_engine.audit.prune import prune
from scripts import services
from tests.helpers.services import (
    KafkaTopic,
    WorkerProcess,
    create_database,
    format_epoch,
    get_workers,
    wait_for_clock,
    wait_until,
)
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import CONFIG, format_time_offset, make_event

pytestmark = pytest.mark.services

KAFKA_TABLE = f'[kafka]\nbootstrap.servers = "{services.BROKERS}"\n'
CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"'
FAST_CADENCE_RULES = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "4s"\nexpected = "roster.csv"'


@pytest.fixture(params=["sqlite", "postgresql"])
def workspace_per_database(workspace, request):
    if request.param == "postgresql":
        workspace.ledger = create_database()
    return workspace


def format_output_table(**topics):
    return "[output]\n" + "".join(f'{setting} = "{topic.name}"\n' for setting, topic in topics.items())


def replay_devices_example(workspace, tables, **options):
    workspace.write_file("roster.csv", (CONFIG / "devices" / "roster.csv").read_text())
    workspace.write_file("policy.toml", f"{(CONFIG / 'devices' / 'policy.toml').read_text()}\n{tables}\n{KAFKA_TABLE}")
    workspace.run_replay(CONFIG / "devices" / "events.jsonl", **options)


def group_by_scope(rows):
    scopes = defaultdict(list)
    for row in rows:
        fields = {name: value for name, value in row.items() if name != "superseded_by"}
        scopes[row["contract"], row["group"], row["window_start"]].append(fields)
    return scopes


def decode_headers(message):
    return {name: value.decode() for name, value in message.headers()}


def test_topics_hold_the_ledger_rows_as_cloudevents_and_compact_to_the_latest_revision(
    workspace_per_database,
):
    workspace, assessments, findings = workspace_per_database, KafkaTopic(), KafkaTopic()
    replay_devices_example(
        workspace,
        format_output_table(assessments=assessments, findings=findings),
        final=True,
        announce=True,
        step_bytes=20_000,
    )
    messages = assessments.read_messages()
    events = [from_kafka_event(KafkaMessage(dict(sent.headers()), sent.key(), sent.value())) for sent in messages]
    assert group_by_scope(sent.get_data() for sent in events) == group_by_scope(workspace.query_ledger("assessments"))
    assert {(sent.get_type(), sent.get_source()) for sent in events} == {
        ("coverage.assessment.v1", "/coverage-engine/devices")
    }
    compacted = {message.key(): sent.get_id() for message, sent in zip(messages, events, strict=True)}
    assert sorted(compacted.values()) == sorted(id_ for (id_,) in workspace.get_assessment_fields("id", current=True))
    assert {sent["id"]: sent["data"] for sent in findings.read_values()} == {
        row["id"]: row for row in workspace.query_ledger("findings")
    }
    assert {message.key() for message in findings.read_messages()} <= set(compacted) != set()


def test_dead_letter_has_the_raw_record_its_position_and_the_reason(workspace_per_database):
    workspace, source, letters = workspace_per_database, KafkaTopic(1), KafkaTopic(1)
    without_subject, colliding = (
        json.dumps(record).encode() for record in (make_event("n", None, 1), make_event("e", "a", 2))
    )
    source.send_records([make_event("e", "a", 0), b"\xff\x00\xfe", without_subject, make_event("e", "a", 0), colliding])
    workspace.write_policy(
        CADENCE_RULES, f"{source.format_policy_tables()}\n{format_output_table(dead_letters=letters)}"
    ).run_replay(announce=True)
    published = [
        (sent.value(), *map(decode_headers(sent).get, ("topic", "offset", "kind", "reason")))
        for sent in letters.read_messages()
    ]
    collision = f'the id "e" already belongs to other content, at {source.name} partition 0, offset 0'
    assert published == [
        (b"\xff\x00\xfe", source.name, "1", "invalid", "it is not UTF-8"),
        (without_subject, source.name, "2", "invalid", "it has no subject (contract c)"),
        (colliding, source.name, "4", "collision", collision),
    ]
    assert [sent.key().decode() for sent in letters.read_messages()] == [f"test/v1/refused/{n}" for n in (1, 2, 4)]


def test_oversized_messages_are_truncated_and_do_not_block_the_sink(workspace):
    findings, letters = KafkaTopic(1), KafkaTopic(1)
    workspace.write_policy(
        CADENCE_RULES,
        format_output_table(findings=findings, dead_letters=letters)
        + KAFKA_TABLE
        + "queue.buffering.max.messages = 500",
    )
    large_records = [make_event(f"w{n}", None, 0, pad="x" * 1_500) for n in range(12_000)]
    workspace.run_replay(
        [make_event("huge", None, 0, pad="x" * 2_000_000), *large_records, make_event("e", "a", 0)], announce=True
    )
    huge, *others = letters.read_messages()
    assert huge.value() == b""
    assert decode_headers(huge)["omitted_bytes"] == str(len(workspace.query_ledger("refused")[0]["content"]))
    assert [json.loads(letter.value()) for letter in others] == large_records
    ((sent,), (stored,)) = [finding["data"] for finding in findings.read_values()], workspace.query_ledger("findings")
    assert sent["count"] == 12_001
    assert 100 < len(sent["records"]) < 12_001, "the records are truncated to fit"
    assert sent["records"] == stored["records"][: len(sent["records"])]


def test_replayed_ticks_are_published_only_with_backfills(workspace):
    live_topic, backfill_topic = KafkaTopic(1), KafkaTopic(1)
    replay_devices_example(
        workspace, format_output_table(assessments=live_topic), until="2026-03-11T08:20:00Z", announce=True
    )
    announced = workspace.get_assessment_fields("id")
    replay_devices_example(workspace, format_output_table(assessments=live_topic), final=True)
    replay_devices_example(workspace, format_output_table(assessments=live_topic), final=True, announce=True)
    replay_devices_example(
        workspace, format_output_table(assessments=backfill_topic) + "backfills = true", final=True, announce=True
    )
    assert [(sent["id"],) for sent in live_topic.read_values()] == announced != []
    assert (
        [(sent["id"],) for sent in backfill_topic.read_values()] == workspace.get_assessment_fields("id") != announced
    )


def test_dead_letters_are_published_after_pruning(workspace):
    letters = KafkaTopic(1)
    records = [make_event("without_subject", None, 0), *(make_event(f"e{n}", "a", 20 * n) for n in range(30))]
    workspace.write_policy(CADENCE_RULES, f"{format_output_table(dead_letters=letters)}backfills = true\n{KAFKA_TABLE}")
    for until in (30, 600):
        workspace.run_replay(records, until=format_time_offset(until))
    assert prune(format_time_offset(500), workspace.ledger)[0].is_done
    workspace.run_replay(records, until=format_time_offset(600), announce=True)
    assert letters.read_values() == records[:1]


def test_missing_topic_raises_usage_error(workspace):
    with pytest.raises(UsageError, match=r'output\.findings: cannot write to the topic "absent"'):
        replay_devices_example(workspace, '[output]\nfindings = "absent"', announce=True)
    assert not workspace.ledger.exists()


def test_unavailable_broker_blocks_no_assessment_and_gets_its_backlog_later(workspace):
    assessments, path = KafkaTopic(1), workspace.write_file("app.jsonl", "")
    workspace.write_file("roster.csv", "subject\nd\n")
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        unreachable_table = KAFKA_TABLE.replace(services.BROKERS, f"127.0.0.1:{unlistening_socket.getsockname()[1]}")
        with WorkerProcess(
            workspace.write_policy(
                FAST_CADENCE_RULES, format_output_table(assessments=assessments) + unreachable_table
            ),
            path,
            "--from",
            int(time.time()),
        ) as worker:
            (problem,) = wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["problems"])
            wait_for_clock(workspace, time.time())
            assert worker.stop()[0] == 0
    assert problem.startswith(f"assessments {assessments.name}: Kafka has not acknowledged its messages.")
    assert "Connection refused" in problem
    with WorkerProcess(
        workspace.write_policy(FAST_CADENCE_RULES, format_output_table(assessments=assessments) + KAFKA_TABLE), path
    ) as worker:
        wait_for_clock(workspace, time.time())
        assert worker.stop()[0] == 0
    assert [(sent["id"],) for sent in assessments.read_values()] == workspace.get_assessment_fields("id")


class DeviceSimulator(threading.Thread):
    """Each device sends once a second; some readings are lost, and some are up to 5 s late."""

    def __init__(self, topic, size):
        super().__init__(daemon=True)
        self.topic, self.size, self.stop_event = topic, size, threading.Event()

    def run(self):
        rng = random.Random(1)
        while not self.stop_event.wait(1):
            delays = rng.choices([0, 3, 5, None], [6, 1, 1, 1], k=self.size)
            self.topic.send_records(
                {"subject": f"d{number}", "occurredAt": format_epoch(time.time() - delay)}
                for number, delay in enumerate(delays)
                if delay is not None
            )


def test_under_repeated_kill_9_a_consumer_that_drops_repeated_ids_sees_exactly_the_ledger(workspace_per_database):
    workspace, source, assessments, rng = workspace_per_database, KafkaTopic(1), KafkaTopic(4), random.Random(5)
    workspace.write_policy(
        FAST_CADENCE_RULES, f"{source.format_policy_tables()}\n{format_output_table(assessments=assessments)}"
    )
    workspace.write_file("roster.csv", "subject\n" + "".join(f"d{number}\n" for number in range(300)))
    simulator = DeviceSimulator(source, 300)
    simulator.start()

    def has_duplicates():
        ids = [sent["id"] for sent in assessments.read_values()]
        return len(ids) > len(set(ids))

    for kills in range(40):
        if kills >= 8 and has_duplicates():
            break
        with WorkerProcess(workspace):  # which ends with SIGKILL
            before = assessments.count_messages()
            wait_until(assessments.count_messages, lambda count, before=before: count > before)
            time.sleep(rng.choice([0, 0.1, 0.7, 2.5]))
    simulator.stop_event.set()
    with WorkerProcess(workspace) as worker:
        wait_for_clock(workspace, time.time())
        assert worker.stop()[0] == 0
    events, first_by_id = assessments.read_values(), {}
    assert all(first_by_id.setdefault(sent["id"], sent) == sent for sent in events)
    assert group_by_scope(sent["data"] for sent in first_by_id.values()) == group_by_scope(
        workspace.query_ledger("assessments")
    )
    assert has_duplicates(), "no kill came between a delivery and its cursor"
    assert {"preliminary", "corrected", "stable"} == {sent["data"]["status"] for sent in events}


def test_a_broker_that_restarts_under_the_producer_gets_every_revision_in_order(workspace):
    assessments, path = KafkaTopic(2), workspace.write_file("app.jsonl", "")
    workspace.write_file("roster.csv", "subject\n" + "".join(f"d{number}\n" for number in range(300)))
    workspace.write_policy(FAST_CADENCE_RULES, format_output_table(assessments=assessments) + KAFKA_TABLE)
    with WorkerProcess(workspace, path, "--from", int(time.time())) as worker:
        wait_until(assessments.count_messages)
        try:
            services.stop_kafka()
            wait_until(lambda: get_workers(workspace)[0]["problems"])
        finally:
            services.start_kafka()
        wait_until(lambda: not get_workers(workspace)[0]["problems"])
        wait_for_clock(workspace, time.time())
        assert worker.stop()[0] == 0
    assert group_by_scope(sent["data"] for sent in assessments.read_values()) == group_by_scope(
        workspace.query_ledger("assessments")
    )


def test_an_acknowledgement_reaches_a_running_worker(workspace):
    source = KafkaTopic(1)
    workspace.write_file("roster.csv", "subject\nd\n")
    with closing(WebhookServer().start()) as receiver:
        workspace.write_policy(
            FAST_CADENCE_RULES, f"{source.format_policy_tables()}\n{receiver.format_policy_table()}"
        ).run_replay(start=format_epoch(int(time.time()) - 5))
        assert workspace.run_cli("ack", "--contract", "c", "--for", "1h", "--reason", "upgrade").returncode == 0
        with WorkerProcess(workspace):
            wait_until(lambda: json.loads(workspace.run_cli("alerts", "--json").stdout))
            wait_for_clock(workspace, time.time())
            assert receiver.get_notifications() == []
            assert workspace.run_cli("ack", "--contract", "c", "--for", "0", "--reason", "done").returncode == 0
            assert [kind for kind, _ in wait_until(receiver.get_notifications)] == ["alert.firing"]


def test_a_receiver_that_is_down_for_a_minute_gets_each_alert_afterwards_and_then_its_resolution(workspace):
    source, assessments = KafkaTopic(1), KafkaTopic(1)
    batches = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1h"'

    def send_event(batch, **fields):
        source.send_records([{"batch": batch, "occurredAt": format_epoch(time.time()), **fields}])

    def read_verdicts():
        return [(sent["data"]["group"], sent["data"]["verdict"]) for sent in assessments.read_values()]

    with closing(WebhookServer()) as receiver:
        workspace.write_policy(
            batches,
            f"{source.format_policy_tables()}\n{format_output_table(assessments=assessments)}{receiver.format_policy_table()}",
        )
        with WorkerProcess(workspace) as worker:
            for batch, wait in (("early", 2), ("late", 4)):
                send_event(
                    batch, type="Declared", subjects=[f"{batch}-1"], deadline=format_epoch(int(time.time()) + wait)
                )
            wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["problems"])
            down_since = time.time()
            time.sleep(5)
            send_event("early", subject="early-1")
            wait_until(read_verdicts, [("early", "incomplete"), ("late", "incomplete"), ("early", "complete")].__eq__)
            time.sleep(max(0, down_since + 60 - time.time()))
            receiver.start()
            wait_until(lambda: len(receiver.get_notifications()) == 3)
            send_event("late", subject="late-1")
            wait_until(lambda: len(receiver.get_notifications()) == 4 and not get_workers(workspace)[0]["problems"])
            assert worker.stop()[0] == 0
    assert [(body["type"], body["data"]["details"]["subjects"]) for body in receiver.get_bodies()] == [
        ("alert.firing", ["early-1"]),
        ("alert.firing", ["late-1"]),
        ("alert.resolved", ["early-1"]),
        ("alert.resolved", ["late-1"]),
    ]
