"""The driver, our rights to it, and the GPUs."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuwarden.agent import notices
from gpuwarden.agent.core import Agent
from gpuwarden.doctor.wording import SEE_LOG, from_notices, titles
from gpuwarden.host.rights import may_administer
from gpuwarden.model.devices import MINIMUM_DRIVER, Gpu
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.health import Action
from gpuwarden.model.snapshot import Device, distinct_issues

_WAIT = "wait until the repair has ended"
_REMEDIES = {
    Action.NONE: "nothing needs doing, unless it keeps coming back",
    Action.RESTART_APP: "restart the application that ran on it",
    Action.RESET: "run 'gpuwarden reset {index}'",
    Action.REBOOT: "drain the node and reboot it",
    Action.REPLACE: "have the GPU replaced",
}


def about_driver(agent: Agent) -> Iterator[Finding]:
    status = agent.status()
    if status.simulated:
        text = f"the GPUs are simulated, in {agent.settings.simulation}"
        yield Finding(Level.NOTE, Area.DRIVER, text, "for real ones, omit --demo and GPUWARDEN_SIM")
    if not status.from_agent:
        text = "no agent runs, so this command has looked for itself, as this user"
        remedy = "if one does, give its --state-dir"
        yield Finding(Level.NOTE, Area.DRIVER, text, remedy)
    library = "DCGM" if agent.settings.dcgm_only else "NVML"
    if not _driver_answers(agent):
        is_released = not agent.cycle.page.not_ready
        level, remedy = (Level.NOTE, _WAIT) if is_released else (Level.PROBLEM, SEE_LOG)
        yield finding_of(level, Area.DRIVER, f"{library}: {status.problem}", remedy)
    else:
        version = status.driver_version or "of unknown version"
        text = f"{library} answers, with driver {version}; GPUs watched: {len(status.gpus)}"
        yield Finding(Level.OK, Area.DRIVER, text)
        branch = version.partition(".")[0]
        if branch.isdecimal() and int(branch) < MINIMUM_DRIVER:
            text = f"driver {version} is too old: values may be missing, and repairs refused"
            remedy = f"install R{MINIMUM_DRIVER} or later"
            yield Finding(Level.PROBLEM, Area.DRIVER, text, remedy)
    if stuck := agent.supervisor.abandoned:
        text = f"killed workers that are stuck in the driver: {stuck}"
        yield Finding(Level.PROBLEM, Area.DRIVER, text, "reboot the node")
    if restarts := agent.supervisor.restarts:
        text = f"workers that had to be replaced: {restarts}"
        yield Finding(Level.NOTE, Area.DRIVER, text, SEE_LOG)


def about_rights(agent: Agent) -> Iterator[Finding]:
    settings, cycle = agent.settings, agent.cycle
    yield Finding(Level.OK, Area.RIGHTS, f"it runs as user {os.geteuid()}")
    if settings.dcgm_only:
        return
    yield from from_notices(Area.RIGHTS, notices.about_rights(cycle.snapshot.devices))
    if not agent.processes.sees_all:
        text = (
            "not all of the host's processes can be seen, so each sharer's own use and use without "
            "an allocation may be missing"
        )
        yield Finding(Level.NOTE, Area.RIGHTS, text, "run as root, and in a pod with hostPID")
    if not settings.simulation and not may_administer():
        level = Level.PROBLEM if settings.repair.auto_reset else Level.NOTE
        text = "it may not reset a GPU or change a MIG layout"
        yield Finding(level, Area.RIGHTS, text, "for repairs, run it as root with CAP_SYS_ADMIN")


def about_gpus(agent: Agent) -> Iterator[Finding]:
    cycle = agent.cycle
    devices = cycle.snapshot.devices
    if well := [each for each in devices if each.up and each.healthy and not each.issues]:
        yield Finding(Level.OK, Area.GPUS, f"healthy: {titles(well)}")
    if _driver_answers(agent):
        others = (each for each in cycle.notices_about_gpus() if each.key[0] != "down")
        yield from from_notices(Area.GPUS, others)
    yield from _about_undersized_slices(devices)
    by_gpu: dict[Gpu, list[Device]] = defaultdict(list)
    for device in devices:
        by_gpu[device.gpu].append(device)
    for parts in by_gpu.values():
        yield from _about_faults(agent, parts)
        if parts[0].fenced:
            yield _about_fence(agent, parts[0])


def _driver_answers(agent: Agent) -> bool:
    return any(source.up for source in agent.cycle.snapshot.sources[:1])


def _about_undersized_slices(devices: Sequence[Device]) -> Iterator[Finding]:
    for device in devices:
        # One that is split among several compute instances is so on purpose.
        if (part := device.slice) and part.shortfall and len(part.uuids) == 1:
            text = f"{device.title} {part.shortfall}, since its compute instance is undersized"
            remedy = "unless that is intended, create the slice anew with 'gpuwarden mig apply'"
            yield Finding(Level.NOTE, Area.GPUS, text, remedy)


def _about_faults(agent: Agent, parts: list[Device]) -> Iterator[Finding]:
    """One finding for a GPU and its slices, since the gravest remedy covers the others."""
    first = parts[0]
    issues = list(distinct_issues(parts))
    steps = tuple(f"{device.title}: {each.meaning} ({each.reason})" for device, each in issues)
    action = max((each.action for _, each in issues), key=list(Action).index, default=None)
    is_down = not first.up and _driver_answers(agent)
    if not (action or is_down):
        return
    is_grave = is_down or any(each.action.is_fatal for _, each in issues)
    state = f"is down: {first.problem}" if is_down else "is unhealthy" if is_grave else "has issues"
    remedy = _REMEDIES[action].format(index=first.gpu.index) if action else SEE_LOG
    if first.gpu.uuid in agent.cycle.repairs.stages:
        remedy = _WAIT
    level = Level.PROBLEM if is_grave else Level.NOTE
    yield Finding(level, Area.GPUS, f"{first.gpu.title} {state}", remedy, steps)


def _about_fence(agent: Agent, device: Device) -> Finding:
    index = device.gpu.index
    if step := agent.cycle.repairs.stages.get(device.gpu.uuid):
        text = f"GPU {index} is being repaired, at the step '{step}'"
        return Finding(Level.NOTE, Area.GPUS, text, _WAIT)
    remedy = f"run 'gpuwarden reset {index}', or give up with 'gpuwarden health clear {index}'"
    return Finding(Level.PROBLEM, Area.GPUS, f"a failed repair keeps GPU {index} fenced", remedy)
