"""Seeded faults of the sources, judged by a model that knows what was really produced. SEEDS=200 searches further."""

import os
from contextlib import closing

import pytest

from coverage_engine import verify
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.ledger.state_backend import LedgerStateBackend
from tests.helpers.services import get_history, parse_epoch, wait_for_clock
from tests.helpers.source_faults import FIRST_SECOND, SourceFaultSimulation
from tests.reference_model.sources import WINDOW_SECONDS, find_false_verdicts, find_unaccounted_records

pytestmark = pytest.mark.services

SEED_COUNT = int(os.environ.get("SEEDS", "6"))


def read_counted_ids_and_gaps(workspace):
    with closing(connect_to_ledger(workspace.ledger)) as database:
        backend = LedgerStateBackend(database, get_history(workspace).history)
        chunks = [records for _, records in backend.read_evidence(backend.list_steps_after(0)) if "id" in records]
        gaps = [(low / 1e6, high / 1e6) for low, high in backend.list_source_gaps()]
    return {id_ for records in chunks for id_ in records["id"]}, gaps


def list_stable_verdicts(workspace, produced_until, current):
    """Return the scope and verdict of each last revision, or without `current`, of each from the stable one on."""
    verdicts = []
    for row in workspace.query_ledger("assessments", current=current):
        window = int(parse_epoch(row["window_start"])) if row["contract"] == "readings" else None
        if row["is_stable"] and (window or 0) + WINDOW_SECONDS <= produced_until:
            verdicts.append(((row["contract"], row["group"], window), row["verdict"]))
    return verdicts


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_no_source_fault_gives_a_false_verdict_or_loses_a_record_silently(workspace, seed, record_property):
    simulation = SourceFaultSimulation(workspace, seed)
    try:
        simulation.run(lambda second: wait_for_clock(workspace, second))
    finally:
        print(simulation.faults)
        simulation.kill_worker()
        simulation.log.close()
    verdicts = list_stable_verdicts(workspace, simulation.produced_until, current=True)
    counted_ids, gaps = read_counted_ids_and_gaps(workspace)
    verdict_names = [verdict for _, verdict in verdicts]
    for name in ("complete", "incomplete", "unknown"):
        record_property(name, verdict_names.count(name))
    record_property("lost", len(simulation.production.records.keys() - counted_ids))
    whole_scopes = simulation.production.list_whole_scopes(FIRST_SECOND)
    assert find_false_verdicts(whole_scopes, verdicts) == []
    if simulation.has_ordered_majority():  # then no stable verdict may even have needed a correction
        stable_verdicts = list_stable_verdicts(workspace, simulation.produced_until, current=False)
        assert find_false_verdicts(whole_scopes, stable_verdicts) == []
    assert find_unaccounted_records(simulation.production, counted_ids, gaps) == []
    assert counted_ids - {None} <= simulation.production.records.keys(), "an aborted record was counted"
    assert bool(gaps) == (("source_gap",) in workspace.get_finding_fields("kind"))
    assert "complete" in verdict_names
    assert simulation.may_lose or "unknown" not in verdict_names, "a gap was reported although nothing could be lost"
    assert verify(workspace.ledger).passed
