"""Migrates the keyed state of `sequence` contracts from format 1 to format 2.

Format 1 gave subject `a/b` with no session the key of subject `a` in session `b`. Its key now ends in "/". Its stored
entries and revisions cannot change, so its state records, under `series`, the group key that its scopes keep.
"""

import json

import polars as pl
from polars import col

from ...core.entries import SEPARATOR
from ...timestamps import MIN_TIMESTAMP
from ..db.base import Database
from ..frame_codec import scan_columns
from .steps import JsonObject

_PAGE_KEY_INFIX = 3 * SEPARATOR
_CHUNKS_PER_READ = 200
_WHERE_CONTRACT = "WHERE history = ? AND contract = ?"


def migrate_sequence_state(database: Database) -> None:
    """Rewrites the keys and the state of every `sequence` contract in the ledger."""
    for history, contract in database.fetch_all("SELECT history, contract FROM contracts WHERE kind = 'sequence'"):
        rows = database.fetch_all(f'SELECT "key", state FROM memories {_WHERE_CONTRACT}', (history, contract))
        keys_with_slash = {key for key, _ in rows if _PAGE_KEY_INFIX not in key and "/" in key.split(SEPARATOR)[-1]}
        sessionless_keys = (
            _find_sessionless_keys(database, history, contract, keys_with_slash) if keys_with_slash else set()
        )
        migrated = [_migrate_row(key, state, sessionless_keys) for key, state in rows]
        database.execute(f"DELETE FROM memories {_WHERE_CONTRACT}", (history, contract))
        if migrated:
            frame = pl.DataFrame(migrated, {"key": pl.String, "state": pl.String}, orient="row")
            database.insert_rows("memories", frame.with_columns(history=history, contract=pl.lit(contract)))


def _find_sessionless_keys(database: Database, history: int, contract: str, group_keys: set[str]) -> set[str]:
    """Returns the subset of `group_keys` whose stored entries in `history` and `contract` have no session.

    An entry has a session if its `subject` column is not null. If no entry has one, all `group_keys` are returned.
    """
    from_clause = f"FROM entries {_WHERE_CONTRACT} AND chunk IS NOT NULL"
    steps = [
        step for (step,) in database.fetch_all(f"SELECT DISTINCT step {from_clause} ORDER BY step", (history, contract))
    ]
    keys_with_entries: set[str] = set()
    keys_with_session: set[str] = set()
    for offset in range(0, len(steps), _CHUNKS_PER_READ):
        batch = steps[offset : offset + _CHUNKS_PER_READ]
        sql = f"SELECT chunk {from_clause} AND step BETWEEN ? AND ?"
        chunks = [chunk for (chunk,) in database.fetch_all(sql, (history, contract, batch[0], batch[-1]))]
        names = scan_columns(chunks, {"series": pl.String(), "subject": pl.String()}).unique().collect()
        keys_with_entries.update(names["series"])
        keys_with_session.update(names.filter(col("subject").is_not_null())["series"])
    # A group whose entries were all pruned is assumed to have a session if any other group has one.
    return (group_keys & keys_with_entries) - keys_with_session if keys_with_session else group_keys


def _migrate_row(key: str, state_text: str | None, sessionless_keys: set[str]) -> tuple[str, str | None]:
    """Converts one `memories` row (`key`, JSON `state_text`) to format 2, and returns its new key and state text.

    A "/" is appended to `key` if it is one of `sessionless_keys`, or is the key of a state page of such a group.
    """
    group_key = key.split(_PAGE_KEY_INFIX, 1)[-1]
    new_key = f"{key}/" if group_key in sessionless_keys else key
    if state_text is None:
        return new_key, None
    (state,) = json.loads(state_text)
    for run in state.get("runs", ()):
        _migrate_run(run)
    if reset_candidates := state.get("suspects"):
        latest_run = max(state["runs"], key=lambda run: run.get("run", MIN_TIMESTAMP))
        later_candidates = [event for event in reset_candidates if event["occurred_at"] > latest_run["high_at"]]
        state["suspects"] = later_candidates or None
    if key in sessionless_keys:
        state["series"] = group_key
    return new_key, json.dumps([state], separators=(",", ":"))


def _migrate_run(run: JsonObject) -> None:
    """Converts the state of one sequence counter `run` from format 1 to format 2, in place.

    Removes `awaited` and `awaited_at`. If the run has `high`, initializes `head` and `shortest_interval`. Format 1
    stored no event rate, so the interval is 0, a conservative value that can only change a verdict to `unknown`.
    """
    run.pop("awaited", None)
    run.pop("awaited_at", None)
    if "high" in run:
        run |= {"head": run["low"], "shortest_interval": 0}
