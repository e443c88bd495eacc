"""A reference model of the rules in docs/concepts.md. It shares no code with the engine.

At every tick it assesses every scope from scratch. Times are seconds; a record is a dict.
"""

import math
import statistics
from collections import Counter, defaultdict

TRIGGER_MEASURES = (
    "deadline",
    "verdict",
    "expected",
    "observed",
    "observed_by_deadline",
    "outcomes",
    "stages",
    "unexpected",
)


def classify_records(records, identity_horizon, max_skew):
    """Return `records` in order of observation, each with its `known` tick and its `disposition`."""
    ordered = [
        dict(record, known=math.ceil(record["observed"])) for record in sorted(records, key=lambda r: r["observed"])
    ]
    contents, accepted_at = defaultdict(list), {}
    for record in ordered:
        content = {key: value for key, value in record.items() if key not in ("observed", "known")}
        event_id = record["id"]
        if record["occurred"] > record["observed"] + max_skew:
            record["disposition"] = "refused"
            continue
        if content in contents[event_id]:
            record["disposition"] = "duplicate"
        elif event_id in accepted_at and record["known"] - accepted_at[event_id] <= identity_horizon:
            record["disposition"] = "collision"
        else:
            record["disposition"], accepted_at[event_id] = "accepted", record["known"]
        contents[event_id].append(content)
    return ordered


class KnownEvents:
    """The records that are known at one tick."""

    def __init__(self, records, tick, input_end=None):
        """`input_end` is None until the input has been sealed."""
        self.tick, self.input_end = tick, input_end
        self.records = [record for record in records if record["known"] <= tick and record["disposition"] != "refused"]
        self.retracted_at = {}
        for record in self.records:
            if record["type"] == "Retracted" and record["disposition"] == "accepted":
                self.retracted_at.setdefault(record["retracts"], record["known"])

    def filter_effective(self, records):
        """Return those of `records` that were accepted and are not retracted."""
        return [
            record
            for record in records
            if record["disposition"] == "accepted" and record["id"] not in self.retracted_at
        ]

    def count_records(self, records, deadline, first_due):
        effective, dispositions = self.filter_effective(records), Counter(record["disposition"] for record in records)
        late = [r for r in effective if deadline is not None and r["occurred"] <= deadline and r["known"] > first_due]
        return {
            "events": len(effective),
            "duplicates": dispositions["duplicate"],
            "collisions": dispositions["collision"],
            "retracted": dispositions["accepted"] - len(effective),
            "late": len(late),
        }


def compute_verdict(expected, observed):
    return "unknown" if expected is None else "complete" if expected == observed else "incomplete"


def is_known_by(event, deadline):
    return event["occurred"] <= deadline and event["known"] <= math.ceil(deadline)


def get_causal_position(event, subject_events):
    """Return a key that sorts by occurrence, unless causation says otherwise."""
    cause = next((other for other in subject_events if other["id"] == event.get("cause")), None)
    if cause and (earlier := get_causal_position(cause, subject_events))[0] >= event["occurred"]:
        return earlier[0], earlier[1] + 1
    return event["occurred"], 0


def find_tie(events, subject_events):
    """Return the latest position among the terminal `events` if several outcomes share it, else None."""
    positions = [(get_causal_position(event, subject_events), event["type"]) for event in events]
    latest, _ = max(positions)
    return latest if len({type_ for position, type_ in positions if position == latest}) > 1 else None


def select_final_event(events, subject_events):
    """Return the terminal event that is latest by occurrence, unless causation orders them otherwise."""
    return max(reversed(events), key=lambda event: (*get_causal_position(event, subject_events), event["id"]))


class PopulationModel:
    """Reference model of a population contract with declared batches."""

    OUTCOMES = (("accepted", "Accepted"), ("rejected", "Rejected"))

    def __init__(self, delay, by_subject=False):
        self.delay, self.by_subject = delay, by_subject
        self.tied_at = {}
        """By (subject, batch, position): the first tick at which only ids decided the subject's outcome."""

    def find_batch(self, event, known):
        if not self.by_subject:
            return event["group"]
        declarations = [
            record
            for record in known.records
            if record["type"] == "Declared" and record["disposition"] == "accepted"
            and record.get("tenant") == event.get("tenant") and event["subject"] in record["subjects"]
        ]  # fmt: skip
        if not declarations:
            return None
        tick = max(event["known"], declarations[0]["known"])
        return max(reversed([r for r in declarations if r["known"] <= tick]), key=lambda record: record["occurred"])[
            "group"
        ]

    def compute_scopes(self, known, start, opened_until):
        members = defaultdict(list)
        for record in known.records:
            if record["type"] == "Declared":
                if record["disposition"] != "duplicate":
                    members[record.get("tenant"), record["group"], None].append(record)
            elif record["type"] != "Retracted" and (group := self.find_batch(record, known)):
                members[record.get("tenant"), group, None].append(record)
        for scope, records in members.items():
            self.record_ties(
                scope, known.filter_effective([record for record in records if "subject" in record]), known.tick
            )
        return {scope: self.assess_scope(records, known) for scope, records in members.items()}

    def record_ties(self, scope, events, tick):
        for subject in {event["subject"] for event in events}:
            subject_events = [event for event in events if event["subject"] == subject]
            terminal = [event for event in subject_events if event["type"] != "Generated"]
            if terminal and (position := find_tie(terminal, subject_events)):
                self.tied_at.setdefault((subject, scope, position), tick)

    def assess_scope(self, records, known):
        declarations = known.filter_effective([record for record in records if record["type"] == "Declared"])
        declared = max(reversed(declarations), key=lambda record: record["occurred"]) if declarations else {}
        records = [record for record in records if record["type"] != "Declared"]
        events, deadline = known.filter_effective(records), declared.get("deadline")
        seen = {event["subject"] for event in events}
        listed = set(declared["subjects"]) if "subjects" in declared else None
        members = seen if listed is None else seen & listed
        expected = declared.get("count") if listed is None else len(listed)
        if listed is None and expected is not None and len(seen) > expected:
            expected = None
        outcomes, on_time, known_on_time = {}, 0, 0
        for subject in members:
            subject_events = [event for event in events if event["subject"] == subject]
            if terminal := [event for event in subject_events if event["type"] != "Generated"]:
                outcomes[subject] = select_final_event(terminal, subject_events)["type"]
                on_time += deadline is not None and any(event["occurred"] <= deadline for event in terminal)
                known_on_time += deadline is not None and any(is_known_by(event, deadline) for event in terminal)
        first_due = None if deadline is None else math.ceil(deadline + self.delay)
        return {
            "deadline": deadline,
            "verdict": compute_verdict(expected, len(outcomes)),
            "expected": expected,
            "observed": len(outcomes),
            "observed_by_deadline": on_time,
            "known_by_deadline": known_on_time,
            "outcomes": {name: list(outcomes.values()).count(type_) for name, type_ in self.OUTCOMES},
            "stages": {"generated": len(members & {e["subject"] for e in events if e["type"] == "Generated"})},
            "unexpected": len(seen - members),
            "missing_items": sorted((listed or set()) - outcomes.keys()),
            **known.count_records(records, deadline, first_due),
        }


class CadenceModel:
    """Reference model of a cadence contract, with a declared or a learned roster."""

    jitter = 0

    def __init__(self, delay, window, every, roster=None, forget_after=None):
        """`roster` maps a subject to (valid_from, valid_to, every)."""
        self.delay, self.window, self.every, self.roster, self.forget_after = delay, window, every, roster, forget_after

    def get_window_start(self, time):
        return int(time // self.window * self.window)

    def compute_scopes(self, known, start, opened_until):
        readings = [record for record in known.records if record["type"] != "Retracted"]
        scopes = {}
        for subject in {record["subject"] for record in readings} | set(self.roster or ()):
            subject_events = [record for record in readings if record["subject"] == subject]
            windows = {self.get_window_start(record["occurred"]) for record in subject_events}
            accepted_times = [record["occurred"] for record in subject_events if record["disposition"] == "accepted"]
            newest = opened_until if self.roster is not None else max([opened_until, *accepted_times])
            for window in sorted(
                windows | set(range(self.get_window_start(start), self.get_window_start(newest) + 1, self.window))
            ):
                every, expected_slots = self.get_expected_slots(subject, window, start, accepted_times)
                if window in windows or expected_slots or (expected_slots is not None and self.roster is not None):
                    window_records = [
                        record for record in subject_events if self.get_window_start(record["occurred"]) == window
                    ]
                    scopes[None, subject, window] = self.assess_scope(
                        window_records, known, window, every, expected_slots, start
                    )
        return scopes

    def get_expected_slots(self, subject, window, start, accepted_times):
        """Return the subject's slot length, and the starts of its expected slots (None with no denominator)."""
        if self.roster is None:
            slots = range(window, window + self.window, self.every)
            return self.every, {
                s for s in slots if s >= start and any(0 < s - t <= self.forget_after for t in accepted_times)
            }
        low, high, every = self.roster.get(subject, (0, 0, None))
        if not (low < window + self.window and high > window):
            return self.every, None
        slots = range(window, window + self.window, every := every or self.every)
        return every, {slot for slot in slots if slot + every > start and low <= slot and slot + every <= high}

    def assess_scope(self, records, known, window, every, expected_slots, start):
        events, deadline = known.filter_effective(records), window + self.window + self.jitter
        slots = [(int(event.get("slot_time", event["occurred"]) // every * every), event["known"]) for event in events]
        filled = {slot for slot, _ in slots}
        is_truncated = known.input_end is not None and known.input_end < window + self.window
        if is_truncated and expected_slots:
            expected_slots = {slot for slot in expected_slots if slot <= known.input_end}
        expected = None if expected_slots is None else len(expected_slots | filled)
        if window + self.window <= start or (is_truncated and expected == 0):
            expected = None
        events_with_values = sorted(
            (event for event in events if event["value"] is not None), key=lambda e: e["occurred"]
        )
        values = [event["value"] for event in events_with_values]
        stats = dict.fromkeys(("min", "max", "sum", "mean", "stddev", "first", "last")) | {"count": len(values)}
        if values:
            stats |= {"min": min(values), "max": max(values), "sum": sum(values), "mean": statistics.mean(values)}
            stats |= {
                "first": values[0],
                "last": values[-1],
                "stddev": statistics.stdev(values) if values[1:] else None,
            }
        return {
            "deadline": deadline,
            "verdict": compute_verdict(expected, len(filled)),
            "expected": expected,
            "observed": len(filled),
            "observed_by_deadline": len(filled),
            "known_by_deadline": len({slot for slot, known_at in slots if known_at <= math.ceil(deadline)}),
            "missing_items": sorted((expected_slots or set()) - filled),
            "readings": events_with_values,
            "is_void": is_truncated and not expected_slots and not records,
            "stats": stats,
            **known.count_records(records, deadline, math.ceil(deadline + self.delay)),
        }


def compute_history(records, contract, lateness, amend_after_stable, ticks, identity_horizon, max_skew, until=None):
    """Return the revisions by scope, the results of the open scopes, and the record counts by disposition.

    `contract` is a contract model. Times are in seconds. Without `until`, the input is sealed at its end.
    """
    records = classify_records(records, identity_horizon, max_skew)
    observations = [record["observed"] for record in records if record["disposition"] != "refused"]
    start, last = min(observations), max(observations)
    input_end = max(record["occurred"] for record in records if record["disposition"] == "accepted")
    seal_tick = math.ceil(last) + 1
    revisions, results = defaultdict(list), {}
    for tick in sorted({*ticks, seal_tick, *(record["known"] for record in records)}):
        if tick < start or (until is not None and tick > until):
            continue
        clock = tick if until is not None else min(tick, math.ceil(last))
        opened_until = clock if clock in observations else clock - 1e-6
        is_sealed = until is None and tick >= seal_tick
        results = contract.compute_scopes(
            KnownEvents(records, tick, input_end if is_sealed else None), start, opened_until
        )
        for scope, result in list(results.items()):
            if result.pop("is_void", False) and not revisions[scope]:
                del results[scope]
                continue
            earlier, deadline = revisions[scope], result["deadline"]
            was_stable = any(revision["status"] == "stable" for revision in earlier)
            trigger_values = [result.get(name) for name in (*TRIGGER_MEASURES, "missing_items", "readings")]
            if deadline is not None and not was_stable and tick >= deadline + contract.delay + lateness:
                status = "stable"
            elif deadline is not None and not earlier and tick >= result.get("window_end", deadline) + contract.delay:
                status = "preliminary"
            elif earlier and trigger_values != earlier[-1]["trigger_values"] and (amend_after_stable or not was_stable):
                status = "corrected"
            else:
                continue
            revision = {"status": status, "known_at": tick, "after_stable": was_stable, "revision": len(earlier) + 1}
            earlier.append(result | revision | {"trigger_values": trigger_values})
    still_open = {scope: result for scope, result in results.items() if not revisions[scope]}
    return (
        {scope: scope_revisions for scope, scope_revisions in revisions.items() if scope_revisions},
        still_open,
        Counter(r["disposition"] for r in records),
    )
