"""The same three records in each file format, and the parsing of timestamps."""

import gzip
import io
import json
import tomllib
import zipfile
from datetime import datetime

import polars as pl
import pytest
from backports import zstd

from coverage_engine import init
from coverage_engine.formats.timestamp_parsing import parse_timestamps
from coverage_engine.policy.inputs import TimestampOptions
from coverage_engine.timestamps import from_datetime
from tests.helpers.workspace import format_time_offset, make_event

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "0s"\nvalues = "value"'
RECORDS = [
    make_event("1", "007", 1, value=1.5),
    make_event("2", "007", 21, value=2.5),
    make_event("3", "7", 41, value=4.0),
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = pl.DataFrame(RECORDS).write_csv()


def build_parquet():
    buffer = io.BytesIO()
    pl.DataFrame(RECORDS).with_columns(pl.col("^.*At$").str.to_datetime(time_zone="UTC")).write_parquet(buffer)
    return buffer.getvalue()


def build_zip():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("one.csv", "".join(CSV.splitlines(keepends=True)[:2]))
        archive.writestr("two.jsonl", LINES.partition("\n")[2])
        archive.writestr("__MACOSX/._one.csv", b"\x00\x05\xff")
    return buffer.getvalue()


FILES = {
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "unterminated.jsonl": LINES.strip(),
    "escaped.jsonl": LINES.replace('"subject"', '"\\u0073ubject"'),
    "array.json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "pretty.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "plain.csv": CSV,
    "tabs.tsv": CSV.replace(",", "\t"),
    "no-suffix": CSV,
    "quoted [1].csv": pl.DataFrame(RECORDS).with_columns(note=pl.lit('a, "b"\nc')).write_csv(quote_style="always"),
    "spreadsheet.csv": "\ufeffReadings;;\r\n\r\n"
    + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n;;;;\r\n"),
    "mixed-case.csv": CSV.replace("id,subject,occurredAt", "ID, Subject ,OCCURRED_AT"),
    "wrapped.csv": CSV.replace("occurredAt", '"Occurred\nat"'),
    "typed.parquet": build_parquet(),
    "compressed.jsonl.gz": gzip.compress(LINES.encode()),
    "compressed.csv.zst": zstd.compress(CSV.encode()),
    "compressed.zip": build_zip(),
}


@pytest.mark.long(except_cases=[0, 15])
@pytest.mark.parametrize("name", FILES)
def test_every_file_format_gives_same_assessments(workspace, name):
    run = workspace.write_policy(CADENCE_RULES).run_replay(workspace.write_file(name, FILES[name]), final=True)
    assert run.balance["accepted"] == 3
    assessments = [
        (group, observed, stats["value"]["sum"])
        for group, observed, stats in workspace.get_assessment_fields("group", "observed", "stats")
    ]
    assert assessments == [("007", 2, 4.0), ("7", 1, 4.0)]
    assert workspace.get_finding_fields("kind") == []


@pytest.mark.parametrize(
    "malformed_row",
    [
        f'9,"007,{format_time_offset(2)},{format_time_offset(2)},1',
        f"9,007,{format_time_offset(2)},{format_time_offset(2)},1,5",
    ],
)
def test_malformed_csv_row_is_refused_alone(workspace, malformed_row):
    header, *rows = CSV.splitlines()
    run = workspace.write_policy(CADENCE_RULES).run_replay(
        workspace.write_file("a.csv", ["A title", header, rows[0], "", malformed_row, *rows[1:]])
    )
    assert run.balance["accepted"] == 3
    assert run.balance["refused"] == 1
    assert [(row["position"], row["content"]) for row in workspace.query_ledger("refused")] == [(5, malformed_row)]


def test_fields_are_read_from_paths_compound_keys_and_sql(workspace):
    fields = """subject = ["_file", "meta.line", "tags.0"]\nid = "a.b"
        occurred_at = { sql = "to_timestamp(start + 60 * minutes)" }"""
    workspace.write_policy(
        CADENCE_RULES.replace('"value"', '"data.v"'), f'[input]\nwhere = "level >= 10"\n[input.fields]\n{fields}'
    )
    base = {"meta": {"line": 4}, "tags": ["x"], "start": 1773216000, "minutes": 1, "data": {"v": 7}}
    records = [base | {"a.b": "flat", "a": {"b": "nested"}, "level": 10}, base | {"level": 9}, base | {"level": "high"}]
    run = workspace.run_replay(workspace.write_file("plant.jsonl", records), final=True)
    assert run.balance["accepted"] == 1
    assert run.balance["irrelevant"] == 1
    assert run.balance["refused"] == 1
    ((record),) = [row for row in workspace.query_ledger("explain", "plant.jsonl/4/x") if row["effect"] == "counted"]
    assert record["id"] == "flat"
    assert record["occurred_at"] == format_time_offset(60)
    assert record["values"] == {"data.v": 7}


def parse_timestamp(text, **options):
    return parse_timestamps(pl.Series([text]), TimestampOptions(**options), "[input]").row(0, named=True)


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-11T13:05:09Z", "2026-03-11t13:05:09z", "2026-03-11 14:05:09+01", "2026-03-11T07:35:09.000-0530"),
        *("2026-03-11 13:05:09 UTC", "2026-03-11T13:05:09,0Z", "20260311T130509Z", "Wed, 11 Mar 2026 13:05:09 GMT"),
        *("1773234309", "1773234309.0", "1773234309000", "1773234309000000", "1773234309000000000"),
        *("2026-03-11 14:05:09", "2026/3/11 14:05:09", "11.03.2026 14:05:09", "11/03/2026 14:05:09"),
        *("March 11, 2026 2:05:09 PM", "11-Mar-2026 14:05:09", "20260311140509"),
    ],
)
def test_timestamp_formats_parse_to_same_value(text):
    timestamp = from_datetime(datetime.fromisoformat("2026-03-11T13:05:09Z"))
    assert parse_timestamp(text, timezone="Europe/Stockholm", date_order="dmy") == {"value": timestamp}


def test_hour_24_parses_as_next_midnight():
    assert parse_timestamp("2026-03-10 24:00:00", timezone="UTC") == parse_timestamp("2026-03-11T00:00:00Z")
    assert parse_timestamp("2026-03-10 24:00:01", timezone="UTC")["error"] == "is no real time"


def test_twelve_digit_compact_date_is_not_parsed_as_epoch():
    assert parse_timestamp("202603111305", timezone="UTC") == parse_timestamp("1773234300")


@pytest.mark.parametrize("text", ["2026-03-29 02:30:00", "2026-10-25 02:30:00"])
def test_a_skipped_or_repeated_local_time_is_ambiguous(text):
    assert "ambiguous" in parse_timestamp(text, timezone="Europe/Stockholm")["error"]


@pytest.mark.parametrize(
    "table", [",subject,occurredAt,value\n{n},a,{time},{n}.5", "subject;occurredAt;value\na;{time};{n},5"]
)
def test_init_infers_values_despite_empty_column_name_or_decimal_commas(workspace, table):
    header, row = table.splitlines()
    sample = workspace.write_file(
        "a.csv", [header, *(row.format(n=n * n % 7, time=format_time_offset(20 * n)) for n in range(9))]
    )
    assert "value" in tomllib.loads(init([sample]).text)["contract"][0]["values"]
