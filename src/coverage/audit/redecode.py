"""Converts records that one policy decoded into those that another policy would have decoded.

The field values come from the stored evidence, and the new policy's decoder validates them.
"""

from typing import Any

import polars as pl
from polars import col

from ..columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ..core.findings.aggregation import format_location
from ..core.records import Disposition, is_type
from ..errors import UsageError
from ..formats.decoder import FORMAT_VIOLATION_COLUMN, Decoder
from ..formats.field_reader import FieldReader, FieldSpec, FieldValues
from ..formats.json_extraction import FILE_PATH
from ..formats.raw_lines import decode_raw_lines
from ..policy import Policy
from ..policy.contracts import BaseContract
from ..policy.format_defaults import DEFAULT_PATHS
from ..timestamps import MAX_TIMESTAMP

# The input settings that may differ between the two policies, since they do not affect how a record is parsed.
_CHANGEABLE_SETTINGS = {"files", "topics", "fields", "where", "compare", "retracted_by", "vocabulary", "sources"}
_POLICY_INDEPENDENT_COLUMNS = (
    *("record", "known_at", "item", "original"),
    *("is_outlier", "consumed_at", "context", "state_version"),
)


class Redecoder:
    """Re-decodes the evidence of the policy `old` for the policy `new`.

    The constructor raises `UsageError` if `new` reads a field that `old` never stored.
    """

    def __init__(self, old: Policy, new: Policy) -> None:
        if list(old.named_inputs) != list(new.named_inputs):
            reason = f"has the inputs {', '.join(new.named_inputs)}, which is another set or order"
            raise _build_insufficient_evidence_error(old, new, [reason])
        new = Policy.from_rules(new.serialize_rules())  # like `old`, it now omits the fields that only a sink reads
        self._by_input = {name: _InputRedecoder(old, new, name) for name in new.named_inputs}
        reasons = [reason for redecoder in self._by_input.values() for reason in redecoder.incompatibilities]
        if reasons:
            raise _build_insufficient_evidence_error(old, new, list(dict.fromkeys(reasons)))
        self.may_refuse = any(redecoder.may_refuse for redecoder in self._by_input.values())
        """Whether a call can raise `UsageError`, since some records may not have a stored value that `new` reads."""

    def __call__(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return `records` as the new policy decodes them, ordered by record number."""
        if "input" not in records:
            frames = next(iter(self._by_input.values())).redecode_records(records)
        else:
            frames = []
            for (input_name,), input_records in records.partition_by("input", as_dict=True).items():
                frames += self._by_input[input_name].redecode_records(input_records)
        redecoded = concat_frames(frame for frame in frames if frame.height)
        return redecoded if redecoded["record"].is_sorted() else redecoded.sort("record")


def _build_insufficient_evidence_error(old: Policy, new: Policy, reasons: list[str]) -> UsageError:
    """Return the error that the evidence stored under `old` is insufficient for `new`.

    Each of `reasons` is a phrase that continues a sentence about `new`, such as 'reads "x", which was not kept'.
    """
    return UsageError(
        f"The evidence of {old.label} is not enough, since {new.label}\n  "
        + "\n  ".join(reasons)
        + "\nA ledger keeps the values that its policy reads, not whole records. Replay the original input instead."
    )


def _get_matched_types(rules: BaseContract) -> set[str] | None:
    """Return the event types that a contract counts or takes declarations from, or None for all types."""
    counted_types = rules.get_counted_types()
    return None if counted_types is None else {*counted_types, *rules.get_declaring_types()}


def _is_filter_reusable(old: BaseContract, new: BaseContract) -> bool:
    """Return whether `old` evaluated the same `where` on every record on which `new` evaluates it."""
    old_types, new_types = _get_matched_types(old), _get_matched_types(new)
    includes_types = old_types is None or (new_types is not None and new_types <= old_types)
    return includes_types and old.where == new.where and old.get_declaring_types() == new.get_declaring_types()


def _is_same_field(old: FieldSpec, new: FieldSpec) -> bool:
    """Return whether the fields `old` and `new` have the same kind and are extracted from the same sources."""
    return old.kind == new.kind and list(old.extraction.sources) == list(new.extraction.sources)


class _InputRedecoder:
    """Re-decodes the records of the input `input_name`.

    Each field of the policy `new` is copied from a stored column, or derived from stored text columns. If neither is
    possible, the reason is in `incompatibilities`.
    """

    def __init__(self, old: Policy, new: Policy, input_name: str) -> None:
        self._old_policy, self._new_policy = old, new
        self._old_decoder, self._new_decoder = Decoder(old, input_name), Decoder(new, input_name)
        old_input, new_input = old.named_inputs[input_name], new.named_inputs[input_name]
        self.incompatibilities = [
            f"changes `{setting}` in its input, and with it how the records themselves are read"
            for setting in type(new_input).model_fields
            if setting not in _CHANGEABLE_SETTINGS and getattr(old_input, setting) != getattr(new_input, setting)
        ]
        has_same_where = old_input.where == new_input.where
        has_same_retractions = old_input.retracted_by == new_input.retracted_by
        self._has_same_input_filter = has_same_where and has_same_retractions
        contract_columns = {
            old.get_column_name(requirement)
            for rules in old.contracts
            for requirement in rules.get_field_requirements()
        }
        self._partial_columns = contract_columns - set(DEFAULT_PATHS)
        """The columns that were stored only for the records from which a contract read them."""
        self._stored_filters = {"where": ~col("excluded")} if new_input.where and has_same_where else {}
        """For each `where` of the new policy that the old one evaluated too, its stored result."""
        if self._has_same_input_filter:
            self._stored_filters |= self._find_stored_contract_filters()
        stored_specs = {column: spec for column, spec in self._old_decoder.field_specs.items() if spec.kind}
        self._text_column_by_path = self._map_paths_to_text_columns(stored_specs)
        self._source_column_by_field: dict[str, str] = {}
        derived_specs = self._classify_fields(stored_specs, has_same_retractions)
        self._field_reader = None
        if derived_specs and not self.incompatibilities:
            self._field_reader = FieldReader(derived_specs, new_input, "the input", new.policy.max_record_bytes)
        self.may_refuse = "id" in derived_specs or not all(map(self._has_all_values_stored, new.contracts))

    def _find_stored_contract_filters(self) -> dict[str, pl.Expr]:
        """Return, for the `where` of each new contract, the match flag of an old contract that evaluated it."""
        filters = {}
        for rules in self._new_policy.contracts:
            equivalents = [old for old in self._old_policy.contracts if rules.where and _is_filter_reusable(old, rules)]
            if equivalents:
                filters[f"where:{rules.id}"] = col(f"for:{equivalents[0].id}")
        return filters

    def _map_paths_to_text_columns(self, stored_specs: dict[str, FieldSpec]) -> dict[str, str]:
        """Return, by source path, a column that stores the unchanged text at that path for every record."""
        column_by_path = {FILE_PATH: "file"}
        for column, spec in stored_specs.items():
            sources = spec.extraction.sources
            is_complete_text = spec.kind == "text" and column not in self._partial_columns and column != "retracts"
            if is_complete_text and len(sources) == 1 and isinstance(paths := sources[0], list) and len(paths) == 1:
                column_by_path[paths[0]] = column
        return column_by_path

    def _classify_fields(self, stored_specs: dict[str, FieldSpec], has_same_retractions: bool) -> dict[str, FieldSpec]:
        """Return the new fields that must be derived from stored text.

        Adds the copied fields to `_source_column_by_field`, and the unavailable ones to `incompatibilities`.
        """
        derived_specs = {}
        for name, spec in self._new_decoder.field_specs.items():
            # The format is unchanged, and was validated already.
            if name in self._stored_filters or name == FORMAT_VIOLATION_COLUMN:
                continue
            equal_columns = [column for column, stored in stored_specs.items() if _is_same_field(stored, spec)]
            if not (name == "retracts" and has_same_retractions):
                equal_columns = [column for column in equal_columns if column != "retracts"]
            paths = self._new_decoder.reader.extractor.paths_by_column[name]
            missing_paths = [path for path in paths if path not in self._text_column_by_path]
            if name in equal_columns:
                self._source_column_by_field[name] = name
            elif name in ("occurred_at", "observed_at"):
                self.incompatibilities.append(f"takes {name} from elsewhere, and with it the order of the records")
            elif equal_columns:
                complete_columns = [column for column in equal_columns if column not in self._partial_columns]
                self._source_column_by_field[name] = (complete_columns or equal_columns)[0]
            elif missing_paths:
                reason = f'reads "{missing_paths[0]}" ({spec.extraction.config_path}), which was not kept'
                self.incompatibilities.append(reason)
            else:
                derived_specs[name] = spec
        return derived_specs

    def _has_all_values_stored(self, rules: BaseContract) -> bool:
        """Return whether the old policy is certain to have stored every value that the new contract `rules` reads."""
        requirements = rules.get_field_requirements()
        field_names = [self._new_policy.get_column_name(requirement) for requirement in requirements]
        if not any(self._source_column_by_field.get(name) in self._partial_columns for name in field_names):
            return True
        return self._has_same_input_filter and any(
            _is_filter_reusable(old, rules) and old.get_field_requirements() == requirements
            for old in self._old_policy.contracts
        )

    def redecode_records(self, records: pl.DataFrame) -> list[pl.DataFrame]:
        """Return `records` as the new policy decodes them, partitioned into frames that may be empty."""
        from_raw = self._decode_raw_records(records)
        if from_raw.height:
            records = records.join(from_raw, on="record", how="anti", maintain_order="left")
        # A record that the source or the wall clock refused stays refused. A tombstone has no fields to decode.
        is_refused = col("disposition").is_in([Disposition.INVALID.value, Disposition.CLOCK_SKEW.value])
        has_no_event_time = get_column_or_null(records, "occurred_at", pl.Int64).is_null()
        is_tombstone = has_no_event_time & get_column_or_null(records, "excluded").is_null()
        unchanged = records.filter(is_refused | is_tombstone)
        if unchanged.height:
            records = records.filter(~(is_refused | is_tombstone))
        match_flags = [pl.lit(False).alias(f"for:{rules.id}") for rules in self._new_policy.contracts]
        unchanged = drop_null_columns(unchanged.drop("^for:.*$").with_columns(match_flags))
        return [from_raw, unchanged, self._decode_stored_values(records) if records.height else records]

    def _decode_raw_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Decode the invalid `records` from their stored bytes, if those bytes alone reproduce the old `reason`."""
        if "reason" not in records or "original" not in records:
            return pl.DataFrame()
        invalid = records.drop_nulls(["reason", "original"])
        if invalid.is_empty():
            return invalid
        provenance = invalid.select(*_select_provenance(invalid), timestamp=_get_measured_observed_at(invalid))
        lines = provenance.hstack(decode_raw_lines(invalid["original"]))
        old_result = self._old_decoder.decode_lines(lines, MAX_TIMESTAMP)
        old_reasons = old_result.with_columns(get_column_or_null(old_result, "reason"))["reason"]
        is_reproduced = old_reasons.eq_missing(invalid["reason"])
        if not is_reproduced.any():
            return invalid.clear()
        decoded = self._new_decoder.decode_lines(lines.filter(is_reproduced), MAX_TIMESTAMP)
        return decoded.hstack(_get_policy_independent_columns(invalid.filter(is_reproduced)))

    def _decode_stored_values(self, records: pl.DataFrame) -> pl.DataFrame:
        """Copy or derive the new policy's fields from the stored columns of `records`, and validate them."""
        records = records.with_columns(get_column_or_null(records, "excluded", pl.Boolean).fill_null(False))
        copied_fields = [
            get_column_or_null(records, column).alias(name)
            for name, column in self._source_column_by_field.items()
            if column in records
        ]
        fields = records.select(*_select_provenance(records), *copied_fields, **self._stored_filters)
        fields = fields.with_columns(records.select(observed_at=_get_measured_observed_at(records)))
        field_checks: dict[str, list[Any]] = {name: [] for name in self._new_decoder.field_specs}
        if self._field_reader:
            texts = [
                get_column_or_null(records, self._text_column_by_path[path]).cast(pl.String).alias(path)
                for path in self._field_reader.paths
                if path != FILE_PATH
            ]
            json_text = pl.struct(texts).struct.json_encode() if texts else pl.lit("{}")
            lines = records.with_columns(fields["file"], text=json_text).select("text", "file")
            derived = self._field_reader.read_fields(lines)
            fields = fields.with_columns(derived.frame)
            field_checks |= derived.field_checks
        if "digest" in fields:
            fields = fields.with_columns(digest=pl.when(get_column_or_null(fields, "id").is_null()).then("digest"))
        validated = self._new_decoder.validate_records(FieldValues(fields, [], field_checks), MAX_TIMESTAMP)
        if self.may_refuse:
            self._require_stored_values(records, validated)
        return validated.hstack(_get_policy_independent_columns(records))

    def _require_stored_values(self, records: pl.DataFrame, validated: pl.DataFrame) -> None:
        """Raise `UsageError` if a row of `validated` needs a value that was not stored in its row of `records`.

        Otherwise that null would be mistaken for a field that the original record did not have.
        """
        has_no_id = get_column_or_null(validated, "id").is_null()
        has_no_identity = has_no_id & get_column_or_null(validated, "digest").is_null()
        is_accepted = col("disposition") == Disposition.ACCEPTED
        is_missing_by_description = {"the whole of a record without an id": has_no_identity & is_accepted}
        for rules in self._new_policy.contracts:
            may_match = col(f"for:{rules.id}") | get_column_or_null(validated, "reason").is_not_null()
            for requirement in rules.get_field_requirements():
                name = self._new_policy.get_column_name(requirement)
                if (column := self._source_column_by_field.get(name)) in self._partial_columns:
                    is_required = may_match & (is_type(requirement.types) if requirement.types else True)
                    description = f"{self._new_decoder.field_specs[name].display_name} (contract[{rules.id}])"
                    is_missing_by_description[description] = is_required & ~pl.lit(
                        self._is_column_stored(records, column)
                    )
        for description, is_missing in is_missing_by_description.items():
            affected_records = validated.filter(is_missing)
            if affected_records.height:
                location = affected_records.select(format_location(affected_records)).item(0, 0)
                reason = f"reads {description}, which was not kept of {location}"
                raise _build_insufficient_evidence_error(self._old_policy, self._new_policy, [reason])

    def _is_column_stored(self, records: pl.DataFrame, column: str) -> pl.Series:
        """Return, for each of `records`, whether a contract of the old policy read the partial `column` from it."""
        was_read_by_contract = (
            col(f"for:{rules.id}") & (is_type(requirement.types) if requirement.types else True)
            for rules in self._old_policy.contracts
            for requirement in rules.get_field_requirements()
            if self._old_policy.get_column_name(requirement) == column
        )
        return records.select(pl.any_horizontal(was_read_by_contract)).to_series()


def _get_policy_independent_columns(records: pl.DataFrame) -> list[pl.Series]:
    """Return the columns of `records` whose values do not depend on the policy, and are copied unchanged."""
    return [records[name] for name in _POLICY_INDEPENDENT_COLUMNS if name in records]


def _select_provenance(records: pl.DataFrame) -> list[pl.Expr]:
    """Return the columns that a decoder expects beside a line's text: its origin, position, digest and file name."""
    file_name_by_origin = {origin: origin.rpartition("/")[2] for origin in records["origin"].unique()}
    stored_columns = (col(name) for name in ("origin", "partition", "position", "digest") if name in records)
    return [*stored_columns, col("origin").replace_strict(file_name_by_origin, return_dtype=pl.String).alias("file")]


def _get_measured_observed_at(records: pl.DataFrame) -> pl.Expr:
    """Return `observed_at`, with null where it was only a copy of `occurred_at`."""
    observed_at = get_column_or_null(records, "observed_at", pl.Int64)
    return pl.when(col("unmeasured").is_null()).then(observed_at) if "unmeasured" in records else observed_at
