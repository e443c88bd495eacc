"""Runs the five health checks of a history, now or at a past time."""

from dataclasses import dataclass, replace

import polars as pl

from ..ledger.history import History
from ..query.finding_counts import FindingCountCache, read_finding_totals
from ..query.ledger import Ledger, Selection
from ..query.rollups import read_recent_totals, select_scopes
from ..query.scope_totals import expand_totals
from ..timestamps import MAX_TIMESTAMP, to_datetime
from .flows import FlowStatus, compute_source_delays, evaluate_flows
from .health_checks import (
    CheckResult,
    check_completeness,
    check_correlation,
    check_freshness,
    check_stability,
    check_validity,
    check_validity_as_of,
)

_MAX_COUNTED_PERIODS = 2_000  # of each contract, at a past time


@dataclass(frozen=True)
class HealthSummary:
    """The results of a history's five health checks, with the flow statuses and finding counts that they used."""

    checks: list[CheckResult]
    flows: list[FlowStatus]
    findings: dict[str, int]
    """By kind: the number of records or subjects that the findings concern."""


def get_health_summary(
    ledger: Ledger,
    history: History,
    at: int,
    count_cache: FindingCountCache | None = None,
    versions: list[History] | None = None,
) -> HealthSummary:
    """Runs the five health checks of `history` at the time `at` (microseconds), and returns their results.

    If `at` precedes the history's clock, only data known at `at` is used, and `count_cache` caches the finding counts.
    Completeness and stability are checked on the scopes of the policy `versions` that no other version replaces, or on
    all scopes of `history` if `versions` is None.
    """
    database = ledger.database
    flows = evaluate_flows(history.policy, database, history, at)
    event_count, uncorrelated_count = compute_source_delays(database, history)["events", "uncorrelated"].sum().row(0)
    freshness = check_freshness(flows)
    scope_checks = _check_scopes(ledger, history, versions, at, is_fresh=freshness.answer == "yes")
    if at >= history.clock:
        findings = read_finding_totals(database, history, "count")
        validity = check_validity(history.balance)
        correlation = check_correlation(event_count, uncorrelated_count, findings)
    else:
        count_cache = count_cache or FindingCountCache()
        findings = count_cache.count_by_kind(database, history, at, "findings")
        has_events = any(flow.is_observed for flow in flows)
        validity = check_validity_as_of(count_cache.count_by_kind(database, history, at, "refusals"), has_events)
        correlation = check_correlation(has_events, 0, findings)
        if uncorrelated_count and correlation.answer == "yes":
            detail = "Some events have had no subject. When they came is not kept."
            correlation = CheckResult("correlated", "unknown", detail)
    return HealthSummary([validity, correlation, freshness, *scope_checks], flows, findings)


def _check_scopes(
    ledger: Ledger, history: History, versions: list[History] | None, at: int, is_fresh: bool
) -> list[CheckResult]:
    """Runs the completeness and stability checks on the scopes of `versions` (default: `history`) at the time `at`."""
    selection = Selection(history.policy_id, None if versions else history.policy_version)
    versions = versions or [history]
    if any(at < version.clock for version in versions):
        return _check_scopes_as_of(ledger, history, versions, replace(selection, as_of=to_datetime(at)), is_fresh)
    counts = pl.concat(ledger.count_history_scopes(version, selection) for version in versions)
    return [check_completeness(counts, is_fresh), check_stability(counts, history.label)]


def _check_scopes_as_of(
    ledger: Ledger, history: History, versions: list[History], selection: Selection, is_fresh: bool
) -> list[CheckResult]:
    """Runs the completeness and stability checks on the rollup totals of `versions` at the time `selection.as_of`.

    Open scopes are excluded, since their past counts are not stored. Only the last `_MAX_COUNTED_PERIODS` periods of
    each contract are counted.
    """
    periods, is_truncated = [], False
    for version in versions:
        for contract in version.contracts:
            scopes = select_scopes(ledger, version, contract, selection)
            before, tick = scopes.skip_replaced_windows(MAX_TIMESTAMP), version.get_clock_as_of(scopes.as_of)
            stored = read_recent_totals(ledger.database, version.history, contract, before, tick, _MAX_COUNTED_PERIODS)
            is_truncated |= stored.height == _MAX_COUNTED_PERIODS
            periods.append(scopes.filter_totals(stored))
    if not any(totals.height for totals in periods):
        return [CheckResult(name, "unknown", "No scope had been assessed yet.") for name in ("complete", "stable")]
    sums = expand_totals(pl.concat(periods).drop("period", "known_at").sum())
    verdicts = sums["complete", "incomplete", "unknown"].unpivot(variable_name="verdict", value_name="scopes")
    statuses = sums["preliminary", "corrected", "stable"].unpivot(variable_name="status", value_name="scopes")
    results = [
        check_completeness(verdicts.with_columns(status=pl.lit("assessed")), is_fresh),
        check_stability(statuses, history.label),
    ]
    omitted = f" and all but the last {_MAX_COUNTED_PERIODS:,} windows" if is_truncated else ""
    return [replace(result, detail=f"{result.detail} Open scopes{omitted} are not counted.") for result in results]
