"""Translates SQLite's errors for the user. SQLite reports a full disk as "disk I/O error", and names no file."""

import os
import resource
import shutil
import sqlite3
from pathlib import Path

from ...errors import CoverageError, UsageError
from .base import LedgerError, UnavailableError

_MIN_FREE_BYTES = 1 << 20
_TRANSIENT_CODES = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")  # with their extended codes


def translate_sqlite_error(error: sqlite3.Error, path: Path, is_opening: bool = False) -> CoverageError:
    """Returns `UnavailableError` if a retry may succeed, `UsageError` for an unusable `path`, else `LedgerError`.

    `is_opening` is whether `error` occurred while the file was being opened.
    """
    code, directory = getattr(error, "sqlite_errorname", ""), path.resolve().parent
    if code.startswith(_TRANSIENT_CODES):
        return UnavailableError(f"The ledger {path} is unavailable: {error}.", code)
    if not directory.is_dir():
        return UsageError(f"Cannot open the ledger {path}: there is no directory {directory}.")
    if code.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")):
        for required_path in (directory, *(Path(f"{path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm"))):
            if required_path.exists() and not os.access(required_path, os.W_OK):
                hint = " SQLite keeps two files there, even to read." if required_path == directory else ""
                return UsageError(f"Cannot write to the ledger {path}: {required_path} is read-only.{hint}")
    if code.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")) and (
        cause := _describe_space_shortage(code, directory)
    ):
        return LedgerError(f"Cannot write to the ledger {path}: {cause}. What was committed stands.", code)
    if is_opening:
        return UsageError(f"Cannot open the ledger {path}: {error}.")
    return LedgerError(f"The ledger {path} failed: {error}.", code or None)


def _describe_space_shortage(code: str, directory: Path) -> str | None:
    """Returns the disk or file size limit that caused the SQLite result `code`, or None if none is evident."""
    if code == "SQLITE_FULL" or shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
        return "its disk is full"
    max_file_bytes, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if code.startswith("SQLITE_IOERR") and max_file_bytes != resource.RLIM_INFINITY:
        return f"a file may have only {max_file_bytes:,} bytes (ulimit -f)"
    return None
