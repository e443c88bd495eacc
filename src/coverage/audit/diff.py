"""`diff`: compares the latest revisions of two versions of a policy."""

from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

import polars as pl
from polars import col

from ..errors import UsageError
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.history import History
from ..policy.model import diff_rules
from ..query.history_selection import select_histories, select_single_history
from ..query.ledger import Ledger, Selection
from ..timestamps import MAX_TIMESTAMP, format_timestamp_column, to_datetime

_SCOPE_NAME_COLUMNS = ("contract", "tenant", "environment", "group", "window_start")
_REPORTED_COLUMNS = ("id", "status", "verdict", "expected", "observed", "missing")
_COMPARED_COLUMNS = (
    *("verdict", "expected", "observed", "observed_by_deadline", "waived", "unexpected", "outcomes", "stages"),
    *("deadline", "meets_target", "is_stable", "after_stable", "corrections"),
)


@dataclass(frozen=True)
class Diff:
    """The rules and the scopes that differ between two versions of a policy."""

    policy_id: str
    old_version: int
    new_version: int
    rules: list[str]
    """One line for each rule that differs."""
    as_of: datetime | None
    """The earlier of the two clocks, at which both histories are compared. None if the clocks are equal."""
    compared: int
    """The number of scopes that either version has assessed."""
    scopes: pl.DataFrame
    """The scopes whose latest revisions differ. Columns: contract, tenant, environment, group, window_start; id,
    status, verdict, expected, observed and missing, each as `old_*` and `new_*`; and `why`."""


def diff(
    ledger: LedgerLocation = DEFAULT_LEDGER,
    *,
    policy: str | None = None,
    old: int | None = None,
    new: int | None = None,
) -> Diff:
    """Return the differences between the versions `old` and `new` of the policy whose id is `policy`.

    The defaults are the ledger's only policy, its highest version, and the version below `new`.
    """
    with closing(connect_to_ledger(ledger)) as database:
        new_history = select_single_history(database, policy, new)
        histories = select_histories(database, new_history.policy_id, None)
        lower_versions = [history for history in histories if history.policy_version < new_history.policy_version]
        if old is None and not lower_versions:
            raise UsageError(
                f"There is no version below {new_history.label} to compare it with. `reassess` makes another."
            )
        old_history = lower_versions[-1] if old is None else select_histories(database, new_history.policy_id, old)[0]
    return compare_histories(ledger, old_history, ledger, new_history)


def compare_histories(old_ledger: LedgerLocation, old: History, new_ledger: LedgerLocation, new: History) -> Diff:
    """Return the differences between the history `old` in `old_ledger` and the history `new` in `new_ledger`."""
    clocks = [MAX_TIMESTAMP if history.sealed else history.clock for history in (old, new)]
    as_of = None if clocks[0] == clocks[1] else to_datetime(min(clocks))
    old_revisions = _read_latest_revisions(old_ledger, old, as_of, "old")
    new_revisions = _read_latest_revisions(new_ledger, new, as_of, "new")
    joined = old_revisions.join(new_revisions, on="scope", how="full", coalesce=True)
    changes = (
        pl.when(col(f"old_{name}").ne_missing(col(f"new_{name}"))).then(
            pl.format(f"{name} {{}} -> {{}}", _format_column("old", name), _format_column("new", name))
        )
        for name in _COMPARED_COLUMNS
    )
    explanation = (
        pl.when(col("old_id").is_null())
        .then(pl.lit(f"only v{new.policy_version} has assessed it"))
        .when(col("new_id").is_null())
        .then(pl.lit(f"only v{old.policy_version} has assessed it"))
        .otherwise(pl.concat_str(changes, separator="; ", ignore_nulls=True))
    )
    equalities = (col(f"old_{name}").eq_missing(col(f"new_{name}")) for name in _COMPARED_COLUMNS)
    scopes = joined.remove(*equalities).select(
        *(pl.coalesce(f"new_{name}", f"old_{name}").alias(name) for name in _SCOPE_NAME_COLUMNS),
        *(f"{side}_{name}" for name in _REPORTED_COLUMNS for side in ("old", "new")),
        why=explanation,
    )
    rules = [line for line in diff_rules(old.rules, new.rules) if not line.startswith("policy.version:")]
    sort_columns = ("contract", "window_start", "group", "tenant", "environment")
    return Diff(
        new.policy_id, old.policy_version, new.policy_version, rules, as_of, joined.height, scopes.sort(sort_columns)
    )


def _format_column(side: str, name: str) -> pl.Expr:
    """Return an expression for the column `name` of `side` ("old" or "new") as text, with "none" for null."""
    value = col(f"{side}_{name}")
    return (format_timestamp_column(value) if name == "deadline" else value.cast(pl.String)).fill_null("none")


def _read_latest_revisions(ledger: LedgerLocation, history: History, as_of: datetime | None, side: str) -> pl.DataFrame:
    """Return each scope's latest revision at `as_of`, with `side` as the prefix of the column names.

    The join key `scope` is the assessment's id without the policy, the version and the revision.
    """
    columns = dict.fromkeys((*_SCOPE_NAME_COLUMNS, *_REPORTED_COLUMNS, *_COMPARED_COLUMNS))
    scope = col("id").str.extract(r"(?s)^[^/]*/[^/]*/(.*)/[0-9]+$").alias("scope")
    with Ledger(ledger) as reader:
        selection = Selection(history.policy_id, history.policy_version, as_of=as_of)
        batches = reader.iter_assessments(selection, current=True)
        return pl.concat(batch.select(scope, col(*columns).name.prefix(f"{side}_")) for batch in batches)
