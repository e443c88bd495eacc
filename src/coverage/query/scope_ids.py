"""Builds scope ids. A scope's id is that of its assessments, without the revision."""

import polars as pl
from polars import col

from ..core.entries import NAMESPACE_COLUMNS
from ..timestamps import SECOND


def build_scope_path(window: pl.Expr) -> pl.Expr:
    """Returns an expression for "contract/tenant/environment/group/window", a scope id without policy and version.

    `window` is the window's start in microseconds. The path has it in seconds.
    """
    names = (
        col(name).fill_null("").str.replace_many(["%", "/"], ["%25", "%2F"]) for name in (*NAMESPACE_COLUMNS, "group")
    )
    return pl.concat_str("contract", *names, window // SECOND, separator="/")


def add_scope_id(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns `rows` with the scope id as the first column, `scope`, and without the columns that start with "_"."""
    window = col("_window") if "_window" in rows else col("window_start").to_physical().fill_null(0)
    scope = pl.format("{}/v{}/{}", "policy_id", "policy_version", build_scope_path(window))
    return rows.select(scope.alias("scope"), pl.exclude("^_.*$"))
