"""`reassess` gives the results of a fresh replay, or reports why it cannot; `diff` compares the two versions."""

import json

import pytest

from coverage_engine import CoverageError, UsageError, diff, load_policy, prune, reassess, revoke, waive
from coverage_engine.jobs.runner import JobRunner
from tests.helpers.audit import (
    DATABASES,
    READINGS_CONTRACT,
    copy_example,
    edit_policy,
    export_version,
    fetch_rows,
    get_verification_errors,
    use_database,
)
from tests.helpers.workspace import format_time_offset, frame_to_dicts, make_event

BATCH_CONTRACT = """kind = "population"\ndeclared_by = "Declared"\ngroup_by = "data.batch"\nallowed_lateness = "1m"
outcomes = { done = "Done" }\n"""
MIXED_RECORDS = [
    make_event(
        "d", None, 0, type="Declared", data={"batch": "b"}, deadline=format_time_offset(50), subjects=["a", "b", "c"]
    ),
    *(
        make_event(
            f"e{index}",
            "abc"[index % 3],
            9 * index,
            11 * index,
            type="Done",
            data={"batch": "b"},
            site="xy"[index % 2],
            v=index,
            session=index // 5,
        )
        for index in range(12)
    ),
    make_event("e1", "a", 9, 140, type="Done", data={"batch": "b"}, site="x", v=1),
    make_event("no batch", "a", 141, type="Done", site="x", v=1),
    make_event("bad value", "a", 142, type="Done", data={"batch": "b"}, site="x", v="high"),
    make_event("ahead", "b", 600, 143, type="Done", data={"batch": "b"}, site="x"),
    make_event("other", "c", 144, type="Failed", data={"batch": "b"}, site="x", v=3),
    make_event("future", "c", 9e9, type="Done"),
    "not json",
]


def run_reassess(workspace, **options):
    return reassess(load_policy(workspace.policy), workspace.ledger, **options)


def assert_reassess_matches_replay(workspace, *inputs, rows_without_text=(), **options):
    """Reassess, and compare with a replay of `inputs` into a new ledger.

    `rows_without_text` are the row numbers that only the new version refuses, whose raw bytes were not stored.
    """
    version = load_policy(workspace.policy).policy.version
    ledger = workspace.ledger
    result = run_reassess(workspace)
    reassessed_export = export_version(workspace, version)
    workspace.ledger = workspace.directory / "fresh.db"
    assert result.balance == workspace.run_replay(*inputs, **options).balance
    replayed_export = export_version(workspace, version)
    for finding_record in (record for finding in replayed_export["findings"] for record in finding["records"]):
        if finding_record.get("row") in rows_without_text:
            finding_record["text"] = ""
    assert reassessed_export == replayed_export
    assert reassessed_export["assessments"]
    workspace.ledger = ledger


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("database", DATABASES)
@pytest.mark.parametrize(
    ("name", "events", "final", "changes"),
    [
        ("nordic", "events.jsonl", True, {"version = 3": "version = 4", '"20m"': '"5m"\nwatermark_delay = "10m"'}),
        ("devices", "events.jsonl", False, {"version = 1": "version = 2", '"15m"': '"1h"', '"1m"': '"5m"'}),
        ("flights", "departures.csv", True, {"version = 1": "version = 2", '"3h"': '"1h"\ntarget = 0.9'}),
    ],
)
def test_reassess_matches_replay_for_examples(workspace, database, name, events, final, changes):
    copy_example(use_database(database, workspace), name).run_replay(
        workspace.directory / events, final=final, step_bytes=40_000
    )
    assert_reassess_matches_replay(edit_policy(workspace, changes), workspace.directory / events, final=final)
    assert get_verification_errors(workspace, version=load_policy(workspace.policy).policy.version) == []


@pytest.mark.long(except_cases=[8])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((BATCH_CONTRACT,), (f'{BATCH_CONTRACT}[[contract]]\nid = "more"\n{READINGS_CONTRACT}',)),
        ((f'{BATCH_CONTRACT}[[contract]]\nid = "more"\n{READINGS_CONTRACT}',), (BATCH_CONTRACT,)),
        ((READINGS_CONTRACT + 'values = "v"',), (READINGS_CONTRACT,)),
        ((READINGS_CONTRACT + 'types = "Done"',), (READINGS_CONTRACT + 'types = ["Done", "Failed"]',)),
        (
            (READINGS_CONTRACT + "where = \"site = 'x'\"",),
            (READINGS_CONTRACT + "where = \"site = 'x'\"\ntarget = 0.5",),
        ),
        (
            (READINGS_CONTRACT + "where = \"site = 'x'\"",),
            (READINGS_CONTRACT + "where = \"site = 'y' AND session > 0\"",),
        ),
        (
            (READINGS_CONTRACT, "[input]\nwhere = \"site = 'x'\""),
            (READINGS_CONTRACT + 'types = "Done"', "[input]\nwhere = \"site = 'x'\""),
        ),
        ((READINGS_CONTRACT, "[input]\nwhere = \"site = 'x'\""), (READINGS_CONTRACT,)),
        ((READINGS_CONTRACT,), (READINGS_CONTRACT, '[input.fields]\nsubject = ["subject", "type"]')),
        ((READINGS_CONTRACT,), (READINGS_CONTRACT, "", 'max_clock_skew = "10m"')),
    ],
    ids=[
        *("a new contract", "a dropped contract", "a dropped value", "more types", "the same where", "another where"),
        *("the same filter", "a dropped filter", "a compound subject", "more skew"),
    ],
)
def test_reassess_redecodes_records_for_new_policy(workspace, old, new, request):
    case = request.node.callspec.id
    # A record that the wall clock refused is not decoded again, so these cases omit it.
    records = [
        record
        for record in MIXED_RECORDS
        if case not in ("a compound subject", "more skew") or "future" not in str(record)
    ]
    rows_without_text = {"a new contract": [1], "a dropped filter": [1, 14]}.get(case, [])
    workspace.write_policy(*old).run_replay(records, final=True)
    assert_reassess_matches_replay(
        workspace.write_policy(*new, version=2), records, rows_without_text=rows_without_text, final=True
    )


def test_reassess_preserves_order_of_inputs_and_batched_events(workspace):
    tables = '[inputs.a]\nfiles = "a.jsonl"\n[inputs.b]\nfiles = "b.jsonl"\nformat = "cloudevents"'
    cloud_events = [
        {
            "specversion": "1.0",
            "id": index,
            "source": "s",
            "type": "t",
            "subject": "b",
            "time": format_time_offset(index),
        }
        for index in (5, 70)
    ]
    workspace.write_file("a.jsonl", [make_event("1", "a", 5), make_event("2", "a", 6, 200)])
    workspace.write_file("b.jsonl", [[*cloud_events, cloud_events[0] | {"subject": "c"}, {"id": "no event"}]])
    workspace.write_policy(READINGS_CONTRACT, tables).run_replay(final=True)
    assert_reassess_matches_replay(
        workspace.write_policy(READINGS_CONTRACT + 'watermark_delay = "30s"', tables, version=2), final=True
    )


@pytest.mark.long(except_cases=[0, 3, 4, 5, 6])
@pytest.mark.parametrize(
    ("old", "new", "error_pattern"),
    [
        (
            (READINGS_CONTRACT,),
            (READINGS_CONTRACT + 'values = "v"',),
            r'reads "v" \(contract\[c\]\), which was not kept',
        ),
        (
            (READINGS_CONTRACT,),
            (READINGS_CONTRACT + "where = \"site = 'x'\"",),
            r'reads "site" \(contract\[c\]\.where\)',
        ),
        (
            (READINGS_CONTRACT,),
            (READINGS_CONTRACT, '[input.fields]\ntenant = "site"'),
            r'reads "site" \(input\.fields\.tenant\)',
        ),
        (
            (READINGS_CONTRACT,),
            (READINGS_CONTRACT, '[input.fields]\nobserved_at = "occurredAt"'),
            "takes observed_at from elsewhere",
        ),
        ((READINGS_CONTRACT,), (READINGS_CONTRACT, '[input]\ntimezone = "UTC"'), "changes `timezone` in its input"),
        ((READINGS_CONTRACT,), (READINGS_CONTRACT, "[inputs.other]"), "has the inputs other"),
        (
            (BATCH_CONTRACT,),
            (BATCH_CONTRACT.replace("{ done", '{ failed = "Failed", done'),),
            r"reads group \(data\.batch\) \(contract\[c\]\), which was not kept of .*events0\.jsonl, row 18",
        ),
    ],
)
def test_reassess_reports_unstored_field_and_writes_nothing(workspace, old, new, error_pattern):
    workspace.write_policy(*old).run_replay(MIXED_RECORDS)
    with pytest.raises(UsageError, match=error_pattern):
        run_reassess(workspace.write_policy(*new, version=2))
    assert fetch_rows(workspace, "SELECT policy_version FROM histories") == [(1,)]


def test_reassess_needs_no_source_files_and_preserves_amendment_ticks(workspace):
    roster_contract = READINGS_CONTRACT + 'expected = "roster.csv"\n'
    workspace.write_policy(roster_contract).write_file("roster.csv", "subject\na")
    workspace.run_replay([make_event("1", "a", 1)], until=format_time_offset(200))
    roster = workspace.write_file("roster.csv", f"subject,valid_from\na,\nb,{format_time_offset(0)}")
    workspace.run_replay([make_event("2", "a", 230)])
    roster.unlink()
    (workspace.directory / "events0.jsonl").unlink()
    assert run_reassess(workspace.write_policy(roster_contract + "target = 0.5", version=2)).new_populations == []
    old, new = (
        [(row["group"], row["known_at"]) for row in export_version(workspace, version)["assessments"]]
        for version in (1, 2)
    )
    assert old == new
    assert next((known_at for group, known_at in new if group == "b")) == format_time_offset(201)


@pytest.mark.long
@pytest.mark.parametrize("database", DATABASES)
def test_reassess_copies_waivers_including_those_after_seal(workspace, database):
    freshness_table = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "30s"'
    records = [make_event("1", "a", 1), make_event("2", "a", 61), make_event("3", "a", 170)]
    attribution = {"reason": "r", "author": "me"}
    use_database(database, workspace).write_policy(READINGS_CONTRACT, freshness_table).run_replay(
        records, until=format_time_offset(100)
    )
    waive(workspace.ledger, start=format_time_offset(20), until=format_time_offset(60), **attribution)
    workspace.run_replay(records, final=True)
    waive(workspace.ledger, start=format_time_offset(80), until=format_time_offset(100), **attribution)
    waive(workspace.ledger, start=format_time_offset(100), until=format_time_offset(120), **attribution)
    assert run_reassess(
        workspace.write_policy(READINGS_CONTRACT.replace('ss = "1m"', 'ss = "5m"'), freshness_table, version=2)
    ).sealed
    assert run_reassess(workspace).read == 0
    assert get_verification_errors(workspace) == []
    assert workspace.get_assessment_fields("policy_version", "waived", current=True) == [(2, 2), (2, 0), (2, 2)]
    revoke(workspace.ledger, 1, **attribution)
    assert (
        waive(workspace.ledger, start=format_time_offset(120), until=format_time_offset(140), **attribution).number == 5
    )
    prune(format_time_offset(9999), workspace.ledger, version=1)
    waive(workspace.ledger, subjects=["a"], version=1, **attribution)
    assert workspace.get_assessment_fields("waived", current=True) == [(2,), (0,), (1,)]
    assert get_verification_errors(workspace) == []


def test_new_roster_applies_from_history_start(workspace):
    records = [make_event("1", "a", 1), make_event("2", "b", 130)]
    workspace.write_policy(READINGS_CONTRACT).run_replay(records)
    workspace.write_policy(READINGS_CONTRACT + 'expected = "roster.csv"', version=2).write_file(
        "roster.csv", "subject\na\nb\nc"
    )
    assert_reassess_matches_replay(workspace, records)


@pytest.mark.long
def test_reassess_rejects_new_roster_across_max_gap(workspace):
    workspace.write_policy(READINGS_CONTRACT + 'forget_after = "1m"').run_replay(
        [make_event("1", "a", -1.7e9), make_event("2", "a", 1)]
    )
    workspace.write_policy(READINGS_CONTRACT + 'expected = "roster.csv"', version=2).write_file(
        "roster.csv", "subject\na"
    )
    with pytest.raises(UsageError, match="Nothing was observed between its start"):
        run_reassess(workspace)


def test_reassess_catches_up_and_replay_resumes_from_its_cursors(workspace):
    events = workspace.write_file("events.jsonl", [make_event(f"e{index}", "a", 20 * index) for index in range(12)])
    for until, expected_read in ((50, 3), (130, 4), (130, 0)):
        workspace.write_policy(READINGS_CONTRACT).run_replay(events, until=format_time_offset(until))
        assert run_reassess(workspace.write_policy(READINGS_CONTRACT + "target = 0.5", version=2)).read == expected_read
    result = workspace.run_replay(events)
    assert result.already_read == 7
    assert result.read == 5
    assert result.balance["duplicates"] == 0
    with pytest.raises(UsageError, match="test v2 exists, and has read more than the evidence of test v1"):
        run_reassess(workspace)


def test_interrupted_reassess_blocks_replay_until_resumed(workspace, monkeypatch):
    records = [make_event(f"e{index}", "a", 20 * index) for index in range(40)]
    workspace.write_policy(READINGS_CONTRACT).run_replay(records, final=True, step_bytes=500)
    workspace.write_policy(READINGS_CONTRACT + "target = 0.5", version=2)
    start_coordinator = JobRunner.start_coordinator

    def start_and_stop_after_first_commit(runner, reader):
        return start_coordinator(runner, reader, on_commit=lambda *_: runner.stop_event.set())

    with monkeypatch.context() as patch, pytest.raises(CoverageError, match="stopped"):
        patch.setattr(JobRunner, "start_coordinator", start_and_stop_after_first_commit)
        patch.setattr("coverage_engine.ledger.evidence_reader._BYTES_PER_BATCH", 0)
        run_reassess(workspace, step_bytes=500)
    with pytest.raises(UsageError, match="Run `reassess` again first"):
        workspace.run_replay(records)
    assert 0 < run_reassess(workspace).read < len(records)
    reassessed_export = export_version(workspace, 2)
    workspace.ledger = workspace.directory / "fresh.db"
    workspace.run_replay(records, final=True)
    assert reassessed_export == export_version(workspace, 2)


def test_reassess_requires_lower_unpruned_source_version(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay([make_event("1", "a", 1), make_event("2", "a", 500)])
    with pytest.raises(UsageError, match=r"test v1 is not above test v1.* Raise `version` to 2"):
        run_reassess(workspace)
    prune(format_time_offset(400), workspace.ledger)
    with pytest.raises(UsageError, match="was pruned before 2026-03-11T08:06:40Z"):
        run_reassess(workspace.write_policy(READINGS_CONTRACT, version=2))


def test_dry_run_writes_nothing_and_matches_diff(workspace):
    records = [make_event("1", "a", 1), make_event("2", "a", 41), make_event("3", "a", 61, 200)]
    workspace.write_policy(READINGS_CONTRACT).run_replay(records, until=format_time_offset(240), final=True)
    original_bytes = workspace.ledger.read_bytes()
    workspace.write_policy(READINGS_CONTRACT.replace("20s", "30s") + 'forget_after = "100s"', version=2)
    dry_run_diff = run_reassess(workspace, dry_run=True).diff
    assert workspace.ledger.read_bytes() == original_bytes
    assert dry_run_diff.rules == ['contract.c.every: "20s" -> "30s"', 'contract.c.forget_after: (not set) -> "100s"']
    assert [(row["window_start"], row["why"]) for row in frame_to_dicts(dry_run_diff.scopes)] == [
        (format_time_offset(0), "verdict incomplete -> complete; expected 3 -> 2"),
        (format_time_offset(60), "expected 3 -> 2"),
        (format_time_offset(120), "expected 3 -> 2; corrections 0 -> 1"),
        (format_time_offset(180), "only v1 has assessed it"),
    ]
    assert workspace.run_cli("reassess", workspace.policy).returncode == 0
    assert diff(workspace.ledger).scopes.equals(dry_run_diff.scopes)
    assert json.loads(workspace.run_cli("diff", "v1", "2", "--json", "--limit", "1").stdout)["differing"] == 4


def test_diff_compares_at_earlier_clock(workspace):
    records = [make_event("1", "a", 1), make_event("2", "a", 21, 100), make_event("3", "a", 300)]
    workspace.write_policy(READINGS_CONTRACT).run_replay(records, until=format_time_offset(90))
    with pytest.raises(UsageError, match="There is no version below test v1"):
        diff(workspace.ledger)
    workspace.write_policy(READINGS_CONTRACT, version=2).run_replay(records)
    result = diff(workspace.ledger)
    assert result.as_of.isoformat() == "2026-03-11T08:01:30+00:00"
    assert result.compared == 1
    assert result.scopes.height == 0
