"""Finds the GPUs that the kernel knows of and NVML does not."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.host import pci, procfs
from gpuwarden.host.procfs import DriverGpu
from gpuwarden.model.checks import NodeState
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action, Fault, NodeHealth, UnlistedGpu
from gpuwarden.model.snapshot import NO_INDEX

MISSING = Fault(
    "missing",
    Action.REBOOT,
    "The kernel knows of a GPU that NVML does not list",
    "drain the node and reboot it, and have the GPU replaced if it is still missing then",
)
# A GPU is without a driver for a moment while it is passed to a virtual machine or back.
GRACE = 30.0
# Between the looks of new NVML sessions for a missing GPU. Each makes the driver try to start it.
_FIRST_SEARCH_PAUSE, _LONGEST_SEARCH_PAUSE = 15.0, 900.0
_OFF_BUS_XID = 79


def bus_of(pci_bus_id: str) -> str:
    """Leave out the function, as the kernel log does."""
    return pci_bus_id.upper().rpartition(".")[0]


class HostGpus(NamedTuple):
    """One reading of the host's lists. Each is keyed by `bus_of`."""

    # What NVML knew then. These are left out of the lists.
    known: frozenset[str]
    on_bus: Mapping[str, pci.PciGpu]
    in_driver: Mapping[str, DriverGpu]
    # Whether the lists have any GPU at all, as they do wherever the agent sees the host.
    sees_gpus: bool
    # Whether the driver's list has only the GPUs that the agent's container was given.
    is_masked: bool


class MissingGpus:
    """Compares NVML's GPUs with the PCI bus, the driver's list and the kernel log."""

    def __init__(
        self, is_hidden: Callable[[int | None], bool], *, wants_all: bool, is_local: bool
    ) -> None:
        """`is_hidden` tells by its minor whether the agent's container was not given a GPU."""
        self._is_hidden = is_hidden
        # NVIDIA's runtime gives a container that asks for all GPUs only those that work.
        self._wants_all = wants_all
        # DCGM's GPUs may be another node's.
        self._is_local = is_local
        # Called to have the host read again, and to have a new NVML session list the GPUs.
        self.read_again: Callable[[], None] = lambda: None
        self.search: Callable[[], None] = lambda: None
        self._set_aside: int | None = None
        # The buses of NVML's GPUs now, and when the host was last compared with them.
        self._known: frozenset[str] | None = None
        self._compared: frozenset[str] | None = None
        self._host: HostGpus | None = None
        # By bus, when each GPU that NVML lacks may be called missing.
        self._due: dict[str, float] = {}
        self._search_due = math.inf
        self._search_pause = Backoff(_FIRST_SEARCH_PAUSE, _LONGEST_SEARCH_PAUSE)

    def read_host(self, root: Path) -> None:
        """Read the host's lists, once NVML's is known. It blocks, and raises OSError."""
        if (known := self._known) is None:
            return
        earlier = self._host.in_driver if self._host else {}
        on_bus, bus_ids, in_driver = pci.gpus(root), procfs.driver_bus_ids(root), {}
        for bus_id in bus_ids:
            if (bus := bus_of(bus_id)) not in known:
                # Reading takes the driver's locks, and an entry with a UUID does not change.
                kept = earlier.get(bus)
                in_driver[bus] = kept if kept and kept.gpu.uuid else procfs.driver_gpu(root, bus_id)
        # A virtual function can share its bus with the GPU that it belongs to.
        by_function = sorted(on_bus, key=lambda each: not each.is_virtual_function)
        others = {bus_of(e.bus_id): e for e in by_function if bus_of(e.bus_id) not in known}
        is_masked = procfs.is_driver_masked(root)
        self._host = HostGpus(known, others, in_driver, bool(on_bus or bus_ids), is_masked)

    @property
    def is_behind(self) -> bool:
        """Whether NVML's list is known, and the host's have yet to be compared with it."""
        return self._known is not None and self._known != self._compared

    def set_aside(self, node: NodeState) -> int | None:
        """Count the GPUs that are passed through or hidden, or return None if that is unknown."""
        if not self._is_local:
            return 0
        if self._set_aside is None or self._compared != _buses(node):
            return None
        return self._set_aside + (0 if self._wants_all else node.hidden_count)

    def update(self, node: NodeState, stored: NodeHealth, now: float, wall: float) -> None:
        """Mark the missing GPUs in `stored`. While that cannot be told, they stay as they are."""
        if not self._is_local or (known := _buses(node)) is None:
            return
        if known != self._known:
            self._known = known
            self.read_again()
        if (host := self._host) is None or host.known != known:
            return
        due, aside = {}, 0
        for bus in sorted({*host.on_bus, *host.in_driver, *stored.unlisted} - known):
            logged = stored.unlisted.get(bus) or UnlistedGpu()
            if self._is_set_aside(bus, host, logged):
                aside += self._is_present(bus, host)
            elif bus in host.on_bus or bus in host.in_driver or _has_trace(logged, host):
                # What is amiss when the agent starts, or what the kernel has reported, is certain.
                is_certain = self._set_aside is None or _has_failed(logged)
                due[bus] = now if is_certain else self._due.get(bus, now + GRACE)
        self._search_if_due(due, now)
        self._due, self._set_aside, self._compared = due, aside, known
        for bus in {*stored.unlisted, *due} - known:
            self._mark(stored, bus, wall if due.get(bus, math.inf) <= now else None)
        stored.missing_before = [bus for bus in stored.missing_before if bus not in known]

    def gpu(self, bus: str, logged: UnlistedGpu) -> Gpu:
        """Identify a missing GPU as far as the kernel can."""
        host, unnamed = self._host, Gpu(NO_INDEX, pci_bus_id=f"{bus}.0")
        gpu = host.in_driver[bus].gpu if host and bus in host.in_driver else unnamed
        return replace(gpu, index=NO_INDEX, uuid=gpu.uuid or logged.uuid)

    def _is_set_aside(self, bus: str, host: HostGpus, logged: UnlistedGpu) -> bool:
        """Whether NVML lacks the GPU because someone wants it so."""
        device, entry = host.on_bus.get(bus), host.in_driver.get(bus)
        if device and (device.is_virtual_function or device.has_other_driver):
            return True
        if entry and entry.is_excluded:
            return True
        # A GPU that has a UUID has started, if only after an attempt that failed.
        has_started = bool(entry and entry.gpu.uuid)
        if _has_left_bus(logged) or (logged.has_failed_to_start and not has_started):
            return False
        if entry:
            return self._is_hidden(entry.gpu.minor)
        return bool(device and device.driver and (host.is_masked or self._is_hidden(None)))

    def _is_present(self, bus: str, host: HostGpus) -> bool:
        """Whether a GPU that is set aside counts. One that failed at boot can look hidden."""
        device, entry = host.on_bus.get(bus), host.in_driver.get(bus)
        if device and device.is_virtual_function:
            return False
        if (device and device.has_other_driver) or (entry and entry.is_excluded):
            return True
        return not self._wants_all and (entry is None or bool(entry.gpu.uuid))

    def _search_if_due(self, due: Mapping[str, float], now: float) -> None:
        """Have a new NVML session look, since each lists only the GPUs that it began with."""
        if due.keys() - self._due.keys():
            self._search_pause.reset()
            # The agent's first session has only just looked.
            self._search_due = now + self._search_pause.next() if self._set_aside is None else now
        if due and now >= self._search_due:
            self._search_due = now + self._search_pause.next()
            self.search()

    @staticmethod
    def _mark(stored: NodeHealth, bus: str, since: float | None) -> None:
        entry = stored.unlisted.setdefault(bus, UnlistedGpu())
        if since is None or entry.missing_since is None:
            entry.missing_since = since
        if entry == UnlistedGpu():
            del stored.unlisted[bus]


def fault_of(bus: str, stored: NodeHealth) -> Fault:
    """Describe why a GPU counts as missing."""
    fault, logged = MISSING, stored.unlisted[bus]
    if _has_left_bus(logged):
        fault = replace(fault, meaning="The GPU fell off the PCIe bus, and NVML does not list it")
    elif logged.has_failed_to_start:
        fault = replace(fault, meaning="The driver failed to start the GPU")
    if bus in stored.missing_before:
        meaning = f"{fault.meaning}, as before the reboot"
        return replace(fault, action=Action.REPLACE, meaning=meaning, remedy="")
    return fault


def _buses(node: NodeState) -> frozenset[str] | None:
    """Return the buses of NVML's GPUs. One that has never answered may be on any."""
    if node.listed_count is None or not all(gpu.pci_bus_id for gpu in node.known):
        return None
    return frozenset(bus_of(gpu.pci_bus_id) for gpu in node.known)


def _has_left_bus(logged: UnlistedGpu) -> bool:
    return logged.has_left_bus or any(each.xid == _OFF_BUS_XID for each in logged.health.issues)


def _has_failed(logged: UnlistedGpu) -> bool:
    return logged.has_failed_to_start or _has_left_bus(logged)


def _has_trace(logged: UnlistedGpu, host: HostGpus) -> bool:
    """Whether the kernel log tells of a GPU that is in none of the host's lists."""
    # Without those lists, an XID may be that of a GPU which is merely hidden.
    return _has_failed(logged) or (host.sees_gpus and bool(logged.health.counts))
