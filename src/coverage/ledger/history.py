"""Histories: the record of each one, its lookup and its creation."""

from dataclasses import astuple, dataclass, fields
from functools import lru_cache
from typing import Any

from ..core.records import BALANCE
from ..core.windows import TumblingWindows
from ..errors import UsageError
from ..policy import Policy
from ..policy.contracts import AnyContract, BaseContract
from ..policy.model import diff_rules
from ..timestamps import MIN_TIMESTAMP, format_timestamp
from .db.base import Database, build_placeholders, quote_identifiers

REASSESSMENT_CURSOR = "reassess:"
"""The name of the cursor that records the source version and the progress of a reassessment."""
_parse_rules = lru_cache(maxsize=64)(Policy.from_rules)  # one request reads `policy` many times


@dataclass(frozen=True)
class History:
    """The checkpoint (clock, record counts and rules) of one policy version's history: a row of `histories`.

    `history` is the numeric history id, and `rules` is the serialized policy. Times are microseconds since the epoch.
    """

    history: int
    policy_id: str
    policy_version: int
    rules: str
    start: int
    clock: int
    opened: int = MIN_TIMESTAMP
    sealed: bool = False
    unmeasured_since: int | None = None
    accepted: int = 0
    duplicates: int = 0
    collisions: int = 0
    refused: int = 0
    irrelevant: int = 0
    committed_at: int | None = None
    pruned_before: int | None = None
    """Evidence was pruned for each scope whose latest revision is stable and became known before this tick."""
    newest_occurred_at: int | None = None
    """The maximum `occurred_at` of the accepted records, excluding timestamp outliers."""

    @property
    def label(self) -> str:
        """The policy id and version as display text, such as `orders v2`."""
        return f"{self.policy_id} v{self.policy_version}"

    @property
    def policy_fields(self) -> dict[str, Any]:
        """The `policy_id` and `policy_version` as a dict, for inclusion in JSON output."""
        return {"policy_id": self.policy_id, "policy_version": self.policy_version}

    @property
    def policy(self) -> Policy:
        """The `Policy` parsed from `rules`. It omits the file paths of the original policy file."""
        return _parse_rules(self.rules)

    @property
    def contracts(self) -> dict[str, AnyContract]:
        """The policy's contracts, keyed by contract id."""
        return {rules.id: rules for rules in self.policy.contracts}

    @property
    def timezone(self) -> str:
        """The name of the policy's time zone, or `UTC` if it sets none."""
        return self.policy.timezone or "UTC"

    @property
    def balance(self) -> dict[str, int]:
        """The record counts by disposition."""
        return {name: getattr(self, name) for name in BALANCE}

    @property
    def record_count(self) -> int:
        """The total number of records read, of all dispositions."""
        return sum(self.balance.values())

    def get_clock_as_of(self, as_of: int | None) -> int:
        """Returns the clock, capped at the timestamp `as_of` if that is given."""
        return self.clock if as_of is None else min(as_of, self.clock)

    def to_dict(self) -> dict[str, Any]:
        """Returns the history's public fields as JSON-serializable values."""
        timestamps = {name: getattr(self, name) for name in ("start", "clock", "committed_at", "pruned_before")}
        return self.policy_fields | {
            "timezone": self.timezone,
            **{name: None if value is None else format_timestamp(value) for name, value in timestamps.items()},
            "sealed": bool(self.sealed),
            "lateness_measured": self.unmeasured_since is None,
            "records": {"read": self.record_count, **self.balance},
        }


def build_windows(history: History, rules: BaseContract, length: str | None = None) -> TumblingWindows | None:
    """Returns the tumbling windows of the contract `rules`, in its time zone or else in that of `history`.

    `length`, such as `1h`, overrides the contract's window length. Returns None if neither gives a length.
    """
    length = length or rules.window_length
    return TumblingWindows(length, rules.window_timezone or history.timezone) if length else None


def list_histories(database: Database) -> list[History]:
    """Returns all histories of the ledger, ordered by policy and version."""
    columns = quote_identifiers([field.name for field in fields(History)])
    return [
        History(*row)
        for row in database.fetch_all(f"SELECT {columns} FROM histories ORDER BY policy_id, policy_version")
    ]


def find_history(database: Database, policy: Policy) -> History | None:
    """Returns the stored history with the id and version of `policy`, or None if there is none.

    Raises `UsageError` if the stored rules differ from those of `policy`.
    """
    history = next((history for history in list_histories(database) if history.label == policy.label), None)
    if history and (changes := diff_rules(history.rules, policy.serialize_rules())):
        raise UsageError(
            f"The rules of {policy.label} differ from those of its history in {database.name}:\n  "
            + "\n  ".join(changes)
            + f"\nRaise `version` to {policy.policy.version + 1} to start a history under the new rules."
        )
    return history


def try_lock_history(database: Database, label: str) -> bool:
    """Tries, without blocking, to acquire the writer lock of the history `label`, and returns whether it succeeded.

    The lock is held until `database` is closed.
    """
    return database.try_lock(label.replace(" ", "-"))


def check_reassessment_finished(history: History, cursors: dict[str, Any]) -> None:
    """Raises `UsageError` if `cursors` shows that the reassessment that creates `history` has not finished.

    Such a history cannot be continued, since its source offsets are not stored yet.
    """
    if not cursors.get(REASSESSMENT_CURSOR, {}).get("is_finished", True):
        raise UsageError(f"The reassessment that makes {history.label} was interrupted. Run `reassess` again first.")


def get_or_create_history(database: Database, policy: Policy, start: int, clock: int) -> History:
    """Returns the history of `policy`, which is created with the ticks `start` and `clock` if it does not exist."""
    return database.run_with_retry(
        lambda: find_history(database, policy) or _insert_history(database, policy, start, clock)
    )


def _insert_history(database: Database, policy: Policy, start: int, clock: int) -> History:
    """Inserts the `histories` and `contracts` rows for `policy` under the next history id, and returns the history."""
    with database.open_transaction():
        database.lock_ledger()  # so that no history id is assigned twice
        ((history_id,),) = database.fetch_all("SELECT coalesce(max(history), 0) + 1 FROM histories")
        history = History(history_id, policy.policy.id, policy.policy.version, policy.serialize_rules(), start, clock)
        row = astuple(history)
        database.execute(f"INSERT INTO histories VALUES ({build_placeholders(len(row))})", row)
        for rules in policy.contracts:
            contract = (history_id, rules.id, rules.kind, rules.watermark_delay, rules.allowed_lateness)
            database.execute("INSERT INTO contracts VALUES (?, ?, ?, ?, ?, ?)", (*contract, rules.is_windowed))
    return history
