"""`init` proposes a policy that runs, and invents no denominator."""

import json
import random
import tomllib

import pytest

from coverage_engine import UsageError, init
from tests.helpers.cli import run_cli
from tests.helpers.workspace import CONFIG, PUBLIC_DATA, format_time_offset, make_event, requires_public_data
from tests.unit.formats.test_envelopes import (
    make_cloud_event,
    make_log_record,
    make_matrix_event,
    make_otlp_export,
    make_qapu_event,
)


def propose_and_replay(workspace, *samples, **options):
    """Run `init` on `samples` and replay them. Return the proposal, its input table and its contract table."""
    paths = [workspace.write_file("sample.jsonl", sample) if isinstance(sample, list) else sample for sample in samples]
    proposal = init(paths, **options)
    workspace.write_file("policy.toml", proposal.text)
    workspace.run_replay(final=True)
    document = tomllib.loads(proposal.text)
    return proposal, document["input"], document["contract"][0]


def sum_observed_and_expected(workspace):
    return tuple(
        sum(column)
        for column in zip(*workspace.get_assessment_fields("observed", "expected", current=True), strict=True)
    )


@pytest.mark.long(except_cases=[3])
@requires_public_data
@pytest.mark.parametrize(
    ("name", "filled", "missing"),
    [
        ("machine_temperature_system_failure", 22_683, 0),
        ("ec2_request_latency_system_failure", 4_020, 13),
        ("speed_6005", 2_492, 2_381),
        ("speed_t4013", 2_486, 2_181),
    ],
)
def test_init_infers_cadence_for_nab_sensors(workspace, name, filled, missing):
    proposal, input_, contract = propose_and_replay(
        workspace, PUBLIC_DATA / "nab-sensors" / f"{name}.csv", timezone="UTC"
    )
    assert input_["fields"] == {"occurred_at": "timestamp", "subject": "_file"}
    assert contract["kind"] == "cadence"
    assert contract["every"] == "5m"
    assert contract["values"] == ["value"]
    assert sum_observed_and_expected(workspace) == (filled, filled + missing)
    assert proposal.declarations == ["expected", "allowed_lateness"]


@pytest.mark.long(except_cases=[0])
@requires_public_data
@pytest.mark.parametrize(("session", "rows"), [("d-1", 9_600), ("d-2", 10_800), ("d-3", 9_600)])
def test_init_infers_sequence_for_umts_sessions(workspace, session, rows):
    _, input_, contract = propose_and_replay(workspace, PUBLIC_DATA / "ooo-umts" / f"{session}.csv.gz")
    assert input_["fields"] == {
        "occurred_at": "S.Client.Detection.Time",
        "observed_at": "S.Message.received.time.ms",
        "subject": "S.Device.ID",
        "sequence": "S.Message.ID",
        "session": "S.Session.Name",
    }
    assert contract["kind"] == "sequence"
    assert sum_observed_and_expected(workspace) == (rows, rows)
    assert workspace.get_finding_fields("kind") == []


@pytest.mark.long
@requires_public_data
def test_init_infers_fields_for_lorawan_frames(workspace):
    _, input_, _ = propose_and_replay(workspace, PUBLIC_DATA / "lorawan-helium" / "EMS_A81758FFFE04B1C1.ndjson.gz")
    assert list(input_["fields"].values()) == ["reported_at", "_timestamp", "dev_eui", "fcnt", "devaddr"]
    assert sum_observed_and_expected(workspace) == (992 + 5_152, 992 + 5_169)


def test_init_infers_population_from_declarations(workspace):
    _, _, contract = propose_and_replay(workspace, CONFIG / "nordic" / "events.jsonl")
    assert [contract[key] for key in ("kind", "declared_by", "group_by")] == [
        "population",
        "BatchDeclared",
        "correlationId",
    ]
    assert workspace.get_assessment_fields("outcomes", "missing", current=True) == [
        ({"receipt-verified": 141, "receipt-rejected": 1}, 0)
    ]


def test_init_marks_subject_as_placeholder_for_batches_without_subjects(workspace):
    assert "subject" in propose_and_replay(workspace, CONFIG / "pages" / "events.jsonl")[0].declarations


def test_init_infers_interval_from_one_event_per_slot(workspace):
    proposal, _, contract = propose_and_replay(workspace, CONFIG / "devices" / "events.jsonl")
    assert contract["every"] == "1m"
    assert "jitter" not in contract
    assert "expected" not in contract
    assert proposal.declarations == ["expected"]
    assert set(workspace.get_assessment_fields("denominator")) == {("learned",)}


def test_init_infers_jitter_that_keeps_scopes_complete(workspace):
    rng = random.Random(1)
    readings = [
        {"ts": format_time_offset(10 * n + rng.uniform(-0.8, 0.8)), "meter": "m", "kwh": n * 0.3} for n in range(1, 90)
    ]
    _, input_, contract = propose_and_replay(workspace, readings)
    assert input_["fields"]["subject"] == "meter"
    assert contract["every"] == "10s"
    assert contract["jitter"] == "2s"
    assert sum_observed_and_expected(workspace) == (89, 89)


def test_init_infers_lifecycle_starts_stages_and_outcomes(workspace):
    orders = [
        {"order_id": f"o{n}", "status": status, "at": format_time_offset(100 * n + after)}
        for n in range(20)
        for status, after in [("placed", 0), ("packed", 30), ("cancelled" if n % 5 == 0 else "shipped", 500)]
        if (n, after) != (7, 500)
    ]
    proposal, _, contract = propose_and_replay(workspace, orders)
    assert contract["kind"] == "lifecycle"
    assert contract["starts"] == "placed"
    assert contract["stages"] == {"packed": "packed"}
    assert list(contract["outcomes"]) == ["shipped", "cancelled"]
    assert "within" in proposal.declarations
    assert [row["subject"] for row in workspace.query_ledger("missing")] == ["o7"]


def test_init_infers_modulus_of_wrapping_counter(workspace):
    frames = [{"node": "n", "n": (250 + n) % 256, "t": format_time_offset(n)} for n in range(30) if n != 20]
    assert propose_and_replay(workspace, frames)[2]["modulus"] == 256
    assert sum_observed_and_expected(workspace) == (29, 30)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("irregular", ["arrivals", "flights"])
def test_init_without_denominator_gives_unknown_verdict_and_placeholders(workspace, irregular):
    rng = random.Random(2)
    arrivals = [make_event(f"e{n}", "a", rng.uniform(0, 9_000)) for n in range(300)]
    proposal, _, _ = propose_and_replay(
        workspace, arrivals if irregular == "arrivals" else CONFIG / "flights" / "departures.csv"
    )
    assert set(workspace.get_assessment_fields("verdict")) == {("unknown",)}
    assert {"every", "expected"} <= set(proposal.declarations)


@pytest.mark.long(except_cases=[0, 3])
@pytest.mark.parametrize(
    ("format_", "messages"),
    [
        ("cloudevents", [[make_cloud_event(str(n), 20 * n + 1) for n in range(5)]]),
        ("otlp", [make_otlp_export(*(make_log_record(20 * n + 1, 20 * n + 2) for n in range(5)))]),
        (
            "matrix",
            [
                {
                    "producerId": "p",
                    "events": [make_matrix_event(str(n), occurredAt=format_time_offset(20 * n + 1)) for n in range(5)],
                }
            ],
        ),
        ("qapu", [make_qapu_event(n * n, v=n / 3) for n in range(5)]),
    ],
)
def test_init_detects_format_and_keeps_default_fields(workspace, format_, messages):
    proposal, input_, _ = propose_and_replay(workspace, messages)
    assert input_["format"] == format_
    assert input_.get("fields") is None
    assert proposal.events == 5
    assert proposal.refused == 0
    assert sum(events for (events,) in workspace.get_assessment_fields("events", current=True)) == 5


@pytest.mark.long(except_cases=[0, 2])
@pytest.mark.parametrize(
    ("day", "order", "mark"),
    [("01/02", "dmy", "declarations"), ("01/13", "mdy", "guesses"), ("13/01", "dmy", "guesses")],
)
def test_init_marks_date_order_and_timezone(workspace, day, order, mark):
    proposal, input_, _ = propose_and_replay(
        workspace, workspace.write_file("a.csv", ["when;v", *(f"{day}/2026 08:0{n};1" for n in range(9))])
    )
    assert input_["date_order"] == order
    assert "date_order" in getattr(proposal, mark)
    assert input_["timezone"] == "UTC"
    assert "timezone" in proposal.declarations


def test_init_escapes_column_names_and_counts_refused_records(workspace):
    special_name = '"]\\\u007e # é^.*$'
    records = [
        {
            special_name: format_time_offset(60 * n),
            "x\n[kafka]": n * n,
            "": 1,
            "a": {"b.c": 1},
            f"{special_name}v": n * n,
        }
        for n in range(9)
    ]
    proposal, input_, contract = propose_and_replay(
        workspace, workspace.write_file("[odd] *.jsonl", [*records, "{", "[" * 5_000])
    )
    assert input_["fields"]["occurred_at"] == special_name
    assert contract["values"] == [f"{special_name}v"]
    assert proposal.refused == 2


@pytest.mark.parametrize(
    ("content", "options", "expected_error"),
    [
        ("", {}, "holds no record"),
        ("a,b\n1,x\n", {}, "No column of the sample holds a time, and every event needs one. Found: a, b"),
        (b"\xff\xfe\x00", {}, "not UTF-8"),
        ("[1, 2]", {}, "holds no event that can be read"),
        ("t\n2026-01-01\n", {"timezone": "Europe/Stokholm"}, '--timezone: .* Did you mean "Europe/Stockholm"'),
    ],
)
def test_init_refuses_unusable_sample(workspace, content, options, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        init([workspace.write_file("sample", content)], **options)


def test_init_command_writes_relative_paths_and_does_not_overwrite(workspace):
    workspace.write_file("events.jsonl", [make_event(f"e{n}", "a", 60 * n) for n in range(15)])
    (workspace.directory / "config").mkdir()
    first_run, second_run = (
        run_cli("init", "events.jsonl", "-o", "config/p.toml", cwd=workspace.directory) for _ in range(2)
    )
    assert first_run.returncode == 0
    assert second_run.returncode == 2
    assert "config/p.toml exists" in second_run.stderr
    assert json.loads(workspace.run_cli("replay", "config/p.toml", "--json").stdout)["run"]["accepted"] == 15
