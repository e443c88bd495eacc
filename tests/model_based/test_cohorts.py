"""Seeded streams of lifecycles and recurring rosters, through the engine and through their reference models."""

import math
import random
from unittest.mock import patch

import pytest
from hypothesis import given

from coverage_engine.ledger import cohort_index
from tests.helpers.model_comparison import (
    GRID_SECONDS,
    SEEDS,
    SPAN_SECONDS,
    SUBJECTS,
    TICKS,
    compare_with_model,
    generate_batch_records,
    make_timed_record,
    with_fewer_examples,
)
from tests.helpers.workspace import format_time_offset, parse_time_offset
from tests.reference_model.cohorts import LifecycleModel, WindowedPopulationModel
from tests.reference_model.core import PopulationModel

# A finding may be due at a time that was rounded up to the next tick.
FINDING_TICKS = [tick + rounding for tick in TICKS for rounding in (0, 1)]


def add_ties(rng, records):
    """Return `records`, some with the time of occurrence of another of their subject."""
    for record in rng.sample(records, len(records) // 3):
        other = rng.choice([other for other in records if other.get("subject") == record.get("subject")])
        record |= {"occurred": other["occurred"], "observed": other["occurred"] + rng.choice([0, 5, 60, 200])}
    return records


def list_findings(findings, *kinds):
    """Return (tick, kind, subject) for each record of the findings of these kinds, sorted."""
    return sorted(
        (parse_time_offset(finding["known_at"]), finding["kind"], record["subject"])
        for finding in findings
        for record in finding["records"]
        if finding["kind"] in kinds
    )


def generate_order_records(rng):
    tenants, records = rng.choice([[None], [None, "x"]]), []
    subjects = rng.choice([["a"], ["a", "b"], [*SUBJECTS, "d", "e"]])
    for number in range(rng.randint(4, 45)):
        record = make_timed_record(rng, number) | {"subject": rng.choice(subjects), "tenant": rng.choice(tenants)}
        record["type"] = rng.choice(["Ordered", "Ordered", "Paid", "Paid", "Paid", "Shipped", "Cancelled"])
        if record["type"] == "Ordered":
            record |= {"group": rng.choice(["g1", "g2"]), "amount": rng.choice(["0.3", "0.3", "0.2", "0", "-0.2"])}
            record |= {"deadline": rng.randrange(0, SPAN_SECONDS, GRID_SECONDS)} if rng.random() < 0.3 else {}
        elif record["type"] == "Paid" or (record["type"] == "Cancelled" and rng.random() < 0.3):
            record["amount"] = rng.choice(["0.1", "0.1", "0.2", "0.29", "-0.1", "-0.2"])
        causes = [other["id"] for other in records if other["subject"] == record["subject"]]
        records.append(record | ({"cause": rng.choice(causes)} if causes and rng.random() < 0.3 else {}))
    return records


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("match_amounts", [False, True])
@with_fewer_examples
@given(seed=SEEDS)
def test_lifecycle_contract_matches_model(match_amounts, seed):
    rng = random.Random(seed)
    within, tolerance = rng.choice([0, 30, 200]), rng.choice(["0", "0.01"]) if match_amounts else None
    lateness, grace = rng.choice([0, 30, 120]), rng.choice([None, None, 0, 1_000])
    model_grace = min(lateness, within) if grace is None else grace
    contract = LifecycleModel(rng.choice([0, 10]), 120, within, model_grace, tolerance, grouped=rng.random() < 0.3)
    contract_toml = f"""kind = "lifecycle"\nstarts = "Ordered"\nwindow = "2m"\nwithin = "{within}s"
        outcomes = {{ paid = "Paid", cancelled = "Cancelled" }}\nstages = {{ shipped = "Shipped" }}\n"""
    contract_toml += "" if grace is None else f'redispatch_grace = "{grace}s"\n'
    records = add_ties(rng, generate_order_records(rng))
    contract_toml += 'deadline = "deadline"\n' * any("deadline" in record for record in records)
    records.append(make_timed_record(rng, "last") | {"type": "Ordered", "subject": "z", "group": "g1", "amount": "1"})
    contract_toml += f'match = {{ value = "amount", tolerance = {tolerance} }}\n' * match_amounts
    contract_toml += 'group_by = "correlationId"' * contract.grouped
    with patch.object(cohort_index, "_MIN_NODE_CAPACITY_ENTRIES", 1):  # so that a few subjects make a tree
        findings, _, _ = compare_with_model(
            rng, records, contract, contract_toml, ticks=FINDING_TICKS, lateness=lateness
        )
    assert list_findings(findings, "overdue", "unmatched", "outcome_conflict") == sorted(
        contract.list_findings(lateness)
    )


@with_fewer_examples
@given(seed=SEEDS)
def test_batch_outcome_conflicts_match_model(seed):
    rng = random.Random(seed)
    contract_toml = """kind = "population"\ndeclared_by = "Declared"\nstages = { generated = "Generated" }
        outcomes = { accepted = "Accepted", rejected = "Rejected" }\ngroup_by = "correlationId"\n"""
    contract = PopulationModel(rng.choice([0, 10]))
    findings, _, _ = compare_with_model(
        rng, add_ties(rng, generate_batch_records(rng, by_subject=False)), contract, contract_toml
    )
    expected = [(tick, "outcome_conflict", subject) for (subject, *_), tick in contract.tied_at.items()]
    assert list_findings(findings, "outcome_conflict") == sorted(expected)


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("by_period", [False, True])
@with_fewer_examples
@given(seed=SEEDS)
def test_windowed_population_matches_model(by_period, seed):
    rng = random.Random(seed)
    roster = [
        (tenant, subject, rng.choice([-math.inf, 95, 240]), rng.choice([math.inf, 305, 480]))
        for tenant in rng.choice([[None], [None, "x"], ["x", "y"]])
        for subject in ["a", "b", "007", "never"]
    ]
    lines = ["tenant,subject,valid_from,valid_to"] + [
        ",".join(
            [tenant or "", subject, *(format_time_offset(time) if math.isfinite(time) else "" for time in validity)]
        )
        for tenant, subject, *validity in roster
    ]
    records = [record for record in generate_batch_records(rng, by_subject=True) if record["type"] != "Declared"]
    for record in records if by_period else ():
        record["period"] = record["occurred"] + rng.choice([0, -100, -100, -300, 100])
    due = rng.choice([0, 30, 200])
    contract_toml = f"""kind = "population"\nexpected = "roster.csv"\nwindow = "2m"\ndue = "{due}s"
        stages = {{ generated = "Generated" }}\noutcomes = {{ accepted = "Accepted", rejected = "Rejected" }}\n"""
    contract = WindowedPopulationModel(rng.choice([0, 10]), 120, due, roster, by_period)
    compare_with_model(
        rng,
        records,
        contract,
        contract_toml + 'period = "period"' * by_period,
        lambda workspace: workspace.write_file("roster.csv", lines),
    )
