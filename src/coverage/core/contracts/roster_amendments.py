"""Merges an edited roster file into the stored roster, so that only `valid_from` and `valid_to` change the past.

A stored roster holds the rows of the file, the rows that were deleted from it, and each superseded `every`.
It has these sparse columns besides the file's, all of them timestamps:

    added_at      when an amendment added the row; null for a row of the first version
    deleted_at    when an amendment deleted the row
    replaced_at   when an amendment replaced this `every`; such a row has no validity range
"""

import polars as pl
from polars import col

from ...columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ..entries import NAMESPACE_COLUMNS

_AMENDMENT_COLUMNS = ("added_at", "deleted_at", "replaced_at")
_OPTIONAL_COLUMNS = ("every", "valid_from", "valid_to", *_AMENDMENT_COLUMNS)
_KEY_COLUMNS = (*NAMESPACE_COLUMNS, "group", "subject")
# Tried in order: a row of the file is an edit of the stored row of its subject that it equals in these columns.
_MATCH_COLUMNS = (["valid_from", "valid_to"], ["valid_from"], ["valid_to"], ["rank"])


def get_file_rows(population: pl.DataFrame) -> pl.DataFrame:
    """Return the stored `population` as in its latest file: without deleted or replaced rows and amendment columns."""
    if not any(name in population for name in _AMENDMENT_COLUMNS):
        return population
    is_in_file = [col(name).is_null() for name in ("deleted_at", "replaced_at") if name in population]
    return drop_null_columns(population.filter(True, *is_in_file).drop(_AMENDMENT_COLUMNS, strict=False))


def matches_file_rows(population: pl.DataFrame, file_rows: pl.DataFrame) -> bool:
    """Return whether `file_rows` equals the rows of the file from which `population` was last stored.

    `file_rows` must be sorted by all of its columns. Column order is ignored.
    """
    stored, names = get_file_rows(population), file_rows.columns
    return set(stored.columns) == set(names) and stored.select(names).sort(names).equals(file_rows)


def amend_roster(roster: pl.DataFrame, file_rows: pl.DataFrame, amended_at: int) -> pl.DataFrame:
    """Return the stored `roster` after its file has changed to `file_rows` at `amended_at` (microseconds)."""
    key = [name for name in _KEY_COLUMNS if name in file_rows]
    stored, edited = _add_optional_columns(roster), _add_optional_columns(file_rows)
    last_amended_at = stored.select(pl.max_horizontal(col(_AMENDMENT_COLUMNS).max())).item()
    timestamp = pl.lit(max(amended_at, last_amended_at or amended_at), pl.Int64)

    superseded_rates = stored.filter(col("replaced_at").is_not_null())
    stored = stored.filter(col("replaced_at").is_null())
    matched, added, newly_deleted = _match_rows(stored.filter(col("deleted_at").is_null()), edited, key)
    deleted_rows = concat_frames(
        [stored.filter(col("deleted_at").is_not_null()), newly_deleted.with_columns(deleted_at=timestamp)]
    )

    new_rates = edited.select(*key, new_every="every").unique(key)
    rates = stored.select(*key, "every").unique(key).join(new_rates, on=key, nulls_equal=True)
    changed_rates = rates.filter(col("every").ne_missing(col("new_every")))
    parts = [
        matched,
        added.with_columns(added_at=timestamp),
        _update_deleted_rows(deleted_rows, edited, changed_rates, key),
        superseded_rates,
        changed_rates.select(*key, "every", replaced_at=timestamp),
    ]
    amended = drop_null_columns(concat_frames(parts).select(*key, *_OPTIONAL_COLUMNS))
    return amended.sort(amended.columns)


def _add_optional_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with a null column for each of `_OPTIONAL_COLUMNS` that it does not have."""
    return rows.with_columns(get_column_or_null(rows, name, pl.Int64) for name in _OPTIONAL_COLUMNS)


def _match_rows(
    stored: pl.DataFrame, edited: pl.DataFrame, key: list[str]
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Match the `edited` file rows to the `stored` rows, and return three frames: matched, added and deleted rows.

    A matched row has the `added_at` of its stored row. `key` names the columns that identify a subject.
    """
    matches = []
    for names in _MATCH_COLUMNS:
        if "rank" in names:
            rank = pl.int_range(pl.len()).over(key)
            stored, edited = (rows.sort("valid_from").with_columns(rank=rank) for rows in (stored, edited))
        on = [*key, *names]
        matches.append(edited.drop("added_at").join(stored.select(*on, "added_at"), on=on, nulls_equal=True))
        stored, edited = (
            stored.join(edited, on=on, how="anti", nulls_equal=True),
            edited.join(stored, on=on, how="anti", nulls_equal=True),
        )
    return concat_frames(matches), edited, stored


def _update_deleted_rows(
    deleted_rows: pl.DataFrame, edited: pl.DataFrame, changed_rates: pl.DataFrame, key: list[str]
) -> pl.DataFrame:
    """Return `deleted_rows` with their subject's latest `every`, and any earlier `valid_to` that `edited` gives them.

    `changed_rates` has each `new_every`, and `key` names the columns that identify a subject.
    """
    same_start = [*key, "valid_from"]
    new_ends = edited.select(*same_start, new_valid_to="valid_to")
    new_rates = changed_rates.select(*key, "new_every", has_new_every=True)
    return (
        deleted_rows.join(new_ends, on=same_start, how="left", nulls_equal=True)
        .join(new_rates, on=key, how="left", nulls_equal=True)
        .with_columns(
            valid_to=pl.min_horizontal("valid_to", "new_valid_to"),
            every=pl.when("has_new_every").then("new_every").otherwise("every"),
        )
    )
