"""Stores a history's flows: the running totals of each, and the state changes of those that are monitored."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from ..core.flow_freshness import (
    FLOW_COLUMNS,
    FLOW_TOTAL_KEY,
    FLOW_TOTAL_SCHEMA,
    FreshnessMonitor,
    aggregate_flow_events,
    format_flow_name_column,
    merge_flow_totals,
    report_flows_without_rule,
    report_stale_flows,
    select_flow_events,
)
from ..core.step import Step
from .db.base import Database, quote_identifiers
from .history import History
from .table_write import TableWrite, add_row_numbers

FLOW_CHANGE_SCHEMA = {
    "known_at": pl.Int64,
    **dict.fromkeys((*FLOW_COLUMNS, "state"), pl.String),
    "newest_occurred_at": pl.Int64,
}


def read_flow_totals(database: Database, history: int, sources: Collection[str] | None = None) -> pl.DataFrame:
    """Returns the stored totals (`FLOW_TOTAL_SCHEMA`) of the flows of `sources`, or of all flows if it is None."""
    sql = f"SELECT {quote_identifiers(FLOW_TOTAL_SCHEMA)} FROM flows WHERE history = ?"
    if sources is None:
        return database.fetch_frame(sql, (history,), FLOW_TOTAL_SCHEMA)
    source_predicate, source_parameter = database.build_in_predicate("source", sources)
    return database.fetch_frame(f"{sql} AND {source_predicate}", (history, source_parameter), FLOW_TOTAL_SCHEMA)


@dataclass(frozen=True)
class FlowChanges:
    """The effect of one step on the flows: their event totals, state-change writes and `stale_flow` finding items."""

    step_totals: pl.DataFrame | None
    """The totals of the step's own events, or None if it has none."""
    writes: list[TableWrite]
    finding_items: list[pl.DataFrame]


class FlowChangeTracker:
    """Runs a history's `FreshnessMonitor`, and turns its state changes into writes."""

    def __init__(self, database: Database, history: History) -> None:
        self._is_sealed = bool(history.sealed)
        monitored_sources = {rule.source for rule in history.policy.freshness_rules}
        stored_totals = read_flow_totals(database, history.history, monitored_sources)
        self.monitor = FreshnessMonitor(history.policy, history.start, stored_totals)

    def process_step(self, step: Step, records: pl.DataFrame) -> FlowChanges:
        """Advances the freshness monitor over `step` and its `records`, and returns the resulting `FlowChanges`.

        It must be called exactly once for each step, in step order.
        """
        self._is_sealed = self._is_sealed or step.is_seal
        events = select_flow_events(records)
        step_totals = aggregate_flow_events(events) if events.height else None
        # From the seal on, the clock advances without input, which must make no flow stale.
        changes = self.monitor.process_step(step, events, step.after if self._is_sealed else step.until)
        if changes.is_empty():
            return FlowChanges(step_totals, [], [])
        changed_flows = changes.select(flow=format_flow_name_column()).unique()
        stale_flow_items = report_stale_flows(changes)
        writes = [
            TableWrite("flow_rows", add_row_numbers(changes.select(*FLOW_CHANGE_SCHEMA))),
            TableWrite("stale_flows", changed_flows, is_delete=True),
            TableWrite("stale_flows", self.monitor.list_stale_flows().join(changed_flows, on="flow", how="semi")),
        ]
        return FlowChanges(step_totals, writes, [stale_flow_items] if stale_flow_items.height else [])


def build_flow_total_writes(
    database: Database, history: History, step_totals: pl.DataFrame | None
) -> tuple[list[TableWrite], list[pl.DataFrame]]:
    """Returns the writes that add `step_totals` to the stored totals, and finding items for new flows with no rule."""
    if step_totals is None:
        return [], []
    stored_totals = read_flow_totals(database, history.history, step_totals["source"].unique().to_list())
    finding_items = []
    if history.policy.freshness_rules:
        new_flows = step_totals.join(stored_totals, on=["source", "type"], how="anti")
        if new_flows.height and (items := report_flows_without_rule(history.policy, new_flows)).height:
            finding_items.append(items)
    totals = merge_flow_totals(stored_totals.join(step_totals, on=FLOW_TOTAL_KEY, how="semi"), step_totals)
    return [TableWrite("flows", totals, ("history", *FLOW_TOTAL_KEY))], finding_items
