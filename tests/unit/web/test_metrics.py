"""The metrics, and the alert rules and the Grafana dashboard that ship with them."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coverage_engine.web.metrics import HELP
from tests.helpers.api_client import ApiClient, replay_nordic
from tests.helpers.grafana import run_grafana_queries
from tests.helpers.services import create_database
from tests.helpers.workspace import CONFIG, format_time_offset, make_event


def test_metrics_count_scopes_without_subject_labels(workspace):
    workspace.write_policy('kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "1m"')
    workspace.run_replay(
        [make_event("1", "meter-1", 1), make_event("2", "meter-2", 2), "{"], until=format_time_offset(130)
    )
    text = ApiClient(workspace).client.get("/metrics").text
    values = {
        (sample.name, *(value for name, value in sorted(sample.labels.items()) if name not in ("policy", "version"))): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert "meter-" not in text
    assert values["coverage_records_total", "refused"] == values["coverage_findings_total", "invalid"] == 1
    assert values["coverage_scopes", "c", "stable", "incomplete"] == 2
    assert [values["coverage_window_missing", "c", window] for window in ("stable", "latest")] == [2, 4]


def test_alert_rules_reference_only_exported_metrics():
    used = set(re.findall(r"\bcoverage_(\w+)", (CONFIG / "monitoring" / "alerts.yml").read_text()))
    assert len(used) > 5
    assert used <= HELP.keys()


@pytest.mark.services
def test_grafana_queries_return_expected_values(workspace):
    workspace.ledger = create_database()
    replay_nordic(workspace, until=format_time_offset(25 * 60))
    results = run_grafana_queries(workspace, "nordic", "receipts")
    assert results["contract"] == [("receipts",)]
    assert results["Incomplete scopes"] == [(1,)]
    assert results["Observed, of what is owed"] == [(pytest.approx(139 / 142),)]
    assert [row[1:] for row in results["Missing, by deadline"] + results["Corrections"]] == [(3, 0), (1, 0)]
