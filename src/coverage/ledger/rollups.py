"""Aggregates that the writer stores beside the revisions, so that a query over many scopes need not read them all.

A period is a window; for batches, it is the 15 minutes that contain the deadline.

rollups           a period's totals after each tick that revised it, and the row range of that tick's revisions
snapshots         the counts of each scope of a large window, at the ticks that revise all of its scopes
assessed_windows  each window's end and the tick of its first result, by which `versions` compares policy versions
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl
from backports import zstd
from polars import col

from ..assessment.verdict import MISSING, build_verdict_condition
from ..columnar.frames import concat_frames, drop_columns, get_column_or_null
from ..columnar.scans import compute_running_sum, is_run_start
from ..core.assessment_rows import clip_counts_for_totals
from ..core.entries import SEPARATOR
from ..core.windows import TumblingWindows
from ..timestamps import MAX_TIMESTAMP, MINUTE
from .db.base import Database, quote_identifiers
from .schema import TOTALS
from .table_write import TableWrite

BATCH_PERIOD = 15 * MINUTE
_MIN_SNAPSHOT_SCOPES = 100  # fewer are fast to read as revisions
_NAME_SEPARATOR = "\x00"  # invalid in any name


@dataclass(frozen=True)
class RollupDeltas:
    """The increments that one step's revisions make to the roll-ups."""

    revisions: pl.DataFrame
    """The step's revisions in order, each with its `row`."""
    tick_deltas: pl.DataFrame
    """The increments to the `TOTALS`, by contract, period and tick."""
    windows: Mapping[str, TumblingWindows]
    """The windows of each windowed contract, by its id."""


def compute_rollup_deltas(
    revisions: pl.DataFrame, superseded: pl.DataFrame, windows: Mapping[str, TumblingWindows]
) -> RollupDeltas:
    """Returns the change in `TOTALS` that one step causes, by contract, period and tick.

    The step's new `revisions` are added, and the `superseded` results that they replace are subtracted. `windows` has
    the windows of each windowed contract, by contract id.
    """
    period = build_period_expression(col("contract").is_in(list(windows)))
    status = pl.when(col("after_stable")).then(pl.lit("stable")).otherwise("status")
    added = _sum_by_tick(
        revisions.with_columns(status=status), period, 1, first_row=col("row").min(), last_row=col("row").max()
    )
    changes = added.with_columns(revised="scopes")
    if superseded.height:
        changes = pl.concat([changes, _sum_by_tick(superseded, period, -1)], how="diagonal")
    ticks = changes.group_by("contract", "period", "known_at").agg(
        col(*TOTALS, "revised").sum(), col("first_row", "last_row").max()
    )
    return RollupDeltas(revisions, ticks, windows)


def build_rollup_writes(database: Database, history: int, deltas: RollupDeltas) -> list[TableWrite]:
    """Returns the writes to `rollups`, `snapshots` and `assessed_windows` that apply `deltas`."""
    totals = _accumulate_totals(database, history, deltas.tick_deltas)
    is_windowed = col("contract").is_in(list(deltas.windows))
    fully_revised = totals.filter(is_windowed, col("revised") == col("scopes"), col("scopes") >= _MIN_SNAPSHOT_SCOPES)
    return [
        TableWrite("rollups", drop_columns(totals, "revised", "is_first_result")),
        TableWrite("snapshots", _build_snapshots(fully_revised, deltas.revisions)),
        *_build_window_writes(totals.filter(is_windowed, "is_first_result"), deltas.windows),
    ]


def _build_window_writes(first_results: pl.DataFrame, windows: Mapping[str, TumblingWindows]) -> list[TableWrite]:
    """Returns the writes that insert a row into `assessed_windows` for each window in `first_results`.

    `first_results` has the `contract`, `period` (window key) and `known_at` of each window's first assessment.
    """
    writes = []
    for rows in first_results.partition_by("contract"):
        window_end = windows[rows["contract"][0]].get_end(col("period"))
        rows = rows.select("contract", "known_at", window_key="period", window_end=window_end)
        writes.append(TableWrite("assessed_windows", rows, ("history", "contract", "window_key")))
    return writes


def build_period_expression(is_windowed: pl.Expr) -> pl.Expr:
    """Returns an expression for a row's rollup period, in microseconds since the epoch.

    It is `window_key` where `is_windowed` is true; otherwise `deadline` rounded down to `BATCH_PERIOD`, or 0 if null.
    """
    batch_period = (col("deadline") // BATCH_PERIOD * BATCH_PERIOD).fill_null(0)
    return pl.when(is_windowed).then("window_key").otherwise(batch_period)


def build_total_expressions() -> dict[str, pl.Expr]:
    """Returns, for each name in `TOTALS` except `scopes`, an expression for one result row's contribution to it."""
    expected, waived, missing = clip_counts_for_totals()
    return {
        "corrected": col("status") == "corrected",
        "stable": col("status") == "stable",
        "complete": pl.sql_expr(build_verdict_condition("complete")),
        "unknown": pl.sql_expr(build_verdict_condition("unknown")),
        "expected": expected,
        "observed": col("observed"),
        "waived": waived,
        "missing": missing,
    }


def _sum_by_tick(results: pl.DataFrame, period: pl.Expr, sign: int, **aggregations: pl.Expr) -> pl.DataFrame:
    """Groups `results` by contract, `period` and `known_at`, and returns each group's `TOTALS` multiplied by `sign`.

    `sign` is 1 to add the results or -1 to subtract them. `aggregations` are extra output columns, not multiplied.
    """
    row_number = get_column_or_null(results, "row", pl.Int64)
    measures = results.select("contract", "known_at", row_number, period=period, **build_total_expressions())
    groups = measures.group_by("contract", "period", "known_at")
    sums = groups.agg(col(TOTALS[1:]).sum(), scopes=pl.len(), **aggregations)
    return sums.with_columns(col(TOTALS).cast(pl.Int64) * sign)


def _accumulate_totals(database: Database, history: int, tick_deltas: pl.DataFrame) -> pl.DataFrame:
    """Returns each period's totals after each tick of `tick_deltas`, starting from its stored totals."""
    last_period_sql = "SELECT period FROM rollups WHERE history = ? AND contract = ? ORDER BY period DESC LIMIT 1"
    stored_totals = [tick_deltas.clear()]
    for contract, periods in tick_deltas.group_by("contract").agg(col("period").unique()).iter_rows():
        ((last_period,),) = database.fetch_all(f"SELECT ({last_period_sql})", (history, contract))
        if earlier_periods := [period for period in periods if last_period is not None and period <= last_period]:
            totals = read_totals_as_of(database, history, contract, earlier_periods, MAX_TIMESTAMP)
            stored_totals.append(totals.with_columns(contract=pl.lit(contract)))
    key = ["contract", "period"]
    previous_totals = concat_frames(stored_totals)[[*key, *TOTALS]]
    rows = tick_deltas.join(previous_totals, on=key, how="left", suffix=" before").sort(*key, "known_at")
    is_period_start = pl.lit(rows.select(is_run_start("contract") | is_run_start("period")).to_series())
    return rows.select(
        *(*key, "known_at", "first_row", "last_row", "revised"),
        (is_period_start & col("scopes before").is_null()).alias("is_first_result"),
        *(compute_running_sum(col(name), is_period_start) + col(f"{name} before").fill_null(0) for name in TOTALS),
    )


def build_latest_rows_clause(table: str, history: int, periods: Iterable[int], tick: int) -> str | None:
    """Returns SQL FROM and WHERE clauses that select, for each of `periods`, the latest row of `table` at `tick`.

    The row has the alias `r`. Bind the contract id to both placeholders. Returns None if `periods` is empty.
    """
    values = ", ".join(f"(CAST({int(period)} AS BIGINT))" for period in periods)
    if not values:
        return None
    in_period, row_in_period = (
        f"{alias}.history = {int(history)} AND {alias}.contract = ? AND {alias}.period = p.column1"
        for alias in ("n", "r")
    )
    last_tick = f"SELECT max(n.known_at) FROM {table} n WHERE {in_period} AND n.known_at <= {int(tick)}"
    return f"FROM (VALUES {values}) p CROSS JOIN {table} r WHERE {row_in_period} AND r.known_at = ({last_tick})"


def read_totals_as_of(
    database: Database, history: int, contract: str, periods: Iterable[int], tick: int
) -> pl.DataFrame:
    """Returns `period`, `known_at` and the `TOTALS` at `tick`, for each of `periods` that had a revision by then."""
    schema = dict.fromkeys(("period", "known_at", *TOTALS), pl.Int64)
    if (from_clause := build_latest_rows_clause("rollups", history, periods, tick)) is None:
        return pl.DataFrame(schema=schema)
    return database.fetch_frame(f"SELECT {quote_identifiers(schema)} {from_clause}", (contract, contract), schema)


def _build_snapshots(totals: pl.DataFrame, revisions: pl.DataFrame) -> pl.DataFrame:
    """Returns one row of `snapshots` per row of `totals`: the compressed names and counts of the period's scopes.

    The counts are `expected` and `missing`. `revisions` must contain every scope of the period at that row's tick.
    """
    scope_name = pl.concat_str("group", "tenant", "environment", separator=SEPARATOR)
    rows, ticks = [], totals.select("contract", "period", "known_at", "first_row", "scopes")
    for contract, period, tick, first_row, scope_count in ticks.iter_rows():
        results = revisions.slice(revisions["known_at"].search_sorted(tick) + first_row - 1, scope_count)
        names = results.select(scope_name.str.join(_NAME_SEPARATOR).cast(pl.Binary)).item()
        expected = results["expected"].fill_null(0).to_numpy()
        missing = results.select(MISSING.fill_null(-1)).to_series().to_numpy()
        counts = np.stack([expected, missing]).astype("<i8").tobytes()
        rows.append((contract, period, tick, zstd.compress(names, 1), zstd.compress(counts, 1)))
    schema = {"contract": pl.String, "period": pl.Int64, "known_at": pl.Int64, "names": pl.Binary, "counts": pl.Binary}
    return pl.DataFrame(rows, schema, orient="row")


def decode_snapshot_names(encoded: bytes) -> pl.Series:
    """Returns each scope's group, tenant and environment, joined by `SEPARATOR`, from `snapshots.names`."""
    return pl.Series("name", [zstd.decompress(encoded).decode()]).str.split(_NAME_SEPARATOR).explode()


def decode_snapshot_counts(encoded: bytes) -> npt.NDArray[np.int64]:
    """Decodes a `snapshots.counts` blob into an array of shape (2, scope count).

    Row 0 has the expected counts. Row 1 has the missing counts, with -1 for unknown.
    """
    return np.frombuffer(zstd.decompress(encoded), "<i8").reshape(2, -1)
