"""Connection settings. They are not rules of a history, and are never stored in the ledger."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from ..errors import UsageError

ENGINE_KAFKA_SETTINGS = {
    "enable.auto.commit": False,  # the ledger stores the offsets
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",  # a lost offset raises a finding, and is never skipped silently
    "isolation.level": "read_committed",
    "enable.partition.eof": True,  # reports the offsets that transaction markers occupy
}


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf. TOML parses an unquoted `bootstrap.servers` as a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _validate_kafka_settings(table: Any) -> dict[str, str]:
    """Return `table` as librdkafka settings. Error messages omit the values, which may be secrets."""
    if not isinstance(table, dict):
        raise ValueError("should be a table of librdkafka settings")
    settings = dict(_flatten_table(table))
    for key, value in settings.items():
        if key in ENGINE_KAFKA_SETTINGS:
            raise ValueError(f'"{key}" is set by the engine, whose guarantees rest on it')
        if not isinstance(value, str | int | float):
            raise ValueError(f'"{key}" should be a text, a number or a truth value')
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in settings.items()}


KafkaSettings = Annotated[
    dict[str, str], BeforeValidator(_validate_kafka_settings, json_schema_input_type=dict[str, Any])
]


def expand_environment_variables(text: str, config_path: str) -> str:
    """Return `text` with each ${NAME} replaced from the environment. `config_path` names it in errors."""

    def get_variable(match: re.Match[str]) -> str:
        """Return the value of the environment variable that `match` names, or raise `UsageError` if it is not set."""
        if match[1] not in os.environ:
            raise UsageError(f"{config_path} needs the environment variable {match[1]}, which is not set.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", get_variable, text)
