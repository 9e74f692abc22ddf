"""Separates running work, which a repair waits for, from programs that only have a GPU open."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.snapshot import Device

# One hook serves the server and its control daemon.
MPS = "nvidia-cuda-mps"
PERSISTENCED = "nvidia-persistenced"
FABRIC_MANAGER = "nv-fabricmanager"

# The reset itself deals with these.
_PART_OF_THE_DRIVER = (PERSISTENCED, FABRIC_MANAGER)
_NEVER_WORK = (
    *(MPS, "gpu-kubelet-plugin", "nvidia-device-plugin", "nvidia-gpu-device-plugin"),
    *("gpu-feature-discovery", "nv-hostengine", "dcgm-exporter", "Xorg", "Xwayland"),
)


class Users(NamedTuple):
    """The processes that have the GPUs of a repair open."""

    # The PIDs of programs that a hook has to stop, by the name of that hook.
    clients: dict[str, list[int]]
    work: list[NamedProcess]


def is_named(process: NamedProcess, name: str) -> bool:
    return process.name.startswith(name) or _is_exactly(process, name)


def _is_exactly(process: NamedProcess, name: str) -> bool:
    """Compare the names, allowing for the kernel's cut at 15 bytes."""
    return process.name == name or (len(process.name) == 15 and name.startswith(process.name))


def sort_users(
    processes: Sequence[NamedProcess],
    devices: Sequence[Device],
    computing: Collection[int],
    hooks: Collection[str],
) -> Users:
    """Sort the users of `devices`. `computing` has the PIDs that NVML lists on them."""
    minors = {device.gpu.minor for device in devices}
    owners = [dict(e.labels) for device in devices for e in device.owners if e.is_allocation]
    has_pod = any("pod" in labels for labels in owners)
    jobs = {labels["job_id"] for labels in owners if "job_id" in labels}
    busy_origins = {each.origin for each in processes if each.pid in computing}
    users = Users({}, [])
    for each in processes:
        is_relevant = each.minors & minors or each.pid in computing
        if not is_relevant or any(is_named(each, name) for name in _PART_OF_THE_DRIVER):
            continue
        known = next((name for name in _NEVER_WORK if is_named(each, name)), None)
        origin = each.origin
        # A pod that has only these GPUs open ends with their owner. A monitor has all GPUs open.
        ends_with_its_owner = (
            origin.job in jobs
            or ((origin.pod_uid or origin.job) and origin in busy_origins)
            or ((origin.job or (origin.pod_uid and has_pod)) and each.minors <= minors)
        )
        if not known and (each.pid in computing or ends_with_its_owner):
            users.work.append(each)
        else:
            hook = next((name for name in hooks if _is_exactly(each, name)), each.name)
            users.clients.setdefault(known or hook, []).append(each.pid)
    return users
