"""Reads the stored input of one history: its evidence chunks, side inputs and source offsets."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl
from polars import col

from ..columnar.frames import concat_frames
from ..core.findings.items import FINDING_ITEM_SCHEMA
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from .db.base import Database, join_integers
from .frame_codec import decode_frames, decode_time_range
from .table_write import FINDING_ITEMS_ATTACHMENT, INPUT_END_ATTACHMENT, RAW_RECORDS_ATTACHMENT
from .waiver_store import WaiverStore

_BYTES_PER_BATCH = 1 << 20
_STEPS_PER_QUERY = 2_000
_DERIVED_ENTRY_SIZE_FACTOR = 10  # derived entries compress this much better than evidence

SourceOffsets = list[dict[str, Any]]
"""One item for each file (`file`, `row`) or Kafka partition (`topic`, `partition`, `offset`)."""


class EvidenceReader:
    """Reads the committed steps of the history with the number `history`. A step is identified by its last tick."""

    def __init__(self, database: Database, history: int) -> None:
        self._database, self._history = database, history

    def _fetch_column(self, sql: str, *parameters: Any) -> list[Any]:
        """Returns the values of a single-column query, whose first placeholder is bound to the history."""
        return [value for (value,) in self._database.fetch_all(sql, (self._history, *parameters))]

    def _iter_chunk_batches(
        self, column: str, from_clause: str, parameters: tuple[Any, ...], order_by: str, steps: list[int]
    ) -> Iterator[tuple[int, list[bytes]]]:
        """Reads the blob `column` of `steps`, and yields (last step, chunks) batches of about `_BYTES_PER_BATCH`.

        `from_clause` is a table name and a WHERE clause, whose placeholders are bound to the history id and then to
        `parameters`. `order_by` is the ORDER BY list. Batching makes small chunks about ten times faster to decode.
        """

        def fetch_rows(select_list: str, selected_steps: list[int]) -> list[tuple[Any, ...]]:
            """Returns the columns `select_list` of the rows that belong to `selected_steps`."""
            is_selected = f"step IN ({join_integers(selected_steps)})"
            sql = f"SELECT {select_list} FROM {from_clause} AND {is_selected} ORDER BY {order_by}"
            return self._database.fetch_all(sql, (self._history, *parameters))

        for offset in range(0, len(steps), _STEPS_PER_QUERY):
            bytes_by_step = Counter[int]()
            for step, byte_count in fetch_rows(f"step, length({column})", steps[offset : offset + _STEPS_PER_QUERY]):
                bytes_by_step[step] += byte_count
            for batch in _batch_steps_by_size(bytes_by_step.items(), _BYTES_PER_BATCH):
                yield batch[-1], [chunk for (chunk,) in fetch_rows(column, batch)]

    def _iter_evidence_chunks(self, steps: list[int]) -> Iterator[tuple[int, list[bytes]]]:
        """Yields the encoded evidence of `steps` in batches, each with its last step."""
        return self._iter_chunk_batches("evidence", "steps WHERE history = ?", (), "step", steps)

    def iter_step_batches(self, contract: str, until: int = MAX_TIMESTAMP) -> Iterator[list[int]]:
        """Yields the steps up to `until` in which `contract` has entries, in batches that fit in memory."""
        sql = """SELECT e.step, coalesce(max(length(s.evidence)), 0), coalesce(sum(length(e.chunk)), 0) FROM entries e
            LEFT JOIN steps s ON s.history = e.history AND s.step = e.step
            WHERE e.history = ? AND e.contract = ? AND e.step <= ? GROUP BY e.step ORDER BY e.step"""
        step_sizes = (
            (step, evidence_bytes + _DERIVED_ENTRY_SIZE_FACTOR * entry_bytes)
            for step, evidence_bytes, entry_bytes in self._database.fetch_all(sql, (self._history, contract, until))
        )
        return _batch_steps_by_size(step_sizes, 2 * _BYTES_PER_BATCH)

    def get_last_steps_by_key(self, contract: str, until: int) -> pl.DataFrame:
        """Returns a frame of each index `key` (a window or group) of `contract` and its latest `step`.

        The latest step is the last one, at or before the tick `until`, that has entries under the key.
        """
        sql = 'SELECT "key", max(step) FROM touches WHERE history = ? AND contract = ? AND step <= ? GROUP BY "key"'
        return self._database.fetch_frame(sql, (self._history, contract, until), {"key": pl.String, "step": pl.Int64})

    def get_population_versions(self, contract: str) -> dict[int, pl.DataFrame]:
        """Returns each version of the population file of `contract`, by the tick at which it became known."""
        sql = "SELECT known_at, content FROM populations WHERE history = ? AND contract = ? ORDER BY known_at"
        rows = self._database.fetch_all(sql, (self._history, contract))
        return {tick: decode_frames(content) for tick, content in rows}

    def list_source_gaps_with_ticks(self) -> list[tuple[int, int, int]]:
        """Returns each source gap as (the first tick of its step, its start, its end)."""
        return self._database.fetch_all("SELECT known_at, low, high FROM gaps WHERE history = ?", (self._history,))

    def _read_attachments(self, kind: str, first_tick: int, last_tick: int) -> pl.DataFrame:
        """Returns the decoded rows of the attachments of `kind` whose `known_at` is in [`first_tick`, `last_tick`]."""
        sql = "SELECT content FROM attachments WHERE history = ? AND known_at BETWEEN ? AND ? AND kind = ?"
        return decode_frames(*self._fetch_column(f"{sql} ORDER BY known_at", first_tick, last_tick, kind))

    def read_applied_waivers(self, tick: int) -> pl.DataFrame:
        """Returns the waiver requests that were known at `tick`, each with its `known_at`."""
        return WaiverStore(self._database, self._history).get_applied_requests(tick)

    def read_source_finding_items(self) -> pl.DataFrame:
        """Returns the finding items that the sources reported, which cannot be recomputed from the evidence."""
        items = self._read_attachments(FINDING_ITEMS_ATTACHMENT, MIN_TIMESTAMP, MAX_TIMESTAMP)
        return concat_frames([pl.DataFrame(schema=FINDING_ITEM_SCHEMA), items])

    def read_raw_records(self, records: pl.DataFrame, step: int) -> pl.DataFrame:
        """Returns `record` and `original` (the undecoded bytes) for those of `records` whose bytes were stored.

        `records` must be consecutive, and the last of them must be in `step`.
        """
        sql = "SELECT record, content FROM refusals WHERE history = ? AND record BETWEEN ? AND ?"
        parameters = (self._history, records["record"][0], records["record"][-1])
        raw_records = self._database.fetch_frame(sql, parameters, {"record": pl.Int64, "content": pl.Binary})
        if "reason" in records:
            previous_step_sql = "SELECT max(step) FROM steps WHERE history = ? AND step < ?"
            (previous_step,) = self._fetch_column(previous_step_sql, records["known_at"][0])
            accepted = self._read_attachments(RAW_RECORDS_ATTACHMENT, previous_step or MIN_TIMESTAMP, step)
            raw_records = concat_frames([raw_records, accepted])
        return raw_records.rename({"content": "original"})

    def get_seal_tick(self) -> int:
        """Returns the history's clock immediately before the sealing step. The history must be sealed."""
        sql = 'SELECT "after" FROM links WHERE history = ? AND "until" = ?'
        return int(self._fetch_column(sql, MAX_TIMESTAMP)[0])

    def get_input_end(self) -> int | None:
        """Returns the timestamp at which the sealed input ends, or None if no seal recorded one."""
        attachment = self._read_attachments(INPUT_END_ATTACHMENT, MIN_TIMESTAMP, MAX_TIMESTAMP)
        return int(attachment.item()) if attachment.height else None

    def get_opened_until(self) -> int:
        """Returns `histories.opened`: the timestamp (microseconds) up to which windows have been opened as scopes."""
        return int(self._fetch_column("SELECT opened FROM histories WHERE history = ?")[0])

    def list_steps_after_seal(self) -> list[int]:
        """Returns, in ascending order, the steps committed after the history was sealed.

        Each such step spans one tick and applies waivers.
        """
        seal_link = 'SELECT max("number") FROM links WHERE history = ? AND "until" = ?'
        sql = f'SELECT "until" FROM links WHERE history = ? AND "after" < "until" AND "number" > ({seal_link})'
        return self._fetch_column(f"{sql} ORDER BY 1", self._history, MAX_TIMESTAMP)

    def get_cursors(self) -> dict[str, Any]:
        """Returns the stored resume position (decoded JSON) of each input source, keyed by cursor name."""
        rows = self._database.fetch_all("SELECT source, state FROM cursors WHERE history = ?", (self._history,))
        return {source: json.loads(state) for source, state in rows}

    def get_source_offsets(self, tick: int) -> SourceOffsets:
        """Returns the highest row or offset that had been read of each file or partition at `tick`."""
        offsets_sql = "SELECT cursors FROM steps WHERE history = ? AND step <= ? ORDER BY step DESC LIMIT 1"
        next_step_sql = "SELECT step FROM steps WHERE history = ? AND step > ? ORDER BY step LIMIT 1"
        stored_offsets = self._fetch_column(offsets_sql, tick)
        offsets: SourceOffsets = json.loads(stored_offsets[0]) if stored_offsets else []
        # The next step may begin before `tick`.
        for _, (chunk,) in self._iter_evidence_chunks(self._fetch_column(next_step_sql, tick)):
            records = decode_time_range(chunk, MIN_TIMESTAMP, tick, ("origin", "partition", "position"))
            offsets = advance_source_offsets(offsets, records)
        return offsets


def _batch_steps_by_size(step_sizes: Iterable[tuple[int, int]], target_bytes: int) -> Iterator[list[int]]:
    """Groups the (step, byte count) pairs in `step_sizes` into lists of consecutive steps, and yields each list.

    A list ends with the step that takes its total byte count above `target_bytes`.
    """
    steps, total_bytes = [], 0
    for step, byte_count in step_sizes:
        steps.append(step)
        total_bytes += byte_count
        if total_bytes > target_bytes:
            yield steps
            steps, total_bytes = [], 0
    if steps:
        yield steps


def advance_source_offsets(offsets: SourceOffsets, records: pl.DataFrame) -> SourceOffsets:
    """Returns `offsets` updated with the positions of `records`, sorted by file or topic and then by partition."""
    source_columns = [name for name in ("origin", "partition") if name in records]
    by_source = {(offset.get("file") or offset["topic"], offset.get("partition")): offset for offset in offsets}
    for row in records.group_by(source_columns).agg(col("position").max()).iter_rows(named=True):
        origin, partition, position = row["origin"], row.get("partition"), row["position"]
        if partition is None:
            previous_row = by_source.get((origin, None), {}).get("row", 0)
            by_source[origin, None] = {"file": origin, "row": max(position, previous_row)}
        else:
            by_source[origin, partition] = {"topic": origin, "partition": partition, "offset": position}
    return [by_source[key] for key in sorted(by_source, key=lambda key: (key[0], key[1] or 0))]
