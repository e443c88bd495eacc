"""Seeded counters, through the engine in many ways and through the reference model in one."""

import random
from collections import Counter

import polars as pl
import pytest
from hypothesis import given

from coverage_engine.core.contracts.sequence import gap_detection
from coverage_engine.core.contracts.sequence import state as sequence_state
from coverage_engine.core.entries import Role
from coverage_engine.policy.contracts import Sequence as SequenceRules
from tests.helpers.model_comparison import GRID_SECONDS, SEEDS, compare_with_model, with_fewer_examples
from tests.reference_model.sequence import SequenceModel, StreamModel

RULES = 'kind = "sequence"\nwindow = "1m"\n'


@pytest.fixture(autouse=True, scope="module")
def small_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sequence_state, "_MIN_PAGE_ROWS", 2)
        yield


def generate_erratic_counter(rng, fields, modulus):
    """Yield the events of a sender that skips, repeats and restarts its numbers, with random delays."""
    number, time = rng.choice([0, 2, 20, 310 if modulus else 0]), 0
    for _ in range(rng.randint(3, 30)):
        time += rng.choice([0, GRID_SECONDS, 2 * GRID_SECONDS, 4 * GRID_SECONDS, 8 * GRID_SECONDS])
        number += rng.choice([1, 1, 1, 1, 1, 1, 2, 5])
        number = rng.choice([0, 0, 3]) if rng.random() < 0.08 else number
        sent = max(0, number - rng.choice([0, 1, 2, 6, 30])) if rng.random() < 0.15 else number
        timing = {"occurred": time, "observed": time + rng.choice([0, 0, 0, 0, 0.5, 5, 20, 60, 200, -20])}
        yield fields | timing | {"type": "Frame", "sequence": sent % modulus if modulus else sent}


def generate_steady_counter(rng, fields, modulus):
    """Yield the events of a sender with a fixed interval, with outages, pauses, restarts and late events."""
    number, time, interval = rng.randrange(modulus or 40), 0, rng.choice([0.25, 1, 2])
    for _ in range(rng.randint(2, 5)):
        for _ in range(rng.choice([1, 2, 6, 6, 12])):
            timing = {"occurred": time, "observed": time + rng.choice([0] * 12 + [5, 60, 200])}
            yield fields | timing | {"type": "Frame", "sequence": number % modulus if modulus else number}
            number, time = number + 1, time + interval
        skipped_count = rng.choice([0, 1, 3, 10, 20, 40, 64, 70])
        time += skipped_count * interval
        number = rng.choice([number + skipped_count, number + skipped_count, number, 0, 0, 1, max(0, number - 3)])


def generate_frames(rng, modulus=None):
    senders = [{"subject": "a"}, {"subject": "a", "session": "1"}, {"subject": "a", "tenant": "x"}, {"subject": "b"}]
    sampled_senders = rng.sample(senders, 2) if rng.random() < 0.8 else [senders[1], {"subject": "a/1"}]
    generators = [
        rng.choice([generate_erratic_counter, generate_steady_counter])(rng, fields, modulus)
        for fields in sampled_senders
    ]
    records = [record for generator in generators for record in generator]
    return [record | {"id": f"e{number}"} for number, record in enumerate(records)]


def assert_sequence_matches_model(rng, records, declared="", **settings):
    settings_toml = "".join(f"{name} = {value}\n" for name, value in settings.items() if value is not None)
    contract = SequenceModel(rng.choice([0, 10]), 60, **settings)
    findings = compare_with_model(rng, records, contract, RULES + settings_toml + declared)[0]
    counts = Counter()
    for finding in findings:
        counts[finding["kind"]] += finding["count"]
    # A retraction may undo a restart or an ambiguity, and another bring it about again.
    if not any(record["type"] == "Retracted" for record in records):
        assert counts["sequence_reset"] == len(contract.restarts)
        assert counts["sequence_ambiguous"] == len(contract.reported_ambiguities)


@with_fewer_examples
@given(seed=SEEDS)
def test_counters_match_model(seed):
    rng = random.Random(seed)
    assert_sequence_matches_model(
        rng, generate_frames(rng), first=rng.choice([None, None, 1]), last=rng.choice([None, None, 30])
    )


@with_fewer_examples
@given(seed=SEEDS)
def test_wrapping_counters_match_model(seed):
    rng = random.Random(seed)
    modulus = rng.choice([8, 16, 64, 600])
    assert_sequence_matches_model(rng, generate_frames(rng, modulus), modulus=modulus, first=rng.choice([None, 0]))


@with_fewer_examples
@given(seed=SEEDS)
def test_declared_bounds_match_model(seed):
    rng = random.Random(seed)
    records, by_event = generate_frames(rng), rng.random() < 0.6
    for record in rng.sample(records, len(records) // 4):
        record |= rng.choice([{"first": rng.randint(0, 5)}, {"last": rng.randint(5, 40)}, {"first": 1, "last": 25}])
        if by_event and rng.random() < 0.2:
            record |= {"first": 1, "last": 0}
        if by_event:
            record["type"] = "Declared"
            del record["sequence"]
    if not by_event:
        records[0] |= {"first": 2, "last": 20}
    assert_sequence_matches_model(
        rng, records, 'declared_by = "Declared"' if by_event else 'first = "first"\nlast = "last"'
    )


def count_in_model(events, contract):
    """Return the counts of events, duplicates, missing numbers and ambiguities, by (stream, window, name)."""
    counts, stream_models = Counter(), {}
    for event in events:
        stream_models.setdefault(event["stream"], StreamModel(contract)).process_event(event)
    for index, stream in stream_models.items():
        for window, counts_as in stream.assignments.values():
            counts[index, window, counts_as] += 1
        for window in {window for window, _ in stream.assignments.values()}:
            counts[index, window, "missing"] = len(stream.list_missing_numbers(window))
            counts[index, window, "ambiguous"] = int(bool(stream.find_unresolved(window)))
    return +counts


def count_in_engine(events, rules, step_size):
    """Return the same counts as `count_in_model`, from the engine's gap detection in steps of `step_size` events."""
    rows = [
        {"stream": event["stream"], "record": event["n"], "number": event["sequence"], "known_at": event["n"]}
        | {"occurred_at": int(event["occurred"] * 10**6)}
        for event in events
    ]
    schema = {"stream": pl.UInt32} | dict.fromkeys(sequence_state.EVENT_COLUMNS, pl.Int64)
    counts, state = Counter(), sequence_state.StreamState.concat_states([])
    role_names = {
        Role.EVENT: "event",
        Role.DUPLICATE: "duplicate",
        Role.EXPECTED_RANGE: "missing",
        Role.AMBIGUITY: "ambiguous",
    }
    for step in pl.DataFrame(rows, schema).iter_slices(step_size):
        result = gap_detection.detect_gaps(step, state, rules)
        state = result.streams
        size = pl.coalesce("ambiguous_count", pl.col("high") - pl.col("low"), 1)
        for stream, dated, role, change in result.entries.select(
            "stream", "dated", "role", size * pl.col("sign")
        ).rows():
            counts[stream, dated // (60 * 10**6) * 60, role_names[role]] += change
    return {key: min(count, 1) if key[2] == "ambiguous" else count for key, count in counts.items() if count}


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("modulus", "first"), [(None, None), (None, 1), (8, None), (32, 0), (64, None), (600, None)])
def test_gap_detection_matches_model_on_many_streams(modulus, first, seed=0):
    """Reaches the rare rules, which the few streams of a whole replay seldom do."""
    rng, events = random.Random(seed), []
    for index in range(300):
        events += rng.choice([generate_erratic_counter, generate_steady_counter])(rng, {"stream": index}, modulus)
    events = [
        event | {"n": record_index}
        for record_index, event in enumerate(sorted(events, key=lambda event: event["observed"]))
    ]
    rules = SequenceRules(id="c", kind="sequence", window="1m", allowed_lateness="1m", modulus=modulus, first=first)
    expected = count_in_model(events, SequenceModel(0, 60, first=first, modulus=modulus))
    for step_size in (len(events), 1_000):
        assert count_in_engine(events, rules, step_size) == expected
