"""Fuzzes a local server with Schemathesis, with valid and invalid requests from its OpenAPI document."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.api_client import NORDIC_SCOPE_ID, TOKEN, replay_nordic, run_server, write_fleet_events

pytestmark = pytest.mark.fuzzing
# Existing names let most requests get past the validation of their parameters.
SETTINGS = f"""
[dictionaries]
scopes.values = ["{NORDIC_SCOPE_ID}", "test/v1/c///d041/1773216120", "{NORDIC_SCOPE_ID}/2"]
contracts.values = ["receipts", "c"]
policies.values = ["nordic", "test"]
times.values = ["2026-03-11T08:01:30Z", "2026-03-11T08:09:00Z", "1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]

[parameters]
scope = {{ dictionary = "scopes", probability = 0.8 }}
contract = {{ dictionary = "contracts", probability = 0.8 }}
policy = {{ dictionary = "policies", probability = 0.8 }}
as_of = {{ dictionary = "times", probability = 0.8 }}
to = {{ dictionary = "times", probability = 0.8 }}
from = {{ dictionary = "times", probability = 0.8 }}
follow = false
"""


def test_schemathesis_finds_no_server_error(workspace):
    workspace.run_replay(write_fleet_events(workspace, devices=3, minutes=3))
    replay_nordic(workspace).write_file("schemathesis.toml", SETTINGS)
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    with run_server(workspace, COVERAGE_TOKEN=TOKEN) as url:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--checks", checks]
        command += ["--header", f"Authorization: Bearer {TOKEN}", "--seed", "1", "--phases", "fuzzing"]
        command += ["--max-examples", os.environ.get("EXAMPLES", "15")]
        result = subprocess.run(command, cwd=workspace.directory, capture_output=True, text=True, check=False)
    print(result.stdout[-8_000:], result.stderr)
    assert result.returncode == 0
