"""The gpuwarden_* families: the name, help text and series of each."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gpuwarden.model import catalogue
from gpuwarden.model.health import XidCount
from gpuwarden.model.owners import Labels, Owner, Unresolved
from gpuwarden.model.repairs import RepairProgress, Result
from gpuwarden.model.snapshot import Device, SlurmFindings, SourceStatus, WorkerCounts

_Subject = TypeVar("_Subject")
# Nothing, one number, or numbers with more labels.
_Series = float | Sequence[tuple[Labels, float]] | None


class Build(NamedTuple):
    version: str
    simulated: bool


class Family(NamedTuple, Generic[_Subject]):
    name: str
    labels: tuple[str, ...]
    help: str
    series: Callable[[_Subject], _Series]

    @property
    def kind(self) -> str:
        return "counter" if self.name.endswith("_total") else "gauge"


def _info(device: Device) -> _Series:
    gpu, part = device.gpu, device.slice
    facts: dict[str, object] = {
        "pci_bus_id": gpu.pci_bus_id,
        "model": gpu.model,
        "minor": gpu.minor,
    }
    if part:
        facts |= {"mig_uuid": next(iter(part.uuids), None), "profile": part.profile}
    if part and (placement := part.placement):
        facts |= {
            "profile_id": placement.profile_id,
            "placement_start": placement.start,
            "placement_size": placement.size,
        }
    return [(tuple((name, str(fact)) for name, fact in facts.items() if fact is not None), 1)]


def _joules(device: Device) -> _Series:
    millijoules = device.readings.number(catalogue.ENERGY)
    return None if millijoules is None else millijoules / 1000


def _profiling_state(device: Device) -> _Series:
    state = device.readings.profiling
    return [((("state", state.value),), 1)] if state else []


def _repair_step(gpu: tuple[str, RepairProgress]) -> _Series:
    uuid, repairs = gpu
    return [((("step", repairs.stages[uuid].value),), 1)] if uuid in repairs.stages else []


def _build_info(build: Build) -> _Series:
    return [((("version", build.version), ("simulated", str(build.simulated).lower())), 1)]


DEVICE_FAMILIES: tuple[Family[Device], ...] = (
    Family(
        "gpuwarden_device_info",
        (
            *("pci_bus_id", "model", "minor", "mig_uuid", "profile"),
            *("profile_id", "placement_start", "placement_size"),
        ),
        "1 for each known GPU and slice. The labels say what it is.",
        _info,
    ),
    Family(
        "gpuwarden_device_up",
        (),
        "1 while the device answers; 0 while it is lost or hangs, or NVML is released or absent.",
        lambda device: int(device.up),
    ),
    Family(
        "gpuwarden_device_read_timestamp_seconds",
        (),
        "When the device's present values were read. It moves only when its counters do.",
        lambda device: device.read_at,
    ),
    Family(
        "gpuwarden_device_share_ratio",
        (),
        "The device's part of its board, by compute slices. An unpartitioned GPU has 1.",
        lambda device: device.share,
    ),
    Family(
        "gpuwarden_device_memory_used_bytes",
        (),
        "Allocated memory of a slice or an unpartitioned GPU.",
        lambda device: device.readings.number(catalogue.MEMORY_USED),
    ),
    Family(
        "gpuwarden_device_memory_total_bytes",
        (),
        "All memory of a slice or an unpartitioned GPU.",
        lambda device: device.readings.number(catalogue.MEMORY_TOTAL),
    ),
    Family(
        "gpuwarden_device_busy_seconds_total",
        (),
        "Time that a slice or an unpartitioned GPU has worked. Absent while it is not measured.",
        lambda device: device.busy_seconds,
    ),
    Family(
        "gpuwarden_device_allocated",
        (),
        "1 if the device is handed out, 0 if it is free. Absent while that is unknown.",
        lambda device: None if device.allocated is None else int(device.allocated),
    ),
    Family(
        "gpuwarden_device_allocated_seconds_total",
        (),
        "Time for which the device is known to have been handed out.",
        lambda device: device.allocated_seconds,
    ),
    Family(
        "gpuwarden_board_energy_joules_total",
        (),
        "Energy that the board has used since the driver was loaded.",
        _joules,
    ),
    Family(
        "gpuwarden_profiling_state",
        ("state",),
        "1, with the device's present state: active, warming, unsupported or failing.",
        _profiling_state,
    ),
    Family(
        "gpuwarden_device_healthy",
        (),
        "0 if the device needs a reset, a reboot or replacing, else 1. Absent while unknown.",
        lambda device: None if device.healthy is None else int(device.healthy),
    ),
    Family(
        "gpuwarden_health_issue",
        ("reason", "action"),
        "1 for each cause of the verdict, with its remedy. Slices repeat those of their GPU.",
        lambda device: [
            ((("reason", each.reason), ("action", each.action.value)), 1) for each in device.issues
        ],
    ),
    Family(
        "gpuwarden_device_fenced",
        (),
        "1 while a repair, or one that failed, keeps new work off the device.",
        lambda device: 1 if device.fenced else None,
    ),
)

XID_FAMILIES: tuple[Family[tuple[XidCount, ...]], ...] = (
    Family(
        "gpuwarden_xid_errors_total",
        ("xid",),
        "XIDs in this boot, on the slice that they name or else on the GPU.",
        lambda counts: [((("xid", str(each.code)),), each.count) for each in counts],
    ),
    Family(
        "gpuwarden_xid_last_timestamp_seconds",
        ("xid",),
        "When the last of them came.",
        lambda counts: [((("xid", str(each.code)),), each.last) for each in counts],
    ),
)

OWNER_FAMILIES: tuple[Family[Owner], ...] = (
    Family(
        "gpuwarden_owner_info",
        (),
        "1 for each device and owner, while it is held.",
        lambda _: 1,
    ),
    Family(
        "gpuwarden_owner_share_ratio",
        (),
        "The owner's part of what is handed out of a shared device.",
        lambda owner: owner.share,
    ),
    Family(
        "gpuwarden_owner_memory_bytes",
        (),
        "Memory that the owner's own processes have on a shared device.",
        lambda owner: owner.memory,
    ),
    Family(
        "gpuwarden_owner_utilization_ratio",
        (),
        "How busy the owner's own processes keep a shared GPU.",
        lambda owner: owner.utilisation,
    ),
)

CLAIM_FAMILIES: tuple[Family[dict[Unresolved, int]], ...] = (
    Family(
        "gpuwarden_unresolved_claims",
        ("reason",),
        "Claimed devices that have no owner series now.",
        lambda counts: [((("reason", why.value),), count) for why, count in counts.items()],
    ),
)

SLURM_FAMILIES: tuple[Family[SlurmFindings], ...] = (
    Family(
        "gpuwarden_slurm_contradicted_jobs",
        (),
        "Running jobs that were seen on a device which the map of GRES indexes does not give them.",
        lambda findings: len(findings.contradicted),
    ),
)

REPAIR_FAMILIES: tuple[Family[RepairProgress], ...] = (
    Family(
        "gpuwarden_resets_total",
        ("result",),
        "Resets since the agent started, by how they ended.",
        lambda repairs: [((("result", each.value),), repairs.results[each]) for each in Result],
    ),
)

UNDER_REPAIR_FAMILIES: tuple[Family[tuple[str, RepairProgress]], ...] = (
    Family(
        "gpuwarden_repair_step",
        ("step",),
        "1 while the GPU is being reset or partitioned, with the step that this is at.",
        _repair_step,
    ),
    Family(
        "gpuwarden_auto_reset_given_up",
        (),
        "1 while the GPU needs a reset and has had its automatic ones for the day.",
        lambda gpu: 1 if gpu[0] in gpu[1].given_up else None,
    ),
)

SOURCE_FAMILIES: tuple[Family[SourceStatus], ...] = (
    Family(
        "gpuwarden_source_up",
        (),
        "1 while the source answers.",
        lambda source: int(source.up),
    ),
    Family(
        "gpuwarden_source_last_success_timestamp_seconds",
        (),
        "When the source last answered. Absent until it has.",
        lambda source: source.last_success,
    ),
    Family(
        "gpuwarden_source_info",
        ("version",),
        "1 for DCGM while it answers, with the version of its engine.",
        lambda source: [((("version", source.version),), 1)] if source.version else [],
    ),
)

WORKER_FAMILIES: tuple[Family[WorkerCounts], ...] = (
    Family(
        "gpuwarden_source_dropped_values_total",
        ("reason",),
        "Values that were not served because they could not be had or could not be true.",
        lambda worker: [
            ((("reason", why.value),), worker.dropped.get(why, 0)) for why in worker.reasons
        ],
    ),
    Family(
        "gpuwarden_source_restarts_total",
        (),
        "Workers that were replaced because they died, froze or could not see a returned GPU.",
        lambda worker: worker.restarts,
    ),
    Family(
        "gpuwarden_source_abandoned_workers",
        (),
        "Workers that were killed and still exist, stuck in the driver.",
        lambda worker: worker.abandoned,
    ),
)

BUILD_FAMILIES: tuple[Family[Build], ...] = (
    Family(
        "gpuwarden_build_info",
        ("version", "simulated"),
        "1. The labels give the agent's version, and whether its GPUs are simulated.",
        _build_info,
    ),
)
