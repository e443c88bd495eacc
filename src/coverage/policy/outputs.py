"""The `[output]` and `[[webhook]]` tables. They are not rules of a history, and are never stored in the ledger."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..errors import suggest_closest
from ..timestamps import MINUTE, parse_duration
from .contracts import BaseContract
from .inputs import Input
from .types import Name, PositiveDuration, StringList, TomlTable

AlertCondition = Literal["incomplete", "below_target", "finding", "stale_flow"]
FindingKind = Literal[
    "invalid",
    "collision",
    "clock_skew",
    "after_stable",
    "unexpected_subject",
    "undeclared_group",
    "overdue",
    "unmatched",
    "outcome_conflict",
    "subject_forgotten",
    "sequence_reset",
    "sequence_ambiguous",
    "source_gap",
    "before_start",
    "unbooked_flow",
]


def _build_secret_type_validator(expected_type: type, error_message: str) -> BeforeValidator:
    """Return a validator that raises `ValueError(error_message)` for a value that is not of `expected_type`.

    It replaces Pydantic's type error, whose message would quote a value that may be a secret.
    """

    def validate_type(value: Any) -> Any:
        if not isinstance(value, expected_type):
            raise ValueError(error_message)
        return value

    return BeforeValidator(validate_type)


_WRAP_IN_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Secret = Annotated[str, _build_secret_type_validator(str, "should be a text")]
Topic = Annotated[str, Field(min_length=1)]

TRIGGERING_OUTPUTS = ("qapu",)
"""The outputs whose messages trigger actions downstream. They never publish a backfill or a stale backlog."""
EVIDENCE_FIELDS_BY_OUTPUT = {"qapu": {"context": "context", "state_version": "data.state_version"}}
"""The outputs that build their messages from the stored evidence, with the extra fields that each needs decoded into
it: the path by column name. A column name without a colon is not part of a record's content."""


class Output(TomlTable):
    """The [output] table: the Kafka topics to publish to. ${NAME} is replaced by the environment variable NAME."""

    assessments: Topic | None = None
    """The topic for each revision, as a CloudEvent, keyed by scope."""
    findings: Topic | None = None
    """The topic for each finding, as a CloudEvent, keyed by scope."""
    dead_letters: Topic | None = None
    """The topic for each refused record, unmodified, with its position and the reason in headers."""
    qapu: Topic | None = None
    """The topic for one window.ready.v1 or window.failed.v1 message per consumed event."""
    backfills: bool = False
    """Whether `assessments`, `findings` and `dead_letters` also receive rows stored by a replay, or stored before the
    topic was configured."""

    @property
    def evidence_fields(self) -> dict[str, dict[str, str]]:
        """The entries of `EVIDENCE_FIELDS_BY_OUTPUT` (JSON path by column name) for the outputs that have a topic.

        If the result is not empty, the decoder also adds the column `consumed_at` to each record.
        """
        return {key: fields for key, fields in EVIDENCE_FIELDS_BY_OUTPUT.items() if key in self.topics}

    @property
    def topics(self) -> dict[str, str]:
        """The configured topics, by key."""
        return {setting: topic for setting, topic in self if isinstance(topic, str)}


class Webhook(TomlTable):
    """An alert endpoint and its alert filter. ${NAME} reads the environment in url, secret and headers."""

    id: Name
    url: Secret = Field(repr=False)
    format: Literal["json", "slack", "alertmanager"] = "json"
    secret: Secret | None = Field(default=None, repr=False)
    """A base64 key, with or without the prefix whsec_, that signs each request as Standard Webhooks specifies."""
    headers: Annotated[dict[str, Secret], _build_secret_type_validator(dict, "should be a table")] = Field(
        default={}, repr=False
    )
    on: Annotated[list[AlertCondition], Field(min_length=1), _WRAP_IN_LIST] = Field(
        default=["incomplete", "stale_flow"]
    )
    contracts: StringList | None = None
    """The contract ids to alert on. Default: all. Alerts without a contract, such as a stale flow, are not filtered."""
    findings: Annotated[list[FindingKind], Field(min_length=1), _WRAP_IN_LIST] | None = None
    """The finding kinds that the "finding" condition alerts on. Default: all."""
    repeat: PositiveDuration | None = None
    """How often a firing alert is sent again. Default: never; 1m for Alertmanager."""

    @model_validator(mode="after")
    def _validate_findings_condition(self) -> Self:
        """Raise `ValueError` if `findings` is set but `on` does not include "finding"."""
        if self.findings and "finding" not in self.on:
            raise ValueError('`findings` has no effect unless `on` has "finding"')
        return self

    def matches_alert(self, condition: str, contract: str | None, kind: str | None = None) -> bool:
        """Return whether an alert of `condition`, `contract` and finding `kind` is sent to this webhook."""
        return (
            condition in self.on
            and (contract is None or self.contracts is None or contract in self.contracts)
            and (condition != "finding" or self.findings is None or kind in self.findings)
        )


Webhooks = Annotated[
    list[Annotated[Webhook, _build_secret_type_validator(dict, "should be a table")]],
    _build_secret_type_validator(list, "write each webhook under [[webhook]], with double brackets."),
]


def find_qapu_contract(contracts: Sequence[BaseContract]) -> BaseContract | None:
    """Return the first of `contracts` whose windows have slots, or None. `output.qapu` reports on its windows."""
    return next((contract for contract in contracts if contract.has_slots), None)


def validate_outputs(
    output: Output, webhooks: list[Webhook], inputs: Sequence[Input], contracts: Sequence[BaseContract]
) -> None:
    """Raise `ValueError` if `output` or `webhooks` are inconsistent with the `inputs` and `contracts`."""
    contract_ids, webhook_ids = [contract.id for contract in contracts], [webhook.id for webhook in webhooks]
    for webhook in webhooks:
        if webhook_ids.count(webhook.id) > 1:
            raise ValueError(f'two webhooks have the id "{webhook.id}"')
        for name in webhook.contracts or ():
            if name not in contract_ids:
                raise ValueError(
                    f'webhook "{webhook.id}": there is no contract "{name}".{suggest_closest(name, contract_ids)}'
                )
        has_target = any(
            contract.target and webhook.matches_alert("below_target", contract.id) for contract in contracts
        )
        if "below_target" in webhook.on and not has_target:
            raise ValueError(f'webhook "{webhook.id}": "below_target" needs a contract with a `target`')
    if output.qapu:
        _validate_qapu_output(inputs, contracts)


def _validate_qapu_output(inputs: Sequence[Input], contracts: Sequence[BaseContract]) -> None:
    """Raise `ValueError` unless there is one input, of format "qapu", and a cadence window of whole minutes."""
    if [str(input_.format) for input_ in inputs] != ["qapu"]:
        raise ValueError('output.qapu needs one input, with format = "qapu"')
    contract = find_qapu_contract(contracts)
    window = contract.window_length if contract else None
    if window is None or window.endswith("mo") or parse_duration(window) % MINUTE:
        raise ValueError('output.qapu needs a contract of kind "cadence" whose `window` is whole minutes')
