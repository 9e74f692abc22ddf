"""The node at one moment: its devices, its sources and the metrics made from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.field import Kind
from gpuwarden.model.health import Figures, Issue, SwitchErrors, XidCount
from gpuwarden.model.owners import ALL, SOME, Labels, Owner
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import Outage, Readings, Sample
from gpuwarden.model.units import Drop

# A GPU's UUID, and a slice's instance id.
DeviceKey = tuple[str, int | None]
# The labels and the value of one series. A label with an empty value counts as absent.
Series = tuple[Labels, int | float]


class Device(Struct, frozen=True, gc=False):
    """A watched GPU or slice. Each stage of a cycle returns a copy with more fields filled in.

    1. `GpuTable.devices` sets the hardware: `gpu` to `read_at`, and `problem` to `is_passed_on`.
    2. `HealthTracker.with_health` sets `healthy` to `is_fenced_by_repair`, and adds the last XID.
    3. `DcgmSource.profile` sets `profiled_at`, and adds to `readings` and `busy_seconds`.
    4. `OwnerService.resolve` sets `owners` to `node_name`, `doubted_by` and `host_owners`.

    Until its stage has run, a field has its default, which means unknown.
    """

    gpu: Gpu
    slice: Slice | None
    up: bool
    share: float | None
    readings: Readings
    # Its GPU's readings, for the label fields.
    board: Readings
    busy_seconds: float | None
    # A slice, or a GPU that is known to be unpartitioned.
    allocatable: bool
    read_from: float
    read_until: float
    # The same on the wall clock. None without values.
    read_at: float | None = None
    # The time that `busy_seconds` covers.
    measured_seconds: float = 0.0
    owners: tuple[Owner, ...] = ()
    # None is unknown, which is not free.
    allocated: bool | None = None
    allocated_seconds: float | None = None
    # Where it differs from the snapshot's.
    node_name: str = ""
    # None is unknown.
    healthy: bool | None = None
    issues: tuple[Issue, ...] = ()
    xids: tuple[XidCount, ...] = ()
    # On the slices of a GPU that is not watched itself.
    xids_of_gpu: tuple[XidCount, ...] = ()
    # On a GPU that is up.
    figures: Figures | None = None
    fenced: bool = False
    # By a waiting, running or failed repair, and not only for a quarantine or a reboot.
    is_fenced_by_repair: bool = False
    # The sources that cannot tell whether it is allocated.
    doubted_by: tuple[str, ...] = ()
    # Why its GPU is down, and whether that is partitioned.
    problem: str = ""
    partitioned: bool | None = None
    # It is down only because the driver, the worker or the agent is slow.
    is_stalled: bool = False
    # It is down because another driver has it, such as vfio-pci.
    is_passed_on: bool = False
    # Use outside any pod or job, by user and container. Under a scheduler, the same processes are
    # also in `owners`, as one owner with the source process.
    host_owners: tuple[Owner, ...] = ()
    # When DCGM sampled a slice's profiled values, which can be after `read_until`.
    profiled_at: float = 0.0

    @property
    def shown_owners(self) -> tuple[Owner, ...]:
        """The owners to name to a person, without one that the host's owners repeat in full."""
        return (*(e for e in self.owners if self.repeated(e) != ALL), *self.host_owners)

    def repeated(self, owner: Owner) -> str | None:
        """Say how many of an owner's processes also belong to the host's owners."""
        named = {pid for each in self.host_owners if each is not owner for pid in each.pids}
        if named.isdisjoint(owner.pids):
            return None
        return ALL if named.issuperset(owner.pids) else SOME

    @property
    def key(self) -> DeviceKey:
        return self.gpu.uuid or str(self.gpu.index), self.slice.instance_id if self.slice else None

    @property
    def title(self) -> str:
        part = f" slice {self.slice.instance_id} ({self.slice.profile})" if self.slice else ""
        return f"GPU {self.gpu.index}{part}"


def distinct_issues(devices: Sequence[Device]) -> Iterator[tuple[Device, Issue]]:
    """List the health issues, each of a GPU once instead of again with each slice."""
    seen: set[tuple[object, str]] = set()
    for device in devices:
        for issue in device.issues:
            subject = device.key[0] if issue.inherited or not device.slice else device.key
            if (subject, issue.reason) not in seen:
                seen.add((subject, issue.reason))
                yield device, issue


# The index of a GPU that NVML does not list.
NO_INDEX = -1


class MissingGpu(Struct, frozen=True):
    """A GPU that the kernel knows of and NVML does not. It has a bus id, and perhaps no more."""

    gpu: Gpu
    issues: tuple[Issue, ...]
    xids: tuple[XidCount, ...] = ()

    @property
    def title(self) -> str:
        return f"GPU {self.gpu.pci_bus_id}"

    @property
    def healthy(self) -> bool | None:
        return False if any(each.action.is_fatal for each in self.issues) else None


class NodeVerdict(Struct, frozen=True):
    """The health of the node itself. Neither its devices nor the missing GPUs decide `healthy`."""

    # None is unknown.
    healthy: bool | None = None
    issues: tuple[Issue, ...] = ()
    missing: tuple[MissingGpu, ...] = ()
    switch_errors: tuple[SwitchErrors, ...] = ()

    @property
    def issues_of_missing(self) -> list[Issue]:
        return [issue for gpu in self.missing for issue in gpu.issues]


class WorkerCounts(Struct, frozen=True):
    """What has gone wrong with a source's workers since the start."""

    dropped: dict[Drop, int]
    restarts: int
    abandoned: int
    # Those that its source can have.
    reasons: tuple[Drop, ...]


class SourceStatus(Struct, frozen=True):
    """Whether a source is up, and if not, the cause and the remedy."""

    name: str
    up: bool
    problem: str
    last_success: float | None
    worker: WorkerCounts | None = None
    # An optional source that the agent was not given the right to. It has no series.
    declined: bool = False
    version: str = ""


def next_status(last: SourceStatus | None, name: str, problem: str, wall: float) -> SourceStatus:
    """Return the status after an attempt at `wall`, which succeeded unless there is a problem."""
    earlier = last.last_success if last else None
    return SourceStatus(name, not problem, problem, earlier if problem else round(wall, 3))


def status_after(
    last: SourceStatus | None, name: str, message: Sample | Outage, wall: float
) -> SourceStatus:
    if isinstance(message, Outage):
        return next_status(last, name, message.reason, wall)
    return replace(next_status(last, name, "", wall), version=message.version)


def with_failures(
    statuses: Iterable[SourceStatus], failures: Mapping[str, str]
) -> tuple[SourceStatus, ...]:
    """Mark the failed sources as down, and add those that have no status."""
    found = {each.name: each for each in statuses}
    for name, problem in failures.items():
        last = found.get(name) or SourceStatus(name, False, problem, None)
        found[name] = replace(last, up=False, problem=problem, declined=False)
    return tuple(found.values())


class Family(NamedTuple):
    """One metric with all its series. Outputs leave out a family that has none."""

    name: str
    kind: Kind
    help: str
    series: Sequence[Series] = ()


class Snapshot(Struct, frozen=True):
    """The result of one cycle."""

    node_name: str
    devices: tuple[Device, ...] = ()
    # NVML, or DCGM where that is the only source. None until the worker has reported.
    driver: SourceStatus | None = None
    # All of them, the driver too.
    sources: tuple[SourceStatus, ...] = ()
    # For each source whose allocations are known, the number of unresolved ones by reason.
    unresolved: dict[str, dict[str, int]] = {}
    repairs: RepairProgress | None = None
    # The metrics that only one integration has.
    families: tuple[Family, ...] = ()
    node: NodeVerdict = NodeVerdict()

    def unresolved_count(self, source: str) -> int:
        return sum(self.unresolved.get(source, {}).values())

    def doubt_of(self, source: str) -> str:
        """Say that the source cannot tell who holds a device, and why."""
        problem = next((each.problem for each in self.sources if each.name == source), "")
        return f"{source} cannot tell who holds it: {problem or 'see the log'}"


def titles(devices: Sequence[Device]) -> str:
    """Name devices briefly, as in: GPU 0, 2 and GPU 1 slice 7, 8."""
    gpus = [str(each.gpu.index) for each in devices if not each.slice]
    groups = [f"GPU {', '.join(gpus)}"] if gpus else []
    slices = [(each.gpu.index, str(each.slice.instance_id)) for each in devices if each.slice]
    for index, group in groupby(slices, lambda each: each[0]):
        groups.append(f"GPU {index} slice {', '.join(number for _, number in group)}")
    return " and ".join(groups)
