"""The five health checks: valid, correlated, fresh, complete and stable. Each is independent of the others."""

from collections import Counter
from dataclasses import dataclass
from typing import get_args

import polars as pl
from polars import col

from ..assessment.verdict import Verdict
from .flows import FlowStatus

_UNCORRELATED_FINDING_LABELS = {
    "unexpected_subject": "unexpected subjects",
    "undeclared_group": "undeclared groups",
    "unmatched": "ends with no start",
}


@dataclass(frozen=True)
class CheckResult:
    """The result of one health check: the check's name, its answer, and a human-readable explanation (`detail`)."""

    question: str
    """The name of the check."""
    answer: str
    """yes, no or unknown."""
    detail: str


def _format_counts(counts: dict[str, int]) -> str:
    """Returns the non-zero `counts` as text, such as "3 refused, 1 collisions"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def check_validity(balance: dict[str, int]) -> CheckResult:
    """Checks that no record was refused or collided. `balance` has the record counts by disposition."""
    record_count = sum(balance.values())
    if rejected := _format_counts({name: balance[name] for name in ("refused", "collisions")}):
        return CheckResult("valid", "no", f"Of {record_count:,} records: {rejected}.")
    return CheckResult("valid", "yes" if record_count else "unknown", f"Of {record_count:,} records, none was refused.")


def check_validity_as_of(refusal_counts: dict[str, int], has_events: bool) -> CheckResult:
    """Checks that no record had been refused or had collided by a past time.

    `refusal_counts` has the refusals up to that time, by kind. If there are none and `has_events` is false, the answer
    is "unknown".
    """
    collisions = refusal_counts.get("collision", 0)
    if rejected := _format_counts({"refused": sum(refusal_counts.values()) - collisions, "collisions": collisions}):
        return CheckResult("valid", "no", f"By then: {rejected}.")
    if has_events:
        return CheckResult("valid", "yes", "No record had been refused.")
    return CheckResult("valid", "unknown", "No record yet.")


def check_correlation(event_count: int, uncorrelated_count: int, finding_counts: dict[str, int]) -> CheckResult:
    """Checks that every event has a subject and matches a scope. The answer is "unknown" if there are no events.

    `uncorrelated_count` is the number of events with no subject. `finding_counts` has the counts by finding kind.
    """
    counts = {"events with no subject": uncorrelated_count}
    counts |= {label: finding_counts.get(kind, 0) for kind, label in _UNCORRELATED_FINDING_LABELS.items()}
    if uncorrelated := _format_counts(counts):
        return CheckResult("correlated", "no", f"{uncorrelated}.")
    if event_count:
        return CheckResult("correlated", "yes", "No event lacks its subject or its batch.")
    return CheckResult("correlated", "unknown", "No event.")


def check_freshness(flows: list[FlowStatus]) -> CheckResult:
    """Checks that none of `flows` has a freshness failure (`cause`). The answer is "unknown" if none has a rule."""
    if all(flow.state == "unbooked" for flow in flows):
        return CheckResult("fresh", "unknown", "No flow is booked in [[freshness]].")
    state_counts = Counter(str(flow.state) for flow in flows)
    answer = "no" if any(flow.cause for flow in flows) else "yes"
    return CheckResult("fresh", answer, f"Flows: {_format_counts(state_counts)}.")


def check_completeness(counts: pl.DataFrame, is_fresh: bool) -> CheckResult:
    """Checks that every assessed scope is complete.

    `counts` has the columns `status`, `verdict` and `scopes` (a scope count). `is_fresh`, whether the freshness check
    passed, only changes the detail text of an "unknown" answer.
    """
    assessed = counts.filter(col("status") != "open")
    verdicts = {verdict: int(assessed.filter(verdict=verdict)["scopes"].sum()) for verdict in get_args(Verdict)}
    open_count = int(counts.filter(status="open")["scopes"].sum())
    detail = f"Scopes: {_format_counts(verdicts | {'still open': open_count}) or 'none'}."
    if verdicts["incomplete"]:
        return CheckResult("complete", "no", detail)
    if verdicts["complete"] and not verdicts["unknown"]:
        return CheckResult("complete", "yes", detail)
    return CheckResult("complete", "unknown", f"Fresh flow, unknown completeness. {detail}" if is_fresh else detail)


def check_stability(counts: pl.DataFrame, policy_label: str) -> CheckResult:
    """Checks that every scope is stable. `counts` has the columns status and scopes."""
    scope_count = int(counts["scopes"].sum())
    stable_count = int(counts.filter(status="stable")["scopes"].sum())
    detail = f"{stable_count:,} of {scope_count:,} scopes are stable per policy {policy_label}."
    if not scope_count:
        return CheckResult("stable", "unknown", detail)
    return CheckResult("stable", "yes" if stable_count == scope_count else "no", detail)
