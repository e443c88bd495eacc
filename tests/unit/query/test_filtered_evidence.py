"""Queries that read only a part of long steps return what the ledger returned at that time."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from coverage_engine import Ledger, Selection
from tests.helpers.api_client import ApiClient
from tests.helpers.workspace import Workspace, format_time_offset, make_event

DEVICE_COUNT, MINUTE_COUNT = 2_000, 50
CONTRACTS = {
    "cadence": 'kind = "cadence"\nevery = "1m"\nwatermark_delay = "1m"',
    "roster": 'kind = "population"\ndue = "7m"',
}


def create_fleet_workspace(directory, contract):
    """Returns a workspace with `contract`, a roster, and events of which some are lost, early or late."""
    directory.mkdir()
    workspace, rng, size = Workspace(directory), np.random.default_rng(1), DEVICE_COUNT * MINUTE_COUNT
    workspace.write_policy(f'{contract}\nwindow = "5m"\nexpected = "roster.csv"\nallowed_lateness = "3m"')
    workspace.write_file("roster.csv", "subject\n" + "".join(f"d{number}\n" for number in range(DEVICE_COUNT)))
    numbers = pl.select(id=pl.int_range(size)).with_columns(subject=pl.format("d{}", pl.col("id") % DEVICE_COUNT))
    occurred = (
        pl.lit(format_time_offset(0)).str.to_datetime(time_zone="UTC").dt.epoch("s") + pl.col("id") * 60 // DEVICE_COUNT
    )
    delay = pl.Series(rng.choice([0, -200, 400, 900], size, p=[0.7, 0.1, 0.1, 0.1]))
    events = numbers.with_columns(occurredAt=occurred, observedAt=occurred + delay)
    events.filter(rng.random(size) > 0.3).write_ndjson(directory / "events.jsonl")
    return workspace


@pytest.mark.long
@pytest.mark.parametrize("kind", CONTRACTS)
def test_as_of_queries_match_ledger_stopped_at_that_time(tmp_path, kind):
    whole, growing = (create_fleet_workspace(tmp_path / name, CONTRACTS[kind]) for name in ("whole", "growing"))
    whole.run_replay(whole.directory / "events.jsonl")
    for as_of in (format_time_offset(12 * 60 + 7), format_time_offset(42 * 60 + 30)):
        growing.run_replay(growing.directory / "events.jsonl", until=as_of)
        with Ledger(whole.ledger) as later, Ledger(growing.ledger) as earlier:
            past, now = later.open_scopes(Selection(as_of=as_of)), earlier.open_scopes()
            assert now.height
            assert_frame_equal(past, now)
            recent = Selection(window=now["window_start"].min())
            missing_items = earlier.missing(recent)
            assert missing_items.height
            assert_frame_equal(later.missing(Selection(window=recent.window, as_of=as_of)), missing_items)
            assert [cursor["row"] for cursor in later.cursors(Selection(as_of=as_of))] == [
                cursor["row"] for cursor in earlier.cursors()
            ]


def test_missing_items_of_large_batch_are_cached_per_revision(workspace):
    subjects = [f"doc-{number:05}" for number in range(12_000)]
    workspace.write_file(
        "batch.csv", "subject,group,deadline\n" + "".join(f"{name},b,{format_time_offset(10)}\n" for name in subjects)
    )
    workspace.write_policy('kind = "population"\nexpected = "batch.csv"\nallowed_lateness = "1m"')
    workspace.run_replay(
        [make_event(name, name, 1, 20 if number < 100 else 1) for number, name in enumerate(subjects[:-150])]
    )
    api, scope = ApiClient(workspace), "test/v1/c///b/0"
    for revision, missing_items in 2 * [(1, subjects[:100] + subjects[-150:]), (2, subjects[-150:])]:
        assert [row["subject"] for row in api.get_all_items("missing", scope=scope, revision=revision)] == missing_items
