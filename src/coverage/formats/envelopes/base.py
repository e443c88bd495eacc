"""The description of an event format."""

from collections.abc import Callable
from dataclasses import dataclass, field

import polars as pl

from ..sql_expressions import quote_literal
from .unbatching import JsonParser


@dataclass(frozen=True)
class Envelope:
    """An event format: how it is detected, how its messages are split into events, and what it requires of each."""

    signature_keys: frozenset[str] = frozenset()
    """The top-level keys by which `init` detects the format. Empty if it is never detected."""
    constraints: dict[str, str] = field(default_factory=dict)
    """Maps an SQL predicate that is true of a violating record to the refusal reason."""
    required_fields: tuple[str, ...] = ()
    """Fields that get no default value."""
    unbatch: Callable[[JsonParser, pl.DataFrame], pl.DataFrame] | None = None
    """Returns one line for each event in the lines. None if a message is always one event."""
    payload_paths: tuple[str, ...] = ()
    """The objects that may contain a declaration's values, besides the top level and `data`."""
    allows_no_subject: bool = False
    """Whether an event without a subject is irrelevant, instead of invalid."""
    refuses_duplicate_ids: bool = False
    """Whether an id that repeats within one bundle is invalid."""

    @property
    def violation_sql(self) -> str:
        """An SQL expression: the reason of the first violated constraint, or null."""
        cases = " ".join(
            f"WHEN {predicate} THEN {quote_literal(reason)}" for predicate, reason in self.constraints.items()
        )
        return f"CASE {cases} END"
