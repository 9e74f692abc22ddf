"""NVLinks on which too many bits stay wrong after correction."""

from gpuwarden.health.trends import Streaks
from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_FIELD = "DCGM_FI_DEV_NVLINK_COUNT_EFFECTIVE_BER_FLOAT"
# DCGM allows 1e-12. NVML's next step is 1.1e-12, so rounding cannot cross this.
_HIGHEST_RATIO = 1.05e-12
_FAULT = Fault(
    "nvlink_errors",
    Action.INSPECT,
    "The bit error ratio of the GPU's NVLinks is too high",
    "have the GPU's seating and its NVLink connectors inspected",
)


class NvLinkErrorsCheck(Check):
    """Judges the effective bit error ratio, which NVLink 5 and later have."""

    fields = (_FIELD,)
    faults = (_FAULT,)

    def __init__(self) -> None:
        self._streaks = Streaks()

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if not isinstance(ratio := gpu.values.get(_FIELD), int | float):
            return None
        fault = _FAULT if ratio > _HIGHEST_RATIO else None
        return self._streaks.judge(gpu.gpu.uuid, fault, gpu.read_at)
