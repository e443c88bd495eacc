"""The interfaces that a contract implements, one for each type of consumer. `base.Contract` combines them."""

from .aggregation import ScopeAggregator
from .context import ContractContext, FrameWithFindings
from .entries import ContractInput, EntryMapper, SubjectEntryReader
from .keys import KeySelector
from .queries import ScopeInspector
from .step_sizing import StepSizeHints
from .validation import InputValidator, RowCheck

__all__ = [
    "ContractContext",
    "ContractInput",
    "EntryMapper",
    "FrameWithFindings",
    "InputValidator",
    "KeySelector",
    "RowCheck",
    "ScopeAggregator",
    "ScopeInspector",
    "StepSizeHints",
    "SubjectEntryReader",
]
