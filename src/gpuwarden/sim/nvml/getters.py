"""The calls that only report a fact about one GPU, as two tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, put, put_text
from gpuwarden.sim.nvml.events import XID_EVENT
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu

# A fact is a number for each output argument, a text, or the members of a struct. With None, the
# GPU does not support the call.
_Read = Callable[[Gpu], float | tuple[float, ...] | str | dict[str, int] | None]

MAX_CELSIUS = 87
_GEFORCE, _VIRTUAL_COMPUTE_SERVER, _NVIDIA = 5, 9, 14
_IDLE_REASON = 0x1


def _default_limit(gpu: Gpu) -> int | None:
    """Return milliwatts. A GPU on the CPU's package has no limit of its own."""
    return gpu.model.max_watts * 1000 if gpu.model.memory_mib else None


def _limit(gpu: Gpu) -> int | None:
    return _default_limit(gpu) and (gpu.power_limit or _default_limit(gpu))


_ON_ANY_GPU: dict[str, _Read] = {
    "MinorNumber": lambda gpu: gpu.minor,
    "Brand": lambda gpu: (
        _GEFORCE if gpu.model.fan else _VIRTUAL_COMPUTE_SERVER if gpu.model.guest else _NVIDIA
    ),
    "VbiosVersion": lambda _: "96.00.99.00.01",
    "CudaComputeCapability": lambda gpu: gpu.model.capability,
    "VirtualizationMode": lambda gpu: 2 if gpu.model.guest else int(gpu.model.passthrough),
    "PersistenceMode": lambda gpu: gpu.persistence,
    "PerformanceState": lambda gpu: 0 if gpu.ratio else 8,
    "SupportedEventTypes": lambda gpu: 0 if gpu.model.guest else XID_EVENT,
    "MigMode": lambda gpu: (gpu.mig, gpu.pending_mode) if gpu.model.profiles else None,
    "MaxMigDeviceCount": lambda gpu: gpu.model.compute_slices if gpu.mig else 0,
    "MemoryErrorCounter": lambda gpu: 0 if gpu.model.ecc else None,
    "SramEccErrorStatus": lambda gpu: {"bThresholdExceeded": 0} if gpu.remaps_rows else None,
    "UnrepairableMemoryFlag_v1": lambda gpu: {"unrepairableMemory": 0} if gpu.remaps_rows else None,
    "RowRemapperHistogram": lambda gpu: (
        {"max": 2556, "high": 4, "partial": 0, "low": 0, "none": 0} if gpu.remaps_rows else None
    ),
}
# A vGPU guest cannot make these calls.
_ON_PHYSICAL_GPUS: dict[str, _Read] = {
    "Serial": lambda gpu: str(1650000000000 + gpu.index) if gpu.model.ecc else None,
    "InforomImageVersion": lambda _: "G520.0200.00.05",
    "CurrentClocksEventReasons": lambda gpu: 0 if gpu.ratio else _IDLE_REASON,
    "Temperature": lambda gpu: gpu.celsius,
    "TemperatureV": lambda gpu: {"temperature": gpu.celsius},
    "MarginTemperature": lambda gpu: (
        {"marginTemperature": MAX_CELSIUS - gpu.celsius} if gpu.model.capability >= (8, 9) else None
    ),
    "FanSpeed": lambda gpu: 30 + 50 * gpu.ratio if gpu.model.fan else None,
    "PowerUsage": lambda gpu: gpu.watts * 1000,
    "PowerManagementDefaultLimit": _default_limit,
    "PowerManagementLimit": _limit,
    "EnforcedPowerLimit": _limit,
    "PowerManagementLimitConstraints": lambda gpu: (
        (limit // 2, limit) if (limit := _default_limit(gpu)) else None
    ),
    "MaxPcieLinkGeneration": lambda gpu: 5 if gpu.model.capability >= (9, 0) else 4,
    "CurrPcieLinkGeneration": lambda gpu: 5 if gpu.model.capability >= (9, 0) else 4,
    "MaxPcieLinkWidth": lambda _: 16,
    "CurrPcieLinkWidth": lambda _: 16,
}


def _get(
    find: Callable[[Session, Any], Gpu], read: _Read, session: Session, handle: Any, *args: Any
) -> None:
    """Write a fact into the call's last arguments."""
    if (fact := read(find(session, handle))) is None:
        raise NvmlError(Code.NOT_SUPPORTED)
    if isinstance(fact, str):
        put_text(args[-2], args[-1], fact)
    elif isinstance(fact, dict):
        fill(args[-1], **fact)
    elif isinstance(fact, tuple):
        for out, each in zip(args, fact, strict=True):
            put(out, each)
    else:
        put(args[-1], fact)


GETTERS = {
    f"nvmlDeviceGet{name}": partial(_get, find, read)
    for find, table in ((Session.gpu, _ON_ANY_GPU), (Session.physical_gpu, _ON_PHYSICAL_GPUS))
    for name, read in table.items()
}
