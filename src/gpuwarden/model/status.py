"""The node at a glance. These are the keys of `status --json`, so none may be changed or removed.

None is a value that is not known.
"""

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


class OwnerStatus(Struct, frozen=True):
    title: str
    source: str
    labels: dict[str, str]
    share_ratio: float | None
    memory_bytes: int | None
    utilization_ratio: float | None


class DeviceStatus(Struct, frozen=True, kw_only=True):
    activity_ratio: float | None = None
    # "profiling", or "utilization" for the share of time in which any kernel ran.
    activity_source: str | None = None
    profiling: ProfilingState | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    allocated: bool | None = None
    owners: tuple[OwnerStatus, ...] = ()
    healthy: bool | None = None
    issues: tuple[IssueStatus, ...] = ()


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


class MissingGpuStatus(Struct, frozen=True):
    """A GPU that the kernel knows of and NVML does not."""

    pci_bus_id: str
    uuid: str | None
    model: str | None
    healthy: bool | None
    issues: tuple[IssueStatus, ...]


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
    # The agent does without it, for lack of a right.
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
