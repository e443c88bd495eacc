"""Reports a lifecycle's overdue runs and unmatched events."""

import polars as pl
from polars import col

from ....columnar.scans import is_run_start
from ....policy.contracts import Lifecycle
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick, format_timestamp_column
from ...entries import SCOPE_COLUMNS
from ...findings.items import build_empty_finding_items, build_finding_items
from ...source_gaps import overlaps_gap
from ..base import join_version_columns
from ..outcomes import pair_retractions
from .run_tracker import UNMATCHED_RUN
from .subject_state import format_amount


def report_overdue_runs(
    rules: Lifecycle, run_states: pl.DataFrame, versions: pl.DataFrame, source_gaps: list[tuple[int, int]], after: int
) -> pl.DataFrame:
    """Return an `overdue` finding item for each time that one of `run_states` becomes overdue, later than `after`.

    A run is overdue while it has no outcome and the watermark has passed its deadline. It is not reported if it is
    waived, or if its end may have been lost in one of `source_gaps`.
    """
    overdue_at = pl.max_horizontal("tick", ceil_to_tick(col("deadline") + rules.watermark_delay))
    overdue = run_states.filter(~col("ended"), overdue_at < col("until")).with_columns(known_at=overdue_at)
    was_overdue = ~is_run_start("key_index") & (col("known_at") == col("until").shift())
    newly_overdue = overdue.filter(~was_overdue, ~col("is_waived"), col("known_at") > after).drop("since", "until")
    newly_overdue = join_version_columns(newly_overdue, versions, *SCOPE_COLUMNS, "since", "until")
    newly_overdue = newly_overdue.filter(col("known_at").is_between("since", "until", closed="left"))
    lost_ranges = [gap for gap in source_gaps if gap[0] > MIN_TIMESTAMP]
    may_have_lost_end = overlaps_gap(lost_ranges, col("window") - rules.allowed_lateness, col("known_at"))
    message = pl.format('"{}" was due at {}, and has no outcome', "subject", format_timestamp_column(col("deadline")))
    if rules.match:
        message += pl.format(": its ends add up to {} of {}", format_amount(col("sum")), format_amount(col("value")))
    return build_finding_items(newly_overdue.filter(~may_have_lost_end), "overdue", message + ".")


def report_unmatched_events(
    rules: Lifecycle, entries: pl.DataFrame, versions: pl.DataFrame, after: int
) -> pl.DataFrame:
    """Return an `unmatched` finding item for each event in `entries` that is in `UNMATCHED_RUN` for `allowed_lateness`.

    Only those that time out later than the tick `after` are reported.
    """
    is_unmatched = entries["run"] == UNMATCHED_RUN
    if not is_unmatched.any():
        return build_empty_finding_items()
    events = pair_retractions(entries.filter(is_unmatched).with_columns(key_index="version", tick="known_at"))
    events = join_version_columns(events.drop("deadline"), versions, *SCOPE_COLUMNS, "deadline", "since", "until")
    # The timeout is no later than its scope can be stable, since the cache then evicts the scope with its timers.
    timeout_start = pl.min_horizontal("tick", col("deadline") + rules.watermark_delay)
    timeout_at = pl.max_horizontal("tick", ceil_to_tick(timeout_start + rules.allowed_lateness))
    timed_out = events.with_columns(known_at=timeout_at).filter(
        col("known_at") > after,
        col("known_at") < col("retracted_at").fill_null(MAX_TIMESTAMP),
        col("known_at").is_between("since", "until", closed="left"),
    )
    message = pl.format(
        'An event of "{}" at {} follows a finished run, and has no start of its own.',
        "subject",
        format_timestamp_column(col("occurred_at")),
    )
    return build_finding_items(timed_out, "unmatched", message)
