"""The hash chain. A step that appends rows adds one link, whose hash covers those rows and the previous link."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from ..columnar.frames import concat_frames
from .db.base import Database
from .history import History
from .schema import APPEND_ONLY_TABLES
from .table_write import TableWrite

RULES_VERSION = 2
"""Incremented by each release in which the same policy and evidence can give other rows. `FORMAT_VERSION` is
incremented with it, since a migration marks where the earlier rules end."""
_NULL_SENTINEL = -(2**63)
_LINK_COLUMNS = '"number", "after", "until", content, hash'


@dataclass(frozen=True)
class ChainLink:
    """One link of the hash chain. The field names are columns of `links`."""

    number: int
    after: int
    until: int
    """The link covers the ticks in (`after`, `until`]. The link of a pruning or of a migration covers none."""
    content: str
    """JSON text with `balance` (cumulative record counts), `rules_version` and `rows` (count and digest by table)."""
    hash: str

    @property
    def rules_version(self) -> int:
        """The `RULES_VERSION` of the release that wrote this link; 1 if `content` has no `rules_version` key."""
        return int(json.loads(self.content).get("rules_version", 1))

    def build_next_link(self, after: int, until: int, content: str) -> "ChainLink":
        """Returns the successor of this link, which covers the ticks (`after`, `until`] with `content`."""
        number = self.number + 1
        return ChainLink(number, after, until, content, _hash_parts(self.hash, number, after, until, content))

    def to_frame(self) -> pl.DataFrame:
        """Returns this link as a one-row frame for the table `links`, without the column `history`."""
        return pl.DataFrame([asdict(self)])


def _hash_parts(*parts: object) -> str:
    """Returns the hexadecimal SHA-256 of `parts`, one per line."""
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()


def build_genesis_link(history: History) -> ChainLink:
    """Returns link 0, which binds the chain to the history's label, start and rules. It is not stored."""
    return ChainLink(0, history.start, history.start, "", _hash_parts(history.label, history.start, history.rules))


def get_last_link(database: Database, history: History) -> ChainLink:
    """Returns the last stored link of `history`, or its genesis link if it has none."""
    sql = f'SELECT {_LINK_COLUMNS} FROM links WHERE history = ? ORDER BY "number" DESC LIMIT 1'
    return next((ChainLink(*row) for row in database.fetch_all(sql, (history.history,))), build_genesis_link(history))


def list_links_after(database: Database, history: History, number: int, limit: int) -> list[ChainLink]:
    """Returns up to `limit` links that follow the link `number`, in order."""
    sql = f'SELECT {_LINK_COLUMNS} FROM links WHERE history = ? AND "number" > ? ORDER BY "number" LIMIT ?'
    return [ChainLink(*row) for row in database.fetch_all(sql, (history.history, number, limit))]


def find_migration_link(database: Database, history: History) -> ChainLink | None:
    """Returns the hash chain link appended by the latest migration of `history`, or None if it was never migrated.

    An earlier rules version wrote the links that precede it.
    """
    sql = (
        f'SELECT {_LINK_COLUMNS} FROM links WHERE history = ? AND "after" = "until" AND content LIKE ? ORDER BY 1 DESC'
    )
    return next((ChainLink(*row) for row in database.fetch_all(sql, (history.history, '%"baseline":%'))), None)


def compute_table_digests(writes: Iterable[TableWrite]) -> dict[str, list[Any]]:
    """Returns [row count, SHA-256 digest] by table name, for each append-only table to which `writes` add rows."""
    frames_by_table = defaultdict[str, list[pl.DataFrame]](list)
    for write in writes:
        if write.table in APPEND_ONLY_TABLES and write.rows.height:
            frames_by_table[write.table].append(write.rows)
    digests = {}
    for table, frames in frames_by_table.items():
        rows = sort_for_hashing(table, concat_frames(frames))
        digests[table] = [rows.height, *compute_row_digests(rows, [0, rows.height])]
    return digests


def build_link_content(history: History, **parts: Any) -> str:
    """Returns a link's `content`: canonical JSON of the balance of `history`, the rules version and `parts`."""
    content = {"balance": list(history.balance.values()), "rules_version": RULES_VERSION, **parts}
    return json.dumps(content, separators=(",", ":"), sort_keys=True)


def sort_for_hashing(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns `rows` of the append-only `table` in the order in which they are hashed."""
    return rows if rows.is_sorted(APPEND_ONLY_TABLES[table]) else rows.sort(APPEND_ONLY_TABLES[table])


def compute_row_digests(rows: pl.DataFrame, boundaries: Sequence[int]) -> list[str]:
    """Returns the SHA-256 of the rows between each two consecutive `boundaries` (row indices), column by column.

    A digest depends only on the values, so it is the same before a write and after a read from any database.
    A column of nulls hashes like an absent one.
    """
    hashers = [hashlib.sha256() for _ in boundaries[1:]]
    for name in sorted(rows.columns):
        column = rows[name]
        if column.null_count() == len(column):
            continue
        encoded_values, content = _encode_column(column)
        byte_offsets = np.concatenate([[0], encoded_values.clip(0).cumsum()]) if content else None
        for hasher, (start_row, end_row) in zip(hashers, pairwise(boundaries), strict=True):
            if not column.has_nulls() or encoded_values[start_row:end_row].max() > _NULL_SENTINEL:
                hasher.update(f"{name}:{end_row - start_row}:".encode())
                hasher.update(encoded_values[start_row:end_row].data)
                hasher.update(
                    b""
                    if byte_offsets is None
                    else memoryview(content)[byte_offsets[start_row] : byte_offsets[end_row]]
                )
    return [hasher.hexdigest() for hasher in hashers]


def _encode_column(column: pl.Series) -> tuple[np.ndarray[Any, Any], bytes]:
    """Encodes `column` for hashing, and returns (one int64 per value, concatenated bytes of string or binary values).

    The int64 is a string's or blob's byte length, a float's bit pattern, `_NULL_SENTINEL` for null, or else the value.
    """
    content = b""
    if column.dtype == pl.Binary:
        column, content = column.bin.size(), b"".join(column.drop_nulls().to_list())
    elif column.dtype in (pl.String, pl.Categorical):
        texts = column.cast(pl.String)
        column, content = texts.str.len_bytes(), texts.str.join("").cast(pl.Binary).item()
    elif column.dtype.is_float():
        column = column.cast(pl.Float64).reinterpret(dtype=pl.Int64)
    encoded_values = column.cast(pl.Int64)
    if encoded_values.has_nulls():  # for a live step's few rows, the call costs more than the hashing
        encoded_values = encoded_values.fill_null(_NULL_SENTINEL)
    return np.ascontiguousarray(encoded_values.to_numpy(), "<i8"), content
