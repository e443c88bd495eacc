"""Creates the connectors of a policy's inputs. A new kind of source is added here."""

from collections import defaultdict
from pathlib import Path

from ...policy import Policy
from .connector import Cursor, SourceConnector
from .file_tail import FileTailConnector


def create_kafka_connector(policy: Policy, cursors: dict[str, Cursor], is_live: bool) -> SourceConnector:
    """Return the connector of all topics of `policy`. Unless `is_live`, it ends at their present end offsets."""
    from .kafka import KafkaConnector  # the client library takes a while to load

    return KafkaConnector(policy, cursors, is_live)


def create_connectors(
    policy: Policy, files: dict[str, list[Path]], reads_topics: bool, cursors: dict[str, Cursor], is_live: bool
) -> list[SourceConnector]:
    """Return a `FileTailConnector` for each distinct path in `files`, plus a Kafka connector if `reads_topics`.

    `files` maps input names to paths. Each connector resumes from `cursors`.
    """
    inputs_by_path: dict[Path, list[str]] = defaultdict(list)
    for name, paths in files.items():
        for path in paths:
            inputs_by_path[path].append(name)
    connectors: list[SourceConnector] = [
        FileTailConnector(policy, names, path, cursors) for path, names in inputs_by_path.items()
    ]
    return [*connectors, create_kafka_connector(policy, cursors, is_live)] if reads_topics else connectors
