"""The contract kinds. Each is a sub-package that implements `base.Contract`, registered in `policy.contracts`."""

from pkgutil import resolve_name
from typing import Any

from ...policy import Policy
from ...policy.contracts import CONTRACT_KINDS
from .base import Contract


def build_contracts(policy: Policy) -> dict[str, Contract[Any]]:
    """Return a new `Contract` for each [[contract]] table of `policy`, by contract id."""
    contracts = {}
    for rules in policy.contracts:
        create_contract = resolve_name(CONTRACT_KINDS[rules.kind].factory_path)
        contracts[rules.id] = create_contract(policy, rules)
    return contracts
