"""Serializes frames and results to JSON and CSV, with timestamps in UTC."""

import json
from dataclasses import is_dataclass
from datetime import datetime
from typing import Any

import polars as pl
import polars.selectors as cs
from polars import col

from .assessment.columns import ColumnType, list_public_names
from .timestamps import format_timestamp, format_timestamp_column, from_datetime

_JSON_COLUMNS = (*list_public_names(ColumnType.JSON), "records", "values")


def _convert_to_text_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with its datetime columns as RFC 3339 text, and its binary columns decoded as UTF-8."""
    decoded_columns = []
    for column in frame.select(cs.binary()):
        texts = [None if raw is None else raw.decode(errors="backslashreplace") for raw in column]
        decoded_columns.append(pl.Series(column.name, texts, pl.String))
    return frame.with_columns(format_timestamp_column(cs.datetime()), *decoded_columns)


def to_json_lines(frame: pl.DataFrame) -> pl.Series:
    """Return a JSON object for each row of `frame`. Columns that contain JSON text are embedded unquoted."""
    json_columns = [name for name in frame.columns if name in _JSON_COLUMNS]
    unclosed_object = pl.struct(pl.exclude(json_columns)).struct.json_encode().str.head(-1)
    embedded = [f',"{name}":' + col(name).fill_null("null") for name in json_columns]
    return _convert_to_text_columns(frame).select(pl.concat_str(unclosed_object, *embedded, pl.lit("}"))).to_series()


def to_json_array(frame: pl.DataFrame) -> str:
    """Return `frame` as a JSON array of objects, one per line."""
    return "[" + ",\n".join(to_json_lines(frame)) + "]"


def to_json_value(value: Any) -> Any:
    """Return `value`, a result of the Python API, converted recursively to JSON types."""
    if isinstance(value, pl.DataFrame):
        return json.loads(to_json_array(value))
    if isinstance(value, datetime):
        return format_timestamp(from_datetime(value))
    if is_dataclass(value) or isinstance(value, dict):
        members = value if isinstance(value, dict) else vars(value)
        return {name: to_json_value(member) for name, member in members.items()}
    return [to_json_value(member) for member in value] if isinstance(value, list | tuple) else value


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with an apostrophe before each text that a spreadsheet would evaluate as a formula."""
    return _convert_to_text_columns(frame).with_columns(cs.string().str.replace(r"^([=+\-@\t\r])", "'$1"))
