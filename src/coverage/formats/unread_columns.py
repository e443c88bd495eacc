"""Finds the unread columns of a population file. An ignored, misspelled `valid_to` would falsify a denominator."""

import re
from collections.abc import Collection
from difflib import get_close_matches

import polars as pl

from ..errors import UsageError
from ..logging_config import log_warning
from .field_reader import FieldReader

_MIN_SIMILARITY = 0.8
_SYNONYMS = {
    **dict.fromkeys(("validuntil", "validtill", "validthrough", "validthru", "validend"), "valid_to"),
    **dict.fromkeys(("validsince", "validstart"), "valid_from"),
}


def list_json_keys(reader: FieldReader, texts: pl.Series) -> list[str]:
    """Return the top-level keys of the JSON objects in `texts`."""
    key_signatures = texts.str.extract_all(r'"[^"]*"\s*:').list.join("")
    paths = reader.extractor.list_paths(texts.filter(key_signatures.is_first_distinct()))
    return [path for path in paths if path.partition(".")[0] == path or path.partition(".")[0] not in paths]


def check_unread_columns(
    origin: str,
    config_path: str,
    columns: Collection[str],
    read_paths: Collection[str],
    unmapped_names: Collection[str],
) -> None:
    """Log a warning that names those of the file's `columns` that are not among `read_paths`.

    Raises `UsageError` if one of them resembles one of `unmapped_names`, the columns that are read by their default
    name, and the file lacks that column. `origin` is the file, and `config_path` the policy key that names it.
    """
    read_columns = {*read_paths, *(path.partition(".")[0] for path in read_paths)}
    unread_columns = [column for column in columns if column and column not in read_columns]
    missing_names = [name for name in unmapped_names if name not in columns]
    for column in unread_columns:
        if name := _find_intended_name(column, missing_names):
            raise UsageError(
                f'{origin}: nothing reads the column "{column}". Did you mean "{name}"? Rename it, or map it with '
                f'`{config_path}.fields.{name}`. If it is unrelated, set that key to {{ sql = "NULL" }}.'
            )
    if unread_columns:
        quoted_columns = ", ".join(f'"{column}"' for column in unread_columns)
        message = f"{origin}: {config_path} does not read these columns: {quoted_columns}."
        log_warning("population_columns_unread", file=origin, columns=unread_columns, message=message)


def _find_intended_name(column: str, names: list[str]) -> str | None:
    """Return the one of `names` that `column` misspells, or None. An added word (`tenant_id`) is not a misspelling."""
    normalized = _normalize_name(column)
    if _SYNONYMS.get(normalized) in names:
        return _SYNONYMS[normalized]
    candidates = {_normalize_name(name): name for name in names if not re.match(rf"{name}[_ ]\w", column.lower())}
    matches = get_close_matches(normalized, candidates, n=1, cutoff=_MIN_SIMILARITY)
    return candidates[matches[0]] if matches else None


def _normalize_name(name: str) -> str:
    """Return `name` in lowercase, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.lower())
