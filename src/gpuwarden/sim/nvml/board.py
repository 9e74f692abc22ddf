"""Clocks, heat, power, use and links."""

from typing import Any

from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, number, put, require, target
from gpuwarden.sim.nvml.session import Session, getter
from gpuwarden.sim.state import Gpu

# By nvmlClockType_t: graphics, SM, memory, video.
_IDLE_CLOCKS = (345, 345, 2619, 765)
_TOP_CLOCKS = (1980, 1980, 2619, 1545)
# By nvmlTemperatureThresholds_t: shutdown, slowdown, memory maximum, GPU maximum.
_THRESHOLDS = (92, 89, 95, 87)
_SAMPLING_MICROSECONDS = 167_000
_IDLE_REASON = 0x1

nvmlDeviceGetCurrentClocksEventReasons = getter(
    Session.physical_gpu, lambda gpu: 0 if gpu.ratio else _IDLE_REASON
)
nvmlDeviceGetPerformanceState = getter(Session.gpu, lambda gpu: 0 if gpu.ratio else 8)
nvmlDeviceGetPowerUsage = getter(Session.physical_gpu, lambda gpu: gpu.watts * 1000)
nvmlDeviceGetMaxPcieLinkGeneration = nvmlDeviceGetCurrPcieLinkGeneration = getter(
    Session.physical_gpu, lambda gpu: 5 if gpu.model.capability >= (9, 0) else 4
)
nvmlDeviceGetMaxPcieLinkWidth = getter(Session.physical_gpu, lambda _: 16)
nvmlDeviceGetCurrPcieLinkWidth = nvmlDeviceGetMaxPcieLinkWidth


def _unpartitioned(session: Session, handle: Any) -> Gpu:
    gpu, _, _ = session.device(handle)
    require(not gpu.mig)
    return gpu


def _power_limit(session: Session, handle: Any) -> int:
    model = session.physical_gpu(handle).model
    require(model.memory_mib)  # a GPU on the CPU's package has no limit of its own
    return model.max_watts * 1000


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


def nvmlDeviceGetTemperatureV(session: Session, handle: Any, out: Any) -> None:
    fill(out, temperature=session.physical_gpu(handle).celsius)


def nvmlDeviceGetTemperature(session: Session, handle: Any, _sensor: Any, out: Any) -> None:
    put(out, session.physical_gpu(handle).celsius)


def nvmlDeviceGetTemperatureThreshold(session: Session, handle: Any, which: Any, out: Any) -> None:
    session.physical_gpu(handle)
    require(number(which) < len(_THRESHOLDS))
    put(out, _THRESHOLDS[number(which)])


def nvmlDeviceGetMarginTemperature(session: Session, handle: Any, out: Any) -> None:
    gpu = session.physical_gpu(handle)
    require(gpu.model.capability >= (8, 9))
    fill(out, marginTemperature=_THRESHOLDS[3] - gpu.celsius)


def nvmlDeviceGetFanSpeed(session: Session, handle: Any, out: Any) -> None:
    gpu = session.physical_gpu(handle)
    require(gpu.model.fan)
    put(out, 30 + 50 * gpu.ratio)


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
    pair, over_nvlink, not_supported = (
        (session.physical_gpu(one), session.physical_gpu(other)),
        2,
        5,
    )
    is_linked = all(gpu.model.nvlinks and not gpu.mig for gpu in pair)
    put(out, 0 if is_linked and number(what) == over_nvlink else not_supported)
