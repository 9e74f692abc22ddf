"""Which of the driver's device files this process may open.

It asks with access(2), which heeds the device cgroup and never blocks. Opening a file would
wake its GPU, and keep it from being reset.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path


class DeviceFiles:
    """Checks access to the /dev/nvidia* files, and remembers which were once granted."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._granted: set[str] = set()

    def revoked(self, minors: Iterable[int]) -> list[str]:
        """List the files that still exist, could be opened earlier, and no longer can."""
        paths = {f"{self._folder}/nvidiactl", *map(self.path_of, minors), *self._granted}
        granted = {path for path in paths if _may_open(path)}
        self._granted |= granted
        return sorted(path for path in self._granted - granted if os.access(path, os.F_OK))

    def is_withheld(self, minor: int) -> bool:
        """Whether this process was given device files, and that GPU's is denied or left out."""
        path = self.path_of(minor)
        has_vanished = path in self._granted and not os.access(path, os.F_OK)
        return bool(self._granted) and not (_may_open(path) or has_vanished)

    def path_of(self, minor: int) -> str:
        return f"{self._folder}/nvidia{minor}"


def names_some_gpus(environ: Mapping[str, str]) -> bool:
    """Whether this container was asked for with a list of GPUs, instead of all."""
    device = r"(?:[0-9]+(?::[0-9]+)?|(?:GPU|MIG)-[^,]+)"
    return bool(re.fullmatch(rf"{device}(?:,{device})*", environ.get("NVIDIA_VISIBLE_DEVICES", "")))


def names_all_gpus(environ: Mapping[str, str]) -> bool:
    """Whether this container was asked for with every GPU."""
    return environ.get("NVIDIA_VISIBLE_DEVICES", "").rpartition("=")[2] == "all"


def _may_open(path: str) -> bool:
    return os.access(path, os.R_OK | os.W_OK, effective_ids=True)
