"""Compound keys are unambiguous, and parts that contain no separator are not escaped."""

import pytest

from coverage_engine import UsageError, load_policy
from tests.helpers.sequence import SEQUENCE_RULES, make_numbered_events
from tests.helpers.workspace import format_time_offset, make_event

CADENCE = 'kind = "cadence"\nwindow = "1m"\nevery = "1m"\nallowed_lateness = "5m"\n'


@pytest.mark.parametrize("workers", [1, 3])
def test_subject_with_slash_differs_from_subject_with_session(workspace, workers):
    events = make_numbered_events((1, 1), (2, 3), subject="a/b") + make_numbered_events((100, 2), (101, 4), session="b")
    events += make_numbered_events((50, 5), subject="a/b/") + make_numbered_events((70, 6), subject="a/b", session="c")
    workspace.write_policy(SEQUENCE_RULES).run_replay(events, final=True, workers=workers)
    assert sorted(workspace.get_assessment_fields("group", "expected", "observed", current=True)) == [
        ("a/b", 2, 2),
        ("a/b/", 2, 2),
        ("a/b//", 1, 1),
        ("a/b/c", 1, 1),
    ]
    assert sorted(row["sequence"] for row in workspace.query_ledger("explain", "a/b")) == ["1", "2", "70"]


def test_compound_subject_is_not_escaped_in_group(workspace):
    events = make_numbered_events((1, 1), (3, 2), subject="d", plant="p") + make_numbered_events(
        (9, 3), subject="d", plant="p", session="s"
    )
    workspace.write_policy(SEQUENCE_RULES, '[input.fields]\nsubject = ["plant", "subject"]').run_replay(
        events, final=True
    )
    assert sorted(workspace.get_assessment_fields("group", "missing", current=True)) == [("p/d", 1), ("p/d/s", 0)]


def test_path_list_gives_distinct_key_for_each_value_combination(workspace):
    pairs = [("a", "b"), ("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c"), ("50%", "c")]
    events = [{"left": left, "right": right, "occurredAt": format_time_offset(1)} for left, right in pairs]
    fields = '[input.fields]\nsubject = ["left", "right"]\nid = ["left", "right"]'
    run = workspace.write_policy(CADENCE, fields).run_replay(events, final=True)
    assert run.balance["accepted"] == len(pairs)
    assert {group for (group,) in workspace.get_assessment_fields("group")} == {
        "a/b",
        "a%2Fb/c",
        "a/b/c",
        "a%252Fb/c",
        "50%/c",
    }


def test_identity_compares_source_and_id_separately(workspace):
    events = [make_event("c", "x", 1, source="a/b"), make_event("b/c", "y", 2, source="a")]
    assert workspace.write_policy(CADENCE).run_replay(events).balance["accepted"] == 2


def test_qapu_identity_distinguishes_device_from_stream(workspace):
    def build_envelope(device, stream):
        context = {
            "device_id": device,
            "stream_id": stream,
            "device_time": format_time_offset(1),
            "stream_time": format_time_offset(1),
        }
        return {"event": "synth.ready.v1", "meta": {"producer_service": "synth"}, "context": context}

    run = workspace.write_policy(CADENCE, '[input]\nformat = "qapu"').run_replay(
        [build_envelope("a/b", "c"), build_envelope("a", "b/c")]
    )
    assert run.balance["accepted"] == 2


def test_field_requirements_with_same_column_name_are_rejected(workspace):
    batch = 'kind = "population"\ndeclared_by = "Declared"\nallowed_lateness = "5m"\n'
    workspace.write_policy(f'{batch}group_by = "a+b"\n[[contract]]\nid = "d"\n{batch}group_by = ["a", "b"]')
    with pytest.raises(UsageError, match=r'"a\+b" stands for two different'):
        load_policy(workspace.policy)


def test_flows_with_same_name_are_rejected(workspace):
    rule_template = '[[freshness]]\nsource = "{}"\ntype = "{}"\nmax_age = "1h"\n'
    workspace.write_policy(CADENCE, rule_template.format("a/b", "c") + rule_template.format("a", "b/c"))
    with pytest.raises(UsageError, match=r'two flows in .* have the name "a/b/c"'):
        load_policy(workspace.policy)
