"""The event formats, by the value of an input's `format` key. Their default paths are in `policy.format_defaults`."""

from . import cloudevents, matrix, otlp, qapu
from .base import Envelope

ENVELOPES = {
    "plain": Envelope(),
    "cloudevents": cloudevents.ENVELOPE,
    "otlp": otlp.ENVELOPE,
    "matrix": matrix.ENVELOPE,
    "qapu": qapu.ENVELOPE,
}
