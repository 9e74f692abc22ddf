"""Tells the programs that keep the driver open from the work that a reset waits for."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.owners import KUBELET, SLURM
from gpuwarden.model.snapshot import Device

# One hook serves the server and its control daemon.
MPS = "nvidia-cuda-mps"
DRA_DRIVER = "gpu-kubelet-plugin"
FABRIC_MANAGER = "nv-fabricmanager"

# The reset itself deals with these.
_PART_OF_THE_DRIVER = ("nvidia-persistenced", FABRIC_MANAGER)
_NEVER_WORK = (
    *(MPS, DRA_DRIVER, "nvidia-device-plugin", "nvidia-gpu-device-plugin", "gpu-feature-discovery"),
    *("nv-hostengine", "dcgm-exporter", "Xorg", "Xwayland"),
)


class Users(NamedTuple):
    # By the name that a hook for them has.
    clients: dict[str, list[int]]
    work: list[NamedProcess]


def is_named(process: NamedProcess, name: str) -> bool:
    return process.name.startswith(name) or _is_exactly(process, name)


def _is_exactly(process: NamedProcess, name: str) -> bool:
    """Its own name may have been cut."""
    return process.name == name or (len(process.name) == 15 and name.startswith(process.name))


def sort_users(
    processes: Sequence[NamedProcess],
    devices: Sequence[Device],
    computing: Collection[int],
    hooks: Collection[str],
) -> Users:
    """`devices` are those of the targets, and `computing` the PIDs that NVML lists on them."""
    minors = {device.gpu.minor for device in devices}
    owners = [(owner.source, dict(owner.labels)) for each in devices for owner in each.owners]
    has_pod = any(source == KUBELET for source, _ in owners)
    jobs = {labels["job_id"] for source, labels in owners if source == SLURM}
    workplaces = {each.origin for each in processes if each.pid in computing}
    users = Users({}, [])
    for each in processes:
        is_relevant = each.minors & minors or each.pid in computing
        if not is_relevant or any(is_named(each, name) for name in _PART_OF_THE_DRIVER):
            continue
        known = next((name for name in _NEVER_WORK if is_named(each, name)), None)
        origin = each.origin
        # A pod that has the targets alone goes with them. A monitor has every GPU open.
        goes_with_its_owner = (
            origin.job in jobs
            or ((origin.pod_uid or origin.job) and origin in workplaces)
            or ((origin.job or (origin.pod_uid and has_pod)) and each.minors <= minors)
        )
        if not known and (each.pid in computing or goes_with_its_owner):
            users.work.append(each)
        else:
            hook = next((name for name in hooks if _is_exactly(each, name)), each.name)
            users.clients.setdefault(known or hook, []).append(each.pid)
    return users
