"""The policy models of the contract kinds, and the registration of each kind."""

from .base import BaseContract, FieldRequirement, PopulationSource, ValueKind
from .cadence import Cadence
from .lifecycle import Lifecycle
from .population import Population
from .registry import CONTRACT_KINDS, AnyContract, register_contract_kind
from .sequence import Sequence

register_contract_kind(Population, "coverage_engine.core.contracts.population.windowed:create_population_contract")
register_contract_kind(Cadence, "coverage_engine.core.contracts.cadence.contract:CadenceContract")
register_contract_kind(Lifecycle, "coverage_engine.core.contracts.lifecycle.contract:LifecycleContract")
register_contract_kind(Sequence, "coverage_engine.core.contracts.sequence.contract:SequenceContract")

__all__ = [
    "CONTRACT_KINDS",
    "AnyContract",
    "BaseContract",
    "Cadence",
    "FieldRequirement",
    "Lifecycle",
    "Population",
    "PopulationSource",
    "Sequence",
    "ValueKind",
    "register_contract_kind",
]
