"""Replays a whole input in order of observation, whatever the order of its rows."""

import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from polars import col

from ...columnar.frames import estimate_bytes
from ...core.contracts import build_contracts
from ...ledger.history import History
from ...ledger.state_backend import LedgerStateBackend
from ...policy import Policy
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, ceil_to_tick, floor_to_tick
from ..base import InputBatch, ReadRange, build_gap_findings
from ..input_errors import build_all_refused_error, build_early_until_error, build_no_start_error, build_sealed_error
from ..max_gap_check import LocatedTimestamp, check_max_gap
from ..outliers import ObservedRange, OutlierDetector, flag_outliers, make_span
from ..population_watcher import PopulationWatcher
from ..replay_end import build_final_batch, wait_for_tick
from ..step_cutting import Frontier, StepSizer, cut_steps, get_step_budget
from .sorted_input import InputScanner, SortedInput


class BoundedReader:
    """Reads a finite input as steps, sorted by observation time. Implements `StepReader` and `OrderedInput`.

    The constructor scans and validates the whole input, so that `UsageError` is raised before anything is written.
    """

    def __init__(
        self,
        policy: Policy,
        scan: InputScanner,
        read_range: ReadRange,
        history: History | None,
        backend: LedgerStateBackend | None,
        wall_clock: int,
        step_bytes: int,
    ) -> None:
        """`history` and its `backend` are None for a new history. `wall_clock` is in microseconds."""
        self._policy, self._scan, self._read_range, self._wall_clock = policy, scan, read_range, wall_clock
        self._step_bytes = get_step_budget(policy, step_bytes)
        self._contracts = build_contracts(policy)
        self._populations = PopulationWatcher(self._contracts, backend)
        self._sizer = StepSizer(self._contracts.values(), backend.count_key_timers() if backend else 0)
        self._outlier_detector = OutlierDetector(policy, self._contracts.values(), read_range)
        self._is_sealed = bool(history and history.sealed)
        self._has_unread_prefix = (
            any(low == MIN_TIMESTAMP for low, _ in backend.list_source_gaps()) if backend else False
        )
        low = history.start if history and self._has_unread_prefix else read_range.start
        self._directory = tempfile.TemporaryDirectory(prefix="coverage-")
        sorted_input = SortedInput(
            policy,
            Path(self._directory.name),
            self._outlier_detector,
            MIN_TIMESTAMP if low is None else low,
            wall_clock,
        )
        self._sorter, self.stats = sorted_input.sorter, sorted_input.stats
        self._loaded, self._taken_count = pl.DataFrame(), 0
        try:
            is_first = not (history and history.record_count)
            scan.scan_input(sorted_input, backend.get_cursors() if backend else {}, is_first)
            self._initialize_clock_range(history)
        except BaseException:
            self.close()
            raise
        self._side_inputs = self._build_side_inputs()

    def _initialize_clock_range(self, history: History | None) -> None:
        """Set `start`, `clock`, the end tick and the outlier limits from the scan statistics and `history`.

        Raises `UsageError` if all records are refused, there is no start, `--until` precedes the start, the history is
        sealed, or a gap exceeds `max_gap`.
        """
        stats, read_range = self.stats, self._read_range
        if stats.read_count and stats.refused_count == stats.read_count and not stats.already_read_count:
            raise build_all_refused_error(stats.causes)
        if not history and read_range.start is None and not stats.continuous_ranges:
            raise build_no_start_error()
        observed = self._find_observed_range(history)
        self.start: int = history.start if history else observed.first if read_range.start is None else read_range.start
        self.clock = history.clock if history else ceil_to_tick(self.start) - SECOND
        self._outlier_limits = (
            observed.first if observed.has_leading_outliers else MIN_TIMESTAMP,
            self._outlier_detector.get_max_inlier_timestamp(observed, self._wall_clock),
        )
        last_observation = observed.last
        if read_range.until is not None or not stats.continuous_ranges:  # the records past the wall clock stay unread
            last_observation = max((high.timestamp for _, high in stats.continuous_ranges), default=MIN_TIMESTAMP)
        has_new_input = stats.read_count or stats.losses or self._populations.has_amendments
        self._last_record_tick = self.clock
        if has_new_input or not history:
            self._last_record_tick = max(ceil_to_tick(last_observation), self.clock + SECOND)
        if read_range.until is None:
            self._end_tick = wait_for_tick(self._last_record_tick)
        else:
            self._end_tick = floor_to_tick(min(read_range.until, self._wall_clock))
        if not history and self._end_tick <= self.clock:
            raise build_early_until_error(self.start)
        if self._is_sealed and has_new_input:
            raise build_sealed_error(self._policy)
        start = LocatedTimestamp(self.start, "" if read_range.start is None else "--from")
        check_max_gap(
            LocatedTimestamp(self.clock, "the history's clock") if history else start,
            stats.continuous_ranges,
            LocatedTimestamp(self._end_tick, "--until"),
            self._contracts.values(),
            self._policy.policy.max_gap,
        )

    def _find_observed_range(self, history: History | None) -> ObservedRange:
        """Return the `observed_at` range of `history` and the input, excluding outliers.

        If no record was observed up to the wall clock, both ends of the range are the wall clock.
        """
        spans = list(self.stats.spans)
        if history and history.record_count:
            spans.append(make_span(history.start, history.clock, self.stats.already_read_count))
        return self._outlier_detector.find_range(spans) or ObservedRange(
            self._wall_clock, self._wall_clock, False, False
        )

    def _build_side_inputs(self) -> InputBatch:
        """Return a batch without records that holds the first step's population amendments, gaps and gap findings."""
        stats, gaps = self.stats, []
        if stats.unread_until and not self._has_unread_prefix:
            gaps.append((MIN_TIMESTAMP, max(self.start - 1, *stats.unread_until)))
        if stats.losses:
            gaps.append((self.clock + 1, self._wall_clock + self._policy.policy.max_clock_skew))
        finding_items = build_gap_findings([(self.clock + 1, message) for message in stats.losses])
        amendments = self._populations.take_amendments()
        return InputBatch(self.clock, amendments=amendments, finding_items=finding_items, gaps=gaps)

    @property
    def total_count(self) -> int:
        """The number of new records observed at or after the start of the read range."""
        return self.stats.read_count

    @property
    def fetched_count(self) -> int:
        """The number of new records scanned, including those before the start of the read range."""
        return self.stats.read_count + self.stats.before_start_count

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Do nothing: a scanned input needs no acknowledgement of `cursors`."""
        pass

    def read_batches(self, stop: threading.Event) -> Iterator[InputBatch]:
        """Return an iterator over the input of each step; an empty one if the history is sealed."""
        return iter(()) if self._is_sealed else cut_steps(self, self._sizer, stop)

    def wait_for_frontier(self, stop: threading.Event) -> Frontier | None:
        """Load sorted records, and return the last tick that the next step may include; None at the end tick."""
        if self.clock >= self._end_tick:
            return None
        has_remainder = 2 * estimate_bytes(self._loaded) > self._step_bytes
        tick = self._load_records(0 if has_remainder else self._step_bytes)
        while tick <= self.clock:
            tick = self._load_records(self._step_bytes)
        tick = min(tick, self._find_full_step_tick())
        return Frontier(tick, is_boundary=tick == self._end_tick)

    def _load_records(self, budget_bytes: int) -> int:
        """Load about `budget_bytes` more records, and return the last fully loaded tick (at most the end tick)."""
        self._loaded, first_unloaded = self._sorter.peek_records(budget_bytes)
        if first_unloaded == MAX_TIMESTAMP or self._last_record_tick > self._end_tick < first_unloaded:
            return self._end_tick
        if first_unloaded > self._last_record_tick:
            return MIN_TIMESTAMP  # refused records and outliers past the last observation are known with that one
        return min(ceil_to_tick(first_unloaded) - SECOND, self._end_tick)

    def _find_full_step_tick(self) -> int:
        """Return the tick at which the loaded records reach the step size; `MAX_TIMESTAMP` if they fit in two steps."""
        loaded_bytes = estimate_bytes(self._loaded)
        if loaded_bytes <= 2 * self._step_bytes:
            return MAX_TIMESTAMP
        row = int(self._loaded.height * self._step_bytes / loaded_bytes)
        return max(self.clock + SECOND, ceil_to_tick(int(self._loaded["seen_at"][row])))

    def list_buffered_records(self) -> list[pl.DataFrame]:
        return [self._loaded]

    def take_batch(self, until: int) -> InputBatch:
        """Remove and return the input up to the tick `until`, with `known_at` assigned, and set `clock` to `until`."""
        max_seen_at = MAX_TIMESTAMP if until >= self._last_record_tick else until
        row_count = self._loaded["seen_at"].search_sorted(max_seen_at, side="right") if self._loaded.height else 0
        records = pl.DataFrame()
        if row_count:
            known_at = ceil_to_tick(col("seen_at")).clip(self.clock + SECOND, min(until, self._last_record_tick))
            records = self._loaded.head(row_count).with_columns(known_at=known_at).drop("seen_at")
        self._loaded = self._sorter.drop_records(row_count)
        records, read_originals = self._scan.detach_raw_bytes(flag_outliers(records, *self._outlier_limits))
        side_inputs, self._side_inputs = self._side_inputs, InputBatch(until)
        self.clock, self._taken_count = until, self._taken_count + row_count
        cursors = self._scan.build_cursors(max_seen_at)
        return replace(side_inputs, until=until, records=records, read_originals=read_originals, cursors=cursors)

    def build_seal(self) -> InputBatch | None:
        """Return the batch that seals the history under `--final`, else None."""
        if not self._read_range.is_final:
            return None
        has_unread = self._taken_count < self.stats.read_count
        return build_final_batch(self._read_range, self.clock, has_unread, self._wall_clock)

    def close(self) -> None:
        self._sorter.close()
        self._directory.cleanup()
