"""Findings about the health of the GPUs and the node, and the faults that the agent cannot see."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from gpuwarden.agent.view import AgentView
from gpuwarden.doctor.driver import is_older
from gpuwarden.health import kernel_log
from gpuwarden.model import status_words as words
from gpuwarden.model.devices import Gpu
from gpuwarden.model.diagnosis import SEE_LOG, WAIT_FOR_REPAIR, Area, Finding, Level, from_notices
from gpuwarden.model.health import Action, Issue
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.snapshot import Device, distinct_issues, titles

# The first branch of the driver that sends XID 119 to NVML, as the event "GPU unavailable".
_FIRST_WITH_XID_119 = 570
_ONLY_IN_KERNEL_LOG = (
    "XIDs 79 and 120 on an idle GPU",
    "whether XIDs 144 to 150 are fatal, and the action of XID 154",
    "the XIDs of a missing GPU, and all SXids of an NVSwitch",
    "any XID that occurs while no worker runs",
)


def about_node(view: AgentView) -> Iterator[Finding]:
    """Name the node's own issues, and the GPUs that are missing."""
    node = view.snapshot.node
    if node.issues:
        steps = [_step(each) for each in node.issues]
        yield _about_issues("the node itself", node.issues, steps)
    for gpu in node.missing:
        steps = [_step(each) for each in gpu.issues]
        finding = _about_issues(gpu.title, gpu.issues, steps)
        yield replace(finding, text=f"{gpu.title} is missing")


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
            yield Finding(Level.NOTE, Area.GPUS, text, words.RECREATE_SLICE)
    for gpu, parts in by_gpu.items():
        is_down = driver_answers and not (parts[0].up or parts[0].is_passed_on)
        if parts[0].is_passed_on:
            yield Finding(Level.OK, Area.GPUS, f"{gpu.title} is not read: {parts[0].problem}")
        if is_down or any(each.issues for each in parts):
            yield _about_gpu(parts, repairs, is_down=is_down)
        shown = (e for e in view.status.gpus if (e.index, e.uuid) == (gpu.index, gpu.uuid))
        for text, remedy, severity in chain(*map(words.advice_on_repair, shown)):
            level = Level.PROBLEM if severity is words.Severity.BAD else Level.NOTE
            yield Finding(level, Area.GPUS, text, remedy)


def about_kernel_log(view: AgentView) -> Iterator[Finding]:
    """Say which faults go unseen, unless the agent reads the kernel log."""
    source = next((each for each in view.snapshot.sources if each.name == kernel_log.SOURCE), None)
    if not view.settings.kernel_log:
        cause = "does not read"
        remedy = "give --kernel-log, or set the chart's kernelLog.enabled"
    elif source and not source.up:
        cause = "cannot read"
        remedy = "run the agent with CAP_SYSLOG, or set the chart's kernelLog.enabled"
    else:
        return
    text = f"the agent {cause} the kernel log, so it misses these faults"
    yield Finding(Level.NOTE, Area.SOURCES, text, remedy, _ONLY_IN_KERNEL_LOG)
    if is_older(version := view.status.driver_version, _FIRST_WITH_XID_119):
        text = (
            "the agent also misses XID 119, a timeout of the GPU's firmware, since driver "
            f"{version} reports it only in the kernel log"
        )
        remedy = f"install R{_FIRST_WITH_XID_119} or later, or {remedy}"
        yield Finding(Level.NOTE, Area.SOURCES, text, remedy)


def _about_gpu(parts: list[Device], repairs: RepairProgress | None, *, is_down: bool) -> Finding:
    """Make one finding for a GPU and its slices."""
    found, first = list(distinct_issues(parts)), parts[0]
    steps = [
        _step(issue, f"{device.title}, " if device.slice and not issue.inherited else "")
        for device, issue in found
    ]
    issues = [repairs.with_present_remedy(first.gpu.uuid, e) if repairs else e for _, e in found]
    finding = _about_issues(first.gpu.title, issues, steps)
    if is_down:
        text = f"{first.gpu.title} is down: {first.problem}"
        finding = replace(finding, level=Level.PROBLEM, text=text)
    if repairs and first.gpu.uuid in repairs.stages and not issues:
        finding = replace(finding, remedy=WAIT_FOR_REPAIR)
    return finding


def _about_issues(title: str, issues: Sequence[Issue], steps: Sequence[str]) -> Finding:
    """Give only the gravest remedy, since it covers the others."""
    gravest = max(issues, key=lambda each: each.action.gravity, default=None)
    level, state = Level.NOTE, "has health issues, but is still usable"
    if gravest and gravest.action.is_fatal:
        level, state = Level.PROBLEM, "is unhealthy"
    elif gravest and gravest.action is Action.INSPECT:
        state = "needs inspection, but is still usable"
    remedy = gravest.remedy if gravest else SEE_LOG
    return Finding(level, Area.GPUS, f"{title} {state}", remedy, tuple(steps))


def _step(issue: Issue, prefix: str = "") -> str:
    return f"{prefix}{issue.reason}: {issue.message}"
