"""Summary statistics of a numeric column, as partial aggregates that can be merged across ticks and steps."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

PartialAggregates = dict[str, NDArray[Any]]
"""An array for each part of an aggregate, such as its count or its sum, with one element per group."""

# `offsets` and `squares` are summed relative to `origin`, one of the values, to avoid catastrophic cancellation.
_INITIAL_PARTS = {
    "count": 0,
    "sum": 0.0,
    "origin": 0.0,
    "offsets": 0.0,
    "squares": 0.0,
    "min": np.inf,
    "max": -np.inf,
    "first": 0.0,
    "first_at": MAX_TIMESTAMP,
    "last": 0.0,
    "last_at": MIN_TIMESTAMP,
}
_SIGNIFICANT_DIGITS = 13  # further digits depend on the order of addition


class Statistic:
    """Computes the count, sum, min, max, mean, standard deviation, first and last value of a numeric column.

    `name` is the input column, and `label` is the name of the output struct.
    """

    def __init__(self, name: str, label: str) -> None:
        self.name, self.label = name, label
        self.columns = {part: f"{name}.{part}" for part in _INITIAL_PARTS}
        self.initial_values = {self.columns[part]: value for part, value in _INITIAL_PARTS.items()}

    def _get_part_column(self, part: str) -> pl.Expr:
        """Return the accumulator column of the partial aggregate `part`, such as "count" or "sum"."""
        return col(self.columns[part])

    @np.errstate(over="ignore", invalid="ignore")
    def aggregate_readings(self, readings: pl.DataFrame, groups: NDArray[np.intp], group_count: int) -> list[pl.Series]:
        """Return the partial aggregates of `group_count` groups. `groups` has the group number of each of `readings`.

        Readings with the same `occurred_at` are ordered by row.
        """
        has_value = readings[self.name].is_not_null()
        values, event_times = (readings[name].filter(has_value).to_numpy() for name in (self.name, "occurred_at"))
        groups = groups[has_value.to_numpy()]
        parts = {part: np.full(group_count, initial) for part, initial in _INITIAL_PARTS.items()}
        for part, extreme, operands in (
            ("min", np.minimum, values),
            ("max", np.maximum, values),
            ("first_at", np.minimum, event_times),
            ("last_at", np.maximum, event_times),
        ):
            extreme.at(parts[part], groups, operands)
        parts["count"] = np.bincount(groups, minlength=group_count)
        parts["origin"] = np.where(parts["count"] > 0, parts["min"], 0.0)
        offsets = values - parts["origin"][groups]
        for part, addends in (("sum", values), ("offsets", offsets), ("squares", offsets * offsets)):
            parts[part] = np.bincount(groups, addends, group_count).astype(np.float64)
        for part, extreme, no_row in (("first", np.minimum, len(values)), ("last", np.maximum, -1)):
            ties, selected_rows = (
                np.flatnonzero(event_times == parts[f"{part}_at"][groups]),
                np.full(group_count, no_row),
            )
            extreme.at(selected_rows, groups[ties], ties)
            parts[part] = np.append(values, 0.0)[selected_rows]
        return [pl.Series(self.columns[part], numbers) for part, numbers in parts.items()]

    @staticmethod
    @np.errstate(over="ignore", invalid="ignore")
    def merge_parts(earlier: PartialAggregates, later: PartialAggregates) -> PartialAggregates:
        """Return the elementwise merge of two partial aggregates, where `later` follows `earlier` in input order."""
        origin = np.where(earlier["count"] > 0, earlier["origin"], later["origin"])
        shift = np.where(later["count"] > 0, later["origin"] - origin, 0.0)
        return {
            "count": earlier["count"] + later["count"],
            "sum": earlier["sum"] + later["sum"],
            "origin": origin,
            "offsets": earlier["offsets"] + later["offsets"] + later["count"] * shift,
            "squares": earlier["squares"] + later["squares"] + shift * (2 * later["offsets"] + later["count"] * shift),
            "min": np.minimum(earlier["min"], later["min"]),
            "max": np.maximum(earlier["max"], later["max"]),
            "first": np.where(later["first_at"] < earlier["first_at"], later["first"], earlier["first"]),
            "first_at": np.minimum(earlier["first_at"], later["first_at"]),
            "last": np.where(later["last_at"] >= earlier["last_at"], later["last"], earlier["last"]),
            "last_at": np.maximum(earlier["last_at"], later["last_at"]),
        }

    @cached_property
    def output_struct(self) -> pl.Expr:
        """The final statistics, as a struct. Without a reading, all fields but the count are null."""
        count, total = self._get_part_column("count"), self._get_part_column("sum")
        squared_deviations = (self._get_part_column("squares") - self._get_part_column("offsets") ** 2 / count).clip(
            lower_bound=0
        )
        results = {
            "min": self._get_part_column("min"),
            "max": self._get_part_column("max"),
            "sum": total.round_sig_figs(_SIGNIFICANT_DIGITS + 2),
            "mean": (total / count).round_sig_figs(_SIGNIFICANT_DIGITS),
            "stddev": pl.when(count > 1).then(
                (squared_deviations / (count - 1)).sqrt().round_sig_figs(_SIGNIFICANT_DIGITS - 1)
            ),
            "first": self._get_part_column("first"),
            "last": self._get_part_column("last"),
        }
        nullable_results = (pl.when(count > 0).then(result).alias(name) for name, result in results.items())
        return pl.struct(count.alias("count"), *nullable_results).alias(self.label)
