"""Puts a status into words, so that the terminal and the node page say the same."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.base.text import utc_time
from gpuwarden.model import status as model
from gpuwarden.model.devices import describe_shortfall
from gpuwarden.model.diagnosis import SEE_DOCTOR, SEE_LOG, WAIT_FOR_REPAIR
from gpuwarden.model.health import Action
from gpuwarden.model.owners import ALL
from gpuwarden.model.status import (
    DeviceStatus,
    Explanation,
    GpuStatus,
    MissingGpuStatus,
    NodeStatus,
    OwnerStatus,
    SliceStatus,
)

UNKNOWN = "n/a"
RECREATE_SLICE = "unless that is intended, create the slice again with 'gpuwarden mig apply'"
_MAX_UNMENTIONED_AGE = 10
_VALUE_NAMES = {
    "activity_ratio": "activity",
    "memory_used_bytes": "memory",
    "memory_total_bytes": "memory",
    "power_watts": "power",
    "temperature_celsius": "temperature",
    "allocated": "owner",
    "healthy": "health",
}


class Severity(StrEnum):
    GOOD = "good"
    PLAIN = "plain"
    WARNING = "warning"
    BAD = "bad"


class Phrase(NamedTuple):
    text: str
    severity: Severity


class Advice(NamedTuple):
    """What is wrong and why, and what to do about it. Neither ends in a full stop."""

    text: str
    remedy: str
    severity: Severity


class Trouble(NamedTuple):
    """One line in a summary of what is wrong."""

    # A few words, such as "GPU 7 down".
    title: str
    severity: Severity
    text: str
    # Empty if there is a subject, whose own advice has it.
    remedy: str = ""
    subject: GpuStatus | MissingGpuStatus | NodeStatus | None = None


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
        return Phrase("fenced", Severity.BAD if gpu.repair_failed else Severity.WARNING)
    if any(e.action is Action.INSPECT for device in (gpu, *gpu.slices) for e in device.issues):
        return Phrase("needs inspection", Severity.WARNING)
    if gpu.healthy:
        return Phrase("healthy", Severity.GOOD)
    return Phrase("health unknown", Severity.PLAIN)


def missing_state(gpu: MissingGpuStatus) -> Phrase:
    return Phrase("missing", Severity.BAD if gpu.healthy is False else Severity.WARNING)


def node_state(status: NodeStatus) -> Phrase | None:
    """Describe the node itself, but only if it has issues."""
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
    """List the health issues, what is being done about them, and if a slice is undersized."""
    found = health_issues(device.issues)
    if isinstance(device, GpuStatus) and device.quarantined:
        found.append(Phrase("quarantined: it gets no new work", Severity.WARNING))
    if isinstance(device, GpuStatus) and device.repair_waiting_for:
        found.append(Phrase(f"its repair waits: {device.repair_waiting_for}", Severity.WARNING))
    if isinstance(device, SliceStatus) and (shortfall := _shortfall(device)):
        found.append(Phrase(f"undersized: it {shortfall}", Severity.WARNING))
    return found


def advice_on_issues(found: Iterable[model.IssueStatus]) -> Iterator[Advice]:
    for each in found:
        text = sentence(each).removesuffix(".").removesuffix(f"; {each.remedy}")
        severity = Severity.BAD if each.action.is_fatal else Severity.WARNING
        yield Advice(f"{each.reason}: {text}", each.remedy or "", severity)


def advice_on_device(device: DeviceStatus) -> list[Advice]:
    """Explain a device's own issues, why it is down, its repair, and an undersized slice."""
    found = list(advice_on_issues(device.issues))
    if isinstance(device, GpuStatus):
        found += [*_advice_on_outage(device), *advice_on_repair(device)]
        if device.suspected:
            text = f"Suspected: {', '.join(device.suspected)}, which makes it unhealthy if it lasts"
            found.append(Advice(text, "wait; if it ends, no action is needed", Severity.WARNING))
    elif isinstance(device, SliceStatus) and (shortfall := _shortfall(device)):
        found.append(Advice(f"undersized: it {shortfall}", RECREATE_SLICE, Severity.WARNING))
    return found


def advice_on_missing(gpu: MissingGpuStatus) -> list[Advice]:
    unlisted = Advice("The kernel knows of this GPU, and NVML does not", SEE_LOG, Severity.WARNING)
    return list(advice_on_issues(gpu.issues)) or [unlisted]


def _advice_on_outage(gpu: GpuStatus) -> Iterator[Advice]:
    if not gpu.problem:
        return
    # The remedy of an issue is the better one.
    usual = "" if gpu.issues or gpu.passed_on or gpu.repair_step else SEE_LOG
    why = Explanation.of(gpu.problem, usual)
    yield Advice(f"No values: {why.cause}", why.remedy, gpu_state(gpu).severity)


def advice_on_repair(gpu: GpuStatus) -> Iterator[Advice]:
    """Explain what keeps new work off a GPU, and what has become of its repair."""
    name, reset = f"GPU {gpu.index}", f"run 'gpuwarden reset {gpu.index}'"
    if gpu.repair_waiting_for:
        usual = f"wait, or cancel the repair with 'gpuwarden reset --cancel {gpu.index}'"
        if gpu.repair_step and not gpu.repair_step.can_be_cancelled:
            usual = WAIT_FOR_REPAIR
        why = Explanation.of(gpu.repair_waiting_for, usual)
        yield Advice(f"The repair of {name} waits: {why.cause}", why.remedy, Severity.WARNING)
    elif gpu.repair_step:
        text = f"{name} is being repaired, and the stage is '{gpu.repair_step}'"
        yield Advice(text, WAIT_FOR_REPAIR, Severity.WARNING)
    elif gpu.repair_failed:
        text = f"{name} is kept free of new work because its repair failed"
        remedy = f"{reset}, or give up with 'gpuwarden health clear {gpu.index}'"
        yield Advice(text, remedy, Severity.BAD)
    elif gpu.fenced and not gpu.quarantined:
        text = f"{name} is kept free of new work until the node is repaired or rebooted"
        yield Advice(text, WAIT_FOR_REPAIR, Severity.WARNING)
    if gpu.auto_reset_given_up:
        text = f"{name} needs a reset, but has reached its limit of automatic resets a day"
        yield Advice(text, f"have it checked, or {reset}", Severity.BAD)
    if gpu.quarantined:
        text = f"{name} is quarantined: what is unhealthy gets no new work"
        yield Advice(text, "the quarantine ends by itself once it is healthy", Severity.WARNING)


def advice_on_unknown(device: DeviceStatus) -> list[Advice]:
    """Explain the values that a device lacks although it is up, those with one cause together."""
    names: dict[Explanation, dict[str, None]] = {}
    for key, why in device.unknown.items():
        names.setdefault(why, {})[_VALUE_NAMES.get(key, key)] = None
    return [
        Advice(f"No values for {' and '.join(group)}: {why.cause}", why.remedy, Severity.PLAIN)
        for why, group in names.items()
    ]


def advice_on_agent(status: NodeStatus) -> Iterator[Advice]:
    """Explain why there are no values at all, and what the automation does or waits for."""
    if status.problem:
        why = Explanation.of(status.problem, f"if this lasts, {SEE_DOCTOR}")
        yield Advice(f"No values: {why.cause}", why.remedy, Severity.BAD)
    state = status.automation
    for fence in state.fences.values():
        remedy = "the agent lifts it once its cause has gone"
        yield Advice(f"Fence set: {fence}", remedy, Severity.WARNING)
    if state.held_back:
        why = Explanation.of(state.held_back, "wait, or repair it with 'gpuwarden reset'")
        yield Advice(f"Held back: {why.cause}", why.remedy, Severity.BAD)
    elif state.paused:
        remedy = "end the pause when they may go on"
        yield Advice("Automatic fences and repairs are paused", remedy, Severity.WARNING)
    if state.reboot_waiting_for:
        usual = "wait, or cancel it with 'gpuwarden reset --cancel'"
        why = Explanation.of(state.reboot_waiting_for, usual)
        yield Advice(f"The reboot waits: {why.cause}", why.remedy, Severity.WARNING)


def troubles(status: NodeStatus) -> list[Trouble]:
    """Sum up all that is wrong with a node, the worst first."""
    found = [
        Trouble(each.text.partition(":")[0], each.severity, each.text, each.remedy)
        for each in advice_on_agent(status)
    ]
    # The reason for no values at all comes first, and the automation after the GPUs.
    found, of_automation = (found[:1], found[1:]) if status.problem else ([], found)
    if state := node_state(status):
        cause = _gravest(status.node_issues)
        found.append(Trouble(f"node {state.text}", state.severity, cause, subject=status))
    found += (_trouble_of(gpu) for gpu in in_order(status) if _has_own_trouble(gpu, status))
    found += of_automation
    for source in status.sources:
        if source_state(source).severity is Severity.BAD and source.problem != status.problem:
            why, title = Explanation.of(source.problem or "", SEE_DOCTOR), f"{source.name} down"
            text = f"{title}: {why.cause}" if why.cause else title
            found.append(Trouble(title, Severity.BAD, text, why.remedy))
    if status.unresolved_claims:
        text = f"{unresolved_note(status)}, so an owner may be missing"
        found.append(Trouble("owners unresolved", Severity.WARNING, text, SEE_DOCTOR))
    shown = (each for each in found if each.severity in (Severity.BAD, Severity.WARNING))
    return sorted(shown, key=lambda each: each.severity is not Severity.BAD)


def _has_own_trouble(gpu: GpuStatus | MissingGpuStatus, status: NodeStatus) -> bool:
    """Without a driver every GPU is down, which needs saying only once."""
    if isinstance(gpu, MissingGpuStatus) or not status.problem:
        return True
    return bool(gpu.repair_step or any(each.issues for each in (gpu, *gpu.slices)))


def _trouble_of(gpu: GpuStatus | MissingGpuStatus) -> Trouble:
    if isinstance(gpu, MissingGpuStatus):
        name, state, cause = gpu.pci_bus_id, missing_state(gpu), _gravest(gpu.issues)
    else:
        name, state = str(gpu.index), gpu_state(gpu)
        cause = _gravest([each for device in (gpu, *gpu.slices) for each in device.issues])
        cause = cause or (gpu.problem or "").partition("; ")[0]
    return Trouble(f"GPU {name} {state.text}", state.severity, cause, subject=gpu)


def _gravest(found: Iterable[model.IssueStatus]) -> str:
    issue = max(found, key=lambda each: each.action.gravity, default=None)
    return issue.meaning if issue else ""


def xid(each: model.XidStatus) -> str:
    times = f"{each.count} times, last at " if each.count > 1 else ""
    return f"XID {each.code}: {each.meaning} ({times}{utc_time(each.last)})"


def in_order(status: NodeStatus) -> list[GpuStatus | MissingGpuStatus]:
    """List the GPUs by index, and each missing one where its bus id puts it, as NVML would."""
    ordered: list[GpuStatus | MissingGpuStatus] = list(status.gpus)
    for missing in status.missing_gpus:
        bus = missing.pci_bus_id.upper()
        later = (n for n, each in enumerate(ordered) if (each.pci_bus_id or "").upper() > bus)
        ordered.insert(next(later, len(ordered)), missing)
    return ordered


def _shortfall(part: SliceStatus) -> str:
    # One that is split among several compute instances is so on purpose.
    is_single = len(part.uuids) == 1
    return (
        describe_shortfall(part.usable_multiprocessors, part.multiprocessors) if is_single else ""
    )


def source_state(source: model.SourceState) -> Phrase:
    if source.up:
        return Phrase("up", Severity.GOOD)
    if source.optional:
        return Phrase("not available", Severity.PLAIN)
    return Phrase("down", Severity.BAD)


def age(status: NodeStatus) -> str:
    """Say how old the readings are, but only if a long interval makes that matter."""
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


def memory_sizes(device: DeviceStatus) -> tuple[int | None, int | None]:
    """Return the used and the total memory to show, which may be unified."""
    if device.unified_memory_total_bytes:
        return device.unified_memory_used_bytes, device.unified_memory_total_bytes
    return device.memory_used_bytes, device.memory_total_bytes


def memory_history(history: model.History) -> tuple[int | None, ...]:
    return history.unified_memory_used_bytes or history.memory_used_bytes


def memory_ratio(device: DeviceStatus) -> float | None:
    used, total = memory_sizes(device)
    return used / total if used is not None and total else None


def memory(device: DeviceStatus) -> str:
    used, total = memory_sizes(device)
    mark = " unified" if device.unified_memory_total_bytes else ""
    return UNKNOWN if used is None or not total else f"{_gib(used)}/{_gib(total)} GiB{mark}"


def owner(each: model.OwnerStatus) -> str:
    return each.title + owner_figures(each)


def owner_figures(each: model.OwnerStatus) -> str:
    figures = [] if each.utilization_ratio is None else [f"{each.utilization_ratio:.0%}"]
    if each.memory_bytes is not None:
        figures.append(f"{_gib(each.memory_bytes)} GiB")
    return f" ({', '.join(figures)})" if figures else ""


def shown_owners(device: DeviceStatus) -> list[OwnerStatus]:
    """List the owners for a person to read, among whose figures each process counts once."""
    return [
        replace(each, memory_bytes=None, utilization_ratio=None) if each.repeated else each
        for each in device.owners
        if each.repeated != ALL
    ]


def holders(device: DeviceStatus) -> list[str]:
    """Name the owners, or else say whether the device is free. Empty if that is unknown."""
    states = {True: ["allocated"], False: ["free"], None: []}
    return list(dict.fromkeys(map(owner, shown_owners(device)))) or states[device.allocated]


def _gib(size: int) -> str:
    return f"{size / 2**30:.{1 if size < 99.95 * 2**30 else 0}f}"
