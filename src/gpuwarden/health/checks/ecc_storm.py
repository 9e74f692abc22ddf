"""Corrected ECC errors that keep coming at a high rate."""

from collections import defaultdict
from itertools import pairwise

from gpuwarden.health.trends import LASTING, RecentPoints, is_busy
from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_FIELD = "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
_MAX_PER_SECOND = 100
# Fewer rises of the count are a burst, however large.
_MIN_RISES = 3
# Bad memory has no errors while nothing reads it, so only this much work ends the issue.
_CALM_WORK = 45.0
_FAULT = Fault(
    "ecc_storm",
    Action.INSPECT,
    "The memory has a storm of corrected errors",
    "have the GPU's memory tested",
)


class _Errors:
    """One GPU's recent counts."""

    def __init__(self) -> None:
        self.window = RecentPoints[int](LASTING)
        self.is_storm = False
        # The seconds of work since the errors last came fast.
        self.calm = 0.0

    def take(self, gpu: GpuState, count: int) -> None:
        window, points = self.window, self.window.points
        if points and count < points[-1].value:  # the GPU was reset
            points.clear()
        if not window.is_due(gpu.read_at):
            return
        if points:
            seconds = gpu.read_at - points[-1].at
            if count - points[-1].value > _MAX_PER_SECOND * seconds:
                self.calm = 0.0
            elif is_busy(gpu):  # one busy moment cannot vouch for a long gap
                self.calm += min(seconds, LASTING)
        window.add(gpu.read_at, count)
        is_fast = window.is_full and count - points[0].value > _MAX_PER_SECOND * window.span
        self.is_storm = is_fast and self._keeps_rising()

    def _keeps_rising(self) -> bool:
        rises = [later.value > earlier.value for earlier, later in pairwise(self.window.points)]
        return sum(rises) >= min(_MIN_RISES, len(rises))


class EccStormCheck(Check):
    """Reports a storm until the GPU has worked for a while without one."""

    fields = (_FIELD,)
    faults = (_FAULT,)

    def __init__(self) -> None:
        self._errors: dict[str, _Errors] = defaultdict(_Errors)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if not isinstance(count := gpu.values.get(_FIELD), int):
            return None
        errors = self._errors[gpu.gpu.uuid]
        errors.take(gpu, count)
        return [_FAULT] if errors.is_storm else [] if errors.calm >= _CALM_WORK else None

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:
        if gpu and was_reset:
            self._errors.pop(gpu.gpu.uuid, None)
