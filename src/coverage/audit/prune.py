"""`prune`: deletes the evidence of scopes that became stable before a given time."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl
from polars import col

from ..columnar.frames import get_column_or_null
from ..core.contracts import build_contracts
from ..core.contracts.base import Contract
from ..core.entries import SCOPE_COLUMNS
from ..core.records import BALANCE, Disposition
from ..core.scopes import iter_step_entries
from ..errors import CoverageError, UsageError
from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger import hash_chain
from ..ledger.audit_reader import AuditReader
from ..ledger.db.base import Database
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.frame_codec import decode_frames, encode_frame
from ..ledger.history import History, try_lock_history
from ..ledger.pruning_store import PRUNABLE_TABLES, PruningStore
from ..ledger.sink_offsets import find_output_needing_evidence
from ..ledger.state_backend import LedgerStateBackend
from ..query.history_selection import select_histories
from ..timestamps import MIN_TIMESTAMP, SECOND, to_datetime
from .hash_chain_check import check_chain, compute_link_digests, iter_step_links


@dataclass(frozen=True)
class PrunedScopes:
    """A summary of one contract's scopes whose evidence is pruned.

    `scopes` is their number, `incomplete` the number with that verdict, and the deadlines are their range.
    """

    contract: str
    scopes: int
    incomplete: int
    first_deadline: datetime | None
    last_deadline: datetime | None


@dataclass
class Pruning:
    """The plan for pruning one history: the scopes, the number of `records` and the `bytes` to be deleted.

    `is_done` is True once the plan has been applied.
    """

    policy_id: str
    policy_version: int
    before: datetime
    """The requested time, or the tick after the history's clock if that is earlier."""
    contracts: list[PrunedScopes]
    records: int = 0
    within_identity_horizon: int = 0
    """The number of `records` with which a collision could still have been detected."""
    bytes: int = 0
    is_done: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether there is no scope and no record to prune."""
        return not self.contracts and not self.records


def prune(
    before: datetime | str,
    ledger: LedgerLocation = DEFAULT_LEDGER,
    *,
    policy: str | None = None,
    version: int | None = None,
    confirm: Callable[[list[Pruning]], bool] = lambda _: True,
) -> list[Pruning]:
    """Delete the evidence of each scope whose latest revision is stable and earlier than `before`.

    Returns a `Pruning` for each history that `policy` and `version` select. `confirm` receives that list first, and
    nothing is deleted unless it returns True. No worker may be writing those histories.
    """
    with closing(connect_to_ledger(ledger)) as database:
        locked_labels = set()
        for history in select_histories(database, policy, version):
            if not try_lock_history(database, history.label):
                raise UsageError(f"Another process is writing the history {history.label}. Stop it before pruning.")
            locked_labels.add(history.label)
        # Read the histories again, since a writer may have committed before the locks were taken.
        histories = select_histories(database, policy, version)
        pruners = [_HistoryPruner(database, history, before) for history in histories if history.label in locked_labels]
        plans = [pruner.build_plan() for pruner in pruners]
        if confirm(plans):
            for pruner, plan in zip(pruners, plans, strict=True):
                if not plan.is_empty:
                    pruner.apply_plan()
        return plans


class _HistoryPruner:
    """Plans and applies the pruning of `history` before `requested_before`. The caller holds the history's lock."""

    def __init__(self, database: Database, history: History, requested_before: datetime | str) -> None:
        self._database = database
        self._history = history
        self._backend = LedgerStateBackend(database, history.history)
        self._store = PruningStore(database, history.history)
        timestamp = parse_timestamp_argument(requested_before, "--before", history.policy.timezone)
        assert timestamp is not None
        self._before = min(timestamp, history.clock + SECOND)
        self._last_step = self._store.find_last_step(self._before)
        self._plan = Pruning(history.policy_id, history.policy_version, to_datetime(self._before), [])

    def build_plan(self) -> Pruning:
        """Stage the changes in memory, and return what they would delete."""
        history, last_step = self._history, self._last_step
        previously_pruned_before = history.pruned_before or MIN_TIMESTAMP
        if last_step is None or self._before <= previously_pruned_before:
            return self._plan
        self._check_preconditions()
        for contract_id, scope_count, incomplete_count, *deadlines in self._store.summarize_stable_scopes(
            previously_pruned_before, self._before
        ):
            min_deadline, max_deadline = (None if deadline is None else to_datetime(deadline) for deadline in deadlines)
            self._plan.contracts.append(
                PrunedScopes(contract_id, scope_count, incomplete_count, min_deadline, max_deadline)
            )
        last_record = pl.Series([history.record_count - 1])
        required_records = [last_record, self._store.list_records_in_keyed_state()]
        retained_steps: set[int] = set()
        for contract in build_contracts(history.policy).values():
            required_records += self._list_required_records(contract)
            retained_steps |= self._stage_entry_pruning(contract.rules.id, last_step)
        retained_steps |= self._stage_evidence_pruning(pl.concat(required_records).unique().sort(), last_step)
        self._store.stage_step_deletion(last_step, retained_steps)
        return self._plan

    def apply_plan(self) -> None:
        """Apply the staged changes in one transaction, and append a link with the digests of the remaining rows."""
        history = self._history
        assert self._last_step is not None
        with self._store.apply_staged_changes():
            digests = self._compute_remaining_digests(self._last_step)
            content = hash_chain.build_link_content(
                history, before=self._before, through=self._last_step, remains=digests
            )
            last_link = hash_chain.get_last_link(self._database, history)
            self._store.record_pruning(last_link.build_next_link(history.clock, history.clock, content), self._before)
        self._plan.is_done = True

    def _check_preconditions(self) -> None:
        """Raise if a sink has yet to publish from the evidence that would be deleted, or if the chain is invalid."""
        history = self._history
        if output_key := find_output_needing_evidence(self._database, history.history, self._before - SECOND):
            raise UsageError(
                f"{history.label} has events before --before that output.{output_key} has not answered. "
                "`run` or `replay --announce` answers them; prune afterwards."
            )
        # The pruning's link hashes the remaining rows anew, which would hide an earlier edit from `verify`.
        if violation := next(check_chain(self._database, history), None):
            raise CoverageError(f"Nothing was pruned, since {history.label} fails `verify`. {violation.message}")

    def _filter_retained_entries(self, entries: pl.DataFrame, contract_id: str) -> pl.DataFrame:
        """Return the `entries` of the scopes that are not pruned."""
        scopes = entries.select(SCOPE_COLUMNS).unique()
        pruned_scopes = self._backend.filter_stable_scopes(contract_id, scopes, self._before)
        return entries.join(pruned_scopes, on=SCOPE_COLUMNS, how="anti", maintain_order="left")

    def _list_required_records(self, contract: Contract[Any]) -> list[pl.Series]:
        """Return the numbers of the records that are old enough to prune, but belong to a scope that is not pruned."""
        is_old = pl.coalesce("arrived_at", "known_at") < self._before
        record_numbers = []
        for steps in self._backend.iter_step_batches(contract.rules.id):
            for entries in iter_step_entries(contract, self._backend, steps):
                old_entries = entries.filter(is_old, col("record").is_not_null())
                if old_entries.height:
                    record_numbers.append(self._filter_retained_entries(old_entries, contract.rules.id)["record"])
        return record_numbers

    def _stage_entry_pruning(self, contract_id: str, last_step: int) -> set[int]:
        """Stage the removal of the pruned scopes' derived entries. Return the steps in which entries remain."""
        retained_steps = set()
        for step, shard, chunk in self._store.iter_entry_chunks(contract_id, last_step):
            entries = decode_frames(chunk)
            retained = self._filter_retained_entries(entries, contract_id)
            if retained.height:
                retained_steps.add(step)
            if retained.height < entries.height:
                new_chunk = encode_frame(retained) if retained.height else None
                self._plan.bytes += len(chunk) - len(new_chunk or b"")
                self._store.stage_entries_update(contract_id, step, shard, new_chunk)
        return retained_steps

    def _stage_evidence_pruning(self, required_records: pl.Series, last_step: int) -> set[int]:
        """Stage the removal of old records other than the sorted `required_records`. Return the steps that keep any."""
        history, plan = self._history, self._plan
        horizon_start = history.clock - history.policy.policy.identity_horizon
        steps = self._store.list_evidence_steps(last_step)
        plan.bytes += int(steps["size_bytes"].sum())
        retained_steps = set()
        for _, evidence in self._backend.read_evidence(steps["step"].to_list()):
            step_indices = steps["first_record"].search_sorted(evidence["record"], side="right") - 1
            evidence = evidence.with_columns(
                step=steps["step"].gather(step_indices),
                is_retained=self._is_record_retained(evidence, required_records),
            )
            deleted = evidence.filter(~col("is_retained"))
            plan.records += deleted.height
            if not history.sealed:
                is_accepted = col("disposition") == Disposition.ACCEPTED
                plan.within_identity_horizon += deleted.filter(is_accepted, col("known_at") >= horizon_start).height
            retained = evidence.filter("is_retained").drop("is_retained")
            for (step,), records in retained.partition_by("step", as_dict=True).items():
                chunk = encode_frame(records.drop("step"))
                retained_steps.add(step)
                plan.bytes -= len(chunk)
                self._store.stage_evidence_update(step, chunk)
        plan.bytes = max(plan.bytes, 0)
        return retained_steps

    def _is_record_retained(self, evidence: pl.DataFrame, required_records: pl.Series) -> pl.Expr:
        """Return whether each record of `evidence` is kept.

        Refused records are kept with their findings. A retraction is kept, since its target may still arrive.
        """
        start_index = required_records.search_sorted(evidence["record"][0])
        end_index = required_records.search_sorted(evidence["record"][-1], side="right")
        return (
            (col("known_at") >= self._before)
            | col("record").is_in(required_records[start_index:end_index].implode())
            | col("disposition").is_in([disposition.value for disposition in BALANCE["refused"]])
            | get_column_or_null(evidence, "retracts").is_not_null()
        )

    def _compute_remaining_digests(self, last_step: int) -> dict[int, dict[str, Any]]:
        """Return [row count, digest] by link number and prunable table, for the links up to `last_step`."""
        reader = AuditReader(self._database, self._history.history)
        digests: dict[int, dict[str, Any]] = defaultdict(dict)
        for page in iter_step_links(self._database, self._history):
            links = [link for link in page if link.until <= last_step]
            if not links:
                continue
            for table in PRUNABLE_TABLES:
                digest_by_link, _ = compute_link_digests(reader, table, links, links[0].after)
                for link_number, digest in digest_by_link.items():
                    digests[link_number][table] = digest
        return digests
