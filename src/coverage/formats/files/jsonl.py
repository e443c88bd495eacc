"""Opens a file of any supported format as JSON Lines, in which line N is the file's row N."""

import codecs
import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO

import polars as pl
from backports import zstd
from polars import col

from ...columnar.frames import get_column_or_null
from ...errors import UsageError
from ...file_access import check_not_ledger
from ..raw_lines import decode_utf8_lines, is_every_text_an_object
from .delimited import rewrite_table
from .lines import split_by_line_count
from .parquet_and_json import rewrite_json, rewrite_parquet
from .temp_storage import TempStorage

BLOCK_BYTES = 20 << 20
MAX_LINE_BYTES = 256 << 20
_DETECTION_BYTES = 1 << 16
_COMPRESSION_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
DECOMPRESSION_ERRORS = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    zstd.ZstdError,
    RuntimeError,
    UnicodeError,
)


@dataclass(frozen=True)
class LineBlock:
    """Whole lines of a `JsonLinesFile`, from the byte `offset`. `first_row` and `last_row` count from 1."""

    file: "JsonLinesFile"
    offset: int
    first_row: int
    last_row: int
    content: bytes

    def parse_lines(self) -> pl.DataFrame:
        """Return the non-empty lines: text, position, origin, file, and optionally unreadable and raw."""
        file, content = self.file, b"\n" if self.content.isspace() else self.content
        try:
            lines = pl.read_lines(content, name="text", row_index_name="position", row_index_offset=self.first_row)
        except pl.exceptions.ComputeError:
            lines = self._split_invalid_utf8()
        text, lines = col("text"), lines.rechunk()
        if not is_every_text_an_object(lines["text"]):
            lines = lines.with_columns(text.str.strip_chars_start(" \t\ufeff")).filter(text.str.strip_chars() != "")
            if file.columns is not None:
                reason = f"it has a stray quote, or more cells than the header's {len(file.columns)}"
                lines = lines.with_columns(unreadable=pl.when(~text.str.starts_with("{")).then(pl.lit(reason)))
        return lines.with_columns(
            col("position").cast(pl.Int64), origin=pl.lit(file.origin, pl.Categorical), file=pl.lit(file.name)
        )

    def _split_invalid_utf8(self) -> pl.DataFrame:
        """Return the lines of a block with invalid UTF-8. Only the invalid lines keep their bytes, in `raw`."""
        raw = pl.Series([line.removesuffix(b"\r") for line in self.content.split(b"\n")], dtype=pl.Binary)
        lines = decode_utf8_lines(raw).with_row_index("position", self.first_row)
        return lines.with_columns(pl.when(get_column_or_null(lines, "unreadable").is_not_null()).then("raw"))


class JsonLinesFile:
    """A JSON Lines file on disk: an input file, or its temporary conversion."""

    def __init__(self, origin: str, path: Path, columns: list[str] | None = None) -> None:
        """`origin` is the input file as the user named it, and `columns` are the header of a CSV or TSV file."""
        self.origin, self.path, self.columns = origin, path, columns
        self.size = path.stat().st_size  # bytes appended later are read by the next run

    @property
    def name(self) -> str:
        """The base name of `origin`, without its directory."""
        return PurePath(self.origin).name

    def iter_blocks(self) -> Iterator[LineBlock]:
        """Yield the file in blocks of about `BLOCK_BYTES`."""
        offset, row = 0, 1
        with self.path.open("rb") as stream:
            while content := self._read_lines(stream, offset, row):
                for chunk, line_count in split_by_line_count(content):
                    yield LineBlock(self, offset, row, row + line_count - 1, chunk)
                    offset, row = offset + len(chunk), row + line_count

    def _read_lines(self, stream: IO[bytes], offset: int, row: int) -> bytes:
        """Return about `BLOCK_BYTES` from the byte `offset` (the start of line `row`), up to a line's end."""
        size = self.size - offset
        if size > BLOCK_BYTES:
            stream.seek(offset + BLOCK_BYTES)
            remainder_bytes = len(stream.readline(MAX_LINE_BYTES))
            if remainder_bytes == MAX_LINE_BYTES:
                limit = f"the limit of {MAX_LINE_BYTES >> 20} MiB"
                raise UsageError(f"{self.origin}, row {row} or soon after: a line is longer than {limit}.")
            size = min(size, BLOCK_BYTES + remainder_bytes)
        return os.pread(stream.fileno(), size, offset)


class FileOpener:
    """Detects a file's compression and format, and converts it to JSON Lines where necessary."""

    def __init__(
        self, temp_directory: Path, requested_columns: Collection[str], numeric_columns: Collection[str] | None = ()
    ) -> None:
        """Write temporary files to `temp_directory`.

        `requested_columns` identify the header row of a table. `numeric_columns` may have a decimal comma; None means
        all columns.
        """
        self._temp_directory, self._requested_columns, self._numeric_columns = (
            temp_directory,
            requested_columns,
            numeric_columns,
        )

    def open_path(self, path: Path) -> list[JsonLinesFile]:
        """Return `path` as JSON Lines: one file, or one for each member of a zip archive."""
        origin = str(path)
        decompression_storage, conversion_storage = (
            TempStorage(self._temp_directory, origin),
            TempStorage(self._temp_directory, origin),
        )
        try:
            check_not_ledger(path)
            if not path.is_file():  # a pipe can be read only once
                with path.open("rb") as pipe:
                    path = TempStorage(self._temp_directory, origin, has_quota=False).write_file(_iter_chunks(pipe))
            compression = _detect_compression(path)
            if compression is None:
                return [self._convert_to_json_lines(path, origin, conversion_storage)]
            decompression_storage.add_quota(path)
            members = (
                (decompression_storage.write_file(_iter_chunks(stream)), name)
                for name, stream in _iter_archive_members(path, origin, compression)
            )
            return [
                self._convert_to_json_lines(member, name, conversion_storage, is_member=True)
                for member, name in members
            ]
        except DECOMPRESSION_ERRORS as error:
            raise UsageError(f"{origin} is damaged, cut short or locked: {error}.") from None
        except OSError as error:
            raise UsageError(f"Cannot read {origin}: {error.strerror}.") from None

    def _convert_to_json_lines(
        self, path: Path, origin: str, storage: TempStorage, is_member: bool = False
    ) -> JsonLinesFile:
        """Detect the format of the uncompressed file `path`, and return it as JSON Lines."""
        if is_member and _detect_compression(path):
            raise UsageError(f"{origin} is an archive within an archive. Extract the outer one first.")
        with path.open("rb") as stream:
            prefix = stream.read(_DETECTION_BYTES)
        text_prefix = prefix.removeprefix(codecs.BOM_UTF8).lstrip()
        suffixes = {suffix.lower() for suffix in PurePath(origin).suffixes}
        storage.add_quota(path)
        if prefix.startswith(b"PAR1"):
            return JsonLinesFile(origin, rewrite_parquet(path, origin, storage))
        if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise _build_encoding_error(origin, JsonLinesFile(origin, path).iter_blocks())
        if not text_prefix:
            return JsonLinesFile(origin, path)
        if not suffixes & {".csv", ".tsv"} and (json_file := _open_json(path, origin, storage, text_prefix, suffixes)):
            return json_file
        try:
            converted_path, columns = rewrite_table(
                path, origin, self._requested_columns, self._numeric_columns, storage
            )
        except UnicodeDecodeError:
            raise _build_encoding_error(origin, JsonLinesFile(origin, path).iter_blocks()) from None
        return JsonLinesFile(origin, converted_path, columns)


def _open_json(
    path: Path, origin: str, storage: TempStorage, prefix: bytes, suffixes: set[str]
) -> JsonLinesFile | None:
    """Return `path` as JSON Lines, or None if its first bytes (`prefix`) and its `suffixes` do not indicate JSON."""
    has_jsonl_suffix = bool(suffixes & {".jsonl", ".ndjson"})
    is_array, is_object = prefix.startswith(b"["), prefix.startswith(b"{")
    first_line, newline, _ = prefix.partition(b"\n")
    is_multiline_object = newline and is_object and ".json" in suffixes and not first_line.rstrip().endswith(b"}")
    if is_array or first_line.strip() == b"{" or is_multiline_object:
        try:
            return JsonLinesFile(origin, rewrite_json(path, origin, storage, is_array=is_array))
        except UsageError:
            if not has_jsonl_suffix:  # otherwise it is JSON Lines with a malformed first line
                raise
    if has_jsonl_suffix or is_object or b"\n{" in prefix:
        return JsonLinesFile(origin, path)
    if ".json" in suffixes and b"{" in prefix:
        raise UsageError(f'{origin} cannot be read as JSON. Remove the text before its first "[" or "{{".')
    return None


def _iter_chunks(stream: io.BufferedIOBase | IO[bytes]) -> Iterator[bytes]:
    """Return an iterator over the rest of `stream`, in chunks of at most `BLOCK_BYTES`."""
    return iter(partial(stream.read, BLOCK_BYTES), b"")


def _detect_compression(path: Path) -> str | None:
    """Return "gzip", "zstd" or "zip", by the magic number of `path`; None if it is uncompressed."""
    with path.open("rb") as stream:
        prefix = stream.read(4)
    return next((name for magic, name in _COMPRESSION_BY_MAGIC.items() if prefix.startswith(magic)), None)


def _iter_archive_members(
    path: Path, origin: str, compression: str
) -> Iterator[tuple[str, io.BufferedIOBase | IO[bytes]]]:
    """Yield the origin and the decompressed stream of each file in `path`, except hidden ones."""
    if compression != "zip":
        with gzip.open(path) if compression == "gzip" else zstd.open(path) as stream:
            yield origin, stream
        return
    with zipfile.ZipFile(path) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise UsageError(f"{origin} is a workbook. Save the sheet as CSV (UTF-8).")
        for member in archive.infolist():
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in PurePath(member.filename).parts)
            if member.is_dir() or is_hidden:
                continue
            # Python decompresses the other methods with unbounded memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UsageError(f"{origin} is compressed by another method than deflate. Extract it first.")
            with archive.open(member) as member_stream:
                yield f"{origin}/{member.filename}", member_stream


def _build_encoding_error(origin: str, blocks: Iterable[LineBlock]) -> UsageError:
    """Return an error that names the first row of `blocks` with invalid UTF-8."""
    for block in blocks:
        try:
            block.content.decode()
        except UnicodeDecodeError as error:
            row = block.first_row + block.content.count(b"\n", 0, error.start)
            origin += f", row {row}"
            break
    return UsageError(f"{origin}: this is not UTF-8 text. Save the file as UTF-8.")
