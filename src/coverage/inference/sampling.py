"""Reads the first records of files or of a Kafka topic, and detects their format."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from polars import col
from pydantic import ValidationError

from ..columnar.frames import concat_frames, get_column_or_null
from ..errors import UsageError
from ..formats.envelopes.registry import ENVELOPES
from ..formats.envelopes.unbatching import JsonParser
from ..formats.files.jsonl import FileOpener
from ..formats.json_extraction import FILE_PATH, find_overnested_rows
from ..formats.sql_expressions import NULL_MARKERS
from ..policy import Policy
from ..sources.partitioned.registry import create_kafka_connector

MAX_SAMPLE_RECORDS = 30_000
_MAX_SAMPLE_BYTES = 48 << 20
_MAX_PATH_COUNT = 300
_TOPIC_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Sample:
    """The sampled events of an input, and their detected format."""

    format: str
    lines: pl.DataFrame
    """One line for each event, as the decoder's input."""
    texts: pl.DataFrame
    """A row for each event that is an object, and a column of texts for each path. A list is "[]"."""
    kafka_timestamps: pl.Series | None
    """The Kafka timestamp of each row of `texts`, in epoch microseconds. None for files."""


def sample_files(paths: Sequence[Path]) -> Sample:
    """Return a sample with an equal share of the first records of each file in `paths`."""
    with tempfile.TemporaryDirectory(prefix="coverage-") as temp_directory:
        files = [
            file
            for path in paths
            for file in FileOpener(Path(temp_directory), (), numeric_columns=None).open_path(path)
        ]
        max_rows, max_bytes = (limit // max(len(files), 1) + 1 for limit in (MAX_SAMPLE_RECORDS, _MAX_SAMPLE_BYTES))
        first_blocks = (next(file.iter_blocks(), None) for file in files)
        return _build_sample(
            concat_frames(_limit_lines(block.parse_lines(), max_rows, max_bytes) for block in first_blocks if block),
            paths[0],
        )


def _limit_lines(lines: pl.DataFrame, max_rows: int, max_bytes: int) -> pl.DataFrame:
    """Return the first `lines`, up to `max_rows` and about `max_bytes`."""
    preceding_bytes = col("text").str.len_bytes().cast(pl.Int64).cum_sum().shift(fill_value=0)
    return lines.head(max_rows).filter(preceding_bytes < max_bytes)


def sample_topic(topic: str, kafka: dict[str, str]) -> Sample:
    """Return a sample from the start of each partition of `topic`, with the `kafka` settings. Commits no offset."""
    # Headers are read only for CloudEvents, whose binary mode has its attributes there.
    policy_document = {"policy": {"id": "init", "version": 0}, "input": {"topics": topic, "format": "cloudevents"}}
    contract = {"id": "any", "kind": "cadence", "window": "1h", "allowed_lateness": "0s"}
    try:
        policy = Policy.model_validate(policy_document | {"kafka": kafka, "contract": [contract]})
    except ValidationError as error:
        raise UsageError(f"--kafka: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    lines, partitions, deadline = pl.DataFrame(), set[str](), time.monotonic() + _TOPIC_TIMEOUT_SECONDS
    with closing(create_kafka_connector(policy, {}, is_live=False)) as connector:
        while (
            lines.height < MAX_SAMPLE_RECORDS
            and lines.estimated_size() < 2 * _MAX_SAMPLE_BYTES
            and time.monotonic() < deadline
        ):
            poll_result = connector.poll(0.5, _MAX_SAMPLE_BYTES // 8, set())
            lines, partitions = (
                concat_frames([lines, *(rows for _, rows in poll_result.lines)]),
                partitions | set(poll_result.opened),
            )
            if partitions and poll_result.ended == partitions:
                break
    return _build_sample(lines.drop_nulls("raw").head(MAX_SAMPLE_RECORDS) if lines.height else lines, topic)


def _build_sample(lines: pl.DataFrame, origin: object) -> Sample:
    """Return the sample of `lines`, or raise a `UsageError` that names `origin` if none is a JSON object."""
    if lines.is_empty():
        raise UsageError(f"{origin} holds no record.")
    format_ = _detect_format(lines)
    if unbatch := ENVELOPES[format_].unbatch:
        lines = unbatch(JsonParser(), lines).head(MAX_SAMPLE_RECORDS)
    records = _parse_json_texts(lines["text"])
    objects = lines.filter(pl.Series([isinstance(record, dict) for record in records], dtype=pl.Boolean))
    if objects.is_empty():
        raise UsageError(f"{origin} holds no event that can be read. JSON objects, CSV, TSV and Parquet can.")
    rows = [dict(_iter_leaf_values(record)) for record in records if isinstance(record, dict)]
    paths = list({path: None for row in rows for path in row if path != FILE_PATH})[:_MAX_PATH_COUNT]
    texts = [pl.Series(path, [row.get(path) for row in rows], pl.String) for path in paths]
    timestamps = objects.select(get_column_or_null(objects, "timestamp", pl.Int64)).to_series()
    frame = pl.DataFrame([*texts, objects["file"].cast(pl.String).alias(FILE_PATH)])
    return Sample(format_, lines, frame, timestamps if timestamps.count() else None)


def _parse_json_texts(texts: pl.Series) -> list[Any]:
    """Return the parsed `texts`, with None for an invalid one. Numbers are kept as strings."""
    records = []
    for text in texts.clone().scatter(find_overnested_rows(texts), None):
        try:
            records.append(json.loads(text or "null", parse_int=str, parse_float=str, parse_constant=str))
        except ValueError:
            records.append(None)
    return records


def _detect_format(lines: pl.DataFrame) -> str:
    """Return the format whose signature keys most of the first `lines` have, or "plain"."""
    if "attributes" in lines and 2 * lines["attributes"].count() > lines.height:
        return "cloudevents"
    messages = (
        message[0] if message and isinstance(message, list) else message
        for message in _parse_json_texts(lines["text"].head(100))
    )
    objects = [message for message in messages if isinstance(message, dict)]
    for format_, envelope in ENVELOPES.items():
        match_count = sum(envelope.signature_keys <= message.keys() for message in objects)
        if envelope.signature_keys and 2 * match_count > len(objects):
            return format_
    return "plain"


def _iter_leaf_values(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and text of each leaf that a policy can name. A nested key with a dot cannot be named."""
    for key, value in record.items():
        if not key or not key.isprintable() or (prefix and "." in key):
            continue
        if isinstance(value, dict):
            yield from _iter_leaf_values(value, f"{prefix}{key}.") if "." not in key else ()
        elif isinstance(value, list | bool):
            yield prefix + key, "[]" if isinstance(value, list) else str(value).lower()
        elif value is not None and value not in NULL_MARKERS:
            yield prefix + key, value if value.isascii() else value.encode(errors="replace").decode()
