"""Counts the expected, the filled and the waived slots of a cadence's scopes.

A *position* numbers the slots of all scope versions in one order: by version, and then by slot index.
"""

from functools import cache

import numpy as np
import polars as pl
from polars import col

from ....columnar.frames import concat_frames, drop_columns
from ....columnar.intervals import split_intervals_by_min
from ....columnar.scans import is_run_start
from ....columnar.sorting import compute_sort_order, sort_by_columns
from ...accumulators import VERSION_TICK_COLUMNS, get_counter_deltas, is_known_by
from ...entries import Role, compute_fingerprint, has_role
from ...statistics import Statistic
from ...waivers import ContractWaivers
from ..base import join_version_columns
from .slots import SlotGrid, get_slot_timestamp

_MAX_SLOTS_PER_WINDOW = 2**32
_MIN_POSITION = -_MAX_SLOTS_PER_WINDOW  # lower than the position of any slot


class SlotCounter:
    """Counts the expected, filled and waived slots of cadence scopes, by matching readings to expected ranges.

    The parameters `entries` and `versions` of its methods are described in `ScopeAggregator.compute_deltas`.
    """

    def __init__(self, slots: SlotGrid, waivers: ContractWaivers, has_input_ended: bool) -> None:
        self._slots, self._waivers, self._has_input_ended = slots, waivers, has_input_ended

    def compute_deltas(
        self, entries: pl.DataFrame, versions: pl.DataFrame, statistics: tuple[Statistic, ...]
    ) -> pl.DataFrame:
        """Return the change that each of `entries` makes to the slot counts and fingerprints of its scope version.

        Each row has `version` and `tick`. The row of a counted reading also has its value for each of `statistics`.
        """
        expected_ranges = self._select_expected_ranges(entries, versions)
        readings = self._annotate_readings(entries, versions)
        readings = readings.with_columns(position=pl.when("resolves_slot").then(_get_slot_position("slot")))
        is_counted, is_first_reading = col("is_counted"), col("is_first_in_slot")
        if (entries["role"] == Role.OPTIONAL_SLOT).any():
            readings = readings.sort("tick", maintain_order=True)
            is_first_reading = pl.when(is_counted).then("position").is_first_distinct()
        readings = readings.hstack(_match_expected_ranges(readings["position"], expected_ranges))

        resolves_expected_slot = col("is_first_in_slot") & col("expected_at").is_not_null()
        resolves_on_arrival = resolves_expected_slot & (col("expected_at") <= col("tick"))
        is_observed = is_counted & (is_first_reading | col("slot").is_null())
        values = [pl.when(is_counted).then(statistic.name) for statistic in statistics]
        has_value = pl.any_horizontal(False, *(value.is_not_null() for value in values))
        reading_deltas = join_version_columns(readings, versions, "deadline").select(
            col(*VERSION_TICK_COLUMNS, "occurred_at"),
            *values,
            observed=is_observed,
            known_by_deadline=is_observed & is_known_by(col("deadline")),
            resolved_slots=resolves_on_arrival,
            **_compute_missing_deltas("slot", col("slot") + 1, pl.when(resolves_on_arrival).then(-1)),
            readings_fingerprint=pl.when(has_value).then(compute_fingerprint(col("record"))),
            expected_slots=pl.lit(0, pl.Int64),
            **get_counter_deltas(pl.lit(True)),
        )
        # A reading may arrive before its slot is expected. It then resolves the slot as that becomes expected.
        deferred_deltas = readings.filter(resolves_expected_slot & ~resolves_on_arrival).select(
            "version",
            tick="expected_at",
            resolved_slots=True,
            **_compute_missing_deltas("slot", col("slot") + 1, pl.lit(-1)),
        )
        range_deltas = expected_ranges.select(
            *VERSION_TICK_COLUMNS,
            expected_slots=col("high") - col("low"),
            **_compute_missing_deltas("low", col("high"), pl.lit(1)),
        )
        return concat_frames([reading_deltas, range_deltas, deferred_deltas])

    def list_empty_ranges(self, entries: pl.DataFrame, versions: pl.DataFrame, delay: int) -> pl.DataFrame:
        """Return each run of expected slots with no reading or waiver. Columns: version, low (index), slots (count).

        A slot is left out unless it ended `delay` microseconds or more before its version's tick `at`.
        """
        resolved_slots = self._annotate_readings(entries, versions).filter("resolves_slot").select("version", "slot")
        ranges = self._select_expected_ranges(entries, versions).filter(~col("is_waived"))
        ranges = join_version_columns(ranges, versions, "window", "every", "at")
        first_pending_slot = self._slots.get_slot_at(self._slots.clip_to_window(col("at") - delay))
        ranges = ranges.with_columns(col("high").clip(upper_bound=first_pending_slot)).filter(col("low") < col("high"))
        due_slots = ranges.select("version", slot=pl.int_ranges("low", "high")).explode("slot")
        empty_slots = due_slots.join(resolved_slots, on=["version", "slot"], how="anti").sort("version", "slot")
        runs = empty_slots.group_by("version", run=col("slot") - pl.row_index(), maintain_order=True)
        return runs.agg(low=col("slot").min(), slots=pl.len().cast(pl.Int64))

    def _select_expected_ranges(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the slot ranges that `versions` expect, by position.

        Columns: version, tick, low, high, is_waived, position.
        """
        ranges = entries[[*VERSION_TICK_COLUMNS, "low", "high", "edition"]]
        ranges = ranges.filter(entries["role"] == Role.EXPECTED_RANGE).filter(col("low") < col("high"))
        ranges = ranges.filter(ranges["edition"] == versions["edition"].gather(ranges["version"]))
        if self._has_input_ended:
            ranges = self._truncate_expected_ranges(ranges, versions)
        ranges = sort_by_columns(ranges.with_columns(position=_get_slot_position("low")), "position", "tick")
        ranges = ranges.filter(is_run_start("position"))
        return self._split_by_waivers(ranges, versions) if self._waivers else ranges.with_columns(is_waived=False)

    def _truncate_expected_ranges(self, ranges: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return `ranges` without the slots that begin after the `input_end` of their scope version."""
        first_slot_after_end = self._slots.get_first_slot_at_or_after(self._slots.clip_to_window(col("input_end") + 1))
        limits = versions.select(first_slot_after_end).to_series().gather(ranges["version"])
        return ranges.with_columns(high=pl.min_horizontal("high", pl.lit(limits))).filter(col("low") < col("high"))

    def _split_by_waivers(self, ranges: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return `ranges` split into parts with `is_waived`. A waiver covers the slots that lie wholly within it."""
        active_waivers = join_version_columns(self._waivers.list_active_waivers(versions), versions, "window", "every")
        waived_ranges = self._slots.build_expected_ranges(active_waivers, self._slots.get_slot_at)
        whole_ranges = ranges.with_row_index("range_index").select(
            "range_index", "version", "low", "high", is_required=pl.lit(1, pl.Int64)
        )
        pairs = whole_ranges.join(waived_ranges.select("version", waived_low="low", waived_high="high"), on="version")
        overlaps = pairs.with_columns(
            low=pl.max_horizontal("low", "waived_low"),
            high=pl.min_horizontal("high", "waived_high"),
            is_required=pl.lit(0, pl.Int64),
        ).filter(col("low") < col("high"))
        intervals = concat_frames([whole_ranges, overlaps[whole_ranges.columns]])
        parts = split_intervals_by_min(intervals, "range_index", "is_required")
        return parts.hstack(ranges[VERSION_TICK_COLUMNS][parts["range_index"]]).with_columns(
            is_waived=col("is_required") == 0, position=_get_slot_position("low")
        )

    def _annotate_readings(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return `entries` with `slot`, `is_counted` (an event that is not retracted) and `resolves_slot`.

        A counted event resolves its slot, and so does an `OPTIONAL_SLOT` entry.
        """
        readings = drop_columns(entries, "edition", "every", "low", "high")
        readings = join_version_columns(readings, versions, "window", "every", "first_due")
        slot = self._slots.get_slot_at(get_slot_timestamp())
        readings = readings.with_columns(slot=slot, is_counted=has_role(Role.EVENT))
        if readings.select(has_role(Role.RETRACTION).any()).item():
            is_retracted = has_role(Role.RETRACTION).any().over("version", "record")
            readings = readings.with_columns(col("is_counted") & ~is_retracted)
        return readings.with_columns(resolves_slot=col("is_counted") | has_role(Role.OPTIONAL_SLOT))


@cache
def _get_slot_position(slot_column: str) -> pl.Expr:
    """Return one sortable integer that combines a row's `version` with the slot index in `slot_column`."""
    return col("version").cast(pl.Int64) * _MAX_SLOTS_PER_WINDOW + col(slot_column)


def _match_expected_ranges(positions: pl.Series, expected_ranges: pl.DataFrame) -> list[pl.Series]:
    """Return the columns is_first_in_slot, expected_at and is_waived for the entries at `positions`.

    The last two are the `tick` and `is_waived` of the row of `expected_ranges` that contains the slot, if any.
    """
    values = positions.fill_null(_MIN_POSITION).to_numpy()
    order = compute_sort_order((values - _MIN_POSITION).view(np.uint64))
    sorted_positions = values[order]
    is_first_in_slot = np.empty(len(values), np.bool_)
    is_first_in_slot[order] = np.diff(sorted_positions, prepend=_MIN_POSITION) != 0
    # The range index -1 means no range, and selects a sentinel that is appended to each column.
    range_ends = np.append(expected_ranges.select(_get_slot_position("high")).to_series().to_numpy(), _MIN_POSITION)
    preceding_ranges = np.searchsorted(expected_ranges["position"].to_numpy(), sorted_positions, side="right") - 1
    range_indexes = np.empty(len(values), np.intp)
    range_indexes[order] = np.where(sorted_positions < range_ends[preceding_ranges], preceding_ranges, -1)
    expected_at, is_waived = (
        pl.concat([column, column.clear(1)], rechunk=True) for column in expected_ranges["tick", "is_waived"]
    )
    return [
        pl.Series("is_first_in_slot", is_first_in_slot),
        expected_at.gather(range_indexes).alias("expected_at"),
        is_waived.fill_null(False).gather(range_indexes),
    ]


def _compute_missing_deltas(low_column: str, end_slot: pl.Expr, sign: pl.Expr) -> dict[str, pl.Expr]:
    """Return the `missing_fingerprint` and `waived` deltas for the slots from `low_column` up to `end_slot`.

    `sign` is 1 if the slots become missing, and -1 if they are filled. The fingerprints form a telescoping sum, so a
    range's fingerprint equals the sum of the fingerprints of its slots.
    """
    range_fingerprint = compute_fingerprint(end_slot) - compute_fingerprint(col(low_column))
    return {
        "missing_fingerprint": range_fingerprint * sign * ~col("is_waived"),
        "waived": (end_slot - col(low_column)) * sign * col("is_waived"),
    }
