"""The `verify` and `prune` commands."""

import sys
from dataclasses import astuple
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import UsageError
from ...ledger.db.connect import DEFAULT_LEDGER
from ..json_output import print_json
from ..options import JsonOption, LedgerOption, PolicyOption, PolicyVersionOption
from ..rendering import format_count, format_value, print_line, print_table

if TYPE_CHECKING:
    from ...audit.prune import Pruning
    from ...audit.verify import HistoryVerification


def verify_ledger(
    ledger: LedgerOption = DEFAULT_LEDGER,
    policy: PolicyOption = None,
    version: PolicyVersionOption = None,
    heads: Annotated[
        list[str] | None,
        typer.Option(
            "--head",
            metavar="HASH",
            help="A previously recorded head hash. Verification fails unless the hash chain contains it.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check each history's hash chain, and recompute it from its evidence."""
    from ...audit.verify import MAX_REPORTED_VIOLATIONS, verify

    verification = verify(ledger, policy=policy, version=version, heads=heads or ())
    if as_json:
        print_json({"passed": verification.passed, **vars(verification)})
    else:
        for history in verification.histories:
            _print_history_verification(history, MAX_REPORTED_VIOLATIONS)
        for violation in verification.faults:
            print_line(f"FAILED: {violation.message}", "red")
    raise typer.Exit(0 if verification.passed else 1)


def _print_history_verification(history: "HistoryVerification", max_violations: int) -> None:
    """Print one history's result. With `max_violations` or more, the list of violations may be truncated."""
    label = f"{history.policy_id} v{history.policy_version}"
    if history.faults:
        print_line(f"{label} FAILED:", "red")
        for violation in history.faults:
            print_line(f"  {violation.message}")
        if len(history.faults) >= max_violations:
            print_line("  There may be more.")
        if not history.is_recomputed:
            print_line("  It was not recomputed, since its evidence failed the hash chain check.")
        return
    findings = "" if history.is_pruned else f" and {format_count(history.findings, 'finding')}"
    print_line(f"{label} is verified: {format_count(history.links, 'link')} checked.", "green")
    since_migration = ""
    if history.migrated_at:
        earlier_links = format_count(history.chain_only_links, "link")
        migrated_at = f"{history.migrated_at:%Y-%m-%d %H:%M:%S} UTC"
        print_line(f"  Checked by the hash chain alone: {earlier_links} that earlier rules wrote, up to {migrated_at}.")
        since_migration = " since then"
    print_line(
        f"  Recomputed from the evidence{since_migration}: {format_count(history.revisions, 'revision')}{findings}."
    )
    if history.is_pruned:
        print_line("  It was pruned, so its findings and the revisions of pruned scopes are checked only by hash.")
    print_line(f"  head {history.head}")


def prune_evidence(
    before: Annotated[
        str, typer.Option(metavar="TIME", help="Prune the scopes whose last revision is stable and earlier than this.")
    ],
    ledger: LedgerOption = DEFAULT_LEDGER,
    policy: PolicyOption = None,
    version: PolicyVersionOption = None,
    assume_yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the evidence of scopes that were stable before --before. Assessments and findings are kept."""
    from ...audit.prune import prune

    def confirm_pruning(plans: list["Pruning"]) -> bool:
        """Print `plans` unless --json is set, and return whether to apply them, prompting the user if necessary."""
        if not as_json:
            for plan in plans:
                _print_pruning_plan(plan)
        if dry_run or assume_yes or all(plan.is_empty for plan in plans):
            return not dry_run
        if as_json or not sys.stdin.isatty():
            raise UsageError("Nothing was pruned. It cannot be undone, so add --yes to do it, or --dry-run to look.")
        return typer.confirm("This cannot be undone. Prune?")

    plans = prune(before, ledger, policy=policy, version=version, confirm=confirm_pruning)
    if as_json:
        print_json(plans)
    else:
        print_line("Pruned." if any(plan.is_done for plan in plans) else "Nothing was pruned.")


def _print_pruning_plan(plan: "Pruning") -> None:
    """Print what `plan` would delete, and which commands would no longer work afterwards."""
    label = f"{plan.policy_id} v{plan.policy_version}"
    before = f"{format_value(plan.before)} UTC"
    if plan.is_empty:
        print_line(f"{label}: no evidence is left of any scope that was stable before {before}.")
        return
    print_line(
        f"{label}: pruning before {before} frees {format_count(plan.records, 'record')} ({plan.bytes / 1e6:,.2f} MB)."
    )
    if plan.contracts:
        print_line(
            "These scopes keep their revisions and findings, but `missing` and `explain` will not answer for them:"
        )
        rows = map(astuple, plan.contracts)
        print_table(["contract", "scopes", "incomplete", "first deadline", "last deadline"], rows)
        print_line("A record that arrives for one of them will be a finding, and will not be counted.")
    if plan.within_identity_horizon:
        recent_records = format_count(plan.within_identity_horizon, "record")
        print_line(f"A collision with {recent_records} within identity_horizon will no longer be recognised.")
    print_line(f"`reassess` will no longer work from {label}.")
    print_line()
