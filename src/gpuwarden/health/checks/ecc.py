"""Uncorrectable ECC errors."""

from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_FIELD = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"
_FAULT = Fault("uncorrectable_ecc", Action.RESET, "Uncorrectable ECC errors since the last reset")


class UncorrectableEccCheck(Check):
    """Reports errors beyond the count that an operator has accepted with `health clear`."""

    fields = (_FIELD,)
    faults = (_FAULT,)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if stored is None or not isinstance(errors := gpu.values.get(_FIELD), int):
            return None
        if errors < stored.accepted_ecc_errors:  # someone else has reset the GPU
            stored.accepted_ecc_errors = 0
        return [_FAULT] if errors > stored.accepted_ecc_errors else []

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:
        if was_reset:  # a reset sets the count to 0, so any error is new
            stored.accepted_ecc_errors = 0
        elif gpu and isinstance(errors := gpu.values.get(_FIELD), int):
            stored.accepted_ecc_errors = errors
