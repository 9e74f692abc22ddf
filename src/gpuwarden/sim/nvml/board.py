"""Clocks, temperature limits, utilisation and links."""

from typing import Any

from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, number, put, require, target
from gpuwarden.sim.nvml.getters import MAX_CELSIUS
from gpuwarden.sim.nvml.session import Session

# By nvmlClockType_t: graphics, SM, memory, video.
_IDLE_CLOCKS = (345, 345, 2619, 765)
_TOP_CLOCKS = (1980, 1980, 2619, 1545)
# By nvmlTemperatureThresholds_t: shutdown, slowdown, memory maximum, GPU maximum.
_THRESHOLDS = (92, 89, 95, MAX_CELSIUS)
_SAMPLING_MICROSECONDS = 167_000


def nvmlDeviceGetClockInfo(session: Session, handle: Any, which: Any, out: Any) -> None:
    gpu = session.gpu(handle)
    require(gpu.model.memory_mib or number(which) != 2)
    put(out, (_TOP_CLOCKS if gpu.ratio else _IDLE_CLOCKS)[number(which)])


def nvmlDeviceGetMaxClockInfo(session: Session, handle: Any, which: Any, out: Any) -> None:
    session.physical_gpu(handle)
    put(out, _TOP_CLOCKS[number(which)])


def nvmlDeviceGetApplicationsClock(session: Session, handle: Any, _which: Any, _out: Any) -> None:
    session.gpu(handle)
    raise NvmlError(Code.DEPRECATED)


def nvmlDeviceGetTemperatureThreshold(session: Session, handle: Any, which: Any, out: Any) -> None:
    session.physical_gpu(handle)
    require(number(which) < len(_THRESHOLDS))
    put(out, _THRESHOLDS[number(which)])


def nvmlDeviceGetUtilizationRates(session: Session, handle: Any, out: Any) -> None:
    gpu = session.device(handle).gpu
    require(not gpu.mig)
    fill(out, gpu=round(100 * gpu.ratio), memory=round(60 * gpu.ratio))


def nvmlDeviceGetEncoderUtilization(session: Session, handle: Any, out: Any, period: Any) -> None:
    require(not session.device(handle).gpu.mig)
    put(out, 0)
    put(period, _SAMPLING_MICROSECONDS)


nvmlDeviceGetDecoderUtilization = nvmlDeviceGetEncoderUtilization


def nvmlDeviceGetGpuFabricInfoV(session: Session, handle: Any, out: Any) -> None:
    model = session.physical_gpu(handle).model
    if model.nvlinks and model.capability >= (9, 0):
        fill(out, state=3, cliqueId=7, healthMask=0xAA)
        target(out).clusterUuid[:] = list(range(16))
        if target(out).version >> 24 >= 3:
            fill(out, healthSummary=1)


def nvmlDeviceGetNvLinkState(session: Session, handle: Any, link: Any, out: Any) -> None:
    links = session.gpu(handle).model.nvlinks
    require(links)
    require(number(link) < links, Code.INVALID_ARGUMENT)
    put(out, session.state.nvswitch)


def nvmlDeviceGetNvLinkRemoteDeviceType(
    session: Session, handle: Any, _link: Any, out: Any
) -> None:
    require(session.gpu(handle).model.nvlinks and session.state.nvswitch)
    switch = 2
    put(out, switch)


def nvmlDeviceGetP2PStatus(session: Session, one: Any, other: Any, what: Any, out: Any) -> None:
    pair = session.physical_gpu(one), session.physical_gpu(other)
    over_nvlink, not_supported = 2, 5
    is_linked = all(gpu.model.nvlinks and not gpu.mig for gpu in pair)
    put(out, 0 if is_linked and number(what) == over_nvlink else not_supported)
