"""Runs stored evidence through the dataflow into a history."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from ..jobs.runner import run_reader
from ..ledger.db.connect import LedgerLocation
from ..ledger.history import History
from ..ledger.state_backend import LedgerStateBackend
from ..policy import Policy
from ..sources.base import StepReader
from ..sources.ledger_reader import LedgerReader, WaiverReader
from ..timestamps import MAX_TIMESTAMP


def reprocess_history(
    policy: Policy,
    ledger: LedgerLocation,
    create_reader: Callable[[History | None, LedgerStateBackend | None], LedgerReader],
    processes: int = 1,
) -> History:
    """Commits a reader's stored evidence, then the waivers that followed its seal. Returns the resulting history.

    `create_reader` receives the history of `policy` in `ledger` and its state backend, or None for both if it is new.
    """
    pending_waivers: list[pl.DataFrame] = []

    def create_evidence_reader(history: History | None, backend: LedgerStateBackend | None) -> StepReader:
        """Returns the reader from `create_reader`, and adds its unapplied post-seal waivers to `pending_waivers`."""
        reader = create_reader(history, backend)
        applied_numbers = backend.read_applied_waivers(MAX_TIMESTAMP)["number"].to_list() if backend else []
        pending_waivers.extend(
            requests for requests in reader.waivers_after_seal if requests["number"][0] not in applied_numbers
        )
        return reader

    sealed_history = run_reader(policy, ledger, create_evidence_reader, processes)
    if not pending_waivers:
        return sealed_history
    return run_reader(policy, ledger, lambda *_: WaiverReader(sealed_history, pending_waivers))


@contextmanager
def create_temporary_ledger() -> Iterator[Path]:
    """Yields the path for a SQLite ledger that is deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="coverage-") as directory:
        yield Path(directory) / "ledger.db"
