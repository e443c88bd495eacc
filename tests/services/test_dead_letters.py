"""The keys and headers of dead letters, and messages that exceed a topic's size limit, on a real broker."""

import json
import random

import pytest
from cloudevents.core.bindings.kafka import KafkaMessage, from_kafka_event
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic

from coverage_engine.kafka.producer import TopicWriter
from scripts import services
from tests.helpers.services import KafkaTopic, wait_until
from tests.helpers.workspace import format_time_offset, make_event

pytestmark = pytest.mark.services

KAFKA_TABLE = f'[kafka]\nbootstrap.servers = "{services.BROKERS}"\n'
CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"'


def write_dead_letter_policy(workspace, source, letters, input_settings=""):
    output = f'[output]\ndead_letters = "{letters.name}"\nbackfills = true'
    return workspace.write_policy(CADENCE_RULES, f"{source.format_policy_tables(input_settings)}\n{output}")


def create_small_topic(max_bytes=5_000):
    return KafkaTopic(1, **{"max.message.bytes": str(max_bytes)})


def generate_text(length, seed=0):
    return random.Random(seed).randbytes(length // 2).hex()


def get_header(message, name):
    return dict(message.headers()).get(name)


def test_a_dead_letter_has_its_key_and_headers_before_the_engines(workspace_per_database):
    source, letters = KafkaTopic(2), KafkaTopic(1, **{"cleanup.policy": "compact"})
    headers = [("traceparent", b"00-1"), ("id", b"theirs"), ("twice", b"\xff"), ("twice", None)]
    source.send_records([make_event("e", "a", 0), b"{"], key=b"\x00invalid", headers=headers)
    source.send_records([make_event(f"v{index}", "a", 0) for index in range(5_000)])
    source.send_records([make_event("e", "a", 1)], key=b"collision", headers=headers[:1])
    source.send_records([b"keyless"], partition=1)
    write_dead_letter_policy(workspace_per_database, source, letters).run_replay(announce=True)
    by_value = {message.value(): message for message in letters.read_messages()}
    invalid, keyless, collision = map(by_value.pop, (b"{", b"keyless", json.dumps(make_event("e", "a", 1)).encode()))
    assert invalid.key() == b"\x00invalid"
    assert invalid.headers()[:4] == headers
    assert get_header(invalid, "id").startswith(b"test/v1/refused/")
    assert collision.key() == b"collision"
    assert collision.headers()[0] == headers[0]
    assert keyless.key() == get_header(keyless, "id")
    assert [get_header(message, "omitted_metadata") for message in (invalid, keyless, collision)] == [None] * 3


def test_a_cloudevent_keeps_its_binary_mode_and_a_batch_item_is_sent_separately(workspace):
    source, letters = KafkaTopic(1), KafkaTopic(1)
    attributes = {"specversion": "1.0", "source": "s", "type": "t", "time": format_time_offset(0)}
    headers = {f"ce_{name}": value for name, value in attributes.items()} | {"content-type": "application/json"}
    source.send_records([{"value": 1}], key=b"binary", headers=headers | {"ce_id": "1"})
    batch = [attributes | {"id": "2", "subject": "a"}, attributes | {"id": "3"}]
    source.send_records(
        [batch], key=b"batch", headers={"content-type": "application/cloudevents-batch+json", "team": "x"}
    )
    write_dead_letter_policy(workspace, source, letters, 'format = "cloudevents"').run_replay(announce=True)
    binary, item = letters.read_messages()
    parsed = from_kafka_event(KafkaMessage(dict(binary.headers()), binary.key(), binary.value()))
    assert binary.key() == b"binary"
    assert parsed.get_id() == "1"
    assert parsed.get_data() == {"value": 1}
    assert item.key() == b"batch"
    assert json.loads(item.value()) == batch[1]
    assert get_header(item, "team") == b"x"
    assert get_header(item, "content-type") is None


@pytest.mark.parametrize("loss", ["retention", "deletion", "another topic's message"])
def test_a_message_that_its_topic_no_longer_holds_is_sent_and_marked(workspace, loss):
    source, letters = KafkaTopic(1), KafkaTopic(1)
    source.send_records([b"{", make_event("e", "a", 0)], key=b"original")
    write_dead_letter_policy(workspace, source, letters).run_replay()
    if loss == "retention":
        (future,) = source.admin.delete_records([TopicPartition(source.name, 0, 1)]).values()
        future.result()
    else:
        source.admin.delete_topics([source.name])[source.name].result()
        wait_until(lambda: source.name not in source.admin.list_topics().topics)
    if loss == "another topic's message":
        source.admin.create_topics([NewTopic(source.name, 1)])[source.name].result()
        source.send_records([b"other"], key=b"unrelated", producer=letters.producer)
    workspace.run_replay([make_event("later", "a", 1)], announce=True)
    (letter,) = letters.read_messages()
    assert letter.value() == b"{"
    assert letter.key() == get_header(letter, "id")
    assert get_header(letter, "omitted_metadata") == b"unavailable"


@pytest.mark.parametrize("can_read_limit", [True, False])
def test_a_small_topic_gets_every_dead_letter(workspace, monkeypatch, can_read_limit):
    if not can_read_limit:
        monkeypatch.setattr(TopicWriter, "_fetch_max_bytes", lambda _: None)
    source, letters = KafkaTopic(1), create_small_topic()
    small_values = [generate_text(500, seed).encode() for seed in range(200)]
    source.send_records([generate_text(20_000).encode()], key=b"large value")
    source.send_records([b"{"], key=generate_text(20_000), headers={"large": generate_text(20_000)})
    source.send_records([*small_values, make_event("e", "a", 0)])
    write_dead_letter_policy(workspace, source, letters).run_replay(announce=True)
    messages = letters.read_messages()
    large_value, large_key, *others = {get_header(message, "id"): message for message in messages}.values()
    assert large_value.key() == b"large value"
    assert get_header(large_value, "omitted_bytes") == b"20000"
    assert get_header(large_key, "omitted_metadata") == b"too_large"
    assert [message.value() for message in others] == small_values
    assert len(messages) == 202 or not can_read_limit, "a message was sent twice"


def test_incompressible_records_around_the_limit_are_sent_once(workspace):
    letters, source = create_small_topic(), KafkaTopic(1)
    source.send_records(
        [*(random.Random(size).randbytes(size) for size in range(4_500, 5_100, 7)), make_event("e", "a", 0)]
    )
    write_dead_letter_policy(workspace, source, letters).run_replay(announce=True)
    assert [int(get_header(message, "offset")) for message in letters.read_messages()] == list(range(86))


def test_oversized_assessments_and_findings_are_truncated(workspace):
    assessments, findings = create_small_topic(), create_small_topic()
    output = f'[output]\nassessments = "{assessments.name}"\nfindings = "{findings.name}"\n'
    long_subject = generate_text(1_000)
    invalid = [make_event(f"n{index}", None, 0, pad=generate_text(200, index)) for index in range(100)]
    records = [*invalid, make_event("1", long_subject, 0, tenant=generate_text(200, 1)), make_event("2", "short", 0)]
    workspace.write_policy(CADENCE_RULES, output + KAFKA_TABLE).run_replay(
        records, until=format_time_offset(60), announce=True
    )
    by_id = {sent["id"]: sent for sent in assessments.read_values()}
    assert [(id_,) for id_ in by_id] == workspace.get_assessment_fields("id")
    assert [sent["data"]["group"] for sent in by_id.values() if "omittedbytes" not in sent] == ["short"]
    (finding,) = [sent["data"] for sent in findings.read_values()]
    assert finding["count"] == 100
    assert 0 < len(finding["records"]) < 100


def test_an_oversized_qapu_response_is_truncated(workspace):
    responses = create_small_topic()
    rules = 'kind = "cadence"\nwindow = "15m"\nallowed_lateness = "1m"'
    workspace.write_policy(rules, f'[input]\nformat = "qapu"\n[output]\nqapu = "{responses.name}"\n{KAFKA_TABLE}')
    context = {
        "device_id": "d",
        "device_time": format_time_offset(0),
        "stream_time": format_time_offset(1),
        "firmware": "2.3.0",
    }
    envelope = {"event": "synth.ready.v1", "meta": {"trace_id": "t", "producer_service": "synth"}, "data": {}}
    contexts = [context | {"stream_id": 1, "dump": generate_text(20_000)}, context | {"stream_id": 2}]
    workspace.run_replay([envelope | {"context": each} for each in contexts], announce=True)
    assert [response["context"] for response in responses.read_values()] == [contexts[0] | {"dump": None}, contexts[1]]
    assert [get_header(message, "truncated") for message in responses.read_messages()] == [b"true", None]
