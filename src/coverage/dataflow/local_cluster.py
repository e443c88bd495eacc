"""A Bytewax cluster on one machine. Run as a module, it is one of the cluster's subprocesses."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..errors import CoverageError
from ..runtime import tune_process

_EXIT_TIMEOUT_SECONDS = 2.0  # from a child's closed socket to its exit status
_CONNECT_INTERVAL_SECONDS = 0.1


def _find_free_addresses(count: int) -> list[str]:
    """Returns `count` distinct loopback addresses, as host:port."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


@contextmanager
def spawn_workers(process_count: int, rules: str, ledger: str) -> Iterator[list[str] | None]:
    """Starts `process_count` - 1 subprocesses, and yields every process's address, or None for a single process.

    `rules` is the serialized policy. The subprocesses exit when this process does, even if it is killed.

    Raises `CoverageError` in place of Bytewax's panic if one of them exits while the dataflow runs.
    """
    if process_count == 1:
        yield None
        return
    addresses, shutdown_event = _find_free_addresses(process_count), threading.Event()
    children: list[subprocess.Popen[bytes]] = []
    exit_statuses: list[int] = []  # of the failed children, in the order of their exit
    child_failed = threading.Event()

    def monitor_child(child: subprocess.Popen[bytes]) -> None:
        """Waits for `child` to exit. If it fails before shutdown, records its status and aborts the handshake."""
        if child.wait() and not shutdown_event.is_set():
            exit_statuses.append(child.returncode)
            child_failed.set()
            _abort_handshake(addresses[0], shutdown_event)

    try:
        for process_index in range(1, process_count):
            child = subprocess.Popen(
                [sys.executable, "-m", __name__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            children.append(child)
            threading.Thread(target=monitor_child, args=(child,), daemon=True).start()
            assert child.stdin
            # Not as arguments, which every user of the machine can read: the ledger's URL may hold a password.
            child.stdin.write(json.dumps([rules, ledger, addresses, process_index]).encode() + b"\n")
        yield addresses
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a Rust panic is not an `Exception`
        if not child_failed.wait(_EXIT_TIMEOUT_SECONDS):
            raise
        raise CoverageError(
            f"A process of the cluster ended with status {exit_statuses[0]}. The committed steps are kept."
        ) from error
    finally:
        shutdown_event.set()
        for child in children:
            with suppress(OSError):
                child.stdin and child.stdin.close()
            child.wait()


def _abort_handshake(address: str, shutdown_event: threading.Event) -> None:
    """Opens and closes a connection to `address`, retrying until that succeeds or `shutdown_event` is set.

    This makes Bytewax raise an error. It would otherwise wait, with no timeout, for a peer that has exited.
    """
    host, port = address.split(":")
    while not shutdown_event.wait(_CONNECT_INTERVAL_SECONDS):
        with suppress(OSError), socket.create_connection((host, int(port))):
            return


def _run_subprocess() -> None:
    """Runs one worker process of the cluster, until the dataflow ends or stdin is closed.

    The first line of stdin is a JSON array: the rules, the ledger location, the addresses and the process index.
    """
    rules, ledger, addresses, process_index = json.loads(sys.stdin.readline())

    def exit_with_parent() -> None:
        """Blocks until the parent process closes stdin or exits, and then exits this process."""
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    for signal_number in (
        signal.SIGINT,
        signal.SIGTERM,
    ):  # a supervisor may signal every process; the first one ends the run
        signal.signal(signal_number, signal.SIG_IGN)
    tune_process(is_service=True)
    from ..policy import Policy
    from .flow import build_dataflow, run_dataflow

    dataflow = build_dataflow(Policy.from_rules(rules), ledger, threading.Event(), None)
    try:
        run_dataflow(dataflow, addresses=addresses, process_index=process_index)
    except BaseException:  # Bytewax panics when a peer has gone, which the first process reports
        os._exit(CoverageError.exit_status)


if __name__ == "__main__":
    _run_subprocess()
