"""The read-only commands `history`, `missing` and `explain`."""

import json
from dataclasses import replace
from typing import Annotated, Any

import polars as pl
import typer
from polars import col

from ... import Ledger, Selection, UsageError
from ...core.findings.aggregation import format_location
from ...ledger.db.connect import DEFAULT_LEDGER
from ...serialization import to_json_array
from ...timestamps import to_datetime
from ..missing_table import join_adjoining_gaps
from ..options import JsonOption, LedgerOption, LimitOption, ScopeArgument
from ..rendering import MAX_TABLE_ROWS, format_count, format_value, print_frame, print_line, truncate_rows
from ..selection_options import SCOPE_FIELDS, add_selection_options
from ..status_rendering import UNMEASURED_LATENESS_WARNING

_SCOPE_NAME_COLUMNS = ("contract", "tenant", "environment", "group")
_REVISION_HEADERS = {
    "revision": "rev",
    "known_at": "known at",
    "verdict": "verdict",
    "observed_by_deadline": "occurred on time",
    "known_by_deadline": "known on time",
    "statement": "statement",
}
_RECORD_LABELS = {
    "occurred_at": "occurred",
    "observed_at": "observed",
    "known_at": "known",
    "values": "values",
    "session": "session",
    "sequence": "sequence",
    "source": "source",
    "source_ref": "source ref",
    "location": "read from",
    "reason": "reason",
}
_READ_LIMIT_GROWTH_FACTOR = 16


def _parse_id_argument(argument: str, selection: Selection) -> Selection | None:
    """Return the selection of the scope or assessment whose id is `argument`, or None if it is not an id.

    Raises `UsageError` if the id contradicts `selection`, which holds the command's options.
    """
    id_selection = Selection.from_scope_id(argument)
    if id_selection is None:
        return None
    for name, value in vars(selection).items():
        if name != "as_of" and value is not None and getattr(id_selection, name) not in (None, value):
            option_name = "policy-version" if name == "version" else name
            raise UsageError(f"The id {argument} already sets the {name}. Leave out --{option_name} {value}.")
    return replace(id_selection, revision=id_selection.revision or selection.revision, as_of=selection.as_of)


def _apply_scope_argument(scope: str | None, selection: Selection) -> Selection:
    """Return `selection`, restricted to `scope`: a group, or the id of a scope or an assessment."""
    if scope is None:
        return selection
    if id_selection := _parse_id_argument(scope, selection):
        return id_selection
    if selection.group not in (None, scope):
        raise UsageError(f'The argument names the group "{scope}", and --group names "{selection.group}". Give one.')
    return replace(selection, group=scope)


def _resolve_row_limit(limit: int | None, as_json: bool) -> int | None:
    """Return the maximum number of rows for the option `limit`, or None for all rows."""
    if limit is None:
        return None if as_json else MAX_TABLE_ROWS
    return limit or None


def _format_scope_title(row: dict[str, Any], timezone: str) -> str:
    """Return a heading for the scope of `row`: its names, its window start in `timezone`, and its policy."""
    names = " / ".join(row[name] for name in _SCOPE_NAME_COLUMNS if row[name] is not None)
    window = f" from {format_value(row['window_start'], timezone)}" if row["window_start"] else ""
    return f"{names}{window} (policy {row['policy_id']} v{row['policy_version']})"


def _print_footnotes(ledger: Ledger, selection: Selection, timezone: str, truncation_note: str | None) -> None:
    """Print `timezone`, any `truncation_note`, and a warning if a selected history has unmeasured lateness."""
    if any(history.unmeasured_since is not None for history in ledger.histories(selection)):
        print_line(UNMEASURED_LATENESS_WARNING, "yellow")
    print_line(f"Times are in {timezone}." + (f" {truncation_note}" if truncation_note else ""), "dim")


@add_selection_options(*SCOPE_FIELDS, "as_of")
def show_history(
    *,
    scope: ScopeArgument = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    selection: Selection,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show every revision of each scope."""
    selection = replace(_apply_scope_argument(scope, selection), revision=None)
    row_limit = _resolve_row_limit(limit, as_json)
    with Ledger(ledger) as reader:
        # One extra row shows whether the result is truncated.
        revisions, truncation_note = truncate_rows(reader.history(selection, row_limit and row_limit + 1), row_limit)
        if as_json:
            print(to_json_array(revisions))
            return
        timezone = reader.get_timezone(selection)
        if revisions.is_empty():
            print_line("No assessment matches. `status` lists the scopes that are still open.")
        scope_index = (col("revision") == 1).cum_sum()
        for scope_revisions in revisions.with_columns(scope=scope_index).partition_by("scope"):
            latest = scope_revisions.row(-1, named=True)
            deadline = format_value(latest["deadline"], timezone)
            print_line(f"{_format_scope_title(latest, timezone)}, due {deadline}", "bold")
            print_frame(scope_revisions, _REVISION_HEADERS, timezone)
            print_line()
        _print_footnotes(reader, selection, timezone, truncation_note)


@add_selection_options(*SCOPE_FIELDS, "revision", "as_of")
def show_missing(
    *,
    scope: ScopeArgument = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    selection: Selection,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the missing subjects, slots or sequence numbers.

    Each scope's latest revision is used, unless --revision or --as-of selects an earlier one.
    """
    selection = _apply_scope_argument(scope, selection)
    row_limit = _resolve_row_limit(limit, as_json)
    with Ledger(ledger) as reader:
        if as_json:
            rows, _ = truncate_rows(reader.missing(selection, row_limit and row_limit + 1), row_limit)
            print(to_json_array(rows))
            return
        rows, truncation_note = _read_joined_gaps(reader, selection, row_limit)
        timezone = reader.get_timezone(selection)
        if rows.is_empty():
            print_line(
                "Nothing that a denominator expects is missing. A scope with verdict unknown has no denominator."
            )
        for section_rows in rows.partition_by("section"):
            _print_missing_section(section_rows, timezone)
        _print_footnotes(reader, selection, timezone, truncation_note)


def _read_joined_gaps(ledger: Ledger, selection: Selection, row_limit: int | None) -> tuple[pl.DataFrame, str | None]:
    """Return up to `row_limit` rows of `Ledger.missing`, with consecutive gaps merged, and a truncation note.

    The note is None if no row was omitted. Merging reduces the row count, so the query is repeated with a larger limit
    until there are enough rows.
    """
    read_limit = row_limit and row_limit + 1
    while True:
        rows = ledger.missing(selection, read_limit)
        joined_rows, truncation_note = truncate_rows(join_adjoining_gaps(rows), row_limit)
        if not read_limit or rows.height < read_limit:
            return joined_rows, truncation_note
        if truncation_note:
            if joined_rows["gap_end"].count():
                truncation_note += " A gap may continue in later windows."
            return joined_rows, truncation_note
        read_limit *= _READ_LIMIT_GROWTH_FACTOR


def _print_missing_section(rows: pl.DataFrame, timezone: str) -> None:
    """Print a heading and a table for the missing `rows` of one scope, or of scopes that one gap spans."""
    first_row = rows.row(0, named=True)
    if first_row["window_count"] > 1:
        state = format_count(first_row["window_count"], "window")
    elif first_row["status"] == "open":
        state = "still open"
    else:
        state = f"revision {first_row['revision']}, {first_row['status']}"
    print_line(f"{_format_scope_title(first_row, timezone)}, {state}: {first_row['count']:,} unknown", "bold")
    headers = {
        "subject": "subject",
        "deadline": "due",
        "events": "other events",
        "gap_start": "no reading from",
        "gap_end": "until",
        "first_number": "from number",
        "last_number": "to number",
        "slots": "numbers" if rows["first_number"].count() else "slots",
    }
    named_count = rows["subject"].count()
    if named_count:
        sequence_numbers = col("first_number", "last_number").cast(pl.String)  # printed without thousands separators
        print_frame(rows.drop_nulls("subject").with_columns(sequence_numbers), headers, timezone)
    if first_row["pruned"]:
        print_line("Its evidence has been pruned, so they cannot be named.")
    elif named_count < rows.height:
        unnamed_subjects = format_count(rows["unnamed"][-1], "subject")
        print_line(f"The batch was declared by count, so {unnamed_subjects} cannot be named.")
    print_line()


@add_selection_options(*SCOPE_FIELDS, "revision", "as_of")
def show_evidence(
    *,
    subject: Annotated[
        str | None, typer.Argument(metavar="[SUBJECT|ID]", help="A subject, or an assessment's id.")
    ] = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    selection: Selection,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the records behind a subject or a scope, and how far the sources had been read."""
    if id_selection := _parse_id_argument(subject or "", selection):
        subject, selection = None, id_selection
    with Ledger(ledger) as reader:
        records, truncation_note = truncate_rows(reader.explain(subject, selection), _resolve_row_limit(limit, as_json))
        cursors = reader.cursors(selection)
        if as_json:
            print(f'{{"records": {to_json_array(records)},\n"cursors": {json.dumps(cursors)}}}')
            return
        timezone = reader.get_timezone(selection)
        if records.is_empty():
            print_line("No record of it was known.")
        non_empty_values = pl.when(col("values") != "{}").then("values")
        records = records.with_columns(location=format_location(records), values=non_empty_values)
        for record in records.iter_rows(named=True):
            _print_record(record, timezone)
        for history in reader.histories(selection):
            if history.pruned_before is not None:
                before = format_value(to_datetime(history.pruned_before), timezone)
                print_line(
                    f"Policy {history.label}: the evidence of scopes that were settled before {before} is pruned.",
                    "yellow",
                )
        for cursor in cursors[:MAX_TABLE_ROWS]:
            print_line("Read so far: " + ", ".join(f"{name} {value}" for name, value in cursor.items()), "dim")
        _print_footnotes(reader, selection, timezone, truncation_note)


def _print_record(record: dict[str, Any], timezone: str) -> None:
    """Print `record`, a row of `Ledger.explain`: a heading, then each non-null field, with times in `timezone`."""
    subject = record["subject"] or record["group"]
    scope = f" in {_format_scope_title(record, timezone)}" if record["contract"] else ""
    print_line(f"{subject}: {record['type']} {record['id'] or '(no id)'}, {record['effect']}{scope}", "bold")
    for column, label in _RECORD_LABELS.items():
        if record[column] is not None:
            print_line(f"  {label:<11}{format_value(record[column], timezone)}")
    print_line()
