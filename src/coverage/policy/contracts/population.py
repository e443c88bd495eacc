"""The policy model of the `population` contract."""

from datetime import date
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from ...timestamps import DAY, parse_duration
from ..types import Duration, FieldSource, Name, StringList, TimezoneName, TomlTable, WindowLength
from .base import BaseContract, FieldRequirement, ValueKind

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)
_DECLARATION_FIELD_KINDS: dict[str, ValueKind] = {"deadline": "time", "subjects": "list", "count": "count"}


def _parse_holiday(value: Any) -> str:
    """Return `value`, a TOML date or a string, as an ISO date. Raises `ValueError` if it is no date."""
    try:
        return date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError(f'"{value}" is no date, such as 2026-12-25') from None


class RosterDays(TomlTable):
    """The days on which a roster is expected: a list of weekdays, or a table."""

    weekdays: Annotated[list[Weekday], Field(min_length=1)] = Field(default=list(WEEKDAYS))
    holidays: list[Annotated[str, BeforeValidator(_parse_holiday)]] = Field(default_factory=list)
    """Dates on which nothing is expected."""

    @model_validator(mode="before")
    @classmethod
    def _expand_weekday_list(cls, value: Any) -> Any:
        """Return the table that a list `value` abbreviates, and any other `value` unchanged."""
        return {"weekdays": value} if isinstance(value, list) else value


class Population(BaseContract):
    """The settings of a `population` contract: each subject of a batch or roster must reach a terminal outcome."""

    kind: Literal["population"]
    declared_by: StringList | None = None
    """The type of event that declares a batch, with `deadline` and either `subjects` or `count`."""
    group_by: FieldSource | None = None
    """The path that names an event's batch. Without it, events are matched to a batch by subject."""
    stages: dict[Name, StringList] = Field(default_factory=dict)
    """The event types of each intermediate, non-terminal stage, by stage name."""
    outcomes: dict[Name, StringList] = Field(default_factory=dict)
    """Terminal outcomes, and their types of event. Without them any event gives the outcome `seen`."""
    window: WindowLength | None = None
    """Makes `expected` a recurring roster, whose subjects need an outcome in every window."""
    due: Duration = 0
    """The duration from the end of a window to its deadline."""
    days: RosterDays | None = None
    period: FieldSource | None = None
    """The path of the business date, which then picks an event's window instead of `occurred_at`."""
    timezone: TimezoneName | None = None
    """The zone that windows are aligned to. Default: the input's."""

    @model_validator(mode="after")
    def _validate_denominator(self) -> Self:
        """Raise `ValueError` unless one of `declared_by` and `expected` is set, and each event type has one role."""
        if (self.declared_by is None) == (self.expected is None):
            raise ValueError("needs either `declared_by` (a type of event) or `expected` (a file)")
        event_types = [type_ for types in self.outcomes.values() for type_ in set(types)] + self.get_declaring_types()
        if repeated := sorted({type_ for type_ in event_types if event_types.count(type_) > 1}):
            raise ValueError(f'the type "{repeated[0]}" stands in more than one of `outcomes` and `declared_by`')
        return self

    @model_validator(mode="after")
    def _validate_recurrence(self) -> Self:
        """Raise `ValueError` if the settings of a recurring roster do not fit `window`, or are set without it."""
        if self.window is None:
            if roster_keys := sorted(self.model_fields_set & {"due", "days", "period", "timezone"}):
                raise ValueError(f"`{roster_keys[0]}` belongs to a recurring roster, which needs a `window`")
        elif self.declared_by:
            raise ValueError("with a `window` it needs a roster in `expected`, not `declared_by`")
        elif self.days and (self.window.endswith("mo") or parse_duration(self.window) > DAY):
            raise ValueError(f'`days` needs a window of at most a day, not "{self.window}"')
        return self

    def get_counted_types(self) -> list[str] | None:
        """Return `types`, or else the types of the stages and outcomes. None, for all, if there are no outcomes."""
        named_types = [type_ for types in (*self.stages.values(), *self.outcomes.values()) for type_ in types]
        return self.types or (named_types if self.outcomes else None)

    def get_declaring_types(self) -> list[str]:
        """Return the types in `declared_by`."""
        return self.declared_by or []

    def get_field_requirements(self) -> list[FieldRequirement]:
        """Return the fields that `group_by` and `period` name, and with `declared_by` those of a declaration."""
        requirements = []
        if self.group_by:
            requirements.append(FieldRequirement("group", (self.group_by,), required=True))
        if self.period:
            requirements.append(FieldRequirement("period", (self.period,), "date", required=True))
        if self.declared_by:
            for name, kind in _DECLARATION_FIELD_KINDS.items():
                sources, types = ([name], [f"data.{name}"]), tuple(self.declared_by)
                requirements.append(
                    FieldRequirement(name, sources, kind, required=name == "deadline", is_explicit=False, types=types)
                )
        return requirements
