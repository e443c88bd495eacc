"""Checks a history against the records that were produced. It shares no code with the engine."""

from dataclasses import dataclass, field

WINDOW_SECONDS = 10


@dataclass
class ProducedRecords:
    """Every record that a producer has durably written, whether or not a fault removed it later."""

    records: dict = field(default_factory=dict)
    """By id: the record, and the epoch second at which it was written."""

    def add_record(self, record, written_at):
        self.records[record["id"]] = record, written_at

    def list_whole_scopes(self, first_second):
        """Return the (contract, group, window start) of each scope whose expected records were all produced."""
        seconds_by_window, documents_by_batch, sizes = {}, {}, {}
        for record, _ in self.records.values():
            second = int(record["occurredAt"])
            if record["type"] == "Reading":
                window = second - second % WINDOW_SECONDS
                seconds_by_window.setdefault((record["subject"], window), set()).add(second)
            elif record["type"] == "Receipt":
                documents_by_batch.setdefault(record["batch"], set()).add(record["subject"])
            else:
                sizes[record["batch"]] = record["count"]
        windows = {
            ("readings", device, window)
            for (device, window), seconds in seconds_by_window.items()
            if seconds >= set(range(max(window, first_second), window + WINDOW_SECONDS))
        }
        batches = {
            ("batches", batch, None) for batch, size in sizes.items() if len(documents_by_batch.get(batch, ())) == size
        }
        return windows | batches


def find_false_verdicts(whole_scopes, stable_revisions):
    """Return those of `stable_revisions`, each a scope and its verdict, that contradict what was produced."""
    return [
        (scope, verdict)
        for scope, verdict in stable_revisions
        if verdict == ("incomplete" if scope in whole_scopes else "complete")
    ]


def find_unaccounted_records(production, counted_ids, gaps):
    """Return the ids of the records that were neither counted nor written within one of `gaps`, in epoch seconds."""
    return [
        id_
        for id_, (_, written_at) in production.records.items()
        if id_ not in counted_ids and not any(low <= written_at <= high for low, high in gaps)
    ]
