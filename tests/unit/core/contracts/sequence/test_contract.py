"""The `sequence` contract, with one timeline per test."""

import pytest

from coverage_engine import Selection, UsageError
from coverage_engine.core.state.keyed_state import KeyedState
from tests.helpers.sequence import SEQUENCE_RULES, list_missing_ranges, make_numbered_events
from tests.helpers.transcripts import assert_matches_transcript, load_transcript, replay_example
from tests.helpers.workspace import PUBLIC_DATA, format_time_offset, make_event, parse_time_offset, requires_public_data

COUNT_FIELDS = ("expected", "observed", "duplicates")


def list_revisions(workspace, *names):
    """Return each revision's window start (in seconds), its status and its fields `names`."""
    return [
        (parse_time_offset(window), *rest)
        for window, *rest in workspace.get_assessment_fields("window_start", "status", *names)
    ]


def test_gap_across_wraparound_is_reported_and_corrected_by_late_number(workspace):
    workspace.write_policy(SEQUENCE_RULES + "modulus = 65536").run_replay(
        make_numbered_events((65534, 1), (1, 30), (0, 20, 90))
    )
    assert list_revisions(workspace, "expected", "observed", "late") == [
        (0, "preliminary", 4, 2, 0),
        (0, "corrected", 4, 3, 1),
    ]
    assert list_missing_ranges(workspace, Selection(revision=1)) == [(65535, 65535), (0, 0)]
    assert list_missing_ranges(workspace) == [(65535, 65535)]
    assert workspace.get_finding_fields("kind") == []


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("modulus", ["", "modulus = 65536"])
@pytest.mark.parametrize("start", [0, 500, 60_000])
def test_restart_at_zero_gives_no_gap_or_duplicate(workspace, modulus, start):
    events = make_numbered_events((start, 1), (start + 1, 2), (start + 2, 3), (0, 10), (1, 11), (2, 12), (3, 13))
    workspace.write_policy(SEQUENCE_RULES + modulus).run_replay(events, final=True)
    assert workspace.get_assessment_fields(*COUNT_FIELDS, current=True) == [(7, 7, 0)]
    assert workspace.get_finding_fields("kind", "known_at", "message") == [
        (
            "sequence_reset",
            format_time_offset(11),
            f'The numbers of "a" began again at 0, after {start + 2}. A new run starts.',
        )
    ]


def test_confirmed_restart_emits_correction(workspace):
    workspace.write_policy(SEQUENCE_RULES).run_replay(make_numbered_events((0, 1), (1, 2), (2, 3), (0, 50), (1, 70)))
    assert list_revisions(workspace, *COUNT_FIELDS) == [(0, "preliminary", None, 3, 1), (0, "corrected", 4, 4, 0)]
    evidence = workspace.query_ledger("explain", "a")
    effects = [row["effect"] for row in evidence if row["occurred_at"] == format_time_offset(50)]
    assert effects == ["duplicate", "counted"]


def test_repeated_number_with_new_time_is_duplicate_if_counter_continues(workspace):
    workspace.write_policy(SEQUENCE_RULES).run_replay(
        make_numbered_events((0, 1), (1, 2), (2, 3), (3, 4), (0, 5), (4, 6), (1, 7), (5, 8)), final=True
    )
    assert workspace.get_assessment_fields(*COUNT_FIELDS, current=True) == [(6, 6, 2)]
    assert workspace.get_finding_fields("kind") == []


def test_restart_keeps_gaps_and_late_numbers_of_previous_run(workspace):
    events = make_numbered_events((0, 1), (1, 2, 30), (2, 3), (5, 4), (0, 10), (2, 12), (3, 13), (6, 5, 31))
    workspace.write_policy(SEQUENCE_RULES).run_replay(events, final=True)
    assert workspace.get_assessment_fields(*COUNT_FIELDS, current=True) == [(11, 8, 0)]
    assert list_missing_ranges(workspace) == [(3, 4), (1, 1)]


def test_long_outage_across_wraparound_is_gap(workspace):
    workspace.write_policy(SEQUENCE_RULES + "modulus = 65536").run_replay(
        make_numbered_events((60_000, 1), (8, 2), (9, 3)), final=True
    )
    assert list_missing_ranges(workspace) == [(60_001, 65_535), (0, 7)]
    assert workspace.get_finding_fields("kind") == []


def test_new_session_starts_run_without_finding(workspace):
    events = make_numbered_events((7, 1), (8, 2), session="x") + make_numbered_events((0, 3), (2, 4), session="y/z")
    workspace.write_policy(SEQUENCE_RULES).run_replay(events, final=True)
    assert workspace.get_assessment_fields("group", "missing", current=True) == [("a/x", 0), ("a/y%2Fz", 1)]
    assert workspace.get_finding_fields("kind") == []
    assert [row["subject"] for row in workspace.query_ledger("missing")] == ["a"]
    assert len(workspace.query_ledger("explain", "a")) == 4


def test_gap_belongs_to_window_of_revealing_event(workspace):
    workspace.write_policy(SEQUENCE_RULES).run_replay(
        make_numbered_events((0, 10), (3, 70), (1, 20, 130), (2, 30, 500))
    )
    assert list_revisions(workspace, "expected", "observed")[1:] == [
        (60, "preliminary", 3, 1),
        (60, "corrected", 3, 2),
        (0, "stable", 1, 1),
        (60, "stable", 3, 2),
        (60, "corrected", 3, 3),
    ]
    assert workspace.get_finding_fields("kind", "window_start") == [("after_stable", format_time_offset(60))]


def test_gap_that_overlaps_unread_input_is_unknown(workspace):
    workspace.write_policy(SEQUENCE_RULES).run_replay(
        make_numbered_events((0, 50, 61), (1, 52), (4, 130), (6, 190)), start=format_time_offset(55), final=True
    )
    assert workspace.get_assessment_fields("verdict", "limited_by", current=True)[1:] == [
        ("unknown", "source gap"),
        ("incomplete", None),
    ]


def test_very_large_jump_is_reported_as_ranges(workspace):
    workspace.write_policy(SEQUENCE_RULES).run_replay(
        make_numbered_events((0, 1), (10**12, 2), (500, 1.5, 3)), final=True
    )
    assert workspace.get_assessment_fields("missing", current=True) == [(10**12 - 2,)]
    assert list_missing_ranges(workspace) == [(1, 499), (501, 10**12 - 1)]


def test_retraction_of_wrong_number_removes_its_gap(workspace):
    events = make_numbered_events((0, 1), (10**12, 2), (1, 3), (3, 4))
    retraction = make_event("r", None, 90, type="Undo", retracts=events[1]["id"])
    workspace.write_policy(SEQUENCE_RULES, '[input]\nretracted_by = "Undo"').run_replay([*events, retraction])
    assert workspace.get_assessment_fields("expected", "observed", "retracted") == [(10**12 + 1, 4, 0), (4, 3, 1)]
    assert list_missing_ranges(workspace) == [(2, 2)]


def test_first_and_last_reveal_end_gaps_and_tail_moves_to_latest_window(workspace):
    workspace.write_policy(SEQUENCE_RULES + "first = 1\nlast = 9").run_replay(
        make_numbered_events((3, 1), (4, 2), (5, 70), (7, 71)), until=format_time_offset(120)
    )
    assert list_revisions(workspace, "expected", "observed") == [
        (0, "preliminary", 9, 2),
        (0, "corrected", 4, 2),
        (60, "preliminary", 5, 2),
    ]
    assert list_missing_ranges(workspace) == [(1, 2), (6, 6), (8, 9)]
    assert workspace.get_assessment_fields("denominator", "statement")[-1] == (
        "declared",
        "Preliminary: 2 of 5 numbers seen, 3 unknown.",
    )


def test_statement_reports_unknown_tail_without_last(workspace):
    workspace.write_policy(SEQUENCE_RULES).run_replay(
        make_numbered_events((3, 1), (4, 2)), until=format_time_offset(60)
    )
    assert workspace.get_assessment_fields("verdict", "denominator", "statement") == [
        ("complete", "learned", "Preliminary: 2 of 2 numbers seen (the tail is unknown).")
    ]


def test_declared_range_without_events_is_missing(workspace):
    declared = make_event("d", "a", 1, type="Export", data={"last": 40})
    workspace.write_policy(SEQUENCE_RULES + 'declared_by = "Export"\nfirst = 1').run_replay([declared], final=True)
    assert workspace.get_assessment_fields("events", current=True) == [(0,)]
    assert list_missing_ranges(workspace) == [(1, 40)]


def test_last_can_be_read_from_event_field(workspace):
    workspace.write_policy(SEQUENCE_RULES + 'first = 1\nlast = "meta.pages"').run_replay(
        make_numbered_events((1, 1), (2, 2), meta={"pages": 4}), final=True
    )
    assert list_missing_ranges(workspace) == [(3, 4)]


def test_paged_gaps_bound_state_reads_and_can_still_be_filled(workspace, monkeypatch):
    loaded_gap_counts, get_rows = [], KeyedState.get_rows

    def record_gap_count(keyed_state, step, keys, schema):
        rows = get_rows(keyed_state, step, keys, schema)
        loaded_gap_counts.append(rows["holes"].list.len().sum())
        return rows

    monkeypatch.setattr(KeyedState, "get_rows", record_gap_count)
    workspace.write_policy(SEQUENCE_RULES).run_replay(
        make_numbered_events(*((2 * n, 20 * n) for n in range(600))), step_bytes=15_000
    )
    assert len(loaded_gap_counts) > 2
    assert 0 < max(loaded_gap_counts) < 100
    workspace.run_replay(make_numbered_events((3, 30, 20_000), type="late"))
    assert list_missing_ranges(workspace, Selection(window=format_time_offset(0))) == [(1, 1)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("number", "reason"),
    [
        (None, "it has no sequence"),
        *((n, "its sequence is no whole number from 0 to 255") for n in (-1, 1.5, "x", 256)),
    ],
)
def test_record_with_invalid_sequence_number_is_refused(workspace, number, reason):
    workspace.write_policy(SEQUENCE_RULES + "modulus = 256").run_replay(
        make_numbered_events(("7", 1), (8.0, 2), (number, 3)), final=True
    )
    assert workspace.get_assessment_fields("observed", current=True) == [(2,)]
    assert [row["reason"] for row in workspace.query_ledger("refused")] == [f"{reason} (contract c)"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("first = 5\nlast = 4", "greater than `last`"),
        ("first = -1", "must be a whole number"),
        ('last = "12"', "without quotes"),
        ("modulus = 256\nlast = 9", "only a fixed `first`"),
        ("modulus = 256\nfirst = 256", "lower than `modulus`"),
        ('expected = "x.csv"', "takes no `expected`"),
        ('last = "pages"', 'needs the column "pages"'),
    ],
)
def test_invalid_sequence_settings_are_rejected(workspace, settings, message):
    with pytest.raises(UsageError, match=message):
        workspace.write_policy(SEQUENCE_RULES + settings).run_replay(make_numbered_events((0, 1)))


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("step_bytes", "workers"), [(10**8, 1), (3_000, 3)])
def test_frames_example_matches_transcript(workspace, step_bytes, workers):
    replay_example(workspace, "frames", final=True, step_bytes=step_bytes, workers=workers)
    assert_matches_transcript(workspace.query_ledger("assessments"), load_transcript("frames"))
    assert workspace.get_finding_fields("kind", "group") == [
        ("sequence_ambiguous", "meter-restarting"),
        ("sequence_reset", "meter-restarting"),
    ]


@pytest.mark.long
@requires_public_data
def test_lorawan_data_set_has_17_missing_frames(workspace):
    fields = 'subject = "dev_eui", session = "devaddr", sequence = "fcnt", occurred_at = "reported_at"'
    workspace.write_policy(
        SEQUENCE_RULES.replace("1m", "1d"), f'[input]\nfields = {{ {fields}, observed_at = "_timestamp" }}'
    )
    workspace.run_replay(*(PUBLIC_DATA / "lorawan-helium").iterdir(), final=True)
    days = workspace.query_ledger("assessments", current=True)
    for session, expected, observed in (("07000048", 992, 992), ("00000048", 5_169, 5_152)):
        session_days = [day for day in days if day["group"].endswith(session)]
        assert [sum(day[name] for day in session_days) for name in ("expected", "observed", "events")] == [
            expected,
            observed,
            observed,
        ]
    assert sum(day["duplicates"] for day in days) == 1_966
    assert workspace.get_finding_fields("kind") == []
    assert sum(last - first + 1 for first, last in list_missing_ranges(workspace)) == 17
    assert len(list_missing_ranges(workspace)) < 17


@pytest.mark.long
@requires_public_data
@pytest.mark.parametrize(("name", "rows"), [("d-1", 9_600), ("d-2", 10_800), ("d-3", 9_600)])
def test_umts_data_set_has_all_gaps_filled(workspace, name, rows):
    fields = 'subject = "S.Device.ID", sequence = "S.Message.ID", occurred_at = "S.Client.Detection.Time"'
    workspace.write_policy(
        SEQUENCE_RULES.replace("1m", "10s"),
        f'[input]\nfields = {{ {fields}, observed_at = "S.Message.received.time.ms" }}',
    )
    workspace.run_replay(PUBLIC_DATA / "ooo-umts" / f"{name}.csv.gz", final=True)
    assessments = workspace.get_assessment_fields("verdict", "observed", "duplicates", current=True)
    assert {(verdict, duplicates) for verdict, _, duplicates in assessments} == {("complete", 0)}
    assert sum(observed for _, observed, _ in assessments) == rows
    assert workspace.get_finding_fields("kind") == []
