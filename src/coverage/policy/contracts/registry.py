"""The registry of contract kinds, which the validation, the JSON Schema and the core all read."""

from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, get_args

from pydantic import Field, GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter
from pydantic_core import CoreSchema, core_schema

from .base import BaseContract


@dataclass(frozen=True)
class ContractKind:
    """The policy model of one contract kind, and the location of its implementation."""

    model: type[BaseContract]
    factory_path: str
    """The "module:name" of a callable that takes (policy, rules) and returns a `Contract`. It is a path, as in an
    entry point, because the core is a higher layer than the policy."""


CONTRACT_KINDS: dict[str, ContractKind] = {}
"""The registered kinds, by the value of the policy key `kind`."""


def register_contract_kind(model: type[BaseContract], factory_path: str) -> None:
    """Make the kind that the `kind` literal of `model` names available to policies.

    See `ContractKind` for `factory_path`. Raises `ValueError` if a kind of that name is already registered.
    """
    (name,) = get_args(model.model_fields["kind"].annotation)
    if name in CONTRACT_KINDS:
        raise ValueError(f'The contract kind "{name}" is already registered. Give {model.__name__} another `kind`.')
    CONTRACT_KINDS[name] = ContractKind(model, factory_path)


@cache
def _build_union_adapter(*models: type[BaseContract]) -> TypeAdapter[BaseContract]:
    """Return a validator of the union of `models`, discriminated by `kind`."""
    union: Any = reduce(or_, models)
    return TypeAdapter(Annotated[union, Field(discriminator="kind")])


def _get_registered_adapter() -> TypeAdapter[BaseContract]:
    """Return the validator of the kinds that are registered now."""
    return _build_union_adapter(*(kind.model for kind in CONTRACT_KINDS.values()))


def _validate_contract(table: Any) -> BaseContract:
    """Return the model of one [[contract]] `table`. Pydantic merges a `ValidationError` into that of the policy."""
    return _get_registered_adapter().validate_python(table)


class _RegisteredKindSchema:
    """A Pydantic annotation that reads the registry at each use, so that a registration needs no model rebuild."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(_validate_contract)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(_get_registered_adapter().core_schema)


AnyContract = Annotated[BaseContract, _RegisteredKindSchema()]
"""The type of a policy field that holds a contract of any registered kind."""
