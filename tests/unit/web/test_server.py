"""The listening server."""

import http.client
import threading
import warnings
from contextlib import closing
from urllib.parse import urlsplit

from coverage_engine.web.app import create_app
from coverage_engine.web.server import serve_app
from tests.helpers.api_client import replay_nordic


def test_first_request_does_not_change_warning_filters(workspace, monkeypatch):
    """`catch_warnings` is not thread-safe, so a route that is built during a request can leak a Pydantic warning."""
    thread_names, catch_warnings = [], warnings.catch_warnings

    def record_thread_name(**options):
        thread_names.append(threading.current_thread().name)
        return catch_warnings(**options)

    with serve_app(create_app(replay_nordic(workspace).ledger), 0) as url:
        monkeypatch.setattr(warnings, "catch_warnings", record_thread_name)
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
            connection.request("GET", "/api/v1/assessments?from=2026-03-11T08:00:00Z")
            assert connection.getresponse().status == 200
    assert "web" not in thread_names
