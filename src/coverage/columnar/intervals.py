"""Splits overlapping intervals into disjoint ones."""

import numpy as np
import polars as pl
from polars import col

from ..timestamps import MAX_TIMESTAMP
from .scans import is_run_start
from .sorting import sort_by_columns


def split_intervals_by_min(ranges: pl.DataFrame, key: str, value: str) -> pl.DataFrame:
    """Return disjoint intervals for each `key`, each with the minimum `value` of the `ranges` that contain it.

    `ranges` are half-open from `low` to `high`, and none is empty. The result has the columns `key`, low, high and
    `value`, and is sorted by the first two.
    """
    endpoints = pl.concat([ranges.select(key, at="low"), ranges.select(key, at="high")]).with_row_index()
    endpoints = sort_by_columns(endpoints, key, "at").with_columns(cut=is_run_start(key) | is_run_start("at"))
    cuts = endpoints.filter("cut")
    cut_indexes = np.empty(endpoints.height, np.int64)
    cut_indexes[endpoints["index"].to_numpy()] = endpoints["cut"].cum_sum().to_numpy() - 1
    start_indexes, stop_indexes, values = (
        cut_indexes[: ranges.height],
        cut_indexes[ranges.height :],
        ranges[value].to_numpy(),
    )
    # A reversed sparse table: a range is two blocks of 2**level cuts, and a block pushes its value down to its halves.
    levels = np.log2(stop_indexes - start_indexes).astype(np.int64)
    minima = np.full(cuts.height, MAX_TIMESTAMP)
    for level in range(int(levels.max(initial=0)), -1, -1):
        block_size, is_at_level = 1 << level, levels == level
        minima[block_size:] = np.minimum(minima[block_size:], minima[:-block_size])
        np.minimum.at(minima, start_indexes[is_at_level], values[is_at_level])
        np.minimum.at(minima, stop_indexes[is_at_level] - block_size, values[is_at_level])
    intervals = cuts.select(key, pl.Series(value, minima), low="at").filter(is_run_start(key) | is_run_start(value))
    return intervals.with_columns(high=col("low").shift(-1)).filter(col(value) < MAX_TIMESTAMP)
