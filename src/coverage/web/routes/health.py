"""The routes `/metrics`, `/healthz` and `/readyz`, of a server or of a worker."""

import os
import socket

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from ...errors import CoverageError
from ...query.ledger import SELECT_ALL, Selection
from ..connection_pool import ConnectionPool
from ..metrics import LedgerCollector


def create_health_router(pool: ConnectionPool, worker: Selection | None = None) -> APIRouter:
    """Returns a router with `/metrics`, `/healthz` and `/readyz`.

    In a worker process, `worker` selects the history that it writes. In a server it is None.
    """
    router, registry = APIRouter(include_in_schema=False), CollectorRegistry()
    registry.register(LedgerCollector(pool, worker or SELECT_ALL))
    ProcessCollector(registry=registry)

    @router.get("/metrics")
    def get_metrics() -> Response:
        """Returns the metrics in the Prometheus text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/healthz")
    async def check_liveness() -> dict[str, str]:
        """Returns the status "alive", even during a ledger outage, which a restart of the process would not fix."""
        return {"status": "alive"}

    @router.get("/readyz")
    def check_readiness() -> dict[str, str]:
        """Returns the status "ready", or a 503 error if the ledger is unreadable or this worker is not running.

        The route requires no token, so the error omits the cause.
        """
        try:
            with pool.acquire() as ledger:
                heartbeats = ledger.workers(worker or SELECT_ALL)
        except CoverageError:
            raise HTTPException(503, "The ledger cannot be read.") from None
        own_heartbeat = {"state": "running", "host": socket.gethostname(), "pid": os.getpid()}
        if worker and not any(heartbeat.items() >= own_heartbeat.items() for heartbeat in heartbeats):
            raise HTTPException(503, "The worker is not reading its input yet. `status` says more.")
        return {"status": "ready"}

    return router
