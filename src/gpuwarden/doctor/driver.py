"""Findings about the driver, and what the agent's user or container lacks."""

import os
from collections.abc import Iterator
from pathlib import Path

from gpuwarden.agent import notices
from gpuwarden.agent.settings import Settings
from gpuwarden.agent.view import AgentView
from gpuwarden.base.threads import in_thread
from gpuwarden.host import procfs
from gpuwarden.host.driver_users import list_processes
from gpuwarden.model.devices import MINIMUM_DRIVER
from gpuwarden.model.diagnosis import (
    SEE_LOG,
    WAIT_FOR_REPAIR,
    Area,
    Finding,
    Level,
    finding_of,
    from_notices,
)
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


def about_driver(view: AgentView) -> Iterator[Finding]:
    """Say whether the driver answers, and whether workers have failed."""
    status, driver = view.status, view.snapshot.driver
    if status.simulated:
        text = f"the GPUs are simulated, in {view.settings.simulation}"
        remedy = "to use the real GPUs, leave out --demo and unset GPUWARDEN_SIM"
        yield Finding(Level.NOTE, Area.DRIVER, text, remedy)
    if not status.from_agent:
        text = "no agent was found, so this command read the GPUs directly, with your rights"
        yield Finding(Level.NOTE, Area.DRIVER, text, "if an agent is running, give its --state-dir")
    library = "DCGM" if view.settings.dcgm_only else "NVML"
    if driver and driver.up:
        version = status.driver_version or "of unknown version"
        text = f"{library} answers, with driver {version} (GPUs watched: {len(status.gpus)})"
        yield Finding(Level.OK, Area.DRIVER, text)
        if is_older(status.driver_version, MINIMUM_DRIVER):
            text = f"driver {version} is too old, so values may be missing and repairs refused"
            yield Finding(Level.PROBLEM, Area.DRIVER, text, f"install R{MINIMUM_DRIVER} or later")
    else:
        # The agent stays ready while a repair has closed the driver.
        level, remedy = (
            (Level.PROBLEM, SEE_LOG) if view.page.not_ready else (Level.NOTE, WAIT_FOR_REPAIR)
        )
        yield finding_of(level, Area.DRIVER, f"{library}: {status.problem}", remedy)
    if (workers := driver and driver.worker) and workers.abandoned:
        text = f"killed worker processes are stuck in the driver ({workers.abandoned} of them)"
        yield Finding(Level.PROBLEM, Area.DRIVER, text, "drain the node and reboot it")
    if workers and workers.restarts:
        text = f"the agent had to replace its worker process (restarts: {workers.restarts})"
        yield Finding(Level.NOTE, Area.DRIVER, text, SEE_LOG)


def is_older(version: str | None, branch: int) -> bool:
    """Whether a driver's version is known, and from before that branch."""
    own = (version or "").partition(".")[0]
    return own.isdecimal() and int(own) < branch


def about_rights(view: AgentView) -> Iterator[Finding]:
    """Say what the agent is not allowed to see or do on this node."""
    settings = view.settings
    yield Finding(Level.OK, Area.RIGHTS, f"the agent runs as user {os.geteuid()}")
    if settings.dcgm_only:
        return
    yield from from_notices(Area.RIGHTS, notices.about_rights(view.snapshot.devices))
    if not view.sees_all_processes:
        text = (
            "the agent cannot see all of the host's processes, so it may miss each owner's use of "
            "a shared device, and use without an allocation"
        )
        yield Finding(Level.NOTE, Area.RIGHTS, text, "run it as root, and give its pod hostPID")
    if not settings.simulation and not procfs.may_administer():
        level = Level.PROBLEM if settings.repair.auto_reset else Level.NOTE
        text = "the agent has no right to reset a GPU or change a MIG layout"
        yield Finding(level, Area.RIGHTS, text, "for repairs, run it as root with CAP_SYS_ADMIN")


async def about_container(view: AgentView) -> list[Finding]:
    """Say which of the driver's files the agent's container was not given."""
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
