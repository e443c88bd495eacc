"""Where the one step-cutting loop ends each step."""

import threading

import polars as pl
import pytest

from coverage_engine.sources.base import InputBatch
from coverage_engine.sources.step_cutting import Frontier, StepSizer, cut_steps
from coverage_engine.timestamps import MAX_TIMESTAMP, SECOND


class MinuteWindowHints:
    """The hints of a contract that fits `subject_minutes` windows of one subject into a step."""

    def __init__(self, subject_minutes):
        self.subject_minutes = subject_minutes

    def get_max_step_span(self, subject_count):
        return 60 * SECOND * max(1, self.subject_minutes // subject_count) if subject_count else None

    def get_last_window_boundary(self, tick):
        return tick - tick % (60 * SECOND)


class ScriptedInput:
    """An input that reaches each of `frontier_seconds` in turn, and must end a step at the last."""

    def __init__(self, frontier_seconds, subjects=()):
        self.clock, self.ticks = 0, [second * SECOND for second in frontier_seconds]
        self.records = pl.DataFrame({"subject": pl.Series(subjects, dtype=pl.String)})

    def wait_for_frontier(self, stop):
        tick = next((tick for tick in self.ticks if tick > self.clock), None)
        return tick and Frontier(tick, is_boundary=tick == self.ticks[-1])

    def list_buffered_records(self):
        return [self.records]

    def take_batch(self, until):
        self.ticks = [tick for tick in self.ticks if tick > until + 59 * SECOND or tick == self.ticks[-1]]
        self.clock = until
        return InputBatch(until)

    def build_seal(self):
        return InputBatch(MAX_TIMESTAMP)


def list_step_ends(source, stored_subject_count=0):
    *steps, seal = cut_steps(source, StepSizer([MinuteWindowHints(6)], stored_subject_count), threading.Event())
    assert seal.until == MAX_TIMESTAMP
    return [step.until // SECOND for step in steps]


def test_step_ends_with_a_window_unless_its_frontier_is_a_boundary():
    assert list_step_ends(ScriptedInput([130, 310])) == [120, 310]


def test_alignment_shortens_a_step_by_at_most_half():
    assert list_step_ends(ScriptedInput([50, 310])) == [50, 310]


@pytest.mark.parametrize(("subjects", "stored_subject_count"), [(["a", "b", "c", "a"], 0), (["a"], 3)])
def test_step_span_shrinks_with_the_number_of_subjects(subjects, stored_subject_count):
    assert list_step_ends(ScriptedInput([310], subjects), stored_subject_count) == [120, 240, 310]


def test_stopped_input_is_not_sealed():
    stop = threading.Event()
    steps = cut_steps(ScriptedInput([120, 310]), StepSizer([], 0), stop)
    assert next(steps).until == 120 * SECOND
    stop.set()
    assert list(steps) == []
