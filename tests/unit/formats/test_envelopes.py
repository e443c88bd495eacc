"""The event formats: CloudEvents, OTLP, Matrix and Qapu."""

import json

import pytest

from coverage_engine import UsageError
from tests.helpers.workspace import PUBLIC_DATA, format_time_offset, requires_public_data

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
START_NANOSECONDS = 1_773_216_000 * 10**9


def make_cloud_event(id_, occurred=1, **overrides):
    return {
        "specversion": "1.0",
        "id": id_,
        "source": "/s",
        "type": "t",
        "subject": "a",
        "time": format_time_offset(occurred),
        **overrides,
    }


def make_key_values(**values):
    return [{"key": key.replace("_", "."), "value": value} for key, value in values.items()]


def make_log_record(occurred, observed=0, **attributes):
    times = {"timeUnixNano": occurred, "observedTimeUnixNano": observed}
    timestamps = {name: str(seconds and START_NANOSECONDS + seconds * 10**9) for name, seconds in times.items()}
    return timestamps | {"attributes": make_key_values(subject={"stringValue": "a"}, **attributes)}


def make_otlp_export(*records, service="svc"):
    resource = {"attributes": make_key_values(service_name={"stringValue": service})}
    return {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": list(records)}]}]}


def make_matrix_event(id_, **overrides):
    return {
        "id": id_,
        "type": "Ping",
        "occurredAt": format_time_offset(1),
        "sourceRefs": ["r"],
        "subjectNodeId": "a",
        **overrides,
    }


def make_qapu_event(stream_id, service="synth-service", **data):
    context = {
        "device_id": "0011",
        "stream_id": stream_id,
        "device_time": format_time_offset(6),
        "stream_time": format_time_offset(12),
        "imei": None,
    }
    meta = {"trace_id": "not-a-uuid", "producer_service": service}
    return {"event": "synth.ready.v1", "meta": meta, "context": context, "data": data, "error": None}


def list_refusal_reasons(workspace):
    return [row["reason"] for row in workspace.query_ledger("refused")]


def test_cloudevents_are_decoded_singly_and_in_batches(workspace):
    workspace.write_policy(CADENCE_RULES + 'values = "data.v"', '[input]\nformat = "cloudevents"')
    recorded = make_cloud_event("1", data={"v": 2}, recordedtime=format_time_offset(500))
    invalid_events = [
        make_cloud_event("3", specversion="0.3"),
        make_cloud_event(None),
        make_cloud_event("4", time=None),
        7,
    ]
    run = workspace.run_replay(
        [recorded, [recorded, make_cloud_event("2", 21, data={"v": 4}), *invalid_events], []], final=True
    )
    assert run.read == 7
    assert run.balance["accepted"] == 2
    assert run.balance["duplicates"] == 1
    ((observed, late, stats, limits),) = workspace.get_assessment_fields(
        "observed", "late", "stats", "limited_by", current=True
    )
    assert observed == 2
    assert late == 0
    assert stats["data.v"]["sum"] == 6
    assert limits == "lateness not measured"
    assert sorted(list_refusal_reasons(workspace)) == [
        "it has no id",
        "it has no occurred_at (time)",
        "it is no CloudEvent: its specversion is not 1.0",
        "it is not a JSON object",
    ]
    assert any("row 2, event 5" in message for (message,) in workspace.get_finding_fields("message"))


def test_otlp_records_are_flattened_and_zero_timestamp_is_null(workspace):
    workspace.write_policy(CADENCE_RULES + 'values = ["attributes.n", "body.inner.v"]', '[input]\nformat = "otlp"')
    inner = {"kvlistValue": {"values": make_key_values(v={"doubleValue": 1.5})}}
    first = make_log_record(1, 70, n={"intValue": "10"}) | {
        "body": {"kvlistValue": {"values": make_key_values(inner=inner)}}
    }
    resent = first | {"observedTimeUnixNano": START_NANOSECONDS + 80 * 10**9}
    lines = [
        make_otlp_export(first, make_log_record(0, 5), make_log_record(21, n={})),
        make_otlp_export(resent),
        make_otlp_export(first, service="b"),
        make_otlp_export(),
    ]
    run = workspace.run_replay(lines, final=True)
    assert run.balance == {"accepted": 3, "duplicates": 1, "collisions": 0, "refused": 1, "irrelevant": 0}
    observed, late, stats = workspace.get_assessment_fields("observed", "late", "stats", current=True)[0]
    assert observed == 2
    assert late == 2
    assert stats["attributes.n"]["sum"] == 20
    assert stats["body.inner.v"]["sum"] == 3
    assert list_refusal_reasons(workspace) == ["it has no occurred_at (timeUnixNano)"]


def test_refused_otlp_record_can_be_corrected_and_replayed_alone(workspace):
    workspace.write_policy(CADENCE_RULES, '[input]\nformat = "otlp"').run_replay(
        [make_otlp_export(make_log_record(1), make_log_record(0, 5))]
    )
    (refused,) = workspace.query_ledger("refused")
    workspace.run_replay(
        [
            json.loads(refused["content"])
            | {"timeUnixNano": format_time_offset(25), "observedTimeUnixNano": format_time_offset(25)}
        ],
        final=True,
    )
    assert [(row["source"], row["effect"]) for row in workspace.query_ledger("explain", "a")] == [
        ("svc", "counted"),
        ("svc", "invalid"),
        ("svc", "counted"),
    ]


def test_otlp_event_declares_batch(workspace):
    rules = 'kind = "population"\ndeclared_by = "Declared"\nallowed_lateness = "1m"\ngroup_by = "attributes.batch"'
    workspace.write_policy(rules, '[input]\nformat = "otlp"')
    batch, subjects = {"stringValue": "b"}, {"arrayValue": {"values": [{"stringValue": name} for name in 'a"]']}}
    declaration = make_log_record(1, batch=batch, subjects=subjects, deadline={"stringValue": format_time_offset(30)})
    workspace.run_replay(
        [make_otlp_export(declaration | {"eventName": "Declared"}, make_log_record(2, batch=batch))], final=True
    )
    assert [row["subject"] for row in workspace.query_ledger("missing")] == ['"', "]"]


def test_bundle_over_expansion_limit_is_refused_alone(workspace):
    workspace.write_policy(CADENCE_RULES, '[input]\nformat = "otlp"')
    run = workspace.run_replay(
        [make_otlp_export(*[{}] * 5_000, service="x" * 5_000), make_otlp_export(make_log_record(1))]
    )
    assert run.read == 2
    assert list_refusal_reasons(workspace) == ["its events unpack to more than the limit of 50 times its size"]


def test_otlp_records_under_unknown_member_are_refused(workspace):
    outdated = json.dumps(make_otlp_export(make_log_record(2))).replace("scopeLogs", "instrumentationLibraryLogs")
    workspace.write_policy(CADENCE_RULES, '[input]\nformat = "otlp"').run_replay(
        [outdated, make_otlp_export(make_log_record(1))]
    )
    assert list_refusal_reasons(workspace) == ["it has log records outside resourceLogs, scopeLogs and logRecords"]


@pytest.mark.parametrize("indent", [None, 2])
def test_matrix_bundle_events_are_validated_individually(workspace, indent):
    workspace.write_policy(
        CADENCE_RULES + 'types = "Ping"', '[input]\nformat = "matrix"\ntimezone = "Europe/Stockholm"'
    )
    events = [
        make_matrix_event("1"),
        make_matrix_event("2", occurredAt="2026-03-11T09:00:21+01:00", sourceRefs=None, sourceRef="one"),
        make_matrix_event("3", subjectNodeId=None),
        make_matrix_event("1", occurredAt=format_time_offset(41)),
        make_matrix_event("4", occurredAt="2026-03-11T09:00:41"),
        make_matrix_event("5", sourceRefs=[]),
        make_matrix_event("6", type="Pong"),
        make_matrix_event(None),
    ]
    bundle = json.dumps({"producerId": "p", "generatedAt": format_time_offset(900), "events": events}, indent=indent)
    run = workspace.run_replay(workspace.write_file("bundle.json", bundle.replace("{\n", "{", 1)), final=True)
    assert run.balance == {"accepted": 2, "duplicates": 0, "collisions": 0, "refused": 5, "irrelevant": 1}
    assert workspace.get_assessment_fields("observed", "late", current=True) == [(2, 0)]
    assert sorted(list_refusal_reasons(workspace)) == [
        "it has no id",
        "it has no sourceRefs",
        "its occurredAt has no explicit offset",
        'its type "Pong" is not in the policy\'s vocabulary',
        'the id "1" stands twice in its bundle',
    ]
    counted = [row for row in workspace.query_ledger("explain", "a") if row["effect"] == "counted"]
    assert [(row["source"], row["source_ref"]) for row in counted] == [("p", '["r"]'), ("p", "one")]


def test_matrix_event_in_later_bundle_is_duplicate(workspace):
    workspace.write_policy(CADENCE_RULES, '[input]\nformat = "matrix"')
    bundle = {"producerId": "p", "events": [make_matrix_event("1")]}
    run = workspace.run_replay([bundle, bundle | {"generatedAt": format_time_offset(50)}, bundle | {"producerId": "q"}])
    assert run.balance["accepted"] == 2
    assert run.balance["duplicates"] == 1
    with pytest.raises(UsageError, match=r"it has no source \(producerId\)"):
        workspace.run_replay(workspace.write_file("other.jsonl", [{"events": [make_matrix_event("2")]}]))


def test_qapu_identity_is_event_device_and_stream(workspace):
    workspace.write_policy(CADENCE_RULES + 'values = "data.v"', '[input]\nformat = "qapu"')
    events = [
        make_qapu_event(1, v=3),
        make_qapu_event(2),
        make_qapu_event(1, "observer", v=3),
        make_qapu_event(1, "observer", v=4),
    ]
    run = workspace.run_replay([*events, make_qapu_event(None)], final=True)
    assert run.balance == {"accepted": 2, "duplicates": 1, "collisions": 1, "refused": 1, "irrelevant": 0}
    ((group, events, stats),) = workspace.get_assessment_fields("group", "events", "stats", current=True)
    assert group == "0011"
    assert events == 2
    assert stats["data.v"]["count"] == 1


@requires_public_data
def test_official_otlp_examples_are_decoded(workspace):
    values = 'values = ["attributes.int.attribute", "attributes.double.attribute", "body.type"]'
    workspace.write_policy(CADENCE_RULES + values, '[input]\nformat = "otlp"\nfields.subject = "scope.name"')
    workspace.run_replay(*(PUBLIC_DATA / "envelopes" / f"otlp-{name}.json" for name in ("logs", "events")), final=True)
    assert [(row["source"], row["type"], row["occurred_at"], list(row["values"].values()))
            for row in workspace.query_ledger("explain", "my.library")] == [
        ("my.service", "event", "2018-12-13T14:51:00.300Z", [10, 637.704, None]),
        ("my.service", "browser.page_view", "2018-12-13T14:51:00.300Z", [None, None, 0]),
    ]  # fmt: skip


@requires_public_data
def test_cloudevent_without_required_attribute_is_refused(workspace):
    required = json.loads((PUBLIC_DATA / "envelopes" / "cloudevents-schema.json").read_text())["required"]
    workspace.write_policy(CADENCE_RULES, '[input]\nformat = "cloudevents"')
    run = workspace.run_replay([make_cloud_event("whole"), *(make_cloud_event(name) | {name: ""} for name in required)])
    assert run.balance["accepted"] == 1
    assert run.balance["refused"] == 4
