"""Checks a history's hash chain against the rows that are stored."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from ..columnar.frames import concat_frames
from ..ledger import hash_chain
from ..ledger.audit_reader import AuditReader
from ..ledger.baselines import compute_baseline_digest
from ..ledger.db.base import Database
from ..ledger.hash_chain import ChainLink
from ..ledger.history import History
from ..ledger.pruning_store import PRUNABLE_TABLES
from ..ledger.schema import APPEND_ONLY_TABLES
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, ceil_to_tick, format_timestamp

_LINKS_PER_PAGE = 50_000
_MAX_FORMATTABLE_TIMESTAMP = MAX_TIMESTAMP // 5


@dataclass(frozen=True)
class IntegrityViolation:
    """A discrepancy that `verify` found in `table`."""

    table: str
    message: str


@dataclass
class _ChainSummary:
    """The state that a history's hash chain records, and the violations found while scanning its links."""

    last_link: ChainLink
    min_clock: int
    """The tick that the history's clock must have reached, in microseconds."""
    is_sealed: bool = False
    baseline_digest: str | None = None
    last_pruning: dict[str, Any] | None = None
    """The content of the last pruning's link, and its `number`."""
    violations: list[IntegrityViolation] = field(default_factory=list)


def iter_step_links(database: Database, history: History) -> Iterator[list[ChainLink]]:
    """Yield pages of the hash chain links of `history` that cover a non-empty tick range, in link order.

    The link that seals the history ends its page, since its range overlaps those of later links.
    """
    last_number = 0
    while page := hash_chain.list_links_after(database, history, last_number, _LINKS_PER_PAGE):
        page_end = next((index + 1 for index, link in enumerate(page) if link.until == MAX_TIMESTAMP), None)
        page = page[:page_end]
        if step_links := [link for link in page if link.after < link.until]:
            yield step_links
        last_number = page[-1].number


def check_chain(database: Database, history: History) -> Iterator[IntegrityViolation]:
    """Yield the violations in the links of `history`; if there are none, those in the rows that the links cover."""
    summary = _scan_links(database, history)
    if summary.violations:
        yield from summary.violations
        return
    last_link = summary.last_link
    pruned_before = summary.last_pruning["before"] if summary.last_pruning else None
    is_consistent_by_field = {
        "count of records": _get_balance(last_link, len(history.balance)) == list(history.balance.values()),
        "seal": summary.is_sealed == bool(history.sealed),
        "clock": summary.min_clock <= history.clock or not last_link.number,
        "pruned_before": pruned_before == history.pruned_before,
    }
    for name, is_consistent in is_consistent_by_field.items():
        if not is_consistent:
            message = f"The history's {name} is not what its last link ({last_link.number}) says."
            yield IntegrityViolation("histories", message)
    if last_link.number and last_link.rules_version != hash_chain.RULES_VERSION:
        yield IntegrityViolation("links", f"The migration's link, which follows link {last_link.number}, was removed.")
    if compute_baseline_digest(database, history) != summary.baseline_digest:
        yield IntegrityViolation("baselines", "The rows of `baselines` are not those that the migration wrote.")
    yield from _check_rows(database, history, summary.last_pruning)


def _scan_links(database: Database, history: History) -> _ChainSummary:
    """Check each link's hash against its predecessor, and collect what the valid links record."""
    summary = _ChainSummary(hash_chain.build_genesis_link(history), min_clock=ceil_to_tick(history.start) - SECOND)
    while page := hash_chain.list_links_after(database, history, summary.last_link.number, _LINKS_PER_PAGE):
        for link in page:
            previous_link, summary.last_link = summary.last_link, link
            if link != previous_link.build_next_link(link.after, link.until, link.content):
                summary.violations.append(_build_broken_link_violation(previous_link, link))
            elif link.after == link.until:  # the link of a migration or a pruning covers no tick
                content = json.loads(link.content)
                if "baseline" in content:
                    summary.baseline_digest = content["baseline"]
                    summary.violations += _check_migrated_balance(previous_link, link)
                else:
                    summary.last_pruning = content | {"number": link.number}
            elif link.until == MAX_TIMESTAMP:
                summary.is_sealed = True
                summary.min_clock = link.after
            else:
                summary.min_clock = link.until
    return summary


def _get_balance(link: ChainLink, counter_count: int) -> list[int]:
    """Return the record counts by disposition that `link` stores. The genesis link has `counter_count` zeros."""
    return list(json.loads(link.content)["balance"]) if link.number else [0] * counter_count


def _check_migrated_balance(previous_link: ChainLink, migration_link: ChainLink) -> Iterator[IntegrityViolation]:
    """Yield a violation if the record counts in `migration_link` differ from those in `previous_link`.

    A migration copies the counts from the table `histories`, which the hash chain does not protect.
    """
    balance = json.loads(migration_link.content)["balance"]
    if balance != _get_balance(previous_link, len(balance)):
        message = f"The history's count of records was migrated unlike what link {previous_link.number} says."
        yield IntegrityViolation("histories", message)


def _check_rows(
    database: Database, history: History, last_pruning: dict[str, Any] | None
) -> Iterator[IntegrityViolation]:
    """Yield a violation for each append-only row that no link covers, and each digest that differs from its link's."""
    reader = AuditReader(database, history.history)
    checked_until = MIN_TIMESTAMP
    for links in iter_step_links(database, history):
        recorded_digests = [json.loads(link.content)["rows"] for link in links]
        for table in APPEND_ONLY_TABLES:
            after = min(checked_until, links[0].after)
            digest_by_link, uncovered_ticks = compute_link_digests(reader, table, links, after)
            yield from (_build_uncovered_row_violation(table, tick) for tick in uncovered_ticks)
            for link, expected_by_table in zip(links, recorded_digests, strict=True):
                if last_pruning and table in PRUNABLE_TABLES and _is_link_pruned(link, last_pruning):
                    expected_by_table = last_pruning["remains"].get(str(link.number), {})
                expected, actual = expected_by_table.get(table), digest_by_link.get(link.number)
                if actual != expected:
                    expected_count, actual_count = expected[0] if expected else 0, actual[0] if actual else 0
                    yield _build_digest_violation(table, link, expected_count, actual_count)
        checked_until = max(checked_until, links[-1].until)
    for table in APPEND_ONLY_TABLES:
        for tick in reader.list_out_of_range_ticks(table, checked_until):
            yield _build_uncovered_row_violation(table, tick)


def _is_link_pruned(link: ChainLink, pruning: dict[str, Any]) -> bool:
    """Return whether `link` precedes the link of `pruning`, and covers only ticks within the pruned range."""
    return bool(link.number < pruning["number"] and link.until <= pruning["through"])


def compute_link_digests(
    reader: AuditReader, table: str, links: list[ChainLink], after: int
) -> tuple[dict[int, list[Any]], list[int]]:
    """Hash the rows of `table` from the tick `after` (exclusive) to the end of `links`.

    Returns [row count, digest] by link number, and the ticks of the rows that none of `links` covers.
    """
    tick_column = APPEND_ONLY_TABLES[table][0]
    range_starts = np.array([link.after for link in links])
    range_ends = np.array([link.until for link in links])
    digest_by_link = {}
    uncovered_ticks = []

    def hash_rows(rows: pl.DataFrame) -> None:
        """Add the digests of `rows` to `digest_by_link`, and the ticks that no link covers to `uncovered_ticks`."""
        rows = hash_chain.sort_for_hashing(table, rows)
        ticks = rows[tick_column].to_numpy()
        link_indices = np.searchsorted(range_ends, ticks).clip(max=len(links) - 1)
        is_covered = ticks > range_starts[link_indices]
        uncovered_ticks.extend(np.unique(ticks[~is_covered]).tolist())
        indices, offsets, row_counts = np.unique(link_indices[is_covered], return_index=True, return_counts=True)
        digests = hash_chain.compute_row_digests(rows.filter(is_covered), [*offsets.tolist(), int(is_covered.sum())])
        for link_index, row_count, digest in zip(indices.tolist(), row_counts.tolist(), digests, strict=True):
            digest_by_link[links[link_index].number] = [row_count, digest]

    buffered = pl.DataFrame()
    for frame in reader.iter_chained_rows(table, after, links[-1].until):
        buffered = concat_frames([buffered, frame])
        # The rows of the last buffered link may continue in the next frame.
        last_link_index = min(np.searchsorted(range_ends, buffered[tick_column][-1]), len(links) - 1)
        is_in_earlier_link = buffered[tick_column] <= range_starts[last_link_index]
        if is_in_earlier_link.any():
            hash_rows(buffered.filter(is_in_earlier_link))
            buffered = buffered.filter(~is_in_earlier_link)
    if buffered.height:
        hash_rows(buffered)
    return digest_by_link, uncovered_ticks


def _format_tick(tick: object) -> str:
    """Return `tick` as a timestamp if it is one. An edited row may hold a value of any type."""
    return format_timestamp(tick) if isinstance(tick, int) and abs(tick) < _MAX_FORMATTABLE_TIMESTAMP else str(tick)


def _build_broken_link_violation(previous_link: ChainLink, link: ChainLink) -> IntegrityViolation:
    """Return the violation for a `link` that does not follow from `previous_link`: a removal or an edit."""
    if link.number != previous_link.number + 1:
        return IntegrityViolation("links", f"Link {previous_link.number + 1} was removed.")
    predecessor = "the link before it" if previous_link.number else "the history's rules or start"
    message = f"Link {link.number} does not have the hash of its content. It, or {predecessor}, was edited."
    return IntegrityViolation("links", message)


def _build_uncovered_row_violation(table: str, tick: object) -> IntegrityViolation:
    return IntegrityViolation(table, f"A row of `{table}` at {_format_tick(tick)} belongs to no link.")


def _build_digest_violation(table: str, link: ChainLink, expected_count: int, actual_count: int) -> IntegrityViolation:
    """Return the violation for rows of `table` that do not match the digest in `link`, given both row counts."""
    tick_range = f"after {_format_tick(link.after)}"
    if link.until != MAX_TIMESTAMP:
        tick_range += f" up to {_format_tick(link.until)}"
    if expected_count == actual_count:
        change = "were edited or reordered"
    else:
        change = f"number {actual_count:,}, and {expected_count:,} were written"
    message = f"Link {link.number}, for the ticks {tick_range}: the rows of `{table}` {change}."
    return IntegrityViolation(table, message)
