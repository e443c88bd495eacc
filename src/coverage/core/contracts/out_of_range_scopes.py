"""Removes the denominator from the scopes of a cadence or a roster that lie outside the range of the input.

A *marker* is an entry that says so of its scope. The functions here add these columns to the scope versions:

    before_start_at   the tick of the scope's first `BEFORE_START` entry, from that tick on
    only_outliers     the scope has an `OUTLIER` entry, and no denominator yet
    input_end         the input's last timestamp, from the tick at which it is declared, if it can change the scope
    correction        the statement prefix of the revision that the input's end, or a marker, causes
"""

import polars as pl
from polars import col

from ...columnar.frames import concat_frames, get_column_or_null
from ...columnar.sorting import sort_by_columns
from ...timestamps import MAX_TIMESTAMP, format_timestamp_column
from ..entries import SCOPE_COLUMNS, Role, build_role_column, has_role
from ..findings.items import build_finding_items
from ..step import InputEnd
from .base import UPGRADE_CORRECTION

MARKER_ROLES = (Role.BEFORE_START, Role.OUTLIER)
BEFORE_START_CAUSE = "before the history's start"
AFTER_END_CAUSE = "after the input's end"
OUTLIER_CAUSE = "timestamp outlier"
UNLISTED_CAUSE = "not owed by the roster"


def split_outliers(entries: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the `entries` that are no outliers, and an `OUTLIER` entry for each scope of the others."""
    if "is_outlier" not in entries:
        return entries, pl.DataFrame()
    is_outlier = col("is_outlier").fill_null(False)
    return entries.filter(~is_outlier), build_markers(entries.filter(is_outlier), Role.OUTLIER)


def add_outlier_flags(entries: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """Return `entries`, which has one row for each of `records`, with their `is_outlier` column if they have one."""
    return entries.with_columns(records["is_outlier"]) if "is_outlier" in records else entries


def build_markers(entries: pl.DataFrame, role: Role) -> pl.DataFrame:
    """Return one entry with `role` for each scope of `entries`, whose `known_at` is the scope's earliest."""
    if entries.is_empty():
        return pl.DataFrame()
    return entries.group_by(SCOPE_COLUMNS).agg(col("known_at").min()).with_columns(build_role_column(role))


def apply_markers(versions: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
    """Return `versions` with `before_start_at` and `only_outliers`, split at each tick at which those change.

    The markers are among `control_entries`.
    """
    if not control_entries.select(has_role(*MARKER_ROLES).any()).item():
        return versions.with_columns(before_start_at=pl.lit(None, pl.Int64), only_outliers=False)

    def find_first_tick(*roles: Role) -> pl.Expr:
        """Return the first `known_at` of the entries that have one of `roles`."""
        return pl.when(has_role(*roles)).then("known_at").min()

    marked_scopes = control_entries.group_by("scope").agg(
        before_start_at=find_first_tick(Role.BEFORE_START),
        outlier_at=find_first_tick(Role.OUTLIER),
        declared_at=find_first_tick(Role.EXPECTED_RANGE, Role.DECLARATION).fill_null(MAX_TIMESTAMP),
    )
    undeclared = marked_scopes.filter(col("outlier_at") < col("declared_at"))
    boundaries = [
        marked_scopes.select("scope", since="before_start_at").drop_nulls(),
        undeclared.select("scope", since="outlier_at"),
        undeclared.select("scope", since="declared_at").filter(col("since") < MAX_TIMESTAMP),
    ]
    split_versions = _split_versions(versions, concat_frames(boundaries))
    split_versions = split_versions.join(marked_scopes, on="scope", how="left", maintain_order="left")
    return split_versions.with_columns(
        pl.when(col("since") >= col("before_start_at")).then("before_start_at"),
        only_outliers=col("since").is_between("outlier_at", "declared_at", closed="left").fill_null(False),
        # Only a scope of an earlier rules version has a revision before this marker.
        correction=pl.when(col("since") == col("before_start_at")).then(pl.lit(UPGRADE_CORRECTION)),
    ).drop("outlier_at", "declared_at")


def apply_input_end(
    versions: pl.DataFrame, scopes: pl.DataFrame, input_end: InputEnd | None, first_window: int | None
) -> pl.DataFrame:
    """Return `versions`, with a new version at `input_end.known_at` for the `scopes` from `first_window` on.

    From that tick on, the column `input_end` has the input's last timestamp, and `correction` the revision's statement
    prefix. `input_end` is null in all rows if the input has not ended.
    """
    if input_end is None or first_window is None:
        return versions.with_columns(input_end=pl.lit(None, pl.Int64))
    is_affected = scopes["window"] >= first_window
    boundaries = scopes.filter(is_affected).select("scope", since=col("opened_at").clip(lower_bound=input_end.known_at))
    split_versions = _split_versions(versions, boundaries)
    has_ended = pl.lit(is_affected.gather(split_versions["scope"])) & (col("since") >= input_end.known_at)
    return split_versions.with_columns(
        input_end=pl.when(has_ended).then(pl.lit(input_end.timestamp, pl.Int64)),
        correction=pl.when(has_ended)
        .then(pl.lit("Corrected at the end of the input"))
        .otherwise(get_column_or_null(split_versions, "correction")),
    )


def _split_versions(versions: pl.DataFrame, boundaries: pl.DataFrame) -> pl.DataFrame:
    """Return `versions`, and for each of `boundaries` (scope, since) a copy of the row that applies at that tick."""
    ticks = sort_by_columns(
        concat_frames([versions["scope", "since"].with_row_index("source"), boundaries]), "scope", "since"
    )
    return versions[ticks["source"].forward_fill()].with_columns(ticks["since"])


def get_marker_cause() -> pl.Expr:
    """Return `BEFORE_START_CAUSE` or `OUTLIER_CAUSE` for a scope version that has such a marker, and else null."""
    return (
        pl.when(col("before_start_at").is_not_null())
        .then(pl.lit(BEFORE_START_CAUSE))
        .when("only_outliers")
        .then(pl.lit(OUTLIER_CAUSE))
    )


def has_no_records() -> pl.Expr:
    """Return whether an accumulator value has counted no record of any disposition."""
    return pl.all_horizontal(col("events", "duplicates", "collisions", "retracted") == 0)


def report_before_start(versions: pl.DataFrame, after: int) -> list[pl.DataFrame]:
    """Return a `before_start` finding item for each scope that was first marked later than the tick `after`."""
    if not versions["before_start_at"].count():
        return []
    marked_scopes = versions.filter(col("since") == col("before_start_at"), col("since") > after)
    message = pl.format(
        "The window from {} ended before the history's start, so nothing was owed in it and its verdict is unknown. "
        "If this is a backfill, replay it into a new history with --event-time or an earlier --from.",
        format_timestamp_column(col("window")),
    )
    return [build_finding_items(marked_scopes.select(*SCOPE_COLUMNS, known_at="since"), "before_start", message)]
