"""Compares stored rows with recomputed ones, and describes each difference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from polars import col

from ..core.flow_freshness import FLOW_COLUMNS, FLOW_TOTAL_KEY
from ..ledger.schema import APPEND_ONLY_TABLES, SCOPE_KEY
from ..ledger.views import TIMESTAMP_COLUMNS
from ..timestamps import format_timestamp_column
from .hash_chain_check import IntegrityViolation

_JSON_NUMBER_PATTERN = r":-?[0-9][0-9.e+-]*"
_MAX_VALUE_CHARACTERS = 120
_RELATIVE_TOLERANCE = 1e-9
_CANCELLATION_TOLERANCE = 1e-12


@dataclass(frozen=True)
class _TableSpec:
    """The noun for a table's rows in violation messages, and the table's key columns."""

    row_noun: str
    key_columns: tuple[str, ...]


_TABLE_SPECS = {
    "revisions": _TableSpec("revision", (*SCOPE_KEY[1:], "revision")),
    "finding_rows": _TableSpec("finding", ("kind", "known_at", *SCOPE_KEY[1:])),
    "open_tallies": _TableSpec("running tally", SCOPE_KEY[1:]),
    "scope_counts": _TableSpec("count of scopes", ("contract", "status", "verdict")),
    "finding_totals": _TableSpec("count of findings", ("kind",)),
    "rollups": _TableSpec("summary", APPEND_ONLY_TABLES["rollups"]),
    "flow_rows": _TableSpec("change of freshness", ("known_at", *FLOW_COLUMNS)),
    "flows": _TableSpec("flow", tuple(FLOW_TOTAL_KEY)),
    "stale_flows": _TableSpec("stale flow", ("flow", "contract", "tenant", "environment")),
    "contracts": _TableSpec("contract", ("contract",)),
}


def find_row_differences(table: str, stored: pl.DataFrame, recomputed: pl.DataFrame) -> Iterator[IntegrityViolation]:
    """Yield a violation for each row of `table` that is missing, extra or different. Both frames have one schema."""
    if stored.equals(recomputed):
        return
    spec = _TABLE_SPECS[table]
    value_columns = [name for name in stored.columns if name not in spec.key_columns]
    joined = stored.with_columns(present=True).join(
        recomputed.with_columns(present=True),
        on=spec.key_columns,
        how="full",
        coalesce=True,
        nulls_equal=True,
        suffix=":recomputed",
    )
    differs = {name: col(name).ne_missing(col(f"{name}:recomputed")) for name in (*value_columns, "present")}
    joined = joined.filter(pl.any_horizontal(differs.values()))  # the tolerant comparison is costly, so filter first
    if "stats" in differs:
        differs["stats"] &= ~_is_within_tolerance(col("stats"), col("stats:recomputed"))
    joined = joined.with_columns(predicate.alias(f"{name}:differs") for name, predicate in differs.items())
    differing_rows = joined.filter(pl.any_horizontal("^.*:differs$")).sort(spec.key_columns)
    for row in _format_timestamp_columns(differing_rows).iter_rows(named=True):
        key = ", ".join(f"{name.removesuffix('_key')} {row[name]}" for name in spec.key_columns if row[name])
        yield IntegrityViolation(table, f"The {spec.row_noun} ({key}) {_describe_difference(row, value_columns)}.")


def _format_timestamp_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with timestamps as text. The timestamp 0, which is a batch's window, becomes null."""
    timestamp_columns = (*TIMESTAMP_COLUMNS, "window_key", "period")
    return rows.with_columns(
        pl.when(col(name) != 0).then(format_timestamp_column(col(name)))
        for name in rows.columns
        if name.removesuffix(":recomputed") in timestamp_columns
    )


def _describe_difference(row: dict[str, Any], value_columns: list[str]) -> str:
    """Return a phrase that says how the stored row differs from the recomputed one, such as "has `x` 1 where ...".

    `row` has the stored columns, and the recomputed ones with the suffix ":recomputed".
    """
    if not row["present"]:
        return "follows from the evidence, and is not in the ledger"
    if not row["present:recomputed"]:
        return "is in the ledger, and does not follow from the evidence"
    differences = (
        f"`{name}` {_truncate_value(row[name])} where the evidence gives {_truncate_value(row[f'{name}:recomputed'])}"
        for name in value_columns
        if row[f"{name}:differs"]
    )
    return f"has {'; '.join(differences)}"


def _truncate_value(value: object) -> str:
    """Return `value` as text, truncated to `_MAX_VALUE_CHARACTERS`. None becomes "null"."""
    text = "null" if value is None else str(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."


def _is_within_tolerance(stored: pl.Expr, recomputed: pl.Expr) -> pl.Expr:
    """Return whether two columns of JSON statistics differ only by floating-point error.

    The last digits depend on the order of addition. A sum that cancels to nearly 0 consists of such error alone, so
    it is compared with the largest number in its JSON object.
    """
    stored_structure = stored.str.replace_all(_JSON_NUMBER_PATTERN, ":0")
    has_same_structure = stored_structure == recomputed.str.replace_all(_JSON_NUMBER_PATTERN, ":0")
    stored_numbers, recomputed_numbers = (
        pl.when(has_same_structure)
        .then(text)
        .str.extract_all(_JSON_NUMBER_PATTERN)
        .list.eval(pl.element().str.slice(1).cast(pl.Float64, strict=False))
        for text in (stored, recomputed)
    )
    magnitudes = recomputed_numbers.list.eval(pl.element().abs())
    errors = (stored_numbers - recomputed_numbers).list.eval(pl.element().abs())
    excess_errors = errors - magnitudes * _RELATIVE_TOLERANCE
    return (excess_errors.list.max() <= magnitudes.list.max() * _CANCELLATION_TOLERANCE).fill_null(False)
