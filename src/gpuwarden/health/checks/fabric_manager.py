"""A node with NVSwitches whose Fabric Manager does not run."""

from pathlib import Path

from gpuwarden.health.interconnect import (
    FABRIC_STATUS,
    VIRTUAL_MODE,
    Interconnect,
    is_guest,
    is_superchip,
)
from gpuwarden.health.trends import Streaks
from gpuwarden.host.pci import SWITCH_DRIVER
from gpuwarden.model import catalogue
from gpuwarden.model.checks import NodeCheck, NodeState
from gpuwarden.model.devices import Status
from gpuwarden.model.health import Action, Fault, GpuState, NodeHealth

_FAULT = Fault(
    "fabric_manager_down",
    Action.REBOOT,
    "Fabric Manager is not running, so new jobs cannot use the GPUs",
    "restart the service nvidia-fabricmanager, and if that fails, drain the node and reboot it",
    stops_auto_reset=True,
)
_HAS_RUN = f"{_FAULT.reason}.has_run"


class FabricManagerCheck(NodeCheck):
    """Looks for the process, since its death can leave the GPUs' fabric state as it was."""

    fields = (FABRIC_STATUS, VIRTUAL_MODE, catalogue.NVLINKS)
    faults = (_FAULT,)

    def __init__(self, interconnect: Interconnect) -> None:
        self._interconnect = interconnect
        self._streaks = Streaks()

    def read_host(self, root: Path) -> None:
        self._interconnect.read_host(root)

    def run(self, node: NodeState, stored: NodeHealth | None, now: float) -> list[Fault] | None:
        interconnect, host = self._interconnect, self._interconnect.host
        interconnect.update(node, now)
        if stored is None:
            return None
        gpus = [each for each in node.gpus if each.status is Status.UP]
        has_switches = SWITCH_DRIVER in host.switch_drivers or _HAS_RUN in stored.notes
        is_missed = host.lacks_manager and has_switches and any(map(_needs_manager, gpus))
        interconnect.misses_manager = is_missed
        if host.manager:
            # From B200 on the switches are not on the PCI bus, so only this shows the need.
            if interconnect.has_fabric:
                stored.notes[_HAS_RUN] = 1
            return self._streaks.judge("", None, now)
        is_excused = node.under_repair or node.is_released or interconnect.is_starting(now)
        if is_excused or not (host.lacks_manager and gpus):
            self._streaks.forget("")
            return None
        return self._streaks.judge("", _FAULT if is_missed else None, now)


def _needs_manager(gpu: GpuState) -> bool:
    has_links = catalogue.NVLINKS in gpu.values or bool(gpu.values.get(FABRIC_STATUS))
    return has_links and gpu.partitioned is False and not (is_guest(gpu) or is_superchip(gpu))
