"""A reference model of docs/contracts/sequence.md. It shares no code with the engine.

At every tick it walks each stream from its first event, one number at a time.
"""

import math
from collections import defaultdict
from fractions import Fraction

from tests.reference_model.core import compute_verdict, is_known_by


class CounterRunModel:
    """One run of a counter: its events between two restarts."""

    def __init__(self, first, last, after=-math.inf, began_at=-math.inf, began_with=None):
        self.first, self.last, self.after, self.began_at, self.began_with = first, last, after, began_at, began_with
        self.seen, self.gaps = set(), {}  # a gap is a position, and the window that expects it or None
        self.high = self.first_window = self.last_window = self.previous_high = None
        self.high_at = self.last_at = -math.inf
        self.reset_candidates = []
        self.intervals = []  # microseconds for each number, from one highest to the next
        self.high_marks = []  # each highest position so far, with the running maximum of their times

    def estimate_jump(self, event):
        """Return how many numbers the mean rate predicts between the highest position and `event`."""
        (first_position, first_at), (high, high_at) = self.high_marks[0], self.high_marks[-1]
        return (
            (Fraction(event["occurred"]) - high_at) * (high - first_position) / (high_at - first_at)
            if high_at > first_at
            else 0
        )

    def get_shortest_interval(self):
        """Return the shortest time per number in microseconds, or None with too few numbers."""
        if self.high - self.high_marks[0][0] < 4:
            return None
        return min(self.intervals, default=math.inf)

    def is_jump_impossible(self, jump, event):
        shortest = self.get_shortest_interval()
        return shortest is not None and jump > 8 and (jump - 8) * shortest > (event["occurred"] - self.high_at) * 10**6

    def is_jump_predicted(self, jump, event, modulus):
        shortest = self.get_shortest_interval() if modulus else None
        (first_position, first_at), (high, high_at) = self.high_marks[0], self.high_marks[-1]
        if (
            shortest is None
            or high_at == first_at
            or (high_at - first_at) * 10**6 / (high - first_position) > 4 * shortest
        ):
            return False
        return abs(self.estimate_jump(event) - jump) <= min(2 + abs(jump) / 16, modulus / 16)

    def contains_event(self, event):
        is_lower = "sequence" in event and self.began_with is not None and event["sequence"] < self.began_with
        return event["occurred"] >= self.began_at or (event["occurred"] > self.after and is_lower)

    def get_lowest_position(self):
        return min([*self.seen, *self.gaps])

    def get_trailing_gap(self):
        """Return the missing positions after the highest one, or None if the last number is unknown."""
        if self.last is None or self.last_window is None or (self.seen and self.last < self.high):
            return None
        start = self.high + 1 if self.seen else self.last if self.first is None else self.first
        return range(start, self.last + 1)


class StreamModel:
    """The runs, gaps and ambiguities of one numbered stream."""

    def __init__(self, contract):
        self.contract, self.runs = contract, [CounterRunModel(contract.first, contract.last)]
        self.assignments = {}  # by the event's index in the input: its window, and what it counts as
        self.bounded, self.restarts = set(), []
        self.ambiguities = {}  # by event and kind: the window, and the run and positions that would resolve it

    def locate_number(self, run, event):
        modulus, number = self.contract.modulus, event["sequence"]
        if modulus is None or run.high is None:
            return number
        ahead, estimate = (number - run.high) % modulus, int(run.estimate_jump(event))
        is_behind = ahead > modulus // 2 or (number < 8 and ahead > 256)
        for jump in (ahead + cycles * modulus for cycles in range(estimate // modulus - 1, estimate // modulus + 2)):
            is_other = jump != (ahead - modulus if is_behind else ahead)
            if is_other and run.high + jump >= run.high_marks[0][0] and run.is_jump_predicted(jump, event, modulus):
                return run.high + jump
        if number < ahead and event["occurred"] > run.high_at and not run.is_jump_impossible(number, event):
            is_behind |= run.is_jump_impossible(ahead, event)
        return run.high + (ahead - modulus if is_behind else ahead)

    def is_initial(self, event):
        return event["sequence"] < (self.contract.first or 0) + 8

    def add_ambiguity(self, event, kind, run=None, positions=None):
        self.ambiguities[event["n"], kind] = self.contract.get_window_start(event["occurred"]), run, positions

    def find_unresolved(self, window):
        return {
            name
            for name, (expecting_window, run, positions) in self.ambiguities.items()
            if expecting_window == window and (not positions or any(position in run.gaps for position in positions))
        }

    def classify_jump(self, run, event, position):
        """Resolve the reset candidates before a new highest `position`, and record whether its jump is ambiguous."""
        modulus, number, jump = self.contract.modulus, event["sequence"], position - run.high
        estimate, skipped = run.estimate_jump(event), range(run.high + 1, position)
        is_predicted = run.is_jump_predicted(jump, event, modulus)
        passed = [candidate for _, candidate in run.reset_candidates if candidate["occurred"] <= event["occurred"]]
        run.reset_candidates = [
            (other_position, candidate) for other_position, candidate in run.reset_candidates if candidate not in passed
        ]
        since_restart = [number - candidate["sequence"] for candidate in passed if self.is_initial(candidate)]
        if not is_predicted and any(
            distance > 0 and estimate >= 0.75 * (distance + (8 if jump == 1 else 0)) for distance in since_restart
        ):
            self.add_ambiguity(event, "other", run, skipped)
            return
        for candidate in passed:
            del self.ambiguities[candidate["n"], "reset_candidate"]
        if jump == 1:
            return
        if modulus and jump <= modulus and estimate >= jump + 0.75 * modulus:
            self.add_ambiguity(event, "other")
            return
        may_be_restart = jump > 8 and number < jump and self.is_initial(event) and (number <= 1 or not is_predicted)
        # The previous run's highest is among the last 8 numbers that were skipped.
        last_skipped = [other_position % modulus if modulus else other_position for other_position in skipped[-8:]]
        may_resume = run.previous_high in last_skipped and (jump > 8 or run.high - run.high_marks[0][0] < 16)
        if may_resume or (modulus and (jump > modulus or may_be_restart)):
            self.add_ambiguity(event, "other", run, skipped)

    def process_event(self, event):
        run = next(run for run in reversed(self.runs) if run.contains_event(event))
        if event["type"] == "Declared":
            if not run.seen:
                run.last_window = self.contract.get_window_start(event["occurred"])
            self.apply_declaration(run, event)
            self.assignments[event["n"]] = run.last_window, "declaration"
        else:
            self.count_event(run, event, self.locate_number(run, event))
        if run.get_trailing_gap() is not None:
            self.bounded.add(run.last_window)

    def apply_declaration(self, run, event):
        if self.contract.first is None and "first" in event:
            run.first = min(event["first"], math.inf if run.first is None else run.first)
        if self.contract.last is None and "last" in event and event["occurred"] >= run.last_at:
            run.last, run.last_at = event["last"], event["occurred"]
        if run.seen and run.first is not None:
            run.gaps |= dict.fromkeys(range(run.first, run.get_lowest_position()), run.first_window)

    def count_event(self, run, event, position):
        window, is_later = self.contract.get_window_start(event["occurred"]), event["occurred"] > run.high_at
        if run.high is None or position > run.high:
            if run.high is None:
                run.first_window = window
            else:
                self.classify_jump(run, event, position)
                run.gaps |= dict.fromkeys(range(run.high + 1, position), window)
                if event["occurred"] >= run.high_at:
                    run.intervals.append(int((event["occurred"] - run.high_at) * 10**6) // (position - run.high))
            if event["occurred"] >= run.high_at:
                run.high_at, run.last_window = event["occurred"], window
            run.high = position
            run.high_marks.append((position, Fraction(run.high_at)))
            run.seen.add(position)
            self.apply_declaration(run, event)
            self.assignments[event["n"]] = window, "event"
            return
        is_lower = run is self.runs[-1] and is_later and position < run.high
        if is_lower and run.reset_candidates and self.is_restart_confirmed(run, event, position):
            self.start_new_run(run, event, position)
            return
        run.gaps |= dict.fromkeys(range(position + 1, run.get_lowest_position()), None if is_later else window)
        expecting_window = run.gaps.pop(position, None)
        self.assignments[event["n"]] = (
            window if expecting_window is None else expecting_window,
            "duplicate" if position in run.seen else "event",
        )
        run.seen.add(position)
        if (
            is_lower
            and expecting_window is None
            and (not run.reset_candidates or run.reset_candidates[-1][0] != position)
        ):
            run.reset_candidates = [*run.reset_candidates[-15:], (position, event)]
            self.add_ambiguity(event, "reset_candidate")

    def is_restart_confirmed(self, run, event, position):
        other_position, latest = run.reset_candidates[-1]
        jump, elapsed = position - other_position, event["occurred"] - latest["occurred"]
        if (jump == 1 and elapsed >= 0) or (jump == -1 and elapsed < 0):
            return True
        has_time = jump <= 8 or run.estimate_jump(event) - run.estimate_jump(latest) >= 0.75 * jump
        is_nearer = elapsed >= 0 and 0 < jump < run.high - position
        return is_nearer and has_time and any(self.is_initial(candidate) for _, candidate in run.reset_candidates)

    def start_new_run(self, run, event, position):
        def is_in_order(other_position, candidate):
            return (
                other_position < position if candidate["occurred"] <= event["occurred"] else other_position > position
            )

        adopted = [
            (other_position, candidate)
            for other_position, candidate in run.reset_candidates
            if is_in_order(other_position, candidate)
        ]
        for _, candidate in run.reset_candidates:
            del self.ambiguities[candidate["n"], "reset_candidate"]
        run.reset_candidates = []
        events = [run_event for _, run_event in sorted([*adopted, (position, event)], key=lambda pair: pair[0])]
        first_event, modulus, may_be_outage = events[0], self.contract.modulus, False
        if modulus and not run.is_jump_impossible(ahead := (first_event["sequence"] - run.high) % modulus, first_event):
            may_be_outage = not self.is_initial(first_event) or (
                ahead <= 256 and run.estimate_jump(first_event) >= 0.75 * ahead
            )
        if may_be_outage:
            self.add_ambiguity(first_event, "other")
        else:
            self.restarts.append(event["n"])
        began_at = min(run_event["occurred"] for run_event in events)
        self.runs.append(
            CounterRunModel(self.contract.first, self.contract.last, run.high_at, began_at, first_event["sequence"])
        )
        self.runs[-1].previous_high = run.high % modulus if modulus else run.high
        for run_event in events:
            self.process_event(run_event)

    def list_missing_numbers(self, window):
        gaps = [
            position
            for run in self.runs
            for position, expecting_window in run.gaps.items()
            if expecting_window == window
        ]
        tails = [
            position for run in self.runs if run.last_window == window for position in run.get_trailing_gap() or ()
        ]
        modulus = self.contract.modulus
        return sorted(position % modulus if modulus else position for position in gaps + tails)


class SequenceModel:
    """Reference model of a sequence contract."""

    def __init__(self, delay, window, first=None, last=None, modulus=None):
        """`first` and `last` are the fixed ones; a record may declare the others."""
        self.delay, self.window, self.first, self.last = delay, window, first, last
        self.modulus, self.streams = modulus, {}
        self.opened, self.restarts, self.reported_ambiguities = defaultdict(set), set(), set()

    def get_window_start(self, time):
        return int(time // self.window * self.window)

    def walk_stream(self, events):
        """Return the `StreamModel` of `events`. It is cached, since most ticks add no event."""
        key = tuple(event["n"] for event in events)
        if key not in self.streams:
            self.streams[key] = StreamModel(self)
            for event in events:
                self.streams[key].process_event(event)
        return self.streams[key]

    def compute_scopes(self, known, start, opened_until):
        members, scopes = defaultdict(list), {}
        for index, record in enumerate(known.records):
            if record["type"] != "Retracted":
                subject, session = record["subject"], record.get("session", "")
                group = f"{subject}/{session}" if session or "/" in subject else subject
                members[record.get("tenant"), group].append(record | {"n": index})
        for name, records in members.items():
            stream = self.walk_stream(known.filter_effective(records))
            self.restarts |= set(stream.restarts)
            by_window = defaultdict(list)
            for record in records:
                window, counts_as = stream.assignments.get(
                    record["n"], (self.get_window_start(record["occurred"]), None)
                )
                if record["type"] != "Declared":
                    by_window[window].append(
                        record | ({"disposition": "duplicate"} if counts_as == "duplicate" else {})
                    )
                if record["type"] != "Declared" or counts_as:
                    self.opened[name].add(window)
            for window in self.opened[name]:
                scopes[*name, window] = self.assess_scope(by_window[window], known, window, stream)
        return scopes

    def assess_scope(self, records, known, window, stream):
        events, missing, deadline = (
            known.filter_effective(records),
            stream.list_missing_numbers(window),
            window + self.window,
        )
        ambiguities = stream.find_unresolved(window)
        expected = None if ambiguities else len(events) + len(missing)
        if known.tick >= deadline + self.delay:
            self.reported_ambiguities |= ambiguities
        return {
            "deadline": deadline,
            "verdict": compute_verdict(expected, len(events)),
            "expected": expected,
            "observed": len(events),
            "observed_by_deadline": sum(event["occurred"] <= deadline for event in events),
            "known_by_deadline": sum(is_known_by(event, deadline) for event in events),
            "denominator": "declared" if window in stream.bounded else "learned",
            "missing_items": [] if ambiguities else missing,
            "readings": missing,  # triggers a correction, also while the verdict is unknown
            **known.count_records(records, deadline, math.ceil(deadline + self.delay)),
        }
