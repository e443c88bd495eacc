"""Timestamps (since the Unix epoch) and durations, in integer microseconds. A tick is a timestamp on a whole second."""

import re
from datetime import UTC, datetime, timedelta
from itertools import dropwhile
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
# Sentinel ticks outside the range of real times. Adding a duration to one does not overflow 64 bits.
MIN_TIMESTAMP = -(10**18)
MAX_TIMESTAMP = 10**18

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS_BY_UNIT = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1_000}
_DURATION_PART_PATTERN = r"(\d+)\s*(ms|[wdhms])"
_MAX_DURATION = 36_500 * DAY

TimestampLike = TypeVar("TimestampLike", int, pl.Expr, NDArray[np.int64])


def ceil_to_tick(timestamp: TimestampLike) -> TimestampLike:
    """Return the first tick at or after `timestamp`."""
    return (timestamp + (SECOND - 1)) // SECOND * SECOND


def floor_to_tick(timestamp: int) -> int:
    """Return the last tick at or before `timestamp`."""
    return timestamp // SECOND * SECOND


def from_datetime(value: datetime) -> int:
    """Return the timestamp of the timezone-aware `value`."""
    return (value - _EPOCH) // timedelta(microseconds=1)


def to_datetime(timestamp: int) -> datetime:
    """Return `timestamp` as a datetime in UTC."""
    return _EPOCH + timedelta(microseconds=timestamp)


def cast_to_datetime(timestamp: pl.Expr) -> pl.Expr:
    """Return the integer expression `timestamp` (microseconds since the epoch) as a Polars UTC datetime."""
    return timestamp.cast(pl.Datetime("us", "UTC"))


def format_timestamp_column(timestamp: pl.Expr) -> pl.Expr:
    """Return `timestamp` as RFC 3339 text in UTC, with a fraction only if it is not zero."""
    return cast_to_datetime(timestamp).dt.strftime("%Y-%m-%dT%H:%M:%S%.fZ")


def format_timestamp(timestamp: int) -> str:
    """Return `timestamp` (microseconds since the epoch) as RFC 3339 text in UTC, with a fraction only if non-zero."""
    return str(pl.select(format_timestamp_column(pl.lit(timestamp))).item())


def parse_duration(text: object) -> int:
    """Return the microseconds of a `text` such as "1h 30m". Raise `ValueError` if it is invalid or over 100 years."""
    if not isinstance(text, str) or not re.fullmatch(rf"(\s*{_DURATION_PART_PATTERN})+\s*|0", text):
        raise ValueError(f'{text!r} is no duration; write it as "90s", "20m", "24h" or "7d"')
    duration = sum(
        int(number) * _MICROSECONDS_BY_UNIT[unit] for number, unit in re.findall(_DURATION_PART_PATTERN, text)
    )
    if duration > _MAX_DURATION:
        raise ValueError(f"{text} is longer than the limit of 100 years")
    return duration


def format_age(age: int) -> str:
    """Return `age` (microseconds) in its two largest units, such as "2d 3h"."""
    seconds = max(age, 0) // SECOND
    counts = {"d": seconds // 86_400, "h": seconds // 3_600 % 24, "m": seconds // 60 % 60, "s": seconds % 60}
    parts = list(dropwhile(lambda part: not part[1], counts.items()))[:2]
    return " ".join(f"{count}{unit}" for unit, count in parts if count) or "0s"


def format_duration(duration: int) -> str:
    """Return `duration` (microseconds) in the largest unit that divides it, such as "90m"."""
    unit = next(unit for unit in ("d", "h", "m", "s", "ms") if duration % _MICROSECONDS_BY_UNIT[unit] == 0)
    return f"{duration // _MICROSECONDS_BY_UNIT[unit]}{unit}" if duration else "0s"
