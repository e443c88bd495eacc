"""A state backend with predicate pushdown, so that the core runs only over the evidence that one query needs."""

from collections.abc import Collection, Iterator

import polars as pl
from polars import col

from ...core.contracts.interfaces import ScopeInspector
from ...ledger.db.base import Database
from ...ledger.frame_codec import decode_frames, decode_time_range
from ...ledger.state_backend import LedgerStateBackend
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP


def find_step_containing(database: Database, history: int, tick: int) -> int:
    """Returns the first step with evidence that ends at or after `tick`, or `MAX_TIMESTAMP` if there is none."""
    ((step,),) = database.fetch_all("SELECT min(step) FROM steps WHERE history = ? AND step >= ?", (history, tick))
    return MAX_TIMESTAMP if step is None else int(step)


class FilteredStateBackend(LedgerStateBackend):
    """A state backend that skips the evidence known after `tick`, and evidence that a query's scopes do not need.

    If `scopes` is given, it returns at least the evidence of those scopes; otherwise, at least that of the windows from
    `first_window` on. It caches the most recently read steps.
    """

    def __init__(
        self,
        database: Database,
        history: int,
        contract: ScopeInspector,
        tick: int,
        scopes: pl.DataFrame | None = None,
        first_window: int = MIN_TIMESTAMP,
    ) -> None:
        super().__init__(database, history)
        self._contract, self._tick = contract, tick
        self.first_window = first_window if scopes is None else int(scopes["window"].to_numpy().min())
        self._keys = None if scopes is None else scopes.select(contract.get_entry_shard_key()).to_series().unique()
        self._records: dict[int, pl.DataFrame | None] = {}
        self._entry_steps: set[int] = set()
        self._entries: list[pl.DataFrame] = []
        self.last_step = find_step_containing(database, history, tick)

    def list_steps_by_key(self, contract: str, keys: Collection[str] | None) -> list[int]:
        """Returns the steps up to `last_step` in which `contract` has entries under one of `keys` (any key if None)."""
        return [step for step in super().list_steps_by_key(contract, keys) if step <= self.last_step]

    def read_evidence(self, steps: list[int]) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yields (step, filtered records) for `steps`. If all `steps` are cached, it yields the whole cache."""
        if not self._records.keys() >= set(steps):
            self._records, since = dict.fromkeys(steps), self._contract.get_min_event_time(self.first_window)
            for step, chunks in self._iter_evidence_chunks(steps):
                records = decode_frames(*chunks) if chunks[1:] else decode_time_range(chunks[0], since, self._tick)
                self._records[step] = records.filter(self._build_shard_filter(records), col("known_at") <= self._tick)
        # Small steps are read in groups, and a group's records are cached under its last step.
        return ((step, records) for step, records in self._records.items() if records is not None)

    def _build_shard_filter(self, records: pl.DataFrame) -> pl.Expr:
        """Returns the condition for the `records` whose shard key is null or is that of a selected scope."""
        if self._keys is None or self._keys.dtype != pl.String:
            return pl.lit(True)
        key = self._contract.get_record_shard_key(records)
        return key.is_in(self._keys.implode()) | key.is_null()

    def read_derived_entries(self, contract: str, steps: list[int]) -> Iterator[pl.DataFrame]:
        """Yields the derived entries of `contract` in `steps`, known by the tick, from `first_window` on.

        If all `steps` are cached, it yields the whole cache.
        """
        if not self._entry_steps >= set(steps):
            is_relevant = (col("window") >= self.first_window) & (col("known_at") <= self._tick)
            self._entries = [entries.filter(is_relevant) for entries in super().read_derived_entries(contract, steps)]
            self._entry_steps = set(steps)
        return iter(self._entries)
