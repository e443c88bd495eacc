"""Ten times the input, the ledger's size, restarts, and a second process. See docs/benchmark.md.

The input is telemetry. `identity_horizon` is a quarter of the smaller input's span, so both sizes fill it. A restart
is a whole `replay` of one more record.
"""

import argparse
import json
import os
import sqlite3
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
from polars import col

from coverage_engine import Replay, load_policy
from coverage_engine.columnar.frames import drop_null_columns
from coverage_engine.core.records import list_occurrence_keys
from coverage_engine.ledger.frame_codec import decode_frames, encode_frame
from coverage_engine.ledger.state_backend import EVIDENCE_INDEX_NAME
from coverage_engine.timestamps import HOUR, MINUTE, SECOND

from .measuring import ENGINE_EXECUTABLE, WORK_DIRECTORY, Measurement, measure_command, reset_ledger
from .odd_inputs import FleetGenerator
from .workloads import DEVICE_COUNT, GENERATORS, START_MS, encode_json_lines, generate_workload, simulate_delivery

EVENTS_PER_FILE = 1_000_000  # bounds the generator's memory
MAX_TIME_RATIO, MAX_MEMORY_RATIO, MAX_RESTART_SECONDS, MAX_EVIDENCE_RATIO = 11, 1.3, 10, 0.2
_REVISION_BYTES_SQL = """SELECT sum(pgsize) FROM dbstat WHERE name IN
    (SELECT name FROM sqlite_master WHERE tbl_name = 'revisions')"""


def format_limit(value: float, limit: float) -> str:
    return f"(at most {limit:g}{', missed' * (value > limit)})"


def write_lines(events: pl.DataFrame, path: Path) -> None:
    partial_path = path.with_suffix(".partial")
    encode_json_lines(events.sort("observed")).select("line").write_csv(
        partial_path, include_header=False, quote_style="never"
    )
    partial_path.rename(path)


def write_event_files(fleet: FleetGenerator, events: int, directory: Path) -> list[Path]:
    """Write the first `events` events to files in `directory`, keeping those that exist, and return the paths."""
    paths = []
    for first in range(0, events, EVENTS_PER_FILE):
        numbers = range(first, min(events, first + EVENTS_PER_FILE))
        paths.append(directory / f"{numbers.start:010}-{numbers.stop}.jsonl")
        if not paths[-1].exists():
            rng = np.random.default_rng(first)
            write_lines(simulate_delivery(fleet.generate_readings(numbers, rng), rng), paths[-1])
    return paths


def measure_replay(directory: Path, files: list[Path], ledger: Path) -> Measurement:
    return measure_command(ENGINE_EXECUTABLE, "replay", directory / "policy.toml", *files, "--json", "--ledger", ledger)


def fetch_scalar(ledger: Path, sql: str) -> int:
    with closing(sqlite3.connect(ledger)) as database:
        return database.execute(sql).fetchone()[0]


def benchmark_restart(fleet: FleetGenerator, directory: Path, ledger: Path) -> None:
    now = fetch_scalar(ledger, "SELECT clock FROM histories") // 1_000 + 1
    event = fleet.generate_readings(range(1), np.random.default_rng(0))
    write_lines(event.with_columns(id=pl.lit("one more"), occurred=now, observed=now), directory / "more.jsonl")
    run = measure_replay(directory, [directory / "more.jsonl"], ledger)
    if json.loads(run.output)["run"]["accepted"] != 1:
        raise SystemExit(f"The restart did not accept its record: {run.output}")
    print(
        f"  a restart: {run.seconds:.1f} s {format_limit(run.seconds, MAX_RESTART_SECONDS)}, "
        f"{run.cpu_seconds:.1f} s of CPU"
    )


def benchmark_growth(events: int) -> None:
    fleet, directory = FleetGenerator(DEVICE_COUNT, windows=0), WORK_DIRECTORY / "scale"
    directory.mkdir(parents=True, exist_ok=True)
    minutes = events // DEVICE_COUNT // 4
    fleet.write_policy(directory, f'identity_horizon = "{minutes}m"\n')
    print(f"\nTen times the input, with an identity_horizon of {minutes} minutes")
    runs = []
    for size in (events, 10 * events):
        files, ledger = write_event_files(fleet, size, directory), reset_ledger("scale.db")
        runs.append(run := measure_replay(directory, files, ledger))
        columns = f"{run.seconds:>8.1f} s{run.cpu_seconds:>8.1f} s of CPU{run.peak_megabytes:>8,.0f} MB"
        print(f"  {size:>11,} events{columns}", flush=True)
    time_ratio, memory_ratio = runs[1].seconds / runs[0].seconds, runs[1].peak_megabytes / runs[0].peak_megabytes
    print(
        f"  time {time_ratio:.1f}x {format_limit(time_ratio, MAX_TIME_RATIO)}, "
        f"peak memory {memory_ratio:.2f}x {format_limit(memory_ratio, MAX_MEMORY_RATIO)}"
    )
    benchmark_restart(fleet, directory, ledger)
    records, input_bytes = json.loads(runs[1].output)["run"]["read"], sum(file.stat().st_size for file in files)
    evidence = fetch_scalar(ledger, "SELECT sum(length(evidence)) FROM steps")
    evidence_ratio = (
        f"{evidence / input_bytes:.3f} of its JSON {format_limit(evidence / input_bytes, MAX_EVIDENCE_RATIO)}"
    )
    print(f"  evidence: {evidence / records:.1f} bytes an event, {evidence_ratio}")
    revisions = fetch_scalar(ledger, "SELECT count(*) FROM revisions")
    print(
        f"  {revisions:,} revisions: "
        f"{fetch_scalar(ledger, _REVISION_BYTES_SQL) / revisions:.0f} bytes each, with indexes"
    )
    print(f"  the whole ledger: {ledger.stat().st_size / 1e6:,.0f} MB", flush=True)
    reset_ledger("scale.db")


def encode_steps_by_second(records: pl.DataFrame) -> list[tuple[int, int, bytes, str]]:
    """Return (tick, first record number, encoded frame, event-time key) for each tick. `records` share that key."""
    (key,) = list_occurrence_keys(records)
    # All-null columns are dropped, so adjacent chunks have different schemas.
    return [
        (rows["known_at"][0], rows["record"][0], encode_frame(drop_null_columns(rows)), key)
        for rows in records.partition_by("known_at")
    ]


def rewrite_steps_by_second(ledger: Path, contract: str) -> int:
    """Rewrite the evidence as one step per second, as a live worker stores it, and return the step count.

    This invalidates the hash chain.
    """
    with closing(sqlite3.connect(ledger)) as database, database:
        stored = database.execute("SELECT history, cursors, evidence FROM steps ORDER BY step").fetchall()
        (history, cursors, _), records = stored[-1], decode_frames(*(chunk for *_, chunk in stored))
        periods = [rows for _, rows in records.group_by(col("occurred_at") // (10 * MINUTE))]
        with patch.dict(os.environ, POLARS_MAX_THREADS="1"), get_context("spawn").Pool() as pool:
            steps = sorted(step for part in pool.map(encode_steps_by_second, periods) for step in part)
        for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            database.execute(f'DROP TRIGGER "{name}"')
        database.execute("DELETE FROM steps")
        for step, first, chunk, key in steps:
            window = (step - SECOND) // HOUR * HOUR
            database.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?)", (history, step, first, cursors, chunk))
            entry = (history, contract, step, window + HOUR + 20 * MINUTE)
            database.execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, 0, ?, NULL)", entry)
            index_rows = [(history, EVIDENCE_INDEX_NAME, key, step), (history, contract, str(window), step)]
            database.executemany("INSERT OR IGNORE INTO touches VALUES (?, ?, ?, ?)", index_rows)
    return len(steps)


def benchmark_live_history(hours: int, rate: int) -> None:
    fleet, directory = FleetGenerator(60 * rate, windows=hours, window=60), WORK_DIRECTORY / "scale-live"
    directory.mkdir(parents=True, exist_ok=True)
    fleet.write_policy(directory)
    count, rng = hours * HOUR // SECOND * rate, np.random.default_rng(1)
    sent = fleet.generate_readings(range(count), rng)
    timestamps = START_MS + pl.row_index().cast(pl.Int64) * 1_000 // rate
    has_value = timestamps // 1_000 % 3 > 0
    events = sent.with_columns(pl.when(has_value).then(col("value")), occurred=timestamps, observed=timestamps + 1)
    write_lines(events, directory / "events.jsonl")
    # A worker stores a window's expected ranges when it opens. After one large step, a restart would reload them all.
    policy, ledger = load_policy(directory / "policy.toml"), reset_ledger("scale.db")
    Replay(policy, [directory / "events.jsonl"], ledger=ledger, step_bytes=1 << 20).run()
    steps = rewrite_steps_by_second(ledger, "reading000")
    size = fetch_scalar(ledger, "SELECT avg(length(evidence)) FROM steps")
    print(f"\nA live history of {hours} hours, all within identity_horizon")
    print(f"  {steps:,} steps of {rate} records: {size:,.0f} bytes of evidence each", flush=True)
    benchmark_restart(fleet, directory, ledger)


def benchmark_process_count(events: int) -> None:
    print("\nA second process")
    for name in GENERATORS:
        workload = generate_workload(name, events, 1, WORK_DIRECTORY)
        for count in (1, 2):
            inputs = workload.policy, workload.events, "--final", "--processes", count
            run = measure_command(ENGINE_EXECUTABLE, "replay", *inputs, "--ledger", reset_ledger("scale.db"))
            print(f"  {name:<10} {count}: {run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["growth", "live", "processes"])
    parser.add_argument("--events", type=int, default=5_000_000, help="of the smaller input")
    parser.add_argument("--hours", type=int, default=24, help="of the live history")
    parser.add_argument("--rate", type=int, default=10, help="its records a second")
    options = parser.parse_args()
    if options.only in (None, "growth"):
        benchmark_growth(options.events)
    if options.only in (None, "live"):
        benchmark_live_history(options.hours, options.rate)
    if options.only in (None, "processes"):
        benchmark_process_count(options.events)


if __name__ == "__main__":
    main()
