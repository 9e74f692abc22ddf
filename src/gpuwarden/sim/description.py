"""The machine as `gpuwarden sim show` prints it."""

from typing import Any

from gpuwarden.sim import faults
from gpuwarden.sim.state import Gpu, Instance, State


def describe(state: State) -> dict[str, Any]:
    return {"gpus": [_describe(gpu) for gpu in state.gpus], "faults": faults.of_node(state)}


def _describe(gpu: Gpu) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "minor": gpu.minor,
        "uuid": gpu.uuid,
        "resets": gpu.resets,
        "model": gpu.kind,
        "pci_bus_id": gpu.bus_id,
        "mig": gpu.mig,
        "mig_pending": gpu.pending_mode,
        "persistence": gpu.persistence,
        "compute_mode": gpu.compute_mode,
        "power_limit": gpu.power_limit,
        "changes": gpu.changes,
        "load": gpu.ratio,
        "faults": faults.of_gpu(gpu),
        "slices": [_describe_slice(gpu, e) for e in sorted(gpu.instances, key=lambda e: e.start)],
    }


def _describe_slice(gpu: Gpu, instance: Instance) -> dict[str, Any]:
    profile, starts = gpu.profile_of(instance), sorted(dict(instance.parts))
    return {
        "profile": instance.profile,
        "profile_id": profile.id,
        "start": instance.start,
        "size": profile.size,
        "gi": instance.gi,
        "uuid": gpu.mig_uuid(instance) if instance.slots else None,
        "compute_instances": sorted(instance.parts),
        "multiprocessors": [gpu.compute_profile_at(instance, e).multiprocessors for e in starts],
        "compute_modes": [instance.compute_modes.get(each, 0) for each in starts],
        "load": instance.ratio,
    }
