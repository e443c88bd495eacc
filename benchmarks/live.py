"""The live worker: how soon a revision is readable under load, and what it costs when idle. See docs/benchmark.md."""

import argparse
import os
import sqlite3
import subprocess
import time
from multiprocessing import Process
from pathlib import Path

import numpy as np
from confluent_kafka import Producer

from .measuring import ENGINE_EXECUTABLE, WORK_DIRECTORY, reset_ledger
from .topics import PARTITION_COUNT, PRODUCER_CONFIG, recreate_topic, write_kafka_policy
from .workloads import DEVICE_COUNT

TOPIC, SETTLE_SECONDS, WARM_UP_SECONDS = "bench-live", 2, 5
POLICY = """[policy]\nid = "live"\nversion = 1
[[contract]]\nid = "readings"\nkind = "cadence"\nexpected = "roster.csv"\nvalues = ["value"]
window = "10s"\nevery = "1s"\nallowed_lateness = "10s"
"""
READING_TEMPLATE = (
    b'{"id":"reading-%012d","source":"metering-gateway","type":"VoltageReading","subject":"device-%06d",'
    b'"unit":"volt","value":%d.25,"occurredAt":%d}'
)


def produce_readings(rate: int, seconds: int) -> None:
    """Produce `rate` readings per second for `seconds`, in 20 bursts per second. One in 50 is 5 s late."""
    producer, started_at, burst_size = Producer(PRODUCER_CONFIG | {"linger.ms": 10}), time.time(), rate // 20
    for burst_index in range(seconds * 20):
        time.sleep(max(0, started_at + burst_index / 20 - time.time()))
        now = int(time.time() * 1000)
        for number in range(burst_index * burst_size, (burst_index + 1) * burst_size):
            occurred = now - 5_000 * (number % 50 == number // DEVICE_COUNT % 50)
            producer.produce(
                TOPIC,
                READING_TEMPLATE % (number, number % DEVICE_COUNT, 220 + number % 17, occurred),
                partition=number % PARTITION_COUNT,
            )
        producer.poll(0)
    producer.flush()
    print(f"  produced {rate * seconds / (time.time() - started_at):,.0f} events/s for {seconds} s")


def read_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def start_worker(policy_text: str) -> tuple[subprocess.Popen, sqlite3.Connection]:
    directory = WORK_DIRECTORY / "live"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "roster.csv").write_text(
        "subject\n" + "".join(f"device-{number:06d}\n" for number in range(DEVICE_COUNT))
    )
    (directory / "policy.toml").write_text(policy_text)
    recreate_topic(TOPIC)
    ledger = reset_ledger()
    command = [
        ENGINE_EXECUTABLE,
        "run",
        write_kafka_policy(TOPIC, directory / "policy.toml"),
        "--ledger",
        ledger,
        "--from",
        str(int(time.time())),
    ]
    worker = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    time.sleep(2 * SETTLE_SECONDS + 3)
    return worker, sqlite3.connect(ledger)


def measure_latency(rate: int, seconds: int) -> None:
    worker, ledger = start_worker(POLICY)
    producer, latency_by_tick, started_at = Process(target=produce_readings, args=(rate, seconds)), {}, int(time.time())
    producer.start()
    while producer.is_alive():
        ((clock,),) = ledger.execute("SELECT clock / 1000000 FROM histories")
        for tick in range(max(latency_by_tick, default=started_at + WARM_UP_SECONDS) + 1, clock + 1):
            latency_by_tick[tick] = time.time() - tick
        time.sleep(0.01)
    lag_seconds = time.time() - max(latency_by_tick)
    counts = dict(ledger.execute("SELECT known_at / 1000000, count(*) FROM revisions GROUP BY 1"))
    worker.terminate()
    worker.wait()
    # Every partition is busy, so a tick closes as soon as it has passed.
    delays = np.repeat(list(latency_by_tick.values()), [counts.get(tick, 0) for tick in latency_by_tick])
    median, p99 = np.percentile(delays, [50, 99])
    print(f"  {len(delays):,} revisions, readable after their tick: median {median:.2f} s, p99 {p99:.2f} s")
    print(f"  the clock ended {lag_seconds:.1f} s behind")


def measure_idle_cpu(seconds: int) -> None:
    worker, _ = start_worker(POLICY.replace('window = "10s"', 'window = "1d"'))
    cpu_seconds_before = read_cpu_seconds(worker.pid)
    time.sleep(seconds)
    print(f"  idle: {(read_cpu_seconds(worker.pid) - cpu_seconds_before) / seconds:.1%} of a core")
    worker.terminate()
    worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=50_000)
    parser.add_argument("--seconds", type=int, default=90)
    options = parser.parse_args()
    print("\nThe live worker", flush=True)
    measure_latency(options.rate, options.seconds)
    measure_idle_cpu(options.seconds // 4)


if __name__ == "__main__":
    main()
