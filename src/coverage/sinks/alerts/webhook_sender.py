"""Delivers alerts to one webhook, one message each, in order and with unlimited retries."""

import threading
import time
from collections import Counter
from collections.abc import Iterator

from ...clock import get_wall_clock
from ...errors import CoverageError
from ...ledger.acknowledgements import ActiveAcknowledgements
from ...ledger.alert_store import AlertStore, DeliveryStore
from ...ledger.db.base import Database
from ...ledger.db.connect import LedgerLocation
from ...policy.outputs import Webhook
from ..background_task import BackgroundTask, PartialDeliveryError
from .payloads import PAYLOAD_BUILDERS, Notification
from .webhook_client import RequestRejectedError, WebhookClient

_MIN_INTERVAL_SECONDS = {"slack": 1.0}
"""Between two requests to one URL, by webhook format."""
_MAX_BLOCKING_ATTEMPTS = 5
"""After this many rejections, a message no longer blocks those of other alerts."""


class BaseWebhookSender(BackgroundTask):
    """The base class of background tasks that send the pending alert deliveries of one webhook."""

    poll_interval_seconds = 2.0

    def __init__(self, ledger: LedgerLocation, webhook: Webhook, client: WebhookClient) -> None:
        super().__init__(f"webhook {webhook.id}", ledger)
        self._webhook, self._client = webhook, client

    def _restore_state(self, database: Database) -> None:
        self._alert_store = AlertStore(database)
        self._delivery_store = DeliveryStore(database, self.history.history, self._webhook.id)

    def _wait_until(self, monotonic_seconds: float) -> None:
        """Blocks until `time.monotonic()` reaches `monotonic_seconds`. Raises `CoverageError` if terminated."""
        if self._terminated.wait(max(0, monotonic_seconds - time.monotonic())):
            raise CoverageError("Stopped while waiting for the receiver's rate limit.")


class RateLimiter:
    """The rate limit state that all webhooks with the same URL share.

    A sender holds `lock` during each request, and sends none before `next_request_at`.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.next_request_at = 0.0
        """In seconds of the monotonic clock."""


class WebhookSender(BaseWebhookSender):
    """Delivers alerts to a `json` or `slack` webhook, with one HTTP request for each `Notification`."""

    def __init__(
        self, ledger: LedgerLocation, webhook: Webhook, client: WebhookClient, rate_limiter: RateLimiter
    ) -> None:
        super().__init__(ledger, webhook, client)
        self._rate_limiter = rate_limiter
        self._rejection_counts: Counter[str] = Counter()

    def _process_pending(self, database: Database) -> Iterator[None]:
        """Sends all due notifications, and yields after each successful one.

        An alert with a non-blocking rejection is skipped, and `PartialDeliveryError` is raised after the others.
        """
        self._wait_until(self._client.retry_at)
        remind_before = get_wall_clock() - self._webhook.repeat if self._webhook.repeat else 0
        rejection_by_alert: dict[str, CoverageError] = {}
        while notifications := [
            notification
            for notification in self._read_due_notifications(database, remind_before)
            if notification.alert.id not in rejection_by_alert
        ]:
            # During a backlog, new alerts and acknowledgements take effect at the next read.
            next_read_at = time.monotonic() + self.poll_interval_seconds
            for notification in notifications:
                if notification.alert.id in rejection_by_alert:
                    continue
                if rejection := self._deliver_notification(notification):
                    rejection_by_alert[notification.alert.id] = rejection
                else:
                    yield
                if time.monotonic() > next_read_at:
                    break
        if rejection_by_alert:
            first_rejection = next(iter(rejection_by_alert.values()))
            raise PartialDeliveryError(str(first_rejection))

    def _read_due_notifications(self, database: Database, remind_before: int) -> list[Notification]:
        """Returns the state changes in chronological order, then the reminders with the longest overdue first.

        An alert that was last sent by the wall-clock time `remind_before` gets a reminder.
        """
        due_deliveries = self._delivery_store.list_due_deliveries(remind_before)
        if not due_deliveries:
            return []
        sent_at_by_alert = {alert_id: sent_at for alert_id, sent_at, _ in due_deliveries}
        acknowledgements = ActiveAcknowledgements(database)
        changes, reminders = [], []
        for alert in self._alert_store.get_alerts(sent_at_by_alert):
            sent_at, is_resolved = sent_at_by_alert[alert.id], alert.resolved_at is not None
            is_silenced = acknowledgements.find_alert_acknowledgement(self.history.policy_id, alert.id, alert.contract)
            if sent_at and is_resolved:
                changes.append(Notification(alert, is_resolution=True))
            elif is_silenced:
                if is_resolved:  # it fired and was resolved within the silence
                    self._delivery_store.delete_deliveries([alert.id])
            elif sent_at:
                reminders.append(Notification(alert, last_sent_at=sent_at))
            else:
                changes.append(Notification(alert))
                if is_resolved:
                    changes.append(Notification(alert, is_resolution=True))
        changes.sort(key=lambda notification: (notification.tick, notification.is_resolution, notification.alert.id))
        reminders.sort(key=lambda notification: notification.last_sent_at or 0)
        return changes + reminders

    def _deliver_notification(self, notification: Notification) -> RequestRejectedError | None:
        """Sends `notification`, records the delivery in the ledger, and returns None.

        Returns the rejection instead if the body is invalid or `_MAX_BLOCKING_ATTEMPTS` is reached, so that the caller
        can continue with other alerts. Raises any other failure.
        """
        try:
            self._post_notification(notification)
        except RequestRejectedError as error:
            self._rejection_counts[notification.id] += 1
            if error.is_body_invalid or self._rejection_counts[notification.id] >= _MAX_BLOCKING_ATTEMPTS:
                return error
            raise
        del self._rejection_counts[notification.id]
        if notification.is_resolution:
            self._delivery_store.delete_deliveries([notification.alert.id])
        else:
            self._delivery_store.mark_deliveries_sent([notification.alert.id])
        return None

    def _post_notification(self, notification: Notification) -> None:
        """Waits for the rate limit, posts `notification` to the webhook, and sets the time of the next request."""
        payload = PAYLOAD_BUILDERS[self._webhook.format](notification, self.history)
        with self._rate_limiter.lock:
            self._wait_until(self._rate_limiter.next_request_at)
            try:
                self._client.send_request("POST", self._client.url, notification.id, payload)
            finally:
                interval_end = time.monotonic() + _MIN_INTERVAL_SECONDS.get(self._webhook.format, 0)
                self._rate_limiter.next_request_at = max(interval_end, self._client.retry_at)
