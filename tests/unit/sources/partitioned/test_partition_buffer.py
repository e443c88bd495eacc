"""A partition's clock: which timestamps move it, and where its gaps lie."""

import itertools
import random

import numpy as np
import polars as pl
import pytest

from coverage_engine.sources.partitioned.connector import LostRange
from coverage_engine.sources.partitioned.monotone_fit import fit_isotonic_regression
from coverage_engine.sources.partitioned.partition_buffer import PartitionBuffer
from coverage_engine.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND

WALL_CLOCK = 10**6 * SECOND
MAX_CLOCK_SKEW = 300 * SECOND


def make_buffer():
    return PartitionBuffer(0, MIN_TIMESTAMP, MAX_CLOCK_SKEW, settle=2 * SECOND)


def make_records(seconds, offsets=None):
    columns = {"offset": offsets or range(len(seconds)), "observed_at": [second * SECOND for second in seconds]}
    return pl.DataFrame(columns).with_columns(disposition=pl.lit(0, pl.UInt8))


def list_seen_seconds(seconds, batch_size, lookahead_count=200):
    buffer = make_buffer()
    for records in make_records(seconds).iter_slices(batch_size):
        buffer.add_records(records, WALL_CLOCK, lookahead_count)
    buffer.mark_ended(WALL_CLOCK)
    return [-(-seen_at // SECOND) for rows in buffer.take_until(MAX_TIMESTAMP)[0] for seen_at in rows["seen_at"]]


@pytest.mark.parametrize("seed", range(3))
def test_fit_is_the_lowest_monotone_sequence_with_the_least_error(seed):
    generator = random.Random(seed)
    for _ in range(100):
        ticks = [generator.randrange(-2, 4) for _ in range(generator.randrange(7))]
        candidates = itertools.combinations_with_replacement(range(-2, 4), len(ticks))
        expected = min(candidates, key=lambda fit: (sum(abs(a - b) for a, b in zip(fit, ticks, strict=True)), fit))
        assert fit_isotonic_regression(np.array(ticks, np.int64)).tolist() == list(expected), ticks


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("error_seconds", [2, 240, 86_400, -240, -500_000])
@pytest.mark.parametrize("burst_length", [1, 20])
def test_a_wrong_third_of_the_timestamps_does_not_move_the_clock(error_seconds, burst_length):
    true_seconds = [500_000 + index // 60 for index in range(1_200)]
    is_wrong = [index >= 60 and index // burst_length % 3 == 1 for index in range(1_200)]
    stamps = [second + error_seconds * wrong for second, wrong in zip(true_seconds, is_wrong, strict=True)]
    seen_seconds = list_seen_seconds(stamps, batch_size=1_200)
    assert list_seen_seconds(stamps, batch_size=7) == seen_seconds
    # Where as many records are behind a tick as have reached it, the clock waits.
    leads = {seen - true for seen, true in zip(seen_seconds, true_seconds, strict=True)}
    assert leads == ({0} if error_seconds > 0 else {0, -1})


def test_ordered_timestamps_keep_their_ticks_across_a_long_idle_period():
    seconds = [10, 11, 11, 900_000, 900_001]
    assert list_seen_seconds(seconds, batch_size=1) == seconds


def test_a_timestamp_waits_for_the_records_behind_it_or_for_the_source():
    buffer = make_buffer()
    buffer.add_records(make_records([10, 20, 260]), WALL_CLOCK, lookahead_count=200)
    assert buffer.clock == MIN_TIMESTAMP
    buffer.decide_until(25 * SECOND, WALL_CLOCK)
    buffer.advance_idle_watermark(25 * SECOND, WALL_CLOCK)
    assert buffer.clock == 25 * SECOND
    assert buffer.undecided["offset"].to_list() == [2]


def test_the_wall_clock_confirms_the_records_of_a_caught_up_partition_and_is_never_passed():
    buffer, now = make_buffer(), WALL_CLOCK // SECOND
    buffer.advance_idle_watermark(WALL_CLOCK - 3 * SECOND, WALL_CLOCK)
    buffer.add_records(make_records([now, now + 5]), WALL_CLOCK, lookahead_count=200)
    assert buffer.clock == WALL_CLOCK - SECOND
    assert buffer.undecided.is_empty()


def test_a_gap_spans_the_records_around_it_and_holds_the_clock_and_the_cursor():
    buffer = make_buffer()
    buffer.add_gap(LostRange("p", "lost", first_offset=2, resume_offset=9), WALL_CLOCK)
    buffer.add_records(make_records([10, 20, 30, 70], [0, 1, 5, 9]), WALL_CLOCK, lookahead_count=1)
    buffer.next_offset = 10
    assert buffer.clock == 19 * SECOND
    buffer.take_until(buffer.clock)
    assert buffer.cursor_offset == 1
    buffer.mark_ended(WALL_CLOCK)
    _, (gap,) = buffer.take_until(MAX_TIMESTAMP)
    assert gap.low == 20 * SECOND
    assert gap.high == 70 * SECOND + MAX_CLOCK_SKEW
    assert buffer.cursor_offset == 10


def test_skipping_to_a_start_keeps_the_records_that_are_ahead_of_it():
    buffer, past_wall_clock = make_buffer(), WALL_CLOCK // SECOND + 60
    buffer.add_records(make_records([past_wall_clock, 10, 200, 20, 30, 100, 110]), WALL_CLOCK, lookahead_count=200)
    buffer.mark_ended(WALL_CLOCK)
    buffer.skip_before(100 * SECOND)
    frames, _ = buffer.take_until(MAX_TIMESTAMP)
    assert sorted(offset for records in frames for offset in records["offset"]) == [0, 2, 5, 6]
