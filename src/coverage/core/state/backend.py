"""The protocols through which the core reads committed state."""

from collections.abc import Collection, Iterator
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..step import InputEnd


class WaiverBackend(Protocol):
    """Read access to one history's committed waivers, and to the scopes that a waiver may change."""

    def get_applied_requests(self, tick: int) -> pl.DataFrame:
        """Return the waiver requests that were known at `tick`, each with its `known_at`."""

    def list_incomplete_scopes(self, contract: str, low: int, high: int, groups: list[str] | None) -> pl.DataFrame:
        """Return the committed scopes of `contract` that may be incomplete in the time range from `low` to `high`.

        `groups` restricts the result, unless it is None.
        """


class StateBackend(Protocol):
    """Blocking read access to one history's committed steps. A step is identified by its last tick."""

    def list_steps_after(self, tick: int) -> list[int]:
        """Return the last tick of each step that ends after `tick` and has stored records."""

    def list_steps_by_event_time(self, keys: Collection[str]) -> list[int]:
        """Return the steps with a record whose `occurred_at` is in one of the time buckets `keys`.

        `keys` is a result of `list_occurrence_keys`.
        """

    def read_evidence(self, steps: list[int]) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield the records of `steps` in order, as (last step, records). Small steps are combined."""

    def get_records(self, numbers: pl.Series) -> pl.DataFrame:
        """Return the stored records whose `record` is in `numbers`."""

    def list_steps_by_key(self, contract: str, keys: Collection[str]) -> list[int]:
        """Return the steps in which `contract` has entries under one of the index `keys` (windows or groups)."""

    def list_steps_with_timers(self, contract: str, tick: int) -> list[int]:
        """Return the steps whose entries of `contract` set a timer later than `tick`."""

    def read_derived_entries(self, contract: str, steps: list[int]) -> Iterator[pl.DataFrame]:
        """Yield the stored entries of `contract` in `steps`, in order. Small steps are combined."""

    def get_population(self, contract: str, tick: int) -> tuple[int, pl.DataFrame] | None:
        """Return the version of the population file of `contract` that is in effect at `tick`, or None.

        The result is the tick at which that version became known, and its rows.
        """

    def list_source_gaps(self) -> list[tuple[int, int]]:
        """Return the committed source gaps, each as a `SourceGap`."""

    def get_migration_tick(self) -> int | None:
        """Return the last tick that an earlier rules version assessed; None if the history was never migrated."""

    def get_published_revisions(self, contract: str, scopes: pl.DataFrame, tick: int) -> pl.DataFrame:
        """Return the latest revision at `tick` of each of `scopes`, or its open accumulator.

        Columns: `SCOPE_COLUMNS` and `anchoring.PUBLISHED`.
        """

    def find_input_end(self) -> InputEnd | None:
        """Return the end of input; None unless the history is sealed."""

    def list_scopes_from_window(self, contract: str, first_window: int) -> pl.DataFrame:
        """Return the `SCOPE_COLUMNS` of the committed scopes of `first_window` and of all later windows."""

    def filter_pruned_scopes(self, contract: str, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return those of `scopes` whose evidence was pruned, entirely or in part."""

    def get_keyed_state(self, contract: str, keys: pl.Series, due: int) -> tuple[pl.DataFrame, int]:
        """Return the state of `keys` and of every key with a timer at or before `due`, and the next timer's tick.

        The frame has `KEYED_STATE_SCHEMA`.
        """

    def lookup_cohorts(self, contract: str, subjects: NDArray[np.uint64]) -> tuple[NDArray[np.int64], pl.DataFrame]:
        """Return the cohort row index of each of `subjects` (-1 if unknown), and the `COHORT_SCHEMA` frame it indexes.

        `subjects` is a sorted result of `build_index_keys`.
        """
