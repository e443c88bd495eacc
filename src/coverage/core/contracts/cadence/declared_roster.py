"""The declared roster of a `cadence`: each subject's slot length over time, and its expected slots."""

from functools import cached_property

import numpy as np
import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....columnar.scans import is_run_start
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ...entries import SCOPE_COLUMNS, Role, build_role_column, has_role
from ...step import Shard, Step
from ...windows import TumblingWindows
from ..roster_validity import expand_to_windows, find_changed_ranges, get_validity_ranges
from .slots import SlotGrid, get_slot_timestamp


class CadenceRoster:
    """Computes the expected slots of each subject from one version of a cadence's roster file.

    A scope has a single slot length (`every`), so an amended slot length applies from the next window.
    """

    def __init__(
        self,
        population: pl.DataFrame,
        population_version: int,
        group_key: pl.Expr,
        default_every: int | None,
        windows: TumblingWindows,
    ) -> None:
        """Store the roster rows `population`, which became known at the tick `population_version`.

        `group_key` computes each row's `series`. `default_every` is the slot length, in microseconds, of a subject
        whose row has none.
        """
        self.population, self._population_version, self._group_key = population, population_version, group_key
        self._default_every, self._windows, self._slots = default_every, windows, SlotGrid(windows)
        self.has_own_rates = "every" in population
        """Some subject has, or had, an `every` of its own."""

    @cached_property
    def validity_ranges(self) -> pl.DataFrame:
        """The time ranges in which each subject is on the roster. Columns: series, subject, low, high."""
        return get_validity_ranges(self.population, self._group_key)

    @cached_property
    def _rates(self) -> pl.DataFrame:
        """Each subject's successive slot lengths, ordered by series and time.

        Columns: series, every, rate_since (a window's start), expected_until.
        """
        population = self.population
        every = get_column_or_null(population, "every", pl.Int64).fill_null(pl.lit(self._default_every, pl.Int64))
        replaced_at = get_column_or_null(population, "replaced_at", pl.Int64)
        rows = population.with_columns(self._group_key, replaced_at, every=every)
        current = rows.filter(col("replaced_at").is_null()).unique("series")
        current = current.select("series", "every", replaced_at=pl.lit(MAX_TIMESTAMP), rate_until=pl.lit(MAX_TIMESTAMP))
        next_window = self._windows.get_end(self._windows.get_start(col("replaced_at") - 1))
        superseded = rows.drop_nulls("replaced_at").select("series", "every", "replaced_at", rate_until=next_window)
        rates = pl.concat([superseded, current]).sort("series", "replaced_at")
        # Once a subject's slots are made longer, the shorter ones in the rest of that window are not expected.
        is_slower = (col("next_every") > col("every").first()).fill_null(True)
        rates_by_window = (
            rates.with_columns(next_every=col("every").shift(-1))
            .group_by("series", "rate_until", maintain_order=True)
            .agg(col("every").first(), slowed_at=col("replaced_at").filter(is_slower).min())
        )
        return rates_by_window.select(
            "series",
            "every",
            rate_since=pl.when(is_run_start("series")).then(MIN_TIMESTAMP).otherwise(col("rate_until").shift()),
            expected_until=pl.coalesce("slowed_at", "rate_until"),
        )

    @cached_property
    def _expected_ranges(self) -> pl.DataFrame:
        """The `validity_ranges`, split where the slot length changes. Columns: series, subject, low, high, every."""
        if not self.has_own_rates:
            return self.validity_ranges.with_columns(every=pl.lit(self._default_every, pl.Int64))
        ranges = self.validity_ranges.join(self._rates, on="series", maintain_order="left")
        low, high = pl.max_horizontal("low", "rate_since"), pl.min_horizontal("high", "expected_until")
        return ranges.select("series", "subject", low, high, "every").filter(col("low") < col("high"))

    @cached_property
    def aggregation_spans(self) -> pl.DataFrame:
        """A common multiple of all slot lengths that each subject's scopes may have. Columns: series, every."""
        rates = self._rates.drop_nulls("every")
        first_rows = rates.select(is_run_start("series").arg_true()).to_series().to_numpy()
        multiples = np.lcm.reduceat(rates["every"].to_numpy(), first_rows)
        # Outside its validity a subject has the contract's slot length.
        return rates[["series"]][first_rows].with_columns(every=np.lcm(multiples, self._default_every or 1))

    def get_rates(self, readings: pl.DataFrame) -> pl.DataFrame:
        """Return the slot length (`every`) in effect for each of `readings`, in row order.

        `readings` needs `series` and `window`. The column `rate_since` is the first window with that slot length.
        """
        lookups = readings.select("series", "window").with_row_index()
        started_rates = lookups.join(self._rates, on="series").filter(col("rate_since") <= col("window"))
        latest_rates = started_rates.sort("rate_since").unique("index", keep="last")
        return lookups.join(latest_rates, on="index", how="left", maintain_order="left").select(
            col("every").fill_null(pl.lit(self._default_every, pl.Int64)), col("rate_since").fill_null(MIN_TIMESTAMP)
        )

    def build_optional_slots(self, step: Step, readings: pl.DataFrame) -> pl.DataFrame:
        """Return `OPTIONAL_SLOT` entries, which stop a subject's first expected slot from counting as missing.

        A slot is optional if one of `readings` is assigned to the next slot and has `could_precede`: under jitter, that
        reading may belong to either slot.
        """
        candidates = readings.filter(has_role(Role.EVENT), "could_precede")
        candidates = candidates.join(self._expected_ranges, on="series", maintain_order="left")
        slot_start = self._slots.get_slot_start(self._slots.get_slot_at(get_slot_timestamp()))
        first_slot_timestamp = pl.max_horizontal(col("low") + col("every") - 1, step.start)
        follows_first_slot = first_slot_timestamp.is_between(slot_start - col("every"), slot_start, "left")
        optional_slots = candidates.filter(follows_first_slot, slot_start <= col("high")).select(
            "series", "known_at", build_role_column(Role.OPTIONAL_SLOT), placed_at=slot_start - 1
        )
        return optional_slots.with_columns(window=self._windows.get_start(col("placed_at")))

    def build_expected_ranges(
        self, step: Step, readings: pl.DataFrame, previous_roster: "CadenceRoster | None", shard: Shard
    ) -> pl.DataFrame:
        """Return the `EXPECTED_RANGE` entries of the windows that open in `step`, and of `readings` in unopened ones.

        If the step amends a `previous_roster`, also return those of the earlier windows that the amendment changes.
        """
        first_window = self._windows.get_bounds(step.start)[0]
        # The step opens the windows from `open_from` up to `open_until`.
        open_from = first_window if step.opened < step.start else self._windows.get_bounds(step.opened)[1]
        open_until = first_window if step.opens < step.start else self._windows.get_bounds(step.opens)[1]
        is_opened = col("window").is_between(first_window, open_until, "left")
        unopened_readings = readings.filter(~is_opened | (col("known_at") < col("window")))
        if unopened_readings.is_empty() and open_from == open_until and previous_roster is None:
            return pl.DataFrame()
        ranges = self._get_shard_ranges(shard)
        clock_opened = expand_to_windows(ranges, self._windows, open_from, open_until)
        clock_opened = clock_opened.with_columns(known_at=col("window").clip(step.first_tick, step.until))
        reading_opened = self._build_reading_window_ranges(unopened_readings, ranges)
        entries = self._convert_ranges_to_slots(concat_frames([clock_opened, reading_opened]), step)
        if previous_roster is None:
            return entries
        old_ranges = previous_roster._get_shard_ranges(shard)
        return concat_frames([entries, self._build_amended_ranges(step, old_ranges, ranges, open_from)])

    def _build_reading_window_ranges(self, readings: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
        """Return the expected time `ranges` that overlap the scopes of `readings`, with each scope's first `known_at`.

        A reading that jitter has shifted into its window yields an empty range, which records that the subject is on
        the roster but expects no slot.
        """
        is_unshifted = get_column_or_null(readings, "placed_at", pl.Int64).is_null().alias("is_unshifted")
        scopes = readings.with_columns(is_unshifted).group_by(*SCOPE_COLUMNS, "is_unshifted").agg(col("known_at").min())
        scope_ranges = self._join_ranges(scopes, ranges)
        return scope_ranges.with_columns(pl.when("is_unshifted").then("high").otherwise("window")).drop("is_unshifted")

    def _get_shard_ranges(self, shard: Shard) -> pl.DataFrame:
        """Return the expected time ranges (series, low, high, every) of the subjects on `shard`."""
        return shard.filter_rows(self._expected_ranges, col("subject")).drop("subject")

    def _build_amended_ranges(
        self, step: Step, old_ranges: pl.DataFrame, new_ranges: pl.DataFrame, first_unopened: int
    ) -> pl.DataFrame:
        """Return new entries for the scopes before the window `first_unopened` whose expected slots have changed.

        A scope that has lost all of its slots gets one entry without a range.
        """
        first_window = self._windows.get_bounds(step.start)[0]
        changed_ranges = find_changed_ranges(old_ranges, new_ranges)
        candidates = expand_to_windows(changed_ranges, self._windows, first_window, first_unopened)
        scopes = candidates.select(SCOPE_COLUMNS).unique().with_columns(known_at=pl.lit(step.first_tick, pl.Int64))
        old_entries = self._convert_ranges_to_slots(self._join_ranges(scopes, old_ranges), step)
        new_entries = self._convert_ranges_to_slots(self._join_ranges(scopes, new_ranges), step)
        changed_entries = concat_frames([old_entries, new_entries]).unique(keep="none")
        amended_scopes = changed_entries.select(*SCOPE_COLUMNS, "known_at", "role", "edition").unique()
        emptied_scopes = amended_scopes.join(new_entries, on=SCOPE_COLUMNS, how="anti")
        return concat_frames([emptied_scopes, new_entries.join(amended_scopes, on=SCOPE_COLUMNS, how="semi")])

    def _join_ranges(self, scopes: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
        """Return each of `scopes` with each of its subject's `ranges` that overlaps its window."""
        pairs = scopes.join(ranges, on="series")
        return pairs.filter(col("low") < self._windows.get_end(col("window")), col("high") > col("window"))

    def _convert_ranges_to_slots(self, ranges: pl.DataFrame, step: Step) -> pl.DataFrame:
        """Convert the time `ranges` to `EXPECTED_RANGE` entries for the slots that lie wholly within them.

        Slots before the one that contains `step.start` are excluded.
        """
        slots = self._slots
        entries = slots.build_expected_ranges(ranges, slots.get_slot_at)
        entries = entries.with_columns(edition=pl.lit(self._population_version, pl.Int64))
        low = pl.max_horizontal("low", slots.get_slot_at(slots.clip_to_window(pl.lit(step.start))))
        return entries.with_columns(low=low, high=pl.max_horizontal(low, "high"))
