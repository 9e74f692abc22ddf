"""Memory that has failed so often that NVIDIA's limits call for another GPU."""

import math

from gpuwarden.base.durations import WEEK
from gpuwarden.health.checks.memory_repair import FlagCheck
from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_RETIRED_CORRECTED, _RETIRED_UNCORRECTABLE = "DCGM_FI_DEV_RETIRED_SBE", "DCGM_FI_DEV_RETIRED_DBE"
# The limits are DCGM's.
_TOO_MANY_PAGES, _TOO_MANY_ROWS, _MAX_HARMLESS_PAGES = 63, 512, 15

_SRAM = Fault("sram_threshold", Action.REPLACE, "SRAM errors have passed NVIDIA's threshold")
_UNREPAIRABLE = Fault("memory_unrepairable", Action.REPLACE, "The memory is damaged beyond repair")
_PAGES = Fault("retired_pages", Action.REPLACE, "Too many memory pages were taken out of use")
_ROWS = Fault(
    "remapped_rows", Action.REPLACE, "Too many memory rows were replaced after uncorrectable errors"
)
_GROWING = Fault(
    "retired_pages_growing", Action.REPLACE, "Uncorrectable errors keep costing memory pages"
)
_COUNT, _ROSE_AT, _IS_FAST = (f"{_GROWING.reason}.{each}" for each in ("count", "rose_at", "fast"))


class LimitCheck(Check):
    """Reports one fault once the sum of some counts has reached a limit."""

    def __init__(self, fault: Fault, limit: int, *fields: str) -> None:
        self.fields, self.faults, self._limit = fields, (fault,), limit

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        counts = [each for each in map(gpu.values.get, self.fields) if isinstance(each, int)]
        if sum(counts) >= self._limit:
            return list(self.faults)
        return [] if len(counts) == len(self.fields) else None


class RetirementRateCheck(Check):
    """Reports a GPU that has lost many pages to uncorrectable errors, and two within a week."""

    fields = (_RETIRED_UNCORRECTABLE,)
    faults = (_GROWING,)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if stored is None or not isinstance(count := gpu.values.get(_RETIRED_UNCORRECTABLE), int):
            return None
        notes = stored.notes
        if (more := count - notes.get(_COUNT, count)) > 0:
            # The monotonic clock is the same for every agent of one boot.
            is_soon = more > 1 or now - notes.get(_ROSE_AT, -math.inf) < WEEK
            notes[_ROSE_AT] = now
            if is_soon and count > _MAX_HARMLESS_PAGES:
                notes[_IS_FAST] = 1
        notes[_COUNT] = count
        return [_GROWING] if _IS_FAST in notes else []

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:
        if not was_reset:  # a reset mends no memory
            stored.notes.pop(_IS_FAST, None)


CHECKS = (
    FlagCheck("DCGM_FI_DEV_THRESHOLD_SRM", _SRAM),
    FlagCheck("DCGM_FI_DEV_MEMORY_UNREPAIRABLE_FLAG", _UNREPAIRABLE),
    LimitCheck(_PAGES, _TOO_MANY_PAGES, _RETIRED_CORRECTED, _RETIRED_UNCORRECTABLE),
    RetirementRateCheck(),
    LimitCheck(_ROWS, _TOO_MANY_ROWS, "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS"),
)
