"""Lists the missing items and the records of given scopes, by running the core over the stored entries."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
from polars import col

from ...columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ...core.contracts import build_contracts
from ...core.contracts.base import Contract, join_version_columns
from ...core.contracts.interfaces import EntryMapper
from ...core.entries import NAMESPACE_COLUMNS, SCOPE_COLUMNS, Role, decode_group_key, encode_group_key, has_role
from ...core.revisions import compute_scope_versions, expand_to_versions
from ...core.scopes import add_default_state, iter_scope_entries, iter_step_entries, number_scopes, sort_entries
from ...ledger.db.base import Database
from ...ledger.history import History
from ...ledger.state_backend import LedgerStateBackend
from ...ledger.waiver_store import WaiverStore
from ...timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, cast_to_datetime
from .filtered_evidence import FilteredStateBackend

_SCOPE_NAME_COLUMNS = ("policy_id", "policy_version", "contract", *NAMESPACE_COLUMNS, "group", "window_start")
_RESULT_COLUMNS = (*_SCOPE_NAME_COLUMNS, "revision", "status", "missing")
_MISSING_ITEM_SCHEMA = {
    "subject": pl.String,
    "deadline": pl.Int64,
    "events": pl.Int64,
    "gap_start": pl.Int64,
    "gap_end": pl.Int64,
    "first_number": pl.Int64,
    "last_number": pl.Int64,
    "slots": pl.Int64,
    "unnamed": pl.Int64,
    "pruned": pl.Boolean,
}
EFFECT_BY_ROLE = {
    Role.EVENT: "counted",
    Role.DUPLICATE: "duplicate",
    Role.COLLISION: "collision",
    Role.DECLARATION_COLLISION: "collision",
    Role.RETRACTION: "withdrawn",
    Role.DECLARATION_RETRACTION: "withdrawn",
    Role.DECLARATION: "declaration",
    Role.REASSIGNMENT: "reassigned",
}
_TEXT_COLUMNS = ("subject", "type", "source", "id", "sequence", "session")
_TIMESTAMP_COLUMNS = ("occurred_at", "observed_at", "known_at")


def load_contracts_as_of(database: Database, history: History, tick: int) -> dict[str, Contract[Any]]:
    """Returns the contracts of `history` by id, with the source gaps, and the waivers and populations at `tick`."""
    backend, contracts = LedgerStateBackend(database, history.history), build_contracts(history.policy)
    gaps, waivers = backend.list_source_gaps(), WaiverStore(database, history.history).get_applied_requests(tick)
    input_end = backend.find_input_end() if history.sealed else None
    for name, contract in contracts.items():
        contract.gaps, contract.input_end = gaps, input_end
        contract.waivers.add_requests(waivers)
        if population := backend.get_population(name, tick):
            contract.population_version, contract.population = population
    return contracts


def _group_targets_by_contract(
    database: Database, histories: list[History], targets: pl.DataFrame
) -> Iterator[tuple[History, Contract[Any], pl.DataFrame]]:
    """Yields (history, contract, its rows of `targets`) for each contract that has scopes in `targets`.

    The rows get the columns `series` (the encoded group key), `window`, and `at` (`known_at` in microseconds).
    """
    for history in histories:
        for name, contract in load_contracts_as_of(database, history, history.clock).items():
            if (contract_targets := targets.filter(col("_history") == history.history, col("contract") == name)).height:
                group_key = encode_group_key(contract_targets, col("group").fill_null(""))
                tick = col("known_at").to_physical()
                yield history, contract, contract_targets.with_columns(group_key, window="_window", at=tick)


def list_missing_items(database: Database, histories: list[History], scopes: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each missing item of each scope in `scopes`, recomputed from the stored evidence.

    `scopes` has rows of `Ledger.list_scopes`. An item is a subject, a run of empty slots, a run of sequence numbers or
    a count of unnamed subjects. The columns are `_RESULT_COLUMNS` and those of `_MISSING_ITEM_SCHEMA`. A scope whose
    evidence was pruned has one row, with `pruned` true and its missing count in `unnamed`.
    """
    frames = [pl.DataFrame(schema=dict(scopes.select(_RESULT_COLUMNS).schema) | _MISSING_ITEM_SCHEMA)]
    for history, contract, contract_targets in _group_targets_by_contract(database, histories, scopes):
        last_tick = contract_targets.select(col("at").max()).item()
        backend = FilteredStateBackend(database, history.history, contract, last_tick, contract_targets)
        pruned = contract_targets.join(
            backend.filter_pruned_scopes(contract.rules.id, contract_targets), on=SCOPE_COLUMNS, how="semi"
        )
        unpruned = contract_targets.join(pruned, on=SCOPE_COLUMNS, how="anti")
        missing_items = pruned.select(*SCOPE_COLUMNS, unnamed="missing", pruned=True)
        missing_items = concat_frames(
            [_compute_missing_items(contract, backend, unpruned) if unpruned.height else None, missing_items]
        )
        frames.append(
            contract_targets.select(*SCOPE_COLUMNS, *_RESULT_COLUMNS).join(
                missing_items, on=SCOPE_COLUMNS, maintain_order="left_right"
            )
        )
    rows = pl.concat(frames, how="diagonal_relaxed").select(*_RESULT_COLUMNS, *_MISSING_ITEM_SCHEMA)
    return rows.with_columns(cast_to_datetime(col("deadline", "gap_start", "gap_end")), col("pruned").fill_null(False))


def _compute_missing_items(contract: Contract[Any], backend: LedgerStateBackend, targets: pl.DataFrame) -> pl.DataFrame:
    """Returns the missing items of each scope in `targets`, as known at the tick in its column `at`."""
    ticks = targets.select(*SCOPE_COLUMNS, "at")
    known_entries = []
    for entries in iter_scope_entries(contract, backend, targets.select(SCOPE_COLUMNS)):
        target_ticks = entries[SCOPE_COLUMNS].join(ticks, on=SCOPE_COLUMNS, maintain_order="left")["at"]
        known_entries.append(entries.filter(entries["known_at"] <= target_ticks))
    entries = sort_entries(
        contract, concat_frames(map(drop_null_columns, contract.filter_unresolved_entries(known_entries)))
    )
    scopes, scope_numbers = number_scopes(contract, entries, [])
    entries = entries.with_columns(scope=scope_numbers)
    scope_versions = compute_scope_versions(contract, add_default_state(contract, scopes), entries, MIN_TIMESTAMP)
    scope_versions = scope_versions.join(ticks, on=SCOPE_COLUMNS, maintain_order="left")
    scope_versions = (
        scope_versions.filter(col("at").is_between("since", "until", "left")).drop("version").with_row_index("version")
    )
    missing_items = contract.list_missing_items(expand_to_versions(entries, scope_versions), scope_versions)
    missing_items = join_version_columns(missing_items, scope_versions, *SCOPE_COLUMNS)
    if "slots" in missing_items:
        return missing_items
    # A batch that was declared by count has missing subjects without names.
    named_counts = targets.join(missing_items.group_by(SCOPE_COLUMNS).len(), on=SCOPE_COLUMNS, how="left")
    unnamed = named_counts.select(*SCOPE_COLUMNS, unnamed=col("missing") - col("len").fill_null(0))
    return concat_frames([missing_items, unnamed.filter(col("unnamed") > 0)])


def list_scope_evidence(
    database: Database,
    histories: list[History],
    subject: str | None,
    targets: pl.DataFrame,
    as_of: int | None,
    at_revision: bool,
) -> pl.DataFrame:
    """Returns a row for each pair of a scope in `targets` and a record that affects it.

    If `subject` is given, only its records are included. Records known after `as_of` (microseconds) are excluded. If
    `at_revision` is true, so are those known after the scope's revision in `targets`.
    """
    frames = []
    for history, contract, contract_targets in _group_targets_by_contract(database, histories, targets):
        backend = FilteredStateBackend(database, history.history, contract, MAX_TIMESTAMP, contract_targets)
        index_keys = contract_targets.select(contract.get_index_key().unique()).to_series().to_list()
        steps = backend.list_steps_by_key(contract.rules.id, index_keys)
        is_selected = col("record").is_not_null() & (contract.get_subject() == subject if subject else pl.lit(True))
        entries = concat_frames(part.filter(is_selected) for part in iter_step_entries(contract, backend, steps))
        if entries.height:
            entries = entries.join(
                contract_targets.select(*SCOPE_COLUMNS, "at"), on=SCOPE_COLUMNS, maintain_order="left"
            )
            entries = entries.filter(col("known_at") <= col("at")) if at_revision else entries
            frames.append(add_policy_columns(history, join_records(describe_entry_effects(contract, entries), backend)))
    return format_evidence(concat_frames(frames), MAX_TIMESTAMP if as_of is None else as_of)


def describe_entry_effects(
    contract: EntryMapper, entries: pl.DataFrame, effect_by_role: Mapping[Role, str] = EFFECT_BY_ROLE
) -> pl.DataFrame:
    """Returns record, known_at, the scope and the `effect` of each entry whose role is in `effect_by_role`."""
    return entries.filter(has_role(*effect_by_role)).select(
        col("record", "known_at"),
        *(part.replace("", None) for part in decode_group_key()),
        contract=pl.lit(contract.rules.id),
        window_start=pl.when(contract.rules.is_windowed).then("window"),
        effect=col("role").replace_strict({role.value: effect for role, effect in effect_by_role.items()}),
    )


def join_records(rows: pl.DataFrame, backend: LedgerStateBackend) -> pl.DataFrame:
    """Returns `rows` joined with the stored records whose numbers are in the column `record`."""
    if rows.is_empty():
        return rows
    records = backend.get_records(rows["record"]).drop("known_at", *NAMESPACE_COLUMNS, strict=False)
    return rows.join(records, on="record")


def add_policy_columns(history: History, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns `rows` with the `policy_id` and `policy_version` of `history`. An empty frame is returned unchanged."""
    policy_columns = {
        "policy_id": pl.lit(history.policy_id),
        "policy_version": pl.lit(history.policy_version, pl.Int64),
    }
    return rows.with_columns(**policy_columns) if rows.height else rows


def format_evidence(rows: pl.DataFrame, as_of: int) -> pl.DataFrame:
    """Returns the `rows` known by `as_of`, sorted, with the fixed columns of `Ledger.explain`."""
    integer_columns = ("policy_version", "window_start", *_TIMESTAMP_COLUMNS, "partition", "position", "item", "record")
    location_columns = ("source_ref", "origin", "partition", "position", "item", "reason", "record")
    names = (*_SCOPE_NAME_COLUMNS, *_TEXT_COLUMNS, "effect", *_TIMESTAMP_COLUMNS, *location_columns)
    schema = {name: pl.Int64 if name in integer_columns else pl.String for name in names}
    rows = concat_frames([pl.DataFrame(schema=schema), rows])
    rows = rows.with_columns(get_column_or_null(rows, name, dtype).cast(dtype) for name, dtype in schema.items())
    values = [
        _format_value(rows, name).alias(name.partition(":")[2])
        for name in rows.columns
        if name.startswith(("number:", "decimal:"))
    ]
    values_json = pl.struct(values).struct.json_encode() if values else pl.lit("{}")
    rows = rows.filter(col("known_at") <= as_of).sort("policy_id", "policy_version", "known_at", "record", "contract")
    return rows.with_columns(cast_to_datetime(col("window_start", *_TIMESTAMP_COLUMNS)), values=values_json).select(
        *names[:-1], "values"
    )


def _format_value(rows: pl.DataFrame, name: str) -> pl.Expr:
    """Returns the column `name`. A decimal becomes text without trailing zeros, so that no JSON parser rounds it."""
    value = get_column_or_null(rows, name)
    return value.cast(pl.String).str.replace(r"\.?0*$", "") if name.startswith("decimal:") else value
