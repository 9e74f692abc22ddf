"""Follows readings over time for the checks, at any interval. Repeated readings change nothing."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

from gpuwarden.model import catalogue
from gpuwarden.model.health import Fault, GpuState

_Value = TypeVar("_Value")

# With the slowest period of the readings, a fault shows within a minute.
LASTING = 30.0
# Closer readings are skipped: the worker may repeat a value for almost this long.
_SHORTEST_STEP = 4.5
# A reading that comes a moment early must not cost another interval.
_JITTER = 0.5
_BUSY_PERCENT = 10


class Streaks:
    """Believes a fault once every reading has shown it for a while, and its end at once."""

    def __init__(self) -> None:
        self._since: dict[str, tuple[Fault, float]] = {}

    def judge(self, key: str, fault: Fault | None, at: float) -> list[Fault] | None:
        """Take one reading's finding. A fault whose action changes begins its streak again."""
        if fault is None:
            self.forget(key)
            return []
        first, since = self._since.get(key, (fault, at))
        if (first.reason, first.action) != (fault.reason, fault.action):
            since = at
        self._since[key] = fault, since
        return [fault] if at - since >= LASTING - _JITTER else None

    def seen(self, key: str) -> tuple[Fault, ...]:
        """Return the fault of the last reading, if any, whether or not it has lasted."""
        return (self._since[key][0],) if key in self._since else ()

    def forget(self, key: str) -> None:
        self._since.pop(key, None)


class Point(NamedTuple, Generic[_Value]):
    at: float
    value: _Value


class RecentPoints(Generic[_Value]):
    """The latest readings: as few as still span `seconds`, and at least two."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.points: deque[Point[_Value]] = deque()

    def is_due(self, at: float) -> bool:
        return not self.points or at - self.points[-1].at >= _SHORTEST_STEP

    def add(self, at: float, value: _Value) -> None:
        self.points.append(Point(at, value))
        while len(self.points) > 2 and at - self.points[1].at >= self._seconds:
            self.points.popleft()

    @property
    def span(self) -> float:
        return self.points[-1].at - self.points[0].at if self.points else 0.0

    @property
    def is_full(self) -> bool:
        return self.span >= self._seconds - _JITTER


def is_busy(gpu: GpuState) -> bool:
    """Whether the GPU is known to work. Under MIG only its power tells."""
    if isinstance(percent := gpu.values.get(catalogue.UTILISATION), int):
        return percent >= _BUSY_PERCENT
    power, limit = gpu.values.get(catalogue.POWER), gpu.values.get(catalogue.POWER_LIMIT)
    return isinstance(power, int | float) and isinstance(limit, int | float) and power >= limit / 2
