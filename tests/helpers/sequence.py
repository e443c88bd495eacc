"""Input builders and result readers for the tests of `sequence` contracts."""

from tests.helpers.workspace import make_event

SEQUENCE_RULES = 'kind = "sequence"\nwindow = "1m"\nallowed_lateness = "5m"\n'


def make_numbered_events(*specs, subject="a", **fields):
    """Return an event for each of `specs`: (number, occurred) or (number, occurred, observed), in seconds."""
    return [
        make_event(f"{subject}{fields}{index}", subject, *times, sequence=number, **fields)
        for index, (number, *times) in enumerate(specs)
    ]


def list_missing_ranges(workspace, *selection):
    """Return the first and last number of each missing range."""
    return [(row["first_number"], row["last_number"]) for row in workspace.query_ledger("missing", *selection)]
