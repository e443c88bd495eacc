"""Sequence gaps whose sizes would overflow a 64-bit sum."""

import pytest

from coverage_engine import verify
from tests.helpers.services import create_database
from tests.helpers.workspace import format_time_offset, make_event

SEQUENCE_RULES = 'kind = "sequence"\nwindow = "1m"\nallowed_lateness = "1m"'
MAX_SEQUENCE_NUMBER, DEVICE_COUNT = 2**53 - 1, 1_100


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def test_scope_count_is_exact_and_totals_cap_it_at_ten_billion(workspace, database):
    workspace.ledger = create_database() if database == "postgresql" else workspace.ledger
    records = [
        make_event(f"{device}-{number}", f"d{device}", 60 * (device % 2) + second, sequence=number)
        for device in range(DEVICE_COUNT)
        for second, number in ((1, 0), (2, MAX_SEQUENCE_NUMBER))
    ]
    workspace.write_policy(SEQUENCE_RULES).run_replay(records, until=format_time_offset(90))
    workspace.run_replay(records, final=True)
    assert workspace.get_assessment_fields("missing", current=True) == [(MAX_SEQUENCE_NUMBER - 1,)] * DEVICE_COUNT
    ((scopes, expected, missing),) = [
        (row["scopes"], row["expected"], row["missing"]) for row in workspace.query_ledger("scope_counts")
    ]
    assert scopes == DEVICE_COUNT
    assert expected == DEVICE_COUNT * (10**10 + 2)
    assert missing == DEVICE_COUNT * 10**10
    assert verify(workspace.ledger).passed
