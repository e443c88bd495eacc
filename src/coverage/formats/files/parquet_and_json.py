"""Converts Parquet, JSON arrays and multi-line JSON objects to JSON Lines with DuckDB."""

import codecs
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import duckdb

from ...errors import DISK_FULL_ERRNOS, UsageError
from ...runtime import get_cpu_count
from ..sql_expressions import connect_duckdb, quote_literal
from .temp_storage import TempStorage, translate_temp_write_errors

_MAX_ELEMENT_BYTES = 64 << 20
_THREAD_COUNT = min(4, get_cpu_count())  # each thread buffers several times _MAX_ELEMENT_BYTES
_TAIL_BYTES = 1 << 16
_COPY_CHUNK_BYTES = 1 << 24
_QUOTA_POLL_INTERVAL_SECONDS = 0.05
_COPY_OPTIONS = "FORMAT csv, HEADER false, QUOTE '', ESCAPE '', DELIMITER e'\\x01', USE_TMP_FILE false"
_MESSAGE_BY_DUCKDB_ERROR = {
    "maximum_object_size": f"An element is larger than the limit of {_MAX_ELEMENT_BYTES >> 20} MiB.",
    "input length is 0": "A comma has no value after it.",
    "Out of Memory": "Its rows take more than the limit of 1 GiB at a time.",
}


def rewrite_parquet(path: Path, origin: str, storage: TempStorage) -> Path:
    """Return a temporary JSON Lines file with the rows of `path`. `origin` names it in error messages."""
    return _rewrite_with_query(path, origin, storage, "Parquet", "SELECT to_json(row) FROM read_parquet({}) AS row")


def rewrite_json(path: Path, origin: str, storage: TempStorage, is_array: bool) -> Path:
    """Return a temporary JSON Lines file with the objects of `path`: one array, or concatenated objects."""
    if is_array and not _read_tail(path).endswith(b"]"):  # DuckDB accepts an array truncated between elements
        raise UsageError(f'{origin} cannot be read as JSON. It is cut short: no "]" ends its array.')
    layout = "array" if is_array else "unstructured"
    table_function = f"read_json_objects({{}}, format = '{layout}', maximum_object_size = {_MAX_ELEMENT_BYTES})"
    return _rewrite_with_query(
        path, origin, storage, "JSON", f"SELECT translate(json, e'\\r\\n', '  ') FROM {table_function}"
    )


def _read_tail(path: Path) -> bytes:
    """Return the last bytes of `path`, without trailing whitespace."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return stream.read().rstrip()


def _rewrite_with_query(path: Path, origin: str, storage: TempStorage, format_name: str, query: str) -> Path:
    """Return a temporary file with a line for each row of `query`, in which `{}` is the source file."""
    source, target = _create_readable_source(path, storage), storage.write_file(())
    select_sql = query.format(quote_literal(str(source)))
    copy_sql = f"COPY ({select_sql}) TO {quote_literal(str(target))} ({_COPY_OPTIONS})"
    try:
        with translate_temp_write_errors():
            try:
                _execute_within_quota(copy_sql, target, storage, _THREAD_COUNT)
            except (
                duckdb.OutOfMemoryException
            ):  # each of several threads buffers a whole row group; a single one streams
                _execute_within_quota(copy_sql, target, storage, 1)
    except duckdb.Error as error:
        duckdb_message = str(error).splitlines()[0].replace(str(source), origin).strip()
        cause = next(
            (cause for substring, cause in _MESSAGE_BY_DUCKDB_ERROR.items() if substring in duckdb_message),
            duckdb_message,
        )
        raise UsageError(f"{origin} cannot be read as {format_name}. {cause}") from None
    finally:
        source.unlink()
    storage.consume_quota(target.stat().st_size)
    return target


def _create_readable_source(path: Path, storage: TempStorage) -> Path:
    """Return a temporary path from which DuckDB can read the content of `path`. Its name has no glob characters.

    It is a symbolic link, or a copy without the byte-order mark if `path` starts with one.
    """
    with path.open("rb") as stream:
        if stream.read(3) == codecs.BOM_UTF8:
            return storage.write_file(iter(partial(stream.read, _COPY_CHUNK_BYTES), b""))
    link = storage.write_file(())
    link.unlink()
    link.symlink_to(path.resolve())
    return link


def _execute_within_quota(copy_sql: str, target: Path, storage: TempStorage, thread_count: int) -> None:
    """Execute `copy_sql`, and interrupt it if the file `target` exceeds the quota of `storage`."""
    with connect_duckdb(thread_count, allow_file_access=True) as connection, ThreadPoolExecutor(1) as executor:
        connection.execute("SET memory_limit = '1GiB'; SET temp_directory = ''").fetchall()
        copy_future = executor.submit(lambda: connection.execute(copy_sql).fetchall())
        try:
            while wait([copy_future], timeout=_QUOTA_POLL_INTERVAL_SECONDS).not_done:
                storage.check_quota(target.stat().st_size if target.exists() else 0)
        finally:
            connection.interrupt()
    if isinstance(error := copy_future.exception(), duckdb.IOException):
        for code in DISK_FULL_ERRNOS:
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code))
    copy_future.result()
