"""`known_by_deadline` counts the events that had arrived by their deadline, regardless of `occurred_at`."""

import pytest

from tests.helpers.workspace import format_time_offset, make_event

LATENESS = 'allowed_lateness = "5m"\n'
LIFECYCLE = 'kind = "lifecycle"\nstarts = "Started"\noutcomes = { done = "Done" }\nwindow = "1m"\nwithin = "50s"\n'
POPULATION = 'kind = "population"\ndeclared_by = "Declared"\noutcomes = { done = "Done" }\n'
CADENCE = 'kind = "cadence"\nwindow = "1m"\nevery = "30s"\nforget_after = "20s"\n'
SEQUENCE = 'kind = "sequence"\nwindow = "1m"\n'
ENDS = [make_event("end-a", "a", 10, observed=60, type="Done"), make_event("end-b", "b", 10, observed=61, type="Done")]
READINGS = [make_event("first", "a", 10, sequence=1), make_event("second", "a", 35, observed=61, sequence=2)]


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("rules", "records"),
    [
        (LIFECYCLE, [*(make_event(f"start-{subject}", subject, 10, type="Started") for subject in "ab"), *ENDS]),
        (
            POPULATION,
            [
                make_event("batch", None, 0, type="Declared", subjects=["a", "b"], deadline=format_time_offset(60)),
                *ENDS,
            ],
        ),
        (CADENCE, READINGS),
        (SEQUENCE, READINGS),
    ],
    ids=["lifecycle", "population", "cadence", "sequence"],
)
def test_known_by_deadline_excludes_event_that_arrives_after_deadline(workspace, rules, records):
    workspace.write_policy(rules + LATENESS).run_replay(records, final=True)
    (assessment,) = workspace.query_ledger("assessments", current=True)
    assert assessment["observed_by_deadline"] == 2
    assert assessment["known_by_deadline"] == 1
