"""Half-open tumbling windows, aligned to a time zone, and the slots within them. Times are in microseconds."""

import polars as pl
from polars import col

from ..timestamps import DAY, HOUR, cast_to_datetime, parse_duration

_FIRST_MONDAY = 4 * DAY  # 1970-01-05, the origin of weekly windows


class TumblingWindows:
    """Computes the bounds of consecutive, non-overlapping windows of `length` (such as "1h" or "1mo") in `timezone`.

    Windows of up to an hour have a fixed length. Longer ones follow local time, so a day may have 23 hours.
    """

    def __init__(self, length: str, timezone: str | None) -> None:
        self._zone = timezone or "UTC"
        self._months = length if length.endswith("mo") else None
        self.length = 28 * DAY * int(length[:-2]) if self._months else parse_duration(length)
        """The nominal length. That of a calendar window may differ."""
        self._origin = _FIRST_MONDAY if self.length % (7 * DAY) == 0 else 0
        self._last_bounds = (0, 0)

    def get_start(self, timestamp: pl.Expr) -> pl.Expr:
        """Return the start of the window that contains `timestamp`."""
        if self.length <= HOUR:
            return timestamp - self._to_local_time(timestamp) % self.length
        return self._from_local_time(self._get_local_start(timestamp))

    def get_end(self, start: pl.Expr) -> pl.Expr:
        """Return the exclusive end of the window that begins at `start`."""
        if self.length <= HOUR:
            return start + self.length
        local_time = self._get_local_start(start)
        if self._months:
            return self._from_local_time(local_time.cast(pl.Datetime("us")).dt.offset_by(self._months).to_physical())
        return self._from_local_time(local_time + self.length)

    def get_bounds(self, timestamp: int) -> tuple[int, int]:
        """Return the start and the end of the window that contains `timestamp`."""
        if not self._last_bounds[0] <= timestamp < self._last_bounds[1]:
            window = pl.select(window=self.get_start(pl.lit(timestamp, pl.Int64)))
            self._last_bounds = window.with_columns(end=self.get_end(col("window"))).row(0)
        return self._last_bounds

    def expand_ranges(self, ranges: pl.DataFrame) -> pl.DataFrame:
        """Return each row of `ranges` once for every `window` that overlaps its half-open range [`low`, `high`)."""
        has_fixed_length = self.length <= HOUR or (self._zone == "UTC" and not self._months)
        stride = self.length if has_fixed_length else max(self.length // 2, HOUR) // 2
        sample_times = pl.int_ranges(self.get_start(col("low")), "high", stride)
        expanded = ranges.filter(col("low") < col("high")).with_columns(window=sample_times).explode("window")
        return (
            expanded
            if has_fixed_length
            else expanded.with_columns(self.get_start(col("window"))).unique(maintain_order=True)
        )

    def get_elapsed_time(self, timestamp: pl.Expr, every: pl.Expr) -> pl.Expr:
        """Return the microseconds from the window start in the column `window` to `timestamp`.

        They are measured in local time if the slot interval `every` is longer than an hour, else in UTC.
        """
        utc_elapsed = timestamp - col("window")
        if self._zone == "UTC" or self.length <= HOUR:
            return utc_elapsed
        local_elapsed = self._to_local_time(timestamp) - self._get_local_start(col("window"))
        return pl.when(every > HOUR).then(local_elapsed).otherwise(utc_elapsed)

    def to_slot_time(self, timestamp: pl.Expr, every: pl.Expr) -> pl.Expr:
        """Return `timestamp` in local time if the slot interval `every` is longer than an hour, else unchanged.

        On that time axis all slots have the same length, even across a daylight saving transition.
        """
        if self._zone == "UTC":
            return timestamp
        return pl.when(every > HOUR).then(self._to_local_time(timestamp)).otherwise(timestamp)

    def add_elapsed_time(self, elapsed: pl.Expr, every: pl.Expr) -> pl.Expr:
        """Return the timestamp that is `elapsed` after the column `window`. The inverse of `get_elapsed_time`."""
        by_local_time = self._from_local_time(self._get_local_start(col("window")) + elapsed)
        return pl.when(every > HOUR).then(by_local_time).otherwise(col("window") + elapsed)

    def _to_local_time(self, timestamp: pl.Expr) -> pl.Expr:
        """Convert the UTC `timestamp` to wall-clock time in the windows' time zone, in microseconds."""
        if self._zone == "UTC":
            return timestamp
        return cast_to_datetime(timestamp).dt.convert_time_zone(self._zone).dt.replace_time_zone(None).to_physical()

    def _get_local_start(self, timestamp: pl.Expr) -> pl.Expr:
        """Return the start, in local time, of the window that contains `timestamp`."""
        local_time = self._to_local_time(timestamp)
        if self._months:
            return local_time.cast(pl.Datetime("us")).dt.truncate(self._months).to_physical()
        return local_time - (local_time - self._origin) % self.length

    def _from_local_time(self, local_time: pl.Expr) -> pl.Expr:
        """Convert the wall-clock `local_time` to a UTC timestamp, in microseconds.

        An ambiguous local time gives its earliest timestamp. A nonexistent one is shifted forward.
        """
        if self._zone == "UTC":
            return local_time
        candidates = [(local_time + shift).cast(pl.Datetime("us")) for shift in (0, HOUR // 2, HOUR, DAY)]
        zoned = (
            time.dt.replace_time_zone(self._zone, ambiguous="earliest", non_existent="null") for time in candidates
        )
        return pl.coalesce(zoned).to_physical()
