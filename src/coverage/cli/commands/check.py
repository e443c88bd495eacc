"""The `check` command, which validates a policy without reading events."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from ... import Policy, check_policy, load_policy
from ...logging_config import log_to_stderr
from ...timestamps import format_duration
from ..rendering import format_count, print_line, print_table


def check_policy_file(
    policy_file: Annotated[Path | None, typer.Argument(metavar="[POLICY]", help="The policy, in TOML.")] = None,
    ledger: Annotated[
        str | None, typer.Option(metavar="PATH", help="Also check that its rules match its history here.")
    ] = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema of a policy. The default without POLICY.")
    ] = False,
) -> None:
    """Check a policy, its SQL and its population files."""
    if policy_file is not None:
        policy = load_policy(policy_file)
        log_to_stderr(logging.WARNING)
        population_sizes = check_policy(policy, ledger)
        if not schema:
            print_line(f"{policy_file} is a valid policy: {policy.label}.")
            _print_contracts(policy, population_sizes)
            return
    print(json.dumps(Policy.model_json_schema(), indent=2))


def _print_contracts(policy: Policy, population_sizes: dict[str, int]) -> None:
    """Print a row for each contract. `population_sizes` has the row count of each population file, by contract id."""
    rows = [
        (
            rules.id,
            rules.kind,
            format_count(population_sizes[rules.id], "row") if rules.id in population_sizes else None,
            format_duration(rules.watermark_delay),
            format_duration(rules.allowed_lateness),
        )
        for rules in policy.contracts
    ]
    print_table(["contract", "kind", "expected", "watermark_delay", "allowed_lateness"], rows)
