"""The defaults of each input format. They are part of the policy, since contracts and column names depend on them."""

from dataclasses import dataclass, field

from .types import FieldSource, SqlExpression

DEFAULT_PATHS = {
    "source": "source",
    "id": "id",
    "type": "type",
    "subject": "subject",
    "tenant": "tenant",
    "environment": "environment",
    "occurred_at": "occurredAt",
    "observed_at": "observedAt",
    "correlation_id": "correlationId",
    "causation_id": "causationId",
    "trace_id": "traceId",
    "span_id": "spanId",
    "sequence": "sequence",
    "session": "session",
    "retracts": "retracts",
    "source_ref": "sourceRef",
}


@dataclass(frozen=True)
class FormatDefaults:
    """The default field paths, identity rule and event type restriction of one input format."""

    paths: dict[str, str | FieldSource] = field(default_factory=dict)
    """The field sources that replace those of `DEFAULT_PATHS`. A string is a path."""
    identity_includes_source: bool = True
    """False if an event is the same event whichever service sends it."""
    restricts_types: bool = False
    """Whether the allowed event types default to those that the policy names."""


_CLOUDEVENTS_EXTENSION_FIELDS = ("observed_at", "correlation_id", "causation_id", "source_ref")
_OTLP_ATTRIBUTE_FIELDS = (
    "subject",
    "tenant",
    "correlation_id",
    "causation_id",
    "sequence",
    "session",
    "retracts",
    "source_ref",
)
FORMAT_DEFAULTS = {
    "plain": FormatDefaults(),
    "cloudevents": FormatDefaults(
        paths={
            **{name: DEFAULT_PATHS[name].lower() for name in _CLOUDEVENTS_EXTENSION_FIELDS},
            "occurred_at": "time",
            "trace_id": SqlExpression.model_construct(sql="split_part(traceparent, '-', 2)"),
            "span_id": SqlExpression.model_construct(sql="split_part(traceparent, '-', 3)"),
        }
    ),
    "otlp": FormatDefaults(
        paths={
            **{name: f"attributes.{DEFAULT_PATHS[name]}" for name in _OTLP_ATTRIBUTE_FIELDS},
            "source": "resource.service.name",
            "id": "attributes.log.record.uid",
            "type": SqlExpression.model_construct(sql="coalesce(nullif(eventName, ''), attributes.event.name)"),
            "environment": "resource.deployment.environment.name",
            "occurred_at": "timeUnixNano",
            "observed_at": "observedTimeUnixNano",
        }
    ),
    "matrix": FormatDefaults(
        paths={
            "source": "producerId",
            "subject": "subjectNodeId",
            "source_ref": SqlExpression.model_construct(sql="coalesce(nullif(sourceRefs, '[]'), sourceRef)"),
        },
        restricts_types=True,
    ),
    "qapu": FormatDefaults(
        paths={
            "source": "meta.producer_service",
            "id": ["event", "context.device_id", "context.stream_id"],
            "type": "event",
            "subject": "context.device_id",
            "occurred_at": "context.device_time",
            "observed_at": "context.stream_time",
            "trace_id": "meta.trace_id",
        },
        identity_includes_source=False,
    ),
}
