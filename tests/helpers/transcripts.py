"""Replays the examples in config/, and compares their assessments with expected.jsonl."""

import json

import pytest

from tests.helpers.workspace import CONFIG


def replay_example(workspace, name, events="events.jsonl", **options):
    workspace.policy = CONFIG / name / "policy.toml"
    workspace.run_replay(CONFIG / name / events, **options)
    return workspace


def load_transcript(name):
    return [json.loads(line) for line in (CONFIG / name / "expected.jsonl").read_text().splitlines()]


def assert_matches_transcript(rows, expected):
    """Assert that the assessments `rows` have the fields that `expected` lists. Statistics may differ by 1e-9."""

    def get_sort_key(row):
        return row["group"], row["deadline"], row["revision"]

    assert len(rows) == len(expected)
    for row, expected_row in zip(sorted(rows, key=get_sort_key), sorted(expected, key=get_sort_key), strict=True):
        for value, stats in expected_row.get("stats", {}).items():
            assert {name: row["stats"][value][name] for name in stats} == pytest.approx(stats, rel=1e-9)
        assert {name: row[name] for name in expected_row} == expected_row | (
            {"stats": row["stats"]} if "stats" in expected_row else {}
        )
