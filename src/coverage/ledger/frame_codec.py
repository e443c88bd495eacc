"""Encodes frames as chunks for the ledger, in formats that any tool can read.

A large frame becomes Parquet. A small one becomes a zstd-compressed Arrow stream: a live history has one for each
second, and as Parquet each would take five times the bytes and seven times as long to decode.
"""

import io
import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection
from functools import partial

import polars as pl
from backports import zstd
from polars import col

from ..columnar.frames import concat_frames, drop_columns, get_column_or_null
from ..columnar.scans import compute_running_sum
from ..timestamps import MIN_TIMESTAMP

_MAX_ARROW_STREAM_ROWS = 250
_ROWS_PER_ROW_GROUP = 32_768  # the smallest unit in which a Parquet chunk is read
_ROW_GROUP_INDEX_KEY = "row groups"  # in the Parquet metadata
# These mostly increase slightly from row to row, so their deltas compress far better than their values.
_DELTA_ENCODED_COLUMNS = ("record", "position", "known_at", "observed_at")
# The names of the encoded columns are part of the stored format.
_DELTA_COLUMN_FORMAT = "{} - previous"
_LAG_COLUMN = "observed_at - occurred_at"
_DEADLINE_OFFSET_COLUMN = "deadline - occurred_at"
_IS_FIRST_ROW_COLUMN = "has no previous"
_CATEGORICAL_PREFIX = "category "  # marks a categorical column that a stream holds as strings, with no dictionary
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def encode_frame(frame: pl.DataFrame) -> bytes:
    """Serializes the non-empty `frame` to a chunk: delta-encoded, compressed bytes that `decode_frames` reads.

    The format is an Arrow stream for up to `_MAX_ARROW_STREAM_ROWS` rows, and Parquet for more.
    """
    delta_columns = [name for name in _DELTA_ENCODED_COLUMNS if _is_fully_populated(frame, name)]
    encoded = _encode_deltas(frame, delta_columns)
    buffer = io.BytesIO()
    if frame.height <= _MAX_ARROW_STREAM_ROWS:
        columns = [
            column.cast(pl.String).alias(_CATEGORICAL_PREFIX + column.name)
            if column.dtype == pl.Categorical
            else column
            for column in encoded
        ]
        pl.DataFrame(columns).write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
        return zstd.compress(buffer.getvalue(), 1)
    encoded.write_parquet(
        buffer,
        metadata=_build_row_group_index(frame, delta_columns),
        compression="zstd",
        compression_level=1,
        statistics=False,
        row_group_size=_ROWS_PER_ROW_GROUP,
    )
    return buffer.getvalue()


def decode_frames(*chunks: bytes) -> pl.DataFrame:
    """Returns the concatenated rows of `chunks`, in order. Chunks with the same schema are decoded in one call."""
    payloads_by_schema = defaultdict[bytes, dict[int, bytes]](dict)
    for index, chunk in enumerate(chunks):
        schema_bytes, payload = _split_chunk(chunk)
        payloads_by_schema[schema_bytes][index] = payload
    frame = concat_frames(
        _decode_deltas(_read_payloads(schema_bytes, list(payloads.values())))
        for schema_bytes, payloads in payloads_by_schema.items()
    )
    decode_order = [index for payloads in payloads_by_schema.values() for index in payloads]
    if decode_order != sorted(decode_order):
        chunk_index = pl.lit(pl.Series(decode_order)).gather(col(_IS_FIRST_ROW_COLUMN).cum_sum() - 1)
        frame = frame.sort(chunk_index, maintain_order=True)
    return drop_columns(frame, _IS_FIRST_ROW_COLUMN)


def decode_time_range(chunk: bytes, since: int, until: int, columns: Collection[str] | None = None) -> pl.DataFrame:
    """Decodes the evidence `chunk`, and returns its records whose `known_at` is at or before `until`.

    `since` and `columns` only reduce the amount read; they are not exact filters. Leading row groups in which every
    `occurred_at` is before `since` may be skipped, and columns other than `columns` may be omitted.
    """
    index_json = pl.read_parquet_metadata(chunk).get(_ROW_GROUP_INDEX_KEY) if _is_parquet(chunk) else None
    if index_json is None:
        return decode_frames(chunk).filter(col("known_at") <= until)
    index = json.loads(index_json)
    max_event_times, last_values = index["newest"], index["last"]
    matching_groups = (group for group, event_time in enumerate(max_event_times) if event_time >= since)
    first_group = next(matching_groups, len(max_event_times) - 1)
    last_group = max(first_group, bisect_right(last_values["known_at"], until))
    row_count = (last_group + 1 - first_group) * _ROWS_PER_ROW_GROUP
    scan = pl.scan_parquet(chunk).slice(first_group * _ROWS_PER_ROW_GROUP, row_count)
    if columns is not None:
        names = (*columns, "known_at", _IS_FIRST_ROW_COLUMN)
        stored_names = [stored for name in names for stored in (name, _DELTA_COLUMN_FORMAT.format(name))]
        scan = scan.select(pl.selectors.by_name(stored_names, require_all=False))
    previous_row = {name: values[first_group - 1] for name, values in last_values.items()} if first_group else {}
    rows = drop_columns(_decode_deltas(scan.collect().rechunk(), previous_row), _IS_FIRST_ROW_COLUMN)
    return rows.filter(col("known_at") <= until)


def scan_columns(chunks: list[bytes], columns: dict[str, pl.DataType]) -> pl.LazyFrame:
    """Returns a lazy scan of `columns` in `chunks`, in any row order. The columns must not be delta-encoded."""
    stream_chunks = [chunk for chunk in chunks if not _is_parquet(chunk)]
    stream_rows = concat_frames([pl.DataFrame(schema=columns), decode_frames(*stream_chunks)])
    scans = [stream_rows.lazy().select(get_column_or_null(stream_rows, name) for name in columns)]
    if parquet_chunks := [chunk for chunk in chunks if _is_parquet(chunk)]:
        scans.append(pl.scan_parquet(parquet_chunks, schema=columns, extra_columns="ignore", missing_columns="insert"))
    return pl.concat(scans)


def _is_fully_populated(frame: pl.DataFrame, column: str) -> bool:
    """Returns whether `frame` has `column` and that column contains no nulls."""
    return column in frame and not frame[column].has_nulls()


def _is_parquet(chunk: bytes) -> bool:
    """Returns whether `chunk` starts with the Parquet magic bytes."""
    return chunk[:4] == b"PAR1"


def _build_row_group_index(records: pl.DataFrame, delta_columns: list[str]) -> dict[str, str] | None:
    """Returns Parquet metadata with each row group's maximum `occurred_at` and its last values of `delta_columns`.

    Returns None if `records` has only one row group, or is not evidence.
    """
    if records.height <= _ROWS_PER_ROW_GROUP or "known_at" not in delta_columns or "occurred_at" not in records:
        return None
    maxima = [group["occurred_at"].max() for group in records[["occurred_at"]].iter_slices(_ROWS_PER_ROW_GROUP)]
    last_values = {
        name: records[name].gather_every(_ROWS_PER_ROW_GROUP, _ROWS_PER_ROW_GROUP - 1).to_list()
        for name in delta_columns
    }
    index = {"newest": [MIN_TIMESTAMP if maximum is None else maximum for maximum in maxima], "last": last_values}
    return {_ROW_GROUP_INDEX_KEY: json.dumps(index)}


def _split_chunk(chunk: bytes) -> tuple[bytes, bytes]:
    """Returns the bytes that identify the chunk's schema, and its payload: a Parquet file, or record batches."""
    if _is_parquet(chunk):
        return chunk[:4] + chunk[max(0, chunk.rfind(b"ARROW:schema")) : -8], chunk
    try:
        stream = zstd.decompress(chunk)
    except zstd.ZstdError as error:
        raise pl.exceptions.ComputeError(str(error)) from None  # the same error as for a corrupt Parquet chunk
    schema_end = 8 + int.from_bytes(stream[4:8], "little")
    return stream[:schema_end], stream[schema_end : -len(_END_OF_STREAM)]


def _read_payloads(schema_bytes: bytes, payloads: list[bytes]) -> pl.DataFrame:
    """Returns the rows, still delta-encoded, of `payloads`, which `_split_chunk` returned with `schema_bytes`."""
    if _is_parquet(schema_bytes):
        return pl.scan_parquet(payloads).collect()
    frame = pl.read_ipc_stream(b"".join([schema_bytes, *payloads, _END_OF_STREAM])).rechunk()
    categorical = [name for name in frame.columns if name.startswith(_CATEGORICAL_PREFIX)]
    original_names = {name: name.removeprefix(_CATEGORICAL_PREFIX) for name in categorical}
    return frame.cast(dict.fromkeys(categorical, pl.Categorical)).rename(original_names)


def _encode_deltas(frame: pl.DataFrame, delta_columns: list[str]) -> pl.DataFrame:
    """Returns `frame` with each of `delta_columns` replaced by its row-to-row differences, to compress better.

    If `occurred_at` has no nulls, `deadline` is stored relative to it, and it is stored relative to `observed_at` if
    that is in `delta_columns`. An added boolean column marks the first row of the chunk.
    """
    encoded = {
        name: col(name).diff().fill_null(col(name)).alias(_DELTA_COLUMN_FORMAT.format(name)) for name in delta_columns
    }
    if _is_fully_populated(frame, "occurred_at"):
        if "observed_at" in delta_columns:
            encoded["occurred_at"] = (col("observed_at") - col("occurred_at")).alias(_LAG_COLUMN)
        if "deadline" in frame:
            encoded["deadline"] = (col("deadline") - col("occurred_at")).alias(_DEADLINE_OFFSET_COLUMN)
    return frame.with_columns(*encoded.values(), (pl.row_index() == 0).alias(_IS_FIRST_ROW_COLUMN)).drop(encoded)


def _decode_deltas(frame: pl.DataFrame, previous_row: dict[str, int] | None = None) -> pl.DataFrame:
    """Returns `frame` with the absolute values restored in the columns that `_encode_deltas` stored as differences.

    If `frame` starts in the middle of a chunk, `previous_row` has the absolute values of the preceding row.
    """
    stored_names = {name: _DELTA_COLUMN_FORMAT.format(name) for name in _DELTA_ENCODED_COLUMNS}
    stored_names = {name: stored for name, stored in stored_names.items() if stored in frame}
    if stored_names:
        has_several_chunks = frame[_IS_FIRST_ROW_COLUMN].sum() > 1
        sum_per_chunk = partial(compute_running_sum, starts=col(_IS_FIRST_ROW_COLUMN))
        accumulate = sum_per_chunk if has_several_chunks else pl.Expr.cum_sum
        decoded = {name: accumulate(col(stored)) for name, stored in stored_names.items()}
        decoded |= {name: decoded[name] + base for name, base in (previous_row or {}).items() if name in decoded}
        frame = drop_columns(frame.with_columns(**decoded), *stored_names.values())
    if _LAG_COLUMN in frame:
        frame = drop_columns(frame.with_columns(occurred_at=col("observed_at") - col(_LAG_COLUMN)), _LAG_COLUMN)
    if _DEADLINE_OFFSET_COLUMN in frame:
        deadline = col("occurred_at") + col(_DEADLINE_OFFSET_COLUMN)
        frame = drop_columns(frame.with_columns(deadline=deadline), _DEADLINE_OFFSET_COLUMN)
    return frame
