"""When two readings may be compared."""

from typing import NamedTuple

from msgspec import Struct

# NVML refreshes its profiling counters this often.
_SHORTEST = 0.1


class Window(NamedTuple):
    start: float
    end: float


class Windows(Struct, frozen=True):
    interval: float

    def accepts(self, seconds: float) -> bool:
        """False for readings too close to differ, and across a gap that a stall left."""
        return _SHORTEST < seconds <= self.longest

    @property
    def longest(self) -> float:
        return 2 * self.interval + 1
