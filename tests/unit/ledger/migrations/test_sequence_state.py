"""A replay continues from a sequence's keyed state of format 1."""

import lzma
import shutil

from tests.helpers.format1 import FIXTURES
from tests.helpers.sequence import list_missing_ranges, make_numbered_events


def test_migration_preserves_pages_reset_candidates_and_subjects_with_slash(workspace):
    fixture = FIXTURES / "sequence-keys"
    workspace.ledger.write_bytes(lzma.decompress((fixture / "sqlite.db.xz").read_bytes()))
    shutil.copy(fixture / "policy.toml", workspace.policy)
    late_numbers = [(2 * index + 1, index + 0.5, 310) for index in range(1, 70)]
    events = make_numbered_events(*late_numbers, (141, 311), subject="a/b") + make_numbered_events(
        (2, 302, 312), subject="c", session="d"
    )
    workspace.run_replay(events + make_numbered_events((1, 313), subject="e"), workers=3)
    workspace.run_replay(make_numbered_events((142, 320), subject="a/b", type="later"), final=True, workers=2)

    assert sorted(workspace.get_assessment_fields("group", "expected", "observed", "duplicates", current=True)) == [
        ("a/b", 4, 4, 0),
        ("a/b", 20, 20, 0),
        ("a/b", 119, 118, 0),
        ("c/d", 3, 3, 0),
        ("e", 5, 5, 0),
    ]
    assert list_missing_ranges(workspace) == [(1, 1)]
    assert ("sequence_reset", "e") in workspace.get_finding_fields("kind", "group")
