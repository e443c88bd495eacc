"""A contract kind that is defined outside the package needs a policy model, a `Contract` and one registration."""

from typing import Literal
from unittest.mock import patch

import polars as pl
import pytest
from polars import col

from coverage_engine import Policy, UsageError, load_policy
from coverage_engine.core.accumulators import COUNTERS, AccumulatorSchema, get_counter_deltas, is_known_by
from coverage_engine.core.contracts.base import Contract, get_entry_columns, join_version_columns
from coverage_engine.core.contracts.interfaces import FrameWithFindings
from coverage_engine.core.entries import decode_group_key, get_event_weight
from coverage_engine.core.windows import TumblingWindows
from coverage_engine.policy.contracts import CONTRACT_KINDS, BaseContract, register_contract_kind
from coverage_engine.policy.types import WindowLength
from tests.helpers.audit import get_verification_errors
from tests.helpers.workspace import format_time_offset, make_event

QUOTA_RULES = 'kind = "quota"\nwindow = "1m"\nminimum = 2\nallowed_lateness = "30s"\n'


class QuotaRules(BaseContract):
    """A subject that sends in a window must send at least `minimum` events in it."""

    subject_is_group = True

    kind: Literal["quota"]
    window: WindowLength
    minimum: int


class QuotaContract(Contract[QuotaRules]):
    """Counts the events of each subject in each window. It has no keyed state."""

    trigger_measures = ("observed",)
    accumulator_schema = AccumulatorSchema(sums=(*COUNTERS, "observed", "known_by_deadline", "waived"))

    def __init__(self, policy, rules):
        super().__init__(policy, rules)
        self.columns = {}
        self._windows = TumblingWindows(rules.window, policy.timezone)

    def get_record_shard_key(self, records):
        return col("subject")

    def get_entry_shard_key(self):
        return self.get_subject()

    def get_index_key(self):
        return col("window").cast(pl.String)

    def get_subject(self):
        return decode_group_key()[-1]

    def map_records(self, records):
        group_key, window = self.get_group_key(records, col("subject")), self._windows.get_start(col("occurred_at"))
        return records.select(group_key, *get_entry_columns(records), window=window)

    def get_aggregation_key(self, entries):
        return col("record")

    def compute_scope_versions(self, scopes, control_entries):
        deadline = self._windows.get_end(col("window"))
        return scopes.select(
            "scope", since="opened_at", window_start="window", deadline=deadline, denominator=pl.lit("declared")
        )

    def compute_deltas(self, entries, versions, after):
        deltas = join_version_columns(entries, versions, "deadline", "first_due").select(
            "version",
            "tick",
            observed=get_event_weight(),
            known_by_deadline=get_event_weight() * is_known_by(col("deadline")),
            waived=0,
            **get_counter_deltas(pl.lit(True)),
        )
        return FrameWithFindings(deltas)

    def extract_output(self):
        return {
            "expected": pl.max_horizontal("observed", self.rules.minimum),
            "observed_by_deadline": col("observed"),
            "unexpected": pl.lit(0, pl.Int64),
            "outcomes": pl.lit("{}"),
            "stages": pl.lit("{}"),
        }

    def format_summary(self):
        return pl.format("{} of {} events", "observed", "expected")

    def list_missing_items(self, entries, versions):
        """Return no rows: the missing events have no names, so the query reports their count."""
        return versions.select("version", subject=self.get_subject()).clear()


@pytest.fixture
def quota_kind():
    with patch.dict(CONTRACT_KINDS):
        register_contract_kind(QuotaRules, f"{__name__}:QuotaContract")
        yield


@pytest.mark.usefixtures("quota_kind")
def test_registered_kind_is_replayed_resumed_queried_and_verified(workspace):
    events = [make_event("1", "a", 0), make_event("2", "b", 5), make_event("3", "b", 10)]
    late_event = make_event("4", "a", 20, observed=70)
    workspace.write_policy(QUOTA_RULES).run_replay([*events, late_event], until=format_time_offset(65))
    assert workspace.get_assessment_fields("group", "verdict", "statement") == [
        ("a", "incomplete", "Preliminary: 1 of 2 events, 1 unknown."),
        ("b", "complete", "Preliminary: 2 of 2 events."),
    ]
    assert [(row["group"], row["unnamed"]) for row in workspace.query_ledger("missing")] == [("a", 1)]

    workspace.run_replay([*events, late_event], final=True, workers=2)
    assert workspace.get_assessment_fields("group", "status", "verdict")[2:] == [
        ("a", "corrected", "complete"),
        ("a", "stable", "complete"),
        ("b", "stable", "complete"),
    ]
    assert [row["effect"] for row in workspace.query_ledger("explain", "a")] == ["counted", "counted"]
    assert get_verification_errors(workspace) == []


@pytest.mark.usefixtures("quota_kind")
def test_registered_kind_is_validated_and_in_json_schema(workspace):
    with pytest.raises(UsageError, match=r'contract\[c\]\.minimun: unknown key\. Did you mean "minimum"'):
        load_policy(workspace.write_policy(QUOTA_RULES.replace("minimum", "minimun")).policy)
    assert "quota" in Policy.model_json_schema()["properties"]["contract"]["items"]["discriminator"]["mapping"]


def test_unregistered_kind_is_rejected(workspace):
    with pytest.raises(UsageError, match='`kind` is one of population, cadence, lifecycle, sequence, not "quota"'):
        load_policy(workspace.write_policy(QUOTA_RULES).policy)


@pytest.mark.usefixtures("quota_kind")
def test_second_registration_of_kind_name_is_rejected():
    with pytest.raises(ValueError, match='"quota" is already registered'):
        register_contract_kind(QuotaRules, f"{__name__}:QuotaContract")
