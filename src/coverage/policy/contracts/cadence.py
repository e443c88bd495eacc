"""The policy model of the `cadence` contract."""

from typing import Literal, Self

from pydantic import model_validator

from ...timestamps import DAY, format_duration, parse_duration
from ..types import Duration, PositiveDuration, StringList, TimezoneName, WindowLength
from .base import BaseContract, FieldRequirement


class Cadence(BaseContract):
    """The settings of a `cadence` contract: each subject must send an event in every time slot of length `every`."""

    subject_is_group = True
    has_slots = True

    kind: Literal["cadence"]
    window: WindowLength
    timezone: TimezoneName | None = None
    """The zone that windows are aligned to. Default: the input's."""
    every: PositiveDuration | None = None
    """The length of a slot. Without it there are statistics and no verdict."""
    jitter: Duration = 0
    """The maximum time by which an event may be early or late and still count for its intended slot."""
    forget_after: PositiveDuration = 7 * DAY
    """Without a roster: how long after a reading a subject is still expected."""
    values: StringList | None = None
    """The paths of the numeric values for which statistics are computed."""

    @model_validator(mode="after")
    def _validate_slots(self) -> Self:
        """Raise `ValueError` unless `every` divides `window`, and `jitter` is less than half of `every`."""
        if self.every and not self.divides_window(self.every):
            raise ValueError(f'`every` = "{format_duration(self.every)}" must divide `window` = "{self.window}"')
        if self.jitter and not self.every and not self.expected:
            raise ValueError("`jitter` needs an `every`, here or in a roster")
        if self.every and 2 * self.jitter >= self.every:
            raise ValueError(f'`jitter` must be less than half of `every` = "{format_duration(self.every)}"')
        return self

    def divides_window(self, every: int) -> bool:
        """Return whether a slot length of `every` microseconds divides `window`, or a day for a window of months."""
        length = DAY if self.window.endswith("mo") else parse_duration(self.window)
        return every > 0 and length % every == 0

    def get_field_requirements(self) -> list[FieldRequirement]:
        """Return a numeric field for each path in `values`."""
        return [FieldRequirement(f"value:{path}", ([path],), "number") for path in dict.fromkeys(self.values or ())]
