"""Rounds measured durations for a proposed policy. All durations are in microseconds."""

from ..timestamps import parse_duration

_ROUND_DURATION_TEXTS = """10ms 20ms 50ms 100ms 200ms 250ms 500ms 1s 2s 3s 5s 10s 15s 20s 30s
    1m 2m 3m 5m 10m 15m 20m 30m 1h 2h 3h 4h 6h 12h 1d 2d 7d 30d 90d 365d"""
ROUND_DURATIONS = [parse_duration(text) for text in _ROUND_DURATION_TEXTS.split()]


def round_up_duration(duration: float, minimum: int) -> int:
    """Return the shortest of `ROUND_DURATIONS` that is at least `duration` and `minimum`, or else the longest."""
    return next((rounded for rounded in ROUND_DURATIONS if rounded >= max(duration, minimum)), ROUND_DURATIONS[-1])


def format_approximate_duration(duration: float) -> str:
    """Return `duration` in one unit, such as "2.5h", for a comment."""
    for unit in ("d", "h", "m", "s"):
        unit_length = parse_duration(f"1{unit}")
        if abs(duration) >= 2 * unit_length:
            return f"{duration / unit_length:.1f}{unit}"
    return f"{duration / 1_000:.0f}ms"
