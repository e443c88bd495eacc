"""The API routes for waivers, alerts and acknowledgements. No other route writes."""

from dataclasses import replace
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Depends
from fastapi.security import HTTPBearer
from polars import col
from pydantic import BaseModel, ConfigDict, Field

from ...clock import get_wall_clock
from ...errors import UsageError
from ...ledger.acknowledgements import acknowledge_alerts
from ...query.alerts import list_alerts
from ...query.ledger import Selection
from ...query.pagination import decode_offset_cursor, encode_offset_cursor
from ...serialization import to_json_value
from ...timestamps import cast_to_datetime, parse_duration
from .. import schemas
from ..dependencies import (
    TEXT_CONSTRAINTS,
    ContractId,
    Cursor,
    Environment,
    Group,
    Limit,
    PolicyId,
    PolicySelection,
    PoolDependency,
    Tenant,
    open_query_context,
)

router = APIRouter()
# `AuthMiddleware` checks the token. This dependency only declares it in the OpenAPI document.
_WRITE_ROUTE_OPTIONS: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))], "status_code": 201}
Text = Annotated[str, Field(min_length=1, **TEXT_CONSTRAINTS)]


class WriteRequest(BaseModel):
    """The fields shared by all POST request bodies: the reason for the change, its author and the target policy."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)
    reason: Text
    author: Text
    policy: Text | None = None
    """The id of the target policy. Required if the ledger contains more than one policy."""


class HistoryWriteRequest(WriteRequest):
    """A POST request body that applies to one history, whose policy version may be given in `version`."""

    version: Annotated[int, Field(ge=0, lt=2**31, strict=True)] | None = None


class Waiver(HistoryWriteRequest):
    """A request to waive the missing items of some subjects, of a time range, or both. Each given field narrows it."""

    subjects: list[Text] = Field(default_factory=list, max_length=10_000)
    start: Text | None = None
    until: Text | None = None
    contract: Text | None = None
    tenant: Text | None = None
    environment: Text | None = None
    group: Text | None = None


class Revocation(HistoryWriteRequest):
    """A request to revoke the waiver identified by `number`."""

    number: Annotated[int, Field(ge=1, lt=2**31, strict=True)]


class Acknowledgement(WriteRequest):
    """A request to silence one `alert`, or all alerts of a `contract`."""

    alert: Text | None = None
    contract: Text | None = None
    duration: Annotated[str, Field(max_length=40)] | None = None
    """How long to silence alerts, such as 2h. Required with `contract`. 0 ends an existing acknowledgement."""


@router.get("/waivers", name="waivers", response_model=schemas.Paged[schemas.Waiver])
def get_waivers(
    pool: PoolDependency,
    selection: PolicySelection,
    contract: ContractId = None,
    tenant: Tenant = None,
    environment: Environment = None,
    group: Group = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Any:
    """Returns a page of waivers, ordered by history and then oldest first, each with its revocation if it has one."""
    from ...jobs.waivers import list_waivers

    offset, items = decode_offset_cursor(cursor), []
    # A waiver that names no tenant, environment or group applies to each.
    values = {"contract": contract, "tenant": tenant, "environment": environment, "group": group}
    conditions = [col(name).fill_null(value) == value for name, value in values.items() if value is not None]
    with open_query_context(pool, replace(selection, contract=contract)) as context:
        for history in context.latest_histories:
            rows = _filter_waivers_as_of(list_waivers(context.ledger.database, history), context.as_of)
            items += [history.policy_fields | row for row in to_json_value(rows.filter(pl.lit(True), *conditions))]
    return {"items": items[offset : offset + limit], "next": encode_offset_cursor(offset + limit, len(items))}


def _filter_waivers_as_of(rows: pl.DataFrame, as_of: int | None) -> pl.DataFrame:
    """Returns the waivers in `rows` that were known at `as_of`, without their later revocations."""
    if as_of is None:
        return rows
    cutoff = cast_to_datetime(pl.lit(as_of, pl.Int64))
    revocation = pl.when(col("revoked_at") <= cutoff).then(col("revoked_at", "revoked_by", "revoked_for"))
    return rows.filter(col("known_at") <= cutoff).with_columns(revocation)


@router.post("/waivers", name="waive", response_model=schemas.Waived, **_WRITE_ROUTE_OPTIONS)
def create_waiver(pool: PoolDependency, waiver: Waiver) -> Any:
    """Creates a waiver, which moves the matching items from `missing` to `waived` in corrected revisions."""
    from ...jobs.waivers import waive

    return to_json_value(waive(pool.location, **waiver.model_dump()))


@router.post("/revocations", name="revoke", response_model=schemas.Waived, **_WRITE_ROUTE_OPTIONS)
def revoke_waiver(pool: PoolDependency, revocation: Revocation) -> Any:
    """Revokes a waiver, which moves its items back from `waived` to `missing` in corrected revisions."""
    from ...jobs.waivers import revoke

    return to_json_value(revoke(pool.location, **revocation.model_dump()))


@router.get("/alerts", name="alerts", response_model=schemas.Listed[schemas.Alert])
def get_alerts(pool: PoolDependency, policy: PolicyId = None, firing: bool = False, limit: Limit = 100) -> Any:
    """Returns the newest `limit` alerts, only unresolved ones if `firing`. Only a policy with a webhook has any."""
    with open_query_context(pool, Selection(policy)) as context:
        return {"items": list_alerts(context.ledger.database, policy, firing=firing, limit=limit)}


@router.post("/acknowledgements", name="ack", response_model=schemas.Acknowledged, **_WRITE_ROUTE_OPTIONS)
def create_acknowledgement(pool: PoolDependency, acknowledgement: Acknowledgement) -> Any:
    """Creates an acknowledgement, which silences an alert or a contract's alerts. No assessment changes."""
    fields = acknowledgement.model_dump()
    try:
        until = None if (duration := fields.pop("duration")) is None else get_wall_clock() + parse_duration(duration)
    except ValueError as error:
        raise UsageError(f"duration: {error}.") from None
    with pool.acquire() as ledger:
        return acknowledge_alerts(ledger.database, policy_id=fields.pop("policy"), until=until, **fields).to_dict()
