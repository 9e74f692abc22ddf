"""Lists the NVIDIA GPUs and switches on the PCI bus, whichever driver has them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

NVIDIA_DRIVER, SWITCH_DRIVER = "nvidia", "nvidia-nvswitch"
_DEVICES = "sys/bus/pci/devices"
_VENDOR = "0x10de"
# VGA and 3D controllers. An NVSwitch is a bridge.
_GPU_CLASSES = ("0x0300", "0x0302")
_SWITCH_CLASSES = ("0x0680",)
_ADDRESS = re.compile(r"([0-9a-f]{4,8})(:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class PciGpu(NamedTuple):
    # As NVML spells it.
    bus_id: str
    # The driver that has it, or that it is reserved for. Empty if there is none.
    driver: str
    is_virtual_function: bool

    @property
    def has_other_driver(self) -> bool:
        """Whether it is not NVML's to see, as when vfio-pci passes it to a virtual machine."""
        return self.driver not in ("", NVIDIA_DRIVER)


def nvml_bus_id(address: str) -> str | None:
    """Spell the kernel's PCI address as NVML does. Returns None for any other text."""
    found = _ADDRESS.fullmatch(address)
    return f"{found[1]:0>8}{found[2]}".upper() if found else None


def folder_of(host_root: Path, bus_id: str) -> Path:
    """Return a device's folder in sysfs, given NVML's bus id."""
    domain, _, rest = bus_id.lower().partition(":")
    return host_root / _DEVICES / f"{domain.lstrip('0'):0>4}:{rest}"


def gpus(host_root: Path) -> list[PciGpu]:
    """List the GPUs, from files that wake none of them. Raises OSError, but not without sysfs."""
    return [_gpu_at(host_root, bus_id) for bus_id in _nvidia_devices(host_root, _GPU_CLASSES)]


def switch_drivers(host_root: Path) -> frozenset[str]:
    """Name the drivers that have an NVSwitch. Raises OSError, but not without sysfs."""
    switches = _nvidia_devices(host_root, _SWITCH_CLASSES)
    return frozenset(bound_driver(host_root, bus_id) for bus_id in switches) - {""}


def bound_driver(host_root: Path, bus_id: str) -> str:
    """Name the driver that has a device, if any. It takes no lock of the device. Raises OSError."""
    try:
        return (folder_of(host_root, bus_id) / "driver").readlink().name
    except FileNotFoundError:
        return ""


def slot_width(host_root: Path, bus_id: str) -> int | None:
    """Read the lanes of the port that a device is plugged into, if the kernel tells."""
    try:
        return int((folder_of(host_root, bus_id).resolve().parent / "max_link_width").read_text())
    except (OSError, ValueError):
        return None


def numa_node(host_root: Path, bus_id: str) -> int | None:
    """Read the NUMA node of a device. Returns None without NUMA."""
    try:
        node = int((folder_of(host_root, bus_id) / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def _nvidia_devices(host_root: Path, classes: tuple[str, ...]) -> Iterator[str]:
    """Yield the bus ids of NVIDIA's devices of these classes, in the order of the bus."""
    try:
        folders = sorted((host_root / _DEVICES).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return
    for folder in folders:
        bus_id, is_nvidias = nvml_bus_id(folder.name), _word(folder / "vendor") == _VENDOR
        if bus_id and is_nvidias and _word(folder / "class").startswith(classes):
            yield bus_id


def _gpu_at(host_root: Path, bus_id: str) -> PciGpu:
    folder, driver = folder_of(host_root, bus_id), bound_driver(host_root, bus_id)
    driver = driver or _word(folder / "driver_override").replace("(null)", "")
    return PciGpu(bus_id, driver, os.path.lexists(folder / "physfn"))


def _word(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):  # the device may just have been removed
        return ""
