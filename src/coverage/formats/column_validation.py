"""Checks that the input has the columns that the policy names."""

import polars as pl
from polars import col

from ..columnar.frames import get_column_or_null
from ..errors import suggest_closest
from .field_reader import FieldReader
from .json_extraction import FILE_PATH

_FIRST_SAMPLE_ROWS = 500
_KEY_SAMPLE_ROWS = 200
_MAX_TRACKED_COLUMNS = 1_000
_MAX_LISTED_COLUMNS = 60


class ColumnValidator:
    """Tracks which of the required `paths` have not occurred in any header or record."""

    def __init__(self, reader: FieldReader, paths: set[str]) -> None:
        self._reader, self._found_columns = reader, dict[str, None]()
        self.missing_paths = paths - {FILE_PATH}

    def observe_header(self, columns: list[str]) -> None:
        """Mark the `columns` of a table's header as present."""
        self._found_columns |= dict.fromkeys(columns)
        self.missing_paths -= set(columns)

    def observe_lines(self, lines: pl.DataFrame) -> None:
        """Mark the paths that occur in `lines` as present. Unreadable and oversized lines are ignored."""
        if not self.missing_paths or lines.is_empty():
            return
        is_within_limit = col("text").str.len_bytes() <= self._reader.max_record_bytes
        texts = lines.filter(is_within_limit, get_column_or_null(lines, "unreadable").is_null())["text"]
        extractor = self._reader.extractor
        # The first rows usually have every path, which saves parsing the others.
        for sample in (texts.head(_FIRST_SAMPLE_ROWS), texts.slice(_FIRST_SAMPLE_ROWS)):
            if self.missing_paths and len(sample):
                self.missing_paths = extractor.find_missing_paths(sample, self.missing_paths)
        if self.missing_paths and len(self._found_columns) < _MAX_TRACKED_COLUMNS:
            self._found_columns |= dict.fromkeys(extractor.list_paths(texts.head(_KEY_SAMPLE_ROWS)))

    def get_error_message(self) -> str | None:
        """Return a message that names a missing column and the policy key that requires it.

        Return None if no column is missing, or if no header or record has been read.
        """
        if not self.missing_paths or not self._found_columns:
            return None
        path, found_columns, reader = min(self.missing_paths), list(self._found_columns), self._reader
        config_path = next(
            reader.field_specs[name].extraction.config_path
            for name, paths in reader.extractor.paths_by_column.items()
            if path in paths
        )
        hint = (
            f"{suggest_closest(path, found_columns)} Columns found: {', '.join(found_columns[:_MAX_LISTED_COLUMNS])}."
        )
        return f'{config_path} needs the column "{path}", which no record has.{hint}'
