"""The arguments and options that several commands share, and their parsers."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from ..timestamps import parse_duration

PolicyFileArgument = Annotated[Path, typer.Argument(metavar="POLICY", help="The policy, in TOML.", show_default=False)]
LedgerOption = Annotated[
    str,
    typer.Option(
        "--ledger",
        envvar="COVERAGE_LEDGER",
        metavar="PATH|URL",
        help="A SQLite file, or a PostgreSQL connection string.",
    ),
]
ProcessesOption = Annotated[int, typer.Option(min=1, max=64, metavar="N", help="The number of worker processes.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
LimitOption = Annotated[
    int | None,
    typer.Option(
        min=0, max=10**9, metavar="N", help="At most this many rows; 0 for all. Default: 200 in a table, all in JSON."
    ),
]
PolicyOption = Annotated[str | None, typer.Option("--policy", metavar="ID", help="Only this policy.")]
PolicyVersionOption = Annotated[
    int | None, typer.Option("--policy-version", metavar="N", help="Only this version of it.")
]
ContractOption = Annotated[str | None, typer.Option("--contract", metavar="ID", help="Only this contract.")]
TenantOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")]
EnvironmentOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this environment.")]
GroupOption = Annotated[
    str | None, typer.Option("--group", metavar="NAME", help="Only this batch, or this subject of a cadence.")
]
ScopeArgument = Annotated[
    str | None,
    typer.Argument(metavar="[GROUP|ID]", help="A group, or the id of a scope or an assessment.", show_default=False),
]
WindowOption = Annotated[str | None, typer.Option(metavar="TIME", help="Only the window that starts then.")]
RevisionOption = Annotated[
    int | None, typer.Option(min=1, max=2**31 - 1, metavar="N", help="This revision, even if it is superseded.")
]
AsOfOption = Annotated[str | None, typer.Option(metavar="TIME", help="As known at this time.")]
ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Why. It is kept in the ledger.", show_default=False)]
AuthorOption = Annotated[str | None, typer.Option(metavar="NAME", help="Who decided. Default: your login name.")]


def parse_duration_option(text: str, option_name: str) -> int:
    """Return the duration `text` in microseconds, or raise a `UsageError` that names `option_name`."""
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{option_name}: {error}.") from None


def resolve_author(author: str | None) -> str:
    """Return `author`, or the user's login name if it is None."""
    try:
        return getpass.getuser() if author is None else author
    except (KeyError, OSError):
        raise UsageError("--author has no default, since this user has no login name. Pass --author NAME.") from None
