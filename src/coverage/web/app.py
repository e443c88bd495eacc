"""Creates the FastAPI application, and maps errors to HTTP responses."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from ..errors import CoverageError, NotFoundError, UsageError
from ..ledger.db.connect import LedgerLocation
from ..query.finding_counts import FindingCountCache
from ..query.ledger import Selection
from .auth import AccessPolicy, AuthMiddleware
from .change_poller import ChangePoller
from .connection_pool import ConnectionPool
from .filters import reject_unsupported_filters
from .missing_cache import MissingItemCache
from .routes import changes, overview, scopes, summaries, waivers_and_alerts
from .routes.health import create_health_router
from .schemas import Problem

_ASSET_DIRECTORY = Path(__file__).parent / "assets"
_MAX_BODY_BYTES = 1 << 20
_MAX_REPORTED_ERRORS = 5
_STATUS_BY_ERROR_TYPE = {NotFoundError: 404, UsageError: 400, CoverageError: 503}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        400: "A time, a cursor, a filter or a request as a whole makes no sense.",
        401: "It needs the token.",
        403: "The Host or the Origin is foreign, or the server takes no writes.",
        404: "The ledger has nothing of that name.",
        422: "A parameter has the wrong form.",
        503: "The ledger cannot be read or written.",
    }.items()
}


def _handle_error(_: Request, error: Exception) -> JSONResponse:
    """Returns the `Problem` response for a `CoverageError` or an invalid parameter."""
    if isinstance(error, RequestValidationError):
        messages = []
        for violation in error.errors()[:_MAX_REPORTED_ERRORS]:
            parameter = ".".join(map(str, violation["loc"][1:]))
            messages.append(f"{parameter}: {violation['msg']}.")
        status, detail = 422, " ".join(messages)
    else:
        status = next(code for error_type, code in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type))
        detail = str(error)
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


def _create_base_app(ledger: LedgerLocation, access: AccessPolicy, worker: Selection | None, **options: Any) -> FastAPI:
    """Returns an application with authentication, error handling and the health routes."""
    # The interactive documentation loads its scripts from another host.
    app = FastAPI(docs_url=None, redoc_url=None, max_body_size=_MAX_BODY_BYTES, **options)
    app.state.pool = ConnectionPool(ledger)
    app.state.access = access
    app.state.is_stopping = lambda: False
    app.add_middleware(AuthMiddleware, access=access)
    for error_type in (CoverageError, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    app.include_router(create_health_router(app.state.pool, worker))
    return app


def create_monitoring_app(ledger: LedgerLocation, access: AccessPolicy, worker: Selection) -> FastAPI:
    """Returns an application with only `/metrics`, `/healthz` and `/readyz`, for the history `worker`."""
    return _create_base_app(ledger, access, worker, openapi_url=None)


def create_app(ledger: LedgerLocation, access: AccessPolicy | None = None) -> FastAPI:
    """Returns the application with the API, the dashboard and the metrics of `ledger`."""
    app = _create_base_app(
        ledger,
        access or AccessPolicy(),
        None,
        title="coverage-engine",
        summary="Complete relative to what, as known when, under which policy?",
        version=version("coverage-engine"),
        generate_unique_id_function=lambda route: route.name,  # a route's `name` is its public operationId
    )
    app.state.advice_cache = summaries.AdviceCache()
    app.state.finding_count_cache = FindingCountCache()
    app.state.missing_item_cache = MissingItemCache()
    app.state.change_poller = ChangePoller(app.state.pool, lambda: app.state.is_stopping())
    for module in (summaries, overview, scopes, changes, waivers_and_alerts):
        app.include_router(
            module.router,
            prefix="/api/v1",
            responses=_ERROR_RESPONSES,
            dependencies=[Depends(reject_unsupported_filters)],
        )
    app.mount("/assets", StaticFiles(directory=_ASSET_DIRECTORY))

    @app.get("/", include_in_schema=False)
    def get_dashboard() -> FileResponse:
        """Returns the dashboard's HTML page."""
        return FileResponse(_ASSET_DIRECTORY / "index.html")

    return app
