"""Evaluates the freshness of artifacts. An artifact is no fresher than its oldest required source."""

from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from ..errors import UsageError
from ..file_access import read_file
from ..formats.timestamp_parsing import parse_timestamp_argument
from ..policy import Policy
from ..policy.freshness import Artifact, format_flow_name
from ..timestamps import format_age, format_duration, format_timestamp
from .flows import FlowStatus

_MAX_MANIFEST_BYTES = 64 << 20
ArtifactState = Literal["fresh", "stale", "malformed", "no timestamp"]


class _SourceTimestamp(BaseModel):
    """A source in a manifest, with the `validAt` that it had when the artifact was built."""

    id: str
    valid_at: str | int | None = Field(None, alias="validAt")


class _Manifest(BaseModel):
    """The timestamps in an artifact's JSON file."""

    generated_at: str | int | None = Field(None, alias="generatedAt")
    valid_at: str | int | None = Field(None, alias="validAt")
    sources: list[_SourceTimestamp] = []


@dataclass
class ArtifactStatus:
    """The freshness of one artifact. Times and `max_age` are in microseconds."""

    id: str
    max_age: int | None
    state: ArtifactState = "fresh"
    generated_at: int | None = None
    valid_at: int | None = None
    oldest: str | None = None
    """The source, at any depth, that `valid_at` comes from."""
    causes: list[str] = field(default_factory=list)

    def record_failure(self, state: ArtifactState, cause: str) -> None:
        """Appends the sentence "The artifact <id> <cause>." to `causes`, and sets the artifact's state to `state`.

        A state that is already "stale" or "malformed" is not overwritten.
        """
        if self.state in ("fresh", "no timestamp"):
            self.state = state
        self.causes.append(f"The artifact {self.id} {cause}.")

    def update_earliest_valid_at(self, timestamp: int | None, source: str | None) -> None:
        """Sets `valid_at` to `timestamp` and `oldest` to `source`, if `valid_at` is unset or later than `timestamp`.

        Does nothing if `timestamp` is None.
        """
        if timestamp is not None and (self.valid_at is None or timestamp < self.valid_at):
            self.valid_at, self.oldest = timestamp, source


def evaluate_artifacts(policy: Policy, flows: list[FlowStatus], at: int) -> list[ArtifactStatus]:
    """Returns the status at `at` (microseconds) of each artifact of `policy`, given the statuses of its `flows`."""
    return _ArtifactEvaluator(policy, flows, at).evaluate_all_artifacts()


class _ArtifactEvaluator:
    """Evaluates artifacts in topological order, so that each sees the statuses of its sources."""

    def __init__(self, policy: Policy, flows: list[FlowStatus], at: int) -> None:
        self._policy, self._flows, self._evaluated_at = policy, flows, at
        self._artifacts = {artifact.id: artifact for artifact in policy.artifacts}
        self._statuses = {name: ArtifactStatus(name, artifact.max_age) for name, artifact in self._artifacts.items()}
        self._evaluated_ids: set[str] = set()
        self._source_timestamps = {name: self._read_manifest(artifact) for name, artifact in self._artifacts.items()}

    def evaluate_all_artifacts(self) -> list[ArtifactStatus]:
        """Evaluates every artifact after its sources, and returns the statuses in the policy's order."""
        declared = {name: artifact.sources or () for name, artifact in self._artifacts.items()}
        required = {name: {*sources, *self._source_timestamps[name]} - {name} for name, sources in declared.items()}
        try:
            order = list(TopologicalSorter(required).static_order())
        except ValueError:  # the manifests form a cycle, which `_apply_source` reports
            order = list(TopologicalSorter(declared).static_order())
        for name in order:
            if name in self._artifacts:
                self._evaluate_artifact(self._artifacts[name], sorted(required[name]))
        return list(self._statuses.values())

    def _read_manifest(self, artifact: Artifact) -> dict[str, int | None]:
        """Reads the manifest file of `artifact`, and returns the `validAt` (microseconds) of each source by id.

        Also stores the manifest's own `generatedAt` and `validAt` in the artifact's status. If the file is unreadable
        or invalid, records a "malformed" failure and returns an empty dict.
        """
        status = self._statuses[artifact.id]
        if artifact.file is None:
            return {}
        path = self._policy.resolve_path(artifact.file)
        try:
            if artifact.no_timestamp is not None:  # the file may have any format, but it must exist
                path.stat()
                return {}
            manifest = _parse_manifest(path)
            status.generated_at = self._parse_timestamp(manifest.generated_at, "generatedAt")
            status.update_earliest_valid_at(self._parse_timestamp(manifest.valid_at, "validAt"), artifact.id)
            return {
                source.id: self._parse_timestamp(source.valid_at, f"validAt of {source.id}")
                for source in manifest.sources
            }
        except OSError as error:
            status.record_failure("malformed", f"cannot be read: {path}: {error.strerror}")
        except ValidationError as error:
            violation = error.errors()[0]
            location = ": ".join([str(path), *map(str, violation["loc"])])
            status.record_failure("malformed", f"is malformed: {location}: {violation['msg']}")
        except UsageError as error:
            status.record_failure("malformed", f"is malformed: {path}: {str(error).removesuffix('.')}")
        return {}

    def _parse_timestamp(self, value: str | int | None, key: str) -> int | None:
        """Parses `value`, the manifest field named `key`, into microseconds since the epoch; None if it is None.

        Raises `UsageError` if it is invalid, or more than `max_clock_skew` after the evaluation time.
        """
        timestamp = parse_timestamp_argument(None if value is None else str(value), key, self._policy.timezone)
        if timestamp is not None and timestamp > self._evaluated_at + self._policy.policy.max_clock_skew:
            raise UsageError(f"{key} is in the future, at {format_timestamp(timestamp)}.")
        return timestamp

    def _evaluate_artifact(self, artifact: Artifact, sources: list[str]) -> None:
        """Updates the status of `artifact` from its `sources`, and records a failure if its age exceeds `max_age`.

        It also records a failure if the artifact has neither a timestamp nor a `no_timestamp` reason.
        """
        status = self._statuses[artifact.id]
        for source in sources:
            self._apply_source(status, source)
        self._evaluated_ids.add(artifact.id)
        if artifact.max_age is None:
            status.state = "no timestamp" if status.state == "fresh" else status.state
            if not (artifact.no_timestamp or "").strip():
                status.record_failure("no timestamp", "is booked with no_timestamp, and no reason")
            return
        if sources:  # an artifact cannot contain source data newer than its `generated_at`
            status.update_earliest_valid_at(status.generated_at, artifact.id)
        depends_on_flow = any(source not in self._artifacts for source in sources)
        if status.valid_at is None and not status.causes and not depends_on_flow:
            status.record_failure(
                "no timestamp", "has no validAt, of its own or from a source, and is not booked with no_timestamp"
            )
        if status.valid_at is not None and self._evaluated_at - status.valid_at > artifact.max_age:
            source_clause = f" through its source {status.oldest}" if status.oldest != artifact.id else ""
            age = format_age(self._evaluated_at - status.valid_at)
            validity = f"valid at {format_timestamp(status.valid_at)}{source_clause}, {age} earlier"
            max_age = format_duration(artifact.max_age)
            status.record_failure("stale", f"is stale: it is {validity}, and its max_age is {max_age}")

    def _apply_source(self, status: ArtifactStatus, source: str) -> None:
        """Propagates the timestamp and the failures of `source`, an artifact id or a flow name, to `status`.

        `status.valid_at` becomes the earlier of the two timestamps. An unknown or cyclic `source` is a failure.
        """
        status.update_earliest_valid_at(self._source_timestamps[status.id].get(source), source)
        flows = [
            flow for flow in self._flows if flow.max_age and format_flow_name(flow.source, flow.type or "") == source
        ]
        if source in self._evaluated_ids:
            source_status = self._statuses[source]
            status.update_earliest_valid_at(source_status.valid_at, source_status.oldest)
            if source_status.causes:
                status.record_failure(source_status.state, f"requires {source}, which fails")
        elif source in self._artifacts:
            status.record_failure("malformed", f"names the source {source}, which in turn requires it")
        elif not flows:
            status.record_failure(
                "malformed", f"requires {source}, which is booked neither as an artifact nor as a live flow"
            )
        for flow in flows:
            status.update_earliest_valid_at(flow.newest_occurred_at, flow.name)
            if flow.cause:
                status.record_failure("stale", f"requires the flow {flow.name}, which is not fresh")


def _parse_manifest(path: Path) -> _Manifest:
    """Parses the JSON manifest at `path`. Raises `UsageError` if the file is larger than `_MAX_MANIFEST_BYTES`."""
    if path.stat().st_size > _MAX_MANIFEST_BYTES:
        raise UsageError(f"it is larger than the limit of {_MAX_MANIFEST_BYTES >> 20} MiB.")
    return _Manifest.model_validate_json(read_file(path).decode("utf-8-sig", errors="replace"))
