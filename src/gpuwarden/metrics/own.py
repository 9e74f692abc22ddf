"""The gpuwarden_* metrics, grouped by what each one describes."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gpuwarden import __version__
from gpuwarden.model import catalogue
from gpuwarden.model.fencing import HeldBack
from gpuwarden.model.field import Kind
from gpuwarden.model.health import Figures, Issue, XidCount
from gpuwarden.model.owners import Labels, Owner
from gpuwarden.model.repairs import RepairProgress, Result
from gpuwarden.model.snapshot import (
    Device,
    MissingGpu,
    NodeVerdict,
    Series,
    SourceStatus,
    WorkerCounts,
)

_Subject = TypeVar("_Subject")
# No series, the value of one, or several with their further labels.
_Values = float | list[Series] | None


class Metric(NamedTuple, Generic[_Subject]):
    """Defines one family. `read` gives a subject's values, and may add the `labels`."""

    name: str
    help: str
    read: Callable[[_Subject], _Values]
    labels: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        return Kind.COUNTER if self.name.endswith("_total") else Kind.GAUGE


def _device_info(device: Device) -> _Values:
    gpu, part = device.gpu, device.slice
    labels: Labels = ("pci_bus_id", gpu.pci_bus_id), ("model", gpu.model)
    if gpu.minor is not None:
        labels += (("minor", str(gpu.minor)),)
    if part:
        labels += ("mig_uuid", part.uuids[0] if part.uuids else ""), ("profile", part.profile)
    if part and (placement := part.placement):
        labels += (
            ("profile_id", str(placement.profile_id)),
            ("placement_start", str(placement.start)),
            ("placement_size", str(placement.size)),
        )
    return [(labels, 1)]


def _joules(device: Device) -> _Values:
    millijoules = device.readings.number(catalogue.ENERGY)
    return None if millijoules is None else millijoules / 1000


def _sm_hertz(device: Device) -> _Values:
    megahertz = None if device.slice else device.readings.number(catalogue.SM_CLOCK)
    return None if megahertz is None else megahertz * 1_000_000


def _labelled(name: str, text: str | None) -> _Values:
    """Give one series of value 1 with this label, or none if there is no text for it."""
    return [(((name, str(text)),), 1)] if text else None


def _held_back(held_back: HeldBack | None) -> _Values:
    return _labelled("reason", held_back.hindrance) if held_back else None


def _issues(issues: Sequence[Issue]) -> _Values:
    return [((("reason", each.reason), ("action", each.action.value)), 1) for each in issues]


def _messages(issues: Sequence[Issue]) -> _Values:
    return [((("reason", each.reason), ("message", each.message)), 1) for each in issues]


# fmt: off
DEVICE_METRICS: tuple[Metric[Device], ...] = (
    Metric("gpuwarden_device_info",
           "1 for each known GPU and slice. The labels identify the device.",
           _device_info,
           ("pci_bus_id", "model", "minor", "mig_uuid", "profile",
            "profile_id", "placement_start", "placement_size")),
    Metric("gpuwarden_device_up",
           "1 while the device answers. 0 while it is lost, missing or hangs, while NVML is "
           "missing, and while the agent has closed NVML for a reset.",
           lambda device: int(device.up)),
    Metric("gpuwarden_device_read_timestamp_seconds",
           "Unix time of the device's latest reading. The device's counters change only with it.",
           lambda device: device.read_at),
    Metric("gpuwarden_device_share_ratio",
           "A slice's fraction of its GPU, counted in compute slices. 1 for a GPU without MIG.",
           lambda device: device.share),
    Metric("gpuwarden_device_memory_used_bytes",
           "Memory in use on a slice, or on a GPU without MIG.",
           lambda device: device.readings.number(catalogue.MEMORY_USED)),
    Metric("gpuwarden_device_memory_total_bytes",
           "Total memory of a slice, or of a GPU without MIG.",
           lambda device: device.readings.number(catalogue.MEMORY_TOTAL)),
    Metric("gpuwarden_device_unified_memory_used_bytes",
           "System memory in use, by the CPU's programs too, where a GPU has no memory of its own.",
           lambda device: each.used if (each := device.readings.unified_memory) else None),
    Metric("gpuwarden_device_unified_memory_total_bytes",
           "Total system memory, where a GPU has no memory of its own.",
           lambda device: each.total if (each := device.readings.unified_memory) else None),
    Metric("gpuwarden_device_busy_seconds_total",
           "Time for which a slice, or a GPU without MIG, was busy. Absent while its activity is "
           "not measured.",
           lambda device: device.busy_seconds),
    Metric("gpuwarden_device_allocated",
           "1 if the device is allocated to a pod or job, 0 if it is free. Absent while that is "
           "unknown.",
           lambda device: None if device.allocated is None else int(device.allocated)),
    Metric("gpuwarden_device_allocated_seconds_total",
           "Time for which the device is known to have been allocated to a pod or job.",
           lambda device: device.allocated_seconds),
    Metric("gpuwarden_board_energy_joules_total",
           "Energy that the GPU has used since the driver was loaded.",
           _joules),
    Metric("gpuwarden_board_sm_clock_hertz",
           "Clock speed of the GPU's streaming multiprocessors.",
           _sm_hertz),
    Metric("gpuwarden_profiling_state",
           "1 for the device's current profiling state: active, warming, unsupported or failing.",
           lambda device: _labelled("state", device.readings.profiling),
           ("state",)),
    Metric("gpuwarden_device_healthy",
           "0 if the device needs a reset, a reboot or a replacement, otherwise 1. Absent while "
           "its health is unknown.",
           lambda device: None if device.healthy is None else int(device.healthy)),
    Metric("gpuwarden_health_issue",
           "1 for each health issue of the device. The label action is the remedy. A slice also "
           "shows the issues of its GPU.",
           lambda device: _issues(device.issues) if device.issues else None,
           ("reason", "action")),
    Metric("gpuwarden_health_issue_info",
           "1 for each health issue of the device. The label message says what happened, when, "
           "and what to do.",
           lambda device: _messages(device.issues) if device.issues else None,
           ("reason", "message")),
    Metric("gpuwarden_device_fenced",
           "1 while a waiting, running or failed repair keeps new work off the device.",
           lambda device: 1 if device.is_fenced_by_repair else None),
)

FIGURE_METRICS: tuple[Metric[Figures], ...] = (
    Metric("gpuwarden_nvlinks_up",
           "How many of the GPU's NVLinks are active. Absent under MIG.",
           lambda figures: figures.nvlinks_up),
    Metric("gpuwarden_nvlinks_expected",
           "How many of the GPU's NVLinks should be active. Absent under MIG.",
           lambda figures: figures.nvlinks_expected),
    Metric("gpuwarden_device_throttled_seconds_total",
           "Time for which the GPU's clocks were held down, by reason.",
           lambda figures: [((("reason", why),), seconds)
                            for why, seconds in figures.throttled_seconds.items()],
           ("reason",)),
)

# By name, what a missing GPU has of DEVICE_METRICS.
MISSING_GPU_VALUES: dict[str, Callable[[MissingGpu], _Values]] = {
    "gpuwarden_device_info":
        lambda missing: [((("model", missing.gpu.model),), 1)],
    "gpuwarden_device_up": lambda _: 0,
    "gpuwarden_device_healthy": lambda missing: None if missing.healthy is None else 0,
    "gpuwarden_health_issue": lambda missing: _issues(missing.issues),
    "gpuwarden_health_issue_info": lambda missing: _messages(missing.issues),
}

NODE_METRICS: tuple[Metric[NodeVerdict], ...] = (
    Metric("gpuwarden_node_healthy",
           "0 if the node itself has an issue that needs a reset, a reboot or a replacement, "
           "otherwise 1. Absent while that is unknown.",
           lambda node: None if node.healthy is None else int(node.healthy)),
    Metric("gpuwarden_node_issue",
           "1 for each health issue of the node itself. The label action is the remedy.",
           lambda node: _issues(node.issues),
           ("reason", "action")),
    Metric("gpuwarden_node_issue_info",
           "1 for each health issue of the node itself. The label message says what happened, "
           "when, and what to do.",
           lambda node: _messages(node.issues),
           ("reason", "message")),
    Metric("gpuwarden_sxid_errors_total",
           "Errors of an NVSwitch since the node booted, from the kernel log.",
           lambda node: [((("pci_bus_id", each.pci_bus_id), ("sxid", str(each.sxid)),
                           ("fatal", str(each.is_fatal).lower())), each.count)
                         for each in node.switch_errors],
           ("pci_bus_id", "sxid", "fatal")),
)

XID_METRICS: tuple[Metric[tuple[XidCount, ...]], ...] = (
    Metric("gpuwarden_xid_errors_total",
           "XID errors since the node booted. An XID counts on the slice that it names, or else "
           "on the GPU.",
           lambda counts: [((("xid", str(each.code)),), each.count) for each in counts],
           ("xid",)),
    Metric("gpuwarden_xid_last_timestamp_seconds",
           "Unix time at which this XID last occurred on the device.",
           lambda counts: [((("xid", str(each.code)),), each.last) for each in counts],
           ("xid",)),
)

OWNER_METRICS: tuple[Metric[Owner], ...] = (
    Metric("gpuwarden_owner_info",
           "1 for each current owner of a device. The labels identify the pod, job or user.",
           lambda _: 1),
    Metric("gpuwarden_owner_share_ratio",
           "The owner's fraction of everything that is allocated on a shared device.",
           lambda owner: owner.share),
    Metric("gpuwarden_owner_memory_bytes",
           "Memory that the owner's processes use on a shared device.",
           lambda owner: owner.memory),
    Metric("gpuwarden_owner_utilization_ratio",
           "Fraction of the time in which the owner's processes keep a shared GPU busy.",
           lambda owner: owner.utilisation),
)

UNRESOLVED_METRICS: tuple[Metric[dict[str, int]], ...] = (
    Metric("gpuwarden_unresolved_claims",
           "Allocations that the agent cannot match to a device now. Their owners are not shown.",
           lambda counts: [((("reason", why),), count) for why, count in counts.items()],
           ("reason",)),
)

REPAIR_METRICS: tuple[Metric[RepairProgress], ...] = (
    Metric("gpuwarden_resets_total",
           "GPU resets since the agent started, by their result.",
           lambda repairs: [((("result", each.value),), repairs.results[each]) for each in Result],
           ("result",)),
    Metric("gpuwarden_node_fenced",
           "1 for each fence that the agent has set in a scheduler, for a verdict or a repair.",
           lambda repairs: [((("fence", name),), 1) for name in repairs.fences.fences],
           ("fence",)),
    Metric("gpuwarden_automation_held_back",
           "1 while something unhealthy is not fenced or repaired automatically. The label reason "
           "is paused, limit, no_count or no_fence.",
           lambda repairs: _held_back(repairs.fences.held_back),
           ("reason",)),
    Metric("gpuwarden_automation_paused",
           "1 while the switch that pauses automatic fences and repairs is on.",
           lambda repairs: 1 if repairs.fences.is_paused else None),
)

# The subject is a GPU's UUID, with the progress of the repairs.
GPU_REPAIR_METRICS: tuple[Metric[tuple[str, RepairProgress]], ...] = (
    Metric("gpuwarden_repair_step",
           "1 while the GPU is being reset or partitioned, or waits for that. The label step is "
           "the current stage.",
           lambda gpu: _labelled("step", gpu[1].stage_of(gpu[0])),
           ("step",)),
    Metric("gpuwarden_device_quarantined",
           "1 while --quarantine keeps new work off the GPU, one of its slices, or its whole node.",
           lambda gpu: 1 if gpu[1].fences.quarantined.concerns(gpu[0]) else None),
    Metric("gpuwarden_auto_reset_given_up",
           "1 while the GPU needs a reset but has reached its daily limit of automatic resets.",
           lambda gpu: 1 if gpu[0] in gpu[1].given_up else None),
)

SOURCE_METRICS: tuple[Metric[SourceStatus], ...] = (
    Metric("gpuwarden_source_up",
           "1 while the source works, 0 while it is down.",
           lambda source: int(source.up)),
    Metric("gpuwarden_source_last_success_timestamp_seconds",
           "Unix time at which the source last answered. Absent until its first answer.",
           lambda source: source.last_success),
    Metric("gpuwarden_source_info",
           "1 while DCGM answers. The label version is the version of its engine.",
           lambda source: _labelled("version", source.version),
           ("version",)),
)

WORKER_METRICS: tuple[Metric[WorkerCounts], ...] = (
    Metric("gpuwarden_source_dropped_values_total",
           "Values that were left out because they could not be read or were implausible.",
           lambda worker: [((("reason", e.value),), worker.dropped.get(e, 0))
                           for e in worker.reasons],
           ("reason",)),
    Metric("gpuwarden_source_restarts_total",
           "Worker processes that were replaced because they died, hung, or could not see a GPU "
           "that had come back.",
           lambda worker: worker.restarts),
    Metric("gpuwarden_source_abandoned_workers",
           "Worker processes that were killed but still exist, because they are stuck in the "
           "driver.",
           lambda worker: worker.abandoned),
)

# The subject is whether the GPUs are simulated.
BUILD_METRICS: tuple[Metric[bool], ...] = (
    Metric("gpuwarden_build_info",
           "Always 1. The labels give the agent's version, and whether its GPUs are simulated.",
           lambda flag: [((("version", __version__), ("simulated", str(flag).lower())), 1)],
           ("version", "simulated")),
)
# fmt: on
