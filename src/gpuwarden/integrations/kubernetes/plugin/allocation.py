"""Works out the variables, mounts and device nodes that a container gets with its devices."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpuwarden.host import procfs
from gpuwarden.integrations.kubernetes.plugin.messages import api
from gpuwarden.integrations.kubernetes.plugin.offers import Allocatable, Offers
from gpuwarden.integrations.kubernetes.settings import AllocateBy, PluginSettings, Sharing
from gpuwarden.model import catalogue

_NEEDED_NODES = ("nvidiactl", "nvidia-uvm")
_OPTIONAL_NODES = ("nvidia-uvm-tools", "nvidia-modeset")
_DRIVER_IN_CONTAINER = "/usr/local/nvidia"


class AllocationError(Exception):
    """The devices cannot be allocated. The kubelet puts the message into the pod's status."""


def allocate(ids: Sequence[str], offers: Offers, settings: PluginSettings) -> Any:
    """Answer one container's request. Reads the driver's files, and raises AllocationError."""
    for name in ids:
        if name not in offers:
            raise AllocationError(f"there is no device {name[:80]!r} here; create the pod again")
        if obstacle := offers[name].obstacle:
            raise AllocationError(f"{name} cannot be allocated: {obstacle}; create the pod again")
    targets = list({offers[name].target.uuid: offers[name].target for name in ids}.values())
    response = api.ContainerAllocateResponse()
    # "void" keeps NVIDIA's runtime from obeying an image that asks for all GPUs.
    uuids = [each.uuid for each in targets if settings.allocate_by is AllocateBy.ENVVAR]
    response.variables.add(name="NVIDIA_VISIBLE_DEVICES", value=",".join(uuids) or "void")
    if settings.allocate_by is AllocateBy.CDI:
        for target in targets:
            response.cdi_devices.add(name=f"{settings.cdi_kind}={target.uuid}")
    elif settings.allocate_by is AllocateBy.NODES:
        for name in dict.fromkeys(_nodes(targets, settings.host_root)):
            response.nodes.add(inside=f"/dev/{name}", outside=f"/dev/{name}", rights="rw")
    if settings.driver_dir:
        response.mounts.add(
            inside=_DRIVER_IN_CONTAINER, outside=str(settings.driver_dir), read_only=True
        )
    if settings.sharing is Sharing.MPS and targets:
        _add_mps(response, targets, len(set(ids)), settings)
    return response


def _nodes(targets: Sequence[Allocatable], host_root: Path) -> list[str]:
    """Return the device nodes below /dev. Not cached, since minors and instance ids change."""
    needed = list(_NEEDED_NODES)
    for target in targets:
        if target.device.gpu.minor is None:
            raise AllocationError(
                f"NVML reports no device file for {target.uuid}; see the agent's log"
            )
        needed += [f"nvidia{target.device.gpu.minor}", *_capability_nodes(target, host_root)]
    for name in needed:
        if not (host_root / "dev" / name).exists():
            raise AllocationError(
                f"{host_root / 'dev' / name} does not exist; run nvidia-modprobe on the node, and "
                "give the agent the host's /dev"
            )
    return needed + [name for name in _OPTIONAL_NODES if (host_root / "dev" / name).exists()]


def _capability_nodes(target: Allocatable, host_root: Path) -> Iterator[str]:
    if not (target.device.slice and target.member):
        return
    minor, instance = target.device.gpu.minor, f"gi{target.device.slice.instance_id}"
    for part in (instance, f"{instance}/ci{target.member.id}"):
        number = procfs.capability_minor(host_root, f"gpu{minor}", part)
        if number is None:
            raise AllocationError(
                f"the driver has no capability file for {target.uuid}; give the agent the host's "
                "/proc/driver"
            )
        yield f"nvidia-caps/nvidia-cap{number}"


def _add_mps(
    response: Any, targets: Sequence[Allocatable], parts: int, settings: PluginSettings
) -> None:
    if len(targets) > 1:
        raise AllocationError(
            "MPS limits apply to one device, but these replicas are on several; request fewer"
        )
    memory = targets[0].device.readings.values.get(catalogue.MEMORY_TOTAL)
    if not isinstance(memory, int | float):
        raise AllocationError(
            f"the memory of {targets[0].uuid} is unknown, so MPS cannot divide it"
        )
    pipes = str(settings.mps_pipe_dir)
    response.mounts.add(inside=pipes, outside=pipes)
    for name, value in {
        "PIPE_DIRECTORY": pipes,
        "ACTIVE_THREAD_PERCENTAGE": str(100 * parts // settings.replicas),
        "PINNED_DEVICE_MEM_LIMIT": f"0={int(memory) * parts // settings.replicas // 2**20}M",
    }.items():
        response.variables.add(name=f"CUDA_MPS_{name}", value=value)
