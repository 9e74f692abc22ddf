"""A GPU that is lost, hangs, or is refused by the driver."""

from gpuwarden.model.checks import Check
from gpuwarden.model.devices import Status
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_BY_STATUS = {
    Status.LOST: Fault("lost", Action.REBOOT, "The GPU is lost"),
    Status.HUNG: Fault("hung", Action.RESET, "The GPU does not answer", is_transient=True),
    Status.AWAITING_RESET: Fault(
        "reset_required", Action.RESET, "The driver will not use the GPU until it is reset"
    ),
}


class ReachabilityCheck(Check):
    """Turns the status of a GPU that is down by its own fault into an issue."""

    faults = tuple(_BY_STATUS.values())

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if gpu.status in _BY_STATUS:
            return [_BY_STATUS[gpu.status]]
        return [] if gpu.status in (Status.UP, Status.PASSED_ON) else None
