"""A history's mutable state at its migration. `verify` recomputes the later links from there.

This release does not implement the rules version that wrote the earlier links, so it cannot recompute that state.
"""

import hashlib
from collections.abc import Iterator

import polars as pl

from .db.base import Database
from .frame_codec import decode_frames, encode_frame
from .hash_chain import build_link_content, get_last_link
from .history import History
from .raw_table_reader import RawTableReader

_STATE_TABLES = (
    *("histories", "open_tallies", "scope_counts", "finding_totals", "flows", "stale_flows"),
    *("memories", "cohorts", "cohort_members", "assessed_windows"),
)


def record_baseline(database: Database, history: History) -> None:
    """Stores a snapshot of the mutable tables of `history` in `baselines`. Must be called in a transaction.

    Also appends a migration link, which contains the snapshot's digest, to the hash chain.
    """
    parts = [
        (table, encode_frame(rows))
        for table in _STATE_TABLES
        for rows in RawTableReader(database, table, history.history).iter_frames("true", (), "history")
    ]
    for number, (table, content) in enumerate(parts):
        row = (history.history, number, history.clock, table, content)
        database.execute("INSERT INTO baselines VALUES (?, ?, ?, ?, ?)", row)
    link_content = build_link_content(history, baseline=compute_baseline_digest(database, history))
    link = get_last_link(database, history).build_next_link(history.clock, history.clock, link_content)
    database.insert_rows("links", link.to_frame().with_columns(history=history.history))


def compute_baseline_digest(database: Database, history: History) -> str | None:
    """Returns the SHA-256 of the stored baseline, or None if the history has none."""
    hasher, is_present = hashlib.sha256(), False
    for number, clock, table, content in _read_baseline_parts(database, history):
        hasher.update(f"{number}:{clock}:{table}:{len(content)}:".encode())
        hasher.update(content)
        is_present = True
    return hasher.hexdigest() if is_present else None


def read_baseline(database: Database, history: History) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yields the stored baseline of `history` as (table name, batch of rows), starting with the table `histories`.

    The rows omit the column `history`.
    """
    return ((table, decode_frames(content)) for _, _, table, content in _read_baseline_parts(database, history))


def _read_baseline_parts(database: Database, history: History) -> Iterator[tuple[int, int, str, bytes]]:
    """Yields the history's rows of `baselines` in order, as (part number, clock, table name, chunk)."""
    # The cast is for SQLite, in which an edited row may hold a value of any type.
    content = f"CAST(content AS {database.dialect.blob})"
    sql = f'SELECT part, clock, "table", {content} FROM baselines WHERE history = ? ORDER BY part'
    return (row for batch in database.iter_batches(sql, (history.history,), size=1) for row in batch)
