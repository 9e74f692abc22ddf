"""Finds GPUs and slices by the names that people give. An unknown name raises SimError."""

import re

from gpuwarden.sim import SimError
from gpuwarden.sim.state import Gpu, Instance, State


def find_gpu(state: State, name: str) -> Gpu:
    for gpu in state.gpus:
        names = (str(gpu.index), gpu.uuid, gpu.bus_id, gpu.bus_id[4:])
        if name.lower() in (each.lower() for each in names):
            return gpu
    raise SimError(
        f"there is no GPU {name[:100]!r}; give an index from 0 to {len(state.gpus) - 1}, "
        "a UUID or a PCI bus id"
    )


def find_instance(gpu: Gpu, start: int) -> Instance:
    for instance in gpu.instances:
        if instance.start == start:
            return instance
    raise SimError(f"no slice of GPU {gpu.index} starts at {start}; see 'gpuwarden sim show'")


def find_device(state: State, device: str) -> tuple[Gpu, Instance | None]:
    if sliced := re.fullmatch(r"(.+):([0-9]{1,3})", device):
        gpu = find_gpu(state, sliced[1])
        return gpu, find_instance(gpu, int(sliced[2]))
    return find_gpu(state, device), None
