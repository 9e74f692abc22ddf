"""What a container gets with its devices."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpuwarden.host import procfs
from gpuwarden.integrations.kubernetes.plugin.messages import api
from gpuwarden.integrations.kubernetes.plugin.offers import Offers, Unit
from gpuwarden.integrations.kubernetes.plugin.settings import AllocateBy, PluginSettings, Sharing
from gpuwarden.model import catalogue

_NEEDED_NODES = ("nvidiactl", "nvidia-uvm")
_OPTIONAL_NODES = ("nvidia-uvm-tools", "nvidia-modeset")
_DRIVER_IN_CONTAINER = "/usr/local/nvidia"


class RefusedError(Exception):
    """The message ends up in the pod's status."""


def grant(ids: Sequence[str], offers: Offers, settings: PluginSettings) -> Any:
    """Raises RefusedError. This reads the driver's files, which can block."""
    for name in ids:
        if name not in offers:
            raise RefusedError(f"there is no device {name[:80]!r} here; create the pod again")
        if obstacle := offers[name].obstacle:
            raise RefusedError(f"{name} is not handed out: {obstacle}; create the pod again")
    units = list({offers[name].unit.uuid: offers[name].unit for name in ids}.values())
    answer = api.Grant()
    # "void" keeps NVIDIA's runtime from obeying an image that asks for all GPUs.
    visible = (
        ",".join(unit.uuid for unit in units) if settings.handover is AllocateBy.ENVVAR else ""
    )
    answer.variables.add(name="NVIDIA_VISIBLE_DEVICES", value=visible or "void")
    if settings.handover is AllocateBy.CDI:
        for unit in units:
            answer.cdi_devices.add(name=f"{settings.cdi_kind}={unit.uuid}")
    elif settings.handover is AllocateBy.NODES:
        for name in dict.fromkeys(_nodes(units, settings.host_root)):
            answer.nodes.add(inside=f"/dev/{name}", outside=f"/dev/{name}", rights="rw")
    if settings.driver_dir:
        answer.mounts.add(
            inside=_DRIVER_IN_CONTAINER, outside=str(settings.driver_dir), read_only=True
        )
    if settings.sharing is Sharing.MPS and units:
        _add_mps(answer, units, len(set(ids)), settings)
    return answer


def _nodes(units: Sequence[Unit], host_root: Path) -> Iterator[str]:
    """Worked out for each request, since minors and instance ids change."""
    needed = list(_NEEDED_NODES)
    for unit in units:
        if unit.device.gpu.minor is None:
            raise RefusedError(f"NVML does not tell the device file of {unit.uuid}; see the log")
        needed += [f"nvidia{unit.device.gpu.minor}", *_capability_nodes(unit, host_root)]
    for name in needed:
        if not (host_root / "dev" / name).exists():
            raise RefusedError(
                f"{host_root / 'dev' / name} does not exist; run nvidia-modprobe on the node, and "
                "give the agent the host's /dev"
            )
    yield from needed
    yield from (name for name in _OPTIONAL_NODES if (host_root / "dev" / name).exists())


def _capability_nodes(unit: Unit, host_root: Path) -> Iterator[str]:
    if not (unit.device.slice and unit.member):
        return
    minor, instance = unit.device.gpu.minor, f"gi{unit.device.slice.instance_id}"
    for part in (instance, f"{instance}/ci{unit.member.id}"):
        number = procfs.capability_minor(host_root, f"gpu{minor}", part)
        if number is None:
            raise RefusedError(
                f"the driver has no capability file for {unit.uuid}; give the agent the host's "
                "/proc/driver"
            )
        yield f"nvidia-caps/nvidia-cap{number}"


def _add_mps(answer: Any, units: Sequence[Unit], parts: int, settings: PluginSettings) -> None:
    if len(units) > 1:
        raise RefusedError("MPS limits hold for one device, and these are several; ask for fewer")
    memory = units[0].device.readings.values.get(catalogue.MEMORY_TOTAL)
    if not isinstance(memory, int | float):
        raise RefusedError(f"the memory of {units[0].uuid} is unknown, so it cannot be divided")
    pipes = str(settings.mps_pipe_dir)
    answer.mounts.add(inside=pipes, outside=pipes)
    for name, value in {
        "PIPE_DIRECTORY": pipes,
        "ACTIVE_THREAD_PERCENTAGE": str(100 * parts // settings.replicas),
        "PINNED_DEVICE_MEM_LIMIT": f"0={int(memory) * parts // settings.replicas // 2**20}M",
    }.items():
        answer.variables.add(name=f"CUDA_MPS_{name}", value=value)
