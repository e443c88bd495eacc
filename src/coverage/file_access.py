"""Opens user-specified files, and refuses to open a ledger's files.

Closing any descriptor of a file releases all POSIX locks that the process holds on it, including SQLite's. Another
process then assumes that it is the last connection, and deletes the write-ahead log with its commits.
"""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_SQLITE_SIGNATURES = (
    b"SQLite format 3\0",
    b"\x37\x7f\x06\x82",  # write-ahead log, with either byte order of checksum
    b"\x37\x7f\x06\x83",
    b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7",  # rollback journal
    (3007000).to_bytes(4, sys.byteorder),  # shared-memory index
)


def is_ledger_file(path: Path) -> bool:
    """Return whether `path` is a SQLite database, or a sidecar or lock file of one, also through a link."""
    target = Path(os.path.realpath(path))
    return any(_is_database(database) for database in (*_list_candidate_databases(target), target))


def check_not_ledger(path: Path) -> None:
    """Raise `PermissionError` if `path` is a ledger's file. Call it before a library opens `path`."""
    if is_ledger_file(path):
        raise PermissionError(errno.EACCES, "It is a file of a ledger or of another SQLite database", str(path))


def open_file(path: Path, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    """Open the user-supplied `path` in the binary `mode`, and return the stream.

    Raises `PermissionError` if `path` is a file of a ledger or another SQLite database, and `OSError` if opening fails.
    """
    check_not_ledger(path)
    return path.open(mode)


def read_file(path: Path) -> bytes:
    """Return the content of a file that a user has named. Raises `OSError`, also for a ledger's file."""
    with open_file(path) as stream:
        return stream.read()


def _list_candidate_databases(file: Path) -> list[Path]:
    """Return the paths of the databases whose sidecar or lock file `file` could be, judging by its name."""
    if not file.name.endswith((*_SIDECAR_SUFFIXES, ".lock")):
        return []
    return [file.parent / file.name[:index] for index, character in enumerate(file.name) if character == "-"]


def _is_database(file: Path) -> bool:
    """Return whether `file` is a SQLite database, or a hard link to one or to its sidecar file.

    It never opens a file that SQLite has open in this process, because closing it would release SQLite's locks.
    """
    try:
        if not file.is_file():
            return False
        if Path(f"{file}-shm").exists():  # a connection is open
            return True
        status = file.stat()
        if status.st_nlink > 1 and (descriptor := _find_descriptor(status)) is not None:
            is_sidecar = os.path.realpath(f"/dev/fd/{descriptor}").endswith("-wal")  # it may be empty
            return is_sidecar or os.pread(descriptor, 16, 0).startswith(_SQLITE_SIGNATURES)
        with file.open("rb") as stream:  # no connection of this process has it open
            return stream.read(16).startswith(_SQLITE_SIGNATURES)
    except OSError:
        return False  # the caller's own open reports the cause


def _find_descriptor(file_status: os.stat_result) -> int | None:
    """Return an open file descriptor of this process for the file whose `stat` result is `file_status`, or None."""
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):  # closed since it was listed
            if os.path.samestat(os.fstat(int(entry.name)), file_status):
                return int(entry.name)
    return None
