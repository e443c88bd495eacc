"""Declares the options that make up a `Selection` once, for all commands that take them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from .. import Selection
from .options import (
    AsOfOption,
    ContractOption,
    EnvironmentOption,
    GroupOption,
    PolicyOption,
    PolicyVersionOption,
    RevisionOption,
    TenantOption,
    WindowOption,
)

Command = Callable[..., None]

_OPTION_BY_FIELD = {
    "policy": PolicyOption,
    "version": PolicyVersionOption,
    "contract": ContractOption,
    "tenant": TenantOption,
    "environment": EnvironmentOption,
    "group": GroupOption,
    "window": WindowOption,
    "revision": RevisionOption,
    "as_of": AsOfOption,
}
HISTORY_FIELDS = ("policy", "version")
GROUP_FIELDS = (*HISTORY_FIELDS, "contract", "tenant", "environment", "group")
SCOPE_FIELDS = (*GROUP_FIELDS, "window")


def add_selection_options(*field_names: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's parameter `selection` with an option for each of `field_names`.

    `field_names` are fields of `Selection`. The command receives the options' values as one `Selection`.
    """
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_OPTION_BY_FIELD[name])
        for name in field_names
    ]

    def decorate_command(command: Command) -> Command:
        """Return a wrapper of `command` whose signature has the selection options instead of `selection`."""

        @wraps(command)
        def invoke_command(**arguments: Any) -> None:
            """Call `command` with the selection options in `arguments` combined into one `Selection`."""
            selection = Selection(**{name: arguments.pop(name) for name in field_names})
            command(selection=selection, **arguments)

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += options if parameter.name == "selection" else [parameter]
        # Typer builds a command's options from its signature and its annotations.
        invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke_command

    return decorate_command
