"""`CommitCoordinator`, with a fake reader, builder, writer and waiver store."""

import threading
import time
from types import SimpleNamespace

import polars as pl
import pytest

from coverage_engine.core.records import Disposition
from coverage_engine.dataflow.commit_coordinator import MAX_STEPS_IN_FLIGHT, CommitCoordinator
from coverage_engine.sources.base import InputBatch
from coverage_engine.timestamps import MAX_TIMESTAMP, SECOND

TIMEOUT_SECONDS = 30
INITIAL_CLOCK = 100 * SECOND
INITIAL_RECORD_COUNT = 7


def wait_until(read):
    """Returns the first truthy result of `read`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := read()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.001)
    return result


def make_batch(second, observed_at=(), **fields):
    """Returns a batch that ends at `second`, with one accepted record for each timestamp of `observed_at`."""
    schema = {"observed_at": pl.Int64, "disposition": pl.UInt8}
    rows = [(timestamp, Disposition.ACCEPTED.value) for timestamp in observed_at]
    return InputBatch(second * SECOND, pl.DataFrame(rows, schema, orient="row"), **fields)


class FakePipeline:
    """Is the reader, builder, writer and waiver store of its `coordinator`. An exception in `batches` is raised."""

    def __init__(self, batches, waiver_requests=()):
        self.batches, self.waiver_requests = batches, list(waiver_requests)
        self.history = SimpleNamespace(
            start=0,
            clock=INITIAL_CLOCK,
            opened=INITIAL_CLOCK - 1,
            record_count=INITIAL_RECORD_COUNT,
            sealed=False,
            newest_occurred_at=None,
        )
        self.read_count = 0
        self.committed_ticks, self.notified_ticks = [], []
        self.build_error = self.write_error = None
        self.stop_event = threading.Event()
        self.coordinator = CommitCoordinator(self, self, self, self, self.stop_event, threading.Event(), self.on_commit)

    def read_batches(self, stop):
        for batch in self.batches:
            if isinstance(batch, Exception):
                raise batch
            self.read_count += 1
            yield batch

    def poll_pending_requests(self):
        return self.waiver_requests.pop(0) if self.waiver_requests else None

    def prepare_commit(self, pending):
        if error := self.build_error:
            self.build_error = None
            raise error
        return pending.step

    def commit_step(self, step):
        if error := self.write_error:
            self.write_error = None
            raise error
        self.committed_ticks.append(step.until)

    def on_commit(self, pending):
        assert pending.step.until in self.committed_ticks, "on_commit must follow the commit"
        self.notified_ticks.append(pending.step.until)

    def wait_for_step(self):
        return wait_until(self.coordinator.poll_step)

    def wait_for_queued_batch(self):
        wait_until(lambda: not self.coordinator._batch_queue.empty())

    def wait_until_finished(self):
        """Polls until the coordinator has finished, and asserts that it starts no further step."""

        def is_finished():
            assert self.coordinator.poll_step() is None, "an unexpected step was started"
            return self.coordinator.is_finished

        wait_until(is_finished)


@pytest.fixture
def start_pipeline():
    pipelines = []

    def create_pipeline(*arguments, **options):
        pipelines.append(FakePipeline(*arguments, **options))
        return pipelines[-1]

    yield create_pipeline
    for pipeline in pipelines:
        pipeline.coordinator.close()


def test_steps_and_record_numbers_continue_the_history(start_pipeline):
    pipeline = start_pipeline([make_batch(101, [1, 2]), make_batch(102), make_batch(105, [3], cursors={"file": 9})])
    first, empty, last = (pipeline.wait_for_step() for _ in range(3))
    assert [pending.step.after for pending in (first, empty, last)] == [INITIAL_CLOCK, 101 * SECOND, 102 * SECOND]
    assert first.records["record"].to_list() == [INITIAL_RECORD_COUNT, INITIAL_RECORD_COUNT + 1]
    assert last.records["record"].to_list() == [INITIAL_RECORD_COUNT + 2]
    assert last.cursors == {"file": 9}
    assert pipeline.coordinator.get_pending_step(102 * SECOND) is empty


def test_steps_are_committed_in_submission_order_until_the_input_ends(start_pipeline):
    pipeline = start_pipeline([make_batch(second) for second in range(101, 111)])
    for _ in range(10):
        pipeline.coordinator.submit_step(pipeline.wait_for_step())
    pipeline.wait_until_finished()
    expected_ticks = [second * SECOND for second in range(101, 111)]
    assert pipeline.coordinator.failure is None
    assert pipeline.coordinator.is_complete
    assert pipeline.committed_ticks == expected_ticks
    assert pipeline.notified_ticks == expected_ticks


def test_uncommitted_steps_apply_backpressure_to_the_reader(start_pipeline):
    pipeline = start_pipeline([make_batch(second) for second in range(101, 111)])
    in_flight = [pipeline.wait_for_step() for _ in range(MAX_STEPS_IN_FLIGHT)]
    pipeline.wait_for_queued_batch()
    assert pipeline.coordinator.poll_step() is None
    assert pipeline.read_count == MAX_STEPS_IN_FLIGHT + 1, "only one batch waits in memory"
    pipeline.coordinator.submit_step(in_flight[0])
    assert pipeline.wait_for_step().step.after == in_flight[-1].step.until


def test_stop_commits_the_steps_in_flight_and_starts_no_other(start_pipeline):
    pipeline = start_pipeline([make_batch(101), make_batch(102)])
    in_flight = pipeline.wait_for_step()
    pipeline.wait_for_queued_batch()
    pipeline.stop_event.set()
    assert pipeline.coordinator.poll_step() is None
    assert not pipeline.coordinator.is_finished
    pipeline.coordinator.submit_step(in_flight)
    pipeline.wait_until_finished()
    assert pipeline.committed_ticks == [101 * SECOND]
    assert not pipeline.coordinator.is_complete


@pytest.mark.parametrize("failing_stage", ["build_error", "write_error"])
def test_no_step_is_committed_after_a_failed_one(start_pipeline, failing_stage):
    pipeline, error = start_pipeline([make_batch(101), make_batch(102)]), OSError("disk full")
    setattr(pipeline, failing_stage, error)
    for pending in [pipeline.wait_for_step(), pipeline.wait_for_step()]:
        pipeline.coordinator.submit_step(pending)
    pipeline.coordinator.close()
    assert pipeline.coordinator.failure is error
    assert pipeline.coordinator.is_finished
    assert pipeline.committed_ticks == []
    assert pipeline.notified_ticks == []


def test_a_reader_error_is_the_failure_and_is_not_replaced(start_pipeline):
    error = ValueError("bad input")
    pipeline = start_pipeline([error])
    pipeline.wait_until_finished()
    pipeline.coordinator.set_failure(OSError("a later error"))
    assert pipeline.coordinator.failure is error
    assert not pipeline.coordinator.is_complete


@pytest.mark.parametrize(
    ("fields", "expected_input_end"), [({}, 50), ({"max_input_end": 40}, 40), ({"input_end": 70}, 70)]
)
def test_the_sealing_step_waits_for_all_commits(start_pipeline, fields, expected_input_end):
    pipeline = start_pipeline([make_batch(101), InputBatch(MAX_TIMESTAMP, **fields)])
    in_flight = pipeline.wait_for_step()
    assert in_flight.step.input_end is None
    pipeline.wait_for_queued_batch()
    assert pipeline.coordinator.poll_step() is None
    pipeline.history.newest_occurred_at = 50
    pipeline.coordinator.submit_step(in_flight)
    sealing_step = pipeline.wait_for_step().step
    assert sealing_step.input_end == expected_input_end
    assert sealing_step.opens == in_flight.step.opens, "sealing opens no window"


@pytest.mark.parametrize(("observed_at", "expected_opens"), [(101 * SECOND, 101 * SECOND), (1, 101 * SECOND - 1)])
def test_a_window_on_the_last_tick_opens_only_with_an_observation_on_it(start_pipeline, observed_at, expected_opens):
    assert start_pipeline([make_batch(101, [observed_at])]).wait_for_step().step.opens == expected_opens


def test_pending_waiver_requests_are_attached_to_one_step(start_pipeline):
    requests = pl.DataFrame({"number": [1]})
    pipeline = start_pipeline([make_batch(101), make_batch(102)], waiver_requests=[requests])
    assert pipeline.wait_for_step().step.waivers is requests
    assert pipeline.wait_for_step().step.waivers is None
