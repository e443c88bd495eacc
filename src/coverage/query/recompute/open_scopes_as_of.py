"""Recomputes the scopes that were open at a past tick, since the ledger keeps only an open scope's latest values."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from polars import col

from ...columnar.frames import concat_frames
from ...core.assessment_rows import build_assessment_rows
from ...core.contracts.base import Contract
from ...core.entries import NAMESPACE_COLUMNS, SCOPE_COLUMNS, decode_group_key, encode_group_key
from ...core.flow_freshness import FLOW_COLUMNS, format_flow_name_column, list_monitored_flows
from ...core.revisions import compute_revisions
from ...core.scopes import add_default_state, iter_step_entries, number_scopes, read_scope_entries
from ...ledger import views
from ...ledger.db.base import Database
from ...ledger.history import History, build_windows
from ...ledger.rollups import read_totals_as_of
from ...policy.contracts import BaseContract
from ...timestamps import MIN_TIMESTAMP, floor_to_tick
from ..flow_changes import find_last_flow_change
from .explain import load_contracts_as_of
from .filtered_evidence import FilteredStateBackend

_NAME_COLUMNS = ("group", *NAMESPACE_COLUMNS)


def recompute_open_scopes(
    database: Database, histories: list[History], key_filter: dict[str, Any], as_of: int, offset: int, limit: int | None
) -> Iterator[pl.DataFrame]:
    """Yields up to `limit` of the scopes that were open at `as_of`, from `offset` on, with `views.RESULT_COLUMNS`.

    `key_filter` may give the contract, window, group, tenant and environment.
    """
    for history in histories:
        tick = min(floor_to_tick(as_of), history.clock)
        for name, contract in sorted(load_contracts_as_of(database, history, tick).items()):
            if key_filter.get("contract", name) != name or limit == 0:
                continue
            backend, scopes = _find_open_scopes(database, history, contract, key_filter, tick)
            page = scopes.lazy().sort("window", *_NAME_COLUMNS).slice(offset, limit).select(SCOPE_COLUMNS).collect()
            offset = max(0, offset - scopes.height)
            limit = None if limit is None else limit - page.height
            if page.height:
                stale_flow = _build_stale_flow_column(database, history, contract, tick)
                rows = _compute_open_rows(contract, backend, page, tick).with_columns(stale_flow=stale_flow)
                yield _select_public_columns(rows, history, contract.rules)


def _find_open_scopes(
    database: Database, history: History, contract: Contract[Any], key_filter: dict[str, Any], tick: int
) -> tuple[FilteredStateBackend, pl.DataFrame]:
    """Returns (backend, scopes): the scopes matching `key_filter` that were open at `tick`, and their evidence reader.

    A scope was open if it had an entry by `tick` and no revision.
    """
    name = contract.rules.id
    if key_filter.keys() >= {*_NAME_COLUMNS, "window"}:
        key = pl.DataFrame([key_filter]).with_columns(col(NAMESPACE_COLUMNS).replace("", None))
        scope = key.select(encode_group_key(key, col("group")), "window")
        backend = FilteredStateBackend(database, history.history, contract, tick, scope)
        steps = backend.list_steps_by_key(name, scope.select(contract.get_index_key()).to_series().to_list())
    else:
        first_window = _find_first_unassessed_window(database, history, contract, tick)
        backend = FilteredStateBackend(database, history.history, contract, tick, first_window=first_window)
        steps = _list_pending_steps(database, history.history, contract, backend, tick)
    scope_keys = (
        part[SCOPE_COLUMNS].filter(part["window"] >= backend.first_window)
        for part in iter_step_entries(contract, backend, steps)
    )
    scopes = concat_frames([pl.DataFrame(schema={"series": pl.String, "window": pl.Int64}), *scope_keys]).unique()
    scopes = scopes.with_columns(decode_group_key()).filter(
        pl.lit(True), *(col(part) == value for part, value in key_filter.items() if part != "contract")
    )
    if not contract.rules.is_windowed:
        group_filter, groups = database.build_in_predicate('"group"', scopes["group"].unique().to_list())
        sql = (
            'SELECT "group", tenant, environment FROM revisions WHERE history = ? AND contract = ? AND window_key = 0 '
            f"AND {group_filter} AND revision = 1 AND known_at + 0 <= ?"
        )
        assessed = database.fetch_frame(
            sql, (history.history, name, groups, tick), dict.fromkeys(_NAME_COLUMNS, pl.String)
        )
    else:  # a window's scopes get their first results together
        assessed = read_totals_as_of(database, history.history, name, scopes["window"].unique(), tick).select(
            window="period"
        )
    return backend, scopes.join(assessed, on=assessed.columns, how="anti")


def _find_first_unassessed_window(database: Database, history: History, contract: Contract[Any], tick: int) -> int:
    """Returns the start of the first window without a result at `tick`. Windows get their first results in order."""
    if (windows := build_windows(history, contract.rules)) is None:
        return MIN_TIMESTAMP
    sql = "SELECT period FROM rollups WHERE history = ? AND contract = ? AND period <= ? AND known_at <= ?"
    assessed = database.fetch_all(
        f"{sql} ORDER BY period DESC LIMIT 1", (history.history, contract.rules.id, tick, tick)
    )
    return windows.get_bounds(assessed[0][0])[1] if assessed else MIN_TIMESTAMP


def _list_pending_steps(
    database: Database, history: int, contract: Contract[Any], backend: FilteredStateBackend, tick: int
) -> list[int]:
    """Returns the sorted steps that may contain entries of scopes of `contract` that were open at `tick`.

    These are the steps with a timer due after `tick`, and the steps of undeclared groups, which have no timer.
    """
    contract_filter, name = "WHERE history = ? AND contract = ?", contract.rules.id
    pending = database.fetch_all(
        f"SELECT step FROM entries {contract_filter} AND step <= ? AND due > ?",
        (history, name, backend.last_step, tick),
    )
    steps = {step for (step,) in pending}
    if not contract.rules.is_windowed:
        undeclared = database.fetch_frame(
            f"""SELECT "group", nullif(tenant, ''), nullif(environment, '') FROM finding_rows {contract_filter}
            AND known_at <= ? AND kind = 'undeclared_group'""",
            (history, name, tick),
            dict.fromkeys(_NAME_COLUMNS, pl.String),
        )
        scopes = undeclared.select(encode_group_key(undeclared, col("group")), window=0)
        steps |= set(backend.list_steps_by_key(name, scopes.select(contract.get_index_key()).to_series().to_list()))
    return sorted(steps)


def _build_stale_flow_column(database: Database, history: History, contract: Contract[Any], tick: int) -> pl.Expr:
    """Returns an expression for the name of a flow that feeds the scope and was stale at `tick`, or null if none was.

    Of several such flows, it gives the name that sorts first.
    """
    counted_types, declaring_types = contract.rules.get_counted_types(), contract.rules.get_declaring_types()
    flows = list_monitored_flows(history.policy).with_columns(name=format_flow_name_column())
    stale_names = [pl.lit(None, pl.String)]
    for flow in flows.iter_rows(named=True):
        flow_key = tuple(flow[column] for column in FLOW_COLUMNS)
        state, _ = find_last_flow_change(database, history.history, flow_key, tick) or ("", None)
        is_read = not counted_types or flow["type"] in (*counted_types, *declaring_types)
        if state == "stale" and is_read:
            same_namespace = (col(column).is_in(["", flow[column]]) for column in NAMESPACE_COLUMNS if flow[column])
            stale_names.append(pl.when(pl.lit(True), *same_namespace).then(pl.lit(flow["name"])))
    return pl.min_horizontal(stale_names)


def _compute_open_rows(
    contract: Contract[Any], backend: FilteredStateBackend, targets: pl.DataFrame, tick: int
) -> pl.DataFrame:
    """Returns the rows that `open_tallies` had for the scopes `targets` at `tick`."""
    entries = read_scope_entries(contract, backend, targets).filter(col("known_at") <= tick)
    scopes, scope_numbers = number_scopes(contract, entries, [])
    scopes, entries = add_default_state(contract, scopes), entries.with_columns(scope_numbers)
    latest = compute_revisions(contract, scopes, entries, MIN_TIMESTAMP, tick).latest
    rows = build_assessment_rows(contract, latest.filter(~col("is_dropped")).with_columns(status=pl.lit("open")))
    return rows.with_columns(known_at=pl.lit(tick, pl.Int64))


def _select_public_columns(rows: pl.DataFrame, history: History, rules: BaseContract) -> pl.DataFrame:
    """Returns the open scopes `rows` with `views.RESULT_COLUMNS`, sorted by window, group, tenant and environment.

    Polars evaluates the view's SQL expressions, so the values equal those that the database would return.
    """
    history_row = history.policy_fields | {"history": history.history, "unmeasured_since": history.unmeasured_since}
    tables = pl.SQLContext(
        r=rows,
        h=pl.DataFrame([history_row], schema_overrides={"unmeasured_since": pl.Int64}),
        c=pl.DataFrame([{"watermark_delay": rules.watermark_delay, "allowed_lateness": rules.allowed_lateness}]),
    )
    columns = views.RESULT_COLUMNS | {"_history": "h.history", "_window": "r.window_key"}
    select_list = ", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())
    public_rows = tables.execute(f"SELECT {select_list} FROM r CROSS JOIN h CROSS JOIN c", eager=True)
    return public_rows.sort("_window", *_NAME_COLUMNS)
