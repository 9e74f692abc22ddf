"""Memory and its errors."""

from typing import Any

from gpuwarden.sim.nvml.abi import Code, fill, put, require, target
from gpuwarden.sim.nvml.session import Device, Session

_MIB = 2**20
_RESERVED = 479 * _MIB
_MEMORY_V2 = 0x02000028


def readable_device(session: Session, handle: Any) -> Device:
    """Return the device of a handle. Only a privileged caller may read a partitioned GPU."""
    device = session.device(handle)
    require(device.instance or not device.gpu.mig or session.state.privileged, Code.NO_PERMISSION)
    return device


def _total_reserved_used(session: Session, handle: Any) -> tuple[int, int, int]:
    gpu, instance, _ = readable_device(session, handle)
    require(gpu.model.memory_mib)
    if instance:
        return gpu.profile_of(instance).memory_mib * _MIB, 0, instance.memory
    total = gpu.model.memory_mib * _MIB
    used = sum(each.memory for each in (gpu, *gpu.instances))
    return total, _RESERVED, min(used, total - _RESERVED)


def nvmlDeviceGetMemoryInfo_v2(session: Session, handle: Any, out: Any) -> None:
    total, reserved, used = _total_reserved_used(session, handle)
    require(target(out).version == _MEMORY_V2, Code.ARGUMENT_VERSION_MISMATCH)
    fill(out, total=total, reserved=reserved, used=used, free=total - reserved - used)


def nvmlDeviceGetMemoryInfo(session: Session, handle: Any, out: Any) -> None:
    total, reserved, used = _total_reserved_used(session, handle)
    fill(out, total=total, used=reserved + used, free=total - reserved - used)


def nvmlDeviceGetBAR1MemoryInfo(session: Session, handle: Any, out: Any) -> None:
    total, _, _ = _total_reserved_used(session, handle)
    fill(out, bar1Total=total, bar1Used=_MIB, bar1Free=total - _MIB)


def nvmlDeviceGetRetiredPages(
    session: Session, handle: Any, _cause: Any, count: Any, _pages: Any
) -> None:
    require(session.gpu(handle).retires_pages)
    put(count, 0)
