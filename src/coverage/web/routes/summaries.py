"""The API routes that summarize whole histories and contracts."""

import time
from dataclasses import replace
from threading import Lock
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import TypeAdapter, ValidationError

from ...errors import UsageError
from ...ledger.history import History
from ...policy.types import WindowLength
from ...query.heatmap import HeatmapViewport, build_heatmap
from ...query.history_selection import select_single_history
from ...query.ledger import Selection
from ...query.paged_lists import ListFilter
from ...query.pagination import PageRequest
from ...query.rollups import list_rollups, select_scopes
from ...serialization import to_json_value
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, format_timestamp
from .. import schemas
from ..dependencies import (
    Before,
    Cursor,
    Environment,
    Group,
    Limit,
    PolicyId,
    PolicySelection,
    PoolDependency,
    QueryContext,
    ScopesSelection,
    Since,
    Tenant,
    Version,
    Window,
    declare_text_parameter,
    open_query_context,
    serialize_page,
)

router = APIRouter()
_BUCKET_LENGTH = TypeAdapter(WindowLength)
_ADVICE_TTL_SECONDS = 600  # applies only once the history has changed
OneContract = Annotated[str, declare_text_parameter("The contract.")]


def _serialize_history(history: History) -> dict[str, Any]:
    """Returns `history` and the settings of its contracts as a dict in the format of `schemas.History`."""
    return history.to_dict() | {
        "contracts": [
            {
                "id": rules.id,
                "kind": rules.kind,
                "window": rules.window_length,
                "subject_is_group": rules.subject_is_group,
                "watermark_delay_s": rules.watermark_delay / SECOND,
                "allowed_lateness_s": rules.allowed_lateness / SECOND,
                "target": rules.target,
            }
            for rules in history.policy.contracts
        ],
    }


@router.get("/histories", name="histories", response_model=schemas.Histories)
def get_histories(request: Request, pool: PoolDependency) -> Any:
    """Returns each version of each policy with its clock and contracts, and the last heartbeat of each worker."""
    with pool.acquire() as ledger:
        return {
            "items": [_serialize_history(history) for history in ledger.histories()],
            "workers": ledger.workers(),
            "accepts_writes": request.app.state.access.token is not None,
        }


@router.get("/rollups", name="rollups", response_model=schemas.Paged[schemas.Rollup])
def get_rollups(
    pool: PoolDependency,
    selection: ScopesSelection,
    every: Annotated[
        str | None, declare_text_parameter("Such as 1h, 1d or 1mo, in the policy's zone.", max_length=20)
    ] = None,
    since: Since = None,
    before: Before = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Any:
    """Returns a page of the totals of assessed scopes, newest first, by window or by buckets of the length `every`.

    Batches are grouped by the 15-minute period that contains their deadline.
    """
    try:
        bucket_length = None if every is None else _BUCKET_LENGTH.validate_python(every)
    except ValidationError as error:
        raise UsageError(f"every: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    with open_query_context(pool, selection) as context:
        list_filter = context.add_time_range(ListFilter(), since, before)
        page = list_rollups(context.ledger, context.selection, list_filter, PageRequest(limit, cursor), bucket_length)
        return serialize_page(page)


def _select_contract_history(context: QueryContext) -> History:
    """Returns the highest selected version of the one policy that has the selected contract."""
    selection = context.selection
    return select_single_history(context.ledger.database, selection.policy, selection.version, selection.contract)


@router.get("/heatmap", name="heatmap", response_model=schemas.HeatMap)
def get_heatmap(
    pool: PoolDependency,
    contract: OneContract,
    selection: PolicySelection,
    tenant: Tenant = None,
    environment: Environment = None,
    group: Group = None,
    window: Window = None,
    before: Before = None,
    windows: Annotated[
        int, Query(ge=1, le=200, description="The maximum number of windows; the newest are returned.")
    ] = 48,
    rows: Annotated[
        int, Query(ge=1, le=200, description="The maximum number of rows. Adjacent subjects are merged to fit.")
    ] = 50,
    order: Annotated[
        Literal["name", "missing"], Query(description="`missing` sorts by missing count, descending.")
    ] = "name",
    prefix: Annotated[str, declare_text_parameter("Only subjects whose names start with this prefix.")] = "",
    offset: Annotated[int, Query(ge=0, lt=2**31, description="The number of subjects to skip.")] = 0,
    count: Annotated[int | None, Query(ge=1, lt=2**31, description="The maximum number of subjects.")] = None,
) -> Any:
    """Returns the heat map of `contract` under one policy version: subjects as rows, assessed windows as columns."""
    selection = replace(selection, contract=contract, tenant=tenant, environment=environment, group=group)
    with open_query_context(pool, replace(selection, window=window)) as context:
        history = _select_contract_history(context)
        until, start = context.parse_timestamp(before, "to"), context.parse_timestamp(window, "window")
        if not history.contracts[contract].is_windowed:
            raise UsageError(f'"{contract}" has batches and no windows. `/rollups` adds them up by deadline.')
        until = min(MAX_TIMESTAMP if until is None else until, MAX_TIMESTAMP if start is None else start + 1)
        viewport = HeatmapViewport(
            MIN_TIMESTAMP if start is None else start, until, windows, rows, order, prefix, offset, count
        )
        selection = replace(context.selection, version=history.policy_version)
        heatmap = build_heatmap(select_scopes(context.ledger, history, contract, selection), selection, viewport)
        return (
            history.policy_fields | {"contract": contract} | vars(heatmap) | {"windows": to_json_value(heatmap.windows)}
        )


class _CachedAdvice(NamedTuple):
    """A cached `/advice` response body, with the state of the history for which it was computed."""

    history: History
    expires_at: float
    """In seconds of `time.monotonic`."""
    body: dict[str, Any]


class AdviceCache:
    """Caches the results of `advise` by history and contract. Only one runs at a time, since it reads all evidence."""

    def __init__(self) -> None:
        self._compute_lock = Lock()
        self._entries: dict[tuple[int, str], _CachedAdvice] = {}

    def get_advice(self, pool: PoolDependency, history: History, contract: str) -> dict[str, Any]:
        """Returns the `advise` result for `contract` as a response body, from the cache if the entry is still valid.

        On a cache miss, raises a 429 error if another computation is in progress.
        """
        from ...audit.advise import advise

        cached = self._entries.get((history.history, contract))
        if cached and (cached.history == history or time.monotonic() < cached.expires_at):
            return cached.body
        if not self._compute_lock.acquire(blocking=False):
            raise HTTPException(429, "Another advice request is in progress. Retry later.")
        try:
            policy, version = history.policy_id, history.policy_version
            (advice,) = advise(pool.location, policy=policy, version=version, contract=contract, target=0.999)
        finally:
            self._compute_lock.release()
        body: dict[str, Any] = to_json_value(advice) | {"clock": format_timestamp(history.clock)}
        self._entries[history.history, contract] = _CachedAdvice(history, time.monotonic() + _ADVICE_TTL_SECONDS, body)
        return body


@router.get("/advice", name="advice", response_model=schemas.OfHistory, responses={429: {"model": schemas.Problem}})
def get_advice(
    request: Request, pool: PoolDependency, contract: OneContract, policy: PolicyId = None, version: Version = None
) -> Any:
    """Returns the output of `advise --target 0.999 --json` for `contract`.

    It reads all evidence, so the result is cached for ten minutes, or for longer if the history has not changed.
    """
    with open_query_context(pool, Selection(policy, version, contract)) as context:
        history = _select_contract_history(context)
    return request.app.state.advice_cache.get_advice(pool, history, contract)
