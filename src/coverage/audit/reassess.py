"""`reassess`: builds the history of a higher policy version from the evidence of a lower one."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import polars as pl

from ..core.contracts import build_contracts
from ..core.contracts.base import Contract
from ..core.contracts.roster_amendments import get_file_rows, matches_file_rows
from ..errors import UsageError
from ..formats.population_file import read_population
from ..formats.type_conversion import find_first_violations
from ..ledger.db.base import Database
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.history import REASSESSMENT_CURSOR, History, check_reassessment_finished, find_history
from ..ledger.state_backend import LedgerStateBackend
from ..policy import Policy
from ..query.history_selection import select_histories
from ..sources.base import STEP_BYTES, InputBatch
from ..sources.ledger_reader import LedgerReader, PopulationVersions, iter_decoded_records
from ..sources.max_gap_check import LocatedTimestamp, check_max_gap, find_continuous_ranges
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick, format_timestamp, to_datetime
from .diff import Diff, compare_histories
from .redecode import Redecoder
from .reprocess_job import create_temporary_ledger, reprocess_history


@dataclass(frozen=True)
class Reassessed:
    """The result of `reassess`: the record counts of the run, and the new history's clock and seal state."""

    source_version: int
    read: int
    """The number of stored records that this run assessed. It is the sum of `balance`."""
    balance: dict[str, int]
    clock: datetime
    sealed: bool
    new_populations: list[str]
    """The ids of the contracts whose population file was read from disk, and applies from the history's start."""
    diff: Diff | None
    """The differences between the history of `source_version` and the new one if `dry_run` was set; otherwise None.

    After a run without `dry_run`, the `diff` command compares the two stored histories.
    """


def reassess(
    policy: Policy,
    ledger: LedgerLocation = DEFAULT_LEDGER,
    *,
    source_version: int | None = None,
    dry_run: bool = False,
    processes: int = 1,
    step_bytes: int = STEP_BYTES,
) -> Reassessed:
    """Assess the evidence of `source_version` under `policy`. Blocks until all steps are committed.

    `source_version` defaults to the highest version below the policy's. `dry_run` writes to a temporary ledger.
    `processes` is the number of worker processes, and `step_bytes` the size of the records in one step.

    The new history takes over the source's cursors, so `replay` and `run` resume from there. Until they do, another
    call catches up with the source.
    """
    with closing(connect_to_ledger(ledger, will_write=not dry_run)) as database, ExitStack() as exit_stack:
        with database.open_snapshot():
            source = _select_source_history(database, policy, source_version)
            source_backend = LedgerStateBackend(database, source.history)
            source_cursors = source_backend.get_cursors()
        check_reassessment_finished(source, source_cursors)
        previous_history = None if dry_run else find_history(database, policy)
        redecoder = Redecoder(source.policy, policy)
        contracts = build_contracts(policy)
        population_versions, new_population_ids = _resolve_population_versions(contracts, source_backend, source)
        if redecoder.may_refuse or new_population_ids:
            new_population_contracts = [contracts[contract_id] for contract_id in new_population_ids]
            _validate_evidence(policy, source_backend, source, redecoder, new_population_contracts)

        def create_reader(history: History | None, backend: LedgerStateBackend | None) -> LedgerReader:
            """Return a reader of the source's evidence, after checking that an existing `history` can be resumed."""
            if history and backend:
                _check_resumable(history, backend, source, population_versions)
            reader = _ReassessmentReader(
                policy, source_backend, source, history, population_versions, redecoder, step_bytes
            )
            reader.source_cursors = source_cursors
            return reader

        target_ledger = exit_stack.enter_context(create_temporary_ledger()) if dry_run else ledger
        history = reprocess_history(policy, target_ledger, create_reader, processes)
        previous_balance = previous_history.balance if previous_history else {}
        balance = {name: count - previous_balance.get(name, 0) for name, count in history.balance.items()}
        return Reassessed(
            source_version=source.policy_version,
            read=sum(balance.values()),
            balance=balance,
            clock=to_datetime(history.clock),
            sealed=bool(history.sealed),
            new_populations=new_population_ids,
            diff=compare_histories(ledger, source, target_ledger, history) if dry_run else None,
        )


class _ReassessmentReader(LedgerReader):
    """A `LedgerReader` that records the reassessment's progress in the cursors of each batch.

    The last batch also gets `source_cursors`, so that the new history resumes the input where the source stopped.
    """

    source_cursors: dict[str, Any]

    def read_batches(self, stop: threading.Event) -> Iterator[InputBatch]:
        for batch in super().read_batches(stop):
            is_last = batch.until == (MAX_TIMESTAMP if self.source.sealed else self.source.clock)
            progress = {"version": self.source.policy_version, "clock": batch.until, "is_finished": is_last}
            inherited_cursors = self.source_cursors if is_last else {}
            yield replace(batch, cursors=inherited_cursors | {REASSESSMENT_CURSOR: progress})


def _select_source_history(database: Database, policy: Policy, version: int | None) -> History:
    """Return the history of `version`, by default the highest below `policy`. It must not have been pruned."""
    histories = select_histories(database, policy.policy.id, version)
    lower_versions = [history for history in histories if history.policy_version < policy.policy.version]
    if not lower_versions:
        raise UsageError(
            f"{policy.label} is not above {histories[0].label}, whose evidence it would be assessed from. "
            f"Raise `version` to {histories[-1].policy_version + 1}."
        )
    source = lower_versions[-1]
    if source.pruned_before is not None:
        raise UsageError(
            f"The evidence of {source.label} was pruned before {format_timestamp(source.pruned_before)}, so a history "
            "made from it would report false losses. Reassess a backup, or replay the original input."
        )
    return source


def _resolve_population_versions(
    contracts: dict[str, Contract[Any]], source_backend: LedgerStateBackend, source: History
) -> tuple[PopulationVersions, list[str]]:
    """Return each contract's population versions, and the ids of the contracts that use their file instead.

    A contract uses the versions that `source` stored, unless there are none or its file differs from the last one.
    """
    versions_by_contract: PopulationVersions = {}
    new_population_ids = []
    old_rules_by_id = {rules.id: rules for rules in source.policy.contracts}
    for contract_id, contract in contracts.items():
        if (expected := contract.rules.expected) is None:
            continue
        old_rules = old_rules_by_id.get(contract_id)
        is_compatible = (
            old_rules is not None
            and old_rules.kind == contract.rules.kind
            and old_rules.expected == expected.model_copy(update={"file": ""})  # stored rules omit the file's path
        )
        versions = source_backend.get_population_versions(contract_id) if is_compatible else {}
        if not versions or contract.policy.resolve_path(expected.file).exists():
            contract.population = read_population(contract)
            if not versions or not matches_file_rows(versions[max(versions)], contract.population):
                versions = {ceil_to_tick(source.start): contract.population}
                new_population_ids.append(contract_id)
        _validate_population_versions(contract, versions)
        versions_by_contract[contract_id] = versions
    return versions_by_contract, new_population_ids


def _validate_population_versions(contract: Contract[Any], population_by_tick: dict[int, pl.DataFrame]) -> None:
    """Raise `UsageError` if a row in `population_by_tick` is invalid under the rules of `contract`."""
    for tick, population in population_by_tick.items():
        file_rows = get_file_rows(population)
        violations = find_first_violations(file_rows, list(contract.get_population_checks(file_rows)))
        if violations is not None:
            raise UsageError(
                f"A row of the population that contract[{contract.rules.id}] had from {format_timestamp(tick)} "
                f"does not fit {contract.policy.label}: {violations.drop_nulls()[0]}."
            )


def _validate_evidence(
    policy: Policy,
    source_backend: LedgerStateBackend,
    source: History,
    redecoder: Redecoder,
    new_population_contracts: list[Contract[Any]],
) -> None:
    """Scan all evidence before anything is written.

    Raises `UsageError` if a value that `policy` reads was not stored, or if one of `new_population_contracts` would
    expect events throughout an input gap longer than `max_gap`.
    """
    max_gap = policy.policy.max_gap
    observed_ranges = []
    for _, records in iter_decoded_records(source_backend, source, MIN_TIMESTAMP):
        if redecoder.may_refuse:
            records = redecoder(records)
        if new_population_contracts and "observed_at" in records:
            observed_ranges += find_continuous_ranges(records, max_gap)
    start = LocatedTimestamp(source.start, "its start")
    end = LocatedTimestamp(source_backend.get_seal_tick() if source.sealed else source.clock, "the clock")
    check_max_gap(start, observed_ranges, end, new_population_contracts, max_gap)


def _check_resumable(
    history: History, backend: LedgerStateBackend, source: History, population_versions: PopulationVersions
) -> None:
    """Raise `UsageError` unless the existing `history` was built only from `source` and `population_versions`."""
    progress = backend.get_cursors().get(REASSESSMENT_CURSOR, {})
    is_empty = history.committed_at is None and history.start == source.start
    clock = MAX_TIMESTAMP if history.sealed else history.clock
    is_built_from_source = progress.get("version") == source.policy_version and progress.get("clock") == clock
    if not is_empty and not is_built_from_source:
        raise UsageError(
            f"The history {history.label} exists, and has read more than the evidence of {source.label}. "
            "Raise `version`, or use --dry-run."
        )
    for contract_id, population_by_tick in population_versions.items():
        expected = [population for tick, population in population_by_tick.items() if tick <= history.clock]
        stored: list[pl.DataFrame] = list(backend.get_population_versions(contract_id).values())
        if len(expected) != len(stored) or not all(map(pl.DataFrame.equals, expected, stored)):
            raise UsageError(
                f"The population file of contract[{contract_id}] has changed since {history.label} was begun. "
                "Restore it, or raise `version`."
            )
