"""The OTLP/JSON logs format. Each log record becomes one flat object, with keys such as `attributes.http.route`."""

import numpy as np
import polars as pl
from polars import col

from ...columnar.frames import get_column_or_null
from ..type_conversion import invert_row_indices
from .base import Envelope
from .unbatching import (
    JsonParser,
    filter_readable_bundles,
    mark_excessive_expansion,
    mark_unreadable,
    replace_bundles_with_events,
)

_TIME_FIELDS = ("observedTimeUnixNano", "timeUnixNano")
_RECORD_FIELDS = (*_TIME_FIELDS, "eventName", "severityNumber", "severityText", "traceId", "spanId", "flags")
_KEY_VALUES_SCHEMA = [{"key": "VARCHAR", "value": "JSON"}]  # DuckDB extracts VARCHAR faster than JSON
_RECORD_SCHEMA = {
    **dict.fromkeys(_RECORD_FIELDS, "JSON"),
    **dict.fromkeys(_TIME_FIELDS, "VARCHAR"),
    "body": "JSON",
    "attributes": _KEY_VALUES_SCHEMA,
}
_SCOPE_SCHEMA = {
    "scope": {"name": "JSON", "version": "JSON", "attributes": _KEY_VALUES_SCHEMA},
    "logRecords": [_RECORD_SCHEMA],
}
_EXPORT_SCHEMA = {"resourceLogs": [{"resource": {"attributes": _KEY_VALUES_SCHEMA}, "scopeLogs": [_SCOPE_SCHEMA]}]}
_MAX_MAP_DEPTH = 8  # a deeper map is not flattened


def unbatch_exports(parser: JsonParser, lines: pl.DataFrame) -> pl.DataFrame:
    """Split each OTLP export request in `lines` into one row per log record, with a flat JSON object in `text`.

    The column `canonical` holds the content that identifies a record without an id. The column `keys` holds the JSON
    keys that occur in the records.
    """
    exports = parser.parse_structure(lines["text"], _EXPORT_SCHEMA).struct.unnest().with_row_index("bundle")
    flattener = _AttributeFlattener(parser, lines["text"])
    scopes = _flatten_scopes(flattener, exports)
    copied_bytes = col("shared").str.len_bytes().cast(pl.Int64) * col("logRecords").list.len()
    lines = mark_excessive_expansion(lines, scopes.select("bundle", size=copied_bytes))
    records = _explode_structs(filter_readable_bundles(scopes, lines), "logRecords")
    events = _flatten_records(flattener, records)

    # OTLP requires ignoring unknown members, but a log record under one must not be dropped silently.
    event_counts = pl.Series(np.bincount(events["bundle"].to_numpy(), minlength=lines.height))
    is_export = exports["resourceLogs"].is_not_null()
    has_misplaced_records = is_export & (
        lines["text"].str.count_matches('"timeUnixNano":', literal=True) > event_counts
    )
    reason = "it has log records outside resourceLogs, scopeLogs and logRecords"
    lines = mark_unreadable(lines, pl.lit(has_misplaced_records), reason)

    field_keys = (f'"{name}"' for name in _RECORD_FIELDS if records[name].count())
    keys = [*flattener.keys, *field_keys, '"scope.name""scope.version"']
    return _add_keys_column(replace_bundles_with_events(lines, events, is_export), "".join(keys))


def _flatten_scopes(flattener: "_AttributeFlattener", exports: pl.DataFrame) -> pl.DataFrame:
    """Return one row per OTLP instrumentation scope in `exports`, with `bundle`, `logRecords` and `shared`.

    `shared` holds the comma-joined JSON members of the resource and the scope, which each log record inherits.
    """
    resources = _explode_structs(exports, "resourceLogs").unnest("resource")
    resource_members = flattener.flatten_attributes(resources["attributes"], "resource")
    resources = resources.select("bundle", "scopeLogs", resource=resource_members)
    scopes = _explode_structs(resources, "scopeLogs").unnest("scope")
    scope_members = [f'"scope.{name}":' + col(name) for name in ("name", "version")]
    attribute_members = flattener.flatten_attributes(scopes["attributes"], "scope.attributes")
    shared = _join_members(col("resource"), *scope_members, pl.lit(attribute_members))
    return scopes.select("bundle", "logRecords", shared=shared)


def _flatten_records(flattener: "_AttributeFlattener", records: pl.DataFrame) -> pl.DataFrame:
    """Convert each of the OTLP log `records` to a flat JSON object, and return `bundle`, `canonical` and `text`.

    `text` is the JSON object. `canonical` is the content that identifies a record without an id: it excludes the
    observation time, unless the record has no event time.
    """
    # In OTLP a timestamp of 0 means unknown.
    times = (flattener.escape_texts(records[name].set(records[name].eq_missing("0"), None)) for name in _TIME_FIELDS)
    observed, *field_members = (pl.concat_str(pl.lit(f'"{time.name}":"'), pl.lit(time), pl.lit('"')) for time in times)
    field_members += [
        f'"{name}":' + col(name) for name in _RECORD_FIELDS if name not in _TIME_FIELDS and records[name].count()
    ]
    body = records.select(owner=pl.row_index(), key=pl.lit("body"), value="body").drop_nulls("value")
    attribute_members = flattener.flatten_attributes(records["attributes"], "attributes")
    body_members = flattener.flatten_pairs(body, pl.lit('"'), records.height)
    nested_members = (pl.lit(members) for members in (attribute_members, body_members) if members.count())
    canonical = _join_members(col("shared").replace("", None), *field_members, *nested_members)
    events = records.select("bundle", observed=observed, canonical=canonical)
    comma = pl.when(col("observed").is_not_null() & (col("canonical") != "")).then(pl.lit(","))
    text = pl.concat_str(pl.lit("{"), "observed", comma, "canonical", pl.lit("}"), ignore_nulls=True)
    # Records without an event time differ only in their observation time, so that is part of their identity.
    has_time = records["timeUnixNano"].fill_null("0") != "0"
    identity = col("canonical") if has_time.all() else pl.when(has_time).then("canonical").otherwise(text)
    return events.select("bundle", canonical=identity, text=text)


def _add_keys_column(lines: pl.DataFrame, keys: str) -> pl.DataFrame:
    """Return `lines` with the column `keys`, which the extractor searches for JSON keys instead of the longer `text`.

    The first row holds the argument `keys` (the quoted keys of all flattened records) followed by its own text. Any
    other row holds its own text if it did not come from an OTLP export, and otherwise null.
    """
    single_event_text = pl.when(get_column_or_null(lines, "item", pl.Int32).is_null()).then("text")
    first_line_keys = keys + "".join(lines["text"].head(1).drop_nulls())
    return lines.with_columns(
        keys=pl.when(pl.row_index() == 0).then(pl.lit(first_line_keys)).otherwise(single_event_text)
    )


def _explode_structs(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return a row for each struct in the list column `name`, with the struct's fields as columns."""
    return frame.explode(name, empty_as_null=False, keep_nulls=False).unnest(name)


def _join_members(*parts: pl.Expr) -> pl.Expr:
    """Return the non-null JSON members `parts`, joined with commas."""
    return pl.concat_str(parts, separator=",", ignore_nulls=True)


class _AttributeFlattener:
    """Converts OTLP key-value lists to JSON members with dotted keys."""

    def __init__(self, parser: JsonParser, exports: pl.Series) -> None:
        self._parser, self._has_escapes = parser, exports.str.contains("\\", literal=True).any()
        self.keys: set[str] = set()
        """The keys emitted so far, in quotes."""

    def flatten_attributes(self, attributes: pl.Series, prefix: str) -> pl.Series:
        """Return the JSON members of each list in `attributes`, with keys of the form `prefix.key`."""
        pairs = _explode_structs(attributes.to_frame("pairs").with_row_index("owner"), "pairs")
        return self.flatten_pairs(self._escape_keys(pairs), pl.lit(f'"{prefix}.'), len(attributes))

    def _escape_keys(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Return the `pairs` whose `key` is not null, with `key` escaped for use in a JSON string."""
        keyed_pairs = pairs.drop_nulls("key")
        return keyed_pairs.with_columns(self.escape_texts(keyed_pairs["key"]))

    def escape_texts(self, texts: pl.Series) -> pl.Series:
        """Return `texts` escaped for a JSON string, without the quotes."""
        if not self._has_escapes or not texts.str.contains(r'["\\\x00-\x1f]').any():
            return texts
        encoded = pl.struct("_").struct.json_encode().str.strip_prefix('{"_":"').str.strip_suffix('"}')
        return texts.to_frame("_").select(pl.when(col("_").is_not_null()).then(encoded)).to_series().alias(texts.name)

    def flatten_pairs(self, pairs: pl.DataFrame, prefix: pl.Expr, owner_count: int) -> pl.Series:
        """Return the JSON members of each of `owner_count` rows, or null for a row without pairs.

        `pairs` have `owner` (an ascending row index), `key` and `value` (an OTLP AnyValue). `prefix` is the text
        before each key, including the opening quote.
        """
        parts = []
        for depth in range(_MAX_MAP_DEPTH + 1):
            distinct_keys = pairs.drop("owner", "value").unique()
            self.keys.update(distinct_keys.select(prefix + col("key") + '"').to_series())
            is_map = _has_value_kind(pairs["value"], "kvlistValue") & (depth < _MAX_MAP_DEPTH)
            is_list = _has_value_kind(pairs["value"], "arrayValue")
            scalars, lists, maps = pairs.filter(~is_map & ~is_list), pairs.filter(is_list), pairs.filter(is_map)
            parts.append(_join_members_by_owner(scalars, prefix, _unwrap_any_value(col("value")), owner_count))
            if lists.height:
                parts.append(_join_members_by_owner(lists, prefix, self._format_arrays(lists["value"]), owner_count))
            if maps.is_empty():
                break
            pairs, prefix = self._explode_maps(maps, prefix), col("prefix")
        if len(parts) == 1:
            return parts[0]
        return pl.select(_join_members(*map(pl.lit, parts)).replace("", None)).to_series()

    def _format_arrays(self, values: pl.Series) -> pl.Expr:
        """Return each OTLP `arrayValue` in `values` as a JSON array."""
        arrays = self._parser.parse_structure(values, {"arrayValue": {"values": ["JSON"]}})
        elements = arrays.struct.field("arrayValue").struct.field("values").list.eval(_unwrap_any_value(pl.element()))
        return "[" + pl.lit(elements.list.join(",").fill_null("")) + "]"

    def _explode_maps(self, maps: pl.DataFrame, prefix: pl.Expr) -> pl.DataFrame:
        """Return the pairs inside each `kvlistValue` of `maps`, with their own key prefix in the column `prefix`."""
        schema = {"kvlistValue": {"values": _KEY_VALUES_SCHEMA}}
        nested_pairs = self._parser.parse_structure(maps["value"], schema).struct.unnest().unnest("kvlistValue")
        prefixes = maps.select("owner", prefix=prefix + col("key") + ".")
        return self._escape_keys(_explode_structs(prefixes.hstack(nested_pairs), "values"))


def _has_value_kind(values: pl.Series, kind: str) -> pl.Series:
    """Return, for each OTLP AnyValue JSON text in `values`, whether its type key is `kind`, such as "arrayValue"."""
    # Unlike `starts_with`, a comparison usually reads only the inline prefix of each string.
    return ((values > f'{{"{kind}"') & (values < f'{{"{kind}#')).fill_null(False)


def _join_members_by_owner(pairs: pl.DataFrame, prefix: pl.Expr, value: pl.Expr, owner_count: int) -> pl.Series:
    """Format each of `pairs` as the JSON member `<prefix><key>":<value>`, and join them with commas per `owner`.

    `owner` is the index of the row that a pair belongs to. The result has `owner_count` elements, and is null for an
    owner without pairs.
    """
    members = pairs.select(col("owner").set_sorted(), member=pl.format('{}{}":{}', prefix, "key", value))
    joined = members.group_by("owner", maintain_order=True).agg("member")
    texts = joined["member"].list.join(",")
    if joined.height == owner_count:
        return texts
    return texts.gather(invert_row_indices(joined["owner"], owner_count))


def _unwrap_any_value(value: pl.Expr) -> pl.Expr:
    """Return the JSON text under the single key of the OTLP AnyValue `value`."""
    start = value.str.find('Value":', literal=True).cast(pl.Int64) + len('Value":')
    content = value.str.strip_suffix("}").cast(pl.Binary).bin.slice(start).cast(pl.String)
    return pl.when(value.str.starts_with("{")).then(content).fill_null("null")


ENVELOPE = Envelope(
    signature_keys=frozenset({"resourceLogs"}), unbatch=unbatch_exports, payload_paths=("attributes", "body")
)
