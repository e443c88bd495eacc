"""Shared steps for splitting bundles (messages that contain several events) into one line for each event."""

import json
from collections.abc import Callable
from typing import Any

import polars as pl
from polars import col

from ...columnar.frames import concat_frames, get_column_or_null
from ..sql_expressions import JsonQueryRunner, quote_literal

_MAX_EXPANSION_RATIO = 50  # of the bundle's size
_MIN_EXPANSION_LIMIT_BYTES = 1 << 20
_BYTES_PER_CHUNK = 2 << 20  # DuckDB parses one chunk at a time, and this size fits in the CPU cache


class JsonParser:
    """Parses series of JSON texts with DuckDB. Not thread-safe."""

    def __init__(self) -> None:
        self._query_runner = JsonQueryRunner()

    def parse_structure(self, texts: pl.Series, structure: Any) -> pl.Series:
        """Return `texts` parsed by `structure`, a schema for `json_transform`. A mismatching value is null."""
        structure_literal = quote_literal(json.dumps(structure))
        return self._evaluate_sql(texts, lambda text: f"json_transform({text}, {structure_literal})")

    def is_valid_json(self, texts: pl.Series) -> pl.Series:
        """Return, for each of `texts`, whether it is valid JSON."""
        return self._evaluate_sql(texts, lambda _: "json_valid(text)").fill_null(False)

    def _evaluate_sql(self, texts: pl.Series, build_sql: Callable[[str], str]) -> pl.Series:
        """Return the SQL expression `build_sql(text column)` evaluated for each of `texts`."""
        rows_per_chunk = max(1, len(texts) * _BYTES_PER_CHUNK // max(1, int(texts.estimated_size())))
        lines = concat_frames([texts.clear().to_frame("text"), *texts.to_frame("text").iter_slices(rows_per_chunk)])
        return self._query_runner.run_query(lines, lambda text: f"SELECT {build_sql(text)} FROM lines").to_series()


def strip_braces(json_object: pl.Expr) -> pl.Expr:
    """Return the text between the braces of `json_object`, which has no surrounding whitespace."""
    return json_object.str.slice(1).str.strip_suffix("}")


def mark_unreadable(lines: pl.DataFrame, predicate: pl.Expr, reason: str) -> pl.DataFrame:
    """Return `lines` with `reason` in `unreadable` where `predicate` holds. Such a bundle is refused whole."""
    unreadable = pl.coalesce(get_column_or_null(lines, "unreadable"), pl.when(predicate).then(pl.lit(reason)))
    return lines.with_columns(unreadable) if lines.select(predicate.any()).item() else lines


def mark_excessive_expansion(lines: pl.DataFrame, copied_sizes: pl.DataFrame) -> pl.DataFrame:
    """Return `lines`, with each bundle marked unreadable if splitting it into events would copy too many bytes.

    `copied_sizes` has the columns `bundle` (a row index into `lines`) and `size` (the bytes copied into its events).
    The limit is `_MAX_EXPANSION_RATIO` times the bundle's size, and at least `_MIN_EXPANSION_LIMIT_BYTES`.
    """
    totals = copied_sizes.group_by("bundle").agg(col("size").sum())
    bundle_bytes = lines["text"].str.len_bytes().cast(pl.Int64).gather(totals["bundle"])
    max_bytes = (bundle_bytes * _MAX_EXPANSION_RATIO).clip(_MIN_EXPANSION_LIMIT_BYTES)
    excessive_bundles = totals.filter(col("size") > max_bytes)["bundle"]
    reason = f"its events unpack to more than the limit of {_MAX_EXPANSION_RATIO} times its size"
    return mark_unreadable(lines, pl.row_index().is_in(excessive_bundles.implode()), reason)


def filter_readable_bundles(rows: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
    """Return the `rows` whose `bundle` (a row index into `lines`) is not marked unreadable."""
    return rows.filter(lines["unreadable"].is_null().gather(rows["bundle"])) if "unreadable" in lines else rows


def replace_bundles_with_events(lines: pl.DataFrame, events: pl.DataFrame, is_empty_bundle: pl.Series) -> pl.DataFrame:
    """Return `lines` with each bundle replaced by its events, which get `bundle` and `item` (counted from 1).

    `events` have `bundle` (a row index into `lines`) and `text`, in order. `is_empty_bundle` marks the lines that are
    bundles even if they have no event. Any other line without events stays, as a single event.
    """
    events, lines = filter_readable_bundles(events, lines), lines.with_row_index("bundle")
    if "unreadable" in lines:
        is_empty_bundle &= lines["unreadable"].is_null()
    if events.is_empty() and not is_empty_bundle.any():
        return lines.drop("bundle")
    row_index = pl.int_range(pl.len(), dtype=pl.Int32)
    is_first_event = events["bundle"].ne_missing(events["bundle"].shift())
    first_row_index = pl.when(pl.lit(is_first_event)).then(row_index).forward_fill()
    event_lines = lines.drop("text")[events["bundle"]].hstack(
        events.drop("bundle").with_columns(col("text").fill_null("null"), item=row_index - first_row_index + 1)
    )
    if "raw" in event_lines:
        event_lines = event_lines.with_columns(raw=col("text").cast(pl.Binary))
    single_event_lines = lines.filter(~is_empty_bundle.clone().scatter(events["bundle"].unique(), True))
    if single_event_lines.is_empty():
        return event_lines
    return concat_frames([event_lines, single_event_lines]).sort("bundle", maintain_order=True)
