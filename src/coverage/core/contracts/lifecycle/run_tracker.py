"""Splits the events of one lifecycle subject into runs.

In order of `occurred_at`, a start opens a run if the run before it has an outcome or has expired. Every other event
belongs to the run before it, or else to the first. But once a subject has recurred, an event that follows both the
outcome and the expiry of a run is unmatched: its own start is not known.

Each decision depends on the previous one, so this is a loop. Only subjects with several starts need it.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ...entries import Role

UNMATCHED_RUN = 2**32 - 1
"""The run number of the events whose start is not known. They count in the cohort of their own `occurred_at`."""


class Cohort(NamedTuple):
    """Identifies the scope of the runs that start in one window: the window's start timestamp and the group key."""

    window: int
    group_key: str


class RunId(NamedTuple):
    """Identifies one run of a subject."""

    cohort: Cohort
    number: int
    """Distinguishes the runs of one subject within `cohort`."""


@dataclass(slots=True, eq=False)
class RunEvent:
    """One event of a lifecycle subject, with the fields that determine its run.

    Timestamps are in microseconds, and `amount` is an unscaled `DECIMAL` integer.
    """

    row: int
    """Its index in the caller's frame; -1 for the placeholder of a pruned cohort."""
    record: int
    occurred_at: int
    window: int
    """The start of the window in which it occurred."""
    is_end: bool = False
    amount: int | None = None
    expires_at: int = MIN_TIMESTAMP
    """Of a start: the last time at which another start is a redispatch of its run."""
    cohort: Cohort | None = None
    """Of a start: the cohort of a run that it opens. None for any other event."""
    run: RunId | None = None
    opens_run: bool = False
    sort_key: tuple[int, bool, int] = field(init=False)

    def __post_init__(self) -> None:
        """Set `sort_key`, which orders events by `occurred_at`, then starts before others, then by `record`."""
        # Starts sort first, since an end may carry the timestamp of its start.
        self.sort_key = (self.occurred_at, self.cohort is None, self.record)

    @property
    def is_placeholder(self) -> bool:
        """Whether it represents the runs of a pruned cohort, and no entry."""
        return self.row < 0


Assignment = tuple[int, int, RunId]
"""The `row` of an event, the `Role` of the entry to write for it, and that entry's run."""
_get_sort_key = attrgetter("sort_key")


@dataclass(slots=True)
class _RunBuilder:
    """Collects the events of one run in time order, and tracks whether the run has reached an outcome."""

    is_first: bool
    amount_tolerance: int
    events: list[RunEvent] = field(default_factory=list)
    unmatched_events: list[RunEvent] = field(default_factory=list)
    start: RunEvent | None = None
    has_unconditional_end: bool = False
    amount_sum: int | None = None

    def add_event(self, event: RunEvent) -> None:
        """Add `event`, the next by `sort_key`, to the run or to its unmatched events."""
        if event.cohort is not None:
            self.start = self.start or event
        elif self._is_unmatched(event):
            self.unmatched_events.append(event)
            return
        self.events.append(event)
        if event.is_end and event.amount is not None:
            self.amount_sum = (self.amount_sum or 0) + event.amount
        elif event.is_end:
            self.has_unconditional_end = True

    def is_closed_before(self, event: RunEvent) -> bool:
        """Return whether this run ends before `event`: a later start that follows the run's outcome or expiry."""
        if self.start is None or event.cohort is None or event.occurred_at == self.start.occurred_at:
            return False
        return event.is_placeholder or event.occurred_at > self.start.expires_at or self._has_outcome()

    def _is_unmatched(self, event: RunEvent) -> bool:
        """Return whether `event` follows both the outcome and the expiry of this run, unless it is the first run."""
        if self.start is None or (self.is_first and not self.start.is_placeholder):
            return False
        return event.occurred_at > self.start.expires_at and self._has_outcome()

    def _has_outcome(self) -> bool:
        """Return whether the run has an end without an amount, or ends whose amounts reach that of its start."""
        if self.has_unconditional_end or self.amount_sum is None or self.start is None or self.start.amount is None:
            return self.has_unconditional_end
        excess = self.amount_sum - self.start.amount
        return (-excess if self.start.amount < 0 else excess) >= -self.amount_tolerance


class RunTracker:
    """Assigns the events of one subject to runs, and reassigns them after a late event or a retraction.

    A run is one lifecycle of the subject: a start event and the later events assigned to it. `amount_tolerance` is how
    far the sum of a run's end amounts may fall short of its start amount and still give it an outcome, as an unscaled
    `DECIMAL` integer.

    The caller must load all stored runs, or at least two that began before every event that it applies.
    """

    def __init__(self, amount_tolerance: int) -> None:
        self._amount_tolerance = amount_tolerance
        self._events: list[RunEvent] = []  # those not retracted, by `sort_key`
        self._events_by_record: dict[int, RunEvent] = {}
        self._pruned_run: RunId | None = None
        self.sole_run: RunId | None = None
        """The run of a subject that is not split yet. It takes every event until another start arrives."""
        self.run_counts: dict[Cohort, int] = {}
        """The cohorts that are loaded or new, each with how many run numbers it has used."""

    def load_pruned_cohort(self, cohort: Cohort, window_end: int) -> None:
        """Add a placeholder run for the pruned `cohort`, so that its late events are not assigned to another run.

        The placeholder expires at the timestamp `window_end`.
        """
        self._pruned_run = RunId(cohort, 0)
        placeholder = RunEvent(-1, -1, cohort.window, cohort.window, True, None, window_end, cohort, self._pruned_run)
        self.load_run([placeholder])

    def load_run(self, events: list[RunEvent]) -> None:
        """Add the stored `events` of one run, none of them retracted or moved."""
        if starts := [event for event in events if event.cohort is not None]:
            min(starts, key=_get_sort_key).opens_run = True
        for event in events:
            self._insert_event(event)

    def count_runs_before(self, timestamp: int) -> int:
        """Return how many of the loaded runs began before `timestamp`."""
        return sum(event.opens_run and event.occurred_at < timestamp for event in self._events)

    def apply_tick(self, new_entries: list[tuple[int, RunEvent]]) -> list[Assignment]:
        """Apply one tick's `new_entries`, which are (role, event) pairs, to the subject's runs.

        Returns a (row, role, run) tuple for each entry to write, including those that move earlier events to another
        run.
        """
        assignments: list[Assignment] = []
        uncounted: list[tuple[int, RunEvent]] = []
        changed_times = []
        for role, event in new_entries:
            if role == Role.EVENT:
                self._insert_event(event)
                changed_times.append(event.occurred_at)
            elif role != Role.RETRACTION:
                uncounted.append((role, event))
            elif (retracted := self._events_by_record.pop(event.record, None)) is None:
                assignments += [(event.row, role, self._pruned_run)] if self._pruned_run else []
            else:
                del self._events[bisect_left(self._events, retracted.sort_key, key=_get_sort_key)]
                changed_times.append(event.occurred_at)
                if retracted.run is None:  # accepted and retracted in this tick
                    uncounted += [(Role.EVENT, retracted), (role, event)]
                else:
                    assignments.append((event.row, role, retracted.run))
        if self.sole_run and any(role == Role.EVENT and event.cohort for role, event in new_entries):
            self.sole_run, changed_times = None, [MIN_TIMESTAMP, MAX_TIMESTAMP]
        if self.sole_run:
            for role, event in new_entries:
                if role == Role.EVENT and event.record in self._events_by_record:
                    assignments += _move_event(event, self.sole_run)
        elif changed_times:
            assignments += self._reassign_events(min(changed_times), max(changed_times))
        return assignments + [(event.row, role, self._find_run(event)) for role, event in uncounted]

    def _insert_event(self, event: RunEvent) -> None:
        """Add `event` to the sorted events and to the index by record."""
        insort(self._events, event, key=_get_sort_key)
        self._events_by_record[event.record] = event

    def _find_run(self, event: RunEvent) -> RunId:
        """Return the run in progress when `event` occurred."""
        index = bisect_left(self._events, (event.occurred_at, True, float("inf")), key=_get_sort_key)
        run = self._events[max(index - 1, 0)].run if self._events else None
        return run or self._get_fallback_run()

    def _get_fallback_run(self) -> RunId:
        """Return run 0 of the subject's latest cohort, and mark it as used. It holds the events if no start remains."""
        cohort = max(self.run_counts)
        self.run_counts[cohort] = max(self.run_counts[cohort], 1)
        return RunId(cohort, 0)

    def _reassign_events(self, min_occurred_at: int, max_occurred_at: int) -> Iterator[Assignment]:
        """Recompute the runs affected by changed events, and yield an assignment for each event whose run changes.

        The changed events occurred from `min_occurred_at` to `max_occurred_at`, inclusive.
        """
        used_ids: set[RunId] = set()
        for run in self._split_runs(min_occurred_at, max_occurred_at):
            run_id = self._assign_run_id(run, used_ids)
            used_ids.add(run_id)
            for event in run.events:
                yield from _move_event(event, run_id)
                event.opens_run = event is run.start
            for event in run.unmatched_events:
                cohort = Cohort(event.window, run_id.cohort.group_key)
                self.run_counts.setdefault(cohort, 0)
                yield from _move_event(event, RunId(cohort, UNMATCHED_RUN))

    def _split_runs(self, min_occurred_at: int, max_occurred_at: int) -> list[_RunBuilder]:
        """Rebuild the runs that a change to events from `min_occurred_at` to `max_occurred_at` can affect."""
        events, restart_index, later_run_count = self._events, self._find_run_start_index(min_occurred_at), 0
        runs = [_RunBuilder(restart_index == 0, self._amount_tolerance)]
        for index in range(restart_index, len(events)):
            event = events[index]
            later_run_count += event.opens_run and event.occurred_at > max_occurred_at
            if runs[-1].is_closed_before(event):
                # The first later run may have been the subject's first. From the second on, nothing changes.
                if event.opens_run and later_run_count > 1:
                    break
                runs.append(_RunBuilder(False, self._amount_tolerance))
            runs[-1].add_event(event)
        return runs if runs[0].events else []

    def _find_run_start_index(self, timestamp: int) -> int:
        """Return the index of the first event of the last run that began before `timestamp`, or 0."""
        events = self._events
        index = max(bisect_left(events, (timestamp,), key=_get_sort_key) - 1, 0)
        while index > 0 and not events[index].opens_run:
            index -= 1
        while index > 0 and events[index - 1].run == events[index].run:
            index -= 1
        return index

    def _assign_run_id(self, run: _RunBuilder, used_ids: set[RunId]) -> RunId:
        """Return an id for `run` that is not in `used_ids`.

        It is one that a start of the run already has in its cohort, so that `overdue` is not repeated; else a new one.
        """
        if run.start is None or run.start.cohort is None:
            return self._get_fallback_run()
        cohort = run.start.cohort
        for event in run.events:
            if event.cohort and event.run and event.run.cohort == cohort and event.run not in used_ids:
                return event.run
        number = self.run_counts.get(cohort, 0)
        self.run_counts[cohort] = number + 1
        return RunId(cohort, number)


def _move_event(event: RunEvent, run_id: RunId) -> Iterator[Assignment]:
    """Set the run of `event` to `run_id`, and yield the entries that record the change, if it is one."""
    if event.run != run_id and not event.is_placeholder:
        if event.run is not None:
            yield event.row, Role.REASSIGNMENT, event.run
        yield event.row, Role.EVENT, run_id
    event.run = run_id
