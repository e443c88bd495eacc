"""Converts CSV and TSV files to JSON Lines, with one line for each row."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TextIO

import polars as pl
from polars import col

from ...errors import UsageError
from .decimal_commas import convert_decimal_comma, find_grouped_columns, has_grouping_candidates
from .lines import MAX_LINE_COUNT
from .temp_storage import TempStorage

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
_MAX_HEADER_CHARS, _MAX_COLUMN_COUNT = 100_000, 16_384  # the column limit of spreadsheets
_BLOCK_CHARS = _MAX_LINE_CHARS = 16 << 20
_READ_CHARS = 1 << 18
_SLICE_BYTES = 64 << 20  # bounds the column names that the JSON of each row repeats
_QUOTED_CELL_PATTERN = r' *"(?:[^"]|"")*" *'
_CODE_FENCE = "```"  # ends a table that was copied from Markdown, and would be a subject in a roster


@dataclass(frozen=True)
class TableHeader:
    """The header row of a delimited file."""

    delimiter: str
    row_index: int
    """The number of rows above the header."""
    line_count: int
    """More than 1 if a quoted name contains a line break."""
    names: list[str]

    @property
    def delimiter_pattern(self) -> str:
        """The `delimiter`, escaped for use in a regular expression."""
        return re.escape(self.delimiter).replace("\\\t", "\t")


def _normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, without whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", name).lower()


def _read_line(stream: TextIO, origin: str) -> str:
    """Return the next line of `stream`, or raise `UsageError` if it reaches `_MAX_LINE_CHARS`."""
    if len(line := stream.readline(_MAX_LINE_CHARS)) == _MAX_LINE_CHARS:
        raise UsageError(f"{origin}: a line is longer than a table's limit of {_MAX_LINE_CHARS >> 20} MiB.")
    return line


def _parse_header(lines: list[str], row_index: int, delimiter: str) -> TableHeader:
    """Return `lines[row_index]` parsed as a header, with the following lines if a quoted name continues there."""
    if lines[row_index].count('"') % 2:
        reader = csv.reader(lines[row_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            names = [" ".join(name.split()) for name in next(reader)]
            return TableHeader(delimiter, row_index, reader.line_num, names)
    names = next(csv.reader([lines[row_index]], delimiter=delimiter, skipinitialspace=True), [])
    return TableHeader(delimiter, row_index, 1, [name.strip() for name in names])


def _detect_header(lines: list[str], requested_columns: Collection[str], origin: str) -> TableHeader:
    """Return the header among `lines`: the row and the delimiter that yield the most `requested_columns`."""
    normalized_requests = {_normalize_column_name(name) for name in requested_columns}

    def score_header(header: TableHeader) -> tuple[int, int, int]:
        """Return a sort key for `header`: its requested column count, its word-like name count, and its negated row."""
        match_count = len({_normalize_column_name(name) for name in header.names} & normalized_requests)
        # Words break a tie: a data row has at least one timestamp, and a header may have an empty name.
        word_count = sum(name[:1].isalpha() or name[:1] == "_" for name in header.names)
        return match_count, word_count, -header.row_index

    candidates = (_parse_header(lines, index, delimiter) for index in range(len(lines)) for delimiter in _DELIMITERS)
    header = max(candidates, key=score_header)
    location = f"{origin}, row {header.row_index + 1}"
    if len(header.names) > _MAX_COLUMN_COUNT or len(lines[header.row_index]) == _MAX_HEADER_CHARS:
        limit = f"the limit of {_MAX_COLUMN_COUNT:,} columns or {_MAX_HEADER_CHARS:,} characters"
        raise UsageError(f"{location}: the header exceeds {limit}.")
    return replace(header, names=_resolve_column_names(header.names, requested_columns, location))


def _resolve_column_names(header_names: list[str], requested_columns: Collection[str], location: str) -> list[str]:
    """Return `header_names` as unique, non-empty column names.

    A name that differs from one of `requested_columns` only in case or separators is replaced by the requested name.
    Raises a `UsageError` that names `location` if a requested column occurs twice.
    """
    requested_by_normalized_name = {_normalize_column_name(name): name for name in requested_columns}
    original_names, resolved_names = set(header_names), dict[str, None]()
    for column_number, original_name in enumerate(header_names, 1):
        name = requested_by_normalized_name.get(_normalize_column_name(original_name), original_name)
        if original_name in requested_columns or name in original_names:
            name = original_name
        if name in resolved_names and name in requested_columns:
            raise UsageError(f'{location}: two columns are called "{name}". Rename one.')
        while not name or name in resolved_names:
            name = f"{name} column {column_number}".strip()
        resolved_names[name] = None
    return list(resolved_names)


def _read_block(stream: TextIO) -> list[str]:
    """Read `stream` until `_BLOCK_CHARS` characters, `MAX_LINE_COUNT` lines or its end, and return the chunks read."""
    parts: list[str] = []
    line_count = 0
    while (
        len(parts) * _READ_CHARS < _BLOCK_CHARS
        and line_count < MAX_LINE_COUNT
        and (part := stream.read(min(_READ_CHARS, _BLOCK_CHARS)))
    ):
        parts.append(part)
        line_count += part.count("\n")
    return parts


def _iter_blocks(stream: TextIO, origin: str, header: TableHeader) -> Iterator[str]:
    """Yield the text below `header` in blocks of whole rows. A block never ends inside a quoted cell."""
    stream.seek(0)
    for _ in range(header.row_index + header.line_count):
        stream.readline()
    while parts := _read_block(stream):
        parts.append(_read_line(stream, origin))
        quote_count, extra_chars = sum(part.count('"') for part in parts), 0
        while quote_count % 2 and extra_chars < _BLOCK_CHARS and (line := _read_line(stream, origin)):
            parts.append(line)
            quote_count, extra_chars = quote_count + line.count('"'), extra_chars + len(line)
        yield "".join(parts).removesuffix("\n") + "\n"


def _split_rows(block: str, header: TableHeader) -> pl.DataFrame:
    """Return the columns `text`, `cells` and `is_valid`, with a row for each table row in `block`.

    Library readers stop at a malformed row, or read the rows after an unclosed quote as one cell. Here an unclosed
    quote invalidates only its own row.
    """
    delimiter = header.delimiter_pattern
    cell_pattern = rf'(?:{_QUOTED_CELL_PATTERN}|[^"{delimiter}\n][^{delimiter}\n]*|)'
    row_pattern, text = rf"{cell_pattern}(?:{delimiter}{cell_pattern})*", col("text")
    if '"' in block:
        row_texts = pl.Series("text", [block]).str.extract_all(rf"{row_pattern}\n|[^\n]*\n").explode()
        rows = row_texts.str.strip_suffix("\n").to_frame()
        cell = pl.element().str.strip_suffix(header.delimiter).str.strip_chars()
        quoted_content = cell.str.slice(1).str.strip_suffix('"').str.replace_all('""', '"', literal=True)
        unquoted = pl.when(cell.str.starts_with('"')).then(quoted_content).otherwise(cell)
        cells = (text + header.delimiter).str.extract_all(cell_pattern + delimiter).list.eval(unquoted)
        return rows.with_columns(cells=cells, is_valid=text.str.contains(rf"\A{row_pattern}\z"))
    return pl.read_lines(block.encode(), name="text").with_columns(
        cells=text.str.split(header.delimiter), is_valid=True
    )


def _get_cell(index: int) -> pl.Expr:
    """Return an expression for the trimmed cell at `index` in the list column `cells`; null if the row is shorter."""
    return col("cells").list.get(index, null_on_oob=True).str.strip_chars()


def _convert_block(
    block: str, header: TableHeader, numeric_columns: Collection[str], grouped_columns: Collection[str]
) -> Iterator[memoryview]:
    """Convert the delimited rows in `block` to JSON Lines, and yield the result in chunks of bytes.

    A valid row becomes a JSON object, an empty row becomes an empty line, and a malformed row keeps its text.
    `numeric_columns` may have a decimal comma, and `grouped_columns` have points as thousands separators.
    """
    if block.isspace():
        yield memoryview(b"\n" * block.count("\n"))
        return
    rows, text = _split_rows(block, header), col("text")
    delimiter, column_count = header.delimiter_pattern, len(header.names)
    fields = []
    for index, name in enumerate(header.names):
        value = _get_cell(index)
        # Spreadsheets use ";" in locales with a decimal comma.
        if name in grouped_columns or (header.delimiter == ";" and name in numeric_columns):
            value = convert_decimal_comma(value, has_grouping=name in grouped_columns)
        fields.append(pl.when(value != "").then(value).alias(name))
    has_no_extra_cells = col("cells").list.slice(column_count).list.join("").str.strip_chars() == ""
    is_empty = text.str.contains(rf'\A(?:{_CODE_FENCE}|\s*(?:"\s*"\s*)?(?:{delimiter}|\z))*\z')
    line = (
        pl.when(is_empty)
        .then(pl.lit(""))
        .when(col("is_valid") & has_no_extra_cells)
        .then(pl.struct(fields).struct.json_encode())
        .otherwise(text.str.replace_all("\n", " ", literal=True))
    )
    key_bytes_per_row = sum(len(name) + 8 for name in header.names)
    for row_slice in rows.iter_slices(_SLICE_BYTES // key_bytes_per_row + 1):
        buffer = io.BytesIO()
        row_slice.select(line).write_csv(buffer, include_header=False, quote_style="never")
        yield buffer.getbuffer()


def _detect_grouped_columns(stream: TextIO, origin: str, header: TableHeader, numeric_columns: set[str]) -> set[str]:
    """Return the `numeric_columns` in which a point is a thousands separator. Reads all of `stream`."""
    if not numeric_columns or not has_grouping_candidates(
        _iter_blocks(stream, origin, header), header.delimiter_pattern
    ):
        return set()
    tables = (_split_rows(block, header).filter("is_valid") for block in _iter_blocks(stream, origin, header))
    cells = (
        (name, table.select(_get_cell(index)).to_series())
        for table in tables
        for index, name in enumerate(header.names)
    )
    return find_grouped_columns(cells, numeric_columns, header.delimiter, origin)


def rewrite_table(
    path: Path,
    origin: str,
    requested_columns: Collection[str],
    numeric_columns: Collection[str] | None,
    storage: TempStorage,
) -> tuple[Path, list[str]]:
    """Convert the CSV or TSV file `path` to a temporary JSON Lines file, and return its path and the column names.

    `origin` names the file in error messages. `requested_columns` identify the header row. `numeric_columns` may have a
    decimal comma; None means all columns.
    """
    with path.open(encoding="utf-8-sig") as stream:
        first_lines = [_read_line(stream, origin)[:_MAX_HEADER_CHARS] for _ in range(_MAX_TITLE_ROWS)]
        header = _detect_header(first_lines, requested_columns, origin)
        numeric_columns = (
            set(header.names) if numeric_columns is None else set(header.names).intersection(numeric_columns)
        )
        grouped_columns = _detect_grouped_columns(stream, origin, header, numeric_columns)
        chunks = (
            chunk
            for block in _iter_blocks(stream, origin, header)
            for chunk in _convert_block(block, header, numeric_columns, grouped_columns)
        )
        header_padding = b"\n" * (header.row_index + 1)  # keeps line numbers equal to row numbers
        return storage.write_file(chain([header_padding], chunks)), header.names
