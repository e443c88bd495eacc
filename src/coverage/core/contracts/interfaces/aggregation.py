"""The interface with which a scope's entries are aggregated into results.

It is a pure function of the entries and the side inputs, so a scope is restored or explained by running it again.
A *scope version* is a scope's deadline and denominator over a range of ticks, and has its own accumulator. An
*accumulator value* is a row with a version's columns and its measures at one `tick`. Times are in microseconds.
"""

from abc import abstractmethod

import polars as pl
from polars import col

from ....timestamps import MIN_TIMESTAMP, ceil_to_tick
from ...accumulators import AccumulatorSchema
from ...entries import Role, has_role
from ...source_gaps import overlaps_gap
from .context import ContractContext, FrameWithFindings


class ScopeAggregator(ContractContext):
    """Defines a contract's accumulator, the deltas that entries add to it, and the result that is extracted from it."""

    accumulator_schema: AccumulatorSchema
    trigger_measures: tuple[str, ...]
    """The measures whose change emits a correction."""
    scope_control_roles: tuple[Role, ...] = ()
    """The roles of the entries that configure a whole scope. Each makes all of the scope's entries aggregate again."""
    has_event_denominator = False
    """A record of the scope's window can raise `expected`, so no count is complete while one may be lost."""
    correction_prefix = "Corrected with late data"
    """The start of the statement of a correction that an event causes."""

    @abstractmethod
    def get_aggregation_key(self, entries: pl.DataFrame) -> pl.Expr:
        """Return a key that is equal for those `entries` of a scope whose deltas depend on each other."""

    @abstractmethod
    def compute_scope_versions(self, scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
        """Return the versions of `scopes` that their `control_entries` define.

        Columns: scope, since, window_start, deadline, denominator, and the kind's own. Of two rows with the same
        `since`, the later one applies.
        """

    @abstractmethod
    def compute_deltas(self, entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> FrameWithFindings:
        """Return what each of `entries` adds to each measure. The caller drops the deltas up to the tick `after`.

        `entries` has an entry once for each version that it counts in, with `version` (the row index in `versions`) and
        `tick`, and has all entries of each aggregation key. `versions` has each measure's value at `after`.
        A finding item that is dated after the step is not raised. It sets a timer, at which its subject's entries are
        passed here again.
        """

    @abstractmethod
    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the expressions that compute a scope's result columns from its accumulator, by column name.

        The columns are expected, observed_by_deadline, unexpected, outcomes and stages. An optional `unknown_cause` is
        a text for `limited_by`; where it is not null, the verdict is unknown.
        """

    @abstractmethod
    def format_summary(self) -> pl.Expr:
        """Return the summary of a row that has the columns of `extract_output`, such as "137 of 142 accepted"."""

    def may_have_stored_entries(self, clock: int) -> pl.Expr:
        """Return a predicate for the scopes that may have been evicted from the cache by the tick `clock`.

        An uncached scope for which it is true may have stored entries, so the caller restores it from storage. Any
        other uncached scope is new. The default is true for all scopes.
        """
        return pl.lit(True)

    def get_first_window_after_input_end(self) -> int | None:
        """Return the start of the first window whose expected items the end of the input may cancel.

        The default is None, which means that `input_end` affects no window.
        """
        return None

    def is_void(self) -> pl.Expr:
        """Return a predicate for the scopes that have no record and expect nothing once the input has ended.

        Such a scope gets no revision unless one is already published. The default is false for all scopes.
        """
        return pl.lit(False)

    def get_min_observed_at(self, is_gap_before_start: bool) -> pl.Expr:
        """Return the earliest `observed_at` that a record of each scope could have; by default `window_start`.

        A source gap that ends before it cannot affect the scope. `is_gap_before_start` is true if the gap consists of
        the records before the history's start, and false if it consists of records that a source lost.
        """
        return col("window_start")

    # The engine calls the methods below, which follow from those above. A kind seldom overrides them.

    def is_scope_control(self) -> pl.Expr:
        """Return whether an entry has one of `scope_control_roles`."""
        return has_role(*self.scope_control_roles) if self.scope_control_roles else pl.repeat(False, pl.len())

    def get_expected_count(self) -> pl.Expr:
        """Return an accumulator value's `expected`; null where its denominator cannot be trusted."""
        output = self.extract_output()
        expected = output["expected"]
        if "unknown_cause" in output:
            expected = pl.when(output["unknown_cause"].is_null()).then(expected)
        return pl.when(~self.overlaps_source_gap()).then(expected) if self.gaps else expected

    def get_unknown_cause(self) -> pl.Expr:
        """Return why an accumulator value's denominator cannot be trusted, other than for a source gap; else null."""
        output = self.extract_output()
        default_cause = pl.when(output["expected"].is_null()).then(pl.lit("no denominator"))
        return pl.coalesce(output["unknown_cause"], default_cause) if "unknown_cause" in output else default_cause

    def overlaps_source_gap(self) -> pl.Expr:
        """Return whether a source gap that is known at an accumulator value's `tick` may hold a record of its scope.

        A scope that is complete without the record is not affected, unless the record could have raised `expected`.
        """
        if not self.gaps:
            return pl.lit(False)
        stable_due = ceil_to_tick(col("deadline") + self.rules.watermark_delay + self.rules.allowed_lateness)
        latest_arrival = pl.when(col("deadline").is_not_null()).then(pl.min_horizontal("tick", stable_due))
        lost_ranges = [gap for gap in self.gaps if gap[0] != MIN_TIMESTAMP]
        unread_ranges = [gap for gap in self.gaps if gap[0] == MIN_TIMESTAMP]
        overlaps_lost = overlaps_gap(lost_ranges, self.get_min_observed_at(is_gap_before_start=False), latest_arrival)
        overlaps_unread = overlaps_gap(
            unread_ranges, self.get_min_observed_at(is_gap_before_start=True), latest_arrival
        )
        is_incomplete = (col("observed") + col("waived") < self.extract_output()["expected"]).fill_null(False)
        could_be_completed = is_incomplete & (overlaps_lost | overlaps_unread)
        if not self.has_event_denominator:
            return could_be_completed
        could_expect_more = overlaps_gap(self.gaps, col("window_start"), pl.min_horizontal("tick", "first_due"))
        return could_be_completed | could_expect_more
