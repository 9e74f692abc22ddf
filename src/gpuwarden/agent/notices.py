"""What an operator should know about the node, as a function of its present state."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.driver.gpu_record import GpuRecord
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.owners import JOB_FILES, KUBELET, SLURM, Unresolved
from gpuwarden.model.sample import NO_PERMISSION
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device, SlurmFindings, Snapshot, SourceStatus, distinct_issues
from gpuwarden.model.units import Drop

MORE_RIGHTS = (
    "as root with CAP_SYS_ADMIN and the mig/monitor capability "
    "(the chart's placements.enabled, or NVIDIA_MIG_MONITOR_DEVICES=all in another container)"
)
_OUTAGE_QUIET = 30.0
_SOUND_DCGM = (2, 4, 5)
_OUTLETS = (
    *("health_file", "device_plugin", "mps", "node_events", "node_condition"),
    *("cycle", "control_socket", "repair", "reload", "gpu_list", "state_folder"),
)
_NOT_FOUND = {Unresolved.NOT_FOUND: "no such device exists now; compare with 'nvidia-smi -L'"}
_KUBELET_REMEDIES = _NOT_FOUND | {
    Unresolved.NO_PLACEMENT: f"its name gives a placement, and those come {MORE_RIGHTS}",
    Unresolved.CONFLICT: "its name and its UUID mean different devices; restart the DRA driver",
    Unresolved.UNKNOWN_NAME: "its name is of no known form; under DRA, grant ResourceSlices",
    Unresolved.SLOW_KUBELET: "the kubelet confirms it too late; see why that is so busy",
}
_SLURM_REMEDIES = _NOT_FOUND | {
    Unresolved.CONFLICT: "the order of Slurm's devices is not what it seems; give --gres-map",
    Unresolved.UNKNOWN_NAME: "none of the job's nodes has this one's name; give --node-name",
    Unresolved.UNKNOWN_JOB: "the controller does not tell about it; with PrivateData, run as root",
}
_FILE_REMEDIES = _NOT_FOUND | {
    Unresolved.UNKNOWN_NAME: "no line of it is usable; write up to 256 printable bytes on each",
}
CLAIM_REMEDIES = {KUBELET: _KUBELET_REMEDIES, SLURM: _SLURM_REMEDIES, JOB_FILES: _FILE_REMEDIES}


class Notice(NamedTuple):
    """`key` stays the same while the condition lasts. `resolved_text` is logged when it ends.

    Without a text it only says that nobody can tell now whether the condition has ended.
    """

    key: tuple[object, ...]
    level: int = logging.INFO
    text: str = ""
    resolved_text: str = ""
    # How soon a condition that comes and goes is logged again.
    quiet_seconds: float = 600.0


def about_source(source: SourceStatus) -> Iterator[Notice]:
    is_outlet = source.name in _OUTLETS
    release = tuple(int(digits) for digits in re.findall(r"[0-9]+", source.version))
    if release and release < _SOUND_DCGM:
        text = f"DCGM {source.version} under-reads busy A100 slices; upgrade it to 2.4.5 or later"
        yield Notice((text,), logging.WARNING, text)
    if not source.up:
        yield Notice(
            ("source", source.name, source.problem),
            logging.INFO if source.declined else logging.WARNING,
            f"{source.name} fails: {source.problem}"
            if is_outlet
            else f"no data from {source.name}: {source.problem}",
            f"{source.name} works again"
            if is_outlet
            else f"there is data from {source.name} again",
            _OUTAGE_QUIET,
        )


def about_claims(snapshot: Snapshot, *, can_look_up: bool) -> Iterator[Notice]:
    down = {source.name for source in snapshot.sources if not source.up}
    for source, claims in snapshot.unresolved.items():
        for named, reason in claims.items():
            # An outage has its own notice.
            if reason is Unresolved.UNKNOWN_JOB and source in down:
                continue
            if remedy := CLAIM_REMEDIES[source].get(reason):
                name = named if isinstance(named, str) else named.name
                text = f"the owner of {name} is not shown: {remedy}"
                yield Notice((text,), logging.WARNING, text)
    if snapshot.unresolved and not can_look_up:
        text = "sharers' own use and use without an allocation are not shown; those need hostPID"
        yield Notice((text,), logging.INFO, text)


def about_slurm(findings: SlurmFindings | None) -> Iterator[Notice]:
    if findings is None:
        return
    for problem in findings.map_problems:
        text = f"Slurm's jobs cannot be put on their devices: {problem}"
        yield Notice((text,), logging.WARNING, text)
    for job_id, device in findings.contradicted.items():
        text = (
            f"job {job_id} uses {device}, which the map of GRES indexes does not give it; check "
            "gres.conf or give --gres-map, and set ConstrainDevices=yes so that jobs cannot stray"
        )
        yield Notice(("contradiction", device), logging.WARNING, text)
    if findings.may_miss_jobs:
        text = (
            "no device is called free, since a Slurm job that runs no step would not show here; "
            "that needs PrologFlags=Contain in a slurm.conf that the agent can read, and the "
            "host's /sys/fs/cgroup"
        )
        yield Notice((text,), logging.INFO, text)


def about_health(devices: Sequence[Device]) -> Iterator[Notice]:
    for device, issue in distinct_issues(devices):
        if not device.up and not issue.reason.startswith("xid_"):
            yield Notice(("health", device.title, issue.reason))  # being down has its own notice
            continue
        verdict = "is unhealthy" if issue.action.is_fatal else "has an issue"
        yield Notice(
            ("health", device.title, issue.reason),
            logging.WARNING,
            f"{device.title} {verdict}: {issue.reason} ({issue.meaning}); action: {issue.action}",
            f"{device.title} no longer has {issue.reason}",
            _OUTAGE_QUIET,
        )


def about_gpus(
    records: Sequence[GpuRecord], selector: Selector, last_xid: Callable[[str], int | None]
) -> Iterator[Notice]:
    for record in records:
        gpu = record.gpu
        if not selector.concerns(gpu):
            continue
        title = gpu.title
        if record.problem:
            xid = last_xid(gpu.uuid)
            clue = f"its last XID was {xid}" if xid else "see the kernel log"
            text = f"{title} is down: {record.problem}"
            if record.status is not None:  # else the cause is not the GPU's
                text += f"; {clue}"
            resolved_text = f"GPU {gpu.index} is back"
            yield Notice(("down", gpu.index), logging.WARNING, text, resolved_text, _OUTAGE_QUIET)
        elif problem := record.report.layout_problem:
            lack = "some slices"
            if record.report.partitioned is None:
                lack = "memory, activity and slices, since its MIG mode is unknown"
            text = f"{title} may lack {lack}: {problem}{_remedy_for(problem)}"
            yield Notice(("layout", gpu.index), logging.WARNING, text)


def about_selection(devices: Sequence[Device], selector: Selector) -> Iterator[Notice]:
    seen: set[int | str] = set()
    for device in devices:
        seen.update(
            (device.gpu.index, device.gpu.uuid, *(device.slice.uuids if device.slice else ()))
        )
    unmatched = (selector.boards | selector.whole_gpus | selector.slice_uuids) - seen
    if unmatched or not devices:
        which = ", ".join(sorted(map(str, unmatched))[:10]) or "anything"
        text = f"--devices does not match {which} now; compare it with 'nvidia-smi -L'"
        yield Notice(("selection", which), logging.WARNING, text)


def about_rights(devices: Sequence[Device]) -> Iterator[Notice]:
    if any(device.up and device.slice and not device.slice.placement for device in devices):
        text = f"slices lack their placements and their own XIDs; those come {MORE_RIGHTS}"
        yield Notice(("rights",), logging.INFO, text)


def about_devices(devices: Sequence[Device], served: Mapping[str, str]) -> Iterator[Notice]:
    """`served` maps each configured field to the name that it is served under."""
    for device in devices:
        if device.up:
            yield from _about_profiling(device)
            yield from _about_absences(device, served)
        else:
            yield Notice(("profiling", device.title))


def _remedy_for(reason: str) -> str:
    return f"; those come {MORE_RIGHTS}" if reason == NO_PERMISSION else ""


def _about_profiling(device: Device) -> Iterator[Notice]:
    readings, title = device.readings, device.title
    if readings.profiling is ProfilingState.FAILING:
        yield Notice(
            ("profiling", title),
            logging.WARNING,
            f"profiling of {title} is failing: {readings.profiling_problem}; its other metrics "
            "go on, and it is tried again at intervals",
            f"profiling of {title} has stopped failing",
        )
    elif readings.profiling is ProfilingState.UNSUPPORTED:
        text = f"GPU {device.gpu.index} has no profiling: {readings.profiling_problem}"
        yield Notice((text,), logging.INFO, text)


def _about_absences(device: Device, served: Mapping[str, str]) -> Iterator[Notice]:
    # Profiled fields are judged a cycle later, and should not make the others repeat.
    by_reason = defaultdict(list)
    for field, reason in device.readings.absent.items():
        # A missing baseline is routine, and profiling has a notice of its own.
        if field in served and reason != Drop.NO_BASELINE and not reason.startswith("profiling"):
            by_reason[reason, catalogue.FIELDS[field].is_profiled].append(served[field])
    for (reason, _), names in by_reason.items():
        text = f"{device.title} lacks {', '.join(names)}: {reason}{_remedy_for(reason)}"
        yield Notice((text,), logging.INFO, text)
