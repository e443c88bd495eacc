"""The alert rule for the conditions on scopes: `incomplete` and `below_target`.

The scopes of a contract that start to fail at one tick are one alert, which is resolved when the last of them passes.
A subject that still fails in the previous window is linked to that window's alert, so an outage is one alert however
long it lasts, and does not hide the next subject that fails.

A contract with `alerts_when_overdue` has missing subjects whose deadlines have not passed, so its scope fails only when
a subject is overdue or the scope is stable.
"""

from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from ...errors import UsageError
from ...ledger.db.connect import LedgerLocation
from ...ledger.history import History
from ...policy import Policy
from ...query.alert_inputs import ScopeTransition
from ...query.ledger import Ledger, Selection
from ...timestamps import format_timestamp
from .evaluator import AlertEvaluation

_MAX_LISTED_ITEMS = 10  # subjects or assessment ids in one alert
_MAX_QUERIED_SCOPES = 3  # listing the missing subjects of a batch reads its evidence
_FAILING_LABELS = {"incomplete": "incomplete", "below_target": "below target"}
_PASSING_LABELS = {"incomplete": "complete", "below_target": "on target"}


class ScopeAlertRule:
    """An `AlertRule` that alerts on the scopes that meet `condition`, "incomplete" or "below_target"."""

    def __init__(self, condition: str, policy: Policy, ledger: LedgerLocation) -> None:
        self._condition, self._ledger = condition, ledger
        self._per_subject_contracts = {contract.id for contract in policy.contracts if contract.subject_is_group}
        self._deferred_contracts = [contract.id for contract in policy.contracts if contract.alerts_when_overdue]

    def __call__(self, evaluation: AlertEvaluation) -> None:
        """Applies the scope transitions in the tick range of `evaluation`, grouped by tick and contract."""
        if not evaluation.is_condition_active(self._condition):
            return
        inputs, after, until = evaluation.inputs, evaluation.after, evaluation.until
        transitions = []
        if self._deferred_contracts and self._condition == "incomplete":
            transitions += inputs.list_overdue_transitions(after, until)
        transitions += inputs.list_revision_transitions(self._condition, self._deferred_contracts, after, until)
        get_tick_and_contract = attrgetter("known_at", "key.contract")
        transitions.sort(key=get_tick_and_contract)
        for (_, contract), simultaneous in groupby(transitions, get_tick_and_contract):
            # If a scope has a finding and a revision at one tick, the revision comes later and replaces it.
            last_by_scope = {transition.key: transition for transition in simultaneous}
            self._apply_transitions(evaluation, contract, list(last_by_scope.values()))

    def _apply_transitions(
        self, evaluation: AlertEvaluation, contract: str, transitions: list[ScopeTransition]
    ) -> None:
        """Links newly failing scopes to alerts and unlinks passing ones, for one tick's `transitions` of `contract`.

        Failing scopes are linked first, so that the alert of a continuing outage is not resolved.
        """
        with_alert_ids = [(each, evaluation.alert_by_scope.get(each.key, each.alert_id)) for each in transitions]
        newly_failing = [each for each, alert_id in with_alert_ids if each.is_failing and not alert_id]
        if newly_failing and evaluation.can_fire_alert(self._condition, contract):
            self._link_failing_scopes(evaluation, contract, newly_failing)
        for transition, alert_id in with_alert_ids:
            if alert_id and not transition.is_failing:
                self._unlink_passing_scope(evaluation, transition, alert_id)

    def _unlink_passing_scope(self, evaluation: AlertEvaluation, transition: ScopeTransition, alert_id: str) -> None:
        """Unlinks the scope of `transition` from the alert `alert_id`, and resolves the alert if no scope remains."""
        alert = evaluation.unlink_scope(transition.key, alert_id)
        if alert.unresolved:
            return
        if alert.count == 1:
            resolution = _describe_transition(evaluation.history, transition)
        else:
            label = _PASSING_LABELS[self._condition]
            resolution = f"{transition.key.contract}: all {alert.count:,} scopes are now {label}."
        evaluation.resolve_alert(alert, transition.known_at, resolution)

    def _link_failing_scopes(self, evaluation: AlertEvaluation, contract: str, failing: list[ScopeTransition]) -> None:
        """Links each scope to its subject's alert of the previous window, and fires one new alert for the others."""
        unlinked: list[ScopeTransition] = []
        for _, same_window in groupby(failing, attrgetter("key.window_key")):
            transitions = list(same_window)
            previous_ids = self._find_previous_alert_ids(evaluation, transitions)
            for transition, alert_id in zip(transitions, previous_ids, strict=True):
                if alert_id:
                    _link_scope(evaluation, transition, alert_id)
                else:
                    unlinked.append(transition)
        if unlinked:
            summary, details = self._describe_alert(evaluation, unlinked)
            alert = evaluation.fire_alert(self._condition, contract, None, unlinked[0].known_at, summary, **details)
            for transition in unlinked:
                _link_scope(evaluation, transition, alert.id)

    def _find_previous_alert_ids(
        self, evaluation: AlertEvaluation, transitions: list[ScopeTransition]
    ) -> list[str | None]:
        """Returns, for each of the `transitions` of one window, its subject's alert id in the previous window."""
        key = transitions[0].key
        previous_window = None
        if key.contract in self._per_subject_contracts:
            previous_window = evaluation.inputs.find_previous_window(key.contract, key.window_key)
        if previous_window is None:
            return [None] * len(transitions)
        groups = {transition.key.group for transition in transitions}
        stored_links = evaluation.alert_store.read_scope_links(
            key.history, key.contract, previous_window, self._condition, groups
        )
        previous_keys = (transition.key._replace(window_key=previous_window) for transition in transitions)
        return [evaluation.alert_by_scope.get(each, stored_links.get(each)) for each in previous_keys]

    def _describe_alert(
        self, evaluation: AlertEvaluation, transitions: list[ScopeTransition]
    ) -> tuple[str, dict[str, Any]]:
        """Returns the summary and the details of a new alert for `transitions`."""
        first, missing_count = transitions[0], sum(transition.missing_count for transition in transitions)
        if first.key.contract in self._per_subject_contracts:
            subjects = list(dict.fromkeys(transition.key.group for transition in transitions))
            subject_count = len(subjects)
        else:
            queried = transitions[:_MAX_QUERIED_SCOPES]
            subjects = [subject for each in queried for subject in self._list_missing_subjects(evaluation, each)]
            subject_count = missing_count
        subjects = subjects[:_MAX_LISTED_ITEMS]
        if len(transitions) == 1:
            summary = _describe_transition(evaluation.history, first)
        else:
            summary = (
                f"{first.key.contract}: {len(transitions):,} scopes are {_FAILING_LABELS[self._condition]} "
                f"at {format_timestamp(first.known_at)}, with {missing_count:,} missing."
            )
        if subjects and subjects != [first.key.group]:
            unlisted_count = subject_count - len(subjects)
            ending = f" and {unlisted_count:,} more." if unlisted_count > 0 else "."
            summary += f" Missing: {', '.join(subjects)}{ending}"
        assessment_ids = [each.assessment_id for each in transitions[:_MAX_LISTED_ITEMS] if each.assessment_id]
        return summary, {
            "scopes": len(transitions),
            "missing": missing_count,
            "subjects": subjects,
            "assessments": assessment_ids,
        }

    def _list_missing_subjects(self, evaluation: AlertEvaluation, transition: ScopeTransition) -> list[str]:
        """Returns the scope's first missing subjects, or none if its evidence has been pruned."""
        if transition.assessment_id is None:
            return evaluation.inputs.list_overdue_subjects(transition)[:_MAX_LISTED_ITEMS]
        with Ledger(self._ledger) as ledger, suppress(UsageError):
            if selection := Selection.from_assessment_id(transition.assessment_id):
                return ledger.missing(selection)["subject"].drop_nulls().head(_MAX_LISTED_ITEMS).to_list()
        return []


def _link_scope(evaluation: AlertEvaluation, transition: ScopeTransition, alert_id: str) -> None:
    """Links the failing scope of `transition` to the alert `alert_id`, and increments the alert's scope counts."""
    alert = evaluation.get_alert_for_update(alert_id)
    alert.count += 1
    alert.unresolved += 1
    alert.last_at = transition.known_at
    evaluation.alert_by_scope[transition.key] = alert_id


def _describe_transition(history: History, transition: ScopeTransition) -> str:
    """Returns the scope's name and the transition's statement."""
    key = transition.key
    name_parts = [part for part in (key.contract, key.tenant, key.environment, key.group) if part]
    if history.contracts[key.contract].is_windowed:
        name_parts.append(f"from {format_timestamp(key.window_key)}")
    return f"{' '.join(name_parts)}: {transition.statement}"
