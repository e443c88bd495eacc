"""Assigns the events of lifecycle subjects that have several starts to their runs.

A subject's runs are rebuilt from its entries, so it has no state of its own. The cohort index lists its cohorts, newest
first: the subject's key gives the newest, marked as recurring, and a link key for each cohort gives the one before it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....timestamps import MAX_TIMESTAMP
from ...entries import SCOPE_COLUMNS, SEPARATOR, Role, has_role
from ...state.cohort_index import COHORT_SCHEMA, CohortIndex, build_index_keys
from ...step import Step
from ...windows import TumblingWindows
from ..interfaces import SubjectEntryReader
from .run_tracker import UNMATCHED_RUN, Cohort, RunEvent, RunId, RunTracker

RECURRING_PREFIX = "recurring" + 3 * SEPARATOR
"""Precedes the group key of a recurring subject's newest cohort. No real group key has as many parts."""
_ASSIGNMENT_SCHEMA = {"row": pl.UInt32, "tick": pl.Int64, "role": pl.UInt8, "window": pl.Int64, "series": pl.String}
_RUN_COLUMNS = ["key", *SCOPE_COLUMNS, "run"]


@dataclass
class _SubjectRuns:
    """Holds the run tracker of one subject with several starts, and which of its cohorts have been loaded."""

    key: str
    name: str
    earliest_change: int
    """The minimum `occurred_at` of its entries in this step."""
    newest_cohort: Cohort
    is_marked: bool
    """The cohort index already marks it as recurring."""
    tracker: RunTracker
    loaded_cohorts: list[Cohort] = field(default_factory=list)
    next_cohort: Cohort | None = None
    """The newest of its cohorts that is not loaded."""

    def needs_next_cohort(self) -> bool:
        """Return whether the next older cohort must be loaded.

        It must if the oldest loaded window starts after `earliest_change`, or if the cohort is in that same window.
        """
        oldest_window = self.loaded_cohorts[-1].window
        if self.next_cohort is None:
            return False
        return oldest_window > self.earliest_change or self.next_cohort.window == oldest_window


class RunAssigner:
    """Assigns one step's entries of subjects with several starts to runs, loading their earlier runs as needed.

    A run is one lifecycle of a subject: a start event and the later events assigned to it. `redispatch_grace` is the
    number of microseconds after a run's deadline in which another start still redispatches it. `amount_tolerance` is
    how far the sum of a run's end amounts may fall short of its start amount, as an unscaled `DECIMAL` integer.
    """

    def __init__(
        self,
        windows: TumblingWindows,
        redispatch_grace: int,
        amount_tolerance: int,
        cohort_index: CohortIndex,
        read_subject_entries: SubjectEntryReader,
    ) -> None:
        self._windows, self._redispatch_grace, self._amount_tolerance = windows, redispatch_grace, amount_tolerance
        self._cohort_index, self._read_subject_entries = cohort_index, read_subject_entries
        self._frames: list[pl.DataFrame] = []  # `RunEvent.row` indexes their concatenation

    def assign_entries(self, step: Step, new_entries: pl.DataFrame) -> pl.DataFrame:
        """Return `new_entries` in the cohorts of their runs, with the entries that move earlier events between runs.

        `new_entries` are in their subject's newest cohort, with its `key`, and `has_entries` from earlier steps.
        """
        new_entries = new_entries.sort("key", "known_at", maintain_order=True)
        subjects = self._create_subjects(new_entries)
        self._load_runs(subjects)
        assignments = []
        events = zip(
            new_entries["key"], new_entries["known_at"], new_entries["role"], self._add_events(new_entries), strict=True
        )
        for (key, tick), tick_events in groupby(events, itemgetter(0, 1)):
            assigned = subjects[key].tracker.apply_tick([(role, event) for _, _, role, event in tick_events])
            assignments += [(row, tick, int(role), *run.cohort, run.number) for row, role, run in assigned]
        self._link_cohorts(step, list(subjects.values()))
        frame = pl.DataFrame(assignments, _ASSIGNMENT_SCHEMA | {"run": pl.UInt32}, orient="row")
        entries = concat_frames(self._frames).rechunk()[frame["row"]].with_columns(frame)
        return entries.with_columns(
            arrived_at=pl.coalesce("arrived_at", pl.when(col("tick") > col("known_at")).then("known_at")),
            known_at="tick",
            run=pl.when(col("run") > 0).then("run"),
        )

    def _create_subjects(self, new_entries: pl.DataFrame) -> dict[str, _SubjectRuns]:
        """Return an empty `_SubjectRuns` for each subject of `new_entries`, by its key."""
        summaries = new_entries.group_by("key", maintain_order=True).agg(
            col("subject", "window", "series", "has_entries").first(), col("occurred_at").min()
        )
        subjects = {}
        for key, name, window, group_key, has_entries, earliest_change in summaries.iter_rows():
            cohort = Cohort(window, group_key.removeprefix(RECURRING_PREFIX))
            subject = _SubjectRuns(
                key, name, earliest_change, cohort, cohort.group_key != group_key, RunTracker(self._amount_tolerance)
            )
            subject.tracker.run_counts[cohort] = 0
            subject.next_cohort = cohort if has_entries else None
            subject.tracker.sole_run = RunId(cohort, 0) if has_entries and not subject.is_marked else None
            subjects[key] = subject
        return subjects

    def _load_runs(self, subjects: dict[str, _SubjectRuns]) -> None:
        """Load the stored runs of `subjects` into their trackers, newest cohort first.

        Loading stops once a subject has two runs that began before its `earliest_change`, or has no older cohort.
        """
        pending = list(subjects.values())
        while pending := [subject for subject in pending if subject.next_cohort]:
            entries, pruned = self._read_subject_entries(self._traverse_cohort_links(pending))
            for key, window, group_key in pruned.select("key", "window", "series").iter_rows():
                subjects[key].tracker.load_pruned_cohort(Cohort(window, group_key), self._windows.get_bounds(window)[1])
            if entries.height:
                self._load_entries(subjects, entries)
            pending = [subject for subject in pending if subject.tracker.count_runs_before(subject.earliest_change) < 2]

    def _traverse_cohort_links(self, subjects: list[_SubjectRuns]) -> pl.DataFrame:
        """Traverse the linked list of cohorts of each of `subjects`, from `next_cohort` back to `earliest_change`.

        Updates `next_cohort` and `loaded_cohorts`. Returns the visited cohorts. Columns: key, subject, window, series.
        """
        visited_cohorts = []
        while subjects:
            for subject in subjects:
                assert subject.next_cohort is not None
                cohort, subject.next_cohort = subject.next_cohort, None
                subject.loaded_cohorts.append(cohort)
                subject.tracker.run_counts[cohort] = 0
                visited_cohorts.append((subject.key, subject.name, *cohort))
            subjects = [subject for subject in subjects if subject.is_marked]
            if subjects:
                link_keys = pl.Series([_build_link_key(subject, subject.loaded_cohorts[-1]) for subject in subjects])
                links = self._cohort_index.lookup_cohorts(build_index_keys(link_keys))
                for subject, window, group_key in zip(subjects, links["window"], links["series"], strict=True):
                    subject.next_cohort = None if window is None else Cohort(window, group_key)
            subjects = [subject for subject in subjects if subject.needs_next_cohort()]
        return pl.DataFrame(visited_cohorts, ["key", "subject", "window", "series"], orient="row")

    def _load_entries(self, subjects: dict[str, _SubjectRuns], entries: pl.DataFrame) -> None:
        """Load the runs of the stored `entries` into the trackers of `subjects`."""
        counted = entries.filter(has_role(Role.EVENT, Role.RETRACTION, Role.REASSIGNMENT))
        counted = counted.with_columns(col("run").fill_null(0)).sort("known_at", maintain_order=True)
        run_counts = (
            counted.filter(col("run") != UNMATCHED_RUN).group_by("key", "window", "series").agg(col("run").max() + 1)
        )
        for key, window, group_key, run_count in run_counts.iter_rows():
            subjects[key].tracker.run_counts[Cohort(window, group_key)] = run_count
        current = counted.filter(pl.struct(*_RUN_COLUMNS, "record").is_last_distinct(), has_role(Role.EVENT))
        runs = defaultdict(list)
        for (key, group_key, window, number), event in zip(
            current[_RUN_COLUMNS].rows(), self._add_events(current), strict=True
        ):
            event.run = RunId(Cohort(window, group_key), number)
            runs[key, event.run].append(event)
        for (key, _), events in runs.items():
            subjects[key].tracker.load_run(events)

    def _add_events(self, entries: pl.DataFrame) -> list[RunEvent]:
        """Append `entries` to `_frames`, and return a `RunEvent` for each, whose `row` is its index in those frames."""
        first_row = sum(frame.height for frame in self._frames)
        self._frames.append(entries)
        group_key = pl.coalesce(
            get_column_or_null(entries, "start_series"), col("series").str.strip_prefix(RECURRING_PREFIX)
        )
        event_fields = entries.select(
            "record",
            "occurred_at",
            window=self._windows.get_start(col("occurred_at")),
            is_end=col("outcome").is_not_null(),
            amount=get_column_or_null(entries, "amount", pl.Int128).to_physical(),
            expires_at=(col("deadline") + self._redispatch_grace).fill_null(MAX_TIMESTAMP),
            start_series=pl.when("starts").then(group_key),
        )
        events: list[RunEvent] = []
        for record, occurred_at, window, is_end, amount, expires_at, start_group_key in event_fields.iter_rows():
            cohort = None if start_group_key is None else Cohort(window, start_group_key)
            row = first_row + len(events)
            events.append(RunEvent(row, record, occurred_at, window, is_end, amount, expires_at, cohort))
        return events

    def _link_cohorts(self, step: Step, subjects: list[_SubjectRuns]) -> None:
        """Update the cohort index so that it lists the cohorts of each of `subjects`, newest first.

        Only the links that are new or have changed are written.
        """
        links = []
        for subject in subjects:
            unloaded = [subject.next_cohort] if subject.next_cohort else []
            cohorts = sorted(subject.tracker.run_counts, reverse=True)
            if cohorts[0] != subject.newest_cohort or not subject.is_marked:
                links.append((subject.key, RECURRING_PREFIX + cohorts[0].group_key, cohorts[0].window))
            stored_links = set(pairwise([*subject.loaded_cohorts, *unloaded]))
            for newer, older in pairwise([*cohorts, *unloaded]):
                if (newer, older) not in stored_links:
                    links.append((_build_link_key(subject, newer), older.group_key, older.window))
        if links:
            frame = pl.DataFrame(links, {"key": pl.String(), **COHORT_SCHEMA}, orient="row")
            self._cohort_index.insert_subjects(step, build_index_keys(frame["key"]), frame)


def _build_link_key(subject: _SubjectRuns, cohort: Cohort) -> str:
    """Return the key under which the cohort index stores the cohort of `subject` that precedes `cohort`."""
    return SEPARATOR.join([RECURRING_PREFIX, str(cohort.window), cohort.group_key, subject.key])
