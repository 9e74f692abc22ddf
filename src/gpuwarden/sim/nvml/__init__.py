"""Stands in for libnvidia-ml.so.1, underneath pynvml: set `pynvml.nvmlLib` to a Library."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuwarden.sim import drivers
from gpuwarden.sim.nvml import (
    changes,
    device,
    events,
    field_values,
    gpm,
    memory_errors,
    mig,
    nvlink,
    usage,
)
from gpuwarden.sim.nvml.abi import Code, NvmlError
from gpuwarden.sim.nvml.getters import GETTERS
from gpuwarden.sim.nvml.session import Session

FUNCTIONS: dict[str, Callable[..., Any]] = GETTERS | {
    name: function
    for module in (changes, device, events, field_values, gpm, memory_errors, mig, nvlink, usage)
    for name, function in vars(module).items()
    if name.startswith("nvml")
}


class Library:
    """The simulated NVML. Each attribute takes ctypes arguments and gives a return code."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.session = Session(folder, clock)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        state = self.session.store.current()
        if name not in FUNCTIONS or (state and not drivers.exports(state.driver_version, name)):
            raise AttributeError(name)
        function = FUNCTIONS[name]

        def call(*args: Any) -> Any:
            self.session.calling.name = name
            try:
                return function(self.session, *args) or Code.SUCCESS.value
            except NvmlError as error:
                return error.code.value

        return call
