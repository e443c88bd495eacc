"""An amendment of a roster applies from the time at which it is made. Only validity ranges change past windows."""

import math
import random
import tempfile
from contextlib import closing

import pytest
from hypothesis import given

from coverage_engine import Selection, load_policy, reassess
from coverage_engine.core.contracts import build_contracts
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.ledger.state_backend import LedgerStateBackend
from coverage_engine.sources import population_watcher
from coverage_engine.timestamps import SECOND
from tests.helpers.audit import edit_policy, get_verification_errors
from tests.helpers.model_comparison import SEEDS, with_fewer_examples
from tests.helpers.workspace import Workspace, format_time_offset, make_event, parse_time_offset
from tests.reference_model.roster_amendments import AmendedRosterModel

COMMON_RULES = 'expected = "roster.csv"\nwindow = "1m"\nallowed_lateness = "0s"\n'
CADENCE_RULES = COMMON_RULES + 'kind = "cadence"\nevery = "20s"\n'
RECURRING_RULES = COMMON_RULES + 'kind = "population"\n'
parametrize_rules = pytest.mark.parametrize("rules", [CADENCE_RULES, RECURRING_RULES], ids=["cadence", "recurring"])


def replay_roster(workspace, until, *lines, events=None, **options):
    """Replay up to the second `until` under a roster of these `lines`. The subject "a" sends throughout."""
    workspace.write_file("roster.csv", list(lines))
    events = [make_event(f"a{time}", "a", time) for time in range(1, 600, 20)] if events is None else events
    workspace.run_replay(events, start=format_time_offset(0), until=format_time_offset(until), **options)


def list_missing_windows(workspace, subject, **selection):
    """Return the start, in seconds, of each window of `selection` in which `subject` is missing."""
    rows = workspace.query_ledger("missing", Selection(**selection))
    return [parse_time_offset(row["window_start"]) for row in rows if row["subject"] == subject]


@pytest.mark.long
@parametrize_rules
def test_added_and_deleted_rows_do_not_change_past_windows(workspace_per_database, rules):
    workspace = workspace_per_database.write_policy(rules)
    replay_roster(workspace, 120, "subject", "a", "deleted")
    published = workspace.get_assessment_fields("id", "expected", "observed")
    replay_roster(workspace, 180, "subject", "a", "added")
    replay_roster(workspace, 240, "subject", "a", "added", workers=3)
    assert workspace.get_assessment_fields("id", "expected", "observed")[: len(published)] == published
    assert {status for (status,) in workspace.get_assessment_fields("status")} == {"stable"}, "nothing is corrected"
    assert list_missing_windows(workspace, "deleted") == [0, 60]
    assert list_missing_windows(workspace, "added") == [120, 180]
    assert get_verification_errors(workspace) == []

    reassessed = reassess(load_policy(edit_policy(workspace, {"version = 1": "version = 2"}).policy), workspace.ledger)
    assert reassessed.new_populations == []
    assert list_missing_windows(workspace, "deleted", version=2) == [0, 60]
    assert list_missing_windows(workspace, "added", version=2) == [120, 180]


@pytest.mark.long(except_cases=[0])
@parametrize_rules
def test_valid_from_and_valid_to_change_past_windows(workspace, rules):
    replay_roster(workspace.write_policy(rules), 180, "subject", "a", "b")
    replay_roster(
        workspace,
        240,
        "subject,valid_from,valid_to",
        "a,,",
        f"b,,{format_time_offset(60)}",
        f"c,{format_time_offset(60)},",
    )
    assert list_missing_windows(workspace, "b") == [0]
    assert list_missing_windows(workspace, "c") == [60, 120, 180]


@pytest.mark.long(except_cases=[0])
@parametrize_rules
def test_relisted_subject_is_not_expected_while_deleted(workspace, rules):
    replay_roster(workspace.write_policy(rules), 60, "subject", "a", "b")
    replay_roster(workspace, 180, "subject", "a")
    replay_roster(workspace, 240, "subject", "a", "b")
    assert list_missing_windows(workspace, "b") == [0, 180]


@pytest.mark.long(except_cases=[0])
@parametrize_rules
def test_deleting_one_validity_range_keeps_its_past_windows(workspace, rules):
    header, later_row = "subject,valid_from,valid_to", f"b,{format_time_offset(120)},"
    replay_roster(workspace.write_policy(rules), 180, header, "a,,", f"b,,{format_time_offset(60)}", later_row)
    replay_roster(workspace, 240, header, "a,,", later_row)
    assert list_missing_windows(workspace, "b") == [0, 120, 180]


@pytest.mark.long(except_cases=[0])
@parametrize_rules
def test_amendment_stores_no_entries_for_past_windows(workspace, rules):
    replay_roster(workspace.write_policy(rules), 600, "subject", "a", *(f"deleted-{number}" for number in range(20)))
    replay_roster(workspace, 630, "subject", "a", *(f"added-{number}" for number in range(20)))
    with closing(connect_to_ledger(workspace.ledger)) as database:
        backend = LedgerStateBackend(database, 1)
        (entries,) = backend.read_derived_entries("c", backend.list_steps_by_key("c", None)[-1:])
    assert entries["window"].n_unique() == 1


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("every", "expected_counts"), [("10s", [3, 3, 6]), ("1m", [3, 2, 1])], ids=["shorter", "longer"]
)
def test_changed_every_applies_from_next_window(workspace, every, expected_counts):
    replay_roster(workspace.write_policy(CADENCE_RULES), 100, "subject", "a", "b")
    replay_roster(workspace, 180, "subject,every", "a,", f"b,{every}")
    assert [
        count for group, count in workspace.get_assessment_fields("group", "expected") if group == "b"
    ] == expected_counts


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("step_bytes", [300, 10**8])
def test_changed_every_causes_no_gap_within_jitter(workspace, step_bytes):
    times = [1, 18, 41, 59, 82, 99, 121, 148, 181, 209, 239, 271]
    events = [make_event(f"e{time}", "a", time) for time in times]
    workspace.write_policy(CADENCE_RULES + 'jitter = "3s"')
    replay_roster(workspace, 110, "subject", "a", events=events)
    replay_roster(workspace, 303, "subject,every", "a,30s", events=events, step_bytes=step_bytes)
    assert workspace.get_assessment_fields("expected", "observed", current=True) == [
        (3, 3),
        (3, 3),
        (2, 2),
        (2, 2),
        (2, 2),
    ]


def test_live_amendment_is_stamped_with_wall_clock(workspace, monkeypatch):
    workspace.write_policy(CADENCE_RULES).write_file("roster.csv", ["subject", "a"])
    monkeypatch.setattr(population_watcher, "_DEBOUNCE_SECONDS", 0)
    monkeypatch.setattr(population_watcher, "get_wall_clock", lambda: 500 * SECOND)
    watcher = population_watcher.PopulationWatcher(build_contracts(load_policy(workspace.policy)), None)
    workspace.write_file("roster.csv", ["subject", "added"])
    watcher.reload_changed_files()
    watcher.reload_changed_files()  # a file is read once it has stopped changing
    assert watcher.take_amendments()["c"].select("subject", "added_at", "deleted_at").rows() == [
        ("a", None, 500 * SECOND),
        ("added", 500 * SECOND, None),
    ]


def generate_version(rng, previous):
    """Return the roster version after `previous`. Each subject is kept, deleted, or has one value changed."""
    version = {"kept": (None, None, None)}
    choices = ([None, None, 25, 120, 245], [None, None, 275, 305, 425], [None, 10, 30, 60])
    for subject in "bcdefg":
        row, changed_index = list(previous.get(subject, (None, None, None))), rng.randrange(5)
        if changed_index < len(row):
            row[changed_index] = rng.choice(choices[changed_index])
        if rng.random() < 0.7:
            version[subject] = tuple(row)
    return version


def format_version(version):
    """Return the CSV lines of `version`, which maps each subject to (valid_from, valid_to, every) in seconds."""
    lines = ["subject,valid_from,valid_to,every"]
    for subject, (valid_from, valid_to, every) in version.items():
        bounds = ["" if time is None else format_time_offset(time) for time in (valid_from, valid_to)]
        lines.append(",".join([subject, *bounds, f"{every}s" if every else ""]))
    return lines


@pytest.mark.long
@parametrize_rules
@with_fewer_examples
@given(seed=SEEDS)
def test_amendments_match_reference_model(rules, seed):
    rng = random.Random(seed)
    roster, version, clock = AmendedRosterModel(default_every=20, window=60), {}, -math.inf
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory).write_policy(rules)
        for until in [*sorted(rng.sample(range(130, 480, 10), 4)), 480]:
            version = generate_version(rng, version)
            roster.apply_version(clock, version)
            replay_roster(workspace, until, *format_version(version), events=[], workers=rng.choice([1, 3]))
            clock = until
        missing_rows = workspace.query_ledger("missing")
    scopes = [(subject, window) for subject in [*"bcdefg", "kept"] for window in range(0, 480, 60)]
    if rules == RECURRING_RULES:
        expected = [(subject, window) for subject, window in scopes if roster.is_expected(subject, window, window + 60)]
        assert sorted((row["subject"], parse_time_offset(row["window_start"])) for row in missing_rows) == expected
        return
    slots = []
    for row in missing_rows:
        start, end = int(parse_time_offset(row["gap_start"])), int(parse_time_offset(row["gap_end"]))
        every = (end - start) // row["slots"]
        slots += [(row["subject"], slot, slot + every) for slot in range(start, end, every)]
    assert sorted(slots) == [
        (subject, *slot) for subject, window in scopes for slot in roster.list_expected_slots(subject, window)
    ]
