"""A reference model of `jitter` in docs/contracts/cadence.md. It shares no code with the engine."""

import math
from collections import defaultdict

from tests.reference_model.core import CadenceModel


class JitterCadenceModel(CadenceModel):
    """Reference model of a cadence contract with `jitter`."""

    def __init__(self, jitter, lateness, *arguments, **options):
        super().__init__(*arguments, **options)
        self.jitter, self.horizon = jitter, self.window + jitter + self.delay + lateness

    def count_intervals(self, span, every):
        """Return how many intervals of `every` seconds `span` has, or None if it deviates beyond the jitter."""
        for interval_count in (1, math.floor(abs(span) / every + 0.5)):
            if abs(abs(span) - interval_count * every) <= 2 * self.jitter:
                return int(math.copysign(interval_count, span)) if span else 0
        return None

    def assign_slots(self, records, every):
        """Set `slot`, the slot index, in each of one subject's `records`."""
        latest_record, anchors = None, []
        for record in records:
            time = record["occurred"]
            earliest, nominal_slot, latest = (
                math.floor((time + shift) / every) for shift in (-self.jitter, 0, self.jitter)
            )
            if record["disposition"] == "accepted" and (latest_record is None or time > latest_record["occurred"]):
                if latest_record is None:
                    record["slot"] = latest
                elif (interval_count := self.count_intervals(time - latest_record["occurred"], every)) is None:
                    record["slot"] = min(max(latest_record["slot"] + 1, nominal_slot), latest)
                else:
                    record["slot"] = min(max(latest_record["slot"] + interval_count, earliest), latest)
                if latest_record is None or record["slot"] > latest_record["slot"] + 1:
                    anchors.append(record)
                latest_record = record
                continue
            later = [r for r in anchors if r["occurred"] >= time and r["known"] + self.horizon >= record["known"]]
            anchor = later[0] if later else latest_record
            interval_count = anchor and self.count_intervals(time - anchor["occurred"], every)
            record["slot"] = (
                nominal_slot
                if interval_count is None
                else min(max(anchor["slot"] + interval_count, earliest), nominal_slot + 1)
            )

    def compute_scopes(self, known, start, opened_until):
        subjects, scopes = defaultdict(list, {subject: [] for subject in self.roster or ()}), {}
        for record in known.records:
            if record["type"] != "Retracted":
                subjects[record["subject"]].append(dict(record))
        for subject, subject_records in subjects.items():
            interval = (self.roster or {}).get(subject, (0, 0, None))[2] or self.every
            self.assign_slots(subject_records, interval)
            records_by_window, windows_with_records = defaultdict(list), set()
            for record in subject_records:
                is_moved = record["slot"] != record["occurred"] // interval
                # Outside its validity a subject has the contract's slots.
                record["slot_time"] = record["occurred"]
                if is_moved:
                    is_forward = record["slot"] * interval > record["occurred"]
                    record["slot_time"] = (
                        record["slot"] * interval if is_forward else (record["slot"] + 1) * interval - 1e-3
                    )
                records_by_window[self.get_window_start(record["slot_time"])].append(record)
                windows_with_records |= set() if is_moved else {self.get_window_start(record["slot_time"])}
            accepted_times = [record["occurred"] for record in subject_records if record["disposition"] == "accepted"]
            newest = opened_until if self.roster is not None else max([opened_until, *accepted_times])
            opened = set(range(self.get_window_start(start), self.get_window_start(newest) + 1, self.window))
            optional_slots = self.get_optional_slots(subject, subject_records, interval, start)
            for window in opened | set(records_by_window) | set(map(self.get_window_start, optional_slots)):
                every, expected_slots = self.get_expected_slots(subject, window, start, accepted_times)
                if (
                    expected_slots
                    and window not in opened
                    and (self.roster is None or window not in windows_with_records)
                ):
                    expected_slots = set()
                if (
                    window in records_by_window
                    or expected_slots
                    or (expected_slots is not None and self.roster is not None)
                ):
                    result = self.assess_scope(
                        records_by_window.get(window, []),
                        known,
                        window,
                        every,
                        expected_slots and expected_slots - optional_slots,
                        start,
                    )
                    scopes[None, subject, window] = result
        return scopes

    def get_optional_slots(self, subject, records, every, start):
        """Return the subject's first expected slot, in a set, if a reading in the next slot could belong to it."""
        if subject not in (self.roster or ()):
            return set()
        low, high, _ = self.roster[subject]
        first = max(start // every, math.ceil(max(low, -1e9) / every))
        is_ambiguous = (
            r["disposition"] == "accepted"
            and r["slot"] == first + 1
            and (r["occurred"] - self.jitter) // every <= first
            for r in records
        )
        return {int(first * every)} if any(is_ambiguous) and (first + 1) * every <= high else set()
