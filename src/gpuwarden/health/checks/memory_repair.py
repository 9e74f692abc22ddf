"""Bad memory that waits to be taken out of use, or could not be."""

from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState


class FlagCheck(Check):
    """Reports one fault for as long as one field is not 0."""

    def __init__(self, field: str, fault: Fault) -> None:
        self.fields, self.faults = (field,), (fault,)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if (flag := gpu.values.get(self.fields[0])) is None:
            return None
        return list(self.faults) if flag else []


CHECKS = (
    FlagCheck(
        "DCGM_FI_DEV_ROW_REMAP_PENDING",
        Fault("row_remap_pending", Action.RESET, "A memory row waits for a reset to be replaced"),
    ),
    FlagCheck(
        "DCGM_FI_DEV_ROW_REMAP_FAILURE",
        Fault("row_remap_failed", Action.REPLACE, "A memory row could not be replaced"),
    ),
    FlagCheck(
        "DCGM_FI_DEV_RETIRED_PENDING",
        Fault(
            "page_retirement_pending",
            Action.RESET,
            "A memory page waits for a reset to be taken out of use",
        ),
    ),
)
