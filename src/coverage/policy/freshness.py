"""The `[[freshness]]` and `[[artifact]]` tables."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from .types import Name, PositiveDuration, StringList, TomlTable


def _coerce_reason(value: Any) -> Any:
    """Return "" if `value` is True, else `value`. The `gate` command then reports the empty reason as a violation."""
    return "" if value is True else value


Reason = Annotated[str, BeforeValidator(_coerce_reason)]


def format_flow_name(source: str, type_: str) -> str:
    """Return "<source>/<type>", the name of the flow of events with this `source` and `type_`."""
    return f"{source}/{type_}"


class FreshnessRule(TomlTable):
    """A [[freshness]] table: the maximum age of the newest event of a flow (the events of one source and type).

    Instead of `max_age`, it may give the reason why the flow has no age limit, or why the source sends no events.
    """

    source: Annotated[str, Field(min_length=1)]
    type: StringList | None = None
    """The event types. Each type is evaluated as a separate flow."""
    max_age: PositiveDuration | None = None
    """The maximum age of the flow's newest event before the flow is stale."""
    accepted_stale: Reason | None = None
    """The reason why this flow has no age limit."""
    no_events: Reason | None = None
    """The reason why the source sends no events of any type."""
    tenants: StringList | None = None
    """The tenants for which `max_age` is evaluated separately."""
    environments: StringList | None = None

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        """Raise `ValueError` unless exactly one of `max_age`, `accepted_stale` and `no_events` is set.

        `type` must be set unless `no_events` is, and `tenants` and `environments` require `max_age`.
        """
        if sum(kind is not None for kind in (self.max_age, self.accepted_stale, self.no_events)) != 1:
            raise ValueError("needs exactly one of `max_age`, `accepted_stale` and `no_events`")
        if (self.type is None) == (self.no_events is None):
            raise ValueError(
                "`no_events` books a whole source, so it takes no `type`" if self.type else "needs a `type`"
            )
        if self.max_age is None and (self.tenants or self.environments):
            raise ValueError("only a booking with `max_age` names `tenants` or `environments`")
        return self

    def list_namespaces(self) -> list[tuple[str, str]]:
        """Return each (tenant, environment) that is evaluated separately. An empty string means all."""
        return list(dict.fromkeys(product(self.tenants or [""], self.environments or [""])))


class Artifact(TomlTable):
    """A dataset or file whose age is checked, together with that of its sources."""

    id: Name
    file: str | None = None
    """A JSON object with `validAt`; or with `generatedAt` and perhaps `sources`, each with `id` and `validAt`."""
    sources: StringList | None = None
    """Its dependencies: the ids of other artifacts, or flows that have a `max_age`, as SOURCE/TYPE."""
    max_age: PositiveDuration | None = None
    no_timestamp: Reason | None = None
    """The reason why the artifact has no timestamp to check."""

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        """Raise `ValueError` unless exactly one of `max_age` and `no_timestamp` is set. `sources` need `max_age`."""
        if (self.max_age is None) == (self.no_timestamp is None):
            raise ValueError("needs either `max_age` or `no_timestamp`")
        if self.no_timestamp is not None and self.sources:
            raise ValueError("is as old as its `sources`, so it needs `max_age` in place of `no_timestamp`")
        return self


def validate_freshness_rules(rules: list[FreshnessRule], artifacts: list[Artifact]) -> None:
    """Raise `ValueError` for a duplicate or ambiguous flow, a duplicate artifact, or a dependency cycle."""
    pairs = [(rule.source, type_) for rule in rules for type_ in rule.type or ()]
    if ambiguous_names := [
        name for name, count in Counter(format_flow_name(*pair) for pair in set(pairs)).items() if count > 1
    ]:
        raise ValueError(
            f'two flows in [[freshness]] have the name "{min(ambiguous_names)}": '
            'map the `type` of one to a text without "/"'
        )
    flow_counts = Counter(format_flow_name(*pair) for pair in pairs)
    source_counts = Counter(rule.source for rule in rules)
    conflicting_sources = [rule.source for rule in rules if rule.type is None and source_counts[rule.source] > 1]
    if duplicates := [*(name for name, count in flow_counts.items() if count > 1), *conflicting_sources]:
        raise ValueError(f'"{duplicates[0]}" is booked twice in [[freshness]]')
    if duplicates := [id_ for id_, count in Counter(artifact.id for artifact in artifacts).items() if count > 1]:
        raise ValueError(f'two artifacts have the id "{duplicates[0]}"')
    try:
        TopologicalSorter({artifact.id: artifact.sources or () for artifact in artifacts}).prepare()
    except CycleError as error:
        raise ValueError(f"these artifacts require each other: {', '.join(error.args[1])}") from None
