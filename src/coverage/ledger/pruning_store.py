"""The queries and the deferred writes of `prune`."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import polars as pl

from ..assessment.verdict import build_verdict_condition
from .db.base import Database
from .hash_chain import ChainLink
from .raw_table_reader import RawTableReader
from .state_backend import IS_LATEST_AND_STABLE

PRUNABLE_TABLES = ("steps", "entries", "touches")
_ENTRY_KEY_CONDITION = "history = ? AND contract = ? AND step = ? AND shard = ?"


class PruningStore:
    """Reads the prunable rows of the history `history_id`, and buffers changes to them until `apply_staged_changes`.

    All ticks and steps are in microseconds since the epoch.
    """

    def __init__(self, database: Database, history_id: int) -> None:
        self._database = database
        self._history_id = history_id
        self._staged_statements: list[tuple[str, tuple[Any, ...]]] = []

    def find_last_step(self, before: int) -> int | None:
        """Return the last tick of the latest step in the hash chain that starts before the tick `before`, or None."""
        sql = 'SELECT max("until") FROM links WHERE history = ? AND "after" < ? AND "after" < "until"'
        last_step: int | None = self._database.fetch_all(sql, (self._history_id, before))[0][0]
        return last_step

    def summarize_stable_scopes(self, since: int, before: int) -> list[tuple[str, int, int, int | None, int | None]]:
        """Return (contract id, scope count, incomplete count, first deadline, last deadline) for each contract.

        It counts the scopes whose latest revision is stable and became known in [`since`, `before`).
        """
        is_incomplete = build_verdict_condition("incomplete")
        sql = f"""SELECT contract, count(*), count(CASE WHEN {is_incomplete} THEN 1 END),
                min(deadline), max(deadline)
            FROM revisions r WHERE history = ? AND known_at >= ? AND known_at < ? AND {IS_LATEST_AND_STABLE}
            GROUP BY contract ORDER BY contract"""
        return self._database.fetch_all(sql, (self._history_id, since, before))

    def list_records_in_keyed_state(self) -> pl.Series:
        """Return the record numbers that appear in the JSON of the contracts' per-key state (the table `memories`).

        An example is the record of an event whose subject is not yet listed in any batch declaration.
        """
        reader = RawTableReader(self._database, "memories", self._history_id)
        states = reader.fetch_frame("state LIKE ?", ['%"record":%'])["state"]
        references = states.str.extract_all(r'"record":[0-9]+').explode().drop_nulls()
        return references.str.strip_prefix('"record":').cast(pl.Int64)

    def iter_entry_chunks(self, contract_id: str, last_step: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield (step, shard, encoded frame) for the derived entries up to `last_step`, with one query for each."""
        keys_sql = """SELECT step, shard FROM entries
            WHERE history = ? AND contract = ? AND step <= ? AND chunk IS NOT NULL"""
        chunk_sql = f"SELECT chunk FROM entries WHERE {_ENTRY_KEY_CONDITION}"
        for step, shard in self._database.fetch_all(keys_sql, (self._history_id, contract_id, last_step)):
            ((chunk,),) = self._database.fetch_all(chunk_sql, (self._history_id, contract_id, step, shard))
            yield step, shard, chunk

    def list_evidence_steps(self, last_step: int) -> pl.DataFrame:
        """Return the steps up to `last_step`, in order. Columns: step, first_record, size_bytes."""
        sql = """SELECT step, first_record, length(evidence) AS size_bytes FROM steps
            WHERE history = ? AND step <= ? ORDER BY step"""
        schema = dict.fromkeys(("step", "first_record", "size_bytes"), pl.Int64)
        return self._database.fetch_frame(sql, (self._history_id, last_step), schema)

    def stage_entries_update(self, contract_id: str, step: int, shard: int, chunk: bytes | None) -> None:
        """Stage the replacement of one shard's derived entries with the encoded frame `chunk`."""
        sql = f"UPDATE entries SET chunk = ? WHERE {_ENTRY_KEY_CONDITION}"
        self._staged_statements.append((sql, (chunk, self._history_id, contract_id, step, shard)))

    def stage_evidence_update(self, step: int, chunk: bytes) -> None:
        """Stage the replacement of the evidence of `step` with the encoded frame `chunk`."""
        sql = "UPDATE steps SET evidence = ? WHERE history = ? AND step = ?"
        self._staged_statements.append((sql, (chunk, self._history_id, step)))

    def stage_step_deletion(self, last_step: int, retained_steps: Collection[int]) -> None:
        """Stage the deletion of all steps up to `last_step`, except `retained_steps`, from `PRUNABLE_TABLES`."""
        exclusion = f"AND step NOT IN ({', '.join(map(str, retained_steps))})" if retained_steps else ""
        for table in PRUNABLE_TABLES:
            sql = f"DELETE FROM {table} WHERE history = ? AND step <= ? {exclusion}"
            self._staged_statements.append((sql, (self._history_id, last_step)))

    @contextmanager
    def apply_staged_changes(self) -> Iterator[None]:
        """Execute the staged changes in a transaction that commits on exit. The body must call `record_pruning`."""
        with self._database.open_transaction(), ExitStack() as disabled_triggers:
            for table in PRUNABLE_TABLES:
                disabled_triggers.enter_context(self._database.disable_append_only(table))
            for sql, parameters in self._staged_statements:
                self._database.execute(sql, parameters)
            yield

    def record_pruning(self, link: ChainLink, before: int) -> None:
        """Append `link` to the hash chain, and set the history's `pruned_before` to `before`."""
        self._database.insert_rows("links", link.to_frame().with_columns(history=self._history_id))
        self._database.execute("UPDATE histories SET pruned_before = ? WHERE history = ?", (before, self._history_id))
