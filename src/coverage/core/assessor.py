"""The stateful operator of one contract on one shard. It caches active scopes, and restores others on demand."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from polars import col

from ..columnar.frames import concat_frames, drop_columns, drop_null_columns
from ..columnar.sorted_runs import Keys
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from .anchoring import apply_published_states
from .assessment_rows import build_assessment_rows, compute_scope_count_deltas, list_superseded_values
from .contracts.base import Contract
from .contracts.interfaces import ContractInput
from .entries import SCOPE_COLUMNS, Role, has_role
from .findings.items import build_finding_items, report_pruned_scopes
from .revisions import RevisionResult, compute_revisions
from .scopes import add_default_state, conform_to_schema, iter_step_entries, number_scopes, read_scope_entries
from .source_gaps import has_gap_starting_in
from .state.backend import StateBackend, WaiverBackend
from .state.cohort_index import CohortIndexDelta
from .state.keyed_state import KeyedState
from .state.scope_cache import ScopeCache
from .step import InputEnd, Shard, Step

_NO_ENTRIES = pl.DataFrame()


@dataclass
class AssessorOutput:
    """The rows and state changes that one step of one contract produces, to be written to the ledger."""

    contract: str
    revisions: pl.DataFrame | None = None
    superseded: pl.DataFrame | None = None
    """The values that the revisions replace."""
    open: pl.DataFrame | None = None
    """The open accumulators that changed, as assessment rows."""
    closed: pl.DataFrame | None = None
    """The rows of the scopes whose stored open accumulator is to be deleted."""
    counts: pl.DataFrame | None = None
    """The deltas to the scope count and the totals of each status and verdict."""
    entries: pl.DataFrame | None = None
    """The derived entries, which cannot be recomputed from the evidence."""
    index_keys: list[str] = field(default_factory=list)
    due: int | None = None
    """The tick of the last pending timer of the entries' scopes."""
    keyed_state: pl.DataFrame | None = None
    cohort_index_delta: CohortIndexDelta | None = None
    finding_items: list[pl.DataFrame] = field(default_factory=list)


class Assessor:
    """Computes the revisions of one contract on one shard from its records, one step at a time."""

    def __init__(
        self, contract: Contract[Any], backend: StateBackend, waivers: WaiverBackend, shard: Shard, clock: int
    ) -> None:
        """Load the committed state at the tick `clock` from `backend`, and cache the scopes with pending timers."""
        self._contract, self._backend, self._shard = contract, backend, shard
        self._id = contract.rules.id
        self._keyed_state = KeyedState(self._id, backend, shard, contract.get_state_shard_key())
        self.scope_cache = ScopeCache(contract, clock)
        self._migrated_at = backend.get_migration_tick()
        contract.gaps, self._waiver_backend = backend.list_source_gaps(), waivers
        contract.input_end = backend.find_input_end()
        contract.waivers.add_requests(waivers.get_applied_requests(clock))
        if population := backend.get_population(self._id, clock):
            contract.population_version, contract.population = population
        steps = backend.list_steps_with_timers(self._id, clock)
        pending = concat_frames(
            entries.select(SCOPE_COLUMNS).unique() for entries in iter_step_entries(contract, backend, steps)
        )
        if pending.height:
            self._restore_scopes(shard.filter_rows(pending.unique(), contract.get_entry_shard_key()), clock)

    @property
    def cached_row_count(self) -> int:
        """The number of rows in the scope cache and in the write buffer of the keyed state."""
        return len(self.scope_cache) + self._keyed_state.buffered_row_count

    def process_step(self, step: Step, records: pl.DataFrame) -> AssessorOutput | None:
        """Return the ledger writes of `step`; None for an idle step, which runs no Polars query.

        `records` are those that this contract counts on this shard, in order.
        """
        contract = self._contract
        self.scope_cache.evict_idle_scopes(step)
        self._keyed_state.evict_committed_writes(step)
        contract.gaps += step.gaps
        previous_population = self._apply_amendment(step)
        timers = self.scope_cache.list_fired_timers(step)
        triggered_scopes = [*timers, *self._list_waived_scopes(step), *self._list_scopes_if_gap_starts(step)]
        triggered_scopes += self._apply_input_end(step)
        migration_entries = self._derive_migration_entries(step, timers)
        has_input = records.height or migration_entries.height or previous_population is not None
        must_derive = has_input or contract.has_due_timers(step, self._keyed_state)
        if not must_derive and not triggered_scopes:
            return None
        output = AssessorOutput(self._id)
        entries = conform_to_schema(contract, contract.map_records(records) if records.height else pl.DataFrame())
        if must_derive:
            read_subject_entries = partial(self._read_subject_entries, step.after)
            contract_input = ContractInput(step, records, entries, previous_population, read_subject_entries)
            entries = self._add_derived_entries(contract_input, migration_entries, output)
        if entries.height or triggered_scopes:
            self._assess_entries(step, entries, triggered_scopes, output)
        output.finding_items = [
            items.with_columns(contract=pl.lit(self._id)) for items in output.finding_items if items.height
        ]
        return output

    def _add_derived_entries(
        self, contract_input: ContractInput, migration_entries: pl.DataFrame, output: AssessorOutput
    ) -> pl.DataFrame:
        """Return the entries of `contract_input`, `migration_entries` and the entries derived from keyed state.

        Also set the entries to store, the finding items and the changes of the keyed state on `output`.
        """
        contract, step, mapped = self._contract, contract_input.step, contract_input.entries
        result = contract.derive_stateful_entries(contract_input, self._shard, self._keyed_state)
        output.finding_items = result.finding_items
        output.keyed_state = self._keyed_state.get_changes(step)
        output.cohort_index_delta = self._keyed_state.cohort_index.get_delta(step)
        derived = concat_frames([migration_entries, result.frame]) if migration_entries.height else result.frame
        derived = conform_to_schema(contract, derived)
        # A retraction entry comes from a copy of its record, which is not in the evidence.
        stored = concat_frames([mapped.filter(has_role(Role.RETRACTION, Role.DECLARATION_RETRACTION)), derived])
        output.entries = drop_null_columns(stored) if stored.height else None
        return conform_to_schema(contract, concat_frames([drop_null_columns(mapped), drop_null_columns(derived)]))

    def _derive_migration_entries(self, step: Step, timers: list[pl.DataFrame]) -> pl.DataFrame:
        """Return the entries that an earlier rules version omitted for the unstable scopes among `timers`."""
        if step.after != self._migrated_at or not timers:
            return _NO_ENTRIES
        return self._contract.derive_after_migration(
            step, concat_frames(timers).filter(wake=step.first_tick)[SCOPE_COLUMNS]
        )

    def _apply_amendment(self, step: Step) -> pl.DataFrame | None:
        """Apply the step's new population file, and return the previous population; None if the step has none."""
        contract, amended = self._contract, step.amendments.get(self._id)
        if amended is None:
            return None
        previous = amended.clear() if contract.population is None else contract.population
        contract.population_version, contract.population = step.first_tick, amended
        self.scope_cache.rebuild_keys()
        return previous

    def _list_scopes_if_gap_starts(self, step: Step) -> list[pl.DataFrame]:
        """Return all cached scopes, which include every unstable one, if a source gap begins in `step`."""
        if not has_gap_starting_in(self._contract.gaps, step.after, step.until):
            return []
        scopes = self.scope_cache.list_scopes()
        return [] if scopes is None else [scopes]

    def _apply_input_end(self, step: Step) -> list[pl.DataFrame]:
        """Set the contract's `input_end` from `step`, and return this shard's stored scopes that it may change.

        Those are the scopes from the first truncated window on. The list is empty if `step` has no `input_end`.
        """
        if step.input_end is None:
            return []
        contract = self._contract
        contract.input_end = InputEnd(step.input_end, step.first_tick)
        if (first_window := contract.get_first_window_after_input_end()) is None:
            return []
        scopes = self._shard.filter_rows(
            self._backend.list_scopes_from_window(self._id, first_window), contract.get_entry_shard_key()
        )
        return [scopes] if scopes.height else []

    def _list_waived_scopes(self, step: Step) -> list[pl.DataFrame]:
        """Apply the waiver requests of `step`, and return the scopes whose result they may change."""
        if step.waivers is None:
            return []
        contract = self._contract
        contract.waivers.add_requests(step.waivers.with_columns(known_at=pl.lit(step.first_tick, pl.Int64)))
        changed_waivers = contract.waivers.list_changes_at(step.first_tick)
        if changed_waivers.is_empty():
            return []
        groups = None if changed_waivers["only_group"].has_nulls() else changed_waivers["only_group"].to_list()
        range_start, range_end = changed_waivers.select(col("low").min(), col("high").max()).row(0)
        stored = self._shard.filter_rows(
            self._waiver_backend.list_incomplete_scopes(self._id, range_start, range_end, groups),
            contract.get_entry_shard_key(),
        )
        candidates = concat_frames([stored, self.scope_cache.list_scopes()])
        scopes = contract.waivers.join_scopes(candidates, changed_waivers)[SCOPE_COLUMNS].unique()
        return [scopes] if scopes.height else []

    def _assess_entries(
        self, step: Step, entries: pl.DataFrame, triggered_scopes: list[pl.DataFrame], output: AssessorOutput
    ) -> None:
        """Revise the scopes of `entries` and `triggered_scopes`, restoring them if necessary, and fill `output`."""
        affected, scope_numbers = number_scopes(self._contract, entries, triggered_scopes)
        affected = self._mark_reconfigured_scopes(step, affected)
        scopes = self.scope_cache.join_states(affected)
        uncached = scopes.filter(col("cache_id").is_null() & self._contract.may_have_stored_entries(step.after))
        if uncached.height and (pruned := self._backend.filter_pruned_scopes(self._id, uncached)).height:
            output.finding_items.append(report_pruned_scopes(entries.join(pruned, on=SCOPE_COLUMNS, how="semi")))
            entries, *triggered_scopes = (
                rows.join(pruned, on=SCOPE_COLUMNS, how="anti", maintain_order="left")
                for rows in (entries, *triggered_scopes)
            )
            if entries.height or any(rows.height for rows in triggered_scopes):
                self._assess_entries(step, entries, triggered_scopes, output)
            return
        if uncached.height and self._restore_scopes(uncached.select(SCOPE_COLUMNS), step.after):
            scopes = self.scope_cache.join_states(affected)
        timer_keys = [
            timers["entry_key"].drop_nulls().to_numpy() for timers in triggered_scopes if "entry_key" in timers
        ]
        result = self._revise_scopes(scopes, entries, scope_numbers, step.after, step.until, *timer_keys)
        self._add_assessment_rows(scopes, result, output)
        # The current rules may have moved the timers of any scope that was pending at a migration.
        follows_migration = step.after == self._migrated_at
        if entries.height or follows_migration:
            indexed = scopes[SCOPE_COLUMNS].filter((scopes["first_entry_at"] < MAX_TIMESTAMP) | follows_migration)
            output.index_keys = indexed.select(self._contract.get_index_key().unique()).to_series().to_list()
            output.due = result.latest.select(pl.max_horizontal("wake", "stable_tick").max()).item()
            # These items only give a collision its scopes. `aggregate_findings` adds the message.
            collisions = entries.filter(
                has_role(Role.COLLISION, Role.DECLARATION_COLLISION),
                ~(col("arrived_at") < col("known_at")).fill_null(False),
            )
            output.finding_items.append(build_finding_items(collisions, "collision", ""))
        output.finding_items += result.finding_items

    def _mark_reconfigured_scopes(self, step: Step, scopes: pl.DataFrame) -> pl.DataFrame:
        """Return `scopes` with `is_reconfigured` set to true for those that get a new scope version in `step`.

        The cause is a waiver that is granted or revoked, or the end of input truncating the scope's window.
        """
        contract = self._contract
        if step.waivers is not None and (changed_waivers := contract.waivers.list_changes_at(step.first_tick)).height:
            waived = contract.waivers.join_scopes(scopes["scope", "series"], changed_waivers)["scope"]
            scopes = scopes.with_columns(col("is_reconfigured") | col("scope").is_in(waived.implode()))
        if step.input_end is not None and (first_window := contract.get_first_window_after_input_end()) is not None:
            scopes = scopes.with_columns(col("is_reconfigured") | (col("window") >= first_window))
        return scopes

    def _add_assessment_rows(self, scopes: pl.DataFrame, result: RevisionResult, output: AssessorOutput) -> None:
        """Set the revision, superseded, open and closed rows and the count deltas of `output` from `result`.

        `scopes` has each scope's state before the step.
        """
        contract, revisions = self._contract, result.revisions
        if revisions.height:
            output.revisions = build_assessment_rows(contract, revisions)
            output.superseded = list_superseded_values(self._id, scopes, revisions)
            was_open = scopes["revision"].eq_missing(0).gather(revisions["scope"])
            output.closed = output.revisions.filter(was_open & (revisions["revision"] == 1))
        if (dropped := result.latest.filter("is_dropped")).height:
            output.closed = concat_frames([output.closed, build_assessment_rows(contract, dropped)])
        output.counts = compute_scope_count_deltas(self._id, scopes, result.latest)
        if (still_open := result.latest.filter(col("revision") == 0, ~col("is_dropped"))).height:
            output.open = build_assessment_rows(contract, still_open.with_columns(status=pl.lit("open")))

    def _revise_scopes(
        self,
        scopes: pl.DataFrame,
        entries: pl.DataFrame,
        scope_numbers: pl.Series,
        after: int,
        until: int,
        *timer_keys: Keys,
    ) -> RevisionResult:
        """Return the revisions of `scopes` in the ticks (`after`, `until`], and update the cache.

        `scope_numbers` has the scope of each of the new `entries`. `timer_keys` are the entry keys whose timers fire.
        """
        contract, cache = self._contract, self.scope_cache
        was_cached = scopes["cache_id"].is_not_null().gather(scope_numbers).to_numpy()
        scopes = cache.assign_cache_ids(scopes)
        keys = cache.compute_entry_keys(entries, scopes["cache_id"].gather(scope_numbers))
        cached_entries = cache.get_entries(scopes, np.concatenate([keys[was_cached], *timer_keys]))
        new_entries = drop_null_columns(drop_columns(entries, *SCOPE_COLUMNS)).with_columns(scope_numbers)
        all_entries = conform_to_schema(contract, concat_frames([cached_entries, new_entries]).rechunk())
        result = compute_revisions(contract, add_default_state(contract, scopes), all_entries, after, until)
        if after == MIN_TIMESTAMP and self._migrated_at is not None:
            published = self._backend.get_published_revisions(self._id, scopes, until)
            result = replace(
                result, latest=apply_published_states(contract, result.latest, published, self._migrated_at, until)
            )
        cache.put_scopes(keys, entries, scopes, result.latest, until)
        cache.set_key_timers(result.key_timers, scopes)
        return result

    def _read_subject_entries(self, clock: int, subjects: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the entries of `subjects` up to the tick `clock`, and the rows of `subjects` whose scope is pruned.

        Scopes that are not cached are first restored from the backend. This implements `SubjectEntryReader`.
        """
        contract, cache = self._contract, self.scope_cache
        requested = subjects[SCOPE_COLUMNS].unique().with_row_index("scope").with_columns(is_reconfigured=False)
        uncached = cache.join_states(requested).filter(
            col("cache_id").is_null() & contract.may_have_stored_entries(clock)
        )
        pruned = self._backend.filter_pruned_scopes(self._id, uncached) if uncached.height else uncached[SCOPE_COLUMNS]
        if uncached.height > pruned.height:
            self._restore_scopes(uncached[SCOPE_COLUMNS], clock)
        scopes = cache.join_states(requested).drop_nulls("cache_id")
        cached_subjects = subjects.join(scopes["scope", "cache_id", *SCOPE_COLUMNS], on=SCOPE_COLUMNS)
        cached_entries = cache.get_entries(
            scopes, cache.compute_entry_keys(conform_to_schema(contract, cached_subjects), cached_subjects["cache_id"])
        )
        pruned_subjects = subjects.join(pruned, on=SCOPE_COLUMNS, how="semi")
        if cached_entries is None:
            return pl.DataFrame(), pruned_subjects
        entries = (
            conform_to_schema(contract, cached_entries)
            .drop(SCOPE_COLUMNS)
            .join(cached_subjects, on=["scope", "subject"], maintain_order="left")
        )
        return entries.drop("scope", "cache_id"), pruned_subjects

    def _restore_scopes(self, requested_scopes: pl.DataFrame, clock: int) -> bool:
        """Cache `requested_scopes` by reprocessing their stored entries up to `clock`. Return whether they had any."""
        entries = read_scope_entries(self._contract, self._backend, requested_scopes)
        if entries.is_empty():
            return False
        scopes, scope_numbers = number_scopes(self._contract, entries, [])
        latest = self._revise_scopes(
            self.scope_cache.join_states(scopes), entries, scope_numbers, MIN_TIMESTAMP, clock
        ).latest
        age = latest.select((clock - col("stable_due")).quantile(0.99).fill_null(0)).item()
        self.scope_cache.extend_retention(scopes.height, int(age))
        return True
