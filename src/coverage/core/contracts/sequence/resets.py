"""Assigns runs and positions to the events of the streams that may have restarted, or whose wraparound is ambiguous.

Each decision depends on the earlier ones, so these streams are scanned once, one event at a time. The scan only
decides: `gap_detection.py` counts the events of all streams, in one columnar pass.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import NamedTuple

import polars as pl
from polars import col

from ....columnar.frames import concat_frames
from ....policy.contracts.sequence import Sequence
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ...entries import Role, build_role_column
from .ambiguities import AMBIGUITY_SCHEMA, Ambiguity
from .counters import MAX_INITIAL_NUMBERS, MAX_PROBABLE_JUMP, MAX_SHORT_JUMP, CounterRate, find_nearest_position
from .state import EVENT_COLUMNS, StreamState

RESTART_SCHEMA = {
    "stream": pl.UInt32(),
    **dict.fromkeys(("dated", "known_at", "record", "number", "after"), pl.Int64()),
}
_MAX_RESET_CANDIDATES = 16
_RUN_FIELDS = ("run", "began_at", "began_with", "previous_high")
_PROGRESS_FIELDS = ("low", "high", "high_at", "head", "head_at", "first", "shortest_interval")


@dataclass(frozen=True)
class ScanResult:
    """The output of `scan_streams`: each event's run and position, and the restarts and ambiguities found.

    An `event_index` identifies a row of `events`, or a stored candidate if it is negative. A reset candidate that
    begins a run is emitted again, with a new index.
    """

    events: pl.DataFrame
    """Columns: event_index, stream, run, position, ambiguous_record (of a new ambiguous gap), `EVENT_COLUMNS`."""
    stored_candidates: pl.DataFrame
    """The candidates of earlier steps, with their `event_index`."""
    candidates: pl.DataFrame
    """Columns: event_index, is_marked. Those that are still undecided, in order."""
    reassigned_events: pl.DataFrame
    """Columns: event_index, tick. The candidates that left their run for a new one."""
    new_runs: pl.DataFrame
    restarts: pl.DataFrame
    ambiguities: pl.DataFrame
    """The `AMBIGUITY` entries."""


class _SequenceEvent(NamedTuple):
    """One event in the scan: its input row index, sequence number, time, record, and declared first number."""

    row: int
    number: int
    occurred_at: int
    record: int
    says_first: int | None


class _ResetCandidate(NamedTuple):
    """A later event with a lower number, which is either a resend or the start of a new run."""

    event: _SequenceEvent
    position: int
    event_index: int
    is_marked: int | None
    """1 if it has an ambiguity entry."""


@dataclass(slots=True)
class _SequenceRun:
    """The mutable state of one run (a counter's numbers between two restarts), as stored in `StreamState.runs`."""

    run: int
    began_at: int
    began_with: int
    previous_high: int
    low: int = MAX_TIMESTAMP
    high: int = MIN_TIMESTAMP
    high_at: int = MIN_TIMESTAMP
    initial_position: int = MIN_TIMESTAMP  # stored as `head`
    initial_at: int = MIN_TIMESTAMP
    first: int = MAX_TIMESTAMP
    shortest_interval: int = MAX_TIMESTAMP
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """The expected ranges of positions: half-open, in order."""

    def get_rate(self, modulus: int | None) -> CounterRate:
        """Return the counter's rate between the run's initial and highest positions. It wraps at `modulus`, if set."""
        return CounterRate(
            self.high - self.initial_position, self.high_at - self.initial_at, self.shortest_interval, modulus
        )

    def add_gap(self, start_position: int, end_position: int) -> None:
        """Insert the range [`start_position`, `end_position`) into the sorted `gaps`, unless it is empty."""
        if start_position < end_position:
            insort(self.gaps, (start_position, end_position))

    def fill_gap(self, position: int) -> bool:
        """Remove `position` from the gaps, and return whether it was in one."""
        index = bisect_right(self.gaps, position, key=itemgetter(0)) - 1
        if index < 0 or position >= self.gaps[index][1]:
            return False
        low, high = self.gaps.pop(index)
        self.add_gap(low, position)
        self.add_gap(position + 1, high)
        return True

    def declare_first_number(self, first: int | None) -> None:
        """Lower the run's declared first number to `first`, and expect the positions from there to the lowest seen."""
        if first is not None and first < self.first:
            self.first = first
        if self.high > MIN_TIMESTAMP and self.first < self.low:
            self.add_gap(self.first, self.low)
            self.low = self.first

    def update_highest_position(self, position: int, event: _SequenceEvent) -> None:
        """Make `position`, that of `event`, the highest, and expect the positions that it skips."""
        elapsed = event.occurred_at - self.high_at
        if self.high == MIN_TIMESTAMP:
            self.low, self.initial_position, self.initial_at = position, position, event.occurred_at
        else:
            self.add_gap(self.high + 1, position)
            if elapsed >= 0:
                self.shortest_interval = min(self.shortest_interval, elapsed // (position - self.high))
        self.high = position
        if elapsed > 0:
            self.high_at = event.occurred_at
        self.declare_first_number(event.says_first)


@dataclass(slots=True)
class _ScanOutput:
    """Collects the row tuples that the scanners emit, from which `scan_streams` builds the frames of a `ScanResult`."""

    events: list[tuple[int, int, int | None, int, int | None]] = field(default_factory=list)
    """(row, run, position, tick, ambiguous_record) of each assignment. The list index is its `event_index`."""
    reassigned_events: list[tuple[int, int]] = field(default_factory=list)
    """(event_index, tick) of each reset candidate that was reassigned to a new run."""
    new_runs: list[tuple[int, ...]] = field(default_factory=list)
    """(stream, run, began_at, began_with, previous_high) of each run that the scan started."""
    restarts: list[tuple[int, ...]] = field(default_factory=list)
    """One tuple for each counter restart, with the columns of `RESTART_SCHEMA`."""
    ambiguities: list[tuple[int, ...]] = field(default_factory=list)
    """(stream, sign, dated, known_at, *`AMBIGUITY_SCHEMA`) of each ambiguity added (sign 1) or cancelled (-1)."""


class _StreamScanner:
    """Assigns each event of one stream to a run and a position, and detects counter restarts and wraparounds.

    The rules are specified under "Restarts" and "Wrapping counters" in docs/contracts/sequence.md.
    """

    def __init__(self, stream: int, rules: Sequence, output: _ScanOutput) -> None:
        self.runs: list[_SequenceRun] = []
        self.candidates: list[_ResetCandidate] = []
        self._stream, self._modulus, self._output = stream, rules.modulus, output
        self._fixed_first = rules.first if isinstance(rules.first, int) else None
        self._tick = MIN_TIMESTAMP

    def scan_event(self, event: _SequenceEvent, tick: int, is_declaration: bool = False) -> None:
        """Assign a run and a position to `event`, which is known at `tick`, and append the decisions to the output."""
        self._tick = tick
        run = self._find_run(event, is_declaration)
        if is_declaration:
            run.declare_first_number(event.says_first)
            self._emit_event(event, run, None)
        elif (position := self._compute_position(event, run)) > run.high:
            self._process_highest_number(event, run, position)
        else:
            self._process_lower_number(event, run, position)

    def _find_run(self, event: _SequenceEvent, is_declaration: bool) -> _SequenceRun:
        """Return the run during which `event` occurred.

        An event between two runs belongs to the later run if its number is lower than that run's first. A declaration
        (`is_declaration`) between two runs belongs to the earlier one.
        """
        if event.occurred_at >= self.runs[-1].began_at:
            return self.runs[-1]
        index = bisect_left(self.runs, event.occurred_at, key=attrgetter("run")) - 1
        run = self.runs[index]
        is_within = event.occurred_at >= run.began_at or (not is_declaration and event.number < run.began_with)
        return run if is_within else self.runs[index - 1]

    def _compute_position(self, event: _SequenceEvent, run: _SequenceRun) -> int:
        """Return the position of `event.number`: the one that the rate predicts, else the nearest possible one."""
        modulus, number = self._modulus, event.number
        if modulus is None or run.high == MIN_TIMESTAMP:
            return number
        rate, elapsed = run.get_rate(modulus), event.occurred_at - run.high_at
        jump = find_nearest_position(number, run.high, modulus) - run.high
        timed_jump = jump + modulus * round((rate.estimate_jump(elapsed) - jump) / modulus)
        if (
            timed_jump != jump
            and run.high + timed_jump >= run.initial_position
            and rate.predicts_jump(timed_jump, elapsed)
        ):
            return run.high + timed_jump
        only_restart_fits = number < jump and elapsed > 0 and rate.excludes_jump(jump, elapsed)
        if only_restart_fits and not rate.excludes_jump(number, elapsed):
            return run.high + jump - modulus
        return run.high + jump

    def _process_highest_number(self, event: _SequenceEvent, run: _SequenceRun, position: int) -> None:
        """Make `position` the highest of `run`, and emit `event`.

        Emits an ambiguity if the jump has two interpretations. Reset candidates that did not occur after `event` are
        resolved as resends, unless `event` may continue them.
        """
        jump, ambiguous_record = position - run.high, None
        earlier_candidates = self._pop_earlier_candidates(event) if run is self.runs[-1] else []
        if run.high > MIN_TIMESTAMP and (jump > 1 or earlier_candidates):
            ambiguity = self._classify_jump(event, run, jump, earlier_candidates)
            if ambiguity != Ambiguity.RESTART_OVERTAKES:
                self._resolve_candidates(earlier_candidates, run)
            if ambiguity:
                # Late numbers that fill the gap resolve the ambiguity, unless it concerns numbers outside the gap.
                is_resolvable = jump > (self._modulus or 0) if ambiguity == Ambiguity.WHOLE_CYCLES else jump > 1
                ambiguous_record = event.record if is_resolvable else None
                self._emit_ambiguity(ambiguity, event, run, count=jump - 1 if is_resolvable else 1)
        run.update_highest_position(position, event)
        self._emit_event(event, run, position, ambiguous_record)

    def _pop_earlier_candidates(self, event: _SequenceEvent) -> list[_ResetCandidate]:
        """Remove and return the reset candidates that occurred at or before `event`."""
        earlier_candidates = [
            candidate for candidate in self.candidates if candidate.event.occurred_at <= event.occurred_at
        ]
        if earlier_candidates:
            self.candidates = [candidate for candidate in self.candidates if candidate not in earlier_candidates]
        return earlier_candidates

    def _classify_jump(
        self, event: _SequenceEvent, run: _SequenceRun, jump: int, earlier_candidates: list[_ResetCandidate]
    ) -> Ambiguity | None:
        """Return why `event`, which is `jump` positions above the highest of `run`, is ambiguous; None if it is not.

        `earlier_candidates` are the reset candidates that occurred at or before `event`.
        """
        modulus, number = self._modulus, event.number
        rate, elapsed = run.get_rate(modulus), event.occurred_at - run.high_at
        is_predicted = rate.predicts_jump(jump, elapsed)
        # A jump of exactly 1 is unlikely after a restart, so it is ambiguous only after a longer interval.
        margin = MAX_SHORT_JUMP if jump == 1 else 0
        for start in (candidate.event.number for candidate in earlier_candidates):
            restart_fits = (
                self._is_initial_number(start) and start < number and rate.allows_jump(number - start + margin, elapsed)
            )
            if restart_fits and not is_predicted:
                return Ambiguity.RESTART_OVERTAKES
        if jump == 1:
            return None
        if modulus:
            if jump > modulus or rate.estimate_jump(elapsed) >= jump + 0.75 * modulus:
                return Ambiguity.WHOLE_CYCLES
            wraps_to_initial = jump > MAX_SHORT_JUMP and number < jump and self._is_initial_number(number)
            if wraps_to_initial and not (is_predicted and number > 1):
                return Ambiguity.RESTART_OR_WRAP
        if run.previous_high > MIN_TIMESTAMP:
            previous_jump = self._wrap_position(run.previous_high - run.high)
            is_short_run = run.high - run.initial_position < _MAX_RESET_CANDIDATES
            if 0 < previous_jump < jump <= previous_jump + MAX_SHORT_JUMP and (is_short_run or jump > MAX_SHORT_JUMP):
                return Ambiguity.PREVIOUS_RUN_RESUMES
        return None

    def _process_lower_number(self, event: _SequenceEvent, run: _SequenceRun, position: int) -> None:
        """Emit `event`, whose `position` is not above the highest of `run`.

        It starts a new run if it confirms a restart. Otherwise it fills a gap, lowers `run.low` or is a duplicate, and
        it becomes a reset candidate if it occurred after the highest number and fills no gap.
        """
        is_later = event.occurred_at > run.high_at
        may_be_reset = is_later and position < run.high and run is self.runs[-1]
        if may_be_reset and self.candidates and self._confirms_restart(event, run, position):
            self._start_run(event, run, position)
            return
        fills_gap = run.fill_gap(position)
        if position < run.low:
            if not is_later:
                run.add_gap(position + 1, run.low)
            run.low = position
        event_index = self._emit_event(event, run, position)
        repeats_candidate = self.candidates and self.candidates[-1].position == position
        if may_be_reset and not fills_gap and not repeats_candidate:
            # The ambiguity of a candidate that exceeds the limit is never resolved.
            self.candidates = [*self.candidates, _ResetCandidate(event, position, event_index, 1)][
                -_MAX_RESET_CANDIDATES:
            ]
            self._emit_ambiguity(Ambiguity.RESET_CANDIDATE, event, run)

    def _confirms_restart(self, event: _SequenceEvent, run: _SequenceRun, position: int) -> bool:
        """Return whether `event` continues the latest candidate more plausibly than it belongs to `run`."""
        latest = self.candidates[-1]
        jump, elapsed = position - latest.position, event.occurred_at - latest.event.occurred_at
        if elapsed < 0:
            return jump == -1
        if jump == 1:
            return True
        has_initial = any(self._is_initial_number(candidate.event.number) for candidate in self.candidates)
        has_time = jump <= MAX_SHORT_JUMP or run.get_rate(self._modulus).allows_jump(jump, elapsed)
        return has_initial and has_time and 1 < jump < run.high - position

    def _start_run(self, event: _SequenceEvent, previous_run: _SequenceRun, position: int) -> None:
        """Start the run that follows `previous_run`, with `event` and the reset candidates that are in order with it.

        `position` is that of `event` in `previous_run`. Emits a restart, or an ambiguity if the counter may have
        wrapped instead. Clears all reset candidates.
        """
        members = []
        for candidate in self.candidates:
            is_earlier = candidate.event.occurred_at <= event.occurred_at
            if candidate.position < position if is_earlier else candidate.position > position:
                members.append((candidate.position, candidate.event))
                self._output.reassigned_events.append((candidate.event_index, self._tick))
        self._resolve_candidates(self.candidates, previous_run)
        self.candidates = []
        events = [member for _, member in sorted([*members, (position, event)], key=itemgetter(0))]
        first_event, previous_high = events[0], self._wrap_position(previous_run.high)
        if self._may_be_outage(first_event, previous_run):
            self._emit_ambiguity(Ambiguity.RESTART_OR_WRAP, first_event, previous_run)
        else:
            restart = (first_event.occurred_at, self._tick, first_event.record, first_event.number, previous_high)
            self._output.restarts.append((self._stream, *restart))
        identity = (
            previous_run.high_at,
            min(member.occurred_at for member in events),
            first_event.number,
            previous_high,
        )
        self.runs.append(
            _SequenceRun(*identity, first=MAX_TIMESTAMP if self._fixed_first is None else self._fixed_first)
        )
        self._output.new_runs.append((self._stream, *identity))
        for member in events:
            self.scan_event(member, self._tick)

    def _may_be_outage(self, first_event: _SequenceEvent, run: _SequenceRun) -> bool:
        """Return whether a wrapping counter may have reached `first_event` of a new run without a restart."""
        if self._modulus is None:
            return False
        rate, elapsed = run.get_rate(self._modulus), first_event.occurred_at - run.high_at
        jump = self._wrap_position(first_event.number - run.high)
        if rate.excludes_jump(jump, elapsed):
            return False
        return not self._is_initial_number(first_event.number) or (
            jump <= MAX_PROBABLE_JUMP and rate.allows_jump(jump, elapsed)
        )

    def _resolve_candidates(self, candidates: list[_ResetCandidate], run: _SequenceRun) -> None:
        """Emit the entries that cancel the ambiguity of `candidates`."""
        for candidate in candidates:
            if candidate.is_marked:
                self._emit_ambiguity(Ambiguity.RESET_CANDIDATE, candidate.event, run, sign=-1)

    def _is_initial_number(self, number: int) -> bool:
        """Return whether `number` is one that the counter emits soon after a restart."""
        return number < (self._fixed_first or 0) + MAX_INITIAL_NUMBERS

    def _wrap_position(self, position: int) -> int:
        """Return `position` modulo the counter's modulus, or unchanged if the counter does not wrap."""
        return position % self._modulus if self._modulus else position

    def _emit_event(
        self, event: _SequenceEvent, run: _SequenceRun, position: int | None, ambiguous_record: int | None = None
    ) -> int:
        """Append the decision for `event` to the output, and return its `event_index`."""
        self._output.events.append((event.row, run.run, position, self._tick, ambiguous_record))
        return len(self._output.events) - 1

    def _emit_ambiguity(
        self, kind: Ambiguity, event: _SequenceEvent, run: _SequenceRun, count: int = 1, sign: int = 1
    ) -> None:
        """Append an ambiguity of `kind` for `event` in `run` to the output.

        `count` is the amount that later entries must cancel to resolve it. `sign` is 1 to add it, and -1 to cancel it.
        """
        ambiguity_fields = (kind.value, event.record, count, event.number, self._wrap_position(run.high))
        self._output.ambiguities.append((self._stream, sign, event.occurred_at, self._tick, *ambiguity_fields))


def scan_streams(events: pl.DataFrame, streams: StreamState, rules: Sequence) -> ScanResult:
    """Return the run and position of each of `events`, which have `stream` and `EVENT_COLUMNS` and are in order.

    `streams` must have a run for each of their streams.
    """
    output = _ScanOutput()
    stored = streams.reset_candidates.with_columns(event_index=pl.int_range(pl.len()) - pl.len())
    inputs = concat_frames(
        [stored.select("stream", *EVENT_COLUMNS), events.select("stream", *EVENT_COLUMNS)]
    ).with_row_index("row")
    scanners = _restore_scanners(streams, stored.with_row_index("row"), rules, output)
    new_events = inputs[stored.height :].select("stream", "known_at", *_SequenceEvent._fields)
    for stream, tick, *fields in new_events.iter_rows():
        scanners[stream].scan_event(_SequenceEvent(*fields), tick, is_declaration=fields[1] is None)
    decisions = _build_frame(output.events, "row", "run", "position", "tick", "ambiguous_record")
    counted = inputs[decisions["row"]].drop("row").hstack(decisions.drop("row"))
    counted = counted.with_columns(
        arrived_at=pl.coalesce("arrived_at", pl.when(col("tick") > col("known_at")).then("known_at")),
        known_at="tick",
        event_index=pl.int_range(pl.len()),
    )
    undecided = [
        (candidate.event_index, candidate.is_marked)
        for scanner in scanners.values()
        for candidate in scanner.candidates
    ]
    ambiguities = _build_frame(output.ambiguities, "stream", "sign", "dated", "known_at", *AMBIGUITY_SCHEMA)
    return ScanResult(
        events=counted.drop("tick"),
        stored_candidates=stored,
        candidates=_build_frame(undecided, "event_index", "is_marked"),
        reassigned_events=_build_frame(output.reassigned_events, "event_index", "tick"),
        new_runs=_build_frame(output.new_runs, "stream", *_RUN_FIELDS),
        restarts=_build_frame(output.restarts, *RESTART_SCHEMA),
        ambiguities=ambiguities.with_columns(build_role_column(Role.AMBIGUITY), col("sign").cast(pl.Int8)),
    )


def _restore_scanners(
    streams: StreamState, candidates: pl.DataFrame, rules: Sequence, output: _ScanOutput
) -> dict[int, _StreamScanner]:
    """Return a scanner for each of `streams`, with its runs, its latest run's expected gaps and its `candidates`."""
    scanners = {stream: _StreamScanner(stream, rules, output) for stream in streams.runs["stream"].unique()}
    for stream, *fields in streams.runs.sort("run").select("stream", *_RUN_FIELDS, *_PROGRESS_FIELDS).iter_rows():
        scanners[stream].runs.append(_SequenceRun(*fields))
    expected_gaps = streams.gaps.drop_nulls("dated").sort("low")
    for stream, run, low, high in expected_gaps.select("stream", "run", "low", "high").iter_rows():
        if (latest := scanners[stream].runs[-1]).run == run:
            latest.gaps.append((low, high))
    candidate_rows = candidates.select("stream", "position", "event_index", "is_marked", *_SequenceEvent._fields)
    for stream, position, event_index, is_marked, *fields in candidate_rows.iter_rows():
        scanners[stream].candidates.append(_ResetCandidate(_SequenceEvent(*fields), position, event_index, is_marked))
    return scanners


def _build_frame(rows: Iterable[tuple[int | None, ...]], *names: str) -> pl.DataFrame:
    """Return `rows` as a frame of the integer columns `names`."""
    schema = {name: pl.UInt32 if name == "stream" else pl.Int64 for name in names}
    return pl.DataFrame(rows, schema, orient="row")
