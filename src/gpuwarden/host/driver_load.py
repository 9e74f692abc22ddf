"""Finds out when the NVIDIA kernel driver was loaded."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple


class DriverLoad(NamedTuple):
    # It changes with each load.
    stamp: float
    # In seconds. The driver may be older, since the kernel dates a folder at its first use.
    age: float


def read(host_root: Path) -> DriverLoad | None:
    """Return None if the driver has no folder below this root."""
    stamps = []
    for folder in ("sys/module/nvidia", "proc/driver/nvidia"):
        with contextlib.suppress(OSError):
            stamps.append((host_root / folder).stat().st_mtime)
    if not stamps:
        return None
    age = time.time() - min(stamps)
    # The clock is often set forward just after the boot.
    with contextlib.suppress(OSError, ValueError):
        age = min(age, float((host_root / "proc/uptime").read_text().partition(" ")[0]))
    return DriverLoad(min(stamps), max(0.0, age))
