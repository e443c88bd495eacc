"""The Matrix format: bundles with a `producerId` and a list of `events`."""

import polars as pl
from polars import col

from .base import Envelope
from .unbatching import JsonParser, filter_readable_bundles, mark_excessive_expansion, replace_bundles_with_events

_HAS_NO_OFFSET_SQL = "NOT (suffix(occurredAt, 'Z') OR regexp_matches(occurredAt, ':.*[+-][0-9]{2}(:?[0-9]{2})?$'))"
_HAS_NO_SOURCE_REFS_SQL = (
    """coalesce(sourceRefs, '') IN ('', '[]', '[""]', '[null]', '{}') AND coalesce(sourceRef, '') = ''"""
)


def unbatch_bundles(parser: JsonParser, lines: pl.DataFrame) -> pl.DataFrame:
    """Split each Matrix bundle in `lines` into one row per event, and copy the bundle's `producerId` into each event.

    The bundle's `generatedAt` is dropped, since it is not an event time.
    """
    bundles = parser.parse_structure(lines["text"], {"producerId": "JSON", "events": ["JSON"]}).struct.unnest()
    event_counts, producer, text = bundles["events"].list.len(), col("producer"), col("text")
    bundles = bundles.select(bundle=pl.row_index(), producer='{"producerId":' + col("producerId"), text="events")
    copied_sizes = bundles.select("bundle", size=producer.str.len_bytes().cast(pl.Int64) * event_counts)
    lines = mark_excessive_expansion(lines, copied_sizes)
    events = filter_readable_bundles(bundles.filter(event_counts > 0), lines).explode("text")
    with_producer = pl.concat_str(producer, text.str.slice(1), separator=",")
    events = events.select("bundle", text=pl.coalesce(pl.when(text.str.starts_with('{"')).then(with_producer), text))
    return replace_bundles_with_events(lines, events, event_counts.eq_missing(0))


ENVELOPE = Envelope(
    signature_keys=frozenset({"producerId", "events"}),
    constraints={
        _HAS_NO_OFFSET_SQL: "its occurredAt has no explicit offset",
        _HAS_NO_SOURCE_REFS_SQL: "it has no sourceRefs",
    },
    required_fields=("id", "source", "type"),
    unbatch=unbatch_bundles,
    payload_paths=("metadata",),
    allows_no_subject=True,
    refuses_duplicate_ids=True,
)
