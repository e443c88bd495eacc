"""Terminal output. Values from the data are printed as plain text, never as markup or control codes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

MAX_TABLE_ROWS = 200
_UNWRAPPED_WIDTH_CHARACTERS = 10_000
_STATE_HEADERS = ("status", "verdict")
_STYLE_BY_STATE = {
    "preliminary": "yellow",
    "corrected": "cyan",
    "stable": "green",
    "complete": "green",
    "incomplete": "yellow",
}


def escape_control_characters(text: str, keep: str = "") -> str:
    """Return `text` with each control character that is not in `keep` replaced by its escape sequence."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1], text)


def create_console() -> Console:
    """Return a console for standard output. It wraps lines only if that is a terminal."""
    console = Console(highlight=False, markup=False, emoji=False)
    if console.is_terminal:
        return console
    return Console(highlight=False, markup=False, emoji=False, width=_UNWRAPPED_WIDTH_CHARACTERS)


def print_line(text: str = "", style: str = "") -> None:
    """Print `text` in the Rich style `style`."""
    create_console().print(Text(escape_control_characters(text), style))


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 scope" or "1,200 scopes"."""
    plural_suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_suffix}"


def format_value(value: Any, timezone: str = "UTC") -> str:
    """Return `value` as the text of a table cell. A datetime is converted to `timezone`, and None is "-"."""
    if isinstance(value, datetime):
        local_time = value.astimezone(ZoneInfo(timezone)).replace(tzinfo=None)
        return local_time.isoformat(" ", "milliseconds" if local_time.microsecond else "seconds")
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else escape_control_characters(str(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], timezone: str = "UTC") -> None:
    """Print `rows` under `headers`, with datetimes in `timezone` and no trailing spaces."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column_index, header in enumerate(headers):
        is_numeric = any(isinstance(row[column_index], int) for row in rows)
        table.add_column(
            header,
            justify="right" if is_numeric else "left",
            overflow="fold",
            no_wrap=is_numeric or header in _STATE_HEADERS,
        )
    for row in rows:
        cells = []
        for header, value in zip(headers, row, strict=True):
            style = _STYLE_BY_STATE.get(value, "") if header in _STATE_HEADERS else ""
            cells.append(Text(format_value(value, timezone), style))
        table.add_row(*cells)
    console = create_console()
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def print_frame(frame: pl.DataFrame, header_by_column: Mapping[str, str], timezone: str = "UTC") -> None:
    """Print the columns of `frame` that are in `header_by_column` and have a non-null value."""
    columns = [name for name in header_by_column if frame[name].count()]
    print_table([header_by_column[name] for name in columns], frame.select(*columns).iter_rows(), timezone)


def truncate_rows(frame: pl.DataFrame, limit: int | None) -> tuple[pl.DataFrame, str | None]:
    """Return the first `limit` rows of `frame` (all if it is 0 or None), and a note if rows were dropped."""
    if not limit or frame.height <= limit:
        return frame, None
    return frame.head(limit), f"Only the first {limit:,} rows are shown. Narrow the selection, or use --limit 0."
