"""Aggregates the events of each flow (source, type, tenant, environment), and tracks whether it is fresh or stale."""

import polars as pl
from polars import col

from ..columnar.frames import concat_frames, get_column_or_null
from ..columnar.scans import is_run_start
from ..policy import Policy
from ..timestamps import MAX_TIMESTAMP, SECOND, format_duration, format_timestamp_column
from .entries import NAMESPACE_COLUMNS
from .findings.items import build_finding_items
from .records import Disposition
from .step import Step

FLOW_COLUMNS = ["source", "type", *NAMESPACE_COLUMNS]
FLOW_TOTAL_KEY = [*FLOW_COLUMNS, "input"]
_SUMS = ("events", "uncorrelated", "measured", "delay_s")
_MAXIMA = ("newest_occurred_at", "newest_observed_at", "longest_delay", "greatest_skew")
FLOW_TOTAL_SCHEMA = {
    **dict.fromkeys(FLOW_TOTAL_KEY, pl.String()),
    **dict.fromkeys(("first_known_at", *_SUMS, *_MAXIMA), pl.Int64()),
    "delay_s": pl.Float64(),
}
MONITORED_FLOW_SCHEMA = {**dict.fromkeys(FLOW_COLUMNS, pl.String()), "max_age": pl.Int64()}


def select_flow_events(records: pl.DataFrame) -> pl.DataFrame:
    """Return the `records` that count as events of a flow: those that are valid and pass their input's `where`.

    They need not be counted by any contract.
    """
    if "occurred_at" not in records or "observed_at" not in records:
        return pl.DataFrame()
    names = (*FLOW_TOTAL_KEY, "known_at", "occurred_at", "observed_at", "unmeasured")
    is_irrelevant = col("disposition") == Disposition.IRRELEVANT
    is_valid = (col("disposition") == Disposition.ACCEPTED) | (is_irrelevant & col("observed_at").is_not_null())
    return records.select(
        *(name for name in names if name in records),
        uncorrelated=is_irrelevant & get_column_or_null(records, "subject").is_null(),
        is_flow_event=is_valid & get_column_or_null(records, "excluded", pl.Boolean).is_null(),
    ).filter("is_flow_event")


def _group_by_flow(events: pl.DataFrame, /, *extra_keys: str, **aggregations: pl.Expr) -> pl.DataFrame:
    """Return `aggregations` of `events` by `FLOW_TOTAL_KEY` and `extra_keys`. A null part of the key becomes ""."""
    grouped = events.group_by(*(name for name in FLOW_TOTAL_KEY if name in events), *extra_keys).agg(**aggregations)
    return grouped.with_columns(
        get_column_or_null(grouped, name)
        .cast(pl.String)
        .str.head(500)
        .str.replace_all("\x00", " ", literal=True)
        .fill_null("")
        for name in FLOW_TOTAL_KEY
    )


def aggregate_flow_events(events: pl.DataFrame) -> pl.DataFrame:
    """Return the event counts, newest timestamps and delays of `events` for each flow and input.

    `events` is a result of `select_flow_events`. The result has `FLOW_TOTAL_SCHEMA`.
    """
    delay = col("observed_at") - col("occurred_at")
    delays = events.with_columns(
        delay=pl.when(col("unmeasured").is_null()).then(delay) if "unmeasured" in events else delay
    )
    return _group_by_flow(
        delays,
        first_known_at=col("known_at").min(),
        events=pl.len(),
        uncorrelated=col("uncorrelated").sum(),
        measured=col("delay").count(),
        delay_s=col("delay").cast(pl.Float64).sum() / SECOND,
        newest_occurred_at=col("occurred_at").max(),
        newest_observed_at=col("observed_at").max(),
        longest_delay=col("delay").max(),
        greatest_skew=(-col("delay").min()).clip(0),
    ).cast(pl.Schema(FLOW_TOTAL_SCHEMA))


def merge_flow_totals(*total_frames: pl.DataFrame, by: list[str] = FLOW_TOTAL_KEY) -> pl.DataFrame:
    """Merge the flow totals in `total_frames` into one row for each value of the columns `by`, sorted by them.

    Counts are summed, maxima take the maximum, and `first_known_at` takes the minimum.
    """
    totals = (
        concat_frames(total_frames).group_by(by).agg(col("first_known_at").min(), col(_SUMS).sum(), col(_MAXIMA).max())
    )
    return totals.sort(by)


def list_monitored_flows(policy: Policy) -> pl.DataFrame:
    """Return a `MONITORED_FLOW_SCHEMA` row for each type and namespace of each freshness rule with a `max_age`."""
    rows = [
        (rule.source, type_, *namespace, rule.max_age)
        for rule in policy.freshness_rules
        if rule.max_age
        for type_ in rule.type or ()
        for namespace in rule.list_namespaces()
    ]
    return pl.DataFrame(rows, MONITORED_FLOW_SCHEMA, orient="row").unique(maintain_order=True)


def join_monitored_flows(rows: pl.DataFrame, monitored_flows: pl.DataFrame) -> pl.DataFrame:
    """Return the `rows` that belong to one of `monitored_flows`, each with that flow's `FLOW_COLUMNS` and `max_age`.

    The tenant and the environment become "" where the rule does not distinguish them.
    """
    namespace_usage = monitored_flows.select(
        "source", "type", *((col(name) != "").alias(f"by_{name}") for name in NAMESPACE_COLUMNS)
    ).unique()
    monitored_rows = rows.join(namespace_usage, on=["source", "type"])
    coarsened = monitored_rows.with_columns(
        pl.when(f"by_{name}").then(name).otherwise(pl.lit("")).alias(name) for name in NAMESPACE_COLUMNS
    )
    return coarsened.join(monitored_flows, on=FLOW_COLUMNS)


def format_flow_name_column() -> pl.Expr:
    """Return a flow's display name, such as "shop/order.paid (tenant a)"."""
    namespace_labels = (pl.when(col(name) != "").then(f" ({name} " + col(name) + ")") for name in NAMESPACE_COLUMNS)
    return pl.concat_str("source", pl.lit("/"), "type", *namespace_labels, ignore_nulls=True)


def report_flows_without_rule(policy: Policy, new_totals: pl.DataFrame) -> pl.DataFrame:
    """Return an `unbooked_flow` finding item for each flow in `new_totals` that has no freshness rule in `policy`.

    `new_totals` has the totals of the (source, type) pairs that were seen for the first time. The result is empty if
    `policy` has no freshness rules at all.
    """
    flows_with_rule = [(rule.source, type_) for rule in policy.freshness_rules for type_ in rule.type or ()]
    flows = merge_flow_totals(new_totals, by=["source", "type"])
    flows = flows.join(
        pl.DataFrame(flows_with_rule, flows.select("source", "type").schema, orient="row"),
        on=FLOW_COLUMNS[:2],
        how="anti",
    )
    message = pl.format("The flow {} has sent an event, and has no booking in [[freshness]].", "subject")
    named = flows.with_columns(subject=col("source") + "/" + col("type"), known_at="first_known_at")
    return build_finding_items(named if policy.freshness_rules else named.clear(), "unbooked_flow", message)


class FreshnessMonitor:
    """Tracks whether each monitored flow is `fresh` or `stale`.

    A flow has no state until it has an event or its `max_age` has passed since `start`.
    """

    def __init__(self, policy: Policy, start: int, totals: pl.DataFrame) -> None:
        """Restore each monitored flow's newest event time from the flow `totals`. `start` is the history's start."""
        self._start, self._monitored_flows = start, list_monitored_flows(policy)
        newest = (
            join_monitored_flows(totals, self._monitored_flows)
            .group_by(FLOW_COLUMNS)
            .agg(col("newest_occurred_at").max())
        )
        self._newest = self._monitored_flows.join(newest, on=FLOW_COLUMNS, how="left")
        self._next_expiry = 0 if self._monitored_flows.height else MAX_TIMESTAMP + 1
        self._contract_types = pl.DataFrame(
            [
                (rules.id, type_)
                for rules in policy.contracts
                for type_ in self._monitored_flows["type"].unique()
                if type_ in (*(rules.get_counted_types() or [type_]), *rules.get_declaring_types())
            ],
            {"contract": pl.String, "type": pl.String},
            orient="row",
        )
        self._stale_intervals = pl.DataFrame()

    def process_step(self, step: Step, events: pl.DataFrame, until: int) -> pl.DataFrame:
        """Return the state transitions that `events` and expiry cause in the ticks (`step.after`, `until`].

        Columns: `MONITORED_FLOW_SCHEMA`, known_at, state, newest_occurred_at.
        """
        if self._monitored_flows.is_empty() or (events.is_empty() and until < self._next_expiry):
            return pl.DataFrame()
        states = self._compute_states(step, events, until)
        tick, expiry = col("known_at"), col("expiry")
        latest = states.filter(col("flow_index").is_last_distinct())
        self._newest = latest.select(*MONITORED_FLOW_SCHEMA, "newest_occurred_at")
        self._next_expiry = latest.select(expiry.filter(expiry > until).min().fill_null(MAX_TIMESTAMP + 1)).item()
        transitions = states.filter(is_run_start("flow_index") | is_run_start("state"))
        stale = transitions.with_columns(next=_get_following_tick(MAX_TIMESTAMP)).filter(col("state") == "stale")
        self._stale_intervals = stale.join(self._contract_types, on="type").select(
            "contract", *NAMESPACE_COLUMNS, tick, "next", flow=format_flow_name_column()
        )
        new_transitions = transitions.filter(tick > step.after).sort("known_at", *FLOW_COLUMNS)
        return new_transitions.select(*MONITORED_FLOW_SCHEMA, tick, "state", "newest_occurred_at")

    def _compute_states(self, step: Step, events: pl.DataFrame, until: int) -> pl.DataFrame:
        """Return each flow's `state` at `step.after`, at each tick with `events`, and at each expiry up to `until`."""
        newest, tick, expiry = col("newest_occurred_at"), col("known_at"), col("expiry")
        updates = None
        if events.height:
            by_tick = _group_by_flow(events, "known_at", newest_occurred_at=col("occurred_at").max())
            monitored = join_monitored_flows(by_tick, self._monitored_flows)
            updates = monitored.group_by(*MONITORED_FLOW_SCHEMA, "known_at").agg(newest.max())
        initial = self._newest.with_columns(known_at=pl.lit(step.after, pl.Int64))
        timeline = concat_frames([initial, updates]).sort(*FLOW_COLUMNS, "known_at")
        timeline = timeline.with_columns(flow_index=pl.struct(FLOW_COLUMNS).rle_id())
        timeline = timeline.with_columns(newest.cum_max().over("flow_index")).with_columns(
            expiry=(newest.fill_null(self._start) + col("max_age")) // SECOND * SECOND + SECOND,
            next=_get_following_tick(until),
        )
        expirations = timeline.filter(tick < expiry, expiry < col("next")).with_columns(known_at="expiry")
        state = pl.when(tick >= expiry).then(pl.lit("stale")).when(newest.is_not_null()).then(pl.lit("fresh"))
        return concat_frames([timeline, expirations]).sort("flow_index", "known_at").with_columns(state=state)

    def list_stale_flows(self) -> pl.DataFrame:
        """Return a row for each currently stale flow and each contract that reads its event type.

        Columns: contract, tenant, environment, flow (the display name).
        """
        return self._stale_intervals.filter(col("next") > MAX_TIMESTAMP).drop("known_at", "next")

    def mark_stale_revisions(self, revisions: pl.DataFrame) -> pl.DataFrame:
        """Return `revisions` with the column `stale_flow`, or unchanged if no flow was stale in the step.

        `stale_flow` names a flow that the revision's contract reads and that was stale at its `known_at`, or is null.
        """
        if self._stale_intervals.is_empty():
            return revisions
        key = ["contract", *NAMESPACE_COLUMNS, "known_at"]
        pairs = revisions.select(key).unique().join(self._stale_intervals, on="contract", suffix="_flow")
        namespace_matches = (
            (col(name) == "") | (col(f"{name}_flow") == "") | (col(name) == col(f"{name}_flow"))
            for name in NAMESPACE_COLUMNS
        )
        affected = pairs.filter(col("known_at").is_between("known_at_flow", "next", closed="left"), *namespace_matches)
        stale_flow_names = affected.group_by(key).agg(stale_flow=col("flow").min())
        return revisions.join(stale_flow_names, on=key, how="left", maintain_order="left")


def _get_following_tick(until: int) -> pl.Expr:
    """Return the `known_at` of the flow's next row; for its last row, the tick after `until`."""
    has_next_row = col("flow_index") == col("flow_index").shift(-1)
    return pl.when(has_next_row).then(col("known_at").shift(-1)).otherwise(until + SECOND)


def report_stale_flows(transitions: pl.DataFrame) -> pl.DataFrame:
    """Return a `stale_flow` item for each of `transitions` whose state is `stale`."""
    stale = transitions.filter(col("state") == "stale").with_columns(subject=format_flow_name_column())
    max_age_text = col("max_age").replace_strict(
        {age: format_duration(age) for age in stale["max_age"]}, return_dtype=pl.String
    )
    newest = pl.format("its newest event occurred at {}", format_timestamp_column(col("newest_occurred_at")))
    message = pl.format(
        "The flow {} is stale: {}, and its max_age is {}.",
        "subject",
        newest.fill_null("it has sent no event"),
        max_age_text,
    )
    return build_finding_items(stale, "stale_flow", message)
