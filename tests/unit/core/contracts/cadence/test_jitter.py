"""The slot assignment of a `cadence` contract with `jitter`."""

import math
import random
import tempfile

import pytest
from hypothesis import given

from coverage_engine import UsageError
from tests.helpers.model_comparison import (
    SEEDS,
    SPAN_SECONDS,
    compare_with_model,
    format_roster_lines,
    with_fewer_examples,
)
from tests.helpers.workspace import Workspace, format_time_offset, make_event, parse_time_offset
from tests.reference_model.jitter import JitterCadenceModel

RULES = 'kind = "cadence"\nwindow = "3m"\nevery = "1m"\nallowed_lateness = "5m"\njitter = "5s"\n'
ROSTER_RULES = RULES + 'expected = "roster.csv"\n'


def make_readings(*times, subject="a"):
    """Return a reading for each of `times`: its `occurred_at` in seconds, or that and its `observed_at`."""
    pairs = [time if isinstance(time, tuple) else (time, time) for time in times]
    return [make_event(f"{subject}-{index}", subject, *pair) for index, pair in enumerate(pairs)]


def list_gaps(workspace):
    """Return the start, in seconds, and the slot count of each run of missing slots."""
    return [(parse_time_offset(row["gap_start"]), row["slots"]) for row in workspace.query_ledger("missing")]


def test_jitter_removes_false_gaps_at_slot_boundaries(workspace):
    readings = make_readings(1, 58, 122, 179, 241, 298)
    workspace.write_policy(RULES.replace('jitter = "5s"', "")).run_replay(readings, final=True)
    assert list_gaps(workspace) == [(60, 1), (180, 1)]
    workspace.write_policy(RULES, version=2).run_replay(readings, final=True)
    assert list_gaps(workspace) == []


def test_reading_shifted_across_window_boundary_fills_one_slot(workspace):
    workspace.write_policy(RULES).run_replay(make_readings(1, 58, 179, 241, 298), final=True)
    assert workspace.get_assessment_fields("window_start", "observed", "expected", "events", current=True) == [
        (format_time_offset(0), 2, 3, 2),
        (format_time_offset(180), 3, 3, 3),
    ]
    assert list_gaps(workspace) == [(120, 1)]


def test_deadline_is_extended_by_jitter(workspace):
    workspace.write_policy(RULES).run_replay(make_readings(54, 118, 183), until=format_time_offset(200))
    assert workspace.get_assessment_fields("deadline", "known_at", "verdict", "observed") == [
        (format_time_offset(185), format_time_offset(185), "complete", 3)
    ]


def test_retry_with_new_id_does_not_fill_missing_slot(workspace):
    workspace.write_policy(RULES).run_replay(make_readings(0, 58, 61, 180, 240, 300), final=True)
    assert list_gaps(workspace) == [(120, 1)]


def test_slow_sender_has_missing_slot(workspace):
    workspace.write_policy(RULES).run_replay(make_readings(*range(30, 720, 66)), final=True)
    assert list_gaps(workspace) == [(360, 1)]


def test_late_reading_is_assigned_to_empty_slot(workspace):
    workspace.write_policy(RULES).run_replay(make_readings(2, (53, 200), 117, 178, 240, 299), final=True)
    assert workspace.get_assessment_fields("window_start", "status", "missing")[:3] == [
        (format_time_offset(0), "preliminary", 1),
        (format_time_offset(0), "corrected", 0),
        (format_time_offset(180), "preliminary", 0),
    ]


def test_ambiguous_first_slot_is_optional(workspace):
    workspace.write_policy(ROSTER_RULES).write_file("roster.csv", "subject\nedge\nmid\n")
    workspace.run_replay(make_readings(57, 118, subject="edge") + make_readings(90, 150, subject="mid"), final=True)
    assert workspace.get_assessment_fields("group", "observed", "expected", current=True) == [
        ("edge", 2, 2),
        ("mid", 2, 3),
    ]


def test_daily_slot_assignment_is_stable_across_dst_transition(workspace):
    rules = 'kind = "cadence"\nwindow = "1w"\nevery = "1d"\njitter = "10m"\nallowed_lateness = "1h"'
    times = ["23T00:02", "23T23:57", "25T00:04", "25T23:55", "27T00:01", "27T23:58", "29T00:03", "29T23:56"]
    readings = [{"subject": "a", "occurredAt": f"2026-03-{time}"} for time in times]
    workspace.write_policy(rules, '[input]\ntimezone = "Europe/Stockholm"').run_replay(readings, final=True)
    assert workspace.get_assessment_fields("window_start", "observed", "expected", current=True) == [
        ("2026-03-22T23:00:00Z", 7, 7),
        ("2026-03-29T22:00:00Z", 1, 1),
    ]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (RULES.replace("5s", "30s"), "less than half of `every`"),
        (RULES.replace('every = "1m"', ""), "`jitter` needs an `every`"),
        (ROSTER_RULES, "not more than twice the contract's `jitter`"),
    ],
)
def test_invalid_jitter_is_rejected(workspace, rules, message):
    workspace.write_policy(rules).write_file("roster.csv", "subject,every\na,10s\n")
    with pytest.raises(UsageError, match=message):
        workspace.run_replay(make_readings(0))


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("jitter", "max_delay"), [(1, 0), (5, 200), (14, 200), (29, 0)])
def test_senders_within_jitter_have_no_gap_at_any_phase(jitter, max_delay):
    rng = random.Random(jitter)
    readings, subjects = [], [f"s{index}" for index in range(360)]
    for index, name in enumerate(subjects):
        times = [index % 60 + 60 * slot + rng.choice([-1, 1, rng.uniform(-1, 1)]) * jitter for slot in range(18)]
        readings += make_readings(
            *((time, time + rng.choice([0, rng.uniform(0, max_delay)])) for time in times), subject=name
        )
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory).write_policy(
            ROSTER_RULES.replace("5s", f"{jitter}s") + f'watermark_delay = "{max_delay}s"'
        )
        workspace.write_file(
            "roster.csv",
            [
                "subject,valid_from,valid_to",
                *(f"{name},{format_time_offset(0)},{format_time_offset(1080)}" for name in subjects),
            ],
        )
        workspace.run_replay(readings, final=True, step_bytes=300_000)
        assessments = workspace.get_assessment_fields("missing", "observed", "events", "denominator")
    assert {missing for missing, *_, denominator in assessments if denominator == "declared"} == {0}
    assert all(observed <= events for _, observed, events, _ in assessments)


def generate_readings(rng, every):
    """Return readings about `every` seconds apart, with random phases, timing errors, losses and delays."""
    records = []
    for subject in "abc":
        phase, max_error = rng.choice([0, 0, -3, 4, -8, every / 2]), rng.choice([2, 5, 9])
        for slot_start in range(rng.randint(0, 3) * every, SPAN_SECONDS // 2, every):
            error = rng.randint(-max_error, max_error) if rng.random() < 0.9 else rng.randrange(every)
            occurred = slot_start + phase + error
            reading = {"type": "Reading", "subject": subject, "value": rng.choice([None, rng.random()])}
            timing = {"occurred": occurred, "observed": occurred + rng.choice([0, 0, 0, 0.5, 30, 70, 200, -20])}
            records += [reading | timing | {"id": f"e{len(records)}"}] * (rng.random() < 0.85)
    # The model has no timestamp outliers. This reading widens the observed range, so that no late record is one.
    last_reading = {"type": "Reading", "subject": "a", "value": None, "id": "last"}
    return [*records, last_reading | {"occurred": SPAN_SECONDS // 2, "observed": SPAN_SECONDS}]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("has_roster", [False, True])
@with_fewer_examples
@given(seed=SEEDS)
def test_jitter_assessments_match_reference_model(has_roster, seed):
    rng = random.Random(seed)
    (every, jitter), lateness = rng.choice([(20, 5), (30, 5), (30, 10)]), rng.choice([0, 30, 120])
    rules = f'kind = "cadence"\nwindow = "1m"\nevery = "{every}s"\njitter = "{jitter}s"\nvalues = "value"\n'
    roster = {
        subject: (rng.choice([-math.inf, 35, 60]), rng.choice([math.inf, 245, 180]), rng.choice([None, None, 60]))
        for subject in ["a", "b", "never"]
    }
    denominator = {"roster": roster} if has_roster else {"forget_after": 100}
    contract = JitterCadenceModel(jitter, lateness, rng.choice([0, 10]), 60, every, **denominator)
    rules += 'expected = "roster.csv"' if has_roster else 'forget_after = "100s"'
    lines = format_roster_lines(roster)
    compare_with_model(
        rng,
        generate_readings(rng, every),
        contract,
        rules,
        lambda workspace: workspace.write_file("roster.csv", lines),
        lateness=lateness,
    )
