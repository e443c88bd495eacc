"""The process around the engine: its CPU count, its signal handlers, and optional tuning.

Only the CLI and the cluster's subprocesses call the tuning functions; the Python API changes no process setting.
"""

import ctypes
import gc
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's `mallopt` parameters


def get_cpu_count(root: Path = Path("/")) -> int:
    """Returns how many CPUs this process may use: its affinity mask, capped by cgroup quotas rounded up.

    `root` is the directory that holds `proc` and `sys`.
    """
    affinity_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([affinity_count, *map(math.ceil, _read_cpu_quotas(root))])


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yields the quota, in CPUs, of this process's cgroup and of each ancestor that has one."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, cgroup = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 has a mount for each set of controllers. Version 2 has one mount, and lists no controller.
        file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        relative_path = Path(cgroup.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            directory = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError):  # a container sees only a subtree of the hierarchy
                quota, period = " ".join((directory / name).read_text() for name in file_names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def tune_process(is_service: bool) -> None:
    """Tunes the interpreter and the allocators. Call it before Polars or NumPy is imported.

    A step frees the memory that the next one needs, and the page faults to get it back cost a fifth of a run. So the
    allocators retain freed memory: for minutes in a batch command, and for seconds if `is_service`.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no linear algebra runs, and its idle threads spin
    sys.setswitchinterval(0.001)  # an operator makes many short calls, and waits for the GIL after each
    gc.set_threshold(50_000)  # Kafka messages are allocated by the ten thousand, and are never in a cycle
    if sys.platform == "linux":
        _tune_jemalloc(is_service)
    _set_malloc_option(_M_MMAP_THRESHOLD, 32 << 20)
    _set_malloc_option(_M_TRIM_THRESHOLD, 96 << 20)
    if is_service:
        use_single_malloc_arena()


def _tune_jemalloc(is_service: bool) -> None:
    """Sets default jemalloc options for Polars and DuckDB in the environment.

    Freed memory is retained for 10 seconds if `is_service`, else for 5 minutes.
    """
    decay_option = f"dirty_decay_ms:{10_000 if is_service else 300_000}"
    polars_options = [
        decay_option,
        *([] if is_service else ["oversize_threshold:0"]),  # a block above the threshold is released at once
        "muzzy_decay_ms:0",
        "narenas:1",
        "thp:always",
    ]
    os.environ.setdefault("_RJEM_MALLOC_CONF", ",".join(polars_options))
    os.environ.setdefault("DUCKDB_JE_MALLOC_CONF", decay_option)


@contextmanager
def exclude_imports_from_gc() -> Iterator[None]:
    """Excludes the objects allocated in the block from garbage collection. Imports create many, and no garbage."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def use_single_malloc_arena() -> None:
    """Limits glibc to one arena. This is irreversible once another thread allocates, as in the import of Polars."""
    _set_malloc_option(_M_ARENA_MAX, 1)


def tune_for_kafka() -> None:
    """Allows 8 malloc arenas, and by default limits Polars to all CPUs but one, for a process that consumes Kafka.

    Call it before any thread is started, and before Polars has run a query.

    librdkafka allocates each message, and would contend for a single arena. It also keeps one core busy, on which an
    idle Polars thread would only spin.
    """
    import polars as pl

    _set_malloc_option(_M_ARENA_MAX, 8)
    os.environ.setdefault("POLARS_MAX_THREADS", str(max(1, get_cpu_count() - 1)))
    pl.Config.reload_env_vars()


def _set_malloc_option(parameter: int, value: int) -> None:
    """Calls `mallopt`, where the C library has it."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(parameter, value)


def install_stop_handler(stop: Callable[[], None]) -> None:
    """Calls `stop` on the first SIGTERM or SIGINT. A second one ends the process at once, which loses no data."""

    def handle_signal(*_: object) -> None:
        """Restores the default handlers, so that a second signal terminates the process, and calls `stop`."""
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        stop()

    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, handle_signal)
