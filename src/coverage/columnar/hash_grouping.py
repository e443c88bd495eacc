"""Hash group-by. Sorting the hashes of rows is several times faster than sorting or grouping strings."""

from functools import reduce
from operator import xor
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from .sorting import sort_by_leading_bits


class HashGroups:
    """Groups the rows that have equal values in all `columns`, and computes aggregates for each group.

    Rows are sorted by the leading bits of one hash. A second, 64-bit hash separates the groups that collide in it.
    """

    def __init__(self, *columns: pl.Series) -> None:
        def hash_rows(seed: int) -> NDArray[np.uint64]:
            """Return a 64-bit hash of each row: the XOR of its column hashes, each with a seed derived from `seed`."""
            return reduce(xor, (column.hash(seed + number).to_numpy() for number, column in enumerate(columns)))

        row_count = len(columns[0])
        keys, order = sort_by_leading_bits(hash_rows(1 << 8))
        starts, second_hashes = np.ones(row_count, np.bool_), hash_rows(2 << 8).take(order)
        np.not_equal(keys[1:], keys[:-1], out=starts[1:])
        if (is_collision := (second_hashes[1:] != second_hashes[:-1]) & ~starts[1:]).any():
            colliding = np.flatnonzero(np.isin(keys, keys[1:][is_collision]))
            separated = colliding[np.lexsort((second_hashes[colliding], keys[colliding]))]
            order[colliding], second_hashes[colliding] = order[separated], second_hashes[separated]
            starts[1:] |= second_hashes[1:] != second_hashes[:-1]
        self.order = order
        """The row indexes, sorted by group and then by input order."""
        self._starts = np.flatnonzero(starts)
        self.firsts = order.take(self._starts)
        """The index of each group's first row."""
        self.numbers = np.empty(row_count, np.intp)
        """The group number of each row."""
        starts[:1] = False
        self._ordered_numbers = np.cumsum(starts)
        self.numbers[order] = self._ordered_numbers

    def find_repeats(self) -> pl.Series:
        """Return a mask of the rows that are not the first of their group."""
        is_repeat = np.ones(len(self.order), np.bool_)
        is_repeat[self.firsts] = False
        return pl.Series(is_repeat)

    def find_last_rows(self) -> pl.Series:
        """Return a mask of the rows that are the last of their group."""
        is_last = np.zeros(len(self.order), np.bool_)
        is_last[self.order.take(self._starts - 1)] = True
        return pl.Series(is_last)

    def compute_sums(self, values: pl.Series) -> NDArray[np.int64]:
        """Return the sum of `values` for each group. A null counts as 0."""
        totals = np.zeros(len(self.firsts), np.int64)
        is_nonzero = values if values.dtype == pl.Boolean else values != 0
        if is_nonzero.any():
            np.add.at(totals, self._get_group_numbers(is_nonzero), values.filter(is_nonzero).cast(pl.Int64).to_numpy())
        return totals

    def compute_maxima(self, values: pl.Series, initial: int) -> NDArray[np.int64]:
        """Return the maximum of `initial` and the non-null `values` for each group."""
        maxima = np.full(len(self.firsts), initial)
        np.maximum.at(
            maxima, self._get_group_numbers(values.is_not_null()), values.drop_nulls().cast(pl.Int64).to_numpy()
        )
        return maxima

    def _get_group_numbers(self, mask: pl.Series) -> NDArray[np.intp]:
        """Return the group number of each row for which `mask` is true."""
        return pl.Series(self.numbers).filter(mask).to_numpy()  # several times faster than NumPy's masks

    def compute_presence_deltas(self, deltas: NDArray[Any]) -> NDArray[np.int8]:
        """Return, for each row, whether its element of `deltas` makes its group present (+1) or absent (-1), else 0.

        A group is present while the running sum of its `deltas`, in input order, is positive.
        """
        sorted_deltas = deltas.take(self.order)
        running_sums = np.cumsum(sorted_deltas, dtype=np.int32)
        running_sums -= (running_sums.take(self._starts) - sorted_deltas.take(self._starts)).take(self._ordered_numbers)
        presence_deltas = np.empty(len(deltas), np.int8)
        presence_deltas[self.order] = (running_sums > 0).view(np.int8) - (running_sums > sorted_deltas).view(np.int8)
        return presence_deltas
