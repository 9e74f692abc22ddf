"""The wall clock of the agent's processes. The host's is never touched."""

import ctypes
import mmap
import subprocess
from pathlib import Path


class WallClock:
    """Shifts the time of day in processes that are started with `variables`."""

    def __init__(self, folder: Path) -> None:
        library, shared = folder / "wall_clock.so", folder / "clock"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        shared.write_bytes(bytes(8))
        with shared.open("r+b") as file:
            self._offset = ctypes.c_int64.from_buffer(mmap.mmap(file.fileno(), 8))
        self.variables = {"LD_PRELOAD": library, "SOAK_CLOCK": shared}

    def set_ahead(self, seconds: int) -> None:
        self._offset.value = seconds
