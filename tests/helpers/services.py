"""Worker subprocesses, Kafka topics and PostgreSQL databases for tests."""

import json
import signal
import subprocess
import time
import uuid
from datetime import UTC, datetime

import psycopg
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from coverage_engine import CoverageError, Ledger
from scripts import services
from tests.helpers.cli import CLI_COMMAND

KAFKA_CLIENT_CONFIG = {"bootstrap.servers": services.BROKERS, "log_level": 0}
COMPACTED_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0.01"}
CREATED_DATABASES = []
POLL_INTERVAL_SECONDS = 0.1


def format_epoch(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def parse_epoch(text):
    return datetime.fromisoformat(text).timestamp()


def wait_until(read, predicate=bool, timeout_seconds=90):
    """Poll `read` until `predicate` holds for its result, and return that. A `CoverageError` is retried."""
    deadline, value = time.monotonic() + timeout_seconds, None
    while time.monotonic() < deadline:
        try:
            if predicate(value := read()):
                return value
        except CoverageError as error:
            value = error
        time.sleep(POLL_INTERVAL_SECONDS)
    raise AssertionError(f"The condition was not met within {timeout_seconds} s. Last value: {value}")


def get_history(workspace):
    with Ledger(workspace.ledger) as ledger:
        return next(iter(ledger.histories()), None)


def get_workers(workspace):
    with Ledger(workspace.ledger) as ledger:
        return ledger.workers()


def wait_for_clock(workspace, seconds):
    """Block until the history's clock reaches the epoch time `seconds`, and return the history."""
    return wait_until(lambda: get_history(workspace), lambda history: history and history.clock >= seconds * 1e6)


def create_database():
    name = f"test_{uuid.uuid4().hex}"
    execute_admin_sql(f"CREATE DATABASE {name}")
    CREATED_DATABASES.append(name)
    return f"{services.POSTGRES}/{name}"


def execute_admin_sql(statement):
    with psycopg.connect(f"{services.POSTGRES}/postgres", autocommit=True) as connection:
        connection.execute(statement)


class WorkerProcess:
    """`coverage-engine run` as a subprocess, which is killed at the end of a `with` block."""

    def __init__(self, workspace, *arguments, command=None):
        self.log = workspace.directory / f"worker-{uuid.uuid4().hex}.log"
        with self.log.open("w") as log:
            command = command or [*CLI_COMMAND, "run", workspace.policy, "--ledger", workspace.ledger, *arguments]
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, cwd=services.ROOT)

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        self.kill()
        if exception_type:
            print(self.log.read_text()[-3000:])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, and return the exit status and the event names of the log, which must be all JSON."""
        self.process.send_signal(signal_number)
        return self.process.wait(60), [json.loads(line)["event"] for line in self.log.read_text().splitlines()]


class KafkaTopic:
    """A new topic on the test broker. `settings` is its configuration."""

    def __init__(self, partitions=3, name=None, brokers=services.BROKERS, **settings):
        self.name, self.brokers, self.settings = name or f"test-{uuid.uuid4().hex}", brokers, settings
        self.client = KAFKA_CLIENT_CONFIG | {"bootstrap.servers": brokers}
        self.admin = AdminClient(self.client)
        self.create(partitions)

    def create(self, partitions):
        self.admin.create_topics([NewTopic(self.name, partitions, config=self.settings)])[self.name].result()
        self.producer = Producer(self.client | {"enable.idempotence": True, "reconnect.backoff.max.ms": 1000})
        self.wait_for_partitions(partitions)

    def delete(self):
        self.admin.delete_topics([self.name])[self.name].result()
        wait_until(lambda: not self.get_partitions())

    def recreate(self, partitions):
        self.delete()
        self.create(partitions)

    def delete_records(self, partition, before_offset):
        """Delete the records of `partition` below `before_offset`, as retention does."""
        (deletion,) = self.admin.delete_records([TopicPartition(self.name, partition, before_offset)]).values()
        deletion.result()

    def wait_for_partitions(self, count):
        wait_until(lambda: len(self.get_partitions()) == count)

    def format_policy_tables(self, input_toml=""):
        """Return the policy's `[input]` and `[kafka]` tables. `input_toml` has more keys of `[input]`."""
        return f'[input]\ntopics = "{self.name}"\n{input_toml}\n[kafka]\nbootstrap.servers = "{self.brokers}"'

    def send_records(self, records, partition=0, producer=None, **options):
        producer = self.producer if producer is None else producer
        for record in records:
            value = record if record is None or isinstance(record, bytes) else json.dumps(record)
            producer.produce(self.name, value, partition=partition, **options)
        assert producer.flush(60) == 0

    def get_partitions(self):
        return set(self.producer.list_topics(self.name).topics[self.name].partitions)

    def count_messages(self):
        end_offsets = self.admin.list_offsets(
            {TopicPartition(self.name, partition): OffsetSpec.latest() for partition in self.get_partitions()}
        )
        return sum(
            end.result().offset for end in end_offsets.values() if not end.exception()
        )  # a new partition may not be ready

    def read_messages(self):
        """Return all messages in the topic, in offset order within each partition."""
        consumer = Consumer(
            KAFKA_CLIENT_CONFIG | {"group.id": "reader", "enable.partition.eof": True, "fetch.wait.max.ms": 20}
        )
        unread, messages = self.get_partitions(), []
        consumer.assign([TopicPartition(self.name, partition, 0) for partition in unread])
        while unread:
            message = consumer.poll(60)
            if message.error():
                assert message.error().code() == KafkaError._PARTITION_EOF
                unread.discard(message.partition())
            else:
                messages.append(message)
        consumer.close()
        return messages

    def read_values(self):
        return [json.loads(message.value()) for message in self.read_messages()]
