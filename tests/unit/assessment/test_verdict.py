"""The definitions of `missing`, `verdict` and `limited_by` give the same values in Polars and in each database."""

from contextlib import closing

import polars as pl
import pytest

from coverage_engine.assessment.verdict import (
    MISSING,
    VERDICT,
    build_limited_by_sql,
    build_missing_sql,
    build_verdict_sql,
    has_verdict,
)
from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.helpers.api_client import replay_nordic

# expected, observed, waived; and the resulting missing count and verdict
VERDICT_CASES = [
    (5, 5, 0, 0, "complete"),
    (5, 3, 2, 0, "complete"),
    (0, 0, 0, 0, "complete"),
    (5, 3, 1, 1, "incomplete"),
    (None, 3, 0, None, "unknown"),
]
# unknown_cause, in_gap, is_unmeasured and stale_flow, as SQL; and the resulting `limited_by`
LIMITED_BY_CASES = [
    ("NULL", "false", "false", "NULL", None),
    ("NULL", "true", "false", "NULL", "source gap"),
    ("NULL", "false", "true", "'a/b'", "lateness not measured, stale flow a/b"),
    ("'ambiguous'", "true", "true", "'a/b'", "ambiguous, source gap, lateness not measured, stale flow a/b"),
]


@pytest.fixture
def database(workspace_per_database):
    with closing(connect_to_ledger(replay_nordic(workspace_per_database).ledger)) as connection:
        yield connection


@pytest.mark.parametrize(("expected", "observed", "waived", "missing", "verdict"), VERDICT_CASES)
def test_polars_computes_missing_and_verdict(expected, observed, waived, missing, verdict):
    counts = pl.DataFrame([{"expected": expected, "observed": observed, "waived": waived}]).cast(pl.Int64)
    result = counts.select(MISSING, VERDICT)
    assert result.row(0, named=True) == {"missing": missing, "verdict": verdict}
    assert [name for name in ("complete", "incomplete", "unknown") if result.filter(has_verdict(name)).height] == [
        verdict
    ]


def test_database_computes_missing_and_verdict(database):
    row = "SELECT CAST(? AS BIGINT) AS expected, CAST(? AS BIGINT) AS observed, CAST(? AS BIGINT) AS waived"
    sql = f"SELECT {build_missing_sql('r.')}, {build_verdict_sql('r.')} FROM ({row}) r"
    for *counts, missing, verdict in VERDICT_CASES:
        assert database.fetch_all(sql, counts) == [(missing, verdict)], counts


def test_polars_and_database_list_caveats_in_order(database):
    for unknown_cause, in_gap, is_unmeasured, stale_flow, limited_by in LIMITED_BY_CASES:
        row = (
            f"SELECT CAST({unknown_cause} AS TEXT) AS unknown_cause, {in_gap} AS in_gap, "
            f"{is_unmeasured} AS is_unmeasured, CAST({stale_flow} AS TEXT) AS stale_flow"
        )
        select = f"SELECT {build_limited_by_sql('r.is_unmeasured', 'r.stale_flow')}"
        assert database.fetch_all(f"{select} FROM ({row}) r") == [(limited_by,)]
        tables = pl.SQLContext(r=pl.SQLContext().execute(row))
        assert tables.execute(f"{select} FROM r", eager=True).item() == limited_by
