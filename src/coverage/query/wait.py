"""Polls a ledger until the selected scopes are stable, complete or on target."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import polars as pl
from polars import col

from ..errors import UsageError, suggest_closest
from ..ledger import views
from ..ledger.db.base import UnavailableError
from ..ledger.history import History, build_windows
from ..timestamps import format_timestamp
from .history_selection import select_single_history
from .ledger import Ledger, Selection
from .sql import WhereClause

_IS_COMPLETE = f"{views.ASSESSMENT_COLUMNS['verdict']} = 'complete'"
REQUIREMENTS = {
    "stable": views.ASSESSMENT_COLUMNS["is_stable"],
    "complete": _IS_COMPLETE,
    "target": f"coalesce(r.meets_target, {_IS_COMPLETE})",  # an earlier version of the contract may have had no target
}
_MAX_EXAMPLE_SCOPES = 10
_POLL_INTERVAL_SECONDS = 0.5
_MIN_IDLE_TO_QUERY_RATIO = 4  # a slow poll is followed by a longer pause


@dataclass(frozen=True)
class WaitResult:
    """The state of the selected scopes when `wait_for_scopes` returned, relative to the requirements `require`."""

    require: list[str]
    scopes: int
    unmet: int
    """The number of `scopes` that fail `require`. An open scope has no assessment, and so fails."""
    examples: pl.DataFrame
    """The first of the unmet scopes."""
    is_sealed: bool
    """Whether the history is sealed, so that the result cannot change."""
    counts: dict[str, int]
    """The number of `unknown` scopes, and the others' sums of `expected`, `observed`, `missing` and `waived`."""

    @property
    def is_met(self) -> bool:
        """Whether at least one scope is selected and all selected scopes meet the requirements."""
        return self.scopes > 0 and self.unmet == 0


def wait_for_scopes(
    ledger: Ledger,
    selection: Selection,
    require: Collection[str] | None,
    timeout: float,
    sleep: Callable[[float], None] = time.sleep,
) -> WaitResult:
    """Blocks until the selected scopes exist and all meet `require`, their history is sealed, or `timeout` is up.

    `require` defaults to stable and complete; or to stable and target, if the contract has a target.
    `timeout` is in seconds.
    """
    contract = selection.contract or ""
    history = select_single_history(ledger.database, selection.policy, selection.version, contract)
    if require is None:
        require = ["stable", "complete" if history.contracts[contract].target is None else "target"]
    _validate_request(ledger, selection, history, require)
    deadline = time.monotonic() + timeout
    while True:
        poll_start = time.monotonic()
        try:
            with ledger.database.open_snapshot():
                if result := _poll_status(ledger, selection, list(require), is_timed_out=poll_start >= deadline):
                    return result
        except UnavailableError:
            if poll_start >= deadline:
                raise
        now = time.monotonic()
        interval = max(_POLL_INTERVAL_SECONDS, _MIN_IDLE_TO_QUERY_RATIO * (now - poll_start))
        sleep(max(0, min(interval, deadline - now)))


def _poll_status(ledger: Ledger, selection: Selection, require: list[str], is_timed_out: bool) -> WaitResult | None:
    """Checks the selected scopes against `require` once, and returns None if polling must continue.

    It returns a result if scopes exist and all meet `require`, if the history is sealed, or if `is_timed_out`.
    """
    is_unmet = f"NOT ({' AND '.join(REQUIREMENTS[name] for name in require)})"
    open_count = ledger.count_open_scopes(selection)
    scope_count = ledger.count_assessed_scopes(selection) + open_count
    unmet_count = ledger.count_assessed_scopes(selection, WhereClause(is_unmet)) + open_count
    is_sealed = _is_sealed(ledger, selection)
    if (unmet_count or not scope_count) and not is_sealed and not is_timed_out:
        return None
    examples = ledger.list_scopes(selection, WhereClause(f"({is_unmet} OR r.status = 'open')"), _MAX_EXAMPLE_SCOPES)
    counts = _sum_counts(ledger.scope_counts(selection))
    return WaitResult(require, scope_count, unmet_count, examples.head(_MAX_EXAMPLE_SCOPES), is_sealed, counts)


def _is_sealed(ledger: Ledger, selection: Selection) -> bool:
    """Returns whether `selection.contract` is sealed, among the selected histories of `ledger` that define it.

    The history of the highest policy version must be sealed. Each lower version must be sealed too, or have a clock
    at or before that of the highest.
    """
    *lower, highest = (history for history in ledger.histories(selection) if selection.contract in history.contracts)
    return bool(highest.sealed) and all(history.sealed or history.clock <= highest.clock for history in lower)


def _sum_counts(scope_counts: pl.DataFrame) -> dict[str, int]:
    """Returns the number of `unknown` scopes in `scope_counts`, and the sums of the other scopes' counts.

    The sums have the keys `expected`, `observed`, `missing` and `waived`.
    """
    is_unknown = col("verdict") == "unknown"
    expected, observed, missing = scope_counts.filter(~is_unknown)["expected", "observed", "missing"].sum().row(0)
    return {
        "expected": expected,
        "observed": observed,
        "missing": missing,
        "waived": expected - observed - missing,
        "unknown": int(scope_counts.filter(is_unknown)["scopes"].sum()),
    }


def _validate_request(ledger: Ledger, selection: Selection, history: History, require: Collection[str]) -> None:
    """Raises `UsageError` if `require` can never be met. `history` is the highest selected version."""
    for name in require or [""]:
        if name not in REQUIREMENTS:
            raise UsageError(
                f'--require takes {", ".join(REQUIREMENTS)}, not "{name}".{suggest_closest(name, REQUIREMENTS)}'
            )
    rules = history.contracts[selection.contract or ""]
    if "target" in require and rules.target is None:
        raise UsageError(f'The contract "{rules.id}" has no `target`.')
    if (start := ledger.resolve_timestamp(selection, "window")) is None:
        return
    if not ledger.list_scopes(selection, limit=1).is_empty():  # perhaps of a lower version, which had other windows
        return
    if (windows := build_windows(history, rules)) is None:
        raise UsageError(f'The contract "{rules.id}" has batches and no windows. Name one with --group.')
    if (containing_start := windows.get_bounds(start)[0]) != start:
        start_text = format_timestamp(containing_start)
        raise UsageError(f"No window starts at {selection.window}. The one that holds it starts at {start_text}.")
