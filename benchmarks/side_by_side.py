"""The engine, Flink SQL and DuckDB on the same events, in turn. See docs/benchmark.md."""

import argparse
import json
import shutil
import statistics
import time

import duckdb
import polars as pl
from polars import col

from coverage_engine import Ledger

from . import topics
from .measuring import ENGINE_EXECUTABLE, ROOT, WORK_DIRECTORY, Measurement, measure_command, reset_ledger
from .workloads import GENERATORS, Workload, check_missing_total, generate_workload

FLINK_PYTHON = WORK_DIRECTORY / "flink" / "bin" / "python"
JVM_ENVIRONMENT = {"JVM_ARGS": "-Xms8g -Xmx8g -XX:+UseParallelGC"}
DUCKDB_QUERIES = {
    "receipts": """SELECT correlationId, count(DISTINCT subject) FILTER (type <> 'DocumentGenerated'), count(*)
        FROM (SELECT DISTINCT source, id, type, subject, correlationId FROM events WHERE type <> 'BatchDeclared')
        GROUP BY ALL""",
    "telemetry": """SELECT subject, count(DISTINCT minute(occurredAt)), count(*), min(value), max(value), avg(value)
        FROM (SELECT DISTINCT source, id, subject, occurredAt, value FROM events)
        GROUP BY subject, time_bucket(INTERVAL 15 MINUTE, occurredAt)""",
}
COLUMNS = dict.fromkeys(("source", "id", "type", "subject", "correlationId"), "VARCHAR")
COLUMNS |= {"occurredAt": "TIMESTAMP", "value": "DOUBLE"}


def get_final_counts(rows: pl.DataFrame) -> list[tuple[str, int, int]]:
    """Return (group, observed, events) of each scope that has an event, sorted."""
    return sorted(rows.select(pl.nth(0, 1, 2)).filter(pl.nth(2) > 0).rows())


def run_engine(*source: object) -> tuple[Measurement, list]:
    ledger = reset_ledger()
    measurement = measure_command(ENGINE_EXECUTABLE, "replay", *source, "--final", "--ledger", ledger)
    with Ledger(ledger) as reader:
        return measurement, get_final_counts(
            reader.assessments(current=True).select("group", "observed", col("events"))
        )


def run_flink(workload: Workload, source: dict[str, str], mode: str) -> tuple[float, list]:
    output = WORK_DIRECTORY / "flink-output"
    shutil.rmtree(output, ignore_errors=True)
    job = measure_command(
        FLINK_PYTHON,
        ROOT / "benchmarks" / "flink_job.py",
        workload.name,
        mode,
        json.dumps(source),
        output,
        environment=JVM_ENVIRONMENT,
    )
    parts = [pl.read_csv(path, has_header=False) for path in output.glob("part-*") if path.stat().st_size]
    return float(job.output.split()[-1]), get_final_counts(pl.concat(parts))


def run_duckdb(workload: Workload) -> tuple[float, list]:
    started_at = time.perf_counter()
    with duckdb.connect() as connection:
        connection.read_json(str(workload.events), columns=COLUMNS).create_view("events")
        rows = pl.DataFrame(connection.sql(DUCKDB_QUERIES[workload.name]))
    return time.perf_counter() - started_at, get_final_counts(rows)


def compare_engines(
    workload: Workload,
    label: str,
    engine_arguments: list[object],
    flink_options: dict[str, str],
    run_count: int,
    mode: str,
) -> None:
    duckdb_seconds, expected_counts = run_duckdb(workload)
    engine_runs, flink_seconds = [], []
    for _ in range(run_count):
        measurement, counts = run_engine(*engine_arguments)
        seconds, flink_counts = run_flink(workload, flink_options, mode)
        if not counts == flink_counts == expected_counts:
            raise SystemExit(f"{workload.name}: the final counts of the engine, Flink and DuckDB differ.")
        engine_runs.append(measurement)
        flink_seconds.append(seconds)
    print(
        f"\n{workload.name} from {label}: {workload.record_count:,} records; "
        f"the counts of {len(expected_counts):,} scopes agree"
    )
    times = {
        "coverage-engine": [run.seconds for run in engine_runs],
        "Flink SQL": flink_seconds,
        "DuckDB (ceiling)": [duckdb_seconds],
    }
    for name, seconds in times.items():
        rate = workload.record_count / statistics.median(seconds)
        print(f"  {name:<17}{rate:>11,.0f} events/s   runs: {', '.join(f'{run:.1f} s' for run in seconds)}")
    ratio = statistics.median(flink_seconds) / statistics.median(times["coverage-engine"])
    ledger_megabytes = (WORK_DIRECTORY / "ledger.db").stat().st_size / 1e6
    print(
        f"  {ratio:.2f}x Flink; peak memory {max(run.peak_megabytes for run in engine_runs):,.0f} MB; "
        f"ledger {ledger_megabytes:,.0f} MB",
        flush=True,
    )


def report_missing(workload: Workload, generated_count: int) -> None:
    """Check and print the total of `missing` in the last run's ledger, if `workload` is the telemetry."""
    if workload.name == "telemetry":
        missing_count = check_missing_total(workload, generated_count, WORK_DIRECTORY / "ledger.db")
        print(f"  {missing_count:,} missing, which is what the generator dropped", flush=True)


def benchmark_nordic_example() -> None:
    example = ROOT / "config" / "nordic"
    command = (ENGINE_EXECUTABLE, "replay", example / "policy.toml", example / "events.jsonl", "--final", "--ledger")
    seconds = [measure_command(*command, reset_ledger()).seconds for _ in range(5)]
    print(f"\nThe Nordic example, as a whole process: {statistics.median(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(GENERATORS))
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--flink-mode", choices=["streaming", "batch"], default="streaming")
    parser.add_argument("--sources", nargs="+", choices=["file", "kafka"], default=["file", "kafka"])
    options = parser.parse_args()
    for name in options.workloads:
        workload = generate_workload(name, options.events, options.seed, WORK_DIRECTORY)
        if "file" in options.sources:
            flink_options = {"connector": "filesystem", "path": str(workload.events)}
            compare_engines(
                workload, "a file", [workload.policy, workload.events], flink_options, options.runs, options.flink_mode
            )
            report_missing(workload, options.events)
        if "kafka" in options.sources:
            policy, flink_options = topics.load_workload(workload)
            compare_engines(workload, "Kafka", [policy], flink_options, options.runs, options.flink_mode)
            report_missing(workload, options.events)
    benchmark_nordic_example()


if __name__ == "__main__":
    main()
