"""Reads rosters and batch files. One invalid row refuses the file, since it would falsify a denominator."""

import tempfile
from pathlib import Path

import polars as pl

from ..columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ..core.contracts.interfaces import InputValidator
from ..errors import UsageError
from ..policy.contracts.base import PopulationSource
from ..policy.inputs import TimestampOptions
from .column_validation import ColumnValidator
from .field_reader import FieldReader, FieldSpec
from .files.jsonl import FileOpener, JsonLinesFile
from .json_extraction import ExtractionSpec
from .type_conversion import RowCheck, find_first_violations
from .unread_columns import check_unread_columns, list_json_keys


def read_population(contract: InputValidator) -> pl.DataFrame:
    """Read the contract's `expected` file, and return its distinct rows, sorted by all columns.

    Columns that are null in every row are omitted. Raises `UsageError` if the file is empty or has an invalid row.
    """
    expected, requirements = contract.rules.expected, contract.get_population_fields()
    assert expected is not None
    config_path, path = f"contract[{contract.rules.id}].expected", contract.policy.resolve_path(expected.file)
    field_names, mapped_fields = [requirement.name for requirement in requirements], expected.fields.model_fields_set
    if unknown_fields := mapped_fields.difference(field_names):
        raise UsageError(f"{config_path}.fields.{min(unknown_fields)}: this kind of contract has no such column.")
    reader = _create_reader(contract, expected, config_path)
    required_fields = [requirement.name for requirement in requirements if requirement.required]
    paths_by_column = reader.extractor.paths_by_column
    required_paths = {
        path for name in (*required_fields, *mapped_fields, "where") for path in paths_by_column.get(name, ())
    }
    unmapped_fields = [name for name in field_names if name not in mapped_fields]
    required_schema = {
        name: pl.Int64 if reader.field_specs[name].kind == "time" else pl.String for name in required_fields
    }
    frames = [pl.DataFrame(schema={"origin": pl.String, "position": pl.Int64} | required_schema)]
    with tempfile.TemporaryDirectory(prefix="coverage-") as temp_directory:
        for file in FileOpener(Path(temp_directory), reader.paths).open_path(path):
            file_frames, file_columns = _read_file(file, reader, required_fields, required_paths)
            check_unread_columns(file.origin, config_path, file_columns, reader.paths, unmapped_fields)
            frames += file_frames
    rows = concat_frames(frames)
    if rows.is_empty():
        raise UsageError(f"{path} lists no subject, so {config_path} would expect nothing.")
    columns = [name for name in field_names if name in rows]
    rows = rows.unique(columns, keep="first", maintain_order=True)
    _raise_on_violation(rows, list(contract.get_population_checks(rows)))
    return rows.select(columns).sort(columns)


def _create_reader(contract: InputValidator, expected: PopulationSource, config_path: str) -> FieldReader:
    """Return a reader of the contract's population fields, and of the predicate `expected.where`."""
    policy = contract.policy
    specs = {}
    for requirement in contract.get_population_fields():
        name, kind = requirement.name, requirement.kind
        source = getattr(expected.fields, name) or [name]
        extraction = ExtractionSpec([source], config_path, "time" if kind == "time" else "scalar")
        specs[name] = FieldSpec(name, extraction, kind, is_key=kind == "text")
    if expected.where:
        specs["where"] = FieldSpec.from_predicate(expected.where, f"{config_path}.where")
    input_date_order = next((input_.date_order for input_ in policy.named_inputs.values() if input_.date_order), None)
    timestamp_options = TimestampOptions(
        timezone=expected.timezone or policy.timezone, date_order=expected.date_order or input_date_order
    )
    return FieldReader(specs, timestamp_options, f"[input] or {config_path}", policy.policy.max_record_bytes)


def _read_file(
    file: JsonLinesFile, reader: FieldReader, required_fields: list[str], required_paths: set[str]
) -> tuple[list[pl.DataFrame], list[str]]:
    """Return the rows of each block of `file`, and its column names. Raises `UsageError` for an invalid row."""
    validator = ColumnValidator(reader, required_paths)
    validator.observe_header(file.columns or [])
    frames, columns = [], dict.fromkeys(file.columns or [])
    for block in file.iter_blocks():
        lines = block.parse_lines()
        if file.columns is None:
            validator.observe_lines(lines)
        if error_message := validator.get_error_message():
            raise UsageError(f"{file.origin}: {error_message}")
        if lines.is_empty():
            continue
        frames.append(_read_valid_rows(reader, lines, required_fields))
        if file.columns is None:
            columns |= dict.fromkeys(list_json_keys(reader, lines["text"]))
    return frames, list(columns)


def _read_valid_rows(reader: FieldReader, lines: pl.DataFrame, required_fields: list[str]) -> pl.DataFrame:
    """Return the fields of the `lines` that pass `where`. Raises `UsageError` for an invalid row."""
    fields = reader.read_fields(lines)
    _raise_on_violation(fields.frame, [*fields.record_checks, *fields.field_checks.get("where", ())])
    rows = fields.frame
    if "where" in reader.field_specs:
        rows = rows.filter(get_column_or_null(rows, "where", pl.Boolean).fill_null(False))
    missing_checks: list[RowCheck] = [
        (get_column_or_null(rows, name).is_null(), f"it has no {name}") for name in required_fields
    ]
    _raise_on_violation(
        rows, [*(check for checks in fields.field_checks.values() for check in checks), *missing_checks]
    )
    return drop_null_columns(
        rows.select("origin", "position", *(name for name in reader.field_specs if name in rows and name != "where"))
    )


def _raise_on_violation(rows: pl.DataFrame, checks: list[RowCheck]) -> None:
    """Raise a `UsageError` that names the first of `rows` that violates one of `checks`."""
    reasons = find_first_violations(rows, checks)
    if reasons is not None:
        invalid_rows = rows.select("origin", "position", reason=reasons).drop_nulls("reason")
        origin, position, reason = invalid_rows.row(0)
        remainder = f" {invalid_rows.height - 1} more rows are wrong." if invalid_rows.height > 1 else ""
        raise UsageError(f"{origin}, row {position}: {reason}.{remainder}")
