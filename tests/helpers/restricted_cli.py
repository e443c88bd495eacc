"""Runs the CLI in a subprocess with restricted privileges or resource limits."""

import os
import resource
import shutil
import subprocess

import pytest

from tests.helpers.cli import CLI_COMMAND

# Root may write any file, unless it drops that capability.
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


def skip_unless_runnable(prefix):
    """Returns a mark that skips a test if the wrapper command `prefix` does not work on this machine."""
    is_runnable = not prefix or (
        shutil.which(prefix[0]) and subprocess.run([*prefix, "true"], check=False).returncode == 0
    )
    return pytest.mark.skipif(not is_runnable, reason=f"`{' '.join(prefix)}` does not work here")


def run_restricted_cli(workspace, arguments, prefix=(), max_file_bytes=None, env=None):
    """Runs the CLI on the workspace's ledger under the wrapper command `prefix`, and returns the completed process."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    return subprocess.run(
        [*prefix, *CLI_COMMAND, *arguments, "--ledger", workspace.ledger],
        capture_output=True,
        text=True,
        check=False,
        cwd=workspace.directory,
        timeout=90,
        env=env,
        preexec_fn=None if max_file_bytes is None else limit_file_size,
    )
