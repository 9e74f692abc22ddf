"""Steers the wall clock and the heap of the agent's processes. The host's clock stays as it is."""

import ctypes
import mmap
import subprocess
from pathlib import Path


class _Wanted(ctypes.Structure):
    _fields_ = (("seconds_ahead", ctypes.c_int64), ("trims", ctypes.c_int64))


class Preload:
    """A library in the processes that are started with `variables`."""

    def __init__(self, folder: Path) -> None:
        library, shared = folder / "preload.so", folder / "preload"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        shared.write_bytes(bytes(_Wanted()))
        with shared.open("r+b") as file:
            self._wanted = _Wanted.from_buffer(mmap.mmap(file.fileno(), 0))
        self.variables = {"LD_PRELOAD": library, "SOAK_PRELOAD": shared}

    def set_clock_ahead(self, seconds: int) -> None:
        self._wanted.seconds_ahead = seconds

    def trim_heaps(self) -> None:
        """Have malloc return its free pages. By chance it keeps up to 7 MiB after a burst."""
        self._wanted.trims += 1
