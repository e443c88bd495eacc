"""Assigns readings to slots under `jitter`: one near a slot boundary counts on the side that keeps its subject's rate.

shift      how many slots (-1, 0 or 1) a reading is from the one in which it occurred. It never changes once assigned,
           so a late reading moves no other.
leading    a reading that is its subject's latest by `occurred_at` when it arrives. Any other is *trailing*.
resumes    a leading reading is its subject's first, or follows an empty slot.
anchor     a leading reading in keyed state, from which later arrivals take their phase: the subject's latest, and
           those that recently resumed.
"""

from typing import Literal

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....columnar.hash_grouping import HashGroups
from ....columnar.scans import compute_running_max, is_run_start
from ....timestamps import MIN_TIMESTAMP
from ...entries import Role, build_role_column, has_role
from ...state.keyed_state import KeyedState, build_namespaced_key
from ...step import Step
from ...windows import TumblingWindows

_ANCHOR_NAMESPACE = "rhythm"  # stored in the keys of keyed state
_ANCHOR_SCHEMA: dict[str, pl.DataType] = {
    "occurred_at": pl.Int64(),
    "known_at": pl.Int64(),
    "shift": pl.Int64(),
    "resumes": pl.Boolean(),
}
_SHIFT_SCHEMA: dict[str, pl.DataType] = {"shift": pl.Int64()}
_NO_TIMER = pl.lit(None, pl.Int64).alias("wake")


class JitterSlotAssigner:
    """Assigns each reading to the slot in which it occurred or, within `jitter` of a boundary, to the adjacent slot."""

    def __init__(self, windows: TumblingWindows, jitter: int, anchor_retention: int, has_retractions: bool) -> None:
        """Store the configuration. `jitter` and `anchor_retention` are in microseconds.

        `anchor_retention` is how long keyed state keeps a subject's first reading, or one that follows an empty slot,
        as a phase reference (anchor) for late readings.
        """
        self._windows, self._jitter = windows, jitter
        self._anchor_retention, self._has_retractions = anchor_retention, has_retractions

    def assign_slots(
        self, step: Step, readings: pl.DataFrame, rates: pl.DataFrame, keyed_state: KeyedState
    ) -> pl.DataFrame:
        """Return the columns `placed_at` and `could_precede` for `readings`, and update the anchors in `keyed_state`.

        `placed_at` is a timestamp in the assigned slot, and null if that is the reading's own. `could_precede` says
        that the reading may have been meant for the slot before the assigned one.

        `rates` has each reading's `every`; one without is not shifted. It may also have `rate_since`, the window from
        which an amendment set that `every`. Each such rate has its own anchors.
        """
        rates = rates.with_columns(get_column_or_null(rates, "rate_since", pl.Int64).fill_null(MIN_TIMESTAMP))
        subjects = HashGroups(readings["series"], rates["rate_since"], rates["every"].is_null())
        rows = readings.select("role", "known_at", "occurred_at", "window").with_columns(
            subject_index=pl.Series(subjects.numbers, dtype=pl.UInt32), every=rates["every"], row=pl.row_index()
        )
        namespace = _build_anchor_namespace(rates["rate_since"][subjects.firsts])
        key = build_namespaced_key(namespace, pl.lit(readings["series"][subjects.firsts]))
        keys = rows[subjects.firsts].select("subject_index", "every", key=key).drop_nulls("every")

        anchors = self._load_anchors(step, keys, keyed_state)
        ordered = self._sort_readings(concat_frames([anchors, rows.drop_nulls("every")]))
        leading = self._shift_leading_readings(ordered.filter("is_leading"))
        trailing = self._shift_trailing_readings(ordered.filter(~col("is_leading")), leading)
        self._store_anchors(step, leading, keys, keyed_state)

        shifted = concat_frames([leading, trailing]).drop_nulls("row")
        shifts = pl.zeros(rows.height, pl.Int64, eager=True).scatter(shifted["row"], shifted["shift"])
        if self._has_retractions:
            shifts = _apply_retraction_shifts(step, readings.with_columns(shift=shifts), keyed_state)
        return self._select_assignments(rows.with_columns(shift=shifts))

    def _load_anchors(self, step: Step, keys: pl.DataFrame, keyed_state: KeyedState) -> pl.DataFrame:
        """Return the stored anchors of `keys` (subject_index, every, key), with the columns of a reading."""
        stored = keyed_state.get_rows(step, keys["key"], _ANCHOR_SCHEMA)
        anchors = keys.join(stored, on="key", maintain_order="right").drop("key")
        return anchors.with_columns(build_role_column(Role.EVENT), window=self._windows.get_start(col("occurred_at")))

    def _store_anchors(self, step: Step, leading: pl.DataFrame, keys: pl.DataFrame, keyed_state: KeyedState) -> None:
        """Write to `keyed_state`, under `keys`, the `leading` readings that later steps use as phase references.

        These are each subject's latest reading, and those within `anchor_retention` that have `resumes` set.
        """
        is_recently_resumed = col("resumes") & (col("known_at") > step.until - self._anchor_retention)
        is_last = col("subject_index").ne_missing(col("subject_index").shift(-1))
        anchors = leading.filter(is_recently_resumed | is_last)
        anchors = anchors.join(keys.select("subject_index", "key"), on="subject_index", maintain_order="left")
        keyed_state.put_rows(step, anchors.with_columns(_NO_TIMER), _ANCHOR_SCHEMA, keys["key"])

    def _select_assignments(self, readings: pl.DataFrame) -> pl.DataFrame:
        """Convert the slot `shift` (-1, 0 or 1) of each of `readings` to the columns `placed_at` and `could_precede`.

        `placed_at` is a timestamp in the assigned slot, or null if `shift` is 0. `could_precede` is true if the reading
        may belong to the slot before the assigned one.
        """
        every, shift = col("every"), col("shift")
        elapsed = self._windows.get_elapsed_time(col("occurred_at"), every)
        crossed_boundary = self._windows.add_elapsed_time((elapsed // every + (shift > 0)) * every, every)
        is_near_slot_start = elapsed % every < self._jitter
        return readings.select(
            placed_at=pl.when(shift != 0).then(crossed_boundary - (shift < 0)),
            could_precede=((shift > 0) | ((shift == 0) & is_near_slot_start)).fill_null(False),
        )

    def _sort_readings(self, readings: pl.DataFrame) -> pl.DataFrame:
        """Return `readings` sorted by subject and arrival, with the columns needed to compute their slot shifts.

        `is_leading` marks an event that is its subject's latest on arrival. `slot` is the slot in which it occurred,
        `phase` its offset in that slot, and `min_shift` and `max_shift` the shifts that `jitter` allows. Also adds
        `arrival_index` and `slot_time`.
        """
        occurred_at, every, phase = col("occurred_at"), col("every"), col("phase")
        event_time = pl.when(has_role(Role.EVENT)).then(occurred_at).otherwise(MIN_TIMESTAMP)
        max_event_time = compute_running_max(event_time, col("subject_index"))
        is_latest = is_run_start("subject_index") | (occurred_at > max_event_time.shift())
        return (
            readings.sort("subject_index", maintain_order=True)
            .with_row_index("arrival_index")
            .with_columns(
                slot_time=self._windows.to_slot_time(occurred_at, every),
                phase=self._windows.get_elapsed_time(occurred_at, every) % every,
                is_leading=has_role(Role.EVENT) & is_latest,
            )
            .with_columns(
                slot=(col("slot_time") - phase) // every,
                min_shift=-(phase < self._jitter).cast(pl.Int64),
                max_shift=(phase >= every - self._jitter).cast(pl.Int64),
            )
        )

    def _count_intervals(self, span: pl.Expr) -> pl.Expr:
        """Return how many slots apart two readings are that are `span` microseconds apart, with the sign of `span`.

        It is null if `span` is not within twice the jitter of a multiple of `every`.
        """
        every, tolerance, length = col("every"), 2 * self._jitter, span.abs()
        nearest_count = (length + every // 2) // every
        interval_count = (
            pl.when((length - every).abs() <= tolerance)
            .then(1)
            .when((length - nearest_count * every).abs() <= tolerance)
            .then(nearest_count)
        )
        return interval_count * span.sign()

    def _shift_leading_readings(self, leading: pl.DataFrame) -> pl.DataFrame:
        """Compute the slot `shift` (-1, 0 or 1) of the `leading` readings: those that were the latest on arrival.

        Also sets `resumes`, which is true for a subject's first reading and for one after an empty slot. Stored anchors
        keep both values.

        A reading is assigned as many slots after the previous one as there are multiples of `every` between them,
        within its `min_shift` and `max_shift`. If the interval is not near a multiple, it advances by one slot and is
        never shifted back. A subject's first reading is shifted forward if possible, so that shifting a later one back
        leaves no slot empty.
        """
        is_first = is_run_start("subject_index")
        min_shift, max_shift, interval_count = col("min_shift"), col("max_shift"), col("interval_count")
        forced_min_shift = pl.when(is_first).then(max_shift).when(interval_count.is_null()).then(0)
        leading = leading.with_columns(interval_count=self._count_intervals(col("slot_time").diff())).with_columns(
            min_shift=pl.coalesce("shift", forced_min_shift, min_shift),
            max_shift=pl.coalesce("shift", max_shift),
            drift=(interval_count.fill_null(1) - col("slot").diff()).fill_null(0),
        )
        # A reading has at most two possible shifts. Unless both shifts of the reading before lead to the same one,
        # it takes its minimum or its maximum as that reading did.
        after_min, after_max = (
            (previous.shift(fill_value=0) + col("drift")).clip(min_shift, max_shift)
            for previous in (min_shift, max_shift)
        )
        takes_max = pl.when(after_min == after_max).then(after_min == max_shift).forward_fill()
        leading = leading.with_columns(shift=pl.when(takes_max).then(max_shift).otherwise(min_shift))
        follows_empty_slot = (col("slot") + col("shift")).diff() > 1
        return leading.with_columns(col("resumes").fill_null(is_first | follows_empty_slot))

    def _shift_trailing_readings(self, trailing: pl.DataFrame, leading: pl.DataFrame) -> pl.DataFrame:
        """Return the `row` and the slot `shift` (-1, 0 or 1) of the `trailing` readings, which arrived out of order.

        Each is aligned with an anchor among `leading`: the next retained reading that has `resumes` set, or else the
        subject's latest reading at its arrival. One that is not about a multiple of `every` from its anchor gets 0.
        """
        if trailing.is_empty():
            return trailing
        resumed = leading.filter("resumes")
        resumed_by_expiry = resumed.with_columns(col("known_at") + self._anchor_retention)
        trailing = _join_nearest_anchor(trailing, leading, "arrival_index", "latest_anchor", "backward")
        trailing = _join_nearest_anchor(trailing, resumed, "occurred_at", "next_resumed", "forward")
        trailing = _join_nearest_anchor(trailing, resumed_by_expiry, "known_at", "oldest_retained", "forward")
        has_resumed_anchor = col("next_resumed").is_not_null() & col("oldest_retained").is_not_null()
        resumed_anchor = pl.when(has_resumed_anchor).then(pl.max_horizontal("next_resumed", "oldest_retained"))
        anchor = pl.when(resumed_anchor < col("arrival_index")).then(resumed_anchor).otherwise("latest_anchor")
        anchors = leading.select(
            anchor="arrival_index", anchor_time="slot_time", anchor_slot=col("slot") + col("shift")
        )
        target_slot = col("anchor_slot") + self._count_intervals(col("slot_time") - col("anchor_time"))
        shift = (target_slot - col("slot")).clip("min_shift", 1).fill_null(0)
        return trailing.with_columns(anchor=anchor).join(anchors, on="anchor", how="left").select("row", shift=shift)


def _join_nearest_anchor(
    readings: pl.DataFrame, anchors: pl.DataFrame, on: str, alias: str, strategy: Literal["forward", "backward"]
) -> pl.DataFrame:
    """Return `readings` with the column `alias`: the `arrival_index` of their subject's next anchor by the column `on`.

    `strategy` is the direction of the search among `anchors`.
    """
    candidates = anchors.select("subject_index", on, col("arrival_index").alias(alias))
    return readings.sort(on).join_asof(candidates, on=on, by="subject_index", strategy=strategy, check_sortedness=False)


def _build_anchor_namespace(rate_since: pl.Series) -> pl.Expr:
    """Return the keyed state namespace for anchors: `_ANCHOR_NAMESPACE`, plus `rate_since` if that is set.

    `rate_since` is the window from which an amended slot length applies, so each slot length has separate anchors.
    """
    suffix = pl.when(rate_since > MIN_TIMESTAMP).then(rate_since.cast(pl.String)).otherwise(pl.lit(""))
    return pl.concat_str(pl.lit(_ANCHOR_NAMESPACE), suffix)


def _apply_retraction_shifts(step: Step, readings: pl.DataFrame, keyed_state: KeyedState) -> pl.Series:
    """Return the `shift` column of `readings`, in which each retraction has the shift of the event that it retracts.

    Also stores the non-zero shifts of the events in `keyed_state`, for the retractions of later steps.
    """
    key = build_namespaced_key(col("record"), col("series"))
    shifted_events = readings.filter(has_role(Role.EVENT), col("shift") != 0).select("shift", key=key)
    keyed_state.put_rows(step, shifted_events.with_columns(_NO_TIMER), _SHIFT_SCHEMA, shifted_events["key"])
    retractions = readings.with_row_index().filter(has_role(Role.RETRACTION)).select("index", key=key)
    if retractions.is_empty():
        return readings["shift"]
    stored_shifts = keyed_state.get_rows(step, retractions["key"], _SHIFT_SCHEMA)
    retractions = retractions.join(stored_shifts, on="key", how="left")
    return readings["shift"].scatter(retractions["index"], retractions["shift"].fill_null(0))
