"""A status in words, so that the terminal and the node page say the same."""

from enum import StrEnum
from typing import NamedTuple

from gpuwarden.model.devices import describe_shortfall
from gpuwarden.model.status import (
    DeviceStatus,
    GpuStatus,
    NodeStatus,
    OwnerStatus,
    SliceStatus,
    SourceState,
)

UNKNOWN = "n/a"
_YOUNG = 10


class Severity(StrEnum):
    GOOD = "good"
    PLAIN = "plain"
    WARNING = "wary"
    BAD = "bad"


class Verdict(NamedTuple):
    text: str
    mood: Severity


def verdict(gpu: GpuStatus) -> Verdict:
    if gpu.repair_step:
        return Verdict(f"repair: {gpu.repair_step}", Severity.WARNING)
    if not gpu.up:
        return (
            Verdict("released", Severity.WARNING) if gpu.healthy else Verdict("down", Severity.BAD)
        )
    if gpu.healthy is False:
        return Verdict("unhealthy", Severity.BAD)
    if any(each.healthy is False for each in gpu.slices):
        return Verdict("unhealthy slice", Severity.BAD)
    if gpu.fenced:
        return Verdict("fenced", Severity.WARNING)
    return (
        Verdict("healthy", Severity.GOOD) if gpu.healthy else Verdict("not judged", Severity.PLAIN)
    )


def issues(device: DeviceStatus) -> list[Verdict]:
    """Its faults, and for a slice whether its compute instance is undersized."""
    found = [
        Verdict(
            f"{each.reason}: {each.meaning} (action: {each.action})",
            Severity.BAD if each.action.is_fatal else Severity.WARNING,
        )
        for each in device.issues
    ]
    # One that is split among several compute instances is so on purpose.
    if isinstance(device, SliceStatus) and len(device.uuids) == 1:
        shortfall = describe_shortfall(device.usable_multiprocessors, device.multiprocessors)
        found += [Verdict(f"undersized: it {shortfall}", Severity.WARNING)] if shortfall else []
    return found


def source_verdict(source: SourceState) -> Verdict:
    if source.up:
        return Verdict("up", Severity.GOOD)
    return (
        Verdict("not permitted", Severity.PLAIN)
        if source.optional
        else Verdict("down", Severity.BAD)
    )


def age(status: NodeStatus) -> str:
    """Only under a long interval."""
    seconds = max((status.time - gpu.read_at for gpu in status.gpus if gpu.read_at), default=0)
    return f"read {seconds:.0f} s ago" if seconds > _YOUNG else ""


def claims_note(status: NodeStatus) -> str:
    count = status.unresolved_claims
    return f"{count} {'claim has' if count == 1 else 'claims have'} no owner shown"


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


def owner(each: OwnerStatus) -> str:
    figures = [
        *([] if each.utilization_ratio is None else [f"{each.utilization_ratio:.0%}"]),
        *([] if each.memory_bytes is None else [f"{_gib(each.memory_bytes)} GiB"]),
    ]
    return each.title + (f" ({', '.join(figures)})" if figures else "")


def holders(device: DeviceStatus) -> list[str]:
    """Empty only when nobody can tell."""
    states = {True: ["handed out"], False: ["free"], None: []}
    return list(dict.fromkeys(map(owner, device.owners))) or states[device.allocated]


def _gib(size: int) -> str:
    return f"{size / 2**30:.{1 if size < 99.95 * 2**30 else 0}f}"
