"""The scope cache alone: states, entries, timers and eviction."""

import numpy as np
import polars as pl
import pytest
from polars import col

from coverage_engine import load_policy
from coverage_engine.core.contracts import build_contracts
from coverage_engine.core.entries import Role
from coverage_engine.core.scopes import add_default_state, conform_to_schema, number_scopes
from coverage_engine.core.state.scope_cache import ScopeCache
from coverage_engine.core.step import Step
from coverage_engine.timestamps import SECOND

# The aggregation key is the subject, a declaration is a control entry, and the eviction interval is 60 seconds.
BATCHES = 'kind = "population"\ndeclared_by = "Declared"\nallowed_lateness = "1m"\n'
NO_KEYS = np.empty(0, np.uint64)


@pytest.fixture
def contract(workspace):
    return build_contracts(load_policy(workspace.write_policy(BATCHES).policy))["c"]


@pytest.fixture
def cache(contract):
    return ScopeCache(contract, clock=0)


def make_step(after, until, committed=None):
    """Return the step of the seconds (`after`, `until`]. By default, all earlier steps are committed."""
    committed = after if committed is None else committed
    return Step(after * SECOND, until * SECOND, start=0, opened=0, opens=0, committed=committed * SECOND)


def make_entries(contract, group, subjects):
    """Return an event entry of `group` for each of `subjects`, and a declaration for each None among them."""
    roles = [Role.DECLARATION.value if subject is None else Role.EVENT.value for subject in subjects]
    entries = pl.DataFrame({"subject": subjects, "role": roles}).with_columns(
        series=pl.lit(group), window=0, known_at=0
    )
    return conform_to_schema(contract, entries)


def put_scope(cache, contract, group, subjects=("x",), clock=1, timer=None, revision=0):
    """Add entries to the scope of `group` and replace its state, as an assessor does. Times are in seconds."""
    entries = make_entries(contract, group, subjects)
    scopes, scope_numbers = number_scopes(contract, entries, [])
    scopes = cache.assign_cache_ids(cache.join_states(scopes))
    keys = cache.compute_entry_keys(entries, scopes["cache_id"].gather(scope_numbers))
    latest = add_default_state(contract, scopes.drop("cache_id")).with_columns(
        revision=pl.lit(revision, pl.Int64), wake=pl.lit(None if timer is None else timer * SECOND, pl.Int64)
    )
    cache.put_scopes(keys, entries, scopes, latest, clock * SECOND)


def get_states(cache, *groups):
    scopes = pl.DataFrame({"series": groups, "window": [0] * len(groups)}).with_row_index("scope")
    return cache.join_states(scopes)


def list_cached_groups(cache):
    scopes = cache.list_scopes()
    return [] if scopes is None else sorted(scopes["series"])


def list_fired_groups(cache, after, until):
    return [group for timers in cache.list_fired_timers(make_step(after, until)) for group in timers["series"]]


def list_entry_subjects(cache, group, entry_keys=NO_KEYS, is_reconfigured=False):
    scopes = get_states(cache, group).with_columns(is_reconfigured=is_reconfigured)
    entries = cache.get_entries(scopes, entry_keys)
    return [] if entries is None else entries["subject"].to_list()


def compute_subject_keys(cache, contract, group, subject):
    return cache.compute_entry_keys(make_entries(contract, group, [subject]), get_states(cache, group)["cache_id"])


def test_empty_cache_has_no_scopes_entries_or_timers(cache):
    assert len(cache) == 0
    assert cache.list_scopes() is None
    assert list_entry_subjects(cache, "a", is_reconfigured=True) == []
    assert list_fired_groups(cache, 0, 1_000) == []


def test_join_states_returns_latest_state_and_null_for_uncached_scope(cache, contract):
    put_scope(cache, contract, "a", revision=1)
    put_scope(cache, contract, "b", revision=7)
    put_scope(cache, contract, "a", revision=2)
    assert get_states(cache, "b", "uncached", "a")["revision"].to_list() == [7, None, 2]


def test_assign_cache_ids_keeps_existing_ids_and_gives_new_scopes_distinct_ones(cache, contract):
    put_scope(cache, contract, "a")
    existing_id = get_states(cache, "a")["cache_id"].item()
    cache_ids = cache.assign_cache_ids(get_states(cache, "b", "a", "c"))["cache_id"]
    assert cache_ids[1] == existing_id
    assert cache_ids.drop_nulls().n_unique() == 3


def test_get_entries_returns_control_entries_and_requested_aggregation_keys(cache, contract):
    put_scope(cache, contract, "a", [None, "x", "y", "x"])
    put_scope(cache, contract, "b", [None, "x"])
    assert list_entry_subjects(cache, "a") == [None]
    assert list_entry_subjects(cache, "a", compute_subject_keys(cache, contract, "a", "x")) == [None, "x", "x"]


def test_get_entries_returns_all_entries_of_reconfigured_scope_in_insertion_order(cache, contract):
    put_scope(cache, contract, "a", ["z", None])
    put_scope(cache, contract, "b", ["other"])
    put_scope(cache, contract, "a", ["y", "x"])
    assert list_entry_subjects(cache, "a", is_reconfigured=True) == ["z", None, "y", "x"]


def test_rebuild_keys_applies_changed_aggregation_key(cache, contract, monkeypatch):
    put_scope(cache, contract, "a", ["x1", "y1", "x2"])
    monkeypatch.setattr(contract, "get_aggregation_key", lambda _: col("subject").str.head(1))
    cache.rebuild_keys()
    assert list_entry_subjects(cache, "a", compute_subject_keys(cache, contract, "a", "x9")) == ["x1", "x2"]


@pytest.mark.parametrize(("after", "until", "expected"), [(1, 29, []), (1, 30, ["a"]), (29, 40, ["a"]), (30, 40, [])])
def test_timer_fires_in_step_that_contains_its_tick(cache, contract, after, until, expected):
    put_scope(cache, contract, "a", timer=30)
    assert list_fired_groups(cache, after, until) == expected


def test_unchanged_timer_is_not_set_twice(cache, contract):
    put_scope(cache, contract, "a", timer=30)
    put_scope(cache, contract, "a", clock=2, timer=30)
    assert list_fired_groups(cache, 2, 30) == ["a"]


def test_key_timer_has_entry_key_of_its_subject(cache, contract):
    put_scope(cache, contract, "a", ["x", "y"])
    finding_items = pl.DataFrame({"series": ["a"], "window": [0], "known_at": [30 * SECOND], "subject": ["y"]})
    cache.set_key_timers(finding_items, get_states(cache, "a"))
    (timers,) = cache.list_fired_timers(make_step(29, 30))
    assert list_entry_subjects(cache, "a", timers["entry_key"].to_numpy()) == ["y"]


def test_eviction_keeps_scopes_with_timer_or_uncommitted_update(cache, contract):
    put_scope(cache, contract, "idle", clock=50)
    put_scope(cache, contract, "pending", clock=1, timer=500)
    put_scope(cache, contract, "uncommitted", clock=51)
    cache.evict_idle_scopes(make_step(100, 101, committed=50))
    assert list_cached_groups(cache) == ["pending", "uncommitted"]
    assert list_entry_subjects(cache, "pending", is_reconfigured=True) == ["x"]
    assert list_fired_groups(cache, 100, 500) == ["pending"]


def test_eviction_waits_for_interval_and_then_frees_all_rows(cache, contract):
    put_scope(cache, contract, "a", timer=2)
    put_scope(cache, contract, "a", clock=2)
    cache.evict_idle_scopes(make_step(60, 61))
    assert list_cached_groups(cache) == ["a"]
    cache.evict_idle_scopes(make_step(61, 62))
    assert len(cache) == 0


def test_growth_triggers_eviction_before_interval(cache, contract):
    put_scope(cache, contract, "a", ["x"] * 10_001)
    cache.evict_idle_scopes(make_step(1, 2))
    assert len(cache) == 0


def test_recached_scope_does_not_see_entries_from_before_its_eviction(cache, contract):
    put_scope(cache, contract, "a", ["evicted"])
    put_scope(cache, contract, "pending", ["x", "y", "z"], timer=500)  # too many live rows for a compaction
    cache.evict_idle_scopes(make_step(100, 101))
    put_scope(cache, contract, "a", ["restored"], clock=101)
    assert list_entry_subjects(cache, "a", is_reconfigured=True) == ["restored"]


@pytest.mark.parametrize(("restored_count", "expected"), [(1, []), (2, ["recent"])])
def test_retention_is_extended_only_if_over_five_percent_were_restored(cache, contract, restored_count, expected):
    for _ in range(19):
        put_scope(cache, contract, "old", clock=1)
    put_scope(cache, contract, "recent", clock=150)
    cache.extend_retention(restored_count, age=100 * SECOND)
    cache.evict_idle_scopes(make_step(200, 201))
    assert list_cached_groups(cache) == expected
