"""Subjects that are not on a roster, and roster columns that nothing reads."""

import pytest

from coverage_engine import UsageError, check_policy, load_policy
from tests.helpers.cli import run_cli
from tests.helpers.workspace import CASES, format_time_offset, make_event

COMMON_RULES = 'expected = "roster.csv"\nwindow = "1m"\nallowed_lateness = "1m"\n'
CADENCE_RULES = COMMON_RULES + 'kind = "cadence"\nevery = "20s"\n'
RECURRING_RULES = COMMON_RULES + 'kind = "population"\n'
parametrize_rules = pytest.mark.parametrize("rules", [CADENCE_RULES, RECURRING_RULES], ids=["cadence", "recurring"])


def list_unexpected_subject_messages(workspace):
    return [
        message for kind, message in workspace.get_finding_fields("kind", "message") if kind == "unexpected_subject"
    ]


def test_finding_names_near_miss_in_letter_case(workspace):
    workspace.policy = CASES / "subject-near-miss" / "policy.toml"
    workspace.run_replay(final=True)
    assert [message for message in list_unexpected_subject_messages(workspace) if "DEPOT" in message] == [
        'The subject "DEPOT" is not on the roster for this window. '
        'The roster has "Depot", which differs only in letter case.'
    ]


def test_finding_names_tenant_mismatch_and_correlation_check_fails(workspace):
    workspace.policy = CASES / "roster-tenant-mismatch" / "policy.toml"
    workspace.run_replay(final=True)
    output = workspace.run_cli("status").stdout
    (message,) = list_unexpected_subject_messages(workspace)
    assert message.endswith('which differs only in tenant ("acme" in the roster, none in the event).')
    (answer,) = [line.split()[1] for line in output.splitlines() if line.strip().startswith("correlated")]
    assert answer == "no"


@pytest.mark.long
@parametrize_rules
def test_unlisted_subject_is_reported_once_across_steps_and_restarts(workspace, rules):
    workspace.write_policy(rules).write_file("roster.csv", ["subject,environment", "m1,production"])
    events = [make_event(f"e{time}", "M1", time, environment="test") for time in range(0, 200, 20)]
    workspace.run_replay(events, until=format_time_offset(90), step_bytes=300)
    workspace.run_replay(events, final=True, workers=3)
    (message,) = list_unexpected_subject_messages(workspace)
    assert message.endswith('letter case and environment ("production" in the roster, "test" in the event).')
    assert {
        cause for verdict, cause in workspace.get_assessment_fields("verdict", "limited_by") if verdict == "unknown"
    } == {"not owed by the roster"}


def test_recurring_roster_names_near_miss_in_declared_window(workspace):
    workspace.write_policy(RECURRING_RULES).write_file("roster.csv", ["subject", "Depot"])
    workspace.run_replay([make_event("1", "DEPOT", 0), make_event("2", "other", 1)], final=True)
    assert list_unexpected_subject_messages(workspace) == [
        'The subject "DEPOT" is not in the declared population. '
        'The roster has "Depot", which differs only in letter case.',
        'The subject "other" is not in the declared population.',
    ]


def test_subject_is_reported_only_in_window_outside_its_validity(workspace):
    workspace.write_policy(CADENCE_RULES).write_file("roster.csv", ["subject,valid_to", f"a,{format_time_offset(30)}"])
    workspace.run_replay([make_event(f"e{time}", "a", time) for time in (0, 40, 70)], final=True)
    assert workspace.get_finding_fields("kind", "window_start") == [("unexpected_subject", format_time_offset(60))]


@parametrize_rules
@pytest.mark.parametrize(
    ("column", "intended"), [("vaild_to", "valid_to"), ("valid_until", "valid_to"), ("tennant", "tenant")]
)
def test_misspelled_roster_column_is_rejected(workspace, rules, column, intended):
    workspace.write_policy(rules).write_file("roster.csv", [f"subject,{column}", f"a,{format_time_offset(0)}"])
    with pytest.raises(UsageError, match=f'nothing reads the column "{column}". Did you mean "{intended}"'):
        workspace.run_replay([make_event("1", "a", 0)])


def test_misspelled_key_in_one_json_row_is_rejected(workspace):
    rows = [*({"subject": f"s{number}"} for number in range(600)), {"subject": "a", "validTo": format_time_offset(0)}]
    workspace.write_policy(CADENCE_RULES.replace(".csv", ".jsonl")).write_file("roster.jsonl", rows)
    with pytest.raises(UsageError, match=r'"validTo"\. Did you mean "valid_to"'):
        check_policy(load_policy(workspace.policy))


@pytest.mark.parametrize("source", ['"validTo"', '{ sql = "NULL" }'])
def test_field_mapping_suppresses_misspelling_error(workspace, source):
    expected = f'{{ file = "roster.csv", fields = {{ valid_to = {source} }} }}'
    workspace.write_policy(CADENCE_RULES.replace('"roster.csv"', expected)).write_file(
        "roster.csv", ["subject,validTo", f"a,{format_time_offset(0)}"]
    )
    assert check_policy(load_policy(workspace.policy)) == {"c": 1}


def test_unread_roster_columns_are_logged(workspace, caplog):
    workspace.write_policy(RECURRING_RULES).write_file("roster.csv", ["subject,tenant_id,every,city", "a,7,1m,Oslo"])
    result = run_cli("check", workspace.policy)
    assert result.returncode == 0
    assert '"columns": ["tenant_id", "every", "city"]' in result.stderr
    workspace.run_replay([make_event("1", "a", 0)])
    reported = [record.details["columns"] for record in caplog.records if record.msg == "population_columns_unread"]
    assert reported == [["tenant_id", "every", "city"]]
