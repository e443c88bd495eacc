"""The `reassess` and `diff` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ... import Ledger, Selection, load_policy
from ...errors import UsageError
from ...ledger.db.connect import DEFAULT_LEDGER
from ..json_output import print_json
from ..options import JsonOption, LedgerOption, LimitOption, PolicyOption, ProcessesOption
from ..rendering import MAX_TABLE_ROWS, format_count, format_value, print_frame, print_line, truncate_rows
from ..status_rendering import format_balance, print_history_summary

if TYPE_CHECKING:
    from ...audit.diff import Diff


def reassess_policy(
    policy_file: Annotated[
        Path, typer.Argument(metavar="NEW_POLICY", help="The policy, with a higher version.", show_default=False)
    ],
    ledger: LedgerOption = DEFAULT_LEDGER,
    source_version: Annotated[
        int | None,
        typer.Option("--from-version", metavar="N", help="Use this version's evidence. Default: the highest below."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Store nothing, and show what would differ.")] = False,
    processes: ProcessesOption = 1,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build a new version's history from the stored evidence."""
    from ...audit.reassess import reassess

    policy = load_policy(policy_file)
    result = reassess(policy, ledger, source_version=source_version, dry_run=dry_run, processes=processes)
    if as_json:
        print_json({**vars(result), "diff": result.diff and _serialize_diff(result.diff, limit)})
        return
    print_line(f"From the evidence of {policy.policy.id} v{result.source_version}: {format_balance(result.balance)}")
    for contract_id in result.new_populations:
        print_line(f"The population of contract {contract_id} was read from its file, and applies from the start.")
    print_line()
    if result.diff:
        _print_diff(result.diff, limit, policy.timezone or "UTC")
        print_line("Nothing was stored.")
        return
    with Ledger(ledger) as reader:
        print_history_summary(reader, reader.histories(Selection(policy.policy.id, policy.policy.version))[0])
    print_line()
    print_line(
        f"`diff {result.source_version} {policy.policy.version}` shows which scopes the two versions judge differently."
    )


def show_diff(
    old: Annotated[str | None, typer.Argument(metavar="[OLD]", help="A version. Default: the one below NEW.")] = None,
    new: Annotated[str | None, typer.Argument(metavar="[NEW]", help="A version. Default: the highest.")] = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    policy: PolicyOption = None,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which scopes two versions of a policy judge differently, and why."""
    from ...audit.diff import diff

    result = diff(ledger, policy=policy, old=_parse_version(old), new=_parse_version(new))
    if as_json:
        print_json(_serialize_diff(result, limit))
        return
    with Ledger(ledger) as reader:
        new_history = reader.histories(Selection(result.policy_id, result.new_version))[0]
    _print_diff(result, limit, new_history.timezone)


def _parse_version(text: str | None) -> int | None:
    """Return the version number in `text`, such as "3" or "v3"."""
    try:
        return None if text is None else int(text.removeprefix("v"))
    except ValueError:
        raise UsageError(
            f'"{text}" is not a version number, such as 3. `reassess --dry-run` compares a policy file.'
        ) from None


def _serialize_diff(diff: "Diff", limit: int | None) -> dict[str, object]:
    """Return the fields of `diff` with at most `limit` scopes, and the full number of scopes as `differing`."""
    scopes, _ = truncate_rows(diff.scopes, limit)
    return {**vars(diff), "differing": diff.scopes.height, "scopes": scopes}


def _print_diff(diff: "Diff", limit: int | None, timezone: str) -> None:
    """Print the changed rules of `diff`, and up to `limit` differing scopes (0: all; None: `MAX_TABLE_ROWS`)."""
    old_label, new_label = f"v{diff.old_version}", f"v{diff.new_version}"
    title_suffix = ":" if diff.rules else ": the rules are the same."
    print_line(f"{diff.policy_id} {old_label} -> {new_label}{title_suffix}", "bold")
    for line in diff.rules:
        print_line(f"  {line}")
    if diff.as_of:
        print_line(f"One history has run further, so both are read as of {format_value(diff.as_of, timezone)}.")
    compared_scopes = format_count(diff.compared, "scope")
    print_line(f"Judged differently: {diff.scopes.height:,} of {compared_scopes}. Times are in {timezone}.")
    if diff.scopes.height:
        scopes, truncation_note = truncate_rows(diff.scopes, MAX_TABLE_ROWS if limit is None else limit)
        headers = {name: name for name in ("contract", "tenant", "environment", "group")}
        headers |= {"window_start": "window", "old_verdict": old_label, "new_verdict": new_label, "why": "why"}
        print_line()
        print_frame(scopes, headers, timezone)
        if truncation_note:
            print_line(f"Only the first {scopes.height:,} are shown. --limit 0 shows all.")
