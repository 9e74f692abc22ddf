"""Health issues, the interface of a check, and the format of health.json."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct, field

from gpuwarden.model.devices import Gpu, Slice, Status
from gpuwarden.model.field import Value
from gpuwarden.model.setups import Setup


class Action(StrEnum):
    """The remedy for an issue, from the mildest to the gravest."""

    NONE = "none"
    RESTART_APP = "restart_app"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"

    @property
    def is_fatal(self) -> bool:
        """Whether an issue with this action makes its device unhealthy."""
        return self not in (Action.NONE, Action.RESTART_APP)


_USUAL_REMEDIES = {
    Action.NONE: "nothing needs doing, unless it keeps coming back",
    Action.RESTART_APP: "restart the application that ran on it",
    Action.RESET: "run 'gpuwarden reset {index}'",
    Action.REBOOT: "drain the node and reboot it",
    Action.REPLACE: "have the GPU replaced",
}


class Issue(Struct, frozen=True):
    """A fault that one device has, with all that is needed to show it and to act on it."""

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


class Fault(Struct, frozen=True):
    """A kind of issue that a check can find."""

    # The label `reason` of gpuwarden_health_issue.
    reason: str
    action: Action
    meaning: str
    # What the operator should do; {index} stands for the GPU. Without it, the action decides.
    remedy: str = ""
    # It often ends by itself, so an automatic reset waits longer.
    is_transient: bool = False

    def as_issue(self, gpu_index: int | str, since: float, xid: int | None = None) -> Issue:
        remedy = (self.remedy or _USUAL_REMEDIES[self.action]).replace("{index}", str(gpu_index))
        return Issue(
            self.reason, self.action, self.meaning, since, False, remedy, xid, self.is_transient
        )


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


# From here to HealthState is the format of health.json.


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


class HealthState(Struct):
    """The health state of every GPU in this boot, by UUID."""

    # The last record of the kernel log that was handled. None until the log has been read.
    kernel_log_position: int | None = None
    gpus: dict[str, GpuHealth] = field(default_factory=dict)
    # XIDs whose GPU has not reported its bus id yet.
    unplaced: list[LoggedXid] = field(default_factory=list)


class Check(ABC):
    """Finds one family of faults in a GPU's readings. It must not block or do any I/O.

    If `run` raises, the GPU keeps its issues and is not reported as healthy.
    """

    # The catalogue fields that it needs. The worker reads them whatever else is configured.
    fields: Sequence[str] = ()
    # All that it can find. They also describe the issues that an earlier agent has stored.
    faults: Sequence[Fault]

    @abstractmethod
    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> Sequence[Fault] | None:
        """Return the faults that the GPU has now, or None if the readings cannot tell.

        After None the check's issues stay as they were. A fault may differ from the declared one
        in its action, meaning and remedy. `stored` is None until health.json has been read, and
        `now` is on the monotonic clock. The same readings may be passed more than once.
        """

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:  # noqa: B027
        """Accept the GPU's past, after `health clear` or a reset. Most checks keep none."""
