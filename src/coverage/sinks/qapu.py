"""The responses of the Qapu window service: window.ready.v1 for a committed event, and window.failed.v1 otherwise."""

import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import polars as pl
from polars import col

from ..clock import get_wall_clock
from ..columnar.frames import concat_frames, get_column_or_null
from ..core.records import Disposition
from ..core.windows import TumblingWindows
from ..errors import CoverageError
from ..kafka.producer import Message, TopicWriter
from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation
from ..ledger.state_backend import LedgerStateBackend
from ..logging_config import log_warning
from ..policy import Policy
from ..policy.outputs import find_qapu_contract
from ..timestamps import MINUTE, cast_to_datetime, floor_to_tick, format_timestamp_column
from .kafka import KafkaSink, encode_json

WRITE_TIMEOUT_SECONDS = 5.0
# A write begins each second, so the stalled one may have begun a second after an event was fetched.
_MIN_STALL_SECONDS = WRITE_TIMEOUT_SECONDS - 1
_WATCHDOG_INTERVAL_SECONDS = 0.1
_FIRST_STATE_VERSION = 6
_EVENTS_PER_BATCH = 20_000
_MAX_TRUNCATED_FIELD_BYTES = 256
_WRITE_STEP = "aggregation_write"
_CALCULATION_STEP = "aggregation_calculation"
_ERROR_CODE_BY_DISPOSITION = {
    Disposition.INVALID.value: "WINDOW_INVALID_EVENT",
    Disposition.CLOCK_SKEW.value: "WINDOW_CLOCK_SKEW",
    Disposition.COLLISION.value: "WINDOW_ID_COLLISION",
}
_EVENT_SCHEMA = {
    **dict.fromkeys(("type", "subject", "trace_id", "context", "state_version", "reason", "origin"), pl.String),
    **dict.fromkeys(("occurred_at", "consumed_at", "partition", "position"), pl.Int64),
}


def _encode_json_object(**members: pl.Expr) -> pl.Expr:
    """Returns an expression for the text of a JSON object, with one member for each keyword argument."""
    return pl.struct(value.alias(name) for name, value in members.items()).struct.json_encode()


class QapuMessageBuilder:
    """Builds the Qapu window service's responses to events, as frames with the columns id, key and value."""

    def __init__(self, policy: Policy) -> None:
        rules = find_qapu_contract(policy.contracts)
        assert rules and rules.window_length
        self._windows = TumblingWindows(rules.window_length, rules.window_timezone or policy.timezone)
        self._event_types = rules.types
        self._contract_flags = [f"for:{contract.id}" for contract in policy.contracts]

    def select_events(self, records: pl.DataFrame) -> pl.DataFrame:
        """Returns the `records` that require a response, with the columns that a response is built from.

        Those are the relevant records of the contract's event types that have a `subject` and an `occurred_at`.
        `window_count` is the number of contracts that match the record.
        """
        is_counted = [get_column_or_null(records, flag, pl.Boolean).fill_null(False) for flag in self._contract_flags]
        events = records.select(
            *(get_column_or_null(records, name, dtype) for name, dtype in _EVENT_SCHEMA.items()),
            "disposition",
            window_count=pl.sum_horizontal(is_counted),
        )
        return events.filter(
            col("disposition") != Disposition.IRRELEVANT,
            col("type").cast(pl.String).is_in(self._event_types) if self._event_types else True,
            pl.all_horizontal(col("subject", "occurred_at").is_not_null()),
        )

    def build_responses(self, events: pl.DataFrame) -> pl.DataFrame:
        """Returns a response for each of the committed `events`, in the same order.

        Accepted and duplicate events get window.ready.v1. Refused events get window.failed.v1.
        """
        events, is_counted = events.with_row_index(), col("disposition") <= Disposition.DUPLICATE
        ready, refused = self._build_ready_responses(events.filter(is_counted)), events.filter(~is_counted)
        if refused.is_empty():
            return ready
        reason = col("reason").fill_null("its device_id and stream_id already belong to other content")
        error_code = col("disposition").replace_strict(_ERROR_CODE_BY_DISPOSITION)
        failed = self.build_failed_responses(refused, _CALCULATION_STEP, error_code, "The event was refused: " + reason)
        return pl.concat([ready, failed]).sort("index")

    def _build_ready_responses(self, events: pl.DataFrame) -> pl.DataFrame:
        """Returns a window.ready.v1 response for each of `events`, with its `state_version` incremented."""
        incoming_version = col("state_version").cast(pl.Int32, strict=False).cast(pl.Int64)
        data = _encode_json_object(
            current_stage=pl.lit("windowed"),
            state_version=(incoming_version + 1).fill_null(_FIRST_STATE_VERSION),
            window_slot=self._format_window_start(),
            window_size_min=pl.lit(self._windows.length // MINUTE),
            windows_updated=col("window_count"),
        )
        return _build_envelopes(events, "ready", pl.lit("ready"), data, pl.lit("null"))

    def build_failed_responses(
        self, events: pl.DataFrame, failed_step: str, error_code: pl.Expr, error_message: pl.Expr
    ) -> pl.DataFrame:
        """Returns a window.failed.v1 response for each of `events`, reporting the given step, code and message."""
        error = _encode_json_object(
            failed_stage=pl.lit("window"),
            error_code=error_code,
            error_message=error_message,
            failed_at=format_timestamp_column(pl.lit(floor_to_tick(get_wall_clock()))),
        )
        data = _encode_json_object(window_slot=self._format_window_start(), failed_step=pl.lit(failed_step))
        return _build_envelopes(events, "failed", error_code, data, error)

    def _format_window_start(self) -> pl.Expr:
        """Returns an expression for the formatted start time of the window that contains `occurred_at`."""
        return format_timestamp_column(self._windows.get_start(col("occurred_at")))


def _build_envelopes(
    events: pl.DataFrame, outcome: str, id_suffix: pl.Expr, data: pl.Expr, error: pl.Expr
) -> pl.DataFrame:
    """Returns a `window.{outcome}.v1` response for each of `events`. `data` and `error` are JSON texts."""
    now = pl.lit(get_wall_clock(), pl.Int64)
    meta = _encode_json_object(
        trace_id=col("trace_id"),
        producer_service=pl.lit("window-service"),
        produced_at=cast_to_datetime(now).dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ"),
        process_ms=((now - col("consumed_at")) // 1_000).clip(lower_bound=0).fill_null(0),
    )
    context = pl.when(col("context").str.starts_with("{")).then("context").otherwise(pl.lit("null"))
    members = (f'{{"event":"window.{outcome}.v1","meta":' + meta, ',"context":' + context, ',"data":' + data)
    return events.select(
        get_column_or_null(events, "index", pl.UInt32),
        id=pl.concat_str("origin", "partition", "position", id_suffix, separator="/", ignore_nulls=True),
        key="subject",
        value=pl.concat_str(*members, ',"error":' + error + "}").cast(pl.Binary),
    )


class QapuSink(KafkaSink):
    """Publishes a Qapu ready or failed response for each committed event. Implements `RecordObserverFactory`."""

    def __init__(self, output_key: str, policy: Policy, ledger: LedgerLocation, writer: TopicWriter) -> None:
        super().__init__(output_key, policy, ledger, writer)
        self.message_builder = QapuMessageBuilder(policy)
        self.send_lock = threading.RLock()
        """Held while sending, so that an event's window.failed.v1 never follows its window.ready.v1."""

    def _publish_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        backend = LedgerStateBackend(database, self.history.history)
        steps = [step for step in backend.list_steps_after(after) if step <= until]
        for step, records in backend.read_evidence(steps):
            if records["known_at"][0] <= after:
                records = records.filter(col("known_at") > after)
            for events in self.message_builder.select_events(records).iter_slices(_EVENTS_PER_BATCH):
                self.send_responses(self.message_builder.build_responses(events))
                yield after
            yield step

    def send_responses(self, responses: pl.DataFrame) -> None:
        """Blocks until the broker has acknowledged all `responses`. May be called from any thread."""
        headers = ([("id", response_id)] for response_id in responses["id"].to_list())
        with self.send_lock:
            self._send_messages(zip(responses["key"].to_list(), responses["value"].to_list(), headers, strict=True))

    def _truncate_message(self, message: Message, max_bytes: int) -> Iterator[Message]:
        """Yields two successively smaller versions of `message`, each with the header `truncated`.

        The first sets to null each field of `meta`, `context` and `error` (except `device_id`) whose JSON exceeds
        `_MAX_TRUNCATED_FIELD_BYTES`. The second also reduces `context` to `device_id` and `stream_id`. `max_bytes` is
        unused here: the caller sends the first version that fits.
        """
        key, value, headers = message
        response, headers = json.loads(value), [*headers, ("truncated", "true")]
        for section in filter(None, (response["meta"], response["context"], response["error"])):
            for name, field in section.items():
                if name != "device_id" and len(encode_json(field)) > _MAX_TRUNCATED_FIELD_BYTES:
                    section[name] = None
        yield key, encode_json(response), headers
        response["context"] = {name: (response["context"] or {}).get(name) for name in ("device_id", "stream_id")}
        yield key, encode_json(response), headers

    def start_observer(self, get_stall_start: Callable[[], float | None]) -> "WriteTimeoutWatchdog":
        return WriteTimeoutWatchdog(self, get_stall_start)

    def _release_resources(self) -> None:
        with self.send_lock:
            super()._release_resources()


class _FetchedBatch(NamedTuple):
    """Uncommitted records of one partition, and the time at which they were fetched."""

    fetched_at: float
    """In seconds of the monotonic clock."""
    records: pl.DataFrame


class WriteTimeoutWatchdog:
    """A `RecordObserver` that sends window.failed.v1 for the events that the ledger does not commit in time."""

    def __init__(self, sink: QapuSink, get_stall_start: Callable[[], float | None]) -> None:
        self._sink, self._get_stall_start = sink, get_stall_start
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._uncommitted_by_partition: dict[str, deque[_FetchedBatch]] = defaultdict(deque)
        threading.Thread(target=self._monitor_writes, name="write timeout", daemon=True).start()

    def on_fetch(self, partition: str, records: pl.DataFrame) -> None:
        """Tracks the `records` fetched from `partition` as uncommitted."""
        with self._lock:
            self._uncommitted_by_partition[partition].append(_FetchedBatch(time.monotonic(), records))

    def on_commit(self, cursors: dict[str, Any]) -> None:
        """Stops tracking the records that precede their partition's committed offset in `cursors`."""
        with self._lock:
            for partition, cursor in cursors.items():
                batches = self._uncommitted_by_partition[partition]
                next_offset = cursor.get("base_offset", 0) + cursor["offset"]
                while batches and batches[0].records["offset"][0] < next_offset:
                    fetched_at, records = batches.popleft()
                    if uncommitted_count := records.height - records["offset"].search_sorted(next_offset):
                        batches.appendleft(_FetchedBatch(fetched_at, records.tail(uncommitted_count)))

    def on_failure(self, was_writing: bool, timeout_seconds: float) -> None:
        """Sends window.failed.v1 for all uncommitted events, blocking for at most `timeout_seconds`.

        `was_writing` selects the error code: a database error if True, otherwise a calculation error.
        """
        if was_writing:
            failure = (_WRITE_STEP, "WINDOW_DB_ERROR", "Database write failed")
        else:
            failure = (_CALCULATION_STEP, "WINDOW_CALCULATION_FAILED", "Window calculation failed")
        sender = threading.Thread(target=self._send_failures, args=(time.monotonic(), *failure), daemon=True)
        sender.start()
        sender.join(timeout_seconds)  # the broker may be unavailable too

    def close(self) -> None:
        self._closed.set()

    def _monitor_writes(self) -> None:
        """Polls for a stalled ledger write until `close`, and sends window.failed.v1 for the events that time out."""
        message = f"Database write timed out after {WRITE_TIMEOUT_SECONDS * 1_000:.0f}ms"
        while not self._closed.wait(_WATCHDOG_INTERVAL_SECONDS):
            stall_start, now = self._get_stall_start(), time.monotonic()
            stall_seconds = 0 if stall_start is None else now - stall_start
            if stall_seconds > _MIN_STALL_SECONDS:
                max_fetched_at = now if stall_seconds > WRITE_TIMEOUT_SECONDS else now - WRITE_TIMEOUT_SECONDS
                self._send_failures(max_fetched_at, _WRITE_STEP, "WINDOW_DB_TIMEOUT", message)

    def _pop_uncommitted_records(self, max_fetched_at: float) -> list[pl.DataFrame]:
        """Removes and returns the uncommitted records fetched at or before `max_fetched_at` (monotonic seconds)."""
        frames = []
        with self._lock:
            for batches in self._uncommitted_by_partition.values():
                while batches and batches[0].fetched_at <= max_fetched_at:
                    frames.append(batches.popleft().records)
        return frames

    def _send_failures(self, max_fetched_at: float, failed_step: str, error_code: str, error_message: str) -> None:
        """Sends window.failed.v1, once, for each uncommitted event that was fetched by `max_fetched_at`."""
        builder = self._sink.message_builder
        with self._sink.send_lock:
            if not (frames := self._pop_uncommitted_records(max_fetched_at)):
                return
            events = builder.select_events(concat_frames(frames))
            responses = builder.build_failed_responses(events, failed_step, pl.lit(error_code), pl.lit(error_message))
            try:
                self._sink.send_responses(responses)
                log_warning("window_failed", error_code=error_code, events=events.height)
            except CoverageError as error:
                log_warning("window_failure_not_sent", error_code=error_code, events=events.height, cause=str(error))
