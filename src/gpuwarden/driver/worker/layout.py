"""Reads a GPU's MIG layout, again in each cycle."""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pynvml
from msgspec import Struct
from msgspec.structs import replace
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import SLICE_GONE_ERRORS, optional
from gpuwarden.driver.worker.library import Handle, profile_info
from gpuwarden.model.devices import ComputeInstance, Placement, Slice

_MORE_THAN_ANY_PROFILE_ENUM = 64
MAX_PLACEMENTS = 64
_WITH_MEDIA_ENGINES = (
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1,
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE_REV1,
)
# "NVIDIA H200 MIG 1c.3g.71gb" is a small compute instance in a 3g.71gb.
_PROFILE_IN_NAME = re.compile(r"MIG (\d+c\.)?(\S+)$")


class Profile(NamedTuple):
    """A GPU instance profile, as the driver describes it."""

    id: int
    name: str
    compute_slices: int
    max_instances: int
    mebibytes: int
    multiprocessors: int


class Signature(Struct, frozen=True, gc=False, cache_hash=True):
    """All that NVML offers to tell two slices apart. Ids, UUIDs and handles are each reused."""

    instance_id: int
    uuids: tuple[str, ...]
    names: tuple[str, ...]


class LiveSlice(Struct, frozen=True, gc=False):
    """A slice that exists now, with its handles."""

    signature: Signature
    slice: Slice
    # One for each compute instance.
    handles: tuple[Handle, ...]


def walk_enums(describe: Callable[[int], Any], known: int) -> list[Any]:
    """Describe each profile enum that applies. A driver may have more than `known`."""
    found = []
    for enum in range(_MORE_THAN_ANY_PROFILE_ENUM):
        try:
            found.append(optional(describe, enum))
        except pynvml.NVMLError_InvalidArgument:
            if enum >= known:  # below that, it may only be a gap
                break
    return [each for each in found if each is not None]


def profile_table(gpu: Handle) -> list[Profile]:
    """List the GPU's profiles in the order of their enums, which are not their ids."""

    def describe(enum: int) -> Profile:
        info = profile_info(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, enum)
        name = getattr(info, "name", "").removeprefix("MIG ")
        if not name:  # R470 reports none
            suffix = "+me" if enum in _WITH_MEDIA_ENGINES else ""
            name = _name_from_sizes(info.sliceCount, info.memorySizeMB) + suffix
        return Profile(
            *(info.id, name, info.sliceCount, info.instanceCount),
            *(info.memorySizeMB, info.multiprocessorCount),
        )

    return walk_enums(describe, pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)


def _name_from_sizes(compute_slices: int, mebibytes: int) -> str:
    return f"{compute_slices}g.{math.ceil(mebibytes / 1024)}gb"


def instances_of(gpu: Handle, profile: Profile) -> list[Handle]:
    instances = (pynvml.c_nvmlGpuInstance_t * profile.max_instances)()
    count = ctypes.c_uint()
    pynvml.nvmlDeviceGetGpuInstances(gpu, profile.id, instances, ctypes.byref(count))
    return list(instances[: count.value])


def placements_of(gpu: Handle, profile: Profile) -> list[Any]:
    places = (pynvml.c_nvmlGpuInstancePlacement_t * MAX_PLACEMENTS)()
    count = ctypes.c_uint(MAX_PLACEMENTS)
    pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, profile.id, places, ctypes.byref(count))
    return list(places[: count.value])


def compute_slice_count(max_devices: int, profiles: list[Profile]) -> int:
    return max([max_devices, *(profile.compute_slices for profile in profiles)])


def id_and_name(device: Handle) -> tuple[int, str]:
    """Read a MIG device's instance id and name."""
    instance_id = pynvml.nvmlDeviceGetGpuInstanceId(device)
    return instance_id, optional(pynvml.nvmlDeviceGetName, device) or ""


class Layout:
    """Scans one GPU's slices while MIG stays on. Raises NVMLError if the GPU does not answer."""

    def __init__(self, gpu: Handle) -> None:
        self._gpu = gpu
        self._slots: int = pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
        self._profiles: list[Profile] = []
        self._memory_slots: int | None = None
        self._known: dict[Signature, Slice] = {}
        # Those whose description lacks something that may come with another try.
        self._incomplete: set[Signature] = set()
        # The names of profiles whose compute instance comes in two sizes under one name.
        self._of_two_sizes: set[str] = set()

    def scan(self) -> tuple[list[LiveSlice], int | None]:
        """Return the slices that exist now, and an error code if some may be missing."""
        members: dict[int, list[tuple[str, str, Handle, int]]] = {}
        problem = None
        for slot in range(self._slots):
            try:
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self._gpu, slot)
                instance_id, name = id_and_name(handle)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                members.setdefault(instance_id, []).append((uuid, name, handle, slot))
            except NVMLError as error:
                problem = problem if isinstance(error, SLICE_GONE_ERRORS) else error.value
        found = []
        for instance_id, group in sorted(members.items()):
            uuids, names, handles, indexes = zip(*group, strict=True)
            signature = Signature(instance_id, uuids, names)
            part = self._known.get(signature)
            if part is None or signature in self._incomplete:
                part = self._describe(signature, handles)
            elif part.profile in self._of_two_sizes:
                part = _with_current_size(part, handles[0])
            if part.device_indexes != indexes:
                part = replace(part, device_indexes=indexes)
            found.append(LiveSlice(signature, part, handles))
        self._known = {live.signature: live.slice for live in found}
        self._incomplete &= self._known.keys()
        return found, problem

    def forget(self, signature: Signature) -> None:
        self._known.pop(signature, None)

    def dcgm_numbers(self, gpu_index: int) -> dict[int, int]:
        """Number the instance ids as DCGM does: by profile, then in NVML's order."""
        try:
            handles = (e for profile in self._profiles for e in instances_of(self._gpu, profile))
            order = [pynvml.nvmlGpuInstanceGetInfo(each).id for each in handles]
        except NVMLError:
            order = []
        if not order:  # NVML's order is privileged; instance ids are the nearest thing
            rank = {profile.name: position for position, profile in enumerate(self._profiles)}
            parts = sorted(self._known.values(), key=lambda part: rank.get(part.profile, 0))
            order = [part.instance_id for part in parts]
        return {number: gpu_index * self._slots + place for place, number in enumerate(order)}

    def _describe(self, signature: Signature, handles: Sequence[Handle]) -> Slice:
        """Describe a slice as far as NVML answers. It exists whichever of these calls fails."""
        self._incomplete.discard(signature)

        def ask(function: Callable[..., Any], *args: Any) -> Any:
            try:
                return optional(function, *args)
            except NVMLError:
                self._incomplete.add(signature)
                return None

        self._profiles = self._profiles or ask(profile_table, self._gpu) or []
        placement = ask(self._placement, signature.instance_id)
        profile = next(
            (each for each in self._profiles if placement and each.id == placement.profile_id), None
        )
        attributes = [ask(pynvml.nvmlDeviceGetAttributes, handle) for handle in handles]
        if profile:
            name, size, memory = profile.name, profile.compute_slices, profile.mebibytes
        else:
            named = _PROFILE_IN_NAME.search(signature.names[0])
            name = named[2] if named else ""
            size = attributes[0].gpuInstanceSliceCount if attributes[0] else 0
            memory = attributes[0].memorySizeMB if attributes[0] else 0
        total = next((each.multiprocessors for each in self._profiles if each.name == name), None)
        usable = sum(each.multiprocessorCount for each in attributes) if all(attributes) else None
        if size == 1 and total and total > min(each.multiprocessors for each in self._profiles):
            self._of_two_sizes.add(name)
        share = size / compute_slice_count(self._slots, self._profiles) if size else None
        members = tuple(
            ComputeInstance(ask(pynvml.nvmlDeviceGetComputeInstanceId, handle), _prefix(own) + name)
            for handle, own in zip(handles, signature.names, strict=True)
        )
        for_dcgm = _name_from_sizes(size, memory) if size and memory else ""
        if placement and self._profiles and not self._memory_slots:
            self._memory_slots = ask(self._count_memory_slots)
        return Slice(
            *(signature.instance_id, signature.uuids, name, share, placement),
            *(members, for_dcgm, self._memory_slots, total or None, usable or None),
        )

    def _count_memory_slots(self) -> int | None:
        largest = max(self._profiles, key=lambda profile: profile.compute_slices)
        places = placements_of(self._gpu, largest)
        return max((place.start + place.size for place in places), default=None)

    def _placement(self, instance_id: int) -> Placement:
        instance = pynvml.nvmlDeviceGetGpuInstanceById(self._gpu, instance_id)
        info = pynvml.nvmlGpuInstanceGetInfo(instance)
        return Placement(info.profileId, info.placement.start, info.placement.size)


def _with_current_size(part: Slice, handle: Handle) -> Slice:
    """Read the SM count again, since the signature is the same for both sizes."""
    try:
        usable = pynvml.nvmlDeviceGetAttributes(handle).multiprocessorCount or None
    except NVMLError:
        usable = None
    is_same = usable == part.usable_multiprocessors
    return part if is_same else replace(part, usable_multiprocessors=usable)


def _prefix(name: str) -> str:
    named = _PROFILE_IN_NAME.search(name)
    return (named and named[1]) or ""
