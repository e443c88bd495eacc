"""The receipts workload in each format. Events, identities and times stay as they are."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from polars import col

from . import workloads

EVENTS_PER_ENVELOPE = 100
STRING_FIELDS = ("id", "source", "type", "subject", "correlationId", "occurredAt", "observedAt", "deadline")


def _encode_json(*columns: pl.Expr | str, **fields: pl.Expr | str) -> pl.Expr:
    """Return an expression for a JSON object that omits null fields."""
    return pl.struct(*columns, **fields).struct.json_encode().str.replace_all(r',"\w+":null', "")


def _join_into_envelopes(events: pl.DataFrame, prefix: str, suffix: str) -> pl.DataFrame:
    bundles = events.group_by("bundle", maintain_order=True).agg(col("observed").max(), "line")
    return bundles.select("observed", line=prefix + col("line").list.join(",") + suffix)


def _encode_cloudevents(events: pl.DataFrame) -> pl.DataFrame:
    attributes = {"time": "occurredAt", "observedat": "observedAt", "correlationid": "correlationId"}
    line = _encode_json(
        "id", "source", "type", "subject", "deadline", "subjects", specversion=pl.lit("1.0"), **attributes
    )
    return events.select("observed", line=line)


def _encode_otlp(events: pl.DataFrame) -> pl.DataFrame:
    """Return OTLP log exports. Like those of most senders, the records have no id."""

    def encode_attribute(name: str, value: pl.Expr) -> pl.Expr:
        return f'{{"key":"{name}","value":' + value + "}"

    def format_nanoseconds(name: str) -> pl.Expr:
        return col(name).str.to_datetime("%+").dt.epoch("ns").cast(pl.String)

    subject_values = col("subjects").list.eval('{"stringValue":"' + pl.element() + '"}').list.join(",")
    attributes = pl.concat_str(
        *(
            encode_attribute(name, '{"stringValue":"' + col(name) + '"}')
            for name in ("subject", "correlationId", "deadline")
        ),
        encode_attribute("subjects", '{"arrayValue":{"values":[' + subject_values + "]}}"),
        separator=",",
        ignore_nulls=True,
    )
    header = _encode_json(
        eventName="type",
        timeUnixNano=format_nanoseconds("occurredAt"),
        observedTimeUnixNano=format_nanoseconds("observedAt"),
    )
    records = events.select(
        "observed",
        bundle=pl.row_index() // EVENTS_PER_ENVELOPE,
        line=header.str.strip_suffix("}") + ',"attributes":[' + attributes + "]}",
    )
    resource = '{"attributes":[{"key":"service.name","value":{"stringValue":"document-service"}}]}'
    return _join_into_envelopes(
        records, f'{{"resourceLogs":[{{"resource":{resource},"scopeLogs":[{{"logRecords":[', "]}]}]}"
    )


def _encode_matrix(events: pl.DataFrame) -> pl.DataFrame:
    renamed_fields = {"subjectNodeId": "subject", "sourceRefs": pl.concat_list("log:" + col("id"))}
    line = _encode_json(
        "id", "type", "correlationId", "occurredAt", "observedAt", "deadline", "subjects", **renamed_fields
    )
    unique_events = events.with_columns(bundle=pl.row_index() // EVENTS_PER_ENVELOPE).unique(
        ["bundle", "id"], maintain_order=True
    )
    return _join_into_envelopes(
        unique_events.select("observed", "bundle", line=line), '{"producerId":"document-service","events":[', "]}"
    )


def _encode_qapu(events: pl.DataFrame) -> pl.DataFrame:
    device = pl.coalesce("subject", "correlationId")
    line = _encode_json(
        event="type",
        meta=pl.struct(trace_id="id", producer_service="source"),
        context=pl.struct(device_id=device, stream_id="id", device_time="occurredAt", stream_time="observedAt"),
        data=pl.struct("correlationId", "deadline", "subjects"),
    )
    return events.select("observed", line=line)


def _generate_enveloped(
    name: str,
    encode: Callable[[pl.DataFrame], pl.DataFrame],
    group: str,
    count: int,
    rng: np.random.Generator,
    directory: Path,
) -> pl.DataFrame:
    receipts = workloads.GENERATORS["receipts"](count, rng, directory).sort("observed", maintain_order=True)
    policy = workloads.RECEIPTS_POLICY.replace('"correlationId"', f'"{group}"')
    (directory / "policy.toml").write_text(f'{policy}\n[input]\nformat = "{name}"\n')
    fields = pl.Struct(dict.fromkeys(STRING_FIELDS, pl.String) | {"subjects": pl.List(pl.String)})
    parts = receipts.iter_slices(2_000 * EVENTS_PER_ENVELOPE)
    return pl.concat(encode(part.with_columns(col("line").str.json_decode(fields)).unnest("line")) for part in parts)


GENERATORS = {
    name: partial(_generate_enveloped, name, encode, group)
    for name, encode, group in (
        ("cloudevents", _encode_cloudevents, "correlationid"),
        ("otlp", _encode_otlp, "attributes.correlationId"),
        ("matrix", _encode_matrix, "correlationId"),
        ("qapu", _encode_qapu, "data.correlationId"),
    )
}
