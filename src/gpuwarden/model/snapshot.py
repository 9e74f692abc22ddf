"""The node at one moment: everything that a page is rendered from."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.integrations.kubernetes.state import DraDevice
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.families import Family
from gpuwarden.model.health import Issue, XidCount
from gpuwarden.model.owners import Owner, Unresolved
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import Outage, Readings, Sample
from gpuwarden.model.units import NVML_DROPS, Drop

# A GPU's UUID, and a slice's instance id.
DeviceKey = tuple[str, int | None]


class Device(Struct, frozen=True, gc=False):
    """A watched GPU or slice. `board` holds its GPU's readings, for the label fields."""

    gpu: Gpu
    slice: Slice | None
    up: bool
    share: float | None
    readings: Readings
    board: Readings
    busy_seconds: float | None
    # A slice, or a GPU that is known to be unpartitioned.
    allocatable: bool
    read_from: float
    read_until: float
    # The same on the wall clock. None without values.
    read_at: float | None = None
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
    fenced: bool = False
    # The sources that cannot tell whether it is handed out.
    doubted_by: tuple[str, ...] = ()
    # Why its GPU is down, and whether that is partitioned.
    problem: str = ""
    partitioned: bool | None = None

    @property
    def key(self) -> DeviceKey:
        return self.gpu.uuid or str(self.gpu.index), self.slice.instance_id if self.slice else None

    @property
    def title(self) -> str:
        part = f" slice {self.slice.instance_id} ({self.slice.profile})" if self.slice else ""
        return f"GPU {self.gpu.index}{part}"


def distinct_issues(devices: Sequence[Device]) -> Iterator[tuple[Device, Issue]]:
    """A GPU's issue comes once, instead of again with each slice."""
    told: set[tuple[object, str]] = set()
    for device in devices:
        for issue in device.issues:
            bearer = device.key[0] if issue.inherited or not device.slice else device.key
            if (bearer, issue.reason) not in told:
                told.add((bearer, issue.reason))
                yield device, issue


class WorkerCounts(Struct, frozen=True):
    dropped: dict[Drop, int]
    restarts: int
    abandoned: int
    # Those that its source can have.
    reasons: tuple[Drop, ...] = NVML_DROPS


class SourceStatus(Struct, frozen=True):
    name: str
    up: bool
    problem: str
    last_success: float | None
    worker: WorkerCounts | None = None
    # An optional source that we were not given the right to. It has no series.
    declined: bool = False
    version: str = ""


def next_status(last: SourceStatus | None, name: str, problem: str, wall: float) -> SourceStatus:
    """After an attempt at that time, which has succeeded unless there is a problem."""
    earlier = last.last_success if last else None
    return SourceStatus(name, not problem, problem, earlier if problem else round(wall, 3))


def status_after(
    last: SourceStatus | None, name: str, message: Sample | Outage, wall: float
) -> SourceStatus:
    if isinstance(message, Outage):
        return next_status(last, name, message.reason, wall)
    return replace(next_status(last, name, "", wall), version=message.version)


class SlurmFindings(Struct, frozen=True):
    # For each job that was seen on a device which the map does not give it, that device's title.
    contradicted: dict[str, str]
    map_problems: tuple[str, ...]
    # Whether a device may be held by a job that does not show on this node.
    may_miss_jobs: bool


# By what the claim calls its device.
Claims = dict[str | DraDevice, Unresolved]


class Snapshot(Struct, frozen=True):
    node_name: str
    devices: tuple[Device, ...] = ()
    sources: tuple[SourceStatus, ...] = ()
    # For each source whose claims are known.
    unresolved: dict[str, Claims] = {}
    slurm: SlurmFindings | None = None
    repairs: RepairProgress | None = None
    # The metrics that only one integration has.
    families: tuple[Family, ...] = ()
