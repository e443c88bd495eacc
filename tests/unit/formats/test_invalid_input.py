"""An invalid record raises a finding. Invalid input as a whole is refused before anything is written."""

import gzip
import json

import pytest
from freezegun import freeze_time

from coverage_engine import UsageError, init
from tests.helpers.workspace import format_time_offset, make_event

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\nvalues = "value"'
POPULATION_RULES = 'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1m"'
VALID_EVENTS = [make_event("first", "a", 1, value=1), make_event("last", "a", 21, value=2)]


def make_declaration(**fields):
    return make_event("d", None, 0, type="Declared", batch="b", **{"deadline": format_time_offset(60)} | fields)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": "x", "subject": ', "not a JSON object"),
        ("[1, 2]", "not a JSON object"),
        ({"id": "x", "subject": "a"}, "it has no occurred_at (occurredAt)"),
        (make_event("x", "a", 2) | {"occurredAt": "yesterday"}, '"yesterday" is no time'),
        (make_event("x", "a", 2) | {"occurredAt": "2026-02-30T08:00:00Z"}, "is no real time"),
        (make_event("x", "a", 2) | {"observedAt": "2026-03-11 08:00:02"}, "set `timezone` in [input]"),
        (make_event("x", "a", 2) | {"occurredAt": "01/02/2026 08:00Z"}, "set `date_order`"),
        (make_event("x", "a", 2) | {"occurredAt": 46092.34}, "a spreadsheet's day number"),
        (make_event("x", {"name": "a"}, 2), "subject holds an object or a list"),
        (make_event("x", None, 2), "it has no subject"),
        (make_event("x", "a\x00", 2), "control character"),
        (make_event("x", "a" * 1001, 2), "over 1000 bytes"),
        (make_event("x", "a", 2, value="12 V"), 'value "12 V" is no number'),
        (make_event("x", "a", 2, value="1e999"), "is no number"),
        (make_event("x", "a", 2, note="x" * 5_000), "larger than max_record_bytes (4096)"),
        (make_event("x", "a", 2, note=json.loads("[" * 200 + "]" * 200)), "nests deeper than the limit of 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_raises_finding_and_others_are_accepted(workspace, line, cause):
    run = workspace.write_policy(CADENCE_RULES, settings="max_record_bytes = 4096").run_replay(
        [VALID_EVENTS[0], "", line, VALID_EVENTS[1]], final=True
    )
    assert run.read == 3
    assert run.balance["accepted"] == 2
    assert run.balance["refused"] == 1
    ((kind, message, (record,)),) = workspace.get_finding_fields("kind", "message", "records")
    assert kind == "invalid"
    assert record["row"] == 3
    assert "events0.jsonl, row 3: " in message
    assert cause in message
    assert [row["content"] for row in workspace.query_ledger("refused")] == [
        line if isinstance(line, str) else json.dumps(line)
    ]
    assert workspace.get_assessment_fields("observed", current=True) == [(2,)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs `subjects` or `count`"),
        ({"count": -1}, "no whole number"),
        ({"count": 3, "subjects": ["a"]}, "`count` is not the number"),
        ({"subjects": "a"}, "not a list of subjects"),
        ({"subjects": ["a", None]}, "not a list of subjects"),
        ({"subjects": ["a", {"id": "b"}]}, "not a list of subjects"),
        ({"count": 1, "deadline": None}, "it has no deadline"),
    ],
)
def test_invalid_declaration_leaves_group_undeclared(workspace, fields, cause):
    workspace.write_policy(POPULATION_RULES).run_replay(
        [make_declaration(**fields), make_event("e", "a", 1, batch="b")], final=True
    )
    assert [kind for (kind,) in workspace.get_finding_fields("kind")] == ["invalid", "undeclared_group"]
    assert cause in workspace.get_finding_fields("message")[0][0]
    assert [(row["status"], row["verdict"]) for row in workspace.query_ledger("open_scopes")] == [("open", "unknown")]


@pytest.mark.parametrize("value", ["", "NA", None])
def test_event_with_null_value_is_counted(workspace, value):
    workspace.write_policy(CADENCE_RULES).run_replay([*VALID_EVENTS, make_event("x", "a", 41, value=value)], final=True)
    ((observed, stats),) = workspace.get_assessment_fields("observed", "stats", current=True)
    assert observed == 3
    assert stats["value"]["count"] == 2


def test_refused_record_can_be_corrected_and_replayed(workspace):
    workspace.write_policy(CADENCE_RULES).run_replay(
        [*VALID_EVENTS, make_event("x", "a", 41, value="3 V")], until=format_time_offset(70)
    )
    corrected = workspace.run_cli("export", "refused", "--format", "raw").stdout.replace("3 V", "3")
    workspace.run_replay(workspace.write_file("corrected.jsonl", corrected))
    assert workspace.get_assessment_fields("status", "observed", "known_at") == [
        ("preliminary", 2, format_time_offset(60)),
        ("corrected", 3, format_time_offset(71)),
    ]


def test_record_unusable_by_one_contract_counts_in_another(workspace):
    workspace.write_policy(f'{CADENCE_RULES}\n[[contract]]\nid = "batches"\n{POPULATION_RULES}')
    run = workspace.run_replay(
        [make_event("x", "a", 1, value=1), make_event("y", "a", 2, value=1, batch="b")], until=format_time_offset(60)
    )
    assert run.balance["accepted"] == 2
    assert "it has no group (batch) (contract batches)" in workspace.get_finding_fields("message")[0][0]
    assert workspace.get_assessment_fields("contract", "events") == [("c", 2)]


@freeze_time(format_time_offset(100), tick=True)
def test_skewed_timestamp_does_not_advance_clock(workspace):
    future_event, past_event = (
        make_event("ahead", "a", 86_400, value=1),
        make_event("backwards", "a", 5, observed=-(10**9), value=1),
    )
    run = workspace.write_policy(CADENCE_RULES).run_replay([future_event, *VALID_EVENTS, past_event])
    assert run.clock.isoformat() == format_time_offset(21).replace("Z", "+00:00")
    assert workspace.get_finding_fields("kind", "count") == [("clock_skew", 2)]
    assert (
        workspace.run_replay(
            [future_event, *VALID_EVENTS, past_event], until=format_time_offset(86_400)
        ).clock.timestamp()
        - run.clock.timestamp()
        < 200
    )


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("absent.jsonl", None, "absent.jsonl: No such file"),
        (
            "a.jsonl",
            [make_event("x", "a", 1, valeu=1)],
            r'column "value".*Did you mean "valeu".*id, subject, occurredAt',
        ),
        ("a.csv", "subject,when,value\na,1,1\n", 'needs the column "occurredAt".*found: subject, when, value'),
        ("a.csv", "subject,occurredAt,value\na,2026-03-11 08:00,1\n", r"Every record was refused.*`timezone`"),
        ("a.csv", "subject,occurredAt,value,value\na,1,1,2\n", 'two columns are called "value"'),
        ("a.csv", "subject,occurredAt,value\nå,1,1\n".encode("latin-1"), "row 2: this is not UTF-8"),
        ("a.jsonl", b'{"subject": "\xe5"}', "row 1: it is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(json.dumps(VALID_EVENTS[0]).encode())[:-9], "damaged, cut short"),
        ("a.json", json.dumps(VALID_EVENTS)[:-9], "cannot be read as JSON"),
        ("a.json", json.dumps(VALID_EVENTS)[:-1], "cut short"),
        ("a.json", json.dumps(VALID_EVENTS)[:-1] + ",]", "A comma has no value after it"),
        ("a.json", json.dumps(VALID_EVENTS) * 2, "cannot be read as JSON"),
        ("a.json", json.dumps(VALID_EVENTS).encode().replace(b"first", b"f\xe5rst"), "UTF-8"),
        ("a.csv", "subject,occurredAt,value\na,1,1\n".encode("utf-16"), "row 1: this is not UTF-8"),
        ("a.json", "// exported\n" + json.dumps(VALID_EVENTS, indent=1), "Remove the text before"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.jsonl", "", "no record to start a history from"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_refused_before_ledger_is_created(workspace, name, content, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        workspace.write_policy(CADENCE_RULES).run_replay(
            workspace.directory / name if content is None else workspace.write_file(name, content)
        )
    assert not workspace.ledger.exists()


def test_outlier_timestamp_beyond_max_gap_refuses_replay(workspace):
    workspace.write_policy(f'{CADENCE_RULES}\nexpected = "roster.csv"').write_file("roster.csv", "subject\na\n")
    records = [*VALID_EVENTS, {"subject": "a", "occurredAt": "1970-01-01T00:00:00Z"}]
    with pytest.raises(UsageError, match=r"row 3 \(1970-01-01T00:00:00Z\) and .*row 1 \(2026"):
        workspace.run_replay(records)
    assert workspace.run_replay(records, start=format_time_offset(0), final=True).unread == 1
    assert workspace.get_assessment_fields("expected", "observed", current=True) == [(2, 2)]


@pytest.mark.parametrize(
    ("roster", "expected_error"),
    [
        ("device\na\n", 'needs the column "subject".*found: device'),
        ("subject\n", "lists no subject"),
        ("subject,every\na,7s\n", "row 2: its `every` does not divide"),
        ("subject,valid_from\na,\nb,soon\n", 'row 3: valid_from "soon" is no time'),
        (f"subject,valid_from\na,\na,{format_time_offset(5)}\n", "row 3: another row lists this subject"),
        ("subject,every\n,20s\n", "row 2: it has no subject"),
    ],
)
def test_invalid_roster_is_refused(workspace, roster, expected_error):
    workspace.write_policy(f'{CADENCE_RULES}\nexpected = "roster.csv"').write_file("roster.csv", roster)
    with pytest.raises(UsageError, match=expected_error):
        workspace.run_replay(VALID_EVENTS)


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.csv", "subject,occurredAt\nå,1\n".encode("latin-1"), "a.csv, row 2: this is not UTF-8"),
        ("a.csv.gz", gzip.compress(b"subject,occurredAt\na,1\n")[:-3], "a.csv.gz is damaged, cut short"),
    ],
    ids=["not UTF-8", "cut short"],
)
def test_undecodable_roster_or_sample_is_refused(workspace, name, content, expected_error):
    path = workspace.write_policy(f'{CADENCE_RULES}\nexpected = "{name}"').write_file(name, content)
    with pytest.raises(UsageError, match=expected_error):
        workspace.run_replay(VALID_EVENTS)
    with pytest.raises(UsageError, match=expected_error):
        init([path])
