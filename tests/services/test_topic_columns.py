"""Validation of the policy's columns against the records of a Kafka topic."""

import pytest

from coverage_engine import UsageError
from tests.helpers.services import KafkaTopic
from tests.helpers.workspace import make_event

pytestmark = pytest.mark.services

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\nvalues = "value"'


def test_replay_is_refused_if_no_record_has_column(workspace):
    topic = KafkaTopic(2)
    topic.send_records([make_event(f"e{n}", "a", n, valeu=1) for n in range(900)] + [None, b"{"])
    with pytest.raises(UsageError, match=r'contract\[c\] needs the column "value".*Did you mean "valeu"'):
        workspace.write_policy(CADENCE_RULES, topic.format_policy_tables()).run_replay()
    assert not workspace.ledger.exists()
    topic.send_records([make_event("last", "a", 900, value=1)], partition=1)
    assert workspace.run_replay().balance["accepted"] == 901


def test_missing_column_in_long_topic_logs_one_warning(workspace, caplog):
    topic = KafkaTopic(1)
    topic.send_records([make_event(f"e{n}", "a", n, valeu=1) for n in range(15_000)])  # past the lookahead
    assert (
        workspace.write_policy(CADENCE_RULES, topic.format_policy_tables())
        .run_replay(step_bytes=50_000)
        .balance["accepted"]
        == 15_000
    )
    assert caplog.text.count("column_absent") == 1
