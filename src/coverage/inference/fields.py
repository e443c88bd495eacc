"""Infers which paths of a sample hold the standard fields, from their names and values."""

import re
from dataclasses import dataclass

import polars as pl
from polars import col

from ..errors import UsageError
from ..formats.json_extraction import FILE_PATH
from ..formats.sql_expressions import list_expression_paths
from ..formats.timestamp_parsing import parse_timestamps
from ..policy.format_defaults import DEFAULT_PATHS
from ..policy.inputs import Input, TimestampOptions
from ..timestamps import DAY, HOUR, MINUTE, SECOND
from .durations import format_approximate_duration
from .sampling import Sample

_EPOCH_RANGE = (10_957 * DAY, 47_482 * DAY)  # the years 2000 to 2100; other numbers are not treated as timestamps
_NOT_EVENT_TIME_PATTERN = r"deadline|due|expir|valid|sync|sched|birth|until"
_OCCURRED_AT_PATTERN = r"occur|detect|eventtime|eventts|measured|sampled|devicetime|reported|created"
_OBSERVED_AT_PATTERN = r"observ|receiv|ingest|collect"
_NAME_PATTERNS_BY_FIELD = {
    "subject": (
        r"subject|deveui",
        r".*(device|sensor|meter|machine|station|host|node|vehicle|asset|terminal|shop|store)(id|name|serial|no)?",
        r".*(serial(number)?|imei|(order|document|doc|invoice|job|task|ticket|payment|shipment)(id|no|number|ref)?)",
    ),
    "id": (r"id|(event|record)(id|uuid)|uuid|guid", r"(message|msg)id"),
    "type": (r"(event)?type|eventname|event", r"kind|action|status|state"),
    "tenant": (r"tenant(id)?",),
    "environment": (r"environment|env",),
    "correlation_id": (r"correlationid", r"batch(id)?"),
}
_SEQUENCE_PATTERN, _SESSION_PATTERN = (
    r"seq|cnt|count|messageid|msgid|frame|offset|number",
    r"session|boot|devaddr|run|epoch",
)


@dataclass(frozen=True)
class InferredField:
    """A field's path, and the reason for it that the policy's comment gives."""

    path: str
    reason: str


def _normalize_path(path: str) -> str:
    """Return `path` in lowercase, with only its ASCII letters and digits."""
    return re.sub(r"[^a-z0-9]", "", path.lower())


def _has_matching_name(path: str, pattern: str) -> bool:
    """Return whether `pattern` matches all of the normalized `path`, or all of its last key."""
    return any(re.fullmatch(pattern, _normalize_path(name)) for name in (path, path.rpartition(".")[2]))


def _has_name_part(path: str, pattern: str) -> bool:
    """Return whether `pattern` occurs anywhere in the normalized `path`."""
    return bool(re.search(pattern, _normalize_path(path)))


def _is_mostly_true(flags: pl.Series, min_ratio: float) -> bool:
    """Return whether at least `min_ratio` of `flags` are true. False if there are none."""
    return len(flags) > 0 and flags.fill_null(False).sum() >= min_ratio * len(flags)


class FieldInference:
    """Infers which JSON path of a sample holds each standard field, such as `subject` and `occurred_at`.

    The constructor runs the inference. `inferred_fields` then holds the fields that are not at their default path.
    """

    def __init__(self, sample: Sample, timestamp_options: TimestampOptions) -> None:
        self._sample, self._texts, self._timestamp_options = sample, sample.texts, timestamp_options
        self._distinct_counts = {column.name: column.drop_nulls().n_unique() for column in sample.texts}
        self._dense_paths = [column.name for column in sample.texts if column.count() >= 0.8 * len(column)]
        self.inferred_fields: dict[str, InferredField] = {}
        self._path_by_field: dict[str, str] = {}
        defaults = Input.model_construct(format=sample.format)
        for field in DEFAULT_PATHS:
            source = defaults.get_field_source(field)
            paths = source if isinstance(source, list) else list_expression_paths(source.sql, field)
            if present_paths := [path for path in paths if path in self._texts]:
                self._path_by_field[field] = present_paths[0]
        self.timestamps_by_path = {
            path: timestamps
            for path in self._texts.columns
            if (timestamps := self._parse_timestamp_column(path)) is not None
        }
        self._infer_timestamps()
        self._infer_fields_by_name()
        self._infer_sequence_and_session()

    def get_path(self, field: str) -> str | None:
        """Return the default or inferred path of `field`, or None if the sample has none."""
        return self._path_by_field.get(field)

    def _assign_field(self, field: str, path: str, reason: str) -> None:
        """Record `path` as the inferred source of `field`, with the `reason` for the generated comment."""
        self._path_by_field[field], self.inferred_fields[field] = path, InferredField(path, reason)

    def _list_unassigned_paths(self) -> list[str]:
        """Return the scalar paths that most records have, and that are neither a field nor a timestamp."""
        assigned_paths = {*self._path_by_field.values(), *self.timestamps_by_path, FILE_PATH}
        return [path for path in self._dense_paths if path not in assigned_paths and "[]" not in self._texts[path]]

    def list_numeric_paths(self) -> list[str]:
        """Return the unassigned paths with varying numbers, except ids."""
        paths = (
            path
            for path in self._list_unassigned_paths()
            if self._distinct_counts[path] > 1 and not re.search(r"(?i)(\b|_)id$", path)
        )
        return [
            path for path in paths if self._cast_column(path, pl.Float64).is_finite().sum() == self._texts[path].count()
        ]

    def _cast_column(self, path: str, dtype: type[pl.DataType]) -> pl.Series:
        """Return the sampled texts at `path` cast to `dtype`, with null where the cast fails."""
        return self._texts[path].cast(dtype, strict=False)

    def _parse_timestamp_column(self, path: str) -> pl.Series | None:
        """Return the values at `path` in epoch microseconds, or None if they are not timestamps.

        The first 50 values are tried alone, which excludes most paths cheaply.
        """
        for texts in (self._texts[path].drop_nulls().head(50), self._texts[path]):
            timestamps = parse_timestamps(texts, self._timestamp_options, "")["value"]
            is_timestamp = timestamps.is_between(*_EPOCH_RANGE) | (
                timestamps.is_not_null() & texts.str.contains(r"[0-9][-/:][0-9]")
            )
            if not _is_mostly_true(is_timestamp.filter(texts.is_not_null()), 0.9):
                return None
        is_identifier = re.search(r"(id|imei|phone|serial|number)$", _normalize_path(path))
        return None if is_identifier and self._cast_column(path, pl.Int64).count() else timestamps

    def _infer_timestamps(self) -> None:
        """Assign `occurred_at` and `observed_at`, where their default paths have no value."""
        dense = {path: values for path, values in self.timestamps_by_path.items() if path in self._dense_paths}
        event_times = {
            path: values for path, values in dense.items() if not _has_name_part(path, _NOT_EVENT_TIME_PATTERN)
        }
        candidates = event_times or dense
        if self._path_by_field.get("occurred_at") not in self.timestamps_by_path:
            self._infer_occurred_at(candidates)
        if "observed_at" not in self._path_by_field and self._sample.kafka_timestamps is None:
            self._infer_observed_at(candidates)

    def _infer_occurred_at(self, candidates: dict[str, pl.Series]) -> None:
        """Assign `occurred_at` to one path of `candidates` (timestamps by path), or raise `UsageError` if it is empty.

        Paths with few distinct values are excluded. A name that matches `_OCCURRED_AT_PATTERN` is preferred, and then
        the earliest median timestamp.
        """
        if not candidates:
            columns = ", ".join(self._texts.drop(FILE_PATH).columns[:40]) or "none"
            raise UsageError(f"No column of the sample holds a time, and every event needs one. Found: {columns}.")
        max_distinct_count = max(self._distinct_counts[path] for path in candidates)
        varying_paths = [path for path in candidates if 5 * self._distinct_counts[path] >= max_distinct_count]
        path = min(
            varying_paths, key=lambda path: (not _has_name_part(path, _OCCURRED_AT_PATTERN), candidates[path].median())
        )
        if len(varying_paths) > 1:
            reason = f"Of {len(varying_paths)} timestamps in a record, this is most likely the event time."
        else:
            reason = "It is the only suitable timestamp."
        self._assign_field("occurred_at", path, reason)

    def _infer_observed_at(self, candidates: dict[str, pl.Series]) -> None:
        """Assign `observed_at` to a path of `candidates` (timestamps by path), if one qualifies.

        Its timestamps must usually be later than `occurred_at`. In addition, its name must match
        `_OBSERVED_AT_PATTERN`, or its timestamps must ascend in input order with a typical delay of less than an hour.
        """
        occurred_at = self.timestamps_by_path[self._path_by_field["occurred_at"]]
        ranked_paths: list[tuple[bool, bool, int, str]] = []
        for path, values in candidates.items():
            delays, has_matching_name = values - occurred_at, _has_name_part(path, _OBSERVED_AT_PATTERN)
            is_arrival_order = _is_mostly_true(values.diff() >= -SECOND, 0.95) and _is_mostly_true(delays < HOUR, 0.5)
            follows_occurrence = _is_mostly_true(delays >= -5 * MINUTE, 0.99) and _is_mostly_true(delays > 0, 0.5)
            if follows_occurrence and (has_matching_name or is_arrival_order):
                is_epoch = bool(self._cast_column(path, pl.Int64).count())
                ranked_paths.append((not has_matching_name, not is_epoch, len(ranked_paths), path))
        if ranked_paths:
            path = min(ranked_paths)[-1]
            delay = format_approximate_duration((candidates[path] - occurred_at).to_frame().median().item())
            self._assign_field("observed_at", path, f"It is later than `occurred_at`, by a median of {delay}.")

    def _infer_fields_by_name(self) -> None:
        """Assign each unassigned field in `_NAME_PATTERNS_BY_FIELD` to the first path whose name matches its patterns.

        Without a match, `subject` is assigned to an identifier-like path with repeated values, or else to the file
        name.
        """
        row_count = self._texts.height
        value_check_by_field = {
            "id": lambda path: self._distinct_counts[path] >= 0.8 * row_count,
            "type": lambda path: (
                1 < self._distinct_counts[path] <= 50 and not self._cast_column(path, pl.Float64).count()
            ),
        }
        for field, patterns in _NAME_PATTERNS_BY_FIELD.items():
            matching_paths = (
                path
                for pattern in patterns
                for path in self._list_unassigned_paths()
                if _has_matching_name(path, pattern)
            )
            path = next(filter(value_check_by_field.get(field, bool), matching_paths), None)
            if field not in self._path_by_field and path:
                self._assign_field(
                    field,
                    path,
                    f"Inferred from its name. Distinct values in the sample: {self._distinct_counts[path]:,}.",
                )
        if "subject" not in self._path_by_field:
            key_paths = (
                path
                for path in self._list_unassigned_paths()
                if re.search(r"(id|key|name|code)$", _normalize_path(path))
            )
            if path := next((path for path in key_paths if 1 < self._distinct_counts[path] <= row_count / 2), None):
                self._assign_field(
                    "subject", path, f"It looks like a key, and its {self._distinct_counts[path]:,} values recur."
                )
            else:
                self._assign_field(
                    "subject", FILE_PATH, "No column names a subject, so each file or topic is treated as one subject."
                )

    def build_events(self) -> pl.DataFrame:
        """Return the distinct events, sorted by subject and time.

        The columns are row, subject and occurred_at, and optionally observed_at, type, session and sequence.
        """
        text_paths = {name: path for name in ("subject", "type", "session") if (path := self._path_by_field.get(name))}
        columns = {name: self._texts[path] for name, path in text_paths.items()}
        columns["occurred_at"] = self.timestamps_by_path[self._path_by_field["occurred_at"]]
        observed_path = self._path_by_field.get("observed_at", "")
        observed_at = self.timestamps_by_path.get(observed_path, self._sample.kafka_timestamps)
        if observed_at is not None:
            columns["observed_at"] = observed_at
        if path := self._path_by_field.get("sequence"):
            columns["sequence"] = self._cast_column(path, pl.Int64)
        content = self._texts.drop(observed_path, strict=False)
        frame = pl.DataFrame(columns).with_row_index("row").filter(content.hash_rows().is_first_distinct())
        frame = frame.drop_nulls("occurred_at")
        return frame.sort("subject", "occurred_at", maintain_order=True)

    def _infer_sequence_and_session(self) -> None:
        """Assign `sequence`, a counter within each subject, and `session`, which changes when it resets."""
        events = self.build_events()
        is_same_subject = events.select(col("subject") == col("subject").shift()).to_series().fill_null(False)

        def compute_increments(path: str) -> pl.Series:
            """Return the change of the integer at `path` since the subject's previous event; null if there is none."""
            return self._cast_column(path, pl.Int64).gather(events["row"]).diff().set(~is_same_subject, None)

        def is_counter(path: str) -> bool:
            """Return whether the integer at `path` changes often per subject, and at least 70% of the time by +1."""
            increments = compute_increments(path)
            changes = increments.filter(increments != 0)
            return len(changes) >= max(4, is_same_subject.sum() / 3) and _is_mostly_true(changes == 1, 0.7)

        if "sequence" not in self._path_by_field:
            paths = sorted(self._list_unassigned_paths(), key=lambda path: not _has_name_part(path, _SEQUENCE_PATTERN))
            if counter_path := next(filter(is_counter, paths), None):
                self._assign_field("sequence", counter_path, "It increments by 1 between a subject's events.")
        if "session" not in self._path_by_field and (sequence_path := self._path_by_field.get("sequence")):
            is_reset = (compute_increments(sequence_path) < -10).fill_null(False)
            self._infer_session(events["row"], is_same_subject, is_reset)

    def _infer_session(self, rows: pl.Series, is_same_subject: pl.Series, is_reset: pl.Series) -> None:
        """Assign `session` to a path whose value changes mainly at counter resets, or that is named "session".

        The arguments have one element per event: `rows` is its row index in the sample, `is_same_subject` is whether
        the previous event has the same subject, and `is_reset` is whether the sequence number was reset.
        """
        paths = sorted(
            self._list_unassigned_paths(),
            key=lambda path: (not _has_name_part(path, _SESSION_PATTERN), self._distinct_counts[path]),
        )
        for path in paths:
            values = self._texts[path].gather(rows)
            has_changed = values.ne_missing(values.shift()) & is_same_subject
            if has_changed.sum() <= 2 * is_reset.sum() + 2 and _is_mostly_true(has_changed.filter(is_reset), 0.5):
                self._assign_field("session", path, "It changes when the counter resets, and rarely otherwise.")
                return
            if _has_name_part(path, "session") and has_changed.sum() <= is_same_subject.sum() / 20:
                self._assign_field("session", path, "Inferred from its name. Each session has a separate sequence.")
                return
