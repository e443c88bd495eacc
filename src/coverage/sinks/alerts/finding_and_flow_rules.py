"""The alert rules for the conditions `finding` and `stale_flow`."""

from ...core.flow_freshness import FLOW_COLUMNS, format_flow_name_column
from ...ledger.alert_store import Alert
from ...query.flow_changes import read_flow_changes
from ...timestamps import MAX_TIMESTAMP, MINUTE, format_duration, format_timestamp
from .evaluator import AlertEvaluation

_RESOLVE_TIMEOUT_MICROSECONDS = 5 * MINUTE


def evaluate_finding_alerts(evaluation: AlertEvaluation) -> None:
    """Fires one alert per finding kind and contract, and resolves it after a timeout without such a finding."""
    if not evaluation.is_condition_active("finding"):
        return
    firing_alerts = {(alert.contract, alert.about): alert for alert in evaluation.list_firing_alerts("finding")}
    findings = [] if evaluation.is_suppressed else evaluation.inputs.list_findings(evaluation.after, evaluation.until)
    for tick, contract, kind, count, message in findings:
        alert = firing_alerts.get((contract, kind))
        if alert is None or _resolve_if_timed_out(evaluation, alert, tick - 1):
            firing_alerts.pop((contract, kind), None)
            if not evaluation.can_fire_alert("finding", contract, kind):
                continue
            summary = f"{kind} in {contract}: {message}" if contract else f"{kind}: {message}"
            alert = evaluation.fire_alert("finding", contract, kind, tick, summary, message=message)
            firing_alerts[contract, kind] = alert
        alert.count += count
        alert.last_at = tick
        evaluation.changed_alerts[alert.id] = alert
    for alert in firing_alerts.values():
        _resolve_if_timed_out(evaluation, alert, evaluation.until)


def _resolve_if_timed_out(evaluation: AlertEvaluation, alert: Alert, timestamp: int) -> bool:
    """Resolves `alert` if its timeout has elapsed at `timestamp`. Returns whether it has."""
    deadline = alert.last_at + _RESOLVE_TIMEOUT_MICROSECONDS
    if timestamp < deadline:
        return False
    in_contract = f" in {alert.contract}" if alert.contract else ""
    timeout = format_duration(_RESOLVE_TIMEOUT_MICROSECONDS)
    resolution = f"No further {alert.about} finding{in_contract} for {timeout}, after {alert.count:,}."
    evaluation.resolve_alert(alert, deadline, resolution)
    return True


def evaluate_stale_flow_alerts(evaluation: AlertEvaluation) -> None:
    """Fires one alert for each flow that becomes stale, and resolves it when the flow is fresh."""
    if not evaluation.is_condition_active("stale_flow"):
        return
    changes = read_flow_changes(
        evaluation.database, evaluation.history.history, evaluation.after, evaluation.until, limit=MAX_TIMESTAMP
    )
    if changes.is_empty():
        return
    firing_alerts = {alert.about: alert for alert in evaluation.list_firing_alerts("stale_flow")}
    for change in changes.with_columns(flow=format_flow_name_column()).iter_rows(named=True):
        flow, tick, newest_occurred_at = change["flow"], change["known_at"], change["newest_occurred_at"]
        newest_time = None if newest_occurred_at is None else format_timestamp(newest_occurred_at)
        description = f"its newest event occurred at {newest_time}" if newest_time else "it has sent no event"
        if change["state"] == "fresh":
            # A new version that is catching up passes changes that precede an inherited alert.
            if flow in firing_alerts and tick >= firing_alerts[flow].fired_at:
                resolution = f"The flow {flow} is fresh again: {description}."
                evaluation.resolve_alert(firing_alerts.pop(flow), tick, resolution)
        elif flow not in firing_alerts and evaluation.can_fire_alert("stale_flow", None):
            details = {name: change[name] or None for name in FLOW_COLUMNS} | {"newest_occurred_at": newest_time}
            summary = f"The flow {flow} is stale: {description}."
            firing_alerts[flow] = evaluation.fire_alert("stale_flow", None, flow, tick, summary, **details)
            firing_alerts[flow].count = 1
