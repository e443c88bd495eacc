"""A `sequence` distinguishes restarts, wraparounds and outages by their times, or reports them as ambiguous."""

import pytest

from coverage_engine import Replay, load_policy
from coverage_engine.core.contracts.sequence import gap_detection, state
from tests.helpers.sequence import SEQUENCE_RULES, list_missing_ranges, make_numbered_events
from tests.helpers.workspace import CASES, format_time_offset, make_event

HOURLY = 'kind = "sequence"\nwindow = "1h"\nallowed_lateness = "5m"\n'
EIGHT_BITS = HOURLY + "modulus = 256"
THREE_WEEKS_SECONDS = 3 * 7 * 86_400
AMBIGUOUS = ("unknown", "ambiguous sequence")


def make_counter_readings(first, count, start, interval=1):
    """Return `count` pairs of a consecutive 8-bit number and its time, from `first` at `start` seconds."""
    return [((first + index) % 256, start + index * interval) for index in range(count)]


def get_verdicts(workspace):
    """Return each scope's current verdict and the first cause in its `limited_by`."""
    assessments = workspace.get_assessment_fields("verdict", "limited_by", current=True)
    return [(verdict, limited_by and limited_by.split(",")[0]) for verdict, limited_by in assessments]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("name", "expected_counts", "expected_findings"),
    [
        ("sequence-empty-run", [("complete", 3, 3), ("complete", 0, 0), ("incomplete", 4, 3)], []),
        ("sequence-restart-8bit", [("complete", 212, 212)], [("sequence_reset",)]),
        ("sequence-long-outage", [("incomplete", 230, 80)], []),
    ],
)
def test_sequence_case_files_give_expected_counts_and_findings(workspace, name, expected_counts, expected_findings):
    Replay(load_policy(CASES / name / "policy.toml"), [], ledger=workspace.ledger, final=True).run()
    assert workspace.get_assessment_fields("verdict", "expected", "observed", current=True) == expected_counts
    assert workspace.get_finding_fields("kind") == expected_findings


def test_declaration_with_last_below_first_is_empty_run(workspace):
    declared = make_event("d", "a", 1, type="Export", data={"first": 5, "last": 4})
    workspace.write_policy(SEQUENCE_RULES + 'declared_by = "Export"').run_replay([declared], final=True)
    assert workspace.get_assessment_fields("verdict", "expected", "denominator", current=True) == [
        ("complete", 0, "declared")
    ]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("numbers", "modulus", "expected_missing", "expected_duplicates", "expected_findings"),
    [
        ([7, 8, 9, 0, 1], "", [], 0, [("sequence_reset",)]),
        ([7, 8, 9, 0, 2, 3], "", [(1, 1)], 0, [("sequence_reset",)]),
        ([7, 8, 9, 7, 10], "", [], 1, []),
        ([65534, 1], "modulus = 65536", [(65535, 65535), (0, 0)], 0, []),
        ([40000, 0, 1], "modulus = 65536", [], 0, [("sequence_reset",)]),
    ],
)
def test_documented_restart_examples_give_documented_results(
    workspace, numbers, modulus, expected_missing, expected_duplicates, expected_findings
):
    workspace.write_policy(SEQUENCE_RULES + modulus).run_replay(
        make_numbered_events(*((number, time) for time, number in enumerate(numbers))), final=True
    )
    assert list_missing_ranges(workspace) == expected_missing
    assert workspace.get_assessment_fields("duplicates", "limited_by", current=True) == [(expected_duplicates, None)]
    assert workspace.get_finding_fields("kind") == expected_findings


def test_restart_after_weeks_is_detected_despite_gap_after_first_number(workspace):
    workspace.write_policy(HOURLY).run_replay(
        make_numbered_events(*make_counter_readings(0, 20, 0), (0, THREE_WEEKS_SECONDS), (2, THREE_WEEKS_SECONDS + 2)),
        final=True,
    )
    assert workspace.get_assessment_fields("expected", "observed", current=True) == [(20, 20), (3, 2)]
    assert workspace.get_finding_fields("kind") == [("sequence_reset",)]


@pytest.mark.long(except_cases=[0, 5, 7])
@pytest.mark.parametrize(
    ("rules", "later", "expected_text"),
    [
        (HOURLY, [(0, THREE_WEEKS_SECONDS)], "Either it is a resend, or the counter restarted."),
        (
            HOURLY,
            [(0, THREE_WEEKS_SECONDS), (15, THREE_WEEKS_SECONDS + 15)],
            "Either it is a resend, or the counter restarted.",
        ),
        (
            HOURLY,
            [(0, THREE_WEEKS_SECONDS), (25, THREE_WEEKS_SECONDS + 25), (26, THREE_WEEKS_SECONDS + 26)],
            "Either it is a resend",
        ),
        (HOURLY, [(0, THREE_WEEKS_SECONDS), (20, THREE_WEEKS_SECONDS + 20)], "Either it is a resend"),
        (
            EIGHT_BITS,
            make_counter_readings(190, 3, THREE_WEEKS_SECONDS + 99),
            "Either the counter restarted, or the numbers between were lost",
        ),
        (
            EIGHT_BITS,
            make_counter_readings(0, 3, THREE_WEEKS_SECONDS + 99),
            "Either the counter restarted, or the numbers between were lost",
        ),
        (
            EIGHT_BITS,
            make_counter_readings(30, 3, THREE_WEEKS_SECONDS + 99),
            "Either the sender paused, or whole cycles",
        ),
        (EIGHT_BITS, make_counter_readings(20, 3, 20 + 15 * 256), "Either the sender paused, or whole cycles"),
    ],
)
def test_ambiguous_number_gives_unknown_verdict_and_finding(workspace, rules, later, expected_text):
    workspace.write_policy(rules).run_replay(make_numbered_events(*make_counter_readings(0, 20, 0), *later), final=True)
    assert get_verdicts(workspace) == [("complete", None), AMBIGUOUS]
    assert workspace.query_ledger("missing") == []
    ((kind, message, records),) = workspace.get_finding_fields("kind", "message", "records")
    assert kind == "sequence_ambiguous"
    assert message.startswith(f'The number {later[0][0]} of "a" came after 19. {expected_text}')
    assert records[0]["id"] == "a{}20"


def test_pause_of_wrapping_counter_is_not_a_gap(workspace):
    workspace.write_policy(EIGHT_BITS).run_replay(
        make_numbered_events(*make_counter_readings(0, 20, 0), *make_counter_readings(20, 3, 1_000)), final=True
    )
    assert get_verdicts(workspace) == [("complete", None)]


def test_wraparound_of_bursty_sender_is_ambiguous(workspace):
    bursts = [pair for burst in range(4) for pair in make_counter_readings(200 + 5 * burst, 5, 60 * burst, interval=0)]
    workspace.write_policy(EIGHT_BITS).run_replay(make_numbered_events(*bursts, (0, 181), (1, 182)), final=True)
    assert get_verdicts(workspace) == [AMBIGUOUS]


def test_resends_mistaken_for_restart_give_ambiguity_instead_of_gap(workspace):
    workspace.write_policy(HOURLY).run_replay(
        make_numbered_events(*make_counter_readings(0, 100, 0), (50, 100), (51, 101), (100, 102)), final=True
    )
    assert get_verdicts(workspace) == [AMBIGUOUS]
    assert "the last restart was a resend" in workspace.get_finding_fields("message")[-1][0]


def test_late_numbers_resolve_ambiguous_gap(workspace):
    late = [(number, time, 3_700) for number, time in make_counter_readings(240, 16, 20)]
    workspace.write_policy(EIGHT_BITS).run_replay(
        make_numbered_events(*make_counter_readings(220, 20, 0), *make_counter_readings(0, 2, 36), *late), final=True
    )
    assert workspace.get_assessment_fields("status", "verdict", "expected") == [
        ("preliminary", "unknown", None),
        ("corrected", "complete", 38),
        ("stable", "complete", 38),
    ]
    assert workspace.get_finding_fields("kind", "known_at") == [("sequence_ambiguous", format_time_offset(3_600))]


def test_number_late_by_over_one_cycle_fills_its_gap(workspace, monkeypatch):
    monkeypatch.setattr(state, "_MIN_PAGE_ROWS", 1)
    readings = make_counter_readings(0, 900, 0)
    number, time = readings.pop(100)
    workspace.write_policy(SEQUENCE_RULES + "modulus = 256").run_replay(make_numbered_events(*readings))
    assert list_missing_ranges(workspace) == [(100, 100)]
    workspace.run_replay(make_numbered_events((number, time, 1_000), type="late"), final=True)
    assert set(get_verdicts(workspace)) == {("complete", None)}


def test_gap_detection_pass_count_is_independent_of_restart_count(workspace, monkeypatch):
    row_counts, add_progress = [], gap_detection._add_run_progress_columns

    def count_rows(rows, rules):
        row_counts.append(rows.height)
        return add_progress(rows, rules)

    monkeypatch.setattr(gap_detection, "_add_run_progress_columns", count_rows)
    workspace.write_policy(HOURLY).run_replay(
        make_numbered_events(*((time % 3, time) for time in range(1_200))), final=True
    )
    assert workspace.get_assessment_fields("expected", "observed", current=True) == [(1_200, 1_200)]
    assert workspace.get_finding_fields("kind") == [("sequence_reset",)] * 399
    assert len(row_counts) < 10
    assert sum(row_counts) < 4 * 1_200
