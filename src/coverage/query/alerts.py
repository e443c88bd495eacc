"""The list of alerts that the CLI and the API show."""

from typing import Any

from ..ledger.acknowledgements import ActiveAcknowledgements
from ..ledger.alert_store import AlertStore
from ..ledger.db.base import Database


def list_alerts(
    database: Database, policy_id: str | None = None, *, firing: bool = False, limit: int = 200
) -> list[dict[str, Any]]:
    """Returns the newest `limit` alerts as JSON-compatible dicts, each with its active `acknowledgement` or None.

    `policy_id` restricts them to one policy. If `firing` is true, resolved alerts are excluded.
    """
    rows = database.fetch_all("SELECT history, policy_id, policy_version FROM histories")
    policy_by_history = {history_id: (name, version) for history_id, name, version in rows if policy_id in (None, name)}
    acknowledgements = ActiveAcknowledgements(database)
    documents = []
    for alert in AlertStore(database).list_newest_alerts(policy_by_history, firing, limit):
        name, version = policy_by_history[alert.history]
        acknowledgement = acknowledgements.find_alert_acknowledgement(name, alert.id, alert.contract)
        documents.append(
            {
                **alert.to_dict(),
                "policy_id": name,
                "policy_version": version,
                "acknowledgement": acknowledgement and acknowledgement.to_dict(),
            }
        )
    return documents
