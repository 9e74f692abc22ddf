"""What the kernel says about this boot and its GPUs."""

import re
from pathlib import Path

from gpuwarden.model.devices import Gpu

_BUS_ID = re.compile(r"([0-9a-f]{4,8})(:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def boot_id(host_root: Path) -> str | None:
    try:
        return (host_root / "proc/sys/kernel/random/boot_id").read_text().strip() or None
    except (OSError, ValueError):
        return None


def driver_gpus(host_root: Path) -> list[Gpu]:
    """The kernel driver's GPUs, numbered in bus order. This can block on a sick driver."""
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
