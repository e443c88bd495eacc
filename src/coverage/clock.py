"""The wall clock. The core never reads it."""

import time


def get_wall_clock() -> int:
    """Returns the current time in microseconds since the epoch."""
    return time.time_ns() // 1_000
