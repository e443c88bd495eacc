"""The base class of Kafka sinks, and the sinks that publish assessments and findings as CloudEvents."""

import json
from abc import abstractmethod
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate, repeat
from urllib.parse import quote

import polars as pl
from polars import col

from ..kafka.producer import Headers, Message, TopicWriter
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation
from ..policy import Policy
from ..policy.outputs import TRIGGERING_OUTPUTS
from ..query.outbox_pages import OutboxPages, iter_assessment_pages, iter_finding_pages
from ..query.scope_ids import build_scope_path
from ..serialization import to_json_lines
from ..timestamps import format_timestamp_column
from .outbox import OutboxSink

_STRUCTURED_MODE_HEADERS: Headers = [("content-type", b"application/cloudevents+json; charset=UTF-8")]
_FRAMING_BYTES = 200  # of a CloudEvent's header, and of Kafka's record format
_MAX_FINDING_MESSAGE_CHARACTERS = 2_000


def encode_json(value: object) -> bytes:
    """Returns `value` as compact UTF-8 JSON. Unpaired surrogates are backslash-escaped."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


class KafkaSink(OutboxSink):
    """Publishes to the topic that `output_key` names in the policy's `[output]`."""

    def __init__(self, output_key: str, policy: Policy, ledger: LedgerLocation, writer: TopicWriter) -> None:
        publishes_backfills = policy.output.backfills and output_key not in TRIGGERING_OUTPUTS
        # The topic is part of the name, so that a changed topic gets a new offset.
        super().__init__(f"{output_key} {writer.topic}", ledger, publishes_backfills)
        self._writer = writer

    @abstractmethod
    def _truncate_message(self, message: Message, max_bytes: int) -> Iterable[Message]:
        """Returns successively smaller substitutes for a message that exceeds `max_bytes`. The first to fit is sent."""

    def _send_messages(self, messages: Iterable[Message]) -> None:
        """Sends `messages` to the topic, truncating oversized ones, and blocks until the broker acknowledges them."""
        self._writer.send_messages(list(messages), self._truncate_message, self._terminated, self.set_error)

    def _release_resources(self) -> None:
        self._writer.close()


class _CloudEventSink(KafkaSink):
    """Publishes each row of a view as a CloudEvent of type `event_type`."""

    event_type: str

    @abstractmethod
    def _read_pages(self, database: Database, after: int, until: int) -> OutboxPages:
        """Returns the rows that became known in (`after`, `until`]."""

    def _publish_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        for rows, completed_tick in self._read_pages(database, after, until):
            self._send_messages(self._build_messages(rows))
            yield completed_tick

    def _build_message_key(self) -> pl.Expr:
        """Returns an expression for the Kafka key: the policy id and the scope's path.

        The key omits the policy version, so that log compaction keeps only the newest version's message.
        """
        return pl.format("{}/{}", "policy_id", build_scope_path(col("_window")))

    def _build_messages(self, rows: pl.DataFrame) -> Iterable[Message]:
        """Returns one Kafka message for each of `rows`: a structured-mode CloudEvent with the row as its `data`."""
        attributes = pl.struct(
            specversion=pl.lit("1.0"),
            id="id",
            source=pl.lit(f"/coverage-engine/{quote(self.history.policy_id)}"),
            type=pl.lit(self.event_type),
            subject="key",
            time=format_timestamp_column(col("known_at")),
            datacontenttype=pl.lit("application/json"),
        )
        events = rows.select("id", "known_at", key=self._build_message_key(), data=to_json_lines(rows.drop("_window")))
        unclosed_object = attributes.struct.json_encode().str.head(-1)
        values = events.select(pl.concat_str(unclosed_object + ',"data":', col("data") + "}").cast(pl.Binary))
        return zip(events["key"].to_list(), values.to_series().to_list(), repeat(_STRUCTURED_MODE_HEADERS))

    def _truncate_message(self, message: Message, max_bytes: int) -> Iterator[Message]:
        """Yields `message` without the CloudEvent's `data`, then also without its `subject`."""
        key, value, headers = message
        event = json.loads(value) | {"omittedbytes": len(value)}
        del event["data"], event["datacontenttype"]
        yield key, encode_json(event), headers
        del event["subject"]
        yield key, encode_json(event), headers


class AssessmentSink(_CloudEventSink):
    """Publishes each assessment revision to Kafka as a CloudEvent."""

    event_type = "coverage.assessment.v1"

    def _read_pages(self, database: Database, after: int, until: int) -> OutboxPages:
        return iter_assessment_pages(database, self.history.history, after, until)


class FindingSink(_CloudEventSink):
    """Publishes each finding to Kafka as a CloudEvent."""

    event_type = "coverage.finding.v1"

    def _read_pages(self, database: Database, after: int, until: int) -> OutboxPages:
        return iter_finding_pages(database, self.history.history, after, until)

    def _build_message_key(self) -> pl.Expr:
        """Returns an expression for the Kafka key: that of the finding's scope, or else the policy id and `kind`."""
        return pl.coalesce(super()._build_message_key(), pl.concat_str("policy_id", "kind", separator="/"))

    def _build_messages(self, rows: pl.DataFrame) -> Iterable[Message]:
        return super()._build_messages(rows.with_columns(col("message").str.head(_MAX_FINDING_MESSAGE_CHARACTERS)))

    def _truncate_message(self, message: Message, max_bytes: int) -> Iterator[Message]:
        """Yields `message` with only the `records` that fit in `max_bytes`, then the base class's truncations."""
        key, value, headers = message
        event = json.loads(value)
        records, event["data"]["records"] = event["data"]["records"], []
        free_bytes = max_bytes - len(encode_json(event)) - len(key) - _FRAMING_BYTES
        cumulative_sizes = list(accumulate(len(encode_json(record)) + 1 for record in records))
        event["data"]["records"] = records[: bisect(cumulative_sizes, free_bytes)]
        yield key, encode_json(event), headers
        yield from super()._truncate_message(message, max_bytes)
