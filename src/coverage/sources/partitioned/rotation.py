"""Finds the file that a cursor points into and the files that were written after it, and names what is unproven."""

import os
import re
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from stat import S_ISREG

from ...file_access import is_ledger_file
from .log_reader import DECOMPRESSORS, LogReader

MAX_PREDECESSORS = 16
_HEAD_BYTES = 4096
_INDEX = r"\d{1,5}"
_DATE = r"\d[\d._:TZ-]{5,}"


@dataclass(frozen=True)
class FileCursor:
    """A position in one file, with what identifies that file. The field names are stored; None means unknown."""

    bytes: int = 0
    head: str | None = None
    """Digest of the first line."""
    checksum: str | None = None
    """Digest of the first `bytes` bytes."""
    fingerprint: str | None = None
    identity: list[int] | None = None
    modified_ns: int | None = None
    """No later file has an earlier modification time."""
    predecessors: list[str] = field(default_factory=list)
    """Fingerprints of the most recent earlier files."""
    is_compressed: bool = False
    is_copy: bool = False
    """The file was rotated by copying and truncating."""


@dataclass(frozen=True)
class SuccessorFile:
    """An open file that was written after the cursor's file, and the description of a possible gap before it."""

    reader: LogReader
    gap: str | None
    """Why records may be lost between the previous file and this one."""


@dataclass(frozen=True)
class ReadPlan:
    """The open files to read in order: the cursor's file (`anchor`), then its `successors`.

    `is_copy` is True if the log is rotated by copying and truncating.
    """

    anchor: LogReader | None
    """The file that the cursor points into, at the cursor's position."""
    successors: list[SuccessorFile]
    is_copy: bool


@dataclass(frozen=True, eq=False)
class SiblingFile:
    """A file in the followed file's directory that may be a rotation of it."""

    path: Path
    status: os.stat_result
    scheme: str
    """Its name without digits and without the suffix of a compression."""
    numbers: tuple[int, ...]
    is_dated: bool
    is_rotation: bool
    """Its name alone says so. `app-2.jsonl` may as well be another log."""

    @property
    def is_numbered(self) -> bool:
        """Whether the file name has exactly one number, which is a rotation index and not a date."""
        return len(self.numbers) == 1 and not self.is_dated

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the first 64 KiB of the file's decompressed content."""
        with closing(LogReader(self.path)) as reader:
            return reader.read_fingerprint()

    def is_newer_than(self, cursor: FileCursor) -> bool:
        """Return whether this file is no older than the file of `cursor`, and is not one of its predecessors."""
        return self.status.st_mtime_ns >= (cursor.modified_ns or 0) and self.fingerprint not in cursor.predecessors


def list_siblings(path: Path) -> list[SiblingFile]:
    """Return the files whose names begin with the stem of `path`, or of its target if it is a symlink."""
    siblings: dict[Path, SiblingFile] = {}
    target = Path(os.path.realpath(path))
    for base in dict.fromkeys([Path(os.path.realpath(path.parent)) / path.name, target]):
        # In sorted order, a file comes before the compressed copy that is being made of it.
        for name in sorted(entry.name for entry in base.parent.iterdir() if entry.name.startswith(base.stem)):
            file = base.with_name(name)
            uncompressed = file.with_suffix("") if file.suffix in DECOMPRESSORS else file
            with suppress(FileNotFoundError):
                status = file.stat()
                if file not in (base, target) and S_ISREG(status.st_mode) and not is_ledger_file(file):
                    siblings.setdefault(uncompressed, _parse_sibling_name(base, uncompressed.name, file, status))
    return list(siblings.values())


def _parse_sibling_name(base: Path, uncompressed_name: str, file: Path, status: os.stat_result) -> SiblingFile:
    """Return a `SiblingFile` for `file`, parsing `uncompressed_name` as a dated or numbered rotation of `base`."""
    stem, suffix = re.escape(base.stem), re.escape(base.suffix)
    is_dated = re.fullmatch(rf"{stem}(?:{suffix}[._-]{_DATE}|[._-]{_DATE}{suffix})", uncompressed_name)
    is_numbered = re.fullmatch(rf"{stem}(?:{suffix}[._-]{_INDEX}|\.{_INDEX}{suffix})", uncompressed_name)
    ending = uncompressed_name.removeprefix(base.stem).replace(base.suffix, "", 1)
    numbers = tuple(map(int, re.findall(r"[0-9]+", ending)))
    return SiblingFile(
        file, status, re.sub(r"\d+", "#", uncompressed_name), numbers, bool(is_dated), bool(is_dated or is_numbered)
    )


def sort_oldest_first(files: list[SiblingFile]) -> list[SiblingFile]:
    """Return `files` oldest first: by the date or index in their names if they share a scheme, else by mtime.

    Names take precedence because compressing a file may change its modification time.
    """
    by_name = sorted(files, key=lambda file: file.numbers)
    if len({file.scheme for file in files}) == 1:
        if all(file.is_dated and file.numbers[0] >= 1000 for file in files):  # the year comes first
            return by_name
        if all(file.is_numbered for file in files):
            return by_name if _are_numbers_chronological(by_name) else by_name[::-1]
    return sorted(files, key=lambda file: file.status.st_mtime_ns)


def _are_numbers_chronological(by_number: list[SiblingFile]) -> bool:
    """Return whether higher rotation numbers are newer files in `by_number`, which is sorted by number."""
    is_compressed = [file.path.suffix in DECOMPRESSORS for file in by_number]
    if is_compressed[-1] and not is_compressed[0]:
        return False
    return all(lower.status.st_mtime_ns < higher.status.st_mtime_ns for lower, higher in pairwise(by_number))


def list_recent_fingerprints(rotations: list[SiblingFile]) -> list[str]:
    """Return the fingerprints of the latest of `rotations` that are readable, oldest first."""
    latest = sort_oldest_first(rotations)[-MAX_PREDECESSORS:]
    return [file.fingerprint for file in latest if os.access(file.path, os.R_OK)]


def plan_reading(path: Path, cursor: FileCursor, current: LogReader | None, was_watched: bool) -> ReadPlan:
    """Return the open files that continue from `cursor`, in order. The last is `path`, if that exists.

    `current` is the cursor's file, if it is still open and intact. `was_watched` says that it had the name `path` a
    moment ago, so that there was time for only one rotation. Raises `OSError` if a necessary file is unreadable.
    """
    while True:
        inodes, planner = _list_inodes(path), _ReadPlanner(path, cursor, current, was_watched)
        kept: list[LogReader | None] = []
        try:
            plan = planner.build_plan()
            if _list_inodes(path) == inodes:  # else a rotation ran meanwhile
                kept = [plan.anchor, *(successor.reader for successor in plan.successors)]
                return plan
        except FileNotFoundError:
            if _list_inodes(path) == inodes:
                raise
        finally:
            for reader in planner.opened_readers:
                if reader not in kept:
                    reader.close()


def _list_inodes(path: Path) -> list[tuple[Path, int]]:
    """Return (path, inode number) of `path` and of its numbered or dated siblings, to detect a concurrent rotation."""
    inodes = [(file.path, file.status.st_ino) for file in list_siblings(path) if file.numbers]
    with suppress(FileNotFoundError):
        inodes.append((path, path.stat().st_ino))
    return inodes


class _ReadPlanner:
    """Builds a `ReadPlan` from one directory listing: finds the cursor's file, the later files and any gaps."""

    def __init__(self, path: Path, cursor: FileCursor, current: LogReader | None, was_watched: bool) -> None:
        self._path, self._cursor, self._current, self._was_watched = path, cursor, current, was_watched
        self._siblings = list_siblings(path)
        self.opened_readers: list[LogReader] = []

    def build_plan(self) -> ReadPlan:
        """Open the cursor's file and all later files, and return them with the possible gap before each."""
        cursor = self._cursor
        live = self._open_reader(self._path) if self._path.exists() else None
        anchor_file, anchor = self._find_anchor(live)
        if anchor and not anchor_file:
            return ReadPlan(anchor, [], is_copy=False)
        is_copy = cursor.is_copy or bool(live and live.identity == cursor.identity)
        if not anchor_file and not live:  # it may come back, with the cursor's file
            return ReadPlan(None, [], is_copy)
        files = self._list_later_files(anchor_file)
        gaps = self._find_gaps(anchor_file, files, is_copy)
        readers = [*(self._open_reader(file.path) for file in files), *([live] if live else [])]
        return ReadPlan(anchor, list(map(SuccessorFile, readers, gaps)), is_copy)

    def _open_reader(self, path: Path) -> LogReader:
        """Open `path`, and add the reader to `opened_readers` so that the caller can close it."""
        self.opened_readers.append(LogReader(path))
        return self.opened_readers[-1]

    def _open_at_cursor(self, path: Path) -> LogReader | None:
        """Return a reader at the cursor's position, if the file begins with what the cursor has read."""
        cursor = self._cursor
        if self._current and os.path.samestat(path.stat(), self._current.opening_status):
            return self._current
        reader = self._open_reader(path)
        head_size = min(cursor.bytes, _HEAD_BYTES)
        has_same_head = reader.skip_bytes(head_size) and (not cursor.head or reader.get_head() in (None, cursor.head))
        if has_same_head and reader.skip_bytes(cursor.bytes - head_size) and not reader.damage:
            is_match = reader.hasher.hexdigest() == cursor.checksum if cursor.checksum else reader.is_at_line_boundary()
            if is_match:
                return reader
        reader.close()
        return None

    def _matches_cursor_identity(self, reader: LogReader) -> bool:
        """Return whether the file of `reader` has the inode, generation and compression flag stored in the cursor."""
        return reader.identity == self._cursor.identity and (reader.is_compressed == self._cursor.is_compressed)

    def _find_anchor(self, live_reader: LogReader | None) -> tuple[SiblingFile | None, LogReader | None]:
        """Find the file that the cursor points into, and return it with a reader at the cursor's position.

        Return (None, reader) if it is the file at the followed path, and (None, None) if it cannot be identified.
        """
        live_match = self._open_at_cursor(self._path) if live_reader else None
        matches = self._match_siblings()
        if live_match and self._matches_cursor_identity(live_match):
            # A copy that the file still begins with is a backup, or its truncation is yet to come.
            matches = {file: reader for file, reader in matches.items() if not self._is_backup_copy(file)}
        if not matches:
            is_certain = live_match and (
                self._matches_cursor_identity(live_match) or not live_match.has_at_most_one_line()
            )
            return None, live_match if is_certain or not self._cursor.checksum else None
        file = sort_oldest_first(list(matches))[0]
        is_unique = self._cursor.bytes > 0 and len(matches) == 1 and not live_match
        if is_unique or self._matches_cursor_identity(matches[file]) or self._follows_predecessor(file):
            return file, matches[file]
        return None, None

    def _match_siblings(self) -> dict[SiblingFile, LogReader]:
        """Return a reader at the cursor's position for each sibling file that begins with the bytes already read."""
        cursor = self._cursor
        matches: dict[SiblingFile, LogReader] = {}
        for file in sorted(self._siblings, key=lambda sibling: not sibling.is_rotation):
            has_inode = bool(cursor.identity and cursor.identity[0] == file.status.st_ino)
            if not file.is_rotation:
                is_candidate = has_inode or (cursor.bytes > 0 and not matches)
                if not is_candidate or not os.access(file.path, os.R_OK):
                    continue
            is_newer = file.is_newer_than(cursor)
            reader = self._open_at_cursor(file.path) if has_inode or is_newer else None
            if reader and (is_newer or self._matches_cursor_identity(reader)):
                matches[file] = reader
        return matches

    def _is_backup_copy(self, file: SiblingFile) -> bool:
        """Return whether `file` is a backup copy of the followed file: either it is not named like a rotation, or it
        has more than one line and the followed file begins with its whole content.
        """
        if not file.is_rotation:
            return True
        copy, live = self._open_reader(file.path), self._open_reader(self._path)
        copy.skip_bytes(sys.maxsize)
        return (
            not copy.has_at_most_one_line()
            and live.skip_bytes(copy.position)
            and live.hasher.digest() == copy.hasher.digest()
        )

    def _follows_predecessor(self, file: SiblingFile) -> bool:
        """Return whether the rotated file just before `file` has the fingerprint of the cursor's last predecessor."""
        ordered = sort_oldest_first([other for other in self._siblings if other.scheme == file.scheme])
        index = ordered.index(file)
        if not index or [ordered[index - 1].fingerprint] != self._cursor.predecessors[-1:]:
            return False
        predecessor = self._open_reader(ordered[index - 1].path)
        predecessor.read_fingerprint()
        if predecessor.has_at_most_one_line() and predecessor.get_head() in (None, self._read_head(file)):
            return False  # any file without records has the same content
        return not file.is_numbered or abs(ordered[index - 1].numbers[0] - file.numbers[0]) == 1

    def _read_head(self, file: SiblingFile) -> str | None:
        """Return a digest of the first line of `file`, or None if that line is incomplete."""
        reader = self._open_reader(file.path)
        reader.skip_bytes(_HEAD_BYTES)
        return reader.get_head()

    def _list_later_files(self, anchor: SiblingFile | None) -> list[SiblingFile]:
        """Return the rotations that were written after the cursor's file, in order."""
        cursor = self._cursor
        if cursor.modified_ns is None:
            if anchor is None:
                return []
            cursor = replace(cursor, modified_ns=anchor.status.st_mtime_ns + 1)
        same_scheme = [file for file in self._siblings if anchor and anchor.numbers and file.scheme == anchor.scheme]
        others = [file for file in self._siblings if file.is_rotation and file not in same_scheme]
        # With the cursor's own fingerprint, it is a copy that ends before the cursor's position.
        others = [file for file in others if file.is_newer_than(cursor) and file.fingerprint != cursor.fingerprint]
        later = []
        if anchor and anchor.is_numbered:
            by_number = sorted(same_scheme, key=lambda file: file.numbers)
            index = by_number.index(anchor)
            lower, higher = by_number[:index][::-1], by_number[index + 1 :]
            if higher and higher[0].is_newer_than(cursor) and _are_numbers_chronological([anchor, higher[0]]):
                later = higher
            elif any(file.is_newer_than(cursor) for file in lower) or not _are_numbers_chronological(by_number):
                later = lower
        elif anchor and same_scheme:
            ordered = sort_oldest_first(same_scheme)
            later = ordered[ordered.index(anchor) + 1 :]
        return [*later, *sort_oldest_first(others)]

    def _find_gaps(self, cursor_file: SiblingFile | None, files: list[SiblingFile], is_copy: bool) -> list[str | None]:
        """Return a message, or None, for each of the rotated `files` and then for the live file.

        A message says why records may be lost between that file and its predecessor. `cursor_file` precedes `files`: it
        is the file that the cursor refers to, or None if that was not found. If `is_copy` (rotation by copy and
        truncate), every file gets a message.
        """
        gaps = [self._describe_gap(earlier, later) for earlier, later in pairwise([cursor_file, *files, None])]
        if is_copy:
            race = (
                f"{self._path} was copied and truncated, so lines that were written between the two are in neither "
                "file. Rotate it by renaming."
            )
            gaps = [gap or race for gap in gaps]
        return gaps

    def _describe_gap(self, earlier: SiblingFile | None, later: SiblingFile | None) -> str | None:
        """Return a message if records may be lost between the consecutive files `earlier` and `later`, else None.

        `earlier` is None if the cursor's file was not found; `later` is None for the file at the followed path.
        """
        if earlier is None:
            if self._current and self._was_watched and self._current.get_status().st_nlink and not later:
                return None  # moved to another directory, and read to its end
            return f"{self._path} was replaced or truncated, and the rest of the earlier file was not found."
        is_missing = False
        if later and later.scheme != earlier.scheme:
            is_missing = True
        elif later and earlier.is_numbered:
            is_missing = abs(earlier.numbers[0] - later.numbers[0]) != 1
        elif not later and earlier.is_numbered:
            is_missing = not self._is_latest_rotation(earlier)
        elif not later and not earlier.numbers:
            is_missing = not self._was_watched and self._has_newer_sibling(earlier)
        if not is_missing:
            return None
        later_name = later.path.name if later else self._path.name
        return f"A rotation of {self._path} may be missing between {earlier.path.name} and {later_name}."

    def _is_latest_rotation(self, file: SiblingFile) -> bool:
        """Return whether the rotation index of `file` shows that it is the most recently rotated file."""
        by_number = sorted((other for other in self._siblings if other.scheme == file.scheme), key=lambda f: f.numbers)
        if len(by_number) > 1 and file is by_number[-1]:
            return True  # higher numbers are later
        is_first_rotation = self._was_watched and len(by_number) == 1 and not self._cursor.predecessors
        return file.numbers[0] <= 1 or is_first_rotation

    def _has_newer_sibling(self, anchor: SiblingFile) -> bool:
        """Return whether a non-rotation sibling other than `anchor` starts with the followed name and is no older."""
        return any(
            file.path.name.startswith(self._path.name) and file.status.st_mtime_ns >= anchor.status.st_mtime_ns
            for file in self._siblings
            if file is not anchor and not file.is_rotation
        )
