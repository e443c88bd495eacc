"""Child processes of a cluster, and the number of CPUs that sizes the thread pools."""

import os
import subprocess
import sys

import pytest

from coverage_engine import CoverageError, verify
from coverage_engine.runtime import get_cpu_count
from tests.helpers.workspace import make_event

CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
RECORDS = [make_event(f"e{n}", "a", n) for n in range(600)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("phase", ["startup", "assessing"])
def test_a_failed_child_raises_in_the_host(workspace, monkeypatch, phase):
    children = []

    class RecordedPopen(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            children.append(self)
            if phase == "startup":
                self.kill()

    def kill_child(current_phase, done, total):
        if current_phase == phase:
            children[0].kill()

    monkeypatch.setattr(subprocess, "Popen", RecordedPopen)
    workspace.ledger = workspace.directory / "private-location.db"
    with pytest.raises(CoverageError, match="A process of the cluster ended with status -9"):
        workspace.write_policy(CONTRACT).run_replay(RECORDS, processes=2, step_bytes=5_000, progress=kill_child)
    assert "private-location" not in " ".join(children[0].args), "argv is readable by every user"

    workspace.run_replay(RECORDS, final=True)
    assert sum(count for (count,) in workspace.get_assessment_fields("events", current=True)) == len(RECORDS)
    assert verify(workspace.ledger).passed


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity masks are Linux's")
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a.slice/b.service", {"a.slice/cpu.max": "300000 100000", "a.slice/b.service/cpu.max": "max 100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/abc",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
    ],
)
def test_the_cpu_count_is_capped_by_cgroup_quotas(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_cpu_count(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="affinity masks are Linux's")
def test_thread_pools_follow_the_affinity_mask():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from coverage_engine.formats import decoder, sql_expressions
threads = sql_expressions.connect_duckdb().sql("SELECT current_setting('threads')").fetchall()[0]
print(decoder.DECODER_THREAD_COUNT, *threads)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "1"]
