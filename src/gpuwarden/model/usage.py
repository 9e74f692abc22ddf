"""What one owner used of one device, and the totals of a team."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from gpuwarden.model import catalogue
from gpuwarden.model.owners import Labels
from gpuwarden.model.snapshot import Device

# A stored value beyond these is damaged, and no date or sum could be shown for it.
UnixTime = Annotated[float, Meta(ge=-1e10, le=1e11)]
_Amount = Annotated[float, Meta(ge=-1e18, le=1e18)]
_Bytes = Annotated[int, Meta(ge=0, le=2**62)]


class UsedGpu(Struct, frozen=True, kw_only=True):
    """The GPU or slice of a record. A scheduler may not recall which one an ended job had."""

    # If so this is None, the UUID is empty, and so is the model unless only one is possible.
    index: int | None
    uuid: str
    model: str
    instance_id: int | None = None
    profile: str = ""
    memory_total_bytes: _Bytes | None = None


def used_gpu(device: Device) -> UsedGpu:
    part, total = device.slice, device.readings.number(catalogue.MEMORY_TOTAL)
    return UsedGpu(
        index=device.gpu.index,
        uuid=device.gpu.uuid,
        model=device.gpu.model,
        instance_id=part.instance_id if part else None,
        profile=part.profile if part else "",
        memory_total_bytes=None if total is None else int(total),
    )


def fraction_of(device: Device) -> float | None:
    """Return a device's part of a whole GPU. A GPU that has never answered counts as whole."""
    return device.share if device.slice or device.partitioned is not None else 1.0


class RecordedXid(Struct, frozen=True, kw_only=True):
    code: int
    count: int
    # The Unix time of the first.
    at: UnixTime
    meaning: str
    action: str
    # Others held the device or the GPU too, and may have caused it.
    is_shared: bool = False


class RecordedIssue(Struct, frozen=True, kw_only=True):
    reason: str
    at: UnixTime
    meaning: str
    action: str


class UsageRecord(Struct, kw_only=True):
    """One owner's time on one device. Times are Unix times, and None means unmeasured."""

    # Unique on the node. Saving a record again replaces the one with its id.
    id: str
    node_name: str
    # With `source`, as on gpuwarden_owner_info.
    owner: dict[str, str]
    # The id of the owner's `Run`, if it is known.
    run_id: str = ""
    # What is no label, such as a job's name, its array task and its number of restarts.
    details: dict[str, str] = {}
    # The user who may see it, besides root and the agent's own user.
    uid: int | None = None
    gpu: UsedGpu
    start: UnixTime
    # While `is_running`, the time up to which it has been counted.
    end: UnixTime
    is_running: bool
    # In whole GPUs: seconds times the slice's fraction and the owner's share.
    gpu_seconds: _Amount | None
    # Whether other owners held the device too, for some of the time.
    was_shared: bool = False
    measured_gpu_seconds: _Amount = 0.0
    busy_gpu_seconds: _Amount | None = None
    energy_joules: _Amount | None = None
    energy_is_estimate: bool = False
    peak_memory_bytes: _Bytes | None = None
    # By reason.
    throttled_seconds: dict[str, _Amount] = {}
    xids: list[RecordedXid] = []
    issues: list[RecordedIssue] = []


class TeamCounter(Struct, kw_only=True):
    """The gpuwarden_usage_* counters of one team and GPU model, which began at 0 at `start`."""

    labels: Labels
    start: UnixTime
    last_used: UnixTime
    gpu_seconds: _Amount = 0.0
    measured_gpu_seconds: _Amount = 0.0
    busy_gpu_seconds: _Amount = 0.0
    energy_joules: _Amount | None = None
    # By field, what was counted too much and will be taken off the next use.
    credit: dict[str, _Amount] = {}


class Run(Struct, frozen=True, kw_only=True):
    """What a scheduler itself says about one run of a job or pod. Times are Unix times."""

    # The same as its owners' `run_id`, also after a restart of the agent.
    id: str
    # As on gpuwarden_owner_info, without those of a container or a device.
    labels: Labels
    # How many runs came before it, if that is known.
    number: int | None = 0
    start: float | None = None
    # Whether `start` holds even if it was shown earlier, as a pod is before its containers start.
    may_start_late: bool = False
    # Without one its records stay open, even while no device shows it.
    end: float | None = None
    uid: int | None = None
    details: dict[str, str] = {}
    # Of an ended run, for the case that no snapshot showed it: each device that it had, with its
    # part of a whole GPU if that is known.
    devices: tuple[tuple[UsedGpu, float | None], ...] = ()


class Scheduler(Protocol):
    """What the counting needs of a source of owners. `OwnerSource` explains each member."""

    name: str
    period: float

    def is_current(self) -> bool: ...

    def follow_runs(self, since: float | None, running: Sequence[UsageRecord]) -> None: ...

    def runs(self) -> Iterable[Run]: ...
