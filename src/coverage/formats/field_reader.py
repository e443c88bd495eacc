"""Reads typed fields from JSON texts: extracts and converts them, and builds the checks of their validity."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import polars as pl
from polars import col

from ..columnar.frames import drop_null_columns, get_column_or_null
from ..names import normalize_names
from ..policy.contracts import ValueKind
from ..policy.inputs import TimestampOptions
from ..policy.types import FieldSource, SqlExpression
from ..timestamps import SECOND
from .json_extraction import MAX_NESTING_DEPTH, ExtractionSpec, JsonExtractor, find_overnested_rows
from .type_conversion import MAX_KEY_BYTES, RowCheck, convert_texts, is_invalid_key

# The years 100 to 9000. 9999-12-31 often means "never", and adding a duration to it must not overflow.
_TIMESTAMP_RANGE = (-59_011_459_200 * SECOND, 221_845_392_000 * SECOND)


@dataclass(frozen=True)
class FieldSpec:
    """The specification of how one field is extracted, converted and validated."""

    label: str
    """The field's name in refusal reasons."""
    extraction: ExtractionSpec
    kind: ValueKind | None = "text"
    """None for a column that is not converted or stored, such as a predicate."""
    is_key: bool = False

    @classmethod
    def from_predicate(cls, sql: str, config_path: str) -> Self:
        """Return the spec of the `where` predicate `sql`, which the policy sets at `config_path`."""
        return cls("where", ExtractionSpec([SqlExpression(sql=sql)], config_path, "predicate"), kind=None)

    @classmethod
    def from_path(cls, path: str, config_path: str) -> Self:
        """Return the spec of the unconverted text at `path`, which the policy names at `config_path`."""
        return cls(path, ExtractionSpec([[path]], config_path, "any"))

    @property
    def is_name(self) -> bool:
        """Whether the field is a subject or a group, whose text is normalized."""
        return self.is_key and self.label in ("subject", "group")

    @property
    def display_name(self) -> str:
        """The field's name in refusal reasons: `label`, followed by the source path in parentheses if that differs."""
        source = self.extraction.sources[0]
        path = "its SQL" if isinstance(source, SqlExpression) else " + ".join(source)
        return self.label if path == self.label else f"{self.label} ({path})"


@dataclass(frozen=True)
class FieldValues:
    """The fields of a batch of lines, and the checks that find the invalid ones."""

    frame: pl.DataFrame
    """The fields that any row has, the columns of the input lines, and the columns that the checks read."""
    record_checks: list[RowCheck]
    """The checks that make a whole record unreadable."""
    field_checks: dict[str, list[RowCheck]]
    """The checks of each field, by column name."""


class FieldReader:
    """Reads the fields that `field_specs` describe from batches of lines. Not thread-safe."""

    def __init__(
        self,
        field_specs: Mapping[str, FieldSpec],
        timestamp_options: TimestampOptions,
        config_path: str,
        max_record_bytes: int,
        digest_excluded_source: FieldSource | None = None,
    ) -> None:
        """Create a reader for `field_specs`, which are keyed by output column name.

        `config_path` names the policy table that sets `timestamp_options`, for error messages. A record larger than
        `max_record_bytes` is unreadable. If `digest_excluded_source` is set, each record without an `id` gets a content
        hash that excludes those paths.
        """
        self.field_specs, self.max_record_bytes = field_specs, max_record_bytes
        self._timestamp_options, self._config_path = timestamp_options, config_path
        extraction_specs = {name: spec.extraction for name, spec in field_specs.items()}
        self.extractor = JsonExtractor(extraction_specs, digest_excluded_source)

    @property
    def paths(self) -> list[str]:
        """The distinct JSON paths that the fields read."""
        return list(dict.fromkeys(path for paths in self.extractor.paths_by_column.values() for path in paths))

    def read_fields(self, lines: pl.DataFrame) -> FieldValues:
        """Return the fields of `lines`, which have `text`, `file` and optionally `unreadable` (a refusal reason)."""
        texts = lines["text"]
        is_oversized = texts.str.len_bytes() > self.max_record_bytes
        is_overnested = pl.Series([False]).new_from_index(0, lines.height)
        is_overnested.scatter(
            find_overnested_rows(texts.set(is_oversized, None) if is_oversized.any() else texts), True
        )
        exceeds_limit = is_oversized | is_overnested
        parseable_lines = lines.with_columns(texts.set(exceeds_limit, None)) if exceeds_limit.any() else lines
        extracted = drop_null_columns(self.extractor.extract_columns(parseable_lines))

        columns = {column.name: column for column in (*lines, *extracted)}
        flags = {"oversized": is_oversized, "overnested": is_overnested}
        columns |= {name: flag.set(~flag, None) for name, flag in flags.items() if flag.any()}
        for name, spec in self.field_specs.items():
            self._convert_field(name, spec, extracted, columns)
        frame = pl.DataFrame(columns)
        field_checks = {name: _build_field_checks(name, spec, frame) for name, spec in self.field_specs.items()}
        return FieldValues(frame, self._build_record_checks(frame), field_checks)

    def _convert_field(
        self, name: str, spec: FieldSpec, extracted: pl.DataFrame, columns: dict[str, pl.Series]
    ) -> None:
        """Set `columns[name]` to the typed value of `extracted[name]`, and add `error:<name>` if any is invalid."""
        if name in extracted and spec.kind:
            texts = normalize_names(extracted[name]) if spec.is_name else extracted[name]
            converted = convert_texts(texts, spec.kind, self._timestamp_options, self._config_path)
            columns[name] = converted["value"]
            if "error" in converted:
                columns[f"error:{name}"] = _format_field_errors(spec, extracted[name], converted["error"])
        if (timestamps := columns.pop(f"timestamp:{name}", None)) is not None:
            columns[name] = timestamps.fill_null(columns[name]) if name in columns else timestamps
        if spec.kind == "time" and name in columns:
            columns[name] = columns[name].clip(*_TIMESTAMP_RANGE)

    def _build_record_checks(self, frame: pl.DataFrame) -> list[RowCheck]:
        """Return the checks that find the unreadable records in `frame`."""
        reason_by_flag: dict[str, pl.Expr | str] = {
            "unreadable": col("unreadable"),
            "oversized": f"it is larger than max_record_bytes ({self.max_record_bytes})",
            "overnested": f"it nests deeper than the limit of {MAX_NESTING_DEPTH} levels",
            "not_object": "it is not a JSON object",
            "nested": col("nested") + " holds an object or a list, not one value",
        }
        return [(col(flag).is_not_null(), reason) for flag, reason in reason_by_flag.items() if flag in frame]


def _build_field_checks(name: str, spec: FieldSpec, frame: pl.DataFrame) -> list[RowCheck]:
    """Return the checks that find the rows of `frame` in which the field `name` is invalid."""
    checks: list[RowCheck] = []
    if f"failed:{name}" in frame:
        reason = f"the SQL of {spec.extraction.config_path} fails on it"
        checks.append((get_column_or_null(frame, f"failed:{name}"), reason))
    if f"error:{name}" in frame:
        error = get_column_or_null(frame, f"error:{name}")
        checks.append((error.is_not_null(), error))
    if spec.is_key and name in frame:
        reason = f"{spec.display_name} is over {MAX_KEY_BYTES} bytes or holds a control character"
        checks.append((is_invalid_key(get_column_or_null(frame, name)), reason))
    return checks


def _format_field_errors(spec: FieldSpec, texts: pl.Series, errors: pl.Series) -> pl.Series:
    """Return each refusal reason: the field's name, the start of its text (except for a list), and its error."""
    quoted_text = " " if spec.kind == "list" else ' "' + texts.str.head(60).str.replace_all("\x00", " ") + '" '
    return spec.display_name + quoted_text + errors
