"""The configuration, side inputs and result type that all interfaces of a contract share."""

from abc import ABC
from dataclasses import dataclass, field

import polars as pl

from ....columnar.frames import get_column_or_null
from ....policy import Policy
from ....policy.contracts import BaseContract
from ...entries import NAMESPACE_COLUMNS, encode_group_key
from ...step import InputEnd
from ...waivers import ContractWaivers


@dataclass
class FrameWithFindings:
    """A result frame, and the finding items that its computation raised."""

    frame: pl.DataFrame
    finding_items: list[pl.DataFrame] = field(default_factory=list)


class ContractContext(ABC):
    """Holds a contract's rules, and the inputs other than records: population, source gaps, input end and waivers.

    The caller updates those inputs.
    """

    columns: dict[str, pl.DataType]
    """The columns that this kind adds to every entry."""
    matches_waivers_by_group = False
    """A scope's group is exactly its subject's name, so the subjects of a waiver select scopes."""

    def __init__(self, policy: Policy, rules: BaseContract) -> None:
        self.policy = policy
        self.rules = rules
        self.population: pl.DataFrame | None = None
        """The rows of the `expected` file."""
        self.population_version = 0
        """The tick at which `population` became known."""
        self.gaps: list[tuple[int, int]] = []
        """The source gaps: ranges of observation time, in microseconds, from which records were lost."""
        self.input_end: InputEnd | None = None
        """The end of the input, once `--final` has declared it."""
        self.waivers = ContractWaivers(rules.id, self.matches_waivers_by_group)
        """The contract's waivers. `compute_deltas` counts what they cover, if unobserved, in the measure `waived`."""

    def get_field(
        self, records: pl.DataFrame, name: str, dtype: pl.DataType | type[pl.DataType] = pl.String
    ) -> pl.Expr:
        """Return the column of `records` for the `FieldRequirement` called `name`, or nulls of `dtype` if absent."""
        requirement = next(each for each in self.rules.get_field_requirements() if each.name == name)
        return get_column_or_null(records, self.policy.get_column_name(requirement), dtype)

    def get_group_key(self, rows: pl.DataFrame, group: pl.Expr) -> pl.Expr:
        """Return the `series` column of `rows`, which encodes their tenant, their environment and `group`.

        A population file without a tenant or environment column applies to all of them, so the key omits that part.
        """
        population = self.population
        namespace_columns = tuple(name for name in NAMESPACE_COLUMNS if population is None or name in population)
        return encode_group_key(rows, group, namespace_columns)
