"""The base class of sinks that read the ledger as an outbox, from a stored offset."""

import time
from abc import abstractmethod
from collections.abc import Iterator

from ..ledger.db.base import Database
from ..ledger.db.connect import LedgerLocation
from ..ledger.history import History
from ..ledger.sink_offsets import SinkOffsetStore, list_suppressed_ranges
from ..timestamps import MIN_TIMESTAMP
from .background_task import BackgroundTask

_SAVE_INTERVAL_SECONDS = 1.0  # what was sent since the last save is sent again after a crash
_IDLE_SAVE_INTERVAL_SECONDS = 60.0


class OutboxSink(BackgroundTask):
    """Publishes one history tick by tick, at least once. A new sink starts at the history's clock.

    With `publishes_backfills` it starts at the beginning of the history instead, and suppresses no tick.
    """

    def __init__(self, name: str, ledger: LedgerLocation, publishes_backfills: bool = False) -> None:
        super().__init__(name, ledger)
        self._publishes_backfills = publishes_backfills
        self.offset = MIN_TIMESTAMP
        """The last tick that has been published completely."""
        self._saved_offset = self._committed_clock = MIN_TIMESTAMP
        self._saved_at = time.monotonic()
        self._has_sent_since_save = False
        self._suppressed_ranges: list[tuple[int, int]] = []

    @abstractmethod
    def _publish_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        """Publishes the ticks in (`after`, `until`]. After each delivery, yields the last tick that is complete."""

    def _skip_range(self, database: Database, after: int, until: int) -> Iterator[int]:
        """Processes the suppressed ticks in (`after`, `until`] without publishing them. Does nothing by default.

        An override yields the last completed tick after each batch.
        """
        return iter(())

    def register_history(self, database: Database, history: History) -> None:
        """Sets `history`, stores the initial offset if the sink is new, and loads the suppressed tick ranges."""
        super().register_history(database, history)
        self._committed_clock = history.clock
        initial_offset = MIN_TIMESTAMP if self._publishes_backfills else history.clock
        SinkOffsetStore(database, history.history).initialize_offset(self.name, initial_offset)
        if not self._publishes_backfills:
            self._suppressed_ranges = list_suppressed_ranges(database, history.history)

    def on_commit(self, clock: int) -> None:
        """Starts to publish up to `clock`, the last tick that the ledger has committed."""
        self._committed_clock = clock
        self.request_poll()

    def _restore_state(self, database: Database) -> None:
        self._saved_offset = SinkOffsetStore(database, self.history.history).read_offsets()[self.name]
        self.offset = max(self.offset, self._saved_offset)

    def _process_pending(self, database: Database) -> Iterator[None]:
        """Publishes or skips the ticks from `offset` to the committed clock. Yields after each delivery."""
        clock, is_last_poll = self._committed_clock, self._drain_requested.is_set()
        while self.offset < clock:
            until, is_suppressed = self._find_next_range(clock)
            process_range = self._skip_range if is_suppressed else self._publish_range
            for completed_tick in process_range(database, self.offset, until):
                self.offset, self._has_sent_since_save = max(self.offset, completed_tick), True
                self._save_offset_if_due(database)
                yield
            self.offset = until
        self._save_offset_if_due(database, force=is_last_poll)

    def _find_next_range(self, clock: int) -> tuple[int, bool]:
        """Returns the end of the range that starts at the offset (at most `clock`), and whether it is suppressed."""
        for range_after, range_until in self._suppressed_ranges:
            if range_until > self.offset:
                is_suppressed = range_after <= self.offset
                return min(range_until if is_suppressed else range_after, clock), is_suppressed
        return clock, False

    def _save_offset_if_due(self, database: Database, force: bool = False) -> None:
        """Stores `offset` in the ledger if it has advanced, and the save interval has elapsed or `force` is set."""
        interval_seconds = _SAVE_INTERVAL_SECONDS if self._has_sent_since_save else _IDLE_SAVE_INTERVAL_SECONDS
        is_due = force or time.monotonic() - self._saved_at > interval_seconds
        if is_due and self.offset > self._saved_offset:
            SinkOffsetStore(database, self.history.history).save_offset(self.name, self.offset)
            self._saved_offset, self._saved_at, self._has_sent_since_save = self.offset, time.monotonic(), False
