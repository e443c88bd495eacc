"""The policy: the validated configuration of inputs, contracts, freshness rules and outputs."""

from .loader import load_policy
from .model import Policy

__all__ = ["Policy", "load_policy"]
