"""Property tests: results computed from stored evidence equal those of a replay from the source."""

import random
import tempfile

import pytest
from hypothesis import given, settings

from coverage_engine import advise, load_policy, prune, reassess
from tests.helpers.audit import count_corrections, export_version, get_verification_errors, round_floats
from tests.helpers.model_comparison import (
    MAX_SKEW_SECONDS,
    SEEDS,
    SPAN_SECONDS,
    generate_batch_records,
    generate_reading_records,
    inject_faults,
    record_to_json,
)
from tests.helpers.workspace import Workspace, format_time_offset
from tests.unit.audit.test_advise import COUNT_COLUMNS, get_predicted_counts

OUTCOMES = 'outcomes = { accepted = "Accepted", rejected = "Rejected" }\n'
BATCH_CONTRACT = f'kind = "population"\ndeclared_by = "Declared"\n{OUTCOMES}'


def generate_lifecycle_records(rng):
    events = [record for record in generate_batch_records(rng, False) if "subject" in record]
    return [record | {"subject": f"{record['subject']}{record['occurred'] // 200:.0f}"} for record in events]


def drop_repeated_starts(records):
    """Return `records` with one start for each subject, since pruning loses the boundary between two runs."""
    starts = {record["subject"]: record for record in records if record["type"] == "Generated"}
    return [record for record in records if record["type"] != "Generated" or starts[record["subject"]] is record]


def generate_sequence_records(rng):
    return [record | {"sequence": int(record["occurred"] // 20 % 25)} for record in generate_reading_records(rng)]


CONTRACT_CASES = {
    "lifecycle": (
        f'kind = "lifecycle"\nstarts = "Generated"\nwindow = "1m"\nwithin = "45s"\n{OUTCOMES}',
        generate_lifecycle_records,
    ),
    "sequence": ('kind = "sequence"\nwindow = "1m"', generate_sequence_records),
    "batches": (BATCH_CONTRACT + 'group_by = "correlationId"', lambda rng: generate_batch_records(rng, False)),
    "batches by subject": (BATCH_CONTRACT, lambda rng: generate_batch_records(rng, True)),
    "cadence": (
        'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nvalues = "value"\nforget_after = "100s"',
        generate_reading_records,
    ),
}
REDUCED_EXAMPLES = settings(max_examples=max(2, settings().max_examples // 7))


def write_case_policy(workspace, kind, delay, lateness, version=1):
    waits = f'\nwatermark_delay = "{delay}s"\nallowed_lateness = "{lateness}s"'
    return workspace.write_policy(
        CONTRACT_CASES[kind][0] + waits,
        '[input]\nretracted_by = "Retracted"',
        f'max_clock_skew = "{MAX_SKEW_SECONDS}s"',
        version,
    )


@pytest.mark.long
@pytest.mark.parametrize("kind", CONTRACT_CASES)
@REDUCED_EXAMPLES
@given(seed=SEEDS)
def test_verify_reassess_and_advise_match_replays(kind, seed):
    rng = random.Random(seed)
    records = [record_to_json(record) for record in inject_faults(rng, CONTRACT_CASES[kind][1](rng))]
    old_waits, new_waits = ((rng.choice([0, 10, 100]), rng.choice([0, 33, 120])) for _ in range(2))
    end_options = rng.choice(
        [{"final": True}, {"until": format_time_offset(SPAN_SECONDS + rng.randrange(SPAN_SECONDS))}]
    )
    with tempfile.TemporaryDirectory() as directory:
        workspace = write_case_policy(Workspace(directory), kind, *old_waits)
        workspace.run_replay(records, step_bytes=rng.choice([600, 10**8]), **end_options)
        (advice,) = advise(
            workspace.ledger, watermark_delays=[f"{new_waits[0]}s"], allowed_latenesses=[f"{new_waits[1]}s"]
        )
        assert get_verification_errors(workspace) == []
        reassess(load_policy(write_case_policy(workspace, kind, *new_waits, version=2).policy), workspace.ledger)
        actual = export_version(workspace, 2)
        workspace.ledger = workspace.directory / "fresh.db"
        workspace.run_replay(records, **end_options)
        assert actual == export_version(workspace, 2)
        first_count, first_corrected, stable_count, stable_corrected = count_corrections(workspace)
        prediction = dict(zip(COUNT_COLUMNS, get_predicted_counts(advice, *new_waits), strict=True))
        assert prediction["first_scopes"] == first_count
        # A stable revision may differ from the first only in which subjects are missing, which no export shows.
        assert prediction["first_corrected"] >= first_corrected
        assert prediction["stable_scopes"] == stable_count
        assert prediction["stable_corrected"] == stable_corrected


@pytest.mark.long
@pytest.mark.parametrize("kind", CONTRACT_CASES)
@REDUCED_EXAMPLES
@given(seed=SEEDS)
def test_prune_does_not_change_unpruned_scopes(kind, seed):
    rng = random.Random(seed)
    records = [record_to_json(record) for record in CONTRACT_CASES[kind][1](rng)]
    records = drop_repeated_starts(records) if kind == "lifecycle" else records
    first_replay_end = format_time_offset(SPAN_SECONDS + rng.randrange(100))
    with tempfile.TemporaryDirectory() as directory:
        workspace = write_case_policy(Workspace(directory), kind, 0, rng.choice([0, 30]))
        workspace.run_replay(records, until=first_replay_end, step_bytes=rng.choice([600, 10**8]))
        before = format_time_offset(rng.randrange(SPAN_SECONDS // 2, SPAN_SECONDS))
        latest_revisions = workspace.get_assessment_fields("id", "is_stable", "known_at", current=True)
        pruned_scope_ids = {
            assessment_id.rpartition("/")[0]
            for assessment_id, is_stable, known_at in latest_revisions
            if is_stable and known_at < before
        }
        assert sum(contract.scopes for contract in prune(before, workspace.ledger)[0].contracts) == len(
            pruned_scope_ids
        )
        workspace.run_replay(records, final=True)
        assert get_verification_errors(workspace) == []
        names = ("id", "known_at", "statement", "events", "late", "stats")
        actual = workspace.get_assessment_fields(*names)
        workspace.ledger = workspace.directory / "whole.db"
        workspace.run_replay(records, until=first_replay_end)
        workspace.run_replay(records, final=True)
        expected = [
            row
            for row in workspace.get_assessment_fields(*names)
            if row[0].rpartition("/")[0] not in pruned_scope_ids or row[1] < before
        ]
        assert round_floats(actual) == round_floats(expected)
