"""The base model and the validated value types of a policy."""

import ast
import inspect
import re
from itertools import pairwise
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    PlainSerializer,
    Tag,
    WithJsonSchema,
)

from ..errors import suggest_closest
from ..timestamps import DAY, HOUR, SECOND, format_duration, parse_duration


class TomlTable(BaseModel):
    """A TOML table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Add each field's docstring to the schema. Pydantic's own option reads them at import, which is slow."""
        json_schema = handler(schema)
        properties = handler.resolve_ref_schema(json_schema)["properties"]
        for model in (model for model in cls.__mro__ if issubclass(model, TomlTable)):
            statements: list[Any] = ast.parse(inspect.getsource(model)).body[0].body  # type: ignore[attr-defined]
            for field, docstring in pairwise(statements):
                if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr):
                    name = ast.unparse(field.target)
                    property_schema = properties.get(getattr(cls.model_fields.get(name), "alias", None) or name, {})
                    property_schema.setdefault("description", inspect.cleandoc(ast.literal_eval(docstring.value)))
        return json_schema


class SqlExpression(TomlTable):
    """A field source that is computed with SQL."""

    sql: str
    """A DuckDB expression over the record's paths."""


def _wrap_in_list(value: Any) -> Any:
    """Return `[value]` if `value` is a string, and any other `value` unchanged."""
    return [value] if isinstance(value, str) else value


def _validate_positive(duration: int) -> int:
    """Return the non-negative `duration` (microseconds), or raise `ValueError` if it is zero."""
    if duration == 0:
        raise ValueError("must be longer than 0s")
    return duration


def _validate_name(name: str) -> str:
    """Return `name`, or raise `ValueError` unless it is a word character and up to 99 word characters, "." or "-"."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError(f'"{name}" must be 1 to 100 letters, digits, "_", "-" or "."')
    return name


def _validate_timezone(name: str) -> str:
    """Return `name`, or raise `ValueError` if it is not an IANA time zone."""
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'"{name}" is no IANA time zone.{suggest_closest(name, available_timezones())}') from None
    return name


def _normalize_window(text: str) -> str:
    """Return the window length `text` in canonical form, or raise `ValueError`."""
    if re.fullmatch(r"(1|2|3|4|6|12)mo", text):
        return text
    length = _validate_positive(parse_duration(text))
    is_calendar_aligned = HOUR % length == 0 or (length >= HOUR and (DAY % length == 0 or length % DAY == 0))
    if length % SECOND or not is_calendar_aligned:
        raise ValueError(f'"{text}" must be whole seconds that divide an hour or a day, whole days, "1w" or "1mo"')
    return format_duration(length)


Duration = Annotated[
    int,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "examples": ["90s", "20m", "24h", "7d"]}),
]
PositiveDuration = Annotated[Duration, AfterValidator(_validate_positive)]
WindowLength = Annotated[str, AfterValidator(_normalize_window)]
Name = Annotated[str, AfterValidator(_validate_name)]
TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]
StringList = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(min_length=1),
    BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str]),
]
# A path, several paths that make a compound key, or an expression. Tags in <> are omitted from error messages.
FieldSource = Annotated[
    Annotated[StringList, Tag("<paths>")] | Annotated[SqlExpression, Tag("<sql>")],
    Discriminator(lambda value: "<sql>" if isinstance(value, dict | SqlExpression) else "<paths>"),
]
