"""Encoded chunks decode to the same rows in the same order, whatever their sizes and columns."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from coverage_engine.columnar.frames import concat_frames
from coverage_engine.ledger.frame_codec import decode_frames, decode_time_range, encode_frame, scan_columns
from coverage_engine.timestamps import MIN_TIMESTAMP


def build_records(first, count, **extra_columns):
    rows = pl.select(record=pl.int_range(first, first + count))
    return rows.with_columns(
        origin=pl.lit(f"file-{first}", pl.Categorical), observed_at=pl.col("record") * 7, occurred_at=5, **extra_columns
    ).cast({"occurred_at": pl.Int64})


FRAMES = [
    build_records(0, 2),
    build_records(2, 1, subject=pl.lit("a")),
    build_records(3, 1_000),
    build_records(1_003, 3, deadline=pl.when(pl.col("record") != 1_004).then(pl.col("record") + 9)),
    build_records(1_006, 500, subject=pl.lit("b")),
    build_records(1_506, 1_000, deadline=pl.when(pl.col("record") % 2 == 0).then(-pl.col("record"))),
    build_records(2_506, 2, subject=pl.lit("c")),
]


def test_decode_frames_keeps_order_across_formats_and_schemas():
    assert_frame_equal(decode_frames(*map(encode_frame, FRAMES)), concat_frames(FRAMES), check_column_order=False)


def test_scan_columns_reads_arrow_and_parquet_chunks():
    subjects = scan_columns([encode_frame(frame) for frame in FRAMES], {"subject": pl.String()}).collect()["subject"]
    assert dict(subjects.value_counts().iter_rows()) == {"a": 1, "b": 500, "c": 2, None: 2_005}


@pytest.mark.parametrize("frame", FRAMES[1:3], ids=["small", "large"])
def test_truncated_chunk_raises_polars_error(frame):
    with pytest.raises(pl.exceptions.PolarsError):
        decode_frames(encode_frame(frame)[:-20])


@pytest.mark.parametrize("has_null_event_times", [False, True])
def test_decode_time_range_matches_filtering_all_records(has_null_event_times):
    random, size = np.random.default_rng(1), 100_000
    observed = np.cumsum(random.integers(0, 9, size))
    records = pl.DataFrame({"observed_at": observed, "occurred_at": observed - random.integers(0, 5_000, size)})
    records = records.with_columns(record=pl.int_range(7, size + 7), known_at=pl.col("observed_at") // 100 * 100)
    records = records.with_columns(subject=pl.col("record").cast(pl.String), position=pl.col("record") % 1_000)
    if has_null_event_times:
        records = records.with_columns(pl.when(pl.col("record") % 9 > 0).then("occurred_at"))
    chunk, last_timestamp = encode_frame(records), int(observed[-1])
    for since, until in [
        (0, last_timestamp),
        (0, -1),
        (last_timestamp + 1, last_timestamp),
        *np.sort(random.integers(0, last_timestamp, (20, 2))).tolist(),
    ]:
        is_in_range, decoded = pl.col("occurred_at") >= since, decode_time_range(chunk, since, until)[records.columns]
        assert decoded.filter(is_in_range).equals(records.filter(is_in_range, pl.col("known_at") <= until))
        assert decoded.equals(records.filter(pl.col("record").is_in(decoded["record"].implode())))
    assert decode_time_range(chunk, last_timestamp - 10, last_timestamp).height < size / 2
    assert decode_time_range(chunk, MIN_TIMESTAMP, last_timestamp, ["position"])["position"].equals(records["position"])
