"""The `serve` command, which serves the API, the dashboard and the metrics."""

import os
import threading
from pathlib import Path
from typing import Annotated

import typer

from ... import Ledger, UsageError
from ...file_access import read_file
from ...ledger.db.connect import DEFAULT_LEDGER
from ...runtime import install_stop_handler
from ..options import LedgerOption
from ..rendering import print_line


def serve_dashboard(
    ledger: LedgerOption = DEFAULT_LEDGER,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=2**16 - 1, metavar="N", help="0 picks a free one.")] = 8470,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to this name, as behind a proxy. Needs a token.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the token. Default: $COVERAGE_TOKEN.")
    ] = None,
) -> None:
    """Serve the dashboard, the API and the metrics, until SIGTERM or Ctrl-C."""
    from ...web.app import create_app
    from ...web.auth import TOKEN_VARIABLE, AccessPolicy
    from ...web.server import serve_app

    try:
        token = read_file(token_file).decode("latin-1").strip() if token_file else os.getenv(TOKEN_VARIABLE) or None
    except OSError as error:
        raise UsageError(f"Cannot read {token_file}: {error.strerror}.") from None
    allowed_hosts = tuple(name.lower() for name in allow_host or ())
    access_policy = AccessPolicy(host, token, allowed_hosts)
    stop_event = threading.Event()
    with Ledger(ledger) as reader:
        ledger_name = reader.database.name
    install_stop_handler(stop_event.set)
    with serve_app(create_app(ledger, access_policy), port) as url:
        print_line(f"The dashboard of {ledger_name} is at {url}/")
        if token is None:
            print_line(f"It only reads. To waive and acknowledge from it, set {TOKEN_VARIABLE}.", "dim")
        stop_event.wait()
