"""`Database.run_with_retry` retries transient errors with exponential backoff until its stop event is set."""

import threading
from contextlib import closing
from unittest.mock import Mock

import pytest

from coverage_engine.ledger.db.base import LedgerError, UnavailableError, get_retried_error
from coverage_engine.ledger.db.connect import connect_to_ledger

TRANSIENT_ERROR = UnavailableError("connection refused")


class RecordingStopEvent(threading.Event):
    """Records the timeout of each wait, and the error that is being retried, without blocking."""

    def __init__(self):
        super().__init__()
        self.timeouts, self.retried_errors = [], []

    def wait(self, timeout=None):
        self.timeouts.append(timeout)
        self.retried_errors.append(get_retried_error(self))
        return self.is_set()


@pytest.fixture
def database(tmp_path):
    with closing(connect_to_ledger(tmp_path / "a.db", create=True, retry_stop_event=RecordingStopEvent())) as database:
        yield database


def test_backoff_doubles_up_to_its_maximum_and_the_outage_is_recorded(database):
    stop_event = database.retry_stop_event
    assert database.run_with_retry(Mock(side_effect=[*[TRANSIENT_ERROR] * 8, "result"])) == "result"
    assert stop_event.timeouts == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0, 5.0]
    assert stop_event.retried_errors == [TRANSIENT_ERROR] * 8
    assert get_retried_error(stop_event) is None
    assert database.last_outage is not None


def test_permanent_error_is_not_retried(database):
    with pytest.raises(LedgerError, match="syntax error"):
        database.run_with_retry(Mock(side_effect=[LedgerError("syntax error"), "result"]))
    assert database.last_outage is None


def test_transient_error_is_raised_once_the_stop_event_is_set(database):
    database.retry_stop_event.set()
    with pytest.raises(UnavailableError):
        database.run_with_retry(Mock(side_effect=[TRANSIENT_ERROR, "result"]))


def test_transient_error_is_raised_without_a_stop_event(database):
    database.retry_stop_event = None
    with pytest.raises(UnavailableError):
        database.run_with_retry(Mock(side_effect=[TRANSIENT_ERROR, "result"]))
