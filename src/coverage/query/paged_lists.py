"""Lists assessments, open scopes, findings and flow changes, with keyset pagination."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl
from polars import col
from pydantic import TypeAdapter

from ..assessment.columns import Status
from ..assessment.verdict import Verdict
from ..ledger import schema, views
from ..ledger.rollups import read_totals_as_of
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND
from .ledger import SCOPE_KEY_COLUMNS, Ledger, Selection
from .pagination import (
    MAX_SCANNED_ROWS,
    CursorInt,
    CursorText,
    Page,
    PageRequest,
    decode_cursor,
    decode_offset_cursor,
    encode_cursor,
    encode_offset_cursor,
)
from .scope_totals import ScopeSubset, expand_totals
from .sql import (
    OrderClause,
    SortKey,
    WhereClause,
    build_as_of_filter,
    build_contract_filter,
    build_in_filter,
    build_query,
    list_distinct_values,
)
from .typed_frames import fetch_typed_frame

ContractKey = tuple[int, str]
"""The number of a history and the id of a contract. A list scans its contracts in the order of these keys."""
CursorType = TypeAdapter[tuple[CursorInt, CursorText, SortKey]]

FINDING_SUMMARY_COLUMNS = {name: sql for name, sql in views.FINDING_COLUMNS.items() if name != "records"}
TICK_SORT_COLUMNS = {"_known_at": "r.known_at", "_row": 'r."row"'}
_SCOPE_SORT_KEY = (*schema.SCOPE_KEY[2:], "revision")
_SCOPE_SORT_COLUMNS = {f"_{name}": f'r."{name}"' for name in _SCOPE_SORT_KEY}
_SCOPE_TIME = "CASE WHEN c.is_windowed THEN r.window_key ELSE r.deadline END"
_ScopePosition = tuple[()] | tuple[CursorInt] | tuple[CursorInt, CursorText, CursorText, CursorText, CursorInt]
_SCOPE_CURSOR: CursorType = TypeAdapter(tuple[CursorInt, CursorText, _ScopePosition])
_TICK_CURSOR: CursorType = TypeAdapter(tuple[CursorInt, CursorText, tuple[()] | tuple[CursorInt, CursorInt]])
_MAX_SCANNED_WINDOWS = 400
_MIN_LARGE_WINDOW_SCOPES = 2_000
_ESTIMATED_ROWS_PER_SCOPE = 3
_WINDOW_SEEK_COST_ROWS = 10


class ScanRange(NamedTuple):
    """A range of keys that one query scans."""

    where: WhereClause
    end: SortKey
    """Empty for a contract's last range."""
    estimated_rows: int


@dataclass(frozen=True)
class ListFilter:
    """Filters a paged list by status, verdict, stability, finding kind and time. A None field matches everything."""

    status: Status | None = None
    verdict: Verdict | None = None
    is_stable: bool | None = None
    kind: str | None = None
    since: int | None = None
    before: int | None = None
    """With `since`, in microseconds: bounds a window's start, a batch's deadline, or a finding's `known_at`."""

    def get_time_bounds(self, as_of: int | None) -> tuple[int, int]:
        """Returns the inclusive minimum and maximum timestamps that match this filter and are not after `as_of`."""
        minimum = MIN_TIMESTAMP if self.since is None else self.since
        maximum = MAX_TIMESTAMP if self.before is None else self.before - 1
        return minimum, min(maximum, MAX_TIMESTAMP if as_of is None else as_of)


def _read_page(
    contract_keys: list[ContractKey],
    request: PageRequest,
    cursor_type: CursorType,
    sort_columns: dict[str, str],
    iter_ranges: Callable[[ContractKey, SortKey], Iterator[ScanRange]],
    read_rows: Callable[[WhereClause, int], pl.DataFrame],
) -> Page:
    """Returns the page of `request`, scanning the contracts of `contract_keys` in order from the cursor's position.

    The page ends when it has `request.limit` rows, or when about `MAX_SCANNED_ROWS` rows have been scanned.
    `iter_ranges(contract_key, sort_key)` yields a contract's scan ranges after `sort_key`. `read_rows(where, limit)`
    returns up to `limit` rows of one range, including the `sort_columns`.
    """
    history, contract, start_key = decode_cursor(request.cursor, cursor_type) if request.cursor else (0, "", ())
    frames: list[pl.DataFrame] = []
    remaining, scanned_rows = request.limit, 0

    def build_page(next_position: object) -> Page:
        """Returns the rows read so far as a page whose cursor encodes `next_position`; None marks the last page."""
        items = pl.concat(frames) if frames else read_rows(WhereClause("false"), 1)
        return Page(items.drop(sort_columns), None if next_position is None else encode_cursor(next_position))

    for contract_key in sorted(key for key in contract_keys if key >= (history, contract)):
        position = start_key if contract_key == (history, contract) else ()
        for scan_range in iter_ranges(contract_key, position):
            rows = read_rows(scan_range.where, remaining + 1)
            frames.append(rows.head(remaining))
            if rows.height > remaining:
                last_key = rows.select(*sort_columns).row(remaining - 1) if remaining else position
                return build_page((*contract_key, last_key))
            remaining -= rows.height
            scanned_rows += scan_range.estimated_rows
            position = scan_range.end
            if position and scanned_rows >= MAX_SCANNED_ROWS:
                return build_page((*contract_key, position))
    return build_page(None)


class _ScopePaginator:
    """Pages through `revisions` or `open_tallies` in the order of window, group, tenant, environment and revision."""

    def __init__(
        self,
        ledger: Ledger,
        table: str,
        selection: Selection,
        list_filter: ListFilter,
        request: PageRequest,
        latest_only: bool = False,
    ) -> None:
        """Prepares the filters for `table`. With `latest_only`, a page has only the latest revision of each scope."""
        self._database, self._table = ledger.database, table
        self._list_filter, self._request, self._latest_only = list_filter, request, latest_only
        self._order = OrderClause(_SCOPE_SORT_KEY, request.descending)
        self._window = ledger.resolve_timestamp(selection, "window")
        self._as_of = ledger.resolve_timestamp(selection, "as_of")
        self._has_group_filter = selection.group is not None
        self._scope_filter = ledger.build_scope_filter(replace(selection, contract=None, window=None))
        self._version_filter = ledger.build_version_filter(selection, table)
        self._histories = {history.history: history for history in ledger.histories(selection)}
        self._is_windowed = {
            (history.history, rules.id): rules.is_windowed
            for history in self._histories.values()
            for rules in history.policy.contracts
            if selection.contract in (None, rules.id) and (rules.is_windowed or selection.matches_batches(self._window))
        }

    def read_page(self, columns: dict[str, str]) -> Page:
        """Returns the requested page. `columns` maps each output column's name to its SQL expression."""
        columns = columns | SCOPE_KEY_COLUMNS | _SCOPE_SORT_COLUMNS
        row_filter = self._scope_filter & build_as_of_filter(self._as_of)
        row_filter &= WhereClause.from_optional(
            {
                f"{_SCOPE_TIME} >= ?": self._list_filter.since,
                f"{_SCOPE_TIME} < ?": self._list_filter.before,
                "r.status = ?": self._list_filter.status,
                f"{columns['verdict']} = ?": self._list_filter.verdict,
                f"{columns['is_stable']} = ?": self._list_filter.is_stable,
            }
        )
        if self._latest_only:
            row_filter &= WhereClause(views.build_latest_revision_condition(self._as_of))
        row_filter &= self._version_filter

        def read_rows(range_filter: WhereClause, limit: int) -> pl.DataFrame:
            """Returns the first `limit` rows that match both `range_filter` and `row_filter`."""
            where = range_filter & row_filter
            sql = build_query(columns, self._table, where, self._order, limit)
            return fetch_typed_frame(self._database, columns, sql, where.parameters)

        contract_keys = list(self._is_windowed)
        return _read_page(
            contract_keys, self._request, _SCOPE_CURSOR, _SCOPE_SORT_COLUMNS, self._iter_ranges, read_rows
        )

    def _iter_ranges(self, contract_key: ContractKey, key: SortKey) -> Iterator[ScanRange]:
        """Yields the scan ranges of the contract `contract_key` that follow the sort key `key`.

        A large window is split into several ranges, and small windows are combined into one. Each range names its
        windows explicitly, so that SQLite can use an index seek.
        """
        contract_filter = build_contract_filter(*contract_key)

        def build_window_filter(windows: list[int]) -> WhereClause:
            """Returns the condition for the contract's rows that are in `windows` and follow `key`."""
            after_key = self._order.build_after_filter(key)
            # CASE keeps the planner from preferring this condition to the list of windows.
            unindexed = WhereClause(f"CASE WHEN {after_key} THEN 1 END = 1", parameters=after_key.parameters)
            return contract_filter & build_in_filter("r.window_key", windows) & unindexed

        while True:
            windows, are_last = self._list_next_windows(contract_key, key)
            small_windows: list[int] = []
            small_scope_count = 0
            for window, scope_count in self._count_window_scopes(contract_key, windows).items():
                is_resumed = len(key) > 1 and key[0] == window
                is_large = not self._has_group_filter and (is_resumed or scope_count >= _MIN_LARGE_WINDOW_SCOPES)
                if small_windows and (is_large or small_scope_count >= _MIN_LARGE_WINDOW_SCOPES):
                    estimated_rows = small_scope_count * _ESTIMATED_ROWS_PER_SCOPE
                    yield ScanRange(build_window_filter(small_windows), (small_windows[-1],), estimated_rows)
                    small_windows, small_scope_count = [], 0
                if is_large:
                    yield from self._split_window(contract_filter, window, key[1:] if is_resumed else (), scope_count)
                else:
                    small_windows.append(window)
                    small_scope_count += 1 if self._has_group_filter else scope_count
            end = () if are_last else (windows[-1],)
            estimated_rows = small_scope_count * _ESTIMATED_ROWS_PER_SCOPE + _WINDOW_SEEK_COST_ROWS * len(windows)
            yield ScanRange(build_window_filter(small_windows), end, estimated_rows)
            if are_last:
                return
            key = end

    def _list_next_windows(self, contract_key: ContractKey, key: SortKey) -> tuple[list[int], bool]:
        """Returns the next windows that may have rows after `key`, and whether they are the last."""
        if not self._is_windowed[contract_key] or self._window is not None:
            only_window = self._window or 0
            return [] if key == (only_window,) else [only_window], True
        minimum, maximum = self._list_filter.get_time_bounds(self._as_of)
        is_within_window = len(key) > 1  # then the window of `key` is listed again
        if self._request.descending:
            after = min(maximum + 1, key[0] + is_within_window) if key else maximum + 1
        else:
            after = max(minimum - 1, key[0] - is_within_window) if key else minimum - 1
        limit = min(_MAX_SCANNED_WINDOWS, 2 * self._request.limit)
        contract_filter = build_contract_filter(*contract_key)
        candidates = list_distinct_values(self._database, self._table, contract_filter, self._order, after, limit)
        windows = [window for window in candidates if minimum <= window <= maximum]
        return windows, len(windows) < limit

    def _count_window_scopes(self, contract_key: ContractKey, windows: list[int]) -> dict[int, int]:
        """Returns the number of scopes by window, without the windows that are replaced or that cannot match."""
        history, contract = contract_key
        has_totals = self._table == "revisions" and self._is_windowed[contract_key]
        if has_totals and self._version_filter:
            scopes = ScopeSubset(self._database, self._histories[history], contract, self._as_of)
            windows = scopes.filter_current_windows(windows)
        if not has_totals or self._has_group_filter:
            return dict.fromkeys(windows, _MIN_LARGE_WINDOW_SCOPES)
        tick = MAX_TIMESTAMP if self._as_of is None else self._as_of
        totals = read_totals_as_of(self._database, history, contract, windows, tick)
        verdict, is_stable = self._list_filter.verdict, self._list_filter.is_stable
        if self._latest_only and verdict:
            totals = expand_totals(totals).filter(col(verdict) > 0)
        if self._latest_only and is_stable is not None:
            totals = totals.filter(col("stable") > 0 if is_stable else col("stable") < col("scopes"))
        return dict(totals.sort("period", descending=self._request.descending).select("period", "scopes").iter_rows())

    def _split_window(
        self, contract_filter: WhereClause, window: int, key: SortKey, scope_count: int
    ) -> Iterator[ScanRange]:
        """Yields scan ranges of about `MAX_SCANNED_ROWS` rows or fewer that cover `window` after the sort key `key`."""
        order = OrderClause(_SCOPE_SORT_KEY[1:], self._request.descending)
        window_filter = contract_filter & WhereClause("r.window_key = ?", parameters=[window])
        remaining_rows = window_filter & order.build_after_filter(key)
        while end := order.fetch_key_at(self._database, self._table, remaining_rows, MAX_SCANNED_ROWS):
            yield ScanRange(remaining_rows & order.build_up_to_filter(end), (window, *end), MAX_SCANNED_ROWS)
            remaining_rows = window_filter & order.build_after_filter(end)
        yield ScanRange(remaining_rows, (window,), min(scope_count * _ESTIMATED_ROWS_PER_SCOPE, MAX_SCANNED_ROWS // 2))


def list_assessments(
    ledger: Ledger, selection: Selection, list_filter: ListFilter, request: PageRequest, current: bool
) -> Page:
    """Returns a page of the revisions known by `selection.as_of`; with `current`, only each scope's latest."""
    paginator = _ScopePaginator(ledger, "revisions", selection, list_filter, request, latest_only=current)
    if current:
        return paginator.read_page(views.ASSESSMENT_COLUMNS | {"superseded_by": "NULL"})
    return paginator.read_page(views.build_assessment_columns(ledger.resolve_timestamp(selection, "as_of")))


def list_open_scopes(ledger: Ledger, selection: Selection, request: PageRequest) -> Page:
    """Returns a page of open scopes. For a past `selection.as_of`, they are recomputed from the evidence."""
    if not ledger.is_as_of_past(selection):
        paginator = _ScopePaginator(ledger, "open_tallies", selection, ListFilter(), request)
        return paginator.read_page(views.OPEN_SCOPE_COLUMNS)
    offset = decode_offset_cursor(request.cursor)
    rows = ledger.recompute_open_scopes(selection, offset, request.limit + 1)
    return Page(rows.head(request.limit), encode_offset_cursor(offset + request.limit, offset + rows.height))


def list_findings(ledger: Ledger, selection: Selection, list_filter: ListFilter, request: PageRequest) -> Page:
    """Returns a page of findings, without their `records`."""
    where = ledger.build_scope_filter(selection) & WhereClause.from_optional({"r.kind = ?": list_filter.kind})
    return _list_by_tick(ledger, "finding_rows", FINDING_SUMMARY_COLUMNS, where, selection, list_filter, request)


def list_flow_changes(ledger: Ledger, selection: Selection, list_filter: ListFilter, request: PageRequest) -> Page:
    """Returns a page of flow state changes. A flow with no tenant or environment matches any filter on that field."""
    where = WhereClause.from_optional(
        {"r.tenant IN ('', ?)": selection.tenant, "r.environment IN ('', ?)": selection.environment}
    )
    return _list_by_tick(ledger, "flow_rows", views.FLOW_CHANGE_COLUMNS, where, selection, list_filter, request)


def _list_by_tick(
    ledger: Ledger,
    table: str,
    columns: dict[str, str],
    row_filter: WhereClause,
    selection: Selection,
    list_filter: ListFilter,
    request: PageRequest,
) -> Page:
    """Returns a page of the rows of `table` that match `row_filter`, ordered by history and then by `known_at`."""
    database, columns = ledger.database, columns | TICK_SORT_COLUMNS
    order = OrderClause(("known_at", "row"), request.descending)
    minimum, maximum = list_filter.get_time_bounds(ledger.resolve_timestamp(selection, "as_of"))
    start, stop = ((maximum + 1,), (minimum,)) if request.descending else ((minimum - 1,), (maximum,))

    def iter_ranges(contract_key: ContractKey, key: SortKey) -> Iterator[ScanRange]:
        """Yields the history's scan ranges after the sort key `key`, each of about `MAX_SCANNED_ROWS` rows or fewer."""
        while True:
            after_key = WhereClause("r.history = ?", parameters=contract_key[:1]) & order.build_after_filter(
                key or start
            )
            key = order.fetch_key_at(database, table, after_key & order.build_up_to_filter(stop), MAX_SCANNED_ROWS)
            yield ScanRange(after_key & order.build_up_to_filter(key or stop), key, MAX_SCANNED_ROWS if key else 0)
            if not key:
                return

    def read_rows(range_filter: WhereClause, limit: int) -> pl.DataFrame:
        """Returns the first `limit` rows that match both `range_filter` and `row_filter`."""
        where = range_filter & row_filter
        return fetch_typed_frame(database, columns, build_query(columns, table, where, order, limit), where.parameters)

    history_keys = [(history.history, "") for history in ledger.histories(selection)]
    return _read_page(history_keys, request, _TICK_CURSOR, TICK_SORT_COLUMNS, iter_ranges, read_rows)


def get_finding_records(ledger: Ledger, finding_id: str) -> str | None:
    """Returns the `records` of the finding with `finding_id` as JSON text, or None if there is no such finding."""
    match = re.fullmatch(r"([^/]+)/v([0-9]{1,9})/finding/(-?[0-9]{1,12})/([0-9]{1,9})", finding_id)
    if match is None:
        return None
    policy_id, version, known_at_seconds, row_number = match.groups()
    if not (histories := ledger.histories(Selection(policy_id, int(version)))):
        return None
    sql = 'SELECT records FROM finding_rows WHERE history = ? AND known_at = ? AND "row" = ?'
    rows = ledger.database.fetch_all(sql, (histories[0].history, int(known_at_seconds) * SECOND, int(row_number)))
    return rows[0][0] if rows else None
