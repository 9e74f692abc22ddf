"""Reads a GPU's setup. The functions raise NVMLError, those for the layout also without root."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import SLICE_GONE_ERRORS, optional
from gpuwarden.driver.worker.layout import instances_of, placements_of, profile_table, walk_enums
from gpuwarden.driver.worker.library import Handle, has_function, profile_info
from gpuwarden.model.setups import ComputeInstanceSpec, Instance, MigProfile, Setup, Traits

# The modes, and a GPU instance without a compute instance, can change unseen in between.
_PERIOD = 30.0
# By the id of a slice's profile, which decides them.
_PartProfiles = dict[int, list[Any]]
# The present mode and the pending one.
MigModes = Sequence[int]


class _LivePart(NamedTuple):
    start: int
    id: int
    spec: ComputeInstanceSpec
    handle: Handle


class LiveInstance(NamedTuple):
    """A GPU instance that exists now, with the handles that are needed to change it."""

    instance: Instance
    id: int
    handle: Handle
    # In the order of the instance's parts.
    parts: list[_LivePart]


class SetupReader:
    """Keeps reading one GPU's setup, for a reset after it has stopped answering. Never raises."""

    def __init__(self, handle: Handle, clock: Callable[[], float]) -> None:
        self._handle = handle
        self._clock = clock
        self._last: Setup | None = None
        self._due = -math.inf
        self._power_limit: object = None
        self._known: _PartProfiles = {}

    def read(
        self, power_limit: object, mig_modes: MigModes | None, *, layout_changed: bool
    ) -> Setup | None:
        """Return the setup if it has changed, or if `layout_changed`.

        A new enforced `power_limit` prompts a reading.
        """
        last = self._last
        if not (layout_changed or power_limit != self._power_limit or self._clock() >= self._due):
            return None
        self._due, self._power_limit = self._clock() + _PERIOD, power_limit
        # A slice that is destroyed while it is asked cuts its list of profiles short.
        if layout_changed:
            self._known.clear()
        traits = last.traits if last else None
        try:
            self._last = read_setup(self._handle, traits, self._known, mig_modes)
        except NVMLError as error:
            self._known.clear()
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                self._due = -math.inf
        return self._last if layout_changed or self._last != last else None


def read_setup(
    gpu: Handle,
    traits: Traits | None = None,
    known: _PartProfiles | None = None,
    mig_modes: MigModes | None = None,
) -> Setup:
    """Read a GPU's setup. The other arguments spare the calls whose answers are known."""
    current, pending = mig_modes or optional(pynvml.nvmlDeviceGetMigMode, gpu) or (None, None)
    persistence = optional(pynvml.nvmlDeviceGetPersistenceMode, gpu)
    return Setup(
        mig=None if current is None else bool(current),
        mig_pending=None if pending is None else bool(pending),
        instances=tuple(_with_compute_modes(gpu, live_instances(gpu, known))) if current else (),
        persistence=None if persistence is None else bool(persistence),
        # With MIG on, the mode belongs to the slices and cannot be set on the GPU.
        compute_mode=None if current else optional(pynvml.nvmlDeviceGetComputeMode, gpu),
        power_limit=optional(pynvml.nvmlDeviceGetPowerManagementLimit, gpu),
        traits=traits or _read_traits(gpu),
    )


def live_instances(gpu: Handle, known: _PartProfiles | None = None) -> list[LiveInstance]:
    """List the GPU instances in the order of their placements."""
    known = {} if known is None else known
    found, profiles = [], profile_table(gpu)
    if not profiles:  # or a GPU with slices would seem to have none
        raise NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    for profile in profiles:
        for handle in instances_of(gpu, profile):
            info = pynvml.nvmlGpuInstanceGetInfo(handle)
            known[profile.id] = known.get(profile.id) or part_profiles(handle)
            parts = sorted(_parts(handle, known[profile.id]), key=lambda each: each[:2])
            instance = Instance(
                *(profile.name, profile.id, profile.compute_slices),
                *(info.placement.start, info.placement.size),
                parts=tuple(each.spec for each in parts),
            )
            found.append(LiveInstance(instance, info.id, handle, parts))
    return sorted(found, key=lambda each: each.instance.start)


def part_profiles(instance: Handle) -> list[Any]:
    """List the compute instance profiles of a GPU instance."""
    shared_engines = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    function = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    return walk_enums(
        lambda enum: profile_info(function, instance, enum, shared_engines),
        pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT,
    )


def can_place_parts() -> bool:
    """Whether a compute instance can be created at a given place, which came with R525."""
    return has_function("nvmlGpuInstanceCreateComputeInstanceWithPlacement")


def mig_devices(gpu: Handle) -> dict[tuple[int, int], Handle]:
    """Find each MIG device's handle, by the ids of its GPU instance and compute instance."""
    found = {}
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with contextlib.suppress(*SLICE_GONE_ERRORS):
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
            instance_id = pynvml.nvmlDeviceGetGpuInstanceId(device)
            found[instance_id, pynvml.nvmlDeviceGetComputeInstanceId(device)] = device
    return found


def read_profiles(gpu: Handle) -> Iterator[MigProfile]:
    for each in profile_table(gpu):
        places = placements_of(gpu, each)
        starts = tuple(sorted(place.start for place in places))
        size = places[0].size if places else 0
        yield MigProfile(each.name, each.id, each.compute_slices, each.max_instances, size, starts)


def _with_compute_modes(gpu: Handle, instances: list[LiveInstance]) -> Iterator[Instance]:
    devices = optional(mig_devices, gpu) or {}
    for live in instances:
        parts = (
            replace(part.spec, compute_mode=_compute_mode(devices.get((live.id, part.id))))
            for part in live.parts
        )
        yield replace(live.instance, parts=tuple(parts))


def _compute_mode(device: Handle | None) -> int | None:
    try:
        return None if device is None else optional(pynvml.nvmlDeviceGetComputeMode, device)
    except SLICE_GONE_ERRORS:  # older drivers take no MIG device here, and call it invalid
        return None


def _parts(instance: Handle, profiles: list[Any]) -> Iterator[_LivePart]:
    is_placed = can_place_parts()
    for profile in profiles:
        handles = (pynvml.c_nvmlComputeInstance_t * profile.instanceCount)()
        count = ctypes.c_uint()
        pynvml.nvmlGpuInstanceGetComputeInstances(
            instance, profile.id, handles, ctypes.byref(count)
        )
        for handle in handles[: count.value]:
            info = pynvml.nvmlComputeInstanceGetInfo(handle)
            start = info.placement.start
            spec = ComputeInstanceSpec(profile.sliceCount, profile.id, start if is_placed else None)
            yield _LivePart(start, info.id, spec, handle)


def _read_traits(gpu: Handle) -> Traits:
    pci = optional(pynvml.nvmlDeviceGetPciInfo, gpu)
    major, _ = optional(pynvml.nvmlDeviceGetCudaComputeCapability, gpu) or (0, 0)
    virtualisation = optional(pynvml.nvmlDeviceGetVirtualizationMode, gpu)
    # From Hopper on, links do not bear on a reset.
    ends = list(_link_ends(gpu)) if major < 9 else []
    return Traits(
        pci_device_id=pci.pciDeviceId if pci else 0,
        pci_subsystem_id=pci.pciSubSystemId if pci else 0,
        generation=major,
        is_guest=virtualisation == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        is_passthrough=virtualisation == pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
        peers=tuple(sorted({bus_id for bus_id in ends if bus_id})),
        has_switch=None in ends,
    )


def _link_ends(gpu: Handle) -> Iterator[str | None]:
    """Yield the bus id at the far end of each active NVLink, or None for a switch."""
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            if not pynvml.nvmlDeviceGetNvLinkState(gpu, link):
                continue
            kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield None
            else:
                yield pynvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId
        except NVMLError:  # past its last link
            return
