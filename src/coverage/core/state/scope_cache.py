"""An in-memory cache of scopes, with their entries, states and timers. The ledger can restore all of it."""

from typing import Any

import numpy as np
import polars as pl
from polars import col

from ...columnar.frames import concat_frames, drop_columns, drop_null_columns
from ...columnar.hash_grouping import HashGroups
from ...columnar.sorted_runs import Keys, SortedRuns, evaluate_keys
from ...timestamps import MAX_TIMESTAMP, MINUTE
from ..contracts.base import Contract
from ..entries import SCOPE_COLUMNS
from ..revisions import SCOPE_STATE_SCHEMA
from ..scopes import conform_to_schema
from ..step import Step

# An entry key is the scope's `cache_id` followed by a 26-bit hash of the aggregation key (0 for a control entry).
_AGGREGATION_KEYS_PER_SCOPE = 2**26
_MAX_RETAINED_ENTRIES = 3_000_000  # above this, the retention period is ignored


class ScopeCache:
    """Caches the entries, latest states and timers of the scopes of one contract on one shard.

    A scope has a `cache_id` while it is cached. No id is reused, so an evicted scope's entries are unreachable even
    before they are compacted away.
    """

    def __init__(self, contract: Contract[Any], clock: int) -> None:
        self._contract = contract
        self._state_schema = (
            {"series": pl.String(), "window": pl.Int64(), "cache_id": pl.UInt64()}
            | SCOPE_STATE_SCHEMA
            | contract.accumulator_schema.schema
        )
        self._no_states = pl.DataFrame(schema=self._state_schema)
        self._entries = SortedRuns()  # by entry key
        self._states = SortedRuns()  # by scope; the last row of each is current
        self._timers = SortedRuns()  # by tick
        self._next_cache_id = 0
        self._evicted_at, self._size_after_eviction = clock, 0
        self._retention = 0  # microseconds for which a scope without a timer stays cached

    def __len__(self) -> int:
        return len(self._entries) + len(self._states) + len(self._timers)

    def list_fired_timers(self, step: Step) -> list[pl.DataFrame]:
        """Return frames of the timers (series, window, wake) that fire in `step`, including superseded timers."""
        return self._timers.find_ranges(_encode_ticks([step.first_tick]), _encode_ticks([step.until]))

    def list_scopes(self) -> pl.DataFrame | None:
        """Return the `SCOPE_COLUMNS` of all cached scopes; None if there are none."""
        return self._states.get_all_rows()[SCOPE_COLUMNS].unique() if len(self._states) else None

    def join_states(self, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return `scopes` with their `cache_id` and latest state, which are null for a scope that is not cached."""
        matches = self._states.find_keys(evaluate_keys(scopes, _hash_scope()))
        states = concat_frames([self._no_states, *matches]).rechunk()
        groups = HashGroups(*concat_frames([states[SCOPE_COLUMNS], scopes[SCOPE_COLUMNS]]))
        latest_row_by_group = np.full(len(groups.firsts), -1)
        np.maximum.at(latest_row_by_group, groups.numbers[: states.height], np.arange(states.height))
        state_rows = pl.Series(latest_row_by_group[groups.numbers[states.height :]]).replace(-1, None)
        state_columns = [name for name in self._state_schema if name not in SCOPE_COLUMNS]
        return scopes.hstack(states[state_columns][state_rows.cast(pl.UInt32)])

    def assign_cache_ids(self, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return `scopes`, a result of `join_states`, with a new `cache_id` wherever it was null."""
        first_id, self._next_cache_id = self._next_cache_id, self._next_cache_id + scopes["cache_id"].null_count()
        return scopes.with_columns(
            col("cache_id").fill_null(col("cache_id").is_null().cum_sum().cast(pl.UInt64) + first_id)
        )

    def compute_entry_keys(self, entries: pl.DataFrame, cache_ids: pl.Series) -> Keys:
        """Return the entry key of each of `entries`. `cache_ids` has the id of each entry's scope."""
        aggregation_hash = self._contract.get_aggregation_key(entries).hash() % (_AGGREGATION_KEYS_PER_SCOPE - 1) + 1
        key_suffix = pl.when(self._contract.is_scope_control()).then(0).otherwise(aggregation_hash)
        return evaluate_keys(entries, pl.lit(cache_ids) * _AGGREGATION_KEYS_PER_SCOPE + key_suffix)

    def get_entries(self, scopes: pl.DataFrame, entry_keys: Keys) -> pl.DataFrame | None:
        """Return cached entries, each with the `scope` number that it has in `scopes`; None if there are none.

        They are the control entries of `scopes`, the entries under `entry_keys`, and all entries of each scope that has
        `is_reconfigured`.
        """
        cached = (
            scopes["cache_id", "scope", "is_reconfigured"].filter(scopes["revision"].is_not_null()).sort("cache_id")
        )
        min_keys = cached["cache_id"].to_numpy() * np.uint64(_AGGREGATION_KEYS_PER_SCOPE)
        max_keys = min_keys + cached["is_reconfigured"].to_numpy() * np.uint64(_AGGREGATION_KEYS_PER_SCOPE - 1)
        found = concat_frames(
            self._entries.find_ranges(np.concatenate([min_keys, entry_keys]), np.concatenate([max_keys, entry_keys]))
        )
        if found.is_empty():
            return None
        return found.with_columns(cached["scope"].gather(cached["cache_id"].search_sorted(found["cache_id"]))).drop(
            "cache_id"
        )

    def put_scopes(
        self, keys: Keys, entries: pl.DataFrame, scopes: pl.DataFrame, latest: pl.DataFrame, clock: int
    ) -> None:
        """Cache `entries` under their entry `keys`, and cache the states `latest` with their new timers.

        `latest` has the state of each of `scopes` at the tick `clock`. `scopes` has their `cache_id` and previous
        timer.
        """
        previous = scopes["cache_id", "wake"][latest["scope"]]
        states = latest.hstack(previous[["cache_id"]])[list(self._state_schema)]
        states = states.with_columns(updated_at=pl.lit(clock, pl.Int64))
        new_timers = states[[*SCOPE_COLUMNS, "wake"]].filter(
            col("wake").is_not_null(), col("wake").ne_missing(previous["wake"])
        )
        sparse_entries = drop_null_columns(drop_columns(entries, *SCOPE_COLUMNS))
        cache_ids = keys // np.uint64(_AGGREGATION_KEYS_PER_SCOPE)
        self._entries.add_rows(keys, sparse_entries.with_columns(cache_id=cache_ids))
        self._states.add_rows(evaluate_keys(states, _hash_scope()), states)
        self._timers.add_rows(_encode_ticks(new_timers["wake"].to_numpy()), new_timers)

    def set_key_timers(self, finding_items: pl.DataFrame, scopes: pl.DataFrame) -> None:
        """Set a timer at the `known_at` of each of `finding_items`, with the `entry_key` of its subject."""
        if finding_items.height:
            cached_items = finding_items.select(*SCOPE_COLUMNS, "known_at", "subject").join(
                scopes.select(*SCOPE_COLUMNS, "cache_id"), on=SCOPE_COLUMNS
            )
            entry_keys = self.compute_entry_keys(
                conform_to_schema(self._contract, cached_items), cached_items["cache_id"]
            )
            timers = cached_items.select(*SCOPE_COLUMNS, wake="known_at", entry_key=pl.Series(entry_keys))
            self._timers.add_rows(_encode_ticks(timers["wake"].to_numpy()), timers)

    def rebuild_keys(self) -> None:
        """Recompute all entry keys, after a new population file has changed the aggregation keys."""
        entries, self._entries = self._entries.get_all_rows(), SortedRuns()
        if entries.height:
            scopes = self._states.get_all_rows().select(*SCOPE_COLUMNS, "cache_id").unique("cache_id")
            entries = entries.join(scopes, on="cache_id", maintain_order="left")
            keys = self.compute_entry_keys(conform_to_schema(self._contract, entries), entries["cache_id"])
            self._entries.add_rows(keys, entries.drop(SCOPE_COLUMNS))

    def extend_retention(self, restored_count: int, age: int) -> None:
        """Raise the retention to `age` (microseconds) if `restored_count` exceeds 5% of the cached states.

        With fewer late scopes, restoring them costs less than retaining all.
        """
        if restored_count * 20 > len(self._states):
            self._retention = max(self._retention, age)

    def evict_idle_scopes(self, step: Step) -> None:
        """Evict the scopes that have no timer and no update later than `step.committed` minus the retention period.

        To amortize its cost, this does nothing until the cache has doubled or an eviction interval has passed.
        """
        eviction_interval = max(self._contract.rules.allowed_lateness, self._retention, MINUTE)
        is_due = step.after - self._evicted_at > eviction_interval
        has_doubled = len(self) > 2 * self._size_after_eviction + 10_000
        if not len(self._states) or not (has_doubled or is_due):
            return
        retention = self._retention if len(self._entries) < _MAX_RETAINED_ENTRIES else 0
        is_retained = col("wake").is_not_null() | (col("updated_at") > step.committed - retention)
        states = self._states.get_all_rows().filter(col("cache_id").is_last_distinct() & is_retained)
        self._states = SortedRuns()
        self._states.add_rows(evaluate_keys(states, _hash_scope()), states)
        first_keys = np.sort(states["cache_id"].to_numpy()) * np.uint64(_AGGREGATION_KEYS_PER_SCOPE)
        self._entries.retain_ranges(first_keys, first_keys + np.uint64(_AGGREGATION_KEYS_PER_SCOPE - 1))
        self._timers.retain_ranges(_encode_ticks([step.first_tick]), _encode_ticks([MAX_TIMESTAMP]))
        self._evicted_at, self._size_after_eviction = step.after, len(self)
        self._retention = self._retention * 9 // 10


def _hash_scope() -> pl.Expr:
    """Return an expression for a 64-bit hash of a scope's `series` and `window`."""
    return col("series").hash(1) ^ col("window").hash(2)


def _encode_ticks(ticks: Any) -> Keys:
    """Return `ticks` as unsigned keys in the same order."""
    return (np.asarray(ticks, dtype=np.int64) + MAX_TIMESTAMP).astype(np.uint64)
