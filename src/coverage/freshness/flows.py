"""Evaluates each flow against its freshness rule, at a given time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl
from polars import col

from ..core.flow_freshness import (
    FLOW_COLUMNS,
    FLOW_TOTAL_SCHEMA,
    format_flow_name_column,
    join_monitored_flows,
    list_monitored_flows,
    merge_flow_totals,
)
from ..ledger.db.base import Database
from ..ledger.flow_store import read_flow_totals
from ..ledger.history import History
from ..policy import Policy
from ..policy.freshness import format_flow_name
from ..query.flow_changes import find_last_flow_change
from ..timestamps import SECOND, format_age, format_duration, format_timestamp

FlowState = Literal["fresh", "stale", "never observed", "may be silent", "unbooked"]


@dataclass(frozen=True)
class FlowStatus:
    """The freshness of one flow. Times and `max_age` are in microseconds."""

    name: str
    """The display name: SOURCE/TYPE with any tenant and environment, or only SOURCE if there is no `type`."""
    source: str
    state: FlowState
    type: str | None = None
    tenant: str | None = None
    environment: str | None = None
    is_observed: bool = False
    newest_occurred_at: int | None = None
    """The newest event time. In a past evaluation, it is set only for a stale flow, as of its last state change."""
    max_age: int | None = None
    reason: str | None = None
    """The policy's stated reason why the flow is allowed to have no events."""
    cause: str | None = None
    """The message that explains why the flow fails the freshness gate, or None if it passes."""


def serialize_freshness_status(status: Any) -> dict[str, Any]:
    """Returns a `FlowStatus` or an `ArtifactStatus` as a JSON object, with `max_age_s` in seconds."""
    fields: dict[str, Any] = {
        name: format_timestamp(value) if name.endswith("_at") and value is not None else value
        for name, value in vars(status).items()
    }
    max_age = fields.pop("max_age")
    return fields | {"max_age_s": max_age and max_age / SECOND}


def evaluate_flows(policy: Policy, database: Database | None, history: History | None, at: int) -> list[FlowStatus]:
    """Returns the status of every flow that `policy` names, or that `history` had observed by `at` (microseconds)."""
    totals = (
        read_flow_totals(database, history.history) if database and history else pl.DataFrame(schema=FLOW_TOTAL_SCHEMA)
    )
    totals = totals.filter(col("first_known_at") <= at)
    past_lookup = (database, history.history) if database and history and at < history.clock else None
    totals_by_type = merge_flow_totals(totals, by=["source", "type"])
    newest_by_flow = {
        (source, type_): None if past_lookup else time
        for source, type_, time in totals_by_type["source", "type", "newest_occurred_at"].rows()
    }
    return [
        *_evaluate_live_flows(policy, totals, at, past_lookup),
        *_evaluate_silent_and_unbooked_flows(policy, newest_by_flow),
        *_list_unbooked_sources(policy, totals),
    ]


def _evaluate_live_flows(
    policy: Policy, totals: pl.DataFrame, at: int, past_lookup: tuple[Database, int] | None
) -> Iterator[FlowStatus]:
    """Yields the status at `at` (microseconds) of each flow whose freshness rule has a `max_age`.

    `totals` has the stored totals of the observed flows. If `at` precedes the history's clock, `past_lookup` is
    (database, history id), and the state is read from the stored state changes; otherwise it is None.
    """
    monitored_flows = list_monitored_flows(policy)
    observed_flows = (
        join_monitored_flows(totals, monitored_flows).group_by(FLOW_COLUMNS).agg(col("newest_occurred_at").max())
    )
    rows = monitored_flows.join(observed_flows, on=FLOW_COLUMNS, how="left", maintain_order="left").with_columns(
        name=format_flow_name_column()
    )
    for source, type_, tenant, environment, max_age, newest, name in rows.iter_rows():
        state: FlowState = "never observed"
        if newest is not None:
            state = "stale" if at - newest > max_age else "fresh"
        if past_lookup and newest is not None:
            past_state, newest = find_last_flow_change(*past_lookup, (source, type_, tenant, environment), at) or (
                "stale",
                None,
            )
            state, newest = ("fresh", None) if past_state == "fresh" else ("stale", newest)
        cause = None if state == "fresh" else f"The live flow {name} has had no event."
        if state == "stale":
            age_clause = ""
            if newest:
                age = format_age(at - newest)
                age_clause = f"its newest event occurred at {format_timestamp(newest)}, {age} earlier, and "
            cause = f"The flow {name} is stale: {age_clause}its max_age is {format_duration(max_age)}."
        namespace = tenant or None, environment or None
        yield FlowStatus(
            name, source, state, type_, *namespace, state != "never observed", newest, max_age, cause=cause
        )


def _evaluate_silent_and_unbooked_flows(
    policy: Policy, newest_by_flow: dict[tuple[str, str], int | None]
) -> Iterator[FlowStatus]:
    """Yields the status of each flow whose rule has no `max_age`, and of each observed flow that has no rule.

    Their states are "may be silent" and "unbooked", respectively. `newest_by_flow` maps the (source, type) of each
    observed flow to its newest `occurred_at`, or to None if that is unknown.
    """
    observed_sources = {source for source, _ in newest_by_flow}
    for rule in (rule for rule in policy.freshness_rules if rule.max_age is None):
        source, reason = rule.source, (rule.accepted_stale or rule.no_events or "").strip() or None
        for type_ in rule.type or [""]:
            name = format_flow_name(source, type_) if type_ else source
            yield FlowStatus(
                name,
                source,
                "may be silent",
                type_ or None,
                is_observed=(source, type_) in newest_by_flow if type_ else source in observed_sources,
                newest_occurred_at=newest_by_flow.get((source, type_)),
                reason=reason,
                cause=None if reason else f"{name} is booked as silent, with no reason.",
            )
    flows_with_rule = {(rule.source, type_) for rule in policy.freshness_rules for type_ in rule.type or ()}
    silent_sources = {rule.source for rule in policy.freshness_rules if rule.type is None}
    for (source, type_), time in newest_by_flow.items():
        if (source, type_) not in flows_with_rule:
            name = format_flow_name(source, type_)
            problem = "its source is booked with no_events" if source in silent_sources else "has no booking"
            cause = f"The flow {name} was observed, and {problem}."
            yield FlowStatus(name, source, "unbooked", type_, is_observed=True, newest_occurred_at=time, cause=cause)


def _list_unbooked_sources(policy: Policy, totals: pl.DataFrame) -> Iterator[FlowStatus]:
    """Yields an "unbooked" status for each source that an input declares but that has no freshness rule and no event.

    A named input that declares no sources is reported under its own name, unless `totals` has an event from it.
    """
    known_sources = {*(rule.source for rule in policy.freshness_rules), *totals["source"]}
    inputs_with_events = set(totals["input"])
    for name, input_ in policy.named_inputs.items():
        for source in input_.sources or ([name] if policy.inputs and name not in inputs_with_events else []):
            if source not in known_sources:
                known_sources.add(source)
                yield FlowStatus(source, source, "unbooked", cause=f"The registered source {source} has no booking.")


def compute_source_delays(database: Database, history: History) -> pl.DataFrame:
    """Returns a frame with one row per source of `history`, with its event counts and delivery delays.

    Columns: `source`, `events`, `uncorrelated` (events with no subject), `mean_delay_s`, `longest_delay_s` and
    `greatest_skew_s`. Delay is `observed_at` - `occurred_at`, and skew is `occurred_at` - `observed_at`, in seconds.
    """
    return merge_flow_totals(read_flow_totals(database, history.history), by=["source"]).select(
        *("source", "events", "uncorrelated"),
        mean_delay_s=pl.when(col("measured") > 0).then((col("delay_s") / col("measured")).round(3)),
        longest_delay_s=col("longest_delay") / SECOND,
        greatest_skew_s=col("greatest_skew") / SECOND,
    )
