"""Maps event types to outcomes and stages, and resolves conflicts among a subject's terminal events.

The frames here have a `key_index` column, which numbers the units that get one outcome each: the subjects, or the
runs, of the scope versions. A *validity interval* is a range of ticks in which no event of such a unit is retracted,
and none changes its position in causal order.
"""

from typing import ClassVar

import numpy as np
import polars as pl
from polars import col

from ...columnar.frames import concat_frames, get_column_or_null
from ...columnar.hash_grouping import HashGroups
from ...columnar.scans import is_run_start
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_timestamp_column
from ..entries import SCOPE_COLUMNS, Role, has_role
from ..findings.items import build_finding_items
from .base import join_version_columns

_MAX_CAUSATION_DEPTH = 256  # also ends a cycle of causes
_CAUSAL_ORDER_COLUMNS = ("causal_time", "causal_depth")


class OutcomeMapping:
    """Maps event types to the outcomes and stages of a policy, each given as {name: event types}.

    An entry's `outcome` is the index of its outcome in the policy, and is null if the event is not terminal. Its
    `stage_type` is the index of its type among the sorted types of all stages.
    """

    COLUMNS: ClassVar[dict[str, pl.DataType]] = {
        "subject": pl.String(),
        "outcome": pl.UInt16(),
        "stage_type": pl.UInt16(),
        "id": pl.String(),
        "cause": pl.String(),
    }

    def __init__(self, outcomes: dict[str, list[str]], stages: dict[str, list[str]]) -> None:
        self._outcomes, self._stages = outcomes, stages
        self._stage_types = sorted({type_ for types in stages.values() for type_ in types})
        self.outcome_names = list(outcomes) or ["seen"]
        self.measures = (*(f"outcome:{name}" for name in self.outcome_names), *(f"stage:{name}" for name in stages))

    def get_entry_columns(self, records: pl.DataFrame) -> list[pl.Expr]:
        """Return the expressions that select `COLUMNS` from `records`."""
        outcome_by_type = {type_: index for index, types in enumerate(self._outcomes.values()) for type_ in types}
        stage_by_type = {type_: index for index, type_ in enumerate(self._stage_types)}
        return [
            get_column_or_null(records, "subject"),
            (_encode_types(outcome_by_type) if outcome_by_type else pl.lit(0, pl.UInt16)).alias("outcome"),
            _encode_types(stage_by_type).alias("stage_type"),
            get_column_or_null(records, "id"),
            get_column_or_null(records, "causation_id").alias("cause"),
        ]

    def get_stage_filters(self) -> dict[str, pl.Expr]:
        """Return, by the name of each stage's measure, a predicate that is true for the entries of that stage."""
        filters = {}
        for name, types in self._stages.items():
            type_indexes = [self._stage_types.index(type_) for type_ in types]
            filters[f"stage:{name}"] = pl.any_horizontal(col("stage_type").eq_missing(index) for index in type_indexes)
        return filters

    def get_outcome_deltas(self, delta: pl.Expr) -> dict[str, pl.Expr]:
        """Return a delta for each outcome's measure: `delta` for that of the row's `outcome`, and 0 for the others."""
        names = enumerate(self.outcome_names)
        return {f"outcome:{name}": delta * col("outcome").eq_missing(index) for index, name in names}

    def add_outcome_deltas(self, deltas: pl.DataFrame, subjects: HashGroups) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Add a column for each outcome's measure to `deltas`, whose rows `subjects` groups by subject.

        The columns are 0 for a subject with conflicting outcomes. Returns the extended frame, and the rows of those
        subjects, which the caller resolves.
        """
        outcomes = deltas.select(pl.when(col("weight") != 0).then(col("outcome").cast(pl.Int64))).to_series()
        max_outcomes = subjects.compute_maxima(outcomes, MIN_TIMESTAMP)
        min_outcomes = -subjects.compute_maxima(-outcomes, MIN_TIMESTAMP)
        has_conflict = pl.Series((max_outcomes > min_outcomes)[subjects.numbers])
        outcome_deltas = self.get_outcome_deltas(col("observed") * ~pl.lit(has_conflict))
        return deltas.with_columns(**outcome_deltas), deltas.filter(has_conflict)

    def report_ties(self, ties: pl.DataFrame, versions: pl.DataFrame, after: int) -> pl.DataFrame:
        """Return an `outcome_conflict` finding item for each of `ties` (see `find_ties`) that begins after `after`."""
        first_ties = ties.sort("tick").unique(["key_index", *_CAUSAL_ORDER_COLUMNS], keep="first")
        new_ties = first_ties.filter(col("tick") > after).drop("until")
        new_ties = join_version_columns(new_ties, versions, *SCOPE_COLUMNS, "since", "until")
        name_by_outcome = dict(enumerate(self.outcome_names))

        def describe_event(prefix: str) -> pl.Expr:
            """Format the outcome name and the event id in the columns that start with `prefix`, for the message."""
            outcome = col(f"{prefix}outcome").replace_strict(name_by_outcome, return_dtype=pl.String)
            return pl.format('"{}"', outcome) + pl.format(' (id "{}")', f"{prefix}id").fill_null("")

        message = pl.format(
            '"{}" has the outcomes {} and {} at {}, and neither names the other in `causation_id`. '
            "The first counts, by the order of ids.",
            "subject",
            describe_event(""),
            describe_event("losing_"),
            format_timestamp_column(col("causal_time")),
        )
        in_version = new_ties.filter(col("tick").is_between("since", "until", closed="left"))
        return build_finding_items(in_version, "outcome_conflict", message, known_at=col("tick"))

    def extract_output(self) -> dict[str, pl.Expr]:
        """Return the columns `outcomes` and `stages` of an accumulator value, as JSON objects of counts by name."""

        def encode_counts(prefix: str, names: list[str]) -> pl.Expr:
            """Encode the measure columns "`prefix`:name" as a JSON object with a count for each of `names`."""
            fields = [col(f"{prefix}:{name}").alias(name) for name in names]
            return pl.struct(fields).struct.json_encode() if fields else pl.lit("{}")

        return {
            "outcomes": encode_counts("outcome", self.outcome_names),
            "stages": encode_counts("stage", list(self._stages)),
        }

    def format_summary(self) -> pl.Expr:
        """Return the outcome counts as text, such as "141 of 142 accepted, 1 rejected"."""
        first_name, *other_names = self.outcome_names
        denominator = pl.format(" of {}", "expected").fill_null("")
        other_counts = (
            pl.when(col(f"outcome:{name}") > 0).then(pl.format(f", {{}} {name}", f"outcome:{name}"))
            for name in other_names
        )
        first_count = col(f"outcome:{first_name}")
        return pl.concat_str(first_count, denominator, pl.lit(f" {first_name}"), *other_counts, ignore_nulls=True)


def _encode_types(index_by_type: dict[str, int]) -> pl.Expr:
    """Return the index of a record's `type` in `index_by_type`, or null."""
    choices = [pl.when(col("type") == type_).then(pl.lit(index, pl.UInt16)) for type_, index in index_by_type.items()]
    return pl.coalesce(choices) if choices else pl.lit(None, pl.UInt16)


def resolve_conflicting_outcomes(entries: pl.DataFrame, outcome_mapping: OutcomeMapping) -> pl.DataFrame | None:
    """Return the outcome deltas of `entries`, whose subjects have several outcomes. The latest in causal order counts.

    Returns None if `entries` is empty.
    """
    if entries.is_empty():
        return None
    deciding = _find_deciding_events(entries)
    has_successor = col("interval") == col("interval").shift(-1)
    superseded_at = pl.when(has_successor).then(col("tick").shift(-1)).otherwise("interval_until")
    increments = deciding.select("version", "tick", **outcome_mapping.get_outcome_deltas(pl.lit(1)))
    decrements = deciding.select("version", tick=superseded_at, **outcome_mapping.get_outcome_deltas(pl.lit(-1)))
    return concat_frames([increments, decrements.filter(col("tick") < MAX_TIMESTAMP)])


def find_outcome_at(events: pl.DataFrame, lookups: pl.DataFrame) -> pl.Series:
    """Return the outcome that `events` give each row (key_index, tick) of `lookups`.

    The value is undefined for a row whose unit has no terminal event at that tick.
    """
    terminal_events = events.select("key_index", "outcome").drop_nulls()
    key_indexes, event_outcomes = (column.to_numpy() for column in terminal_events)
    outcome_by_key = np.zeros(events["key_index"].to_numpy().max(initial=0) + 1, np.uint16)
    outcome_by_key[key_indexes] = event_outcomes
    outcomes = pl.Series(outcome_by_key[lookups["key_index"].to_numpy()])
    conflicting_keys = key_indexes[outcome_by_key[key_indexes] != event_outcomes]
    if not len(conflicting_keys):
        return outcomes
    has_conflict = col("key_index").is_in(pl.Series(conflicting_keys).implode())
    deciding = _find_deciding_events(events.filter(has_conflict)).select("key_index", "tick", "outcome")
    conflicting_lookups = lookups.select("key_index", "tick").with_row_index().filter(has_conflict)
    resolved = conflicting_lookups.join_asof(deciding, on="tick", by="key_index", check_sortedness=False)
    return outcomes.scatter(resolved["index"], resolved["outcome"])


def find_ties(entries: pl.DataFrame) -> pl.DataFrame | None:
    """Return the ranges of ticks in which only event ids decide an outcome of `entries`, or None if there are none.

    Columns: key_index, version, subject, tick, until, `_CAUSAL_ORDER_COLUMNS`; the record, id and outcome of the event
    that decides at `tick`; and the losing_id and losing_outcome of one that ties with it.
    """
    candidate_keys = _find_tie_candidates(entries)
    if candidate_keys.is_empty():
        return None
    entries = entries.filter(col("key_index").is_in(candidate_keys.implode()))
    position = pl.struct("interval", *_CAUSAL_ORDER_COLUMNS).rle_id()
    ranked = _rank_terminal_events(entries).with_columns(position=position)
    # Each of these was at the latest position at the end of the tick in which it arrived.
    latest = ranked.sort("interval", "tick", "position", descending=[False, False, True]).filter(
        col("position") == col("position").cum_max()
    )
    starts_later_position = is_run_start("position") & ~is_run_start("interval")
    superseded_at = pl.when(starts_later_position).then("tick").shift(-1).min().over("position")
    tied_at = col("tick").filter(col("outcome") != col("outcome").first()).min().over("position")
    tied = latest.with_columns(until=pl.coalesce(superseded_at, "interval_until"), tied_at=tied_at)
    is_losing = col("outcome") != col("outcome").last()
    ties = (
        tied.filter(col("tick") <= col("tied_at"))
        .sort("rank")
        .group_by("position")
        .agg(
            col("key_index", "version", "until", *_CAUSAL_ORDER_COLUMNS, "record", "id", "outcome").last(),
            col("id", "outcome").filter(is_losing).last().name.prefix("losing_"),
            tick=col("tied_at").last(),
        )
    )
    if ties.is_empty():
        return None
    return ties.join(entries.select("key_index", "subject").unique("key_index"), on="key_index")


def _find_tie_candidates(entries: pl.DataFrame) -> pl.Series:
    """Return the key indexes with several outcomes, and with a terminal event that has a cause or repeats a time."""
    terminal = entries.select("key_index", "outcome", "occurred_at", "cause").filter(col("outcome").is_not_null())
    repeats_time = HashGroups(terminal["key_index"], terminal["occurred_at"]).find_repeats()
    may_tie = col("cause").is_not_null() | repeats_time
    candidates = terminal.filter(col("key_index").is_in(terminal.filter(may_tie)["key_index"].implode()))
    return candidates.unique(["key_index", "outcome"]).filter(col("key_index").is_duplicated())["key_index"]


def pair_retractions(entries: pl.DataFrame) -> pl.DataFrame:
    """Return the events of `entries`, each with `retracted_at`: the tick of its next retraction, or null."""
    events, retractions = entries.filter(has_role(Role.EVENT)), entries.filter(has_role(Role.RETRACTION))
    if retractions.is_empty():
        return events.with_columns(retracted_at=pl.lit(None, pl.Int64))
    # An event may be reassigned to another run and back, so its record alone does not identify the pair.
    retraction_ticks = retractions.select("key_index", "record", "tick", retracted_at="tick").sort("tick")
    return events.sort("tick", maintain_order=True).join_asof(
        retraction_ticks, on="tick", by=["key_index", "record"], strategy="forward", check_sortedness=False
    )


def _rank_terminal_events(entries: pl.DataFrame) -> pl.DataFrame:
    """Return the terminal events of each validity interval in order of `rank`. The highest decides the outcome."""
    events = _add_causal_order(_expand_to_validity_intervals(entries))
    terminal = events.filter(col("outcome").is_not_null())
    return terminal.sort("interval", *_CAUSAL_ORDER_COLUMNS, "id", "record").with_row_index("rank")


def _find_deciding_events(entries: pl.DataFrame) -> pl.DataFrame:
    """Return the terminal events that have the highest rank when they arrive, in order of key index and tick."""
    by_arrival = _rank_terminal_events(entries).sort("interval", "tick", "rank")
    return by_arrival.filter(col("rank") == col("rank").cum_max())


def _expand_to_validity_intervals(entries: pl.DataFrame) -> pl.DataFrame:
    """Return each event of `entries` once for each validity `interval` in which it is known and not retracted.

    A validity interval is a tick range of one `key_index` with no retraction and no change of causal order. `tick` is
    raised to at least the interval's start.
    """
    events = pair_retractions(
        entries["key_index", "version", "tick", "role", "record", "occurred_at", "outcome", "id", "cause"]
    )
    first_effects = events.group_by("key_index", id="cause").agg(effect_at=col("tick").min())
    late_causes = events.join(first_effects, on=["key_index", "id"]).filter(col("tick") > col("effect_at"))
    boundaries = [
        events.select("key_index", interval_since=pl.lit(MIN_TIMESTAMP)),
        events.select("key_index", interval_since="retracted_at").drop_nulls(),
        late_causes.select("key_index", interval_since="tick"),
    ]
    has_successor = col("key_index") == col("key_index").shift(-1)
    intervals = (
        concat_frames(boundaries)
        .unique()
        .sort("key_index", "interval_since")
        .with_columns(
            interval_until=pl.when(has_successor).then(col("interval_since").shift(-1)).otherwise(MAX_TIMESTAMP)
        )
        .with_row_index("interval")
    )
    retracted_at = col("retracted_at").fill_null(MAX_TIMESTAMP)
    return (
        events.join(intervals, on="key_index")
        .filter(col("tick") < col("interval_until"), retracted_at > col("interval_since"))
        .with_columns(tick=pl.max_horizontal("tick", "interval_since"))
    )


def _add_causal_order(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with `_CAUSAL_ORDER_COLUMNS`, by which each sorts after its cause whatever its `occurred_at`."""
    events = events.with_columns(causal_time="occurred_at", causal_depth=pl.lit(0))
    for _ in range(_MAX_CAUSATION_DEPTH if events["cause"].count() else 0):
        causes = events.sort("record").unique(["interval", "id"], keep="first")
        causes = causes.select("interval", cause="id", parent_time="causal_time", parent_depth="causal_depth")
        joined = events.join(causes, on=["interval", "cause"], how="left", maintain_order="left")
        precedes_cause = (col("parent_time") >= col("occurred_at")).fill_null(False)
        order = joined.select(
            causal_time=pl.when(precedes_cause).then("parent_time").otherwise("occurred_at"),
            causal_depth=pl.when(precedes_cause).then(col("parent_depth") + 1).otherwise(0),
        )
        if order.equals(events.select(_CAUSAL_ORDER_COLUMNS)):
            break
        events = events.with_columns(order)
    return events
