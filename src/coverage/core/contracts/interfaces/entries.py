"""The interface with which records, population files and timers are turned into entries."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from ...state.keyed_state import KeyedState
from ...step import Shard, Step
from .context import FrameWithFindings
from .keys import KeySelector

SubjectEntryReader = Callable[[pl.DataFrame], tuple[pl.DataFrame, pl.DataFrame]]
"""Takes rows with `series`, `window` and `subject`. Returns their entries from before the step, each joined to its row,
and the rows whose scope is pruned. Only for contracts whose aggregation key is the subject."""


@dataclass(frozen=True)
class ContractInput:
    """The input of one contract, on one shard, in one step."""

    step: Step
    records: pl.DataFrame
    entries: pl.DataFrame
    """The result of `map_records` for `records`."""
    previous_population: pl.DataFrame | None
    """The population that the step amends: empty for the first version, and None without an amendment."""
    read_subject_entries: SubjectEntryReader


class EntryMapper(KeySelector):
    """Converts records, population files and timers to entries, the rows that are aggregated into a scope's result.

    Only this interface has access to keyed state.
    """

    has_only_derived_entries = False
    """`map_records` returns no entry, so scopes are restored without reading the evidence."""

    @abstractmethod
    def map_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return the entries that follow from each of `records` alone, in record order.

        They are not stored, since they can be recomputed from the evidence.
        """

    def has_due_timers(self, step: Step, keyed_state: KeyedState) -> bool:
        """Return whether `derive_stateful_entries` must run in `step` even if that has no record."""
        return False

    def derive_stateful_entries(
        self, contract_input: ContractInput, shard: Shard, keyed_state: KeyedState
    ) -> FrameWithFindings:
        """Return the entries for `shard` that depend on state, timers or the population, and update `keyed_state`.

        Unlike those of `map_records`, these entries are stored. Those of one subject must be sorted by `known_at`.
        """
        return FrameWithFindings(pl.DataFrame())

    def derive_after_migration(self, step: Step, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return the entries, known at the first tick of `step`, that an earlier rules version omitted for `scopes`."""
        return pl.DataFrame()
