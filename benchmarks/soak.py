"""Live workers on Kafka under seeded faults, one on SQLite and one on PostgreSQL.

It fails unless memory is flat, each balance is what was produced, every revision was published and `verify` passes.
"""

import argparse
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from coverage_engine import CoverageError, Ledger
from scripts.services import is_port_open

from .measuring import ENGINE_EXECUTABLE, ROOT, WORK_DIRECTORY

KAFKA_PORT, POSTGRES_PORT = os.environ.get("SOAK_KAFKA_PORT", "29092"), os.environ.get("SOAK_POSTGRES_PORT", "25432")
CLIENT_CONFIG = {"bootstrap.servers": f"127.0.0.1:{KAFKA_PORT}", "log_level": 0, "reconnect.backoff.max.ms": 1000}
SOAK_DIRECTORY, PARTITION_COUNT = WORK_DIRECTORY / "soak", 3
NO_KILL_RANGE = (0.25, 0.85)  # the fraction of the run in which no worker is killed
MAX_MEMORY_GROWTH_RATIO = 1.05
POLICY = """
[policy]\nid = "soak"\nversion = 1\nidentity_horizon = "20s"
[input]\ntopics = "events"
[kafka]\nbootstrap.servers = "127.0.0.1:{port}"
[output]\nassessments = "{name}"\nbackfills = true
[[contract]]\nid = "readings"\nkind = "cadence"\ntypes = "Reading"\nexpected = "roster.csv"\nvalues = "value"
window = "30s"\nevery = "1s"\njitter = "200ms"\nallowed_lateness = "10s"
[[contract]]\nid = "frames"\nkind = "sequence"\ntypes = "Frame"\nmodulus = 1024
window = "30s"\nallowed_lateness = "10s"
[[contract]]\nid = "batches"\nkind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"
outcomes = {{ sent = "Sent" }}\nallowed_lateness = "10s"
[[contract]]\nid = "orders"\nkind = "lifecycle"\nstarts = "Placed"\noutcomes = {{ paid = "Paid" }}
window = "10s"\nwithin = "5s"\nallowed_lateness = "10s"
"""


def generate_events(second: int, devices: int, rng: random.Random) -> Iterator[dict]:
    """Yield the events of one `second`: about 1.25 for each of `devices`."""
    subset = range(devices // 16)
    for number in range(devices):
        yield {"type": "Reading", "subject": f"d{number}", "value": rng.randrange(250)}
    for number in subset:
        yield {"type": "Frame", "subject": f"f{number}", "sequence": second % 1024}
        yield {"type": "Sent", "subject": f"s{second}-{number}", "batch": second}
        yield {"type": "Placed", "subject": f"o{second}-{number}"}
        yield {"type": "Paid", "subject": f"o{second - 2}-{number}"}
    yield {"type": "Declared", "batch": second, "deadline": second + 3, "subjects": [f"s{second}-{n}" for n in subset]}


def produce_events(devices: int, rng: random.Random, stop: threading.Event, sent: Counter) -> None:
    """Produce events until `stop` is set, and count them by disposition in `sent`.

    Some are lost, late (also after stable), duplicated, colliding, malformed or irrelevant.
    """
    producer = Producer(
        CLIENT_CONFIG | {"enable.idempotence": True, "message.timeout.ms": 0, "compression.type": "lz4"}
    )
    second, delayed = int(time.time()), {}
    while not stop.wait(max(0, (second := second + 1) + 0.2 - time.time())):
        for number, event in enumerate(generate_events(second, devices, rng)):
            event |= {"id": f"{second}-{number}", "occurredAt": second * 1000 + rng.randrange(-150, 150)}
            if (draw := rng.random()) > 0.002:
                delayed.setdefault(second + (45 if draw < 0.003 else 4 if draw < 0.02 else 0), []).append(event)
        for number, event in enumerate(delayed.pop(second, ())):
            values = [("accepted", json.dumps(event))]
            if (draw := rng.random()) < 0.01:
                values.append(("duplicates", values[0][1]))
            elif draw < 0.011:
                values.append(("collisions", json.dumps(event | {"occurredAt": event["occurredAt"] - 1})))
            elif draw < 0.012:
                values.append(("refused", values[0][1][:-9]))
            elif draw < 0.013:
                values.append(("irrelevant", json.dumps({"type": "Noise", "occurredAt": second})))
            for disposition, value in values:
                producer.produce("events", value, partition=number % PARTITION_COUNT)
                sent[disposition] += 1
        producer.poll(0)
    producer.flush()


class SoakWorker:
    def __init__(self, name: str, ledger: object) -> None:
        self.name, self.ledger, self.policy = name, str(ledger), SOAK_DIRECTORY / f"{name}.toml"
        self.policy.write_text(POLICY.format(port=KAFKA_PORT, name=name))
        self.memory: list[float] = []
        """RSS in megabytes, sampled each second within `NO_KILL_RANGE`."""
        self.start()

    def start(self) -> None:
        with (SOAK_DIRECTORY / f"{self.name}.log").open("a") as log:
            self.process = subprocess.Popen(
                [ENGINE_EXECUTABLE, "run", self.policy, "--ledger", self.ledger], stderr=log
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def read_rss_megabytes(self) -> float:
        if self.process.poll() is not None:
            raise SystemExit(f"The worker on {self.name} has died. See {SOAK_DIRECTORY / self.name}.log.")
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def get_balance(self) -> Counter:
        with suppress(CoverageError), Ledger(self.ledger) as ledger:
            return sum((Counter(history.balance) for history in ledger.histories()), Counter())
        return Counter()

    def run_checks(self, sent: Counter) -> Iterator[tuple[bool, str]]:
        # The first quarter is left for the allocators and caches to fill.
        quarter = len(self.memory) // 4
        early, late = median(self.memory[quarter : 2 * quarter]), median(self.memory[-quarter:])
        yield (
            late <= early * MAX_MEMORY_GROWTH_RATIO,
            f"memory went from {early:.0f} MB to {late:.0f} MB in {2 * quarter} s",
        )
        yield self.get_balance() == sent, f"the balance is {dict(self.get_balance())}"
        with Ledger(self.ledger) as ledger:
            stored = ledger.assessments().select("id", "contract")
        unsent = set(stored["id"]) - read_published_ids(self.name)
        yield not unsent, f"{len(unsent):,} of {stored.height:,} revisions are not in the output topic"
        assessed = dict(stored["contract"].value_counts().sort("contract").rows())
        yield len(assessed) == POLICY.count("[[contract]]"), f"revisions by contract: {assessed}"
        verified = subprocess.run(
            [ENGINE_EXECUTABLE, "verify", "--ledger", self.ledger], capture_output=True, text=True
        )
        yield verified.returncode == 0, f"verify says: {(verified.stdout + verified.stderr).strip()}"


def read_published_ids(topic: str) -> set[str]:
    with closing(Consumer(CLIENT_CONFIG | {"group.id": "soak"})) as consumer:
        unread, ids = consumer.get_watermark_offsets(TopicPartition(topic, 0))[1], set()
        consumer.assign([TopicPartition(topic, 0, 0)])
        while unread and (messages := consumer.consume(min(unread, 10_000), 30)):
            ids |= {json.loads(message.value())["id"] for message in messages}
            unread -= len(messages)
    return ids


def schedule_faults(seconds: float, rng: random.Random) -> list[tuple[float, str]]:
    """Return (seconds from the start, fault) pairs. Within `NO_KILL_RANGE` there are only outages, one of each kind."""
    faults = []
    for low, high in ((0.03, NO_KILL_RANGE[0] - 0.02), (NO_KILL_RANGE[1], 0.95)):
        kinds = ["kill", "kill", "kill", "broker", "database"] * round(seconds * (high - low) / 90)
        kinds = kinds or ["kill", "broker" if low < NO_KILL_RANGE[0] else "database"]
        faults += [(seconds * rng.uniform(low, high), kind) for kind in kinds]
    if seconds >= 600:  # in a shorter run, catching up would overlap the memory measurement
        faults += [(seconds * (NO_KILL_RANGE[0] + rng.uniform(0.01, 0.05)), kind) for kind in ("broker", "database")]
    return sorted(faults)


def inject_outage(fault: str, sqlite: str, control_services: Callable[..., None]) -> None:
    if fault == "broker":
        control_services("stop", "kafka")
        control_services("start", "kafka")
        return
    with closing(sqlite3.connect(sqlite, timeout=60)) as lock_holder:
        lock_holder.execute("BEGIN IMMEDIATE")
        control_services("stop", "postgres")
        time.sleep(12)  # longer than SQLite's busy timeout
        control_services("start", "postgres")


def monitor_workers(
    seconds: float, workers: list[SoakWorker], sent: Counter, rng: random.Random, control_services: Callable
) -> None:
    started_at, faults, printed_at, outages = time.monotonic(), schedule_faults(seconds, rng), 0.0, []
    print("  time  produced" + "".join(f"  {worker.name + ' MB':>13}    stored" for worker in workers), flush=True)
    with ThreadPoolExecutor(1) as executor:
        while (now := time.monotonic() - started_at) < seconds:
            memory = {worker: worker.read_rss_megabytes() for worker in workers}
            for worker in workers if NO_KILL_RANGE[0] < now / seconds < NO_KILL_RANGE[1] else ():
                worker.memory.append(memory[worker])
            if now >= printed_at + max(10, seconds / 30):
                cells = (f"  {memory[worker]:13.0f} {worker.get_balance().total():9,}" for worker in workers)
                print(f"{(printed_at := now):5.0f}s {sent.total():9,}{''.join(cells)}", flush=True)
            if faults and now >= faults[0][0]:
                _, fault = faults.pop(0)
                print(f"{now:5.0f}s  fault: {fault}", flush=True)
                if fault != "kill":
                    outages.append(executor.submit(inject_outage, fault, workers[0].ledger, control_services))
                for worker in workers if fault == "kill" else ():
                    worker.kill()
                    worker.start()
            time.sleep(1)
    for outage in outages:
        outage.result()


def run_soak_test(seconds: float, devices: int, seed: int, control_services: Callable[..., None]) -> bool:
    admin = AdminClient(CLIENT_CONFIG)
    topics = [NewTopic("events", PARTITION_COUNT), NewTopic("sqlite", 1), NewTopic("postgresql", 1)]
    for created in admin.create_topics(topics).values():
        created.result()
    (SOAK_DIRECTORY / "roster.csv").write_text("subject\n" + "".join(f"d{number}\n" for number in range(devices)))
    ledgers = {
        "sqlite": SOAK_DIRECTORY / "ledger.db",
        "postgresql": f"postgresql://coverage@127.0.0.1:{POSTGRES_PORT}/postgres",
    }
    workers, stop, sent = [SoakWorker(*named) for named in ledgers.items()], threading.Event(), Counter()
    producer = threading.Thread(target=produce_events, args=(devices, random.Random(seed), stop, sent), daemon=True)
    producer.start()
    try:
        monitor_workers(seconds, workers, sent, random.Random(seed), control_services)
        stop.set()
        producer.join()
        deadline = time.monotonic() + 120
        while any(worker.get_balance().total() < sent.total() for worker in workers) and time.monotonic() < deadline:
            time.sleep(1)
        for worker in workers:
            worker.process.terminate()
        statuses = [worker.process.wait(60) for worker in workers]
    finally:
        stop.set()
        for worker in workers:
            worker.kill()
    print(f"\nProduced {dict(sent)}")
    passed = True
    for worker, status in zip(workers, statuses, strict=True):
        for is_ok, message in ((status == 0, f"it stopped with status {status}"), *worker.run_checks(sent)):
            print(f"{'ok' if is_ok else 'FAILED':6} {worker.name}: {message}", flush=True)
            passed &= is_ok
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=int, default=2_000, help="events a second")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if is_port_open(int(KAFKA_PORT)) or is_port_open(int(POSTGRES_PORT)):
        raise SystemExit("Another server has one of its ports. Set SOAK_KAFKA_PORT and SOAK_POSTGRES_PORT.")
    SOAK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for path in SOAK_DIRECTORY.iterdir():
        path.unlink()
    with ExitStack() as stack:
        # The services keep their data in the temporary directory, so these do not affect those of `make services`.
        data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        data.chmod(0o755)
        environment = {"TMPDIR": str(data), "SERVICES_KAFKA_PORT": KAFKA_PORT, "SERVICES_POSTGRES_PORT": POSTGRES_PORT}

        def control_services(*arguments: str) -> None:
            command = [sys.executable, ROOT / "scripts" / "services.py", *arguments]
            subprocess.run(command, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)

        stack.callback(control_services, "stop")
        control_services("start")
        sys.exit(not run_soak_test(options.minutes * 60, options.rate * 4 // 5, options.seed, control_services))


if __name__ == "__main__":
    main()
