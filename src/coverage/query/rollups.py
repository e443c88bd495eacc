"""Roll-ups: the scopes of a contract, summed by period or by a longer time bucket."""

from dataclasses import replace
from itertools import dropwhile

import polars as pl
from polars import col
from pydantic import TypeAdapter

from ..core.windows import TumblingWindows
from ..errors import UsageError
from ..ledger.db.base import Database
from ..ledger.history import History, build_windows
from ..ledger.rollups import BATCH_PERIOD, read_totals_as_of
from ..ledger.schema import TOTALS
from ..policy.contracts import BaseContract
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, cast_to_datetime
from .ledger import Ledger, Selection
from .paged_lists import ListFilter
from .pagination import CursorInt, CursorText, Page, PageRequest, decode_cursor, encode_cursor
from .scope_totals import ScopeSubset, expand_totals
from .sql import OrderClause, build_contract_filter, list_distinct_values

_NEWEST_FIRST = OrderClause(("period",), descending=True)
_CURSOR = TypeAdapter(tuple[CursorInt, CursorText, CursorInt])
_PERIODS_PER_READ = 2_000
_MAX_RECOUNTED_SCOPES = 50_000  # per page; the bucket that reaches it is the last
_MAX_PERIODS_PER_BUCKET = 10_000


def read_recent_totals(
    database: Database, history: int, contract: str, before: int, tick: int, count: int
) -> pl.DataFrame:
    """Returns the totals as of `tick` of the last `count` assessed periods that start before `before`, newest first."""
    contract_filter = build_contract_filter(history, contract)
    before = min(before, tick + 1)
    totals = read_totals_as_of(database, history, contract, (), tick)
    while totals.height < count:
        periods = list_distinct_values(database, "rollups", contract_filter, _NEWEST_FIRST, before, count + 1)
        totals = pl.concat([totals, read_totals_as_of(database, history, contract, periods, tick)])
        if len(periods) <= count:
            break
        before = periods[-1]
    return totals.sort("period", descending=True).head(count)


def _build_buckets(history: History, rules: BaseContract, every: str | None) -> TumblingWindows | None:
    """Returns tumbling time buckets of the length `every`, such as "1d", or None if `every` is None.

    Raises `UsageError` if a bucket would span more than `_MAX_PERIODS_PER_BUCKET` periods of the contract `rules`.
    """
    buckets = build_windows(history, rules, every) if every else None
    windows = build_windows(history, rules)
    if buckets and buckets.length > _MAX_PERIODS_PER_BUCKET * (windows.length if windows else BATCH_PERIOD):
        raise UsageError(
            f'"{every}" holds more than {_MAX_PERIODS_PER_BUCKET:,} windows of "{rules.id}". Choose a shorter span.'
        )
    return buckets


def select_scopes(ledger: Ledger, history: History, contract: str, selection: Selection) -> ScopeSubset:
    """Returns the scopes of `contract` in `history` that match `selection`, ignoring `selection.window`."""
    scope_filter = ledger.build_scope_filter(replace(selection, contract=None, window=None))
    other_versions = ledger.list_other_versions(history, selection)
    as_of = ledger.resolve_timestamp(selection, "as_of")
    return ScopeSubset(ledger.database, history, contract, as_of, scope_filter, other_versions)


def _list_contracts(ledger: Ledger, selection: Selection) -> list[tuple[History, str]]:
    """Returns each selected history and contract: by policy, then by contract, and the highest version first."""
    contracts = [
        (history, contract)
        for history in ledger.histories(selection)
        for contract, rules in history.contracts.items()
        if selection.contract in (None, contract) and (selection.window is None or rules.is_windowed)
    ]
    return sorted(contracts, key=lambda pair: (pair[0].policy_id, pair[1], -pair[0].policy_version))


def list_rollups(
    ledger: Ledger, selection: Selection, list_filter: ListFilter, request: PageRequest, every: str | None
) -> Page:
    """Returns a page of totals by contract, newest first: for each period, or each bucket of the length `every`.

    Unless `selection` names a version, each period counts under its current version.
    """
    since = MIN_TIMESTAMP if list_filter.since is None else list_filter.since
    before = MAX_TIMESTAMP if list_filter.before is None else list_filter.before
    if (window := ledger.resolve_timestamp(selection, "window")) is not None:
        since, before = max(since, window), min(before, window + 1)
    contracts, start = _list_contracts(ledger, selection), before
    if request.cursor:
        history_number, contract, period = decode_cursor(request.cursor, _CURSOR)
        contracts = list(dropwhile(lambda pair: (pair[0].history, pair[1]) != (history_number, contract), contracts))
        start = min(before, period)
    no_totals = pl.DataFrame(schema=dict.fromkeys(("period", *TOTALS), pl.Int64))
    frames = [_label_totals(no_totals, "", 0, "")]
    remaining = request.limit
    for history, contract in contracts:
        scopes = select_scopes(ledger, history, contract, selection)
        start = scopes.skip_replaced_windows(start)
        if not remaining and start > since:
            return Page(pl.concat(frames), encode_cursor((history.history, contract, start)))
        buckets = _build_buckets(history, history.contracts[contract], every)
        periods, has_more = _read_periods(scopes, buckets, since, start, remaining)
        rows = scopes.filter_totals(periods).group_by(period="bucket", maintain_order=True).agg(col(TOTALS).sum())
        frames.append(_label_totals(rows, history.policy_id, history.policy_version, contract))
        if has_more:
            return Page(pl.concat(frames), encode_cursor((history.history, contract, periods["bucket"][-1])))
        remaining, start = remaining - rows.height, before
    return Page(pl.concat(frames), None)


def _read_periods(
    scopes: ScopeSubset, buckets: TumblingWindows | None, since: int, before: int, limit: int
) -> tuple[pl.DataFrame, bool]:
    """Returns (totals, has_more) for the newest `limit` or fewer buckets of the periods in [`since`, `before`).

    `totals` has the stored totals of each period, newest first, and its bucket's start in the column `bucket`. If
    `buckets` is None, each period is its own bucket. A bucket is never split across calls. `has_more` is true if older
    buckets remain in the range.
    """
    history, frames = scopes.history, []
    tick = history.get_clock_as_of(scopes.as_of)
    count = limit + 1 if buckets is None else _PERIODS_PER_READ
    bucket = col("period") if buckets is None else buckets.get_start(col("period"))
    while True:
        totals = read_recent_totals(scopes.database, history.history, scopes.contract, before, tick, count)
        frames.append(totals.filter(col("period") >= since))
        periods = pl.concat(frames).with_columns(bucket=bucket)
        is_exhausted, bucket_count = frames[-1].height < count, periods["bucket"].n_unique()
        if is_exhausted or bucket_count > 1:
            break
        before = frames[-1]["period"][-1]
    is_kept = col("bucket").rle_id() < (limit if is_exhausted else min(limit, bucket_count - 1))
    if scopes.needs_recount:
        newer_scope_count = (col("scopes").cum_sum() - col("scopes")).alias("newer_scope_count")
        periods = periods.with_columns(newer_scope_count)
        is_kept &= col("newer_scope_count").min().over("bucket") < _MAX_RECOUNTED_SCOPES
    kept = periods.filter(is_kept)
    return kept, kept.height < periods.height


def _label_totals(totals: pl.DataFrame, policy_id: str, version: int, contract: str) -> pl.DataFrame:
    """Returns `totals` as the rows of the API: with the policy, the contract and the period's `start`."""
    return expand_totals(totals).select(
        pl.lit(policy_id).alias("policy_id"),
        pl.lit(version, pl.Int64).alias("policy_version"),
        pl.lit(contract).alias("contract"),
        cast_to_datetime(col("period")).alias("start"),
        pl.exclude("period"),
    )
