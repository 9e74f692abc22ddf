"""A PCIe link that has to send too many packets again."""

import math
from collections import defaultdict
from typing import NamedTuple

from gpuwarden.health.trends import RecentPoints
from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_REPLAYS = "DCGM_FI_DEV_PCIE_REPLAY_COUNTER"
_GENERATION, _WIDTH = "DCGM_FI_DEV_PCIE_LINK_GEN", "DCGM_FI_DEV_PCIE_LINK_WIDTH"
# Gigabits a second on one lane, by generation.
_SPEEDS = (2.5, 5, 8, 16, 32, 64)
_MINUTE = 60.0
_FAULT = Fault(
    "pcie_replays",
    Action.INSPECT,
    "The PCIe link has to send too many packets again",
    "have the GPU reseated, and its slot and riser inspected",
)


class _Reading(NamedTuple):
    replays: int
    # For a minute, at the link's speed then.
    allowed: int


class PcieReplaysCheck(Check):
    """Allows one replay for each 10^12 bits that the link can carry, as DCGM does."""

    fields = (_REPLAYS, _GENERATION, _WIDTH)
    faults = (_FAULT,)

    def __init__(self) -> None:
        self._windows: dict[str, RecentPoints[_Reading]] = defaultdict(
            lambda: RecentPoints(_MINUTE)
        )

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if (reading := _reading_of(gpu)) is None:
            return None
        window = self._windows[gpu.gpu.uuid]
        points = window.points
        if points and reading.replays < points[-1].value.replays:  # the GPU was reset
            points.clear()
        if window.is_due(gpu.read_at):
            window.add(gpu.read_at, reading)
        replays = points[-1].value.replays - points[0].value.replays
        per_minute = replays * _MINUTE / max(_MINUTE, window.span)
        # A link that has gone idle and slow answers for its replays at the speed it had.
        if per_minute and per_minute > max(each.value.allowed for each in points):
            return [_FAULT]
        return [] if window.is_full else None

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:
        if gpu and was_reset:
            self._windows.pop(gpu.gpu.uuid, None)


def _reading_of(gpu: GpuState) -> _Reading | None:
    replays, generation, lanes = map(gpu.values.get, (_REPLAYS, _GENERATION, _WIDTH))
    if not (isinstance(replays, int) and isinstance(generation, int) and isinstance(lanes, int)):
        return None
    if not (generation and lanes):
        return None
    speed = _SPEEDS[min(generation, len(_SPEEDS)) - 1]
    return _Reading(replays, math.ceil(speed * lanes * _MINUTE / 1000))
