"""Replays inputs of odd shapes, and times the commands and the API on their ledgers. See docs/benchmark.md.

The usual cost comes from the receipts and the telemetry workloads, which run first. Their two times give a cost for
each record read and one for each revision written. The two differ little, so noise could make a revision look free:
it is taken to cost at least what a record does. A shape's ratio is its time over the usual cost of its records and
revisions, and should be 5 at most. Every time is that of a whole process, its start included.

The usual cost ignores findings, rows of population files and record size, so records of 20 KB cannot meet the limit:
each is as long as 90 usual ones. The last column compares a shape with telemetry per input byte.
"""

import argparse
import http.client
import json
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import polars as pl

from . import workloads
from .measuring import ENGINE_EXECUTABLE, WORK_DIRECTORY, measure_command, reset_ledger, warm_page_cache
from .odd_inputs import ExpectedTotals, build_shapes
from .querying import start_cli_process, time_request_ms

MAX_COST_RATIO = 5
BASELINE_EVENT_COUNT = 2_000_000


@dataclass(frozen=True)
class ReplayMeasurement:
    seconds: float
    peak_megabytes: float
    records: int
    revisions: int
    input_bytes: int


def measure_replay(
    policy: Path, files: list[Path], ledger: Path, use_cpu_time: bool, start: int = workloads.START_MS
) -> ReplayMeasurement:
    warm_page_cache(*files)
    run = measure_command(
        ENGINE_EXECUTABLE, "replay", policy, *files, "--from", start, "--final", "--json", "--ledger", ledger
    )
    with closing(sqlite3.connect(ledger)) as database:
        (revisions,) = database.execute("SELECT count(*) FROM revisions").fetchone()
    records, size = json.loads(run.output)["run"]["read"], sum(file.stat().st_size for file in files)
    return ReplayMeasurement(
        run.cpu_seconds if use_cpu_time else run.seconds, run.peak_megabytes, records, revisions, size
    )


def compute_baseline_costs(receipts: ReplayMeasurement, telemetry: ReplayMeasurement) -> tuple[float, float]:
    """Return the cost in seconds of one record and of one revision. Receipts have almost no revisions."""
    record_seconds = receipts.seconds / receipts.records
    revision_seconds = (telemetry.seconds - record_seconds * telemetry.records) / telemetry.revisions
    return record_seconds, max(record_seconds, revision_seconds)


def measure_export(ledger: Path, expected_totals: ExpectedTotals) -> tuple[float, dict]:
    """Return the seconds that an export of the current assessments takes, and the assessment with most missing."""
    path = WORK_DIRECTORY / "shape.parquet"
    run = measure_command(
        ENGINE_EXECUTABLE, "export", "assessments", "--current", "--format", "parquet", "-o", path, "--ledger", ledger
    )
    latest_revisions = pl.read_parquet(path, columns=["id", "contract", "expected", "observed", "events", "missing"])
    path.unlink()
    if (
        actual_totals := ExpectedTotals(
            latest_revisions.height, *latest_revisions.select("expected", "observed", "events").sum().row(0)
        )
    ) != expected_totals:
        raise SystemExit(f"The ledger has {actual_totals}, and the generator made {expected_totals}.")
    return run.seconds, latest_revisions.row(latest_revisions["missing"].arg_max(), named=True)


def time_commands(ledger: Path, assessment: dict, subject: str, include_verify: bool) -> dict[str, float]:
    commands = {
        "status": ["status"],
        "history": ["history", assessment["id"]],
        "missing": ["missing", assessment["id"]],
        "explain": ["explain", subject],
    } | ({"verify": ["verify"]} if include_verify else {})
    return {
        name: measure_command(ENGINE_EXECUTABLE, *arguments, "--ledger", ledger).seconds
        for name, arguments in commands.items()
    }


def time_endpoints(ledger: Path, assessment: dict, subject: str) -> dict[str, float]:
    """Return the latency in milliseconds of the first, uncached request to each endpoint."""
    scope = {"scope": assessment["id"]}
    requests = {
        "overview": {},
        "assessments": {},
        "findings": {},
        "rollups": {"contract": assessment["contract"], "every": "1h"},
        "heatmap": {"contract": assessment["contract"]},
        "search": {"q": subject[-5:]},
        "history": scope,
        "missing": scope,
        "coverage": scope,
        "evidence": {"subject": subject},
    }
    if assessment["id"].split("/")[-2] == "0":  # batches have no windows
        del requests["heatmap"]
    with ExitStack() as stack:
        url = start_cli_process(
            stack, "serve", "--ledger", ledger, "--port", 0, stdout=subprocess.PIPE
        ).stdout.readline()
        server = http.client.HTTPConnection(urlsplit(url.split()[-1]).netloc, timeout=120)
        return {request[0]: time_request_ms(server, lambda request=request: request) for request in requests.items()}


def read_first_subject(file: Path) -> str:
    with file.open() as lines:
        return next(record["subject"] for record in map(json.loads, lines) if "subject" in record)


def print_table(title: str, rows: dict[str, dict[str, float]], digits: int) -> None:
    names = max(rows.values(), key=len)
    print(f"\n{title}\n  {'':<15}" + "".join(f"{name:>12}" for name in names))
    for shape, row in rows.items():
        print(f"  {shape:<15}" + "".join(f"{row[name]:>12,.{digits}f}" if name in row else " " * 12 for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(build_shapes(1)))
    parser.add_argument("--scale", type=float, default=1, help="of every input's size")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="compare replays by CPU time, as on a busy machine")
    parser.add_argument("--skip", nargs="+", default=[], choices=["commands", "verify", "api"])
    options = parser.parse_args()
    baselines = {}
    for name in workloads.GENERATORS:
        workload = workloads.generate_workload(
            name, round(BASELINE_EVENT_COUNT * options.scale), options.seed, WORK_DIRECTORY
        )
        baselines[name] = measure_replay(workload.policy, [workload.events], reset_ledger("shape.db"), options.cpu)
    record_seconds, revision_seconds = compute_baseline_costs(**baselines)
    byte_seconds = baselines["telemetry"].seconds / baselines["telemetry"].input_bytes

    def print_replay_row(name: str, run: ReplayMeasurement) -> None:
        ratio = run.seconds / (record_seconds * run.records + revision_seconds * run.revisions)
        print(
            f"  {name:<15}{run.records:>11,}{run.revisions:>11,}{run.seconds:>9.1f}"
            f"{run.peak_megabytes:>8,.0f}{ratio:>7.1f}"
            f"{run.seconds / (byte_seconds * run.input_bytes):>9.1f}{'  missed' * (ratio > MAX_COST_RATIO)}",
            flush=True,
        )

    print(
        f"\nReplays. The usual cost is {record_seconds * 1e6:.1f} µs a record "
        f"and {revision_seconds * 1e6:.1f} µs a revision."
    )
    print(f"  {'':<15}{'records':>11}{'revisions':>11}{'seconds':>9}{'MB':>8}{'ratio':>7}{'by byte':>9}")
    for name, run in baselines.items():
        print_replay_row(name, run)
    commands, endpoints = {}, {}
    for name in options.shapes:
        directory, ledger = WORK_DIRECTORY / f"{name}-{options.scale:g}-{options.seed}", reset_ledger("shape.db")
        shape = build_shapes(options.scale)[name]
        expected_totals = shape.write_files(directory, options.seed)
        files = sorted(directory.glob("events/*"))
        print_replay_row(name, measure_replay(directory / "policy.toml", files, ledger, options.cpu, shape.start))
        seconds, assessment = measure_export(ledger, expected_totals)
        commands[name], subject = {"export": seconds}, read_first_subject(files[0])
        if "commands" not in options.skip:
            commands[name] |= time_commands(ledger, assessment, subject, "verify" not in options.skip)
        if "api" not in options.skip:
            endpoints[name] = time_endpoints(ledger, assessment, subject)
    print_table("Commands (s). Each export had the generator's counts.", commands, 1)
    if endpoints:
        print_table("The API (ms)", endpoints, 0)


if __name__ == "__main__":
    main()
