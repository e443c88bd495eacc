"""The shipped Prometheus rules, evaluated by promtool. Each series has one sample per minute."""

import json
import re
import subprocess

import pytest

from tests.helpers.workspace import CONFIG

pytestmark = pytest.mark.services

RULES_PATH = CONFIG / "monitoring" / "alerts.yml"
TARGET = 'job="any",instance="serve"'
HISTORY = f'{TARGET},policy="p",version="1"'
CONTRACT = f'{HISTORY},contract="c"'
HEALTHY = {
    f"up{{{TARGET}}}": "1x200",
    f"coverage_ledger_up{{{TARGET}}}": "1x200",
    f'coverage_worker_state{{{HISTORY},state="running"}}': "1x200",
    f"coverage_clock_timestamp_seconds{{{HISTORY}}}": "0+60x200",
}
DEAD_SERVE = dict.fromkeys(HEALTHY, "1x5 stale") | {f"up{{{TARGET}}}": "1x5 0x200"}
LIVE_WORKER = {'up{job="any",instance="worker"}': "1x200", 'coverage_ledger_up{job="any",instance="worker"}': "1x200"}
WINDOW_AT_95_PERCENT = {
    f'coverage_window_expected{{{CONTRACT},window="stable"}}': "100x200",
    f'coverage_window_missing{{{CONTRACT},window="stable"}}': "5x200",
}
STALE_FLOW = {f'coverage_flow_fresh{{{HISTORY},flow="f"}}': "0x200"}

# By name: the series that differ from HEALTHY, the minute of evaluation, and the alerts that fire then.
CASES = {
    "healthy": ({}, 15, []),
    "another program is down": ({'up{job="node",instance="host"}': "0x200"}, 15, []),
    "one failed scrape": ({f"up{{{TARGET}}}": "1x13 0 1x10"}, 14, []),
    "serve is dead": (DEAD_SERVE, 15, ["TargetDown", "MetricsAbsent"]),
    "serve is dead for hours beside a live worker": (DEAD_SERVE | LIVE_WORKER, 190, ["TargetDown"]),
    "serve has recovered": ({f"up{{{TARGET}}}": "1x5 0x10 1x10"}, 20, []),
    "serve never started": ({'up{job="coverage-serve",instance="other"}': "0x200"}, 15, ["TargetDown"]),
    "serve left service discovery": (dict.fromkeys(HEALTHY, "1x5 stale"), 15, ["MetricsAbsent"]),
    "ledger is down": ({f"coverage_ledger_up{{{TARGET}}}": "0x200"}, 15, ["LedgerDown"]),
    "worker is silent": ({f'coverage_worker_state{{{HISTORY},state="silent"}}': "1x200"}, 15, ["WorkerDown"]),
    "clock is held": ({f"coverage_clock_timestamp_seconds{{{HISTORY}}}": "0x200"}, 15, ["ClockHeld"]),
    "worker has a problem": ({f"coverage_worker_problems{{{HISTORY}}}": "1x200"}, 15, ["WorkerTroubled"]),
    "webhook is disabled": ({f'coverage_outlet_disabled{{{HISTORY},outlet="w"}}': "1x200"}, 15, ["WebhookDisabled"]),
    "incomplete without a target": (WINDOW_AT_95_PERCENT, 15, ["BelowTarget"]),
    "below target": (WINDOW_AT_95_PERCENT | {f"coverage_target_ratio{{{CONTRACT}}}": "0.99x200"}, 15, ["BelowTarget"]),
    "on target": (WINDOW_AT_95_PERCENT | {f"coverage_target_ratio{{{CONTRACT}}}": "0.95x200"}, 15, []),
    "exactly on a target that 1 - 0.07 misses by rounding": (
        WINDOW_AT_95_PERCENT
        | {f'coverage_window_missing{{{CONTRACT},window="stable"}}': "7x200"}
        | {f"coverage_target_ratio{{{CONTRACT}}}": "0.93x200"},
        15,
        [],
    ),
    "flow is stale": (STALE_FLOW, 15, ["FlowStale"]),
    "flow of a sealed history": (STALE_FLOW | {f"coverage_history_sealed{{{HISTORY}}}": "1x200"}, 15, []),
    "flow is unbooked": ({f'coverage_flows{{{HISTORY},state="unbooked"}}': "1x200"}, 15, ["FlowUnbooked"]),
    "refusal": ({f'coverage_records_total{{{HISTORY},outcome="refused"}}': "0x9 1x9"}, 15, ["RecordsRefused"]),
    "source gap": ({f'coverage_findings_total{{{HISTORY},kind="source_gap"}}': "0x9 1x9"}, 15, ["SourceGap"]),
}


@pytest.mark.parametrize("case", CASES)
def test_exactly_the_expected_alerts_fire(tmp_path, case):
    series, minute, expected_alerts = CASES[case]
    assertion = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="Coverage{name}"}}', "value": 1} for name in expected_alerts],
    }
    input_series = [{"series": name, "values": values} for name, values in (HEALTHY | series).items()]
    test = {"interval": "1m", "input_series": input_series, "promql_expr_test": [assertion]}
    test_path = tmp_path / "test.yml"
    test_path.write_text(json.dumps({"rule_files": [str(RULES_PATH)], "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", test_path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_rule_fires_in_a_case():
    tested_alerts = {name for _, _, expected_alerts in CASES.values() for name in expected_alerts}
    assert set(re.findall(r"- alert: Coverage(\w+)", RULES_PATH.read_text())) == tested_alerts
