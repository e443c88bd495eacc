"""Alerts, the scopes that keep them firing, and their deliveries to webhooks. None of these is part of a history."""

import json
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, fields
from typing import Any, NamedTuple

import polars as pl

from ..clock import get_wall_clock
from ..timestamps import format_timestamp
from .db.base import Database, build_upsert_clause, quote_identifiers
from .history import History


@dataclass
class Alert:
    """An alert's state, stored as one row of `alerts`. The field names are the column names.

    Times are microseconds since the epoch. The alert is firing while `resolved_at` is None.
    """

    id: str
    history: int
    condition: str
    contract: str | None
    about: str | None
    """The alert's target: the finding kind or the flow name, if its condition has one."""
    fired_at: int
    summary: str
    details: str
    """The alert's details as JSON text. Like `summary`, they describe the state at `fired_at`."""
    last_at: int
    """The last tick that increased `count`."""
    count: int = 0
    """The number of scopes or records that the alert has covered since it fired."""
    unresolved: int = 0
    """The number of linked scopes that still meet the alert's condition."""
    resolved_at: int | None = None
    resolution: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the alert's public fields as JSON values."""
        return {
            "id": self.id,
            "status": "firing" if self.resolved_at is None else "resolved",
            **{name: getattr(self, name) for name in ("condition", "contract", "about", "summary", "resolution")},
            "fired_at": format_timestamp(self.fired_at),
            "resolved_at": None if self.resolved_at is None else format_timestamp(self.resolved_at),
            "count": self.count,
            "details": json.loads(self.details),
        }


class AlertScopeKey(NamedTuple):
    """The primary key of `alert_scopes`, which links each failing scope to its alert."""

    history: int
    contract: str
    window_key: int
    group: str
    tenant: str
    environment: str
    condition: str


_ALERT_COLUMNS = [field.name for field in fields(Alert)]


class AlertStore:
    """Reads and writes the tables `alerts` and `alert_scopes`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def _select_alerts(self, predicate: str, *parameters: Any) -> list[Alert]:
        """Returns the alerts that match the SQL `predicate`, whose placeholders are bound to `parameters`."""
        sql = f"SELECT {quote_identifiers(_ALERT_COLUMNS)} FROM alerts WHERE {predicate}"
        return [Alert(*row) for row in self._database.fetch_all(sql, parameters)]

    def get_alert(self, alert_id: str) -> Alert:
        """Returns the alert with the id `alert_id`, which must exist."""
        (alert,) = self._select_alerts("id = ?", alert_id)
        return alert

    def get_alerts(self, alert_ids: Collection[str]) -> list[Alert]:
        """Returns the stored alerts whose id is in `alert_ids`, in no particular order."""
        return self._select_alerts(*self._database.build_in_predicate("id", alert_ids))

    def list_firing_alerts(self, history_id: int, condition: str | None = None) -> list[Alert]:
        """Returns the unresolved alerts of `condition`, or of all conditions if it is None."""
        if condition is None:
            return self._select_alerts("history = ? AND resolved_at IS NULL", history_id)
        return self._select_alerts("history = ? AND condition = ? AND resolved_at IS NULL", history_id, condition)

    def list_newest_alerts(self, history_ids: Collection[int], only_firing: bool, limit: int) -> list[Alert]:
        """Returns up to `limit` alerts of `history_ids`, newest first. `only_firing` excludes resolved alerts."""
        predicate = f"history IN ({', '.join(map(str, history_ids)) or 'NULL'})"
        if only_firing:
            predicate += " AND resolved_at IS NULL"
        return self._select_alerts(f"{predicate} ORDER BY fired_at DESC, id LIMIT ?", limit)

    def has_firing_alert(self, history_id: int, condition: str) -> bool:
        """Returns whether the history `history_id` has an unresolved alert of `condition`."""
        sql = "SELECT 1 FROM alerts WHERE history = ? AND condition = ? AND resolved_at IS NULL LIMIT 1"
        return bool(self._database.fetch_all(sql, (history_id, condition)))

    def has_unresolved_alert_fired_between(self, history_id: int, after: int, until: int) -> bool:
        """Returns whether an unresolved alert has its `fired_at` in (`after`, `until`]."""
        sql = "SELECT 1 FROM alerts WHERE history = ? AND resolved_at IS NULL AND fired_at > ? AND fired_at <= ?"
        return bool(self._database.fetch_all(sql, (history_id, after, until)))

    def save_alert(self, alert: Alert) -> None:
        """Inserts `alert`, or replaces the stored alert that has the same id."""
        placeholders = ", ".join("?" * len(_ALERT_COLUMNS))
        insert = f"INSERT INTO alerts ({quote_identifiers(_ALERT_COLUMNS)}) VALUES ({placeholders})"
        self._database.execute(insert + build_upsert_clause(_ALERT_COLUMNS, ["id"]), astuple(alert))

    def migrate_alerts(self, history: History) -> None:
        """Moves the firing alerts and the deliveries of lower policy versions to `history`. Call it in a transaction.

        Their rows in `alert_scopes` keep the lower version's history id until `AlertReconciler` re-evaluates them.
        """
        is_lower_version = "history IN (SELECT history FROM histories WHERE policy_id = ? AND policy_version < ?)"
        version = (history.policy_id, history.policy_version)
        self._database.execute(
            f"""INSERT INTO deliveries SELECT ?, webhook, alert, told_at FROM deliveries WHERE {is_lower_version}
                ON CONFLICT DO NOTHING""",
            (history.history, *version),
        )
        self._database.execute(f"DELETE FROM deliveries WHERE {is_lower_version}", version)
        self._database.execute(
            f"UPDATE alerts SET history = ? WHERE {is_lower_version} AND resolved_at IS NULL",
            (history.history, *version),
        )

    def list_alerting_windows(self, history_id: int) -> list[tuple[str, int, str]]:
        """Returns (contract, window key, condition) for each window that has a scope linked to an alert."""
        sql = "SELECT DISTINCT contract, window_key, condition FROM alert_scopes WHERE history = ?"
        return self._database.fetch_all(sql, (history_id,))

    def read_scope_links(
        self, history_id: int, contract: str, window_key: int, condition: str, groups: Collection[str] | None = None
    ) -> dict[AlertScopeKey, str]:
        """Returns the alert id of each linked scope of one window. `groups` limits the scopes, unless it is None."""
        sql = f"""SELECT {quote_identifiers(AlertScopeKey._fields)}, alert FROM alert_scopes
            WHERE history = ? AND contract = ? AND window_key = ? AND condition = ?"""
        parameters = [history_id, contract, window_key, condition]
        if groups is not None:
            is_in_groups, groups_parameter = self._database.build_in_predicate('"group"', groups)
            sql += f" AND {is_in_groups}"
            parameters.append(groups_parameter)
        return {AlertScopeKey(*key): alert_id for *key, alert_id in self._database.fetch_all(sql, parameters)}

    def save_scope_links(self, alert_by_scope: Mapping[AlertScopeKey, str | None]) -> None:
        """Links each scope to its alert id, and deletes the link of a scope whose id is None."""
        if not alert_by_scope:
            return
        key_columns = list(AlertScopeKey._fields)
        rows = [(*key, alert_id) for key, alert_id in alert_by_scope.items()]
        links = pl.DataFrame(rows, [*key_columns, "alert"], orient="row", infer_schema_length=None)
        self._database.insert_rows("alert_scopes", links.drop_nulls("alert"), key_columns)
        if (unlinked := links.filter(pl.col("alert").is_null())).height:
            self._database.delete_rows("alert_scopes", unlinked.select(key_columns))


class DeliveryStore:
    """Tracks, in the table `deliveries`, which alerts were sent to one webhook and when.

    An alert has a row until its resolution has been delivered.
    """

    def __init__(self, database: Database, history_id: int, webhook_id: str) -> None:
        self._database, self._key = database, (history_id, webhook_id)

    def add_delivery(self, alert_id: str) -> None:
        """Inserts an unsent delivery for `alert_id`, unless the alert already has a delivery for this webhook."""
        sql = "INSERT INTO deliveries VALUES (?, ?, ?, NULL) ON CONFLICT DO NOTHING"
        self._database.execute(sql, (*self._key, alert_id))

    def list_alert_ids(self) -> list[str]:
        """Returns the ids of the alerts that have a delivery for this webhook, sent or unsent."""
        sql = "SELECT alert FROM deliveries WHERE history = ? AND webhook = ?"
        return [alert_id for (alert_id,) in self._database.fetch_all(sql, self._key)]

    def list_due_deliveries(self, remind_before: int = 0) -> list[tuple[str, int | None, int | None]]:
        """Returns (alert id, time last sent, `resolved_at`) for each delivery that must be sent now.

        A delivery is due if it is unsent, if its alert is resolved, or if it was last sent at or before
        `remind_before`. Times are microseconds since the epoch.
        """
        sql = """SELECT d.alert, d.told_at, a.resolved_at FROM deliveries d JOIN alerts a ON a.id = d.alert
            WHERE d.history = ? AND d.webhook = ?
            AND (d.told_at IS NULL OR d.told_at <= ? OR a.resolved_at IS NOT NULL)"""
        return self._database.fetch_all(sql, (*self._key, remind_before))

    def mark_deliveries_sent(self, alert_ids: Collection[str]) -> None:
        """Sets the last-sent time (`told_at`) of the deliveries of `alert_ids` to the current wall-clock time."""
        is_listed, ids_parameter = self._database.build_in_predicate("alert", alert_ids)
        sql = f"UPDATE deliveries SET told_at = ? WHERE history = ? AND webhook = ? AND {is_listed}"
        self._database.execute(sql, (get_wall_clock(), *self._key, ids_parameter))

    def delete_deliveries(self, alert_ids: Collection[str]) -> None:
        """Deletes this webhook's deliveries of the alerts `alert_ids`."""
        is_listed, ids_parameter = self._database.build_in_predicate("alert", alert_ids)
        sql = f"DELETE FROM deliveries WHERE history = ? AND webhook = ? AND {is_listed}"
        self._database.execute(sql, (*self._key, ids_parameter))


def delete_orphaned_deliveries(database: Database, history_id: int, webhook_ids: Collection[str]) -> dict[str, int]:
    """Deletes the deliveries to webhooks other than `webhook_ids`. Returns the deleted row count by webhook id."""
    is_configured, ids_parameter = database.build_in_predicate("webhook", webhook_ids)
    from_orphans, parameters = f"FROM deliveries WHERE history = ? AND NOT {is_configured}", (history_id, ids_parameter)
    row_counts = dict(database.fetch_all(f"SELECT webhook, count(*) {from_orphans} GROUP BY 1", parameters))
    database.execute(f"DELETE {from_orphans}", parameters)
    return row_counts
