"""The rules of MIG, for the command line and the library alike. A refusal raises SimError."""

import itertools

from gpuwarden.sim import SimError
from gpuwarden.sim.models import MODELS, ComputeProfile, MigProfile
from gpuwarden.sim.state import Gpu, Instance, State

# The driver hands out the lowest free id of a range that depends on the instance's size.
_FIRST_INSTANCE_ID = {12: 0, 8: 0, 6: 1, 4: 1, 3: 3, 2: 3, 1: 7}


def add_instance(state: State, gpu: Gpu, profile: str, start: int) -> Instance:
    ids = itertools.count(_FIRST_INSTANCE_ID[_fitting_profile(gpu, profile, start).size])
    gi = next(gi for gi in ids if all(each.gi != gi for each in gpu.instances))
    gpu.instances.append(Instance(gi=gi, profile=profile, start=start, serial=state.next_serial()))
    return gpu.instances[-1]


def add_compute_instance(
    gpu: Gpu, instance: Instance, profile: ComputeProfile, start: int | None = None
) -> int:
    """Create a compute instance, at `start` if that is given, and return where it begins."""
    room = gpu.profile_of(instance).compute_slices
    taken = {
        first + step
        for first, _ in instance.parts
        for step in range(gpu.compute_profile_at(instance, first).span)
    }
    free = [
        each
        for each in profile.starts
        if start in (None, each) and taken.isdisjoint(range(each, each + profile.span))
    ]
    if not free:
        raise SimError(f"{instance.profile} holds 0 to {room} compute instances")
    # The driver takes the place that leaves the most slices to others.
    placed = min(free, key=lambda each: min(profile.span, room - each))
    used_slots = {slot for each in gpu.instances for slot in each.slots}
    instance.slots.append(next(slot for slot in itertools.count() if slot not in used_slots))
    instance.parts.append((placed, profile.slices))
    if profile.is_large:
        instance.large_parts.append(placed)
    return placed


def remove_compute_instance(instance: Instance, start: int) -> None:
    position = [first for first, _ in instance.parts].index(start)
    del instance.slots[position], instance.parts[position]
    instance.large_parts = [each for each in instance.large_parts if each != start]
    instance.compute_modes.pop(start, None)
    instance.loads = []


def _fitting_profile(gpu: Gpu, name: str, start: int) -> MigProfile:
    profiles = {profile.name: profile for profile in gpu.model.profiles}
    if name not in profiles:
        raise SimError(
            f"{gpu.model.name} has no profile {name[:100]!r}; it has {', '.join(profiles)}"
        )
    profile = profiles[name]
    if start not in profile.starts:
        starts = ", ".join(map(str, profile.starts))
        raise SimError(f"{name} cannot start at {start}; it can at {starts}")
    for other in gpu.instances:
        if start < other.start + gpu.profile_of(other).size and other.start < start + profile.size:
            raise SimError(f"{other.profile} at {other.start} is in the way; remove it first")
    if "+me" in name and any("+me" in other.profile for other in gpu.instances):
        raise SimError("a GPU holds 1 slice with the media engines at most; choose another profile")
    with_engines = [e for e in (name, *(e.profile for e in gpu.instances)) if not e.endswith("-me")]
    if len(with_engines) > 1 and any(each.endswith("+me.all") for each in with_engines):
        raise SimError("+me.all takes every media engine; choose -me profiles beside it")
    if sum(other.profile == name for other in gpu.instances) >= profile.max_count:
        raise SimError(f"a GPU holds {profile.max_count} of {name} at most; choose another profile")
    return profile


def set_mig(state: State, gpu: Gpu, on: bool) -> None:
    if not gpu.model.profiles:
        with_mig = ", ".join(kind for kind, model in MODELS.items() if model.profiles)
        raise SimError(f"{gpu.model.name} has no MIG; these have: {with_mig}")
    gpu.mig_pending = None
    if gpu.mig == on:
        return
    if gpu.instances:
        raise SimError(f"GPU {gpu.index} still has slices; remove them first")
    gpu.mig, gpu.loads = on, []
    if state.unstable_minors:
        taken = {gpu.index, *(each.minor for each in state.gpus)}
        gpu.minor = next(minor for minor in itertools.count() if minor not in taken)
        gpu.attachment += 1
