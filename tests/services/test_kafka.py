"""The worker and the backfill, on a real broker."""

import json
import signal
import socket
import sys
import time
from contextlib import suppress

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from coverage_engine import UsageError
from coverage_engine.sources.partitioned import partition_set
from scripts import services
from tests.helpers.services import (
    KAFKA_CLIENT_CONFIG,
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
from tests.helpers.workspace import CONFIG, format_time_offset, make_event

pytestmark = pytest.mark.services

HEARTBEAT_POLICY = (
    'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "2s"\nexpected = "roster.csv"\ntypes = "Pulse"'
)
READINGS = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"'
BATCHES = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "2s"\ntypes = "Done"'


def make_current_event(id_, subject, **more):
    return {"id": id_, "subject": subject, "occurredAt": format_epoch(time.time()), **more}


def test_idle_partition_does_not_block_verdicts(workspace):
    topic = KafkaTopic(6)
    workspace.write_policy(
        f'{BATCHES}\n[[contract]]\nid = "pulse"\n{HEARTBEAT_POLICY}', topic.format_policy_tables()
    ).write_file("roster.csv", "subject\nd\n")
    with WorkerProcess(workspace) as worker:
        wait_until(lambda: get_workers(workspace), lambda workers: workers and workers[0]["partitions"])
        deadline = int(time.time()) + 6
        topic.send_records(
            [
                make_current_event("b", None, type="Declared", batch="b", deadline=format_epoch(deadline), count=5),
                make_current_event("p", "d", type="Pulse"),
            ]
        )
        for partition in range(1, 5):
            topic.send_records(
                [make_current_event(f"e{partition}", f"s{partition}", type="Done", batch="b")], partition
            )
        wait_for_clock(workspace, deadline + 5)
        told = workspace.get_assessment_fields("contract", "status", "known_at", "observed", "expected")
        assert [row[1:] for row in told if row[0] == "c"] == [
            ("preliminary", format_epoch(deadline), 4, 5),
            ("stable", format_epoch(deadline + 2), 4, 5),
        ]
        assert {row[1] for row in told if row[0] == "pulse" and row[3:] == (0, 2)} == {"preliminary", "stable"}
        second = workspace.run_cli("run", workspace.policy)
        assert second.returncode == 2
        assert "Another process is writing" in second.stderr
        assert f"{topic.name}[5]" in workspace.run_cli("status").stdout
        assert worker.stop(signal.SIGINT)[0] == 0
    group = Consumer(KAFKA_CLIENT_CONFIG | {"group.id": "coverage-engine.test.v1"})
    assert [at.offset for at in group.committed([TopicPartition(topic.name, n) for n in range(3)], 30)] == [2, 1, 1]
    assert [worker["state"] for worker in get_workers(workspace)] == ["stopped"]


def test_broker_outage_gives_no_missing_verdict(workspace):
    topic = KafkaTopic(2)
    # No pulse is sent while the broker shuts down, so that must fit within the settle time.
    workspace.write_policy(HEARTBEAT_POLICY, topic.format_policy_tables(), 'settle = "8s"').write_file(
        "roster.csv", "subject\nd\n"
    )
    heartbeats = iter(range(int(time.time()) + 1, 2**32))

    def send_heartbeats_until(holds):
        """One a second, from a producer that keeps what it cannot send."""
        while True:
            second = next(heartbeats)
            time.sleep(max(0, second + 0.1 - time.time()))
            record = {"id": second, "type": "Pulse", "subject": "d", "occurredAt": format_epoch(second + 0.1)}
            topic.producer.produce(topic.name, json.dumps(record), partition=0, timestamp=second * 1000 + 100)
            if holds():
                return

    def get_clock():
        with suppress(UsageError):  # until the worker has made the ledger
            return (history := get_history(workspace)) and history.clock / 1e6

    with WorkerProcess(workspace, "--from", format_epoch(first := int(time.time()) + 1)) as worker:
        send_heartbeats_until(lambda: (get_clock() or 0) > first + 3)
        services.stop_kafka()
        try:
            stopped = time.time()
            send_heartbeats_until(lambda: time.time() > stopped + 12 and get_workers(workspace)[0]["problems"])
            assert get_clock() < stopped
            assert "holds the clock" in workspace.run_cli("status").stdout
        finally:
            services.start_kafka()
        back = time.time()
        send_heartbeats_until(lambda: get_clock() > back + 4)
        status, events = worker.stop()
    assert status == 0
    assert {"broker_unavailable", "broker_available"} <= set(events)
    assert set(workspace.get_assessment_fields("verdict", "late")) == {("complete", 0)}


def test_timestamp_a_day_ahead_does_not_advance_the_clock(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(READINGS, topic.format_policy_tables())
    good = [make_event(f"e{n}", "a", 20 * n) for n in range(10)]
    topic.send_records([*good[:5], make_event("ahead", "a", 86_400), *good[5:]])
    run = workspace.run_replay(final=True)
    assert run.balance["accepted"] == 11
    assert workspace.get_finding_fields("kind", "count") == [("clock_skew", 1)]
    assert workspace.get_assessment_fields("observed", "late", "missing", current=True)[:4] == [
        (3, 0, 0),
        (3, 0, 0),
        (3, 0, 0),
        (1, 0, 0),
    ]
    assert len(workspace.query_ledger("assessments", current=True)) == 5


def test_live_timestamp_past_the_wall_clock_does_not_advance_the_clock(workspace):
    topic = KafkaTopic(1, **{"message.timestamp.after.max.ms": str(10**9)})
    workspace.write_policy(READINGS, topic.format_policy_tables())
    topic.send_records([make_current_event(f"e{n}", "a") for n in range(5)])
    for id_, lead in (("day", 86_400), ("minute", 60)):
        topic.send_records([make_current_event(id_, "b")], timestamp=int((time.time() + lead) * 1000))
    topic.send_records([make_current_event(f"e{n}", "a") for n in range(5, 10)])
    with WorkerProcess(workspace):
        history = wait_for_clock(workspace, time.time() + 1)
    assert history.accepted == 11
    assert workspace.get_finding_fields("kind", "count") == [("clock_skew", 1)]


def create_devices_topic():
    topic = KafkaTopic(4)
    lines = (CONFIG / "devices" / "events.jsonl").read_text().splitlines()
    for number, record in enumerate(sorted(map(json.loads, lines), key=lambda record: record["observedAt"])):
        topic.producer.produce(topic.name, json.dumps(record), partition=number % 3)
    topic.producer.flush()
    return topic


def write_devices_policy(workspace, topic, version=1):
    text = (CONFIG / "devices" / "policy.toml").read_text().replace("version = 1", f"version = {version}")
    workspace.write_file("policy.toml", f"{text}\n{topic.format_policy_tables()}")
    workspace.write_file("roster.csv", (CONFIG / "devices" / "roster.csv").read_text())


def test_topic_and_file_give_the_same_history_for_any_process_count_and_database(workspace):
    write_devices_policy(workspace, create_devices_topic())
    workspace.run_replay(CONFIG / "devices" / "events.jsonl", final=True)
    expected = workspace.run_cli("export", "assessments").stdout
    assert len(expected.splitlines()) == len((CONFIG / "devices" / "expected.jsonl").read_text().splitlines())
    for processes in (1, 2, 3):
        for ledger in (workspace.directory / f"{processes}.db", create_database()):
            workspace.ledger = ledger
            done = workspace.run_cli("replay", workspace.policy, "--final", "--processes", processes)
            assert done.returncode == 0
            assert done.stderr == ""
            assert workspace.run_cli("export", "assessments").stdout == expected


def test_backfill_reads_its_range_and_the_worker_continues(workspace):
    topic = KafkaTopic(2)
    workspace.write_policy(READINGS + '\nforget_after = "1m"', topic.format_policy_tables())
    for partition in (0, 1):
        topic.send_records([make_event(f"e{n}", "a", 20 * n) for n in range(partition, 12, 2)], partition)
    assert workspace.run_replay(start=format_time_offset(60), until=format_time_offset(130)).read == 4
    assert workspace.run_replay(start=format_time_offset(60), until=format_time_offset(130)).read == 0
    with WorkerProcess(workspace) as worker:
        history = wait_for_clock(workspace, time.time() - 5)
        workspace.write_policy(READINGS, topic.format_policy_tables(), version=2).run_replay(final=True)
        wait_for_clock(workspace, time.time())
        assert worker.stop()[0] == 0
    assert history.accepted == 9
    assert history.duplicates == 0
    assert set(workspace.get_assessment_fields("policy_version", "verdict", current=True)) == {
        (2, "complete"),
        (1, "incomplete"),
    }


def test_aborted_transactions_are_not_read_and_an_open_one_holds_the_clock(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(READINGS, topic.format_policy_tables())
    producer = Producer(KAFKA_CLIENT_CONFIG | {"transactional.id": topic.name})
    producer.init_transactions()
    for id_, finish in (("kept", producer.commit_transaction), ("aborted", producer.abort_transaction)):
        producer.begin_transaction()
        topic.send_records([make_current_event(id_, "a")], producer=producer)
        finish()
    with WorkerProcess(workspace):
        wait_for_clock(workspace, time.time())
        producer.begin_transaction()
        topic.send_records([make_current_event("slow", "a")], producer=producer)
        opened = time.time()
        wait_until(lambda: any(at["holds_clock"] for at in get_workers(workspace)[0]["partitions"]))
        assert get_history(workspace).clock / 1e6 < opened
        producer.commit_transaction()
        wait_for_clock(workspace, time.time())
    assert [row["id"] for row in workspace.query_ledger("explain", "a")] == ["kept", "slow"]


def test_compacted_topic_with_tombstones_and_invalid_records_is_read(workspace):
    compacting = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0.01"}
    topic = KafkaTopic(1, **compacting)
    workspace.write_policy(READINGS, topic.format_policy_tables())
    for number in range(6):
        topic.send_records([make_event(f"e{number}", "a", 20 * number)], key=str(max(number, 2)))
    topic.send_records([None], key="5")
    topic.send_records([b"\xff\xfe"], key="garbage")
    time.sleep(0.3)
    topic.send_records([make_event("last", "a", 120)], key="last")

    def replay_topic():
        workspace.ledger = workspace.directory / f"{time.time_ns()}.db"
        return workspace.run_replay().balance

    assert wait_until(replay_topic, lambda balance: balance["accepted"] == 4) == {
        **{"accepted": 4, "duplicates": 0, "collisions": 0, "refused": 1, "irrelevant": 1}
    }
    assert [(row["content"], row["position"], row["reason"]) for row in workspace.query_ledger("refused")] == [
        ("\\xff\\xfe", 7, "it is not UTF-8")
    ]


def test_unequal_backlogs_are_merged_in_bounded_memory(workspace, monkeypatch):
    topic, buffered_counts, apply = KafkaTopic(3), [], partition_set.PartitionSet._apply_poll_result

    def apply_and_count(partitions, *arguments):
        apply(partitions, *arguments)
        buffered_counts.append(sum(rows.height for rows in partitions.list_all_records()))

    monkeypatch.setattr(partition_set.PartitionSet, "_apply_poll_result", apply_and_count)
    # One partition is a month ahead of the other; the third is empty.
    for partition, base in ((0, 0), (1, 30 * 86_400)):
        for part in range(6):
            topic.send_records(
                [
                    make_event(f"{partition}.{n}", f"s{n % 100}", base + n // 100)
                    for n in range(part * 30_000, (part + 1) * 30_000)
                ],
                partition,
            )
    workspace.write_policy(
        'kind = "cadence"\nwindow = "1m"\nevery = "1s"\nallowed_lateness = "0s"\nforget_after = "500ms"',
        topic.format_policy_tables(),
    )
    assert workspace.run_replay(final=True, step_bytes=1 << 20).balance["accepted"] == 360_000
    assert max(buffered_counts) < 90_000
    assert set(workspace.get_assessment_fields("verdict", "observed", "late")) == {("complete", 60, 0)}


def test_offset_deleted_by_retention_is_a_gap_without_a_verdict(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(READINGS + '\nexpected = "roster.csv"', topic.format_policy_tables()).write_file(
        "roster.csv", "subject\na\n"
    )
    topic.send_records([make_event(f"e{n}", "a", 20 * n + 1) for n in range(15)])
    workspace.run_replay(until=format_time_offset(70))
    next(iter(topic.admin.delete_records([TopicPartition(topic.name, 0, 8)]).values())).result()
    workspace.run_replay(final=True)
    assert workspace.get_finding_fields("kind", "message") == [
        ("source_gap", f"{topic.name} partition 0: offsets 4 to 7 were removed before they were read.")
    ]
    assert workspace.get_assessment_fields("verdict", "limited_by", current=True) == [
        ("complete", None),
        *[("unknown", "source gap")] * 2,
        *[("complete", None)] * 2,
    ]


def test_history_starts_where_all_truncated_partitions_have_data(workspace):
    topic = KafkaTopic(2)
    workspace.write_policy(READINGS + '\nexpected = "roster.csv"', topic.format_policy_tables()).write_file(
        "roster.csv", "subject\n0\n1\n"
    )
    for partition in (0, 1):
        topic.send_records([make_event(f"{partition}.{n}", str(partition), 20 * n) for n in range(9)], partition)
    next(iter(topic.admin.delete_records([TopicPartition(topic.name, 1, 6)]).values())).result()
    workspace.run_replay(final=True)
    assert (
        workspace.get_assessment_fields("window_start", "verdict", current=True)
        == [(format_time_offset(120), "complete")] * 2
    )


def test_worker_detects_new_partitions_and_roster_edits(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(HEARTBEAT_POLICY, topic.format_policy_tables()).write_file("roster.csv", "subject\nd\n")
    topic.send_records([make_current_event("first", "d", type="Pulse")])
    with WorkerProcess(workspace):
        wait_for_clock(workspace, time.time())
        topic.admin.create_partitions([NewPartitions(topic.name, 2)])[topic.name].result()
        topic.wait_for_partitions(2)
        topic.send_records([make_current_event("second", "d", type="Pulse")], 1)
        workspace.write_file("roster.csv", "subject,valid_from\nd,\nadded,soon\n")
        assert "row 3" in wait_until(lambda: get_workers(workspace)[0]["problems"])[0]
        workspace.write_file(
            "roster.csv", f"subject,valid_from\nd,\nadded,{format_epoch(joined := int(time.time()))}\n"
        )
        added = wait_until(
            lambda: [row for row in workspace.get_assessment_fields("group", "deadline") if row[0] == "added"]
        )
    assert get_history(workspace).accepted == 2
    assert parse_epoch(added[0][1]) > joined


def test_secrets_reach_neither_the_log_nor_the_ledger(workspace, monkeypatch):
    topic = KafkaTopic(1)
    workspace.write_policy(
        READINGS,
        topic.format_policy_tables()
        + '\nsasl.password = "${SECRET}"\nssl.key.password = "in-the-file"\ndebug = "conf"',
    )
    with pytest.raises(UsageError, match="environment variable SECRET"):
        workspace.run_replay()
    monkeypatch.setenv("SECRET", "from-the-environment")
    topic.send_records([make_current_event("e", "a")])
    with WorkerProcess(workspace) as worker:
        wait_for_clock(workspace, time.time())
        assert "librdkafka" in worker.stop()[1]
    written = worker.log.read_bytes() + b"".join(path.read_bytes() for path in workspace.directory.glob("ledger.db*"))
    assert [secret for secret in (b"from-the-environment", b"in-the-file") if secret in written] == []


def test_unknown_topic_is_a_usage_error(workspace):
    workspace.write_policy(READINGS, KafkaTopic(1).format_policy_tables().replace('topics = "', 'topics = "absent-'))
    with pytest.raises(UsageError, match='Cannot read the topic "absent-'):
        workspace.run_replay()
    assert not workspace.ledger.exists()


def test_a_cluster_of_hosts_is_started_with_bytewax_itself(workspace):
    topic, workspace.ledger = KafkaTopic(2), create_database()
    workspace.write_policy(HEARTBEAT_POLICY, topic.format_policy_tables()).write_file(
        "roster.csv", "subject\n" + "".join(f"d{n}\n" for n in range(8))
    )
    topic.send_records([make_current_event(f"e{n}", f"d{n}", type="Pulse") for n in range(8)])
    with socket.create_server(("127.0.0.1", 0)) as free:
        addresses = ";".join(f"127.0.0.{host}:{free.getsockname()[1]}" for host in (1, 2))
    command = [
        sys.executable,
        "-m",
        "bytewax.run",
        f"flows.worker:flow({str(workspace.policy)!r}, ledger={workspace.ledger!r})",
        "-a",
        addresses,
        "-i",
    ]
    with (
        WorkerProcess(workspace, command=[*command, 0]) as first,
        WorkerProcess(workspace, command=[*command, 1]) as second,
    ):
        wait_for_clock(workspace, time.time() + 3)
        assert first.stop()[0] == 0
        assert second.process.wait(60) == 0
    assert sum(observed for (observed,) in workspace.get_assessment_fields("observed", current=True)) == 8
