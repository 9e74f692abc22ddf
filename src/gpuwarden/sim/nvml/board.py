"""Clocks, heat, power, use and links."""

from typing import Any

from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, number, put, require, target
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu

# By nvmlClockType_t: graphics, SM, memory, video.
_IDLE_CLOCKS = (345, 345, 2619, 765)
_TOP_CLOCKS = (1980, 1980, 2619, 1545)
# By nvmlTemperatureThresholds_t: shutdown, slowdown, memory maximum, GPU maximum.
_THRESHOLDS = (92, 89, 95, 87)
_SAMPLING_MICROSECONDS = 167_000


def celsius(gpu: Gpu) -> int:
    return round(32 + 40 * gpu.ratio)


def _unpartitioned(session: Session, handle: Any) -> Gpu:
    gpu, _, _ = session.device(handle)
    require(not gpu.mig)
    return gpu


def _power_limit(session: Session, handle: Any) -> int:
    model = session.hardware(handle).model
    require(model.memory_mib)  # a GPU on the CPU's package has no limit of its own
    return model.most_watts * 1000


def nvmlDeviceGetClockInfo(session: Session, handle: Any, which: Any, out: Any) -> None:
    gpu = session.gpu(handle)
    require(gpu.model.memory_mib or number(which) != 2)
    put(out, (_TOP_CLOCKS if gpu.ratio else _IDLE_CLOCKS)[number(which)])


def nvmlDeviceGetMaxClockInfo(session: Session, handle: Any, which: Any, out: Any) -> None:
    session.hardware(handle)
    put(out, _TOP_CLOCKS[number(which)])


def nvmlDeviceGetApplicationsClock(session: Session, handle: Any, _which: Any, _out: Any) -> None:
    session.gpu(handle)
    raise NvmlError(Code.DEPRECATED)


def nvmlDeviceGetCurrentClocksEventReasons(session: Session, handle: Any, out: Any) -> None:
    idle = 0x1
    put(out, 0 if session.hardware(handle).ratio else idle)


def nvmlDeviceGetPerformanceState(session: Session, handle: Any, out: Any) -> None:
    put(out, 0 if session.gpu(handle).ratio else 8)


def nvmlDeviceGetTemperatureV(session: Session, handle: Any, out: Any) -> None:
    fill(out, temperature=celsius(session.hardware(handle)))


def nvmlDeviceGetTemperature(session: Session, handle: Any, _sensor: Any, out: Any) -> None:
    put(out, celsius(session.hardware(handle)))


def nvmlDeviceGetTemperatureThreshold(session: Session, handle: Any, which: Any, out: Any) -> None:
    session.hardware(handle)
    require(number(which) < len(_THRESHOLDS))
    put(out, _THRESHOLDS[number(which)])


def nvmlDeviceGetMarginTemperature(session: Session, handle: Any, out: Any) -> None:
    gpu = session.hardware(handle)
    require(gpu.model.capability >= (8, 9))
    fill(out, marginTemperature=_THRESHOLDS[3] - celsius(gpu))


def nvmlDeviceGetFanSpeed(session: Session, handle: Any, out: Any) -> None:
    gpu = session.hardware(handle)
    require(gpu.model.fan)
    put(out, 30 + 50 * gpu.ratio)


def nvmlDeviceGetPowerUsage(session: Session, handle: Any, out: Any) -> None:
    put(out, session.hardware(handle).watts * 1000)


def nvmlDeviceGetPowerManagementLimit(session: Session, handle: Any, out: Any) -> None:
    default = _power_limit(session, handle)
    put(out, session.gpu(handle).power_limit or default)


def nvmlDeviceGetPowerManagementDefaultLimit(session: Session, handle: Any, out: Any) -> None:
    put(out, _power_limit(session, handle))


nvmlDeviceGetEnforcedPowerLimit = nvmlDeviceGetPowerManagementLimit


def nvmlDeviceGetPowerManagementLimitConstraints(
    session: Session, handle: Any, lowest: Any, highest: Any
) -> None:
    limit = _power_limit(session, handle)
    put(lowest, limit // 2)
    put(highest, limit)


def nvmlDeviceGetUtilizationRates(session: Session, handle: Any, out: Any) -> None:
    ratio = _unpartitioned(session, handle).ratio
    fill(out, gpu=round(100 * ratio), memory=round(60 * ratio))


def nvmlDeviceGetEncoderUtilization(session: Session, handle: Any, out: Any, period: Any) -> None:
    _unpartitioned(session, handle)
    put(out, 0)
    put(period, _SAMPLING_MICROSECONDS)


nvmlDeviceGetDecoderUtilization = nvmlDeviceGetEncoderUtilization


def nvmlDeviceGetMaxPcieLinkGeneration(session: Session, handle: Any, out: Any) -> None:
    put(out, 5 if session.hardware(handle).model.capability >= (9, 0) else 4)


def nvmlDeviceGetMaxPcieLinkWidth(session: Session, handle: Any, out: Any) -> None:
    session.hardware(handle)
    put(out, 16)


nvmlDeviceGetCurrPcieLinkGeneration = nvmlDeviceGetMaxPcieLinkGeneration
nvmlDeviceGetCurrPcieLinkWidth = nvmlDeviceGetMaxPcieLinkWidth


def nvmlDeviceGetGpuFabricInfoV(session: Session, handle: Any, out: Any) -> None:
    model = session.hardware(handle).model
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
    pair, over_nvlink, not_supported = (session.hardware(one), session.hardware(other)), 2, 5
    is_linked = all(gpu.model.nvlinks and not gpu.mig for gpu in pair)
    put(out, 0 if is_linked and number(what) == over_nvlink else not_supported)
