"""What the checks of the fabric and of the NVLinks must know about the node."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from gpuwarden.host import driver_load, fabric_manager, pci
from gpuwarden.host.driver_load import DriverLoad
from gpuwarden.host.fabric_manager import FabricManager
from gpuwarden.model import catalogue
from gpuwarden.model.checks import NodeState
from gpuwarden.model.devices import Status
from gpuwarden.model.health import GpuState

FABRIC_STATUS = "DCGM_FI_DEV_FABRIC_MANAGER_STATUS"
NO_FABRIC, NOT_STARTED, IN_PROGRESS, JOINED, FAILED = range(5)
VIRTUAL_MODE = "DCGM_FI_DEV_VIRTUAL_MODE"
_GUEST_MODES = (1, 2)
# The time that the links and the fabric get to come up.
AFTER_LOAD, AFTER_RESET = 300.0, 120.0
# Such as GH200, GB200 and GB10.
_SUPERCHIP = re.compile(r"\bG[BH][0-9]{2,3}\b")


def is_guest(gpu: GpuState) -> bool:
    return gpu.values.get(VIRTUAL_MODE) in _GUEST_MODES


def is_superchip(gpu: GpuState) -> bool:
    """Whether it shares a package with its CPU. Its switches, if any, are outside the node."""
    return _SUPERCHIP.search(gpu.gpu.model) is not None


class HostView(NamedTuple):
    """One look at the host. The defaults stand for a host that cannot be seen."""

    load: DriverLoad | None = None
    # The driver of each NVSwitch on the PCI bus.
    switch_drivers: frozenset[str] = frozenset()
    manager: FabricManager | None = None
    # Whether all processes were searched for it in vain.
    lacks_manager: bool = False


class Interconnect:
    """Tells when links may still be training, and what Fabric Manager does.

    The node's `FabricManagerCheck` keeps it up to date, and runs before the GPUs' checks.
    """

    def __init__(self) -> None:
        self.host = HostView()
        # When the driver was loaded at the latest. Until the host tells, when a GPU first answered.
        self.loaded_at = math.inf
        self._stamp: float | None = None
        self._dated_at = self._first_answer = math.inf
        # Whether a GPU registers with a Fabric Manager that may run on this node.
        self.has_fabric = False
        # Whether this node needs Fabric Manager, and is seen to lack it.
        self.misses_manager = False
        # By UUID, when it last was down, under MIG, under repair or reset.
        self.disturbed_at: dict[str, float] = {}
        self._energy: dict[str, float] = {}

    def read_host(self, root: Path) -> None:
        last, load = self.host, driver_load.read(root)
        # The driver takes its switches soon after its load, and the bus has hundreds of devices.
        is_settled = last.load and last.load.age >= AFTER_LOAD
        is_known = is_settled and load and last.load and load.stamp == last.load.stamp
        switches = last.switch_drivers if is_known else pci.switch_drivers(root)
        manager, is_absent = None, False
        if (switches or self.has_fabric) and fabric_manager.sees_all_processes(root):
            manager = fabric_manager.find(root, last.manager)
            # Asked again, since a lack of file descriptors makes every process look nameless.
            is_absent = not manager and fabric_manager.sees_all_processes(root)
        self.host = HostView(load, switches, manager, is_absent)

    def update(self, node: NodeState, now: float) -> None:
        if (load := self.host.load) and load.stamp != self._stamp:
            self._stamp, self._dated_at = load.stamp, now - load.age
        for gpu in node.gpus:
            uuid, energy = gpu.gpu.uuid, gpu.values.get(catalogue.ENERGY)
            was_reset = False
            if isinstance(energy, int | float):  # a reset starts this counter again
                was_reset, self._energy[uuid] = energy < self._energy.get(uuid, 0), energy
            is_off = gpu.status is not Status.UP or gpu.partitioned
            if is_off or was_reset or uuid in node.under_repair:
                self.disturbed_at[uuid] = now
            if gpu.status is Status.UP:
                self._first_answer = min(self._first_answer, now)
            if not self.has_fabric and gpu.values.get(FABRIC_STATUS):
                self.has_fabric = not is_superchip(gpu)
        # The driver's folders also get a new date when the kernel drops its caches, which many
        # epilogs ask for. A real load disturbs the GPUs.
        breaks = () if self._stamp is None else self.disturbed_at.values()
        self.loaded_at = min(self._dated_at, max([self._first_answer, *breaks]))

    def is_starting(self, now: float) -> bool:
        return now - self.loaded_at < AFTER_LOAD

    def is_recovering(self, gpu_uuid: str, now: float) -> bool:
        return now - self.disturbed_at.get(gpu_uuid, -math.inf) < AFTER_RESET

    @property
    def has_partitions(self) -> bool | None:
        """Whether a GPU stays out of the fabric until it is given to a tenant. None if unknown."""
        host = self.host
        if any(each.startswith("vfio") for each in host.switch_drivers):
            return True  # a virtual machine runs the switches
        if host.manager:
            return host.manager.has_partitions
        return False if host.lacks_manager else None
