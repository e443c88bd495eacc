"""A test's working directory, and builders for its events and timestamps."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from coverage_engine import Ledger, Replay, load_policy
from coverage_engine.serialization import to_json_lines
from tests.helpers.cli import run_cli

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
CONFIG = ROOT / "config"
PUBLIC_DATA = ROOT.parent / "shared" / "data"
ORIGIN = datetime(2026, 3, 11, 8, tzinfo=UTC)

requires_public_data = pytest.mark.skipif(
    not PUBLIC_DATA.exists(), reason="the public data sets are not beside the checkout"
)


def format_time_offset(seconds):
    """Return the ISO timestamp that lies `seconds` after `ORIGIN`."""
    return (ORIGIN + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")


def parse_time_offset(text):
    """Return the seconds from `ORIGIN` to the ISO timestamp `text`, or None for None."""
    return None if text is None else (datetime.fromisoformat(text) - ORIGIN).total_seconds()


def make_event(id_, subject, occurred, observed=None, **fields):
    """Return a record. `occurred` and `observed`, which defaults to it, are seconds after `ORIGIN`."""
    times = {
        "occurredAt": format_time_offset(occurred),
        "observedAt": format_time_offset(occurred if observed is None else observed),
    }
    return {"id": id_, "subject": subject, **times, **fields}


def frame_to_dicts(frame):
    """Return the rows of `frame` as the JSON export encodes them."""
    return [json.loads(line) for line in to_json_lines(frame)]


class Workspace:
    """A directory with a policy, its inputs and a ledger."""

    def __init__(self, directory):
        self.directory, self.ledger, self.policy = (
            Path(directory),
            Path(directory) / "ledger.db",
            Path(directory) / "policy.toml",
        )

    def write_file(self, name, content):
        """Write `content` (text, bytes, or a list of records as JSON Lines) to the file `name`, and return its path."""
        if isinstance(content, list):
            content = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in content)
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write_policy(self, contract, tables="", settings="", version=1):
        """Write a policy with one contract, `c`, and return the workspace.

        The arguments are TOML: the contract's keys, further tables, and further keys of `[policy]`.
        """
        header = f'[policy]\nid = "test"\nversion = {version}\n{settings}\n{tables}\n'
        self.write_file("policy.toml", f'{header}\n[[contract]]\nid = "c"\n{contract}\n')
        return self

    def run_replay(self, *inputs, workers=1, processes=1, **options):
        """Replay `inputs`, each a path or a list of records, and return the `Replayed`."""
        paths = [
            self.write_file(f"events{index}.jsonl", source) if isinstance(source, list) else source
            for index, source in enumerate(inputs)
        ]
        return Replay(load_policy(self.policy), paths, ledger=self.ledger, **options).run(processes, workers)

    def query_ledger(self, method, *arguments, **options):
        """Call the `Ledger` method named `method`, and return its rows as dictionaries."""
        with Ledger(self.ledger) as ledger:
            return frame_to_dicts(getattr(ledger, method)(*arguments, **options))

    def get_assessment_fields(self, *names, **options):
        """Return the fields `names` of each assessment, as tuples."""
        return [tuple(row[name] for name in names) for row in self.query_ledger("assessments", **options)]

    def get_finding_fields(self, *names):
        """Return the fields `names` of each finding, as tuples."""
        return [tuple(row[name] for name in names) for row in self.query_ledger("findings")]

    def run_cli(self, *arguments):
        """Run the command in this process, on the workspace's ledger and from its directory."""
        return run_cli(*arguments, "--ledger", self.ledger, cwd=self.directory)
