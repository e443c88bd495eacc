"""Recomputes all revisions of a contract from its stored entries, as the core does to reload one scope."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from polars import col

from ..columnar.frames import concat_frames, drop_null_columns
from ..core.anchoring import apply_published_states
from ..core.contracts.base import Contract
from ..core.entries import SCOPE_COLUMNS
from ..core.revisions import SCOPE_STATE_SCHEMA, compute_revisions
from ..core.scopes import add_default_state, iter_step_entries, number_scopes, sort_entries
from ..ledger.history import History
from ..ledger.state_backend import LedgerStateBackend
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP


def recompute_revisions(
    contract: Contract[Any], backend: LedgerStateBackend, history: History, migrated_at: int | None = None
) -> Iterator[pl.DataFrame]:
    """Yield the revisions of `contract` in `history`, with each scope in one frame. Pruned scopes are omitted.

    With `migrated_at`, it yields only the revisions after that tick, and continues the stored revision numbers.
    """
    until = MAX_TIMESTAMP if history.sealed else history.clock
    contract.gaps, contract.input_end = backend.list_source_gaps(), backend.find_input_end()
    contract.waivers.add_requests(backend.read_applied_waivers(until))
    if population := backend.get_population(contract.rules.id, until):
        contract.population_version, contract.population = population
    for entries in _iter_entries_by_scope(contract, backend, until):
        pruned_scopes = backend.filter_pruned_scopes(contract.rules.id, entries.select(SCOPE_COLUMNS).unique())
        if pruned_scopes.height:
            entries = entries.join(pruned_scopes, on=SCOPE_COLUMNS, how="anti", maintain_order="left")
        if entries.height:
            entries = sort_entries(contract, entries)
            scopes, scope_numbers = number_scopes(contract, entries, [])
            entries = entries.with_columns(scope_numbers)
            if migrated_at is not None:
                scopes = _restore_migrated_state(contract, backend, scopes, entries, migrated_at)
            after = MIN_TIMESTAMP if migrated_at is None else migrated_at
            yield compute_revisions(contract, add_default_state(contract, scopes), entries, after, until).revisions


def _restore_migrated_state(
    contract: Contract[Any], backend: LedgerStateBackend, scopes: pl.DataFrame, entries: pl.DataFrame, migrated_at: int
) -> pl.DataFrame:
    """Return `scopes` with the state and accumulator columns that each had at the migration tick `migrated_at`.

    They are recomputed from the `entries` known by then, and aligned with the revisions published by then.
    """
    earlier_entries = entries.filter(col("known_at") <= migrated_at)
    if earlier_entries.is_empty():
        return scopes
    earlier_scopes, scope_numbers = number_scopes(contract, earlier_entries, [])
    earlier_scopes = add_default_state(contract, earlier_scopes)
    latest = compute_revisions(
        contract, earlier_scopes, earlier_entries.with_columns(scope_numbers), MIN_TIMESTAMP, migrated_at
    ).latest
    published = backend.get_published_revisions(contract.rules.id, latest[SCOPE_COLUMNS], migrated_at)
    states = apply_published_states(contract, latest, published, migrated_at, migrated_at)
    return scopes.join(
        states[[*SCOPE_COLUMNS, *SCOPE_STATE_SCHEMA, *contract.accumulator_schema.schema]],
        on=SCOPE_COLUMNS,
        how="left",
        maintain_order="left",
    )


def _iter_entries_by_scope(contract: Contract[Any], backend: LedgerStateBackend, until: int) -> Iterator[pl.DataFrame]:
    """Yield the entries of `contract` up to the tick `until`, in frames that never split a scope.

    A scope's entries are buffered until the last step that contains its index key has been read.
    """
    last_steps, buffered = backend.get_last_steps_by_key(contract.rules.id, until), pl.DataFrame()
    for steps in backend.iter_step_batches(contract.rules.id, until):
        buffered = concat_frames([buffered, *map(drop_null_columns, iter_step_entries(contract, backend, steps))])
        if buffered.height:
            unfinished_keys = last_steps.filter(col("step") > steps[-1])["key"]
            is_unfinished = buffered.select(contract.get_index_key().is_in(unfinished_keys.implode())).to_series()
            yield buffered.filter(~is_unfinished)
            buffered = buffered.filter(is_unfinished)
