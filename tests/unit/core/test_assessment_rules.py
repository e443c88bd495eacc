"""The assessment rules that the reference model omits, with one timeline each."""

import polars as pl
import pytest

from coverage_engine import Selection
from coverage_engine.columnar import sorted_runs
from coverage_engine.columnar.hash_grouping import HashGroups
from coverage_engine.core.assessor import Assessor
from tests.helpers.workspace import format_time_offset, make_event

READINGS = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
BATCHES = 'kind = "population"\ndeclared_by = "Declared"\nallowed_lateness = "1m"\n'


def test_deduplication_counts_collision_and_duplicates(workspace):
    events = [make_event("x", subject, 1, observed=n + 1, sourceRef=f"ref{n}") for n, subject in enumerate("abba")]
    workspace.write_policy(READINGS).run_replay(events, final=True)
    assert workspace.get_assessment_fields("group", "events", "duplicates", "collisions", current=True) == [
        ("a", 1, 1, 0),
        ("b", 0, 1, 1),
    ]
    ((group, (record,)),) = workspace.get_finding_fields("group", "records")
    assert group == "b"
    assert record["content"]["subject"] == "b"
    assert record["collides_with"]["content"]["subject"] == "a"


def test_identity_without_id_is_whole_record_except_observed_at(workspace):
    first = make_event(None, "a", 1, note="x")
    reordered = dict(reversed(first.items())) | {"observedAt": format_time_offset(5)}
    run = workspace.write_policy(READINGS).run_replay([first, reordered, first | {"note": "y"}])
    assert run.balance["accepted"] == 2
    assert run.balance["duplicates"] == 1


def test_compare_setting_limits_content_fields(workspace):
    workspace.write_policy(READINGS, '[input]\ncompare = ["subject", "data.n"]', 'identity_horizon = "1m"')
    workspace.run_replay(
        [make_event("x", "a", 1, data={"n": 1}), make_event("x", "a", 2, data={"n": 2})], until=format_time_offset(500)
    )
    assert workspace.get_finding_fields("kind") == [("collision",)]
    assert workspace.run_replay([make_event("x", "a", 900, data={"n": 1})]).balance["duplicates"] == 1


def test_duplicate_is_detected_after_cache_eviction(workspace, monkeypatch):
    monkeypatch.setattr(sorted_runs, "_SMALL_RUN_ROWS", 0)
    events = [make_event(f"e{n}", "a", 600 * n) for n in range(8)]
    workspace.write_policy(READINGS, settings='identity_horizon = "1m"')
    run = workspace.run_replay(
        [*events, events[0] | {"observedAt": format_time_offset(5_000)}, make_event("e1", "a", 5_001)], step_bytes=100
    )
    assert run.balance["accepted"] == 9
    assert run.balance["duplicates"] == 1
    assert run.balance["collisions"] == 0


@pytest.mark.long
def test_stable_scope_is_evicted_and_restored_for_late_event(workspace, monkeypatch):
    cache_sizes, process_step = [], Assessor.process_step

    def record_cache_size(assessor, step, records):
        cache_sizes.append(len(assessor.scope_cache))
        return process_step(assessor, step, records)

    monkeypatch.setattr(Assessor, "process_step", record_cache_size)
    events = [make_event(f"e{n}", "a", 20 * n) for n in range(300) if n != 1]
    workspace.write_policy(READINGS).run_replay(
        [*events, make_event("late", "a", 20, observed=6_000)], step_bytes=1_000
    )
    assert len(cache_sizes) > 20
    assert max(cache_sizes) < 200
    assert workspace.get_assessment_fields("status", "missing", selection=Selection(window=format_time_offset(0))) == [
        ("preliminary", 1),
        ("stable", 1),
        ("corrected", 0),
    ]


def test_more_subjects_than_declared_count_give_unknown_verdict(workspace):
    declared = make_event(
        "d", None, 0, type="Declared", batch="b", data={"deadline": format_time_offset(10), "count": 2}
    )
    events = [make_event(subject, subject, time, batch="b") for subject, time in (("x", 1), ("y", 20), ("z", 30))]
    workspace.write_policy(BATCHES + 'group_by = "batch"').run_replay([declared, *events])
    assert workspace.get_assessment_fields("verdict", "expected", "missing") == [
        ("incomplete", 2, 1),
        ("complete", 2, 0),
        ("unknown", None, None),
    ]
    assert workspace.get_finding_fields("kind", "known_at") == [("unexpected_subject", format_time_offset(30))]
    assert [(row["subject"], row["unnamed"]) for row in workspace.query_ledger("missing", Selection(revision=1))] == [
        (None, 1)
    ]


def test_unlisted_subject_is_reported_and_counted_by_later_declaration(workspace):
    declared = make_event("d", None, 100, type="Declared", deadline=format_time_offset(110), subjects=["x"])
    workspace.write_policy(BATCHES).run_replay([make_event("1", "x", 0), declared], final=True)
    assert workspace.get_finding_fields("kind", "known_at") == [("unexpected_subject", format_time_offset(60))]
    assert workspace.get_assessment_fields("group", "verdict", current=True) == [("d", "complete")]


def test_learned_subject_expires_after_forget_after(workspace):
    workspace.write_policy(READINGS + 'forget_after = "2m"').run_replay(
        [make_event("1", "a", 0)], until=format_time_offset(600)
    )
    assert workspace.get_assessment_fields("window_start", "expected", "denominator", current=True) == [
        (format_time_offset(0), 3, "learned"),
        (format_time_offset(60), 3, "learned"),
        (format_time_offset(120), 1, "learned"),
    ]
    assert workspace.get_finding_fields("kind", "known_at") == [("subject_forgotten", format_time_offset(121))]


def test_cadence_without_every_has_statistics_and_unknown_verdict(workspace):
    workspace.write_policy(READINGS.replace('every = "20s"', 'values = "v"')).run_replay(
        [make_event("1", "a", 0, v=3)], final=True
    )
    ((verdict, denominator, stats),) = workspace.get_assessment_fields("verdict", "denominator", "stats", current=True)
    assert verdict == "unknown"
    assert denominator == "none"
    assert stats["v"]["mean"] == 3


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("day", "slots"), [("2026-03-29", 92), ("2026-10-25", 100), ("2026-06-01", 96)])
def test_daily_window_slot_count_follows_daylight_saving_time(workspace, day, slots):
    rules = 'kind = "cadence"\nwindow = "1d"\nevery = "15m"\nallowed_lateness = "0s"'
    workspace.write_policy(rules, '[input]\ntimezone = "Europe/Stockholm"').run_replay(
        [{"subject": "a", "occurredAt": day}], until=f"{day} 23:59", final=True
    )
    assert workspace.get_assessment_fields("expected") == [(slots,)]


def test_target_does_not_change_verdict(workspace):
    workspace.write_policy(READINGS + "target = 0.6").run_replay(
        [make_event("1", "a", 0), make_event("2", "a", 20, observed=70)], until=format_time_offset(70)
    )
    assert workspace.get_assessment_fields("verdict", "meets_target") == [("incomplete", False), ("incomplete", True)]


def test_one_row_is_read_by_two_inputs(workspace):
    inputs = "".join(
        f'[inputs.{name}]\nfiles = "runs.csv"\nwhere = "{name} IS NOT NULL"\n'
        f'fields = {{ occurred_at = "{name}", type = {{ sql = "\'{name}\'" }} }}\n'
        for name in ("began", "ended")
    )
    rules = 'kind = "population"\nexpected = "due.csv"\nallowed_lateness = "0s"\n'
    rules += 'stages = { b = "began" }\noutcomes = { e = "ended" }'
    workspace.write_policy(rules, inputs).write_file(
        "due.csv", f"subject,deadline\nx,{format_time_offset(60)}\ny,{format_time_offset(60)}\n"
    )
    workspace.write_file(
        "runs.csv",
        f"id,subject,began,ended\n1,x,{format_time_offset(1)},{format_time_offset(2)}\n2,y,{format_time_offset(3)},\n",
    )
    assert workspace.run_replay(final=True).balance == {
        "accepted": 3,
        "duplicates": 0,
        "collisions": 0,
        "refused": 0,
        "irrelevant": 1,
    }
    assert workspace.get_assessment_fields("stages", "outcomes") == [({"b": 2}, {"e": 1})]


def test_hash_groups_separate_rows_whose_first_hashes_collide(monkeypatch):
    original_hash = pl.Series.hash
    monkeypatch.setattr(pl.Series, "hash", lambda column, seed: original_hash(column, seed) * (seed >= 2 << 8))
    groups = HashGroups(pl.Series(list("abacb")))
    assert groups.firsts[groups.numbers].tolist() == [0, 1, 0, 3, 1]


def test_declared_subjects_are_converted_to_strings(workspace):
    declared = make_event(
        "d", None, 0, type="Declared", deadline=format_time_offset(10), subjects=[7, "007", 'å"😀', "[x]", 10**30]
    )
    workspace.write_policy(BATCHES).run_replay([declared, make_event("1", "7", 1)], final=True)
    assert [row["subject"] for row in workspace.query_ledger("missing")] == ["007", str(10**30), "[x]", 'å"😀']
