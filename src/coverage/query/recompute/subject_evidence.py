"""Finds the records of one subject in all scopes.

There is no index by subject, since the writer would update it for every record. A query scans the steps backwards
instead, decodes only the columns that name subjects, and ends a page when it has used its budget of bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

import polars as pl
from polars import col
from pydantic import TypeAdapter

from ...columnar.frames import concat_frames, get_column_or_null
from ...core.contracts.interfaces import EntryMapper
from ...core.entries import Role, has_role
from ...core.records import Disposition
from ...core.scopes import conform_to_schema, filter_counted_records
from ...ledger.db.base import Database
from ...ledger.frame_codec import decode_frames, scan_columns
from ...ledger.history import History
from ...ledger.state_backend import LedgerStateBackend
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ..pagination import CursorInt, Page, decode_cursor, encode_cursor
from .explain import (
    EFFECT_BY_ROLE,
    add_policy_columns,
    describe_entry_effects,
    format_evidence,
    join_records,
    load_contracts_as_of,
)
from .filtered_evidence import find_step_containing

_BYTES_PER_RANGE = 2 << 20
_MAX_SCAN_BYTES_PER_PAGE = 40 << 20
_MIN_CHUNK_COST_BYTES = 32 << 10  # a smaller chunk takes as long to open
_ENTRY_COST_BYTES = 30  # the cost of a derived entry, in bytes of evidence
_DECODE_COST_FACTOR = 4  # decoding all columns, relative to scanning the subject columns
_EFFECT_BY_DISPOSITION = {
    Disposition.DUPLICATE: "duplicate",
    Disposition.COLLISION: "collision",
    Disposition.INVALID: "invalid",
    Disposition.CLOCK_SKEW: "clock_skew",
    Disposition.IRRELEVANT: "irrelevant",
}
# The history, the last tick to return, and the number of rows of that tick that were returned already.
_CURSOR = TypeAdapter(tuple[CursorInt, CursorInt, CursorInt])


@dataclass(frozen=True)
class ChunkRange:
    """The encoded evidence chunks of the steps that cover the ticks in (`after`, `until`]."""

    after: int
    until: int
    chunks: list[bytes]

    @property
    def scan_cost_bytes(self) -> int:
        """The total size of the chunks in bytes, with each counted as at least `_MIN_CHUNK_COST_BYTES`."""
        return sum(max(len(chunk), _MIN_CHUNK_COST_BYTES) for chunk in self.chunks)


def iter_chunk_ranges(database: Database, history: int, tick: int) -> Iterator[ChunkRange]:
    """Yields ranges of about `_BYTES_PER_RANGE`, backwards from the step that contains `tick`."""
    until = find_step_containing(database, history, tick)
    sizes_sql = "SELECT step, length(evidence) FROM steps WHERE history = ? AND step <= ? ORDER BY step DESC LIMIT ?"
    while until > MIN_TIMESTAMP:
        after, size = MIN_TIMESTAMP, 0
        for step, length in database.fetch_all(
            sizes_sql, (history, until, _BYTES_PER_RANGE // _MIN_CHUNK_COST_BYTES + 1)
        ):
            if size >= _BYTES_PER_RANGE:
                after = step
                break
            size += max(length, _MIN_CHUNK_COST_BYTES)
        sql = "SELECT evidence FROM steps WHERE history = ? AND step > ? AND step <= ? ORDER BY step"
        yield ChunkRange(after, until, [chunk for (chunk,) in database.fetch_all(sql, (history, after, until))])
        until = after


class _SubjectScanner:
    """Finds the records of `subject` in `history`; with `include_declarations`, also the declarations that list it."""

    def __init__(self, database: Database, history: History, subject: str, include_declarations: bool) -> None:
        self._database, self._history, self._subject, self._include_declarations = (
            database,
            history,
            subject,
            include_declarations,
        )
        self._backend, policy = LedgerStateBackend(database, history.history), history.policy
        self._contracts = load_contracts_as_of(database, history, history.clock).values()
        self._subject_schema: dict[str, pl.DataType] = {"subject": pl.String()}
        for rules in policy.contracts if include_declarations else ():
            for requirement in rules.get_field_requirements():
                if requirement.kind == "list":
                    self._subject_schema[policy.get_column_name(requirement)] = pl.List(pl.String)

    def _build_subject_filter(self, records: pl.DataFrame) -> pl.Expr:
        """Returns the condition for the `records` whose `subject` is the searched one, or that list it."""
        columns = ((get_column_or_null(records, name, dtype), dtype) for name, dtype in self._subject_schema.items())
        return pl.any_horizontal(
            column == self._subject if dtype == pl.String else column.list.contains(self._subject)
            for column, dtype in columns
        )

    def scan_range(self, chunk_range: ChunkRange) -> tuple[pl.DataFrame, int]:
        """Returns the subject's rows in `chunk_range`, and the estimated cost of the scan in bytes."""
        mentions_subject = self._build_subject_filter(pl.DataFrame(schema=self._subject_schema))
        hits = scan_columns(chunk_range.chunks, self._subject_schema).filter(mentions_subject)
        records = decode_frames(*chunk_range.chunks) if hits.select(pl.len()).collect().item() else pl.DataFrame()
        records = records.filter(self._build_subject_filter(records)) if records.height else records
        own_records = (
            records.filter(get_column_or_null(records, "subject") == self._subject) if records.height else records
        )
        cost = chunk_range.scan_cost_bytes * (1 + _DECODE_COST_FACTOR * bool(records.height))
        frames: list[pl.DataFrame] = []
        stored = self._read_derived_entries(chunk_range)
        for contract in self._contracts:
            derived = stored.get(contract.rules.id, pl.DataFrame())
            cost += _ENTRY_COST_BYTES * derived.height
            frames += self._iter_scoped_rows(contract, derived, records, own_records)
        scoped_rows = concat_frames([pl.DataFrame(schema={"record": pl.Int64}), *frames])
        rows = concat_frames(
            [
                scoped_rows,
                _describe_unscoped_records(own_records.join(scoped_rows, on="record", how="anti"))
                if own_records.height
                else None,
            ]
        )
        return add_policy_columns(self._history, rows), cost

    def _read_derived_entries(self, chunk_range: ChunkRange) -> dict[str, pl.DataFrame]:
        """Returns the derived entries by contract, without the contracts whose entries refer to no record."""
        sql = "SELECT chunk FROM entries WHERE history = ? AND contract = ? AND step > ? AND step <= ?"
        stored = {}
        for name in (contract.rules.id for contract in self._contracts):
            span = (self._history.history, name, chunk_range.after, chunk_range.until)
            stored[name] = [chunk for (chunk,) in self._database.fetch_all(f"{sql} AND chunk IS NOT NULL", span)]
        if len(stored) > 1 and not _has_record_entries(list(chain.from_iterable(stored.values()))):
            return {}
        return {name: decode_frames(*chunks) for name, chunks in stored.items() if _has_record_entries(chunks)}

    def _iter_scoped_rows(
        self, contract: EntryMapper, derived: pl.DataFrame, records: pl.DataFrame, own_records: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        """Yields frames with a row for each effect of the subject's records on a scope of `contract`.

        `derived` has the contract's stored derived entries. `records` are those that name or list the subject, and
        `own_records` is the subset whose `subject` field equals it.
        """
        parts = [derived] if derived.height else []
        valid = records.filter(col("disposition") <= Disposition.COLLISION) if records.height else records
        if (counted := filter_counted_records(contract, valid)).height:
            parts.append(contract.map_records(counted))
        entries = concat_frames(
            conform_to_schema(contract, part).filter(contract.get_subject() == self._subject) for part in parts
        )
        if entries.is_empty():
            return
        rows = describe_entry_effects(contract, entries.filter(col("record").is_not_null()))
        if own_records.height:
            yield rows.join(own_records.drop("known_at", "tenant", "environment", strict=False), on="record")
            rows = rows.join(own_records, on="record", how="anti")
        yield join_records(rows, self._backend)  # an entry may come steps after its record
        if self._include_declarations:
            yield describe_entry_effects(contract, entries, {Role.MEMBER: "listed"}).with_columns(
                subject=pl.lit(self._subject)
            )


def _has_record_entries(entries: list[bytes]) -> bool:
    """Whether one of the encoded `entries` has a role that refers to a record."""
    record_entries = scan_columns(entries, {"role": pl.UInt8()}).filter(has_role(*EFFECT_BY_ROLE, Role.MEMBER))
    return bool(record_entries.select(pl.len()).collect().item())


def _describe_unscoped_records(records: pl.DataFrame) -> pl.DataFrame:
    """Returns `records`, which are in no scope, with their `effect`: refused, irrelevant, or waiting for a scope."""
    matches_contract = pl.any_horizontal(False, *(col(name) for name in records.columns if name.startswith("for:")))
    accepted = pl.when(matches_contract).then(pl.lit("waiting")).otherwise(pl.lit("accepted"))
    effects = {disposition.value: effect for disposition, effect in _EFFECT_BY_DISPOSITION.items()}
    return records.with_columns(effect=col("disposition").replace_strict(effects, default=accepted))


def list_subject_evidence(
    database: Database, histories: list[History], subject: str, as_of: int | None
) -> pl.DataFrame:
    """Returns a row for each record of `subject` in each scope that it affects, or one if it affects none."""
    tick, frames = MAX_TIMESTAMP if as_of is None else as_of, []
    for history in histories:
        scanner = _SubjectScanner(database, history, subject, include_declarations=False)
        rows = concat_frames(
            scanner.scan_range(chunk_range)[0] for chunk_range in iter_chunk_ranges(database, history.history, tick)
        )
        if rows.height:
            is_superseded = (col("effect") == "waiting") & (col("effect") == "counted").any().over("record")
            frames.append(rows.filter(~is_superseded))
    return format_evidence(concat_frames(frames), tick)


def read_evidence_page(
    database: Database, histories: list[History], subject: str, as_of: int | None, limit: int, cursor: str | None
) -> Page:
    """Returns a page of `subject`'s records and of the declarations that list it: by history, newest first."""
    latest = MAX_TIMESTAMP if as_of is None else as_of
    first_history, resume_tick, resume_offset = decode_cursor(cursor, _CURSOR) if cursor else (0, latest, 0)
    frames, remaining, scanned_bytes = [format_evidence(pl.DataFrame(), latest)], limit, 0
    for history in sorted(histories, key=attrgetter("history")):
        if history.history < first_history:
            continue
        is_resumed = history.history == first_history
        tick, offset = (min(resume_tick, latest), max(resume_offset, 0)) if is_resumed else (latest, 0)
        scanner = _SubjectScanner(database, history, subject, include_declarations=True)
        for chunk_range in iter_chunk_ranges(database, history.history, tick):
            rows, cost = scanner.scan_range(chunk_range)
            rows = format_evidence(rows, tick).reverse()
            frames.append(rows.slice(offset, remaining))
            if rows.height > offset + remaining:
                ticks = rows["known_at"].to_physical()
                next_tick = ticks[offset + remaining]
                returned_count = (ticks.head(offset + remaining) == next_tick).sum()
                return Page(pl.concat(frames), encode_cursor((history.history, next_tick, returned_count)))
            remaining -= frames[-1].height
            scanned_bytes += cost
            offset = max(0, offset - rows.height)
            if chunk_range.after > MIN_TIMESTAMP and (scanned_bytes >= _MAX_SCAN_BYTES_PER_PAGE or not remaining):
                return Page(pl.concat(frames), encode_cursor((history.history, chunk_range.after, 0)))
    return Page(pl.concat(frames), None)
