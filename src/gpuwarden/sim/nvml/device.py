"""Starting and stopping, and the facts about a GPU that do not fit the tables of getters."""

from typing import Any

from gpuwarden.sim.nvml.abi import Code, fill, number, point, put, put_text, require, target
from gpuwarden.sim.nvml.session import Session


def nvmlInitWithFlags(session: Session, _flags: Any) -> None:
    session.open()


nvmlShutdown = Session.close


def nvmlErrorString(_session: Session, code: int) -> bytes:
    return f"error {code}".encode()


def nvmlSystemGetDriverVersion(session: Session, buffer: Any, length: Any) -> None:
    put_text(buffer, length, session.state.driver_version)


def nvmlSystemGetNVMLVersion(session: Session, buffer: Any, length: Any) -> None:
    put_text(buffer, length, f"13.{session.state.driver_version}")


def nvmlSystemGetCudaDriverVersion_v2(session: Session, out: Any) -> None:
    require(session.state)
    put(out, 13010)


def nvmlDeviceGetCount_v2(session: Session, out: Any) -> None:
    require(session.state)
    put(out, len(session.listed))


def nvmlDeviceGetHandleByIndex_v2(session: Session, index: Any, out: Any) -> None:
    require(session.state)
    require(number(index) < len(session.listed), Code.INVALID_ARGUMENT)
    point(target(out), session.gpu_address(session.contact(session.listed[number(index)])))


def nvmlDeviceGetIndex(session: Session, handle: Any, out: Any) -> None:
    put(out, session.listed.index(session.gpu(handle).index))


def nvmlDeviceGetUUID(session: Session, handle: Any, buffer: Any, length: Any) -> None:
    gpu, instance, member = session.device(handle)
    put_text(buffer, length, gpu.mig_uuid(instance, member) if instance else gpu.uuid)


def nvmlDeviceGetName(session: Session, handle: Any, buffer: Any, length: Any) -> None:
    gpu, instance, member = session.device(handle)
    name = gpu.model.name
    if instance:
        size = instance.parts[member][1]
        prefix = f"{size}c." if size < gpu.profile_of(instance).compute_slices else ""
        name += f" MIG {prefix}{instance.profile}"
    put_text(buffer, length, name)


def nvmlDeviceValidateInforom(session: Session, handle: Any) -> None:
    session.physical_gpu(handle)


def nvmlDeviceGetComputeMode(session: Session, handle: Any, out: Any) -> None:
    gpu, instance, member = session.compute_mode_device(handle)
    mode = instance.compute_modes.get(instance.parts[member][0], 0) if instance else None
    put(out, gpu.compute_mode if mode is None else mode)


def nvmlDeviceGetGridLicensableFeatures_v4(session: Session, handle: Any, out: Any) -> None:
    if session.gpu(handle).model.guest:
        fill(out, isGridLicenseSupported=1, licensableFeaturesCount=1)
        feature = target(out).gridLicensableFeatures[0]
        feature.featureCode = feature.featureState = 1


def nvmlDeviceGetApplicationsClock(session: Session, handle: Any, _which: Any, _out: Any) -> int:
    session.gpu(handle)
    return Code.DEPRECATED.value
