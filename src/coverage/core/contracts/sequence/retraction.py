"""Retractions in a sequence: gap detection is repeated on the stream's log, without the retracted event."""

from dataclasses import replace

import polars as pl
from polars import col

from ....columnar.frames import concat_frames
from ....policy.contracts.sequence import Sequence
from ....timestamps import MAX_TIMESTAMP
from .gap_detection import SEQUENCE_ENTRY_SCHEMA, GapDetectionResult, detect_gaps
from .state import StreamState


def redetect_gaps(log: pl.DataFrame, retractions: pl.DataFrame, after: int, rules: Sequence) -> GapDetectionResult:
    """Return the entries and restarts later than the tick `after`, and the new state, of the streams of `retractions`.

    `log` has all events of those streams up to the step's end.
    """
    retraction_ticks = retractions.select("record", retracted_at="known_at")
    log = log.join(retraction_ticks, on="record", how="left", maintain_order="left")
    entries, restarts, final_states = [], [], []
    previous = None
    for intervals in _list_validity_intervals(retractions, after):
        valid_events = log.join(intervals, on="stream", maintain_order="left").filter(
            col("known_at") < col("until"), col("retracted_at").fill_null(MAX_TIMESTAMP) > col("since")
        )
        events = valid_events.drop("retracted_at", "since", "until")
        current = detect_gaps(events, StreamState.concat_states([]), rules)
        current_entries = current.entries.join(intervals, on="stream", maintain_order="left")
        current_restarts = current.restarts.join(intervals, on="stream", maintain_order="left")
        is_new = col("known_at") >= col("since")
        entries.append(current_entries.filter(is_new)[list(SEQUENCE_ENTRY_SCHEMA)])
        if previous:
            previous_entries = previous.entries.join(intervals, on="stream")
            entries.append(_compute_entry_difference(previous_entries, current_entries.filter(~is_new)))
            is_new |= ~col("record").is_in(previous.restarts["record"].implode())
        restarts.append(current_restarts.filter(is_new).with_columns(known_at=pl.max_horizontal("known_at", "since")))
        finished_streams = intervals.filter(col("until") == MAX_TIMESTAMP)["stream"]
        final_states.append(replace(current.streams, log=events).filter_streams(finished_streams))
        previous = current
    return GapDetectionResult(
        concat_frames(entries), concat_frames(restarts).drop("since", "until"), StreamState.concat_states(final_states)
    )


def _list_validity_intervals(retractions: pl.DataFrame, after: int) -> list[pl.DataFrame]:
    """Return the tick ranges between `retractions`: frame n has each stream's n-th. Columns: stream, since, until."""
    boundaries = retractions.select("stream", since="known_at").unique().sort("stream", "since")
    step_starts = boundaries.unique("stream").with_columns(since=pl.lit(after + 1, pl.Int64))
    intervals = (
        concat_frames([step_starts, boundaries])
        .sort("stream", "since")
        .with_columns(until=col("since").shift(-1, fill_value=MAX_TIMESTAMP).over("stream"))
        .with_columns(interval_index=pl.int_range(pl.len()).over("stream"))
    )
    return intervals.sort("interval_index").partition_by("interval_index", include_key=False)


def _compute_entry_difference(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Return the signed entries that turn the entries `old` into `new` at the tick `since`."""
    signed_entries = concat_frames([old.with_columns(-col("sign")), new]).with_columns(
        arrived_at=pl.when(col("record").is_not_null()).then(pl.coalesce("arrived_at", "known_at")), known_at="since"
    )
    net_entries = (
        signed_entries.group_by(name for name in SEQUENCE_ENTRY_SCHEMA if name != "sign")
        .agg(col("sign").sum())
        .filter(col("sign") != 0)
    )
    unit_entries = net_entries.with_columns(sign=col("sign").sign().cast(pl.Int8).repeat_by(col("sign").abs())).explode(
        "sign"
    )
    return unit_entries[list(SEQUENCE_ENTRY_SCHEMA)].sort(list(SEQUENCE_ENTRY_SCHEMA))
