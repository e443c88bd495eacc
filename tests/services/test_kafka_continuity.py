"""A topic proves that it continues what was read, or the engine reports a gap and gives no false verdict."""

import shutil
import threading
import time

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    NewPartitions,
    ResourcePatternType,
    ResourceType,
)

from coverage_engine import CoverageError, UsageError
from coverage_engine.sources.partitioned import kafka
from scripts import services
from tests.helpers.services import (
    COMPACTED_TOPIC_CONFIG,
    KAFKA_CLIENT_CONFIG,
    KafkaTopic,
    WorkerProcess,
    format_epoch,
    get_history,
    get_workers,
    parse_epoch,
    wait_for_clock,
    wait_until,
)
from tests.helpers.workspace import format_time_offset, make_event

pytestmark = pytest.mark.services

READINGS = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\ntypes = "event"'
ROSTERED = f'{READINGS}\nexpected = "roster.csv"'
BATCHES = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "2s"'


def make_readings(indexes, subject="a"):
    return [make_event(f"{subject}.{index}", subject, 20 * index + 1) for index in indexes]


def make_current_event(id_, **fields):
    return {"id": id_, "subject": id_, "occurredAt": format_epoch(time.time()), **fields}


def list_gap_messages(workspace):
    return [message for kind, message in workspace.get_finding_fields("kind", "message") if kind == "source_gap"]


def list_verdicts(workspace):
    return [verdict for (verdict,) in workspace.get_assessment_fields("verdict", current=True)]


@pytest.fixture
def topic(workspace):
    """One partition with six readings, which have been replayed."""
    topic = KafkaTopic(1)
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file("roster.csv", "subject\na\n")
    topic.send_records(make_readings(range(6)))
    workspace.run_replay()
    return topic


@pytest.mark.parametrize("new_count", [3, 12], ids=["shorter", "longer"])
def test_a_recreated_topic_is_read_from_its_beginning(workspace, topic, new_count):
    topic.send_records(make_readings([6]))
    topic.recreate(1)
    topic.send_records(make_readings(range(7, 7 + new_count)))
    assert workspace.run_replay().read == new_count
    assert workspace.run_replay(final=True).read == 0
    (message,) = list_gap_messages(workspace)
    assert "deleted and created again after it was read up to offset 6" in message
    assert [verdict for verdict in list_verdicts(workspace) if verdict != "complete"] == ["unknown"]
    assert workspace.run_cli("verify").returncode == 0


def test_a_topic_recreated_with_fewer_partitions_under_a_live_worker(workspace_per_database):
    workspace, topic = workspace_per_database, KafkaTopic(3)
    workspace.write_policy(BATCHES, topic.format_policy_tables())
    for partition in range(3):
        topic.send_records(
            [make_current_event(f"old{partition}.{index}", batch="old") for index in range(60)], partition
        )
    with WorkerProcess(workspace):
        wait_for_clock(workspace, time.time())
        topic.recreate(1)
        declaration = make_current_event(
            "b", type="Declared", batch="b", count=100, deadline=format_epoch(time.time() + 1)
        )
        topic.send_records([declaration, *(make_current_event(f"new{index}", batch="b") for index in range(100))])
        wait_for_clock(workspace, time.time() + 4)
    gap_count = sum(count for kind, count in workspace.get_finding_fields("kind", "count") if kind == "source_gap")
    with WorkerProcess(workspace):
        wait_for_clock(workspace, time.time())
    assert workspace.get_assessment_fields("verdict", "observed", "is_stable", current=True) == [
        ("complete", 100, True)
    ]
    assert (
        gap_count
        == sum(count for kind, count in workspace.get_finding_fields("kind", "count") if kind == "source_gap")
        == 3
    )


def test_a_deleted_topic_holds_the_clock_of_a_restarted_worker(workspace, topic):
    topic.delete()
    with WorkerProcess(workspace):
        (problem,) = wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["problems"])
    assert f'Cannot read the topic "{topic.name}"' in problem
    assert get_history(workspace).to_dict()["clock"] == format_time_offset(101)


def test_another_cluster_behind_the_same_name_is_a_gap(workspace, topic):
    with services.run_second_kafka() as brokers:
        other = KafkaTopic(1, name=topic.name, brokers=brokers)
        other.send_records(make_readings(range(7, 15)))
        assert workspace.write_policy(ROSTERED, other.format_policy_tables()).run_replay(final=True).read == 8
    (message,) = list_gap_messages(workspace)
    assert "is of the cluster" in message
    assert "incomplete" not in list_verdicts(workspace)


def test_a_truncated_log_is_a_gap_also_once_it_has_grown_again(workspace, tmp_path):
    topic, backup = KafkaTopic(2), tmp_path / "backup"
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file("roster.csv", "subject\n0\n1\n")
    directories = [services.DATA / "kafka" / "data" / f"{topic.name}-{partition}" for partition in (0, 1)]
    for partition, directory in enumerate(directories):
        topic.send_records(make_readings(range(3), str(partition)), partition)
        shutil.copytree(directory, backup / directory.name, ignore=shutil.ignore_patterns("*index"))
        topic.send_records(make_readings(range(3, 6), str(partition)), partition)
    workspace.run_replay()
    services.stop_kafka()
    try:
        for directory in directories:
            shutil.rmtree(directory)
            shutil.copytree(backup / directory.name, directory)
    finally:
        services.start_kafka()
    producer = Producer(KAFKA_CLIENT_CONFIG)
    topic.send_records(make_readings(range(7, 8), "0"), 0, producer)
    topic.send_records(make_readings(range(7, 15), "1"), 1, producer)
    assert workspace.run_replay(final=True).balance["accepted"] == 9
    (finding,) = (finding for finding in workspace.query_ledger("findings") if finding["kind"] == "source_gap")
    assert finding["count"] == 2
    assert "the log was truncated" in finding["message"]
    assert "incomplete" not in list_verdicts(workspace)


def test_a_replay_waits_for_an_open_transaction(workspace, monkeypatch):
    topic = KafkaTopic(2)
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file("roster.csv", "subject\n0\n1\n")
    producer = Producer(KAFKA_CLIENT_CONFIG | {"transactional.id": topic.name})
    producer.init_transactions()
    topic.send_records(make_readings(range(3), "0"), 0)
    producer.begin_transaction()
    topic.send_records(make_readings([3], "0"), 0, producer)
    topic.send_records(make_readings(range(4, 15), "0"), 0)
    topic.send_records(make_readings(range(15), "1"), 1)
    with monkeypatch.context() as patch:
        patch.setattr(kafka, "_REPLAY_STALL_TIMEOUT_SECONDS", 1)
        with pytest.raises(CoverageError, match=f"An open transaction holds {topic.name} partition 0 at offset 3"):
            workspace.run_replay(final=True)
    threading.Timer(2, producer.commit_transaction).start()
    workspace.run_replay(final=True)
    assert get_history(workspace).accepted == 30
    assert set(workspace.get_assessment_fields("verdict", "late")) == {("complete", 0)}
    assert list_gap_messages(workspace) == []


def test_new_partition_truncated_by_retention_is_a_gap(workspace, topic):
    topic.admin.create_partitions([NewPartitions(topic.name, 2)])[topic.name].result()
    topic.wait_for_partitions(2)
    topic.send_records(make_readings([*range(6, 39), *range(40, 42)]), 1)
    topic.delete_records(partition=1, before_offset=2)
    workspace.run_replay(final=True)
    assert list_gap_messages(workspace) == [
        f"{topic.name} partition 1: offsets 0 to 1 were removed before they were read."
    ]
    assert [verdict for verdict in list_verdicts(workspace) if verdict != "complete"] == ["unknown", "incomplete"]


def test_compaction_of_unread_records_is_a_gap(workspace):
    topic = KafkaTopic(1, **COMPACTED_TOPIC_CONFIG)
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file("roster.csv", "subject\na\n")
    for index, reading in enumerate(make_readings(range(15))):
        topic.send_records([reading], key="same" if 7 <= index < 11 else str(index), timestamp=1_000 * (index + 1))
        if index == 3:
            workspace.run_replay()
    wait_until(lambda: len(topic.read_messages()) == 12)
    workspace.run_replay(final=True)
    (message,) = list_gap_messages(workspace)
    assert "offsets between 7 and 9 may have been compacted" in message
    assert list_verdicts(workspace) == ["complete", "complete", "unknown", "unknown", "complete"]


def test_a_gap_before_a_declaration_makes_its_batch_unknown(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(BATCHES, topic.format_policy_tables())
    topic.send_records([make_event("other", "other", 0, batch="other")])
    workspace.run_replay()
    topic.send_records([make_event("lost", "lost", 10, batch="b"), make_event("next", "next", 20, batch="other")])
    for batch, second in (("b", 3_600), ("next week", 7 * 86_400)):
        topic.send_records(
            [
                make_event(
                    batch, None, second, type="Declared", batch=batch, count=1, deadline=format_time_offset(second + 60)
                )
            ]
        )
    topic.delete_records(partition=0, before_offset=2)
    workspace.run_replay(final=True)
    verdicts = workspace.get_assessment_fields("group", "verdict", "limited_by", current=True)
    assert verdicts == [("b", "unknown", "source gap"), ("next week", "incomplete", None)]


def test_a_missing_read_acl_is_named(workspace):
    topic = KafkaTopic(1)
    topic.send_records([make_current_event("first")])
    settings = {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": services.KAFKA_RESTRICTED_USER,
        "sasl.password": services.KAFKA_PASSWORD,
        "ssl.ca.location": services.CERTIFICATE,
    }
    tables = topic.format_policy_tables().replace(services.BROKERS, services.SECURED_BROKERS)
    workspace.write_policy(READINGS, tables + "".join(f'\n{key} = "{value}"' for key, value in settings.items()))

    def grant(operation):
        principal = f"User:{services.KAFKA_RESTRICTED_USER}"
        resource = (ResourceType.TOPIC, topic.name, ResourcePatternType.LITERAL)
        binding = AclBinding(*resource, principal, "*", operation, AclPermissionType.ALLOW)
        topic.admin.create_acls([binding])[binding].result()

    with pytest.raises(UsageError, match="needs the Read ACL"):
        workspace.run_replay()
    grant(AclOperation.DESCRIBE)
    with pytest.raises(UsageError, match="the Read ACL"):
        workspace.run_replay()
    with WorkerProcess(workspace) as worker:
        (problem,) = wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["problems"])
        assert "lacks the Read ACL" in problem
        time.sleep(2)  # for two probes, which succeed
        assert "broker_available" not in worker.log.read_text()
        grant(AclOperation.READ)
        wait_for_clock(workspace, time.time() + 3)  # although it may not commit offsets to its group
        assert get_workers(workspace)[0]["problems"] == []
    assert get_history(workspace).accepted == 1


def test_backlog_record_four_minutes_ahead_gives_no_missing_verdict(workspace):
    topic, devices = KafkaTopic(1), [f"d{index}" for index in range(20)]
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file(
        "roster.csv", "\n".join(["subject", *devices])
    )
    readings = [reading for index in range(30) for device in devices for reading in make_readings([index], device)]
    ahead = make_event("ahead", "x", 100 + 240, type="Irrelevant"), make_event("fast", "d0", 560 + 240)
    topic.send_records([*readings[:100], ahead[0], *readings[100:570], ahead[1], *readings[570:]])
    workspace.run_replay(final=True)
    assert set(workspace.get_assessment_fields("verdict", "late")) == {("complete", 0)}
    assert workspace.get_finding_fields("kind") == []


def test_a_topic_written_one_key_after_another_loses_no_record(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file("roster.csv", "subject\na\nb\nc\n")
    topic.send_records([reading for subject in "abc" for reading in make_readings(range(90), subject)])
    assert workspace.run_replay(final=True).balance["accepted"] == 270
    assert set(list_verdicts(workspace)) == {"complete"}
    assert ("clock_skew",) not in workspace.get_finding_fields("kind")


def test_a_worker_does_not_start_its_history_at_a_first_record_of_1970(workspace):
    topic = KafkaTopic(1)
    workspace.write_policy(ROSTERED, topic.format_policy_tables()).write_file("roster.csv", "subject\na\n")
    topic.send_records([{"id": "unset", "subject": "a", "occurredAt": format_epoch(1)}], timestamp=1_000)
    with WorkerProcess(workspace) as worker:
        wait_until(lambda: "waiting_for_first_record" in worker.log.read_text())
        sent_at = time.time()
        topic.send_records([make_current_event("a")])
        history = wait_for_clock(workspace, time.time() + 1)
    assert parse_epoch(history.to_dict()["start"]) >= sent_at - 1
    assert history.accepted == 2
    assert ("clock_skew", 1) in workspace.get_finding_fields("kind", "count")


@pytest.mark.parametrize(("delay_ms", "limit"), [(0, "lateness not measured"), (250, None)])
def test_a_create_time_that_repeats_occurred_at_measures_no_delay(workspace, delay_ms, limit):
    topic = KafkaTopic(1)
    workspace.write_policy(READINGS, topic.format_policy_tables())
    for second in range(0, 60, 20):
        record = {"id": second, "subject": "a", "occurredAt": format_time_offset(second + 0.0004)}
        topic.send_records([record], timestamp=int(parse_epoch(format_time_offset(second)) * 1_000) + delay_ms)
    workspace.run_replay(final=True)
    assert set(workspace.get_assessment_fields("limited_by")) == {(limit,)}
