"""The schema of entries. An entry is the input that one record or population row gives to one scope.

Every entry has these columns, and a contract adds its own:

    series     the group key: tenant, environment and group, encoded in one string
    window     the window's start; 0 where the contract has no windows
    known_at   the tick from which the entry counts
    role       see `Role`
    record, occurred_at, observed_at    those of the source record, if there is one
    arrived_at   when that record became known, where that is not `known_at`
"""

from enum import IntEnum
from functools import cache

import polars as pl
from polars import col

from ..columnar.frames import get_column_or_null

SCOPE_COLUMNS = ["series", "window"]
ENTRY_SCHEMA: dict[str, pl.DataType] = {
    "series": pl.String(),
    "role": pl.UInt8(),
    **dict.fromkeys(("window", "known_at", "record", "occurred_at", "observed_at", "arrived_at"), pl.Int64()),
}
NAMESPACE_COLUMNS = ("tenant", "environment")
# No tenant, environment, group or subject may contain it, so a group key can be decoded.
SEPARATOR = "\x1f"


class Role(IntEnum):
    """The type of an entry. The values are stored, and the first four equal the record's `Disposition`."""

    EVENT = 0
    DUPLICATE = 1
    COLLISION = 2
    RETRACTION = 3
    DECLARATION = 10
    """Sets the scope's deadline and denominator."""
    DECLARATION_RETRACTION = 11
    """Retracts the declaration of the same record."""
    MEMBER = 12
    """One subject of a declaration."""
    EXPECTED_RANGE = 13
    """A range of slots or sequence numbers that the scope expects."""
    DECLARATION_COLLISION = 14
    """A colliding declaration, which no counter counts."""
    OPTIONAL_SLOT = 15
    """A slot that is expected only if an event fills it."""
    BEFORE_START = 16
    """The scope's window ended before the history's start, so it has no denominator."""
    OUTLIER = 17
    """The scope has a timestamp outlier, which gives it no denominator."""
    REASSIGNMENT = 20
    """An event leaves a lifecycle's run. It enters another in the same tick."""
    AMBIGUITY = 30
    """A sequence number that has two interpretations. The scope has no denominator while one is unresolved."""


@cache
def has_role(*roles: Role) -> pl.Expr:
    """Return whether an entry's `role` is one of `roles`."""
    return pl.any_horizontal(col("role") == role.value for role in roles)


@cache
def build_role_column(role: Role) -> pl.Expr:
    """Return a literal column `role` with the stored value of `role`."""
    return pl.lit(role.value, pl.UInt8).alias("role")


@cache
def get_event_weight() -> pl.Expr:
    """Return +1 for an event, -1 for its retraction, and 0 for any other entry."""
    return has_role(Role.EVENT).cast(pl.Int8) - has_role(Role.RETRACTION).cast(pl.Int8)


def encode_group_key(
    frame: pl.DataFrame, group: pl.Expr, namespace_columns: tuple[str, ...] = NAMESPACE_COLUMNS
) -> pl.Expr:
    """Return an expression for the column `series`, which joins tenant, environment and `group` with `SEPARATOR`.

    Only the `namespace_columns` are read from `frame`. For a row that has none of them, the key is `group` alone.
    """
    if not any(name in frame for name in namespace_columns):
        return group.alias("series")
    parts = [
        get_column_or_null(frame, name) if name in namespace_columns else pl.lit(None, pl.String)
        for name in NAMESPACE_COLUMNS
    ]
    has_no_namespace = pl.all_horizontal(part.is_null() for part in parts)
    prefixed_group = pl.concat_str(*(part.fill_null("") for part in parts), group, separator=SEPARATOR)
    return pl.when(has_no_namespace).then(group).otherwise(prefixed_group).alias("series")


def decode_group_key(column: str = "series") -> list[pl.Expr]:
    """Return the tenant, environment and group that are encoded in `column`; "" for an absent part."""
    parts = col(column).str.split(SEPARATOR)
    part_indexes = zip((*NAMESPACE_COLUMNS, "group"), (-3, -2, -1), strict=True)
    return [parts.list.get(index, null_on_oob=True).fill_null("").alias(name) for name, index in part_indexes]


def compute_fingerprint(value: pl.Expr) -> pl.Expr:
    """Return a 56-bit hash of `value`, so that a sum of fingerprints identifies a set. Never stored."""
    return (value.hash() // 2**8).cast(pl.Int64)
