"""The calls that only report a fact about one GPU, as tables."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpuwarden.sim import readings
from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, number, put, put_text
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu

# A fact is a number for each output argument, a text, or the members of a struct. With None, the
# GPU does not support the call. A list has the fact for each value of the call's enum argument.
_Fact = float | tuple[float, ...] | str | Mapping[str, int | bytes] | None
_Read = Callable[[Gpu], _Fact | list[_Fact]]

_MAX_CELSIUS = 87
_GEFORCE, _VIRTUAL_COMPUTE_SERVER, _NVIDIA = 5, 9, 14
_SAMPLING_MICROSECONDS = 167_000


def _default_limit(gpu: Gpu) -> int | None:
    """Return milliwatts. A GPU on the CPU's package has no limit of its own."""
    return gpu.model.max_watts * 1000 if gpu.model.memory_mib else None


def _limit(gpu: Gpu) -> int | None:
    return _default_limit(gpu) and (gpu.power_limit or _default_limit(gpu))


def _clocks(gpu: Gpu) -> list[_Fact]:
    """Return the graphics, SM, memory and video clocks."""
    memory = 2619 if gpu.model.memory_mib else None
    return [1980, 1980, memory, 1545] if gpu.ratio else [345, 345, memory, 765]


def pci_info(bus_id: str, device: int) -> dict[str, int | bytes]:
    return {
        "busId": bus_id.encode(),
        "busIdLegacy": bus_id[4:].encode(),
        "domain": int(bus_id[:8], 16),
        "bus": int(bus_id[9:11], 16),
        "pciDeviceId": device << 16 | 0x10DE,
        "pciSubSystemId": 0x16C110DE,
    }


def _sram_status(gpu: Gpu) -> _Fact:
    errors = readings.sram_errors(gpu)
    counts = {"aggregateUncParity": errors, "aggregateUncBucketSm": errors}
    return counts | {"bThresholdExceeded": gpu.amount("sram")} if gpu.model.remaps_rows else None


# These also take the handle of a MIG device.
_ON_ANY_DEVICE: dict[str, _Read] = {
    "UtilizationRates": lambda gpu: (
        None if gpu.mig else {"gpu": round(100 * gpu.ratio), "memory": round(60 * gpu.ratio)}
    ),
    "EncoderUtilization": lambda gpu: None if gpu.mig else (0, _SAMPLING_MICROSECONDS),
    "DecoderUtilization": lambda gpu: None if gpu.mig else (0, _SAMPLING_MICROSECONDS),
}
_ON_ANY_GPU: dict[str, _Read] = {
    "PciInfo_v3": lambda gpu: pci_info(gpu.bus_id, gpu.model.pci_device),
    "ClockInfo": _clocks,
    "MinorNumber": lambda gpu: gpu.minor,
    "Brand": lambda gpu: (
        _GEFORCE if gpu.model.fan else _VIRTUAL_COMPUTE_SERVER if gpu.model.guest else _NVIDIA
    ),
    "VbiosVersion": lambda _: "96.00.99.00.01",
    "CudaComputeCapability": lambda gpu: gpu.model.capability,
    "VirtualizationMode": lambda gpu: 2 if gpu.model.guest else int(gpu.model.passthrough),
    "PersistenceMode": lambda gpu: gpu.persistence,
    "PerformanceState": lambda gpu: 0 if gpu.ratio else 8,
    "MigMode": lambda gpu: (gpu.mig, gpu.pending_mode) if gpu.model.profiles else None,
    "MaxMigDeviceCount": lambda gpu: gpu.model.compute_slices if gpu.mig else 0,
    "SramEccErrorStatus": _sram_status,
    "UnrepairableMemoryFlag_v1": lambda gpu: (
        {"unrepairableMemory": gpu.amount("unrepairable")} if gpu.model.remaps_rows else None
    ),
    "RowRemapperHistogram": lambda gpu: (
        {"max": 2556, "high": 4, "partial": 0, "low": 0, "none": 0}
        if gpu.model.remaps_rows
        else None
    ),
}
# A vGPU guest cannot make these calls.
_ON_PHYSICAL_GPUS: dict[str, _Read] = {
    "Serial": lambda gpu: f"{1650000000 + gpu.seed}{gpu.index:03}" if gpu.model.ecc else None,
    "InforomConfigurationChecksum": lambda _: 0x5EED,
    "InforomImageVersion": lambda _: "G520.0200.00.05",
    "InforomVersion": lambda _: ["2.1", "7.16"],  # OEM, ECC
    "MaxClockInfo": lambda _: [1980, 1980, 2619, 1545],
    # Shutdown, slowdown, memory maximum, GPU maximum.
    "TemperatureThreshold": lambda _: [92, 89, 95, _MAX_CELSIUS],
    "CurrentClocksEventReasons": readings.clock_event_reasons,
    "Temperature": lambda gpu: gpu.celsius,
    "TemperatureV": lambda gpu: {"temperature": gpu.celsius},
    "MarginTemperature": lambda gpu: (
        {"marginTemperature": _MAX_CELSIUS - gpu.celsius}
        if gpu.model.capability >= (8, 9)
        else None
    ),
    "FanSpeed": lambda gpu: 30 + 50 * gpu.ratio if gpu.model.fan else None,
    "PowerUsage": lambda gpu: gpu.watts * 1000,
    "PowerManagementDefaultLimit": _default_limit,
    "PowerManagementLimit": _limit,
    "EnforcedPowerLimit": _limit,
    "PowerManagementLimitConstraints": lambda gpu: (
        (limit // 2, limit) if (limit := _default_limit(gpu)) else None
    ),
    "MaxPcieLinkGeneration": readings.max_pcie_generation,
    "CurrPcieLinkGeneration": readings.pcie_generation,
    "MaxPcieLinkWidth": lambda _: 16,
    "CurrPcieLinkWidth": readings.pcie_width,
}


def _get(
    find: Callable[[Session, Any], Gpu], read: _Read, session: Session, handle: Any, *args: Any
) -> None:
    """Write a fact into the call's last arguments."""
    if isinstance(fact := read(find(session, handle)), list):
        fact = dict(enumerate(fact)).get(number(args[0]))
    if fact is None:
        raise NvmlError(Code.NOT_SUPPORTED)
    if isinstance(fact, str):
        put_text(args[-2], args[-1], fact)
    elif isinstance(fact, Mapping):
        fill(args[-1], **fact)
    elif isinstance(fact, tuple):
        for out, each in zip(args, fact, strict=True):
            put(out, each)
    else:
        put(args[-1], fact)


GETTERS = {
    f"nvmlDeviceGet{name}": partial(_get, find, read)
    for find, table in (
        (lambda session, handle: session.device(handle).gpu, _ON_ANY_DEVICE),
        (Session.gpu, _ON_ANY_GPU),
        (Session.physical_gpu, _ON_PHYSICAL_GPUS),
    )
    for name, read in table.items()
}
