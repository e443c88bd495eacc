"""Looks up histories by policy, version and contract."""

from collections.abc import Iterable

from ..errors import NotFoundError, UsageError, suggest_closest
from ..ledger.db.base import Database
from ..ledger.history import History, list_histories


def select_histories(
    database: Database, policy: str | None, version: int | None, contract: str | None = None
) -> list[History]:
    """Returns the matching histories, in order of id and version. Raises `NotFoundError` if there is none."""
    histories = list_histories(database)
    matches = [
        history
        for history in histories
        if policy in (None, history.policy_id) and version in (None, history.policy_version)
    ]
    if not matches:
        policy_clause = "" if policy is None else f" of {policy}"
        version_clause = "" if version is None else f" with version {version}"
        available = f" It holds {', '.join(history.label for history in histories)}." if histories else ""
        raise NotFoundError(f"The ledger has no history{policy_clause}{version_clause}.{available}")
    if contract is None:
        return matches
    if not (with_contract := [history for history in matches if contract in history.contracts]):
        contract_ids = (name for history in matches for name in history.contracts)
        raise NotFoundError(f'There is no contract "{contract}".{suggest_closest(contract, contract_ids)}')
    return with_contract


def get_latest_versions(histories: Iterable[History]) -> list[History]:
    """Returns the highest version of each policy in `histories`, which must be in ascending order of version."""
    return list({history.policy_id: history for history in histories}.values())


def get_shared_timezone(histories: Iterable[History]) -> str | None:
    """Returns the time zone shared by all `histories`, or None if they differ."""
    zones = {history.timezone for history in histories}
    return zones.pop() if len(zones) == 1 else None


def select_single_history(
    database: Database, policy: str | None, version: int | None, contract: str | None = None
) -> History:
    """Returns the highest version among the histories that match `policy`, `version` and `contract`.

    Raises `NotFoundError` if none matches, and `UsageError` if more than one policy matches.
    """
    matches = get_latest_versions(select_histories(database, policy, version, contract))
    if len(matches) > 1:
        policy_ids = " and ".join(history.policy_id for history in matches)
        shared = "a history" if contract is None else f'a contract "{contract}"'
        raise UsageError(f"The policies {policy_ids} each have {shared}. Name the policy.")
    return matches[0]
