"""Per-key state and timers that outlive a scope. Stored by key, so independent of the shard count."""

import numpy as np
import polars as pl
from polars import col

from ...columnar.frames import concat_frames
from ...columnar.hash_grouping import HashGroups
from ...columnar.sorting import compute_prefix_order
from ..entries import SEPARATOR
from ..step import Shard, Step
from .backend import StateBackend
from .cohort_index import CohortIndex

KEYED_STATE_SCHEMA = {"key": pl.String, "wake": pl.Int64, "state": pl.String}


class KeyedState:
    """Stores a list of state rows, as JSON, and a timer for each key of one contract on one shard.

    Writes are buffered until their step is committed. Reads combine the buffer with `backend`.
    """

    def __init__(self, contract: str, backend: StateBackend, shard: Shard, shard_key: pl.Expr) -> None:
        self._contract, self._backend, self._shard, self._shard_key = contract, backend, shard, shard_key
        self._uncommitted: dict[int, pl.DataFrame] = {}
        self._next_timer: int | None = None  # None until it has been read from the backend
        self.cohort_index = CohortIndex(contract, backend)

    @property
    def buffered_row_count(self) -> int:
        """The number of state rows and cohort index entries in the write buffers."""
        return self.cohort_index.buffered_row_count + sum(rows.height for rows in self._uncommitted.values())

    def evict_committed_writes(self, step: Step) -> None:
        """Drop the buffered writes of the steps up to `step.committed`."""
        self.cohort_index.evict_committed_writes(step)
        self._uncommitted = {until: rows for until, rows in self._uncommitted.items() if until > step.committed}

    def has_due_timers(self, step: Step) -> bool:
        """Return whether a key's timer may fire in `step`."""
        return self._next_timer is None or self._next_timer <= step.until

    def get_rows(self, step: Step, keys: pl.Series, schema: dict[str, pl.DataType]) -> pl.DataFrame:
        """Return the state rows of `keys`, and of the keys whose timer fires in `step`. Columns: key and `schema`."""
        keys = keys.gather(np.sort(HashGroups(keys).firsts))
        sorted_keys = keys.gather(compute_prefix_order(keys))
        stored, next_stored_timer = self._backend.get_keyed_state(self._contract, sorted_keys, step.until)
        states = concat_frames([self._shard.filter_rows(stored, self._shard_key), *self._uncommitted.values()])
        groups = HashGroups(pl.concat([keys, states["key"]]))
        is_requested = pl.Series("is_requested", groups.firsts.take(groups.numbers[len(keys) :]) < len(keys))
        is_latest = groups.find_last_rows()[len(keys) :]
        latest = states.hstack([is_requested]).filter(is_latest & (is_requested | states["wake"].is_not_null()))
        is_returned = col("is_requested") | (col("wake") <= step.until).fill_null(False)
        self._next_timer = _get_earliest_timer(next_stored_timer, latest.filter(~is_returned))
        returned = latest.filter(is_returned, col("state").is_not_null())
        decoded_state = col("state").str.json_decode(pl.List(pl.Struct(schema)))
        return returned.select("key", decoded_state).explode("state").unnest("state")

    def put_rows(
        self, step: Step, rows: pl.DataFrame, schema: dict[str, pl.DataType], keys: pl.Series | None = None
    ) -> None:
        """Replace the state of each key in `rows`, and delete the state of the other `keys`.

        `rows` has the columns key, wake and `schema`. A key's timer is set to the minimum `wake` of its rows. A step
        may call this several times, with different keys each time.
        """
        fields = [name for name in schema if rows[name].count()] or list(schema)
        encoded = rows.select("key", "wake", state=pl.struct(fields).struct.json_encode())
        if any(rows[name].has_nulls() for name in fields[1:]):
            encoded = encoded.with_columns(col("state").str.replace_all(r',"\w+":null', ""))
        keys = rows["key"].clear() if keys is None else keys
        groups = HashGroups(pl.concat([rows["key"], keys]))
        # Most keys have one row, and a grouped string join costs more than the rest of this method.
        group_numbers = groups.numbers[: rows.height]
        has_several_rows = np.bincount(group_numbers)[group_numbers] > 1
        joined = encoded.filter(has_several_rows).group_by("key").agg(col("wake").min(), col("state").str.join(","))
        deleted = keys.gather(groups.firsts[groups.firsts >= rows.height] - rows.height).to_frame("key")
        states = pl.concat([encoded.filter(~has_several_rows), joined, deleted], how="diagonal")
        states = states.with_columns(state="[" + col("state") + "]")
        self._uncommitted[step.until] = concat_frames([self._uncommitted.get(step.until), states])
        if self._next_timer is not None:
            self._next_timer = _get_earliest_timer(self._next_timer, states)

    def get_changes(self, step: Step) -> pl.DataFrame | None:
        """Return the writes of `step` in `KEYED_STATE_SCHEMA`, where a null `state` is a deletion; or None."""
        return self._uncommitted.get(step.until)


def build_namespaced_key(namespace: pl.Expr, group_key: pl.Expr) -> pl.Expr:
    """Return a state key for `group_key` in `namespace`.

    It ends with `group_key`, so both have the same shard, and has more separators than any group key, so none collides.
    """
    return pl.concat_str(namespace, pl.lit(3 * SEPARATOR), group_key)


def _get_earliest_timer(timer: int, states: pl.DataFrame) -> int:
    """Return the minimum of the tick `timer` and the timers of `states`."""
    return min(timer, int(states.select(col("wake").min().fill_null(timer)).item()))
