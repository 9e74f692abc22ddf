"""Findings about what the agent's container lacks: GPUs, a MIG capability or a socket."""

import os
from collections.abc import Iterator
from pathlib import Path

from gpuwarden.agent.settings import Settings
from gpuwarden.agent.view import AgentView
from gpuwarden.base.threads import in_thread
from gpuwarden.host import procfs
from gpuwarden.host.driver_users import list_processes
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.repair.clients import is_named

_TIMEOUT = 10.0
# NVIDIA's container toolkit sets this in each container that it prepares through CDI.
_CDI_VARIABLE = "NVIDIA_CTK_LIBCUDA_DIR"
_MONITOR_MINOR = 2
_PERSISTENCED = "nvidia-persistenced"
_USE_MANAGEMENT_DEVICE = (
    "create the node's management CDI specification (see docs/helm.md), and set the chart's "
    "driver.managementDevice, or NVIDIA_VISIBLE_DEVICES=management.nvidia.com/gpu=all"
)


async def about_container(view: AgentView) -> list[Finding]:
    if view.settings.dcgm_only:
        return []
    try:
        return await in_thread(lambda: list(_examine(view)), _TIMEOUT)
    except OSError as error:
        text = f"the agent could not check its container's access to the driver: {error.strerror}"
        return [Finding(Level.NOTE, Area.RIGHTS, text, "see the kernel log")]


def _examine(view: AgentView) -> Iterator[Finding]:
    root = view.settings.simulation or Path("/")
    if _CDI_VARIABLE in os.environ:
        yield from _about_hidden_gpus(view, root)
        yield from _about_capability(view, root)
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        yield from _about_persistenced(view.settings, root)


def _about_hidden_gpus(view: AgentView, root: Path) -> Iterator[Finding]:
    read = {device.gpu.uuid for device in view.snapshot.devices if device.up}
    hidden = [
        gpu.uuid or gpu.pci_bus_id
        for gpu in procfs.driver_gpus(view.settings.driver_root)
        if gpu.minor is not None
        and gpu.uuid not in read
        and view.settings.devices.concerns(gpu)
        and not (root / f"dev/nvidia{gpu.minor}").exists()
    ]
    if hidden:
        text = (
            f"the container was not given {', '.join(hidden)}: since release 1.18, NVIDIA's "
            "container toolkit leaves out a MIG GPU that has no slice when the container starts"
        )
        yield Finding(Level.NOTE, Area.RIGHTS, text, _USE_MANAGEMENT_DEVICE)


def _about_capability(view: AgentView, root: Path) -> Iterator[Finding]:
    slices = [each.slice for each in view.snapshot.devices if each.up and each.slice]
    if all(each.placement for each in slices) or not os.environ.get("NVIDIA_MIG_MONITOR_DEVICES"):
        return
    minor = procfs.mig_minors(view.settings.driver_root).get("monitor", _MONITOR_MINOR)
    if not os.access(root / f"dev/nvidia-caps/nvidia-cap{minor}", os.R_OK):
        text = (
            "NVIDIA_MIG_MONITOR_DEVICES is set, but the container lacks the mig/monitor "
            "capability: NVIDIA's container toolkit 1.18.0 to 1.20.0 ignores that variable"
        )
        remedy = f"upgrade the toolkit, or {_USE_MANAGEMENT_DEVICE}"
        yield Finding(Level.PROBLEM, Area.RIGHTS, text, remedy)


def _about_persistenced(settings: Settings, root: Path) -> Iterator[Finding]:
    socket = f"var/run/{_PERSISTENCED}/socket"
    if (root / socket).exists():
        return
    processes = list_processes(settings.host_root, settings.simulation)
    if any(is_named(each, _PERSISTENCED) for each in processes):
        text = (
            f"{_PERSISTENCED} is running but the pod lacks /{socket}, so persistence mode reads "
            "as off and a reset fails"
        )
        level = Level.PROBLEM if settings.repair.auto_reset else Level.NOTE
        yield Finding(level, Area.RIGHTS, text, "mount that socket's folder, or recreate the pod")
