"""Pages and their cursors.

A page scans a bounded number of rows, so a selective filter gives short pages and never slow ones.
"""

import base64
import json
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import polars as pl
from pydantic import Field, TypeAdapter

from ..errors import UsageError
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

CursorInt = Annotated[int, Field(strict=True, ge=MIN_TIMESTAMP, le=MAX_TIMESTAMP)]
CursorText = Annotated[str, Field(strict=True, pattern=r"^[^\x00]*$")]
Position = TypeVar("Position")
MAX_SCANNED_ROWS = 20_000
_OFFSET_CURSOR = TypeAdapter(tuple[CursorInt])


@dataclass(frozen=True)
class PageRequest:
    """The size, start position and sort direction of a requested page."""

    limit: int = 100
    cursor: str | None = None
    """The `next` of the previous page; None for the first page."""
    descending: bool = True


@dataclass(frozen=True)
class Page:
    """One page of a list: its rows, and the cursor of the next page."""

    items: pl.DataFrame
    next: str | None
    """The cursor of the next page; None at the end. A page before the end may be short or empty."""


def encode_cursor(position: Any) -> str:
    """Returns the JSON value `position` as opaque, URL-safe text."""
    return base64.urlsafe_b64encode(json.dumps(position, separators=(",", ":")).encode()).decode().rstrip("=")


def decode_cursor(cursor: str, position_type: TypeAdapter[Position]) -> Position:
    """Returns the position in `cursor`. Raises `UsageError` if it is not of `position_type`."""
    try:
        return position_type.validate_json(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise UsageError("That cursor did not come from this list. Pass `next` on as it was given.") from None


def decode_offset_cursor(cursor: str | None) -> int:
    """Returns the number of items to skip, in a list that is paged by offset."""
    return max(0, decode_cursor(cursor, _OFFSET_CURSOR)[0]) if cursor else 0


def encode_offset_cursor(next_offset: int, item_count: int) -> str | None:
    """Returns the cursor of the page at `next_offset`, or None if a list of `item_count` items ends before it."""
    return encode_cursor([next_offset]) if item_count > next_offset else None
