"""Infers the contract that fits a sample. A denominator comes from the data or from the user, and is never invented."""

import re

import polars as pl
from polars import col

from ..formats.envelopes.registry import ENVELOPES
from ..timestamps import DAY, HOUR, MINUTE, SECOND, format_duration
from .durations import ROUND_DURATIONS, format_approximate_duration, round_up_duration
from .fields import FieldInference
from .sampling import Sample
from .toml_writer import CommentedTable, slugify_name

_CANDIDATE_WINDOWS = (10 * SECOND, MINUTE, 15 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY)
_CANDIDATE_INTERVALS = [every for every in ROUND_DURATIONS if _CANDIDATE_WINDOWS[-1] % every == 0]
_MIN_SLOTS_PER_WINDOW = 3
_MAX_VALUE_COUNT = 5
_FAILURE_PATTERN = r"(?i)fail|reject|cancel|error|timeout|timedout|declin|abort"


def infer_contract(sample: Sample, fields: FieldInference) -> CommentedTable:
    """Return the `[[contract]]` table of the first kind that fits: population, lifecycle, sequence or cadence."""
    table, events = CommentedTable(), fields.build_events()
    subject_events = events.drop_nulls("subject")
    if declaration_types := _infer_declaration_types(sample, events):
        _infer_population(table, sample, fields, events, declaration_types)
    elif start_type := _infer_start_type(subject_events):
        _infer_lifecycle(table, subject_events, start_type)
    elif "sequence" in events and events["sequence"].count():
        _infer_sequence(table, subject_events)
    else:
        _infer_cadence(table, subject_events, fields.list_numeric_paths())
    _infer_lateness(table, events)
    return table


def _compute_quantile(values: pl.Series, quantile: float) -> float:
    """Return the `quantile` (0 to 1) of `values`, rounded up to an actual value; 0 if there are none."""
    return float(values.to_frame().quantile(quantile, "higher").item() or 0)


def _infer_lateness(table: CommentedTable, events: pl.DataFrame) -> None:
    """Add `watermark_delay` and `allowed_lateness`, from the delays between occurrence and observation."""
    delays = (events["observed_at"] - events["occurred_at"]).drop_nulls() if "observed_at" in events else pl.Series()
    if delays.is_empty():
        comment = (
            "How long to wait for late records. The sample has no time of observation, so lateness was not measured."
        )
        table.add_placeholder("allowed_lateness", "1h", comment, is_active=True)
        return
    p90_delay, max_delay = _compute_quantile(delays, 0.9), _compute_quantile(delays, 1)
    comment = f"90% of the events were observed within {format_approximate_duration(p90_delay)}."
    table.add_inferred_duration("watermark_delay", round_up_duration(p90_delay, SECOND), comment)
    comment = (
        f"The longest delay was {format_approximate_duration(max_delay)}. "
        "After a replay, `advise` shows the correction rate for each candidate duration."
    )
    table.add_inferred_duration("allowed_lateness", round_up_duration(max_delay, SECOND), comment)


def _infer_window(table: CommentedTable, typical_interval: float, every: int | None) -> None:
    """Add `window` to `table`: the shortest candidate that spans `_MIN_SLOTS_PER_WINDOW` times `typical_interval`.

    Only multiples of the slot length `every` are candidates, if it is set. If none is long enough, the longest is used.
    Both durations are in microseconds.
    """
    divisible_windows = [window for window in _CANDIDATE_WINDOWS if every is None or window % every == 0]
    window = next(
        (window for window in divisible_windows if window >= _MIN_SLOTS_PER_WINDOW * typical_interval),
        divisible_windows[-1],
    )
    table.add_inferred_duration("window", window, "Each subject is assessed once per window.")


def _compute_intervals(events: pl.DataFrame) -> pl.Series:
    """Return the positive intervals between consecutive events of each subject, in microseconds."""
    intervals = events.select(
        pl.when(col("subject") == col("subject").shift()).then(col("occurred_at").diff())
    ).to_series()
    return intervals.filter(intervals > 0)


def _infer_interval(events: pl.DataFrame) -> int | None:
    """Return the subjects' reporting interval in microseconds, from `_CANDIDATE_INTERVALS`; None if none fits.

    A candidate fits if most intervals between a subject's `events` are close to a multiple of it. Failing that, it fits
    if most consecutive events fall into adjacent slots of that length.
    """
    intervals = _compute_intervals(events)
    # If many events have equal timestamps, the most common interval is only the timestamp precision.
    if len(intervals) < max(2, 0.9 * (events.height - events["subject"].n_unique())):
        return None
    for every in _CANDIDATE_INTERVALS:
        slots = (intervals / every).round()
        is_on_slot = ((intervals / every - slots).abs() <= 0.15) & (slots >= 1)
        if (is_on_slot & (slots == 1)).sum() >= 0.25 * len(intervals) and is_on_slot.sum() >= 0.8 * len(intervals):
            return every
    # For random arrivals, at most 41% of consecutive events are in adjacent slots, for any slot length.
    adjacent_counts = {
        every: (_compute_intervals(events.with_columns(col("occurred_at") // every)) == 1).sum()
        for every in _CANDIDATE_INTERVALS
    }
    best_interval = max(adjacent_counts, key=adjacent_counts.__getitem__)
    return best_interval if len(intervals) >= 30 and adjacent_counts[best_interval] >= 0.65 * len(intervals) else None


def _infer_jitter(intervals: pl.Series, every: int) -> int | None:
    """Return the 95th percentile of the deviation of `intervals` from multiples of `every`, rounded up.

    Return None if the deviation is zero, or the result is at least half of `every`. All values are in microseconds.
    """
    deviations = (intervals - (intervals / every).round() * every).abs()
    p95_deviation = _compute_quantile(deviations, 0.95)
    jitter = round_up_duration(p95_deviation, 0)
    return jitter if p95_deviation and 2 * jitter < every else None


def _infer_cadence(table: CommentedTable, events: pl.DataFrame, numeric_paths: list[str]) -> None:
    """Add to `table` the settings of a cadence contract, inferred from the intervals between each subject's `events`.

    Without a regular interval, `every` is only a commented-out placeholder. The first `_MAX_VALUE_COUNT` of
    `numeric_paths` become `values`.
    """
    intervals = _compute_intervals(events)
    every = _infer_interval(events)
    table.add_setting("id", "readings")
    if every:
        table.add_inferred_setting("kind", "cadence", "Each subject reports at a steady rate.")
        table.add_inferred_duration(
            "every",
            every,
            f"The typical gap between readings is {format_approximate_duration(_compute_quantile(intervals, 0.5))}.",
        )
        if jitter := _infer_jitter(intervals, every):
            table.add_inferred_duration(
                "jitter", jitter, "95% of the intervals deviate from a multiple of `every` by at most this duration."
            )
        comment = (
            "Who must report: a file with the column `subject`. Without it subjects are learned from their readings, "
            "and one that never sends is never missed."
        )
        table.add_placeholder("expected", "roster.csv", comment)
    else:
        table.add_inferred_setting(
            "kind", "cadence", "The sample has no regular interval, so events are counted without a verdict."
        )
        table.add_placeholder("every", "1m", "The required reporting interval of each subject, if there is one.")
        comment = (
            "Alternatively, the expected subjects: a file with the columns `subject` and `deadline`. To use it, map "
            "`subject`, set `kind` to population, and remove `window` and `values`."
        )
        table.add_placeholder("expected", "expected.csv", comment)
    median_interval = _compute_quantile(intervals, 0.5) if len(intervals) else DAY / _MIN_SLOTS_PER_WINDOW
    _infer_window(table, every or median_interval, every)
    if numeric_paths:
        remainder = f" There are {len(numeric_paths) - _MAX_VALUE_COUNT} more." * (
            len(numeric_paths) > _MAX_VALUE_COUNT
        )
        table.add_inferred_setting(
            "values",
            numeric_paths[:_MAX_VALUE_COUNT],
            f"The numeric paths for which statistics are computed.{remainder}",
        )


def _infer_sequence(table: CommentedTable, events: pl.DataFrame) -> None:
    """Add to `table` the settings of a sequence contract, inferred from the sequence numbers in `events`.

    It adds `modulus` if the counter wraps, and otherwise commented-out placeholders for `first` and `last`.
    """
    run_key = [name for name in ("subject", "session") if name in events]
    table.add_setting("id", "numbers")
    table.add_inferred_setting("kind", "sequence", "Each subject numbers its events, so a skipped number is a loss.")
    events = events.filter(col("sequence").ne_missing(col("sequence").shift().over(run_key)))
    intervals = _compute_intervals(events)
    if every := _infer_interval(events):
        jitter = _infer_jitter(intervals, every)
        cadence_settings = f'every = "{format_duration(every)}"' + (
            f' and jitter = "{format_duration(jitter)}"' if jitter else ""
        )
        table.add_comment(
            'The events also have a regular interval. A second contract, of kind = "cadence" with '
            f"{cadence_settings}, detects subjects that stop sending."
        )
    _infer_window(table, every or _compute_quantile(intervals, 0.5), None)
    transitions = events.select(after="sequence", before=col("sequence").shift().over(run_key))
    for modulus in (2**8, 2**16, 2**32):
        wraps = transitions.filter(col("before").is_between(modulus - 8, modulus - 1), col("after") < 8)
        if wraps.height and (transitions["after"] < modulus).all():
            table.add_inferred_setting(
                "modulus", modulus, f"The counter wraps from {wraps['before'][0]} to {wraps['after'][0]}."
            )
            return
    bounds = events.group_by(run_key).agg(run_min=col("sequence").min(), run_max=col("sequence").max())
    min_sequence, max_sequence = bounds.select(col("run_min").min(), col("run_max").max()).row(0)
    comment = (
        "The first and last sequence number of each run, if they are fixed. Without them, missing events at "
        f"either end are not detected. The sample has numbers from {min_sequence} to {max_sequence}."
    )
    table.add_placeholder("first", max(min_sequence, 0), comment)
    table.add_disabled_setting("last", max(max_sequence, 0))


def _infer_outcomes_and_stages(table: CommentedTable, events: pl.DataFrame, excluded_types: list[str]) -> None:
    """Add to `table` `outcomes` (event types that are usually last for a subject) and `stages` (the other types).

    Events of `excluded_types` are neither.
    """
    flagged_events = events.with_columns(is_last=col("subject").is_last_distinct()).filter(
        ~col("type").is_in(excluded_types)
    )
    types = flagged_events.drop_nulls("type").group_by("type").agg(col("is_last").mean(), count=pl.len())
    types = types.sort("count", "type", descending=[True, False])
    is_terminal = types.select((col("is_last") >= 0.8) | (col("is_last") == col("is_last").max())).to_series()
    for key, rows, comment in (
        ("outcomes", types.filter(is_terminal), "These event types are usually the last of a subject."),
        ("stages", types.filter(~is_terminal), "These event types usually precede a subject's last event."),
    ):
        types_by_name: dict[str, list[str]] = {}
        for type_ in sorted(rows["type"], key=lambda type_: bool(re.search(_FAILURE_PATTERN, type_))):
            types_by_name.setdefault(slugify_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type_), "other"), []).append(
                type_
            )
        if types_by_name:
            table.add_inferred_setting(
                key,
                {
                    name: event_types[0] if len(event_types) == 1 else event_types
                    for name, event_types in types_by_name.items()
                },
                comment,
            )


def _infer_declaration_types(sample: Sample, events: pl.DataFrame) -> list[str]:
    """Return the event types whose records have a `deadline`, and `subjects` or `count`."""

    def has_any_path(*names: str) -> pl.Series:
        """Return, for each sampled event, whether it has one of the keys `names` at top level or in its payload."""
        prefixes = ("", "data.", *(f"{payload}." for payload in ENVELOPES[sample.format].payload_paths))
        is_present = [
            sample.texts[prefix + name].is_not_null()
            for prefix in prefixes
            for name in names
            if prefix + name in sample.texts
        ]
        return pl.select(pl.any_horizontal(pl.repeat(False, sample.texts.height), *is_present)).to_series()

    if "type" not in events:
        return []
    is_declaration = (has_any_path("deadline") & has_any_path("subjects", "count")).gather(events["row"])
    declaration_ratios = (
        events.with_columns(declares=is_declaration).drop_nulls("type").group_by("type").agg(col("declares").mean())
    )
    return sorted(declaration_ratios.filter(col("declares") >= 0.9)["type"])


def _infer_population(
    table: CommentedTable, sample: Sample, fields: FieldInference, events: pl.DataFrame, types: list[str]
) -> None:
    """Add the settings of a population contract whose batches are declared by events of `types`."""
    table.add_setting("id", "batches")
    table.add_inferred_setting(
        "kind", "population", "Some events declare a batch, with a deadline and its subjects or their count."
    )
    table.add_inferred_setting(
        "declared_by", types[0] if len(types) == 1 else types, "The event types that declare a batch."
    )
    if path := fields.get_path("correlation_id"):
        table.add_inferred_setting("group_by", path, "This path identifies the batch of an event.")
    elif not any(name.rpartition(".")[2] == "subjects" for name in sample.texts.columns):
        table.add_placeholder(
            "group_by", "batch", "The path that names an event's batch. A declaration by count needs one."
        )
    _infer_outcomes_and_stages(table, events.drop_nulls("subject"), types)


def _infer_start_type(events: pl.DataFrame) -> str | None:
    """Return the event type that starts a lifecycle, or None if `events` do not look like lifecycles.

    It must be the first type of at least 70% of the subjects, occur about once per subject, and often be followed by
    another type.
    """
    if "type" not in events or (subject_count := events["subject"].n_unique()) < 3:
        return None
    first_types = events.filter(col("subject").is_first_distinct())["type"].drop_nulls()
    if first_types.is_empty():
        return None
    start_type, started_count = first_types.value_counts().sort("count", "type").row(-1)
    start_events = events.filter(col("type") == start_type)
    followed_count = (
        events.filter(col("type") != start_type).join(start_events, on="subject", how="semi")["subject"].n_unique()
    )
    is_usually_first = started_count >= 0.7 * subject_count
    is_usually_unique = start_events.height <= 1.3 * subject_count
    is_often_followed = 3 * followed_count >= started_count
    return str(start_type) if is_usually_first and is_usually_unique and is_often_followed else None


def _infer_lifecycle(table: CommentedTable, events: pl.DataFrame, start_type: str) -> None:
    """Add the settings of a lifecycle contract that begins with events of `start_type`."""
    table.add_setting("id", "lifecycles")
    table.add_inferred_setting(
        "kind", "lifecycle", "Most subjects have the same first event type, followed by another type."
    )
    table.add_inferred_setting("starts", start_type, "The event type that is first for most subjects.")
    _infer_outcomes_and_stages(table, events, [start_type])
    durations = events.group_by("subject").agg(span=col("occurred_at").max() - col("occurred_at").min())["span"]
    p99_duration = _compute_quantile(durations.filter(durations > 0), 0.99)
    comment = (
        "The maximum duration from the start event to the terminal event. "
        "In the sample, 99% of the subjects with later events took at most "
        f"{format_approximate_duration(p99_duration)}."
    )
    table.add_placeholder("within", format_duration(round_up_duration(p99_duration, SECOND)), comment, is_active=True)
    window = next((window for window in _CANDIDATE_WINDOWS[1:-1] if window >= p99_duration), DAY)
    table.add_inferred_duration("window", window, "Subjects that start in the same window are assessed together.")
