"""The policy model of the `lifecycle` contract."""

from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..types import Duration, FieldSource, Name, StringList, TimezoneName, TomlTable, WindowLength
from .base import BaseContract, FieldRequirement

MISMATCHED = "mismatched"


def _parse_tolerance(value: Any) -> str:
    """Return `value` as a decimal string, so that 0.01 is one hundredth and not the nearest binary fraction."""
    try:
        if 0 <= (tolerance := Decimal(str(value))) < 10**18:
            return f"{tolerance.normalize():f}"
    except InvalidOperation:
        pass
    raise ValueError(f"{value!r} should be an amount of zero or more, such as 0.01")


class AmountMatch(TomlTable):
    """A lifecycle's `match` table: the amounts of a subject's end events must sum to the amount of its start event."""

    value: FieldSource
    """The path or SQL expression of the amount in a start event."""
    end_value: FieldSource | None = None
    """The path or SQL expression of the amount in an end event. Default: the same as `value`."""
    tolerance: Annotated[str, BeforeValidator(_parse_tolerance, json_schema_input_type=str | float)] = "0"
    """The maximum absolute difference between the sum of the end amounts and the start amount."""


class Lifecycle(BaseContract):
    """The settings of a `lifecycle` contract: each start event must be followed by a terminal event by a deadline."""

    alerts_when_overdue = True

    kind: Literal["lifecycle"]
    starts: StringList
    """The event types that start a subject's lifecycle."""
    outcomes: Annotated[dict[Name, StringList], Field(min_length=1)]
    """Terminal outcomes, and their types of event."""
    stages: dict[Name, StringList] = Field(default_factory=dict)
    """The event types of each intermediate, non-terminal stage, by stage name."""
    window: WindowLength
    """Subjects that start in the same window are one scope."""
    timezone: TimezoneName | None = None
    """The zone that windows are aligned to. Default: the input's."""
    group_by: FieldSource | None = None
    """The path of the group name in a start event. End events do not need it."""
    within: Duration | None = None
    """The maximum duration from the start event to the terminal event."""
    deadline: FieldSource | None = None
    """The path of the deadline in a start event. If `within` is also set, it applies to start events without one."""
    redispatch_grace: Duration | None = None
    """How long after an unfinished run's deadline another start event counts as a retry, and not as a new run.
    Default: the shorter of `allowed_lateness` and `within`."""
    match: AmountMatch | None = None

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        """Raise `ValueError` if the contract has no deadline, or if its settings contradict each other."""
        if self.within is None and self.deadline is None:
            raise ValueError('needs `within` (such as "24h") or `deadline` (a path in the start)')
        if self.expected:
            raise ValueError("takes no `expected` file, since its starts are the denominator")
        event_types = [type_ for types in (self.starts, *self.outcomes.values()) for type_ in set(types)]
        if repeated := sorted({type_ for type_ in event_types if event_types.count(type_) > 1}):
            raise ValueError(f'the type "{repeated[0]}" stands in more than one of `starts` and `outcomes`')
        if self.types and (omitted := sorted(set(event_types) - set(self.types))):
            raise ValueError(f'`types` leaves out "{omitted[0]}", which starts or ends a subject')
        if self.match and MISMATCHED in self.outcomes:
            raise ValueError(f'with `match`, "{MISMATCHED}" is an outcome of its own, so name yours otherwise')
        return self

    def get_redispatch_grace(self) -> int:
        """Return `redispatch_grace` or its default, in microseconds."""
        if self.redispatch_grace is not None:
            return self.redispatch_grace
        return self.allowed_lateness if self.within is None else min(self.allowed_lateness, self.within)

    def get_counted_types(self) -> list[str]:
        """Return `types`, or else the types of the starts, the stages and the outcomes."""
        return self.types or [*self.starts, *self._flatten_types(self.stages), *self._flatten_types(self.outcomes)]

    @staticmethod
    def _flatten_types(types_by_name: dict[str, list[str]]) -> tuple[str, ...]:
        """Return the event types of all outcomes or stages in `types_by_name`."""
        return tuple(type_ for types in types_by_name.values() for type_ in types)

    def get_field_requirements(self) -> list[FieldRequirement]:
        """Return the fields that `group_by`, `deadline` and `match` name."""
        requirements, starts = [], tuple(self.starts)
        if self.group_by:
            requirements.append(FieldRequirement("group", (self.group_by,), required=True, types=starts))
        if self.deadline:
            requirements.append(
                FieldRequirement("deadline", (self.deadline,), "time", required=self.within is None, types=starts)
            )
        if self.match:
            end_source = self.match.end_value or self.match.value
            requirements.append(FieldRequirement("value", (self.match.value,), "decimal", required=True, types=starts))
            requirements.append(
                FieldRequirement(
                    "end_value", (end_source,), "decimal", is_explicit=False, types=self._flatten_types(self.outcomes)
                )
            )
        return requirements
