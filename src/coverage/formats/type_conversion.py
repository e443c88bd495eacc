"""Converts extracted texts to typed values, with an error message for each text that cannot be converted."""

import polars as pl
from polars import col

from ..core.entries import SEPARATOR
from ..core.records import DECIMAL
from ..names import build_name_normalization
from ..policy.contracts import ValueKind
from ..policy.inputs import TimestampOptions
from ..timestamps import parse_duration
from .sql_expressions import NULL_MARKERS
from .timestamp_parsing import parse_timestamps

RowCheck = tuple[pl.Expr, pl.Expr | str]
"""A predicate that is true of an invalid row, and the refusal reason."""

MAX_KEY_BYTES = 1_000
_TEXT = col("text")
_CODE_POINT_PATTERN = r"(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f]|d[0-7]|[0-9a-cef][0-9a-f])[[:xdigit:]]{2}"
_ESCAPE_PATTERN = rf'\\(?:["\\/bfnrt]|u{_CODE_POINT_PATTERN})'
_ELEMENT_PATTERN = rf'(?-u:\s)*(?:"(?:[^"\\\x00-\x1f]|{_ESCAPE_PATTERN})+"|-?(?:0|[1-9][0-9]*))(?-u:\s)*'
_LIST_PATTERN = rf"\A\[(?: *|{_ELEMENT_PATTERN}(?:,{_ELEMENT_PATTERN})*)\]\z"  # a JSON array of strings or integers


def convert_texts(
    texts: pl.Series, kind: ValueKind, timestamp_options: TimestampOptions, config_path: str
) -> pl.DataFrame:
    """Return `texts` converted to `kind` in the column `value`, and the column `error` if any text is invalid.

    The caller prefixes each error, such as "is not a list of subjects", with the field's name. `config_path` names the
    policy table that sets `timestamp_options`.
    """
    frame = texts.to_frame("text")
    if kind == "list":
        return _convert_lists(frame)
    if kind == "text":
        return frame.select(value=pl.when(_TEXT != "").then("text") if (texts == "").any() else _TEXT)
    frame = frame.select(_TEXT.str.strip_chars()).select(pl.when(~_TEXT.is_in(NULL_MARKERS)).then("text"))
    if kind == "time":
        return parse_timestamps(frame["text"], timestamp_options, config_path)
    if kind == "date":  # unlike a timestamp, it needs no time zone; a month means its first day
        dates = frame["text"].str.replace(r"^([0-9]{4}-[0-9]{2})$", "${1}-01")
        date_options = timestamp_options.model_copy(update={"timezone": timestamp_options.timezone or "UTC"})
        return parse_timestamps(dates, date_options, config_path)
    if kind == "duration":
        return _convert_durations(frame)
    return _convert_numbers(frame, kind)


def _convert_durations(frame: pl.DataFrame) -> pl.DataFrame:
    """Parse the column `text` into `value`, a duration in microseconds. Add `error` if any text is invalid."""
    durations = {text: _parse_duration_or_none(text) for text in frame["text"].drop_nulls().unique()}
    value = _TEXT.replace_strict(durations, default=None, return_dtype=pl.Int64)
    is_invalid = value.is_null() & _TEXT.is_not_null()
    return _select_value_and_error(frame, value, is_invalid, 'is no duration, such as "90s" or "5m"')


def _convert_numbers(frame: pl.DataFrame, kind: ValueKind) -> pl.DataFrame:
    """Parse the column `text` into `value`. Add `error` if any text is invalid.

    `value` is a decimal if `kind` is "decimal", a non-negative integer if it is "count", and otherwise a finite float.
    """
    frame = frame.with_columns(number=_TEXT.cast(pl.Float64, strict=False))
    number = col("number")
    if kind == "decimal":
        value, is_valid = _TEXT.cast(DECIMAL, strict=False), number.abs() < 1e18
        error_message = "is no number of at most 18 digits, with a point before any decimals"
    elif kind == "count":
        value = number.cast(pl.Int64, strict=False)
        is_valid = number.is_finite() & (number >= 0) & (number == number.floor()) & (number < 2**53)
        error_message = "is no whole number of zero or more"
    else:
        value, is_valid = number, number.is_finite()
        error_message = "is no number (digits, with a point before any decimals)"
    is_invalid = _TEXT.is_not_null() & ~is_valid.fill_null(False)
    return _select_value_and_error(frame, pl.when(is_valid).then(value), is_invalid, error_message)


def _convert_lists(frame: pl.DataFrame) -> pl.DataFrame:
    """Parse the JSON arrays in the column `text` into `value`, lists of normalized names. Add `error` if any fails."""
    valid_rows = (
        frame.with_row_index()
        .filter(_TEXT.str.contains(_LIST_PATTERN))
        .with_columns(_TEXT.str.json_decode(pl.List(pl.String)))
    )
    valid_rows = valid_rows.with_columns(_TEXT.list.eval(build_name_normalization(pl.element())))
    invalid_elements = valid_rows.explode("text").filter(is_invalid_key(_TEXT) | (_TEXT == ""))
    valid_rows = valid_rows.join(invalid_elements, on="index", how="anti", maintain_order="left")
    # `gather` allocates the mean list length for every output row, so the mean must include the null rows.
    padded = pl.concat([valid_rows["text"], valid_rows["text"].clear(frame.height)], rechunk=True)
    lists = frame.with_columns(list=padded.gather(invert_row_indices(valid_rows["index"], frame.height)))
    return _select_value_and_error(
        lists, col("list"), (_TEXT != "") & col("list").is_null(), "is not a list of subjects"
    )


def invert_row_indices(rows: pl.Series, row_count: int) -> pl.Series:
    """Return a series of length `row_count` whose element i is the position of i in `rows`, or null if it is absent."""
    nulls = pl.repeat(None, row_count, dtype=pl.UInt32, eager=True)
    return nulls.scatter(rows, pl.int_range(len(rows), dtype=pl.UInt32, eager=True))


def is_invalid_key(text: pl.Expr) -> pl.Expr:
    """Return whether `text` is too long for a database index, or contains NUL or the group key's separator."""
    return (text.str.len_bytes() > MAX_KEY_BYTES) | text.str.contains(f"[\x00{SEPARATOR}]")


def _select_value_and_error(
    frame: pl.DataFrame, value: pl.Expr, is_invalid: pl.Expr, error_message: str
) -> pl.DataFrame:
    """Evaluate `value` on `frame`. If `is_invalid` holds for any rows, add `error` with `error_message` for those."""
    converted = frame.select(value=value, is_invalid=is_invalid)
    if not converted["is_invalid"].any():
        return converted.select("value")
    return converted.select("value", error=pl.when("is_invalid").then(pl.lit(error_message)))


def _parse_duration_or_none(text: str) -> int | None:
    """Return the duration `text` in microseconds, or None if it is invalid."""
    try:
        return parse_duration(text)
    except ValueError:
        return None


def find_first_violations(frame: pl.DataFrame, checks: list[RowCheck]) -> pl.Series | None:
    """Return, for each row of `frame`, the reason of the first of `checks` that it violates; None if no row does."""
    if not checks or frame.is_empty():
        return None
    # The reasons are formatted only for a batch that has a violation.
    if not frame.select(pl.any_horizontal(predicate for predicate, _ in checks).any()).item():
        return None
    reasons = (
        pl.when(predicate).then(pl.lit(reason) if isinstance(reason, str) else reason) for predicate, reason in checks
    )
    return frame.with_columns(reason=pl.coalesce(reasons))["reason"]
