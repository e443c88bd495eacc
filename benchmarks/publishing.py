"""The Qapu path from topic to topic, and what the Kafka output costs. See docs/benchmark.md."""

import argparse
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import polars as pl
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from coverage_engine import Ledger
from scripts.services import BROKERS

from .live import read_cpu_seconds
from .measuring import ENGINE_EXECUTABLE, ROOT, WORK_DIRECTORY, measure_command, reset_ledger
from .topics import CLIENT_CONFIG, PARTITION_COUNT, PRODUCER_CONFIG, recreate_topic, write_kafka_policy
from .workloads import DEVICE_COUNT, RESEND_PROBABILITY, generate_workload

SYNTH_TOPIC, WINDOW_TOPIC, DEAD_LETTER_TOPIC = (f"bench-qapu.{name}" for name in ("synth", "window", "dlq.window"))
EVENTS_TOPIC, ASSESSMENTS_TOPIC, FINDINGS_TOPIC = (
    f"bench-output-{name}" for name in ("events", "assessments", "findings")
)


def count_messages(admin: AdminClient, topic: str) -> int:
    """Return the sum of the end offsets of `topic`. Partitions that are not ready yet count as 0."""
    end_offsets = admin.list_offsets(
        {TopicPartition(topic, number): OffsetSpec.latest() for number in range(PARTITION_COUNT)}
    )
    return sum(end.result().offset for end in end_offsets.values() if not end.exception())


def produce_lines(topic: str, lines: pl.Series) -> None:
    recreate_topic(topic)
    producer = Producer(PRODUCER_CONFIG)
    for start in range(0, len(lines), 50_000):
        for number, line in enumerate(lines.slice(start, 50_000), start):
            producer.produce(topic, line, partition=number % PARTITION_COUNT)
        producer.flush()


def generate_synth_events(count: int) -> pl.Series:
    """Each device reports three measurements once a minute, up to now. The observer replays one event in a hundred."""
    rng, number = np.random.default_rng(1), pl.col("number")
    numbers = np.arange(count)
    numbers = np.where(rng.random(count) < RESEND_PROBABILITY, np.maximum(numbers - 1_000, 0), numbers)
    occurred = int(time.time() * 1_000) - (count - number) * 60_000 // DEVICE_COUNT - 10_000

    def format_times(milliseconds: pl.Expr, fraction: str) -> pl.Expr:
        return milliseconds.cast(pl.Datetime("ms")).dt.strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z")

    names, null_string = ("temperature", "humidity", "battery"), pl.lit(None, pl.String)
    envelope = pl.struct(
        event=pl.lit("synth.ready.v1"),
        meta=pl.struct(
            trace_id=number.hash().cast(pl.String),
            producer_service=pl.lit("synth-service"),
            produced_at=format_times(occurred + 6_500, "%.3f"),
            process_ms=number % 200,
        ),
        context=pl.struct(
            device_id="40000001" + (number % DEVICE_COUNT).cast(pl.String).str.zfill(8),
            raw_id=number,
            stream_id=number + 9_000_000,
            device_time=format_times(occurred, ""),
            stream_time=format_times(occurred + 6_400, "%.3f"),
            iccid=null_string,
            imei=null_string,
            firmware=pl.lit("2.3.0"),
        ),
        data=pl.struct(
            state_version=pl.lit(5),
            measurements=pl.struct((number.hash(seed) % 9_000 / 100).alias(name) for seed, name in enumerate(names)),
        ),
        error=null_string,
    )
    return pl.DataFrame({"number": numbers}).select(envelope.struct.json_encode()).to_series()


def benchmark_qapu(count: int) -> None:
    """Measure the time from the worker's start until it has answered a backlog of `count` events."""
    events = generate_synth_events(count)
    produce_lines(SYNTH_TOPIC, events)
    for topic in (WINDOW_TOPIC, DEAD_LETTER_TOPIC):
        recreate_topic(topic)
    policy, ledger, admin = WORK_DIRECTORY / "qapu.toml", reset_ledger(), AdminClient(CLIENT_CONFIG)
    policy.write_text((ROOT / "config" / "qapu.toml").read_text().replace('"qapu.', '"bench-qapu.'))
    started_at, environment = time.perf_counter(), os.environ | {"KAFKA_BOOTSTRAP_SERVERS": BROKERS}
    with subprocess.Popen(
        [ENGINE_EXECUTABLE, "run", policy, "--ledger", ledger], stderr=subprocess.DEVNULL, env=environment
    ) as run:
        try:
            while count_messages(admin, WINDOW_TOPIC) < count:
                assert run.poll() is None, "the worker has ended"
                time.sleep(0.1)
            seconds, cpu = time.perf_counter() - started_at, read_cpu_seconds(run.pid)
            peak_megabytes = (
                int(Path(f"/proc/{run.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            )
        finally:
            run.terminate()
    with Ledger(ledger) as reader:
        (history,) = reader.histories()
    assert (
        count_messages(admin, WINDOW_TOPIC),
        count_messages(admin, DEAD_LETTER_TOPIC),
        history.accepted + history.duplicates,
    ) == (count, 0, count)
    print(f"  {count:,} events of {events.str.len_bytes().mean():.0f} bytes, each answered")
    print(
        f"  {count / seconds:,.0f} events/s; {cpu / count * 1e6:.1f} µs of CPU an event; peak {peak_megabytes:,.0f} MB"
    )


def measure_replay(policy: Path, *options: str) -> tuple[float, float]:
    """Return the seconds until the replay's last step is committed, and until its process exits."""
    ledger, started_at = reset_ledger(), time.time()
    seconds = measure_command(ENGINE_EXECUTABLE, "replay", policy, "--final", "--ledger", ledger, *options).seconds
    with Ledger(ledger) as reader:
        return reader.histories()[0].committed_at / 1e6 - started_at, seconds


def benchmark_kafka_output(name: str, count: int, runs: int) -> None:
    """Replay `count` events of the workload `name` from a topic, alternately without and with the Kafka output."""
    workload, admin = generate_workload(name, count, 1, WORK_DIRECTORY), AdminClient(CLIENT_CONFIG)
    produce_lines(EVENTS_TOPIC, pl.read_lines(workload.events).to_series())
    policy = write_kafka_policy(EVENTS_TOPIC, workload.policy)
    policy.write_text(
        f'{policy.read_text()}[output]\nassessments = "{ASSESSMENTS_TOPIC}"\nfindings = "{FINDINGS_TOPIC}"\n'
    )
    seconds = []
    for _ in range(runs):
        for topic in (ASSESSMENTS_TOPIC, FINDINGS_TOPIC):
            recreate_topic(topic)
        seconds.append([*measure_replay(policy), *measure_replay(policy, "--announce")])
    with Ledger(WORK_DIRECTORY / "ledger.db") as reader:
        revisions = sum(batch.height for batch in reader.iter_assessments())
    assert count_messages(admin, ASSESSMENTS_TOPIC) == revisions
    baseline, _, stored, delivered = np.median(seconds, axis=0)
    print(f"  {name}: {workload.record_count:,} events give {revisions:,} revisions; median of {runs}")
    for label, elapsed in (("without it", baseline), ("with it, stored", stored), ("with it, delivered", delivered)):
        print(f"    {label:<20}{workload.record_count / elapsed:>10,.0f} events/s {elapsed / baseline - 1:>+6.0%} time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=3_000_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    WORK_DIRECTORY.mkdir(exist_ok=True)
    print("\nThe Qapu window service", flush=True)
    benchmark_qapu(options.events)
    print("\nThe Kafka output", flush=True)
    for name in ("receipts", "telemetry"):
        benchmark_kafka_output(name, options.events, options.runs)


if __name__ == "__main__":
    main()
