"""Reconciles a recomputed scope with the revisions that an earlier rules version published for it.

A scope is restored by reprocessing its entries. Under changed rules that can give revisions other than the stored ones,
which are immutable. So the measures come from the entries, and the published state comes from the ledger.
"""

import polars as pl
from polars import col

from ..timestamps import SECOND
from .assessment_rows import build_assessment_rows
from .contracts.interfaces import ScopeAggregator
from .entries import SCOPE_COLUMNS
from .revisions import SCOPE_STATE_SCHEMA

_COMPARED_COLUMNS = {
    **dict.fromkeys(("deadline", "expected", "observed", "observed_by_deadline", "waived", "unexpected"), pl.Int64()),
    **dict.fromkeys(("outcomes", "stages"), pl.String()),
}
PUBLISHED = {
    **dict.fromkeys(("revision", "corrections", "known_at"), pl.Int64()),
    "status": pl.String(),
    "after_stable": pl.Boolean(),
    **_COMPARED_COLUMNS,
}
"""The columns of a scope's latest revision, or of its open accumulator, that `apply_published_states` reads."""


def apply_published_states(
    contract: ScopeAggregator, latest: pl.DataFrame, published: pl.DataFrame, migrated_at: int, clock: int
) -> pl.DataFrame:
    """Return the recomputed scope states `latest`, with their revision state replaced by that in `published`.

    `latest` has each scope's accumulator value at the tick `clock`, and `published` its stored latest revision.

    `published` has `SCOPE_COLUMNS` and `PUBLISHED`. `migrated_at` is the last tick of the earlier rules. A scope that
    was not stable then gets a timer at the next tick, where it is corrected if its result differs.
    """
    stored = latest[SCOPE_COLUMNS].join(published, on=SCOPE_COLUMNS, how="left", maintain_order="left")
    recomputed = build_assessment_rows(contract, latest.with_columns(status=pl.lit("open")))
    is_stable = (col("after_stable") | (col("status") == "stable")).fill_null(False)
    is_provisional = ~is_stable & (col("known_at") <= migrated_at).fill_null(True)
    has_changed = pl.any_horizontal(col(name).ne_missing(pl.lit(recomputed[name])) for name in _COMPARED_COLUMNS)
    is_due = is_provisional & (clock == migrated_at)
    visible_columns = {
        name: col(name.removeprefix("shown_")) for name in SCOPE_STATE_SCHEMA if name.startswith("shown_")
    }
    states = stored.select(
        col("revision", "corrections").fill_null(0),
        **visible_columns | {"shown_status": pl.when(is_stable).then(pl.lit("stable")).otherwise("status")},
        stable=is_stable,
        trigger_hash=pl.when(~(is_provisional & has_changed)).then(pl.lit(latest["trigger_hash"])),
        wake=pl.when(is_due).then(pl.lit(clock + SECOND, pl.Int64)).otherwise(pl.lit(latest["wake"])),
    )
    return latest.with_columns(states)
