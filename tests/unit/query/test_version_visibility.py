"""Where versions of a policy meet, each time counts once: under the highest version that has assessed it."""

import json
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from coverage_engine import Ledger, Selection, UsageError, load_policy, reassess
from coverage_engine.cli.app import app
from coverage_engine.ledger.heartbeats import write_heartbeat
from coverage_engine.query.wait import wait_for_scopes
from tests.helpers.api_client import ApiClient
from tests.helpers.audit import fetch_rows
from tests.helpers.format1 import restore_fixture
from tests.helpers.grafana import run_grafana_queries
from tests.helpers.services import create_database
from tests.helpers.workspace import format_time_offset, make_event, parse_time_offset

CADENCE = 'kind = "cadence"\nwindow = "{}"\nevery = "30s"\nallowed_lateness = "1m"\nexpected = "roster.csv"'
BATCHES = 'kind = "population"\ndeclared_by = "declared"\ngroup_by = "{}"\nallowed_lateness = "1m"'
LOST_SLOTS = {1, 4, 5, 11, 17}
READINGS = [make_event(f"e{slot}", "a", 30 * slot) for slot in range(21) if slot not in LOST_SLOTS]


def replay_version(workspace, version, window, records=READINGS, **options):
    workspace.write_file("roster.csv", "subject\na\n")
    workspace.write_policy(CADENCE.format(window), version=version).run_replay(
        records, **{"until": format_time_offset(600)} | options
    )


def list_windows(scopes):
    return sorted((row["policy_version"], parse_time_offset(row["window_start"])) for row in scopes)


def sum_missing(items):
    return sum(row["missing"] or 0 for row in items if row.get("status") != "open")


def assert_readers_agree(workspace, missing_count):
    """Returns the current assessments, once every reader has given the same ones, or their totals."""
    api, current = ApiClient(workspace), workspace.query_ledger("assessments", current=True)
    ids = sorted(row["id"] for row in current)
    assert sum_missing(current) == missing_count
    assert sorted(id_ for (id_,) in fetch_rows(workspace, "SELECT id FROM current_assessments")) == ids
    assert sorted(row["id"] for row in api.get_all_items("assessments", limit=3)) == ids
    revision_ids = sorted(id_ for (id_,) in fetch_rows(workspace, "SELECT id FROM current_revisions"))
    assert revision_ids == sorted(row["id"] for row in workspace.query_ledger("history"))
    assert len(revision_ids) == sum(row["revision"] for row in current)
    for options in ({}, {"limit": 1}, {"every": "1h"}):
        rollups = api.get_all_items("rollups", **options)
        assert sum_missing(rollups) == missing_count
        assert sum(row["scopes"] for row in rollups) == len(current)
    scopes = Counter(row["policy_version"] for row in current + workspace.query_ledger("open_scopes"))
    status = json.loads(CliRunner().invoke(app, ["status", "--json", "--ledger", str(workspace.ledger)]).stdout)[
        "histories"
    ]
    assert +Counter({history["policy_version"]: sum(history["scopes"].values()) for history in status}) == scopes
    assert sum_missing(row for history in status for row in history["contracts"]) == missing_count
    assert sum_missing(workspace.query_ledger("scope_counts")) == missing_count
    (overview,) = api.get("overview")["items"]
    assert f" {sum(row['verdict'] == 'incomplete' for row in current)} incomplete" in overview["questions"][3]["detail"]
    return current


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(("old_window", "new_window"), [("1m", "5m"), ("5m", "1m"), ("2m", "5m")])
def test_window_change_does_not_double_count(workspace_per_database, old_window, new_window):
    replay_version(workspace_per_database, 1, old_window)
    reassess(
        load_policy(workspace_per_database.write_policy(CADENCE.format(new_window), version=2).policy),
        workspace_per_database.ledger,
    )
    current = assert_readers_agree(workspace_per_database, len(LOST_SLOTS))
    assert {row["policy_version"] for row in current} == {2}
    assert sum_missing(workspace_per_database.query_ledger("scope_counts", Selection(version=1))) == len(LOST_SLOTS)
    assert sum_missing(ApiClient(workspace_per_database).get_all_items("rollups", version=1)) == len(LOST_SLOTS)


def test_lower_version_is_current_for_windows_not_yet_reassessed(workspace_per_database):
    replay_version(workspace_per_database, 1, "1m")
    replay_version(workspace_per_database, 2, "5m", until=format_time_offset(400))
    current = assert_readers_agree(workspace_per_database, len(LOST_SLOTS))
    assert list_windows(current) == [*((1, start) for start in range(300, 600, 60)), (2, 0)]
    earlier = workspace_per_database.query_ledger("assessments", Selection(as_of=format_time_offset(299)), current=True)
    assert list_windows(earlier) == [(1, start) for start in range(0, 240, 60)]
    for as_of, missing_count in ((299, 3), (300, 3), (360, 4)):
        assert (
            sum_missing(ApiClient(workspace_per_database).get_all_items("rollups", as_of=format_time_offset(as_of)))
            == missing_count
        )
    (overview,) = ApiClient(workspace_per_database).get("overview", as_of=format_time_offset(360))["items"]
    assert "2 incomplete" in overview["questions"][3]["detail"]


def test_lower_version_is_current_before_higher_version_start_despite_late_event(workspace_per_database):
    replay_version(workspace_per_database, 1, "1m")
    later = [record for record in READINGS if record["occurredAt"] >= format_time_offset(300)]
    replay_version(workspace_per_database, 2, "5m", [*later, make_event("late", "a", 30, 310)])
    current = assert_readers_agree(workspace_per_database, len(LOST_SLOTS))
    assert list_windows(current) == [*((1, start) for start in range(0, 300, 60)), (2, 300)]
    with Ledger(workspace_per_database.ledger) as ledger:
        assert wait_for_scopes(ledger, Selection(contract="c", window=format_time_offset(60)), None, 0).is_met
        with pytest.raises(UsageError, match="No window starts"):
            wait_for_scopes(ledger, Selection(contract="c", window=format_time_offset(360)), None, 0)


@pytest.mark.long
def test_group_by_change_does_not_double_count(workspace_per_database):
    def create_batch(number):
        keys, start = {"file": f"f{number}", "run": f"r{number}"}, 100 * number
        subjects = [f"a{number}", f"b{number}"]
        declaration = make_event(
            f"d{number}", None, start, type="declared", subjects=subjects, deadline=format_time_offset(start + 50)
        )
        return [declaration | keys, make_event(f"e{number}", subjects[0], start + 1) | keys]

    workspace, records = workspace_per_database, [record for number in range(3) for record in create_batch(number)]
    workspace.write_policy(BATCHES.format("file")).run_replay(records, until=format_time_offset(400))
    workspace.write_policy(BATCHES.format("run"), version=2).run_replay(records, until=format_time_offset(160))
    assert sorted(row["group"] for row in assert_readers_agree(workspace, 3)) == ["f2", "r0", "r1"]
    workspace.run_replay(records, final=True)
    assert sorted(row["group"] for row in assert_readers_agree(workspace, 3)) == ["r0", "r1", "r2"]
    with Ledger(workspace.ledger) as ledger:
        assert wait_for_scopes(ledger, Selection(contract="c"), None, 0).counts["missing"] == 3


def test_metrics_of_two_running_versions_do_not_double_count(workspace):
    replay_version(workspace, 1, "1m")
    with Ledger(workspace.ledger) as ledger:
        state = {"state": "running", "problems": [], "partitions": [], "outlets": []}
        replay_version(workspace, 2, "5m", until=format_time_offset(400))
        write_heartbeat(ledger.database, load_policy(workspace.write_policy(CADENCE.format("1m")).policy), state)
    families = {
        family.name: family
        for family in text_string_to_metric_families(ApiClient(workspace).client.get("/metrics").text)
    }
    missing = Counter()
    for sample in families["coverage_missing"].samples:
        missing[sample.labels["version"]] += sample.value * (sample.labels["status"] != "open")
    assert missing == {"1": 2, "2": 3}


@pytest.mark.parametrize("name", ["sequence", "lifecycle", "population-roster", "population-batch"])
def test_the_migration_records_each_assessed_window(workspace_per_database, name):
    restore_fixture(workspace_per_database, name)
    first_results = {}
    for row in workspace_per_database.query_ledger("assessments"):
        first_results.setdefault((row["contract"], row["id"].split("/")[-2]), row["known_at"])
    windows = fetch_rows(workspace_per_database, "SELECT contract, window_key, window_end FROM assessed_windows")
    is_windowed = name != "population-batch"
    assert {(contract, str(start // 10**6)) for contract, start, _ in windows} == set(
        first_results if is_windowed else ()
    )
    assert all(start < end for _, start, end in windows)
    assert {bool(flag) for (flag,) in fetch_rows(workspace_per_database, "SELECT is_windowed FROM contracts")} == {
        is_windowed
    }


@pytest.mark.services
def test_grafana_totals_do_not_double_count_versions(workspace):
    workspace.ledger = create_database()
    records = [*READINGS, make_event("late", "a", 30, 400)]
    replay_version(workspace, 1, "1m", records)
    replay_version(workspace, 2, "5m", records)
    results = run_grafana_queries(workspace, "test", "c")
    assert sum(missing for _, missing, _ in results["Missing, by deadline"]) == len(LOST_SLOTS) - 1
    assert sum(before + after for _, before, after in results["Corrections"]) == 1
