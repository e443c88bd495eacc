"""Temporary files for decompressed or converted input, under a quota, so that a small input cannot fill the disk."""

import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from ...errors import UsageError, translate_disk_full

_MIN_QUOTA_BYTES = 256 << 20
_MAX_EXPANSION_RATIO = 500


def translate_temp_write_errors() -> AbstractContextManager[None]:
    """Return a context manager that turns a full temporary directory into a `UsageError`."""
    return translate_disk_full(f"the temporary directory {tempfile.gettempdir()}", " TMPDIR names another.")


class TempStorage:
    """Writes the temporary files of one stage (decompression or conversion) of one input file."""

    def __init__(self, directory: Path, origin: str, has_quota: bool = True) -> None:
        """Write to `directory`. `origin` names the input file in error messages."""
        self._directory, self._origin, self._has_quota = directory, origin, has_quota
        self._source_bytes = self._written_bytes = 0

    def add_quota(self, source: Path) -> None:
        """Raise the quota by `_MAX_EXPANSION_RATIO` times the size of the file `source`."""
        self._source_bytes += source.stat().st_size

    def check_quota(self, byte_count: int) -> None:
        """Raise `UsageError` if `byte_count` more bytes would exceed the quota."""
        quota_bytes = max(_MIN_QUOTA_BYTES, self._source_bytes * _MAX_EXPANSION_RATIO)
        if self._has_quota and self._written_bytes + byte_count > quota_bytes:
            raise UsageError(f"{self._origin} unpacks to more than the limit of {_MAX_EXPANSION_RATIO} times its size.")

    def consume_quota(self, byte_count: int) -> None:
        """Count `byte_count` written bytes against the quota, or raise `UsageError`."""
        self.check_quota(byte_count)
        self._written_bytes += byte_count

    def write_file(self, chunks: Iterable[bytes | memoryview]) -> Path:
        """Write `chunks` to a new temporary file, and return its path."""
        with translate_temp_write_errors(), tempfile.NamedTemporaryFile(dir=self._directory, delete=False) as target:
            for chunk in chunks:
                self.consume_quota(len(chunk))
                target.write(chunk)
        return Path(target.name)
