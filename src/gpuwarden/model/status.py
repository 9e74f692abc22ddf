"""The node at a glance. These are the keys of `status --json`, so none may be changed or removed.

None is a value that is not known.
"""

from typing import Protocol, Self

from msgspec import Struct

from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.health import Action
from gpuwarden.model.repairs import Stage


class IssueStatus(Struct, frozen=True):
    reason: str
    action: Action
    meaning: str
    since: float
    # None from an agent of an earlier release.
    message: str | None = None
    # The end of `message`.
    remedy: str | None = None


class Explanation(Struct, frozen=True):
    cause: str
    remedy: str

    @classmethod
    def of(cls, message: str, otherwise: str) -> Self:
        """Split a message "cause; remedy". `otherwise` stands in for a missing remedy."""
        cause, _, remedy = message.partition("; ")
        return cls(cause, remedy or otherwise)


class XidStatus(Struct, frozen=True):
    """One XID code, with how often it has occurred in this boot, and when it last did."""

    code: int
    count: int
    last: float
    meaning: str


class History(Struct, frozen=True):
    """The mean of each step from `start` on. The last step is under way, and None is a gap."""

    start: float
    step_seconds: int
    activity_ratio: tuple[float | None, ...]
    memory_used_bytes: tuple[int | None, ...]
    power_watts: tuple[float | None, ...]
    # None unless the GPU has unified memory.
    unified_memory_used_bytes: tuple[int | None, ...] | None = None


class OwnerStatus(Struct, frozen=True):
    title: str
    source: str
    labels: dict[str, str]
    share_ratio: float | None
    memory_bytes: int | None
    utilization_ratio: float | None
    # ALL or SOME, if the host's owners have those of its processes too.
    repeated: str | None = None


class DeviceStatus(Struct, frozen=True, kw_only=True):
    activity_ratio: float | None = None
    # "profiling", or "utilization" for the share of time in which any kernel ran.
    activity_source: str | None = None
    profiling: ProfilingState | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    # The system's memory, in place of those two for a GPU that has none of its own.
    unified_memory_used_bytes: int | None = None
    unified_memory_total_bytes: int | None = None
    allocated: bool | None = None
    owners: tuple[OwnerStatus, ...] = ()
    healthy: bool | None = None
    issues: tuple[IssueStatus, ...] = ()
    # Those of the last day, the latest first.
    xids: tuple[XidStatus, ...] = ()
    # By key, why a value is None although the device is up.
    unknown: dict[str, Explanation] = {}
    # Only when it is asked for.
    history: History | None = None


class SliceStatus(DeviceStatus, frozen=True):
    instance_id: int
    uuids: tuple[str, ...]
    profile: str
    share_ratio: float | None
    start: int | None
    size: int | None
    # Its SMs, and how many of them its compute instances have.
    multiprocessors: int | None = None
    usable_multiprocessors: int | None = None


class GpuStatus(DeviceStatus, frozen=True):
    index: int
    uuid: str | None
    pci_bus_id: str | None
    model: str | None
    minor: int | None
    up: bool
    problem: str | None
    # When its values were read.
    read_at: float | None
    fenced: bool
    repair_step: Stage | None
    power_watts: float | None
    power_limit_watts: float | None
    temperature_celsius: float | None
    mig: bool | None
    slots: int | None
    slices: tuple[SliceStatus, ...]
    # Another driver has it, such as vfio-pci.
    passed_on: bool = False
    # Whether --quarantine keeps work off it, or off one of its slices.
    quarantined: bool = False
    repair_waiting_for: str | None = None
    # The reasons of the issues that will make it unhealthy if its present state lasts.
    suspected: tuple[str, ...] = ()
    # A repair could not restore it, so it stays fenced.
    repair_failed: bool = False
    # It needs a reset, but has reached --auto-reset-limit.
    auto_reset_given_up: bool = False


class MissingGpuStatus(Struct, frozen=True):
    """A GPU that the kernel knows of and NVML does not."""

    pci_bus_id: str
    uuid: str | None
    model: str | None
    healthy: bool | None
    issues: tuple[IssueStatus, ...]
    xids: tuple[XidStatus, ...] = ()


class AutomationStatus(Struct, frozen=True):
    # By name, what each fence that the agent has set does.
    fences: dict[str, str] = {}
    paused: bool | None = None
    # Why something unhealthy is not fenced or repaired.
    held_back: str | None = None
    reboot_waiting_for: str | None = None


class SourceState(Struct, frozen=True):
    name: str
    up: bool
    # The agent does without it, for lack of a right or of such hardware.
    optional: bool
    problem: str | None
    last_success: float | None


class NodeStatus(Struct, frozen=True, kw_only=True):
    version: int = 1
    time: float
    node_name: str
    agent_version: str
    # False when the command has read the GPUs directly.
    from_agent: bool
    simulated: bool
    driver_version: str | None = None
    # Why there are no values.
    problem: str | None = None
    gpus: tuple[GpuStatus, ...] = ()
    sources: tuple[SourceState, ...] = ()
    unresolved_claims: int = 0
    # Of the node itself, whatever the state of its GPUs.
    node_healthy: bool | None = None
    node_issues: tuple[IssueStatus, ...] = ()
    missing_gpus: tuple[MissingGpuStatus, ...] = ()
    automation: AutomationStatus = AutomationStatus()


class StatusReader(Protocol):
    def __call__(self, *, with_history: bool = False) -> NodeStatus: ...
