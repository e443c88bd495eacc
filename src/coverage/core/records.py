"""The schema of decoded records, which all operators share.

Columns that are always present:

    record        the record's number in its history
    known_at      the tick at which it counts
    origin        the file or topic; with `position`, its row or offset
    disposition   see `Disposition`

The others are sparse: a column in which every value would be null is omitted. They are the fields of
`policy.format_defaults.DEFAULT_PATHS`, the columns of the paths that contracts read, `for:<contract>` (the contract
counts this record), `input`, `partition`, `item` (its index in a batched message), `excluded` (by the input's `where`),
`digest` (of a record without an id), `unmeasured` (it had no observation time), `is_outlier` (it counts, but its
timestamp is far from the others and makes nothing expected) and `reason` (why it was refused).
"""

from collections.abc import Iterable
from enum import IntEnum

import polars as pl
from polars import col

from ..columnar.frames import get_column_or_null
from ..timestamps import MINUTE


class Disposition(IntEnum):
    """The result of validating and deduplicating a record. The values are stored."""

    ACCEPTED = 0
    DUPLICATE = 1
    COLLISION = 2
    RETRACTED = 3
    """A copy of an accepted record, whose `known_at` is the tick at which its retraction takes effect."""
    INVALID = 4
    CLOCK_SKEW = 5
    IRRELEVANT = 6


BALANCE = {
    "accepted": [Disposition.ACCEPTED],
    "duplicates": [Disposition.DUPLICATE],
    "collisions": [Disposition.COLLISION],
    "refused": [Disposition.INVALID, Disposition.CLOCK_SKEW],
    "irrelevant": [Disposition.IRRELEVANT],
}
DECIMAL = pl.Decimal(38, 18)
_CONTENT_FIELDS = ("source", "id", "type", "subject", "tenant", "environment", "occurred_at", "correlation_id",
                   "causation_id", "sequence", "session", "retracts")  # fmt: skip


def list_content_columns(records: pl.DataFrame) -> list[str]:
    """Return the columns of `records` that hold event content, as opposed to collection metadata."""
    return [name for name in records.columns if name in _CONTENT_FIELDS or (":" in name and name[:4] != "for:")]


def is_type(types: Iterable[str]) -> pl.Expr:
    """Return whether a record's `type` is one of `types`."""
    return pl.any_horizontal(pl.repeat(False, pl.len()), *(col("type") == type_ for type_ in types))


def list_occurrence_keys(records: pl.DataFrame) -> list[str]:
    """Return the distinct 10-minute bucket numbers of the `occurred_at` of `records`, as string index keys.

    The deduplicator uses them to find the original of a duplicate that is older than its cache.
    """
    bucket = get_column_or_null(records, "occurred_at", pl.Int64) // (10 * MINUTE)
    return records.select(bucket.drop_nulls().unique()).to_series().cast(pl.String).to_list()
