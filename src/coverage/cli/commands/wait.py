"""The `wait` command, which blocks until the selected scopes meet the requirements."""

from dataclasses import replace
from typing import Annotated

import typer

from ... import Ledger, Selection
from ...ledger.db.connect import DEFAULT_LEDGER
from ...query.scope_ids import add_scope_id
from ...query.wait import WaitResult, wait_for_scopes
from ...timestamps import SECOND
from ..json_output import print_json
from ..options import GroupOption, JsonOption, LedgerOption, WindowOption, parse_duration_option
from ..rendering import format_count, print_frame, print_line
from ..selection_options import HISTORY_FIELDS, add_selection_options


@add_selection_options(*HISTORY_FIELDS, "tenant", "environment")
def wait_for_requirements(
    *,
    contract: Annotated[str, typer.Option("--contract", metavar="ID", help="The contract.", show_default=False)],
    window: WindowOption = None,
    group: GroupOption = None,
    require: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Of stable, complete and target, with commas between. "
            "Default: stable,complete; or stable,target if the contract has a target.",
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Such as 30m. 0 checks once, without waiting.")
    ] = "1h",
    ledger: LedgerOption = DEFAULT_LEDGER,
    selection: Selection,
    as_json: JsonOption = False,
) -> None:
    """Wait until all matching scopes are stable and complete.

    --require changes these requirements. Exit with status 1 if they are not met by --timeout, or no scope matches.
    """
    requirements = None if require is None else [name.strip() for name in require.split(",")]
    timeout_seconds = parse_duration_option(timeout, "--timeout") / SECOND
    selection = replace(selection, contract=contract, group=group, window=window)
    with Ledger(ledger) as reader:
        result = wait_for_scopes(reader, selection, requirements, timeout_seconds)
        timezone = reader.get_timezone(selection)
    requirement_text = " and ".join("on target" if name == "target" else name for name in result.require)
    failure_reason = "The history is sealed" if result.is_sealed else f"Timed out after {timeout}"
    if as_json:
        print_json({"is_met": result.is_met, **vars(result), "examples": add_scope_id(result.examples)})
    elif result.is_met:
        print_line(f"{format_count(result.scopes, 'scope')} matched: {requirement_text}.")
        print_line(_format_counts(result))
    elif not result.scopes:
        print_line(f"{failure_reason}, and no scope matches.")
    else:
        unmet_scopes = f"{result.unmet:,} of {format_count(result.scopes, 'scope')}"
        print_line(f"{failure_reason}. Not {requirement_text}: {unmet_scopes}.", "bold")
        print_line(_format_counts(result))
        headers = {name: name for name in ("tenant", "environment", "group")}
        print_frame(result.examples, headers | {"window_start": "window", "statement": "statement"}, timezone)
    raise typer.Exit(0 if result.is_met else 1)


def _format_counts(result: WaitResult) -> str:
    """Return sentences with the observed, expected, missing, waived and unknown counts of `result`."""
    counts = result.counts
    sentences = []
    if counts["unknown"] < result.scopes:
        waived = f", {counts['waived']:,} waived" if counts["waived"] else ""
        sentences.append(
            f"{counts['observed']:,} of {counts['expected']:,} observed, {counts['missing']:,} missing{waived}."
        )
    if counts["unknown"]:
        sentences.append(f"Completeness is unknown for {format_count(counts['unknown'], 'scope')}.")
    return " ".join(sentences)
