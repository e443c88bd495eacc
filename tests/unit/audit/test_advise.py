"""`advise` predicts the correction counts of replays with other waits."""

import json

import pytest

from coverage_engine import UsageError, advise
from tests.helpers.audit import DATABASES, READINGS_CONTRACT, copy_example, count_corrections, edit_policy, use_database
from tests.helpers.workspace import PUBLIC_DATA, format_time_offset, make_event, requires_public_data

COUNT_COLUMNS = ("first_scopes", "first_corrected", "stable_scopes", "stable_corrected")
UMTS_FIELDS = """[input.fields]
subject = "S.Device.ID"
sequence = "S.Message.ID"
occurred_at = "S.Client.Detection.Time"
observed_at = "S.Message.received.time.ms"
"""


def get_predicted_counts(advice, delay, lateness):
    """Return `COUNT_COLUMNS` for a watermark `delay` and an allowed `lateness`, both in seconds."""
    return advice.curve.filter(watermark_delay_s=delay, allowed_lateness_s=lateness).select(COUNT_COLUMNS).row(0)


def make_delayed_readings(*delays):
    """Return one event at the end of each minute, observed after each of `delays`, in seconds."""
    return [
        make_event(f"e{index}", "a", 60 * index + 59, 60 * index + 59 + delay) for index, delay in enumerate(delays)
    ]


@pytest.mark.parametrize("database", DATABASES)
def test_advise_computes_curve_and_shortest_wait(workspace, database):
    use_database(database, workspace).write_policy(READINGS_CONTRACT).run_replay(
        make_delayed_readings(0, 1, 3.5, 11, 0, 0, 0, 0, 0, 91), final=True
    )
    (advice,) = advise(workspace.ledger, target=0.8)
    assert advice.delays.events == 10
    assert advice.delays.median == 0
    assert advice.delays.p90 == 11
    assert advice.delays.longest == 91
    first_results = advice.curve.filter(allowed_lateness_s=0)
    expected_corrections_by_delay = {0: 3, 1: 3, 2: 3, 3: 2, 5: 2, 10: 1, 30: 1, 60: 1, 120: 0}
    assert dict(first_results.select("watermark_delay_s", "first_corrected").rows()) == expected_corrections_by_delay
    assert get_predicted_counts(advice, 30, 60) == (10, 1, 10, 0)
    recommendation = advice.recommendation
    assert vars(recommendation.first) == {"seconds": 3, "scopes": 10, "corrected": 2}
    assert recommendation.scopes_needed == 14
    assert not recommendation.has_enough_evidence
    assert advise(workspace.ledger, target=0.7)[0].recommendation.has_enough_evidence


def test_advise_matches_replays_of_devices_example(workspace):
    events = copy_example(workspace, "devices").directory / "events.jsonl"
    workspace.run_replay(events, step_bytes=20_000)
    (advice,) = advise(workspace.ledger, watermark_delays=["0s", "10m"], allowed_latenesses=["20m", "1h"])
    assert get_predicted_counts(advice, 0, 1200) == count_corrections(workspace)
    workspace.ledger = workspace.directory / "longer_waits.db"
    edit_policy(workspace, {'"20m"': '"1h"\nwatermark_delay = "10m"'}).run_replay(events)
    assert get_predicted_counts(advice, 600, 3600) == count_corrections(workspace)


@pytest.mark.long
@requires_public_data
@pytest.mark.parametrize(
    ("session", "max_delay_seconds", "kind"),
    [("d-1", 4.673, '"sequence"'), ("d-2", 3.629, '"cadence"\nevery = "500ms"'), ("d-3", 5.531, '"sequence"')],
)
def test_advise_matches_replays_of_umts_sessions(workspace, session, max_delay_seconds, kind):
    def replay_and_count_corrections(delay, lateness):
        workspace.ledger = workspace.directory / f"{delay}-{lateness}.db"
        waits = f'watermark_delay = "{delay}s"\nallowed_lateness = "{lateness}s"'
        workspace.write_policy(f'kind = {kind}\nwindow = "2s"\n{waits}', UMTS_FIELDS).run_replay(
            PUBLIC_DATA / "ooo-umts" / f"{session}.csv.gz"
        )
        return count_corrections(workspace)

    counts_by_waits = {(0, 1): replay_and_count_corrections(0, 1)}
    (advice,) = advise(workspace.ledger, target=0.99)
    counts_by_waits |= {waits: replay_and_count_corrections(*waits) for waits in ((1, 2), (3, 0))}
    assert advice.delays.longest == max_delay_seconds
    assert {waits: get_predicted_counts(advice, *waits) for waits in counts_by_waits} == counts_by_waits
    assert counts_by_waits[0, 1][1] > counts_by_waits[1, 2][1] > 0


def test_advise_recommends_nothing_without_observation_times(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay(
        [{"subject": "a", "occurredAt": format_time_offset(60 * index)} for index in range(5)]
    )
    (advice,) = advise(workspace.ledger, target=0.5)
    assert advice.delays is None
    assert advice.unmeasured == 5
    assert advice.recommendation is None
    assert "Lateness was never measured" in workspace.run_cli("advise", "--target", "0.5").stdout


def test_advise_command_warns_of_small_sample(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay(make_delayed_readings(0, 91, 0, 0, 0, 0))
    output = workspace.run_cli("advise", "--target", "0.999").stdout
    assert 'watermark_delay = "1m 30s" (0 of 4 scopes corrected later)' in output
    assert "too little evidence: this target takes 2,995 scopes" in output
    assert json.loads(workspace.run_cli("advise", "--json").stdout)[0]["delays"]["longest"] == 91


@pytest.mark.parametrize(
    ("options", "error_pattern"),
    [
        ({"target": 99.9}, "--target is a share above 0 and below 1"),
        ({"contract": "cc"}, 'There is no contract "cc". Did you mean "c"'),
        ({"watermark_delays": ["soon"]}, "--watermark-delay: 'soon' is no duration"),
        ({"allowed_latenesses": ["1500ms"]}, "--allowed-lateness takes whole seconds"),
    ],
)
def test_advise_rejects_invalid_arguments(workspace, options, error_pattern):
    workspace.write_policy(READINGS_CONTRACT).run_replay([make_event("1", "a", 1)])
    with pytest.raises(UsageError, match=error_pattern):
        advise(workspace.ledger, **options)
