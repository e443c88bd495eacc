"""Runs the `coverage-engine` command, in this process or as a subprocess."""

import io
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from logging import getLogger
from unittest.mock import patch

from coverage_engine.cli import app

CLI_COMMAND = [sys.executable, "-m", "coverage_engine.cli"]


def run_cli_process(*arguments, **options):
    """Run the command as a subprocess, and return its `CompletedProcess`. `options` go to `subprocess.run`.

    The interpreter's start costs a second, so use this only where the process itself is under test.
    """
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def run_cli(*arguments, cwd="."):
    """Run the command in this process, from the directory `cwd`, and return a `CompletedProcess`.

    It swaps the working directory and the standard streams, so call it from the main thread only.
    """
    argv = ["coverage-engine", *map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    exit_status = 0
    with ExitStack() as stack:
        _restore_process_state_on_exit(stack)
        for context in (chdir(cwd), patch.object(sys, "argv", argv), redirect_stdout(stdout), redirect_stderr(stderr)):
            stack.enter_context(context)
        try:
            app.run_cli()
        except SystemExit as system_exit:
            exit_status = system_exit.code or 0
    return subprocess.CompletedProcess(argv, exit_status, _read_captured_text(stdout), _read_captured_text(stderr))


def _restore_process_state_on_exit(stack):
    """Make `stack` undo a command's changes to the signal handlers, the logger and the environment."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        stack.callback(signal.signal, signal_number, signal.getsignal(signal_number))
    logger = getLogger("coverage_engine")
    stack.callback(logger.setLevel, logger.level)
    stack.enter_context(patch.object(logger, "handlers", list(logger.handlers)))
    stack.enter_context(patch.object(logger, "propagate", False))  # keeps its records out of `caplog`
    stack.enter_context(patch.dict(os.environ))


def _read_captured_text(stream):
    stream.seek(0)
    return stream.read()
