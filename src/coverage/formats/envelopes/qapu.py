"""The Qapu format: one event in each message, with the members `event`, `meta`, `context` and `data`."""

from .base import Envelope

ENVELOPE = Envelope(signature_keys=frozenset({"event", "meta", "context"}), required_fields=("type", "subject", "id"))
