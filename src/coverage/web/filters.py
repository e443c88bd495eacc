"""Rejects a scope filter that a route cannot apply, since a client would take the unfiltered response as filtered."""

from collections.abc import Iterator

from fastapi import Request
from fastapi.dependencies.models import Dependant

from ..errors import UsageError

_SCOPE_FILTER_NAMES = ("policy", "version", "contract", "tenant", "environment", "group", "window")


def _list_query_parameters(dependant: Dependant) -> Iterator[str]:
    """Yields the names of the query parameters of `dependant` and of its dependencies."""
    yield from (parameter.alias for parameter in dependant.query_params)
    for dependency in dependant.dependencies:
        yield from _list_query_parameters(dependency)


def reject_unsupported_filters(request: Request) -> None:
    """Raises `UsageError` if `request` has a scope filter that its route does not declare."""
    requested = [name for name in _SCOPE_FILTER_NAMES if name in request.query_params]
    declared = set(_list_query_parameters(request.scope["route"].dependant))
    if unsupported := [name for name in requested if name not in declared]:
        supported = ", ".join(name for name in _SCOPE_FILTER_NAMES if name in declared) or "none"
        raise UsageError(f"{request.url.path} cannot filter by {', '.join(unsupported)}. Its filters: {supported}.")
