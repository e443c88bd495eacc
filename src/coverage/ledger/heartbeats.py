"""Stores workers' heartbeats. Each replaces the previous one, and none is part of a history."""

import json
from typing import Any

from ..clock import get_wall_clock
from ..policy import Policy
from .db.base import Database, LedgerError

HEARTBEAT_INTERVAL_SECONDS = 2


def describe_ledger_error(error: BaseException | None) -> dict[str, str | None] | None:
    """Returns a heartbeat's `ledger_error`: the `kind` and `code` of `error`, or None if it is no database error."""
    return {"kind": error.kind, "code": error.code} if isinstance(error, LedgerError) else None


def write_heartbeat(database: Database, policy: Policy, state: dict[str, Any]) -> None:
    """Stores `state`, which must be JSON-serializable, as the current status of the worker that runs `policy`."""
    database.execute(
        "INSERT INTO workers VALUES (?, ?, ?, ?) ON CONFLICT (policy_id, policy_version) "
        "DO UPDATE SET reported_at = excluded.reported_at, state = excluded.state",
        (policy.policy.id, policy.policy.version, get_wall_clock(), json.dumps(state)),
    )
