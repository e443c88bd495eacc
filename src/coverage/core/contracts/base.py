"""The base class of every contract kind, and the helpers that all kinds use."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import polars as pl
from polars import col

from ...columnar.frames import get_column_or_null
from ...policy import Policy
from ...policy.contracts import BaseContract
from .interfaces import EntryMapper, InputValidator, ScopeAggregator, ScopeInspector, StepSizeHints

RulesT_co = TypeVar("RulesT_co", bound=BaseContract, covariant=True)
UPGRADE_CORRECTION = "Corrected by an engine upgrade"


class Contract(InputValidator, StepSizeHints, EntryMapper, ScopeAggregator, ScopeInspector, Generic[RulesT_co]):
    """Base class of every contract kind. It validates input, maps records to entries, and aggregates them into results.

    A consumer that needs only one of the inherited interfaces depends on that interface instead.
    """

    rules: RulesT_co

    def __init__(self, policy: Policy, rules: RulesT_co) -> None:
        super().__init__(policy, rules)


def get_entry_columns(records: pl.DataFrame) -> Iterable[pl.Expr]:
    """Return the columns that every entry copies from its row of `records`."""
    return (
        col("known_at"),
        col("disposition").alias("role"),
        col("record"),
        get_column_or_null(records, "occurred_at", pl.Int64),
        get_column_or_null(records, "observed_at", pl.Int64),
        get_column_or_null(records, "arrived_at", pl.Int64),
    )


def join_version_columns(rows: pl.DataFrame, versions: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Return `rows` with the columns `names` of their scope versions. `version` is the row index in `versions`."""
    return rows.hstack(versions[list(names)][rows["version"]])
