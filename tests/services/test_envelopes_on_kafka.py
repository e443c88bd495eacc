"""The event formats, read from a real Kafka broker."""

import json

import pytest

from tests.helpers.services import KafkaTopic
from tests.helpers.workspace import format_time_offset
from tests.unit.formats.test_envelopes import (
    CADENCE_RULES,
    list_refusal_reasons,
    make_cloud_event,
    make_log_record,
    make_matrix_event,
    make_otlp_export,
    make_qapu_event,
)

pytestmark = pytest.mark.services
START_MS = 1_773_216_000_000


def make_binary_mode_headers(id_, occurred, content_type=None, **overrides):
    attributes = [(f"ce_{name}", value) for name, value in make_cloud_event(id_, occurred, **overrides).items()]
    return [*attributes, ("user-agent", b"\xff"), ("content-type", content_type)]


def test_cloudevents_are_decoded_in_every_mode_on_one_topic(workspace):
    topic = KafkaTopic(1, **{"retention.ms": "-1"})
    workspace.write_policy(
        CADENCE_RULES.replace('"20s"', '"5s"') + 'values = "data.v"',
        topic.format_policy_tables('format = "cloudevents"'),
    )
    for value, message_headers in [
        (b'{\n"v": 1}', make_binary_mode_headers("json", 1, "application/json; charset=utf-8")),
        (b'{"v": 2}', make_binary_mode_headers("untyped", 6)),
        (b"\xff\x00", make_binary_mode_headers('a "quoted" 🌎', 11, "application/avro")),
        (b'{"v": 100}', make_binary_mode_headers("text", 16, "text/plain")),
        (None, make_binary_mode_headers("no data", 21)),
        (b'1, "subject": "b"', make_binary_mode_headers("broken", 26, "application/json")),
        (
            make_cloud_event("structured", 31, data={"v": 4}),
            make_binary_mode_headers("ignored", 1, "Application/CloudEvents+JSON"),
        ),
        ([make_cloud_event("first", 36), make_cloud_event("json", 1, data={"v": 1})], None),
        (None, None),
        (b"{}", make_binary_mode_headers("json", 41)),
    ]:
        topic.send_records([value], headers=message_headers, timestamp=START_MS + 50_000)
    run = workspace.run_replay(final=True)
    assert run.balance == {"accepted": 7, "duplicates": 1, "collisions": 1, "refused": 1, "irrelevant": 1}
    ((observed, stats, limits),) = workspace.get_assessment_fields("observed", "stats", "limited_by", current=True)
    assert observed == 7
    assert stats["data.v"]["sum"] == 107  # JSON counts whatever its content type
    assert limits is None
    assert list_refusal_reasons(workspace)[0] == "its data is not the JSON that its content-type declares"
    assert json.loads(workspace.query_ledger("refused")[1]["content"]) == make_cloud_event("json", 41, data={})
    assert 'a "quoted" 🌎' in [row["id"] for row in workspace.query_ledger("explain", "a")]


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        (
            "otlp",
            [
                make_otlp_export(make_log_record(1, 2), make_log_record(21, 22)),
                make_otlp_export(),
                make_otlp_export(make_log_record(41, 70), make_log_record(1, 71)),
            ],
        ),
        (
            "matrix",
            [
                {"producerId": "p", "events": [make_matrix_event(n, occurredAt=format_time_offset(n)) for n in offsets]}
                for offsets in ((1, 21), (1, 41))
            ],
        ),
        (
            "qapu",
            [
                make_qapu_event(n) | {"context": make_qapu_event(n)["context"] | {"device_time": format_time_offset(n)}}
                for n in (1, 21, 41, 1)
            ],
        ),
    ],
)
def test_bundle_is_counted_exactly_once_across_restarts(workspace, name, messages):
    topic = KafkaTopic(1, **{"retention.ms": "-1"})
    workspace.write_policy(CADENCE_RULES, topic.format_policy_tables(f'format = "{name}"'))
    topic.send_records(messages[:-1], timestamp=START_MS + 5_000)
    topic.send_records(messages[-1:], timestamp=START_MS + 70_000)
    runs = (
        workspace.run_replay(until=format_time_offset(15)),
        workspace.run_replay(until=format_time_offset(70)),
        workspace.run_replay(final=True),
    )
    assert sum(run.balance["accepted"] for run in runs) == 3
    assert sum(run.balance["duplicates"] for run in runs) == 1
    assert workspace.get_assessment_fields("observed", "expected", current=True)[0] == (3, 3)
