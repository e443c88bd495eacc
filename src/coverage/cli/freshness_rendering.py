"""The tables of flows and artifacts that `gate` and `status` print."""

from datetime import datetime

from ..freshness.artifacts import ArtifactStatus
from ..freshness.flows import FlowStatus
from ..timestamps import floor_to_tick, format_age, format_duration, to_datetime
from .rendering import MAX_TABLE_ROWS, print_line, print_table


def print_flows(flows: list[FlowStatus], at: int, timezone: str) -> None:
    """Print `flows`, the failing ones first. Ages are measured to `at`, in microseconds since the epoch."""
    listed_flows = sorted(flows, key=lambda flow: flow.cause is None)[:MAX_TABLE_ROWS]
    rows = [
        (flow.name, flow.state, *_build_age_cells(flow.newest_occurred_at, flow.max_age, at), flow.reason)
        for flow in listed_flows
    ]
    print_table(["flow", "state", "newest event", "age", "max_age", "reason"], rows, timezone)
    if omitted_count := len(flows) - len(listed_flows):
        print_line(f"And {omitted_count:,} more; --json lists all.", "dim")
    if unobserved_names := [flow.name for flow in flows if flow.type and not flow.is_observed]:
        print_line(f"Booked and never observed: {', '.join(unobserved_names[:MAX_TABLE_ROWS])}.")


def print_artifacts(artifacts: list[ArtifactStatus], at: int, timezone: str) -> None:
    """Print `artifacts`. Ages are measured to `at`, in microseconds since the epoch."""
    rows = [
        (artifact.id, artifact.state, *_build_age_cells(artifact.valid_at, artifact.max_age, at), artifact.oldest)
        for artifact in artifacts
    ]
    print_table(["artifact", "state", "valid at", "age", "max_age", "oldest source"], rows, timezone)


def _build_age_cells(
    timestamp: int | None, max_age: int | None, at: int
) -> tuple[datetime | None, str | None, str | None]:
    """Return the table cells for `timestamp`, its age at `at`, and `max_age`. All arguments are in microseconds."""
    max_age_text = format_duration(max_age) if max_age else None
    if timestamp is None:
        return None, None, max_age_text
    return to_datetime(floor_to_tick(timestamp)), format_age(at - timestamp), max_age_text
