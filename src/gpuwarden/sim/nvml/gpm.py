"""Profiling: samples of cumulative counters, and metrics from two of them."""

from typing import Any

from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, number, point, require, target
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu, Instance

_REFRESH_SECONDS = 0.1
# What each metric reads under full load: percent for activity, MiB/s for traffic.
_ACTIVITY = {1: 100, 2: 90, 3: 45, 4: 10, 5: 70, 6: 2, 7: 65, 9: 3, 10: 60, 11: 5, 12: 25, 13: 15}
_PCIE = {20: 1000, 21: 3000}
_LINK_RX, _LINK_TX = 500, 1000
_VIDEO_ENGINES = (*range(30, 37), *range(40, 47), 50)
_HERTZ = 1_980_000_000


class SampleBuffer:
    """A GPM sample. It names its GPU by index, since a Gpu would keep an old state alive."""

    gpu_index: int | None = None
    gi: int | None = None
    time = 0.0
    busy = 0.0


def nvmlGpmQueryDeviceSupport(session: Session, handle: Any, out: Any) -> None:
    fill(out, isSupportedDevice=session.device(handle).gpu.model.gpm)


def nvmlGpmSampleAlloc(session: Session, out: Any) -> None:
    require(session.state)
    point(target(out), session.allocate(SampleBuffer()))


def nvmlGpmSampleFree(session: Session, sample: Any) -> None:
    session.free(sample, SampleBuffer)


def nvmlGpmSampleGet(session: Session, handle: Any, sample: Any) -> None:
    gpu, instance, _ = session.device(handle)
    _take(session, gpu, instance, sample)


def nvmlGpmMigSampleGet(session: Session, handle: Any, gi: Any, sample: Any) -> None:
    gpu = session.gpu(handle)
    instance = next((each for each in gpu.instances if each.gi == number(gi)), None)
    require(instance and instance.slots, Code.INVALID_ARGUMENT)
    _take(session, gpu, instance, sample)


def _take(session: Session, gpu: Gpu, instance: Instance | None, sample: Any) -> None:
    buffer = session.lookup(sample, SampleBuffer)
    gpu, now = session.gpu_and_time(gpu)
    if instance:
        instance = next((each for each in gpu.instances if each.serial == instance.serial), None)
        require(instance, Code.INVALID_ARGUMENT)
    sampled = instance or gpu
    require(gpu.model.gpm)
    require(not (gpu.model.guest or gpu.gpm_fault or sampled.gpm_fault), Code.UNKNOWN)
    buffer.gpu_index, buffer.gi = gpu.index, instance.gi if instance else None
    buffer.time, buffer.busy = now, gpu.busy_at(sampled, now)


def nvmlGpmMetricsGet(session: Session, reference: Any) -> None:
    request = target(reference)
    require(request.version == 1, Code.ARGUMENT_VERSION_MISMATCH)
    older = session.lookup(request.sample1, SampleBuffer)
    newer = session.lookup(request.sample2, SampleBuffer)
    if newer.gpu_index is None or older.gpu_index != newer.gpu_index:
        raise NvmlError(Code.INVALID_ARGUMENT)
    # Like the driver, this cannot tell a slice's samples from its predecessor's, and counters
    # that were not refreshed in between give a plausible 0.
    seconds = newer.time - older.time
    ratio = (newer.busy - older.busy) / seconds if seconds > _REFRESH_SECONDS else 0.0
    gpu = session.state.gpus[newer.gpu_index]
    for metric in request.metrics[: request.numMetrics]:
        value = _metric(metric.metricId, gpu, newer, ratio)
        metric.nvmlReturn = Code.NOT_SUPPORTED if value is None else Code.SUCCESS
        metric.value = 42.0 if value is None else value


def _metric(metric: int, gpu: Gpu, sample: SampleBuffer, ratio: float) -> float | None:
    links = gpu.model.nvlinks
    if metric in _ACTIVITY:
        return _ACTIVITY[metric] * ratio
    if metric in _PCIE:
        return _PCIE[metric] * ratio
    if sample.gi is not None:
        return None
    if metric in _VIDEO_ENGINES:
        return 0.0
    if 60 <= metric < 62 + 2 * links:  # the total and then each link, receiving first
        return (_LINK_TX if metric % 2 else _LINK_RX) * (links if metric < 62 else 1) * ratio
    if 249 <= metric <= 260:
        return sample.busy * _HERTZ
    return None
