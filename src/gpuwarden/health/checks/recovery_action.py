"""The remedy that the driver itself asks for."""

from msgspec.structs import replace

from gpuwarden.model.health import Action, Check, Fault, GpuHealth, GpuState

_FIELD = "DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION"
_FAULT = Fault("recovery_action", Action.NONE, "The driver asks for a recovery action")
# By nvmlDeviceGpuRecoveryAction_t. 5 concerns the IMEX domain, and codes above 7 are unknown.
_ACTIONS = dict.fromkeys((1, 3, 4, 6), Action.RESET) | dict.fromkeys((2, 7), Action.REBOOT)


class RecoveryActionCheck(Check):
    """Reports the driver's recovery action, with the nearest action of gpuwarden."""

    fields = (_FIELD,)
    faults = (_FAULT,)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if not isinstance(code := gpu.values.get(_FIELD), int):
            return None
        return [replace(_FAULT, action=_ACTIONS.get(code, Action.NONE))] if code else []
