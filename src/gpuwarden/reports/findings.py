"""Says in plain words what a job's figures show, and whose fault a failure was. It does no I/O."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from gpuwarden.base.text import counted, format_size
from gpuwarden.model.usage import RecordedIssue, RecordedXid
from gpuwarden.model.xids import rule_for
from gpuwarden.reports.slices import smaller_slice

# The evidence for a finding about activity: seconds measured, and their part of the time held.
MIN_MEASURED, _MIN_MEASURED_FOR_SLICE, MIN_COVERAGE = 5.0, 10.0, 0.9
# This much is unmeasured at the ends of any hold, and is excused while half of it is measured.
USUAL_LOSS = 15.0
# Rounding, and the driver's own work.
_NOISE_SECONDS, _NOISE_ACTIVITY, _NOISE_BYTES = 0.5, 0.001, 128 * 2**20
_MOSTLY_IDLE, _MIN_MEASURED_FOR_IDLE = 0.05, 60.0
# A slowdown counts from so many seconds, or from this part of the time held.
_LONG_SLOWDOWN, _SLOWED_PART = 60.0, 0.1
_MAX_OF_A_KIND = 8

# By the reason of the health issue: the words, and the reasons of throttling. The power cap is
# absent, since a GPU under full load is meant to reach it.
_SLOWDOWNS = {
    "power_brake": ("its power brake", ("hw_power_brake",)),
    "thermal_slowdown": ("heat", ("hw_thermal", "sw_thermal")),
    "hardware_slowdown": ("its hardware", ("hw_slowdown",)),
}
_HARDWARE_XIDS = frozenset({48, 54, 64, 74, 79, 94, 95, 123, 136, 140, 167, 168})
_PROGRAM_XIDS = {
    13: "an exception in a kernel",
    31: "an illegal address",
    43: "a software fault",
}


class DeviceFacts(Struct, frozen=True, kw_only=True):
    """What one owner did with one device. None means unmeasured."""

    node_name: str = ""
    # Such as "1", or "1.7" for a slice.
    gpu: str
    model: str = ""
    profile: str = ""
    # Both on the clock, whatever the device's size.
    held_seconds: float
    measured_seconds: float = 0.0
    # The mean over the measured time, from 0 to 1.
    activity: float | None = None
    peak_memory_bytes: int | None = None
    # Whether others held the device too.
    is_shared: bool = False
    is_running: bool = False
    # By the label `reason` of gpuwarden_device_throttled_seconds_total.
    throttled_seconds: Mapping[str, float] = {}
    # An `at` of 0 is an unknown time. An XID without a meaning gets the built-in one.
    xids: Sequence[RecordedXid] = ()
    issues: Sequence[RecordedIssue] = ()


class FindingKind(StrEnum):
    """In the order in which findings are shown."""

    XID = "xid"
    ISSUE = "issue"
    SLOWED = "slowed"
    UNUSED = "unused"
    IDLE = "idle"
    SMALLER_SLICE = "smaller_slice"


class FindingCause(StrEnum):
    # With its firmware and its driver.
    HARDWARE = "hardware"
    PROGRAM = "program"
    UNKNOWN = "unknown"


class JobFinding(Struct, frozen=True):
    """One sentence about a job. The field names are the keys of the JSON."""

    kind: FindingKind
    cause: FindingCause
    text: str


def findings_of(devices: Sequence[DeviceFacts]) -> list[JobFinding]:
    """Return the findings about one job or pod, given one entry for each device that it held."""
    has_nodes = len({each.node_name for each in devices}) > 1
    # A failed GPU takes the rest of its job down, which then says little about the program.
    failures = [xid.at for each in devices for xid in each.xids if _is_failure(xid.code)]
    has_failed = bool(failures) or any(map(_is_unhealthy, devices))
    used = [each for each in devices if not _is_unused(each)]
    found: list[JobFinding] = []
    for device in devices:
        found += _faults(device, min(failures, default=None))
        if not has_failed:
            # One process cannot use several slices as it does several GPUs.
            found += _waste(device, _name(device, has_nodes), is_alone=len(used) == 1)
    return list(gravest_first(found))


def _faults(device: DeviceFacts, first_failure: float | None) -> Iterator[JobFinding]:
    name = _name(device, with_node=True)
    told = {f"xid_{xid.code}" for xid in device.xids}
    for xid in sorted(device.xids, key=lambda each: each.at):
        yield _xid_finding(xid, device, first_failure)
    for issue_reason, (words, reasons) in _SLOWDOWNS.items():
        seconds = max(device.throttled_seconds.get(each, 0.0) for each in reasons)
        is_long = seconds >= min(_LONG_SLOWDOWN, max(1.0, device.held_seconds * _SLOWED_PART))
        if is_long and not _is_unused(device):
            told.add(issue_reason)
            text = f"{name} was slowed by {words} for {_duration(seconds)}."
            yield JobFinding(FindingKind.SLOWED, FindingCause.HARDWARE, text)
    for issue in device.issues:
        if issue.reason not in told:
            told.add(issue.reason)
            since = f" from {_moment(issue.at)}" if issue.at else ""
            meaning = f" {issue.meaning.rstrip('.')}." if issue.meaning else ""
            text = f"{name} had the health issue {issue.reason}{since}.{meaning}"
            yield JobFinding(FindingKind.ISSUE, _cause_of_issue(issue), text)


def _xid_finding(xid: RecordedXid, device: DeviceFacts, first_failure: float | None) -> JobFinding:
    name = _name(device, with_node=True)
    place = f"{name}, {xid.count} times" if xid.count > 1 else name
    when = f" at {_moment(xid.at)}" if xid.at else ""
    if words := _PROGRAM_XIDS.get(xid.code):
        cause = FindingCause.UNKNOWN
        if first_failure is not None and (not xid.at or first_failure <= xid.at + USUAL_LOSS):
            blame = "which may have come from the hardware's failure"
        elif any(each.reason == "repeat_offender" for each in device.issues):
            blame = "on a GPU that keeps failing"
        elif device.is_shared or xid.is_shared:
            blame = "most likely that of one of the programs that shared the GPU"
        else:
            cause, blame = FindingCause.PROGRAM, "most likely the program's"
        when = f", first{when}" if when and xid.count > 1 else when
        return JobFinding(
            FindingKind.XID, cause, f"XID {xid.code}: {words}, {blame} ({place}{when})."
        )
    meaning = (xid.meaning or rule_for(xid.code, {}).meaning).rstrip(".")
    if not _is_failure(xid.code):
        return JobFinding(
            FindingKind.XID, FindingCause.UNKNOWN, f"XID {xid.code}{when}: {meaning} ({place})."
        )
    failed = "the hardware" if xid.code in _HARDWARE_XIDS else "the GPU or its driver"
    text = f"XID {xid.code}{when}: {failed} failed. {meaning} ({place})."
    return JobFinding(FindingKind.XID, FindingCause.HARDWARE, text)


def _is_failure(code: int) -> bool:
    """Tell whether the XID is the GPU's fault. A site's own remedy does not change the cause."""
    return code in _HARDWARE_XIDS or rule_for(code, {}).action.needs_operator


def _is_unhealthy(device: DeviceFacts) -> bool:
    return any(each.action in ("reset", "reboot", "replace") for each in device.issues)


def _cause_of_issue(issue: RecordedIssue) -> FindingCause:
    code = issue.reason.removeprefix("xid_")
    is_unclear = code.isdecimal() and not _is_failure(int(code))
    return FindingCause.UNKNOWN if is_unclear else FindingCause.HARDWARE


def _waste(device: DeviceFacts, name: str, *, is_alone: bool) -> Iterator[JobFinding]:
    activity, memory = device.activity, device.peak_memory_bytes
    if activity is None or not _is_measured(device, MIN_MEASURED):
        return
    so_far = " so far" if device.is_running else ""
    if _is_unused(device):
        text = f"{name} has not been used" if device.is_running else f"{name} was never used"
        has_memory = memory is not None and memory > _NOISE_BYTES
        text += f" for computing{so_far}" if has_memory else so_far
        if device.held_seconds - device.measured_seconds > USUAL_LOSS:
            text += f" in the {_duration(device.measured_seconds)} in which it was measured"
        if memory and has_memory:
            text += f", though it held {format_size(memory)} of memory"
        yield JobFinding(FindingKind.UNUSED, FindingCause.PROGRAM, f"{text}.")
        return
    busy = f"{activity:.0%}" if activity >= 0.01 else "under 1%"
    if activity < _MOSTLY_IDLE and _is_measured(device, _MIN_MEASURED_FOR_IDLE):
        yield JobFinding(
            FindingKind.IDLE,
            FindingCause.PROGRAM,
            f"{name} was busy for {busy} of the time{so_far}.",
        )
    if not memory or not is_alone or device.is_shared:
        return
    profile = smaller_slice(device.model, device.profile, activity, memory)
    if profile and _is_measured(device, _MIN_MEASURED_FOR_SLICE):
        text = (
            f"{name} was {busy} busy, with at most {format_size(memory)} of memory: "
            f"a {profile} slice would have been enough{so_far}."
        )
        yield JobFinding(FindingKind.SMALLER_SLICE, FindingCause.PROGRAM, text)


def _is_measured(device: DeviceFacts, least: float) -> bool:
    held, measured = device.held_seconds, device.measured_seconds
    needed = min(held * MIN_COVERAGE, max(held - USUAL_LOSS, held / 2))
    return measured >= max(least, needed)


def _is_unused(device: DeviceFacts) -> bool:
    return (
        device.activity is not None
        and _is_measured(device, MIN_MEASURED)
        and device.activity <= min(_NOISE_ACTIVITY, _NOISE_SECONDS / device.measured_seconds)
    )


def gravest_first(found: Sequence[JobFinding]) -> Iterator[JobFinding]:
    """Sort the findings, and keep only a few of each kind, since a job can have 1,000 GPUs."""
    totals = Counter((each.kind, each.cause) for each in found)
    seen = Counter[tuple[FindingKind, FindingCause]]()
    for each in sorted(
        found, key=lambda e: (list(FindingKind).index(e.kind), list(FindingCause).index(e.cause))
    ):
        key = each.kind, each.cause
        seen[key] += 1
        if seen[key] <= _MAX_OF_A_KIND or totals[key] == _MAX_OF_A_KIND + 1:
            yield each
        elif seen[key] == totals[key]:
            text = f"There are {totals[key] - _MAX_OF_A_KIND} more findings of this kind."
            yield JobFinding(*key, text)


def _name(device: DeviceFacts, with_node: bool) -> str:
    name = f"GPU {device.gpu}"
    return f"{name} on {device.node_name}" if with_node and device.node_name else name


def _moment(at: float) -> str:
    return time.strftime("%H:%M UTC on %Y-%m-%d", time.gmtime(at))


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} hours"
    if seconds >= 120:
        return f"{seconds / 60:.0f} minutes"
    return counted(round(seconds), "second")
