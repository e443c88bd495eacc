"""Normalization of values with several encodings: numbers in tables, Unicode names, and payloads."""

import base64
import json

import pytest

from coverage_engine import Ledger, UsageError, waive
from coverage_engine.formats.files.jsonl import FileOpener
from tests.helpers.workspace import format_time_offset, make_event

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "0s"'
COMPOSED, DECOMPOSED = "Malm\u00f6", "Malmo\u0308"


def read_kwh_column(workspace, text):
    (file,) = FileOpener(workspace.directory, ["kwh"], ["kwh"]).open_path(workspace.write_file("table.csv", text))
    return [json.loads(line)["kwh"] for block in file.iter_blocks() for line in block.parse_lines()["text"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id;kwh\na;1.020\nb;987,5\nc;-1.234.567,25", ["1020", "987.5", "-1234567.25"]),
        ("id;kwh\n12,5;1.020\nb;950", ["1020", "950"]),
        ("id;kwh\n12,5;1.020\nb;0.125", ["1.020", "0.125"]),
        ("id;kwh\na;1.020\nb;950", ["1.020", "950"]),
        ("id\tkwh\na\t1.020\nb\t987,5", ["1020", "987.5"]),
        ('id,kwh\na,1.020\nb,"987,5"', ["1020", "987.5"]),
        ('id,kwh\na,1.020\nb,"1,500"', ["1.020", "1,500"]),
        ('id,kwh\n"1,5",1.020', ["1.020"]),
    ],
)
def test_point_is_thousands_separator_beside_decimal_comma(workspace, text, expected):
    assert read_kwh_column(workspace, text) == expected


def test_column_with_both_decimal_separators_is_refused(workspace):
    with pytest.raises(UsageError, match=r"1\.020 is ambiguous"):
        read_kwh_column(workspace, "id;kwh\na;1.020\nb;987,5\nc;12.5")


def test_statistics_include_numbers_with_thousands_separators(workspace):
    rows = [f"a;{format_time_offset(second)};{kwh}" for second, kwh in ((0, "987,5"), (20, "1.020"), (40, "1.100"))]
    table = workspace.write_file("events.csv", "\n".join(["subject;occurredAt;kwh", *rows]))
    workspace.write_policy(CADENCE_RULES + '\nvalues = ["kwh"]').run_replay(table, final=True)
    assert workspace.get_assessment_fields("stats")[0][0]["kwh"]["sum"] == 3107.5


def test_subjects_match_a_roster_in_any_unicode_form(workspace):
    workspace.write_file("roster.jsonl", [{"subject": f" {DECOMPOSED}"}])
    events = [make_event(n, subject, 20 * n) for n, subject in enumerate([COMPOSED, DECOMPOSED, f"{COMPOSED}\u00a0"])]
    workspace.write_policy(CADENCE_RULES + '\nexpected = "roster.jsonl"').run_replay(events, final=True)
    assert set(workspace.get_assessment_fields("group", "verdict", "observed")) == {(COMPOSED, "complete", 3)}


def test_a_waiver_matches_its_subject_in_any_unicode_form(workspace):
    workspace.write_file("roster.jsonl", [{"subject": COMPOSED}, {"subject": "b"}])
    workspace.write_policy(CADENCE_RULES + '\nexpected = "roster.jsonl"').run_replay(
        [make_event(n, "b", 20 * n) for n in range(3)], final=True
    )
    waive(ledger=workspace.ledger, subjects=[f" {DECOMPOSED}"], reason="retired", author="test")
    assert workspace.get_assessment_fields("group", "waived", current=True) == [("b", 0), (COMPOSED, 3)]


def test_a_declaration_matches_its_events_in_any_unicode_form(workspace):
    workspace.write_policy('kind = "population"\ndeclared_by = "declared"\ngroup_by = "batch"\nallowed_lateness = "0s"')
    declaration = make_event(
        0,
        None,
        0,
        type="declared",
        batch=f"{DECOMPOSED} ",
        subjects=[DECOMPOSED, "\tb", "b"],
        deadline=format_time_offset(9),
    )
    workspace.run_replay(
        [declaration, make_event(1, COMPOSED, 1, batch=COMPOSED), make_event(2, "b ", 2, batch=DECOMPOSED)], final=True
    )
    assert workspace.get_assessment_fields("group", "verdict", "expected", "observed") == [(COMPOSED, "complete", 2, 2)]


def make_cloud_event(index, payload, **overrides):
    required = {"specversion": "1.0", "id": str(index), "source": "s", "type": "t", "subject": "a"}
    return required | {
        "time": format_time_offset(index),
        "data_base64": base64.b64encode(payload).decode(),
        **overrides,
    }


def test_json_in_data_base64_is_read_as_data(workspace):
    workspace.write_policy(CADENCE_RULES + '\nvalues = ["data.kwh"]', tables='[input]\nformat = "cloudevents"')
    invalid_json_event = make_cloud_event(5, b"{kwh", datacontenttype="application/json")
    without_time = make_cloud_event(6, b'{"kwh": 100}', time=None)
    events = [
        make_cloud_event(0, b'{\n"kwh": 1}', datacontenttype="application/json"),
        [make_cloud_event(20, b'{"kwh": 2}'), make_cloud_event(40, b"\xff\x00", datacontenttype="image/png")],
        invalid_json_event,
        without_time,
    ]
    workspace.run_replay(events, final=True)
    ((observed, stats),) = workspace.get_assessment_fields("observed", "stats")
    assert observed == 3
    assert stats["data.kwh"]["sum"] == 3
    with Ledger(workspace.ledger) as ledger:
        assert [json.loads(content) for content in ledger.refused().sort("position")["content"]] == [
            invalid_json_event,
            without_time,
        ]


def make_otlp_export(*times):
    attributes = [{"key": "subject", "value": {"stringValue": "a"}}]
    records = [{"attributes": attributes, **fields} for fields in times]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("unknown", [{}, {"timeUnixNano": "0"}, {"timeUnixNano": 0}])
def test_otlp_record_without_time_is_refused_unless_observed_time_is_mapped(workspace, unknown):
    start = 1_773_216_000 * 10**9
    without_time = [unknown | {"observedTimeUnixNano": str(start + second * 10**9)} for second in (20, 40, 40)]
    export = make_otlp_export({"timeUnixNano": str(start)}, *without_time)
    assert (
        workspace.write_policy(CADENCE_RULES, tables='[input]\nformat = "otlp"')
        .run_replay([export])
        .balance["accepted"]
        == 1
    )
    fallback = 'fields.occurred_at = { sql = "coalesce(timeUnixNano, observedTimeUnixNano)" }'
    balance = (
        workspace.write_policy(CADENCE_RULES, tables=f'[input]\nformat = "otlp"\n{fallback}', version=2)
        .run_replay([export])
        .balance
    )
    assert balance["accepted"] == 3
    assert balance["duplicates"] == 1
