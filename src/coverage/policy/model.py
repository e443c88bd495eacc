"""The root model of a policy, and the serialization of the settings that are rules of a history."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from ..timestamps import DAY, MINUTE, SECOND
from .connections import KafkaSettings
from .contracts import AnyContract, FieldRequirement
from .format_defaults import DEFAULT_PATHS, FORMAT_DEFAULTS
from .freshness import Artifact, FreshnessRule, validate_freshness_rules
from .inputs import Input
from .outputs import Output, Webhooks, validate_outputs
from .types import Duration, FieldSource, Name, PositiveDuration, SqlExpression, TomlTable


class PolicySettings(TomlTable):
    """The [policy] table: the policy's identity, and the settings that apply to all contracts."""

    id: Name
    version: Annotated[int, Field(ge=0, lt=2**31)]
    """Increment it whenever a rule changes: each version has its own history."""
    max_clock_skew: Duration = 5 * MINUTE
    """How far an event may occur after its observation, or be stamped past the wall clock."""
    identity_horizon: PositiveDuration = DAY
    """The deduplication window: how long after an id's first record different content is a collision."""
    max_gap: PositiveDuration = 90 * DAY
    """The longest gap in the whole input during which a roster may expect events."""
    settle: Duration = 2 * SECOND
    """The duration by which the clock of a fully consumed partition lags the wall clock."""
    max_record_bytes: Annotated[int, Field(ge=1024, le=128 << 20)] = 8 << 20


class Policy(TomlTable):
    """A validated policy file."""

    policy: PolicySettings
    input: Input | None = None
    inputs: dict[Name, Input] = Field(default_factory=dict)
    kafka: KafkaSettings = Field(default_factory=dict, exclude=True, repr=False)
    """librdkafka's settings. ${NAME} reads the environment."""
    contracts: list[AnyContract] = Field(alias="contract", default_factory=list)
    freshness_rules: list[FreshnessRule] = Field(alias="freshness", default_factory=list)
    artifacts: list[Artifact] = Field(alias="artifact", default_factory=list, exclude=True)
    output: Output = Field(default=Output.model_construct(), exclude=True)
    webhooks: Webhooks = Field(alias="webhook", default_factory=list, exclude=True)
    _directory: Path = PrivateAttr(default_factory=Path)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Raise `ValueError` if inputs, contracts, freshness rules or outputs are missing or inconsistent."""
        if self.input and self.inputs:
            raise ValueError("use either one [input] or several [inputs.NAME], not both")
        if not self.contracts and not self.freshness_rules and not self.artifacts:
            raise ValueError("needs a [[contract]], a [[freshness]] booking or an [[artifact]]")
        validate_freshness_rules(self.freshness_rules, self.artifacts)
        ids = [contract.id for contract in self.contracts]
        if duplicate_ids := [id_ for id_ in ids if ids.count(id_) > 1]:
            raise ValueError(f'two contracts have the id "{duplicate_ids[0]}"')
        self._validate_column_names()
        self._validate_timezones()
        validate_outputs(self.output, self.webhooks, list(self.named_inputs.values()), self.contracts)
        return self

    def _validate_timezones(self) -> None:
        """Raise `ValueError` if the time zone of a windowed contract is ambiguous or conflicts with the inputs.

        It is ambiguous if the contract sets no `timezone` and the inputs set different ones. A contract with a `period`
        requires every input to have the time zone of its windows.
        """
        windowed = [contract for contract in self.contracts if contract.is_windowed]
        unaligned = [contract.id for contract in windowed if contract.window_timezone is None]
        if unaligned and len(self._get_input_timezones()) > 1:
            raise ValueError(f'the inputs have different zones, so contract "{unaligned[0]}" needs its own `timezone`')
        input_timezones = {input_.timezone or "UTC" for input_ in self.named_inputs.values()}
        for contract in (contract for contract in windowed if contract.has_business_date):
            zone = contract.window_timezone or self.timezone or "UTC"
            if input_timezones != {zone}:
                raise ValueError(f'contract "{contract.id}" has a `period`, so each input needs timezone = "{zone}"')

    def _validate_column_names(self) -> None:
        """Raise `ValueError` if two different sources get one column name, as the path "a+b" and the SQL a+b do."""
        sources: dict[str, FieldSource] = {}
        for requirement in (
            requirement for contract in self.contracts for requirement in contract.get_field_requirements()
        ):
            source, column = requirement.sources[0], self.get_column_name(requirement)
            if isinstance(source, SqlExpression) and all(part.isidentifier() for part in source.sql.split(".")):
                source = [source.sql]
            if sources.setdefault(column, source) != source:
                raise ValueError(
                    f'"{column.partition(":")[2]}" stands for two different things among the paths, lists of paths and'
                    " SQL of the contracts. Write one of them as SQL, in parentheses"
                )

    @property
    def label(self) -> str:
        """The policy's id and version for display, such as "orders v2"."""
        return f"{self.policy.id} v{self.policy.version}"

    @property
    def named_inputs(self) -> dict[str, Input]:
        """The inputs by name. A single or default input is named "input"."""
        return self.inputs or {"input": self.input or Input.model_construct()}

    @property
    def timezone(self) -> str | None:
        """The time zone of the inputs that set one; None if none does, or if they differ."""
        zones = self._get_input_timezones()
        return zones.pop() if len(zones) == 1 else None

    @property
    def has_retractions(self) -> bool:
        """Whether any input sets `retracted_by`."""
        return any(input_.retracted_by for input_ in self.named_inputs.values())

    @property
    def has_topics(self) -> bool:
        """Whether any input reads Kafka topics."""
        return any(input_.topics for input_ in self.named_inputs.values())

    def _get_input_timezones(self) -> set[str]:
        return {input_.timezone for input_ in self.named_inputs.values() if input_.timezone}

    def resolve_path(self, path: str) -> Path:
        """Return `path`, resolved against the directory of the policy file."""
        return self._directory / path

    def get_column_name(self, requirement: FieldRequirement) -> str:
        """Return the name of the decoded column that holds the field `requirement`.

        It is the name of a standard field if every input reads that from the same source. Otherwise it is
        "<kind>:<source>", followed by any event types. Requirements with equal names share one column.
        """
        if requirement.kind == "text" and requirement.types is None:
            for field in ("correlation_id", "subject", "session"):
                if all(
                    (input_.get_field_source(field),) == requirement.sources for input_ in self.named_inputs.values()
                ):
                    return field
        source = requirement.sources[0]
        source_text = source.sql if isinstance(source, SqlExpression) else "+".join(source)
        return f"{requirement.kind}:{source_text}" + (f" of {'+'.join(requirement.types)}" if requirement.types else "")

    def get_allowed_types(self, input_: Input) -> list[str] | None:
        """Return the event types that `input_` accepts; None means any."""
        counted = [contract.get_counted_types() for contract in self.contracts]
        if input_.vocabulary or not FORMAT_DEFAULTS[input_.format].restricts_types or None in counted:
            return input_.vocabulary
        declaring = [contract.get_declaring_types() for contract in self.contracts]
        type_lists = [*counted, *declaring, *(rule.type for rule in self.freshness_rules), input_.retracted_by]
        return sorted({type_ for types in type_lists for type_ in types or ()})

    def get_compared_columns(self, input_: Input) -> list[str] | None:
        """Return the columns that the `compare` key of `input_` selects; None if it is not set."""
        return input_.compare and [name if name in DEFAULT_PATHS else f"text:{name}" for name in input_.compare]

    def serialize_rules(self) -> str:
        """Return the settings that a history depends on, as JSON.

        Defaults are omitted, so a new setting does not change the rules of an existing history.
        """
        rules = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        for table in (rules.get("input", {}), *rules.get("inputs", {}).values()):
            table.pop("files", None)
            table.pop("topics", None)
            table.pop("sources", None)
        if not rules.get("input"):
            rules.pop("input", None)
        for contract in rules.get("contract", ()):
            if "expected" in contract:
                contract["expected"]["file"] = ""
        for setting in ("max_gap", "settle"):
            rules["policy"].pop(setting, None)
        return json.dumps(rules)

    @classmethod
    def from_rules(cls, rules: str) -> Self:
        """Return the policy that `serialize_rules` wrote as `rules`."""
        return cls.model_validate(json.loads(rules))


def diff_rules(stored: str, current: str) -> list[str]:
    """Return a line for each rule that differs between two results of `Policy.serialize_rules`."""
    old, new = (dict(_flatten_rules(json.loads(rules), "")) for rules in (stored, current))
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key}: {old.get(key, '(not set)')} -> {new.get(key, '(not set)')}" for key in keys]


def _flatten_rules(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the JSON value of each rule in `table`."""
    for key, value in table.items():
        if key == "contract" and not prefix:
            for contract in value:
                yield from _flatten_rules(contract, f"contract.{contract['id']}.")
        elif key == "freshness" and not prefix:
            for rule in value:
                flow_name = "/".join([rule["source"], *rule.get("type", ())])
                yield from _flatten_rules(rule, f"freshness.{flow_name}.")
        elif isinstance(value, dict) and value:
            if key in ("outcomes", "stages"):
                # Stored entries number them by position.
                yield f"{prefix}{key} (order)", ", ".join(value)
            yield from _flatten_rules(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value[0] if isinstance(value, list) and len(value) == 1 else value)
