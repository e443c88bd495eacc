"""What idle event streams cost the server: its CPU seconds over wall time. See docs/benchmark.md."""

import argparse
import http.client
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from coverage_engine import load_policy, replay

from .measuring import ROOT, WORK_DIRECTORY, reset_ledger

MAX_CORE_SHARE = 0.05
EXAMPLE = ROOT / "config" / "devices"


def fetch_text(address: str, path: str) -> str:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def read_cpu_seconds(address: str) -> float:
    """Returns the user and system time of the server's process, from its own metrics."""
    families = text_string_to_metric_families(fetch_text(address, "/metrics"))
    return next(family.samples[0].value for family in families if family.name == "process_cpu_seconds")


def time_request(address: str) -> float:
    started_at = time.perf_counter()
    fetch_text(address, "/api/v1/assessments?limit=10")
    return time.perf_counter() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--ledger", help="An empty PostgreSQL database. Default: a new SQLite file.")
    arguments = parser.parse_args()
    WORK_DIRECTORY.mkdir(exist_ok=True)
    ledger = arguments.ledger or str(reset_ledger("streams.db"))
    replay(load_policy(EXAMPLE / "policy.toml"), [EXAMPLE / "events.jsonl"], ledger=ledger)
    command = [sys.executable, "-m", "coverage_engine.cli", "serve", "--ledger", ledger, "--port", "0"]
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        assert server.stdout is not None
        address = urlsplit(server.stdout.readline().split()[-1]).netloc
        for _ in range(arguments.streams):
            connection = stack.enter_context(closing(http.client.HTTPConnection(address)))
            connection.request("GET", "/api/v1/changes/stream?start=now")
            response = stack.enter_context(connection.getresponse())
            assert response.status == 200, response.read()
        cpu_before, started_at = read_cpu_seconds(address), time.perf_counter()
        time.sleep(arguments.seconds)
        core_share = (read_cpu_seconds(address) - cpu_before) / (time.perf_counter() - started_at)
        latency = statistics.median(time_request(address) for _ in range(20))
    print(f"{arguments.streams} idle streams: {core_share:.1%} of a core; a list request takes {latency * 1e3:.0f} ms.")
    if core_share >= MAX_CORE_SHARE:
        sys.exit(f"The target is under {MAX_CORE_SHARE:.0%}.")


if __name__ == "__main__":
    main()
