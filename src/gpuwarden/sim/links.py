"""Where a GPU's NVLinks lead, which of them are up, and its place in the fabric."""

from typing import NamedTuple

from gpuwarden.sim.state import Gpu, State

SWITCH_ADDRESSES = tuple(f"0000:{bus:02x}:00.0" for bus in range(5, 9))
SWITCH_DEVICE = 0x22A3
_COMPLETED = 3


class Fabric(NamedTuple):
    """The members of NVML's struct."""

    state: int = _COMPLETED
    status: int = 0
    # Two bits for each of four troubles: 1 if it is present, 2 if not.
    mask: int = 0xAA
    summary: int = 1

    @property
    def is_complete(self) -> bool:
        return self.state == _COMPLETED


_FABRIC_FAULTS = {
    "fabric=not-started": Fabric(state=1, mask=0, summary=0),
    "fabric=in-progress": Fabric(state=2, mask=0, summary=0),
    "fabric=failed": Fabric(status=999, mask=0, summary=0),
    "fabric=unhealthy": Fabric(mask=0x9A, summary=2),
    "fabric=degraded": Fabric(mask=0xA9, summary=3),
}


def is_wired(gpu: Gpu) -> bool:
    return gpu.model.nvlinks > 0 and "no-bridge" not in gpu.conditions


def has_switch(state: State, gpu: Gpu) -> bool:
    """Whether its links lead to NVSwitches. From Hopper on they do, unless it is bridged."""
    is_hgx = state.nvswitch or gpu.model.capability >= (9, 0)
    return is_wired(gpu) and is_hgx and not state.bridged


def has_switches(state: State) -> bool:
    return any(has_switch(state, gpu) for gpu in state.gpus)


def peer(state: State, gpu: Gpu) -> Gpu | None:
    """Return the GPU at the other end of its bridge. Bridges join 0 and 1, 2 and 3, and so on."""
    if not state.bridged or gpu.index ^ 1 >= len(state.gpus):
        return None
    other = state.gpus[gpu.index ^ 1]
    return other if other.kind == gpu.kind and is_wired(gpu) and is_wired(other) else None


def active(state: State, gpu: Gpu) -> int:
    """Count the links that are up, which are those with the lowest numbers."""
    if other := peer(state, gpu):
        return min(_working(gpu), _working(other))
    return _working(gpu) if has_switch(state, gpu) and not state.fabric_partitions else 0


def errors(gpu: Gpu, link: int, counter: int) -> int:
    """Count one kind of a link's errors. The last link has had a few, of each kind one more."""
    return counter + 1 if link == gpu.model.nvlinks - 1 else 0


def recoveries(gpu: Gpu, link: int) -> tuple[int, int]:
    """Count a link's successful and failed recoveries. One that a fault took down has failed."""
    is_broken = link >= gpu.model.nvlinks - gpu.amount("nvlink-down")
    return (4 if "nvlink-errors" in gpu.conditions and link == 0 else 0), int(is_broken)


def _working(gpu: Gpu) -> int:
    # A GPU that is merely hidden from this container still runs.
    is_gone = gpu.is_unreachable or (gpu.lost and not gpu.hidden)
    if gpu.mig or is_gone or "resetting" in gpu.conditions:
        return 0
    return max(0, gpu.model.nvlinks - gpu.amount("nvlink-down"))


def fabric(state: State, gpu: Gpu) -> Fabric | None:
    """Return None for a GPU that does not register with a fabric."""
    if not has_switch(state, gpu) or gpu.model.capability < (9, 0):
        return None
    usual = _FABRIC_FAULTS["fabric=in-progress"] if state.fabric_partitions else Fabric()
    return next((each for name, each in _FABRIC_FAULTS.items() if name in gpu.conditions), usual)
