"""The ledger's implementation of the core's `StateBackend`: read access to one history's committed state."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ..columnar.frames import concat_frames
from ..core.anchoring import PUBLISHED
from ..core.entries import SCOPE_COLUMNS, decode_group_key
from ..core.state.cohort_index import IndexEntries
from ..core.state.keyed_state import KEYED_STATE_SCHEMA
from ..core.step import InputEnd
from ..timestamps import MAX_TIMESTAMP, SECOND
from .cohort_index import CohortIndexStore
from .db.base import join_integers, quote_identifiers
from .evidence_reader import EvidenceReader
from .frame_codec import decode_frames
from .scope_keys import STORED_SCOPE_KEY, add_stored_key_columns, fetch_scopes
from .views import build_latest_revision_condition

EVIDENCE_INDEX_NAME = ""
"""The `contract` under which the step index (the table `touches`) lists evidence by event time."""
IS_LATEST_AND_STABLE = f"(r.after_stable OR r.status = 'stable') AND {build_latest_revision_condition()}"
_MAX_INDEX_LOOKUPS_PER_SCOPE = 10


class LedgerStateBackend(EvidenceReader):
    """Reads one history's committed state (evidence, entries, timers and revisions) from the ledger.

    Implements the core's `StateBackend` protocol. A step is identified by its last tick.
    """

    def list_steps_after(self, tick: int) -> list[int]:
        """Returns the steps later than `tick` that have evidence, in ascending order."""
        return self._fetch_column("SELECT step FROM steps WHERE history = ? AND step > ? ORDER BY step", tick)

    def list_steps_by_event_time(self, keys: Collection[str]) -> list[int]:
        """Returns the sorted steps that have evidence under one of the event-time `keys` of `list_occurrence_keys`."""
        return self._list_indexed_steps(EVIDENCE_INDEX_NAME, keys)

    def list_steps_by_key(self, contract: str, keys: Collection[str] | None) -> list[int]:
        """Returns the steps in which `contract` has entries under one of `keys`, or under any key if it is None."""
        if keys is not None:
            return self._list_indexed_steps(contract, keys)
        sql = "SELECT DISTINCT step FROM entries WHERE history = ? AND contract = ? ORDER BY step"
        return self._fetch_column(sql, contract)

    def _list_indexed_steps(self, contract: str, keys: Collection[str]) -> list[int]:
        """Returns the sorted steps that the step index lists under `contract` and one of `keys`."""
        key_predicate, key_parameter = self._database.build_in_predicate('"key"', keys)
        sql = f"SELECT DISTINCT step FROM touches WHERE history = ? AND contract = ? AND {key_predicate}"
        return sorted(self._fetch_column(sql, contract, key_parameter))

    def list_steps_with_timers(self, contract: str, tick: int) -> list[int]:
        """Returns the sorted steps whose entries of `contract` set a timer that is due later than `tick`."""
        from_clause = "FROM entries WHERE history = ? AND contract = ?"
        pending_sql = f"SELECT step {from_clause} AND due > ?"
        steps = set(self._fetch_column(pending_sql, contract, tick))
        migration_tick = self.get_migration_tick()
        if steps and migration_tick is not None:
            # The first step after a migration renews the `due` of the scopes that were pending, without their entries.
            first_step_sql = f"SELECT min(step) {from_clause} AND step > ?"
            (first_step,) = self._fetch_column(first_step_sql, contract, migration_tick)
            if first_step in steps:
                steps.update(self._fetch_column(pending_sql, contract, migration_tick))
        return sorted(steps)

    def read_evidence(self, steps: list[int]) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yields the decoded records of `steps` in batches, each as (last step of the batch, records)."""
        return ((last_step, decode_frames(*chunks)) for last_step, chunks in self._iter_evidence_chunks(steps))

    def get_records(self, numbers: pl.Series) -> pl.DataFrame:
        """Returns the stored records whose record number (the column `record`) is in `numbers`."""
        step_sql = "SELECT step FROM steps WHERE history = ? AND first_record <= ? ORDER BY first_record DESC LIMIT 1"
        step_end_sql = "SELECT min(first_record) FROM steps WHERE history = ? AND first_record > ?"
        numbers, steps, index = numbers.unique().sort(), [], 0
        while index < len(numbers):
            steps += self._fetch_column(step_sql, numbers[index])
            (step_end,) = self._fetch_column(step_end_sql, numbers[index])
            index = len(numbers) if step_end is None else numbers.search_sorted(step_end)
        return concat_frames(
            evidence.filter(col("record").is_in(numbers.implode())) for _, evidence in self.read_evidence(steps)
        )

    def read_derived_entries(self, contract: str, steps: list[int]) -> Iterator[pl.DataFrame]:
        """Yields the decoded entries that `contract` stored in `steps`, in batches ordered by step and shard."""
        from_clause = "entries WHERE history = ? AND contract = ? AND chunk IS NOT NULL"
        batches = self._iter_chunk_batches("chunk", from_clause, (contract,), "step, shard", steps)
        return (decode_frames(*chunks) for _, chunks in batches)

    def get_population(self, contract: str, tick: int) -> tuple[int, pl.DataFrame] | None:
        """Returns (`known_at`, rows) of the latest population file of `contract` known at `tick`, or None."""
        sql = "SELECT known_at, content FROM populations WHERE history = ? AND contract = ? AND known_at <= ?"
        rows = self._database.fetch_all(f"{sql} ORDER BY known_at DESC LIMIT 1", (self._history, contract, tick))
        return next(((known_at, decode_frames(content)) for known_at, content in rows), None)

    def get_keyed_state(self, contract: str, keys: pl.Series, due: int) -> tuple[pl.DataFrame, int]:
        """Returns (per-key state of `contract`, tick of the next timer after `due`).

        The state is a `KEYED_STATE_SCHEMA` frame of `keys` and of every key with a timer at or before `due`. The tick
        is `MAX_TIMESTAMP` + 1 if there is no later timer.
        """
        columns, from_clause = 'm."key", wake, state', "memories m WHERE history = ? AND contract = ?"
        # The next timer is read first: a commit between the two queries can then only make it too early.
        (next_timer,) = self._fetch_column(f"SELECT min(wake) FROM {from_clause} AND wake > ?", contract, due)
        keys_table, keys_parameter = self._database.build_values_table(keys)
        sql = f"""SELECT {columns} FROM {keys_table} CROSS JOIN {from_clause} AND m."key" = listed.value
            UNION ALL SELECT {columns} FROM {from_clause} AND wake <= ?"""
        parameters = (keys_parameter, self._history, contract, self._history, contract, due)
        state = self._database.fetch_frame(sql, parameters, KEYED_STATE_SCHEMA)
        return state, MAX_TIMESTAMP + 1 if next_timer is None else next_timer

    def count_key_timers(self) -> int:
        """Returns how many keys of all contracts have a timer set."""
        return int(self._fetch_column("SELECT count(*) FROM memories WHERE history = ? AND wake IS NOT NULL")[0])

    def lookup_cohorts(self, contract: str, subjects: IndexEntries) -> tuple[NDArray[np.int64], pl.DataFrame]:
        """Looks up the sorted `subjects` in the cohort index of `contract`, and returns (row indices, cohorts).

        `cohorts` is a `COHORT_SCHEMA` frame. Each row index points into it, or is -1 if the subject is not indexed.
        """
        return CohortIndexStore(self._database, self._history, contract).lookup_cohorts(subjects)

    def list_source_gaps(self) -> list[tuple[int, int]]:
        """Returns each committed source gap as (start, end), in microseconds since the epoch."""
        return self._database.fetch_all("SELECT low, high FROM gaps WHERE history = ?", (self._history,))

    def get_migration_tick(self) -> int | None:
        """Returns the history's clock at its migration to a newer rules version, or None if it was never migrated."""
        return next(iter(self._fetch_column("SELECT clock FROM baselines WHERE history = ? AND part = 0")), None)

    def find_input_end(self) -> InputEnd | None:
        """Returns the timestamp at which the input ends and the tick at which that became known; None if unrecorded."""
        timestamp = self.get_input_end()
        return None if timestamp is None else InputEnd(timestamp, self.get_seal_tick() + SECOND)

    def list_scopes_from_window(self, contract: str, first_window: int) -> pl.DataFrame:
        """Returns the `SCOPE_COLUMNS` of the open and assessed scopes of `contract` in `first_window` or later."""
        select = f"SELECT {quote_identifiers(STORED_SCOPE_KEY)}"
        where = "WHERE history = ? AND contract = ? AND window_key >= ?"
        sql = f"{select} FROM revisions {where} UNION {select} FROM open_tallies {where}"
        return fetch_scopes(self._database, sql, (self._history, contract, first_window) * 2)

    def get_published_revisions(self, contract: str, scopes: pl.DataFrame, tick: int) -> pl.DataFrame:
        """Returns, for each of `scopes`, its latest revision known at `tick`, or its running tally if it is open.

        The columns are `SCOPE_COLUMNS` and `PUBLISHED`. A scope that has neither is omitted.
        """
        keyed_scopes = add_stored_key_columns(scopes)
        schema = dict(keyed_scopes.drop(SCOPE_COLUMNS).schema) | PUBLISHED
        predicate, predicate_parameters = self.build_scope_predicate(contract, scopes)
        select, where = f"SELECT {quote_identifiers(schema)}", f"WHERE history = ? AND {predicate}"
        # `+ 0` makes SQLite use the index by scope, not the one by `known_at`.
        sql = f"""{select} FROM revisions r {where} AND known_at + 0 <= ? AND {build_latest_revision_condition(tick)}
            UNION ALL {select} FROM open_tallies {where}"""
        parameters = (self._history, *predicate_parameters, tick, self._history, *predicate_parameters)
        published = self._database.fetch_frame(sql, parameters, schema)
        return keyed_scopes.join(published, on=STORED_SCOPE_KEY)[[*SCOPE_COLUMNS, *PUBLISHED]]

    @cached_property
    def _pruned_before(self) -> int | None:
        """The history's `pruned_before` tick, read once; None if the history was never pruned."""
        pruned_before: int | None = self._fetch_column("SELECT pruned_before FROM histories WHERE history = ?")[0]
        return pruned_before

    def filter_pruned_scopes(self, contract: str, scopes: pl.DataFrame) -> pl.DataFrame:
        """Returns the `SCOPE_COLUMNS` of those `scopes` of `contract` whose evidence was entirely or partly pruned."""
        if self._pruned_before is None:
            return scopes.clear()[SCOPE_COLUMNS]
        return self.filter_stable_scopes(contract, scopes, self._pruned_before)

    def filter_stable_scopes(self, contract: str, scopes: pl.DataFrame, before: int) -> pl.DataFrame:
        """Returns those of `scopes` whose latest revision is stable, and was known earlier than the tick `before`."""
        keyed_scopes = add_stored_key_columns(scopes)
        schema = keyed_scopes.drop(SCOPE_COLUMNS).schema
        predicate, predicate_parameters = self.build_scope_predicate(contract, scopes)
        # `+ 0` makes SQLite use the index by scope, not the one by `known_at`.
        sql = f"""SELECT {quote_identifiers(schema)} FROM revisions r
            WHERE history = ? AND {predicate} AND known_at + 0 < ? AND {IS_LATEST_AND_STABLE}"""
        stable = self._database.fetch_frame(sql, (self._history, *predicate_parameters, before), schema)
        return keyed_scopes.join(stable, on=STORED_SCOPE_KEY, how="semi")[SCOPE_COLUMNS]

    def build_scope_predicate(self, contract: str, scopes: pl.DataFrame) -> tuple[str, tuple[Any, ...]]:
        """Returns (SQL predicate, parameters) that selects the rows of `contract` in the windows of `scopes`.

        The predicate also filters by group, unless that would need too many index lookups. It matches every row of
        `scopes`, and may match rows of other scopes too.
        """
        groups = scopes.select(decode_group_key()[-1].unique()).to_series().to_list()
        windows = scopes["window"].unique()
        predicate = f"contract = ? AND window_key IN ({join_integers(windows)})"
        # Each window is looked up with each group, which must not cost more than scanning the windows.
        if len(groups) * len(windows) > _MAX_INDEX_LOOKUPS_PER_SCOPE * scopes.height:
            return predicate, (contract,)
        group_predicate, group_parameter = self._database.build_in_predicate('"group"', groups)
        return f"{predicate} AND {group_predicate}", (contract, group_parameter)
