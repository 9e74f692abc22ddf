"""Finds out when the NVIDIA kernel driver was loaded."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from gpuwarden.host import procfs


class DriverLoad(NamedTuple):
    # It changes with each load.
    stamp: float
    # In seconds. The driver may be older, since the kernel dates a folder at its first use.
    age: float


def read(host_root: Path) -> DriverLoad | None:
    """Date the load by the driver's folders. Returns None if it has none below this root."""
    stamps = []
    for folder in ("sys/module/nvidia", "proc/driver/nvidia"):
        with contextlib.suppress(OSError):
            stamps.append((host_root / folder).stat().st_mtime)
    if not stamps:
        return None
    age = time.time() - min(stamps)
    # The clock is often set forward just after the boot.
    if (uptime := procfs.uptime(host_root)) is not None:
        age = min(age, uptime)
    return DriverLoad(min(stamps), max(0.0, age))
