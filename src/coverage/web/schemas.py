"""The API's response models. docs/ledger.md explains the columns. Later releases may add fields.

The names and the docstrings of the classes are public, since they are part of the OpenAPI document.
"""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model

from ..assessment.columns import PUBLIC_COLUMNS, Column, ColumnType, order_columns
from ..freshness.flows import FlowState

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Item = TypeVar("Item")
_ANNOTATION_BY_COLUMN_TYPE: dict[ColumnType, Any] = {
    ColumnType.COUNT: int,
    ColumnType.INTEGER: int,
    ColumnType.TIMESTAMP: Time,
    ColumnType.BOOLEAN: bool,
    ColumnType.TEXT: str,
    ColumnType.KEY: str,
    ColumnType.JSON: dict[str, Any],
}
# The API has these first, in this order. The other columns follow in the order of the views.
_LEADING_RESULT_FIELDS = (
    *("status", "revision", "after_stable", "is_stable", "corrections", "deadline", "known_at", "verdict"),
    *("denominator", "expected", "observed", "missing", "waived"),
)


class ResponseModel(BaseModel):
    """The base class of all response models. It allows undeclared fields."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)


class Problem(ResponseModel):
    """An error response, with the error message in `detail`."""

    detail: str


class Listed(ResponseModel, Generic[Item]):
    """A list response without pagination."""

    items: list[Item]


class Paged(Listed[Item], Generic[Item]):
    """One page of a list response, with the cursor of the next page."""

    next: str | None
    """The `cursor` of the next page; null at the end. A page before the end may be short, or empty."""


class OfHistory(ResponseModel):
    """A response object that belongs to one history, identified by its policy id and policy version."""

    policy_id: str
    policy_version: int


class ScopedResponse(OfHistory):
    """A response object with the id and the key fields of its scope, which are null if it has none."""

    scope: str | None
    contract: str | None
    tenant: str | None
    environment: str | None
    group: str | None
    window_start: Time | None


def _get_annotation(column: Column) -> Any:
    """Returns the Python type annotation of the model field for `column`, including None if it is nullable."""
    annotation = column.annotation or _ANNOTATION_BY_COLUMN_TYPE[column.type]
    return annotation | None if column.is_nullable else annotation


def _create_result_model() -> Any:
    """Returns a subclass of `ScopedResponse` with a field for each other public column of an assessment."""
    columns = order_columns(PUBLIC_COLUMNS, _LEADING_RESULT_FIELDS)
    fields = {
        column.name: _get_annotation(column) for column in columns if column.name not in ScopedResponse.model_fields
    }
    return create_model("ScopeResult", __base__=ScopedResponse, **fields)


class Tally(_create_result_model()):  # type: ignore[misc]
    """The status, verdict and counts of one scope, either assessed or still open."""


class Assessment(Tally):
    """One revision of a scope, with its id and the ids of the previous and the next revision."""

    id: str
    supersedes: str | None
    superseded_by: str | None


class Absence(ResponseModel):
    """One missing item of a scope: a subject, a run of slots or sequence numbers, or a count of unnamed subjects."""

    subject: str | None
    deadline: Time | None
    events: int | None
    gap_start: Time | None
    gap_end: Time | None
    first_number: int | None
    last_number: int | None
    slots: int | None
    unnamed: int | None
    pruned: bool


class Coverage(Tally):
    """The full detail of one scope, at one revision or while open: its counts, missing items and source offsets."""

    id: str | None = None
    """The assessment's id. Null while the scope is open."""
    supersedes: str | None = None
    superseded_by: str | None = None
    window_end: Time | None
    stable_due: Time | None
    lacking: Paged[Absence]
    """The first page of `/missing`."""
    cursors: list[dict[str, Any]]
    """The read offset of each input file or partition at `known_at`."""


class Record(ScopedResponse):
    """An input record, with its source position and its `effect` on one scope."""

    subject: str | None
    type: str | None
    source: str | None
    id: str | None
    sequence: str | None
    session: str | None
    effect: str
    occurred_at: Time | None
    observed_at: Time | None
    known_at: Time
    source_ref: str | None
    origin: str | None
    partition: int | None
    position: int | None
    item: int | None
    """The event's index within an input record that contains several events."""
    reason: str | None
    values: dict[str, int | float | str | None]


class Finding(ScopedResponse):
    """The problems of one `kind` in one scope and tick. `count` counts the affected records or subjects."""

    id: str
    kind: str
    known_at: Time
    count: int
    message: str


class Totals(ResponseModel):
    """The scope counts by status and by verdict, and the summed item counts, of the period that begins at `start`."""

    start: Time
    scopes: int
    preliminary: int
    corrected: int
    stable: int
    complete: int
    incomplete: int
    unknown: int
    expected: int
    observed: int
    waived: int
    missing: int


class Rollup(Totals, OfHistory):
    """The totals of one contract in one window or time bucket."""

    contract: str


class Named(ResponseModel):
    """The group, tenant and environment that identify a scope within its contract and window."""

    group: str | None
    tenant: str | None
    environment: str | None


class Band(ResponseModel):
    """One heat map row, which aggregates adjacent subjects from `first` to `last`. Each list has one sum per window."""

    offset: int
    subjects: int
    first: Named
    last: Named
    scopes: list[int]
    unknown: list[int]
    incomplete: list[int]
    silent: list[int]
    """The number of scopes in which every expected item is missing."""
    expected: list[int]
    missing: list[int]


class HeatMap(OfHistory):
    """A matrix of one contract's coverage, with subjects as `rows` and assessed `windows` as columns."""

    contract: str
    windows: list[Totals]
    subjects: int
    rows: list[Band]
    has_earlier: bool


class Match(OfHistory):
    """One search result: a subject or a batch whose `name` contains the search text."""

    name: str
    type: Literal["subject", "batch"]
    contract: str | None


class Change(ResponseModel):
    """One item of the change feed: an assessment or a finding, with the cursor that follows it."""

    type: Literal["assessment", "finding"]
    cursor: str
    data: Assessment | Finding


class Changes(Listed[Change]):
    """One page of the change feed. `caught_up` is true if no further change was committed when it was read."""

    next: str
    """The `cursor` for the next request. It remains valid for polling once `caught_up` is true."""
    caught_up: bool


class ContractRules(ResponseModel):
    """The settings of one contract in a policy. Fields that end in `_s` are in seconds."""

    id: str
    kind: str
    window: str | None
    subject_is_group: bool
    """Whether each scope has exactly one subject, whose name is the scope's `group`."""
    watermark_delay_s: float
    allowed_lateness_s: float
    target: float | None


class History(OfHistory):
    """The state of one policy version's history: its time range, record counts by outcome and contracts."""

    timezone: str
    start: Time
    clock: Time
    committed_at: Time | None
    sealed: bool
    pruned_before: Time | None
    lateness_measured: bool
    records: dict[str, int]
    contracts: list[ContractRules]


class Worker(OfHistory):
    """The last heartbeat of the worker that writes one history."""

    state: str
    reported_at: Time
    problems: list[str]
    partitions: list[dict[str, Any]]


class Histories(Listed[History]):
    """All histories and worker heartbeats in the ledger, and whether the server accepts write requests."""

    workers: list[Worker]
    accepts_writes: bool


class Question(ResponseModel):
    """The result of one health check: its name (`question`), its outcome (`answer`) and an explanation (`detail`)."""

    question: Literal["valid", "correlated", "fresh", "complete", "stable"]
    answer: Literal["yes", "no", "unknown"]
    detail: str


class Overview(OfHistory):
    """The health check results and the finding counts of one history."""

    questions: list[Question]
    findings: dict[str, int]
    """The number of affected records or subjects, by finding kind."""


class Flow(ResponseModel):
    """The freshness state of one flow of events from a source. Fields that end in `_s` are in seconds."""

    name: str
    source: str
    type: str | None
    tenant: str | None
    environment: str | None
    state: FlowState
    is_observed: bool
    newest_occurred_at: Time | None
    age_s: float | None
    max_age_s: float | None
    reason: str | None
    """The policy's stated reason why this flow is allowed to have no events."""
    cause: str | None
    """The explanation of why this flow fails the freshness check. Null if it passes."""


class Source(ResponseModel):
    """The event counts of one source, with its delivery delays and its greatest clock skew in seconds."""

    source: str
    events: int
    uncorrelated: int
    mean_delay_s: float | None
    longest_delay_s: float | None
    greatest_skew_s: float | None


class Freshness(OfHistory):
    """The state of one history's flows at the time `at`, and the delays of its sources."""

    at: Time
    flows: list[Flow]
    """The first 1,000 flows. `flow_count` is the total number."""
    flow_count: int
    sources: list[Source]
    """The statistics of each source. Empty if `at` is earlier than the history's clock."""


class FlowChange(OfHistory):
    """A transition of one flow to a new freshness `state` at the tick `known_at`."""

    known_at: Time
    source: str
    type: str
    tenant: str | None
    environment: str | None
    state: str
    newest_occurred_at: Time | None


class Waiver(OfHistory, Named):
    """A stored waiver: the subjects and the time range that it exempts, and its revocation if it has one."""

    number: int
    contract: str
    subjects: list[str] | None
    start: Time | None
    until: Time | None
    reason: str
    author: str
    requested_at: Time
    known_at: Time | None
    revoked_at: Time | None
    revoked_by: str | None
    revoked_for: str | None


class Waived(OfHistory):
    """The result of creating or revoking a waiver, with the number of `corrections` that it caused."""

    number: int
    known_at: Time | None
    """The tick at which the change took effect. Null if it is pending until a running worker's clock advances."""
    corrections: int


class Acknowledged(ResponseModel):
    """A stored acknowledgement, which silences one alert or all alerts of a contract."""

    policy_id: str
    alert: str | None
    contract: str | None
    acknowledged_at: Time
    until: Time | None
    reason: str
    author: str


class Alert(OfHistory):
    """A firing or resolved alert, with its active acknowledgement if it has one."""

    id: str
    status: Literal["firing", "resolved"]
    condition: str
    contract: str | None
    about: str | None
    summary: str
    resolution: str | None
    fired_at: Time
    resolved_at: Time | None
    count: int
    details: dict[str, Any]
    acknowledgement: Acknowledged | None
