"""What one owner used of one device, and the totals of a team."""

from msgspec import Struct

from gpuwarden.model.owners import Labels


class UsedGpu(Struct, frozen=True, kw_only=True):
    """The GPU or slice of a record."""

    index: int
    uuid: str
    model: str
    instance_id: int | None = None
    profile: str = ""
    memory_total_bytes: int | None = None


class RecordedXid(Struct, frozen=True, kw_only=True):
    code: int
    count: int
    # The Unix time of the first.
    at: float
    meaning: str
    action: str


class RecordedIssue(Struct, frozen=True, kw_only=True):
    reason: str
    at: float
    meaning: str
    action: str


class UsageRecord(Struct, kw_only=True):
    """One owner's time on one device. Times are Unix times, and None means unmeasured."""

    # Unique on the node. Saving a record again replaces the one with its id.
    id: str
    node_name: str
    # With `source`, as on gpuwarden_owner_info.
    owner: dict[str, str]
    # What is no label, such as a job's name, its array task and its number of restarts.
    details: dict[str, str] = {}
    # The user who may see it, besides root and the agent's own user.
    uid: int | None = None
    gpu: UsedGpu
    start: float
    # While `is_running`, the time up to which it has been counted.
    end: float
    is_running: bool
    # In whole GPUs: seconds times the slice's fraction and the owner's share.
    gpu_seconds: float | None
    measured_gpu_seconds: float = 0.0
    busy_gpu_seconds: float | None = None
    energy_joules: float | None = None
    energy_is_estimate: bool = False
    peak_memory_bytes: int | None = None
    # By reason.
    throttled_seconds: dict[str, float] = {}
    xids: list[RecordedXid] = []
    issues: list[RecordedIssue] = []


class TeamCounter(Struct, kw_only=True):
    """The gpuwarden_usage_* counters of one team and GPU model, which began at 0 at `start`."""

    labels: Labels
    start: float
    last_used: float
    gpu_seconds: float = 0.0
    measured_gpu_seconds: float = 0.0
    busy_gpu_seconds: float = 0.0
    energy_joules: float | None = None
