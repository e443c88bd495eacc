"""The one loop that cuts ordered input into steps, and the limits on a step's size."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from ..core.contracts.interfaces import StepSizeHints
from ..policy import Policy
from ..timestamps import MAX_TIMESTAMP, SECOND, floor_to_tick
from .base import InputBatch

_CONTRACTS_PER_BUDGET, _MAX_BUDGETS = 25, 5
_MAX_COUNTED_SUBJECTS = 200_000


@dataclass(frozen=True)
class Frontier:
    """The last tick that the next step may include, and whether that step should end exactly there."""

    tick: int
    """Every record up to this tick is buffered."""
    is_boundary: bool
    """A step that can reach `tick` must end there, and not at an earlier window's end."""


class OrderedInput(Protocol):
    """The interface through which `cut_steps` consumes buffered records in tick order."""

    clock: int
    """The last tick that has been taken."""

    def wait_for_frontier(self, stop: threading.Event) -> Frontier | None:
        """Block until a step past `clock` can be cut. Return None at the end of the input, or once `stop` is set."""

    def list_buffered_records(self) -> list[pl.DataFrame]:
        """Return the buffered frames without removing them. They include every record up to the `Frontier` tick."""

    def take_batch(self, until: int) -> InputBatch:
        """Remove and return the input up to the tick `until` (at most the frontier), and move `clock` there."""

    def build_seal(self) -> InputBatch | None:
        """Return the batch that seals the history after the end of the input, if one is due."""


def get_step_budget(policy: Policy, step_bytes: int) -> int:
    """Return the target step size in bytes: `step_bytes` times a factor of 1 to 5 that grows with the contract count.

    Each contract adds a fixed cost to every step, which larger steps amortize.
    """
    return step_bytes * min(1 + len(policy.contracts) // _CONTRACTS_PER_BUDGET, _MAX_BUDGETS)


class StepSizer:
    """Limits the time span of a step, so that a long gap in the input does not open all of its scopes at once."""

    def __init__(self, contracts: Iterable[StepSizeHints], stored_subject_count: int) -> None:
        """`stored_subject_count` is the number of subjects that the history has learned before."""
        self._contracts, self._stored_subject_count = list(contracts), stored_subject_count
        self._subject_hashes = pl.Series(dtype=pl.UInt64)
        self._depends_on_subjects = any(
            contract.get_max_step_span(0) != contract.get_max_step_span(1) for contract in self._contracts
        )

    def get_max_tick(self, after: int, records: list[pl.DataFrame]) -> int:
        """Return the latest tick at which a step that begins after the tick `after` may end.

        The limit can depend on the number of distinct subjects, so those in `records` are added to the count first.
        """
        if self._depends_on_subjects and records and len(self._subject_hashes) < _MAX_COUNTED_SUBJECTS:
            hashes = (rows["subject"].hash() for rows in records if "subject" in rows)
            self._subject_hashes = pl.concat([self._subject_hashes, *hashes]).unique()
        subject_count = max(self._stored_subject_count, len(self._subject_hashes))
        spans = [span for contract in self._contracts if (span := contract.get_max_step_span(subject_count))]
        return after + max(SECOND, floor_to_tick(min(spans))) if spans else MAX_TIMESTAMP

    def align_to_window_end(self, after: int, until: int) -> int:
        """Return a window's end in the second half of (`after`, `until`], or else `until`.

        A step that ends with a window leaves no open accumulators to store.
        """
        ticks = [contract.get_last_window_boundary(until) for contract in self._contracts]
        return min((tick for tick in ticks if 2 * (tick - after) >= until - after), default=until)


def cut_steps(source: OrderedInput, sizer: StepSizer, stop: threading.Event) -> Iterator[InputBatch]:
    """Yield the input of each step of `source`, and then its seal. Ends early, with no seal, once `stop` is set."""
    while not stop.is_set() and (frontier := source.wait_for_frontier(stop)):
        until = min(frontier.tick, sizer.get_max_tick(source.clock, source.list_buffered_records()))
        if until < frontier.tick or not frontier.is_boundary:
            until = sizer.align_to_window_end(source.clock, until)
        yield source.take_batch(until)
    if not stop.is_set() and (seal := source.build_seal()):
        yield seal
