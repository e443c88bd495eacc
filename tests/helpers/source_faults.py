"""A seeded fleet that writes to a real topic or file, the faults of either, and a worker that is killed.

Time is simulated: it advances normally while the worker runs, and jumps while it is down to build a backlog.
"""

import gzip
import json
import logging
import multiprocessing
import os
import random
import shutil
import time

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, OffsetSpec

from coverage_engine import Worker, load_policy
from coverage_engine.logging_config import log_to_stderr
from tests.helpers.services import COMPACTED_TOPIC_CONFIG, KafkaTopic, wait_until
from tests.reference_model.sources import WINDOW_SECONDS, ProducedRecords

FIRST_SECOND = 1_773_216_000
DEVICES = [f"device-{index}" for index in range(6)]
BATCH_SIZE, BATCH_SECONDS = 10, 15
CONTRACTS = f"""
[[contract]]
id = "readings"
kind = "cadence"
types = "Reading"
expected = "roster.csv"
window = "{WINDOW_SECONDS}s"
every = "1s"
allowed_lateness = "30s"

[[contract]]
id = "batches"
kind = "population"
types = "Receipt"
declared_by = "Declared"
group_by = "batch"
allowed_lateness = "30s"
"""

_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload([__name__, "coverage_engine.sources.partitioned.kafka"])


def run_worker(policy, inputs, ledger, clock_offset_seconds):
    read_real_time = time.time_ns
    time.time_ns = lambda: read_real_time() + int(clock_offset_seconds * 1e9)
    os.dup2(os.open(policy.with_name("worker.log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    log_to_stderr(logging.INFO)
    Worker(load_policy(policy), inputs, ledger=ledger, start=str(FIRST_SECOND)).run()


class FaultyTopic:
    """A Kafka topic. Each method in `faults` injects one fault, and returns whether that may lose records."""

    inputs = ()

    def __init__(self, rng, production):
        self._random, self._production = rng, production
        is_compacted = rng.random() < 0.3
        self._topic = KafkaTopic(
            2, **(COMPACTED_TOPIC_CONFIG | {"cleanup.policy": "compact,delete"} if is_compacted else {})
        )
        self._partition_count, self._reuses_keys, self._transaction = 2, False, None
        self.policy_tables, self.may_lose = self._topic.format_policy_tables(), is_compacted
        self.faults = [self.recreate_topic, self.apply_retention, self.add_partition, self.begin_transaction]
        self.faults += [self.begin_compaction] * 3 * is_compacted

    def write_records(self, records):
        """Each of `records` comes with its producer's number and the time at which it is written."""
        for record, producer_number, written_at in records:
            in_transaction = self._transaction is not None and producer_number == 0
            producer, uncommitted = self._transaction if in_transaction else (self._topic.producer, None)
            key = record["subject"] if self._reuses_keys else record["id"]
            partition, timestamp = producer_number % self._partition_count, int(record["occurredAt"] * 1_000) + 1
            producer.produce(self._topic.name, json.dumps(record), key, partition, timestamp=timestamp)
            if in_transaction:
                uncommitted.append((record, written_at))
            else:
                self._production.add_record(record, written_at)
        assert self._topic.producer.flush(60) == 0
        assert self._transaction is None or self._transaction[0].flush(60) == 0

    def recreate_topic(self):
        self.end_faults()
        self._partition_count = self._random.randint(1, 3)
        self._topic.recreate(self._partition_count)
        return True

    def apply_retention(self):
        self.end_faults()
        partition = TopicPartition(self._topic.name, self._random.randrange(self._partition_count))
        end = wait_until(lambda: self._find_end_offset(partition), lambda offset: offset is not None)
        self._topic.delete_records(partition.partition, max(0, end - self._random.choice([0, 3, 50])))
        return True

    def _find_end_offset(self, partition):
        admin = AdminClient(self._topic.client)  # an older client may keep stale partition metadata
        (request,) = admin.list_offsets({partition: OffsetSpec.latest()}).values()
        return None if request.exception() else request.result().offset

    def add_partition(self):
        self.end_faults()
        self._partition_count += 1
        self._topic.admin.create_partitions([NewPartitions(self._topic.name, self._partition_count)])[
            self._topic.name
        ].result()
        self._topic.wait_for_partitions(self._partition_count)
        return False

    def begin_transaction(self):
        if self._transaction is None:
            producer = Producer(self._topic.client | {"transactional.id": self._topic.name})
            producer.init_transactions()
            producer.begin_transaction()
            self._transaction = producer, []
        return False

    def begin_compaction(self):
        self._reuses_keys = True
        return True

    def end_faults(self):
        """End the open transaction and the compaction."""
        if self._reuses_keys:
            time.sleep(1.5)  # for the broker's cleaner
        self._reuses_keys, transaction, self._transaction = False, self._transaction, None
        if transaction and self._random.random() < 0.3:
            transaction[0].abort_transaction()
        elif transaction:
            transaction[0].commit_transaction()
            for record, written_at in transaction[1]:
                self._production.add_record(record, written_at)

    def close(self):
        self._topic.delete()


class FaultyLogFile:
    """A log file with the interface of `FaultyTopic`. Every file begins with the same header line."""

    policy_tables, may_lose = "", False

    def __init__(self, rng, production, directory):
        self._random, self._production, self._is_dated = rng, production, rng.random() < 0.4
        self._path, self._rotations = directory / "logs" / "app.jsonl", []
        self._path.parent.mkdir()
        self.inputs = (self._path,)
        self._begin_file()
        self.faults = [
            self.rotate_by_rename,
            self.rotate_by_rename,
            self.copy_and_truncate,
            self.rotate_and_compress,
            self.delete_rotations,
            self.hide_directory,
        ]

    def _begin_file(self):
        self._path.write_text("# log of the fleet\n")

    def write_records(self, records):
        with self._path.open("a") as file:
            for record, _, written_at in records:
                file.write(json.dumps(record) + "\n")
                self._production.add_record(record, written_at)

    def _add_rotation(self):
        """Return the path of a new rotation. Numbered ones shift, as logrotate's do."""
        if self._is_dated:
            self._rotations.append(f"app.jsonl-202603{10 + len(self._rotations)}")
            return self._path.with_name(self._rotations[-1])
        self._rotations.insert(0, f"app.jsonl.{len(self._rotations) + 1}")
        for higher, lower in zip(self._rotations, self._rotations[1:], strict=False):
            for path in self._find_files(lower):
                path.rename(path.with_name(path.name.replace(lower, higher)))
        return self._path.with_name("app.jsonl.1")

    def _find_files(self, name):
        return [path for suffix in ("", ".gz") if (path := self._path.with_name(name + suffix)).exists()]

    def rotate_by_rename(self):
        self._path.rename(self._add_rotation())
        self._begin_file()
        return False

    def copy_and_truncate(self):
        shutil.copyfile(self._path, self._add_rotation())
        self._begin_file()
        return True

    def rotate_and_compress(self):
        self.rotate_by_rename()
        rotation = self._path.with_name(self._rotations[-1])
        rotation.with_name(rotation.name + ".gz").write_bytes(gzip.compress(rotation.read_bytes()))
        rotation.unlink()
        return False

    def delete_rotations(self):
        """Rotate, and delete all rotations, the oldest first."""
        self.rotate_by_rename()
        for name in self._rotations:
            for path in self._find_files(name):
                path.unlink()
        return True

    def hide_directory(self):
        """As when a mount is lost on the worker's host alone: the producers go on writing."""
        if self._path.parent.name == "logs":
            self._path = self._path.parent.rename(self._path.parent.with_name("hidden")) / self._path.name
        return False

    def end_faults(self):
        self._path = self._path.parent.rename(self._path.parent.with_name("logs")) / self._path.name

    def close(self):
        pass


class SourceFaultSimulation:
    def __init__(self, workspace, seed):
        self.workspace, self.production, self._random = workspace, ProducedRecords(), random.Random(seed)
        arguments = (self._random, self.production)
        self.log = FaultyLogFile(*arguments, workspace.directory) if seed % 2 else FaultyTopic(*arguments)
        fast_count = self._random.randint(0, len(DEVICES) // 3)
        self._clock_skews = {
            device: self._random.choice([3, 40, 240]) for device in self._random.sample(DEVICES, fast_count)
        }
        self.produced_until, self._clock_offset, self._worker = FIRST_SECOND, FIRST_SECOND - time.time(), None
        self.may_lose, self.faults = self.log.may_lose, []
        workspace.write_file("roster.csv", "\n".join(["subject", *DEVICES]))
        workspace.write_file(
            "policy.toml", f'[policy]\nid = "faults"\nversion = 1\n{self.log.policy_tables}\n{CONTRACTS}'
        )

    def has_ordered_majority(self):
        """Return whether, in every partition, most records are stamped rightly and written in order of time."""
        fault_names = {name for name, _, _ in self.faults}
        may_isolate_fast_clock = len(self._clock_skews) > 1 or (
            self._clock_skews and fault_names & {"recreate_topic", "add_partition"}
        )
        return bool(self.log.inputs) or not (may_isolate_fast_clock or "begin_transaction" in fault_names)

    def get_time(self):
        return time.time() + self._clock_offset

    def _make_records(self, second):
        """Yield a second's records, each with its producer's number. One in fifty is never produced."""
        for number, device in enumerate(DEVICES):
            if self._random.random() > 0.02:
                occurred_at = second + self._clock_skews.get(device, 0) + 0.1 * number
                yield {"type": "Reading", "subject": device, "occurredAt": occurred_at}, number
        batch, index = divmod(second - FIRST_SECOND, BATCH_SECONDS)
        common = {"batch": f"batch-{batch}", "subject": f"document-{index}", "occurredAt": second + 0.7}
        if index < BATCH_SIZE and self._random.random() > 0.02:
            yield common | {"type": "Receipt"}, len(DEVICES)
        if index == BATCH_SIZE + 1:  # after its receipts
            yield common | {"type": "Declared", "count": BATCH_SIZE, "deadline": second + 3}, len(DEVICES) + 1

    def _produce_records(self, jump_seconds=0):
        """Let `jump_seconds` pass at once, and write the records of each second that has passed."""
        earliest_write = self.get_time()
        self._clock_offset += jump_seconds
        seconds = range(self.produced_until, int(self.get_time()))
        self.log.write_records(
            (record | {"id": f"{second}.{number}"}, number, max(second + 1, earliest_write))
            for second in seconds
            for record, number in self._make_records(second)
        )
        self.produced_until += len(seconds)

    def _advance_time(self, seconds):
        if self._worker is None:
            self._produce_records(seconds)
            return
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.1)
            self._produce_records()

    def _inject_fault(self):
        fault = self._random.choice(self.log.faults)
        self.faults.append((fault.__name__, self.produced_until - FIRST_SECOND, "up" if self._worker else "down"))
        self.may_lose |= fault()

    def _start_worker(self):
        arguments = (self.workspace.policy, self.log.inputs, self.workspace.ledger, self._clock_offset)
        self._worker = _FORKSERVER.Process(target=run_worker, args=arguments)
        self._worker.start()

    def kill_worker(self):
        worker, self._worker = self._worker, None
        if worker:
            has_exited = worker.exitcode is not None
            worker.kill()
            worker.join()
            assert not has_exited, (self.workspace.directory / "worker.log").read_text()[-3_000:]

    def run(self, wait_for_clock):
        """`wait_for_clock` blocks until the history's clock has reached an epoch second."""
        self._advance_time(self._random.randint(20, 300))
        self._start_worker()
        wait_for_clock(self.produced_until - 3)
        for _ in range(2):
            self._advance_time(self._random.uniform(0.2, 2))
            self._inject_fault()
            self._advance_time(self._random.uniform(0.2, 2))
            self.kill_worker()
            for _ in range(self._random.randint(0, 2)):
                self._advance_time(self._random.randint(5, 200))
                self._inject_fault()
            self._advance_time(self._random.randint(5, 400))
            if self._random.random() < 0.6:
                self.log.end_faults()
            self._start_worker()
        self._advance_time(self._random.uniform(0.2, 2))
        self.kill_worker()
        self.log.end_faults()
        self._clock_offset += 60
        self._start_worker()
        wait_for_clock(self.produced_until + 50)
        self.kill_worker()
