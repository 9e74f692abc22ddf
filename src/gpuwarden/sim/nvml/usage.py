"""A device's memory, and the processes that use it."""

import struct
import time
from functools import partial
from typing import Any

from gpuwarden.sim import drivers
from gpuwarden.sim.nvml.abi import NO_INSTANCE, Code, fill, number, put, require, target
from gpuwarden.sim.nvml.session import Device, Session

_MIB = 2**20
_RESERVED = 479 * _MIB
_MEMORY_V2 = 0x02000028
# The pid, the memory and both instance ids. Early R535 adds the protected memory.
_ENTRY, _WIDE_ENTRY = struct.Struct("IQII"), struct.Struct("IQII8x")


def _readable_device(session: Session, handle: Any) -> Device:
    """Return the device of a handle. Only a privileged caller may read a partitioned GPU."""
    device = session.device(handle)
    require(device.instance or not device.gpu.mig or session.state.privileged, Code.NO_PERMISSION)
    return device


def _total_reserved_used(session: Session, handle: Any) -> tuple[int, int, int]:
    gpu, instance, _ = _readable_device(session, handle)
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


def _list(session: Session, handle: Any, count: Any, out: Any, *, mps: bool, version: int) -> None:
    """Write a device's processes. Where NVML would overrun the buffer, raise struct.error."""
    gpu, instance, member = _readable_device(session, handle)
    found = [] if instance else [(load, NO_INSTANCE) for load in gpu.loads]
    for each in [instance] if instance else gpu.instances:
        # A slice's processes run in its last compute instance.
        if not instance or member == len(each.slots) - 1:
            found += [(load, each.gi) for load in each.loads]
    found = [(load, gi) for load, gi in found if load.pid and load.mps == mps]
    _reserve(count, len(found))
    is_wide = version == 3 and drivers.has_wide_process_entries(session.state.driver_version)
    entry = _WIDE_ENTRY if is_wide else _ENTRY
    for position, (load, gi) in enumerate(found):
        compute_instance = NO_INSTANCE if gi == NO_INSTANCE else member
        entry.pack_into(out, position * entry.size, load.pid, load.memory, gi, compute_instance)


def _reserve(count: Any, needed: int) -> None:
    room = number(target(count))
    put(count, needed)
    require(needed <= room, Code.INSUFFICIENT_SIZE)


nvmlDeviceGetComputeRunningProcesses_v2 = partial(_list, mps=False, version=2)
nvmlDeviceGetComputeRunningProcesses_v3 = partial(_list, mps=False, version=3)
nvmlDeviceGetMPSComputeRunningProcesses_v2 = partial(_list, mps=True, version=2)
nvmlDeviceGetMPSComputeRunningProcesses_v3 = partial(_list, mps=True, version=3)


def nvmlDeviceGetGraphicsRunningProcesses_v2(
    session: Session, handle: Any, count: Any, _out: Any
) -> None:
    _readable_device(session, handle)
    put(count, 0)


nvmlDeviceGetGraphicsRunningProcesses_v3 = nvmlDeviceGetGraphicsRunningProcesses_v2


def nvmlDeviceGetProcessUtilization(
    session: Session, handle: Any, out: Any, count: Any, _since: Any
) -> None:
    gpu = session.device(handle).gpu
    require(not gpu.mig)
    working = [load for load in gpu.loads if load.pid and not load.mps]
    require(working, Code.NOT_FOUND)
    _reserve(count, len(working))
    for position, load in enumerate(working):
        sample = out[position]
        sample.pid, sample.smUtil = load.pid, round(100 * load.ratio)
        sample.timeStamp = int(time.time() * 1e6)
