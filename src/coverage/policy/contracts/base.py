"""The settings and capabilities that the policy models of all contract kinds share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from ..inputs import TimestampOptions
from ..types import Duration, FieldSource, Name, StringList, TomlTable

ValueKind = Literal["text", "number", "decimal", "count", "time", "date", "list", "duration"]


@dataclass(frozen=True)
class FieldRequirement:
    """A field that a contract reads from its records. Its value is that of the first of `sources` that has one."""

    name: str
    sources: tuple[FieldSource, ...]
    kind: ValueKind = "text"
    required: bool = False
    is_explicit: bool = True
    """The policy names the path explicitly, so an input that never has it is an error."""
    types: tuple[str, ...] | None = None
    """The event types from which it is read. None means all."""


class PopulationFields(TomlTable):
    """The source of each column of a population file. Default: the column of the same name."""

    subject: FieldSource | None = None
    group: FieldSource | None = None
    deadline: FieldSource | None = None
    tenant: FieldSource | None = None
    environment: FieldSource | None = None
    valid_from: FieldSource | None = None
    valid_to: FieldSource | None = None
    every: FieldSource | None = None


class PopulationSource(TimestampOptions):
    """A contract's `expected` setting: the file that lists the expected subjects, its column mapping and row filter.

    A string abbreviates a table that sets only `file`.
    """

    file: str
    fields: PopulationFields = PopulationFields.model_construct()
    where: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_file_name(cls, value: Any) -> Any:
        """Return the table that a string `value` abbreviates, and any other `value` unchanged."""
        return {"file": value} if isinstance(value, str) else value


class BaseContract(TomlTable):
    """A [[contract]] table. Each kind has a subclass, which adds a `kind` literal and its own settings."""

    id: Name
    types: StringList | None = None
    """The event types to count. Default: the types that the contract's other settings name, or else all."""
    where: str | None = None
    """SQL. The contract counts only records for which it is true."""
    watermark_delay: Duration = 0
    """How long after the deadline the first result is due."""
    allowed_lateness: Duration
    """The duration from a scope's first result until its stable revision."""
    after_stable: Literal["amend", "report"] = "amend"
    """Whether an event that arrives after the stable revision also corrects the result, or only raises a finding."""
    target: Annotated[float, Field(gt=0, le=1)] | None = None
    """The minimum coverage ratio, from 0 (exclusive) to 1, for which `meets_target` is true."""
    expected: PopulationSource | None = None

    if TYPE_CHECKING:
        # Each subclass declares it as a `Literal`. A real field here would reorder the keys of the stored rules.
        kind: str

    # Capabilities. Other packages read these, and never the name, class or own settings of a kind.
    subject_is_group: ClassVar[bool] = False
    """Each scope has one subject, which its group names."""
    alerts_when_overdue: ClassVar[bool] = False
    """Each subject has its own deadline. An `overdue` finding raises the alert, and a revision only once stable."""
    has_slots: ClassVar[bool] = False
    """Each window is divided into slots of equal length, and has statistics of its readings."""

    @property
    def window_length(self) -> str | None:
        """The `window` setting, such as "1h". None if the scopes are batches."""
        return getattr(self, "window", None)

    @property
    def is_windowed(self) -> bool:
        """Whether the scopes are tumbling windows, and not batches."""
        return self.window_length is not None

    @property
    def window_timezone(self) -> str | None:
        """The `timezone` setting. None if windows are aligned to the time zone of the inputs."""
        return getattr(self, "timezone", None)

    @property
    def group_source(self) -> FieldSource | None:
        """The `group_by` setting. None if no field of a record names its group."""
        return getattr(self, "group_by", None)

    @property
    def has_business_date(self) -> bool:
        """Whether a date field (the `period` setting) selects an event's window, instead of `occurred_at`."""
        return getattr(self, "period", None) is not None

    def get_counted_types(self) -> list[str] | None:
        """Return the event types that the contract counts, or None for all."""
        return self.types

    def get_declaring_types(self) -> list[str]:
        """Return the event types that declare a denominator, and are not counted themselves."""
        return []

    def get_field_requirements(self) -> list[FieldRequirement]:
        """Return the fields that the contract reads from its records, besides the standard ones."""
        return []
