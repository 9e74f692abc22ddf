"""Lists the NVIDIA GPUs and switches on the PCI bus, whichever driver has them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

NVIDIA_DRIVER, SWITCH_DRIVER = "nvidia", "nvidia-nvswitch"
_VENDOR = "0x10de"
# VGA and 3D controllers. An NVSwitch is a bridge.
_GPU_CLASSES = ("0x0300", "0x0302")
_SWITCH_CLASS = "0x0680"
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
    return host_root / f"sys/bus/pci/devices/{domain.lstrip('0'):0>4}:{rest}"


def gpus(host_root: Path) -> list[PciGpu]:
    """List the GPUs, from files that wake none of them. Raises OSError, but not without sysfs."""
    try:
        addresses = sorted(os.listdir(host_root / "sys/bus/pci/devices"))  # noqa: PTH208 (quicker)
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = (gpu_at(host_root, bus_id) for bus_id in map(nvml_bus_id, addresses) if bus_id)
    return [each for each in found if each]


def gpu_at(host_root: Path, bus_id: str) -> PciGpu | None:
    """Describe the device at that bus id, if there is one and it is a GPU. Raises OSError."""
    folder = folder_of(host_root, bus_id)
    if _word(folder / "vendor") != _VENDOR or not _word(folder / "class").startswith(_GPU_CLASSES):
        return None
    driver = bound_driver(host_root, bus_id)
    driver = driver or _word(folder / "driver_override").replace("(null)", "")
    return PciGpu(bus_id, driver, os.path.lexists(folder / "physfn"))


def bound_driver(host_root: Path, bus_id: str) -> str:
    """Name the driver that has a device, if any. It takes no lock of the device. Raises OSError."""
    try:
        return (folder_of(host_root, bus_id) / "driver").readlink().name
    except FileNotFoundError:
        return ""


def switch_drivers(host_root: Path) -> frozenset[str]:
    """Name the drivers that have an NVSwitch. Raises OSError."""
    folders = (host_root / "sys/bus/pci/devices").glob("*")
    ours = (each for each in folders if _word(each / "vendor") == _VENDOR)
    links = (each / "driver" for each in ours if _word(each / "class").startswith(_SWITCH_CLASS))
    return frozenset(each.readlink().name for each in links if each.is_symlink())


def slot_width(host_root: Path, bus_id: str) -> int | None:
    """Read the lanes of the port that a device is plugged into, if the kernel tells."""
    try:
        return int((folder_of(host_root, bus_id).resolve().parent / "max_link_width").read_text())
    except (OSError, ValueError):
        return None


def _word(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):  # the device may just have been removed
        return ""
