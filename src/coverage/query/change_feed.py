"""The change feed: every revision and finding, exactly once, in each history's order of publication."""

from dataclasses import dataclass
from typing import Literal

import polars as pl
from pydantic import TypeAdapter

from ..ledger import views
from ..ledger.db.base import Database
from ..serialization import to_json_lines
from ..timestamps import MIN_TIMESTAMP
from .ledger import Ledger, Selection
from .paged_lists import FINDING_SUMMARY_COLUMNS, TICK_SORT_COLUMNS
from .pagination import CursorInt, decode_cursor, encode_cursor
from .scope_ids import add_scope_id
from .sql import OrderClause, WhereClause, build_query
from .typed_frames import fetch_typed_frame

ChangeType = Literal["assessment", "finding"]
_SOURCES: dict[ChangeType, tuple[str, dict[str, str]]] = {
    "assessment": ("revisions", views.ASSESSMENT_COLUMNS | {"_window": "r.window_key"}),
    "finding": ("finding_rows", FINDING_SUMMARY_COLUMNS),
}
_CHANGE_TYPES = list(_SOURCES)
_PUBLICATION_ORDER = OrderClause(("known_at", "row"))
# By history: the tick, the index of the type, and the row of the last change that was read. A commit has whole ticks.
_CURSOR = TypeAdapter(dict[int, tuple[CursorInt, CursorInt, CursorInt]])
_MAX_ROW_NUMBER = 2**31 - 1
FeedVersion = tuple[tuple[int | None, ...], ...]
"""For each history: its number, and the ticks of its last revision and its last finding."""


@dataclass(frozen=True)
class Change:
    """One item of the change feed: a revision or a finding."""

    type: ChangeType
    data: str
    """The assessment or the finding, as JSON text."""
    cursor: str
    """The cursor of the changes that follow this one."""


@dataclass(frozen=True)
class ChangePage:
    """One page of the change feed. `caught_up` is true if no further change was committed when it was read."""

    items: list[Change]
    next: str
    """The cursor after every change that was examined, whether or not it matched the selection."""
    caught_up: bool


def get_latest_cursor(ledger: Ledger) -> str:
    """Returns the cursor that follows every committed change."""
    return encode_cursor({history.history: (history.clock, len(_CHANGE_TYPES), 0) for history in ledger.histories()})


def validate_cursor(cursor: str) -> None:
    """Raises `UsageError` unless `cursor` is a well-formed change feed cursor."""
    decode_cursor(cursor, _CURSOR)


def read_feed_version(database: Database) -> FeedVersion:
    """Returns a value that changes when a revision or a finding is committed, but not when only a clock moves."""
    last_ticks = ", ".join(
        f"(SELECT known_at FROM {table} r WHERE r.history = h.history ORDER BY known_at DESC LIMIT 1)"
        for table, _ in _SOURCES.values()
    )
    return tuple(map(tuple, database.fetch_all(f"SELECT history, {last_ticks} FROM histories h ORDER BY history")))


def read_changes(ledger: Ledger, selection: Selection, cursor: str, limit: int) -> ChangePage:
    """Examines up to `limit` changes after `cursor`, and returns those that match `selection`."""
    positions, frames = decode_cursor(cursor, _CURSOR), []
    scope_filter = ledger.build_scope_filter(selection)
    key_columns = TICK_SORT_COLUMNS | {"_is_selected": f"CASE WHEN {scope_filter} THEN 1 ELSE 0 END"}
    for history in ledger.histories(selection):
        last_tick, last_type_index, last_row = positions.get(history.history, (MIN_TIMESTAMP, 0, 0))
        for type_index, (table, columns) in enumerate(_SOURCES.values()):
            # Within `last_tick`, the earlier types have been read whole, and the later ones not at all.
            if type_index == last_type_index:
                after_row = last_row
            else:
                after_row = 0 if type_index > last_type_index else _MAX_ROW_NUMBER
            # Bounded by the clock as first read, or a commit between the two queries would show only its findings.
            where = WhereClause("r.history = ?", "r.known_at <= ?", parameters=(history.history, history.clock))
            where &= _PUBLICATION_ORDER.build_after_filter((last_tick, after_row))
            sql = build_query(columns | key_columns, table, where, _PUBLICATION_ORDER, limit)
            parameters = scope_filter.parameters + where.parameters
            rows = fetch_typed_frame(ledger.database, columns | key_columns, sql, parameters)
            data = to_json_lines(add_scope_id(rows.drop(key_columns)))
            frames.append(rows.select(*key_columns, history=history.history, type_index=type_index, data=data))
    merged = pl.concat(frames).sort("_known_at", "history", "type_index", "_row") if frames else pl.DataFrame()
    changes = []
    for tick, row, is_selected, history_number, type_index, json_text in merged.head(limit).iter_rows():
        positions[history_number] = (tick, type_index, row)
        if is_selected:
            changes.append(Change(_CHANGE_TYPES[type_index], json_text, encode_cursor(positions)))
    return ChangePage(changes, encode_cursor(positions), caught_up=merged.height < limit)
