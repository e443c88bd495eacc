"""How fast the API answers on a large ledger, while a worker writes it. See docs/benchmark.md."""

import argparse
import http.client
import json
import posixpath
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import polars as pl

from coverage_engine import Ledger

from .measuring import WORK_DIRECTORY, reset_ledger

CLI_COMMAND = [sys.executable, "-m", "coverage_engine.cli"]
WINDOW_SECONDS, INTERVAL_SECONDS = 120, 60
LOSS_PROBABILITY, LATE_PROBABILITY, AFTER_STABLE_PROBABILITY = 0.005, 0.02, 0.0002
WINDOWS_PER_FILE = 50
POLICY = f"""[policy]\nid = "fleet"\nversion = 1\nidentity_horizon = "10m"
[[freshness]]\nsource = "gateway"\ntype = "reading"\nmax_age = "5m"
[[contract]]\nid = "readings"\nkind = "cadence"\nexpected = "roster.csv"\nvalues = ["value"]
window = "{WINDOW_SECONDS}s"\nevery = "{INTERVAL_SECONDS}s"\nallowed_lateness = "3m"
"""
RequestFactory = Callable[[], tuple[str, dict[str, object]]]


def format_device_name(number: pl.Expr) -> pl.Expr:
    return "device-" + number.cast(pl.String).str.zfill(6)


def generate_readings(devices: int, slots: range, rng: np.random.Generator) -> pl.DataFrame:
    """Return the readings of `slots`, some lost, late or later than stable. Groups of 500 devices have outages."""
    number, size = pl.col("number"), devices * len(slots)
    slot, device_index = slots.start + number // devices, number % devices
    draw = rng.random(size)
    delay = np.select(
        [draw < AFTER_STABLE_PROBABILITY, draw < LATE_PROBABILITY], [400_000, rng.integers(60_000, 170_000, size)], 500
    )
    occurred = slot * INTERVAL_SECONDS * 1000 + pl.Series(rng.integers(0, INTERVAL_SECONDS * 1000 - 1000, size))
    is_down = (slot // 12 % 5 == 0) & (device_index // 500 == slot // 60 % 20)
    sent = pl.select(number=pl.int_range(size)).select(
        id=pl.format("{}-{}", slot, device_index),
        source=pl.lit("gateway"),
        type=pl.lit("reading"),
        subject=format_device_name(device_index),
        value=pl.Series(rng.normal(230, 3, size).round(1)),
        occurredAt=occurred,
        observedAt=occurred + pl.Series(delay),
        arrives=~is_down & pl.Series(rng.random(size) >= LOSS_PROBABILITY),
    )
    return sent.filter("arrives").drop("arrives")


def build_history(directory: Path, ledger: str, devices: int, revisions: int) -> None:
    """Replay a history of at least `revisions` revisions that ends now."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "policy.toml").write_text(POLICY)
    pl.select(subject=format_device_name(pl.int_range(devices))).write_csv(directory / "roster.csv")
    now, rng, files = int(time.time()), np.random.default_rng(1), []
    last = now // INTERVAL_SECONDS + 1
    slots = range(last - (revisions // devices // 2 + 3) * WINDOW_SECONDS // INTERVAL_SECONDS, last)
    for start in range(0, len(slots), stride := WINDOWS_PER_FILE * WINDOW_SECONDS // INTERVAL_SECONDS):
        files.append(directory / f"past-{start}.parquet")
        past = generate_readings(devices, slots[start : start + stride], rng)
        past.filter(pl.col("observedAt") < now * 1000).write_parquet(files[-1])
    replay = [*CLI_COMMAND, "replay", directory / "policy.toml", *files, "--ledger", ledger]
    subprocess.run(replay, check=True, stdout=subprocess.DEVNULL)


def append_live_readings(path: Path, devices: int) -> None:
    """Append the readings of `devices` devices to `path` in real time, until terminated."""
    rng = np.random.default_rng(2)
    while True:
        slot = int(time.time()) // INTERVAL_SECONDS
        pending = generate_readings(devices, range(slot, slot + 1), rng).drop("observedAt").sort("occurredAt")
        while time.time() < (slot + 1) * INTERVAL_SECONDS:
            time.sleep(0.25)
            now = int(time.time() * 1000)
            ready, pending = pending.filter(pl.col("occurredAt") <= now), pending.filter(pl.col("occurredAt") > now)
            with path.open("a") as file:
                file.write(ready.with_columns(observedAt=now).write_ndjson())


def format_epoch(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def list_requests(devices: int, start: int, clock: int) -> Iterator[tuple[str, int, RequestFactory]]:
    """Yield each request's label, target in milliseconds and factory. `start` and `clock` are epoch seconds."""
    rng = random.Random(3)

    def pick_window() -> int:
        return rng.randrange(start // WINDOW_SECONDS + 1, clock // WINDOW_SECONDS - 1) * WINDOW_SECONDS

    def pick_time() -> str:
        return format_epoch(rng.randrange(start + WINDOW_SECONDS, clock))

    def pick_subject() -> str:
        return f"device-{rng.randrange(devices):06d}"

    def pick_incomplete_scope() -> str:
        """Return the id of a scope that lies in an outage."""
        slots = [
            slot for slot in range(start // INTERVAL_SECONDS + 2, clock // INTERVAL_SECONDS - 4) if slot // 12 % 5 == 0
        ]
        slot = rng.choice(slots or [start // INTERVAL_SECONDS + 2])
        number = (slot // 60 % 20 * 500 + rng.randrange(500)) % devices
        return f"fleet/v1/readings///device-{number:06d}/{slot * INTERVAL_SECONDS // WINDOW_SECONDS * WINDOW_SECONDS}"

    def build_open_scope_request() -> tuple[str, dict[str, object]]:
        scope = pick_incomplete_scope()
        return "coverage", {"scope": scope, "as_of": format_epoch(int(scope.rpartition("/")[2]) + WINDOW_SECONDS - 1)}

    contract = {"contract": "readings"}
    yield "histories", 100, lambda: ("histories", {})
    yield "overview", 100, lambda: ("overview", {})
    yield "overview, in the past", 100, lambda: ("overview", {"as_of": pick_time()})
    yield "assessments", 100, lambda: ("assessments", {})
    yield "assessments, in the past", 100, lambda: ("assessments", {"as_of": pick_time()})
    yield (
        "a window's incomplete",
        100,
        lambda: ("assessments", {"window": format_epoch(pick_window()), "verdict": "incomplete"}),
    )
    yield "a verdict that none has", 100, lambda: ("assessments", {"verdict": "unknown", "to": pick_time()})
    yield "a tenant that none has", 100, lambda: ("assessments", {"tenant": "none", "to": pick_time()})
    yield "a device's scopes", 100, lambda: ("assessments", {"group": pick_subject(), "to": pick_time()})
    yield (
        "a scope's history",
        100,
        lambda: ("history", {"scope": f"fleet/v1/readings///{pick_subject()}/{pick_window()}"}),
    )
    yield "open scopes", 100, lambda: ("open", {})
    yield "findings", 100, lambda: ("findings", {"to": pick_time()})
    yield "freshness", 100, lambda: ("freshness", {"as_of": pick_time()})
    yield "roll-ups by hour", 100, lambda: ("rollups", {"every": "1h", "as_of": pick_time()})
    yield "heat map", 100, lambda: ("heatmap", contract)
    yield "heat map, in the past", 100, lambda: ("heatmap", contract | {"as_of": pick_time(), "order": "missing"})
    yield "search", 100, lambda: ("search", {"q": pick_subject()[-5:]})
    yield "search, in the past", 100, lambda: ("search", {"q": pick_subject()[-5:], "as_of": pick_time()})
    yield "changes", 100, lambda: ("changes", {})
    yield "metrics", 100, lambda: ("../../metrics", {})
    yield "missing list", 500, lambda: ("missing", {"scope": pick_incomplete_scope()})
    yield "coverage view", 100, lambda: ("coverage", {"scope": pick_incomplete_scope()})
    yield "coverage view, while it was open", 500, build_open_scope_request
    yield "a subject's evidence", 500, lambda: ("evidence", {"subject": pick_subject()})
    yield (
        "a subject's evidence, in the past",
        500,
        lambda: ("evidence", {"subject": pick_subject(), "as_of": pick_time()}),
    )
    yield "evidence of no subject", 500, lambda: ("evidence", {"subject": "nobody"})
    yield "open scopes, in the past", 100, lambda: ("open", {"as_of": pick_time()})


def time_request_ms(server: http.client.HTTPConnection, request: RequestFactory) -> float:
    path, parameters = request()
    started_at = time.perf_counter()
    server.request("GET", f"{posixpath.normpath(f'/api/v1/{path}')}?{urlencode(parameters)}")
    response = server.getresponse()
    body = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path} {parameters}: {response.status} {json.loads(body)['detail']}")
    return (time.perf_counter() - started_at) * 1000


def get_history_range(ledger: str) -> tuple[int, int]:
    """Return the start and the clock of the only history, in epoch seconds."""
    with Ledger(ledger) as reader:
        (history,) = reader.histories()
    return history.start // 10**6, history.clock // 10**6


def start_cli_process(stack: ExitStack, *command: object, **options: object) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen([*CLI_COMMAND, *map(str, command)], text=True, **options))
    stack.callback(process.terminate)
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revisions", type=int, default=5_000_000, help="at least so many")
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--requests", type=int, default=40, help="of each kind")
    parser.add_argument("--ledger", help="an empty PostgreSQL database; default: a SQLite file")
    options = parser.parse_args()
    directory = WORK_DIRECTORY / "querying"
    ledger = options.ledger or str(reset_ledger("querying.db"))
    build_history(directory, ledger, options.devices, options.revisions)
    (live := directory / "live.jsonl").write_text("")
    with ExitStack() as stack:
        producer = get_context("spawn").Process(target=append_live_readings, args=(live, options.devices), daemon=True)
        producer.start()
        stack.callback(producer.terminate)
        worker = start_cli_process(
            stack, "run", directory / "policy.toml", live, "--ledger", ledger, stderr=subprocess.DEVNULL
        )
        url = start_cli_process(
            stack, "serve", "--ledger", ledger, "--port", 0, stdout=subprocess.PIPE
        ).stdout.readline()
        while get_history_range(ledger)[1] < time.time() - 5 and worker.poll() is None:
            time.sleep(1)
        with Ledger(ledger) as reader:
            ((revisions,),) = reader.database.fetch_all("SELECT count(*) FROM revisions")
        server, (start, clock) = (
            http.client.HTTPConnection(urlsplit(url.split()[-1]).netloc, timeout=60),
            get_history_range(ledger),
        )
        print(f"\nThe API, on {revisions:,} revisions of {options.devices:,} devices (ms)")
        print(f"  {'':<36}{'first':>7}{'median':>8}{'p95':>7}{'target':>8}", flush=True)
        for name, target, request in list_requests(options.devices, start, clock):
            times = [time_request_ms(server, request) for _ in range(options.requests)]
            median, p95 = np.percentile(times, [50, 95])
            missed = "  missed" * bool(p95 > target)
            print(f"  {name:<36}{times[0]:>7.0f}{median:>8.0f}{p95:>7.0f}{target:>8}{missed}", flush=True)
        if worker.poll() is not None:
            raise RuntimeError("The worker stopped.")
        print(f"  meanwhile the worker moved the clock by {get_history_range(ledger)[1] - clock} s")


if __name__ == "__main__":
    main()
