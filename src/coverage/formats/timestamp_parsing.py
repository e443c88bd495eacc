"""Parses timestamps in common formats. An ambiguous one is refused, with the policy key that resolves it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import polars as pl
from polars import col

from ..errors import UsageError
from ..policy.inputs import TimestampOptions
from ..timestamps import HOUR, MINUTE, SECOND

_TEXT = col("text")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_YEAR, _DAY, _MONTH = r"(?P<year>[0-9]{4})", r"(?P<day>[0-9]{1,2})", r"(?P<month>[0-9]{1,2})"
_NAMED_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_FRACTION = r"(?:[.,](?P<fraction>[0-9]+))?"
_ZONE = r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)?"
_TIME_OF_DAY_PATTERN = (
    rf"(?:(?:t ?|,? +)(?P<hour>[0-9]{{1,2}})[:.](?P<minute>[0-9]{{2}})(?:[:.](?P<second>[0-9]{{2}}){_FRACTION})?"
    rf" ?(?P<half>[ap]m)?{_ZONE})?"
)
_COMPACT_PATTERN = (
    r"(?P<year>(?:19|20)[0-9]{2})(?P<month>0[1-9]|1[0-2])(?P<day>[0-3][0-9])"
    rf"(?:t?(?P<hour>[0-9]{{2}})(?P<minute>[0-9]{{2}})(?:(?P<second>[0-9]{{2}}){_FRACTION})?{_ZONE})?"
)
_ISO_TEMPLATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}%s(?:[01][0-9]|2[0-3]):[0-9]{2}:[0-5][0-9]"
_MIN_PARSED_TIMESTAMP, _MAX_PARSED_TIMESTAMP = -62_135_596_800 * SECOND, 253_402_300_799 * SECOND  # years 1 to 9999
# Excludes five digits (a spreadsheet's day number), and digits that form a compact date of the 1900s or 2000s.
_EPOCH_PATTERN = (
    r"[0-9]{1,4}|[0-9]{6,7}|[0-9]{9,11}|[0-9]{13}|[0-9]{15,19}|[03-9][0-9]{7}|(?:[03-9][0-9]|1[0-8]|2[1-9])[0-9]{10}"
)
_SPREADSHEET_SERIAL_PATTERN = r"[0-9]{5}(?:[.,][0-9]+)?"
_AMBIGUOUS_DATE_PATTERN = r"[0-9]{1,2}[/-][0-9]{1,2}[/-][0-9]{4}"


@dataclass(frozen=True)
class _TimestampFormat:
    """A regular expression, and the parser of the texts that match it."""

    pattern: str
    parse: Callable[[pl.DataFrame], pl.DataFrame]
    """Maps `text` to `local_time` and its UTC `offset` (null if the text has none), both in microseconds."""


def _build_local_format(pattern: str, strptime_format: str) -> _TimestampFormat:
    """Return a timestamp format for texts that match `pattern` and have no UTC offset, using `strptime_format`."""
    local_time = _TEXT.str.to_datetime(strptime_format, time_unit="us", strict=False, cache=False).to_physical()
    return _TimestampFormat(pattern, lambda texts: texts.select(local_time=local_time, offset=pl.lit(None, pl.Int64)))


def _parse_epoch(texts: pl.DataFrame) -> pl.DataFrame:
    """Parse the epoch numbers in the column `text` into `local_time` (microseconds) and an `offset` of zero.

    The unit is seconds below 1e11, milliseconds below 1e14, microseconds below 1e17, and otherwise nanoseconds.
    """
    numbers = texts.select(whole=_TEXT.cast(pl.Int64, strict=False), millionths=0)
    if numbers["whole"].has_nulls():
        parts = _TEXT.str.split_exact(".", 1).struct
        numbers = texts.select(
            whole=parts.field("field_0").cast(pl.Int64, strict=False),
            millionths=parts.field("field_1").str.pad_end(6, "0").str.head(6).cast(pl.Int64).fill_null(0),
        )
    whole, millionths = col("whole"), col("millionths")
    timestamp = (
        pl.when(whole < 10**11)
        .then(whole * SECOND + millionths)
        .when(whole < 10**14)
        .then(whole * 1_000 + millionths // 1_000)
        .when(whole < 10**17)
        .then(whole)
        .otherwise(whole // 1_000)
    )
    return numbers.select(local_time=timestamp, offset=pl.lit(0, pl.Int64))


def _build_regex_format(pattern: str) -> _TimestampFormat:
    """Return a format that is parsed from the named groups of `pattern`."""

    def parse_parts(texts: pl.DataFrame) -> pl.DataFrame:
        """Parse the column `text` into `local_time` (null if invalid) and its UTC `offset`, both in microseconds."""
        parts = texts.select(_TEXT.str.to_lowercase().str.extract_groups(f"^(?:{pattern})$")).unnest("text")
        year, day, hour, minute, second = (
            col(name).cast(pl.Int64).fill_null(0) for name in ("year", "day", "hour", "minute", "second")
        )
        month = col("month").replace({name: str(number + 1) for number, name in enumerate(_MONTHS)})
        date = pl.format("{}-{}-{}", "year", month, day).str.to_date("%Y-%m-%d", strict=False)
        fraction = col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64).fill_null(0)
        is_end_of_day = (hour == 24) & (minute + second + fraction == 0)
        is_valid = ((hour < 24) | is_end_of_day) & (minute < 60) & (second <= 60) & (year > 0)
        if "half" in parts:
            is_valid &= col("half").is_null() | hour.is_between(1, 12)
            hour = pl.when(col("half").is_null()).then(hour).otherwise(hour % 12 + (col("half") == "pm") * 12)
        local_time = (
            date.cast(pl.Datetime("us")).to_physical() + hour * HOUR + minute * MINUTE + second * SECOND + fraction
        )
        digits = col("zone").str.replace_all(r"[^0-9]", "").str.pad_end(4, "0").cast(pl.Int64)
        sign = 1 - 2 * col("zone").str.contains("-", literal=True).cast(pl.Int64)
        offset = (digits // 100 * HOUR + digits % 100 * MINUTE) * sign
        return parts.select(local_time=pl.when(is_valid).then(local_time), offset=offset)

    return _TimestampFormat(f"(?i:{pattern})", parse_parts)


def _list_formats(date_order: str | None) -> list[_TimestampFormat]:
    """Return the supported timestamp formats. Dates such as 01/02/2026 need a `date_order` of "dmy" or "mdy".

    Formats that match the same text give the same timestamp, so their order does not affect the result.
    """
    pattern_by_date_order = {"dmy": rf"{_DAY}[/-]{_MONTH}[/-]{_YEAR}", "mdy": rf"{_MONTH}[/-]{_DAY}[/-]{_YEAR}"}
    dates = [
        rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
        rf"{_DAY}\.{_MONTH}\.{_YEAR}",
        rf"{_WEEKDAY}{_DAY}[ -]{_NAMED_MONTH}[ -]{_YEAR}",
        rf"{_WEEKDAY}{_NAMED_MONTH} {_DAY},? {_YEAR}",
        *([pattern_by_date_order[date_order]] if date_order else []),
    ]
    return [
        _build_local_format(
            _ISO_TEMPLATE % " " + r"(?:\.[0-9]{1,9})?",
            "%Y-%m-%d %H:%M:%S%.f",
        ),
        _build_local_format(
            _ISO_TEMPLATE % "T" + r"(?:\.[0-9]{1,9})?",
            "%Y-%m-%dT%H:%M:%S%.f",
        ),
        _TimestampFormat(rf"(?:{_EPOCH_PATTERN})(?:\.[0-9]+)?", _parse_epoch),
        _build_regex_format(_COMPACT_PATTERN),
        *(_build_regex_format(date + _TIME_OF_DAY_PATTERN) for date in dates),
    ]


def build_rfc3339_sql(text: str) -> str:
    """Return SQL that parses the SQL expression `text` to epoch microseconds if it is RFC 3339, and else is null.

    DuckDB's cast accepts more than RFC 3339, so the syntax is checked first.
    """
    pattern = _ISO_TEMPLATE % "[T ]" + r"(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?)"
    has_four_digit_year = f"prefix({text}, '20') AND strpos({text}, '-') = 5"
    is_utc_milliseconds = f"strlen({text}) = 24 AND suffix({text}, 'Z') AND {has_four_digit_year}"
    is_rfc3339 = f"({is_utc_milliseconds}) OR regexp_full_match({text}, '{pattern}')"
    timestamp = f"epoch_us(try_cast({text} AS TIMESTAMPTZ))"
    return f"CASE WHEN strlen({text}) < 20 THEN NULL WHEN {is_rfc3339} THEN {timestamp} END"  # no epoch is that long


def parse_timestamps(texts: pl.Series, options: TimestampOptions, config_path: str) -> pl.DataFrame:
    """Return `texts` as epoch microseconds in the column `value`; and the column `error` if any text is invalid.

    `config_path` names the table that sets `options`, for the error messages.
    """
    unparsed = texts.to_frame("text").with_row_index().drop_nulls()
    values = pl.repeat(None, len(texts), dtype=pl.Int64, eager=True)
    error_frames = []
    first_text = unparsed["text"][0][:64] if unparsed.height else ""
    # Each format parses the rows that the previous ones left, so that of the first text is tried first.
    formats = sorted(
        _list_formats(options.date_order), key=lambda format_: not re.fullmatch(format_.pattern, first_text)
    )
    for format_ in formats:
        if unparsed.is_empty():
            break
        is_match = unparsed["text"].str.contains(f"^(?:{format_.pattern})$")
        matching, unparsed = unparsed.filter(is_match), unparsed.filter(~is_match)
        if matching.height:
            parsed = _convert_to_utc(format_.parse(matching), options.timezone, config_path).with_columns(
                matching["index"]
            )
            values = (
                parsed["value"] if matching.height == len(texts) else values.scatter(parsed["index"], parsed["value"])
            )
            error_frames.append(parsed.drop_nulls("error").select("index", "error"))
    if unparsed.height:
        error_frames.append(unparsed.select("index", error=_describe_unknown_format(config_path)))
    result = values.to_frame("value")
    if error_frames and (errors := pl.concat(error_frames)).height:
        nulls = pl.repeat(None, len(texts), dtype=pl.String, eager=True)
        return result.with_columns(error=nulls.scatter(errors["index"], errors["error"]))
    return result


def _describe_unknown_format(config_path: str) -> pl.Expr:
    """Return the error message for a `text` that matches no format."""
    return (
        pl.when(_TEXT.str.contains(f"^{_AMBIGUOUS_DATE_PATTERN}"))
        .then(pl.lit(f'may put the day or the month first; set `date_order` in {config_path} to "dmy" or "mdy"'))
        .when(_TEXT.str.contains(f"^{_SPREADSHEET_SERIAL_PATTERN}$"))
        .then(pl.lit("looks like a spreadsheet's day number; save it as a date"))
        .otherwise(pl.lit("is no time (RFC 3339 or epoch)"))
    )


def _convert_to_utc(parsed: pl.DataFrame, timezone: str | None, config_path: str) -> pl.DataFrame:
    """Convert the columns `local_time` and `offset` of `parsed` to `value` (UTC epoch microseconds) and `error`.

    Rows with a null `offset` are interpreted in `timezone`. `config_path` names the policy table in error messages.
    """
    value = col("local_time") - col("offset")
    if timezone and parsed["offset"].has_nulls():
        local_time = col("local_time").cast(pl.Datetime("us"))
        localized = local_time.dt.replace_time_zone(timezone, ambiguous="null", non_existent="null")
        value = pl.coalesce(value, localized.to_physical())
    is_in_range = col("value").is_between(_MIN_PARSED_TIMESTAMP, _MAX_PARSED_TIMESTAMP)
    converted = parsed.with_columns(value=value).with_columns(pl.when(is_in_range).then("value"))
    if not converted["value"].has_nulls():
        return converted.select("value", error=pl.lit(None, pl.String))
    if timezone:
        local_time_error = f"is ambiguous: {timezone} repeats or skips that time"
    else:
        local_time_error = f"has no offset; set `timezone` in {config_path}"
    has_no_offset = col("local_time").is_not_null() & col("offset").is_null()
    error = pl.when(has_no_offset).then(pl.lit(local_time_error)).otherwise(pl.lit("is no real time"))
    return converted.select("value", error=pl.when(col("value").is_null()).then(error))


def parse_timestamp_argument(value: datetime | str | None, option: str, timezone: str | None = None) -> int | None:
    """Return `value` in epoch microseconds, or raise a `UsageError` that names `option`.

    `timezone` applies to a value without an offset.
    """
    if value is None:
        return None
    text = value if isinstance(value, str) else value.isoformat()
    options = TimestampOptions(timezone=timezone)
    parsed = parse_timestamps(pl.Series([text.strip()]), options, "the policy's input, or add Z or an offset")
    if "error" in parsed:
        raise UsageError(f'{option}: "{text}" {parsed["error"][0]}.')
    return int(parsed["value"][0])
