"""Live mode with no broker: a file that grows and is rotated."""

import json
import time

import pytest

from tests.helpers.services import WorkerProcess, format_epoch, get_history, wait_for_clock, wait_until
from tests.helpers.workspace import format_time_offset, make_event

RULES = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "0s"'


def append_records(path, *ids, end="\n"):
    with path.open("a") as file:
        file.write(
            "\n".join(json.dumps({"id": id_, "subject": "a", "occurredAt": format_epoch(time.time())}) for id_ in ids)
            + end
        )


def wait_for_records(workspace, count):
    return wait_until(lambda: get_history(workspace), lambda history: history and history.record_count >= count)


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_tailed_file_is_read_once_across_rotations_and_restarts(workspace, processes):
    log = workspace.write_policy(RULES, settings='settle = "0s"').write_file("app.jsonl", "")
    append_records(log, "replayed")
    workspace.run_replay(log)
    with WorkerProcess(workspace, log, "--processes", processes) as worker:
        append_records(log, "grown", "half", end="")
        wait_for_records(workspace, 2)
        append_records(log)
        log.rename(workspace.directory / "app.jsonl.2")
        append_records(log, "rotated")
        wait_for_records(workspace, 4)
        assert worker.stop() == (0, ["started", "progress", "stopped"])
    append_records(log, "while stopped")
    log.rename(workspace.directory / "app.jsonl.1")
    append_records(log, "after")
    with WorkerProcess(workspace, log):
        wait_for_records(workspace, 6)
        wait_for_clock(workspace, time.time() + 4)
    ids = ["replayed", "grown", "half", "rotated", "while stopped", "after"]
    assert [(row["id"], row["position"]) for row in workspace.query_ledger("explain", "a")] == list(
        zip(ids, [1, 2, 3, 1, 2, 1], strict=True)
    )
    assert (
        workspace.get_finding_fields("kind").count(("source_gap",)),
        workspace.get_assessment_fields("observed", "status")[-1],
    ) == (0, (0, "stable"))


@pytest.mark.long
def test_file_deleted_while_the_worker_is_stopped_is_a_gap(workspace):
    log = workspace.write_policy(RULES, settings='settle = "0s"').write_file("app.jsonl", "")
    append_records(log, "first")
    with WorkerProcess(workspace, log):
        wait_for_records(workspace, 1)
    log.unlink()
    append_records(log, "second")
    with WorkerProcess(workspace, log):
        wait_for_records(workspace, 2)
    assert ("source_gap",) in workspace.get_finding_fields("kind")


def test_wall_clock_advances_the_clock_only_after_the_first_record(workspace):
    log = workspace.write_policy(RULES + '\nforget_after = "1s"', settings='settle = "0s"').write_file("app.jsonl", "")
    with WorkerProcess(workspace, log) as worker:
        wait_until(lambda: "waiting_for_first_record" in worker.log.read_text())
        with log.open("a") as file:
            file.write("".join(json.dumps(make_event(second, "a", second)) + "\n" for second in range(2)))
        wait_for_clock(workspace, time.time() - 60)
    assert workspace.get_assessment_fields("known_at", "verdict")[0] == (format_time_offset(2), "complete")
