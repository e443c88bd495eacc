"""Segmented scans: cumulative expressions over runs of adjacent rows."""

from functools import cache

import polars as pl
from polars import col


def compute_running_sum(value: pl.Expr, starts: pl.Expr) -> pl.Expr:
    """Return the cumulative sum of the integer `value`, restarted at each row where `starts` is true."""
    total = value.cum_sum()
    return total - pl.when(starts).then(total - value).forward_fill()


def compute_running_max(value: pl.Expr, group: pl.Expr) -> pl.Expr:
    """Return the cumulative maximum of `value` in each `group`, an ascending integer. Faster than a window function."""
    offset = group.cast(pl.Int128) * pl.lit(2**64, pl.Int128)
    return ((offset + value).cum_max() - offset).cast(pl.Int64)


@cache
def is_run_start(name: str) -> pl.Expr:
    """Return whether a row is the first of a run of equal values in the column `name`."""
    return col(name).ne_missing(col(name).shift())
