"""Verdicts, and the form in which they are stored."""

from enum import StrEnum

from msgspec import Struct, field

from gpuwarden.model.devices import Gpu, Slice, Status
from gpuwarden.model.field import Value
from gpuwarden.model.setups import Setup


class Action(StrEnum):
    NONE = "none"
    RESTART_APP = "restart_app"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"

    @property
    def is_fatal(self) -> bool:
        return self not in (Action.NONE, Action.RESTART_APP)


class Issue(Struct, frozen=True):
    reason: str
    action: Action
    meaning: str
    # On the wall clock.
    since: float
    # True on a slice that has it from its GPU.
    inherited: bool = False


class XidCount(Struct, frozen=True):
    code: int
    count: int
    # On the wall clock.
    last: float


class XidEvent(Struct, frozen=True):
    """XIDs that have just been counted, in words."""

    device: str
    code: int
    count: int
    meaning: str
    action: Action

    def __str__(self) -> str:
        times = f" {self.count} times" if self.count > 1 else ""
        return f"{self.device} had XID {self.code}{times}: {self.meaning} (action: {self.action})"


class Board(Struct, frozen=True):
    """What is known of one physical GPU, whichever parts of it are watched."""

    gpu: Gpu
    # None while nobody can tell, as without a driver.
    status: Status | None
    partitioned: bool | None
    slices: tuple[Slice, ...]
    values: dict[str, Value]
    # When a reading began that listed all the watched slices; else minus infinity.
    layout_read_from: float


# The rest is the format of health.json.


class SliceRef(Struct, frozen=True, omit_defaults=True):
    """A slice that an XID named. If it was never seen, only its id is known."""

    instance_id: int
    uuids: tuple[str, ...] = ()
    profile: str = ""
    start: int | None = None
    size: int = 0


class StoredIssue(Struct, frozen=True, omit_defaults=True):
    """An XID is judged anew from its code, so that the operator's table always holds."""

    reason: str
    action: Action
    since: float
    xid: int | None = None
    slice: SliceRef | None = None


class StoredCount(Struct, omit_defaults=True):
    xid: int
    count: int
    last: float
    slice: SliceRef | None = None
    # Whether that slice has had a series.
    shown: bool = False


class GpuHealth(Struct, omit_defaults=True):
    # Oldest first, so that a cause comes before what followed.
    issues: list[StoredIssue] = field(default_factory=list)
    # The latest last.
    counts: list[StoredCount] = field(default_factory=list)
    # Uncorrectable errors that the operator has cleared.
    accepted_ecc_errors: int = 0
    # On the wall clock. No XID from before then condemns it.
    cleared_at: float = 0.0
    # As it was last read, for a reset of a GPU that no longer answers.
    setup: Setup | None = None


class LoggedXid(Struct, frozen=True):
    """A line of the kernel log. `bus` is a bus id without the function, and `at` wall time."""

    bus: str
    instance_id: int | None
    code: int
    at: float
    may_condemn: bool
    # It was written before this agent began to read.
    is_from_the_past: bool = False


class HealthState(Struct):
    # The last record of the kernel log that was dealt with. None before its first reading.
    kernel_log_position: int | None = None
    gpus: dict[str, GpuHealth] = field(default_factory=dict)
    # Those whose GPU has not given its bus id yet.
    unplaced: list[LoggedXid] = field(default_factory=list)
