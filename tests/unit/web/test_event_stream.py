"""The change feed as server-sent events, on a listening server."""

import http.client
import json
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import pytest

from coverage_engine.ledger.db.base import UnavailableError
from coverage_engine.web import change_poller
from coverage_engine.web.app import create_app
from coverage_engine.web.server import serve_app
from tests.helpers.api_client import ApiClient
from tests.helpers.audit import READINGS_CONTRACT
from tests.helpers.services import wait_until
from tests.helpers.workspace import format_time_offset, make_event

RECORDS = [make_event(f"e{number}", "a", 20 * number + 1) for number in range(12)]


@contextmanager
def open_stream(url, query="", headers=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("GET", f"/api/v1/changes/stream?{query}", headers=headers or {})
        with connection.getresponse() as response:
            yield response


def read_ids(response, count):
    """Returns the ids of the next `count` assessments or findings."""
    ids = []
    while len(ids) < count:
        line = response.readline()
        assert line, "the stream ended"
        if line.startswith(b"data: "):
            ids.append(json.loads(line.removeprefix(b"data: "))["id"])
    return ids


def list_changes(workspace, cursor=None):
    page = ApiClient(workspace).get("changes", cursor=cursor)
    return [change["data"]["id"] for change in page["items"]], page["next"]


def record_calls(monkeypatch, name):
    """Wraps the function `name` of `change_poller`, and returns the list that collects its results."""
    calls, function = [], getattr(change_poller, name)

    def record_call(*arguments):
        result = function(*arguments)
        calls.append(result)
        return result

    monkeypatch.setattr(change_poller, name, record_call)
    return calls


@pytest.fixture(autouse=True)
def _short_poll_interval(monkeypatch):
    monkeypatch.setattr(change_poller, "POLL_INTERVAL_SECONDS", 0.01)


def test_idle_streams_run_no_query_and_all_receive_new_changes(workspace_per_database, monkeypatch):
    workspace = workspace_per_database.write_policy(READINGS_CONTRACT)
    workspace.run_replay(RECORDS, until=format_time_offset(70))
    earlier_ids, cursor = list_changes(workspace)
    polls, pages = record_calls(monkeypatch, "read_feed_version"), record_calls(monkeypatch, "read_changes")
    with serve_app(create_app(workspace.ledger), 0) as url, ExitStack() as stack:
        streams = [stack.enter_context(open_stream(url)) for _ in range(10)]
        assert [read_ids(stream, len(earlier_ids)) for stream in streams] == [earlier_ids] * 10
        page_count = len(pages)
        workspace.run_replay(RECORDS, until=format_time_offset(80))  # moves the clock, and publishes nothing
        poll_count = len(polls)
        wait_until(lambda: len(polls) > poll_count + 3)
        assert len(pages) == page_count
        workspace.run_replay(RECORDS, until=format_time_offset(200))
        later_ids, _ = list_changes(workspace, cursor)
        assert later_ids
        assert [read_ids(stream, len(later_ids)) for stream in streams] == [later_ids] * 10


def test_connected_and_reconnecting_streams_survive_ledger_outage(workspace_per_database, monkeypatch):
    workspace = workspace_per_database.write_policy(READINGS_CONTRACT)
    workspace.run_replay(RECORDS, until=format_time_offset(70))
    _, cursor = list_changes(workspace)
    app = create_app(workspace.ledger)

    def raise_unavailable():
        raise UnavailableError("The ledger is down.")

    with serve_app(app, 0) as url, ExitStack() as stack:
        connected = stack.enter_context(open_stream(url, "start=now"))
        with monkeypatch.context() as outage:
            outage.setattr(app.state.pool, "acquire", raise_unavailable)
            reconnected = stack.enter_context(open_stream(url, headers={"Last-Event-ID": cursor}))
            assert reconnected.status == 200
            assert reconnected.getheader("Content-Type").startswith("text/event-stream")
            assert stack.enter_context(open_stream(url, "follow=false")).status == 503
            assert stack.enter_context(open_stream(url, "cursor=abc")).status == 400
            workspace.run_replay(RECORDS, until=format_time_offset(200))
        expected_ids, _ = list_changes(workspace, cursor)
        assert expected_ids
        for stream in (connected, reconnected):
            assert read_ids(stream, len(expected_ids)) == expected_ids


def test_a_stream_waits_for_a_ledger_that_does_not_exist_yet(workspace):
    with serve_app(create_app(workspace.ledger), 0) as url, open_stream(url) as stream:
        assert stream.status == 200
        workspace.write_policy(READINGS_CONTRACT).run_replay(RECORDS, until=format_time_offset(70))
        expected_ids, _ = list_changes(workspace)
        assert expected_ids
        assert read_ids(stream, len(expected_ids)) == expected_ids
