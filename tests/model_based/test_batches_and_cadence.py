"""Seeded streams, through the engine in many ways and through the reference model in one."""

import math
import random

import pytest
from hypothesis import given

from tests.helpers.model_comparison import (
    SEEDS,
    compare_with_model,
    format_roster_lines,
    generate_batch_records,
    generate_reading_records,
)
from tests.reference_model.core import CadenceModel, PopulationModel


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("by_subject", [False, True])
@given(seed=SEEDS)
def test_batch_population_matches_model(by_subject, seed):
    rng = random.Random(seed)
    contract_toml = """kind = "population"\ndeclared_by = "Declared"\nstages = { generated = "Generated" }
        outcomes = { accepted = "Accepted", rejected = "Rejected" }\n"""
    contract_toml += "" if by_subject else 'group_by = "correlationId"'
    compare_with_model(
        rng, generate_batch_records(rng, by_subject), PopulationModel(rng.choice([0, 10]), by_subject), contract_toml
    )


@given(seed=SEEDS)
def test_cadence_with_declared_roster_matches_model(seed):
    rng = random.Random(seed)
    roster = {
        subject: (rng.choice([-math.inf, 95, 240]), rng.choice([math.inf, 305, 480]), rng.choice([None, 10, 60]))
        for subject in ["a", "b", "never"]
    }
    contract_toml = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nvalues = "value"\nexpected = "roster.csv"'
    contract = CadenceModel(rng.choice([0, 10]), 60, 20, roster)
    compare_with_model(
        rng,
        generate_reading_records(rng),
        contract,
        contract_toml,
        lambda workspace: workspace.write_file("roster.csv", format_roster_lines(roster)),
    )


@given(seed=SEEDS)
def test_cadence_with_learned_roster_matches_model(seed):
    rng = random.Random(seed)
    forget_after = rng.choice([25, 100, 5_000])
    contract_toml = (
        f'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nvalues = "value"\nforget_after = "{forget_after}s"'
    )
    compare_with_model(
        rng,
        generate_reading_records(rng),
        CadenceModel(rng.choice([0, 10]), 60, 20, forget_after=forget_after),
        contract_toml,
    )
