"""Only SQLite opens a ledger's files, whatever a path or a pattern matches."""

import json
import subprocess
import sys
import time

import pytest

from coverage_engine import Ledger, UsageError, load_policy
from coverage_engine.cli.output_file import open_output
from coverage_engine.file_access import is_ledger_file
from coverage_engine.freshness.artifacts import evaluate_artifacts
from coverage_engine.inference.sampling import sample_files
from tests.helpers.services import WorkerProcess, format_epoch, get_history, wait_until
from tests.helpers.workspace import Workspace, make_event

CADENCE_CONTRACT = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "0s"'
LEDGER_FILE_ERROR = "file of a ledger"
LOCK_PROBE = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def assert_locks_held(ledger):
    """Asserts that SQLite holds its file locks on `ledger`. Only another process can observe them."""
    for path in (ledger, f"{ledger}-shm"):
        probe = subprocess.run([sys.executable, "-S", "-c", LOCK_PROBE, path], capture_output=True, check=False)
        assert b"BlockingIOError" in probe.stderr, f"SQLite's lock on {path} was released"


def append_events(path, ids):
    with path.open("a") as file:
        file.writelines(
            json.dumps({"id": id_, "subject": "a", "occurredAt": format_epoch(time.time())}) + "\n" for id_ in ids
        )


def wait_for_records(workspace, count):
    wait_until(lambda: get_history(workspace), lambda history: history and history.record_count >= count)


@pytest.fixture
def open_workspace(workspace):
    """A workspace whose ledger this process has open."""
    workspace.write_policy(CADENCE_CONTRACT).run_replay([make_event(1, "a", 0)])
    with Ledger(workspace.ledger) as ledger:
        ledger.histories()
        yield workspace
        assert_locks_held(workspace.ledger)


def list_ledger_paths(workspace):
    """Return the ledger's files, and a symlink and a hard link to each."""
    files = [workspace.directory / f"ledger.db{suffix}" for suffix in ("", "-wal", "-shm")]
    paths = list(files)
    for index, file in enumerate(files):
        symlink, hard_link = (
            workspace.directory / f"symlink{index}.jsonl",
            workspace.directory / f"hardlink{index}.jsonl",
        )
        symlink.symlink_to(file)
        hard_link.hardlink_to(file)
        paths += [symlink, hard_link]
    return paths


@pytest.mark.long
def test_rotation_search_does_not_release_the_locks_of_a_ledger_with_the_same_stem(workspace):
    workspace.ledger = workspace.directory / "app.db"
    log = workspace.write_policy(CADENCE_CONTRACT, settings='settle = "0s"').write_file("app.jsonl", "")
    append_events(log, range(10))
    with WorkerProcess(workspace, log) as worker:
        wait_for_records(workspace, 10)
        worker.stop()
    log.rename(workspace.directory / "app.jsonl.1")
    append_events(log, [10])
    with WorkerProcess(workspace, log):
        wait_for_records(workspace, 11)
        assert_locks_held(workspace.ledger)
        append_events(log, range(11, 110))
        wait_for_records(workspace, 110)
    assert get_history(workspace).record_count == 110


def test_ledger_file_is_rejected_as_input_policy_sample_and_output(open_workspace):
    for path in list_ledger_paths(open_workspace):
        size = path.stat().st_size
        with pytest.raises(UsageError, match=LEDGER_FILE_ERROR):
            load_policy(path)
        with pytest.raises(UsageError, match=LEDGER_FILE_ERROR):
            sample_files([path])
        with pytest.raises(UsageError, match=LEDGER_FILE_ERROR), open_output(path):
            pass
        assert path.stat().st_size == size
        with pytest.raises(UsageError, match=LEDGER_FILE_ERROR):
            open_workspace.run_replay(path)


def test_ledger_file_is_rejected_as_population_and_artifact(open_workspace):
    artifact = '[[artifact]]\nid = "report"\nfile = "ledger.db-shm"\nmax_age = "1h"'
    open_workspace.write_policy(CADENCE_CONTRACT + '\nexpected = "ledger.db"', tables=artifact, version=2)
    with pytest.raises(UsageError, match=LEDGER_FILE_ERROR):
        open_workspace.run_replay([make_event(1, "a", 0)])
    (status,) = evaluate_artifacts(load_policy(open_workspace.policy), [], 0)
    assert LEDGER_FILE_ERROR in status.causes[0]


def test_input_glob_skips_ledger_files(open_workspace):
    list_ledger_paths(open_workspace)
    open_workspace.write_policy(CADENCE_CONTRACT, tables='[input]\nfiles = ["*.jsonl", "ledger*"]', version=2)
    open_workspace.write_file("ledger.jsonl", [make_event(2, "a", 1)])
    assert open_workspace.run_replay().balance["accepted"] == 2


def test_the_ledger_of_another_process_is_not_overwritten(open_workspace, tmp_path_factory):
    other = Workspace(tmp_path_factory.mktemp("other"))
    copy = other.write_file("copy.db", subprocess.check_output(["cat", open_workspace.ledger]))
    for path in (copy, other.directory / "copy.db-wal", other.directory / "copy.db-journal"):
        with pytest.raises(UsageError, match=LEDGER_FILE_ERROR), open_output(path):
            pass
    assert not is_ledger_file(other.write_file("events-journal", [make_event(1, "a", 0)]))
