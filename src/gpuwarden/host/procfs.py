"""Reads what the kernel reports about this boot, its GPUs and this process."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from gpuwarden.base.errors import is_shortage
from gpuwarden.host import pci
from gpuwarden.model.devices import Gpu

_DRIVER = "proc/driver/nvidia"
_SYS_PTRACE, _SYS_ADMIN = 19, 21


def boot_id(host_root: Path) -> str | None:
    """Read the boot id, if any. Raises OSError on a shortage, which must not pass for a reboot."""
    try:
        return (host_root / "proc/sys/kernel/random/boot_id").read_text().strip() or None
    except (OSError, ValueError) as error:
        if is_shortage(error):
            raise
        return None


def uptime(host_root: Path) -> float | None:
    """Read the seconds since the boot, or return None if that fails."""
    found = re.match(r"[0-9]{1,9}(?:\.[0-9]+)?(?!\S)", _text(host_root / "proc/uptime"), re.ASCII)
    return float(found[0]) if found else None


class DriverGpu(NamedTuple):
    """An entry of the kernel driver's list."""

    gpu: Gpu
    # By the module's parameter NVreg_ExcludedGpus.
    is_excluded: bool = False


def driver_gpus(host_root: Path) -> list[Gpu]:
    """List the kernel driver's GPUs in bus order. This can block on a faulty driver."""
    try:
        bus_ids = enumerate(driver_bus_ids(host_root))
        return [_parse_information(i, e, _information(host_root, e)) for i, e in bus_ids]
    except OSError:
        return []


def driver_bus_ids(host_root: Path) -> list[str]:
    """List where the kernel driver's GPUs are, without taking its locks. Raises OSError."""
    try:
        names = sorted(each.name for each in (host_root / _DRIVER / "gpus").iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    return list(filter(None, map(pci.nvml_bus_id, names)))


def driver_gpu(host_root: Path, bus_id: str) -> DriverGpu:
    """Read what the driver can tell of one GPU. This can block on a faulty driver."""
    try:
        text = _information(host_root, bus_id)
    except OSError as error:
        if is_shortage(error):
            raise
        text = ""
    is_excluded = re.search(r"^(?:GPU Excluded|Blacklisted):\s*Yes", text, re.M)
    return DriverGpu(_parse_information(0, bus_id, text), bool(is_excluded))


def is_driver_masked(host_root: Path) -> bool:
    """Whether NVIDIA's container toolkit has mounted its own copy over the driver's folder."""
    return os.path.ismount(host_root / _DRIVER)


def _information(host_root: Path, bus_id: str) -> str:
    path = host_root / _DRIVER / "gpus" / pci.folder_of(host_root, bus_id).name / "information"
    return path.read_text(errors="replace")


def _parse_information(index: int, bus_id: str, text: str) -> Gpu:
    facts = {key: value.strip() for key, value in re.findall(r"^([^:\n]+):(.*)$", text, re.M)}
    uuid, minor = facts.get("GPU UUID", ""), facts.get("Device Minor", "")
    return Gpu(
        index=index,
        # The driver prints question marks for a UUID that it could not read.
        uuid=uuid if re.fullmatch(r"GPU-[0-9a-f-]{36}", uuid) else "",
        pci_bus_id=bus_id,
        model=facts.get("Model", ""),
        minor=int(minor) if re.fullmatch(r"[0-9]{1,6}", minor) else None,
    )


def mig_minors(host_root: Path) -> dict[str, int]:
    """Read the minor of each capability's device file, by a name such as gpu0/gi1/ci0/access."""
    text = _text(host_root / "proc/driver/nvidia-caps/mig-minors")
    entries = re.findall(r"^(\S+)\s+([0-9]{1,6})\s*$", text, re.M)
    return {name: int(minor) for name, minor in entries}


def capability_minor(host_root: Path, gpu: str, part: str) -> int | None:
    """Find the minor for `gpu0` and `gi1` or `gi1/ci0`, in either of the driver's two lists."""
    text = _text(host_root / f"proc/driver/nvidia/capabilities/{gpu}/mig/{part}/access")
    found = re.search(r"^DeviceFileMinor:\s*([0-9]{1,6})\s*$", text, re.M)
    return int(found[1]) if found else mig_minors(host_root).get(f"{gpu}/{part}/access")


def may_administer() -> bool:
    """Whether this process has CAP_SYS_ADMIN, which a reset needs even from root."""
    return _has_capability(_SYS_ADMIN)


def may_inspect_others() -> bool:
    """Whether this process has CAP_SYS_PTRACE, to see other users' open files."""
    return _has_capability(_SYS_PTRACE)


def _has_capability(bit: int) -> bool:
    found = re.search(r"^CapEff:\s*([0-9a-f]+)$", _text(Path("/proc/self/status")), re.M)
    return bool(found and int(found[1], 16) >> bit & 1)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
