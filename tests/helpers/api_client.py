"""A client for the HTTP API, and example ledgers to serve."""

import os
import random
import subprocess
import warnings
from contextlib import contextmanager

from coverage_engine.web.app import create_app
from coverage_engine.web.auth import AccessPolicy
from tests.helpers.cli import CLI_COMMAND
from tests.helpers.workspace import CONFIG, make_event

with warnings.catch_warnings(action="ignore"):
    from fastapi.testclient import TestClient

TOKEN = "0123456789abcdef"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
NORDIC_SCOPE_ID = "nordic/v3/receipts///batch-0311/0"
FLEET_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\nexpected = "roster.csv"'


class ApiClient:
    """Calls the API of a workspace's ledger in process, and asserts that each request succeeds."""

    def __init__(self, workspace, access=None, url="http://localhost"):
        self.client = TestClient(create_app(workspace.ledger, access or AccessPolicy(token=TOKEN)), url)

    def get(self, path, **parameters):
        response = self.client.get(
            f"/api/v1/{path}", params={name: value for name, value in parameters.items() if value is not None}
        )
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, **body):
        response = self.client.post(f"/api/v1/{path}", json=body, headers=AUTH_HEADERS)
        assert response.status_code == 201, response.text
        return response.json()

    def get_all_items(self, path, **parameters):
        """Return the items of all pages of the list at `path`."""
        items, cursor = [], None
        while True:
            page = self.get(path, cursor=cursor, **parameters)
            assert len(page["items"]) <= parameters.get("limit", 100)
            items += page["items"]
            if (cursor := page["next"]) is None:
                return items


def replay_nordic(workspace, **options):
    workspace.policy = CONFIG / "nordic" / "policy.toml"
    workspace.run_replay(CONFIG / "nordic" / "events.jsonl", **(options or {"final": True}))
    return workspace


def write_fleet_events(workspace, devices=120, minutes=5):
    """Write a fleet's policy, roster and readings, and return the path of the readings.

    Some are lost, late, or later than stable. In the third minute, devices 40 to 59 are down.
    """
    rng, names = random.Random(1), [f"d{number:03}" for number in range(devices)]
    workspace.write_policy(FLEET_CONTRACT).write_file(
        "roster.csv", "subject\n" + "".join(f"{name}\n" for name in names)
    )
    readings = [
        make_event(f"{name}-{second}", name, second, second + rng.choices([0, 45, 130], [90, 7, 3])[0])
        for second in range(1, 60 * minutes, 20)
        for number, name in enumerate([*names, "stranger"])
        if rng.random() > 0.02 and not (40 <= number < 60 and 120 <= second < 180)
    ]
    return workspace.write_file("fleet.jsonl", readings)


@contextmanager
def run_server(workspace, **environment):
    """Run `coverage-engine serve` as a subprocess, and yield its URL."""
    command = [*CLI_COMMAND, "serve", "--ledger", str(workspace.ledger), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            yield server.stdout.readline().split()[-1].rstrip("/")
        finally:
            server.terminate()
    assert server.returncode == 0
