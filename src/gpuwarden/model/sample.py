"""The messages of a worker. Times are on the monotonic clock, which it shares with the agent."""

import math
from typing import Any

from msgspec import Struct

from gpuwarden.model.devices import Gpu, ProfilingState, Slice, Status
from gpuwarden.model.entities import EntityReadings
from gpuwarden.model.field import Value
from gpuwarden.model.setups import Setup
from gpuwarden.model.units import Drop

NOT_SUPPORTED = "not supported by this GPU or driver"
NO_GPM = "the GPU has no GPM, which NVML needs for profiling"
NO_LINK_UP = "no NVLink of this GPU has been up"
NO_PERMISSION = "not permitted to this user"
HIDDEN = "it is hidden from the agent"
BLOCKED = "cgroups or the operating system keep this process from opening /dev/nvidia*"
DCGM_FALSE_ACTIVITY = "DCGM reports activity, but it has no process"
DCGM_STUCK = "DCGM's value is stuck"
# The reason for a failed reading begins with one of these.
NVML_ERROR, DCGM_GIVES = "NVML error", "DCGM gives"


class Process(Struct, frozen=True):
    """A process on a device. None is a figure that NVML does not have."""

    pid: int
    memory: int | None
    utilisation: float | None


class UnifiedMemory(Struct, frozen=True, gc=False):
    """The system's memory in bytes, where a GPU shares it. The CPU's programs count as use too."""

    used: int
    total: int


class Readings(Struct, frozen=True, gc=False, omit_defaults=True):
    """One device in one cycle. `values` and `absent` (the reasons) are keyed by field name."""

    values: dict[str, Value] = {}
    absent: dict[str, str] = {}
    profiling: ProfilingState | None = None
    profiling_problem: str = ""
    # Since the previous reading. None is unmeasured, which is not idle.
    busy_seconds: float | None = None
    # When the window of the profiled values began.
    window_start: float = math.inf
    # The time that `busy_seconds` covers.
    measured_seconds: float = 0.0
    # None when they were not asked for, or not all could be listed.
    processes: tuple[Process, ...] | None = None
    has_process_utilisation: bool = False
    # Apart from `values`, so that nothing takes it for the device's or an owner's own.
    unified_memory: UnifiedMemory | None = None

    def number(self, field: str) -> float | None:
        """Return a field's value if it is a single number."""
        value = self.values.get(field)
        return None if isinstance(value, (str, dict)) else value


class SliceReport(Struct, frozen=True, gc=False):
    slice: Slice
    readings: Readings


class Xid(Struct, frozen=True):
    """`count` events alike, from `first` to `at`. Without an instance id they are the GPU's."""

    gpu_uuid: str
    instance_id: int | None
    code: int
    first: float
    at: float
    count: int = 1
    # The slice that had that id then, if it could be looked up.
    slice: Slice | None = None


class Events(Struct, frozen=True, tag=True):
    """XIDs, sent as they come, in the order of their first occurrence."""

    xids: tuple[Xid, ...]
    # By UUID, the GPUs whose events NVML has begun or ceased to pass on.
    watching: dict[str, bool]


class GpuReport(Struct, frozen=True, omit_defaults=True):
    """One GPU in one cycle, with its watched slices. Only a GPU that is up has readings."""

    gpu: Gpu
    status: Status
    problem: str = ""
    partitioned: bool | None = None
    board: Readings = Readings()
    slices: tuple[SliceReport, ...] = ()
    layout_problem: str = ""
    dropped: dict[Drop, int] = {}
    # The readings were made between these two moments. A silent GPU has been so since `began`.
    began: float = -math.inf
    ended: float = -math.inf
    # Only when it differs from the last.
    setup: Setup | None = None

    @property
    def pids(self) -> list[int]:
        readings = (self.board, *(each.readings for each in self.slices))
        return [process.pid for each in readings for process in each.processes or ()]


class Sample(Struct, frozen=True, tag=True):
    """The reports that are new since the last sample. Without any, it is a sign of life."""

    taken: float
    gpu_count: int
    reports: tuple[GpuReport, ...]
    # The indexes of GPUs that were only checked between cycles, and answered.
    alive: tuple[int, ...] = ()
    # Of the DCGM engine.
    version: str = ""
    # From the worker that reads switches, in place of reports.
    entities: EntityReadings | None = None


class Outage(Struct, frozen=True, tag=True):
    """The source as a whole is down. `reason` names the cause and the remedy."""

    reason: str
    # The agent has released the driver itself, for a reset.
    is_release: bool = False
    # The worker is slow or silent, which says nothing against any GPU.
    is_stall: bool = False
    # The library and the kernel module differ in version.
    is_mismatch: bool = False
    # NVML has started, and its list is empty.
    lists_no_gpu: bool = False
    lists_no_switch: bool = False


class NvmlCall(Struct, frozen=True):
    """One call, with its arguments as it left them. Without a `code` it has not returned."""

    function: str
    arguments: tuple[Any, ...]
    code: int | None


class CallTrace(Struct, frozen=True, tag=True):
    """The calls for each GPU, or why there are none."""

    calls: dict[str, list[NvmlCall]] = {}
    problem: str = ""


Message = Sample | Events | Outage
