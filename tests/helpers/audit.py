"""Helpers for the tests of `verify`, `reassess`, `advise` and `prune`."""

import json
import math
from collections import defaultdict
from contextlib import closing

import pytest

from coverage_engine import Ledger, Selection, verify
from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.helpers.services import create_database, parse_epoch
from tests.helpers.workspace import CONFIG
from tests.reference_model.core import TRIGGER_MEASURES

READINGS_CONTRACT = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "1m"\n'
DATABASES = ["sqlite", pytest.param("postgresql", marks=pytest.mark.services)]


def use_database(database, workspace):
    if database == "postgresql":
        workspace.ledger = create_database()
    return workspace


def copy_example(workspace, name, changes=None):
    """Copy the example `name` from config/. `changes` maps substrings of its policy to their replacements."""
    for path in (CONFIG / name).iterdir():
        workspace.write_file(path.name, path.read_bytes())
    return edit_policy(workspace, changes or {})


def edit_policy(workspace, changes):
    text = workspace.policy.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    workspace.write_file("policy.toml", text)
    return workspace


def tamper_with_table(workspace, table, *statements):
    """Execute `statements` with the append-only triggers of `table` disabled."""
    with (
        closing(connect_to_ledger(workspace.ledger)) as database,
        database.open_transaction(),
        database.disable_append_only(table),
    ):
        for statement in statements:
            assert database.execute(*(statement if isinstance(statement, tuple) else [statement]))


def fetch_rows(workspace, sql):
    with closing(connect_to_ledger(workspace.ledger)) as database:
        return database.fetch_all(sql)


def get_verification_errors(workspace, **options):
    verification = verify(workspace.ledger, **options)
    errors = [*verification.faults, *(error for history in verification.histories for error in history.faults)]
    assert verification.passed == (not errors)
    return [error.message for error in errors]


def round_floats(value):
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.8g}"))


def export_version(workspace, version):
    selection = Selection(version=version)
    return {
        name: round_floats(workspace.query_ledger(name, selection))
        for name in ("assessments", "findings", "open_scopes")
    }


def count_corrections(workspace):
    """Return the counts of scopes that were assessed, changed afterwards, became stable, and changed after that.

    Like `advise`, it leaves out what only the end of a sealed input caused.
    """
    with Ledger(workspace.ledger) as ledger:
        history = ledger.histories()[-1]
    input_end = history.newest_occurred_at / 1e6 if history.sealed else math.inf
    last_input_tick = math.ceil(history.opened / 1e6)
    revisions_by_scope, stable_revisions_by_scope = defaultdict(list), defaultdict(list)
    for row in workspace.query_ledger("assessments"):
        if row["window_start"] and parse_epoch(row["window_start"]) > input_end:
            continue
        is_truncated = row["window_start"] and parse_epoch(row["deadline"]) > input_end
        is_caused_by_seal = is_truncated and parse_epoch(row["known_at"]) > last_input_tick
        scope_id = row["id"].rpartition("/")[0]
        for by_scope in (revisions_by_scope, stable_revisions_by_scope) if row["is_stable"] else (revisions_by_scope,):
            if not (is_caused_by_seal and by_scope[scope_id]):
                by_scope[scope_id].append(row)
    return (
        len(revisions_by_scope),
        sum(map(_has_changed, revisions_by_scope.values())),
        len(stable_revisions_by_scope),
        sum(map(_has_changed, stable_revisions_by_scope.values())),
    )


def _has_changed(revisions):
    """Return whether a later one of a scope's `revisions` is a correction or differs from the first."""
    first, *later = revisions
    return any(
        row["status"] == "corrected" or any(row[name] != first[name] for name in (*TRIGGER_MEASURES, "stats"))
        for row in later
    )
