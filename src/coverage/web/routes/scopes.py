"""The API routes for scopes, subjects and findings."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter

from ...assessment.columns import Status
from ...assessment.verdict import Verdict
from ...ledger.history import build_windows
from ...ledger.state_backend import LedgerStateBackend
from ...query.ledger import Selection
from ...query.paged_lists import ListFilter, get_finding_records, list_assessments, list_findings, list_open_scopes
from ...query.pagination import (
    CursorInt,
    Page,
    PageRequest,
    decode_cursor,
    decode_offset_cursor,
    encode_cursor,
    encode_offset_cursor,
)
from ...query.recompute.subject_evidence import read_evidence_page
from ...query.scope_ids import add_scope_id
from ...query.search import search_names
from ...serialization import escape_formulas, to_json_value
from ...timestamps import ceil_to_tick, format_timestamp, from_datetime
from .. import schemas
from ..dependencies import (
    MAX_PAGE_ITEMS,
    Before,
    Cursor,
    Limit,
    PageParameters,
    PolicySelection,
    PoolDependency,
    QueryContext,
    ScopesSelection,
    Since,
    SingleScopeSelection,
    declare_text_parameter,
    open_query_context,
    serialize_scope_page,
)
from ..missing_cache import MissingItemCache
from ..schemas import Paged

router = APIRouter()
_REVISION_AND_OFFSET = TypeAdapter(tuple[CursorInt, CursorInt])
_CSV_ROWS_PER_PAGE = 10 * MAX_PAGE_ITEMS
_MAX_EMBEDDED_MISSING_ITEMS = 100


@dataclass(frozen=True)
class _AssessmentParameters:
    """The query parameters of `/assessments` that a `Selection` does not have."""

    current: Annotated[bool, Query(description="Only each scope's latest revision.")] = True
    status: Status | None = None
    verdict: Verdict | None = None
    is_stable: bool | None = None
    since: Since = None
    before: Before = None


def _read_assessment_page(
    pool: PoolDependency, selection: Selection, parameters: _AssessmentParameters, page_request: PageRequest
) -> Page:
    """Returns one page of the assessments that match `selection` and `parameters`, using a pooled connection."""
    list_filter = ListFilter(parameters.status, parameters.verdict, parameters.is_stable)
    with open_query_context(pool, selection) as context:
        list_filter = context.add_time_range(list_filter, parameters.since, parameters.before)
        return list_assessments(context.ledger, context.selection, list_filter, page_request, parameters.current)


@router.get("/assessments", name="assessments", response_model=Paged[schemas.Assessment])
def get_assessments(
    pool: PoolDependency,
    selection: ScopesSelection,
    parameters: Annotated[_AssessmentParameters, Depends()],
    page_request: PageParameters,
) -> Any:
    """Returns a page of assessments, ordered by contract, window and group.

    `from` and `to` bound a window's start, or a batch's deadline.
    """
    return serialize_scope_page(_read_assessment_page(pool, selection, parameters, page_request))


@router.get(
    "/assessments.csv",
    name="assessments_csv",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/csv": {}}}},
)
def get_assessments_csv(
    pool: PoolDependency, selection: ScopesSelection, parameters: Annotated[_AssessmentParameters, Depends()]
) -> StreamingResponse:
    """Streams all matching assessments as CSV. Text that resembles a spreadsheet formula gets a leading apostrophe."""
    page_request = PageRequest(_CSV_ROWS_PER_PAGE, descending=False)
    # Read before the response starts, so that an invalid parameter gets an error status.
    first_page = _read_assessment_page(pool, selection, parameters, page_request)

    def iter_csv_chunks() -> Iterator[str]:
        """Yields each page as CSV text. Only the first has the header row."""
        page = first_page
        while True:
            yield escape_formulas(add_scope_id(page.items)).write_csv(include_header=page is first_page)
            if page.next is None:
                return
            page = _read_assessment_page(pool, selection, parameters, replace(page_request, cursor=page.next))

    headers = {"Content-Disposition": 'attachment; filename="assessments.csv"'}
    return StreamingResponse(iter_csv_chunks(), media_type="text/csv", headers=headers)


@router.get("/open", name="open_scopes", response_model=Paged[schemas.Tally])
def get_open_scopes(pool: PoolDependency, selection: ScopesSelection, limit: Limit = 100, cursor: Cursor = None) -> Any:
    """Returns a page of the running tallies of the scopes that have no assessment yet, oldest window first."""
    with open_query_context(pool, selection) as context:
        page = list_open_scopes(context.ledger, context.selection, PageRequest(limit, cursor, descending=False))
        return serialize_scope_page(page)


@router.get("/history", name="history", response_model=Paged[schemas.Assessment])
def get_scope_history(
    pool: PoolDependency, selection: SingleScopeSelection, limit: Limit = 100, cursor: Cursor = None
) -> Any:
    """Returns a page of the revisions of one scope, oldest first. The list is empty while the scope is open."""
    with open_query_context(pool, replace(selection, revision=None)) as context:
        page_request = PageRequest(limit, cursor, descending=False)
        page = list_assessments(context.ledger, context.selection, ListFilter(), page_request, current=False)
        if page.items.is_empty():
            _require_scope(replace(context, selection=replace(context.selection, as_of=None)))
        return serialize_scope_page(page)


def _require_scope(context: QueryContext) -> pl.DataFrame:
    """Returns the one row of the selected scope. Raises a 404 error if there is none."""
    scope = context.ledger.list_scopes(context.selection, limit=1)
    if scope.is_empty() and context.as_of is None:  # its first result may have come between the two queries
        scope = context.ledger.list_scopes(context.selection, limit=1)
    if scope.is_empty():
        noun = "scope" if context.selection.revision is None else "revision"
        detail = f"There is no such {noun}." if context.as_of is None else f"No such {noun} was known then."
        raise HTTPException(404, detail)
    return scope


def _read_missing_items_page(
    request: Request, context: QueryContext, scope: pl.DataFrame, offset: int, limit: int
) -> dict[str, Any]:
    """Returns a response body with up to `limit` missing items of the one-row frame `scope`, starting at `offset`.

    Its `next` cursor encodes the scope's revision and the next offset, and is None on the last page.
    """
    cache: MissingItemCache = request.app.state.missing_item_cache
    rows = cache.get_missing_items(context.ledger.database, context.histories[0], scope)
    next_cursor = encode_cursor((scope["revision"][0], offset + limit)) if rows.height > offset + limit else None
    return {
        "items": to_json_value(rows.select(*schemas.Absence.model_fields).slice(offset, limit)),
        "next": next_cursor,
    }


@router.get("/coverage", name="coverage", response_model=schemas.Coverage)
def get_coverage(request: Request, pool: PoolDependency, selection: SingleScopeSelection) -> Any:
    """Returns the full detail of one scope: at `revision` if given, else its latest revision or its running tally."""
    with open_query_context(pool, selection) as context:
        scope, (history,) = _require_scope(context), context.histories
        (result,) = to_json_value(add_scope_id(scope))
        rules = history.contracts[result["contract"]]
        deadline = scope["deadline"][0]
        stable_delay = rules.watermark_delay + rules.allowed_lateness
        windows = build_windows(history, rules)
        backend = LedgerStateBackend(context.ledger.database, history.history)
        return result | {
            "window_end": windows and format_timestamp(windows.get_bounds(scope["_window"][0])[1]),
            "stable_due": deadline and format_timestamp(ceil_to_tick(from_datetime(deadline) + stable_delay)),
            "lacking": _read_missing_items_page(request, context, scope, 0, _MAX_EMBEDDED_MISSING_ITEMS),
            "cursors": backend.get_source_offsets(from_datetime(scope["known_at"][0])),
        }


@router.get("/missing", name="missing", response_model=Paged[schemas.Absence])
def get_missing(
    request: Request, pool: PoolDependency, selection: SingleScopeSelection, limit: Limit = 100, cursor: Cursor = None
) -> Any:
    """Returns a page of the missing items of one scope. Later pages use the same revision as the first."""
    revision, offset = decode_cursor(cursor, _REVISION_AND_OFFSET) if cursor else (0, 0)
    pinned = replace(selection, revision=revision) if 0 < revision < 2**31 else selection
    with open_query_context(pool, pinned) as context:
        return _read_missing_items_page(request, context, _require_scope(context), max(offset, 0), limit)


@router.get("/evidence", name="evidence", response_model=Paged[schemas.Record])
def get_evidence(
    pool: PoolDependency,
    subject: Annotated[str, declare_text_parameter("The exact name of the subject.", min_length=1)],
    selection: ScopesSelection,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Any:
    """Returns a page of `subject`'s records with their effects, and the declarations that list it, newest first."""
    with open_query_context(pool, selection) as context:
        page = read_evidence_page(
            context.ledger.database, context.latest_histories, subject, context.as_of, limit, cursor
        )
    values = {name: getattr(selection, name) for name in ("contract", "tenant", "environment", "group")}
    conditions = [pl.col(name).fill_null("") == value for name, value in values.items() if value is not None]
    if selection.window is not None:
        conditions.append(pl.col("window_start") == context.selection.window)
    return serialize_scope_page(replace(page, items=page.items.filter(pl.lit(True), *conditions)))


@router.get("/search", name="search", response_model=schemas.Listed[schemas.Match])
def search_subjects(
    pool: PoolDependency,
    q: Annotated[str, declare_text_parameter("Part of a name.", min_length=1, max_length=200)],
    selection: PolicySelection,
    limit: Annotated[int, Query(ge=1, le=100)] = 10,
) -> Any:
    """Returns up to `limit` subject and batch names that contain `q`, ignoring case, shortest first.

    It searches rosters, the latest window and recent evidence. `/evidence` finds any subject by its exact name.
    """
    with open_query_context(pool, selection) as context:
        matches = search_names(context.ledger.database, context.latest_histories, q, context.as_of, limit)
        return {"items": to_json_value(matches)}


@router.get("/findings", name="findings", response_model=Paged[schemas.Finding])
def get_findings(
    pool: PoolDependency,
    selection: ScopesSelection,
    page_request: PageParameters,
    kind: Annotated[str | None, declare_text_parameter("Only this kind.")] = None,
    since: Since = None,
    before: Before = None,
) -> Any:
    """Returns a page of findings, ordered by history and then by `known_at`."""
    with open_query_context(pool, selection) as context:
        list_filter = context.add_time_range(ListFilter(kind=kind), since, before)
        return serialize_scope_page(list_findings(context.ledger, context.selection, list_filter, page_request))


@router.get("/findings/records", name="finding_records", response_model=Paged[dict[str, Any]])
def list_finding_records(
    pool: PoolDependency,
    id: Annotated[str, declare_text_parameter("The id of the finding.")],
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Any:
    """Returns a page of the records or subjects that the finding with `id` concerns."""
    offset = decode_offset_cursor(cursor)
    with pool.acquire() as ledger:
        if (records_json := get_finding_records(ledger, id)) is None:
            raise HTTPException(404, "There is no such finding.")
    records = json.loads(records_json)
    return {"items": records[offset : offset + limit], "next": encode_offset_cursor(offset + limit, len(records))}
