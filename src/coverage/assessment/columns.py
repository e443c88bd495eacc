"""The column specification of an assessment. It gives the tables, the views, the export schema and the API model.

To add a stored column, list it in `COLUMNS`, compute it in a contract (as an accumulator, or in `extract_output`), and
add it to `revisions` and `open_tallies` in the migration. A derived column needs only its `formula`.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

import polars as pl

from .verdict import Verdict, build_limited_by_sql, build_missing_sql, build_verdict_sql

Status = Literal["preliminary", "corrected", "stable"]


class ColumnType(Enum):
    """The logical type of an assessment column, which determines its SQL, Polars and API types."""

    COUNT = auto()
    """A 64-bit integer."""
    INTEGER = auto()
    """A 32-bit integer."""
    TIMESTAMP = auto()
    """Stored as microseconds since the epoch."""
    BOOLEAN = auto()
    TEXT = auto()
    KEY = auto()
    """Text that is part of the scope's key, and sorts by its bytes."""
    JSON = auto()

    @property
    def dtype(self) -> pl.DataType:
        """The Polars type of a stored value."""
        if self in (ColumnType.TEXT, ColumnType.KEY, ColumnType.JSON):
            return pl.String()
        return pl.Boolean() if self is ColumnType.BOOLEAN else pl.Int64()


@dataclass(frozen=True)
class Column:
    """The specification of one assessment column: its name and type, and whether it is stored, public or derived."""

    name: str
    type: ColumnType
    is_nullable: bool = False
    is_stored: bool = True
    """Whether the tables `revisions` and `open_tallies` have it."""
    is_public: bool = True
    """Whether the views, the exports and the API have it."""
    formula: str | None = None
    """The public value, if it is not the stored one: an expression like those of `verdict.py`, over the stored row `r`,
    its history `h` and its contract `c`."""
    annotation: Any = None
    """The Python type in the API model, if it is narrower than `type`."""
    default: int | None = None
    """The stored value for a contract that does not compute the column."""


def _define_derived(name: str, column_type: ColumnType, formula: str, **options: Any) -> Column:
    """Returns a column that is not stored, but computed by the SQL `formula`. `options` are `Column` fields."""
    return Column(name, column_type, is_stored=False, formula=formula, **options)


def _define_key_part(name: str) -> Column:
    """Returns the specification of the column `name`, a part of the scope's key.

    A primary key cannot contain null, so an absent value is stored as '' and converted to null when it is read.
    """
    return Column(name, ColumnType.KEY, is_nullable=True, formula=f"""nullif(r."{name}", '')""")


# In the order of the views and the exports.
COLUMNS = (
    Column("revision", ColumnType.INTEGER),
    Column("status", ColumnType.TEXT, annotation=Status | Literal["open"]),
    Column("after_stable", ColumnType.BOOLEAN),
    _define_derived("is_stable", ColumnType.BOOLEAN, "(r.after_stable OR r.status = 'stable')"),
    Column("corrections", ColumnType.INTEGER),
    Column("contract", ColumnType.KEY, is_nullable=True),
    _define_key_part("tenant"),
    _define_key_part("environment"),
    _define_key_part("group"),
    Column("window_start", ColumnType.TIMESTAMP, is_nullable=True),
    Column("deadline", ColumnType.TIMESTAMP, is_nullable=True),
    Column("known_at", ColumnType.TIMESTAMP),
    _define_derived("verdict", ColumnType.TEXT, build_verdict_sql("r."), annotation=Verdict),
    Column("denominator", ColumnType.TEXT),
    Column("expected", ColumnType.COUNT, is_nullable=True),
    Column("observed", ColumnType.COUNT),
    _define_derived("missing", ColumnType.COUNT, build_missing_sql("r."), is_nullable=True),
    Column("observed_by_deadline", ColumnType.COUNT),
    Column("known_by_deadline", ColumnType.COUNT, is_nullable=True),
    Column("waived", ColumnType.COUNT),
    Column("unexpected", ColumnType.COUNT),
    Column("events", ColumnType.COUNT),
    Column("duplicates", ColumnType.COUNT),
    Column("collisions", ColumnType.COUNT),
    Column("late", ColumnType.COUNT),
    Column("retracted", ColumnType.COUNT),
    Column("redispatches", ColumnType.COUNT, default=0),
    Column("meets_target", ColumnType.BOOLEAN, is_nullable=True),
    Column("outcomes", ColumnType.JSON, annotation=dict[str, int]),
    Column("stages", ColumnType.JSON, annotation=dict[str, int]),
    Column("stats", ColumnType.JSON, annotation=dict[str, dict[str, int | float | None]]),
    Column("newest_occurred_at", ColumnType.TIMESTAMP, is_nullable=True),
    Column("newest_observed_at", ColumnType.TIMESTAMP, is_nullable=True),
    _define_derived("watermark", ColumnType.TIMESTAMP, "r.known_at - c.watermark_delay"),
    _define_derived("allowed_lateness_s", ColumnType.COUNT, "c.allowed_lateness / 1000000"),
    _define_derived(
        "limited_by",
        ColumnType.TEXT,
        build_limited_by_sql("r.known_at >= h.unmeasured_since", "r.stale_flow"),
        is_nullable=True,
    ),
    _define_derived("policy_id", ColumnType.TEXT, "h.policy_id"),
    _define_derived("policy_version", ColumnType.INTEGER, "h.policy_version"),
    Column("statement", ColumnType.TEXT),
    Column("history", ColumnType.INTEGER, is_public=False),
    Column("window_key", ColumnType.TIMESTAMP, is_nullable=True, is_public=False),
    Column("in_gap", ColumnType.BOOLEAN, is_public=False),
    Column("stale_flow", ColumnType.TEXT, is_nullable=True, is_public=False),
    Column("unknown_cause", ColumnType.TEXT, is_nullable=True, is_public=False),
)
STORED_COLUMNS = tuple(column for column in COLUMNS if column.is_stored)
PUBLIC_COLUMNS = tuple(column for column in COLUMNS if column.is_public)


def list_public_names(*column_types: ColumnType) -> tuple[str, ...]:
    """Returns the names of the public columns that have one of `column_types`."""
    return tuple(column.name for column in PUBLIC_COLUMNS if column.type in column_types)


def order_columns(columns: tuple[Column, ...], leading_names: tuple[str, ...]) -> list[Column]:
    """Returns `columns`: first those in `leading_names`, in that order, and then the others in their own order."""
    ranks = {name: rank for rank, name in enumerate(leading_names)}
    return sorted(columns, key=lambda column: ranks.get(column.name, len(ranks)))
