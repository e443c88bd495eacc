"""The time ranges in which a roster's subjects are expected: from `valid_from` up to `valid_to`, both optional."""

import polars as pl
from polars import col

from ...columnar.hash_grouping import HashGroups
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ..windows import TumblingWindows
from .interfaces import RowCheck


def get_validity_bounds(population: pl.DataFrame) -> tuple[pl.Expr, pl.Expr]:
    """Return expressions for the start and the exclusive end of the time range in which each roster row applies.

    The start is `valid_from`, else `added_at`. The end is the earlier of `valid_to` and `deleted_at`. A bound that
    `population` lacks is unlimited, and a row with `replaced_at` has an empty range.
    """

    def get_timestamp_column(name: str) -> pl.Expr:
        """Return the column `name` of `population`, or nulls if it has no such column."""
        return col(name) if name in population else pl.repeat(None, pl.len(), dtype=pl.Int64)

    low = pl.coalesce(get_timestamp_column("valid_from"), get_timestamp_column("added_at")).fill_null(MIN_TIMESTAMP)
    high = pl.min_horizontal(get_timestamp_column("valid_to"), get_timestamp_column("deleted_at")).fill_null(
        MAX_TIMESTAMP
    )
    return low, pl.when(get_timestamp_column("replaced_at").is_null()).then(high).otherwise(low)


def get_validity_ranges(population: pl.DataFrame, group_key: pl.Expr) -> pl.DataFrame:
    """Return the ranges (series, subject, low, high) of `population`, whose `series` is `group_key`.

    No range is empty, and those of a subject do not overlap.
    """
    low, high = get_validity_bounds(population)
    ranges = population.select(group_key, "subject", low=low, high=high).filter(col("low") < col("high"))
    if "deleted_at" not in population:
        return ranges
    # Only a deleted row can overlap another: its subject was listed again, with an earlier `valid_from`.
    key = ["series", "subject"]
    deleted_subjects = population.filter(col("deleted_at").is_not_null()).select(group_key, "subject")
    mergeable = ranges.join(deleted_subjects, on=key, how="semi").sort(*key, "low")
    starts_range = (col("low") >= col("high").cum_max().shift().over(key)).fill_null(True)
    merged = mergeable.group_by(*key, range_index=starts_range.cum_sum()).agg(col("low").min(), col("high").max())
    return pl.concat([ranges.join(deleted_subjects, on=key, how="anti"), merged.drop("range_index")])


def find_changed_ranges(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Return the columns series, low and high: ranges that cover each timestamp at which `old` and `new` differ.

    Both frames have `series`, `low`, `high` and the same other columns. The cost follows the number of rows, not the
    length of their ranges.
    """
    key = [name for name in old.columns if name not in ("low", "high")]
    bounds = pl.concat(
        rows.select(*key, at=bound, direction=direction, weight=weight)
        for rows, weight in ((old, -1), (new, 1))
        for bound, direction in (("low", 1), ("high", -1))
    )
    unmatched = bounds.group_by(*key, "at", "direction").agg(col("weight").sum()).filter(col("weight") != 0)
    # The sum returns to 0 at the last bound of each key.
    differs = (col("direction") * col("weight")).cum_sum() != 0
    high = pl.when(differs).then(col("at").shift(-1)).otherwise("at")
    return unmatched.sort(*key, "at").select("series", low=col("at") - 1, high=high + 1)


def expand_to_windows(ranges: pl.DataFrame, windows: TumblingWindows, range_start: int, range_end: int) -> pl.DataFrame:
    """Clip `ranges` to `range_start` and `range_end`, and return each row once for every `window` that it overlaps."""
    return windows.expand_ranges(
        ranges.with_columns(col("low").clip(lower_bound=range_start), col("high").clip(upper_bound=range_end))
    )


def get_validity_checks(population: pl.DataFrame, subject: pl.Expr) -> list[RowCheck]:
    """Return checks that no range of `population` is empty, and that those of one `subject` do not overlap."""
    low, high = get_validity_bounds(population)
    # A window function over each of a million subjects takes seconds, and most rosters list each one once.
    has_repeats = HashGroups(population.select(subject).to_series()).find_repeats().any()
    previous_high = high.cum_max().shift().over(subject, order_by=low.alias("low")) if has_repeats else low
    return [
        (low >= high, "its `valid_to` is not after its `valid_from`"),
        (low < previous_high, "another row lists this subject for part of the same time"),
    ]


def get_max_expected_duration(population: pl.DataFrame | None, range_start: int, range_end: int) -> int:
    """Return the longest overlap, in microseconds, of a `population` row with `range_start` to `range_end`."""
    if population is None:
        return 0
    valid_from, valid_to = get_validity_bounds(population)
    overlap = valid_to.clip(upper_bound=range_end) - valid_from.clip(lower_bound=range_start)
    return int(population.select(overlap.max().fill_null(0)).item())
