"""The API routes for the health checks and for freshness."""

from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request

from ...clock import get_wall_clock
from ...freshness.flows import FlowStatus, compute_source_delays, evaluate_flows, serialize_freshness_status
from ...freshness.health_summary import get_health_summary
from ...query.paged_lists import ListFilter, list_flow_changes
from ...serialization import to_json_value
from ...timestamps import SECOND, format_timestamp
from .. import schemas
from ..dependencies import (
    MAX_PAGE_ITEMS,
    Before,
    Environment,
    PageParameters,
    PolicySelection,
    PoolDependency,
    QueryContext,
    Since,
    Tenant,
    open_query_context,
    serialize_page,
)

router = APIRouter()


def _get_evaluation_time(context: QueryContext) -> int:
    """Returns `as_of`, or else the wall clock, so that the flows of a stopped worker become stale."""
    return get_wall_clock() if context.as_of is None else context.as_of


def _serialize_flow(flow: FlowStatus, evaluated_at: int) -> dict[str, Any]:
    """Returns `flow` as a dict with `age_s`, the seconds from its newest event to `evaluated_at` (microseconds)."""
    newest = flow.newest_occurred_at
    return serialize_freshness_status(flow) | {"age_s": None if newest is None else (evaluated_at - newest) / SECOND}


@router.get("/overview", name="overview", response_model=schemas.Listed[schemas.Overview])
def get_overview(request: Request, pool: PoolDependency, selection: PolicySelection) -> Any:
    """Returns each policy's finding counts and five health checks: valid, correlated, fresh, complete and stable."""
    items = []
    with open_query_context(pool, selection) as context:
        for history in context.latest_histories:
            versions = [other for other in context.histories if other.policy_id == history.policy_id]
            counted_versions = versions if selection.version is None else None
            summary = get_health_summary(
                context.ledger,
                history,
                _get_evaluation_time(context),
                request.app.state.finding_count_cache,
                counted_versions,
            )
            items.append(
                history.policy_fields | {"questions": to_json_value(summary.checks), "findings": summary.findings}
            )
    return {"items": items}


@router.get("/freshness", name="freshness", response_model=schemas.Listed[schemas.Freshness])
def get_freshness(pool: PoolDependency, selection: PolicySelection) -> Any:
    """Returns, for each selected policy, the freshness state of each flow and the delivery delays of each source.

    Flows are evaluated against the policy's freshness rules at `as_of`, or else now. Those that violate a rule are
    listed first. Each list has at most 1,000 items, and `sources` is empty for a time before the history's clock.
    """
    items = []
    with open_query_context(pool, selection) as context:
        for history in context.latest_histories:
            evaluated_at, database = _get_evaluation_time(context), context.ledger.database
            flows = sorted(
                evaluate_flows(history.policy, database, history, evaluated_at), key=lambda flow: flow.cause is None
            )
            sources = compute_source_delays(database, history).head(
                MAX_PAGE_ITEMS if evaluated_at >= history.clock else 0
            )
            fields = {
                "flows": [_serialize_flow(flow, evaluated_at) for flow in flows[:MAX_PAGE_ITEMS]],
                "flow_count": len(flows),
                "at": format_timestamp(evaluated_at),
                "sources": to_json_value(sources),
            }
            items.append(history.policy_fields | fields)
    return {"items": items}


@router.get("/freshness/changes", name="freshness_changes", response_model=schemas.Paged[schemas.FlowChange])
def get_freshness_changes(
    pool: PoolDependency,
    selection: PolicySelection,
    page_request: PageParameters,
    tenant: Tenant = None,
    environment: Environment = None,
    since: Since = None,
    before: Before = None,
) -> Any:
    """Returns a page of the transitions of live flows between the states fresh and stale."""
    with open_query_context(pool, replace(selection, tenant=tenant, environment=environment)) as context:
        list_filter = context.add_time_range(ListFilter(), since, before)
        page = list_flow_changes(context.ledger, context.selection, list_filter, page_request)
        return serialize_page(page)
