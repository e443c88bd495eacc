"""A full disk, or a ledger that is read-only, corrupt or too new, gives a clear error and loses no data."""

import gzip
import json
import os
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing

import polars as pl
import pytest

from coverage_engine import CoverageError, Ledger, Selection, verify
from coverage_engine.sources.bounded import external_sort
from tests.helpers.cli import CLI_COMMAND, run_cli
from tests.helpers.restricted_cli import UNPRIVILEGED_PREFIX, run_restricted_cli, skip_unless_runnable
from tests.helpers.workspace import Workspace, format_time_offset, make_event

CADENCE_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "0s"\nforget_after = "1m"'
RECORDS = [
    make_event(f"{device}-{n}", f"d{device}", 20 * n) for n in range(30) for device in range(40) if (device + n) % 9
]
WRITE_COMMANDS = {
    "replay": ["replay", "policy.toml", "events.jsonl"],
    "run": ["run", "policy.toml", "events.jsonl"],
    "waive": ["waive", "d1", "--contract", "c", "--reason", "sold"],
    "reassess": ["reassess", "next.toml"],
    "prune": ["prune", "--before", format_time_offset(250), "--yes"],
}
READ_COMMANDS = {"status": ["status"], "export": ["export", "assessments"], "verify": ["verify"]}
MOUNT_NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(scope="module")
def template_workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("template"))
    workspace.write_file("next.toml", workspace.write_policy(CADENCE_CONTRACT, version=2).policy.read_text())
    workspace.write_policy(CADENCE_CONTRACT).write_file("events.jsonl", RECORDS)
    for until in (100, 200, 300):
        workspace.run_replay(workspace.directory / "events.jsonl", until=format_time_offset(until))
    return workspace


@pytest.fixture(scope="module")
def expected_assessments(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("expected_assessments"))
    workspace.write_policy(CADENCE_CONTRACT).run_replay(RECORDS, final=True)
    return workspace.query_ledger("assessments")


@pytest.fixture
def partial_workspace(workspace, template_workspace):
    """A workspace with half of the input replayed, and with its ledger in the subdirectory `disk`."""
    shutil.copytree(template_workspace.directory, workspace.directory, dirs_exist_ok=True)
    (workspace.directory / "disk").mkdir()
    workspace.ledger = workspace.ledger.rename(workspace.directory / "disk" / "ledger.db")
    return workspace


def assert_failed(process, exit_status):
    """Asserts that `process` exited with `exit_status` and no traceback, and returns its last line of stderr."""
    assert "Traceback" not in process.stderr, process.stderr
    assert process.returncode == exit_status, process.stderr
    return process.stderr.splitlines()[-1]


def finish_replay(workspace):
    """Replays the remaining input, verifies the ledger, and returns the assessments of version 1."""
    workspace.run_replay(workspace.directory / "events.jsonl", final=True)
    assert verify(workspace.ledger).passed
    return workspace.query_ledger("assessments", Selection(version=1))


@pytest.mark.long
@skip_unless_runnable(MOUNT_NAMESPACE_PREFIX)
@pytest.mark.parametrize(
    ("command", "free_kib"), [*((name, 48) for name in WRITE_COMMANDS), ("replay", 0), ("status", 0)]
)
def test_full_disk_fails_command_and_replay_resumes(partial_workspace, expected_assessments, command, free_kib):
    """The command runs on a copy of the ledger in a tmpfs with `free_kib` KiB free, which is then copied back."""
    size = partial_workspace.ledger.stat().st_size + free_kib * 1024
    arguments = shlex.join([*CLI_COMMAND, *(WRITE_COMMANDS | READ_COMMANDS)[command], "--ledger", "small/ledger.db"])
    script = f"mkdir small; mount -t tmpfs -o size={size} none small; mv disk/* small; {arguments}; status=$?"
    process = subprocess.run(
        [*MOUNT_NAMESPACE_PREFIX, "sh", "-c", f"{script}; cp small/* disk; exit $status"],
        capture_output=True,
        text=True,
        check=False,
        cwd=partial_workspace.directory,
    )
    message = "Error: Cannot write to the ledger small/ledger.db: its disk is full. What was committed stands."
    assert assert_failed(process, 3) == message
    assert finish_replay(partial_workspace) == expected_assessments


@pytest.mark.long
def test_failed_ledger_creation_is_completed_by_next_replay(partial_workspace, expected_assessments):
    partial_workspace.ledger.unlink()
    process = run_restricted_cli(partial_workspace, WRITE_COMMANDS["replay"], max_file_bytes=100_000)
    assert "ledger.db: a file may have only 100,000 bytes" in assert_failed(process, 3)
    assert finish_replay(partial_workspace) == expected_assessments


@pytest.mark.long(except_cases=[0])
@skip_unless_runnable(UNPRIVILEGED_PREFIX)
@pytest.mark.parametrize("command", WRITE_COMMANDS)
def test_write_command_rejects_read_only_ledger(partial_workspace, command):
    original_bytes = partial_workspace.ledger.read_bytes()
    partial_workspace.ledger.chmod(0o444)
    message = f"Error: Cannot write to the ledger {partial_workspace.ledger}: {partial_workspace.ledger} is read-only."
    assert (
        assert_failed(run_restricted_cli(partial_workspace, WRITE_COMMANDS[command], UNPRIVILEGED_PREFIX), 2) == message
    )
    assert partial_workspace.ledger.read_bytes() == original_bytes


@pytest.mark.long
@skip_unless_runnable(UNPRIVILEGED_PREFIX)
def test_read_only_ledger_is_readable_only_in_writable_directory(partial_workspace):
    partial_workspace.ledger.chmod(0o444)
    partial_workspace.ledger.parent.chmod(0o555)
    process = run_restricted_cli(partial_workspace, ["status"], UNPRIVILEGED_PREFIX)
    partial_workspace.ledger.parent.chmod(0o755)
    assert f"{partial_workspace.ledger.parent} is read-only. SQLite keeps two files there" in assert_failed(process, 2)
    for arguments in READ_COMMANDS.values():
        process = run_restricted_cli(partial_workspace, arguments, UNPRIVILEGED_PREFIX)
        assert process.returncode == 0, process.stderr


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("command", ["replay", "run", "status", "serve"])
def test_newer_format_is_rejected_and_not_modified(partial_workspace, command):
    with closing(sqlite3.connect(partial_workspace.ledger)) as connection, connection:
        connection.execute("UPDATE ledger_format SET version = 99")
    original_bytes = partial_workspace.ledger.read_bytes()
    message = assert_failed(
        run_restricted_cli(partial_workspace, (WRITE_COMMANDS | READ_COMMANDS).get(command, [command])), 2
    )
    assert f"{partial_workspace.ledger} has ledger format 99" in message
    assert "Upgrade" in message
    assert partial_workspace.ledger.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("corrupt", "error_message"),
    [(lambda content: content[: len(content) // 2], "malformed"), (lambda _: b"subject\n" * 99, "not a database")],
    ids=["truncated", "not a database"],
)
def test_corrupt_ledger_is_rejected_and_not_modified(partial_workspace, corrupt, error_message):
    partial_workspace.ledger.write_bytes(original_bytes := corrupt(partial_workspace.ledger.read_bytes()))
    with pytest.raises(CoverageError, match=f"Cannot open the ledger {partial_workspace.ledger}: .*{error_message}"):
        partial_workspace.run_replay(RECORDS)
    with pytest.raises(CoverageError, match=error_message):
        Ledger(partial_workspace.ledger)
    assert partial_workspace.ledger.read_bytes() == original_bytes


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("name", ["a.gz", "a.json", "a.csv", "a.parquet"])
def test_error_names_full_temporary_directory(workspace, name):
    table, path = pl.DataFrame(RECORDS), workspace.directory / name
    writers = {
        "a.gz": lambda path: path.write_bytes(gzip.compress(table.write_ndjson().encode())),
        "a.json": lambda path: path.write_text(json.dumps(RECORDS)),
        "a.csv": table.write_csv,
        "a.parquet": table.write_parquet,
    }
    writers[name](path)
    (temp_directory := workspace.directory / "tmp").mkdir()
    workspace.write_policy(CADENCE_CONTRACT)
    environment = os.environ | {"TMPDIR": str(temp_directory)}
    process = run_restricted_cli(workspace, ["replay", "policy.toml", name], max_file_bytes=20_000, env=environment)
    message = f"Error: Cannot write to the temporary directory {temp_directory}: File too large. TMPDIR names another."
    assert assert_failed(process, 3) == message
    assert not workspace.ledger.exists()
    assert list(temp_directory.iterdir()) == []


def test_external_sort_spill_failure_names_temporary_directory(workspace, monkeypatch):
    monkeypatch.setattr(external_sort, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(external_sort.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", buffering=0))  # noqa: PTH123, SIM115
    with pytest.raises(CoverageError, match=r"the temporary directory .*No space left") as raised:
        workspace.write_policy(CADENCE_CONTRACT).run_replay(RECORDS)
    assert raised.value.exit_status == 3
    assert not workspace.ledger.exists()


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_failed_export_leaves_no_partial_file(partial_workspace, format_):
    with Ledger(partial_workspace.ledger):  # so that SQLite's own files are there, and need not grow
        arguments = ["export", "assessments", "--format", format_, "--output", "out"]
        process = run_restricted_cli(partial_workspace, arguments, max_file_bytes=2_000)
    assert assert_failed(process, 3) == "Error: Cannot write to out: File too large."
    assert not (partial_workspace.directory / "out").exists()


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("command", [["status"], ["status", "--json"], ["export", "assessments"]])
def test_write_error_on_stdout_fails_command(partial_workspace, command):
    process = run_restricted_cli(partial_workspace, command, ["sh", "-c", '"$@" > /dev/full', "sh"])
    assert "No space left on device" in assert_failed(process, 3)


def test_ledger_in_missing_directory_is_usage_error(partial_workspace):
    process = run_cli(*WRITE_COMMANDS["replay"], "--ledger", "absent/ledger.db", cwd=partial_workspace.directory)
    message = (
        f"Error: Cannot open the ledger absent/ledger.db: there is no directory {partial_workspace.directory}/absent."
    )
    assert assert_failed(process, 2) == message
