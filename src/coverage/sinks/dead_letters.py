"""Refused records as dead letters on a Kafka topic."""

from collections import defaultdict
from collections.abc import Iterator

from ..kafka.producer import Message, TopicWriter
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation
from ..logging_config import log_warning
from ..policy import Policy
from ..query.outbox_pages import Refusal, iter_refusal_pages
from ..timestamps import SECOND, format_timestamp
from .kafka import KafkaSink
from .source_messages import RecordKey, SourceMessage, SourceMessageReader

_MAX_TRUNCATED_HEADER_BYTES = 250  # a topic's name has at most 249


def _get_record_key(refusal: Refusal) -> RecordKey:
    """Returns the source offset and the content that identify the refused record within its partition."""
    return refusal.position, refusal.content or b""


class DeadLetterSink(KafkaSink):
    """Publishes each refused record with its original key and headers, and headers for its position and reason."""

    def __init__(self, output_key: str, policy: Policy, ledger: LedgerLocation, writer: TopicWriter) -> None:
        super().__init__(output_key, policy, ledger, writer)
        self._source_reader = SourceMessageReader(writer.client_factory, policy)

    def _publish_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        for refusals in iter_refusal_pages(database, self.history, after, until):
            originals = self._fetch_originals(refusals)
            formatted_ticks = {tick: format_timestamp(tick) for tick in {refusal.known_at for refusal in refusals}}
            self._send_messages(
                self._build_message(refusal, formatted_ticks[refusal.known_at], originals.get(refusal.record))
                for refusal in refusals
            )
            yield refusals[-1].known_at - SECOND

    def _fetch_originals(self, refusals: list[Refusal]) -> dict[int, SourceMessage]:
        """Fetches the source Kafka messages of `refusals`, by record number. Omits those no longer in their topic."""
        refusals_by_partition = defaultdict(list)
        for refusal in refusals:
            if refusal.partition is not None:
                refusals_by_partition[refusal.origin, refusal.partition].append(refusal)
        originals: dict[int, SourceMessage] = {}
        for (topic, partition), partition_refusals in refusals_by_partition.items():
            key_by_record = {refusal.record: _get_record_key(refusal) for refusal in partition_refusals}
            record_keys = set(key_by_record.values())
            messages = self._source_reader.fetch_messages(topic, partition, record_keys, self._terminated)
            originals |= {record: messages[key] for record, key in key_by_record.items() if key in messages}
            if missing_count := len(record_keys) - len(messages):
                log_warning("dead_letter_metadata_unavailable", topic=topic, partition=partition, count=missing_count)
        return originals

    def _build_message(self, refusal: Refusal, known_at: str, original: SourceMessage | None) -> Message:
        """Returns the dead letter for `refusal`, with the key, value and headers of `original` if it is available.

        Appends headers for the id, the refusal's kind and reason, the formatted `known_at` and the source position.
        """
        message_id = f"{self.history.policy_id}/v{self.history.policy_version}/refused/{refusal.record}"
        details: dict[str, object] = {
            "id": message_id,
            "kind": refusal.kind,
            "reason": refusal.reason,
            "known_at": known_at,
        }
        if refusal.partition is None:
            details |= {"file": refusal.origin, "row": refusal.position}
        else:
            details |= {"topic": refusal.origin, "partition": refusal.partition, "offset": refusal.position}
            details |= {} if original else {"omitted_metadata": "unavailable"}
        key, value, headers = original or SourceMessage(None, refusal.content or b"", [])
        engine_headers = [(name, str(detail)) for name, detail in details.items()]
        # A compacted topic rejects a message without a key.
        return message_id if key is None else key, value, [*headers, *engine_headers]

    def _truncate_message(self, message: Message, max_bytes: int) -> Iterator[Message]:
        """Yields `message` without its value, then also without its original key and headers."""
        key, value, headers = message
        omitted_bytes = ("omitted_bytes", str(len(value)))
        yield key, b"", [*headers, omitted_bytes]
        id_index = max(index for index, (name, _) in enumerate(headers) if name == "id")
        engine_headers = [
            (name, text.encode()[:_MAX_TRUNCATED_HEADER_BYTES].decode(errors="ignore"))
            for name, text in headers[id_index:]
        ]
        yield headers[id_index][1], b"", [*engine_headers, omitted_bytes, ("omitted_metadata", "too_large")]

    def _release_resources(self) -> None:
        super()._release_resources()
        self._source_reader.close()
