"""A GPU that has not joined its NVLink fabric, or whose part of the fabric is unhealthy."""

from msgspec.structs import replace

from gpuwarden.health import interconnect as fabric
from gpuwarden.health.interconnect import FABRIC_STATUS, Interconnect, is_superchip
from gpuwarden.health.trends import Streaks
from gpuwarden.model.checks import Check
from gpuwarden.model.health import Action, Fault, Figures, GpuHealth, GpuState

_MASK, _SUMMARY = "DCGM_FI_DEV_FABRIC_HEALTH_MASK", "DCGM_FI_DEV_FABRIC_HEALTH_SUMMARY"
_SUMMARY_UNHEALTHY, _SUMMARY_LIMITED = 2, 3
# Where each trouble has its two bits in the mask, which are 1 while it is present.
_LOW_BANDWIDTH, _ROUTE_RECOVERY, _BAD_ROUTE, _TIMEOUT_RECOVERY = 0, 2, 4, 6

_REMEDY = "restart Fabric Manager, and if that does not help, drain the node and reboot it"
_NOT_STARTED = Fault(
    "fabric_not_started", Action.REBOOT, "The GPU has not begun to join the NVLink fabric", _REMEDY
)
_STUCK = Fault(
    "fabric_stuck", Action.REBOOT, "The GPU is still waiting to join the NVLink fabric", _REMEDY
)
_MAYBE_STUCK = replace(
    _STUCK, action=Action.INSPECT, remedy="restart Fabric Manager, unless it has FABRIC_MODE=1"
)
_FAILED = Fault("fabric_failed", Action.REBOOT, "The GPU failed to join the NVLink fabric", _REMEDY)
_UNHEALTHY = Fault("fabric_unhealthy", Action.REBOOT, "The NVLink fabric is unhealthy", _REMEDY)
_DEGRADED = Fault(
    "fabric_degraded",
    Action.INSPECT,
    "The NVLink fabric works below its capacity",
    "have the NVSwitches and their links inspected",
)


class FabricCheck(Check):
    """Judges the fabric state once the fabric has had time to come up."""

    fields = (FABRIC_STATUS, _MASK, _SUMMARY)
    faults = (_NOT_STARTED, _STUCK, _FAILED, _UNHEALTHY, _DEGRADED)

    def __init__(self, interconnect: Interconnect) -> None:
        self._interconnect = interconnect
        self._streaks = Streaks()

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        uuid, interconnect = gpu.gpu.uuid, self._interconnect
        is_early = interconnect.is_starting(now) or interconnect.is_recovering(uuid, now)
        if is_early:
            self._streaks.forget(uuid)
        if gpu.partitioned:  # slices do not use the fabric
            return self._streaks.judge(uuid, None, gpu.read_at)
        # DCGM has further codes, which say that it cannot tell.
        if gpu.values.get(FABRIC_STATUS) not in range(fabric.FAILED + 1):
            return None
        fault = self._fault_of(gpu)
        return None if fault and is_early else self._streaks.judge(uuid, fault, gpu.read_at)

    def add_figures(self, gpu: GpuState, figures: Figures) -> Figures:
        return replace(figures, suspected=figures.suspected + self._streaks.seen(gpu.gpu.uuid))

    def _fault_of(self, gpu: GpuState) -> Fault | None:
        match gpu.values[FABRIC_STATUS]:
            case fabric.NOT_STARTED:
                return _NOT_STARTED
            case fabric.IN_PROGRESS:
                has_partitions = False if is_superchip(gpu) else self._interconnect.has_partitions
                return {True: None, False: _STUCK, None: _MAYBE_STUCK}[has_partitions]
            case fabric.FAILED:
                return _FAILED
            case fabric.JOINED:
                return _health_fault(gpu.values.get(_MASK), gpu.values.get(_SUMMARY))
        return None


def _health_fault(mask: object, summary: object) -> Fault | None:
    """Judge a joined fabric by the driver's summary, or before R580 by the mask alone."""
    bits = mask if isinstance(mask, int) else 0
    # In these four bits, 1 is a correct configuration and each higher number a wrong one.
    is_broken = bits >> _BAD_ROUTE & 3 == 1 or bits >> 8 & 0xF > 1
    if summary == _SUMMARY_UNHEALTHY or (is_broken and not summary):
        return _UNHEALTHY
    is_slow = any(
        bits >> at & 3 == 1 for at in (_LOW_BANDWIDTH, _ROUTE_RECOVERY, _TIMEOUT_RECOVERY)
    )
    return _DEGRADED if is_broken or is_slow or summary == _SUMMARY_LIMITED else None
