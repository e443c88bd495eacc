"""Finds the rows on which an operation over a whole batch raises, so that only those are refused."""

from collections.abc import Callable

import polars as pl

LIBRARY_ERRORS = (Exception, pl.exceptions.PanicException)
"""A Rust panic is not a subclass of `Exception`."""


def find_failing_rows(row_count: int, run_slice: Callable[[int, int], object]) -> dict[int, str]:
    """Return the error message of each row on which `run_slice(offset, length)` raises when given that row alone.

    The slice doubles after two successes and halves after a failure, so a few failing rows cost a logarithmic number
    of calls each, and a run of them costs one call each. A `MemoryError` is raised, and not attributed to a row.
    """
    errors: dict[int, str] = {}
    offset, length, has_succeeded = 0, (row_count + 1) // 2, False
    while offset < row_count:
        length = min(length, row_count - offset)
        try:
            run_slice(offset, length)
        except MemoryError:
            raise
        except LIBRARY_ERRORS as error:
            if length == 1:
                first_line = str(error).partition("\n")[0]
                errors[offset] = f"{type(error).__name__}: {first_line[:200]}".replace("\0", " ")
                offset += 1
            length, has_succeeded = (length + 1) // 2, False
        else:
            offset += length
            length, has_succeeded = length * 2 if has_succeeded else length, True
    return errors


def run_with_row_isolation(lines: pl.DataFrame, operation: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.DataFrame:
    """Return `operation(lines)`. If it raises, find the failing rows and retry with those marked `unreadable`.

    In the retry, a failing row has a null `text`, and its original text in `withheld_text`. An error that persists in
    the retry is not caused by a record, and is raised.
    """
    try:
        return operation(lines)
    except MemoryError:
        raise
    except LIBRARY_ERRORS:
        if lines.is_empty():
            raise
    operation(_withhold_rows(lines.head(1), {0: ""}))  # do not search a batch if the operation fails on anything
    errors = find_failing_rows(lines.height, lambda offset, length: operation(lines.slice(offset, length)))
    return operation(_withhold_rows(lines, errors))


def _withhold_rows(lines: pl.DataFrame, errors: dict[int, str]) -> pl.DataFrame:
    """Return `lines`, with the content of the rows in `errors` (message by row index) nulled and `unreadable` set."""
    reasons = {row: f"it cannot be decoded ({error})" for row, error in errors.items()}
    reason = pl.row_index().replace_strict(reasons, default=None, return_dtype=pl.String)
    content_columns = [name for name in ("text", "canonical", "attributes") if name in lines]
    return lines.with_columns(
        pl.when(reason.is_null()).then(pl.col(content_columns)),
        withheld_text=pl.when(reason.is_not_null()).then("text"),
        unreadable=pl.coalesce("unreadable", reason) if "unreadable" in lines else reason,
    )
