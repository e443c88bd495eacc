"""Stable sorts by integer keys, several times faster than those of NumPy and Polars."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray


def sort_by_leading_bits(keys: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """Sort `keys` by their high bits only, and return the sorted keys and the original row index of each.

    The lowest `len(keys).bit_length()` bits are ignored, and are all 1 in the returned keys.

    The row index is packed into the low bits during the sort, because `argsort` is slower than `sort`.
    """
    index_mask = np.uint64((1 << len(keys).bit_length()) - 1)
    packed = keys & ~index_mask
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    row_indexes = (packed & index_mask).view(np.intp)
    packed |= index_mask
    return packed, row_indexes


def compute_sort_order(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Return the row indexes that sort `keys`, in a third of the time of a stable `argsort`."""
    unused_bits = min(63, 64 - int(keys.max(initial=0)).bit_length())
    leading, order = sort_by_leading_bits(keys << np.uint64(unused_bits) if unused_bits else keys)
    if unused_bits < len(keys).bit_length():  # keys that differ only in the row index bits are unsorted
        tied = np.flatnonzero(leading[1:] == leading[:-1])
        if (keys.take(order.take(tied)) > keys.take(order.take(tied + 1))).any():
            return order.take(np.argsort(keys.take(order), kind="stable"))
    return order


def compute_lexical_order(major: NDArray[Any], minor: NDArray[Any]) -> NDArray[np.intp]:
    """Return the row indexes sorted by `major`, then by `minor`, then by input order."""
    if not len(major):
        return np.empty(0, np.intp)
    major_keys, minor_keys = ((values.astype(np.int64) - values.min()).view(np.uint64) for values in (major, minor))
    minor_bit_count = int(minor_keys.max()).bit_length()
    if int(major_keys.max()).bit_length() + minor_bit_count <= 64:
        return compute_sort_order(major_keys << np.uint64(minor_bit_count) | minor_keys)
    order = compute_sort_order(minor_keys)
    return order.take(compute_sort_order(major_keys.take(order)))


def sort_by_columns(frame: pl.DataFrame, major: str, minor: str) -> pl.DataFrame:
    """Return `frame` stably sorted by the integer columns `major` and `minor`, which must have no nulls."""
    return frame.rechunk()[compute_lexical_order(frame[major].to_numpy(), frame[minor].to_numpy())]


def is_in_order(keys: pl.DataFrame) -> bool:
    """Return whether the rows of `keys` are sorted by its integer columns, with nulls first."""
    is_tied = np.ones(max(0, keys.height - 1), np.bool_)
    for column in keys:
        values = (column.cast(pl.Int64).fill_null(-(2**63)) if column.has_nulls() else column).to_numpy()
        if (is_tied & (values[1:] < values[:-1])).any():
            return False
        is_tied &= values[1:] == values[:-1]
    return True


def compute_prefix_order(texts: pl.Series) -> NDArray[np.integer]:
    """Return row indexes that sort `texts` approximately, which is enough for locality in a B-tree.

    The sort key is the eight bytes after the common prefix, or the whole text if those have too few distinct values.
    """
    if texts.is_empty():
        return np.empty(0, np.uint32)
    extremes = texts.to_frame("text").select(low=pl.col("text").min(), high=pl.col("text").max())
    min_text, max_text = extremes.cast(pl.Binary).row(0)
    byte_pairs = enumerate(zip(min_text, max_text, strict=False))
    common_length = next((index for index, (low, high) in byte_pairs if low != high), len(min_text))
    padded = pl.lit(texts).cast(pl.Binary).bin.slice(common_length, 8) + pl.lit(bytes(8))
    sort_keys = pl.select(padded.bin.head(8).bin.reinterpret(dtype=pl.UInt64, endianness="big")).to_series()
    if sort_keys.approx_n_unique() * 100 > len(texts):  # type: ignore[operator]
        return compute_sort_order(sort_keys.to_numpy())
    return texts.arg_sort().to_numpy()
