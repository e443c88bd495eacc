"""Detects the columns of a table in which a point is a thousands separator, as in `1.020` beside `987,5`."""

from collections.abc import Iterable

import polars as pl

from ...errors import UsageError

_GROUPED_PATTERN = r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]+)?"
_AMBIGUOUS_POINT_PATTERN = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"
_AMBIGUOUS_COMMA_PATTERN = r"[+-]?[1-9][0-9]{0,2},[0-9]{3}"
_DECIMAL_COMMA_PATTERN = rf"(?:[+-]?[0-9]+|{_AMBIGUOUS_POINT_PATTERN}(?:\.[0-9]{{3}})*),[0-9]+"
_DECIMAL_POINT_PATTERN = r"[+-]?[0-9]*\.[0-9]+"


def convert_decimal_comma(value: pl.Expr, has_grouping: bool) -> pl.Expr:
    """Return `value` with its decimal comma replaced by a point. `has_grouping` also removes thousands separators."""
    if has_grouping:
        ungrouped = value.str.replace_all(".", "", literal=True)
        value = pl.when(_is_full_match(value, _GROUPED_PATTERN)).then(ungrouped).otherwise(value)
    return value.str.replace(r"^([+-]?[0-9]+),([0-9]+)$", "$1.$2")


def has_grouping_candidates(blocks: Iterable[str], delimiter_pattern: str) -> bool:
    """Return whether the text `blocks` have both a cell like `1.020` and a cell with a decimal comma, like `987,5`.

    This is a fast precheck for thousands separators. `delimiter_pattern` is the regular expression of the delimiter.
    """
    # Where the comma is the delimiter, a cell with a comma is quoted.
    comma_cell = rf'"{_DECIMAL_COMMA_PATTERN}"' if delimiter_pattern == "," else rf'"?{_DECIMAL_COMMA_PATTERN}"?'
    grouped_cell = rf'"?{_GROUPED_PATTERN}"?'
    patterns = [
        rf"(?m)(?:^|{delimiter_pattern}) *{cell} *(?:{delimiter_pattern}|$)" for cell in (comma_cell, grouped_cell)
    ]
    for block in blocks:
        text = pl.Series([block])
        patterns = [pattern for pattern in patterns if not text.str.contains(pattern).item()]
        if not patterns:
            return True
    return False


def find_grouped_columns(
    cells: Iterable[tuple[str, pl.Series]], numeric_columns: set[str], delimiter: str, origin: str
) -> set[str]:
    """Return the `numeric_columns` in which a point is a thousands separator.

    `cells` yields (column name, values) for each block of the file `origin`. A column qualifies if it has a value like
    `1.020`, has no unambiguous decimal point, and uses decimal commas. If `delimiter` is ";", a decimal comma in any
    column indicates that. Otherwise the column itself must have an unambiguous one. Raises `UsageError` if such a
    column has both a decimal comma and a decimal point.
    """
    grouped_examples: dict[str, str] = {}
    point_examples: dict[str, str] = {}
    comma_examples: dict[str, str] = {}
    value = pl.first()
    is_unambiguous_comma = (delimiter == ";") | ~_is_full_match(value, _AMBIGUOUS_COMMA_PATTERN)
    has_comma = _is_full_match(value, _DECIMAL_COMMA_PATTERN) & is_unambiguous_comma
    has_point = _is_full_match(value, _DECIMAL_POINT_PATTERN) & ~_is_full_match(value, _AMBIGUOUS_POINT_PATTERN)
    checks = (
        (grouped_examples, _is_full_match(value, _GROUPED_PATTERN)),
        (point_examples, has_point),
        (comma_examples, has_comma),
    )
    for name, column in cells:
        for examples, predicate in checks:
            if name not in examples and (matches := column.to_frame().filter(predicate)).height:
                examples[name] = matches.item(0, 0)
    comma_columns = numeric_columns if delimiter == ";" and comma_examples else numeric_columns & comma_examples.keys()
    columns = comma_columns & grouped_examples.keys()
    if mixed_columns := columns & point_examples.keys() & comma_examples.keys():
        name = min(mixed_columns)
        raise UsageError(
            f'{origin}: the column "{name}" has a decimal comma ({comma_examples[name]}) and a decimal point '
            f"({point_examples[name]}), so {grouped_examples[name]} is ambiguous. Write its numbers in one way."
        )
    return columns - point_examples.keys()


def _is_full_match(value: pl.Expr, pattern: str) -> pl.Expr:
    """Return an expression that is true where the regular expression `pattern` matches all of `value`."""
    return value.str.contains(rf"\A(?:{pattern})\z")
