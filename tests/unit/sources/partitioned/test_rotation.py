"""A followed file through rotations of each style, in process: every line is read, or lies in a reported gap."""

import gzip
import json
import os
import random
import shutil

import pytest
import xxhash
from backports import zstd

from coverage_engine import load_policy
from coverage_engine.sources.partitioned import file_tail, log_reader
from coverage_engine.sources.partitioned.file_tail import FileTailConnector

RULES = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "0s"'
GAP = "gap"
BANNER = '{"banner": true}\n'


class TailedLog:
    """A log, its writer, and a source whose output is collected in `read_ids`."""

    def __init__(self, workspace, banner=""):
        self.policy, self.directory, self.banner = (
            load_policy(workspace.write_policy(RULES).policy),
            workspace.directory,
            banner,
        )
        self.log = workspace.write_file("app.jsonl", banner)
        self.partition, self.cursors, self.connector, self.read_ids = str(self.log.resolve()), {}, None, []

    def append_records(self, *ids):
        with self.log.open("a") as file:
            file.writelines(json.dumps({"id": id_}) + "\n" for id_ in ids)

    def get_rotation(self, ending):
        return self.directory / f"app.jsonl{ending}"

    def rotate_file(self, ending=None, copy=False, compress=None):
        """Without `ending`, shift the numbers as logrotate does."""
        if ending is None:
            ending = ".1"
            for file in sorted(self.directory.glob("app.jsonl.*"), key=lambda file: -int(file.suffixes[1][1:])):
                file.rename(self.get_rotation(f".{int(file.suffixes[1][1:]) + 1}{''.join(file.suffixes[2:])}"))
        rotated = self.get_rotation(ending)
        (shutil.copyfile if copy else os.rename)(self.log, rotated)
        self.log.write_text(self.banner)
        if compress:
            compressed = {".gz": gzip, ".zst": zstd}[compress].compress(rotated.read_bytes())
            self.get_rotation(ending + compress).write_bytes(compressed)
            rotated.unlink()

    def poll(self, budget=1 << 16):
        self.connector = self.connector or FileTailConnector(self.policy, ["input"], self.log, self.cursors)
        result = self.connector.poll(0, budget, set())
        for _, lines in result.lines:
            self.lines = lines
            texts = [text for text in lines["text"] if "banner" not in text]
            self.read_ids += [json.loads(text)["id"] if text.endswith("}") else text[:9] for text in texts]
        self.read_ids += [GAP] * len(result.lost_ranges)
        self.offset = result.next_offsets[self.partition]
        return result

    def read_all(self, budget=1 << 16):
        for _ in range(10_000):
            if not (result := self.poll(budget)).has_more:
                return result
        raise AssertionError("The source never caught up")

    def stop_connector(self, offset=None):
        if self.connector:
            cursor = self.connector.build_cursor(self.partition, self.offset if offset is None else offset)
            self.cursors = json.loads(json.dumps({self.partition: cursor}))
            self.connector.close()
        self.connector = None


@pytest.fixture(params=["", BANNER], ids=["plain", "banner"])
def tailed_log(workspace, request):
    tailed_log = TailedLog(workspace, request.param)
    yield tailed_log
    tailed_log.stop_connector()


@pytest.fixture(params=["live", "down"])
def interrupt(tailed_log, request):
    """Read all that there is, then leave the source open or stop it."""
    return lambda: (tailed_log.read_all(), request.param == "down" and tailed_log.stop_connector())


@pytest.mark.parametrize("compress", [None, ".gz", ".zst"])
@pytest.mark.parametrize("endings", [[None] * 3, ["-20260101", "-20260102", "-20260109"], [".1", ".2", ".3"]])
def test_several_renames_are_read_in_order(tailed_log, interrupt, endings, compress):
    tailed_log.append_records(0)
    interrupt()
    for index, ending in enumerate(endings, start=1):
        tailed_log.append_records(index)
        tailed_log.rotate_file(ending, compress=compress)
        if ending:  # the file system's clock is coarse
            later = tailed_log.log.stat().st_mtime + index
            os.utime(tailed_log.get_rotation(ending + (compress or "")), (later, later))
    tailed_log.append_records(4)
    tailed_log.read_all()
    assert [id_ for id_ in tailed_log.read_ids if id_ != GAP] == [0, 1, 2, 3, 4]
    assert GAP not in tailed_log.read_ids


def test_rotations_from_before_the_first_start_are_not_read(tailed_log, interrupt):
    tailed_log.append_records("old")
    tailed_log.rotate_file()
    interrupt()
    tailed_log.append_records(1)
    tailed_log.rotate_file(compress=".gz")
    tailed_log.append_records(2)
    tailed_log.read_all()
    assert tailed_log.read_ids == [1, 2]


@pytest.mark.parametrize("first_ids", [[], [0], list(range(-100, 1))])
def test_a_copy_is_read_and_the_moment_before_the_truncation_is_a_gap(tailed_log, interrupt, first_ids):
    tailed_log.append_records(*first_ids)
    interrupt()
    tailed_log.append_records(1)
    tailed_log.rotate_file(copy=True)
    tailed_log.append_records(*range(2, 200))
    tailed_log.read_all()
    seen = tailed_log.read_ids[tailed_log.read_ids.index(1) :]
    assert seen == [1, GAP, *range(2, 200)]
    assert [id_ for id_ in tailed_log.read_ids if id_ != GAP] == [*first_ids, *range(1, 200)]


def test_a_copy_that_ends_before_the_cursor_is_not_read_again(tailed_log, interrupt):
    tailed_log.append_records(*range(6000))
    shutil.copyfile(tailed_log.log, tailed_log.get_rotation(".tmp"))
    tailed_log.append_records(6000)
    interrupt()
    shutil.copyfile(tailed_log.get_rotation(".tmp"), tailed_log.get_rotation(".1"))
    tailed_log.log.write_text("")
    tailed_log.append_records(6001)
    tailed_log.read_all()
    assert tailed_log.read_ids == [*range(6001), GAP, 6001]


def test_a_backup_copy_changes_nothing(tailed_log, interrupt):
    tailed_log.append_records(0)
    interrupt()
    tailed_log.append_records(1)
    shutil.copyfile(tailed_log.log, tailed_log.get_rotation(".1"))
    tailed_log.append_records(2)
    tailed_log.read_all()
    assert tailed_log.read_ids == [0, 1, 2]


@pytest.mark.parametrize(
    ("deleted", "expected"), [(".3", [0, GAP, 2, 3, 4]), (".2", [0, 1, GAP, 3, 4]), (".1", [0, 1, 2, GAP, 4])]
)
def test_a_deleted_rotation_is_a_gap_at_its_position(tailed_log, deleted, expected):
    tailed_log.append_records(0)
    tailed_log.read_all()
    tailed_log.stop_connector()
    for index in (1, 2, 3):
        tailed_log.append_records(index)
        tailed_log.rotate_file()
    tailed_log.append_records(4)
    tailed_log.get_rotation(deleted).unlink()
    tailed_log.read_all()
    assert tailed_log.read_ids == expected


def test_a_damaged_rotation_is_a_gap(tailed_log, interrupt):
    tailed_log.append_records(0)
    interrupt()
    tailed_log.rotate_file()
    tailed_log.append_records(1)
    tailed_log.rotate_file(compress=".gz")
    tailed_log.get_rotation(".1.gz").write_bytes(b"\x1f\x8b damaged")
    tailed_log.append_records(2)
    tailed_log.read_all()
    assert tailed_log.read_ids == [0, GAP, 2]


def test_a_gap_is_reported_again_only_if_its_cursor_was_not_passed(tailed_log):
    tailed_log.append_records(0)
    tailed_log.read_all()
    tailed_log.stop_connector()
    offset_before = tailed_log.offset
    tailed_log.log.write_text("")
    tailed_log.read_all()
    tailed_log.stop_connector(offset_before)
    tailed_log.read_all()
    tailed_log.stop_connector()
    tailed_log.read_all()
    assert tailed_log.read_ids == [0, GAP, GAP]


def test_a_cursor_within_a_poll_resumes_at_its_line(tailed_log):
    tailed_log.append_records(0, 1, 2)
    tailed_log.read_all()
    tailed_log.stop_connector(tailed_log.lines["offset"][-1])
    tailed_log.rotate_file(compress=".gz")
    tailed_log.read_all()
    assert tailed_log.read_ids == [0, 1, 2, 2]


def test_an_absent_file_holds_the_clock_until_it_is_back(tailed_log, interrupt, monkeypatch, tmp_path_factory):
    tailed_log.append_records(0)
    interrupt()
    a_minute_later = file_tail.get_wall_clock() + 60_000_000
    monkeypatch.setattr(file_tail, "get_wall_clock", lambda: a_minute_later)
    for absent in (tailed_log.log, tailed_log.directory):
        elsewhere = absent.rename(tmp_path_factory.mktemp("elsewhere") / "moved")
        assert not tailed_log.read_all().confirmed_ticks
        assert "No such file or directory" in tailed_log.connector.get_status().outage
        elsewhere.rename(absent)
    tailed_log.append_records(1)
    assert tailed_log.read_all().confirmed_ticks
    assert tailed_log.connector.get_status().outage is None
    assert tailed_log.read_ids == [0, 1]


def test_the_old_file_is_read_until_the_writer_begins_the_new_one(tailed_log):
    tailed_log.banner = ""
    with tailed_log.log.open("a", buffering=1) as writer:
        tailed_log.read_all()
        tailed_log.rotate_file()
        tailed_log.read_all()
        writer.write('{"id": 1}\n')
        tailed_log.append_records(2)
        tailed_log.read_all()
        writer.write('{"id": "too late"}\n')
    tailed_log.read_all()
    assert tailed_log.read_ids == [1, 2, GAP]


def test_range_of_nul_bytes_is_skipped(tailed_log, interrupt):
    with tailed_log.log.open("r+b", buffering=0) as writer:  # no O_APPEND
        writer.seek(1 << 20)
        for index in range(3):
            writer.write(b'{"id": %d}\n' % index)
            interrupt()
            tailed_log.rotate_file(copy=True)
    assert [id_ for id_ in tailed_log.read_ids if id_ != GAP] == [0, 1, 2]


def test_a_line_over_the_limit_is_one_refused_record(tailed_log, monkeypatch):
    monkeypatch.setattr(log_reader, "MAX_LINE_BYTES", 100_000)
    tailed_log.append_records(0, "x" * 300_000, 1)
    reasons = []
    while not tailed_log.read_ids or tailed_log.read_ids[-1] != 1:
        reasons += [lines["unreadable"][0] for _, lines in tailed_log.poll(4096).lines if "unreadable" in lines]
    tailed_log.stop_connector()
    tailed_log.append_records(2)
    tailed_log.read_all()
    assert tailed_log.read_ids == [0, '{"id": "x', 1, 2]
    assert "longer than the limit" in reasons[0]


def test_a_cursor_without_a_checksum_continues(workspace):
    tailed_log = TailedLog(workspace)
    tailed_log.append_records(0, 1)
    head = xxhash.xxh3_128_hexdigest(b'{"id": 0}')
    tailed_log.cursors = {tailed_log.partition: {"offset": 110, "head": head, "bytes": 10}}
    tailed_log.rotate_file()
    tailed_log.append_records(2)
    tailed_log.rotate_file()
    tailed_log.append_records(3)
    tailed_log.read_all()
    tailed_log.stop_connector()
    assert tailed_log.read_ids == [1, 2, 3]


@pytest.mark.parametrize("seed", [121, 276, *range(int(os.environ.get("EXAMPLES", "10")))])
def test_every_line_is_read_in_order_or_lies_in_a_gap(tailed_log, seed):
    rng, count = random.Random(seed), 0
    copy, compress, is_dated = rng.random() < 0.3, rng.choice([None, ".gz"]), rng.random() < 0.3
    keep = rng.choice([1, 2, 100])
    tailed_log.read_all()
    for step in range(60):
        action = rng.choice(["append", "append", "rotate", "poll", "drain", "stop"])
        if action == "append":
            tailed_log.append_records(count)
            count += 1
        elif action == "rotate":
            tailed_log.rotate_file(f"-{20260100 + step}" if is_dated else None, copy, compress)
            rotations = sorted(tailed_log.directory.glob("app.jsonl?*"), reverse=is_dated)
            for file in rotations[keep:]:
                file.unlink()
        else:
            {"poll": lambda: tailed_log.poll(16), "drain": tailed_log.read_all, "stop": tailed_log.stop_connector}[
                action
            ]()
    tailed_log.append_records(count)
    tailed_log.read_all()
    expected, is_in_gap = 0, False
    for id_ in tailed_log.read_ids:
        if id_ != GAP:
            assert id_ == expected or (is_in_gap and id_ > expected), f"{id_} is out of place in {tailed_log.read_ids}"
            expected = id_ + 1
        is_in_gap = id_ == GAP
    assert expected == count + 1
    if keep == 100:
        assert [id_ for id_ in tailed_log.read_ids if id_ != GAP] == list(range(count + 1))
