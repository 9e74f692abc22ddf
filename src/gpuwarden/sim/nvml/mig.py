"""MIG devices, GPU instances and their profiles."""

from typing import Any, NamedTuple

from gpuwarden.sim.models import SLICES_BY_ENUM, ComputeProfile, MigProfile, id_of
from gpuwarden.sim.nvml.abi import Code, NvmlError, fill, first, number, point, put, require, target
from gpuwarden.sim.nvml.session import DeviceRef, Session
from gpuwarden.sim.state import Gpu, Instance

_PROFILE_ENUMS = 18
# A library may call an enum invalid, and still know later ones. These are for 8 and 6 slices.
_INVALID_ENUMS = (5, 6)


class _InstanceRef(NamedTuple):
    device: DeviceRef


class ComputeInstanceRef(NamedTuple):
    device: DeviceRef
    start: int


def instance_of(session: Session, handle: Any) -> tuple[Gpu, Instance]:
    return session.resolve_instance(session.lookup(handle, _InstanceRef).device)


def profile_by_id(gpu: Gpu, profile_id: Any) -> MigProfile:
    found = (each for each in gpu.model.profiles if each.id == number(profile_id))
    return first(found, Code.INVALID_ARGUMENT)


def compute_instance_address(session: Session, gpu: Gpu, instance: Instance, start: int) -> int:
    reference = ComputeInstanceRef(DeviceRef(gpu.index, gpu.attachment, instance.serial), start)
    return session.allocate(reference, reusing=("part", gpu.index, instance.gi, start))


def compute_profile_by_id(gpu: Gpu, instance: Instance, profile_id: int) -> ComputeProfile:
    require(profile_id in map(id_of, range(len(SLICES_BY_ENUM))), Code.INVALID_ARGUMENT)
    found = (each for each in gpu.compute_profiles(instance) if each.id == profile_id)
    return first(found, Code.NOT_SUPPORTED)


def _partitioned(session: Session, handle: Any, *, privileged: bool = False) -> Gpu:
    gpu = session.gpu(handle)
    require(gpu.mig)
    require(session.state.privileged or not privileged, Code.NO_PERMISSION)
    return gpu


def _mig_device(session: Session, handle: Any) -> tuple[Gpu, Instance, int]:
    gpu, instance, member = session.device(handle)
    if instance is None:
        raise NvmlError(Code.NOT_SUPPORTED)
    return gpu, instance, member


def instance_address(session: Session, gpu: Gpu, instance: Instance) -> int:
    reference = _InstanceRef(DeviceRef(gpu.index, gpu.attachment, instance.serial))
    return session.allocate(reference, reusing=("instance", gpu.index, instance.gi))


def nvmlDeviceGetMigDeviceHandleByIndex(
    session: Session, handle: Any, index: Any, out: Any
) -> None:
    gpu, slot = _partitioned(session, handle), number(index)
    require(slot < gpu.model.compute_slices, Code.INVALID_ARGUMENT)
    instance = first((each for each in gpu.instances if slot in each.slots), Code.NOT_FOUND)
    reference = DeviceRef(gpu.index, gpu.attachment, instance.serial, instance.slots.index(slot))
    # The next device in this slot gets the same handle.
    point(target(out), session.allocate(reference, reusing=("mig", gpu.index, slot)))


def nvmlDeviceGetGpuInstanceId(session: Session, handle: Any, out: Any) -> None:
    put(out, _mig_device(session, handle)[1].gi)


def nvmlDeviceGetComputeInstanceId(session: Session, handle: Any, out: Any) -> None:
    put(out, _mig_device(session, handle)[2])


def nvmlDeviceGetAttributes_v2(session: Session, handle: Any, out: Any) -> None:
    gpu, instance, member = _mig_device(session, handle)
    profile, (start, size) = gpu.profile_of(instance), instance.parts[member]
    fill(
        out,
        multiprocessorCount=gpu.compute_profile_at(instance, start).multiprocessors,
        gpuInstanceSliceCount=profile.compute_slices,
        computeInstanceSliceCount=size,
        memorySizeMB=profile.memory_mib,
    )


def nvmlDeviceGetGpuInstanceProfileInfo(session: Session, handle: Any, kind: Any, out: Any) -> None:
    gpu, enum = _partitioned(session, handle), number(kind)
    require(enum < _PROFILE_ENUMS and enum not in _INVALID_ENUMS, Code.INVALID_ARGUMENT)
    profile = first((each for each in gpu.model.profiles if each.enum == enum), Code.NOT_SUPPORTED)
    fill(out, id=profile.id, sliceCount=profile.compute_slices, instanceCount=profile.max_count)
    fill(out, multiprocessorCount=profile.multiprocessors, memorySizeMB=profile.memory_mib)
    if hasattr(target(out), "name"):  # only the versioned struct has it
        fill(out, name=f"MIG {profile.name}".encode())


nvmlDeviceGetGpuInstanceProfileInfoV = nvmlDeviceGetGpuInstanceProfileInfo


def nvmlDeviceGetGpuInstanceById(session: Session, handle: Any, gi: Any, out: Any) -> None:
    gpu = _partitioned(session, handle, privileged=True)
    instance = first((each for each in gpu.instances if each.gi == number(gi)), Code.NOT_FOUND)
    point(target(out), instance_address(session, gpu, instance))


def nvmlDeviceGetGpuInstances(
    session: Session, handle: Any, profile_id: Any, out: Any, count: Any
) -> None:
    gpu = _partitioned(session, handle, privileged=True)
    wanted = profile_by_id(gpu, profile_id)
    found = [each for each in gpu.instances if each.profile == wanted.name]
    for position, instance in enumerate(found):
        point(out[position], instance_address(session, gpu, instance))
    put(count, len(found))


def nvmlGpuInstanceGetInfo(session: Session, handle: Any, out: Any) -> None:
    gpu, instance = instance_of(session, handle)
    profile = gpu.profile_of(instance)
    fill(out, id=instance.gi, profileId=profile.id)
    point(target(out).device, session.gpu_address(gpu))
    target(out).placement.start, target(out).placement.size = instance.start, profile.size


def nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    session: Session, handle: Any, profile_id: Any, out: Any, count: Any
) -> None:
    profile = profile_by_id(_partitioned(session, handle, privileged=True), profile_id)
    for position, start in enumerate(profile.starts):
        out[position].start, out[position].size = start, profile.size
    put(count, len(profile.starts))


def nvmlGpuInstanceGetComputeInstanceProfileInfo(
    session: Session, handle: Any, enum: Any, _engines: Any, out: Any
) -> None:
    gpu, instance = instance_of(session, handle)
    require(number(enum) not in _INVALID_ENUMS, Code.INVALID_ARGUMENT)
    profile = compute_profile_by_id(gpu, instance, id_of(number(enum)))
    fill(out, id=profile.id, sliceCount=profile.slices, instanceCount=profile.max_count)
    fill(out, multiprocessorCount=profile.multiprocessors)


nvmlGpuInstanceGetComputeInstanceProfileInfoV = nvmlGpuInstanceGetComputeInstanceProfileInfo


def nvmlGpuInstanceGetComputeInstancePossiblePlacements(
    session: Session, handle: Any, profile_id: Any, out: Any, count: Any
) -> None:
    require(session.state.privileged, Code.NO_PERMISSION)
    profile = compute_profile_by_id(*instance_of(session, handle), number(profile_id))
    for position, start in enumerate(profile.starts):
        out[position].start, out[position].size = start, profile.span
    put(count, len(profile.starts))


def nvmlGpuInstanceGetComputeInstances(
    session: Session, handle: Any, profile_id: Any, out: Any, count: Any
) -> None:
    gpu, instance = instance_of(session, handle)
    wanted = compute_profile_by_id(gpu, instance, number(profile_id))
    starts = [e for e, _ in instance.parts if gpu.compute_profile_at(instance, e) == wanted]
    for position, start in enumerate(starts):
        point(out[position], compute_instance_address(session, gpu, instance, start))
    put(count, len(starts))


def nvmlComputeInstanceGetInfo_v2(session: Session, handle: Any, out: Any) -> None:
    reference = session.lookup(handle, ComputeInstanceRef)
    gpu, instance = session.resolve_instance(reference.device)
    starts = [start for start, _ in instance.parts]
    require(reference.start in starts, Code.INVALID_ARGUMENT)
    profile = gpu.compute_profile_at(instance, reference.start)
    fill(out, id=starts.index(reference.start), profileId=profile.id)
    target(out).placement.start, target(out).placement.size = reference.start, profile.span
