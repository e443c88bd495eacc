"""Helpers for sparse frames, which omit the columns whose values would all be null."""

from collections.abc import Iterable

import polars as pl
from polars import col


def get_column_or_null(frame: pl.DataFrame, name: str, dtype: pl.DataType | type[pl.DataType] = pl.String) -> pl.Expr:
    """Return the column `name`, or a null literal of `dtype` if `frame` omits it."""
    # Escaped, because Polars would read a `name` such as "*" or "^a$" as a column selector.
    return col(f"^{pl.escape_regex(name)}$") if name in frame else pl.lit(None, dtype).alias(name)


def drop_null_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` without the columns whose values are all null."""
    return pl.DataFrame([column for column in frame if column.null_count() < frame.height])


def drop_columns(frame: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Return `frame` without `names`. Several times faster than `DataFrame.drop`, which plans a query."""
    return frame[[name for name in frame.columns if name not in names]]


def concat_frames(frames: Iterable[pl.DataFrame | None]) -> pl.DataFrame:
    """Return the rows of `frames` in order, with the union of their columns. Skips each None."""
    provided = [frame for frame in frames if frame is not None]
    non_empty = [frame for frame in provided if frame.height]
    column_names = {name for frame in non_empty for name in frame.columns}
    contributing = [frame for frame in provided if frame.height or not column_names.issuperset(frame.columns)] or [
        pl.DataFrame()
    ]
    try:
        return pl.concat(contributing, how="diagonal")
    except pl.exceptions.SchemaError:  # widening types plans a query, which costs several times as much
        return pl.concat(contributing, how="diagonal_relaxed")


def estimate_bytes(frame: pl.DataFrame) -> int:
    """Return the size of `frame`, including the 16-byte view of each string, which Polars' estimate omits."""
    return int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())
