"""Reads a history's rows exactly as they are stored, whatever columns a table has."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from .db.base import ROWS_PER_BATCH, Database, quote_identifiers, transpose_rows

_TYPES_BY_SQL_TYPE: dict[str, tuple[type[Any], pl.DataType]] = {
    "TEXT": (str, pl.String()),
    "BOOLEAN": (bool, pl.Boolean()),
    **dict.fromkeys(("INTEGER", "BIGINT"), (int, pl.Int64())),
    **dict.fromkeys(("BLOB", "BYTEA"), (bytes, pl.Binary())),
    **dict.fromkeys(("REAL", "DOUBLE PRECISION"), (float, pl.Float64())),
}
_WRONG_TYPE_SENTINELS = {str: "\x00", int: -(2**62), bytes: b"\x00", float: float("-inf")}
_BLOB_TABLES = ("steps", "entries", "populations", "cohort_members")
_BLOB_ROWS_PER_BATCH = 8


class RawTableReader:
    """Reads one history's rows of `table`, without the column `history` and with booleans as integers."""

    def __init__(self, database: Database, table: str, history: int) -> None:
        self._database, self._table, self._history = database, table, history
        sql_types = database.get_column_types(table)
        self._types = {name: _TYPES_BY_SQL_TYPE[sql_type] for name, sql_type in sql_types.items() if name != "history"}

    def iter_frames(self, condition: str, parameters: Sequence[Any], order_column: str) -> Iterator[pl.DataFrame]:
        """Yields the rows that match the SQL `condition` as frames, sorted by `order_column`.

        No other query may run on the connection until the iterator is exhausted.
        """
        sql = f'{self._build_select(condition)} ORDER BY "{order_column}"'
        batch_size = _BLOB_ROWS_PER_BATCH if self._table in _BLOB_TABLES else ROWS_PER_BATCH
        return map(self._build_frame, self._database.iter_batches(sql, (self._history, *parameters), batch_size))

    def fetch_frame(self, condition: str = "true", parameters: Sequence[Any] = ()) -> pl.DataFrame:
        """Returns all rows that match the SQL `condition`."""
        return self._build_frame(self._database.fetch_all(self._build_select(condition), (self._history, *parameters)))

    def _build_select(self, condition: str) -> str:
        """Returns a SELECT of the rows that match `condition`. Its first placeholder takes the history id."""
        return f"SELECT {quote_identifiers(self._types)} FROM {self._table} WHERE history = ? AND {condition}"

    def _build_frame(self, rows: list[Any]) -> pl.DataFrame:
        """Converts the database `rows` to a frame with the table's column types, casting booleans to integers."""
        columns = zip(self._types.items(), transpose_rows(rows, len(self._types)), strict=True)
        frame = pl.DataFrame([_build_column(name, values, *types) for (name, types), values in columns])
        return frame.cast({pl.Boolean: pl.Int64})


def _build_column(name: str, values: Sequence[Any], python_type: type[Any], dtype: pl.DataType) -> pl.Series:
    """Returns `values` as a series of `dtype`, replacing each non-null value not of `python_type` with a sentinel.

    SQLite accepts any type in any column. Coercing such a value could hide a manual edit from `verify`.
    """
    if not set(map(type, values)) <= {python_type, type(None)}:
        values = [
            value if value is None or type(value) is python_type else _WRONG_TYPE_SENTINELS[python_type]
            for value in values
        ]
    return pl.Series(name, values, dtype)
