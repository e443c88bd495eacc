"""Opens the destination of `--output`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import UsageError, translate_disk_full
from ..file_access import open_file


@contextmanager
def open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Yield a binary stream to `path`, or to standard output if it is None.

    After an exception the file is removed, since a partial file could be mistaken for a complete one.
    """
    if path is None:
        with translate_disk_full("standard output"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    try:
        stream = open_file(path, "wb")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        with translate_disk_full(path), stream:
            yield stream
    except BaseException:
        if path.is_file() and not path.is_symlink():
            path.unlink()
        raise
