"""Reference models of lifecycles and recurring rosters, for `compute_history`. They share no code with the engine."""

import math
from collections import Counter, defaultdict
from fractions import Fraction

from tests.reference_model.core import PopulationModel, compute_verdict, find_tie, is_known_by, select_final_event


class LifecycleModel:
    """Reference model of a lifecycle contract.

    Call `compute_scopes` for each tick in order, since a retracted event stays in the run that it was in.
    """

    def __init__(self, delay, window, within, grace, tolerance=None, grouped=False):
        self.delay, self.window, self.within, self.grace = delay, window, within, grace
        self.tolerance, self.grouped = tolerance, grouped
        self.overdue, self.unstarted = {}, {}
        """By tick: the runs that are overdue, and the events that have no start."""
        self.unmatched = defaultdict(set)
        """By tick: (subject, cohort, index) of each event that follows a finished run."""
        self.run_by_record = {}
        """By a record's index: its run, as (subject, cohort, number)."""
        self.run_counts = defaultdict(Counter)
        """By tenant and subject: how many runs it has had in each cohort."""
        self.latest_deadlines, self.tied_at = {}, {}

    def get_cohort(self, start):
        group = start["group"] if self.grouped else None
        return start.get("tenant"), group, int(start["occurred"] // self.window * self.window)

    def compute_scopes(self, known, start, opened_until):
        subjects, members = defaultdict(list), defaultdict(list)
        self.overdue[known.tick], self.unstarted[known.tick] = set(), []
        for index, record in enumerate(known.records):
            if record["type"] != "Retracted":
                subjects[record.get("tenant"), record["subject"]].append(record | {"index": index})
        for key, records in subjects.items():
            starts = [
                record for record in records if record["type"] == "Ordered" and record["disposition"] == "accepted"
            ]
            first = min(starts, key=lambda record: (record["known"], record["occurred"]), default=None)
            assignable = []
            for record in records:
                if record["type"] == "Ordered" and (first is None or record["known"] < first["known"]):
                    members[self.get_cohort(record)].append(record)
                elif first:
                    assignable.append(record)
                else:
                    self.unstarted[known.tick] += known.filter_effective([record])
            if first:
                self.run_counts[key][self.get_cohort(first)] += 0
                self.assign_runs(key, assignable, known)
            for record in assignable:
                members[self.run_by_record[record["index"]][1]].append(record)
        scopes = {*members, *self.latest_deadlines}
        return {scope: self.assess_scope(scope, members[scope], known) for scope in scopes}

    def split_runs(self, events):
        """Return each run's events, with the unmatched events that follow it."""
        runs = [([], [])]
        for event in events:
            run, unmatched = runs[-1]
            start = next((other for other in run if other["type"] == "Ordered"), None)
            has_outcome = start and self.compute_outcome(start, filter_terminal_events(run), run)
            has_expired = start and event["occurred"] > self.get_deadline(start) + self.grace
            if event["type"] == "Ordered" and (has_outcome or has_expired) and event["occurred"] > start["occurred"]:
                runs.append(([event], []))
            elif event["type"] != "Ordered" and has_outcome and has_expired and len(runs) > 1:
                unmatched.append(event)
            else:
                run.append(event)
        return runs

    def assign_runs(self, key, records, known):
        events = sorted(
            known.filter_effective(records), key=lambda event: (event["occurred"], event["type"] != "Ordered")
        )
        counts, assigned_runs = self.run_counts[key], []
        for run, unmatched in self.split_runs(events):
            starts = [event for event in run if event["type"] == "Ordered"]
            if starts:
                cohort = self.get_cohort(starts[0])
                earlier = [
                    self.run_by_record[start["index"]] for start in starts if start["index"] in self.run_by_record
                ]
                reusable = [name for name in earlier if name[1] == cohort and name not in assigned_runs]
                assigned_runs.append(reusable[0] if reusable else (key[1], cohort, counts[cohort]))
                counts[cohort] += 1
            else:
                cohort = max(counts, key=lambda cohort: (cohort[2], cohort[1]))
                assigned_runs.append((key[1], cohort, 0))
                counts[cohort] += 1
            self.run_by_record |= {event["index"]: assigned_runs[-1] for event in run}
            for event in unmatched:
                own_cohort = (*cohort[:2], int(event["occurred"] // self.window * self.window))
                counts[own_cohort] += 0
                self.run_by_record[event["index"]] = (key[1], own_cohort, "unmatched")
                self.unmatched[known.tick].add((key[1], own_cohort, event["index"]))
        for record in records:
            preceding = [event for event in events if event["occurred"] <= record["occurred"]]
            run = self.run_by_record[preceding[-1]["index"]] if preceding else assigned_runs[0]
            self.run_by_record.setdefault(record["index"], run)

    def get_deadline(self, start):
        return start.get("deadline", start["occurred"] + self.within)

    def get_deciding_ends(self, start, ends):
        """Return the ends among which the latest gives the outcome, or None if their amounts are too much."""
        if self.tolerance is None:
            return ends
        amounts = [Fraction(end["amount"]) for end in ends if "amount" in end]
        value = Fraction(start["amount"])
        excess = (sum(amounts) - value) * (-1 if value < 0 else 1)
        if not amounts or excess < -Fraction(self.tolerance):
            return [end for end in ends if "amount" not in end]
        return None if excess > Fraction(self.tolerance) else ends

    def compute_outcome(self, start, ends, events):
        if (ends := self.get_deciding_ends(start, ends)) is None:
            return "mismatched"
        return select_final_event(ends, events)["type"].lower() if ends else None

    def assess_scope(self, scope, records, known):
        events, window_end = known.filter_effective(records), scope[2] + self.window
        outcomes, on_time, known_on_time, unexpected, redispatches, shipped = {}, 0, 0, 0, 0, 0
        self.latest_deadlines.setdefault(scope, window_end)
        for run in {self.run_by_record[event["index"]] for event in events}:
            subject_events = [event for event in events if self.run_by_record[event["index"]] == run]
            if not (starts := [event for event in subject_events if event["type"] == "Ordered"]):
                unexpected += 1
                continue
            start = min(starts, key=lambda event: event["occurred"])
            ends, deadline = filter_terminal_events(subject_events), self.get_deadline(start)
            self.latest_deadlines[scope] = max(self.latest_deadlines[scope], deadline)
            outcomes[run] = self.compute_outcome(start, ends, subject_events)
            on_time_ends = [end for end in ends if end["occurred"] <= deadline]
            is_on_time = bool(outcomes[run] and self.compute_outcome(start, on_time_ends, subject_events))
            known_ends = [end for end in ends if is_known_by(end, deadline)]
            on_time += is_on_time
            known_on_time += bool(is_on_time and self.compute_outcome(start, known_ends, subject_events))
            redispatches += len(starts) - 1
            shipped += any(event["type"] == "Shipped" for event in subject_events)
            if not outcomes[run] and known.tick >= deadline + self.delay:
                self.overdue[known.tick].add(run)
            if (deciding := self.get_deciding_ends(start, ends)) and (position := find_tie(deciding, subject_events)):
                self.tied_at.setdefault((*run, position), known.tick)
        names = ["paid", "cancelled"] + ([] if self.tolerance is None else ["mismatched"])
        missing = sorted(subject for (subject, *_), outcome in outcomes.items() if outcome is None)
        return {
            "window_end": window_end,
            "deadline": self.latest_deadlines[scope],
            "verdict": compute_verdict(len(outcomes) or None, len(outcomes) - len(missing)),
            "expected": len(outcomes) or None,
            "observed": len(outcomes) - len(missing),
            "observed_by_deadline": on_time,
            "known_by_deadline": known_on_time,
            "outcomes": {name: list(outcomes.values()).count(name) for name in names},
            "stages": {"shipped": shipped},
            "unexpected": unexpected,
            "redispatches": redispatches,
            "missing_items": missing,
            **known.count_records(records, window_end, window_end + self.delay),
        }

    def list_findings(self, lateness):
        """Yield (tick, kind, subject) for each finding. Call it after `compute_history`."""
        before, unmatched_since = set(), {}
        for tick, overdue in self.overdue.items():
            unmatched_since = {event: unmatched_since.get(event, tick) for event in self.unmatched[tick]}
            for (subject, cohort, _), since in unmatched_since.items():
                if tick == max(since, min(since, cohort[2] + self.window + self.delay) + lateness):
                    yield tick, "unmatched", subject
            yield from ((tick, "overdue", subject) for subject, *_ in overdue - before)
            timed_out = [event for event in self.unstarted[tick] if event["known"] + lateness == tick]
            yield from ((tick, "unmatched", event["subject"]) for event in timed_out)
            before = overdue
        yield from ((tick, "outcome_conflict", subject) for (subject, *_), tick in self.tied_at.items())


def filter_terminal_events(events):
    return [event for event in events if event["type"] in ("Paid", "Cancelled")]


class WindowedPopulationModel(PopulationModel):
    """Reference model of a population contract whose roster is due in every window."""

    def __init__(self, delay, window, due, roster, by_period):
        """`roster` lists (tenant, subject, valid_from, valid_to)."""
        super().__init__(delay)
        self.window, self.due, self.roster, self.by_period = window, due, roster, by_period

    def get_window_start(self, time):
        return int(time // self.window * self.window)

    def compute_scopes(self, known, start, opened_until):
        members, clock = defaultdict(list), math.ceil(opened_until)
        has_tenants = any(tenant for tenant, *_ in self.roster)
        for record in known.records:
            if record["type"] != "Retracted":
                window = self.get_window_start(record["period" if self.by_period else "occurred"])
                members[record["tenant"] if has_tenants else None, None, window].append(record)
        due_windows = range(self.get_window_start(start), clock + 1, self.window)
        if self.by_period:
            due_windows = [window for window in due_windows if window + self.window <= clock]
        else:
            due_windows = [window for window in due_windows if window < clock or window <= start]
        scopes = {}
        for scope in {*members, *((tenant, None, window) for tenant, *_ in self.roster for window in due_windows)}:
            tenant, _, window = scope
            deadline, records = window + self.window + self.due, members.get(scope, [])
            expected_subjects = [
                subject
                for row_tenant, subject, low, high in self.roster
                if row_tenant == tenant and low <= window and window + self.window <= high
            ]
            reported = deadline >= start and any(
                r["disposition"] == "accepted" and r["known"] >= window for r in records
            )
            declared = (
                {"subjects": expected_subjects} if expected_subjects and (window in due_windows or reported) else {}
            )
            is_after_end = known.input_end is not None and window > known.input_end
            if declared or records:
                declared = {} if is_after_end else declared
                declaration = {
                    "type": "Declared",
                    "disposition": "accepted",
                    "id": None,
                    "occurred": 0,
                    "deadline": deadline,
                }
                scopes[scope] = self.assess_scope([declaration | declared, *records], known)
                scopes[scope]["is_void"] = is_after_end and not records
        return scopes
