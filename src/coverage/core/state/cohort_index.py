"""A permanent hash index from subject to cohort. A table row per subject would dominate the cost of a lifecycle.

An index entry is two little-endian 64-bit words: the first 88 bits of the XXH3-128 of a subject's key, followed by a
40-bit cohort number. Entries are sorted by their first word. Of one subject's entries, the last one applies.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...columnar.frames import concat_frames
from ...columnar.hash_grouping import HashGroups
from ...columnar.hashing import hash_texts
from ...columnar.sorting import compute_sort_order
from ..step import Step
from .backend import StateBackend

IndexEntries = NDArray[np.uint64]
COHORT_SCHEMA: dict[str, pl.DataType] = {"series": pl.String(), "window": pl.Int64()}
"""The cohort with a null window contains all subjects that have no start event yet."""
_COHORT_NUMBER_MASK = np.uint64(2**40 - 1)


@dataclass(frozen=True)
class CohortIndexDelta:
    """The index entries that one step adds. Their cohort numbers are row indexes into `cohorts`."""

    index_entries: IndexEntries
    cohorts: pl.DataFrame


class CohortIndex:
    """Maps each subject of a contract to its cohort. Buffers uncommitted inserts, and reads the rest from `backend`."""

    def __init__(self, contract: str, backend: StateBackend) -> None:
        self._contract, self._backend = contract, backend
        self._uncommitted: dict[int, CohortIndexDelta] = {}

    @property
    def buffered_row_count(self) -> int:
        """The number of index entries in the write buffer."""
        return sum(len(delta.index_entries) for delta in self._uncommitted.values())

    def evict_committed_writes(self, step: Step) -> None:
        """Drop the buffered entries of the steps up to `step.committed`."""
        self._uncommitted = {until: delta for until, delta in self._uncommitted.items() if until > step.committed}

    def lookup_cohorts(self, subjects: IndexEntries) -> pl.DataFrame:
        """Return the cohort of each of `subjects`, a result of `build_index_keys`, preferring the newest insert.

        Columns: `COHORT_SCHEMA`, and is_indexed, which is false for a subject that is not in the index.
        """
        remaining = compute_sort_order(subjects[:, 0])
        cohort_frames = [pl.DataFrame({"is_indexed": [False]})]  # row 0 is for the subjects that are not found
        cohort_rows = np.zeros(len(subjects), np.int64)
        for delta in [*reversed(self._uncommitted.values()), None]:
            requested = subjects.take(remaining, axis=0)
            if delta:
                numbers, cohorts = lookup_cohort_numbers(delta.index_entries, requested), delta.cohorts
            else:
                numbers, cohorts = self._backend.lookup_cohorts(self._contract, requested)
            is_found = numbers >= 0
            cohort_rows[remaining.compress(is_found)] = numbers.compress(is_found) + sum(map(len, cohort_frames))
            cohort_frames.append(cohorts.with_columns(is_indexed=True))
            remaining = remaining.compress(~is_found)
        return concat_frames(cohort_frames).rechunk()[cohort_rows]

    def insert_subjects(self, step: Step, subjects: IndexEntries, cohorts: pl.DataFrame) -> None:
        """Map each of `subjects` to the same row of `cohorts`, as a buffered write of `step`.

        `subjects` is a result of `build_index_keys`. The new cohort overrides a subject's earlier one.
        """
        if not len(subjects):
            return
        groups, entries = HashGroups(*cohorts[list(COHORT_SCHEMA)]), subjects.copy()
        entries[:, 1] |= groups.numbers.astype(np.uint64)
        distinct = cohorts[groups.firsts, list(COHORT_SCHEMA)]
        if earlier := self._uncommitted.get(step.until):
            entries[:, 1] += np.uint64(earlier.cohorts.height)
            entries, distinct = (
                np.concatenate([earlier.index_entries, entries]),
                concat_frames([earlier.cohorts, distinct]),
            )
        self._uncommitted[step.until] = CohortIndexDelta(sort_index_entries(entries), distinct)

    def get_delta(self, step: Step) -> CohortIndexDelta | None:
        """Return the entries that `step` has inserted, or None."""
        return self._uncommitted.get(step.until)


def build_index_keys(keys: pl.Series) -> IndexEntries:
    """Return an index entry with the cohort number 0 for each of the subject `keys`."""
    entries = np.frombuffer(hash_texts(keys), ">u8").astype(np.uint64).reshape(-1, 2)
    entries[:, 1] &= ~_COHORT_NUMBER_MASK
    return entries


def sort_index_entries(entries: IndexEntries) -> IndexEntries:
    """Return `entries` stably sorted by their first 64-bit word."""
    return entries.take(compute_sort_order(entries[:, 0]), axis=0)


def drop_superseded_entries(entries: IndexEntries) -> IndexEntries:
    """Return the sorted index `entries` without each one that is directly followed by one for the same subject."""
    repeated = np.flatnonzero(entries[:-1, 0] == entries[1:, 0])
    superseded = repeated[(entries[repeated, 1] ^ entries[repeated + 1, 1]) <= _COHORT_NUMBER_MASK]
    return np.delete(entries, superseded, axis=0) if len(superseded) else entries


def lookup_cohort_numbers(entries: IndexEntries, subjects: IndexEntries) -> NDArray[np.int64]:
    """Return the cohort number of each of `subjects` in the sorted index `entries`, or -1 if it is not found."""
    numbers, remaining = np.full(len(subjects), -1), np.arange(len(subjects))
    indexes = np.searchsorted(entries[:, 0], subjects[:, 0], side="right")
    while len(entries) and len(remaining):  # repeats only where two subjects share their first word
        indexes -= 1
        first_word_diff, second_word_diff = (
            entries.take(indexes, axis=0, mode="clip") ^ subjects.take(remaining, axis=0)
        ).T
        is_candidate = (first_word_diff == 0) & (indexes >= 0)
        hits, collisions = (
            np.flatnonzero(is_candidate & (second_word_diff <= _COHORT_NUMBER_MASK)),
            np.flatnonzero(is_candidate & (second_word_diff > _COHORT_NUMBER_MASK)),
        )
        numbers[remaining.take(hits)] = second_word_diff.take(hits)
        remaining, indexes = remaining.take(collisions), indexes.take(collisions)
    return numbers
