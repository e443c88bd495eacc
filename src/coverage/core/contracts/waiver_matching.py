"""Matches subjects against the active waivers."""

import polars as pl
from polars import col


def is_waived(
    subjects: pl.DataFrame, active_waivers: pl.DataFrame, first_timestamp: pl.Expr, last_timestamp: pl.Expr
) -> pl.Series:
    """Return, for each row of `subjects`, whether one of the `active_waivers` of its scope version covers it.

    The waiver's time range must contain both `first_timestamp` and `last_timestamp` (microseconds). A waiver without a
    subject applies to all subjects.
    """
    lookups = subjects.select("version", "subject", first=first_timestamp, last=last_timestamp).with_row_index()
    named_matches = lookups.join(active_waivers, on=["version", "subject"])
    wildcard_matches = lookups.join(active_waivers.filter(col("subject").is_null()).drop("subject"), on="version")
    matches = pl.concat([named_matches, wildcard_matches])
    covered = matches.filter(col("low") <= col("first"), col("last") < col("high"))
    return pl.repeat(False, subjects.height, eager=True).scatter(covered["index"], True)
