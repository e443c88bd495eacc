"""Prints the results of the Python API for `--json`."""

import json
from typing import Any

from ..serialization import to_json_value


def print_json(result: Any) -> None:
    print(json.dumps(to_json_value(result), indent=2))
