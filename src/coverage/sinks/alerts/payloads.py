"""The request bodies of the webhook formats `json` and `slack`."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...ledger.alert_store import Alert
from ...ledger.history import History
from ...timestamps import format_timestamp

_SLACK_HEADINGS = {"firing": "Firing", "reminder": "Still firing", "resolved": "Resolved"}


@dataclass(frozen=True)
class Notification:
    """One message about an alert: that it fires, that it still fires, or that it is resolved."""

    alert: Alert
    is_resolution: bool = False
    last_sent_at: int | None = None
    """For a reminder, the wall-clock time of the previous message, in microseconds since the epoch."""

    @property
    def kind(self) -> str:
        """The notification type: "firing", "reminder" or "resolved"."""
        if self.is_resolution:
            return "resolved"
        return "reminder" if self.last_sent_at else "firing"

    @property
    def id(self) -> str:
        """The idempotency key, which is the same for every attempt."""
        suffix = f"-{self.last_sent_at}" if self.kind == "reminder" else ""
        return f"{self.alert.id}-{self.kind}{suffix}"

    @property
    def tick(self) -> int:
        """The tick of the state change that it reports."""
        return (self.is_resolution and self.alert.resolved_at) or self.alert.fired_at


def _build_json_payload(notification: Notification, history: History) -> dict[str, Any]:
    """Returns the request body of a `json` webhook for `notification`: its id, type, timestamp and alert data."""
    data = notification.alert.to_dict() | {"policy_id": history.policy_id, "policy_version": history.policy_version}
    if not notification.is_resolution:  # as when it fired, so that every attempt has the same body
        data |= {"status": "firing", "resolved_at": None, "resolution": None}
    del data["count"]
    return {
        "id": notification.id,
        "type": f"alert.{notification.kind}",
        "timestamp": format_timestamp(notification.tick),
        "data": data,
    }


def _build_slack_payload(notification: Notification, history: History) -> dict[str, Any]:
    """Returns the Slack request body for `notification`. The text is escaped, so it cannot trigger a mention."""
    alert = notification.alert
    description = alert.resolution if notification.is_resolution else alert.summary
    text = f"[{_SLACK_HEADINGS[notification.kind]}] {description} ({history.label}, alert {alert.id})"
    return {"text": html.escape(text, quote=False), "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


PAYLOAD_BUILDERS: dict[str, Callable[[Notification, History], dict[str, Any]]] = {
    "json": _build_json_payload,
    "slack": _build_slack_payload,
}
