"""A broker behind TLS and SCRAM, with the settings of docs/worker.md."""

import pytest

from coverage_engine import CoverageError
from coverage_engine.sources.partitioned import kafka
from scripts import services
from tests.helpers.services import KafkaTopic
from tests.helpers.workspace import make_event

pytestmark = pytest.mark.services

READINGS = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"'
SETTINGS = {
    "bootstrap.servers": services.SECURED_BROKERS,
    "security.protocol": "SASL_SSL",
    "sasl.mechanism": "SCRAM-SHA-512",
    "sasl.username": services.KAFKA_USER,
    "sasl.password": services.KAFKA_PASSWORD,
    "ssl.ca.location": services.CERTIFICATE,
}


def tables(topic, settings):
    given = "".join(f'{key} = "{value}"\n' for key, value in settings.items() if value)
    return f'[input]\ntopics = "{topic.name}"\n[kafka]\n{given}'


def test_a_replay_reads_and_publishes(workspace):
    events, assessments = KafkaTopic(1), KafkaTopic(1)
    events.send_records([make_event(f"e{n}", "a", 20 * n + 1) for n in range(3)])
    workspace.write_policy(READINGS, tables(events, SETTINGS) + f'[output]\nassessments = "{assessments.name}"')
    workspace.run_replay(announce=True, final=True)
    told = [(value["data"]["status"], value["data"]["observed"]) for value in assessments.read_values()]
    assert told == [("preliminary", 3), ("stable", 3)]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"sasl.password": "mistyped"}, "invalid credentials"),
        ({"ssl.ca.location": None}, "certificate verify failed"),
        ({"security.protocol": None}, f"{services.SECURED_BROKERS}.*security.protocol"),
    ],
    ids=["password", "certificate", "protocol"],
)
def test_error_names_the_invalid_setting(workspace, monkeypatch, wrong, cause):
    monkeypatch.setattr(kafka, "_REPLAY_CONNECT_TIMEOUT_SECONDS", 0)
    with pytest.raises(CoverageError, match=f"Cannot reach Kafka: .*{cause}"):
        workspace.write_policy(READINGS, tables(KafkaTopic(1), SETTINGS | wrong)).run_replay()
