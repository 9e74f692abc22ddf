"""The remedy that the driver itself asks for."""

from msgspec.structs import replace

from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState
from gpuwarden.model.xids import action_for_recovery

_FIELD = "DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION"
_FAULT = Fault("recovery_action", Action.NONE, "The driver asks for a recovery action")


class RecoveryActionCheck(Check):
    """Reports the driver's recovery action, with the nearest action of gpuwarden."""

    fields = (_FIELD,)
    faults = (_FAULT,)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if not isinstance(code := gpu.values.get(_FIELD), int):
            return None
        return [replace(_FAULT, action=action_for_recovery(code))] if code else []
