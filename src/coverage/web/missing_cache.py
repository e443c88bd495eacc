"""Caches the missing items of large scopes, which take seconds to compute, for the pages after the first."""

from collections import deque

import polars as pl
from polars import col

from ..assessment.verdict import has_verdict
from ..ledger.db.base import Database
from ..ledger.history import History
from ..query.recompute.explain import list_missing_items

_MAX_CACHED_SCOPES = 2
_MAX_UNCACHED_EXPECTED_COUNT = 10_000


class MissingItemCache:
    """Caches the missing items of the last `_MAX_CACHED_SCOPES` large scopes, so that paging reuses them."""

    def __init__(self) -> None:
        self._entries: deque[tuple[object, pl.DataFrame]] = deque(maxlen=_MAX_CACHED_SCOPES)

    def get_missing_items(self, database: Database, history: History, scope: pl.DataFrame) -> pl.DataFrame:
        """Returns the missing items of `scope` (one row of `Ledger.list_scopes`), from the cache if possible.

        A result is cached only if the scope expects more than `_MAX_UNCACHED_EXPECTED_COUNT` items.
        """
        key = (history.history, history.start, history.pruned_before, scope.rows())
        for cached_key, cached_rows in list(self._entries):  # a copy, since other threads append
            if cached_key == key:
                return cached_rows
        rows = list_missing_items(database, [history], scope.filter(has_verdict("incomplete")))
        if scope.select((col("expected") > _MAX_UNCACHED_EXPECTED_COUNT).any()).item():
            self._entries.append((key, rows))
        return rows
