"""The heat map of a contract: subjects by windows. If there are more subjects than rows, adjacent ones share a row."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import polars as pl
from polars import col

from ..assessment.verdict import build_missing_sql, has_verdict
from ..core.entries import SEPARATOR
from ..ledger.db.base import Database
from ..ledger.rollups import build_latest_rows_clause, decode_snapshot_counts, decode_snapshot_names
from ..timestamps import MIN_TIMESTAMP, cast_to_datetime
from .ledger import Selection
from .rollups import read_recent_totals
from .scope_totals import ScopeSubset, expand_totals

Matrix = npt.NDArray[np.int64]
_UNKNOWN, _NO_SCOPE = -1, -2  # sentinels in a matrix of missing counts
_NAME_PARTS = ("group", "tenant", "environment")
_REVISED_CELL_SCHEMA = {"period": pl.Int64, "name": pl.String, "expected": pl.Int64, "missing": pl.Int64}


@dataclass(frozen=True)
class HeatmapViewport:
    """The part of a heat map to return."""

    since: int
    before: int
    """With `since`, in microseconds: bounds the starts of the windows."""
    max_windows: int
    max_rows: int
    order: Literal["name", "missing"]
    prefix: str
    offset: int
    count: int | None
    """The number of subjects from `offset` on. None means all."""


@dataclass(frozen=True)
class Heatmap:
    """One viewport of a heat map: its windows (columns), its rows, and whether earlier windows exist."""

    windows: pl.DataFrame
    """Oldest first: start, and the totals of all of the window's scopes."""
    subjects: int
    """The number of subjects that match the selection and the prefix."""
    rows: list[dict[str, Any]]
    has_earlier: bool


def build_heatmap(scopes: ScopeSubset, selection: Selection, viewport: HeatmapViewport) -> Heatmap:
    """Returns the `viewport` of the heat map of `scopes`, which `selection` has filtered."""
    database, history, contract = scopes.database, scopes.history.history, scopes.contract
    tick = scopes.history.get_clock_as_of(scopes.as_of)
    totals = read_recent_totals(database, history, contract, viewport.before, tick, viewport.max_windows + 1)
    totals = totals.filter(col("period") >= viewport.since)
    has_earlier, totals = totals.height > viewport.max_windows, totals.head(viewport.max_windows).reverse()
    names, expected, missing = _read_cells(database, history, contract, totals, tick)
    # A window without a selected scope stays, with zeros, so that a client can page past it.
    totals = totals[["period"]].join(scopes.filter_totals(totals), on="period", how="left", maintain_order="left")
    totals = totals.fill_null(0)
    is_selected = names.str.starts_with(viewport.prefix)
    for index, part in enumerate(_NAME_PARTS):
        if (value := getattr(selection, part)) is not None:
            is_selected &= names.str.split(SEPARATOR).list.get(index) == value
    indices = np.flatnonzero(is_selected.to_numpy())
    subject_count = len(indices)
    if viewport.order == "missing":
        missing_by_subject = missing.clip(0).sum(axis=0, dtype=float)
        indices = indices[np.argsort(-missing_by_subject[indices], kind="stable")]
    indices = indices[viewport.offset :][: viewport.count]
    window_start = cast_to_datetime(col("period")).alias("start")
    windows = expand_totals(totals).select(window_start, pl.exclude("period", "known_at"))
    rows = _aggregate_row_buckets(names.gather(indices), expected.take(indices, 1), missing.take(indices, 1), viewport)
    return Heatmap(windows, subject_count, rows, has_earlier)


def _read_cells(
    database: Database, history: int, contract: str, totals: pl.DataFrame, tick: int
) -> tuple[pl.Series, Matrix, Matrix]:
    """Returns the sorted scope names, and the expected and the missing counts by window and name, as of `tick`.

    A window's values come from its last snapshot, and from the revisions since then.
    """
    periods = totals["period"]
    from_clause = build_latest_rows_clause("snapshots", history, periods, tick)
    sql = f"SELECT period, known_at, names, counts {from_clause}"
    snapshots = database.fetch_all(sql, (contract, contract)) if from_clause else []
    snapshot_ticks = {period: known_at for period, known_at, _, _ in snapshots}
    outdated = {
        period: snapshot_ticks.get(period, MIN_TIMESTAMP)
        for period, revised_at in totals.select("period", "known_at").iter_rows()
        if revised_at > snapshot_ticks.get(period, MIN_TIMESTAMP)
    }
    revised = _read_revised_cells(database, history, contract, outdated, tick)
    distinct_encodings = {encoded_names for _, _, encoded_names, _ in snapshots}
    rosters = {encoded_names: decode_snapshot_names(encoded_names) for encoded_names in distinct_encodings}
    names = pl.concat([*rosters.values(), revised["name"]]).unique().sort()
    name_enum = pl.Enum(names)
    name_indices = {encoded: roster.cast(name_enum).to_physical().to_numpy() for encoded, roster in rosters.items()}
    expected = np.zeros((len(periods), len(names)), np.int64)
    missing = np.full_like(expected, _NO_SCOPE)
    for period, _, encoded_names, counts in snapshots:
        snapshot_cells = (periods.search_sorted(period), name_indices[encoded_names])
        expected[snapshot_cells], missing[snapshot_cells] = decode_snapshot_counts(counts)
    cells = (
        periods.search_sorted(revised["period"]).to_numpy(),
        revised["name"].cast(name_enum).to_physical().to_numpy(),
    )
    expected[cells], missing[cells] = revised["expected"].fill_null(0), revised["missing"].fill_null(_UNKNOWN)
    return names, expected, missing


def _read_revised_cells(
    database: Database, history: int, contract: str, snapshot_ticks: dict[int, int], tick: int
) -> pl.DataFrame:
    """Returns period, name, expected and missing from the latest revision by `tick` of each recently revised scope.

    `snapshot_ticks` maps each period to read to the tick of its last snapshot. Only later revisions are read.
    """
    if not snapshot_ticks:
        return pl.DataFrame(schema=_REVISED_CELL_SCHEMA)
    period_values = ", ".join(
        f"(CAST({period} AS BIGINT), CAST({after} AS BIGINT))" for period, after in snapshot_ticks.items()
    )
    # Without `+ 0`, SQLite would read all revisions in the range of ticks for each of them.
    sql = f"""
        SELECT u.known_at, u.period, r."group" || ? || r.tenant || ? || r.environment, r.expected,
            {build_missing_sql("r.")}
        FROM (VALUES {period_values}) p CROSS JOIN rollups u CROSS JOIN revisions r
        WHERE u.history = ? AND u.contract = ? AND u.period = p.column1 AND u.known_at > p.column2 AND u.known_at <= ?
        AND r.history = u.history AND r.known_at = u.known_at + 0 AND r."row" BETWEEN u.first_row AND u.last_row"""
    rows = database.fetch_frame(
        sql, (SEPARATOR, SEPARATOR, history, contract, tick), {"known_at": pl.Int64} | _REVISED_CELL_SCHEMA
    )
    return rows.sort("known_at").unique(["period", "name"], keep="last")


def _aggregate_row_buckets(
    names: pl.Series, expected: Matrix, missing: Matrix, viewport: HeatmapViewport
) -> list[dict[str, Any]]:
    """Returns up to `viewport.max_rows` rows, each with the sums by window of a bucket of adjacent `names`."""
    if names.is_empty():
        return []
    bucket_size = -(-len(names) // viewport.max_rows)  # rounded up
    starts = np.arange(0, len(names), bucket_size)
    cells = pl.DataFrame({"missing": missing.ravel()})
    is_incomplete = cells.select(has_verdict("incomplete")).to_series().to_numpy().reshape(missing.shape)
    measures = {
        "scopes": missing != _NO_SCOPE,
        "unknown": missing == _UNKNOWN,
        "incomplete": is_incomplete,
        "silent": (missing == expected) & is_incomplete,
        "expected": expected,
        "missing": missing.clip(0),
    }
    sums = {name: np.add.reduceat(values, starts, 1, np.int64).T.tolist() for name, values in measures.items()}
    rows = []
    for index, start in enumerate(starts.tolist()):
        stop = min(start + bucket_size, len(names))
        bucket = {
            "offset": viewport.offset + start,
            "subjects": stop - start,
            "first": _split_name(names[start]),
            "last": _split_name(names[stop - 1]),
        }
        rows.append(bucket | {name: bucket_sums[index] for name, bucket_sums in sums.items()})
    return rows


def _split_name(name: str) -> dict[str, str | None]:
    """Returns the group, tenant and environment in a scope's `name`."""
    parts = zip(_NAME_PARTS, name.split(SEPARATOR), strict=True)
    return {part: text or None for part, text in parts}
