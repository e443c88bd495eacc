"""Keeps an Alertmanager's alerts and silences equal to the ledger's alerts and acknowledgements.

Alertmanager reports an alert as resolved once its `endsAt` has passed, so a firing alert has an `endsAt` in the far
future. It keeps alerts only in memory, so all are resent every `repeat`.
"""

import json
import uuid
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from ...clock import get_wall_clock
from ...errors import CoverageError, UsageError
from ...ledger.acknowledgements import Acknowledgement, ActiveAcknowledgements, list_acknowledgements
from ...ledger.alert_store import Alert
from ...ledger.db.base import Database
from ...ledger.db.connect import LedgerLocation
from ...policy.outputs import Webhook
from ...timestamps import DAY, MINUTE, SECOND, ceil_to_tick, format_timestamp, from_datetime
from ..background_task import PartialDeliveryError
from .webhook_client import RequestRejectedError, WebhookClient
from .webhook_sender import BaseWebhookSender

_FAR_FUTURE_TIMESTAMP = 84_006 * DAY  # 2200-01-01, within the range of Go's nanosecond timestamps
_DEFAULT_REPEAT_MICROSECONDS = MINUTE
_RESOLVED_RETENTION_MICROSECONDS = 5 * MINUTE  # for how long Alertmanager's API expects clients to resend a resolution
_ALERTS_PER_BATCH = 200
_SILENCE_CREATOR = "coverage-engine"

SilenceKey = tuple[str, int, str]
"""The alert id, the end in seconds since the epoch, and the comment."""


class AlertmanagerSender(BaseWebhookSender):
    """Sends alerts in batches to the Alertmanager API v2, and mirrors acknowledgements as silences."""

    def __init__(self, ledger: LedgerLocation, webhook: Webhook, client: WebhookClient) -> None:
        super().__init__(ledger, webhook, client)
        self._url = urlsplit(client.url)
        if not self._url.path.rstrip("/").endswith("/alerts"):
            raise UsageError(f'webhook "{webhook.id}": with format = "alertmanager", url must end in /api/v2/alerts.')
        self._next_sync_at = 0
        self._synced_acknowledgements: set[Acknowledgement] = set()
        self._sent_resolution_ids: set[str] = set()

    def _process_pending(self, database: Database) -> Iterator[None]:
        """Sends the changed alerts, or all alerts after a resolution, an acknowledgement change or `repeat`."""
        self._wait_until(self._client.retry_at)
        acknowledgements, now = ActiveAcknowledgements(database), get_wall_clock()
        policy_acknowledgements = acknowledgements.get_policy_acknowledgements(self.history.policy_id)
        due_deliveries = self._delivery_store.list_due_deliveries()
        resolved_at_by_alert = {alert_id: resolved_at for alert_id, _, resolved_at in due_deliveries}
        changed_ids = resolved_at_by_alert.keys() - self._sent_resolution_ids
        # A restarted Alertmanager that got only a resolution would report the whole group as resolved.
        has_resolution = any(resolved_at_by_alert[alert_id] is not None for alert_id in changed_ids)
        if has_resolution or now >= self._next_sync_at or policy_acknowledgements != self._synced_acknowledgements:
            self._next_sync_at = 0  # a failed attempt is repeated in full
            self._sync_alerts(database, self._delivery_store.list_alert_ids(), acknowledgements)
            self._next_sync_at = now + (self._webhook.repeat or _DEFAULT_REPEAT_MICROSECONDS)
            self._synced_acknowledgements = policy_acknowledgements
        elif changed_ids:
            self._sync_alerts(database, changed_ids, acknowledgements)
        yield

    def _sync_alerts(
        self, database: Database, alert_ids: Collection[str], acknowledgements: ActiveAcknowledgements
    ) -> None:
        """Posts the alerts `alert_ids` to Alertmanager, and updates their silences to match `acknowledgements`.

        Silences are created before the post and expired after it, so that an acknowledged alert never notifies.
        Deliveries of alerts that were resolved before the retention period are deleted.
        """
        alerts = self._alert_store.get_alerts(alert_ids)
        alerts.sort(key=lambda alert: (alert.resolved_at is not None, alert.fired_at, alert.id))
        resolved = [alert for alert in alerts if alert.resolved_at is not None]
        try:
            obsolete_silence_ids = self._create_silences(database, alerts, acknowledgements)
        except CoverageError as error:
            self._post_alerts([alert for alert in alerts if not self._get_acknowledgement(alert, acknowledgements)])
            raise PartialDeliveryError(f"Cannot update Alertmanager's silences: {error}") from None
        self._post_alerts(alerts)
        for silence_id in obsolete_silence_ids:
            self._send_request("DELETE", f"silence/{quote(silence_id, safe='')}")
        if obsolete_silence_ids:  # Alertmanager discards a resolution that it flushes during a silence
            self._post_alerts(resolved)
        self._sent_resolution_ids |= {alert.id for alert in resolved}
        retention_start = get_wall_clock() - _RESOLVED_RETENTION_MICROSECONDS
        if expired_ids := [alert.id for alert in resolved if (alert.resolved_at or 0) < retention_start]:
            self._delivery_store.delete_deliveries(expired_ids)
            self._sent_resolution_ids.difference_update(expired_ids)

    def _post_alerts(self, alerts: list[Alert]) -> None:
        """Posts `alerts` to Alertmanager in batches, and marks them as sent.

        A batch rejected as invalid is bisected, so that the valid alerts are still delivered. If any alert is rejected,
        `PartialDeliveryError` is raised at the end.
        """
        batches = [alerts[index : index + _ALERTS_PER_BATCH] for index in range(0, len(alerts), _ALERTS_PER_BATCH)]
        rejection = None
        while batches:
            batch = batches.pop(0)
            try:
                self._send_request("POST", "alerts", [self._build_postable_alert(alert) for alert in batch])
            except RequestRejectedError as error:
                if not error.is_body_invalid:
                    raise
                if middle := len(batch) // 2:
                    batches[:0] = batch[:middle], batch[middle:]
                else:
                    rejection = PartialDeliveryError(f"Alert {batch[0].id}: {error}")
            else:
                self._delivery_store.mark_deliveries_sent([alert.id for alert in batch])
        if rejection:
            raise rejection

    def _build_postable_alert(self, alert: Alert) -> dict[str, Any]:
        """Returns `alert` as a `postableAlert` of the Alertmanager API."""
        now = get_wall_clock()
        labels = {
            "alertname": "Coverage" + alert.condition.title().replace("_", ""),
            "policy": self.history.policy_id,
            "contract": alert.contract,
            "about": alert.about,
            "alert_id": alert.id,
        }
        annotations = {"summary": alert.summary, "resolution": alert.resolution}
        ends_at = _FAR_FUTURE_TIMESTAMP if alert.resolved_at is None else min(alert.resolved_at, now)
        return {
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": {name: value for name, value in annotations.items() if value},
            "startsAt": format_timestamp(min(alert.fired_at, ends_at, now)),
            "endsAt": format_timestamp(ends_at),
        }

    def _get_acknowledgement(self, alert: Alert, acknowledgements: ActiveAcknowledgements) -> Acknowledgement | None:
        """Returns the active acknowledgement of `alert`, or None if there is none or the alert is resolved."""
        return (
            None
            if alert.resolved_at is not None
            else acknowledgements.find_alert_acknowledgement(self.history.policy_id, alert.id, alert.contract)
        )

    def _create_silences(
        self, database: Database, alerts: list[Alert], acknowledgements: ActiveAcknowledgements
    ) -> list[str]:
        """Creates the missing silences of `alerts`, one per alert. Returns the ids of their obsolete silences."""
        targets = {
            acknowledgement.alert or acknowledgement.contract
            for acknowledgement in list_acknowledgements(database, self.history.policy_id)
        }
        candidates = {alert.id: alert for alert in alerts if alert.id in targets or alert.contract in targets - {None}}
        if not candidates:
            return []
        expected: set[SilenceKey] = set()
        for alert in candidates.values():
            if acknowledgement := self._get_acknowledgement(alert, acknowledgements):
                ends_at = ceil_to_tick(min(acknowledgement.until or _FAR_FUTURE_TIMESTAMP, _FAR_FUTURE_TIMESTAMP))
                expected.add(
                    (alert.id, ends_at // SECOND, f"Acknowledged by {acknowledgement.author}: {acknowledgement.reason}")
                )
        existing = self._fetch_silences()
        for alert_id, end_second, comment in sorted(expected.difference(existing.values())):
            labels = {"policy": self.history.policy_id, "alert_id": alert_id}
            silence = {
                "matchers": [{"name": name, "value": value, "isRegex": False} for name, value in labels.items()],
                # Alertmanager moves a past start to its own current time, whatever the skew between the clocks.
                "startsAt": format_timestamp(get_wall_clock() - DAY),
                "endsAt": format_timestamp(end_second * SECOND),
                "createdBy": _SILENCE_CREATOR,
                "comment": comment,
            }
            self._send_request("POST", "silences", silence)
        return [silence_id for silence_id, key in existing.items() if key[0] in candidates and key not in expected]

    def _fetch_silences(self) -> dict[str, SilenceKey]:
        """Returns the unexpired silences that the engine created for this policy, by silence id."""
        policy_filter = f"policy={json.dumps(self.history.policy_id, ensure_ascii=False)}"
        response = self._send_request("GET", "silences", query=urlencode({"filter": policy_filter}))
        silences = {}
        try:
            for silence in json.loads(response):
                if silence["createdBy"] == _SILENCE_CREATOR and silence["status"]["state"] != "expired":
                    labels = {matcher["name"]: matcher["value"] for matcher in silence["matchers"]}
                    ends_at = from_datetime(datetime.fromisoformat(silence["endsAt"]))
                    silences[silence["id"]] = (labels.get("alert_id", ""), ends_at // SECOND, silence["comment"])
        except (ValueError, KeyError, TypeError):
            raise CoverageError("The response to GET silences is not a list of silences.") from None
        return silences

    def _send_request(self, method: str, resource: str, payload: Any = None, query: str = "") -> bytes:
        """Sends an HTTP request to `resource`, a path relative to the API's base. Returns the body of a GET."""
        path = self._url.path.rstrip("/").removesuffix("alerts") + resource
        url = self._url._replace(path=path, query="&".join(filter(None, (self._url.query, query)))).geturl()
        # Each request carries the current state, so it gets a unique idempotency key.
        return self._client.send_request(method, url, f"{resource.partition('/')[0]}-{uuid.uuid4().hex[:16]}", payload)
