"""`verify` accepts a ledger that the engine wrote, and reports each kind of tampering."""

import json
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest

from coverage_engine import UsageError, verify
from coverage_engine.audit.hash_chain_check import compute_link_digests
from coverage_engine.audit.row_diff import find_row_differences
from coverage_engine.ledger import hash_chain
from coverage_engine.ledger.audit_reader import AuditReader
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.ledger.frame_codec import decode_frames, encode_frame
from coverage_engine.ledger.history import list_histories
from coverage_engine.ledger.schema import APPEND_ONLY_TABLES
from tests.helpers.audit import (
    DATABASES,
    READINGS_CONTRACT,
    copy_example,
    fetch_rows,
    get_verification_errors,
    tamper_with_table,
    use_database,
)
from tests.helpers.workspace import CONFIG, Workspace, format_time_offset, make_event


def replay_nordic_in_steps(workspace):
    """Replay the Nordic example as three steps with records, followed by the seal."""
    copy_example(workspace, "nordic")
    for options in ({"until": format_time_offset(300)}, {"until": format_time_offset(1500)}, {"final": True}):
        workspace.run_replay(workspace.directory / "events.jsonl", **options)
    return workspace


@pytest.fixture(scope="module")
def unmodified_ledger(tmp_path_factory):
    return replay_nordic_in_steps(Workspace(tmp_path_factory.mktemp("pristine"))).ledger


@pytest.fixture(params=DATABASES)
def nordic_workspace(request, workspace, unmodified_ledger):
    if request.param == "sqlite":
        shutil.copy(unmodified_ledger, workspace.ledger)
        return workspace
    return replay_nordic_in_steps(use_database(request.param, workspace))


def forge_hash_chain(workspace):
    """Rewrite all links of the hash chain, so that they match the current rows."""
    with (
        closing(connect_to_ledger(workspace.ledger)) as database,
        database.open_transaction(),
        database.disable_append_only("links"),
    ):
        (history,) = list_histories(database)
        reader = AuditReader(database, history.history)
        forged = hash_chain.build_genesis_link(history)
        for link in hash_chain.list_links_after(database, history, 0, 100):
            digest_by_table = {}
            for table in APPEND_ONLY_TABLES:
                digest_by_link, _ = compute_link_digests(reader, table, [link], link.after)
                if digest_by_link:
                    digest_by_table[table] = digest_by_link[link.number]
            content = json.dumps(json.loads(link.content) | {"rows": digest_by_table})
            forged = forged.build_next_link(link.after, link.until, content)
            sql = 'UPDATE links SET content = ?, hash = ? WHERE "number" = ?'
            database.execute(sql, (forged.content, forged.hash, forged.number))


def edit_evidence(workspace, transform):
    ((step, chunk),) = fetch_rows(workspace, "SELECT step, evidence FROM steps ORDER BY step LIMIT 1")
    tamper_with_table(
        workspace,
        "steps",
        ("UPDATE steps SET evidence = ? WHERE step = ?", (encode_frame(transform(decode_frames(chunk))), step)),
    )


@pytest.mark.long
@pytest.mark.parametrize("database", DATABASES)
@pytest.mark.parametrize("name", sorted({path.parent.name for path in CONFIG.glob("*/policy.toml")} - {"fleet"}))
def test_verify_passes_every_example(workspace, database, name):
    has_input_files = "\nfiles" in copy_example(use_database(database, workspace), name).policy.read_text()
    events = [] if has_input_files else [CONFIG / name / ("departures.csv" if name == "flights" else "events.jsonl")]
    workspace.run_replay(*events, final=name != "devices", step_bytes=40_000, workers=2)
    (result,) = verify(workspace.ledger).histories
    assert result.faults == []
    assert result.is_recomputed
    assert result.revisions == len(workspace.get_assessment_fields("id"))
    assert result.findings == len(workspace.get_finding_fields("id"))


def test_verify_recomputes_amendments_source_gaps_and_refused_records(workspace):
    batch_contract = (
        'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "1m"\ntypes = "event"'
    )
    workspace.write_policy(
        f'{READINGS_CONTRACT}expected = "roster.csv"\n[[contract]]\nid = "d"\n{batch_contract}'
    ).write_file("roster.csv", "subject\na")
    records = [
        make_event("early", "a", 1),
        make_event("1", "a", 70, batch=None),
        make_event("1", "b", 75),
        "{",
        make_event("2", "a", 9e9),
    ]
    workspace.run_replay(records, start=format_time_offset(30))
    workspace.write_file("roster.csv", "subject\na\nb")
    workspace.run_replay([make_event("3", "b", 80, 400, batch="x")])
    assert {kind for (kind,) in workspace.get_finding_fields("kind")} >= {"invalid", "collision", "clock_skew"}
    assert len(fetch_rows(workspace, "SELECT 1 FROM gaps")) == 1
    assert len(fetch_rows(workspace, "SELECT 1 FROM populations")) == 2
    assert get_verification_errors(workspace) == []


SECOND_LINK_PREFIX = "Link 2, for the ticks after 2026-03-11T08:05:00Z up to 2026-03-11T08:25:00Z: the rows of"
FIRST_STEP_SQL, LAST_STEP_SQL = (f"(SELECT {aggregate}(step) FROM steps)" for aggregate in ("min", "max"))
TAMPERING_CASES = {
    "an edited count": (
        "revisions",
        ["UPDATE revisions SET observed = 142 WHERE revision = 2"],
        [
            f"{SECOND_LINK_PREFIX} `revisions` were edited",
            "revision 2) has `observed` 142 where the evidence gives 139",
        ],
    ),
    "a removed revision": (
        "revisions",
        ["DELETE FROM revisions WHERE revision = 1"],
        ["`revisions` number 1, and 2 were written", "revision 1) follows from the evidence, and is not in the ledger"],
    ),
    "reordered revisions": (
        "revisions",
        ["UPDATE revisions SET revision = 3 - revision WHERE revision < 3"],
        ["`revisions` were edited or reordered", "revision 1) has `known_at` 2026-03-11T08:24:00Z where"],
    ),
    "a backdated revision": (
        "revisions",
        ["UPDATE revisions SET known_at = 0 WHERE revision = 5"],
        ["A row of `revisions` at 1970-01-01T00:00:00Z belongs to no link"],
    ),
    "an added finding": (
        "finding_rows",
        [
            """INSERT INTO finding_rows (history, known_at, "row", kind, "count", message, records)
            SELECT 1, known_at, 1, 'invalid', 1, '', '[]' FROM revisions WHERE revision = 1"""
        ],
        [
            f"{SECOND_LINK_PREFIX} `finding_rows` number 1, and 0",
            "(kind invalid, known_at 2026-03-11T08:10:00Z) is in the",
        ],
    ),
    "an edited finding": (
        "finding_rows",
        ["UPDATE finding_rows SET message = 'Fine.'"],
        ["`finding_rows` were edited", "has `message` Fine. where the evidence gives An event became known"],
    ),
    "a removed finding": ("finding_rows", ['DELETE FROM finding_rows WHERE "count" = 1'], ["number 1, and 2 were"]),
    "a removed chunk": (
        "steps",
        [f"DELETE FROM steps WHERE step = {LAST_STEP_SQL}"],
        ["Link 3,", "`steps` number 0, and"],
    ),
    "a damaged chunk": (
        "steps",
        [(f"UPDATE steps SET evidence = ? WHERE step = {FIRST_STEP_SQL}", (b"PAR1",))],
        ["Link 1,", "`steps` were edited"],
    ),
    "a chunk replaced by another": (
        "steps",
        [
            f"UPDATE steps SET evidence = (SELECT evidence FROM steps WHERE step = {LAST_STEP_SQL}) "
            f"WHERE step = {FIRST_STEP_SQL}"
        ],
        ["Link 1,", "`steps` were edited or reordered"],
    ),
    "a removed index row": ("touches", [f"DELETE FROM touches WHERE step = {LAST_STEP_SQL}"], ["`touches` number 0"]),
    "a removed link": ("links", ['DELETE FROM links WHERE "number" = 2'], ["Link 2 was removed."]),
    "a removed last link": ("links", ['DELETE FROM links WHERE "number" = 4'], ["The history's seal is not what"]),
    "an edited link": (
        "links",
        ['UPDATE links SET "until" = "until" + 1 WHERE "number" = 2'],
        ["Link 2 does not have"],
    ),
    "edited rules": ("histories", ["UPDATE histories SET rules = replace(rules, '20m', '2h')"], ["history's rules"]),
    "an edited balance": ("histories", ["UPDATE histories SET duplicates = 0"], ["The history's count of records"]),
    "an edited wait": ("contracts", ["UPDATE contracts SET allowed_lateness = 0"], ["has `allowed_lateness` 0 where"]),
    "an edited total": ("scope_counts", ["UPDATE scope_counts SET missing = 7"], ["has `missing` 7 where"]),
    "a removed history": ("histories", ["DELETE FROM histories"], ["History number 1 was removed."]),
}


@pytest.mark.long(except_cases=[0, 11, 12, 13])
@pytest.mark.parametrize("name", TAMPERING_CASES)
def test_verify_reports_tampering(nordic_workspace, name):
    table, statements, expected_phrases = TAMPERING_CASES[name]
    tamper_with_table(nordic_workspace, table, *statements)
    messages = "\n".join(get_verification_errors(nordic_workspace))
    assert [phrase for phrase in expected_phrases if phrase not in messages] == [], messages


def test_verify_detects_fractional_count_in_sqlite(workspace, unmodified_ledger):
    shutil.copy(unmodified_ledger, workspace.ledger)
    tamper_with_table(workspace, "revisions", "UPDATE revisions SET observed = observed + 0.5 WHERE revision = 2")
    assert f"{SECOND_LINK_PREFIX} `revisions` were edited or reordered." in get_verification_errors(workspace)


def test_verify_reports_row_with_null_tick(workspace, unmodified_ledger):
    shutil.copy(unmodified_ledger, workspace.ledger)
    insert_sql = (
        """INSERT INTO finding_rows (history, kind, "count", message, records) VALUES (1, 'invalid', 1, '', '[]')"""
    )
    tamper_with_table(workspace, "finding_rows", insert_sql)
    assert get_verification_errors(workspace) == ["A row of `finding_rows` at None belongs to no link."]


def test_verify_detects_edited_revision_under_forged_chain(nordic_workspace):
    tamper_with_table(nordic_workspace, "revisions", "UPDATE revisions SET late = 0 WHERE revision = 2")
    forge_hash_chain(nordic_workspace)
    assert get_verification_errors(nordic_workspace) == [
        "The revision (contract receipts, group batch-0311, revision 2) has `late` 0 where the evidence gives 2."
    ]


def test_verify_detects_deleted_record_under_forged_chain(nordic_workspace):
    edit_evidence(nordic_workspace, lambda records: records.filter(pl.col("record") != 5))
    forge_hash_chain(nordic_workspace)
    assert get_verification_errors(nordic_workspace) == ["The evidence of nordic v3 is not whole from record 0."]


def test_saved_head_detects_forgery_that_changes_no_result(nordic_workspace):
    (saved_head,) = (result.head for result in verify(nordic_workspace.ledger).histories)
    assert get_verification_errors(nordic_workspace, heads=[saved_head.upper()]) == []
    edit_evidence(nordic_workspace, lambda records: records.with_columns(source_ref=pl.lit("elsewhere")))
    forge_hash_chain(nordic_workspace)
    assert get_verification_errors(nordic_workspace) == []
    assert get_verification_errors(nordic_workspace, heads=[saved_head]) == [
        f"No link has the hash {saved_head}, so a chain was cut short or rewritten."
    ]


@pytest.mark.long
def test_backup_taken_during_replay_verifies_and_resumes(workspace):
    events = workspace.write_file("events.jsonl", [make_event(f"e{index}", "a", 20 * index) for index in range(40)])
    backup = workspace.directory / "copy.db"

    def create_backup(phase, completed_count, total_count):
        if phase == "assessing" and not backup.exists():
            with closing(sqlite3.connect(workspace.ledger)) as source, closing(sqlite3.connect(backup)) as copy:
                source.backup(copy)

    workspace.write_policy(READINGS_CONTRACT).run_replay(events, final=True, step_bytes=500, progress=create_backup)
    expected_assessments = workspace.query_ledger("assessments")
    workspace.ledger = backup
    (restored,) = verify(backup).histories
    assert restored.faults == []
    assert restored.revisions < len(expected_assessments)
    workspace.run_replay(events, final=True)
    assert workspace.query_ledger("assessments") == expected_assessments
    assert get_verification_errors(workspace, heads=[restored.head]) == []


@pytest.mark.parametrize(
    ("stored_stats", "is_within_tolerance"),
    [
        ('{"v":{"sum":1.0000000001,"n":1e-17}}', True),
        ('{"v":{"sum":1.00001,"n":0.0}}', False),
        ('{"w":{"sum":1}}', False),
    ],
)
def test_row_comparison_tolerates_floating_point_error_in_statistics(stored_stats, is_within_tolerance):
    scope = {"contract": "c", "window_key": 0, "group": "", "tenant": "", "environment": ""}
    frames = (pl.DataFrame([scope | {"stats": stats}]) for stats in (stored_stats, '{"v":{"sum":1.0,"n":0.0}}'))
    assert (not list(find_row_differences("open_tallies", *frames))) == is_within_tolerance


def test_verify_command_reports_result_and_exit_status(workspace, unmodified_ledger):
    shutil.copy(unmodified_ledger, workspace.ledger)
    passing_run = workspace.run_cli("verify")
    assert passing_run.returncode == 0
    assert passing_run.stdout.splitlines()[0] == "nordic v3 is verified: 4 links checked."
    tamper_with_table(workspace, "revisions", "UPDATE revisions SET observed = 142 WHERE revision = 2")
    failing_run = workspace.run_cli("verify", "--json")
    report = json.loads(failing_run.stdout)
    assert failing_run.returncode == 1
    assert not report["passed"]
    assert len(report["histories"][0]["faults"]) == 2
    assert f"head {report['histories'][0]['head']}" in passing_run.stdout
    with pytest.raises(UsageError, match=r"has no history of nordik\. It holds nordic v3"):
        verify(workspace.ledger, policy="nordik")
