"""Loads the workloads into Kafka topics."""

from contextlib import suppress
from pathlib import Path

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient, NewTopic

from scripts.services import BROKERS, resolve_jars

from .workloads import Workload

PARTITION_COUNT = 6
CLIENT_CONFIG = {"bootstrap.servers": BROKERS}
PRODUCER_CONFIG = CLIENT_CONFIG | {"compression.type": "lz4", "enable.idempotence": True, "linger.ms": 50}


def recreate_topic(name: str) -> None:
    admin = AdminClient(CLIENT_CONFIG)
    with suppress(KafkaException):
        admin.delete_topics([name])[name].result()
    admin.create_topics([NewTopic(name, PARTITION_COUNT)])[name].result()


def write_kafka_policy(topic: str, policy: Path) -> Path:
    kafka_policy = policy.with_name("kafka.toml")
    kafka_policy.write_text(
        f'{policy.read_text()}\n[input]\ntopics = "{topic}"\n[kafka]\nbootstrap.servers = "{BROKERS}"\n'
    )
    return kafka_policy


def load_workload(workload: Workload) -> tuple[Path, dict[str, str]]:
    """Produce `workload` round-robin to a new topic. Return the engine's policy and Flink's source options for it."""
    topic, producer = f"bench-{workload.name}", Producer(PRODUCER_CONFIG)
    recreate_topic(topic)
    with workload.events.open("rb") as lines:
        for number, line in enumerate(lines):
            producer.produce(topic, line[:-1], partition=number % PARTITION_COUNT)
            if number % 50_000 == 0:
                producer.flush()
    producer.flush()
    (connector,) = resolve_jars("flink", "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2").glob(
        "flink-sql-connector-kafka*"
    )
    return write_kafka_policy(topic, workload.policy), {
        "connector": "kafka",
        "topic": topic,
        "properties.bootstrap.servers": BROKERS,
        "properties.max.poll.records": "10000",
        "scan.startup.mode": "earliest-offset",
        "scan.bounded.mode": "latest-offset",
        "jar": connector.as_uri(),
    }
