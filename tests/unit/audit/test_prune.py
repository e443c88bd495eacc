"""`prune` deletes the evidence of stable scopes, and changes no assessment."""

import json

import pytest

from coverage_engine import CoverageError, Selection, UsageError, advise, prune, verify
from tests.helpers.audit import (
    DATABASES,
    READINGS_CONTRACT,
    copy_example,
    fetch_rows,
    get_verification_errors,
    tamper_with_table,
    use_database,
)
from tests.helpers.workspace import format_time_offset, make_event

RECORDS = [make_event(f"e{index}", "a", 20 * index + 1) for index in range(18)]
BATCH_CONTRACT = 'kind = "population"\ndeclared_by = "Declared"\nallowed_lateness = "1m"\n'


def get_evidence_size_bytes(workspace):
    return fetch_rows(workspace, "SELECT sum(length(evidence)) FROM steps")[0][0]


@pytest.mark.long
@pytest.mark.parametrize("database", DATABASES)
def test_prune_preserves_assessments_findings_and_hash_chain(workspace, database):
    copy_example(use_database(database, workspace), "devices").run_replay(
        workspace.directory / "events.jsonl", step_bytes=10_000
    )
    assessments = workspace.query_ledger("assessments")
    findings = workspace.query_ledger("findings")
    refused = workspace.query_ledger("refused")
    original_size_bytes = get_evidence_size_bytes(workspace)
    heads = [verify(workspace.ledger).histories[0].head]
    for before in (format_time_offset(5400), format_time_offset(9000)):
        (pruning,) = prune(before, workspace.ledger)
        (result,) = verify(workspace.ledger, heads=heads).histories
        heads.append(result.head)
        assert pruning.is_done
        assert get_verification_errors(workspace, heads=heads) == []
        pruned_scope_ids = {
            row["id"].rpartition("/")[0]
            for row in assessments
            if not row["superseded_by"] and row["is_stable"] and row["known_at"] < before
        }
        assert result.revisions == sum(row["id"].rpartition("/")[0] not in pruned_scope_ids for row in assessments)
    assert workspace.query_ledger("assessments") == assessments
    assert workspace.query_ledger("findings") == findings
    assert workspace.query_ledger("refused") == refused
    assert get_evidence_size_bytes(workspace) < original_size_bytes
    with pytest.raises(CoverageError, match="append-only"):
        prune(format_time_offset(0), workspace.ledger)
        fetch_rows(workspace, "DELETE FROM steps RETURNING step")


@pytest.mark.parametrize("database", DATABASES)
def test_record_for_pruned_scope_raises_finding(workspace, database):
    # Windows 0 and 1 are stable at 120 and 180. Window 2 has records before 200, and keeps them.
    use_database(database, workspace).write_policy(READINGS_CONTRACT).run_replay(
        [record for record in RECORDS if record["id"] not in ("e1", "e7")]
    )
    (pruning,) = prune(format_time_offset(200), workspace.ledger)
    assert [(contract.scopes, contract.incomplete) for contract in pruning.contracts] == [(2, 1)]
    assert pruning.records == 5
    earlier_count = len(workspace.get_assessment_fields("id"))
    workspace.run_replay(
        workspace.write_file(
            "late.jsonl", [make_event("e1", "a", 21, 345), RECORDS[3], make_event("e7", "a", 141, 346)]
        )
    )
    assert workspace.get_assessment_fields("window_start", "observed", "status")[earlier_count:] == [
        (format_time_offset(120), 3, "corrected")
    ]
    assert workspace.get_finding_fields("kind", "window_start") == [
        ("pruned_scope", format_time_offset(60)),
        ("pruned_scope", format_time_offset(0)),
        ("after_stable", format_time_offset(120)),
    ]
    assert [row["id"] for row in workspace.query_ledger("explain", "a", Selection(window=format_time_offset(120)))] == [
        "e6",
        "e8",
        "e7",
    ]
    assert get_verification_errors(workspace) == []
    assert advise(workspace.ledger)[0].curve["first_scopes"][0] == 3


def test_prune_keeps_evidence_that_can_still_count(workspace):
    workspace.write_policy(BATCH_CONTRACT, '[input]\nretracted_by = "Retracted"')
    workspace.run_replay(
        [
            make_event("old", None, 0, type="Declared", deadline=format_time_offset(10), subjects=["a"]),
            make_event("1", "a", 1),
            make_event("slow", None, 2, type="Declared", deadline=format_time_offset(900), subjects=["b", "c"]),
            make_event("2", "b", 3),
            make_event("waits", "d", 4),
            make_event("r", None, 5, type="Retracted", retracts="3"),
            make_event("4", "e", 500),
        ]
    )
    assert prune(format_time_offset(400), workspace.ledger)[0].records == 1
    later_records = [
        make_event("3", "c", 6, 510),
        make_event("new", None, 511, type="Declared", deadline=format_time_offset(520), subjects=["d"]),
    ]
    workspace.run_replay(workspace.write_file("later.jsonl", later_records), final=True)
    assert workspace.get_assessment_fields("group", "observed", "expected", current=True) == [
        ("old", 1, 1),
        ("new", 1, 1),
        ("slow", 1, 2),
    ]
    assert [row["id"] for row in workspace.query_ledger("explain", "d")] == ["waits"]
    assert get_verification_errors(workspace) == []


def test_prune_rejects_tampered_history(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay(RECORDS, step_bytes=500)
    prune(format_time_offset(200), workspace.ledger)
    tamper_with_table(workspace, "steps", "DELETE FROM steps WHERE step = (SELECT min(step) FROM steps)")
    (message,) = get_verification_errors(workspace)
    assert "`steps` number 0, and 1 were written" in message
    with pytest.raises(CoverageError, match="Nothing was pruned, since test v1 fails `verify`"):
        prune(format_time_offset(300), workspace.ledger)


def test_prune_rejects_history_with_active_writer(workspace):
    def attempt_prune(phase, completed_count, total_count):
        if phase == "assessing":
            with pytest.raises(UsageError, match="Stop it before pruning"):
                prune(format_time_offset(200), workspace.ledger)
            rejected_at_counts.append(completed_count)

    rejected_at_counts = []
    workspace.write_policy(READINGS_CONTRACT).run_replay(RECORDS, progress=attempt_prune)
    assert rejected_at_counts, "the replay never reached the assessing phase"


def test_prune_command_prints_plan_and_requires_confirmation(workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay(RECORDS)
    original_size_bytes = get_evidence_size_bytes(workspace)
    unconfirmed_run = workspace.run_cli("prune", "--before", format_time_offset(200))
    assert unconfirmed_run.returncode == 2
    assert "frees 6 records" in unconfirmed_run.stdout
    assert "add --yes" in unconfirmed_run.stderr
    (plan,) = json.loads(workspace.run_cli("prune", "--before", format_time_offset(200), "--dry-run", "--json").stdout)
    assert not plan["is_done"]
    assert plan["contracts"][0]["last_deadline"] == format_time_offset(120)
    assert get_evidence_size_bytes(workspace) == original_size_bytes
    assert workspace.run_cli("prune", "--before", format_time_offset(200), "--yes").stdout.endswith("Pruned.\n")
    assert prune(format_time_offset(200), workspace.ledger)[0].is_empty
