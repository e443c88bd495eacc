"""Reconciles the alerts inherited from lower policy versions. One is resolved only if its cause has ended."""

from collections import defaultdict
from functools import lru_cache

from ...core.flow_freshness import FLOW_COLUMNS, format_flow_name_column, list_monitored_flows
from ...core.windows import TumblingWindows
from ...ledger.alert_store import Alert, AlertScopeKey
from ...ledger.history import History, list_histories
from ...query.alert_inputs import SCOPE_CONDITIONS, AlertInputReader, ScopeStatus, read_lower_version_clocks
from ...query.flow_changes import find_last_flow_change
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from .evaluator import AlertEvaluation

_GroupKey = tuple[str, str, str]
"""Tenant, environment and group."""


class AlertReconciler:
    """An `AlertRule` that updates or resolves alerts fired by a lower policy version or before the sink's offset.

    It runs before the other rules, so that they do not fire a second alert for the same cause.
    """

    def __init__(self) -> None:
        self._lower_clocks: dict[int, int] = {}

    def __call__(self, evaluation: AlertEvaluation) -> None:
        """Reconciles the existing flow and scope alerts with the current version's results in `evaluation`."""
        history = evaluation.history
        lower_clocks = read_lower_version_clocks(evaluation.database, history.policy_id, history.policy_version)
        if evaluation.is_initial:
            _unlink_passing_scopes(evaluation, history.history, evaluation.until)
        elif not lower_clocks:
            return
        needs_full_check = (
            evaluation.is_initial
            or lower_clocks != self._lower_clocks
            or evaluation.alert_store.has_unresolved_alert_fired_between(
                history.history, evaluation.after, evaluation.until
            )
        )
        self._lower_clocks = lower_clocks
        if needs_full_check:
            _resolve_flow_alerts(evaluation)
        for lower_history_id in lower_clocks:
            _reconcile_scopes(evaluation, lower_history_id, needs_full_check)


def _resolve_inherited_alert(evaluation: AlertEvaluation, alert: Alert, resolution: str | None = None) -> None:
    """Resolves `alert` at the evaluation's last tick, or at its `fired_at` if that is later.

    `resolution` defaults to a message that the current policy version does not raise the alert.
    """
    default_resolution = f"Policy {evaluation.history.label} is now current, and does not fire this alert."
    evaluation.resolve_alert(alert, max(evaluation.until, alert.fired_at), resolution or default_resolution)


def _resolve_flow_alerts(evaluation: AlertEvaluation) -> None:
    """Resolves the alerts of flows that are no longer monitored, or that are fresh at or after the alert's start."""
    history = evaluation.history
    monitored_flows = list_monitored_flows(history.policy).select(
        format_flow_name_column().alias("name"), *FLOW_COLUMNS
    )
    flow_by_name = {name: tuple(flow) for name, *flow in monitored_flows.iter_rows()}
    for alert in evaluation.list_firing_alerts("stale_flow"):
        if flow := flow_by_name.get(alert.about):
            change = find_last_flow_change(evaluation.database, history.history, flow, evaluation.until)
            if evaluation.until < alert.fired_at or change is None or change[0] != "fresh":
                continue
        _resolve_inherited_alert(evaluation, alert)


def _unlink_scope(
    evaluation: AlertEvaluation, key: AlertScopeKey, alert_id: str, resolution: str | None = None
) -> None:
    """Unlinks the scope `key` from the alert `alert_id`, and resolves the alert if no scope remains."""
    alert = evaluation.unlink_scope(key, alert_id)
    if not alert.unresolved:
        _resolve_inherited_alert(evaluation, alert, resolution)


def _unlink_passing_scopes(evaluation: AlertEvaluation, history_id: int, until: int) -> None:
    """Unlinks from their alerts the scopes of `history_id` whose latest revision passes and is known by `until`."""
    inputs = AlertInputReader(evaluation.database, history_id)
    for condition in SCOPE_CONDITIONS:
        for key, alert_id, statement in inputs.list_passing_links(condition, until):
            _unlink_scope(evaluation, key, alert_id, f"{key.contract}: {statement}")


def _reconcile_scopes(evaluation: AlertEvaluation, lower_history_id: int, needs_full_check: bool) -> None:
    """Reconciles the alerting scopes of the history `lower_history_id` with the current version's scopes.

    Unless `needs_full_check` is set, only the windows that have a revision in `evaluation` are reconciled.
    """
    if not (alerting_windows := evaluation.alert_store.list_alerting_windows(lower_history_id)):
        return
    if needs_full_check:  # a waiver can still complete a scope of the lower version
        _unlink_passing_scopes(evaluation, lower_history_id, MAX_TIMESTAMP)
    histories = {history.history: history for history in list_histories(evaluation.database)}
    lower, current = histories[lower_history_id], histories[evaluation.history.history]
    revised_windows = evaluation.inputs.list_revised_windows(evaluation.after, evaluation.until)
    if not needs_full_check and not revised_windows:
        return
    for contract, window_key, condition in alerting_windows:
        window = _InheritedWindow(evaluation, lower, current, contract, window_key, condition)
        if needs_full_check or any(name == contract and key in window.successor_keys for name, key in revised_windows):
            window.reconcile_scopes()


@lru_cache(maxsize=16_384)
def _compute_window_bounds(length: str, timezone: str, timestamp: int) -> tuple[int, int]:
    """Returns the start and end, in epoch microseconds, of the window of `length` that contains `timestamp`."""
    return TumblingWindows(length, timezone).get_bounds(timestamp)


def _get_window_bounds(history: History, contract: str, timestamp: int) -> tuple[int, int] | None:
    """Returns the start and end of the window of `contract` that contains `timestamp`, in epoch microseconds.

    Returns None if `history` has no such contract, or the contract has no windows.
    """
    rules = history.contracts.get(contract)
    if rules is None or rules.window_length is None:
        return None
    return _compute_window_bounds(rules.window_length, rules.window_timezone or history.timezone, timestamp)


class _InheritedWindow:
    """The scopes of one window of the version `lower` that are linked to an alert.

    Their successors are the scopes of the version `current` that cover the same data.
    """

    def __init__(
        self,
        evaluation: AlertEvaluation,
        lower: History,
        current: History,
        contract: str,
        window_key: int,
        condition: str,
    ) -> None:
        self._evaluation, self._lower, self._current = evaluation, lower, current
        self._contract, self._window_key, self._condition = contract, window_key, condition
        self._rules, lower_rules = current.contracts.get(contract), lower.contracts[contract]
        self._has_same_groups = (
            self._rules is not None
            and self._rules.kind == lower_rules.kind
            and self._rules.group_source == lower_rules.group_source
        )
        lower_bounds = _get_window_bounds(lower, contract, window_key)
        current_bounds = _get_window_bounds(current, contract, window_key)
        self._is_batch = not (lower_bounds or current_bounds)
        self.successor_keys = range(MIN_TIMESTAMP, MAX_TIMESTAMP)
        """The window keys that the successors can have."""
        if lower_bounds and current_bounds:
            self.successor_keys = range(current_bounds[0], lower_bounds[1])

    def reconcile_scopes(self) -> None:
        """Transfers the alert of each scope in this window to the scope's failing successors.

        A scope is unlinked from its alert once each of its successors passes or is linked to that alert.
        """
        evaluation, links = self._evaluation, self._read_links()
        if self._rules is None or (self._condition == "below_target" and self._rules.target is None):
            for key, alert_id in links.items():
                _unlink_scope(evaluation, key, alert_id)
            return
        successors_by_group = self._read_successors({key.group for key in links}, self._rules.alerts_when_overdue)
        is_assessed = self._is_window_assessed()
        # A version that started later has seen only a part of the window. A complete batch needs no such proof.
        has_all_data = self._current.start <= max(self._lower.start, self._window_key)
        is_conclusive = has_all_data or (self._is_batch and self._has_same_groups)
        can_unlink = is_conclusive and (is_assessed or self.successor_keys.stop == MAX_TIMESTAMP)
        for key, alert_id in links.items():
            successors = successors_by_group[self._get_group_key(key)]
            linked_keys = self._link_failing_successors(successors, alert_id)
            is_decided = all(each.is_passing or each.key in linked_keys for each in successors)
            # Without a successor, an assessed window shows that this version does not expect the scope.
            if can_unlink and is_decided and (successors or is_assessed):
                _unlink_scope(evaluation, key, alert_id)

    def _link_failing_successors(self, successors: list[ScopeStatus], alert_id: str) -> set[AlertScopeKey]:
        """Links the failing `successors` that have no alert to `alert_id`.

        Returns the keys of the `successors` that this evaluation has linked to that alert.
        """
        alert_by_scope = self._evaluation.alert_by_scope
        failing_keys = {each.key for each in successors if each.is_failing and not each.has_alert}
        if new_keys := [key for key in failing_keys if key not in alert_by_scope]:
            alert_by_scope.update(dict.fromkeys(new_keys, alert_id))
            self._evaluation.get_alert_for_update(alert_id).unresolved += len(new_keys)
        return {key for key in failing_keys if alert_by_scope[key] == alert_id}

    def _get_group_key(self, key: AlertScopeKey) -> _GroupKey:
        """Returns the tenant, environment and group of `key`. The group is "" if the versions group differently."""
        return key.tenant, key.environment, key.group if self._has_same_groups else ""

    def _is_window_assessed(self) -> bool:
        """Returns whether the current version has passed the window's end, and has a revision in it."""
        has_passed_end = self._current.clock >= self.successor_keys.stop
        return has_passed_end and self._evaluation.inputs.has_revision(self._contract, self.successor_keys)

    def _read_links(self) -> dict[AlertScopeKey, str]:
        """Returns the alert id by scope key for this window, without the scopes that this evaluation has unlinked."""
        stored_links = self._evaluation.alert_store.read_scope_links(
            self._lower.history, self._contract, self._window_key, self._condition
        )
        return {key: alert_id for key, alert_id in stored_links.items() if key not in self._evaluation.alert_by_scope}

    def _read_successors(self, groups: set[str], alerts_when_overdue: bool) -> dict[_GroupKey, list[ScopeStatus]]:
        """Returns the statuses of the current version's scopes that succeed those of `groups`, by group key.

        With `alerts_when_overdue`, a scope that is still open can count as failing.
        """
        group_filter = groups if self._has_same_groups else None
        successors_by_group = defaultdict(list)
        for status in self._evaluation.inputs.list_scope_statuses(
            self._condition, self._contract, self.successor_keys, group_filter, alerts_when_overdue
        ):
            successors_by_group[self._get_group_key(status.key)].append(status)
        return successors_by_group
