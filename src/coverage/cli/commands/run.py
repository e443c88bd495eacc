"""The `replay` and `run` commands, which write a history."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer
from rich.console import Console

from ... import Ledger, Selection, Worker, load_policy
from ...jobs.replay import ProgressCallback, Replay
from ...ledger.db.connect import DEFAULT_LEDGER
from ...logging_config import log_to_stderr
from ...runtime import install_stop_handler, tune_for_kafka
from ..json_output import print_json
from ..options import JsonOption, LedgerOption, PolicyFileArgument, ProcessesOption
from ..rendering import format_count, print_line
from ..status_rendering import build_history_summary, format_balance, print_history_summary

_EVENT_TIME_HINT = (
    "Some events occurred before the first observation, so their windows are unknown. If the observation times mean "
    "nothing, as in a mirrored topic, replay it with --event-time into a new ledger or policy version."
)


@contextmanager
def _open_progress_bar() -> Iterator[ProgressCallback | None]:
    """Yield a callback that updates a progress bar on standard error, or None if that is not a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    from rich.progress import Progress

    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        started_phases = ["reading"]

        def update_progress(phase: str, completed_count: int, total_count: int) -> None:
            """Update the bar with the counts of `phase`, resetting it when a new phase starts."""
            if phase not in started_phases:
                started_phases.append(phase)
                bar.reset(task, description=phase.capitalize())
            bar.update(task, completed=completed_count, total=total_count)

        yield update_progress


def replay_inputs(
    policy_file: PolicyFileArgument,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[INPUT]...", help="Files, or NAME=FILE for one of several inputs.")
    ] = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="Start the history here; leave earlier records unread.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Run the clock to here; leave later records unread.")
    ] = None,
    final: Annotated[
        bool, typer.Option("--final", help="The input is whole: run on until all is stable, and seal the history.")
    ] = False,
    event_time: Annotated[
        bool,
        typer.Option("--event-time", help="Sort by occurred_at and ignore observation times, as for a mirrored topic."),
    ] = False,
    announce: Annotated[
        bool,
        typer.Option("--announce", help="Publish to the policy's outputs and webhooks. Off by default."),
    ] = False,
    processes: ProcessesOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Read past events, from files or topics, into the policy's history."""
    policy = load_policy(policy_file)
    if policy.has_topics and not inputs:
        tune_for_kafka()
    with _open_progress_bar() as progress:
        job = Replay(
            policy,
            inputs or (),
            ledger=ledger,
            start=start,
            until=until,
            final=final,
            event_time=event_time,
            announce=announce,
            progress=progress,
        )
        install_stop_handler(job.stop)
        log_to_stderr(logging.WARNING)
        result = job.run(processes)
    with Ledger(ledger) as reader:
        (history,) = reader.histories(Selection(policy.policy.id, policy.policy.version))
        if as_json:
            skipped_counts = {"already_read": result.already_read, "unread": result.unread}
            run_counts = {"read": result.read, **result.balance, **skipped_counts}
            print_json({"run": run_counts, **build_history_summary(reader, history)})
            return
        print_line(format_balance(result.balance))
        if result.already_read:
            print_line(f"Skipped as already read: {format_count(result.already_read, 'record')}.")
        if result.unread:
            print_line(f"Left unread, outside --from and --until: {format_count(result.unread, 'record')}.")
        print_line()
        print_history_summary(reader, history)
        finding_kinds = reader.finding_counts(Selection(history.policy_id, history.policy_version))["kind"]
        if "before_start" in finding_kinds and not event_time:
            print_line()
            print_line(_EVENT_TIME_HINT, "yellow")


def run_worker(
    policy_file: PolicyFileArgument,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="JSON Lines files to follow, in place of topics.")
    ] = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="Start a new history here, not at its first record.")
    ] = None,
    processes: ProcessesOption = 1,
    metrics: Annotated[
        str | None,
        typer.Option(envvar="COVERAGE_METRICS", metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz."),
    ] = None,
) -> None:
    """Read the policy's topics or files continuously.

    The worker runs until SIGTERM or Ctrl-C.
    """
    policy = load_policy(policy_file)
    worker = Worker(policy, inputs or (), ledger=ledger, start=start)
    install_stop_handler(worker.stop)
    log_to_stderr(logging.INFO)
    with ExitStack() as exit_stack:
        if metrics is not None:
            from ...web.server import serve_monitoring  # imported lazily, since FastAPI is slow to import

            exit_stack.enter_context(serve_monitoring(ledger, policy, metrics))
        worker.run(processes)
