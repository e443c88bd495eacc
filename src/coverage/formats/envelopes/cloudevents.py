"""The CloudEvents 1.0 format. Batches and Kafka's binary mode are converted to structured JSON events."""

from itertools import chain
from typing import Any

import polars as pl
from polars import col

from ...columnar.frames import get_column_or_null
from ..raw_lines import decode_utf8_lossy
from .base import Envelope
from .unbatching import JsonParser, mark_unreadable, replace_bundles_with_events, strip_braces

_HEADER_PREFIX, _CONTENT_TYPE_HEADER = "ce_", "content-type"
_JSON_CONTENT_TYPE_PATTERN = r"^[^;]*[/+]json\s*(;|$)"
_INVALID_JSON_REASON = "its data is not the JSON that its content-type declares"


def unbatch_messages(parser: JsonParser, lines: pl.DataFrame) -> pl.DataFrame:
    """Return `lines` with one row per CloudEvent, as structured-mode JSON in `text`, using `parser` to parse JSON.

    Binary-mode messages are converted, JSON arrays are split into their events, and a `data_base64` payload that holds
    JSON is decoded into `data`.
    """
    if "attributes" in lines:
        lines = _convert_to_structured_mode(parser, lines)
    return _decode_payloads(parser, _unbatch_arrays(parser, lines))


def _decode_payloads(parser: JsonParser, events: pl.DataFrame) -> pl.DataFrame:
    """Add `data` to each event whose `data_base64` holds JSON. `raw` keeps the original event."""
    has_payload = events["text"].str.contains('"data_base64"', literal=True).fill_null(False)
    if not has_payload.any():
        return events
    structure = {"data_base64": "VARCHAR", "datacontenttype": "VARCHAR"}
    parts = parser.parse_structure(events["text"].set(~has_payload, None), structure).struct.unnest()
    encoded = parts["data_base64"].str.replace_all(r"[\s=]", "")
    padded = encoded.str.pad_end(((encoded.str.len_chars() + 3) // 4 * 4).fill_null(0), "=")
    decoded = padded.str.decode("base64", strict=False)
    payload = decode_utf8_lossy(decoded)
    is_json = parser.is_valid_json(payload) & payload.cast(pl.Binary).eq_missing(decoded)
    declares_json = parts["datacontenttype"].str.to_lowercase().str.contains(_JSON_CONTENT_TYPE_PATTERN)
    is_invalid_json = declares_json & ~is_json & (encoded != "")
    data = ',"data":' + pl.lit(payload).str.replace_all(r"[\r\n]", " ")
    with_data = col("text").str.strip_chars_end().str.strip_suffix("}") + data + "}"
    return mark_unreadable(events, pl.lit(is_invalid_json), _INVALID_JSON_REASON).with_columns(
        text=pl.when(is_json).then(with_data).otherwise("text"),
        raw=pl.coalesce(
            get_column_or_null(events, "raw", pl.Binary), pl.when(is_json).then(col("text").cast(pl.Binary))
        ),
    )


def _unbatch_arrays(parser: JsonParser, lines: pl.DataFrame) -> pl.DataFrame:
    """Return `lines`, with each JSON array replaced by its elements."""
    is_array = lines["text"].str.starts_with("[")
    if not is_array.any():
        return lines
    batches = parser.parse_structure(lines["text"].set(~is_array.fill_null(False), None), ["JSON"])
    events = batches.to_frame("text").with_row_index("bundle").filter(batches.list.len() > 0).explode("text")
    return replace_bundles_with_events(lines, events, batches.list.len().eq_missing(0))


def parse_binary_mode_headers(headers: list[Any]) -> pl.DataFrame | None:
    """Return `attributes` (JSON members) and `content_type` for each Kafka message's `headers`.

    Both are null for a message in structured mode. The result is None if no message has a header.
    """
    if not any(headers):
        return None
    headers = [message_headers or () for message_headers in headers]
    names_and_values = list(chain.from_iterable(chain.from_iterable(headers)))
    header_counts = pl.Series(list(map(len, headers)))
    message_indices = pl.int_range(len(headers), dtype=pl.UInt32, eager=True).repeat_by(header_counts)
    pairs = pl.DataFrame(
        {
            "message": message_indices.explode().drop_nulls(),
            "name": pl.Series(names_and_values[::2], dtype=pl.String).str.to_lowercase(),
            "value": pl.Series(names_and_values[1::2], dtype=pl.Binary),
        }
    ).filter(
        col("name").str.starts_with(_HEADER_PREFIX) | (col("name") == _CONTENT_TYPE_HEADER), col("value").is_not_null()
    )
    name = col("name").replace(_CONTENT_TYPE_HEADER, "datacontenttype").str.strip_prefix(_HEADER_PREFIX)
    name_needs_escaping = col("name").str.contains(r'["\\\x00-\x1f]')
    pairs = pairs.with_columns(decode_utf8_lossy(pairs["value"]), name).filter(~name_needs_escaping)
    placeholder_member = strip_braces(pl.struct(col("value").alias("_")).struct.json_encode())  # "_":"value"
    member = '"' + col("name") + placeholder_member.str.slice(2)
    binary_events = (
        pairs.with_columns(member=member)
        .group_by("message")
        .agg(
            attributes=col("member").str.join(","),
            content_type=col("value").filter(col("name") == "datacontenttype").first(),
            is_event=(col("name") == "specversion").any(),
        )
        .with_columns(col("content_type").str.to_lowercase())
        .filter("is_event", ~col("content_type").fill_null("").str.starts_with("application/cloudevents"))
    )
    messages = pl.select(message=pl.int_range(len(headers), dtype=pl.UInt32))
    return messages.join(binary_events, on="message", how="left", maintain_order="left").select(
        "attributes", "content_type"
    )


def _convert_to_structured_mode(parser: JsonParser, lines: pl.DataFrame) -> pl.DataFrame:
    """Return `lines` with each binary-mode CloudEvent (attributes in Kafka headers) converted to one JSON object.

    The Kafka message value becomes the member `data`, or `data_base64` if it is not JSON.
    """
    is_binary, utf8_errors = col("attributes").is_not_null(), lines.get_column("unreadable", default=None)
    is_json = pl.lit(parser.is_valid_json(lines["text"]) & (True if utf8_errors is None else utf8_errors.is_null()))
    declares_json = col("content_type").str.contains(_JSON_CONTENT_TYPE_PATTERN)
    is_embedded = is_json & declares_json.fill_null(True)
    data = (
        pl.when(is_embedded)
        .then(',"data":' + col("text").str.replace_all(r"[\r\n]", " "))
        .otherwise(',"data_base64":"' + pl.when(~is_embedded).then("raw").bin.encode("base64") + '"')
    )
    event = pl.concat_str(pl.lit("{"), "attributes", data.fill_null(""), pl.lit("}"))
    if_invalid_json = pl.when(declares_json & ~is_json & (col("raw").bin.size() > 0))
    return lines.with_columns(
        text=pl.when(is_binary).then(event).otherwise("text"),
        unreadable=pl.when(is_binary)
        .then(if_invalid_json.then(pl.lit(_INVALID_JSON_REASON)))
        .otherwise(pl.lit(None, pl.String) if utf8_errors is None else utf8_errors),
    ).with_columns(raw=pl.when(is_binary).then(col("text").cast(pl.Binary)).otherwise("raw"))


ENVELOPE = Envelope(
    signature_keys=frozenset({"specversion"}),
    constraints={"specversion IS DISTINCT FROM '1.0'": "it is no CloudEvent: its specversion is not 1.0"},
    required_fields=("id", "source", "type"),
    unbatch=unbatch_messages,
)
