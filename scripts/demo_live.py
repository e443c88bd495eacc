"""Produces a lossy, disordered fleet into Kafka for 45 seconds, with the worker running on it."""

import heapq
import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient, NewTopic

from .services import BROKERS, ROOT

FLEET_DIRECTORY, LEDGER, DURATION_SECONDS = ROOT / "config" / "fleet", "demo-live.db", 45
ENGINE_EXECUTABLE = Path(sys.executable).with_name("coverage-engine")


def recreate_topic() -> None:
    admin = AdminClient({"bootstrap.servers": BROKERS})
    with suppress(KafkaException):
        admin.delete_topics(["fleet"])["fleet"].result()
    admin.create_topics([NewTopic("fleet", 6)])["fleet"].result()


def produce_readings() -> None:
    """Produce one reading per meter and second, until the last meter fails after 20 s.

    3% are lost, 5% are up to 15 s late and 2% are duplicated.
    """
    meters, rng = (FLEET_DIRECTORY / "roster.csv").read_text().split()[1:], random.Random(1)
    producer, delayed, first = Producer({"bootstrap.servers": BROKERS}), [], int(time.time()) + 1
    for second in range(first, first + DURATION_SECONDS):
        time.sleep(max(0, second + 0.1 - time.time()))
        for meter in meters if second < first + 20 else meters[:-1]:
            occurred = datetime.fromtimestamp(second, UTC).isoformat()
            reading = {
                "id": f"{meter}@{second}",
                "subject": meter,
                "occurredAt": occurred,
                "volts": round(rng.gauss(230, 2), 1),
            }
            for delay in rng.choices([[0], [], [rng.randint(1, 15)], [0, 1]], [90, 3, 5, 2])[0]:
                heapq.heappush(delayed, (second + delay, meter, json.dumps(reading)))
        while delayed and delayed[0][0] <= second:
            _, meter, value = heapq.heappop(delayed)
            producer.produce("fleet", value, key=meter)
        producer.flush()


def main() -> None:
    recreate_topic()
    for path in Path().glob(f"{LEDGER}*"):
        path.unlink()
    os.environ |= {"KAFKA_BOOTSTRAP_SERVERS": BROKERS, "COVERAGE_LEDGER": LEDGER}
    print(
        f"Running for {DURATION_SECONDS} s. In another terminal, try: coverage-engine status --ledger {LEDGER}",
        flush=True,
    )
    with subprocess.Popen([ENGINE_EXECUTABLE, "run", FLEET_DIRECTORY / "policy.toml"]) as worker:
        try:
            produce_readings()
            for arguments in (["status"], ["history", "meter-07"], ["missing", "meter-20"]):
                print(f"\n$ coverage-engine {' '.join(arguments)}", flush=True)
                subprocess.run([ENGINE_EXECUTABLE, *arguments], check=True)
        finally:
            worker.terminate()
    print("\n`make services-stop` stops Kafka.")


if __name__ == "__main__":
    main()
