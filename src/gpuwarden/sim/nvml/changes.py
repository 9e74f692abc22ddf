"""The calls that change a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpuwarden.sim import SimError, partitions
from gpuwarden.sim.nvml.abi import Code, NvmlError, number, point, put, require, target
from gpuwarden.sim.nvml.mig import (
    PartRef,
    instance_address,
    instance_of,
    part_address,
    part_profile,
)
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import Gpu, Instance, State


@contextlib.contextmanager
def _changing(session: Session, seen: Gpu) -> Iterator[tuple[State, Gpu]]:
    require(session.state.privileged, Code.NO_PERMISSION)
    require(not seen.model.guest)
    try:
        with session.store.changing(session.clock) as state:
            gpu = state.gpus[seen.index]
            gpu.changes += 1
            yield state, gpu
    except SimError as error:
        raise NvmlError(Code.INSUFFICIENT_RESOURCES) from error


def _same(gpu: Gpu, seen: Instance) -> Instance:
    return next(each for each in gpu.instances if each.serial == seen.serial)


def nvmlDeviceSetMigMode(session: Session, handle: Any, mode: Any, activation: Any) -> None:
    seen, on = session.gpu(handle), bool(number(mode))
    require(seen.model.profiles)
    with _changing(session, seen) as (state, gpu):
        require(on == gpu.mig or not gpu.instances, Code.IN_USE)
        # Ampere's driver has to reset the GPU for it.
        must_wait = gpu.loads or (gpu.model.capability < (9, 0) and session.has_company())
        if on != gpu.mig and gpu.model.passthrough:
            gpu.mig_pending = on
            put(activation, Code.NOT_SUPPORTED)
        elif on != gpu.mig and must_wait:
            gpu.mig_pending = on
            put(activation, Code.IN_USE)
        else:
            partitions.set_mig(state, gpu, on)


def nvmlDeviceCreateGpuInstanceWithPlacement(
    session: Session, handle: Any, profile_id: Any, placement: Any, out: Any
) -> None:
    seen, place = session.gpu(handle), target(placement)
    require(seen.mig)
    profile = next((each for each in seen.model.profiles if each.id == number(profile_id)), None)
    if profile is None or place.size != profile.size or place.start not in profile.starts:
        raise NvmlError(Code.INVALID_ARGUMENT)
    with _changing(session, seen) as (state, gpu):
        instance = partitions.add_instance(state, gpu, profile.name, place.start)
    point(target(out), instance_address(session, gpu, instance))


def nvmlGpuInstanceDestroy(session: Session, handle: Any) -> None:
    seen, instance = instance_of(session, handle)
    require(not instance.slots, Code.IN_USE)
    with _changing(session, seen) as (_, gpu):
        gpu.instances.remove(_same(gpu, instance))


def _create_part(
    session: Session, handle: Any, profile_id: Any, place: Any | None, out: Any
) -> None:
    seen, instance = instance_of(session, handle)
    profile = part_profile(seen, instance, number(profile_id))
    start = None if place is None else place.start
    if place is not None:
        require(start in profile.starts and place.size == profile.span, Code.INVALID_ARGUMENT)
    with _changing(session, seen) as (_, gpu):
        placed = partitions.add_part(gpu, _same(gpu, instance), profile, start)
    point(target(out), part_address(session, gpu, instance, placed))


def nvmlGpuInstanceCreateComputeInstance(
    session: Session, handle: Any, profile_id: Any, out: Any
) -> None:
    _create_part(session, handle, profile_id, None, out)


def nvmlGpuInstanceCreateComputeInstanceWithPlacement(
    session: Session, handle: Any, profile_id: Any, placement: Any, out: Any
) -> None:
    _create_part(session, handle, profile_id, target(placement), out)


def nvmlComputeInstanceDestroy(session: Session, handle: Any) -> None:
    reference = session.lookup(handle, PartRef)
    seen, instance, _ = session.resolve(reference.device)
    assert instance is not None
    require(not any(load.pid for load in instance.loads), Code.IN_USE)
    with _changing(session, seen) as (_, gpu):
        partitions.remove_part(_same(gpu, instance), reference.start)


def nvmlDeviceSetPersistenceMode(session: Session, handle: Any, mode: Any) -> None:
    with _changing(session, session.gpu(handle)) as (_, gpu):
        gpu.persistence = bool(number(mode))


def nvmlDeviceSetComputeMode(session: Session, handle: Any, mode: Any) -> None:
    seen, instance, member = session.compute_mode_holder(handle)
    require(instance or not seen.mig)
    with _changing(session, seen) as (_, gpu):
        if instance:
            _same(gpu, instance).compute_modes[instance.parts[member][0]] = number(mode)
        else:
            gpu.compute_mode = number(mode)


def nvmlDeviceSetPowerManagementLimit(session: Session, handle: Any, milliwatts: Any) -> None:
    most = session.gpu(handle).model.most_watts * 1000
    require(most // 2 <= number(milliwatts) <= most, Code.INVALID_ARGUMENT)
    with _changing(session, session.gpu(handle)) as (_, gpu):
        gpu.power_limit = number(milliwatts)
