"""The interface with which the decoders validate a contract's records and its population file."""

import polars as pl

from ....columnar.frames import get_column_or_null
from ....policy.contracts import FieldRequirement
from .context import ContractContext

RowCheck = tuple[pl.Expr, str]
"""A predicate that is true for each invalid row, and the reason to report for such a row."""


class InputValidator(ContractContext):
    """States which records and which rows of a population file a contract accepts."""

    has_roster = False
    """The population file applies to every window, so an amendment applies from the time at which it is made."""

    def get_record_checks(self, records: pl.DataFrame) -> list[RowCheck]:
        """Return the checks of the `records` that this contract matches. The decoder checks required fields itself."""
        return [(get_column_or_null(records, "subject").is_null(), "it has no subject")]

    def get_population_fields(self) -> list[FieldRequirement]:
        """Return the columns to read from the population file."""
        return []

    def get_population_checks(self, population: pl.DataFrame) -> list[RowCheck]:
        """Return the checks of `population`, the rows of the population file."""
        return []
