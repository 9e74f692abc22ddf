"""Reads what the kernel reports about this boot, its GPUs and this process."""

import re
from pathlib import Path

from gpuwarden.base.errors import is_shortage
from gpuwarden.model.devices import Gpu

_BUS_ID = re.compile(r"([0-9a-f]{4,8})(:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_SYS_PTRACE, _SYS_ADMIN = 19, 21


def boot_id(host_root: Path) -> str | None:
    """Read the boot id, if any. Raises OSError on a shortage, which must not pass for a reboot."""
    try:
        return (host_root / "proc/sys/kernel/random/boot_id").read_text().strip() or None
    except (OSError, ValueError) as error:
        if is_shortage(error):
            raise
        return None


def driver_gpus(host_root: Path) -> list[Gpu]:
    """List the kernel driver's GPUs in bus order. This can block on a faulty driver."""
    gpus: list[Gpu] = []
    try:
        for folder in sorted((host_root / "proc/driver/nvidia/gpus").iterdir()):
            if address := _BUS_ID.fullmatch(folder.name):
                bus_id = f"{address[1]:0>8}{address[2]}".upper()
                text = (folder / "information").read_text(errors="replace")
                gpus.append(_parse_information(len(gpus), bus_id, text))
    except OSError:
        return []
    return gpus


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


def numa_node(host_root: Path, bus_id: str) -> int | None:
    """Read the NUMA node of a GPU, given NVML's bus id. Returns None without NUMA."""
    domain, _, rest = bus_id.lower().partition(":")
    path = host_root / f"sys/bus/pci/devices/{domain.lstrip('0'):0>4}:{rest}/numa_node"
    try:
        node = int(path.read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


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
