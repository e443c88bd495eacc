"""The table of `missing`, in which a run of empty slots is one row however many windows it spans."""

import polars as pl
from polars import col

_GROUP_COLUMNS = ("policy_id", "policy_version", "contract", "tenant", "environment", "group")


def join_adjoining_gaps(rows: pl.DataFrame) -> pl.DataFrame:
    """Merge consecutive gaps of the same group in `rows`, a result of `Ledger.missing`, into one row each.

    Gaps are consecutive if one's `gap_start` equals the previous `gap_end`. Adds the columns `section`, an index shared
    by the scopes that merged gaps connect; `window_count`, the number of those scopes; and `count`, their missing
    count. Sections are in the order of their first scope.
    """
    scope_columns = [*_GROUP_COLUMNS, "window_start"]
    # An open scope also counts the slots that are still to come, which are not listed.
    listed_count = pl.when(col("slots").is_not_null()).then(col("slots").sum().over("section"))
    sorted_rows = rows.with_row_index().sort(*scope_columns, "index")
    is_same_group = pl.all_horizontal(col(name).eq_missing(col(name).shift()) for name in _GROUP_COLUMNS)
    is_same_scope = is_same_group & col("window_start").eq_missing(col("window_start").shift())
    continues_gap = (is_same_group & (col("gap_start") == col("gap_end").shift())).fill_null(False)
    numbered_rows = sorted_rows.with_columns(
        section=(~is_same_scope & ~continues_gap).cum_sum(), gap=(~continues_gap).cum_sum()
    )
    joined_rows = numbered_rows.with_columns(
        col("gap_end").last().over("gap"),
        pl.when(col("slots").is_not_null()).then(col("slots").sum().over("gap")),
        section=col("index").min().over("section"),
        window_count=col("window_start").n_unique().over("section"),
        count=listed_count.fill_null(col("missing")),
    )
    return joined_rows.filter(col("gap").is_first_distinct()).sort("section", "gap").drop("index", "gap")
