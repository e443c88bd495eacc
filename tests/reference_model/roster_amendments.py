"""A reference model of a roster that is edited, as in docs/contracts/cadence.md. It shares no code with the engine.

Times are seconds. A version of the file maps each subject to (valid_from, valid_to, every), any of which may be None.
"""

import math


class AmendedRosterModel:
    def __init__(self, default_every, window):
        self.default_every, self.window = default_every, window
        self.rows, self.rates = [], []

    def apply_version(self, time, version):
        """Apply the file's next `version` at `time`, which is -inf for the first."""
        for row in self.rows:
            if row["deleted_at"] == math.inf and row["subject"] not in version:
                row["deleted_at"] = time
        for subject, (valid_from, valid_to, every) in version.items():
            subject_rows = [row for row in self.rows if row["subject"] == subject]
            if not subject_rows or subject_rows[-1]["deleted_at"] < math.inf:
                subject_rows.append({"subject": subject, "added_at": time, "deleted_at": math.inf})
                self.rows.append(subject_rows[-1])
            subject_rows[-1] |= {"valid_from": valid_from, "valid_to": math.inf if valid_to is None else valid_to}
            for deleted in subject_rows[:-1]:
                if deleted["valid_from"] == valid_from:
                    deleted["valid_to"] = min(deleted["valid_to"], subject_rows[-1]["valid_to"])
            self.rates.append((subject, time, every or self.default_every))

    def is_expected(self, subject, start, end):
        """Whether `subject` is on the roster in every second from `start` up to `end`."""
        ranges = [
            (
                row["added_at"] if row["valid_from"] is None else row["valid_from"],
                min(row["valid_to"], row["deleted_at"]),
            )
            for row in self.rows
            if row["subject"] == subject
        ]
        return all(any(low <= second < high for low, high in ranges) for second in range(start, end))

    def list_expected_slots(self, subject, window_start):
        """Return (start, end) of each slot that is expected of `subject` in the window from `window_start`."""
        rates = [(time, every) for rate_subject, time, every in self.rates if rate_subject == subject]
        if not rates:
            return []
        every = [rates[0][1], *(every for time, every in rates if time <= window_start)][-1]
        window_end = window_start + self.window
        expected_until = min([window_end, *(time for time, later in rates if time > window_start and later > every)])
        slots = [(start, start + every) for start in range(window_start, window_end, every)]
        return [(start, end) for start, end in slots if end <= expected_until and self.is_expected(subject, start, end)]
