"""Gap detection: classifies each numbered event as new or duplicate, and finds the gaps that it reveals or fills.

A `run_index` is a run's row number. A run's events follow a seed row that has the run's progress before the step. All
events are first assumed to continue their runs. `resets.py` reassigns those of the streams where that may be wrong.
"""

from dataclasses import dataclass, field, replace

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....columnar.scans import compute_running_max, compute_running_sum, is_run_start
from ....policy.contracts.sequence import Sequence
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ...entries import Role, build_role_column
from . import ambiguities
from .counters import MAX_SHORT_JUMP, find_nearest_position
from .resets import RESTART_SCHEMA, ScanResult, scan_streams
from .state import INITIAL_PROGRESS_VALUES, StreamState, build_new_runs

# An entry belongs to the window in which it is `dated`. With a `sign` of -1 it cancels an equal one.
# An `EXPECTED_RANGE` expects the positions [`low`, `high`); the number before them occurred at `silent_since`.
SEQUENCE_ENTRY_SCHEMA = {
    "stream": pl.UInt32(),
    "role": pl.UInt8(),
    "sign": pl.Int8(),
    "is_tail": pl.Boolean(),
    **dict.fromkeys(("dated", "known_at", "record", "occurred_at", "observed_at", "arrived_at"), pl.Int64()),
    **dict.fromkeys(("run", "low", "high", "silent_since"), pl.Int64()),
    **ambiguities.AMBIGUITY_SCHEMA,
}
_RECORD_COLUMNS = ("stream", "known_at", "record", "occurred_at", "observed_at", "arrived_at")


@dataclass(frozen=True)
class GapDetectionResult:
    """The entries and the counter restarts that events cause, and the streams' state after those events."""

    entries: pl.DataFrame
    restarts: pl.DataFrame
    streams: StreamState
    streams_requiring_pages: list[int] = field(default_factory=list)
    """The streams with an event among gaps that were not loaded. If there are any, the result is invalid."""


def detect_gaps(events: pl.DataFrame, streams: StreamState, rules: Sequence) -> GapDetectionResult:
    """Apply `events` to the state `streams`. They have `stream` and `EVENT_COLUMNS`, and are in order per stream."""
    no_entries, no_restarts = pl.DataFrame(schema=SEQUENCE_ENTRY_SCHEMA), pl.DataFrame(schema=RESTART_SCHEMA)
    if events.is_empty():
        return GapDetectionResult(no_entries, no_restarts, streams)
    new_streams = events.select(col("stream").unique()).join(streams.runs, on="stream", how="anti")
    streams = replace(streams, runs=concat_frames([streams.runs, build_new_runs(new_streams, rules)]))
    rows, runs, scan = _assign_runs(events, streams, rules)
    stored_gaps = streams.gaps.join(runs.select("stream", "run", "run_index"), on=["stream", "run"])
    new_gaps = _find_new_gaps(rows)
    gaps = concat_frames([stored_gaps, new_gaps])
    rows = _classify_events(rows, gaps)
    fills = rows.filter(col("gap_start").is_not_null())
    entries = [
        no_entries,
        _build_event_entries(rows),
        _build_expected_entries(new_gaps, 1),
        _build_fill_entries(fills),
        _build_tail_entries(rows),
        _resolve_ambiguous_gaps(fills),
    ]
    reset_candidates = streams.reset_candidates
    if scan:
        reset_candidates, moved_entries = _update_reset_candidates(reset_candidates, rows, scan)
        entries += [moved_entries, scan.ambiguities]
    is_last_of_run = rows["run_index"].ne_missing(rows["run_index"].shift(-1))
    runs = runs.with_columns(rows[list(INITIAL_PROGRESS_VALUES)].filter(is_last_of_run))
    gaps = _subtract_fills(gaps, fills)[streams.gaps.columns]
    return GapDetectionResult(
        concat_frames(entries),
        scan.restarts if scan else no_restarts,
        replace(streams, runs=runs.drop("run_index"), gaps=gaps, reset_candidates=reset_candidates),
        _find_streams_needing_pages(rows, runs),
    )


def _assign_runs(
    events: pl.DataFrame, streams: StreamState, rules: Sequence
) -> tuple[pl.DataFrame, pl.DataFrame, ScanResult | None]:
    """Assign each of `events` to a run of its stream, calling `scan_streams` for streams that may have restarted.

    Returns the event rows with their run's progress columns, each run preceded by a seed row of its stored state; the
    runs with their `run_index`; and the `ScanResult`, or None if no stream needed a scan.
    """
    runs = streams.runs.sort("stream", "run").with_row_index("run_index")
    events = events.with_columns(event_index=pl.int_range(pl.len()))
    rows = _prepend_seeds(events.with_columns(run_index=_assign_run_indexes(events, runs)), runs)
    rows = _add_run_progress_columns(_add_positions(rows, rules), rules)
    has_candidates = (
        col("stream").is_in(streams.reset_candidates["stream"].implode()) & col("event_index").is_not_null()
    )
    irregular = rows.select(col("stream").filter(has_candidates | _needs_restart_scan(rules)).unique()).to_series()
    if irregular.is_empty():
        return rows, runs, None
    is_scanned, scanned_streams = col("stream").is_in(irregular.implode()), streams.filter_streams(irregular)
    scan = scan_streams(events.filter(is_scanned), scanned_streams, rules)
    scanned_runs = concat_frames([scanned_streams.runs, build_new_runs(scan.new_runs, rules)])
    scanned_runs = scanned_runs.sort("stream", "run").with_row_index("run_index", offset=runs.height)
    scanned = scan.events.join(
        scanned_runs.select("stream", "run", "run_index"), on=["stream", "run"], maintain_order="left"
    )
    scanned_rows = _add_run_progress_columns(_prepend_seeds(scanned, scanned_runs), rules).with_columns(
        scan_event_index="event_index"
    )
    return (
        concat_frames([rows.filter(~is_scanned), scanned_rows]),
        concat_frames([runs.filter(~is_scanned), scanned_runs]),
        scan,
    )


def _prepend_seeds(events: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """Return `events` sorted by `run_index`, with a seed row of its run's state before each run's events."""
    seeds = runs.select("run_index", "stream", "run", "previous_high", *INITIAL_PROGRESS_VALUES)
    return concat_frames([seeds, events]).sort("run_index", maintain_order=True)


def _needs_restart_scan(rules: Sequence) -> pl.Expr:
    """Return a predicate for the events that may indicate a counter restart or an ambiguous wraparound.

    It may have false positives. A stream with such an event is processed by `scan_streams`.
    """
    position, number, was_high, modulus = col("position"), col("number"), col("was_high"), rules.modulus
    jump, previous_high = position - was_high, col("previous_high").forward_fill()
    previous_jump = (previous_high - was_high) % modulus if modulus else previous_high - was_high
    conditions = [
        col("is_later") & (jump < 0),
        (previous_high > MIN_TIMESTAMP) & (previous_jump > 0) & (previous_jump < jump),
    ]
    if modulus:
        elapsed, duration = col("occurred_at") - col("was_high_at"), col("was_high_at") - col("head_at")
        estimated_jump = elapsed / duration * (was_high - col("head"))
        conditions += [
            find_nearest_position(number, was_high, modulus) != position,
            (jump > MAX_SHORT_JUMP) & (number < jump),
            (duration > 0) & (estimated_jump.abs() > modulus / 4),
        ]
    return (pl.any_horizontal(conditions) & (was_high > MIN_TIMESTAMP)).fill_null(False)


def _update_reset_candidates(
    reset_candidates: pl.DataFrame, rows: pl.DataFrame, scan: ScanResult
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the reset candidates after `scan`, and entries that cancel those that moved to a new run."""
    columns = [name for name in reset_candidates.columns if name != "is_marked"]
    counted = rows.select(*columns, event_index="scan_event_index").drop_nulls("event_index")
    counted = concat_frames([scan.stored_candidates.drop("is_marked"), counted])
    undecided = scan.candidates.join(counted, on="event_index", maintain_order="left")[reset_candidates.columns]
    unscanned = reset_candidates.join(scan.events, on="stream", how="anti", maintain_order="left")
    moved = scan.reassigned_events.join(counted, on="event_index", maintain_order="left")
    moved = moved.with_columns(arrived_at=pl.coalesce("arrived_at", "known_at"), known_at="tick")
    entries = moved.select(*_RECORD_COLUMNS, col("role").cast(pl.UInt8), dated="occurred_at", sign=pl.lit(-1, pl.Int8))
    return concat_frames([unscanned, undecided]), entries


def _find_streams_needing_pages(rows: pl.DataFrame, runs: pl.DataFrame) -> list[int]:
    """Return the streams with one of `rows` at a position whose gaps are in a page that was not loaded."""
    paged = runs.filter(col("paged_below") > MIN_TIMESTAMP).select("run_index", "paged_below")
    if paged.is_empty():
        return []
    paged_rows = rows.select("run_index", "stream", "position").join(paged, on="run_index")
    return paged_rows.filter(col("position") < col("paged_below"))["stream"].unique().to_list()


def _assign_run_indexes(events: pl.DataFrame, runs: pl.DataFrame) -> pl.Series:
    """Return the index of the run during which each of `events` occurred.

    An event between two runs belongs to the later one if its number is lower than that run's first.
    """
    run_indexes = runs["stream"].search_sorted(events["stream"], side="right") - 1
    earlier = events.filter(events["occurred_at"] < runs["began_at"].gather(run_indexes))
    if earlier.is_empty():
        return run_indexes
    found = earlier.sort("occurred_at").join_asof(
        runs.select("stream", "run", "run_index", "began_at", "began_with"),
        left_on="occurred_at",
        right_on="run",
        by="stream",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    is_within = (col("occurred_at") >= col("began_at")) | (col("number") < col("began_with")).fill_null(False)
    return run_indexes.scatter(
        found["event_index"], found.select(col("run_index") - (~is_within).cast(pl.UInt32)).to_series()
    )


def _add_positions(rows: pl.DataFrame, rules: Sequence) -> pl.DataFrame:
    """Return `rows` with `position`: the sequence `number` with the counter's wraparound undone.

    With `rules.modulus`, it is the value congruent to `number` that is nearest to the preceding row's position.
    """
    if rules.modulus is None:
        return rows.with_columns(position="number")
    is_seed, number = col("event_index").is_null(), col("number")
    reference_number = pl.coalesce(number, pl.when(col("high") > MIN_TIMESTAMP).then("high"), number.shift(-1))
    stride = (col("reference_number").diff() + rules.modulus // 2) % rules.modulus - rules.modulus // 2
    position = compute_running_sum(pl.when(is_seed).then("reference_number").otherwise(stride), is_seed)
    return (
        rows.with_columns(reference_number=reference_number)
        .with_columns(position=pl.when(~is_seed).then(position))
        .drop("reference_number")
    )


def _add_run_progress_columns(rows: pl.DataFrame, rules: Sequence) -> pl.DataFrame:
    """Return `rows`, which are sorted by `run_index`, with the cumulative state of the run after each row.

    `low` and `high` are the lowest and highest positions so far, and `first` and `last` the declared bounds. `head` is
    the first position that arrived. `high_at`, `last_at` and `head_at` are the `occurred_at` of those values, and
    `tail_at` dates the numbers expected after `high`. `shortest_interval` is the fewest microseconds per number,
    computed only with `rules.modulus`.

    `was_low`, `was_high` and `was_high_at` are the values before the row. `is_new_highest` marks a row that raises
    `high`, and `is_later` one that occurred after `high_at`.
    """

    def accumulate_max(name: str, value: pl.Expr) -> pl.Expr:
        """Return the column `name` as the running maximum of `value` per run, starting from the seed row's value."""
        return compute_running_max(pl.coalesce(name, value, MIN_TIMESTAMP), col("run_index")).alias(name)

    def accumulate_min(name: str, value: pl.Expr) -> pl.Expr:
        """Return the column `name` as the running minimum of `value` per run, starting from the seed row's value."""
        return (-compute_running_max(-pl.coalesce(name, value, MAX_TIMESTAMP), col("run_index"))).alias(name)

    def forward_fill_column(name: str, value: pl.Expr) -> pl.Expr:
        """Return the column `name` as the latest non-null `value`, starting from the seed row's value."""
        return pl.coalesce(name, value).forward_fill()

    position, occurred_at, is_new_highest, may_declare = (
        col("position"),
        col("occurred_at"),
        col("is_new_highest"),
        col("may_declare"),
    )
    has_begun, is_first_number = col("high") > MIN_TIMESTAMP, is_new_highest & (col("was_high") == MIN_TIMESTAMP)
    rows = (
        rows.with_columns(accumulate_max("high", position), col("run").forward_fill())
        .with_columns(was_high=col("high").shift())
        .with_columns(is_new_highest=(position > col("was_high")).fill_null(False))
        .with_columns(may_declare=is_new_highest | (position.is_null() & col("event_index").is_not_null()))
        .with_columns(
            accumulate_max("high_at", pl.when(is_new_highest).then(occurred_at)),
            accumulate_max("last_at", pl.when(may_declare & col("says_last").is_not_null()).then(occurred_at)),
            accumulate_min("first", pl.when(may_declare).then("says_first")),
            forward_fill_column("head", pl.when(is_first_number).then(position)),
            forward_fill_column("head_at", pl.when(is_first_number).then(occurred_at)),
        )
        .with_columns(
            accumulate_min("low", pl.when(has_begun).then(pl.min_horizontal(position, "first"))),
            forward_fill_column("last", pl.when(may_declare & (occurred_at == col("last_at"))).then("says_last")),
            forward_fill_column(
                "tail_at", pl.when((is_new_highest & (occurred_at == col("high_at"))) | ~has_begun).then("occurred_at")
            ),
        )
        .with_columns(
            was_low=col("low").shift(),
            was_high_at=col("high_at").shift(),
            is_later=(occurred_at > col("high_at")).fill_null(False),
        )
    )
    if rules.modulus is None:
        return rows.with_columns(shortest_interval=pl.lit(MAX_TIMESTAMP))
    elapsed = occurred_at - col("was_high_at")
    interval = pl.when(is_new_highest, ~is_first_number, elapsed >= 0).then(elapsed // (position - col("was_high")))
    return rows.with_columns(accumulate_min("shortest_interval", interval))


def _find_new_gaps(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the gaps that `rows` reveal: below a new highest position, above a new lowest, and down to `first`.

    A new lowest that occurred after the highest may be a restart or a stale resend, so its gap is not expected.
    """
    position, was_high, was_low = col("position"), col("was_high"), col("was_low")
    extending_rows = rows.filter(col("event_index").is_not_null(), (position > was_high + 1) | (col("low") < was_low))
    gap_kinds = [
        (was_high > MIN_TIMESTAMP, was_high + 1, position, col("occurred_at")),
        (was_high > MIN_TIMESTAMP, position + 1, was_low, pl.when(~col("is_later")).then("occurred_at")),
        (pl.lit(True), col("low"), pl.min_horizontal(was_low, position), col("head_at")),
    ]
    silent_since = pl.when(was_high > MIN_TIMESTAMP, position > was_high).then("was_high_at").alias("silent_since")
    common_columns = (
        "run_index",
        "stream",
        "run",
        "known_at",
        silent_since,
        get_column_or_null(extending_rows, "ambiguous_record", pl.Int64),
    )
    gaps = (
        extending_rows.filter(condition).select(*common_columns, low=low, high=high, dated=dated)
        for condition, low, high, dated in gap_kinds
    )
    return pl.concat(gaps).filter(col("low") < col("high"))


def _classify_events(rows: pl.DataFrame, gaps: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with `role`: `DUPLICATE` for a repeated position, `DECLARATION` for none, and else `EVENT`.

    A row that fills one of `gaps` also gets that gap's `gap_start`, `gap_dated` and `ambiguous_record`.
    """
    is_inside = col("position").is_between("was_low", "was_high").fill_null(False)
    inside = rows.select(pl.row_index(), "run_index", "position").filter(rows.select(is_inside).to_series())
    found = inside.unique(["run_index", "position"], keep="first").sort("position")
    found = found.join_asof(
        gaps.select("run_index", "high", "ambiguous_record", gap_start="low", gap_dated="dated").sort("gap_start"),
        left_on="position",
        right_on="gap_start",
        by="run_index",
        check_sortedness=False,
    ).filter(col("position") < col("high"))
    nulls = pl.repeat(None, rows.height, dtype=pl.Int64, eager=True)
    gap_columns = ("gap_start", "gap_dated", "ambiguous_record")
    rows = rows.with_columns(**{name: nulls.clone().scatter(found["index"], found[name]) for name in gap_columns})
    role = pl.when(is_inside & col("gap_start").is_null()).then(Role.DUPLICATE).when(col("position").is_not_null())
    return rows.with_columns(role=role.then(Role.EVENT).otherwise(Role.DECLARATION).cast(pl.Int64))


def _subtract_fills(gaps: pl.DataFrame, fills: pl.DataFrame) -> pl.DataFrame:
    """Return `gaps` without the positions of the late events `fills`, splitting a gap where necessary."""
    order = ["run_index", "gap_start"]
    gaps = gaps.with_columns(gap_start="low")
    inherited = ("stream", "run", *order, "ambiguous_record")
    cuts = fills.select(*inherited, dated="gap_dated", low=col("position") + 1, high="position")
    ends = concat_frames([cuts, gaps[cuts.columns]])
    return ends.sort(*order, "low").with_columns(ends.sort(*order, "high")["high"]).filter(col("low") < col("high"))


def _build_event_entries(rows: pl.DataFrame) -> pl.DataFrame:
    """Return an entry for each event in `rows`, with `dated`, the timestamp that selects its window.

    That is the gap's timestamp for a number that fills a gap, `tail_at` for a declaration, and else `occurred_at`.
    """
    dated = pl.when(col("position").is_null()).then("tail_at").otherwise(pl.coalesce("gap_dated", "occurred_at"))
    entries = rows.select(*_RECORD_COLUMNS, col("role").cast(pl.UInt8), dated=dated, sign=pl.lit(1, pl.Int8))
    return entries.filter(rows["event_index"].is_not_null())


def _build_expected_entries(ranges: pl.DataFrame, sign: int) -> pl.DataFrame:
    """Return an `EXPECTED_RANGE` entry for each of `ranges` whose `dated` timestamp is not null.

    `sign` is 1 to expect the positions, and -1 to cancel an earlier entry.
    """
    expected = ranges.drop_nulls("dated")
    entries = expected.select(
        "stream", "run", "known_at", "dated", "low", "high", get_column_or_null(expected, "silent_since", pl.Int64)
    )
    return entries.with_columns(build_role_column(Role.EXPECTED_RANGE), sign=pl.lit(sign, pl.Int8))


def _build_fill_entries(fills: pl.DataFrame) -> pl.DataFrame:
    """Return entries that cancel the expected position of each of `fills`."""
    return _build_expected_entries(fills.with_columns(dated="gap_dated", low="position", high=col("position") + 1), -1)


def _resolve_ambiguous_gaps(fills: pl.DataFrame) -> pl.DataFrame | None:
    """Return an entry that decrements the ambiguity for each of `fills` that is in an ambiguous gap, or None."""
    if not fills["ambiguous_record"].count():
        return None
    resolved = fills.select("stream", "known_at", "ambiguous_record", dated="gap_dated").drop_nulls("ambiguous_record")
    return resolved.with_columns(
        build_role_column(Role.AMBIGUITY), sign=pl.lit(-1, pl.Int8), ambiguous_count=pl.lit(1, pl.Int64)
    )


def _build_tail_entries(rows: pl.DataFrame) -> pl.DataFrame | None:
    """Return the entries that expect the positions after the highest, up to `last`, in the run's last window.

    Each change of that range cancels the previous one. The result is None if no run has a `last`.
    """
    if not (rows["last"] > MIN_TIMESTAMP).any():
        return None
    rows = rows.filter(col("last").max().over("run_index") > MIN_TIMESTAMP)
    # A run with no number expects the positions from `first` to `last`, if any. Without `first` it expects `last`.
    first = pl.when(col("first") < MAX_TIMESTAMP).then(pl.min_horizontal("first", col("last") + 1)).otherwise("last")
    low = pl.when(col("high") > MIN_TIMESTAMP).then(col("high") + 1).otherwise(first)
    is_known = (col("last") > MIN_TIMESTAMP) & (col("last") >= col("high")) & (col("tail_at") > MIN_TIMESTAMP)
    tail = {"dated": col("tail_at"), "low": low, "high": col("last") + 1}
    tails = rows.select(
        "stream", "run", "known_at", **{name: pl.when(is_known).then(end) for name, end in tail.items()}
    )
    has_changed = tails.select(col("known_at").is_not_null() & pl.any_horizontal(map(is_run_start, tail))).to_series()
    previous_tails = tails.with_columns(col(*tail).shift()).filter(has_changed, col("low") < col("high"))
    return concat_frames(
        [
            _build_expected_entries(previous_tails, -1),
            _build_expected_entries(tails.filter(has_changed), 1).with_columns(is_tail=True),
        ]
    )
