"""What every `SourceConnector` guarantees. A new connector adds a fixture class to `SOURCES`."""

import json
from contextlib import ExitStack, closing

import pytest

from coverage_engine import load_policy
from coverage_engine.clock import get_wall_clock
from coverage_engine.sources.partitioned.registry import create_connectors
from tests.helpers.services import KafkaTopic, wait_until

CONTRACT = 'kind = "cadence"\nwindow = "1m"\nallowed_lateness = "0s"'


class FileSource:
    tables = ""

    def __init__(self, workspace):
        self.path = workspace.write_file("app.jsonl", "")
        self.files = {"input": [self.path]}

    def append_records(self, records):
        with self.path.open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def remove_source(self):
        self.path.unlink()

    def recreate_source(self):
        self.remove_source()
        self.path.touch()


class TopicSource:
    def __init__(self, workspace):
        self.topic, self.files = KafkaTopic(1), {}
        self.tables = self.topic.format_policy_tables()

    def append_records(self, records):
        self.topic.send_records(records)

    def remove_source(self):
        self.topic.delete()

    def recreate_source(self):
        self.topic.recreate(1)


SOURCES = [FileSource, pytest.param(TopicSource, marks=pytest.mark.services)]


class PollRecorder:
    """Polls a connector of one partition, and keeps what it has returned."""

    def __init__(self, connector):
        self.connector, self.opened, self.offsets, self.lost, self.confirmed_ticks = connector, [], {}, [], []

    def poll_connector(self, is_paused=False):
        result = self.connector.poll(0.05, 1 << 20, set(self.opened) if is_paused else set())
        self.opened += result.opened
        self.lost += result.lost_ranges
        self.confirmed_ticks += result.confirmed_ticks.values()
        for _, lines in result.lines:
            assert set(lines["partition_name"]) == set(self.opened), "lines came before their partition was opened"
            for raw, offset in lines["raw", "offset"].iter_rows():
                assert json.loads(raw)["id"] not in self.offsets, "a record was returned twice"
                self.offsets[json.loads(raw)["id"]] = offset
        self.next_offset = next(iter(result.next_offsets.values()), None)
        return self

    def wait_for_record(self, id_):
        wait_until(lambda: id_ in self.poll_connector().offsets)
        return self

    def build_cursors(self, offset):
        (partition,) = self.opened
        return json.loads(json.dumps({partition: self.connector.build_cursor(partition, offset)}))


@pytest.fixture(params=SOURCES)
def source(workspace, request):
    """A source with the records 0 to 4."""
    source = request.param(workspace)
    source.append_records(make_records(range(5)))
    return source


@pytest.fixture
def open_connector(workspace, source):
    """A function from cursors to a `PollRecorder` of a new connector of `source`."""
    policy = load_policy(workspace.write_policy(CONTRACT, source.tables, 'settle = "0s"').policy)
    with ExitStack() as stack:

        def open_connector(cursors=None):
            (connector,) = create_connectors(policy, source.files, not source.files, cursors or {}, is_live=True)
            return PollRecorder(stack.enter_context(closing(connector)))

        yield open_connector


def make_records(ids):
    return [{"id": id_} for id_ in ids]


def test_records_come_once_in_order_with_rising_offsets(source, open_connector):
    recorder = open_connector().wait_for_record(4)
    source.append_records(make_records([5, 6]))
    offsets = list(recorder.wait_for_record(6).offsets.values())
    assert list(recorder.offsets) == list(range(7))
    assert offsets == sorted(set(offsets))
    assert recorder.next_offset > offsets[-1]
    assert recorder.lost == []


def test_tick_is_confirmed_only_after_its_records_and_never_past_the_wall_clock(open_connector):
    recorder = open_connector()
    wait_until(lambda: recorder.poll_connector().confirmed_ticks)
    assert list(recorder.offsets) == list(range(5))
    assert max(recorder.confirmed_ticks) <= get_wall_clock()


def test_cursor_continues_at_any_record(source, open_connector):
    first = open_connector().wait_for_record(4)
    source.append_records(make_records([5]))
    for offset, expected_ids in ((first.offsets[2], [2, 3, 4, 5]), (first.next_offset, [5])):
        second = open_connector(first.build_cursors(offset)).wait_for_record(5)
        assert list(second.offsets) == expected_ids
        assert second.lost == []


def test_paused_partition_is_not_read_until_it_is_resumed(source, open_connector):
    recorder = open_connector().wait_for_record(4).poll_connector(is_paused=True)
    source.append_records(make_records([5]))
    for _ in range(5):
        recorder.poll_connector(is_paused=True)
    assert 5 not in recorder.offsets
    assert list(recorder.wait_for_record(5).offsets) == list(range(6))


def test_recreated_source_is_a_gap_and_is_read_from_its_beginning(source, open_connector):
    first = open_connector().wait_for_record(4)
    cursors = first.build_cursors(first.next_offset)
    source.recreate_source()
    source.append_records(make_records(range(10, 20)))
    second = open_connector(cursors).wait_for_record(19)
    assert list(second.offsets) == list(range(10, 20))
    (lost,) = second.lost
    assert lost.first_offset <= second.offsets[10]


def test_absent_source_confirms_nothing_and_names_the_cause(source, open_connector):
    first = open_connector().wait_for_record(4)
    cursors = first.build_cursors(first.next_offset)
    source.remove_source()
    second = open_connector(cursors)
    assert "Cannot read" in wait_until(lambda: second.poll_connector().connector.get_status().outage)
    assert second.confirmed_ticks == []
