"""The calls that change a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpuwarden.sim import SimError, host, partitions
from gpuwarden.sim.nvml import mig
from gpuwarden.sim.nvml.abi import Code, NvmlError, number, point, put, require, target
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu, Instance, State


@contextlib.contextmanager
def _changing(session: Session, seen: Gpu) -> Iterator[tuple[State, Gpu]]:
    require(session.state.privileged, Code.NO_PERMISSION)
    require(not seen.model.guest)
    try:
        with host.changing(session.store, session.clock) as (state, _):
            gpu = state.gpus[seen.index]
            gpu.changes += 1
            yield state, gpu
    except SimError as error:
        raise NvmlError(Code.INSUFFICIENT_RESOURCES) from error


def _current_instance(gpu: Gpu, seen: Instance) -> Instance:
    return next(each for each in gpu.instances if each.serial == seen.serial)


def nvmlDeviceSetMigMode(session: Session, handle: Any, mode: Any, activation: Any) -> None:
    seen, on = session.gpu(handle), bool(number(mode))
    require(seen.model.profiles)
    with _changing(session, seen) as (state, gpu):
        require(on == gpu.mig or not gpu.instances, Code.IN_USE)
        # Ampere's driver has to reset the GPU for it.
        must_wait = gpu.loads or (gpu.model.capability < (9, 0) and session.is_open_elsewhere())
        if on != gpu.mig and (gpu.model.passthrough or must_wait):
            gpu.mig_pending = on
            put(activation, Code.NOT_SUPPORTED if gpu.model.passthrough else Code.IN_USE)
        else:
            partitions.set_mig(state, gpu, on)


def nvmlDeviceCreateGpuInstanceWithPlacement(
    session: Session, handle: Any, profile_id: Any, placement: Any, out: Any
) -> None:
    seen, place = session.gpu(handle), target(placement)
    require(seen.mig)
    profile = mig.profile_by_id(seen, profile_id)
    require(place.size == profile.size and place.start in profile.starts, Code.INVALID_ARGUMENT)
    with _changing(session, seen) as (state, gpu):
        instance = partitions.add_instance(state, gpu, profile.name, place.start)
    point(target(out), mig.instance_address(session, gpu, instance))


def nvmlGpuInstanceDestroy(session: Session, handle: Any) -> None:
    seen, instance = mig.instance_of(session, handle)
    require(not instance.slots, Code.IN_USE)
    with _changing(session, seen) as (_, gpu):
        gpu.instances.remove(_current_instance(gpu, instance))


def nvmlGpuInstanceCreateComputeInstanceWithPlacement(
    session: Session, handle: Any, profile_id: Any, placement: Any, out: Any
) -> None:
    seen, instance = mig.instance_of(session, handle)
    profile = mig.compute_profile_by_id(seen, instance, number(profile_id))
    start = None
    if placement is not None:
        start, size = target(placement).start, target(placement).size
        require(start in profile.starts and size == profile.span, Code.INVALID_ARGUMENT)
    with _changing(session, seen) as (_, gpu):
        instance = _current_instance(gpu, instance)
        placed = partitions.add_compute_instance(gpu, instance, profile, start)
    point(target(out), mig.compute_instance_address(session, gpu, instance, placed))


def nvmlGpuInstanceCreateComputeInstance(
    session: Session, handle: Any, profile_id: Any, out: Any
) -> None:
    nvmlGpuInstanceCreateComputeInstanceWithPlacement(session, handle, profile_id, None, out)


def nvmlComputeInstanceDestroy(session: Session, handle: Any) -> None:
    reference = session.lookup(handle, mig.ComputeInstanceRef)
    seen, instance = session.resolve_instance(reference.device)
    require(not any(load.pid for load in instance.loads), Code.IN_USE)
    with _changing(session, seen) as (_, gpu):
        partitions.remove_compute_instance(_current_instance(gpu, instance), reference.start)


def nvmlDeviceSetPersistenceMode(session: Session, handle: Any, mode: Any) -> None:
    with _changing(session, session.gpu(handle)) as (_, gpu):
        gpu.persistence = bool(number(mode))


def nvmlDeviceSetComputeMode(session: Session, handle: Any, mode: Any) -> None:
    seen, instance, member = session.compute_mode_device(handle)
    require(instance or not seen.mig)
    with _changing(session, seen) as (_, gpu):
        if instance:
            _current_instance(gpu, instance).compute_modes[instance.parts[member][0]] = number(mode)
        else:
            gpu.compute_mode = number(mode)


def nvmlDeviceSetPowerManagementLimit(session: Session, handle: Any, milliwatts: Any) -> None:
    highest = session.gpu(handle).model.max_watts * 1000
    require(highest // 2 <= number(milliwatts) <= highest, Code.INVALID_ARGUMENT)
    with _changing(session, session.gpu(handle)) as (_, gpu):
        gpu.power_limit = number(milliwatts)
