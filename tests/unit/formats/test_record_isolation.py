"""A record that makes a library raise is refused alone."""

import gzip
import json

import polars as pl
import pytest

from coverage_engine import Ledger
from coverage_engine.formats import field_reader, json_extraction
from coverage_engine.formats.envelopes.unbatching import JsonParser
from coverage_engine.formats.files import lines
from coverage_engine.formats.files.jsonl import FileOpener, JsonLinesFile
from coverage_engine.formats.isolation import find_failing_rows
from tests.helpers.workspace import make_event

RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "1s"\nallowed_lateness = "0s"'
ZONED_SQL = [
    "timezone(tz, local::TIMESTAMP)",
    "local::TIMESTAMP AT TIME ZONE trim(tz)",
    "make_timestamptz(2026, 3, 11, 9, 0, 0, tz)",
    "strptime(local || ' ' || tz, '%Y-%m-%d %H:%M:%S %Z')",
]


def make_zoned_events(zones):
    return [
        {"id": index, "subject": "a", "local": f"2026-03-11 09:00:{index % 60:02}", "tz": zone}
        for index, zone in enumerate(zones)
    ]


def list_refused(workspace):
    with Ledger(workspace.ledger) as ledger:
        return ledger.refused().sort("position")


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("sql", ZONED_SQL)
def test_unknown_timezone_refuses_only_its_record(workspace, sql):
    workspace.write_policy(RULES, tables=f'[input.fields]\noccurred_at = {{ sql = "{sql}" }}')
    zones = ["Europe/Stockholm", "Mars/Olympus", "europe/oslo", "UTC+99", "CET", "Mars/Olympus"]
    assert workspace.run_replay([*make_zoned_events(zones), "{broken"]).balance["accepted"] == 3
    refused = list_refused(workspace)
    assert refused["position"].to_list() == [2, 4, 6, 7]
    assert refused["reason"][0] == "the SQL of input.fields.occurred_at fails on it"


def test_unknown_timezones_do_not_trigger_row_search(workspace, monkeypatch):
    monkeypatch.setattr(json_extraction, "find_failing_rows", lambda *_: pytest.fail("The batch was searched"))
    workspace.write_policy(RULES, tables=f'[input.fields]\noccurred_at = {{ sql = "{ZONED_SQL[0]}" }}')
    zones = [f"Mars/{index}" if index % 2 else "UTC+1" for index in range(2000)]
    assert workspace.run_replay(make_zoned_events(zones)).balance["accepted"] == 1000


@pytest.mark.parametrize(
    ("failing_rows", "max_calls"), [({777}, 40), (set(range(10_000)), 10_020), (set(range(0, 10_000, 2)), 10_020)]
)
def test_find_failing_rows_bounds_call_count(failing_rows, max_calls):
    calls = []

    def run_slice(offset, length):
        calls.append(offset)
        if not failing_rows.isdisjoint(range(offset, offset + length)):
            raise ValueError("bad")

    assert find_failing_rows(10_000, run_slice) == dict.fromkeys(failing_rows, "ValueError: bad")
    assert len(calls) <= max_calls


@pytest.mark.parametrize("error", [pl.exceptions.PanicException, pl.exceptions.ComputeError])
@pytest.mark.parametrize("stage", ["conversion", "envelope"])
def test_a_library_error_refuses_only_its_record(workspace, monkeypatch, error, stage):
    owner, name, index = (
        (field_reader, "convert_texts", 0) if stage == "conversion" else (JsonParser, "parse_structure", 1)
    )
    original = getattr(owner, name)

    def fail_on_poison(*arguments):
        if arguments[index].str.contains("poison").any():
            raise error("index out of bounds")
        return original(*arguments)

    monkeypatch.setattr(owner, name, fail_on_poison)
    workspace.write_policy(RULES, tables='[input]\nformat = "matrix"')
    required_fields = {"type": "t", "producerId": "p", "sourceRef": "r"}
    events = [make_event(n, None, n, subjectNodeId="poison" if n == 3 else "a", **required_fields) for n in range(7)]
    assert workspace.run_replay(events).balance["accepted"] == 6
    refused = list_refused(workspace)
    assert refused["reason"].to_list() == [f"it cannot be decoded ({error.__name__}: index out of bounds)"]
    assert json.loads(refused["content"][0]) == events[3]


def test_error_independent_of_records_is_raised(workspace, monkeypatch):
    monkeypatch.setattr(field_reader, "find_overnested_rows", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        workspace.write_policy(RULES).run_replay([make_event(1, "a", 1)])


def test_invalid_utf8_line_is_refused_with_original_bytes(workspace):
    first, invalid_line, last = (json.dumps(make_event(n, "a", n)).encode() for n in range(3))
    invalid_line = invalid_line.replace(b'"a"', b'"\xe5"')
    replayed = workspace.write_policy(RULES).run_replay(
        workspace.write_file("events.jsonl", b"\r\n".join([first, b"", invalid_line, last, b""]))
    )
    assert replayed.balance["accepted"] == 2
    assert list_refused(workspace).select("position", "reason", "content").rows() == [
        (3, "it is not UTF-8", invalid_line)
    ]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("a.jsonl.gz", '{"n":"1"}', '{"n":"2"}'), ("a.csv.gz", "n\n1", "2")],
    ids=["jsonl", "csv"],
)
def test_blank_lines_are_read_in_bounded_blocks(workspace, name, first, last):
    blank_count = 4 * lines.MAX_LINE_COUNT
    path = workspace.write_file(name, gzip.compress((first + "\n" * blank_count + last).encode()))
    (file,) = FileOpener(workspace.directory, ["n"]).open_path(path)
    blocks = list(JsonLinesFile.iter_blocks(file))
    assert max(block.last_row - block.first_row for block in blocks) < 1.5 * lines.MAX_LINE_COUNT
    rows = pl.concat([block.parse_lines().select("position", "text") for block in blocks])
    assert rows["text"].to_list() == ['{"n":"1"}', '{"n":"2"}']
    assert rows["position"].diff()[1] == blank_count
