"""The `export` command, which writes a ledger's rows in a machine-readable format."""

import io
import sys
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Any, cast

import polars as pl
import typer
from polars.io.plugins import register_io_source

from ... import Ledger, Selection, UsageError
from ...ledger.db.connect import DEFAULT_LEDGER
from ...ledger.db.connection_string import is_connection_string
from ...serialization import escape_formulas, to_json_lines
from ..options import LedgerOption
from ..output_file import open_output
from ..selection_options import SCOPE_FIELDS, add_selection_options


class RowType(StrEnum):
    """The kind of ledger rows that `export` writes."""

    ASSESSMENTS = "assessments"
    FINDINGS = "findings"
    REFUSED = "refused"
    OPEN = "open"


class ExportFormat(StrEnum):
    """The output format of `export`. `RAW` writes the original bytes of refused records, one per line."""

    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"
    RAW = "raw"


@add_selection_options(*SCOPE_FIELDS, "as_of")
def export_rows(
    *,
    rows: Annotated[RowType, typer.Argument(help="Assessments, findings, refused records or open scopes.")],
    ledger: LedgerOption = DEFAULT_LEDGER,
    export_format: Annotated[
        ExportFormat, typer.Option("--format", help="raw gives refused records as they came, to mend and replay.")
    ] = ExportFormat.JSONL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    current: Annotated[bool, typer.Option("--current", help="Only each scope's latest revision.")] = False,
    selection: Selection,
) -> None:
    """Write the ledger's rows as JSON Lines, CSV or Parquet."""
    if export_format is ExportFormat.RAW and rows is not RowType.REFUSED:
        raise UsageError("--format raw is for `export refused`.")
    if export_format is ExportFormat.PARQUET and output is None and sys.stdout.isatty():
        raise UsageError("Parquet is binary. Name a file with --output.")
    is_ledger_file = not is_connection_string(ledger) and Path(ledger).exists()
    if output and output.exists() and is_ledger_file and output.samefile(ledger):
        raise UsageError(f"--output {output} is the ledger itself.")
    with Ledger(ledger) as reader:
        match rows:
            case RowType.ASSESSMENTS:
                batches = reader.iter_assessments(selection, current)
            case RowType.FINDINGS:
                batches = reader.iter_findings(selection)
            case RowType.REFUSED:
                batches = reader.iter_refused(selection)
            case RowType.OPEN:
                batches = iter([reader.open_scopes(selection)])
        first_batch = next(batches)  # an invalid selection must raise before an existing file is truncated
        with open_output(output) as stream:
            _write_batches(first_batch, batches, export_format, stream)


class _ErrorRecordingWriter(io.RawIOBase):
    """Wraps a binary stream and records the `OSError` of a failed write, which Polars does not propagate."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.write_error: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return self._stream.write(content)
        except OSError as error:
            self.write_error = error
            raise


def _write_batches(
    first_batch: pl.DataFrame, remaining_batches: Iterator[pl.DataFrame], export_format: ExportFormat, stream: IO[bytes]
) -> None:
    """Write all batches to `stream`. `first_batch` determines the Parquet schema and the CSV header."""
    batches = chain([first_batch], remaining_batches)
    if export_format is ExportFormat.PARQUET:
        writer = _ErrorRecordingWriter(stream)
        lazy_frame = register_io_source(lambda *_: batches, schema=first_batch.schema)
        try:
            lazy_frame.sink_parquet(cast("IO[bytes]", writer))
        except pl.exceptions.ComputeError as error:
            raise writer.write_error or error from None
        return
    for batch in batches:
        if export_format is ExportFormat.CSV:
            stream.write(escape_formulas(batch).write_csv(include_header=batch is first_batch).encode())
        elif export_format is ExportFormat.RAW:
            stream.writelines((content or b"") + b"\n" for content in batch["content"])
        else:
            json_lines = to_json_lines(batch).to_frame()
            stream.write(json_lines.write_csv(include_header=False, quote_style="never").encode())
