"""The ledger as Prometheus metrics. Labels come from the policy and the topics, never from a record."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any, get_args

from polars import col
from prometheus_client.core import Metric

from ..clock import get_wall_clock
from ..errors import CoverageError, UsageError
from ..freshness.flows import FlowState, evaluate_flows
from ..ledger.db.base import UnavailableError
from ..ledger.history import History
from ..query.finding_counts import read_finding_totals
from ..query.ledger import Ledger, Selection
from ..query.rollups import read_recent_totals, select_scopes
from ..timestamps import MAX_TIMESTAMP, SECOND
from .connection_pool import ConnectionPool

Sample = tuple[str, dict[str, str], float]
"""A metric's name without its prefix, its labels and its value."""
HELP = {
    "ledger_up": "Whether the ledger could be read.",
    "ledger_error": "Whether the ledger could not be read because of an error of this kind.",
    "ledger_wal_bytes": "The size of a SQLite ledger's write-ahead log.",
    "clock_timestamp_seconds": "The last tick that the history has closed.",
    "history_sealed": "Whether its input was declared whole.",
    "records_total": "Records read, by what became of them.",
    "scopes": "Scopes, by status and verdict.",
    "missing": "What the scopes of a status lack.",
    "target_ratio": "The contract's target.",
    "window_start_timestamp_seconds": "The start of the latest assessed window, or of the latest that is all stable.",
    "window_expected": "What that window expects, less what is waived.",
    "window_missing": "What that window lacks.",
    "window_unknown_scopes": "That window's scopes that have no denominator.",
    "findings_total": "Findings, by kind.",
    "flows": "Flows by state, for a policy that books any.",
    "flow_fresh": "Whether this live flow is fresh by the wall clock.",
    "flow_newest_timestamp_seconds": "When its newest event occurred.",
    "worker_state": "1 for the state that the worker is in.",
    "worker_problems": "How many problems the worker reports.",
    "worker_ledger_error": "Whether the worker retries a transient database error, or failed with a permanent one.",
    "partition_lag": "The records, or a followed file's bytes, that are not yet committed.",
    "partition_holds_clock": "Whether this partition holds the clock back.",
    "outlet_failing": "Whether this topic or webhook cannot be delivered to.",
    "outlet_disabled": "Whether this webhook answered 410, and gets no further request until a restart.",
    "outlet_clock_timestamp_seconds": "The tick up to which it has been delivered to.",
}
_ACTIVE_WORKER_STATES = ("starting", "running", "retrying")
_WORKER_STATES = (*_ACTIVE_WORKER_STATES, "silent", "stopped", "failed")
_ERROR_KINDS = ("transient", "permanent")
_PREINITIALIZED_FINDING_KINDS = (
    "invalid",
    "collision",
    "clock_skew",
    "after_stable",
    "source_gap",
    "stale_flow",
    "unbooked_flow",
)
_MAX_SEARCHED_WINDOWS = 500  # in the search for the latest stable window


class LedgerCollector:
    """A Prometheus collector that reads the selected histories at each scrape."""

    def __init__(self, pool: ConnectionPool, selection: Selection) -> None:
        self._pool, self._selection = pool, selection

    def collect(self) -> Iterator[Metric]:
        """Yields the metric families of one scrape. A ledger error is reported in `ledger_up` and `ledger_error`."""
        samples: list[Sample] = []
        error_kind = None
        try:
            with self._pool.acquire() as ledger:
                samples = list(self._collect_samples(ledger))
        except CoverageError as error:
            # `acquire` reports a missing ledger or a rejected login as unavailable too.
            is_transient = isinstance(error, UnavailableError) and not isinstance(error.__cause__, UsageError)
            error_kind = "transient" if is_transient else "permanent"
        samples.append(("ledger_up", {}, error_kind is None))
        samples += [("ledger_error", {"kind": kind}, kind == error_kind) for kind in _ERROR_KINDS]
        by_name = defaultdict(list)
        for name, labels, value in samples:
            by_name[name].append((labels, value))
        for name, labelled_values in by_name.items():
            family = name.removesuffix("_total")
            metric = Metric(f"coverage_{family}", HELP[name], "gauge" if family == name else "counter")
            for labels, value in labelled_values:
                metric.add_sample(f"coverage_{name}", labels, value)
            yield metric

    def _collect_samples(self, ledger: Ledger) -> Iterator[Sample]:
        """Yields the samples of each policy's highest version, and of any other version with an active worker."""
        if (wal_size := ledger.database.get_wal_size()) is not None:
            yield "ledger_wal_bytes", {}, wal_size
        histories, workers = ledger.histories(self._selection), ledger.workers(self._selection)
        history_by_version = {(history.policy_id, history.policy_version): history for history in histories}
        worker_by_version = {(worker["policy_id"], worker["policy_version"]): worker for worker in workers}
        highest_version_by_policy = dict(sorted([*history_by_version, *worker_by_version]))
        exported = set(highest_version_by_policy.items())
        exported |= {
            version for version, worker in worker_by_version.items() if worker["state"] in _ACTIVE_WORKER_STATES
        }
        for version, history in history_by_version.items():
            if version in exported:
                yield from _add_policy_labels(_collect_history_samples(ledger, history, self._selection), *version)
        for version, worker in worker_by_version.items():
            if version in exported:
                yield from _add_policy_labels(_collect_worker_samples(worker), *version)


def _add_policy_labels(samples: Iterator[Sample], policy_id: str, version: int) -> Iterator[Sample]:
    """Returns `samples` with the labels `policy` and `version` added."""
    policy_labels = {"policy": policy_id, "version": str(version)}
    return ((name, policy_labels | labels, value) for name, labels, value in samples)


def _collect_history_samples(ledger: Ledger, history: History, selection: Selection) -> Iterator[Sample]:
    """Yields the samples of `history`: its clock, records, findings, flows, scope counts and latest windows."""
    yield "clock_timestamp_seconds", {}, history.clock / SECOND
    yield "history_sealed", {}, history.sealed
    yield from (("records_total", {"outcome": outcome}, count) for outcome, count in history.balance.items())
    totals_by_kind = read_finding_totals(ledger.database, history, "findings")
    findings = (
        dict.fromkeys(_PREINITIALIZED_FINDING_KINDS, 0) | totals_by_kind
    )  # from 0, so that the first finding increases the counter
    yield from (("findings_total", {"kind": kind}, count) for kind, count in findings.items())
    flows = evaluate_flows(history.policy, ledger.database, history, max(get_wall_clock(), history.clock))
    states = Counter(flow.state for flow in flows) if history.policy.freshness_rules else None
    yield from (("flows", {"state": state}, states[state]) for state in get_args(FlowState) if states is not None)
    for flow in (flow for flow in flows if flow.max_age is not None):
        yield "flow_fresh", {"flow": flow.name}, flow.state == "fresh"
        if flow.newest_occurred_at is not None:
            yield "flow_newest_timestamp_seconds", {"flow": flow.name}, flow.newest_occurred_at / SECOND
    counts = ledger.count_history_scopes(history, selection)
    for row in counts.iter_rows(named=True):
        labels = {name: row[name] for name in ("contract", "status")}
        yield "scopes", labels | {"verdict": row["verdict"]}, row["scopes"]
        if row["verdict"] == "incomplete":
            yield "missing", labels, row["missing"]
    for rules in history.policy.contracts:
        if rules.target:
            yield "target_ratio", {"contract": rules.id}, rules.target
        totals = read_recent_totals(
            ledger.database, history.history, rules.id, MAX_TIMESTAMP, history.clock, _MAX_SEARCHED_WINDOWS
        )
        totals = select_scopes(ledger, history, rules.id, selection).filter_totals(totals)
        for stage, rows in (("latest", totals), ("stable", totals.filter(col("stable") == col("scopes")))):
            for row in rows.head(1).iter_rows(named=True):
                labels = {"contract": rules.id, "window": stage}
                yield "window_start_timestamp_seconds", labels, row["period"] / SECOND
                yield "window_expected", labels, row["expected"] - row["waived"]
                yield "window_missing", labels, row["missing"]
                yield "window_unknown_scopes", labels, row["unknown"]


def _collect_worker_samples(worker: dict[str, Any]) -> Iterator[Sample]:
    """Yields the samples of the heartbeat `worker`: its state, problems, input partitions and sinks."""
    yield from (("worker_state", {"state": state}, state == worker["state"]) for state in _WORKER_STATES)
    yield "worker_problems", {}, len(worker["problems"])
    error_kind = worker["ledger_error"] and worker["ledger_error"]["kind"]
    yield from (("worker_ledger_error", {"kind": kind}, kind == error_kind) for kind in _ERROR_KINDS)
    for partition in worker["partitions"]:
        yield "partition_lag", {"partition": partition["name"]}, partition["lag"]
        yield "partition_holds_clock", {"partition": partition["name"]}, partition["holds_clock"]
    for sink in worker["outlets"]:
        yield "outlet_failing", {"outlet": sink["name"]}, sink["problem"] is not None
        yield "outlet_disabled", {"outlet": sink["name"]}, sink.get("disabled", False)
        if sink["clock"]:
            delivered = datetime.fromisoformat(sink["clock"]).timestamp()
            yield "outlet_clock_timestamp_seconds", {"outlet": sink["name"]}, delivered
