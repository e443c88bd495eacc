"""The status of each worker, from its last heartbeat."""

import json
from typing import Any

from ..clock import get_wall_clock
from ..ledger.db.base import Database
from ..ledger.heartbeats import HEARTBEAT_INTERVAL_SECONDS
from ..timestamps import SECOND, format_timestamp

_HEARTBEAT_TIMEOUT_MICROSECONDS = 5 * HEARTBEAT_INTERVAL_SECONDS * SECOND
_TERMINAL_STATES = ("stopped", "failed")


def list_workers(database: Database) -> list[dict[str, Any]]:
    """Returns each worker's last heartbeat, ordered by policy and version.

    If the heartbeat has timed out, the `state` is `silent`: the worker has died, or cannot reach the ledger.
    """
    workers = []
    for policy_id, version, reported_at, status_json in database.fetch_all("SELECT * FROM workers ORDER BY 1, 2"):
        worker = {
            "policy_id": policy_id,
            "policy_version": version,
            "reported_at": format_timestamp(reported_at),
            "ledger_error": None,
            **json.loads(status_json),
        }
        has_timed_out = get_wall_clock() - reported_at > _HEARTBEAT_TIMEOUT_MICROSECONDS
        if has_timed_out and worker["state"] not in _TERMINAL_STATES:
            worker["state"] = "silent"
        workers.append(worker)
    return workers
