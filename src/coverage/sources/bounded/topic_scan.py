"""The first pass of `replay --event-time` over topics: every record goes into the sorted input."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import polars as pl
from polars import col

from ...columnar.frames import drop_columns, drop_null_columns
from ...errors import UsageError
from ...policy import Policy
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ..base import RawRecordLookup, get_clock_times
from ..partitioned.poll_decoder import PollDecoder
from ..partitioned.registry import create_kafka_connector
from .sorted_input import SortedInput

_PASSES_CURSOR = "event-time:"
"""The cursor of the passes that did not take all of their records, since they were interrupted or had `--until`."""
_POLL_TIMEOUT_SECONDS, _POLL_BYTES = 0.45, 24 << 20


class TopicScanner:
    """Decodes Kafka topics into a `SortedInput` for `replay --event-time`. Implements `InputScanner`.

    Partition cursors advance only after every record is consumed, since event time is not in offset order.
    """

    def __init__(self, policy: Policy, on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` is given the number of records of each poll, and about how many there are in all."""
        self._policy, self._on_progress = policy, on_progress
        self._earlier_passes: list[dict[str, Any]] = []
        self._end_cursors: dict[str, Any] = {}
        self._latest_plausible = MAX_TIMESTAMP

    def scan_input(self, sorted_input: SortedInput, cursors: dict[str, Any], is_first_input: bool) -> None:
        """Decode every partition from `cursors` to its current end offset into `sorted_input`, and record lost ranges.

        If `is_first_input`, raises `UsageError` when a field path that the policy names occurs in no record.
        """
        decoder = PollDecoder(self._policy, checks_columns=is_first_input, by_event_time=True)
        self._earlier_passes = cursors.get(_PASSES_CURSOR, {}).get("passes", [])
        self._latest_plausible = sorted_input.latest_plausible
        stats, first_offsets = sorted_input.stats, dict[str, int]()
        truncated_partitions, index_by_partition = set[str](), dict[str, int]()
        with closing(create_kafka_connector(self._policy, cursors, is_live=False)) as connector:
            while True:
                result = connector.poll(_POLL_TIMEOUT_SECONDS, _POLL_BYTES, set())
                stats.losses += [lost.message for lost in result.lost_ranges]
                for name, opened in result.opened.items():
                    first_offsets[name], index_by_partition[name] = opened.offset, len(index_by_partition)
                    if opened.deleted_range and is_first_input:
                        truncated_partitions.add(name)
                    elif opened.deleted_range:
                        stats.losses.append(opened.deleted_range.message)
                decoded = decoder.decode_result(result)
                for name, records in decoded.items():
                    if name in truncated_partitions and (times := get_clock_times(records)).max() > MIN_TIMESTAMP:
                        truncated_partitions.remove(name)
                        stats.unread_until.append(
                            int(times[times > MIN_TIMESTAMP][0]) + self._policy.policy.max_clock_skew
                        )
                    numbered = records.with_columns(file_number=pl.lit(index_by_partition[name], pl.UInt32))
                    is_taken = self._build_consumed_filter(
                        connector.build_cursor(name, result.next_offsets[name]), name
                    )
                    stats.merge(sorted_input.add_records(drop_columns(numbered, "offset"), is_taken))
                total = sum(
                    end - first_offsets.get(name, end) for name, end in connector.get_status().end_offsets.items()
                )
                self._on_progress(sum(records.height for records in decoded.values()), total)
                if result.next_offsets and result.ended == result.next_offsets.keys():
                    break
            self._end_cursors = {
                name: connector.build_cursor(name, offset) for name, offset in result.next_offsets.items()
            }
        if stats.read_count and (messages := decoder.list_missing_column_errors()):
            raise UsageError(messages[0])

    def _build_consumed_filter(self, cursor: dict[str, Any], partition: str) -> pl.Expr | None:
        """Return an expression that is true for the records of `partition` that an earlier, partial replay consumed.

        Return None if no such replay read the Kafka log that the partition's current `cursor` refers to.
        """
        filters = []
        for earlier in self._earlier_passes:
            end = earlier["cursors"].get(partition)
            if end and end.get("topic_id") == cursor.get("topic_id") and "base_offset" not in cursor:
                was_taken = ~col("observed_at").is_between(earlier["high"], earlier["latest_plausible"], "right")
                filters.append((col("position") < end["offset"]) & was_taken.fill_null(True))
        return pl.any_horizontal(filters) if filters else None

    def detach_raw_bytes(self, records: pl.DataFrame) -> tuple[pl.DataFrame, RawRecordLookup]:
        """Return `records` without `raw` and all-null columns, and a function that looks up `raw` by `row_in_step`."""
        raw = records.get_column("raw", default=pl.Series(dtype=pl.Binary))
        return drop_null_columns(drop_columns(records, "raw")), lambda requested: raw.gather(requested["row_in_step"])

    def build_cursors(self, max_observed_at: int) -> dict[str, Any]:
        """Return the cursors, by name, to commit after consuming the records observed up to `max_observed_at`.

        At `MAX_TIMESTAMP` these are the partitions' end offsets. Otherwise one cursor records this partial pass.
        """
        if max_observed_at == MAX_TIMESTAMP:
            return self._end_cursors | {_PASSES_CURSOR: {"passes": []}}
        this_pass = {"cursors": self._end_cursors, "high": max_observed_at, "latest_plausible": self._latest_plausible}
        return {_PASSES_CURSOR: {"passes": [*self._earlier_passes, this_pass]}}
