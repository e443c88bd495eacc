"""Totals of a subset of a history's scopes. The stored totals cover all scopes, so these are counted from revisions."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from polars import col

from ..core.assessment_rows import clip_counts_for_totals
from ..ledger import versions, views
from ..ledger.db.base import Database, Schema
from ..ledger.history import History
from ..ledger.rollups import build_period_expression, build_total_expressions
from ..ledger.schema import TOTALS
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from .sql import (
    NO_FILTER,
    OrderClause,
    WhereClause,
    build_as_of_filter,
    build_contract_filter,
    build_in_filter,
    build_query,
)

COUNT_KEY = ("contract", "status", "verdict")
COUNT_MEASURES = ("scopes", "expected", "observed", "missing")
_SCOPE_RESULT_COLUMNS = {
    "contract": "r.contract",
    "status": "CASE WHEN r.after_stable THEN 'stable' ELSE r.status END",
    **{name: views.ASSESSMENT_COLUMNS[name] for name in ("verdict", "deadline", "expected", "observed", "waived")},
    "window_key": "r.window_key",
}
_SCOPE_RESULT_SCHEMA: Schema = {name: pl.String if name in COUNT_KEY else pl.Int64 for name in _SCOPE_RESULT_COLUMNS}


def count_scopes(results: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Returns the `COUNT_MEASURES` by `keys` and `COUNT_KEY`. `results` has a row for each scope."""
    expected, _, missing = clip_counts_for_totals()
    return results.group_by(*keys, *COUNT_KEY).agg(
        scopes=pl.len().cast(pl.Int64), expected=expected.sum(), observed=col("observed").sum(), missing=missing.sum()
    )


def expand_totals(totals: pl.DataFrame) -> pl.DataFrame:
    """Returns `totals` with the counts of `preliminary` and `incomplete` scopes, which are not stored."""
    return totals.select(
        pl.exclude(TOTALS),
        "scopes",
        (col("scopes") - col("corrected") - col("stable")).alias("preliminary"),
        *("corrected", "stable", "complete"),
        (col("scopes") - col("complete") - col("unknown")).alias("incomplete"),
        *("unknown", "expected", "observed", "waived", "missing"),
    )


@dataclass(frozen=True)
class ScopeSubset:
    """A subset of the scopes of one contract in one history."""

    database: Database
    history: History
    contract: str
    as_of: int | None = None
    """In microseconds. None means now."""
    scope_filter: WhereClause = NO_FILTER
    other_versions: tuple[int, ...] = ()
    """The policy's other versions, if the scopes that they replace are to be left out."""

    @property
    def is_windowed(self) -> bool:
        return self.history.contracts[self.contract].is_windowed

    @property
    def _has_higher_version(self) -> bool:
        return any(version > self.history.policy_version for version in self.other_versions)

    @property
    def needs_recount(self) -> bool:
        """Whether the subset may exclude some scopes of a period, so that totals must be recounted from revisions."""
        return bool(self.scope_filter) or (self._has_higher_version and not self.is_windowed)

    def _read_scope_results(self, table: str, where: WhereClause) -> Iterator[pl.DataFrame]:
        """Yields the latest result of each scope in `table` that matches `where`."""
        where = build_contract_filter(self.history.history, self.contract) & where
        if table == "revisions":
            where &= WhereClause(views.build_latest_revision_condition(self.as_of)) & build_as_of_filter(self.as_of)
        sql = build_query(_SCOPE_RESULT_COLUMNS, table, where)
        return self.database.iter_frames(sql, where.parameters, _SCOPE_RESULT_SCHEMA)

    def _list_windows(
        self, where: WhereClause, order: OrderClause | None = None, limit: int | None = None
    ) -> list[int]:
        """Returns the starts of the assessed windows that match `where`."""
        where = build_contract_filter(self.history.history, self.contract) & where
        sql = build_query({"window_key": "r.window_key"}, "assessed_windows", where, order, limit)
        return [window for (window,) in self.database.fetch_all(sql, where.parameters)]

    def skip_replaced_windows(self, before: int) -> int:
        """Returns the exclusive upper bound `before` (microseconds), lowered past windows that another version
        replaces.

        The result is the start of the newest unreplaced window before `before` plus 1, or `MIN_TIMESTAMP` if there is
        none. `before` is returned unchanged if there is no other version or the contract has no windows.
        """
        if not (self.other_versions and self.is_windowed):
            return before
        where = WhereClause(f"r.window_key < {int(before)}", versions.build_current_window_condition(self.as_of))
        windows = self._list_windows(where, OrderClause(("window_key",), descending=True), limit=1)
        return windows[0] + 1 if windows else MIN_TIMESTAMP

    def filter_current_windows(self, windows: list[int]) -> list[int]:
        """Returns those of the assessed `windows` that no other version replaces, in their order."""
        is_current = WhereClause(versions.build_current_window_condition(self.as_of))
        current = set(self._list_windows(build_in_filter("r.window_key", windows) & is_current))
        return [window for window in windows if window in current]

    def filter_totals(self, totals: pl.DataFrame) -> pl.DataFrame:
        """Returns the per-period `totals`, in the same order, adjusted to count only the scopes of this subset.

        Periods with no scope in the subset are dropped.
        """
        if self.other_versions and self.is_windowed:
            current = pl.Series(self.filter_current_windows(totals["period"].to_list()), dtype=pl.Int64)
            totals = totals.filter(col("period").is_in(current.implode()))
        if not self.needs_recount or totals.is_empty():
            return totals
        period = build_period_expression(pl.lit(self.is_windowed))
        where = self._build_period_filter(totals["period"]) & self.scope_filter
        measures = pl.concat(
            results.select(period=period, scopes=pl.lit(1), **build_total_expressions()).head(results.height)
            for results in self._read_scope_results("revisions", where)
        )
        recounted = measures.group_by("period").agg(col(TOTALS).cast(pl.Int64).sum())
        return totals.drop(TOTALS).join(recounted, on="period", maintain_order="left")

    def _build_period_filter(self, periods: pl.Series) -> WhereClause:
        """Returns a condition that matches all revisions of `periods`. For batches it may also match others."""
        if self.is_windowed:
            return build_in_filter("r.window_key", periods)
        # No index leads from a deadline to its batches, but the roll-ups have the ticks that revised each period.
        period_filter = build_in_filter("period", periods)
        ticks = f"SELECT known_at FROM rollups WHERE history = ? AND contract = ? AND {period_filter}"
        where = WhereClause(f"r.known_at IN ({ticks})", parameters=(self.history.history, self.contract))
        if self.other_versions:
            where &= WhereClause(versions.build_current_latest_revision_condition(self.as_of))
        return where

    def _count_scopes(self, table: str, where: WhereClause) -> pl.DataFrame:
        """Returns `COUNT_MEASURES` by contract, status and verdict of the scopes in `table` that match `where`."""
        return pl.concat(map(count_scopes, self._read_scope_results(table, where)))

    def count_current_scopes(self, stored: pl.DataFrame) -> pl.DataFrame:
        """Returns the contract's `stored` scope counts, less the scopes that another version replaces now."""
        is_open = col("status") == "open"
        frames = [self._count_current_assessments(stored.filter(~is_open))]
        if self._has_higher_version:
            frames.append(
                self._count_scopes("open_tallies", WhereClause(versions.build_current_open_scope_condition()))
            )
        else:
            frames.append(stored.filter(is_open))
        return pl.concat(frames).group_by(COUNT_KEY).agg(col(COUNT_MEASURES).sum()).filter(col("scopes") > 0)

    def _count_current_assessments(self, stored: pl.DataFrame) -> pl.DataFrame:
        """Returns count rows whose sum is the `stored` counts of assessed scopes minus those another version replaces.

        The rows for replaced scopes may have negative counts.
        """
        if not self.is_windowed:
            if not self._has_higher_version:
                return stored
            return self._count_scopes("revisions", WhereClause(versions.build_current_latest_revision_condition()))
        is_current = versions.build_current_window_condition()
        before = MAX_TIMESTAMP if self._has_higher_version else self.history.start
        replaced = self._list_windows(WhereClause(f"r.window_key < {before}", f"NOT {is_current}"))
        if self._has_higher_version:
            current = self._list_windows(WhereClause(is_current))
            if len(current) <= len(replaced):  # the smaller set is recounted
                return self._count_scopes("revisions", build_in_filter("r.window_key", current))
        replaced_counts = self._count_scopes("revisions", build_in_filter("r.window_key", replaced))
        return pl.concat([stored, replaced_counts.with_columns(-col(COUNT_MEASURES))])
