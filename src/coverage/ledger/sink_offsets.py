"""Each sink's offset in a history (table `outlets`), and the tick ranges that are not published (`quiet_spans`)."""

from ..policy.outputs import EVIDENCE_FIELDS_BY_OUTPUT
from .db.base import Database
from .history import History

_INSERT_OFFSET = "INSERT INTO outlets VALUES (?, ?, ?) ON CONFLICT (history, outlet)"


class SinkOffsetStore:
    """The sink offsets of one history. An offset is the last tick that the sink has published completely."""

    def __init__(self, database: Database, history_id: int) -> None:
        self._database, self._history_id = database, history_id

    def read_offsets(self) -> dict[str, int]:
        """Returns the offsets by sink name."""
        return dict(self._database.fetch_all("SELECT outlet, tick FROM outlets WHERE history = ?", (self._history_id,)))

    def initialize_offset(self, sink_name: str, tick: int) -> None:
        """Sets the offset to `tick`, unless the sink already has one."""
        self._database.execute(f"{_INSERT_OFFSET} DO NOTHING", (self._history_id, sink_name, tick))

    def save_offset(self, sink_name: str, tick: int) -> None:
        """Sets the offset of the sink `sink_name` to `tick`, inserting or replacing its row."""
        sql = f"{_INSERT_OFFSET} DO UPDATE SET tick = excluded.tick"
        self._database.execute(sql, (self._history_id, sink_name, tick))

    def delete_offset(self, sink_name: str) -> None:
        """Deletes the stored offset of the sink `sink_name`, if it has one."""
        self._database.execute("DELETE FROM outlets WHERE history = ? AND outlet = ?", (self._history_id, sink_name))


def list_suppressed_ranges(database: Database, history_id: int) -> list[tuple[int, int]]:
    """Returns the tick ranges (low, high] that a replay stored without publishing, in ascending order."""
    return database.fetch_all("SELECT low, high FROM quiet_spans WHERE history = ? ORDER BY low", (history_id,))


def begin_suppressed_range(database: Database, history: History, target_tick: int) -> None:
    """Records that sinks must not publish the ticks (`history.clock`, `target_tick`], which a replay will store.

    Any suppressed range that is still open is ended first.
    """
    end_suppressed_range(database, history, is_live=False)
    database.execute(
        "INSERT INTO quiet_spans VALUES (?, ?, ?, ?)", (history.history, history.clock, target_tick, False)
    )


def end_suppressed_range(database: Database, history: History, is_live: bool) -> None:
    """Marks the open range of unpublished ticks as ended, moves its end to `history.clock`, and deletes empty ranges.

    If `is_live` (the caller is a live worker), the end only moves forward: a worker that follows an interrupted replay
    reads the rest of the replay's input, which must not be published either.
    """
    needs_new_end = "NOT ended AND high < ?" if is_live else "(NOT ended OR high > ?)"
    with database.open_transaction():
        database.execute(
            f"UPDATE quiet_spans SET high = ? WHERE history = ? AND {needs_new_end}",
            (history.clock, history.history, history.clock),
        )
        database.execute("UPDATE quiet_spans SET ended = ? WHERE history = ? AND NOT ended", (True, history.history))
        database.execute("DELETE FROM quiet_spans WHERE history = ? AND high <= low", (history.history,))


def find_output_needing_evidence(database: Database, history_id: int, tick: int) -> str | None:
    """Returns the key of an `[output]` setting whose sink still needs the evidence up to `tick`, or None.

    A sink needs it if its messages include evidence fields and its offset is before `tick`, unless publishing is
    suppressed for all the ticks in between.
    """
    suppressed_ranges = list_suppressed_ranges(database, history_id)
    for sink_name, offset in SinkOffsetStore(database, history_id).read_offsets().items():
        output_key = sink_name.partition(" ")[0]
        is_suppressed = any(low <= offset and tick <= high for low, high in suppressed_ranges)
        if output_key in EVIDENCE_FIELDS_BY_OUTPUT and offset < tick and not is_suppressed:
            return output_key
    return None
