"""Commits a history's steps, each in one transaction."""

import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from polars import col

from ..clock import get_wall_clock
from ..columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ..core.findings.aggregation import add_collision_details, aggregate_findings, get_refusal_kind, report_outliers
from ..core.records import BALANCE, Disposition
from ..core.state.cohort_index import CohortIndexDelta
from ..core.step import Step
from ..errors import CoverageError
from .cohort_index import CohortIndexStore
from .commit_builder import PendingStep, PreparedCommit
from .db.base import Database
from .flow_store import build_flow_total_writes
from .hash_chain import build_link_content, compute_table_digests, get_last_link
from .history import History
from .rollups import build_rollup_writes
from .state_backend import LedgerStateBackend
from .table_write import (
    FINDING_ITEMS_ATTACHMENT,
    INPUT_END_ATTACHMENT,
    RAW_RECORDS_ATTACHMENT,
    WAIVERS_ATTACHMENT,
    TableWrite,
    add_row_numbers,
    build_attachment_writes,
)

_MAX_REFUSAL_TEXT_CHARACTERS = 2_000
_CHECKPOINT_COLUMNS = ("clock", "opened", "sealed", "unmeasured_since", "newest_occurred_at", "committed_at", *BALANCE)
_UPDATE_HISTORY_IF_UNCHANGED = f"""UPDATE histories SET {", ".join(f"{name} = ?" for name in _CHECKPOINT_COLUMNS)}
    WHERE history = ? AND clock = ? AND sealed = ?"""
_ADD_SCOPE_COUNTS = """
    INSERT INTO scope_counts AS existing VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (history, contract, status, verdict) DO UPDATE SET
    scopes = existing.scopes + excluded.scopes, expected = existing.expected + excluded.expected,
    observed = existing.observed + excluded.observed, missing = existing.missing + excluded.missing"""
_ADD_FINDING_TOTALS = """
    INSERT INTO finding_totals AS existing VALUES (?, ?, ?, ?) ON CONFLICT (history, kind) DO UPDATE SET
    findings = existing.findings + excluded.findings, "count" = existing."count" + excluded."count\""""


class HistoryWriter:
    """Commits the steps of one history to the ledger, one transaction per step.

    A history must have only one writer at a time. This class is not thread-safe.
    """

    def __init__(self, database: Database, history: History) -> None:
        self.history = history
        """The history as of the last commit."""
        self.writing_since: float | None = None
        """The monotonic time in seconds at which the commit in progress was first attempted."""
        self._database = database
        self._state_backend = LedgerStateBackend(database, history.history)
        self._last_link = get_last_link(database, history)

    def commit_step(self, commit: PreparedCommit) -> None:
        """Writes `commit` to the ledger atomically, appends its hash chain link, and blocks until it is durable.

        1. Build the rows that depend on earlier steps, outside the transaction.
        2. Advance the clock with a compare-and-set, which fences a second writer.
        3. Write the rows.
        """
        pending, step = commit.pending_step, commit.pending_step.step
        remaining_writes = self._build_remaining_writes(commit)
        table_digests = commit.table_digests | compute_table_digests(remaining_writes)
        writes = commit.writes + remaining_writes
        history = self._advance_history(step, commit.records, writes)
        link = self._last_link
        if table_digests or step.is_seal:
            link = link.build_next_link(step.after, step.until, build_link_content(history, rows=table_digests))
            writes.append(TableWrite("links", link.to_frame()))
        self.writing_since = time.monotonic()
        self._database.run_with_retry(lambda: self._write_transaction(pending, history, writes))
        self.writing_since = None
        self.history, self._last_link = history, link

    def _build_remaining_writes(self, commit: PreparedCommit) -> list[TableWrite]:
        """Returns the writes of flow totals, side inputs, findings, rollups and the cohort index for `commit`.

        Most depend on rows that earlier steps committed, so `CommitBuilder` cannot build them in advance.
        """
        pending, flow_changes = commit.pending_step, commit.flow_changes
        writes, new_flow_items = build_flow_total_writes(self._database, self.history, flow_changes.step_totals)
        writes += _build_side_input_writes(pending)
        finding_items = [
            *pending.finding_items,
            *new_flow_items,
            *flow_changes.finding_items,
            *report_outliers(commit.records),
            *(items for _, output in pending.assessor_outputs for items in output.finding_items),
        ]
        writes += self._build_finding_writes(pending, commit.records, finding_items)
        if commit.rollup_deltas:
            writes += build_rollup_writes(self._database, self.history.history, commit.rollup_deltas)
        return writes + self._build_cohort_index_writes(pending)

    def _build_cohort_index_writes(self, pending: PendingStep) -> list[TableWrite]:
        """Returns the writes that apply the cohort index deltas in the assessor outputs of `pending`, by contract."""
        deltas_by_contract = defaultdict[str, list[CohortIndexDelta]](list)
        for _, output in pending.assessor_outputs:
            if output.cohort_index_delta:
                deltas_by_contract[output.contract].append(output.cohort_index_delta)
        writes = []
        for contract, deltas in deltas_by_contract.items():
            writes += CohortIndexStore(self._database, self.history.history, contract).build_writes(deltas)
        return writes

    def _build_finding_writes(
        self, pending: PendingStep, records: pl.DataFrame, finding_items: list[pl.DataFrame]
    ) -> list[TableWrite]:
        """Returns the writes that store the step's refused records and its findings.

        The findings are aggregated from `finding_items` and from the invalid or colliding rows of `records`.
        """
        fetch_records = partial(self._fetch_records, step_records=records)
        writes, faulty_records = [], _filter_faulty_records(records)
        if faulty_records.height:
            if "first" in faulty_records:
                faulty_records = add_collision_details(faulty_records, fetch_records(faulty_records["first"]))
            row_in_step = col("record") - records["record"][0]
            raw_records = pending.get_raw_records(faulty_records.with_columns(row_in_step=row_in_step))
            faulty_records = faulty_records.with_columns(raw=raw_records)
            writes += _build_refusal_writes(faulty_records, pending.step)
        if finding_items or faulty_records.height:
            findings = aggregate_findings(finding_items, faulty_records, fetch_records)
            if findings.height:
                writes.append(TableWrite("finding_rows", add_row_numbers(findings)))
        return writes

    def _fetch_records(self, numbers: pl.Series, step_records: pl.DataFrame) -> pl.DataFrame:
        """Returns the records with these `numbers`, from the ledger or from the uncommitted `step_records`."""
        first_number = self.history.record_count
        numbers = numbers.drop_nulls().unique()
        committed = self._state_backend.get_records(numbers.filter(numbers < first_number))
        row_indices = numbers.filter(numbers >= first_number) - first_number
        return concat_frames([committed, step_records[row_indices] if step_records.height else None])

    def _advance_history(self, step: Step, records: pl.DataFrame, writes: list[TableWrite]) -> History:
        """Returns the history as it will be once `step`, with its `records` and `writes`, is committed."""
        history = self.history
        dispositions = records["disposition"].to_numpy() if records.height else np.empty(0)
        balance = {
            name: getattr(history, name) + sum(int(np.count_nonzero(dispositions == kind.value)) for kind in kinds)
            for name, kinds in BALANCE.items()
        }
        return replace(
            history,
            clock=_compute_sealed_clock(step, writes) if step.is_seal else step.until,
            opened=step.opens,
            sealed=step.is_seal or bool(history.sealed),
            unmeasured_since=_find_first_unmeasured_tick(records, history.unmeasured_since),
            newest_occurred_at=_find_newest_occurrence(records, history.newest_occurred_at),
            committed_at=get_wall_clock(),
            **balance,
        )

    def _write_transaction(self, pending: PendingStep, history: History, writes: list[TableWrite]) -> None:
        """Stores the advanced `history` and `writes` atomically. It is idempotent, so that it can be retried."""
        database, history_id = self._database, history.history
        new_values = [getattr(history, name) for name in _CHECKPOINT_COLUMNS]
        precondition = (history_id, pending.step.after, self.history.sealed)
        with database.open_transaction():
            if not database.execute(_UPDATE_HISTORY_IF_UNCHANGED, (*new_values, *precondition)):
                if self._is_committed(history):
                    return  # an earlier attempt succeeded, and only its response was lost
                raise CoverageError(f"Another writer has moved the history {history.label} on, so this one stops.")
            for write in writes:
                self._apply_write(write)
            for findings in (write.rows for write in writes if write.table == "finding_rows"):
                for row in findings.group_by("kind").agg(pl.len(), col("count").sum()).iter_rows():
                    database.execute(_ADD_FINDING_TOTALS, (history_id, *row))
            for counts in (output.counts for _, output in pending.assessor_outputs if output.counts is not None):
                for row in counts.iter_rows():
                    database.execute(_ADD_SCOPE_COUNTS, (history_id, *row))

    def _is_committed(self, history: History) -> bool:
        """Returns whether the stored `clock` and `committed_at` equal those of `history`, so its commit succeeded."""
        sql = "SELECT 1 FROM histories WHERE history = ? AND clock = ? AND committed_at = ?"
        return bool(self._database.fetch_all(sql, (history.history, history.clock, history.committed_at)))

    def _apply_write(self, write: TableWrite) -> None:
        """Executes `write` as an insert, upsert or delete, after adding the column `history` to its rows."""
        if not write.rows.height:
            return
        history_column = pl.Series("history", [self.history.history]).new_from_index(0, write.rows.height)
        rows = pl.DataFrame([history_column, *write.rows])
        if write.is_delete:
            self._database.delete_rows(write.table, rows)
        else:
            self._database.insert_rows(write.table, rows, write.upsert_key)


def _build_side_input_writes(pending: PendingStep) -> list[TableWrite]:
    """Returns the writes of the step's source finding items, waivers and end of input."""
    step = pending.step
    writes = build_attachment_writes(FINDING_ITEMS_ATTACHMENT, concat_frames(pending.finding_items), step)
    writes += build_attachment_writes(WAIVERS_ATTACHMENT, concat_frames([step.waivers]), step)
    if step.input_end is not None:
        writes += build_attachment_writes(INPUT_END_ATTACHMENT, pl.DataFrame({"input_end": [step.input_end]}), step)
    return writes


def _filter_faulty_records(records: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows of `records` that failed validation or are identity collisions.

    A failed record has a non-null `reason`. A collision has a non-null `first`: the earlier record's number.
    """
    if "reason" not in records and "first" not in records:
        return pl.DataFrame()
    is_faulty = pl.any_horizontal(get_column_or_null(records, name).is_not_null() for name in ("reason", "first"))
    return drop_null_columns(records.filter(is_faulty))


def _build_refusal_writes(faulty_records: pl.DataFrame, step: Step) -> list[TableWrite]:
    """Returns the writes that store the undecoded bytes (the column `raw`) of `faulty_records`.

    Refused records go to `refusals`. Records that were accepted despite a fault go to an attachment of `step`.
    """
    partition = get_column_or_null(faulty_records, "partition", pl.Int32)
    texts = (get_column_or_null(faulty_records, name) for name in ("subject", "reason"))
    refusals = faulty_records.select(
        *("record", "known_at", "origin", "position", partition),
        *(text.str.head(_MAX_REFUSAL_TEXT_CHARACTERS).str.replace_all("\x00", " ", literal=True) for text in texts),
        kind=get_refusal_kind(),
        content="raw",
    )
    is_accepted = faulty_records["disposition"] == Disposition.ACCEPTED
    accepted = refusals.filter(is_accepted).select("record", "content")
    refusal_write = TableWrite("refusals", refusals.filter(~is_accepted))
    return [refusal_write, *build_attachment_writes(RAW_RECORDS_ATTACHMENT, accepted, step)]


def _compute_sealed_clock(step: Step, writes: list[TableWrite]) -> int:
    """Returns the clock after the sealing `step`: the tick of its last revision, finding or side input."""
    output_ticks = [write.rows["known_at"][-1] for write in writes if write.table in ("revisions", "finding_rows")]
    deletes_open_scopes = any(write.table == "open_tallies" and write.is_delete for write in writes)
    # These changes are known at the first tick, which no later step may then reuse.
    uses_first_tick = step.waivers is not None or step.amendments or step.gaps or deletes_open_scopes
    return int(max([step.first_tick if uses_first_tick else step.after, *output_ticks]))


def _find_first_unmeasured_tick(records: pl.DataFrame, previous: int | None) -> int | None:
    """Returns `previous` if it is set, or else the tick of the first accepted record whose lateness is unmeasured."""
    if previous is not None or "unmeasured" not in records:
        return previous
    unmeasured = records.filter("unmeasured", col("disposition") == Disposition.ACCEPTED)
    return unmeasured["known_at"][0] if unmeasured.height else None


def _find_newest_occurrence(records: pl.DataFrame, previous: int | None) -> int | None:
    """Returns the maximum of `previous` and the `occurred_at` of the accepted `records`, except timestamp outliers."""
    if "occurred_at" not in records:
        return previous
    is_accepted = col("disposition") == Disposition.ACCEPTED
    is_inlier = get_column_or_null(records, "is_outlier", pl.Boolean).is_null()
    step_maximum = col("occurred_at").filter(is_accepted & is_inlier).max()
    newest: int | None = records.select(pl.max_horizontal(step_maximum, pl.lit(previous, pl.Int64))).item()
    return newest
