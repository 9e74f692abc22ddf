"""A PCIe link that uses fewer lanes than it could."""

from pathlib import Path

from msgspec.structs import replace

from gpuwarden.health.interconnect import VIRTUAL_MODE, is_guest, is_superchip
from gpuwarden.health.trends import Streaks, is_busy
from gpuwarden.host import pci
from gpuwarden.model.checks import Check, NodeState
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState

_WIDTH, _MAX_WIDTH = "DCGM_FI_DEV_PCIE_LINK_WIDTH", "DCGM_FI_DEV_PCIE_MAX_LINK_WIDTH"
_GENERATION, _MAX_GENERATION = "DCGM_FI_DEV_PCIE_LINK_GEN", "DCGM_FI_DEV_PCIE_MAX_LINK_GEN"
_FAULT = Fault(
    "pcie_narrow",
    Action.INSPECT,
    "The PCIe link uses fewer lanes than it could",
    "have the GPU reseated, and its slot and riser inspected",
)
_WIDEST = f"{_FAULT.reason}.widest"


class PcieWidthCheck(Check):
    """Compares the link's width with the most that both the GPU and its slot have."""

    fields = (_WIDTH, _MAX_WIDTH, _GENERATION, _MAX_GENERATION, VIRTUAL_MODE)
    faults = (_FAULT,)

    def __init__(self) -> None:
        self._streaks = Streaks()
        self._gpus: list[GpuState] = []
        # By bus id, for the GPUs that look narrow. NVML's maximum may be that of the GPU alone.
        self._slot_widths: dict[str, int | None] = {}

    def read_host(self, root: Path) -> None:
        narrow = (e for e in self._gpus if e.values.get(_WIDTH) != e.values.get(_MAX_WIDTH))
        buses = (each.gpu.pci_bus_id for each in narrow)
        self._slot_widths = self._slot_widths | {e: pci.slot_width(root, e) for e in buses}

    def compare(self, node: NodeState, now: float) -> None:
        self._gpus = list(node.gpus)

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        width, most = gpu.values.get(_WIDTH), gpu.values.get(_MAX_WIDTH)
        if stored is None or not (isinstance(width, int) and isinstance(most, int) and width):
            return None
        if is_guest(gpu):
            most = min(most, self._widest_seen(gpu, stored))
        else:
            most = min(most, self._slot_widths.get(gpu.gpu.pci_bus_id) or most)
        if width >= most or is_superchip(gpu):  # whose data takes the link between the chips
            return self._streaks.judge(gpu.gpu.uuid, None, gpu.read_at)
        # A link that saves power may give up lanes too.
        if gpu.values.get(_GENERATION) != gpu.values.get(_MAX_GENERATION) and not is_busy(gpu):
            self._streaks.forget(gpu.gpu.uuid)
            return None
        fault = replace(_FAULT, meaning=f"The PCIe link uses only {width} of its {most} lanes")
        return self._streaks.judge(gpu.gpu.uuid, fault, gpu.read_at)

    def _widest_seen(self, gpu: GpuState, stored: GpuHealth) -> int:
        """Return the widest link of this model in this boot, since a guest cannot see its slot."""
        widths = (e.values.get(_WIDTH) for e in self._gpus if e.gpu.model == gpu.gpu.model)
        known = [each for each in widths if isinstance(each, int)]
        stored.notes[_WIDEST] = max([stored.notes.get(_WIDEST, 0), *known])
        return int(stored.notes[_WIDEST])
