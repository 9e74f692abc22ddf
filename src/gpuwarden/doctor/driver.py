"""Findings about the driver, the agent's rights, and the GPUs."""

import os
from collections import defaultdict
from collections.abc import Iterator

from gpuwarden.agent import notices
from gpuwarden.agent.view import AgentView
from gpuwarden.doctor.wording import SEE_LOG, from_notices, titles
from gpuwarden.host.procfs import may_administer
from gpuwarden.model.devices import MINIMUM_DRIVER, Gpu
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.health import Action
from gpuwarden.model.snapshot import Device, distinct_issues

_WAIT = "wait until the repair has ended"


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
        branch = version.partition(".")[0]
        if branch.isdecimal() and int(branch) < MINIMUM_DRIVER:
            text = f"driver {version} is too old, so values may be missing and repairs refused"
            yield Finding(Level.PROBLEM, Area.DRIVER, text, f"install R{MINIMUM_DRIVER} or later")
    else:
        # The agent stays ready while a repair has closed the driver.
        level, remedy = (Level.PROBLEM, SEE_LOG) if view.page.not_ready else (Level.NOTE, _WAIT)
        yield finding_of(level, Area.DRIVER, f"{library}: {status.problem}", remedy)
    if (workers := driver and driver.worker) and workers.abandoned:
        text = f"killed worker processes are stuck in the driver ({workers.abandoned} of them)"
        yield Finding(Level.PROBLEM, Area.DRIVER, text, "drain the node and reboot it")
    if workers and workers.restarts:
        text = f"the agent had to replace its worker process (restarts: {workers.restarts})"
        yield Finding(Level.NOTE, Area.DRIVER, text, SEE_LOG)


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
    if not settings.simulation and not may_administer():
        level = Level.PROBLEM if settings.repair.auto_reset else Level.NOTE
        text = "the agent has no right to reset a GPU or change a MIG layout"
        yield Finding(level, Area.RIGHTS, text, "for repairs, run it as root with CAP_SYS_ADMIN")


def about_gpus(view: AgentView) -> Iterator[Finding]:
    """Say which GPUs are healthy, down, unhealthy or fenced."""
    devices, driver, repairs = view.snapshot.devices, view.snapshot.driver, view.snapshot.repairs
    if healthy := [each for each in devices if each.up and each.healthy and not each.issues]:
        yield Finding(Level.OK, Area.GPUS, f"these devices are healthy: {titles(healthy)}")
    if driver_answers := bool(driver and driver.up):
        yield from from_notices(Area.GPUS, (e for e in view.gpu_notices() if e.key[0] != "down"))
    by_gpu: dict[Gpu, list[Device]] = defaultdict(list)
    for device in devices:
        by_gpu[device.gpu].append(device)
        # A slice that is split among several compute instances is so on purpose.
        if (part := device.slice) and part.shortfall and len(part.uuids) == 1:
            text = f"{device.title} {part.shortfall}, since its compute instance is undersized"
            remedy = "unless that is intended, create the slice again with 'gpuwarden mig apply'"
            yield Finding(Level.NOTE, Area.GPUS, text, remedy)
    for gpu, parts in by_gpu.items():
        stage, index = repairs.stages.get(gpu.uuid) if repairs else None, gpu.index
        is_down = driver_answers and not parts[0].up
        if is_down or any(each.issues for each in parts):
            yield _about_issues(parts, _WAIT if stage else None, is_down=is_down)
        if parts[0].fenced and stage:
            text = f"GPU {index} is being repaired, and the stage is '{stage}'"
            yield Finding(Level.NOTE, Area.GPUS, text, _WAIT)
        elif parts[0].fenced:
            text = f"GPU {index} is kept free of new work because its repair failed"
            remedy = (
                f"run 'gpuwarden reset {index}', or give up with 'gpuwarden health clear {index}'"
            )
            yield Finding(Level.PROBLEM, Area.GPUS, text, remedy)


def _about_issues(parts: list[Device], remedy: str | None, *, is_down: bool) -> Finding:
    """Make one finding for a GPU and its slices, since the gravest remedy covers the others."""
    found, first = list(distinct_issues(parts)), parts[0]
    issues = sorted((each for _, each in found), key=lambda each: -list(Action).index(each.action))
    if is_down:
        level, state = Level.PROBLEM, f"is down: {first.problem}"
    elif any(each.action.is_fatal for each in issues):
        level, state = Level.PROBLEM, "is unhealthy"
    else:
        level, state = Level.NOTE, "has health issues, but is still usable"
    remedy = remedy or next((each.remedy for each in issues), SEE_LOG)
    steps = tuple(f"{device.title}: {each.meaning} ({each.reason})" for device, each in found)
    return Finding(level, Area.GPUS, f"{first.gpu.title} {state}", remedy, steps)
