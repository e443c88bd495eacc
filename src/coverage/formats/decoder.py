"""Decodes one input's JSON texts into accepted, refused and irrelevant records. Runs all of the policy's SQL."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import polars as pl
from polars import col

from ..columnar.frames import drop_null_columns, get_column_or_null
from ..columnar.hash_grouping import HashGroups
from ..core.contracts import build_contracts
from ..core.contracts.interfaces import InputValidator
from ..core.records import Disposition, is_type
from ..policy import Policy
from ..policy.format_defaults import DEFAULT_PATHS
from ..policy.types import SqlExpression
from ..runtime import get_cpu_count
from ..timestamps import format_duration, format_timestamp_column
from .envelopes.registry import ENVELOPES
from .envelopes.unbatching import JsonParser
from .field_reader import FieldReader, FieldSpec, FieldValues
from .isolation import run_with_row_isolation
from .json_extraction import ExtractionSpec
from .sql_expressions import list_expression_paths
from .type_conversion import RowCheck, find_first_violations

_KEY_FIELDS = ("subject", "tenant", "environment", "correlation_id", "session")
_PASSTHROUGH_COLUMNS = ("origin", "partition", "position", "item", "digest")
_DERIVED_COLUMNS = ("input", "consumed_at", "disposition", "reason", "unmeasured", "excluded")
DECODER_THREAD_COUNT = min(4, get_cpu_count())
FORMAT_VIOLATION_COLUMN = "format_violation"


class DecoderPool:
    """A pool of decoders for the input `name`, which grows to one for each concurrent thread."""

    def __init__(self, policy: Policy, name: str, by_event_time: bool = False) -> None:
        """Create the first decoder for the input `name` of `policy`. `by_event_time` is passed to each `Decoder`."""
        self._create_decoder = partial(Decoder, policy, name, by_event_time)
        self.primary_decoder = self._create_decoder()
        """May be used directly only while no decoder is acquired."""
        self._idle_decoders = [self.primary_decoder]

    @contextmanager
    def acquire(self) -> Iterator["Decoder"]:
        """Yield a decoder for exclusive use, and return it to the pool afterwards."""
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = self._create_decoder()
        try:
            yield decoder
        finally:
            self._idle_decoders.append(decoder)


class Decoder:
    """Decodes and validates the records of one input. Not thread-safe."""

    def __init__(self, policy: Policy, name: str, by_event_time: bool = False) -> None:
        """Decode the input `name`. With `by_event_time`, `observed_at` is not read and equals `occurred_at`."""
        self._policy, self._name, self._input = policy, name, policy.named_inputs[name]
        self._by_event_time = by_event_time
        self._contracts, self._envelope = build_contracts(policy), ENVELOPES[self._input.format]
        self._json_parser = JsonParser() if self._envelope.unbatch else None
        self._config_path = f"inputs.{name}" if policy.inputs else "input"
        self.field_specs: dict[str, FieldSpec] = {}
        self._explicit_columns = {"occurred_at"}
        self._add_input_fields()
        self._add_compared_fields()
        for contract in self._contracts.values():
            self._add_contract_fields(contract)
        self._add_predicate("where", self._input.where, f"{self._config_path}.where")
        for output_key, path_by_column in policy.output.evidence_fields.items():
            for column, path in path_by_column.items():
                self.field_specs[column] = FieldSpec.from_path(path, f"output.{output_key}")
        if self._envelope.constraints:
            violation_sql = SqlExpression(sql=self._envelope.violation_sql)
            extraction = ExtractionSpec([violation_sql], f"{self._config_path}.format", "any")
            self.field_specs[FORMAT_VIOLATION_COLUMN] = FieldSpec("format", extraction, kind=None)
        self._stored_columns = [column for column, spec in self.field_specs.items() if spec.kind]
        self._stored_columns += ["observed_at"] if by_event_time else []
        self.reader = FieldReader(
            self.field_specs,
            timestamp_options=self._input,
            config_path=f"[{self._config_path}]",
            max_record_bytes=policy.policy.max_record_bytes,
            digest_excluded_source=self._input.get_field_source("observed_at"),
        )

    def _add_input_fields(self) -> None:
        """Add the specs of the standard fields, such as `subject` and `occurred_at`."""
        for field in DEFAULT_PATHS:
            if field == "retracts" and not self._input.retracted_by:
                continue
            if field == "observed_at" and self._by_event_time:
                continue
            is_timestamp = field.endswith("_at")
            extraction = ExtractionSpec(
                [self._input.get_field_source(field)],
                f"{self._config_path}.fields.{field}",
                shape="any" if field == "source_ref" else "time" if is_timestamp else "scalar",
            )
            self.field_specs[field] = FieldSpec(
                field, extraction, "time" if is_timestamp else "text", field in _KEY_FIELDS
            )
            if getattr(self._input.fields, field):
                self._explicit_columns.add(field)

    def _add_compared_fields(self) -> None:
        """Add the specs of the paths in the input's `compare` that are not standard fields."""
        columns = self._policy.get_compared_columns(self._input) or ()
        for path, column in zip(self._input.compare or (), columns, strict=True):
            if column not in DEFAULT_PATHS:
                self.field_specs[column] = FieldSpec.from_path(path, f"{self._config_path}.compare")
                self._explicit_columns.add(column)

    def _add_contract_fields(self, contract: InputValidator) -> None:
        """Add to `field_specs` the fields of `contract`, its `where` predicate, and that predicate's paths."""
        rules, config_path = contract.rules, f"contract[{contract.rules.id}]"
        # With several inputs, a contract's path may occur in only some of them.
        is_only_input = not self._policy.inputs
        for requirement in rules.get_field_requirements():
            column, is_group = self._policy.get_column_name(requirement), requirement.name == "group"
            payload_paths = () if requirement.is_explicit else self._envelope.payload_paths
            extraction = ExtractionSpec(
                [*requirement.sources, *([f"{payload}.{requirement.name}"] for payload in payload_paths)],
                config_path,
                shape="time" if requirement.kind == "time" else "scalar" if is_group else "any",
            )
            label = requirement.name.removeprefix("value:")
            self.field_specs.setdefault(column, FieldSpec(label, extraction, requirement.kind, is_key=is_group))
            if requirement.is_explicit and is_only_input:
                self._explicit_columns.add(column)
        where_config_path = f"{config_path}.where"
        self._add_predicate(f"where:{rules.id}", rules.where, where_config_path, is_explicit=is_only_input)
        for path in list_expression_paths(rules.where, where_config_path) if rules.where else ():
            self.field_specs.setdefault(f"text:{path}", FieldSpec.from_path(path, where_config_path))

    def _add_predicate(self, column: str, sql: str | None, config_path: str, is_explicit: bool = True) -> None:
        """Add the SQL predicate `sql` to `field_specs` as `column`, unless `sql` is None.

        `config_path` is its policy key. If `is_explicit` is true, the input must contain the predicate's paths.
        """
        if sql is not None:
            self.field_specs[column] = FieldSpec.from_predicate(sql, config_path)
            if is_explicit:
                self._explicit_columns.add(column)

    def get_explicit_paths(self, kinds: tuple[str, ...] | None = None) -> set[str]:
        """Return the JSON paths that the input must contain: those set in the policy, and the path of `occurred_at`.

        If `kinds` is set, only fields with one of these value kinds are included.
        """
        names = [name for name in self._explicit_columns if kinds is None or self.field_specs[name].kind in kinds]
        return {path for name in names for path in self.reader.extractor.paths_by_column[name]}

    def get_numeric_paths(self) -> set[str]:
        """Return the paths whose table cells may have a decimal comma or thousands separators."""

        def list_paths(*kinds: str) -> set[str]:
            """Return the JSON paths of the fields whose value kind is in `kinds`, excluding `text:` columns."""
            names = [
                name for name, spec in self.field_specs.items() if spec.kind in kinds and not name.startswith("text:")
            ]
            return {path for name in names for path in self.reader.extractor.paths_by_column[name]}

        return list_paths("number") | (list_paths("decimal", "count") - list_paths("text"))

    def unbatch_lines(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Split each bundle (a message with several events) in `lines` into one row per event.

        Those rows get the columns `bundle` (the index of the message) and `item` (the 1-based position within it).
        """
        if self._json_parser is None or self._envelope.unbatch is None or lines.is_empty():
            return lines
        events = run_with_row_isolation(lines, partial(self._envelope.unbatch, self._json_parser))
        if "withheld_text" in events:
            events = events.with_columns(text=pl.coalesce("withheld_text", "text")).drop("withheld_text")
        # `canonical` omits the format's default `observed_at`, so it is wrong for a mapped one.
        return events.drop("canonical", strict=False) if self._input.fields.observed_at else events

    def decode_lines(self, lines: pl.DataFrame, wall_clock: int) -> pl.DataFrame:
        """Return a record for each of `lines`, as `core.records` describes, without `record` and `known_at`.

        `lines` come from `unbatch_lines`: text, file, origin, position, and optionally partition, timestamp and
        unreadable. `wall_clock` is in epoch microseconds.
        """
        return run_with_row_isolation(
            lines, lambda rows: self.validate_records(self.reader.read_fields(rows), wall_clock)
        )

    def validate_records(self, values: FieldValues, wall_clock: int) -> pl.DataFrame:
        """Return the records of `values`, with `disposition` and `reason`. `wall_clock` is in epoch microseconds."""
        missing_flags = {
            f"missing:{field}": get_column_or_null(values.frame, field).is_null()
            for field in self._envelope.required_fields
        }
        frame = self._apply_defaults(values.frame.with_columns(**missing_flags))
        unreadable = find_first_violations(frame, [*values.record_checks, *values.field_checks.get("where", ())])
        is_included = _get_predicate_column(frame, "where") if self._input.where else pl.lit(True)
        frame, contract_checks, unusable = self._match_contracts(frame.with_columns(included=is_included), values)
        input_checks = [*self._build_format_checks(frame), *self._build_standard_field_checks(values)]
        invalid = find_first_violations(frame, [*_restrict_checks(input_checks, col("included")), *contract_checks])
        skewed = find_first_violations(frame, self._build_clock_skew_checks(wall_clock))
        frame = self._add_disposition(frame, unreadable, invalid, skewed, unusable)
        if self._policy.inputs:
            frame = frame.with_columns(input=pl.lit(self._name))
        if self._policy.output.evidence_fields:
            frame = frame.with_columns(consumed_at=pl.lit(wall_clock, pl.Int64))
        match_columns = (f"for:{contract_id}" for contract_id in self._contracts)
        columns = [*_PASSTHROUGH_COLUMNS, *_DERIVED_COLUMNS, *self._stored_columns, *match_columns]
        return drop_null_columns(pl.DataFrame([frame[name] for name in columns if name in frame]))

    def _add_disposition(
        self,
        frame: pl.DataFrame,
        unreadable_reasons: pl.Series | None,
        invalid_reasons: pl.Series | None,
        skew_reasons: pl.Series | None,
        unusable_reasons: pl.Series | None,
    ) -> pl.DataFrame:
        """Return `frame` with the columns `disposition`, `excluded` (by the input's `where`) and `reason`.

        Each `*_reasons` series holds one refusal reason or null per row, and is None if no row has such a reason. An
        unusable reason refuses a record only if no contract uses the record.
        """

        def has_reason(reasons: pl.Series | None) -> pl.Expr:
            return pl.lit(False) if reasons is None else pl.lit(reasons).is_not_null()

        is_relevant = pl.any_horizontal("retraction", *(f"for:{contract_id}" for contract_id in self._contracts))
        disposition = (
            pl.when(has_reason(unreadable_reasons) | has_reason(invalid_reasons))
            .then(Disposition.INVALID)
            .when(has_reason(skew_reasons))
            .then(Disposition.CLOCK_SKEW)
            .when(is_relevant)
            .then(Disposition.ACCEPTED)
            .when(has_reason(unusable_reasons))
            .then(Disposition.INVALID)
            .otherwise(Disposition.IRRELEVANT)
        )
        all_reasons = (unreadable_reasons, invalid_reasons, skew_reasons, unusable_reasons)
        reason_columns = [pl.lit(reasons) for reasons in all_reasons if reasons is not None]
        return frame.with_columns(
            disposition=disposition.cast(pl.UInt8),
            excluded=pl.when(~col("included")).then(True),
            reason=pl.coalesce(reason_columns or [pl.lit(None, pl.String)]),
        )

    def _build_standard_field_checks(self, values: FieldValues) -> list[RowCheck]:
        """Return the checks for invalid standard fields, and for a missing `occurred_at` or `retracts`."""
        checks = [check for field in DEFAULT_PATHS for check in values.field_checks.get(field, ())]
        checks.append((col("occurred_at").is_null(), self._describe_missing_field("occurred_at")))
        if self._input.retracted_by:
            checks.append((col("retraction") & col("retracts").is_null(), "it names no event in `retracts`"))
        return checks

    def _describe_missing_field(self, column: str) -> str:
        """Return the refusal reason for a record that has no value in `column`."""
        return f"it has no {self.field_specs[column].display_name}"

    def _build_format_checks(self, frame: pl.DataFrame) -> list[RowCheck]:
        """Return the checks of the envelope's constraints, and of the allowed event types."""
        checks: list[RowCheck] = []
        if FORMAT_VIOLATION_COLUMN in frame:
            checks.append((col(FORMAT_VIOLATION_COLUMN).is_not_null(), col(FORMAT_VIOLATION_COLUMN)))
        checks += [
            (col(f"missing:{field}"), self._describe_missing_field(field)) for field in self._envelope.required_fields
        ]
        if allowed_types := self._policy.get_allowed_types(self._input):
            type_prefix = col("type").cast(pl.String).str.head(60)
            reason = pl.format('its type "{}" is not in the policy\'s vocabulary', type_prefix)
            checks.append((~is_type(allowed_types), reason))
        if self._envelope.refuses_duplicate_ids and "item" in frame and "id" in frame:
            is_duplicate = HashGroups(frame["bundle"], frame["id"]).find_repeats()
            checks.append((pl.lit(is_duplicate), pl.format('the id "{}" stands twice in its bundle', "id")))
        return checks

    def _apply_defaults(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with defaults for `type`, `source` and `observed_at`, plus `unmeasured` and `retraction`."""
        occurred_at = get_column_or_null(frame, "occurred_at", pl.Int64)
        observed_at = get_column_or_null(frame, "observed_at", pl.Int64)
        if "timestamp" in frame:
            kafka_timestamp = get_column_or_null(frame, "timestamp", pl.Int64)
            is_create_time = get_column_or_null(frame, "is_create_time", pl.Boolean)
            # A producer may set Kafka's timestamp, which has millisecond precision, to the event time.
            equals_event_time = is_create_time & ((kafka_timestamp - occurred_at).abs() < 1_000)
            is_measured = ~equals_event_time.fill_null(False) & (not self._by_event_time)
            observed_at = pl.coalesce(observed_at, pl.when(is_measured).then(kafka_timestamp))
        event_type = get_column_or_null(frame, "type").fill_null("event").cast(pl.Categorical)
        is_retraction = is_type(self._input.retracted_by or ())
        retracts = (
            pl.when(is_retraction).then("retracts") if "retracts" in frame else get_column_or_null(frame, "retracts")
        )
        return frame.with_columns(event_type).with_columns(
            occurred_at,
            get_column_or_null(frame, "source").fill_null(self._name).cast(pl.Categorical),
            observed_at=pl.coalesce(observed_at, occurred_at),
            unmeasured=pl.when(observed_at.is_null()).then(True),
            retraction=is_retraction,
            retracts=retracts,
        )

    def _match_contracts(
        self, frame: pl.DataFrame, values: FieldValues
    ) -> tuple[pl.DataFrame, list[RowCheck], pl.Series | None]:
        """Match each row of `frame` against each contract, and return a tuple of three results.

        1. `frame` with a boolean column `for:<contract id>` for each contract.

        2. The checks for invalid values in the fields that the contracts read. A violation refuses the record.

        3. For each row, the reason why a matching contract cannot use it, or None if no row has one. Such a record is
        refused only if no other contract uses it.
        """
        invalid_value_checks: list[RowCheck] = []
        is_read_by_column: dict[str, pl.Series] = {}
        unusable_reasons, match_flags = [], {}
        for contract_id, contract in self._contracts.items():
            is_candidate, is_match = self._match_contract(frame, contract)
            invalid_value_checks += _restrict_checks(
                values.field_checks.get(f"where:{contract_id}", ()), pl.lit(is_candidate)
            )
            usability_checks: list[RowCheck] = []
            for requirement in contract.rules.get_field_requirements():
                column = self._policy.get_column_name(requirement)
                is_read = (
                    is_match & frame.select(is_type(requirement.types)).to_series() if requirement.types else is_match
                )
                is_read_by_column[column] = (
                    is_read_by_column[column] | is_read if column in is_read_by_column else is_read
                )
                invalid_value_checks += _restrict_checks(values.field_checks[column], pl.lit(is_read))
                if requirement.required:
                    is_missing = pl.lit(is_read) & get_column_or_null(frame, column).is_null()
                    usability_checks.append((is_missing, self._describe_missing_field(column)))
            usability_checks += _restrict_checks(contract.get_record_checks(frame), pl.lit(is_match))
            reason = find_first_violations(frame, usability_checks)
            match_flags[f"for:{contract_id}"] = is_match if reason is None else is_match & reason.is_null()
            if reason is not None:
                unusable_reasons.append(reason + f" (contract {contract_id})")
        # A value that no contract reads from a record is not part of its content.
        masked_columns = {
            column: pl.when(is_read).then(get_column_or_null(frame, column))
            for column, is_read in is_read_by_column.items()
            if column in frame and column not in DEFAULT_PATHS and not is_read.all()
        }
        first_unusable_reason = pl.select(pl.coalesce(unusable_reasons)).to_series() if unusable_reasons else None
        return frame.with_columns(**match_flags, **masked_columns), invalid_value_checks, first_unusable_reason

    def _match_contract(self, frame: pl.DataFrame, contract: InputValidator) -> tuple[pl.Series, pl.Series]:
        """Return, for each row, whether it has a type that `contract` reads, and whether it also passes its `where`."""
        rules, where_column = contract.rules, f"where:{contract.rules.id}"
        counted_types, declaring_types = rules.get_counted_types(), rules.get_declaring_types()
        has_type = ~col("retraction") if counted_types is None else is_type([*counted_types, *declaring_types])
        if self._envelope.allows_no_subject:
            has_type &= get_column_or_null(frame, "subject").is_not_null() | is_type(declaring_types)
        passes_where = _get_predicate_column(frame, where_column) if rules.where else pl.lit(True)
        # `where` selects the events of subjects, so a declaration for which it is null still matches.
        passes_where |= is_type(declaring_types) & get_column_or_null(frame, where_column, pl.Boolean).is_null()
        is_candidate = col("included") & has_type
        flags = frame.with_columns(is_candidate=is_candidate, is_match=is_candidate & passes_where)
        return flags["is_candidate"], flags["is_match"]

    def _build_clock_skew_checks(self, wall_clock: int) -> list[RowCheck]:
        """Return the checks for timestamps more than `max_clock_skew` after `observed_at`, or after `wall_clock`."""
        max_skew = self._policy.policy.max_clock_skew
        occurred_at, observed_at, limit = col("occurred_at"), col("observed_at"), format_duration(max_skew)
        max_timestamp = pl.max_horizontal(occurred_at, observed_at)
        after_observation_reason = pl.format(
            f'it occurred at "{{}}", more than {limit} after it was observed at "{{}}"',
            format_timestamp_column(occurred_at),
            format_timestamp_column(observed_at),
        )
        after_wall_clock_reason = pl.format(
            f'it is stamped "{{}}", more than {limit} past the wall clock', format_timestamp_column(max_timestamp)
        )
        return [
            (col("included") & (occurred_at > observed_at + max_skew), after_observation_reason),
            (max_timestamp > wall_clock + max_skew, after_wall_clock_reason),
        ]


def _get_predicate_column(frame: pl.DataFrame, column: str) -> pl.Expr:
    """Return an expression for the boolean `column` of `frame`, which is false if it is null or absent."""
    return get_column_or_null(frame, column, pl.Boolean).fill_null(False)


def _restrict_checks(checks: Iterable[RowCheck], condition: pl.Expr) -> list[RowCheck]:
    """Return `checks`, applied only to the rows in which `condition` holds."""
    return [(condition & predicate, reason) for predicate, reason in checks]
