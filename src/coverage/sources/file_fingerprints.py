"""Identifies a file by its content, so that rows are consumed once however the file is renamed or grows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import polars as pl
import xxhash
from polars import col

from ..formats.files.jsonl import JsonLinesFile, LineBlock
from ..timestamps import MAX_TIMESTAMP, SECOND


@dataclass(frozen=True)
class FileOffset:
    """The stored cursor of a replayed file: digests of its content, and the `observed_at` range that was consumed."""

    head: str
    """The lookup key: a digest of the input name and the file's first line."""
    prefixes: list[tuple[int, int, str]]
    """(bytes, rows, digest): without its last line, which may have been half written, and whole."""
    low: int
    high: int
    """The rows with `observed_at` from `low` through `high` (microseconds) have been consumed."""
    wall_clock: int
    """The rows whose `observed_at` is null or later than this have also been consumed, as refused records."""

    @property
    def key(self) -> str:
        """The cursor's name in the ledger, built from the digest of the whole file and `low`."""
        return f"file:{self.prefixes[-1][2]}:{self.low}"

    def build_consumed_filter(self, row_count: int) -> pl.Expr:
        """Return an expression that is true for the consumed records among the file's first `row_count` rows."""
        observed_at = col("observed_at")
        is_consumed = observed_at.is_between(self.low, self.high) | (observed_at > self.wall_clock)
        return (col("position") <= row_count) & is_consumed.fill_null(True)


class _PrefixDigests:
    """Hashes a file block by block, and keeps the digests of the prefixes that stored cursors can be compared with.

    Those prefixes end at each byte count in the `known` cursors, before the file's last line, and at its end.
    """

    def __init__(self, salt: str, known: list[FileOffset]) -> None:
        self._hasher, self._ends = (
            xxhash.xxh3_128(salt.encode() + b"\n"),
            {end for file_offset in known for end, _, _ in file_offset.prefixes},
        )
        self._digests: dict[int, str] = {}
        self.prefixes: list[tuple[int, int, str]] = []

    def add_block(self, block: LineBlock) -> None:
        """Hash the file's next `block`, store the digest of each prefix that ends in it, and update `prefixes`."""
        content, hashed_bytes = block.content, 0
        row_by_end = {content.rfind(b"\n", 0, len(content) - 1) + 1: block.last_row - 1, len(content): block.last_row}
        for prefix_end in sorted(
            {*row_by_end, *(end - block.offset for end in self._ends if 0 < end - block.offset < len(content))}
        ):
            self._hasher.update(memoryview(content)[hashed_bytes:prefix_end])
            hashed_bytes = prefix_end
            # A line that was half written when it was read is a new record once it is whole.
            if (
                prefix_end in row_by_end
                or b"\n" in content[prefix_end - 1 : prefix_end + 1]
                or content[prefix_end : prefix_end + 2] == b"\r\n"
            ):
                self._digests[block.offset + prefix_end] = self._hasher.hexdigest()
        self.prefixes = [
            (block.offset + prefix_end, row, self._digests[block.offset + prefix_end])
            for prefix_end, row in row_by_end.items()
        ]

    def list_matching_prefixes(self, file_offset: FileOffset) -> list[tuple[int, int]]:
        """Return the byte and row counts of the prefixes of `file_offset` with which this file begins."""
        return [(end, row) for end, row, digest in file_offset.prefixes if self._digests.get(end) == digest]

    def build_already_read_filter(self, known: list[FileOffset]) -> pl.Expr | None:
        """Return a filter for the rows that a cursor in `known` has consumed, or None if no cursor matches the file."""
        matches = [
            file_offset.build_consumed_filter(max(found)[1])
            for file_offset in known
            if file_offset.high >= file_offset.low and (found := self.list_matching_prefixes(file_offset))
        ]
        return pl.any_horizontal(matches) if matches else None


def _compute_fingerprint(file: JsonLinesFile, salt: str) -> str:
    """Return a hex digest of `salt` and the first non-blank line of `file` (at most 16 KiB)."""
    with file.path.open("rb") as stream:
        return xxhash.xxh3_128_hexdigest(salt.encode() + stream.read(1 << 14).lstrip().partition(b"\n")[0].strip())


class FileOffsetTracker:
    """Matches files against the stored cursors by content, and builds their new cursors."""

    def __init__(self, cursors: dict[str, Any]) -> None:
        self._stored = {key: FileOffset(**state) for key, state in cursors.items() if key.startswith("file:")}
        self._by_head: dict[str, list[FileOffset]] = defaultdict(list)
        for file_offset in self._stored.values():
            self._by_head[file_offset.head].append(file_offset)
        self._current: dict[str, FileOffset] = {}

    def iter_blocks(
        self, file: JsonLinesFile, salt: str, min_observed_at: int, wall_clock: int
    ) -> Iterator[tuple[LineBlock, pl.Expr | None]]:
        """Yield each block of `file` with a filter for its already consumed rows (or None), and register its cursor.

        `salt` is hashed with the content, so that each input has its own cursor. `min_observed_at` and `wall_clock`
        (microseconds) are stored in the cursor as its `low` and `wall_clock`.
        """
        head = _compute_fingerprint(file, salt)
        known = self._by_head[head]
        digests = _PrefixDigests(salt, known)
        if not known:
            for block in file.iter_blocks():
                digests.add_block(block)
                yield block, None
        else:
            for block in file.iter_blocks():
                digests.add_block(block)
        if not digests.prefixes:
            return
        current = FileOffset(head, digests.prefixes, min_observed_at, min_observed_at - SECOND, wall_clock)
        if known:
            already_read = pl.lit(True) if current.key in self._current else digests.build_already_read_filter(known)
            yield from ((block, already_read) for block in file.iter_blocks())
        self._current[current.key] = self._stored.get(current.key, current)
        known.append(current)

    def count_consumed_bytes(self, file: JsonLinesFile, salt: str) -> int:
        """Return how many bytes at the beginning of `file` a replay has consumed in full."""
        known = [
            file_offset
            for file_offset in self._by_head[_compute_fingerprint(file, salt)]
            if file_offset.high == MAX_TIMESTAMP
        ]
        digests = _PrefixDigests(salt, known)
        for block in file.iter_blocks() if known else ():
            digests.add_block(block)
        return max((end for file_offset in known for end, _ in digests.list_matching_prefixes(file_offset)), default=0)

    def build_cursors(self, max_observed_at: int) -> dict[str, Any]:
        """Return, by name, the file cursors that advance when the rows up to `max_observed_at` are consumed."""
        return {
            key: asdict(replace(file, high=max_observed_at))
            for key, file in self._current.items()
            if max_observed_at > file.high
        }
