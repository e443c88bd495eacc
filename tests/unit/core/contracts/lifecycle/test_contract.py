"""The `lifecycle` contract, with one test for each rule."""

from dataclasses import replace

import pytest

from coverage_engine import Selection, UsageError, load_policy
from coverage_engine.core.assessor import Assessor
from coverage_engine.timestamps import SECOND, from_datetime
from tests.helpers.workspace import ORIGIN, format_time_offset, make_event

RULES = 'kind = "lifecycle"\nstarts = "Ordered"\nwindow = "1m"\nallowed_lateness = "30s"\n'
ORDER_RULES = RULES + 'within = "2m"\noutcomes = { settled = "Paid", cancelled = "Cancelled" }\n'
MATCH_RULES = ORDER_RULES + 'match = { value = "amount" }\n'
RETRACTION_INPUT = '[input]\nretracted_by = "Retracted"'


def make_order_event(type_, subject, occurred, observed=None, **fields):
    """Return an event with the id "TYPE-SUBJECT-OCCURRED". `occurred` and `observed` are in seconds."""
    return make_event(f"{type_}-{subject}-{occurred}", subject, occurred, observed, type=type_, **fields)


def list_finding_subjects(workspace):
    """Return (kind, known_at, subject) for each record of each finding."""
    findings = workspace.get_finding_fields("kind", "known_at", "records")
    return [(kind, time, record["subject"]) for kind, time, records in findings for record in records]


def test_partial_ends_complete_run_when_sum_matches(workspace):
    payments = [make_order_event("Paid", "a", 10, amount=60.00), make_order_event("Paid", "a", 70, amount=40.00)]
    workspace.write_policy(MATCH_RULES).run_replay(
        [make_order_event("Ordered", "a", 5, amount=100.00), *payments], final=True
    )
    assert workspace.get_assessment_fields("known_at", "status", "verdict", "outcomes") == [
        (format_time_offset(60), "preliminary", "incomplete", {"settled": 0, "cancelled": 0, "mismatched": 0}),
        (format_time_offset(70), "corrected", "complete", {"settled": 1, "cancelled": 0, "mismatched": 0}),
        (format_time_offset(155), "stable", "complete", {"settled": 1, "cancelled": 0, "mismatched": 0}),
    ]
    assert workspace.get_finding_fields("kind") == []


def test_run_with_insufficient_sum_is_missing_then_overdue(workspace):
    records = [make_order_event("Ordered", "a", 5, amount=100.00), make_order_event("Paid", "a", 10, amount=60.00)]
    workspace.write_policy(MATCH_RULES).run_replay(records, until=format_time_offset(124))
    assert [(row["subject"], row["deadline"]) for row in workspace.query_ledger("missing")] == [
        ("a", format_time_offset(125))
    ]
    assert workspace.get_finding_fields("kind") == []
    workspace.run_replay(records, until=format_time_offset(125))
    assert workspace.get_finding_fields("kind", "known_at", "message") == [
        (
            "overdue",
            format_time_offset(125),
            f'"a" was due at {format_time_offset(125)}, and has no outcome: its ends add up to 60 of 100.',
        )
    ]


def test_end_before_start_is_buffered_and_matched(workspace):
    records = [
        make_order_event("Paid", "a", 10, amount="100.00"),
        make_order_event("Ordered", "a", 5, observed=20, amount=100),
    ]
    workspace.write_policy(MATCH_RULES).run_replay(records, until=format_time_offset(15))
    assert [row["effect"] for row in workspace.query_ledger("explain", "a")] == ["waiting"]
    workspace.run_replay(records, final=True)
    assert workspace.get_assessment_fields("verdict", "observed_by_deadline", "events", current=True) == [
        ("complete", 1, 2)
    ]
    assert [row["effect"] for row in workspace.query_ledger("explain", "a")] == ["counted", "counted"]
    assert workspace.get_finding_fields("kind") == []


def test_timed_out_end_is_reported_and_still_matched(workspace):
    workspace.write_policy(ORDER_RULES).run_replay(
        [make_order_event("Paid", "a", 10), make_order_event("Ordered", "a", 5, observed=50)], final=True
    )
    assert list_finding_subjects(workspace) == [("unmatched", format_time_offset(40), "a")]
    assert workspace.get_assessment_fields("verdict", current=True) == [("complete",)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("value", "parts", "tolerance", "outcome"),
    [
        (0.3, [0.1, 0.2], 0, "settled"),
        ("99999999999999999.99", ["99999999999999999.98"], 0, None),
        (100, [99.99], 0.01, "settled"),
        (100, [100.01], 0.01, "settled"),
        (100, [99.98], 0.01, None),
        (100, [100.02], 0.01, "mismatched"),
        (100, [120, -20], 0, "settled"),
        (-50, [-20], 0, None),
        (-50, [-60], 0, "mismatched"),
        (0, [], 0, None),
    ],
)
def test_amounts_are_summed_as_exact_decimals(workspace, value, parts, tolerance, outcome):
    workspace.write_policy(ORDER_RULES + f'match = {{ value = "amount", tolerance = {tolerance} }}')
    payments = [make_order_event("Paid", "a", 1 + index, amount=part) for index, part in enumerate(parts)]
    workspace.run_replay([make_order_event("Ordered", "a", 0, amount=value), *payments])
    (open_scope,) = workspace.query_ledger("open_scopes")
    assert [name for name, count in open_scope["outcomes"].items() if count] == ([outcome] if outcome else [])


def test_end_without_value_ends_run_unless_outcome_requires_value(workspace):
    orders = [make_order_event("Ordered", subject, 0, amount=10) for subject in "ab"]
    ends = [
        make_order_event("Cancelled", "a", 1),
        make_order_event("Paid", "a", 2, amount=4),
        make_order_event("Paid", "b", 3),
    ]
    invalid_records = [make_order_event("Paid", "b", 4, amount="9,50"), make_order_event("Ordered", "c", 5)]
    workspace.write_policy(MATCH_RULES).run_replay([*orders, *ends, *invalid_records], until=format_time_offset(60))
    assert workspace.get_assessment_fields("expected", "outcomes") == [
        (2, {"settled": 0, "cancelled": 1, "mismatched": 0})
    ]
    assert [row["reason"] for row in workspace.query_ledger("refused")] == [
        'it has no value for `match` to add up, which the outcome "settled" needs (contract c)',
        'end_value (amount) "9,50" is no number of at most 18 digits, with a point before any decimals',
        "it has no value (amount) (contract c)",
    ]


def test_scope_deadline_is_latest_subject_deadline(workspace):
    workspace.write_policy(RULES + 'deadline = "due"\nwatermark_delay = "5s"\noutcomes = { settled = "Paid" }')
    orders = [
        make_order_event("Ordered", "a", 0, due=format_time_offset(20)),
        make_order_event("Ordered", "b", 10, due=format_time_offset(500)),
    ]
    workspace.run_replay(
        [
            *orders,
            make_order_event("Ordered", "c", 20, observed=300, due=format_time_offset(900)),
            make_order_event("Paid", "c", 950),
        ],
        final=True,
    )
    assert list_finding_subjects(workspace)[:3] == [
        ("overdue", format_time_offset(25), "a"),
        ("overdue", format_time_offset(505), "b"),
        ("overdue", format_time_offset(905), "c"),
    ]
    assert workspace.get_assessment_fields("known_at", "status", "deadline", "expected") == [
        (format_time_offset(65), "preliminary", format_time_offset(500), 2),
        (format_time_offset(300), "corrected", format_time_offset(900), 3),
        (format_time_offset(935), "stable", format_time_offset(900), 3),
        (format_time_offset(950), "corrected", format_time_offset(900), 3),
    ]


def test_overdue_timer_of_start_after_stable_survives_restart(workspace):
    workspace.write_policy(RULES + 'deadline = "due"\noutcomes = { settled = "Paid" }')
    records = [
        make_order_event("Ordered", "a", 0, due=format_time_offset(9)),
        make_order_event("Paid", "a", 1),
        make_order_event("Ordered", "b", 2, 200, due=format_time_offset(900)),
    ]
    for until in (300, 600, 1_000):
        workspace.run_replay(records, until=format_time_offset(until))
    assert list_finding_subjects(workspace) == [
        ("after_stable", format_time_offset(200), "b"),
        ("overdue", format_time_offset(900), "b"),
    ]


def test_redispatch_keeps_cohort_and_deadline(workspace):
    workspace.write_policy(ORDER_RULES).run_replay(
        [make_order_event("Ordered", "a", time) for time in (5, 70, 130)], final=True
    )
    assert workspace.get_assessment_fields("window_start", "status", "expected", "redispatches") == [
        (format_time_offset(0), "preliminary", 1, 0),
        (format_time_offset(0), "stable", 1, 2),
    ]
    assert list_finding_subjects(workspace) == [("overdue", format_time_offset(125), "a")]


def test_retraction_removes_end_and_start(workspace):
    records = [
        make_order_event("Ordered", "a", 0),
        make_order_event("Paid", "a", 1),
        make_order_event("Ordered", "b", 2),
        make_order_event("Paid", "b", 3),
    ]
    records += [
        make_order_event("Retracted", None, 80, retracts="Ordered-b-2"),
        make_order_event("Retracted", None, 130, retracts="Paid-a-1"),
    ]
    workspace.write_policy(ORDER_RULES, RETRACTION_INPUT).run_replay(records, until=format_time_offset(140))
    assert workspace.get_assessment_fields("expected", "observed", "unexpected", "retracted") == [
        (2, 2, 0, 0),
        (1, 1, 1, 1),
        (1, 0, 1, 2),
    ]
    assert list_finding_subjects(workspace) == [("overdue", format_time_offset(130), "a")]


def test_scopes_are_keyed_by_tenant_and_start_group(workspace):
    workspace.write_policy(ORDER_RULES + 'group_by = "queue"')
    orders = [
        make_order_event("Ordered", "a", time, tenant=tenant, queue="q")
        for time, tenant in enumerate(["north", "south"])
    ]
    workspace.run_replay(
        [*orders, make_order_event("Paid", "a", 3, tenant="south")], until=format_time_offset(60), workers=3
    )
    assert workspace.get_assessment_fields("tenant", "group", "verdict") == [
        ("north", "q", "incomplete"),
        ("south", "q", "complete"),
    ]


def test_one_row_maps_to_start_and_end_through_two_inputs(workspace):
    inputs = "".join(
        f'[inputs.{name}]\nfiles = "runs.csv"\nwhere = "{name} IS NOT NULL"\n'
        f'fields = {{ occurred_at = "{name}", type = {{ sql = "\'{name}\'" }} }}\n'
        for name in ("Ordered", "Paid")
    )
    workspace.write_policy(ORDER_RULES, inputs).write_file(
        "runs.csv",
        f"subject,Ordered,Paid\nx,{format_time_offset(1)},{format_time_offset(2)}\ny,{format_time_offset(3)},\n",
    )
    workspace.run_replay(final=True)
    assert [row["subject"] for row in workspace.query_ledger("missing")] == ["y"]


def test_match_value_accepts_sql_expression(workspace):
    amount = "CASE WHEN type <> 'Cancelled' THEN cents::DECIMAL(18) * 0.01 END"
    workspace.write_policy(ORDER_RULES + f'match = {{ value = {{ sql = "{amount}" }} }}')
    records = [make_order_event("Ordered", subject, 0, cents=115) for subject in "ab"]
    records += [
        make_order_event("Paid", "a", 1, cents=57),
        make_order_event("Paid", "a", 2, cents=58),
        make_order_event("Cancelled", "b", 3, cents=999),
    ]
    workspace.run_replay(records, until=format_time_offset(60))
    assert workspace.get_assessment_fields("outcomes") == [({"settled": 1, "cancelled": 1, "mismatched": 0},)]


def test_source_gap_before_deadline_suppresses_missing_and_overdue(workspace, monkeypatch):
    process_step = Assessor.process_step
    source_gaps = [(from_datetime(ORIGIN) + 70 * SECOND, from_datetime(ORIGIN) + 80 * SECOND)]
    monkeypatch.setattr(
        Assessor,
        "process_step",
        lambda self, step, records: process_step(self, replace(step, gaps=source_gaps), records),
    )
    workspace.write_policy(ORDER_RULES).run_replay(
        [make_order_event("Ordered", "a", 5), make_order_event("Ordered", "b", 125)], final=True
    )
    assert workspace.get_assessment_fields("window_start", "verdict", current=True) == [
        (format_time_offset(0), "unknown"),
        (format_time_offset(120), "incomplete"),
    ]
    assert list_finding_subjects(workspace) == [("overdue", format_time_offset(245), "b")]


def test_prune_keeps_evidence_of_buffered_end(workspace):
    records = [
        make_order_event("Paid", "a", 1),
        make_order_event("Ordered", "b", 2),
        make_order_event("Paid", "b", 3),
        make_order_event("Ordered", "c", 900),
    ]
    workspace.write_policy(ORDER_RULES, settings='identity_horizon = "1m"').run_replay(records, step_bytes=100)
    assert workspace.run_cli("prune", "--before", format_time_offset(800), "--yes").returncode == 0
    workspace.run_replay([make_order_event("Ordered", "a", 910)])
    assert [(row["type"], row["effect"]) for row in workspace.query_ledger("explain", "a")] == [
        ("Paid", "counted"),
        ("Ordered", "counted"),
    ]


def test_stable_subjects_are_evicted_and_not_reloaded_on_restart(workspace, monkeypatch):
    cached_row_counts, process_step = [], Assessor.process_step

    def record_cached_rows(assessor, step, records):
        output = process_step(assessor, step, records)
        cached_row_counts.append(assessor.cached_row_count)
        return output

    monkeypatch.setattr(Assessor, "process_step", record_cached_rows)
    orders = [
        make_order_event(type_, f"s{index}", index + delay)
        for index in range(200)
        for type_, delay in (("Ordered", 0), ("Paid", 50))
    ]
    del orders[1]
    irrelevant_events = [make_order_event("Other", "x", time) for time in range(300, 2_000, 4)]
    workspace.write_policy(ORDER_RULES).run_replay(
        [*orders, *irrelevant_events], until=format_time_offset(1_200), step_bytes=4_000
    )
    assert max(cached_row_counts) > 200
    assert cached_row_counts[-1] == 0
    cached_row_counts.clear()
    workspace.run_replay([*orders, *irrelevant_events], step_bytes=4_000)
    assert set(cached_row_counts) == {0}
    workspace.run_replay([make_order_event("Paid", "s0", 2_100)])
    assert workspace.get_assessment_fields("status", "verdict", selection=Selection(window=format_time_offset(0)))[
        -2:
    ] == [("stable", "incomplete"), ("corrected", "complete")]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (RULES + 'outcomes = { a = "A" }', "needs `within`"),
        (RULES + 'within = "1m"', "outcomes: is required"),
        (RULES + 'within = "1m"\noutcomes = { a = "Ordered" }', '"Ordered" stands in more than one'),
        (ORDER_RULES + 'types = "Ordered"', '`types` leaves out "Cancelled"'),
        (ORDER_RULES + 'expected = "x.csv"', "takes no `expected`"),
        (ORDER_RULES + 'match = { value = "v", tolerance = -1 }', "tolerance: -1 should be an amount"),
        (ORDER_RULES + 'match = { value = "v", tolerance = nan }', "tolerance: nan should be an amount"),
        (MATCH_RULES.replace("cancelled", "mismatched"), '"mismatched" is an outcome of its own'),
    ],
)
def test_invalid_lifecycle_policy_is_rejected(workspace, rules, message):
    with pytest.raises(UsageError, match=message):
        load_policy(workspace.write_policy(rules).policy)
