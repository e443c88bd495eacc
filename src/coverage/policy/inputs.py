"""The `[input]` table: where records are read from, and which paths hold the standard fields."""

from typing import Literal

from .format_defaults import DEFAULT_PATHS, FORMAT_DEFAULTS
from .types import FieldSource, StringList, TimezoneName, TomlTable


class FieldMapping(TomlTable):
    """The source of each standard field: a path, a list of paths (joined with "/") or { sql = "..." }."""

    source: FieldSource | None = None
    id: FieldSource | None = None
    type: FieldSource | None = None
    subject: FieldSource | None = None
    tenant: FieldSource | None = None
    environment: FieldSource | None = None
    occurred_at: FieldSource | None = None
    observed_at: FieldSource | None = None
    correlation_id: FieldSource | None = None
    causation_id: FieldSource | None = None
    trace_id: FieldSource | None = None
    span_id: FieldSource | None = None
    sequence: FieldSource | None = None
    session: FieldSource | None = None
    retracts: FieldSource | None = None
    source_ref: FieldSource | None = None


class TimestampOptions(TomlTable):
    """The settings for parsing timestamps that have no UTC offset, and dates with an ambiguous day and month order."""

    timezone: TimezoneName | None = None
    """The zone of times that carry no offset. Windows are aligned to it."""
    date_order: Literal["dmy", "mdy"] | None = None
    """How to read a date such as 01/02/2026."""


class Input(TimestampOptions):
    """One input: its files or topics, its format, and its field mapping."""

    files: StringList | None = None
    """Files or glob patterns, read when the command names none."""
    topics: StringList | None = None
    """Kafka topics, read when the command names no file."""
    format: Literal["plain", "cloudevents", "otlp", "matrix", "qapu"] = "plain"
    fields: FieldMapping = FieldMapping.model_construct()
    where: str | None = None
    """SQL. Records for which it is not true are counted as irrelevant."""
    compare: StringList | None = None
    """The fields and paths that are compared to distinguish a resend from a collision. Default: all that are read."""
    retracted_by: StringList | None = None
    """The event types that retract the event whose id is in their `retracts` field."""

    vocabulary: StringList | None = None
    """The allowed event types; others are refused. Default: any type; for `matrix`, those that the policy names."""
    sources: StringList | None = None
    """The producers that are registered for this input. `gate` requires a freshness rule for each."""

    @property
    def identity_includes_source(self) -> bool:
        """Whether two records need the same `source`, as well as the same `id`, to be the same event."""
        return FORMAT_DEFAULTS[self.format].identity_includes_source

    def get_field_source(self, field: str) -> FieldSource:
        """Return the source of the standard `field`: its mapping, or else the format's default."""
        default = FORMAT_DEFAULTS[self.format].paths.get(field, DEFAULT_PATHS[field])
        source = getattr(self.fields, field) or default
        return [source] if isinstance(source, str) else source
