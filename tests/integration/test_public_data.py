"""Whole public data sets, against figures that were counted without the engine."""

import pytest

from tests.helpers.workspace import PUBLIC_DATA, requires_public_data

pytestmark = requires_public_data


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "observed", "expected"),
    [
        ("machine_temperature_system_failure", 22_683, 22_683),
        ("ec2_request_latency_system_failure", 4_020, 4_033),
        ("speed_6005", 2_492, 4_873),
        ("speed_t4013", 2_486, 4_667),
    ],
)
def test_nab_sensor_totals_match_independent_counts(workspace, name, observed, expected):
    workspace.write_policy(
        'kind = "cadence"\nwindow = "15m"\nevery = "5m"\nallowed_lateness = "1h"\nvalues = ["value"]',
        '[input]\ntimezone = "UTC"\nfields = { subject = "_file", occurred_at = "timestamp" }',
    )
    workspace.run_replay(PUBLIC_DATA / "nab-sensors" / f"{name}.csv", final=True)
    assert [
        sum(column)
        for column in zip(*workspace.get_assessment_fields("observed", "expected", current=True), strict=True)
    ] == [
        observed,
        expected,
    ]


@pytest.mark.long
def test_flight_totals_match_independent_counts(workspace):
    flights = PUBLIC_DATA / "nycflights13" / "flights.csv.zip"
    key, scheduled = (
        '["month", "day", "carrier", "flight", "origin"]',
        "time_hour::TIMESTAMPTZ + to_minutes(minute::INT",
    )
    workspace.write_policy(
        f"""kind = "population"\ngroup_by = ["month", "day"]\nallowed_lateness = "3h"
        [contract.expected]\nfile = "{flights}"
        fields = {{ subject = {key}, group = ["month", "day"], deadline = {{ sql = "{scheduled} + 15)" }} }}""",
        f"""[input]\nwhere = "dep_delay <> 'NA'"
        fields = {{ subject = {key}, occurred_at = {{ sql = "{scheduled} + dep_delay::INT)" }} }}""",
    )
    run = workspace.run_replay(flights, final=True)
    days = workspace.get_assessment_fields("expected", "missing", "observed_by_deadline", current=True)
    assert [sum(column) for column in zip(*days, strict=True)] == [336_776, 8_255, 257_747]
    assert len(days) == 365
    assert run.read == 336_776
    assert run.balance["irrelevant"] == 8_255
