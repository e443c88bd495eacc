"""The change feed, in pages and as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ...errors import CoverageError, UsageError
from ...query.change_feed import get_latest_cursor, read_changes, validate_cursor
from ...query.ledger import Selection
from ...query.pagination import encode_cursor
from .. import schemas
from ..change_poller import ChangePoller
from ..dependencies import Cursor, Limit, PoolDependency, ScopeFilters, open_query_context

router = APIRouter()
_RETRY_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class _FeedRequest:
    """The parsed parameters of a change feed request: the scope filters and the start cursor."""

    selection: Selection
    cursor: str | None
    """None means `start=now`, until the request is resolved against the ledger."""


def _parse_request(
    selection: ScopeFilters,
    cursor: Cursor = None,
    start: Annotated[Literal["beginning", "now"], Query(description="Where to begin without a cursor.")] = "beginning",
    last_event_id: Annotated[str | None, Header(description="Overrides `cursor`.")] = None,
) -> _FeedRequest:
    """Returns the feed request. Its start is `last_event_id` if given, else `cursor`, else the position `start`."""
    if resume_cursor := last_event_id or cursor:
        validate_cursor(resume_cursor)
        return _FeedRequest(selection, resume_cursor)
    return _FeedRequest(selection, None if start == "now" else encode_cursor({}))


FeedRequest = Annotated[_FeedRequest, Depends(_parse_request)]
Follow = Annotated[bool, Query(description="Whether to wait for more, once caught up.")]


def _resolve_request(pool: PoolDependency, request: _FeedRequest) -> tuple[Selection, str]:
    """Returns the validated selection and the first cursor."""
    with open_query_context(pool, request.selection) as context:
        return context.selection, request.cursor or get_latest_cursor(context.ledger)


def _resolve_if_available(
    pool: PoolDependency, request: FeedRequest, follow: Follow = True
) -> tuple[Selection, str] | None:
    """Returns the validated selection and the first cursor, or None if the ledger is unavailable and `follow` is true.

    The stream then starts despite the outage, since a browser never reconnects after an error status.
    """
    try:
        return _resolve_request(pool, request)
    except CoverageError as error:
        if isinstance(error, UsageError) or not follow:
            raise
        return None


@router.get("/changes", name="changed", response_model=schemas.Changes)
def list_changes(pool: PoolDependency, request: FeedRequest, limit: Limit = 100) -> Any:
    """Returns a page of the change feed, which has every revision and finding once, in order of publication."""
    selection, cursor = _resolve_request(pool, request)
    with pool.acquire() as ledger:
        page = read_changes(ledger, selection, cursor, limit)
    items = [vars(change) | {"data": json.loads(change.data)} for change in page.items]
    return {"items": items, "next": page.next, "caught_up": page.caught_up}


@router.get("/changes/stream", name="stream", response_class=EventSourceResponse)
async def stream_changes(
    connection: Request,
    pool: PoolDependency,
    request: FeedRequest,
    resolved: Annotated[tuple[Selection, str] | None, Depends(_resolve_if_available)],
    follow: Follow = True,
) -> AsyncIterator[ServerSentEvent]:
    """Streams the change feed as server-sent events named `assessment` and `finding`, each with a cursor as its id.

    With `follow`, the stream waits for new changes, and stays open while the ledger is unavailable.
    """
    poller: ChangePoller = connection.app.state.change_poller
    # With the id, a client that reconnects before the first change misses none.
    yield ServerSentEvent(id=resolved[1] if resolved else request.cursor, retry=1_000 * _RETRY_INTERVAL_SECONDS)
    async with poller.subscribe():
        consumed_version = None
        while (version := await poller.wait_for_version(consumed_version)) is not None:
            try:
                if resolved is None:
                    resolved = await run_in_threadpool(_resolve_request, pool, request)
                    yield ServerSentEvent(id=resolved[1])
                selection, cursor = resolved
                page = await poller.read_page(selection, cursor)
            except UsageError:
                return  # the client reconnects, and gets the cause with an error status
            except CoverageError:
                await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
                continue
            for change in page.items:
                yield ServerSentEvent(raw_data=change.data, event=change.type, id=change.cursor)
            resolved = (selection, page.next)
            if page.caught_up and not follow:
                return
            consumed_version = version if page.caught_up else None
