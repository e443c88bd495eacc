"""The revisions and findings that the alert rules evaluate."""

import json
from collections.abc import Collection
from typing import NamedTuple

from ..assessment.verdict import build_verdict_condition
from ..ledger.alert_store import AlertScopeKey
from ..ledger.db.base import Database
from ..ledger.schema import SCOPE_KEY
from ..ledger.views import ASSESSMENT_COLUMNS, build_latest_revision_condition

# By condition, whether the revision `{r}` fails it and whether it passes. With an unknown verdict it does neither.
_PREDICATES = {
    "incomplete": (build_verdict_condition("incomplete", "{r}."), build_verdict_condition("complete", "{r}.")),
    "below_target": ("NOT {r}.meets_target", "{r}.meets_target"),
}
SCOPE_CONDITIONS = tuple(_PREDICATES)
_KEY_COLUMNS = ", ".join(f'r."{name}"' for name in SCOPE_KEY)
_IN_TICK_RANGE = "r.history = ? AND r.known_at > ? AND r.known_at <= ?"


class ScopeTransition(NamedTuple):
    """A revision or an `overdue` finding with which a scope starts to fail a condition, or to pass it."""

    key: AlertScopeKey
    known_at: int
    is_failing: bool
    missing_count: int
    assessment_id: str | None
    """None for an `overdue` finding."""
    statement: str
    alert_id: str | None
    """The alert that the ledger links the scope to."""


class ScopeStatus(NamedTuple):
    """A scope's current result for one condition. With an unknown verdict it neither fails nor passes."""

    key: AlertScopeKey
    is_failing: bool
    is_passing: bool
    has_alert: bool


def _build_scope_join(alias: str) -> str:
    """Returns the predicate that the row `alias` is of the same scope as the row `r`."""
    return " AND ".join(f'{alias}."{name}" = r."{name}"' for name in SCOPE_KEY)


class AlertInputReader:
    """Runs the queries that the alert rules need on one history.

    In every method, `after` and `until` are ticks in microseconds that bound the range (`after`, `until`].
    """

    def __init__(self, database: Database, history_id: int) -> None:
        self._database, self._history_id = database, history_id

    def limit_tick_range(self, after: int, until: int, max_row_count: int) -> int:
        """Returns `until`, reduced to the first tick at which a table has over `max_row_count` rows after `after`.

        The tables are those of the revisions, the findings and the flow changes.
        """
        for table in ("revisions", "finding_rows", "flow_rows"):
            sql = f"SELECT known_at FROM {table} WHERE history = ? AND known_at > ? ORDER BY known_at LIMIT 1 OFFSET ?"
            for (tick,) in self._database.fetch_all(sql, (self._history_id, after, max_row_count)):
                until = min(until, tick)
        return until

    def list_findings(self, after: int, until: int) -> list[tuple[int, str | None, str, int, str]]:
        """Returns (known_at, contract, kind, count, message) of the findings in (`after`, `until`], oldest first.

        Findings of the kind `stale_flow` are excluded. Messages are truncated to 1,000 characters.
        """
        sql = f"""SELECT known_at, contract, kind, "count", substr(message, 1, 1000) FROM finding_rows r
            WHERE {_IN_TICK_RANGE} AND kind <> 'stale_flow' ORDER BY known_at, "row\""""
        return self._database.fetch_all(sql, (self._history_id, after, until))

    def list_revision_transitions(
        self, condition: str, deferred_contracts: Collection[str], after: int, until: int
    ) -> list[ScopeTransition]:
        """Returns a transition for each revision with which a scope starts to fail or to pass `condition`.

        Only revisions known in the ticks (`after`, `until`] are read, in order of publication. `condition` is one of
        `SCOPE_CONDITIONS`. A revision of a contract in `deferred_contracts` counts as failing only if it is stable or
        follows a stable revision. For other contracts, a first revision that passes is not a transition.
        """
        is_deferred = " OR ".join(["false", *(f"r.contract = '{contract}'" for contract in deferred_contracts)])
        is_stable = "{r}.after_stable OR {r}.status = 'stable'"
        fails, passes = _PREDICATES[condition]
        templates = (f"({fails} AND (NOT ({is_deferred}) OR {is_stable}))", passes)
        is_failing, is_passing = (template.format(r="r") for template in templates)
        was_failing, was_passing = (f"coalesce({template.format(r='p')}, false)" for template in templates)
        sql = f"""
            SELECT {_KEY_COLUMNS}, r.known_at, {is_failing}, {ASSESSMENT_COLUMNS["missing"]},
                {ASSESSMENT_COLUMNS["id"]}, r.statement, link.alert
            FROM revisions r JOIN histories h ON h.history = r.history
            LEFT JOIN revisions p ON {_build_scope_join("p")} AND p.revision = r.revision - 1
            LEFT JOIN alert_scopes link ON {_build_scope_join("link")} AND link.condition = '{condition}'
            WHERE {_IN_TICK_RANGE} AND ({is_failing} OR r.revision > 1 OR {is_deferred})
                AND (({is_failing} AND NOT {was_failing}) OR ({is_passing} AND NOT {was_passing}))
            ORDER BY r.known_at, r."row\""""
        return self._fetch_transitions(sql, condition, after, until)

    def list_overdue_transitions(self, after: int, until: int) -> list[ScopeTransition]:
        """Returns a failing `incomplete` transition for each `overdue` finding in (`after`, `until`], oldest first."""
        sql = f"""
            SELECT {_KEY_COLUMNS}, r.known_at, true, r."count", NULL, r.message, link.alert FROM finding_rows r
            LEFT JOIN alert_scopes link ON {_build_scope_join("link")} AND link.condition = 'incomplete'
            WHERE {_IN_TICK_RANGE} AND r.kind = 'overdue' ORDER BY r.known_at, r."row\""""
        return self._fetch_transitions(sql, "incomplete", after, until)

    def _fetch_transitions(self, sql: str, condition: str, after: int, until: int) -> list[ScopeTransition]:
        """Runs `sql` with the parameters (history id, `after`, `until`), and returns its rows as transitions."""
        key_length = len(SCOPE_KEY)
        return [
            ScopeTransition(AlertScopeKey._make([*row[:key_length], condition]), *row[key_length:])
            for row in self._database.fetch_all(sql, (self._history_id, after, until))
        ]

    def list_overdue_subjects(self, transition: ScopeTransition) -> list[str]:
        """Returns the subjects of the `overdue` finding from which `transition` was created."""
        sql = f"""SELECT records FROM finding_rows r
            WHERE r.history = ? AND r.known_at = ? AND ({_KEY_COLUMNS}) = (?, ?, ?, ?, ?, ?) AND r.kind = 'overdue'"""
        parameters = (self._history_id, transition.known_at, *transition.key[: len(SCOPE_KEY)])
        ((records,),) = self._database.fetch_all(sql, parameters)
        return [record["subject"] for record in json.loads(records)]

    def find_previous_window(self, contract: str, window_key: int) -> int | None:
        """Returns the key of the last window before `window_key` that has a revision."""
        sql = "SELECT max(window_key) FROM revisions WHERE history = ? AND contract = ? AND window_key < ?"
        previous_key: int | None = self._database.fetch_all(sql, (self._history_id, contract, window_key))[0][0]
        return previous_key

    def list_revised_windows(self, after: int, until: int) -> list[tuple[str, int]]:
        """Returns the distinct (contract id, window key) pairs of the revisions known in ticks (`after`, `until`]."""
        sql = f"SELECT DISTINCT contract, window_key FROM revisions r WHERE {_IN_TICK_RANGE}"
        return self._database.fetch_all(sql, (self._history_id, after, until))

    def has_revision(self, contract: str, window_keys: range) -> bool:
        """Returns whether `contract` has a revision whose window key is in `window_keys`."""
        sql = "SELECT 1 FROM revisions WHERE history = ? AND contract = ? AND window_key >= ? AND window_key < ?"
        parameters = (self._history_id, contract, window_keys.start, window_keys.stop)
        return bool(self._database.fetch_all(f"{sql} LIMIT 1", parameters))

    def list_passing_links(self, condition: str, until: int) -> list[tuple[AlertScopeKey, str, str]]:
        """Returns (scope key, alert id, statement) of each scope that is linked to an alert but passes `condition`.

        A scope is included only if its latest revision passes and was known by the tick `until`.
        """
        is_passing = _PREDICATES[condition][1].format(r="r")
        sql = f"""SELECT {_KEY_COLUMNS}, link.condition, link.alert, r.statement
            FROM alert_scopes link JOIN revisions r ON {_build_scope_join("link")}
            WHERE link.history = ? AND link.condition = ? AND r.known_at <= ?
            AND {is_passing} AND {build_latest_revision_condition()}"""
        rows = self._database.fetch_all(sql, (self._history_id, condition, until))
        return [(AlertScopeKey(*key), alert_id, statement) for *key, alert_id, statement in rows]

    def list_scope_statuses(
        self, condition: str, contract: str, window_keys: range, groups: Collection[str] | None, can_fail_open: bool
    ) -> list[ScopeStatus]:
        """Returns whether each scope of `contract` in `window_keys` currently fails or passes `condition`.

        Unless `groups` is None, only the scopes of those groups are included. An open scope never passes, and can fail
        only if `can_fail_open` is true.
        """
        is_failing, is_passing = (template.format(r="r") for template in _PREDICATES[condition])
        queries = (
            ("revisions", f"{is_failing}, {is_passing}", build_latest_revision_condition()),
            ("open_tallies", f"{is_failing if can_fail_open else 'false'}, false", "true"),
        )
        parameters = [condition, self._history_id, contract, window_keys.start, window_keys.stop]
        is_in_groups = "true"
        if groups is not None:
            is_in_groups, groups_parameter = self._database.build_in_predicate('r."group"', groups)
            parameters.append(groups_parameter)
        statuses: dict[AlertScopeKey, ScopeStatus] = {}
        for table, result_columns, is_latest in queries:
            sql = f"""SELECT {_KEY_COLUMNS}, {result_columns}, link.alert FROM {table} r
                LEFT JOIN alert_scopes link ON {_build_scope_join("link")} AND link.condition = ?
                WHERE r.history = ? AND r.contract = ? AND r.window_key >= ? AND r.window_key < ?
                AND {is_in_groups} AND {is_latest}"""
            for *scope, fails, passes, alert_id in self._database.fetch_all(sql, parameters):
                key = AlertScopeKey._make([*scope, condition])
                statuses.setdefault(key, ScopeStatus(key, bool(fails), bool(passes), alert_id is not None))
        return list(statuses.values())


def read_lower_version_clocks(database: Database, policy_id: str, policy_version: int) -> dict[int, int]:
    """Returns the clock of each version below `policy_version`, by history id in ascending order."""
    sql = "SELECT history, clock FROM histories WHERE policy_id = ? AND policy_version < ? ORDER BY history"
    return dict(database.fetch_all(sql, (policy_id, policy_version)))
