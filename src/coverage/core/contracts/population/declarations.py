"""Builds the entries that declare batches, and selects the declaration that applies at each tick."""

import numpy as np
import polars as pl
from polars import col

from ....columnar.frames import concat_frames
from ....columnar.hash_grouping import HashGroups
from ....policy.contracts import Population
from ....timestamps import MAX_TIMESTAMP
from ...entries import SEPARATOR, Role, build_role_column, has_role
from ..interfaces import RowCheck

DECLARATION_COLUMNS: dict[str, pl.DataType] = {
    "edition": pl.Int64(),  # identifies a declaration: its record's number, or the version of its population file
    "deadline": pl.Int64(),
    "count": pl.Int64(),
    "by_list": pl.Boolean(),  # the declaration lists its subjects, and has not only a count
}
_DECLARATION_ROLE_BY_RECORD_ROLE = {
    Role.EVENT.value: Role.DECLARATION.value,
    Role.RETRACTION.value: Role.DECLARATION_RETRACTION.value,
    Role.COLLISION.value: Role.DECLARATION_COLLISION.value,
}


def get_batch_name(group_key: pl.Expr) -> pl.Expr:
    """Return the last part of `group_key`, without the tenant and the environment."""
    return group_key.str.split(SEPARATOR).list.last()


def get_declaration_sort_key() -> pl.Expr:
    """Return the sort key of a batch's declarations: `occurred_at`, or `known_at` for one from a population file.

    The declaration with the highest key applies.
    """
    return pl.coalesce("occurred_at", "known_at")


def get_declaration_checks(rules: Population, subjects: pl.Expr, count: pl.Expr) -> list[RowCheck]:
    """Return the checks of a declaring record, whose fields are `subjects` and `count`."""
    checks = [
        (subjects.is_null() & count.is_null(), "a declaration needs `subjects` or `count`"),
        (subjects.list.n_unique() != count, "its `count` is not the number of its distinct `subjects`"),
    ]
    if rules.group_by is None:
        checks.append((subjects.is_null(), "without `group_by` a declaration needs `subjects`, so events can find it"))
    return checks


def build_declaration_entries(declarations: pl.DataFrame) -> pl.DataFrame:
    """Return an entry for each of `declarations` but the duplicates, and a `MEMBER` entry for each listed subject.

    `declarations` has the entry columns of the declaring records, and `deadline`, `subjects` and `count`.
    """
    entries = declarations.filter(~has_role(Role.DUPLICATE)).with_columns(
        col("role").replace(_DECLARATION_ROLE_BY_RECORD_ROLE),
        col("subjects").list.unique(maintain_order=True),
        edition="record",
        by_list=col("subjects").is_not_null(),
    )
    member_lists = entries.filter(has_role(Role.DECLARATION), "by_list").select(
        "series", "known_at", "edition", "deadline", build_role_column(Role.MEMBER), subject="subjects"
    )
    entries = entries.with_columns(count=pl.coalesce(col("subjects").list.len(), "count")).drop("subjects")
    return concat_frames([entries, member_lists.explode("subject")])


def build_amendment_entries(old_members: pl.DataFrame, new_members: pl.DataFrame, tick: int) -> pl.DataFrame:
    """Return entries, known at `tick`, that declare each batch anew that differs between two population files.

    `old_members` and `new_members` have the columns series, subject and deadline.
    """
    all_members = concat_frames([old_members, new_members])
    row_groups = HashGroups(*all_members).numbers
    is_in_one_file = np.bincount(row_groups)[row_groups] == 1
    changed_batches = all_members[["series"]].filter(is_in_one_file).unique()
    members = new_members.join(changed_batches, on="series", how="semi", maintain_order="left")
    batches = members.group_by("series").agg(col("deadline").max(), count=pl.len().cast(pl.Int64))
    # A batch that was deleted from the file expects nothing, and keeps its deadline.
    deleted_members = old_members.join(new_members, on="series", how="anti")
    deleted_batches = deleted_members.group_by("series").agg(col("deadline").max(), count=pl.lit(0))
    declarations = concat_frames([batches, deleted_batches])
    declarations = declarations.with_columns(build_role_column(Role.DECLARATION), by_list=True)
    entries = concat_frames([declarations, members.with_columns(build_role_column(Role.MEMBER))])
    return entries.with_columns(known_at=pl.lit(tick, pl.Int64), edition=pl.lit(tick, pl.Int64))


def compute_batch_versions(scopes: pl.DataFrame, control_entries: pl.DataFrame) -> pl.DataFrame:
    """Return a version for each of `scopes` as it opens, and one for each tick at which its declaration changes.

    Besides the columns of every scope version it has edition, count and has_member_list.
    """
    declarations = control_entries.filter(has_role(Role.DECLARATION))
    retractions = control_entries.filter(has_role(Role.DECLARATION_RETRACTION))
    retraction_ticks = retractions.select("scope", "edition", retracted_at="known_at")
    candidates = declarations.join(retraction_ticks, on=["scope", "edition"], how="left")
    ticks = control_entries.select("scope", since="known_at").unique()
    active_declarations = (
        candidates.sort(get_declaration_sort_key(), "edition")
        .join(ticks, on="scope", maintain_order="left")
        .filter(col("known_at") <= col("since"), col("since") < col("retracted_at").fill_null(MAX_TIMESTAMP))
        .unique(["scope", "since"], keep="last")
    )
    declaration_by_tick = ticks.join(active_declarations, on=["scope", "since"], how="left").sort("scope", "since")
    has_changed = pl.any_horizontal(col(name).ne_missing(col(name).shift()) for name in ("scope", "edition"))
    initial_versions = scopes.select("scope", since="opened_at")
    return pl.concat([initial_versions, declaration_by_tick.filter(has_changed)], how="diagonal").select(
        *("scope", "since", "edition", "deadline", "count"),
        window_start="occurred_at",
        has_member_list=col("by_list").fill_null(False),
        denominator=pl.when(col("edition").is_null()).then(pl.lit("none")).otherwise(pl.lit("declared")),
    )
