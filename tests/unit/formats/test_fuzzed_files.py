"""Property tests of the file and bundle readers, against Python's `csv` and `json`, and with random corruption."""

import csv
import gzip
import io
import json
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import polars as pl
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from coverage_engine import UsageError
from coverage_engine.formats.decoder import Decoder
from coverage_engine.formats.envelopes.registry import ENVELOPES
from coverage_engine.formats.envelopes.unbatching import JsonParser
from coverage_engine.formats.files import delimited, jsonl
from coverage_engine.formats.raw_lines import decode_raw_lines
from coverage_engine.policy import Policy

more_examples = settings(max_examples=4 * settings().max_examples)
COLUMN_NAMES = ["subject", "when", "note"]
CELLS = st.text(alphabet='ab0 ,;\t|"\n\\{é😀', max_size=6)
TEXTS = st.text(alphabet='ab ,:"\\/\n\r\x00\x01\u2028[]{}é😀', max_size=5)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0.5, -1e300]) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))
OBJECTS = st.dictionaries(TEXTS, VALUES, max_size=3)
LAYOUTS = st.fixed_dictionaries({"indent": st.sampled_from([None, 0, 2, "\t"]), "ensure_ascii": st.booleans()})
JSON_PARSER = JsonParser()


def read_rows(name, content, requested_columns=COLUMN_NAMES):
    """Return the lines of a file called `name` with `content`, by row number."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / name).write_bytes(content)
        files = jsonl.FileOpener(Path(directory), requested_columns).open_path(path)
        blocks = [block.parse_lines() for file in files for block in file.iter_blocks()]
    return {row["position"]: row for lines in blocks for row in lines.iter_rows(named=True)}


@more_examples
@given(
    rows=st.lists(st.lists(CELLS, max_size=3), max_size=12),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    end=st.sampled_from(["\n", "\r\n"]),
    titles=st.integers(0, 2),
    block=st.sampled_from([40, 1 << 20]),
)
def test_csv_round_trips(rows, delimiter, quoting, end, titles, block):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end).writerows(
        [*[["A title"]] * titles, COLUMN_NAMES, *rows]
    )
    with patch.object(delimited, "_BLOCK_CHARS", block), patch.object(jsonl, "BLOCK_BYTES", block):
        actual_rows = {
            number: json.loads(row["text"]) for number, row in read_rows("a.csv", text.getvalue().encode()).items()
        }
    cells = {
        number: [cell.strip() or None for cell in (*row, "", "", "")] for number, row in enumerate(rows, titles + 2)
    }
    assert actual_rows == {
        number: dict(zip(COLUMN_NAMES, row, strict=False)) for number, row in cells.items() if any(row)
    }


@more_examples
@given(st.lists(st.text(alphabet='ab ,"', max_size=8), max_size=8))
def test_malformed_csv_loses_no_line(lines):
    marked = [f"{line},<{number}>" for number, line in enumerate(lines)]
    actual_rows = read_rows("a.csv", "\n".join([",".join(COLUMN_NAMES), *marked]).encode())
    all_text = "".join(row["text"] for row in actual_rows.values())
    assert [all_text.count(f"<{number}>") for number in range(len(lines))] == [1] * len(lines)
    assert all(row.get("unreadable") or list(json.loads(row["text"])) == COLUMN_NAMES for row in actual_rows.values())


@more_examples
@given(
    st.lists(OBJECTS.filter(bool), min_size=1, max_size=5),
    LAYOUTS,
    st.booleans(),
    st.sampled_from(["", "\ufeff", " \r\n"]),
)
def test_json_file_splits_into_records(records, layout, as_array, start):
    text = json.dumps(records, **layout) if as_array else "\n".join(json.dumps(item, **layout) for item in records)
    actual_rows = read_rows("a.json", (start + text).encode())
    assert [json.loads(row["text"]) for row in actual_rows.values()] == records


def build_sample_files():
    table = pl.DataFrame({"subject": ["a", "b"] * 9, "when": range(18)})
    table.write_parquet(parquet := io.BytesIO())
    lines = table.write_ndjson().encode()
    with zipfile.ZipFile(zip_buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("å.jsonl"), lines, zipfile.ZIP_DEFLATED)
    compressed = {"a.gz": gzip.compress(lines, mtime=0), "a.zst": zstd.compress(lines), "a.zip": zip_buffer.getvalue()}
    plain = {"a.csv": table.write_csv().encode(), "a.json": table.write_json().encode(), "a.jsonl": lines}
    return compressed | plain | {"a.parquet": parquet.getvalue()}


SAMPLES = build_sample_files()


@more_examples
@given(st.sampled_from(list(SAMPLES)), st.randoms(use_true_random=False))
def test_corrupt_file_is_read_or_raises_usage_error(name, rng):
    content = bytearray(SAMPLES[name])
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    with suppress(UsageError):
        read_rows(name, bytes(content))


@more_examples
@given(st.sampled_from(["a.gz", "a.zst", "a.zip", "a.json", "a.parquet"]), st.data())
def test_truncated_file_is_refused(name, data):
    try:
        actual_rows = read_rows(name, SAMPLES[name][: data.draw(st.integers(4, len(SAMPLES[name]) - 1))])
    except UsageError as error:
        assert name in str(error)
    else:
        raise AssertionError(actual_rows)


def encode_lines(messages, layout):
    raw = pl.Series([json.dumps(message, **layout).encode() for message in messages], dtype=pl.Binary)
    return decode_raw_lines(raw).with_columns(
        position=pl.row_index().cast(pl.Int64), origin=pl.lit("t"), file=pl.lit("t")
    )


def unbatch_events(format_, messages, layout):
    events = ENVELOPES[format_].unbatch(JSON_PARSER, encode_lines(messages, layout))
    return [(position, json.loads(text)) for position, text in events.select("position", "text").rows()]


@more_examples
@given(st.lists(OBJECTS | st.lists(VALUES, max_size=3), min_size=1, max_size=4), LAYOUTS)
def test_cloudevents_batch_splits_into_elements(messages, layout):
    batches = [message if isinstance(message, list) else [message] for message in messages]
    assert unbatch_events("cloudevents", messages, layout) == [
        (n, item) for n, batch in enumerate(batches) for item in batch
    ]


@more_examples
@given(st.lists(st.tuples(TEXTS, st.lists(OBJECTS.filter(bool), max_size=3)), min_size=1, max_size=4), LAYOUTS)
def test_matrix_events_inherit_producer_id(bundles, layout):
    messages = [{"events": events, "producerId": producer} for producer, events in bundles]
    expected = [(n, {"producerId": name} | item) for n, (name, events) in enumerate(bundles) for item in events]
    assert unbatch_events("matrix", messages, layout) == expected


def encode_any_value(value):
    if isinstance(value, dict):
        return {
            "kvlistValue": {"values": [{"key": key, "value": encode_any_value(child)} for key, child in value.items()]}
        }
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_any_value, value))}}
    kinds = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    return {} if value is None else {kinds[type(value)]: value}


def flatten_value(path, value):
    if not isinstance(value, dict):
        return {path: value}
    return {name: leaf for key, child in value.items() for name, leaf in flatten_value(f"{path}.{key}", child).items()}


LEAVES = SCALARS | st.just('Value":') | st.lists(SCALARS, max_size=3)
MAPS = st.dictionaries(TEXTS, LEAVES | st.dictionaries(TEXTS, LEAVES | st.dictionaries(TEXTS, LEAVES)), max_size=3)


@more_examples
@given(st.lists(st.tuples(MAPS, st.lists(st.tuples(MAPS, LEAVES | MAPS), max_size=3)), min_size=1, max_size=3), LAYOUTS)
def test_an_otlp_export_flattens_into_its_records(exports, layout):
    def encode_key_values(values):
        return encode_any_value(values)["kvlistValue"]["values"]

    messages, expected = [], []
    for number, (resource, records) in enumerate(exports):
        logs = [
            {"attributes": encode_key_values(attributes), "body": encode_any_value(body)}
            for attributes, body in records
        ]
        scopes = [{"logRecords": logs}]
        messages.append(
            {"resourceLogs": [{"resource": {"attributes": encode_key_values(resource)}, "scopeLogs": scopes}]}
        )
        expected += [
            (
                number,
                flatten_value("resource", resource)
                | flatten_value("attributes", attributes)
                | flatten_value("body", body),
            )
            for attributes, body in records
        ]
    assert unbatch_events("otlp", messages, layout) == expected


KEYS = st.sampled_from(
    """resourceLogs scopeLogs logRecords resource scope attributes key value body kvlistValue arrayValue values
    stringValue timeUnixNano events producerId sourceRefs occurredAt specversion id type time context subject""".split()  # noqa: SIM905
)
SHAPES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))
CONTRACT = {"id": "c", "kind": "cadence", "window": "1m", "allowed_lateness": "0s"}
MESSAGES = st.one_of(
    SHAPES,
    SHAPES.map(lambda shape: {"producerId": shape, "events": [shape]}),
    SHAPES.map(lambda shape: {"resourceLogs": [shape, {"resource": shape, "scopeLogs": [shape]}]}),
    SHAPES.map(lambda shape: {"resourceLogs": [{"scopeLogs": [{"logRecords": [shape, {"body": shape}]}]}]}),
)


@given(st.sampled_from(list(ENVELOPES)), st.lists(MESSAGES, min_size=1, max_size=20), LAYOUTS)
def test_arbitrary_message_decodes_to_valid_records_or_refusal_reasons(format_, messages, layout):
    policy = {"policy": {"id": "p", "version": 1}, "input": {"format": format_}, "contract": [CONTRACT]}
    decoder = Decoder(Policy.model_validate(policy), "input")
    events = decoder.unbatch_lines(encode_lines(messages, layout))
    records = decoder.decode_lines(events, 2 * 10**15) if events.height else events
    assert records.height == events.height
    for record in records.iter_rows(named=True):
        assert record.get("reason") or record["occurred_at"] is not None
