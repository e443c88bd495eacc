"""The first pass over a replay's files: decodes every row into the sorted input."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl
import xxhash
from polars import col

from ...columnar.frames import concat_frames, get_column_or_null
from ...errors import CoverageError, UsageError
from ...formats.column_validation import ColumnValidator
from ...formats.decoder import DECODER_THREAD_COUNT, Decoder, DecoderPool
from ...formats.files.jsonl import BLOCK_BYTES, FileOpener, JsonLinesFile, LineBlock
from ...formats.json_extraction import FILE_PATH
from ...policy import Policy
from ..base import RawRecordLookup
from ..file_fingerprints import FileOffsetTracker
from .sorted_input import ScanStats, SortedInput


@dataclass(frozen=True)
class _FileBlock:
    """A block of lines, the index of its file, and a filter for its rows that an earlier replay consumed."""

    block: LineBlock
    file_number: int
    already_read: pl.Expr | None


def _compute_checksum(content: bytes) -> int:
    """Return a checksum of the ends of `content`, which is enough to notice that a file was rotated or rewritten."""
    return xxhash.xxh3_64_intdigest(content[:4096] + content[-4096:])


class FileScanner:
    """Decodes a replay's files into a `SortedInput`, skipping already consumed rows. Implements `InputScanner`."""

    def __init__(
        self, policy: Policy, files: dict[str, list[Path]], by_event_time: bool, on_progress: Callable[[int], None]
    ) -> None:
        """`files` are by input. `on_progress` is given the bytes on disk of each batch that has been decoded."""
        self._policy, self._files, self._by_event_time, self._on_progress = policy, files, by_event_time, on_progress
        # By file: each block without its content, with its size and its checksum.
        self._blocks: list[list[tuple[LineBlock, int, int]]] = []
        self._decoders: list[Decoder] = []  # by file

    def scan_input(self, sorted_input: SortedInput, cursors: dict[str, Any], is_first_input: bool) -> None:
        """Decode all files into `sorted_input`, except the rows that `cursors` mark as consumed."""
        self._sorted_input, self._offset_tracker = sorted_input, FileOffsetTracker(cursors)
        for name, paths in self._files.items():
            if paths:
                self._scan_files(name, paths, is_first_input)

    def build_cursors(self, max_observed_at: int) -> dict[str, Any]:
        """Return, by name, the file cursors that advance when the rows up to `max_observed_at` are consumed."""
        return self._offset_tracker.build_cursors(max_observed_at)

    def detach_raw_bytes(self, records: pl.DataFrame) -> tuple[pl.DataFrame, RawRecordLookup]:
        """Return `records` unchanged, and a function that reads their raw bytes from the files again."""
        return records, self._read_originals

    def _scan_files(self, input_name: str, paths: list[Path], is_first_input: bool) -> None:
        """Validate the columns of the files `paths` of `input_name`, and decode them in parallel into the sorter."""
        decoders = DecoderPool(self._policy, input_name, self._by_event_time)
        decoder = decoders.primary_decoder
        opener = FileOpener(self._sorted_input.directory, decoder.reader.paths, decoder.get_numeric_paths())
        files = [(path.stat().st_size if path.is_file() else 0, opener.open_path(path)) for path in paths]
        self._check_columns(decoder, [file for _, opened in files for file in opened], is_first_input)
        pending: deque[tuple[Future[ScanStats], int]] = deque()
        with ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool:
            for blocks, size in self._iter_batches(input_name, decoder, files):
                pending.append((pool.submit(self._decode_blocks, decoders, blocks), size))
                while len(pending) > DECODER_THREAD_COUNT:
                    self._collect_result(*pending.popleft())
            while pending:
                self._collect_result(*pending.popleft())

    def _collect_result(self, decoded: Future[ScanStats], size_bytes: int) -> None:
        """Wait for the batch `decoded`, merge its statistics, and report its `size_bytes` as progress."""
        self._sorted_input.stats.merge(decoded.result())
        self._on_progress(size_bytes)

    def _check_columns(self, decoder: Decoder, files: list[JsonLinesFile], is_first_input: bool) -> None:
        """Raise `UsageError` if a field path that the policy names occurs in none of `files`.

        All explicit paths are required if `is_first_input` (the history has no records), else only that of `time`.
        """
        columns = ColumnValidator(decoder.reader, decoder.get_explicit_paths(None if is_first_input else ("time",)))
        for file in files:
            columns.observe_header(file.columns or [])
            for block in file.iter_blocks() if columns.missing_paths and file.columns is None else ():
                columns.observe_lines(decoder.unbatch_lines(block.parse_lines()))
                if not columns.missing_paths:
                    return
        if message := columns.get_error_message():
            raise UsageError(f"{files[0].origin}: {message}")

    def _iter_batches(
        self, input_name: str, decoder: Decoder, files: list[tuple[int, list[JsonLinesFile]]]
    ) -> Iterator[tuple[list[_FileBlock], int]]:
        """Yield (blocks, their size on disk in bytes) in batches of about `BLOCK_BYTES`, combining small files.

        `files` has, for each path, its size on disk and the JSON Lines files opened from it.
        """
        blocks: list[_FileBlock] = []
        batch_bytes = disk_bytes = 0
        for disk_size, opened in files:
            for file in opened:
                salt = f"{input_name}/{file.name}" if FILE_PATH in decoder.reader.paths else input_name
                min_observed_at, max_observed_at = self._sorted_input.low, self._sorted_input.latest_plausible
                self._blocks.append([])
                self._decoders.append(decoder)
                for block, already_read in self._offset_tracker.iter_blocks(
                    file, salt, min_observed_at, max_observed_at
                ):
                    length = len(block.content)
                    self._blocks[-1].append((replace(block, content=b""), length, _compute_checksum(block.content)))
                    blocks.append(_FileBlock(block, len(self._blocks) - 1, already_read))
                    batch_bytes, disk_bytes = (
                        batch_bytes + length,
                        disk_bytes + length * disk_size // sum(f.size for f in opened),
                    )
                    if batch_bytes >= BLOCK_BYTES:
                        yield blocks, disk_bytes
                        blocks, batch_bytes, disk_bytes = [], 0, 0
        if blocks:
            yield blocks, disk_bytes

    def _decode_blocks(self, decoders: DecoderPool, blocks: list[_FileBlock]) -> ScanStats:
        """Decode `blocks`, add their new records to the sorted input, and return the statistics of those rows."""
        lines = concat_frames(
            file_block.block.parse_lines().with_columns(file_number=pl.lit(file_block.file_number, pl.UInt32))
            for file_block in blocks
        )
        with decoders.acquire() as decoder:
            lines = decoder.unbatch_lines(lines)
            if lines.is_empty():
                return ScanStats()
            records = decoder.decode_lines(lines, self._sorted_input.wall_clock)
        records = records.with_columns(get_column_or_null(records, "observed_at", pl.Int64), lines["file_number"])
        filter_by_file = {
            file_block.file_number: file_block.already_read
            for file_block in blocks
            if file_block.already_read is not None
        }
        already_read = [(col("file_number") == number) & is_read for number, is_read in filter_by_file.items()]
        return self._sorted_input.add_records(records, pl.any_horizontal(already_read) if filter_by_file else None)

    def _read_originals(self, records: pl.DataFrame) -> pl.Series:
        """Return the raw bytes of `records`, by reading their lines again. The sorter does not carry them."""
        requested = records.select("file_number", "position", get_column_or_null(records, "item", pl.Int32))
        found = []
        for (file_number,), rows in requested.partition_by("file_number", as_dict=True).items():
            for block, length, checksum in self._blocks[file_number]:
                if rows["position"].is_between(block.first_row, block.last_row).any():
                    with block.file.path.open("rb") as stream:
                        content = os.pread(stream.fileno(), length, block.offset)
                    if _compute_checksum(content) != checksum:
                        raise CoverageError(
                            f"{block.file.origin} changed while it was being replayed. Run the replay again."
                        )
                    lines = replace(block, content=content).parse_lines().join(rows, on="position", how="semi")
                    events = self._decoders[file_number].unbatch_lines(lines)
                    named = (
                        pl.lit(file_number, pl.UInt32).alias("file_number"),
                        get_column_or_null(events, "item", pl.Int32),
                    )
                    raw = pl.coalesce(get_column_or_null(events, "raw", pl.Binary), col("text").cast(pl.Binary))
                    found.append(events.select(*named, "position", raw=raw))
        texts = requested.join(
            concat_frames(found), on=requested.columns, how="left", nulls_equal=True, maintain_order="left"
        )
        return texts["raw"]
