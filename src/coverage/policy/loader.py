"""Loads a policy file, and formats its validation errors."""

import re
import tomllib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..errors import UsageError, suggest_closest
from ..file_access import read_file
from .contracts import CONTRACT_KINDS
from .freshness import FreshnessRule
from .inputs import FieldMapping, Input
from .model import Policy, PolicySettings

_MAX_POLICY_BYTES = 4 << 20
_MODEL_BY_TABLE: dict[str, type[BaseModel]] = {
    "[policy]": PolicySettings,
    "[input]": Input,
    "[input.fields]": FieldMapping,
    "a [[freshness]] booking": FreshnessRule,
}


def load_policy(path: str | PathLike[str]) -> Policy:
    """Return the validated policy in the TOML file `path`. Raises a `UsageError` that lists every validation error."""
    file = Path(path)
    try:
        if file.stat().st_size > _MAX_POLICY_BYTES:
            raise UsageError(f"{file} is larger than a policy's limit of {_MAX_POLICY_BYTES >> 20} MiB.")
        document = tomllib.loads(read_file(file).decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the policy {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from None
    try:
        policy = Policy.model_validate(document)
    except ValidationError as error:
        messages = "\n".join(f"  {_format_validation_error(details, document)}" for details in error.errors())
        raise UsageError(f"{file} is not a valid policy:\n{messages}") from None
    policy._directory = file.parent
    return policy


def _format_validation_error(details: ErrorDetails, document: dict[str, Any]) -> str:
    """Return one Pydantic error as a line that names its key in `document`."""
    location, value, context = details["loc"], details["input"], details.get("ctx", {})
    match details["type"]:
        case "extra_forbidden":
            key = str(location[-1])
            owning_tables = [table for table, model in _get_model_by_table().items() if key in model.model_fields]
            hint = (
                f" It belongs in {owning_tables[0]}."
                if owning_tables
                else suggest_closest(key, _list_allowed_keys(location[:-1]))
            )
            message = f"unknown key.{hint}"
        case "missing":
            message = "is required."
        case "union_tag_not_found":
            message = f"needs a `kind`: {', '.join(CONTRACT_KINDS)}."
        case "union_tag_invalid":
            hint = suggest_closest(context["tag"], CONTRACT_KINDS)
            message = f'`kind` is one of {", ".join(CONTRACT_KINDS)}, not "{context["tag"]}".{hint}'
        case "literal_error":
            choices = re.findall(r"'([^']*)'", context["expected"])
            message = f'is one of {", ".join(choices)}, not "{value}".{suggest_closest(str(value), choices)}'
        case "value_error":
            message = str(context["error"])
        case "list_type" if location in (("contract",), ("freshness",), ("artifact",), ("webhook",)):
            message = f"write each under [[{location[0]}]], with double brackets."
        case "model_type" | "dict_type":
            message = f"should be a table, not {value!r}."
        case _:
            message = f"{details['msg'].removeprefix('Input ')}, not {value!r}."
    return f"{_format_key_path(location, document)}: {message}" if location else message


def _format_key_path(location: tuple[int | str, ...], document: dict[str, Any]) -> str:
    """Return `location` as a dotted key. A contract is named by its id, and other array items count from 1."""
    parts = [f"[{part + 1}]" if isinstance(part, int) else part for part in location if str(part)[:1] not in "<["]
    if location[0] == "contract" and len(location) > 1 and isinstance(index := location[1], int):
        contract_table = document["contract"][index]
        name = contract_table.get("id") if isinstance(contract_table, dict) else None
        parts = [f"contract[{name or index + 1}]", *parts[3:]]
    return ".".join(parts).replace(".[", "[")


def _iter_nested_models(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield each Pydantic model in the type `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_nested_models(argument)


def _list_allowed_keys(location: tuple[int | str, ...]) -> list[str]:
    """Return the keys that the table at `location` may have."""
    model: type[BaseModel] = Policy
    for part in map(str, location):
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if part in fields:
            model = next(_iter_nested_models(fields[part].annotation), model)
        elif part in CONTRACT_KINDS:
            model = CONTRACT_KINDS[part].model
    return [field.alias or name for name, field in model.model_fields.items()]


def _get_model_by_table() -> dict[str, type[BaseModel]]:
    """Return the model of each table of a policy, by the table's description in error messages."""
    contracts = {f'a [[contract]] of kind "{name}"': kind.model for name, kind in CONTRACT_KINDS.items()}
    return {**_MODEL_BY_TABLE, **contracts}
