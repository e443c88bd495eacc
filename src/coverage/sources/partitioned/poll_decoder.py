"""Decodes what a connector has polled, partition by partition."""

from collections import defaultdict

import polars as pl
from polars import col

from ...clock import get_wall_clock
from ...columnar.frames import concat_frames, drop_columns, get_column_or_null
from ...core.records import Disposition
from ...formats.column_validation import ColumnValidator
from ...formats.decoder import DecoderPool
from ...policy import Policy
from .connector import PollResult


class PollDecoder:
    """Decodes the raw lines of a connector's `PollResult` into records, grouped by partition.

    `decode_result` may run on several threads at once.
    """

    def __init__(self, policy: Policy, checks_columns: bool, by_event_time: bool = False) -> None:
        """Create a decoder pool for each input of `policy`.

        If `checks_columns`, track which of the policy's field paths occur in the input, for
        `list_missing_column_errors`. `by_event_time` (the `--event-time` option) is passed to the decoders.
        """
        self._pools = {name: DecoderPool(policy, name, by_event_time) for name in policy.named_inputs}
        unchecked = {name: pool.primary_decoder for name, pool in self._pools.items() if checks_columns}
        self._column_checks = {
            name: ColumnValidator(decoder.reader, decoder.get_explicit_paths()) for name, decoder in unchecked.items()
        }

    def list_missing_column_errors(self) -> list[str]:
        """Return an error message for each input with a configured field path that no record has had so far."""
        return list(filter(None, map(ColumnValidator.get_error_message, self._column_checks.values())))

    def stop_checking_columns(self) -> None:
        """Stop tracking field paths, so that `list_missing_column_errors` returns an empty list."""
        self._column_checks = {}

    def decode_result(self, result: PollResult) -> dict[str, pl.DataFrame]:
        """Return the decoded records of `result` by partition name, in offset order, with `offset` and `raw` bytes."""
        runs_by_partition: dict[str, list[pl.DataFrame]] = defaultdict(list)
        for input_names, lines in result.lines:
            decoded = [rows for name in input_names if (rows := self._decode_input(name, lines)).height]
            if not decoded:
                continue
            ordered = (
                concat_frames(decoded).sort("partition_name", "offset", maintain_order=True)
                if input_names[1:]
                else decoded[0]
            )
            records = _mark_tombstones_irrelevant(ordered)
            # A fetch brings a partition's records in long runs, which can be sliced out with no copy.
            start, unlabelled = 0, drop_columns(records, "partition_name")
            for length, partition in records["partition_name"].rle().struct.unnest().iter_rows():
                runs_by_partition[partition].append(unlabelled.slice(start, length))
                start += length
        return {partition: concat_frames(runs) for partition, runs in runs_by_partition.items()}

    def _decode_input(self, input_name: str, lines: pl.DataFrame) -> pl.DataFrame:
        """Decode `lines` as the input `input_name` into records that keep `partition_name`, `offset` and `raw`."""
        with self._pools[input_name].acquire() as decoder:
            events = decoder.unbatch_lines(lines)
            if events.is_empty():
                return events
            if column_check := self._column_checks.get(input_name):
                column_check.observe_lines(events)
            return _copy_strings(decoder.decode_lines(events, get_wall_clock())).hstack(
                events["partition_name", "offset", "raw"]
            )


def _copy_strings(records: pl.DataFrame) -> pl.DataFrame:
    """Copy the string columns, since any one of them keeps all of DuckDB's result in memory."""
    return pl.DataFrame([column + "" if column.dtype == pl.String else column for column in records])


def _mark_tombstones_irrelevant(records: pl.DataFrame) -> pl.DataFrame:
    """Return `records` with Kafka tombstones (null `raw`) marked irrelevant, with null `reason` and `observed_at`."""
    records = records.with_columns(get_column_or_null(records, "observed_at", pl.Int64))
    if not records["raw"].has_nulls():
        return records
    has_value = col("raw").is_not_null()
    disposition = pl.when(has_value).then("disposition").otherwise(Disposition.IRRELEVANT).cast(pl.UInt8)
    return records.with_columns(disposition, pl.when(has_value).then(col("reason", "observed_at")))
