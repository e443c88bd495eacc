"""The cohort index: compared with a dict, and through replays that fill several levels of its trie."""

import random
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from coverage_engine.core.state.cohort_index import (
    COHORT_SCHEMA,
    CohortIndexDelta,
    build_index_keys,
    lookup_cohort_numbers,
    sort_index_entries,
)
from coverage_engine.ledger import cohort_index
from coverage_engine.ledger.cohort_index import CohortIndexStore
from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.helpers.workspace import format_time_offset, make_event

ORDERS = """kind = "lifecycle"\nstarts = "Ordered"\noutcomes = { settled = "Paid" }
    window = "1m"\nwithin = "1m"\nallowed_lateness = "30s"\n"""
HISTORY = 7


@pytest.fixture
def database(workspace_per_database, monkeypatch):
    monkeypatch.setattr(cohort_index, "_MIN_NODE_CAPACITY_ENTRIES", 2)
    monkeypatch.setattr(cohort_index, "_ROWS_PER_QUERY", 5)
    workspace_per_database.write_policy(ORDERS).run_replay([make_event("first", "first", 1, type="Ordered")])
    with closing(connect_to_ledger(workspace_per_database.ledger)) as database:
        yield database


def build_subject_keys(subjects):
    return build_index_keys(pl.Series(list(subjects), dtype=pl.String))


def commit_subjects(database, *shards):
    """Commit one step. Each of `shards` is a dict from subject to window."""
    deltas = []
    for windows in shards:
        entries = build_subject_keys(windows)
        entries[:, 1] |= np.arange(len(entries), dtype=np.uint64)
        cohorts = pl.DataFrame({"series": [""] * len(entries), "window": list(windows.values())}, COHORT_SCHEMA)
        deltas.append(CohortIndexDelta(sort_index_entries(entries), cohorts))
    with database.open_transaction():
        for write in CohortIndexStore(database, HISTORY, "c").build_writes(deltas):
            database.insert_rows(write.table, write.rows.with_columns(history=HISTORY), write.upsert_key)


def lookup_windows(store, subjects):
    """Return the window of each of `subjects` that `store` contains."""
    subjects = sorted(subjects, key=lambda subject: build_subject_keys([subject])[0, 0])
    rows, cohorts = store.lookup_cohorts(build_subject_keys(subjects))
    return {subject: cohorts["window"][int(row)] for subject, row in zip(subjects, rows, strict=True) if row >= 0}


@pytest.mark.long
def test_lookup_matches_dict_with_last_write_wins(database):
    rng, subjects, model = random.Random(1), [f"order-{number}" for number in range(900)], {}
    for step, size in enumerate([1, 3, 400, 1, 1, 30, 7, 500, 2, 60]):
        shards = [
            {subject: rng.choice([None, step]) for subject in rng.sample(subjects[n::2], size // 2 + 1)} for n in (0, 1)
        ]
        commit_subjects(database, *shards)
        model |= shards[0] | shards[1]
        assert lookup_windows(CohortIndexStore(database, HISTORY, "c"), subjects) == model
    assert database.fetch_all("SELECT max(node) FROM cohort_members")[0][0] >= 8**3
    assert lookup_windows(CohortIndexStore(database, HISTORY, "other"), subjects) == {}
    assert lookup_windows(CohortIndexStore(database, HISTORY + 1, "c"), subjects) == {}


def test_lookup_finds_all_subjects_during_concurrent_commits(database):
    known, others = {f"order-{number}": number for number in range(40)}, iter(range(10**6))
    commit_subjects(database, dict.fromkeys(known))
    commit_subjects(database, known)

    class ConcurrentlyWrittenStore(CohortIndexStore):
        def _read_nodes(self, nodes):
            commit_subjects(database, {f"other-{next(others)}": -1 for _ in range(40)})
            return super()._read_nodes(nodes)

    assert lookup_windows(ConcurrentlyWrittenStore(database, HISTORY, "c"), known) == known
    assert next(others) > 0, "no commit was interleaved with the lookup"


def test_lookup_distinguishes_hashes_with_equal_first_word():
    a, b, c = (hash_suffix << 40 for hash_suffix in (1, 2, 3))
    entries = np.array([[5, b | 1], [5, a | 2], [5, b | 3], [9, c | 4]], np.uint64)
    requested = np.array([[1, b], [5, a], [5, b], [5, c], [9, a], [9, c], [11, c]], np.uint64)
    assert lookup_cohort_numbers(entries, requested).tolist() == [-1, 2, 3, -1, -1, 4, -1]


def test_index_key_is_xxh3_128():
    """The reference implementation gives 99aa06d3014798d86001c324468d497f for no bytes."""
    assert build_subject_keys([""]).tolist() == [[0x99AA06D3014798D8, 0x6001C3 << 40]]


@pytest.mark.long
def test_lifecycle_finds_cohorts_of_thousands_of_subjects_in_later_replays(workspace_per_database):
    workspace, numbers = workspace_per_database.write_policy(ORDERS + 'redispatch_grace = "1d"'), range(6_000)

    def make_order_event(type_, number, time):
        return make_event(f"{type_}-{number}-{time}", f"order-{number}", time, type=type_)

    workspace.run_replay(
        [make_order_event("Paid" if n % 3 else "Ordered", n, 1 + n // 200) for n in numbers], step_bytes=100_000
    )
    workspace.run_replay(
        workspace.write_file("late.jsonl", [make_order_event("Ordered", n, 3_601 + n // 200) for n in numbers]),
        step_bytes=100_000,
    )
    workspace.run_replay(
        workspace.write_file("paid.jsonl", [make_order_event("Paid", n, 7_201) for n in numbers[::6]]), final=True
    )
    assert sorted(
        workspace.get_assessment_fields("window_start", "expected", "observed", "redispatches", current=True)
    ) == [
        (format_time_offset(0), 2_000, 1_000, 2_000),
        (format_time_offset(3_600), 4_000, 4_000, 0),
    ]
    with closing(connect_to_ledger(workspace.ledger)) as database:
        assert database.fetch_all("SELECT count(*) FROM memories") == [(0,)]
    assert workspace.run_cli("verify").returncode == 0
