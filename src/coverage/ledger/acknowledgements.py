"""Acknowledgements, which silence alerts. They are not part of a history."""

from dataclasses import astuple, dataclass, fields
from typing import Any

from ..clock import get_wall_clock
from ..errors import UsageError, suggest_closest
from ..timestamps import MAX_TIMESTAMP, format_timestamp
from .db.base import Database, quote_identifiers

_MAX_TEXT_CHARACTERS = 2_000
_MAX_UNTIL_TIMESTAMP = MAX_TIMESTAMP // 5


@dataclass(frozen=True)
class Acknowledgement:
    """A row of `acknowledgements`, which silences one `alert` or all alerts of a `contract` until the time `until`.

    Times are microseconds since the epoch; `until` None means no expiry. For each target, only the latest row applies.
    """

    policy_id: str
    alert: str | None
    contract: str | None
    acknowledged_at: int
    until: int | None
    reason: str
    author: str

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as a JSON-serializable dict, with the timestamps formatted as text."""
        until = None if self.until is None else format_timestamp(self.until)
        return vars(self) | {"acknowledged_at": format_timestamp(self.acknowledged_at), "until": until}


_COLUMNS = [field.name for field in fields(Acknowledgement)]


def list_acknowledgements(database: Database, policy_id: str | None = None) -> list[Acknowledgement]:
    """Returns the acknowledgements of `policy_id` (of all policies if None), oldest first, including expired ones."""
    sql = f"SELECT {quote_identifiers(_COLUMNS)} FROM acknowledgements ORDER BY acknowledged_at"
    acknowledgements = (Acknowledgement(*row) for row in database.fetch_all(sql))
    return [acknowledgement for acknowledgement in acknowledgements if policy_id in (None, acknowledgement.policy_id)]


class ActiveAcknowledgements:
    """A snapshot, read at construction, of the latest acknowledgement of each alert or contract, unless expired."""

    def __init__(self, database: Database) -> None:
        latest_by_target = {
            (acknowledgement.policy_id, acknowledgement.alert, acknowledgement.contract): acknowledgement
            for acknowledgement in list_acknowledgements(database)
        }
        now = get_wall_clock()
        self._by_target = {
            target: acknowledgement
            for target, acknowledgement in latest_by_target.items()
            if acknowledgement.until is None or acknowledgement.until > now
        }

    def find_alert_acknowledgement(self, policy_id: str, alert_id: str, contract: str | None) -> Acknowledgement | None:
        """Returns the active acknowledgement of `alert_id`, or else that of its `contract`, or else None."""
        return self._by_target.get((policy_id, alert_id, None)) or self._by_target.get((policy_id, None, contract))

    def get_policy_acknowledgements(self, policy_id: str) -> set[Acknowledgement]:
        """Returns all active acknowledgements of the policy `policy_id`."""
        return {
            acknowledgement for acknowledgement in self._by_target.values() if acknowledgement.policy_id == policy_id
        }


def acknowledge_alerts(
    database: Database,
    *,
    reason: str,
    author: str,
    alert: str | None = None,
    contract: str | None = None,
    policy_id: str | None = None,
    until: int | None = None,
) -> Acknowledgement:
    """Silences one `alert`, or all alerts of a `contract`, and returns the stored acknowledgement.

    `until` is a wall-clock time in microseconds since the epoch; one in the past ends a silence. A running worker
    applies the acknowledgement within seconds. Raises `UsageError` for an invalid argument.
    """
    for name, text in (("reason", reason), ("author", author)):
        if not text.strip() or len(text) > _MAX_TEXT_CHARACTERS or not text.replace("\n", "").isprintable():
            raise UsageError(
                f"An acknowledgement needs its {name}, in at most {_MAX_TEXT_CHARACTERS:,} printable characters."
            )
    if (alert is None) == (contract is None):
        raise UsageError("Acknowledge either one alert or one contract.")
    if contract is not None and until is None:
        raise UsageError(f'Say until when the contract "{contract}" is silenced, or it would hide every later alert.')
    if until is not None and not 0 <= until < _MAX_UNTIL_TIMESTAMP:
        valid_range = f"{format_timestamp(0)} to {format_timestamp(_MAX_UNTIL_TIMESTAMP)}"
        raise UsageError(f"The acknowledgement's end (until={until} microseconds) is outside the range {valid_range}.")
    policy_id = _find_target_policy(database, alert, contract, policy_id)
    acknowledgement = Acknowledgement(policy_id, alert, contract, get_wall_clock(), until, reason, author)
    placeholders = ", ".join("?" * len(_COLUMNS))
    sql = f"INSERT INTO acknowledgements ({quote_identifiers(_COLUMNS)}) VALUES ({placeholders})"
    database.execute(sql, astuple(acknowledgement))
    return acknowledgement


def _find_target_policy(database: Database, alert_id: str | None, contract: str | None, policy_id: str | None) -> str:
    """Returns the id of the policy that owns `alert_id`, or that owns `contract` if `alert_id` is None.

    `policy_id`, if given, restricts the search. Raises `UsageError` unless exactly one policy matches.
    """
    select = "SELECT DISTINCT h.policy_id, r.{} FROM {} r JOIN histories h ON h.history = r.history"
    if alert_id is None:
        target_type, target = "contract", contract or ""
        rows = database.fetch_all(select.format("contract", "contracts"))
    else:
        target_type, target = "alert", alert_id
        sql = select.format("id", "alerts") + " WHERE r.id = ?"
        rows = database.fetch_all(sql, (alert_id,)) if alert_id.isalnum() else []
    candidates = [(owner, name) for owner, name in rows if policy_id in (None, owner)]
    owners: list[str] = sorted(owner for owner, name in candidates if name == target)
    if not owners:
        hint = suggest_closest(target, (name for _, name in candidates))
        raise UsageError(f'There is no {target_type} "{target}" in {database.name}.{hint}')
    if len(owners) > 1:
        raise UsageError(f'The policies {" and ".join(owners)} each have a contract "{target}". Name the policy.')
    return owners[0]
