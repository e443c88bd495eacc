"""Counter arithmetic: a counter's rate, and the position of a number, which is the number with wraparound undone."""

from dataclasses import dataclass
from typing import TypeVar

import polars as pl

MAX_INITIAL_NUMBERS = 8
"""After a restart, a counter is expected to emit one of its first `MAX_INITIAL_NUMBERS` numbers."""
MAX_SHORT_JUMP = 8
"""A jump of up to this many numbers is always a possible loss, regardless of the elapsed time."""
MAX_PROBABLE_JUMP = 256
"""A longer jump to an initial number is too improbable as a loss, unless its time matches the rate."""
_MIN_SAMPLE_STEPS = 4
_MAX_STEADY_RATIO = 4  # of the mean interval to the shortest

Number = TypeVar("Number", int, pl.Expr)


def find_nearest_position(number: Number, highest: Number, modulus: int | None) -> Number:
    """Return the position of `number` within half a cycle of the position `highest`.

    A long forward jump to an initial number is interpreted as a backward jump.
    """
    if modulus is None:
        return number
    furthest = highest + modulus // 2
    nearest = furthest - (furthest - number) % modulus
    is_probable_restart = (number < MAX_INITIAL_NUMBERS) & (nearest - highest > MAX_PROBABLE_JUMP)
    return nearest - is_probable_restart * modulus


@dataclass(frozen=True, slots=True)
class CounterRate:
    """The observed rate of a counter, used to judge whether a jump in its numbers is plausible.

    The counter advanced by `steps` numbers in `duration`, and `shortest_interval` is the least time that one number
    took. All times are in microseconds. A `jump` is a difference of positions, and `elapsed` is the time that it took.
    """

    steps: int
    duration: int
    shortest_interval: int
    modulus: int | None

    def estimate_jump(self, elapsed: int) -> float:
        """Return how many numbers the counter emits in `elapsed` microseconds at its mean rate; 0 without a rate."""
        return elapsed * self.steps / self.duration if self.duration > 0 else 0

    def allows_jump(self, jump: int, elapsed: int) -> bool:
        """Return whether `elapsed` is at least 75% of the time that `jump` takes at the mean rate."""
        return self.estimate_jump(elapsed) >= 0.75 * jump

    def excludes_jump(self, jump: int, elapsed: int) -> bool:
        """Return whether `jump` in `elapsed` exceeds the highest rate that the run has had."""
        return self.steps >= _MIN_SAMPLE_STEPS and (jump - MAX_SHORT_JUMP) * self.shortest_interval > elapsed

    def predicts_jump(self, jump: int, elapsed: int) -> bool:
        """Return whether the counter wraps, has a steady rate, and at that rate advances by `jump` in `elapsed`."""
        is_steady = 0 < self.duration <= _MAX_STEADY_RATIO * self.shortest_interval * self.steps
        if self.modulus is None or self.steps < _MIN_SAMPLE_STEPS or not is_steady:
            return False
        tolerance = min(2 + abs(jump) / 16, self.modulus / 16)
        return jump - tolerance <= self.estimate_jump(elapsed) <= jump + tolerance
