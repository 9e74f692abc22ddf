"""The only code that changes a GPU. It runs in a worker of its own, one operation at a time."""

import contextlib
import ctypes
from collections.abc import Iterator

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker import setup_reader
from gpuwarden.driver.worker.errors import describe, optional
from gpuwarden.driver.worker.layout import MAX_PLACEMENTS
from gpuwarden.driver.worker.library import Handle, is_partitioned
from gpuwarden.driver.worker.processes import COMPUTE, GRAPHICS, MPS_CLIENTS, ProcessLists
from gpuwarden.model import operations as op
from gpuwarden.model.devices import MINIMUM_DRIVER, Gpu
from gpuwarden.model.operations import Answer, GpuProcess, Operation
from gpuwarden.model.setups import ComputeInstanceSpec

# nvml.h names the first for a VM that cannot reset its GPU, and NVIDIA's MIG guide the second.
_NEEDS_REBOOT = (pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_NOT_SUPPORTED)
_CAUSES = {
    pynvml.NVML_ERROR_NO_PERMISSION: ", since this needs root",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: f", since this needs driver R{MINIMUM_DRIVER} or later",
}


def perform(operation: Operation) -> Answer:
    """Carry out one operation. An error of NVML is returned in the result, not raised."""
    try:
        return _perform(operation, _handle_of(operation.gpu)) or Answer()
    except NVMLError as error:
        return Answer(describe(error.value) + _CAUSES.get(error.value, ""))


def _perform(operation: Operation, gpu: Handle) -> Answer | None:
    match operation:
        case op.ReadSetup():
            return Answer(setup=setup_reader.read_setup(gpu), recovery_action=_recovery_action(gpu))
        case op.ReadProfiles():
            return Answer(profiles=tuple(setup_reader.read_profiles(gpu)))
        case op.ReadProcesses():
            return Answer(processes=tuple(_processes(gpu)))
        case op.SetMigMode(on=on):
            return _set_mig_mode(operation.gpu, gpu, on)
        case op.SetPersistence(on=on):
            pynvml.nvmlDeviceSetPersistenceMode(gpu, int(on))
        case op.SetComputeMode(mode=mode):
            pynvml.nvmlDeviceSetComputeMode(gpu, mode)
        case op.SetPartComputeMode(start=start, position=position, mode=mode):
            pynvml.nvmlDeviceSetComputeMode(_mig_device(gpu, start, position), mode)
        case op.SetPowerLimit(milliwatts=milliwatts):
            pynvml.nvmlDeviceSetPowerManagementLimit(gpu, milliwatts)
        case op.CreateInstance(profile_id=profile_id, start=start, size=size):
            place = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
            pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, ctypes.byref(place))
        case op.CreatePart(start=start, part=part):
            _create_part(_instance_at(gpu, start), part)
        case op.DestroyInstance(start=start):
            live = _instance_at(gpu, start)
            for each in live.parts:
                pynvml.nvmlComputeInstanceDestroy(each.handle)
            pynvml.nvmlGpuInstanceDestroy(live.handle)
    return None


def _handle_of(gpu: Gpu) -> Handle:
    """Get a new handle, since changes end old ones. NVML's search by UUID fails on any lost GPU."""
    others = (index for index in range(pynvml.nvmlDeviceGetCount()) if index != gpu.index)
    code = pynvml.NVML_ERROR_GPU_NOT_FOUND
    for index in (gpu.index, *others):
        try:
            handle: Handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetUUID(handle) == gpu.uuid:
                return handle
        except NVMLError as error:
            code = error.value if index == gpu.index else code
    raise NVMLError(code)


def _instance_at(gpu: Handle, start: int) -> setup_reader.LiveInstance:
    for live in setup_reader.live_instances(gpu):
        if live.instance.start == start:
            return live
    raise NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


def _set_mig_mode(gpu: Gpu, handle: Handle, on: bool) -> Answer:
    # pynvml returns this second code instead of raising it.
    activation = pynvml.nvmlDeviceSetMigMode(handle, int(on))
    if activation in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_IN_USE):
        return Answer(is_active=not activation)
    if activation in _NEEDS_REBOOT:
        current, pending = pynvml.nvmlDeviceGetMigMode(_handle_of(gpu))
        if pending == on:
            return Answer(is_active=current == on, needs_reboot=current != on)
    raise NVMLError(activation)


def _mig_device(gpu: Handle, start: int, position: int) -> Handle:
    live = _instance_at(gpu, start)
    try:
        return setup_reader.mig_devices(gpu)[live.id, live.parts[position].id]
    except LookupError:
        raise NVMLError(pynvml.NVML_ERROR_NOT_FOUND) from None


def _create_part(live: setup_reader.LiveInstance, part: ComputeInstanceSpec) -> None:
    profile_id = _choose_profile(live, part.size) if part.profile_id is None else part.profile_id
    if part.start is None or not setup_reader.can_place_parts():
        pynvml.nvmlGpuInstanceCreateComputeInstance(live.handle, profile_id)
        return
    size = optional(_placement_size, live.handle, profile_id) or part.size
    place = pynvml.c_nvmlComputeInstancePlacement_t(part.start, size)
    pynvml.nvmlGpuInstanceCreateComputeInstanceWithPlacement(
        live.handle, profile_id, ctypes.byref(place)
    )


def _choose_profile(live: setup_reader.LiveInstance, size: int) -> int:
    """Pick a profile of that size. From Hopper on, size 1 has a second, with more SMs."""
    fitting = [each for each in setup_reader.part_profiles(live.handle) if each.sliceCount == size]
    if not fitting:
        raise NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    if size == live.instance.compute_slices:
        return int(max(fitting, key=lambda each: each.multiprocessorCount).id)
    return int(max(fitting, key=lambda each: (each.instanceCount, -each.multiprocessorCount)).id)


def _placement_size(instance: Handle, profile_id: int) -> int | None:
    """Read a profile's width, which can exceed its slice count: an H100's 3g is 4 wide."""
    places = (pynvml.c_nvmlComputeInstancePlacement_t * MAX_PLACEMENTS)()
    count = ctypes.c_uint(MAX_PLACEMENTS)
    pynvml.nvmlGpuInstanceGetComputeInstancePossiblePlacements(
        instance, profile_id, places, ctypes.byref(count)
    )
    return int(places[0].size) if count.value else None


def _recovery_action(gpu: Handle) -> int | None:
    with contextlib.suppress(NVMLError):
        (item,) = pynvml.nvmlDeviceGetFieldValues(gpu, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if item.nvmlReturn == pynvml.NVML_SUCCESS:
            return int(item.value.uiVal)
    return None


def _processes(gpu: Handle) -> Iterator[GpuProcess]:
    slices = setup_reader.live_instances(gpu) if is_partitioned(gpu) else ()
    starts = {each.id: each.instance.start for each in slices}
    list_processes = ProcessLists().read
    own = list_processes(COMPUTE, gpu) + (optional(list_processes, GRAPHICS, gpu) or [])
    mps_clients = optional(list_processes, MPS_CLIENTS, gpu) or []
    for listed, are_mps_clients in ((own, False), (mps_clients, True)):
        for each in listed:
            yield GpuProcess(each.pid, starts.get(each.gpuInstanceId), are_mps_clients)
