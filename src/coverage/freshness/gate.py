"""The freshness gate. It fails closed: a flow passes only if it is provably fresh, or silent for a stated reason."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime

from ..clock import get_wall_clock
from ..errors import UsageError
from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger.db.base import Database
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_if_exists
from ..ledger.history import History, list_histories
from ..policy import Policy
from .artifacts import ArtifactStatus, evaluate_artifacts
from .flows import FlowStatus, evaluate_flows


@dataclass(frozen=True)
class Gate:
    """The result of evaluating the freshness gate: the status of each flow and artifact, and the failure messages."""

    at: int
    """The time of the evaluation, in microseconds."""
    causes: list[str]
    """One sentence for each failure."""
    flows: list[FlowStatus]
    artifacts: list[ArtifactStatus]

    @property
    def passed(self) -> bool:
        """Whether the gate passed, which is the case if `causes` has no failure message."""
        return not self.causes

    @property
    def unmatched(self) -> list[str]:
        """The names of the flows that a freshness rule declares by event type, but for which no event was observed."""
        return [flow.name for flow in self.flows if flow.type and not flow.is_observed]


def gate(policy: Policy, ledger: LedgerLocation = DEFAULT_LEDGER, at: datetime | str | None = None) -> Gate:
    """Evaluates the freshness of the flows and artifacts of `policy`, and returns the result.

    Flow events are read from `ledger`, which is not modified. `at` is the evaluation time; the default is now.
    """
    requested_time = parse_timestamp_argument(at, "--at", policy.timezone)
    evaluated_at = get_wall_clock() if requested_time is None else requested_time
    reads_events = bool(policy.contracts or policy.freshness_rules)
    with ExitStack() as stack:
        database = connect_if_exists(ledger) if reads_events else None
        history = _select_history(stack.enter_context(closing(database)), policy, evaluated_at) if database else None
        flows = evaluate_flows(policy, database, history, evaluated_at)
    causes = [flow.cause for flow in flows if flow.cause]
    if reads_events and history is None:
        problem = "There is no ledger"
        if database:
            problem = f"The ledger {database.name} has no history of {policy.policy.id}"
        causes.insert(0, f"{problem}, so no event is known. --ledger names another.")
    elif reads_events and not flows:
        causes.append("No flow is booked, and none was observed.")
    artifacts = evaluate_artifacts(policy, flows, evaluated_at)
    return Gate(
        evaluated_at, [*causes, *(cause for artifact in artifacts for cause in artifact.causes)], flows, artifacts
    )


def _select_history(database: Database, policy: Policy, evaluated_at: int) -> History | None:
    """Returns the history of this version of `policy`, or else of its highest stored version, or else None.

    Raises `UsageError` if `evaluated_at` precedes that history's clock and its freshness rules differ from those of
    `policy`, since the stored flow states were computed under the history's rules.
    """
    versions = [history for history in list_histories(database) if history.policy_id == policy.policy.id]
    highest = versions[-1] if versions else None
    history = next((history for history in versions if history.label == policy.label), highest)
    if history and evaluated_at < history.clock and history.policy.freshness_rules != policy.freshness_rules:
        raise UsageError(
            f"--at is before the clock of {history.label}, whose past states were judged by other bookings. "
            "Replay under these bookings first."
        )
    return history
