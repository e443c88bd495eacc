"""`verify`: checks each history's hash chain, then recomputes it from its evidence and compares the two."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

import polars as pl
from polars import col

from ..columnar.frames import concat_frames
from ..core.assessment_rows import build_assessment_rows
from ..core.contracts import build_contracts
from ..core.entries import SCOPE_COLUMNS
from ..ledger import hash_chain
from ..ledger.audit_reader import AuditReader, find_history_ids_by_link_hash, has_any_history, list_orphaned_history_ids
from ..ledger.baseline_seeding import seed_temporary_ledger
from ..ledger.db.base import Database
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.history import History
from ..ledger.schema import SCOPE_KEY
from ..ledger.state_backend import LedgerStateBackend
from ..query.history_selection import select_histories
from ..sources.ledger_reader import IncompleteEvidenceError, LedgerReader
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, to_datetime
from .hash_chain_check import IntegrityViolation, check_chain
from .recompute_revisions import recompute_revisions
from .reprocess_job import create_temporary_ledger, reprocess_history
from .row_diff import find_row_differences
from .totals_check import check_totals

MAX_REPORTED_VIOLATIONS = 50
"""The limit for each history's hash chain, and separately for its recomputation."""
_RESULT_TABLES = ("revisions", "finding_rows", "flow_rows", "rollups")
# The tables that the chain does not cover, and their columns that are not a function of the evidence.
_IGNORED_COLUMNS_BY_STATE_TABLE = {
    "contracts": [],
    "open_tallies": ["known_at"],
    "scope_counts": [],
    "finding_totals": [],
    "flows": ["delay_s"],
    "stale_flows": [],
}


@dataclass
class HistoryVerification:
    """The result of `verify` for one history."""

    policy_id: str
    policy_version: int
    links: int
    head: str
    """The hash of the last link. A copy outside the ledger later proves that no link up to this one was rewritten."""
    is_pruned: bool
    """If True, only the revisions of the scopes that still have their evidence are recomputed."""
    migrated_at: datetime | None = None
    """The history's clock when it was migrated. Only later rows are recomputed."""
    chain_only_links: int = 0
    """The number of `links` that an earlier rules version wrote. They are checked by the hash chain alone."""
    is_recomputed: bool = False
    """False if the evidence itself fails the hash chain check."""
    revisions: int = 0
    """The number of recomputed revisions."""
    findings: int = 0
    """The number of recomputed findings."""
    faults: list[IntegrityViolation] = field(default_factory=list)


@dataclass(frozen=True)
class Verification:
    """The result of `verify`: the outcome for each history, and the violations at the level of the ledger."""

    histories: list[HistoryVerification]
    faults: list[IntegrityViolation]
    """The violations that belong to none of `histories`."""

    @property
    def passed(self) -> bool:
        """Whether no integrity violation was found."""
        return not self.faults and not any(history.faults for history in self.histories)


def verify(
    ledger: LedgerLocation = DEFAULT_LEDGER,
    *,
    policy: str | None = None,
    version: int | None = None,
    heads: Collection[str] = (),
) -> Verification:
    """Verify the histories that `policy` and `version` select. It reads one snapshot, so a worker may keep writing.

    `heads` are link hashes that were saved earlier. Each must be in the chain of one of those histories.
    """
    with closing(connect_to_ledger(ledger)) as database, database.open_snapshot():
        violations = [
            IntegrityViolation("histories", f"History number {history_id} was removed.")
            for history_id in list_orphaned_history_ids(database)
        ]
        has_lost_all_histories = violations and not has_any_history(database)
        histories = [] if has_lost_all_histories else select_histories(database, policy, version)
        violations += _check_heads(database, histories, heads)
        return Verification([_verify_history(database, history) for history in histories], violations)


def _check_heads(database: Database, histories: list[History], heads: Collection[str]) -> Iterator[IntegrityViolation]:
    """Yield a violation for each of `heads` that is not the hash of a link in one of `histories`."""
    genesis_hashes = [hash_chain.build_genesis_link(history).hash for history in histories]
    history_ids = {history.history for history in histories}
    for head in heads:
        link_hash = head.strip().lower()
        if link_hash not in genesis_hashes and not history_ids & find_history_ids_by_link_hash(database, link_hash):
            message = f"No link has the hash {link_hash}, so a chain was cut short or rewritten."
            yield IntegrityViolation("links", message)


def _verify_history(database: Database, history: History) -> HistoryVerification:
    """Check the hash chain of `history`. If its evidence is intact, also recompute and compare its results."""
    last_link = hash_chain.get_last_link(database, history)
    is_pruned = history.pruned_before is not None
    result = HistoryVerification(history.policy_id, history.policy_version, last_link.number, last_link.hash, is_pruned)
    result.faults = list(islice(check_chain(database, history), MAX_REPORTED_VIOLATIONS))
    migration_link = hash_chain.find_migration_link(database, history)
    if migration_link and not any(violation.table == "links" for violation in result.faults):
        result.migrated_at = to_datetime(migration_link.until)
        result.chain_only_links = migration_link.number - 1
    is_evidence_intact = all(violation.table in _RESULT_TABLES for violation in result.faults)
    if is_evidence_intact:
        result.is_recomputed = True
        compare_rows = _compare_recomputed_revisions if is_pruned else _compare_reprocessed_history
        with closing(compare_rows(database, history, result)) as violations:
            result.faults += islice(violations, MAX_REPORTED_VIOLATIONS)
        if not result.faults and (is_pruned or migration_link):  # otherwise the totals were recomputed from the start
            result.faults += islice(check_totals(database, history), MAX_REPORTED_VIOLATIONS)
    return result


def _compare_reprocessed_history(
    database: Database, history: History, result: HistoryVerification
) -> Generator[IntegrityViolation, None, None]:
    """Reprocess the evidence into a temporary ledger, and yield the differences. Updates the counts in `result`."""
    policy = history.policy
    backend = LedgerStateBackend(database, history.history)
    population_versions = {rules.id: backend.get_population_versions(rules.id) for rules in policy.contracts}
    migration_link = hash_chain.find_migration_link(database, history)

    def create_reader(seeded_history: History | None, _: object) -> LedgerReader:
        return LedgerReader(policy, backend, history, seeded_history, population_versions)

    with create_temporary_ledger() as temporary_ledger:
        if migration_link:
            seed_temporary_ledger(database, history, migration_link, temporary_ledger)
        try:
            reprocessed_history = reprocess_history(policy, temporary_ledger, create_reader)
        except IncompleteEvidenceError as error:
            yield IntegrityViolation("steps", str(error))
            return
        except pl.exceptions.PolarsError as error:
            yield IntegrityViolation("steps", f"The evidence cannot be read: {str(error).splitlines()[0]}")
            return
        yield from _compare_history_fields(history, reprocessed_history)
        with closing(connect_to_ledger(temporary_ledger)) as temporary_database:
            stored = AuditReader(database, history.history)
            recomputed = AuditReader(temporary_database, reprocessed_history.history)
            after = migration_link.until if migration_link else 2 * MIN_TIMESTAMP
            yield from _compare_result_tables(stored, recomputed, after, result)
            yield from _compare_state_tables(stored, recomputed)


def _compare_history_fields(stored: History, recomputed: History) -> Iterator[IntegrityViolation]:
    """Yield a violation for each of the clock, `unmeasured_since` and the record counts that differs."""
    for name in ("clock", "unmeasured_since", *stored.balance):
        stored_value, recomputed_value = getattr(stored, name), getattr(recomputed, name)
        if stored_value != recomputed_value:
            message = f"The history has `{name}` {stored_value} where the evidence gives {recomputed_value}."
            yield IntegrityViolation("histories", message)


def _compare_result_tables(
    stored: AuditReader, recomputed: AuditReader, after: int, result: HistoryVerification
) -> Iterator[IntegrityViolation]:
    """Yield the differences among the results known after the tick `after`. Updates the counts in `result`."""
    for table in _RESULT_TABLES:
        for range_after, range_until, rows in _iter_tick_ranges(recomputed, table, after):
            if table == "revisions":
                result.revisions += rows.height
            elif table == "finding_rows":
                result.findings += rows.height
            stored_rows = stored.read_rows_known_between(table, range_after, range_until)
            yield from find_row_differences(table, stored_rows, rows)


def _compare_state_tables(stored: AuditReader, recomputed: AuditReader) -> Iterator[IntegrityViolation]:
    """Yield a violation for each row that differs in the mutable tables, which the hash chain does not cover."""
    for table, ignored_columns in _IGNORED_COLUMNS_BY_STATE_TABLE.items():
        stored_rows = stored.read_state_table(table).drop(ignored_columns)
        recomputed_rows = recomputed.read_state_table(table).drop(ignored_columns)
        yield from find_row_differences(table, stored_rows, recomputed_rows)


def _iter_tick_ranges(reader: AuditReader, table: str, after: int) -> Iterator[tuple[int, int, pl.DataFrame]]:
    """Yield (after, until, rows of `table` known in that range). The ranges cover all ticks later than `after`."""
    buffered = reader.create_empty_frame(table)
    for frame in reader.iter_rows_known_after(table, after):
        buffered = concat_frames([buffered, frame])
        until = buffered["known_at"][-1] - 1  # the last tick's rows may continue in the next frame
        if buffered["known_at"][0] <= until:
            yield after, until, buffered.filter(col("known_at") <= until)
            buffered = buffered.filter(col("known_at") > until)
            after = until
    yield after, 2 * MAX_TIMESTAMP, buffered


def _compare_recomputed_revisions(
    database: Database, history: History, result: HistoryVerification
) -> Generator[IntegrityViolation, None, None]:
    """Recompute the revisions of the unpruned scopes, and yield the differences. Updates `result.revisions`."""
    backend = LedgerStateBackend(database, history.history)
    reader = AuditReader(database, history.history)
    migrated_at = backend.get_migration_tick()
    for contract_id, contract in build_contracts(history.policy).items():
        for revisions in recompute_revisions(contract, backend, history, migrated_at):
            if revisions.is_empty():
                continue
            recomputed = build_assessment_rows(contract, revisions)
            stored = reader.read_candidate_revisions(contract_id, revisions.select(SCOPE_COLUMNS).unique())
            stored = stored.join(recomputed, on=SCOPE_KEY[1:], how="semi")
            if migrated_at is not None:
                stored = stored.filter(col("known_at") > migrated_at)
            common_columns = [name for name in stored.columns if name in recomputed]
            stored = stored.select(common_columns)
            result.revisions += recomputed.height
            yield from find_row_differences("revisions", stored, recomputed.select(common_columns).cast(stored.schema))
