"""Turns a snapshot into the status that `gpuwarden status` and the node page show."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gpuwarden import __version__
from gpuwarden.agent import unknown_values
from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.recent_values import RecentValues, activity_of
from gpuwarden.base.durations import DAY
from gpuwarden.health.tracker import REPAIR
from gpuwarden.model import catalogue, status
from gpuwarden.model.devices import Slice
from gpuwarden.model.health import Issue, XidCount
from gpuwarden.model.owners import Owner
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device, MissingGpu, Snapshot
from gpuwarden.model.status import GpuStatus, IssueStatus, NodeStatus, SliceStatus
from gpuwarden.model.xids import rule_for

_NO_MATCH = "--devices matches nothing now; compare it with 'nvidia-smi -L'"
_ALL_MISSING = "NVML lists none of the watched GPUs"
_MAX_XIDS = 5


def status_of(cycle: Cycle, recent: RecentValues | None = None) -> NodeStatus:
    """Summarise the last snapshot, unless it is too old. With `recent`, add the history."""
    stall = cycle.stall()
    snapshot = Snapshot(cycle.snapshot.node_name) if stall else cycle.snapshot
    driver = snapshot.driver.problem if snapshot.driver else "the agent is starting"
    by_gpu: dict[str, list[Device]] = defaultdict(list)
    for device in snapshot.devices:
        by_gpu[device.key[0]].append(device)
    versions = (each.board.values.get(catalogue.DRIVER_VERSION) for each in snapshot.devices)
    is_empty = not by_gpu and cycle.health.knows_all_gpus
    why_empty = _ALL_MISSING if snapshot.node.missing else _NO_MATCH
    return NodeStatus(
        time=round(time.time(), 3),
        node_name=snapshot.node_name,
        agent_version=__version__,
        from_agent=True,
        simulated=cycle.settings.simulation is not None,
        problem=stall or driver or (why_empty if is_empty else None),
        driver_version=next((str(each) for each in versions if each), None),
        gpus=tuple(_gpu(devices, cycle, recent) for devices in by_gpu.values()),
        sources=tuple(
            status.SourceState(
                each.name, each.up, each.declined, each.problem or None, each.last_success
            )
            for each in snapshot.sources
        ),
        unresolved_claims=sum(map(snapshot.unresolved_count, snapshot.unresolved)),
        node_healthy=snapshot.node.healthy,
        node_issues=tuple(map(_issue, snapshot.node.issues)),
        missing_gpus=tuple(_missing_gpu(each, cycle) for each in snapshot.node.missing),
        automation=_automation(snapshot.repairs or RepairProgress()),
    )


def _automation(repairs: RepairProgress) -> status.AutomationStatus:
    state = repairs.fences
    held_back = state.held_back.text if state.held_back else None
    return status.AutomationStatus(state.fences, state.is_paused, held_back, repairs.reboot_waiting)


def _missing_gpu(missing: MissingGpu, cycle: Cycle) -> status.MissingGpuStatus:
    gpu, issues = missing.gpu, tuple(map(_issue, missing.issues))
    xids = _xids(missing.xids, cycle)
    return status.MissingGpuStatus(
        gpu.pci_bus_id, gpu.uuid or None, gpu.model or None, missing.healthy, issues, xids
    )


def _gpu(devices: Sequence[Device], cycle: Cycle, recent: RecentValues | None) -> GpuStatus:
    first, gpu = devices[0], devices[0].gpu
    slices = [_slice(each.slice, _common(each, cycle, recent)) for each in devices if each.slice]
    repairs = cycle.snapshot.repairs or RepairProgress()
    is_held_by_repair = REPAIR in cycle.health.tracker.fences.get(gpu.uuid, ())
    own: dict[str, Any]
    if first.slice:  # the GPU itself is not watched
        readings = Readings()
        own = {"issues": _issues_of(first, cycle, inherited=True)}
        own["healthy"] = False if any(each.action.is_fatal for each in own["issues"]) else None
        own["xids"] = _xids(first.xids_of_gpu, cycle)
        own["unknown"] = dict(unknown_values.OF_UNWATCHED_GPU)
        if own["healthy"] is False:
            del own["unknown"]["healthy"]
    else:
        readings, own = first.readings, _common(first, cycle, recent)
    return GpuStatus(
        index=gpu.index,
        uuid=gpu.uuid or None,
        pci_bus_id=gpu.pci_bus_id or None,
        model=gpu.model or None,
        minor=gpu.minor,
        up=first.up,
        problem=first.problem or None,
        read_at=first.read_at,
        fenced=first.fenced,
        repair_step=repairs.stage_of(gpu.uuid),
        repair_waiting_for=repairs.waiting.get(gpu.uuid),
        repair_failed=is_held_by_repair and not repairs.stage_of(gpu.uuid),
        auto_reset_given_up=gpu.uuid in repairs.given_up,
        quarantined=repairs.fences.quarantined.concerns(gpu.uuid),
        power_watts=readings.number(catalogue.POWER),
        power_limit_watts=readings.number(catalogue.POWER_LIMIT),
        temperature_celsius=readings.number(catalogue.TEMPERATURE),
        mig=first.partitioned,
        slots=next((each.slice.slots for each in devices if each.slice and each.slice.slots), None),
        slices=tuple(sorted(slices, key=lambda each: each.start or 0)),
        passed_on=first.is_passed_on,
        suspected=tuple(e.reason for e in first.figures.suspected) if first.figures else (),
        **own,
    )


def _slice(part: Slice, common: dict[str, Any]) -> SliceStatus:
    return SliceStatus(
        instance_id=part.instance_id,
        uuids=part.uuids,
        profile=part.profile,
        share_ratio=part.share,
        start=part.placement.start if part.placement else None,
        size=part.placement.size if part.placement else None,
        multiprocessors=part.multiprocessors,
        usable_multiprocessors=part.usable_multiprocessors,
        **common,
    )


def _common(device: Device, cycle: Cycle, recent: RecentValues | None) -> dict[str, Any]:
    readings = device.readings
    activity, source = activity_of(readings)
    unified = readings.unified_memory
    return {
        "activity_ratio": activity,
        "activity_source": source,
        "profiling": readings.profiling,
        "memory_used_bytes": readings.number(catalogue.MEMORY_USED),
        "memory_total_bytes": readings.number(catalogue.MEMORY_TOTAL),
        "unified_memory_used_bytes": unified.used if unified else None,
        "unified_memory_total_bytes": unified.total if unified else None,
        "allocated": device.allocated,
        "owners": tuple(_owner(each, device) for each in device.owners + device.host_owners),
        "healthy": device.healthy,
        "issues": _issues_of(device, cycle, inherited=False),
        "xids": _xids(device.xids, cycle),
        "unknown": unknown_values.explain(device, cycle),
        "history": recent.history_of(device) if recent else None,
    }


def _owner(owner: Owner, device: Device) -> status.OwnerStatus:
    figures = owner.share, owner.memory, owner.utilisation
    return status.OwnerStatus(
        owner.title, owner.source, dict(owner.labels), *figures, device.repeated(owner)
    )


def _xids(counts: Sequence[XidCount], cycle: Cycle) -> tuple[status.XidStatus, ...]:
    overrides = cycle.settings.overrides.xids
    return tuple(
        status.XidStatus(each.code, each.count, each.last, rule_for(each.code, overrides).meaning)
        for each in reversed(counts[-_MAX_XIDS:])
        if cycle.health.wall() - each.last < DAY
    )


def _issues_of(device: Device, cycle: Cycle, *, inherited: bool) -> tuple[IssueStatus, ...]:
    """List a device's own issues, or those that it has from its GPU."""
    found = (each for each in device.issues if each.inherited == inherited)
    return tuple(_issue(cycle.repairs.with_present_remedy(device.gpu.uuid, e)) for e in found)


def _issue(issue: Issue) -> IssueStatus:
    return IssueStatus(
        issue.reason, issue.action, issue.meaning, issue.since, issue.message, issue.remedy
    )
