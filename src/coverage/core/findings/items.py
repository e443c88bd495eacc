"""Finding items: one per record or subject of a finding. Those of one kind, scope and tick form one finding."""

import polars as pl
from polars import col

from ...columnar.frames import get_column_or_null
from ..entries import SCOPE_COLUMNS

FINDING_ITEM_SCHEMA = {
    "kind": pl.String,
    "contract": pl.String,
    "series": pl.String,
    "window": pl.Int64,
    "known_at": pl.Int64,
    "record": pl.Int64,
    "subject": pl.String,
    "message": pl.String,
}
_NO_FINDING_ITEMS = pl.DataFrame(schema=FINDING_ITEM_SCHEMA)


def build_empty_finding_items() -> pl.DataFrame:
    """Return a frame with `FINDING_ITEM_SCHEMA` and no rows."""
    return _NO_FINDING_ITEMS.clone()


def build_finding_items(
    rows: pl.DataFrame, kind: str | pl.Expr, message: str | pl.Expr, **columns: pl.Expr
) -> pl.DataFrame:
    """Return a finding item for each of `rows`. `columns` add to, or override, the columns of `rows`."""
    if rows.is_empty():
        return build_empty_finding_items()
    texts = {"kind": kind, "message": message}
    text_columns = {name: pl.lit(text) if isinstance(text, str) else text for name, text in texts.items()}
    rows = rows.with_columns(**text_columns, **columns)
    return rows.select(get_column_or_null(rows, name, dtype).cast(dtype) for name, dtype in FINDING_ITEM_SCHEMA.items())


def report_pruned_scopes(entries: pl.DataFrame) -> pl.DataFrame:
    """Return a `pruned_scope` finding item for each record among `entries`, whose scopes are pruned.

    If no entry of a scope and tick has a record, that scope and tick gets one item with a null record.
    """
    has_record = col("record").is_not_null()
    arrivals = entries.filter(has_record | ~has_record.any().over(*SCOPE_COLUMNS, "known_at"))
    message = "The evidence of this scope was pruned, so what has arrived for it is not counted."
    return build_finding_items(arrivals.select(*SCOPE_COLUMNS, "known_at", "record").unique(), "pruned_scope", message)
