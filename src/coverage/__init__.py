"""coverage-engine: complete relative to what, as known when, under which policy?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CoverageError, UsageError

if TYPE_CHECKING:
    from .audit.advise import Advice, advise
    from .audit.diff import Diff, diff
    from .audit.prune import Pruning, prune
    from .audit.reassess import Reassessed, reassess
    from .audit.verify import Verification, verify
    from .freshness.gate import Gate, gate
    from .inference.init import Proposal, init
    from .jobs.check_policy import check_policy
    from .jobs.replay import Replay, Replayed, replay
    from .jobs.waivers import Waived, revoke, waive
    from .jobs.worker import Worker
    from .policy import Policy, load_policy
    from .query.ledger import Ledger, Selection

# Imported on first use, so that the command can set up its process before Polars loads.
_EXPORTS_BY_MODULE = {
    "audit.advise": ("Advice", "advise"),
    "audit.diff": ("Diff", "diff"),
    "inference.init": ("Proposal", "init"),
    "audit.prune": ("Pruning", "prune"),
    "audit.reassess": ("Reassessed", "reassess"),
    "audit.verify": ("Verification", "verify"),
    "jobs.check_policy": ("check_policy",),
    "freshness.gate": ("Gate", "gate"),
    "query.ledger": ("Ledger", "Selection"),
    "policy": ("Policy", "load_policy"),
    "jobs.replay": ("Replay", "Replayed", "replay"),
    "jobs.waivers": ("Waived", "revoke", "waive"),
    "jobs.worker": ("Worker",),
}
__all__ = [
    "Advice",
    "CoverageError",
    "Diff",
    "Gate",
    "Ledger",
    "Policy",
    "Proposal",
    "Pruning",
    "Reassessed",
    "Replay",
    "Replayed",
    "Selection",
    "UsageError",
    "Verification",
    "Waived",
    "Worker",
    "advise",
    "check_policy",
    "diff",
    "gate",
    "init",
    "load_policy",
    "prune",
    "reassess",
    "replay",
    "revoke",
    "verify",
    "waive",
]


def __getattr__(name: str) -> Any:
    """Import and return the public export `name`. Raise `AttributeError` if there is no such export."""
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
