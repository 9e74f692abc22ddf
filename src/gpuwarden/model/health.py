"""Health issues, XIDs, and the format of health.json."""

from enum import StrEnum

from msgspec import Struct, field

from gpuwarden.base.text import utc_time
from gpuwarden.model.devices import Gpu, Slice, Status
from gpuwarden.model.field import Value
from gpuwarden.model.setups import Setup


class Action(StrEnum):
    """The remedy for an issue, from the mildest to the gravest."""

    NONE = "none"
    RESTART_APP = "restart_app"
    INSPECT = "inspect"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"

    @property
    def is_fatal(self) -> bool:
        """Whether an issue with this action makes its device, or the node, unhealthy."""
        return self in (Action.RESET, Action.REBOOT, Action.REPLACE)

    @property
    def needs_operator(self) -> bool:
        return self.is_fatal or self is Action.INSPECT

    @property
    def gravity(self) -> int:
        """Its rank, which is higher for a remedy that covers the others."""
        return list(Action).index(self)


_GPU_REMEDIES = {
    Action.NONE: "nothing needs doing, unless it keeps coming back",
    Action.RESTART_APP: "restart the application that ran on it",
    Action.INSPECT: "have the GPU inspected",
    Action.RESET: "run 'gpuwarden reset {index}'",
    Action.REBOOT: "drain the node and reboot it",
    Action.REPLACE: "have the GPU replaced",
}
_NODE_REMEDIES = _GPU_REMEDIES | {
    Action.INSPECT: "have the node inspected",
    Action.RESET: "reset its GPUs with 'gpuwarden reset'",
    Action.REPLACE: "have the node repaired or replaced",
}
# The subject of the node's own issues, and its name in `health clear`.
NODE = "node"


class Issue(Struct, frozen=True):
    """A fault of one device or of the node, with all that is needed to show it and to act on it."""

    reason: str
    action: Action
    meaning: str
    # On the wall clock.
    since: float
    # True on a slice that has it from its GPU.
    inherited: bool = False
    remedy: str = ""
    xid: int | None = None
    is_transient: bool = False
    # Such as "GPU 3", or NODE.
    subject: str = ""
    stops_auto_reset: bool = False

    @property
    def message(self) -> str:
        """One sentence that says what happened, when, and what to do. Every output shows it."""
        moment = utc_time(self.since)
        when = f"since {moment}" if self.xid is None else f"XID {self.xid} at {moment}"
        return f"{self.meaning} ({', '.join(filter(None, (self.subject, when)))}); {self.remedy}."


class Fault(Struct, frozen=True):
    """A kind of issue that a check can find."""

    # The label `reason` of gpuwarden_health_issue or gpuwarden_node_issue.
    reason: str
    action: Action
    # It becomes part of a label, so it must hold no figure that changes with each reading.
    meaning: str
    # What the operator should do; {index} stands for the GPU. Without it, the action decides.
    remedy: str = ""
    # It often ends by itself, so an automatic reset waits longer.
    is_transient: bool = False
    # For a fault of the node that makes good GPUs look bad, or would make their reset fail.
    stops_auto_reset: bool = False

    def as_issue(self, gpu_index: int | str, since: float, xid: int | None = None) -> Issue:
        """Make an issue of a GPU, or of the node if `gpu_index` is NODE."""
        is_node = gpu_index == NODE
        remedy = self.remedy or (_NODE_REMEDIES if is_node else _GPU_REMEDIES)[self.action]
        return Issue(
            *(self.reason, self.action, self.meaning, since),
            remedy=remedy.replace("{index}", str(gpu_index)),
            xid=xid,
            is_transient=self.is_transient,
            subject=NODE if is_node else f"GPU {gpu_index}",
            stops_auto_reset=self.stops_auto_reset,
        )


class Figures(Struct, frozen=True, gc=False):
    """What the checks have worked out about a GPU, for the outputs. None is unknown."""

    nvlinks_up: int | None = None
    nvlinks_expected: int | None = None
    # By reason.
    throttled_seconds: dict[str, float] = {}
    # The faults that the last reading shows, and that make the GPU unhealthy if they last.
    suspected: tuple[Fault, ...] = ()
    # Those that it shows too, but that are excused while the GPU recovers, as from a reset.
    excused: tuple[Fault, ...] = ()


class XidCount(Struct, frozen=True):
    """How often one XID has occurred on a device, and when it last did."""

    code: int
    count: int
    # On the wall clock.
    last: float


class XidEvent(Struct, frozen=True):
    """XIDs of one code that have just been counted, for the log and the outputs."""

    device: str
    code: int
    count: int
    meaning: str
    action: Action
    # Empty for a GPU that NVML does not list.
    gpu_uuid: str = ""
    instance_id: int | None = None
    # On the wall clock.
    at: float = 0.0

    def __str__(self) -> str:
        times = f" {self.count} times" if self.count > 1 else ""
        return f"{self.device} had XID {self.code}{times}: {self.meaning} (action: {self.action})"


class GpuState(Struct, frozen=True):
    """What is known of one physical GPU, whichever parts of it are watched."""

    gpu: Gpu
    # None while nobody can tell, as without a driver.
    status: Status | None
    partitioned: bool | None
    slices: tuple[Slice, ...]
    values: dict[str, Value]
    # When a reading began that listed all the watched slices; else minus infinity.
    layout_read_from: float
    # When the values were read, on the monotonic clock. It tells new readings from repeated ones.
    read_at: float = 0.0


# The rest of this file is the format of health.json.


class SliceRef(Struct, frozen=True, omit_defaults=True):
    """Identifies the slice of an XID. If that slice was never seen, only its id is known."""

    instance_id: int
    uuids: tuple[str, ...] = ()
    profile: str = ""
    start: int | None = None
    size: int = 0


class StoredIssue(Struct, frozen=True, omit_defaults=True):
    """An issue on disk. An XID's action is looked up again, so --xid-actions always applies."""

    reason: str
    action: Action
    since: float
    xid: int | None = None
    slice: SliceRef | None = None
    # Only where no check declares these very words.
    meaning: str = ""
    remedy: str = ""
    # The XID's line in the kernel log has named the action, which the table therefore does not.
    has_logged_action: bool = False
    # Such an issue stays until it is cleared, since a reboot also clears much of the evidence.
    is_from_earlier_boot: bool = False


class StoredCount(Struct, omit_defaults=True):
    xid: int
    count: int
    last: float
    slice: SliceRef | None = None
    # Whether that slice has had a series.
    shown: bool = False


class GpuHealth(Struct, omit_defaults=True):
    """All that is stored about one GPU."""

    # Oldest first, so that a cause comes before what followed.
    issues: list[StoredIssue] = field(default_factory=list)
    # The latest last.
    counts: list[StoredCount] = field(default_factory=list)
    # The count of uncorrectable errors at the last `health clear`.
    accepted_ecc_errors: int = 0
    # On the wall clock. No XID from before then makes it unhealthy.
    cleared_at: float = 0.0
    # As it was last read, for a reset of a GPU that no longer answers.
    setup: Setup | None = None
    # What checks must remember for the rest of this boot. Each key starts with a check's reason.
    notes: dict[str, float] = field(default_factory=dict)
    # By code, the XIDs that were counted from NVML, and whose lines have not been read.
    unlogged: dict[int, int] = field(default_factory=dict)


class LoggedXid(Struct, frozen=True):
    """A line of the kernel log. `bus` is a bus id without the function, and `at` wall time."""

    bus: str
    instance_id: int | None
    code: int
    at: float
    # False if it is too old to say anything about the GPU's present state.
    may_be_fatal: bool = field(name="may_condemn")
    # It was written before this agent began to read.
    is_from_the_past: bool = False
    # What the rest of the line calls for, if it says.
    action: Action | None = None


class UnlistedGpu(Struct, omit_defaults=True):
    """What the kernel log has said about a GPU that NVML may not list."""

    uuid: str = ""
    has_failed_to_start: bool = False
    has_left_bus: bool = False
    # Its XIDs.
    health: GpuHealth = field(default_factory=GpuHealth)
    # On the wall clock. None unless it counts as missing.
    missing_since: float | None = None


class SwitchErrors(Struct):
    """How often one NVSwitch has had one SXid."""

    pci_bus_id: str
    sxid: int
    is_fatal: bool
    count: int = 0


class NodeHealth(Struct, omit_defaults=True):
    """All that is stored about the node itself."""

    issues: list[StoredIssue] = field(default_factory=list)
    # As for a GPU.
    notes: dict[str, float] = field(default_factory=dict)
    switch_errors: list[SwitchErrors] = field(default_factory=list)
    # The most GPUs that this boot has had, and that earlier ones had since the last clearing.
    gpu_count: int = 0
    earlier_gpu_count: int = 0
    # By bus id without the function.
    unlisted: dict[str, UnlistedGpu] = field(default_factory=dict)
    # The same keys, for the GPUs that were missing when the last boot ended.
    missing_before: list[str] = field(default_factory=list)


class HealthState(Struct):
    """The health state of the node and of every GPU in this boot, by UUID."""

    # The last record of the kernel log that was handled. None until the log has been read.
    kernel_log_position: int | None = None
    gpus: dict[str, GpuHealth] = field(default_factory=dict)
    # XIDs whose GPU has not reported its bus id yet.
    unplaced: list[LoggedXid] = field(default_factory=list)
    node: NodeHealth = field(default_factory=NodeHealth)
    # The wall time of the boot, by the same clock as the other times.
    booted_at: float | None = None
