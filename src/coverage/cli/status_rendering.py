"""The summary of a history and the status of a worker, as `status`, `replay` and `reassess` print them."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import polars as pl
from polars import col

from .. import Ledger, Selection
from ..freshness.health_checks import CheckResult
from ..ledger.history import History
from ..serialization import to_json_value
from ..timestamps import floor_to_tick, to_datetime
from .rendering import format_count, format_value, print_frame, print_line, print_table

_STATUSES = ("open", "preliminary", "corrected", "stable")
_VERDICTS = ("complete", "incomplete", "unknown")
_MAX_PRINTED_OPEN_SCOPES = 10
_MAX_JSON_OPEN_SCOPES = 1_000
_LEDGER_ERROR_NOTES = {
    "transient": "This database error is transient, and is retried. The clock does not advance until a retry succeeds.",
    "permanent": "This database error is permanent. Remove its cause, then start the worker again.",
}
UNMEASURED_LATENESS_WARNING = (
    "Lateness was not measured: some records have no observation time, so they count as known when they occurred."
)


def format_balance(balance: dict[str, int]) -> str:
    """Return the record counts by disposition as a sum: "5 records read = 4 accepted + 1 duplicates + ..."."""
    terms = " + ".join(f"{count:,} {disposition}" for disposition, count in balance.items())
    return f"{format_count(sum(balance.values()), 'record')} read = {terms}"


def _count_scopes(ledger: Ledger, history: History, current_only: bool) -> tuple[pl.DataFrame, int]:
    """Return the scope counts of `history`, and the number of scopes that `current_only` excludes from them."""
    with ledger.database.open_snapshot():  # a commit between the two queries would appear as replaced scopes
        all_counts = ledger.count_history_scopes(history, Selection(version=history.policy_version))
        counts = ledger.count_history_scopes(history, Selection()) if current_only else all_counts
    return counts, int(all_counts["scopes"].sum()) - int(counts["scopes"].sum())


def _list_open_scopes(ledger: Ledger, history: History, current_only: bool, limit: int) -> pl.DataFrame:
    """Return up to `limit` open scopes of `history`. `current_only` excludes those that another version replaces."""
    selection = Selection(history.policy_id, None if current_only else history.policy_version)
    return ledger.list_open_scopes(history, selection, limit)


def build_history_summary(ledger: Ledger, history: History, current_only: bool = False) -> dict[str, Any]:
    """Return the JSON summary of `history`. `current_only` excludes the scopes that another version replaces."""
    selection = Selection(history.policy_id, history.policy_version)
    counts, replaced_count = _count_scopes(ledger, history, current_only)

    def serialize_rows(frame: pl.DataFrame) -> Any:
        """Return the rows of `frame` as JSON values, without the policy id and version columns."""
        return to_json_value(frame.drop(history.policy_fields))

    return history.to_dict() | {
        "scopes": {status: counts.filter(status=status)["scopes"].sum() for status in _STATUSES},
        "replaced_scopes": replaced_count,
        "contracts": serialize_rows(counts),
        "open": serialize_rows(_list_open_scopes(ledger, history, current_only, _MAX_JSON_OPEN_SCOPES)),
        "findings": serialize_rows(ledger.finding_counts(selection)),
    }


def print_history_summary(
    ledger: Ledger, history: History, checks: Sequence[CheckResult] = (), current_only: bool = False
) -> None:
    """Print the clock, the health `checks`, the scope counts, the open scopes and the findings of `history`.

    `current_only` excludes the scopes that another version replaces.
    """
    _print_clock(history)
    counts, replaced_count = _count_scopes(ledger, history, current_only)
    if replaced_count:
        print_line(
            f"Replaced by another version, and not counted here: {format_count(replaced_count, 'scope')}. "
            f"--policy-version {history.policy_version} shows all."
        )
    print_line()
    if checks:
        print_table(["question", "answer", ""], map(astuple, checks))
        print_line()
    if counts.is_empty():
        print_line("No scope is current." if replaced_count else "No scope has opened yet.")
    else:
        _print_scope_counts(counts)
    if open_count := int(counts.filter(status="open")["scopes"].sum()):
        print_line()
        truncation_note = f" (the first {_MAX_PRINTED_OPEN_SCOPES})" if open_count > _MAX_PRINTED_OPEN_SCOPES else ""
        print_line(f"{format_count(open_count, 'scope')} still open, with no assessment yet{truncation_note}:", "bold")
        headers = {name: name for name in ("contract", "tenant", "environment", "group", "deadline", "statement")}
        open_scopes = _list_open_scopes(ledger, history, current_only, _MAX_PRINTED_OPEN_SCOPES)
        print_frame(open_scopes, headers, history.timezone)
    findings = ledger.finding_counts(Selection(history.policy_id, history.policy_version))
    print_line()
    if findings.is_empty():
        print_line("No findings.")
    else:
        print_frame(findings, {"kind": "finding", "findings": "times", "count": "count", "message": "for example"})


def _print_clock(history: History) -> None:
    """Print the clock, seal state and last commit time of `history`, and a warning if lateness is unmeasured."""
    timezone = history.timezone
    clock = format_value(to_datetime(history.clock), timezone)
    seal_state = "sealed" if history.sealed else "not sealed"
    print_line(f"Policy {history.label}: the clock stands at {clock} {timezone}; {seal_state}.", "bold")
    if history.committed_at and not history.sealed:
        print_line(f"Last commit: {format_value(to_datetime(floor_to_tick(history.committed_at)), timezone)}.")
    if history.unmeasured_since is not None:
        print_line(UNMEASURED_LATENESS_WARNING, "yellow")


def _print_scope_counts(counts: pl.DataFrame) -> None:
    """Print a row for each contract in `counts`: its scopes by status, and its assessed scopes by verdict."""
    is_assessed = col("status") != "open"
    by_contract = counts.group_by("contract", maintain_order=True).agg(
        *(col("scopes").filter(col("status") == status).sum().alias(status) for status in _STATUSES),
        *(col("scopes").filter(is_assessed, col("verdict") == verdict).sum().alias(verdict) for verdict in _VERDICTS),
    )
    print_frame(by_contract, {name: name for name in by_contract.columns})


def print_worker_status(worker: dict[str, Any]) -> None:
    """Print the state, errors and partition offsets of `worker`, an item of `Ledger.workers`."""
    name = f"Worker of {worker['policy_id']} v{worker['policy_version']} (process {worker['pid']} on {worker['host']})"
    print_line(f"{name}: {worker['state']}, as of {worker['reported_at'][:19]}Z.", "bold")
    if worker["state"] == "silent":
        print_line(
            "It has died, or cannot reach the ledger. The clock stands still, so nobody is declared missing.", "yellow"
        )
    for problem in worker["problems"]:
        print_line(problem, "yellow")
    if worker["ledger_error"]:
        print_line(_LEDGER_ERROR_NOTES[worker["ledger_error"]["kind"]], "yellow")
    if worker["last_ledger_outage"]:
        print_line(f"The ledger was last unavailable from {worker['last_ledger_outage']}.")
    rows = []
    for partition in worker["partitions"]:
        remark = "holds the clock" if partition["holds_clock"] else ""
        rows.append((partition["name"], partition["offset"], partition["lag"], partition["clock"], remark))
    if rows:
        print_table(["partition", "offset", "lag", "clock", ""], rows)
