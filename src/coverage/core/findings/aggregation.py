"""Aggregates a step's finding items, and the records that they refer to, into findings."""

from collections.abc import Callable

import polars as pl
from polars import col

from ...columnar.frames import concat_frames, get_column_or_null
from ...columnar.scans import compute_running_sum, is_run_start
from ...timestamps import format_timestamp_column
from ..entries import decode_group_key
from ..records import Disposition, list_content_columns
from .items import FINDING_ITEM_SCHEMA, build_empty_finding_items, build_finding_items

RecordFetcher = Callable[[pl.Series], pl.DataFrame]
"""Takes record numbers, and returns those records."""
_FINDING_KEY = ["known_at", "kind", "contract", "window", "series"]
_MAX_QUOTED_CHARACTERS = 2_000
MAX_LISTED_RECORDS = 10_000
"""The limit on the records that one finding lists. Its `count` includes the others."""


def get_refusal_kind() -> pl.Expr:
    """Return the finding kind for a refused record's `disposition`."""
    kinds = {Disposition.COLLISION: "collision", Disposition.CLOCK_SKEW: "clock_skew"}
    return col("disposition").replace_strict(
        {disposition.value: kind for disposition, kind in kinds.items()}, default="invalid"
    )


def format_location(records: pl.DataFrame) -> pl.Expr:
    """Return each record's location as text: its file and row, or its topic, partition and offset."""
    topic_location = pl.format(
        "{} partition {}, offset {}", "origin", get_column_or_null(records, "partition", pl.Int32), "position"
    )
    item = pl.format(", event {}", get_column_or_null(records, "item", pl.Int32)).fill_null("")
    return pl.coalesce(topic_location, pl.format("{}, row {}", "origin", "position")) + item


def report_outliers(records: pl.DataFrame) -> list[pl.DataFrame]:
    """Return a `clock_skew` finding item for each of `records` whose `is_outlier` is true, as at most one frame."""
    if "is_outlier" not in records:
        return []
    message = pl.format(
        '{}: it is stamped "{}", far from the other records or past the wall clock. It counts, but moves no clock and '
        "makes nothing owed; if the timestamp is right, say where the input begins and ends with --from and --until.",
        format_location(records),
        format_timestamp_column(col("observed_at")),
    )
    return [build_finding_items(records.filter("is_outlier"), "clock_skew", message)]


def encode_json_object(**fields: pl.Expr) -> pl.Expr:
    """Return the non-null `fields` as a JSON object. A field whose name ends in "=" is already JSON text."""
    members = [_encode_json_member(name, value) for name, value in fields.items()]
    return "{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"


def _encode_json_member(name: str, value: pl.Expr) -> pl.Expr:
    """Return the text `"name":value`, or null where `value` is null."""
    if name.endswith("="):
        return f'"{name[:-1]}":' + value
    single_member_object = pl.struct(value.alias(name)).struct.json_encode()
    return pl.when(value.is_not_null()).then(single_member_object.str.slice(1).str.head(-1))


def _get_reference_columns(records: pl.DataFrame) -> dict[str, pl.Expr]:
    """Return the JSON fields that locate and identify each of `records` in a finding."""
    is_from_file = get_column_or_null(records, "partition", pl.Int32).is_null()
    origin, position = get_column_or_null(records, "origin"), get_column_or_null(records, "position", pl.Int64)
    return {
        "file": pl.when(is_from_file).then(origin),
        "row": pl.when(is_from_file).then(position),
        "topic": pl.when(~is_from_file).then(origin),
        "partition": get_column_or_null(records, "partition", pl.Int32),
        "offset": pl.when(~is_from_file).then(position),
        "event": get_column_or_null(records, "item", pl.Int32),
        **{name: get_column_or_null(records, name) for name in ("source", "id", "subject", "source_ref")},
    }


def _encode_content(records: pl.DataFrame) -> pl.Expr:
    """Return the content columns of each of `records` as a JSON object."""
    fields = {
        name.partition(":")[2] or name: get_column_or_null(records, name)
        for name in sorted(list_content_columns(records))
    }
    return encode_json_object(**(fields | {"occurred_at": format_timestamp_column(col("occurred_at"))}))


def add_collision_details(refused: pl.DataFrame, originals: pl.DataFrame) -> pl.DataFrame:
    """Return `refused` with the `reason`, `content` and `original` of each collision.

    A collision has `first`, the number of the record in `originals` that it collides with.
    """
    original_details = originals.select(
        first="record",
        first_location=format_location(originals),
        original=encode_json_object(**_get_reference_columns(originals), **{"content=": _encode_content(originals)}),
    )
    joined = refused.join(original_details, on="first", how="left", maintain_order="left")
    reason = pl.format('the id "{}" already belongs to other content, at {}', "id", "first_location")
    return joined.with_columns(
        reason=pl.coalesce(reason, get_column_or_null(joined, "reason")),
        content=pl.when(col("first").is_not_null()).then(_encode_content(joined)),
    )


def aggregate_findings(
    finding_items: list[pl.DataFrame], invalid_records: pl.DataFrame, fetch_records: RecordFetcher
) -> pl.DataFrame:
    """Return one finding for each kind, scope and tick of a step's `finding_items` and `invalid_records`.

    `invalid_records` are the step's records that have a `reason`, with their `raw` bytes.
    """
    items = _add_refusal_items(concat_frames([build_empty_finding_items(), *finding_items]), invalid_records)
    # `message` breaks the ties of items with no record, so that `verify` recomputes the same finding.
    items = items.sort(*_FINDING_KEY, "record", "subject", "message")
    items = items.with_columns(finding=pl.struct(_FINDING_KEY).rle_id())
    items = items.with_columns(
        count=pl.len().over("finding"), rank=compute_running_sum(pl.repeat(1, pl.len()), is_run_start("finding"))
    )
    items = items.filter(col("rank") <= MAX_LISTED_RECORDS)
    items = _add_record_json(items, _collect_record_details(items["record"], invalid_records, fetch_records))
    findings = items.group_by(_FINDING_KEY, maintain_order=True).agg(
        col("message", "count").first(), records=col("record_json").filter(col("record_json") != "{}").str.join(",")
    )
    suffix = pl.when(col("count") > 1).then(pl.format(" And {} more.", col("count") - 1)).otherwise(pl.lit(""))
    return findings.select(
        *("known_at", "kind", "contract", "count"),
        *(pl.when(col("series").is_not_null()).then(part) for part in decode_group_key()),
        window_key="window",
        message=(col("message") + suffix).str.replace_all("\x00", " ", literal=True),
        records="[" + col("records") + "]",
    )


def _add_refusal_items(items: pl.DataFrame, invalid_records: pl.DataFrame) -> pl.DataFrame:
    """Return `items` with a finding item added for each of `invalid_records`.

    The existing `collision` items are replaced: each only supplies the scope for the new item of its record.
    """
    other_items = items.filter(col("kind") != "collision")
    if invalid_records.is_empty():
        return other_items
    message = pl.format("{}: {}.", format_location(invalid_records), "reason")
    scopes = items.filter(col("kind") == "collision").select("record", "contract", "series", "window")
    scoped_records = invalid_records.join(scopes, on="record", how="left")
    return concat_frames([other_items, build_finding_items(scoped_records, get_refusal_kind(), message)])


def _add_record_json(items: pl.DataFrame, details: pl.DataFrame) -> pl.DataFrame:
    """Return `items` with `record_json`, the JSON object that describes each item's record in `details`."""
    shared_columns = [name for name in FINDING_ITEM_SCHEMA if name in details and name != "record"]
    rows = items.join(details.drop(shared_columns), on="record", how="left", maintain_order="left")
    subjects = details.select("record", record_subject=get_column_or_null(details, "subject"))
    rows = rows.join(subjects, on="record", how="left", maintain_order="left")
    rows = rows.with_columns(subject=pl.coalesce("subject", "record_subject"))
    record_json = encode_json_object(
        **_get_reference_columns(rows),
        reason=get_column_or_null(rows, "reason"),
        text=get_column_or_null(rows, "text"),
        **{"content=": get_column_or_null(rows, "content"), "collides_with=": get_column_or_null(rows, "original")},
    )
    return rows.with_columns(record_json=record_json)


def _collect_record_details(
    record_numbers: pl.Series, invalid_records: pl.DataFrame, fetch_records: RecordFetcher
) -> pl.DataFrame:
    """Return the records with `record_numbers`, from `invalid_records` or else from `fetch_records`.

    A record from `invalid_records` has the column `text`: its raw bytes, decoded and truncated.
    """
    record_numbers, details = record_numbers.drop_nulls().unique(), [pl.DataFrame(schema={"record": pl.Int64})]
    if invalid_records.height:
        listed = invalid_records.filter(col("record").is_in(record_numbers.implode()))
        texts = [
            (raw or b"")[: 4 * _MAX_QUOTED_CHARACTERS].decode(errors="replace")[:_MAX_QUOTED_CHARACTERS]
            for raw in listed["raw"]
        ]
        details.append(listed.drop("raw").with_columns(text=pl.Series(texts, dtype=pl.String)))
        record_numbers = record_numbers.filter(~record_numbers.is_in(listed["record"].implode()))
    return concat_frames([*details, fetch_records(record_numbers) if len(record_numbers) else None])
