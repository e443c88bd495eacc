"""The definitions of `missing`, `verdict` and `limited_by`.

Each is a scalar expression in the subset of SQL that SQLite, PostgreSQL and Polars (`pl.sql_expr`) all evaluate.
A `prefix` parameter precedes each column name: a table alias with its dot, such as "r.", or a common name prefix.
"""

from typing import Literal

import polars as pl

Verdict = Literal["complete", "incomplete", "unknown"]
_CONDITION_ON_MISSING: dict[Verdict, str] = {"unknown": "IS NULL", "complete": "= 0", "incomplete": "> 0"}


def build_missing_sql(prefix: str = "") -> str:
    """Returns SQL for the count of expected items that are neither observed nor waived; null if `expected` is null."""
    return f"{prefix}expected - {prefix}observed - {prefix}waived"


def build_verdict_condition(verdict: Verdict, prefix: str = "") -> str:
    """Returns a SQL condition that is true if a row has `verdict`. `prefix` precedes each column name.

    For a row whose verdict is "unknown", the conditions for "complete" and "incomplete" evaluate to null.
    """
    return f"({build_missing_sql(prefix)}) {_CONDITION_ON_MISSING[verdict]}"


def build_verdict_sql(prefix: str = "") -> str:
    """Returns a SQL CASE expression for a row's verdict as text. `prefix` precedes each column name."""
    is_unknown, is_complete = build_verdict_condition("unknown", prefix), build_verdict_condition("complete", prefix)
    return f"CASE WHEN {is_unknown} THEN 'unknown' WHEN {is_complete} THEN 'complete' ELSE 'incomplete' END"


def build_limited_by_sql(is_lateness_unmeasured: str, stale_flow: str) -> str:
    """Returns SQL for `limited_by`: the comma-separated caveats of the row aliased `r`, or null if it has none.

    `is_lateness_unmeasured` is a SQL condition. `stale_flow` is SQL for the name of the scope's stale flow, or null.
    """
    caveats = [
        "coalesce(', ' || r.unknown_cause, '')",
        "CASE WHEN r.in_gap THEN ', source gap' ELSE '' END",
        f"CASE WHEN {is_lateness_unmeasured} THEN ', lateness not measured' ELSE '' END",
        f"coalesce(', stale flow ' || {stale_flow}, '')",
    ]
    return f"nullif(substr({' || '.join(caveats)}, 3), '')"  # substr drops the first separator


def has_verdict(verdict: Verdict) -> pl.Expr:
    """Returns a Boolean expression for whether a row has `verdict`, according to its column `missing`."""
    return pl.sql_expr(f"missing {_CONDITION_ON_MISSING[verdict]}")


MISSING = pl.sql_expr(build_missing_sql()).alias("missing")
"""For a frame with the columns `expected`, `observed` and `waived`, as is `VERDICT`."""
VERDICT = pl.sql_expr(build_verdict_sql()).alias("verdict")
