"""The interface with which queries recompute what a scope is missing."""

from abc import abstractmethod

import polars as pl

from ....timestamps import MIN_TIMESTAMP
from .keys import KeySelector


class ScopeInspector(KeySelector):
    """Lists a scope's missing items, and tells a query which stored data it may skip."""

    @abstractmethod
    def list_missing_items(self, entries: pl.DataFrame, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the items that each of `versions` expects and has not observed.

        Columns: version, subject, and any that the contract kind adds. `entries` has the rows that
        `filter_unresolved_entries` kept, each with its `version` (a row index in `versions`). `versions` has `at`, the
        tick of the query.
        """

    def filter_unresolved_entries(self, entry_frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
        """Return `entry_frames` without entries that cannot affect the missing items. The default removes none.

        `entry_frames` must have all entries of the queried scopes.
        """
        return entry_frames

    def get_min_event_time(self, window: int) -> int:
        """Return a lower bound on `occurred_at` for the records of the windows that start at or after `window`."""
        return MIN_TIMESTAMP
