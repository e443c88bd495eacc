"""`prune` keeps the evidence from which the Qapu sink has yet to build answers."""

from contextlib import closing
from datetime import timedelta

import pytest

from coverage_engine import UsageError
from coverage_engine.audit.prune import prune
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.timestamps import from_datetime
from tests.helpers.workspace import ORIGIN, format_time_offset, make_event


@pytest.mark.parametrize(
    ("answered_until", "is_replayed", "is_refused"), [(100, False, True), (600, False, False), (100, True, False)]
)
def test_prune_is_refused_while_qapu_events_are_unanswered(
    workspace_per_database, answered_until, is_replayed, is_refused
):
    workspace = workspace_per_database.write_policy(
        'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"'
    )
    workspace.run_replay(
        [make_event(f"e{index}", "a", 20 * index) for index in range(30)], until=format_time_offset(600)
    )
    sink_offset = from_datetime(ORIGIN + timedelta(seconds=answered_until))
    with closing(connect_to_ledger(workspace.ledger)) as database:
        database.execute("INSERT INTO outlets SELECT history, 'qapu topic', ? FROM histories", (sink_offset,))
        if not is_replayed:
            database.execute("DELETE FROM quiet_spans")
    if is_refused:
        with pytest.raises(UsageError, match=r"output\.qapu has not answered"):
            prune(format_time_offset(500), workspace.ledger)
    else:
        assert prune(format_time_offset(500), workspace.ledger)[0].is_done
