"""The Typer application: registers the commands, and turns exceptions into messages and exit statuses."""

import os
import re
import sys
from importlib.metadata import version
from itertools import pairwise
from typing import Annotated

import typer
from duckdb import OutOfMemoryException

from ..errors import CoverageError, UsageError, translate_disk_full
from .commands import advise, alerts, audit, check, export, gate, init, query, reassess, run, serve, status, wait, waive
from .rendering import escape_control_characters
from .selection_options import Command

_CONNECTION_STRING_PATTERN = re.compile(r"postgres(ql)?://|(\w+=\S*\s+)*password\s*=")

app = typer.Typer(
    help="Complete relative to what, as known when, under which policy?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Command] = {
    "init": init.propose_policy,
    "replay": run.replay_inputs,
    "run": run.run_worker,
    "status": status.show_status,
    "history": query.show_history,
    "missing": query.show_missing,
    "explain": query.show_evidence,
    "export": export.export_rows,
    "check": check.check_policy_file,
    "gate": gate.check_freshness,
    "wait": wait.wait_for_requirements,
    "waive": waive.submit_waiver,
    "waivers": waive.show_waivers,
    "alerts": alerts.show_alerts,
    "ack": alerts.submit_acknowledgement,
    "serve": serve.serve_dashboard,
    "verify": audit.verify_ledger,
    "advise": advise.show_advice,
    "reassess": reassess.reassess_policy,
    "diff": reassess.show_diff,
    "prune": audit.prune_evidence,
}
for command_name, command in _COMMANDS.items():
    app.command(command_name)(command)


def _print_version(is_requested: bool) -> None:
    """Print the package version and exit, if `--version` was given (`is_requested`)."""
    if is_requested:
        print(version("coverage-engine"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Declare the options that precede the command name. Typer handles them through their callbacks."""


def run_cli() -> None:
    """Run the command in `sys.argv`.

    On a `CoverageError`, an `OSError` or memory exhaustion, print a message without a traceback, and exit with a
    non-zero status. A broken pipe is ignored.
    """
    try:
        try:
            _reject_misplaced_credentials(sys.argv[1:])
            app()
        finally:
            _flush_stdout()
    except CoverageError as error:
        _exit_with_error(error)
    except BrokenPipeError:  # as after `| head`
        pass
    except OSError as error:
        _exit_with_error(CoverageError(str(error)))
    except (MemoryError, OutOfMemoryException):
        _exit_with_error(CoverageError("There is not enough memory. Committed results remain in the ledger."))


def _reject_misplaced_credentials(arguments: list[str]) -> None:
    """Raise `UsageError` if `arguments` has a connection string that does not follow --ledger or --reason.

    This runs before argument parsing, whose error messages would print the password.
    """
    for position, (previous, argument) in enumerate(pairwise(["", *arguments]), 1):
        if _CONNECTION_STRING_PATTERN.match(argument) and previous not in ("--ledger", "--reason"):
            raise UsageError(
                f"Argument {position} is a connection string, or a part of one. Give it after --ledger, in quotes."
            )


def _flush_stdout() -> None:
    """Flush standard output now. A failure at interpreter exit would bypass the error message and exit status."""
    with translate_disk_full("standard output"):
        try:
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):  # a closed pipe must not change the exit status of `gate`
                raise


def _exit_with_error(error: CoverageError) -> None:
    """Print `error` to standard error, and exit with its `exit_status`."""
    message = escape_control_characters(str(error), keep="\n")
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(error.exit_status)
