"""Reads the memory of a GPU that has none of its own, from /proc/meminfo as NVIDIA advises."""

import re
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.field import Getter
from gpuwarden.model.sample import Readings, UnifiedMemory

_OWN_MEMORY = frozenset(
    name
    for name, field in catalogue.FIELDS.items()
    if isinstance(field.source, Getter) and field.source.function == "nvmlDeviceGetMemoryInfo"
)
_UNIFIED = "its memory is the system's, which is served as gpuwarden_device_unified_memory_*"
_UNREADABLE = "its memory is the system's, and /proc/meminfo does not tell how much is in use"


def with_unified_memory(readings: Readings, meminfo: Path) -> Readings:
    """Put the system's memory in place of the frame buffer, for which some drivers pass it off."""
    memory = _read(meminfo)
    fields = [name for name in (*readings.values, *readings.absent) if name in _OWN_MEMORY]
    return replace(
        readings,
        values={name: each for name, each in readings.values.items() if name not in _OWN_MEMORY},
        absent=readings.absent | dict.fromkeys(fields, _UNIFIED if memory else _UNREADABLE),
        unified_memory=memory,
    )


def _read(meminfo: Path) -> UnifiedMemory | None:
    try:
        rows = re.findall(r"^(\w+): +([0-9]{1,15})\b", meminfo.read_text(errors="replace"), re.M)
        sizes = {name: int(size) for name, size in rows}
        # Where huge pages are reserved, the GPU allocates only from them.
        if pages := sizes.get("HugePages_Total"):
            total, available = (n * sizes["Hugepagesize"] for n in (pages, sizes["HugePages_Free"]))
        else:
            total, available = sizes["MemTotal"], sizes["MemAvailable"]
    except (OSError, KeyError):
        return None
    is_possible = total > 0 and available <= total
    return UnifiedMemory((total - available) * 1024, total * 1024) if is_possible else None
