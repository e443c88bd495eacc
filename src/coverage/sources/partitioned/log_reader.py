"""Reads one log file, plain or compressed, in whole lines, and keeps a checksum of what it has consumed."""

import bz2
import fcntl
import gzip
import io
import lzma
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import xxhash
from backports import zstd

from ...file_access import open_file
from ...formats.files.jsonl import DECOMPRESSION_ERRORS, MAX_LINE_BYTES

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase] | None] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zip", ".lz4", ".br", ".7z", ".Z")),  # recognized, so that such a file is reported as a gap
}
_SAMPLE_BYTES = 4096
_FINGERPRINT_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 22
_FS_IOC_GETVERSION = 0x80087601


@dataclass(frozen=True)
class LineBlock:
    """Consecutive whole lines of a file."""

    content: bytes
    first_row: int
    is_truncated: bool = False
    """`content` is only the beginning of one line that is longer than `MAX_LINE_BYTES`."""


class LogReader:
    """Reads one plain or compressed log file in whole lines, and keeps a checksum of the consumed bytes.

    `fetch_bytes` returns the next bytes; the caller verifies the file and then passes them to `consume_bytes`.
    """

    def __init__(self, path: Path) -> None:
        """Open `path`. Raises `OSError`."""
        self.path, self._file = path, open_file(path)
        self.is_compressed = path.suffix in DECOMPRESSORS
        self.opening_status = self.get_status()
        self.identity = self._get_identity()
        self.position, self.row = 0, 1
        """The byte offset and the number of the first line that has not been returned."""
        self.hasher = xxhash.xxh3_128()
        """Has hashed the bytes before `position`."""
        self.damage: str | None = None
        """Why decompression ended early."""
        decompress = DECOMPRESSORS.get(path.suffix)
        self._decompressor = decompress(self._file) if decompress else None
        self._fetched_count = 0
        self._first_bytes = self._last_bytes = self._first_content = b""
        self._partial_line = bytearray()
        self._oversized_hasher: xxhash.xxh3_128 | None = None  # continues `hasher` over a line that is being discarded

    def get_status(self) -> os.stat_result:
        """Return the current `fstat` result of the open file."""
        return os.fstat(self._file.fileno())

    def _get_identity(self) -> list[int]:
        """Return [inode number, inode generation]. The generation detects inode reuse, and is 0 if unsupported."""
        generation = bytes(8)
        with suppress(OSError):
            generation = fcntl.ioctl(self._file.fileno(), _FS_IOC_GETVERSION, generation)
        return [self.opening_status.st_ino, int.from_bytes(generation, sys.byteorder)]

    def get_head(self) -> str | None:
        """Return a digest of the first line, or None until that has been consumed."""
        line, newline, _ = self._first_bytes.lstrip().partition(b"\n")
        return xxhash.xxh3_128_hexdigest(line) if newline or len(self._first_bytes) == _SAMPLE_BYTES else None

    def get_fingerprint(self) -> str:
        """Return a digest of the first 64 KiB that were consumed, after any leading NULs."""
        is_undecodable = self.damage and not self._first_content
        content = os.pread(self._file.fileno(), _FINGERPRINT_BYTES, 0) if is_undecodable else self._first_content
        return xxhash.xxh3_64_hexdigest(content)

    def read_fingerprint(self) -> str:
        """Consume the beginning of the file, and return the fingerprint that it has when read to its end."""
        while len(self._first_content) < _FINGERPRINT_BYTES and self.skip_bytes(_FINGERPRINT_BYTES):
            pass
        return self.get_fingerprint()

    def fetch_bytes(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the file or at `damage`."""
        if not self.is_compressed:
            return os.pread(self._file.fileno(), size, self._fetched_count)
        if self._decompressor is None:
            self.damage = f"{self.path.suffix} files cannot be decompressed"
            return b""
        content = bytearray()
        try:
            while not self.damage and len(content) < size and (chunk := self._decompressor.read1(size - len(content))):
                content += chunk
        except (*DECOMPRESSION_ERRORS, lzma.LZMAError, OSError) as error:
            self.damage = str(error)
        return bytes(content)

    def is_rewritten(self) -> bool:
        """Return whether the first or the last bytes that were consumed are no longer in the file."""
        if self.is_compressed:
            return False
        samples = ((self._first_bytes, 0), (self._last_bytes, self._fetched_count - len(self._last_bytes)))
        return any(os.pread(self._file.fileno(), len(sample), offset) != sample for sample, offset in samples)

    def has_at_most_one_line(self) -> bool:
        """Return whether at most one line was consumed, which could be a header that all rotated files share."""
        return self.row <= 2

    def is_at_line_boundary(self) -> bool:
        """Return whether the bytes read so far are empty or end with a newline."""
        return self._last_bytes.endswith(b"\n") or not self._last_bytes

    def skip_bytes(self, byte_count: int) -> bool:
        """Consume `byte_count` bytes without returning lines. Returns False if the file ends before."""
        while byte_count and (content := self.fetch_bytes(min(byte_count, _CHUNK_BYTES))):
            self._record_samples(content)
            self._advance_position(content)
            byte_count -= len(content)
        return not byte_count

    def consume_bytes(self, content: bytes, is_last: bool = False) -> LineBlock | None:
        """Accept fetched bytes, and return the lines that they complete. `is_last` completes an unterminated line.

        The bytes of `content` after an oversized line are held back until the next call.
        """
        self._record_samples(content)
        if self._oversized_hasher:
            return self._discard_oversized_line(self._oversized_hasher, content, is_last)
        self._partial_line += content
        if self._partial_line.startswith(b"\0"):
            # A writer without O_APPEND leaves a hole of NULs before its first line after a truncation.
            hole_size = len(self._partial_line) - len(self._partial_line.lstrip(b"\0"))
            self._advance_position(bytes(hole_size))
            del self._partial_line[:hole_size]
        end = len(self._partial_line) if is_last else self._partial_line.rfind(b"\n") + 1
        if not end and len(self._partial_line) > MAX_LINE_BYTES:
            self._oversized_hasher = self.hasher.copy()
            self._oversized_hasher.update(self._partial_line)
            del self._partial_line[_FINGERPRINT_BYTES:]
        if not end:
            return None
        lines = LineBlock(bytes(memoryview(self._partial_line)[:end]), self.row)
        del self._partial_line[:end]
        self._advance_position(lines.content)
        return lines

    def _discard_oversized_line(self, hasher: xxhash.xxh3_128, content: bytes, is_last: bool) -> LineBlock | None:
        """Hash and discard `content` up to the end of the current oversized line.

        Return the line's truncated beginning once the line ends (at a newline, or if `is_last`), else None.
        """
        discarded, newline, remainder = content.partition(b"\n")
        hasher.update(discarded + newline)
        if not newline and not is_last:
            return None
        lines = LineBlock(bytes(self._partial_line), self.row, is_truncated=True)
        self.position, self.row, self.hasher = self._fetched_count - len(remainder), self.row + 1, hasher
        self._partial_line, self._oversized_hasher = bytearray(remainder), None
        return lines

    def _record_samples(self, content: bytes) -> None:
        """Count the fetched `content`, and update the first and last bytes kept for fingerprints and `is_rewritten`."""
        self._fetched_count += len(content)
        self._first_bytes += content[: _SAMPLE_BYTES - len(self._first_bytes)]
        self._last_bytes = (self._last_bytes + content[-_SAMPLE_BYTES:])[-_SAMPLE_BYTES:]
        missing_count = _FINGERPRINT_BYTES - len(self._first_content)
        self._first_content += (content if self._first_content else content.lstrip(b"\0"))[:missing_count]

    def _advance_position(self, content: bytes) -> None:
        """Add `content` to the checksum, and advance the byte position and the line number past it."""
        self.hasher.update(content)
        self.position += len(content)
        self.row += content.count(b"\n")

    def close(self) -> None:
        self._file.close()
