"""Converts accumulator values to the assessment rows, and the scope counts, that the ledger stores."""

from functools import cache

import numpy as np
import polars as pl
from polars import col

from ..assessment.columns import STORED_COLUMNS, Column
from ..assessment.verdict import MISSING, VERDICT, has_verdict
from ..columnar.frames import get_column_or_null
from ..timestamps import MIN_TIMESTAMP
from .accumulators import NEWEST
from .contracts.base import UPGRADE_CORRECTION
from .contracts.interfaces import ScopeAggregator
from .entries import decode_group_key
from .revisions import SCOPE_STATE_SCHEMA

_MAX_SUMMED_COUNT = 10**10
# `decode_group_key` gives the first three, and the ledger adds the others.
_COLUMNS_SET_ELSEWHERE = frozenset(("tenant", "environment", "group", "history", "stale_flow"))
_VISIBLE_STATE_COLUMNS = [name for name in SCOPE_STATE_SCHEMA if name.startswith("shown_")]


def build_assessment_rows(contract: ScopeAggregator, values: pl.DataFrame) -> pl.DataFrame:
    """Return one row of the ledger's assessment columns, including `statement`, for each row of `values`.

    `values` are accumulator values of `contract`. Their `status` is that of a revision, or "open".
    """
    outputs = values.with_columns(
        **contract.extract_output()
        | {"expected": contract.get_expected_count(), "unknown_cause": contract.get_unknown_cause()},
        in_gap=contract.overlaps_source_gap(),
        waived=get_column_or_null(values, "waived", pl.Int64).fill_null(0),
        correction=pl.coalesce(get_column_or_null(values, "waiver"), get_column_or_null(values, "correction")),
    ).with_columns(MISSING)
    statistics = [statistic.output_struct for statistic in contract.accumulator_schema.statistics]
    target = contract.rules.target
    computed = {
        **{name: pl.when(col(name) > MIN_TIMESTAMP).then(name) for name in NEWEST},
        "known_at": col("tick"),
        "contract": pl.lit(contract.rules.id),
        "window_key": col("window"),
        "stats": pl.struct(statistics).struct.json_encode() if statistics else pl.lit("{}"),
        "meets_target": _is_target_met(target) if target else pl.lit(None, pl.Boolean),
        "statement": pl.concat_str(
            _format_statement_prefix(contract), contract.format_summary(), _format_statement_suffix()
        ),
    }
    available = set(outputs.columns)
    copied = [
        _select_column(column, available)
        for column in STORED_COLUMNS
        if column.name not in computed and column.name not in _COLUMNS_SET_ELSEWHERE
    ]
    return outputs.select(*decode_group_key(), *copied, **computed)


def _select_column(column: Column, available_names: set[str]) -> pl.Expr:
    """Return an expression that selects `column`, with its default in place of nulls.

    If `column` is optional and its name is not in `available_names`, the expression is the default alone.
    """
    is_optional = column.is_nullable or column.default is not None
    if is_optional and column.name not in available_names:
        return pl.lit(column.default, column.type.dtype).alias(column.name)
    return col(column.name) if column.default is None else col(column.name).fill_null(column.default)


def clip_counts_for_totals() -> tuple[pl.Expr, pl.Expr, pl.Expr]:
    """Return expressions for a scope's expected, waived and missing counts, capped so that sums cannot overflow."""
    missing, waived = (count.clip(upper_bound=_MAX_SUMMED_COUNT) for count in (MISSING, col("waived")))
    return col("observed") + waived + missing, waived, missing


def compute_scope_count_deltas(contract: str, before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """Return the change in the totals of each status and verdict when scope states `before` become `after`.

    Columns: contract, status, verdict, scopes, expected, observed, missing.
    """
    observed, sign = col("observed"), col("sign")
    expected, _, missing = clip_counts_for_totals()
    signed = [
        states[_VISIBLE_STATE_COLUMNS].with_columns(sign=pl.lit(sign, pl.Int64))
        for states, sign in ((before, -1), (after, 1))
    ]
    results = pl.concat(signed).rename(lambda name: name.removeprefix("shown_"))
    groups = results.drop_nulls("status").group_by("status", VERDICT)
    return groups.agg(
        scopes=sign.sum(),
        expected=(sign * expected).sum(),
        observed=(sign * observed).sum(),
        missing=(sign * missing).sum(),
    ).select(pl.lit(contract).alias("contract"), pl.all())


def list_superseded_values(contract: str, scopes: pl.DataFrame, revisions: pl.DataFrame) -> pl.DataFrame:
    """Return, for each of `revisions` except a scope's first, the status, counts and deadline that it replaces.

    `scopes` has each scope's state before the step, and `contract` is the contract's id.

    Columns: contract, window_key, known_at, and the `shown_` state columns without that prefix.
    """
    # A revision replaces the preceding row, or, if it is its scope's first in this step, the scope's previous state.
    candidates = pl.concat(
        [revisions[_VISIBLE_STATE_COLUMNS], scopes[_VISIBLE_STATE_COLUMNS][revisions["scope"]]], how="vertical_relaxed"
    )
    rows = np.arange(revisions.height)
    is_first_in_step = np.diff(revisions["scope"].to_numpy(), prepend=-1) != 0
    predecessor_rows = np.where(is_first_in_step, rows + len(rows), rows - 1)
    has_predecessor = revisions["revision"].to_numpy() > 1
    predecessors = candidates[predecessor_rows[has_predecessor]]
    superseded = revisions["window", "tick"].filter(has_predecessor).hstack(predecessors)
    superseded.columns = ["window_key", "known_at", *(name.removeprefix("shown_") for name in _VISIBLE_STATE_COLUMNS)]
    return superseded.with_columns(contract=pl.lit(contract))


def _is_target_met(target: float) -> pl.Expr:
    """Return whether the observed fraction of what is expected and not waived is at least `target`."""
    required_count = col("expected") - col("waived")
    return pl.when(required_count == 0).then(True).otherwise(col("observed") / required_count >= target)


def _format_statement_prefix(contract: ScopeAggregator) -> pl.Expr:
    """Return an expression for the start of a `statement`: its status and, for a correction, the cause."""
    status, policy_reference = col("status"), f"per policy {contract.policy.label}"
    return (
        pl.when(status == "stable")
        .then(pl.lit(f"Stable {policy_reference}: "))
        .when(status == "preliminary")
        .then(pl.lit("Preliminary: "))
        .when(status == "open")
        .then(pl.lit("Open, so far: "))
        .when(col("correction").is_not_null() & (col("tick") == col("since")))
        .then(col("correction") + ": ")
        .when("is_reevaluated")
        .then(pl.lit(f"{UPGRADE_CORRECTION}: "))
        .when("after_stable")
        .then(pl.lit("Corrected after stable: "))
        .when(col("tick") == col("since"))
        .then(pl.lit("Corrected by an amendment: "))
        .otherwise(pl.lit(f"{contract.correction_prefix}: "))
    )


@cache
def _format_statement_suffix() -> pl.Expr:
    """Return an expression for the end of a `statement`: its non-zero waived, missing and unexpected counts."""

    def format_nonzero_count(name: str, label: str) -> pl.Expr:
        """Return the text ", <count> <label>" for the count in the column `name`, or "" unless it is positive."""
        return pl.when(col(name) > 0).then(pl.format(f", {{}} {label}", name)).otherwise(pl.lit(""))

    ending = pl.when(has_verdict("unknown")).then(pl.lit("; unknown completeness.")).otherwise(pl.lit("."))
    parts = [
        format_nonzero_count("waived", "waived"),
        format_nonzero_count("missing", "unknown"),
        format_nonzero_count("unexpected", "unexpected"),
    ]
    return pl.concat_str(*parts, ending)
