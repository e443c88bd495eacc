"""Structured logging, with one JSON object per line."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("coverage_engine")


def log_event(event: str, level: int = logging.INFO, **details: Any) -> None:
    """Log the event name `event` at `level`, with `details` as additional JSON fields."""
    logger.log(level, event, extra={"details": details})


def log_warning(event: str, **details: Any) -> None:
    """Log the event name `event` at level WARNING, with `details` as additional JSON fields."""
    log_event(event, logging.WARNING, **details)


class _JsonLinesFormatter(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as a JSON object with its UTC time, level, event name and details."""
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        common_fields = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        return json.dumps(common_fields | getattr(record, "details", {}), default=str)


def log_to_stderr(level: int) -> None:
    """Configure the logger to write the events of `level` and above to stderr, as JSON lines."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLinesFormatter())
    logger.addHandler(handler)
    logger.setLevel(level)
