"""Runs the alert rules over committed ticks. Alerts and the sink offset are stored in one transaction."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...ledger.alert_store import Alert, AlertScopeKey, AlertStore, DeliveryStore, delete_orphaned_deliveries
from ...ledger.db.base import Database
from ...ledger.db.connect import LedgerLocation
from ...ledger.history import History
from ...ledger.sink_offsets import SinkOffsetStore
from ...logging_config import log_warning
from ...policy.outputs import Webhook
from ...query.alert_inputs import AlertInputReader
from ...timestamps import SECOND
from ..background_task import BackgroundTask
from ..outbox import OutboxSink

_MAX_ROWS_PER_EVALUATION = 50_000


class AlertEvaluation:
    """Buffers the changes that the ticks in (`after`, `until`] make to the alerts of a history."""

    def __init__(
        self,
        database: Database,
        history: History,
        webhooks: Sequence[Webhook],
        after: int,
        until: int,
        is_suppressed: bool,
    ) -> None:
        self.database, self.history, self._webhooks = database, history, webhooks
        self.alert_store = AlertStore(database)
        self.inputs = AlertInputReader(database, history.history)
        self.after, self.until = after, until
        self.is_suppressed = is_suppressed
        """If True, alerts may be resolved but not fired, as for ticks that a replay stored."""
        self.changed_alerts: dict[str, Alert] = {}
        self.alert_by_scope: dict[AlertScopeKey, str | None] = {}
        """The changed links: each scope's new alert id, or None if it was unlinked."""
        self._fired_alerts: list[Alert] = []

    @property
    def is_initial(self) -> bool:
        """Whether the tick range is empty, as in the first evaluation after the sink starts or reconnects."""
        return self.after == self.until

    def is_condition_active(self, condition: str) -> bool:
        """Returns whether a webhook subscribes to `condition`, or an alert of that condition is still firing."""
        is_selected = any(condition in webhook.on for webhook in self._webhooks)
        return is_selected or self.alert_store.has_firing_alert(self.history.history, condition)

    def can_fire_alert(self, condition: str, contract: str | None, alert_target: str | None = None) -> bool:
        """Returns whether the evaluation is not suppressed, and a webhook subscribes to the described alert.

        `alert_target` is the finding kind if `condition` is "finding", and is ignored otherwise.
        """
        is_selected = any(webhook.matches_alert(condition, contract, alert_target) for webhook in self._webhooks)
        return is_selected and not self.is_suppressed

    def list_firing_alerts(self, condition: str) -> list[Alert]:
        """Returns the stored alerts of `condition` that are still firing after this evaluation's changes."""
        stored_alerts = self.alert_store.list_firing_alerts(self.history.history, condition)
        current_alerts = (self.changed_alerts.get(alert.id, alert) for alert in stored_alerts)
        return [alert for alert in current_alerts if alert.resolved_at is None]

    def get_alert_for_update(self, alert_id: str) -> Alert:
        """Returns the alert, and marks it as changed."""
        if alert_id not in self.changed_alerts:
            self.changed_alerts[alert_id] = self.alert_store.get_alert(alert_id)
        return self.changed_alerts[alert_id]

    def fire_alert(
        self, condition: str, contract: str | None, alert_target: str | None, tick: int, summary: str, **details: Any
    ) -> Alert:
        """Creates and returns an alert of `condition` that fires at `tick`.

        `alert_target` is the finding kind or the flow name, or None for a scope alert. The id is a hash of the history,
        `condition`, `contract`, `alert_target` and `tick`, so a repeated evaluation gives the same id.
        """
        cause = json.dumps([self.history.label, condition, contract, alert_target, tick])
        alert_id = hashlib.sha256(cause.encode()).hexdigest()[:16]
        details_json = json.dumps(details)
        alert = Alert(
            alert_id, self.history.history, condition, contract, alert_target, tick, summary, details_json, tick
        )
        self.changed_alerts[alert_id] = alert
        self._fired_alerts.append(alert)
        return alert

    def resolve_alert(self, alert: Alert, tick: int, resolution: str) -> None:
        """Marks `alert` as resolved at `tick`, with the explanation `resolution`."""
        alert.resolved_at, alert.resolution = tick, resolution
        self.changed_alerts[alert.id] = alert

    def unlink_scope(self, key: AlertScopeKey, alert_id: str) -> Alert:
        """Removes the scope from the alert, and returns the alert. The caller resolves it if `unresolved` is 0."""
        alert = self.get_alert_for_update(alert_id)
        self.alert_by_scope[key] = None
        alert.unresolved -= 1
        return alert

    def save_changes(self) -> None:
        """Writes the changed alerts, new deliveries and scope links to the ledger. The caller opens the transaction."""
        for alert in self.changed_alerts.values():
            self.alert_store.save_alert(alert)
        for webhook in self._webhooks:
            _add_deliveries(self.database, webhook, self._fired_alerts)
        self.alert_store.save_scope_links(self.alert_by_scope)


AlertRule = Callable[[AlertEvaluation], None]
"""Fires, updates and resolves alerts in the evaluation."""


def _add_deliveries(database: Database, webhook: Webhook, alerts: Sequence[Alert]) -> None:
    """Schedules the delivery of those `alerts` that `webhook` selects."""
    for alert in alerts:
        if webhook.matches_alert(alert.condition, alert.contract, alert.about):
            DeliveryStore(database, alert.history, webhook.id).add_delivery(alert.id)


class AlertEvaluator(OutboxSink):
    """The sink that applies `rules` in order, and notifies `senders` of changed alerts."""

    def __init__(
        self,
        ledger: LedgerLocation,
        webhooks: Sequence[Webhook],
        rules: Sequence[AlertRule],
        senders: Sequence[BackgroundTask],
    ) -> None:
        super().__init__("alerts", ledger)
        self._webhooks, self._rules, self._senders = webhooks, rules, senders

    def register_history(self, database: Database, history: History) -> None:
        """Sets `history`, inherits the alerts of lower policy versions, and deletes deliveries to removed webhooks.

        Also schedules all firing alerts for each Alertmanager webhook, including those that predate the webhook.
        """
        super().register_history(database, history)
        alert_store = AlertStore(database)
        alert_store.migrate_alerts(history)
        webhook_ids = [webhook.id for webhook in self._webhooks]
        for webhook_id, count in delete_orphaned_deliveries(database, history.history, webhook_ids).items():
            cause = "The policy has no webhook of this id."
            log_warning("deliveries_dropped", webhook=webhook_id, alerts=count, cause=cause)
        for webhook in self._webhooks:
            if webhook.format == "alertmanager":
                _add_deliveries(database, webhook, alert_store.list_firing_alerts(history.history))

    def _restore_state(self, database: Database) -> None:
        """Loads the sink offset, and runs the initial evaluation, which can resolve alerts but not fire them."""
        super()._restore_state(database)
        self._evaluate_rules(database, self.offset, self.offset, is_suppressed=True)

    def _publish_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        return self._evaluate_in_batches(database, after, until, is_suppressed=False)

    def _skip_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        return self._evaluate_in_batches(database, after, until, is_suppressed=True)

    def _evaluate_in_batches(self, database: Database, after: int, until: int, is_suppressed: bool) -> Iterator[int]:
        """Evaluates the rules over the ticks in (`after`, `until`], and yields the last tick of each batch.

        A batch has at most `_MAX_ROWS_PER_EVALUATION` rows, or a single tick. The final batch yields only if it changed
        an alert.
        """
        inputs = AlertInputReader(database, self.history.history)
        while after < until:
            is_single_tick = until <= after + SECOND
            batch_end = until if is_single_tick else inputs.limit_tick_range(after, until, _MAX_ROWS_PER_EVALUATION)
            has_changes = self._evaluate_rules(database, after, batch_end, is_suppressed)
            after = batch_end
            if has_changes or after < until:
                yield after

    def _evaluate_rules(self, database: Database, after: int, until: int, is_suppressed: bool) -> bool:
        """Evaluates the ticks in (`after`, `until`], and stores the result. Returns whether an alert changed."""
        evaluation = AlertEvaluation(database, self.history, self._webhooks, after, until, is_suppressed)
        for rule in self._rules:
            rule(evaluation)
        if not evaluation.changed_alerts:
            return False
        with database.open_transaction():
            evaluation.save_changes()
            SinkOffsetStore(database, self.history.history).save_offset(self.name, until)
        for sender in self._senders:
            sender.request_poll()
        return True
