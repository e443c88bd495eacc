"""Runs the HTTP server on a background thread."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from ..errors import UsageError
from ..ledger.db.connect import LedgerLocation
from ..logging_config import log_event
from ..policy import Policy
from ..query.ledger import Selection
from .app import create_monitoring_app
from .auth import TOKEN_VARIABLE, AccessPolicy

_SHUTDOWN_TIMEOUT_SECONDS = 3  # for the requests in progress


@contextmanager
def serve_app(app: FastAPI, port: int) -> Iterator[str]:
    """Serves `app`, and yields its URL. `port` 0 picks a free port. Raises `UsageError` if it cannot listen."""
    # FastAPI builds a route at its first request, under `warnings.catch_warnings`, which is not thread-safe: beside
    # other requests, a warning that it suppresses can get through. This builds them all while there is no request.
    app.openapi()
    host = app.state.access.host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, ValueError, TypeError) as error:
        error_number = getattr(error, "errno", None) or 0
        cause = os.strerror(error_number) if error_number > 0 else "no such address"
        raise UsageError(f"Cannot listen on {host} port {port}: {cause}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for sockets that it makes
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    app.state.is_stopping = lambda: server.should_exit
    thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
        listener.close()
        app.state.pool.close()


@contextmanager
def serve_monitoring(ledger: LedgerLocation, policy: Policy, address: str) -> Iterator[str]:
    """Serves a worker's `/metrics`, `/healthz` and `/readyz` at `address` ([HOST:]PORT), and yields the URL."""
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise UsageError(f'--metrics takes a port or HOST:PORT, such as 9464, not "{address}".')
    access = AccessPolicy(host.strip("[]") or AccessPolicy.host, os.environ.get(TOKEN_VARIABLE) or None)
    app = create_monitoring_app(ledger, access, Selection(policy.policy.id, policy.policy.version))
    with serve_app(app, int(port)) as url:
        log_event("listening", url=url)
        yield url
