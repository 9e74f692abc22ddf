"""Puts a status into words, so that the terminal and the node page say the same."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from gpuwarden.model import status as model
from gpuwarden.model.devices import describe_shortfall
from gpuwarden.model.health import Action
from gpuwarden.model.status import DeviceStatus, GpuStatus, NodeStatus, SliceStatus

UNKNOWN = "n/a"
_MAX_UNMENTIONED_AGE = 10


class Severity(StrEnum):
    GOOD = "good"
    PLAIN = "plain"
    WARNING = "warning"
    BAD = "bad"


class Phrase(NamedTuple):
    text: str
    severity: Severity


def gpu_state(gpu: GpuStatus) -> Phrase:
    if gpu.repair_step:
        return Phrase(f"repair: {gpu.repair_step}", Severity.WARNING)
    if gpu.passed_on and gpu.healthy is not False:
        return Phrase("passed on", Severity.PLAIN)
    if not gpu.up:
        return Phrase("released", Severity.WARNING) if gpu.healthy else Phrase("down", Severity.BAD)
    if gpu.healthy is False:
        return Phrase("unhealthy", Severity.BAD)
    if any(each.healthy is False for each in gpu.slices):
        return Phrase("unhealthy slice", Severity.BAD)
    if gpu.fenced:
        return Phrase("fenced", Severity.WARNING)
    if any(e.action is Action.INSPECT for device in (gpu, *gpu.slices) for e in device.issues):
        return Phrase("needs inspection", Severity.WARNING)
    if gpu.healthy:
        return Phrase("healthy", Severity.GOOD)
    return Phrase("health unknown", Severity.PLAIN)


def missing_state(gpu: model.MissingGpuStatus) -> Phrase:
    return Phrase("missing", Severity.BAD if gpu.healthy is False else Severity.WARNING)


def node_state(status: NodeStatus) -> Phrase | None:
    """Describes the node itself, but only if it has issues."""
    if status.node_healthy is False:
        return Phrase("unhealthy", Severity.BAD)
    if any(each.action is Action.INSPECT for each in status.node_issues):
        return Phrase("needs inspection", Severity.WARNING)
    return Phrase("has issues", Severity.PLAIN) if status.node_issues else None


def automation_notes(status: NodeStatus) -> list[Phrase]:
    state = status.automation
    found = [Phrase(f"Fence set: {each}", Severity.WARNING) for each in state.fences.values()]
    if state.held_back:
        found.append(Phrase(f"Held back: {state.held_back}", Severity.BAD))
    elif state.paused:
        found.append(Phrase("Automatic fences and repairs are paused", Severity.WARNING))
    if state.reboot_waiting_for:
        found.append(Phrase(f"The reboot waits: {state.reboot_waiting_for}", Severity.WARNING))
    return found


def sentence(issue: model.IssueStatus) -> str:
    return issue.message or f"{issue.meaning} (action: {issue.action})."


def health_issues(found: Iterable[model.IssueStatus]) -> list[Phrase]:
    return [
        Phrase(
            f"{each.reason}: {sentence(each)}",
            Severity.BAD if each.action.is_fatal else Severity.WARNING,
        )
        for each in found
    ]


def issues(device: DeviceStatus) -> list[Phrase]:
    """Lists the health issues, what is being done about them, and if a slice is undersized."""
    found = health_issues(device.issues)
    if isinstance(device, GpuStatus) and device.quarantined:
        found.append(Phrase("quarantined: it gets no new work", Severity.WARNING))
    if isinstance(device, GpuStatus) and device.repair_waiting_for:
        found.append(Phrase(f"its repair waits: {device.repair_waiting_for}", Severity.WARNING))
    # One that is split among several compute instances is so on purpose.
    if isinstance(device, SliceStatus) and len(device.uuids) == 1:
        shortfall = describe_shortfall(device.usable_multiprocessors, device.multiprocessors)
        if shortfall:
            found.append(Phrase(f"undersized: it {shortfall}", Severity.WARNING))
    return found


def source_state(source: model.SourceState) -> Phrase:
    if source.up:
        return Phrase("up", Severity.GOOD)
    if source.optional:
        return Phrase("not permitted", Severity.PLAIN)
    return Phrase("down", Severity.BAD)


def age(status: NodeStatus) -> str:
    """Says how old the readings are, but only if a long interval makes that matter."""
    seconds = max((status.time - gpu.read_at for gpu in status.gpus if gpu.read_at), default=0)
    return f"read {seconds:.0f} s ago" if seconds > _MAX_UNMENTIONED_AGE else ""


def unresolved_note(status: NodeStatus) -> str:
    count = status.unresolved_claims
    return f"{count} {'allocation is' if count == 1 else 'allocations are'} unresolved"


def power(gpu: GpuStatus) -> str:
    if gpu.power_watts is None:
        return f"{UNKNOWN} W"
    limit = f"/{gpu.power_limit_watts:.0f}" if gpu.power_limit_watts else ""
    return f"{gpu.power_watts:.0f}{limit} W"


def activity(device: DeviceStatus) -> str:
    return UNKNOWN if device.activity_ratio is None else f"{device.activity_ratio:.0%}"


def memory_ratio(device: DeviceStatus) -> float | None:
    used, total = device.memory_used_bytes, device.memory_total_bytes
    return used / total if used is not None and total else None


def memory(device: DeviceStatus) -> str:
    used, total = device.memory_used_bytes, device.memory_total_bytes
    return UNKNOWN if used is None or not total else f"{_gib(used)}/{_gib(total)} GiB"


def owner(each: model.OwnerStatus) -> str:
    figures = [] if each.utilization_ratio is None else [f"{each.utilization_ratio:.0%}"]
    if each.memory_bytes is not None:
        figures.append(f"{_gib(each.memory_bytes)} GiB")
    return each.title + (f" ({', '.join(figures)})" if figures else "")


def holders(device: DeviceStatus) -> list[str]:
    """Names the owners, or else says whether the device is free. Empty if that is unknown."""
    states = {True: ["allocated"], False: ["free"], None: []}
    return list(dict.fromkeys(map(owner, device.owners))) or states[device.allocated]


def _gib(size: int) -> str:
    return f"{size / 2**30:.{1 if size < 99.95 * 2**30 else 0}f}"
