import polars as pl
import pytest

from coverage_engine.core.findings.aggregation import aggregate_findings
from coverage_engine.sources.base import build_gap_findings
from coverage_engine.timestamps import SECOND


@pytest.mark.parametrize("causes", [["partition 0.", "partition 1."], ["partition 1.", "partition 0."]])
def test_finding_does_not_depend_on_the_order_of_items_without_a_record(causes):
    items = build_gap_findings([(SECOND, cause) for cause in causes])
    findings = aggregate_findings(items, pl.DataFrame(), fetch_records=None)
    assert findings["message"].to_list() == ["partition 0. And 1 more."]
