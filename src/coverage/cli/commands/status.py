"""The `status` command, which reports on each history and each worker."""

from typing import Annotated, Any

import typer

from ... import Ledger, Selection
from ...clock import get_wall_clock
from ...formats.timestamp_parsing import parse_timestamp_argument
from ...freshness.flows import compute_source_delays, serialize_freshness_status
from ...freshness.health_summary import get_health_summary
from ...ledger.db.connect import DEFAULT_LEDGER
from ...ledger.history import History
from ...query.history_selection import select_histories
from ..freshness_rendering import print_flows
from ..json_output import print_json
from ..options import JsonOption, LedgerOption
from ..rendering import MAX_TABLE_ROWS, print_line, print_table
from ..selection_options import HISTORY_FIELDS, add_selection_options
from ..status_rendering import build_history_summary, format_balance, print_history_summary, print_worker_status


class _HistoryStatusReport:
    """A report of the health, scope counts, flows and source delays of `history` at the time `at` (default: now).

    `current_only` excludes the scopes that another version replaces.
    """

    def __init__(self, ledger: Ledger, history: History, at: str | None, current_only: bool) -> None:
        self._ledger = ledger
        self._history = history
        self._current_only = current_only
        timestamp = parse_timestamp_argument(at, "--at", history.timezone)
        self._at = get_wall_clock() if timestamp is None else timestamp
        self._health = get_health_summary(ledger, history, self._at, versions=[history] if current_only else None)
        self._source_delays = compute_source_delays(ledger.database, history)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as the JSON object that `status --json` prints for one history."""
        checks = {check.question: {"answer": check.answer, "detail": check.detail} for check in self._health.checks}
        return build_history_summary(self._ledger, self._history, self._current_only) | {
            "questions": checks,
            "flows": list(map(serialize_freshness_status, self._health.flows)),
            "sources": self._source_delays.to_dicts(),
        }

    def print_tables(self) -> None:
        """Print the history summary, the flow and source delay tables, and the record counts."""
        print_history_summary(self._ledger, self._history, self._health.checks, self._current_only)
        print_line()
        if self._history.policy.freshness_rules:
            print_flows(self._health.flows, self._at, self._history.timezone)
            print_line()
        if self._source_delays.height:
            headers = ["source", "events", "uncorrelated", "mean delay (s)", "longest (s)", "skew (s)"]
            print_table(headers, self._source_delays.head(MAX_TABLE_ROWS).iter_rows())
            print_line()
        print_line(format_balance(self._history.balance) + ".")
        print_line()


@add_selection_options(*HISTORY_FIELDS)
def show_status(
    *,
    ledger: LedgerOption = DEFAULT_LEDGER,
    selection: Selection,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Answer the five questions as of this time.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show whether each history is valid, correlated, fresh, complete and stable."""
    with Ledger(ledger) as reader:
        workers = reader.workers(selection)
        if workers:  # a worker has no history until its first record, so finding none is not an error
            histories = reader.histories(selection)
        else:
            histories = select_histories(reader.database, selection.policy, selection.version)
        current_only = selection.version is None
        reports = [_HistoryStatusReport(reader, history, at, current_only) for history in histories]
        if as_json:
            print_json({"histories": [report.to_dict() for report in reports], "workers": workers})
            return
        for report in reports:
            report.print_tables()
        for worker in workers:
            print_worker_status(worker)
