"""The request parameters that routes share, and the FastAPI dependencies that parse them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from fastapi import Depends, HTTPException, Query, Request

from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger.history import History
from ..query.history_selection import get_latest_versions, get_shared_timezone
from ..query.ledger import Ledger, Selection
from ..query.paged_lists import ListFilter
from ..query.pagination import Page, PageRequest
from ..query.scope_ids import add_scope_id
from ..serialization import to_json_value
from ..timestamps import to_datetime
from .connection_pool import ConnectionPool

MAX_PAGE_ITEMS = 1_000
TEXT_CONSTRAINTS: dict[str, Any] = {"max_length": 4_000, "pattern": r"^[^\x00]*$"}
_TIME_FORMAT_HELP = "RFC 3339. Without an offset, it is in the policy's zone."


def declare_text_parameter(description: str, **options: Any) -> Any:
    """Returns a query parameter with `TEXT_CONSTRAINTS`. `options` are further arguments of `Query`."""
    return Query(description=description, **TEXT_CONSTRAINTS | options)


PolicyId = Annotated[str | None, declare_text_parameter("Only this policy.")]
Version = Annotated[int | None, Query(ge=0, lt=2**31, description="Only this version, even where another replaces it.")]
ContractId = Annotated[str | None, declare_text_parameter("Only this contract.")]
Tenant = Annotated[str | None, declare_text_parameter("Only this tenant.")]
Environment = Annotated[str | None, declare_text_parameter("Only this environment.")]
Group = Annotated[str | None, declare_text_parameter("Only this batch, or this subject of a cadence.")]
Window = Annotated[str | None, declare_text_parameter(f"Only the window that starts then. {_TIME_FORMAT_HELP}")]
AsOf = Annotated[str | None, declare_text_parameter(f"As known at this time. {_TIME_FORMAT_HELP}")]
Since = Annotated[str | None, declare_text_parameter(f"From this time on. {_TIME_FORMAT_HELP}", alias="from")]
Before = Annotated[str | None, declare_text_parameter(f"Before this time. {_TIME_FORMAT_HELP}", alias="to")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE_ITEMS, description="At most this many items.")]
Cursor = Annotated[str | None, declare_text_parameter("The `next` of the page before.", max_length=30_000)]
ScopeId = Annotated[str, declare_text_parameter("The `scope` of any item, or the `id` of an assessment.")]
Revision = Annotated[int | None, Query(ge=1, lt=2**31, description="This revision, even if it is superseded.")]


def _get_pool(request: Request) -> ConnectionPool:
    pool: ConnectionPool = request.app.state.pool
    return pool


PoolDependency = Annotated[ConnectionPool, Depends(_get_pool)]


@dataclass(frozen=True)
class QueryContext:
    """The inputs of one request's queries: a pooled connection, the validated selection and its histories."""

    ledger: Ledger
    selection: Selection
    histories: list[History]
    timezone: str | None

    def parse_timestamp(self, text: str | None, name: str) -> int | None:
        """Parses `text`, the value of the query parameter `name`, to microseconds. Returns None if `text` is None."""
        return parse_timestamp_argument(text, name, self.timezone)

    def add_time_range(self, list_filter: ListFilter, since: str | None, before: str | None) -> ListFilter:
        """Returns `list_filter` with the values of the parameters `from` (`since`) and `to` (`before`)."""
        return replace(
            list_filter, since=self.parse_timestamp(since, "from"), before=self.parse_timestamp(before, "to")
        )

    @property
    def as_of(self) -> int | None:
        """The selection's `as_of` in microseconds, or None if it is not set."""
        return self.ledger.resolve_timestamp(self.selection, "as_of")

    @property
    def latest_histories(self) -> list[History]:
        """The highest selected version of each policy."""
        return get_latest_versions(self.histories)


@contextmanager
def open_query_context(pool: ConnectionPool, selection: Selection) -> Iterator[QueryContext]:
    """Yields the context for `selection`. Raises `NotFoundError` if its policy, version or contract is absent."""
    with pool.acquire() as ledger:
        histories = ledger.require_histories(selection)
        zone = get_shared_timezone(histories) if histories else "UTC"
        for name in ("window", "as_of"):
            if isinstance(text := getattr(selection, name), str):
                parsed: dict[str, Any] = {name: to_datetime(parse_timestamp_argument(text, name, zone) or 0)}
                selection = replace(selection, **parsed)
        yield QueryContext(ledger, selection, histories, zone)


def _parse_policy_selection(policy: PolicyId = None, version: Version = None, as_of: AsOf = None) -> Selection:
    """Returns the selection for the query parameters `policy`, `version` and `as_of`."""
    return Selection(policy, version, as_of=as_of)


PolicySelection = Annotated[Selection, Depends(_parse_policy_selection)]


def _parse_scope_filters(
    policy: PolicyId = None,
    version: Version = None,
    contract: ContractId = None,
    tenant: Tenant = None,
    environment: Environment = None,
    group: Group = None,
    window: Window = None,
) -> Selection:
    """Returns the selection for the query parameters that filter scopes, without `as_of`."""
    return Selection(policy, version, contract, tenant, environment, group, window)


ScopeFilters = Annotated[Selection, Depends(_parse_scope_filters)]


def _parse_scopes_selection(selection: ScopeFilters, as_of: AsOf = None) -> Selection:
    """Returns the scope filters `selection` with the query parameter `as_of` added."""
    return replace(selection, as_of=as_of)


def _parse_scope_id(scope: ScopeId, revision: Revision = None, as_of: AsOf = None) -> Selection:
    """Returns the selection of the one scope with the id `scope`. Raises a 404 error if the id is malformed."""
    if (selection := Selection.from_scope_id(scope)) is None:
        raise HTTPException(404, "`scope` is not a valid scope id. Use the `scope` field of a list item.")
    return replace(selection, revision=revision or selection.revision, as_of=as_of)


def _parse_page_request(
    limit: Limit = 100, cursor: Cursor = None, order: Literal["desc", "asc"] = "desc"
) -> PageRequest:
    return PageRequest(limit, cursor, order == "desc")


ScopesSelection = Annotated[Selection, Depends(_parse_scopes_selection)]
SingleScopeSelection = Annotated[Selection, Depends(_parse_scope_id)]
PageParameters = Annotated[PageRequest, Depends(_parse_page_request)]


def serialize_page(page: Page) -> dict[str, Any]:
    """Returns `page` as a JSON response body with `items` and `next`."""
    return {"items": to_json_value(page.items), "next": page.next}


def serialize_scope_page(page: Page) -> dict[str, Any]:
    """Returns `page` as a response body, in which each item has its `scope` id."""
    return serialize_page(replace(page, items=add_scope_id(page.items)))
