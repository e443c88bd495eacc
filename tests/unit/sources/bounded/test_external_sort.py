"""The external sorter returns rows in order, in memory and when it spills."""

import random
from contextlib import closing

import polars as pl
import pytest

from coverage_engine.sources.bounded import external_sort
from coverage_engine.timestamps import MAX_TIMESTAMP


def make_frames(generator):
    return [
        pl.DataFrame({"seen_at": [generator.randrange(50) for _ in range(200)], "position": range(200)}).with_columns(
            file_number=file_number
        )
        for file_number in generator.sample(range(5), 5)
    ]


@pytest.mark.parametrize("max_in_memory_bytes", [0, 1 << 30], ids=["spilled", "in memory"])
def test_rows_come_in_order_of_time_file_and_position(tmp_path, monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(external_sort, "_MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    monkeypatch.setattr(external_sort, "_RUN_BYTES", 300)
    frames, taken, max_loaded_count = make_frames(random.Random(1)), [], 0
    with closing(external_sort.ExternalSorter(tmp_path)) as sorter:
        for frame in frames:
            sorter.add_records(frame)
        first_unloaded = 0
        while first_unloaded < MAX_TIMESTAMP:
            loaded, first_unloaded = sorter.peek_records(budget_bytes=1_000)
            max_loaded_count = max(max_loaded_count, loaded.height)
            taken.append(loaded.filter(pl.col("seen_at") < first_unloaded))
            remaining = sorter.drop_records(taken[-1].height)
    assert remaining.is_empty()
    assert pl.concat(taken).equals(pl.concat(frames).sort("seen_at", "file_number", "position"))
    assert max_loaded_count < 250, "far more than the budget was loaded at once"
