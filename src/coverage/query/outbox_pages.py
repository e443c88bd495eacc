"""The rows that the Kafka sinks publish, page by page. `after` and `until` are ticks that bound (after, until]."""

from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import polars as pl

from ..ledger import views
from ..ledger.db.base import Database, quote_identifiers
from ..ledger.history import History
from ..timestamps import MIN_TIMESTAMP, SECOND, from_datetime
from .typed_frames import fetch_typed_frame

_ASSESSMENTS_PER_PAGE = 20_000
_FINDINGS_PER_PAGE = 2_000
_MAX_REFUSALS_PER_PAGE = 10_000
_REFUSAL_PAGE_BYTES = 16 << 20

OutboxPages = Iterator[tuple[pl.DataFrame, int]]
"""Each page's rows, with the last tick that has no row on a later page. The rows have the columns of the public view,
and `_window`, the window key."""


class Refusal(NamedTuple):
    """A refused input record, with its source position, the reason and its raw bytes: one row of `refusals`."""

    record: int
    known_at: int
    kind: str
    origin: str
    partition: int | None
    position: int
    reason: str
    content: bytes | None


def iter_assessment_pages(database: Database, history_id: int, after: int, until: int) -> OutboxPages:
    """Yields the history's revisions known in the ticks (`after`, `until`], in pages, in order of publication.

    The column `superseded_by` is omitted, since a message's content must not depend on when it is sent.
    """
    columns = {name: sql for name, sql in views.ASSESSMENT_COLUMNS.items() if name != "superseded_by"}
    return _iter_pages(database, "revisions", columns, _ASSESSMENTS_PER_PAGE, history_id, after, until)


def iter_finding_pages(database: Database, history_id: int, after: int, until: int) -> OutboxPages:
    """Yields the history's findings known in the ticks (`after`, `until`], in pages, in order of publication."""
    return _iter_pages(database, "finding_rows", views.FINDING_COLUMNS, _FINDINGS_PER_PAGE, history_id, after, until)


def _iter_pages(
    database: Database, table: str, columns: dict[str, str], page_size: int, history_id: int, after: int, until: int
) -> OutboxPages:
    """Yields the history's rows of `table` known in the ticks (`after`, `until`], in pages of up to `page_size` rows.

    Each page is paired with the last tick whose rows have all been yielded.
    """
    columns = columns | {"_window": "r.window_key", "_row": 'r."row"'}
    sql = f"""{views.build_select(columns, table)} WHERE r.history = ? AND (r.known_at, r."row") > (?, ?)
        AND r.known_at <= ? ORDER BY r.known_at, r."row" LIMIT {page_size}"""
    last_tick, last_row = after + 1, 0
    while (rows := fetch_typed_frame(database, columns, sql, (history_id, last_tick, last_row, until))).height:
        if rows.height < page_size:
            yield rows.drop("_row"), until
            return
        last_tick, last_row = from_datetime(rows["known_at"][-1]), int(rows["_row"][-1])
        yield rows.drop("_row"), last_tick - SECOND


def iter_refusal_pages(database: Database, history: History, after: int, until: int) -> Iterator[list[Refusal]]:
    """Yields the refusals of `history` known in the ticks (`after`, `until`], in pages, in record order.

    A page ends after `_MAX_REFUSALS_PER_PAGE` refusals, or with the one at which its size exceeds
    `_REFUSAL_PAGE_BYTES`.
    """
    next_record = _find_record_number_lower_bound(database, history, after)
    from_pending = "FROM refusals WHERE history = ? AND known_at > ? AND known_at <= ? AND record >= ? ORDER BY record"
    sizes_sql = f"SELECT coalesce(length(content), 0) {from_pending} LIMIT {_MAX_REFUSALS_PER_PAGE}"
    page_sql = f"SELECT {quote_identifiers(Refusal._fields)} {from_pending} LIMIT ?"
    while next_record is not None:
        parameters = (history.history, after, until, next_record)
        sizes = [size for (size,) in database.fetch_all(sizes_sql, parameters)]
        if not sizes:
            return
        row_count = 1 + bisect(list(accumulate(sizes)), _REFUSAL_PAGE_BYTES)
        refusals = [Refusal._make(row) for row in database.fetch_all(page_sql, (*parameters, row_count))]
        next_record = refusals[-1].record + 1
        yield refusals


def _find_record_number_lower_bound(database: Database, history: History, after: int) -> int | None:
    """Returns a lower bound for the numbers of the records known later than `after`, or None if no step is later."""
    if after < (history.pruned_before or MIN_TIMESTAMP):  # pruning deletes steps, and keeps refusals
        return 0
    sql = "SELECT first_record FROM steps WHERE history = ? AND step > ? ORDER BY step LIMIT 1"
    return next((record for (record,) in database.fetch_all(sql, (history.history, after))), None)
