"""The `gate` command, a freshness check for CI. If it fails, it lists the causes and exits with status 1."""

from typing import Annotated, Any

import typer

from ... import Gate, gate, load_policy
from ...freshness.flows import serialize_freshness_status
from ...ledger.db.connect import DEFAULT_LEDGER
from ...timestamps import floor_to_tick, format_timestamp
from ..freshness_rendering import print_artifacts, print_flows
from ..json_output import print_json
from ..options import JsonOption, LedgerOption, PolicyFileArgument
from ..rendering import format_count, print_line


def check_freshness(
    policy_file: PolicyFileArgument,
    ledger: LedgerOption = DEFAULT_LEDGER,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Measure ages to this time. Default: now.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the freshness of each flow and artifact.

    Exit with status 1 unless each is fresh, or declared silent in the policy.
    """
    policy = load_policy(policy_file)
    result = gate(policy, ledger, at)
    if as_json:
        print_json(_serialize_gate_result(result))
    else:
        _print_gate_result(result, policy.timezone or "UTC")
    raise typer.Exit(0 if result.passed else 1)


def _serialize_gate_result(result: Gate) -> dict[str, Any]:
    """Return `result` as the JSON object that `gate --json` prints."""
    return {
        "passed": result.passed,
        "at": format_timestamp(result.at),
        "causes": result.causes,
        "unmatched": result.unmatched,
        "flows": list(map(serialize_freshness_status, result.flows)),
        "artifacts": list(map(serialize_freshness_status, result.artifacts)),
    }


def _print_gate_result(result: Gate, timezone: str) -> None:
    """Print the flows and artifacts of `result` with times in `timezone`, then whether it passed, or the causes."""
    if result.flows:
        print_flows(result.flows, result.at, timezone)
        print_line()
    if result.artifacts:
        print_artifacts(result.artifacts, result.at, timezone)
        print_line()
    print_line(f"Times are in {timezone}.", "dim")
    checked_at = format_timestamp(floor_to_tick(result.at))
    if result.passed:
        print_line(f"The gate passes at {checked_at}. That says nothing of completeness.", "green")
        return
    print_line(f"The gate fails at {checked_at}, with {format_count(len(result.causes), 'cause')}:", "bold red")
    for cause in result.causes:
        print_line(f"  {cause}")
