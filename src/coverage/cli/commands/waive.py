"""The `waive` and `waivers` commands, which grant, revoke and list waivers."""

from typing import TYPE_CHECKING, Annotated

import polars as pl
import typer
from polars import col

from ... import Ledger, Selection, UsageError
from ...ledger.db.connect import DEFAULT_LEDGER
from ..json_output import print_json
from ..options import AuthorOption, JsonOption, LedgerOption, ReasonOption, resolve_author
from ..rendering import format_count, format_value, print_frame, print_line
from ..selection_options import GROUP_FIELDS, HISTORY_FIELDS, add_selection_options

if TYPE_CHECKING:
    from ...jobs.waivers import Waived

_MAX_PRINTED_SUBJECTS = 5
_WAIVER_COLUMNS = (
    *("number", "contract", "tenant", "environment", "group", "subjects", "start", "until", "author", "reason"),
    *("known_at", "revoked_at", "revoked_by", "revoked_for"),
)


@add_selection_options(*GROUP_FIELDS)
def submit_waiver(
    *,
    reason: ReasonOption,
    subjects: Annotated[list[str] | None, typer.Argument(metavar="[SUBJECT]...", show_default=False)] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="What is owed from then on.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="What is owed before then.")] = None,
    revoked_number: Annotated[
        int | None, typer.Option("--revoke", metavar="NUMBER", help="End this waiver instead.")
    ] = None,
    author: AuthorOption = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    selection: Selection,
    as_json: JsonOption = False,
) -> None:
    """Waive missing subjects or a time range, or revoke a waiver. Affected scopes get a corrected revision."""
    from ...jobs.waivers import revoke, waive

    author = resolve_author(author)
    policy, version = selection.policy, selection.version
    filters = {
        "contract": selection.contract,
        "tenant": selection.tenant,
        "environment": selection.environment,
        "group": selection.group,
        "start": start,
        "until": until,
    }
    if revoked_number is None:
        result = waive(
            ledger, reason=reason, author=author, subjects=subjects or (), policy=policy, version=version, **filters
        )
    elif subjects or any(filters.values()):
        raise UsageError("--revoke ends a whole waiver, so it takes no subjects, times or scopes.")
    else:
        result = revoke(ledger, revoked_number, reason=reason, author=author, policy=policy, version=version)
    if as_json:
        print_json(result)
    else:
        _print_waiver_result(result, ledger, is_revocation=revoked_number is not None)


def _print_waiver_result(result: "Waived", ledger: str, is_revocation: bool) -> None:
    """Print whether the granted or revoked waiver is pending, or when it took effect and its correction count."""
    state = "revoked" if is_revocation else "granted"
    summary = f"Waiver {result.number} of {result.policy_id} v{result.policy_version} is {state}"
    if result.known_at is None:
        print_line(
            f"{summary}. It takes effect at the worker's next tick; `status` says what holds its clock.", "yellow"
        )
        return
    with Ledger(ledger) as reader:
        timezone = reader.get_timezone(Selection(result.policy_id, result.policy_version))
    known_at = format_value(result.known_at, timezone)
    print_line(f"{summary}, as known at {known_at} {timezone}: {format_count(result.corrections, 'correction')}.")
    if not result.corrections and not is_revocation:
        print_line(
            "It covers nothing that an assessment lacks so far. It applies to open and later scopes too.", "yellow"
        )


@add_selection_options(*HISTORY_FIELDS)
def show_waivers(*, ledger: LedgerOption = DEFAULT_LEDGER, selection: Selection, as_json: JsonOption = False) -> None:
    """List the waivers, with who granted and who revoked each."""
    from ...jobs.waivers import list_waivers

    with Ledger(ledger) as reader:
        histories = reader.require_histories(selection)
        history_waivers = [(history, list_waivers(reader.database, history)) for history in histories]
    if as_json:
        print_json([history.policy_fields | row for history, waivers in history_waivers for row in waivers.to_dicts()])
        return
    headers = {name: name.replace("_", " ") for name in _WAIVER_COLUMNS}
    for history, waivers in history_waivers:
        if waivers.height:
            print_line(f"Policy {history.label}. Times are in {history.timezone}.", "bold")
            print_frame(waivers.with_columns(_format_subject_list()), headers, history.timezone)
    if not any(waivers.height for _, waivers in history_waivers):
        print_line("There is no waiver.")


def _format_subject_list() -> pl.Expr:
    """Return the list column `subjects` as text, truncated to `_MAX_PRINTED_SUBJECTS` names."""
    omitted_count = col("subjects").list.len().cast(pl.Int64) - _MAX_PRINTED_SUBJECTS
    suffix = pl.when(omitted_count > 0).then(pl.format(" and {} more", omitted_count)).otherwise(pl.lit(""))
    return col("subjects").list.head(_MAX_PRINTED_SUBJECTS).list.join(", ") + suffix
