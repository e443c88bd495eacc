"""The policy model of the `sequence` contract."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..types import StringList, TimezoneName, WindowLength
from .base import BaseContract, FieldRequirement

SEQUENCE_NUMBER_LIMIT = 2**53
"""The exclusive upper bound of a sequence number. Larger integers lose precision as JSON numbers."""


def _parse_bound(value: Any) -> Any:
    """Return `value` if it is a sequence number or a path. Raises `ValueError` otherwise."""
    if not (type(value) is int and 0 <= value < SEQUENCE_NUMBER_LIMIT) and not (isinstance(value, str) and value):
        raise ValueError("must be a whole number from 0 to 2^53 - 1, or the path of one")
    if isinstance(value, str) and value.isdigit():
        raise ValueError(f"must be written as {value}, without quotes: a text is a path")
    return value


SequenceBound = Annotated[int | str, BeforeValidator(_parse_bound)]


class Sequence(BaseContract):
    """The settings of a `sequence` contract: each subject's events must have consecutive sequence numbers."""

    subject_is_group = True

    kind: Literal["sequence"]
    window: WindowLength
    timezone: TimezoneName | None = None
    """The zone that windows are aligned to. Default: the input's."""
    first: SequenceBound | None = None
    """A run's first number, or the path that holds it."""
    last: SequenceBound | None = None
    """A run's last number, or the path that holds it. Without it the tail is unknown."""
    declared_by: StringList | None = None
    """The event types that declare `first` or `last`. They are not counted as part of the sequence."""
    modulus: Annotated[int, Field(ge=4, le=2**48)] | None = None
    """The value at which the counter wraps to 0, such as 65536 for a 16-bit counter."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        """Raise `ValueError` if `expected` is set, or if `first`, `last`, `declared_by` and `modulus` conflict."""
        if self.expected:
            raise ValueError("takes no `expected`: its denominator is the numbers, with `first` and `last`")
        if isinstance(self.first, int) and isinstance(self.last, int):
            if self.first > self.last:
                raise ValueError(f"`first` = {self.first} is greater than `last` = {self.last}")
            if self.declared_by:
                raise ValueError("`first` and `last` are both fixed, which leaves `declared_by` nothing to declare")
        if self.modulus and (self.last is not None or self.declared_by or isinstance(self.first, str)):
            raise ValueError("a counter with a `modulus` passes each number often, so only a fixed `first` fits it")
        if self.modulus and isinstance(self.first, int) and self.first >= self.modulus:
            raise ValueError(f"`first` must be lower than `modulus` = {self.modulus}")
        return self

    def get_declaring_types(self) -> list[str]:
        """Return the types in `declared_by`."""
        return self.declared_by or []

    def get_field_requirements(self) -> list[FieldRequirement]:
        """Return a field for each of `first` and `last` that is a path, or that a declaration gives."""
        requirements, types = [], tuple(self.get_declaring_types()) or None
        for name, bound in (("first", self.first), ("last", self.last)):
            if isinstance(bound, str):
                requirements.append(FieldRequirement(name, ([bound],), "count", is_explicit=types is None, types=types))
            elif bound is None and types:
                requirements.append(
                    FieldRequirement(name, ([name], [f"data.{name}"]), "count", is_explicit=False, types=types)
                )
        return requirements
