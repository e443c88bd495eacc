import json

import pytest

from coverage_engine import UsageError, check_policy, load_policy
from tests.helpers.cli import run_cli
from tests.helpers.workspace import CONFIG

CADENCE_RULES = 'kind = "cadence"\nwindow = "15m"\nallowed_lateness = "1m"\n'


@pytest.mark.parametrize(
    ("contract", "tables", "expected_error"),
    [
        (CADENCE_RULES + 'evry = "1m"', "", r'contract\[c\].evry: unknown key. Did you mean "every"'),
        (CADENCE_RULES, '[input.fields]\noccured_at = "t"', 'input.fields.occured_at: .*Did you mean "occurred_at"'),
        (CADENCE_RULES, '[input]\nmax_gap = "1d"', r"It belongs in \[policy\]"),
        (CADENCE_RULES, '[input]\ntimezone = "Europe/Stokholm"', 'Did you mean "Europe/Stockholm"'),
        (CADENCE_RULES.replace("cadence", "cadense"), "", 'Did you mean "cadence"'),
        ('kind = "cadence"\nwindow = "15m"', "", "allowed_lateness: is required"),
        (CADENCE_RULES + "every = 60", "", "every: 60 is no duration"),
        (CADENCE_RULES + 'every = "7m"', "", "must divide"),
        (CADENCE_RULES + 'after_stable = "ammend"', "", 'Did you mean "amend"'),
        (CADENCE_RULES + 'expected = { file = "r.csv", were = "x" }', "", 'expected.were: .*Did you mean "where"'),
        ('kind = "population"\nallowed_lateness = "1m"', "", "needs either `declared_by`"),
        (CADENCE_RULES + 'where = "a >"', "", r"contract\[c\].where: `a >` is not one SQL expression"),
        (CADENCE_RULES + 'where = "lenght(a) > 1"', "", "its SQL cannot run.*lenght"),
        (CADENCE_RULES + 'where = "t::TIMESTAMPTZ < now()"', "", "reads the wall clock"),
        (CADENCE_RULES + "where = \"(SELECT 1 FROM read_text('policy.toml')) = 1\"", "", "its SQL cannot run"),
        (CADENCE_RULES + "window =", "", "not valid TOML.*line"),
    ],
)
def test_invalid_policy_error_names_key_and_cause(workspace, contract, tables, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        check_policy(load_policy(workspace.write_policy(contract, tables).policy))


@pytest.mark.parametrize("policy", sorted(CONFIG.rglob("*.toml")), ids=lambda path: path.parent.name)
def test_example_policy_is_valid_and_rules_round_trip(policy):
    loaded = load_policy(policy)
    check_policy(loaded)
    assert loaded.from_rules(loaded.serialize_rules()).serialize_rules() == loaded.serialize_rules()


def test_check_command_prints_json_schema():
    schema = json.loads(run_cli("check", "--schema").stdout)
    assert "allowed_lateness" in schema["$defs"]["Cadence"]["required"]
