"""Runs a command as a subprocess, and measures its wall time, CPU time and peak memory."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORK_DIRECTORY = ROOT / ".bench"
ENGINE_EXECUTABLE = Path(sys.executable).with_name("coverage-engine")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    cpu_seconds: float
    output: str


def measure_command(*command: object, environment: dict[str, str] | None = None) -> Measurement:
    """Run `command` with the extra variables in `environment`, and return its resource usage and standard output."""
    # A forked child inherits its parent's peak RSS, so a small launcher process takes the measurement.
    launcher = [sys.executable, "-m", "benchmarks.measuring", *map(str, command)]
    result = subprocess.run(
        launcher, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT, env=os.environ | (environment or {})
    )
    output, _, metrics_line = result.stdout.rstrip("\n").rpartition("\n")
    return Measurement(*map(float, metrics_line.split()), output)


def warm_page_cache(*files: Path) -> None:
    """Read `files` once, so that every run finds them in the page cache."""
    for path in files:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def reset_ledger(name: str = "ledger.db") -> Path:
    """Delete the SQLite ledger `name` in the work directory, and return its path."""
    for path in WORK_DIRECTORY.glob(f"{name}*"):
        path.unlink()
    return WORK_DIRECTORY / name


if __name__ == "__main__":
    started_at = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
    print(time.perf_counter() - started_at, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)
    sys.exit(os.waitstatus_to_exitcode(status))
