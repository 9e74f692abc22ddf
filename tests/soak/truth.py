"""Our own record of what was done to the node, and when. Times are on the monotonic clock."""

import contextlib
import math
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

from gpuwarden.sim.models import MODELS

_T = TypeVar("_T")

# Where a slice starts. None is the GPU itself.
Place = int | None
SLURM_GPUS, MAX_OWNERS = 2, 3


class Pod(NamedTuple):
    """An owner. A Slurm job is one that is named by its id, and that the kubelet never lists."""

    name: str
    pid: int
    # Its entry in the kubelet's reply.
    listed: bytes

    def __repr__(self) -> str:
        return self.name


class Load(NamedTuple):
    """A pod's load. No two have the same memory, so a value shows whose it is and from when."""

    ratio: float
    memory: int


@dataclass(frozen=True)
class Device:
    """A slice or an unpartitioned GPU. `serial` distinguishes it from an identical earlier one."""

    serial: int
    pods: Mapping[Pod, Load]
    gi: int | None = None
    profile: str | None = None
    # Made for its pod, as under DRA.
    is_dynamic: bool = False
    # Of a slice.
    uuid: str = ""

    @property
    def ratio(self) -> float:
        return min(1.0, sum(load.ratio for load in self.pods.values()))

    @property
    def memory(self) -> int:
        return sum(load.memory for load in self.pods.values())


@dataclass(frozen=True)
class GpuState:
    devices: Mapping[Place, Device]
    # "hang" or "lost".
    fault: str = ""
    is_stalled: bool = False
    # The reason for which it is unhealthy. None while that may or may not have been cleared.
    issue: str | None = ""
    # Its slices come and go, with any id.
    is_in_repair: bool = False


class Timeline(Generic[_T]):
    """A value over time. While a change takes place, both the old and the new value are true."""

    def __init__(self, first: _T) -> None:
        self._values, self._began, self._done = [first], [-math.inf], [-math.inf]

    @property
    def now(self) -> _T:
        return self._values[-1]

    def add(self, value: _T, began: float) -> None:
        self._values.append(value)
        self._began.append(began)
        self._done.append(time.monotonic())

    def during(self, since: float, until: float = math.inf) -> list[_T]:
        first = max(0, bisect_left(self._done, since) - 1)
        return self._values[first : bisect_right(self._began, until)]

    def longest_change(self, since: float) -> float:
        """Return the longest time that one of the changes since then took."""
        later = range(max(1, bisect_left(self._done, since)), len(self._done))
        return max((self._done[each] - self._began[each] for each in later), default=0.0)


class Gpu:
    def __init__(self, described: Mapping[str, Any]) -> None:
        self.index: int = described["index"]
        self.uuid: str = described["uuid"]
        self.minor: int = described["minor"]
        self.bus_id: str = described["pci_bus_id"]
        self.model = MODELS[described["model"]]
        self.states = Timeline(GpuState({None: Device(0, {})}))
        # How many there have been, by the serial of the slice that they name, and by code.
        self.xids: dict[tuple[int | None, int], Timeline[int]] = defaultdict(lambda: Timeline(0))
        self.xids_by_id: dict[tuple[int | None, int], int] = defaultdict(int)
        self.last_xid = Timeline(0)
        # Slurm hands it out, always as a whole.
        self.is_slurms = self.index < SLURM_GPUS
        # How often it was rightly reset, and how often it has failed.
        self.resets = self.failures = 0
        self.last_issue = ""
        # When a state that the health checks judge last changed.
        self.last_state = -math.inf

    @property
    def devices(self) -> Mapping[Place, Device]:
        return self.states.now.devices

    @property
    def most_owners(self) -> int:
        """How many owners one of its devices can have."""
        return 1 if self.model.profiles else MAX_OWNERS

    def size_of(self, profile: str | None) -> float:
        """Return the part of the whole GPU that a device of this profile is."""
        sizes = (e.compute_slices for e in self.model.profiles if e.name == profile)
        return next(sizes) / self.model.compute_slices if profile else 1.0

    def note(self, began: float, **changes: Any) -> None:
        self.states.add(replace(self.states.now, **changes), began)

    def note_device(self, began: float, place: Place, device: Device | None) -> None:
        others = {key: each for key, each in self.devices.items() if key != place}
        self.note(began, devices=others | ({place: device} if device else {}))


@dataclass
class Holding:
    """What one owner held. `size` is the device's part of a whole GPU."""

    gpu: Gpu = field(repr=False)
    size: float
    place: Place
    began: float
    ended: float = math.inf
    # By the time at which each began.
    loads: dict[float, Load] = field(default_factory=dict)
    # How long the calls took that changed them.
    change_seconds: float = 0.0

    def busy_seconds(self, until: float) -> float:
        ends = [*self.loads, self.ended][1:]
        spans = zip(self.loads.items(), ends, strict=True)
        return sum(load.ratio * max(0.0, min(end, until) - start) for (start, load), end in spans)


class Fault(Enum):
    """A fault that allows the agent a delay."""

    HANG = auto()
    LOSS = auto()
    # The worker is gone, or may be replaced at any moment.
    WORKER_SWITCH = auto()
    FREEZE = auto()
    # No worker need be there.
    NO_WORKER = auto()
    SLOW_KUBELET = auto()
    KUBELET_RESTART = auto()
    FULL_DISK = auto()
    # No GPU need answer.
    STALL = auto()
    DCGM = auto()
    NO_CONTROLLER = auto()
    AGENT_FREEZE = auto()
    # From the end of one agent until the next serves every GPU.
    NO_AGENT = auto()
    # A state that the health checks should find.
    BAD_STATE = auto()


@dataclass
class FaultPeriod:
    fault: Fault
    gpu: Gpu | None
    began: float
    ended: float = math.inf
    # How much longer the docs let the agent take to recover.
    recovery: float = 0.0
    # The issue that a bad state should give.
    reason: str = ""


class Truth:
    def __init__(self, described: Mapping[str, Any]) -> None:
        self.gpus = [Gpu(each) for each in described["gpus"]]
        self.clock_offset = Timeline(0)
        # The field that only the present counters file has.
        self.marker = Timeline("")
        # The fewest and the most that have succeeded under the present agent.
        self.resets = Timeline((0, 0))
        self.periods: list[FaultPeriod] = []
        self.last_job_start = -math.inf
        # By the owner's name.
        self.holdings: dict[str, Holding] = {}

    @property
    def partitioned(self) -> int:
        return sum(None not in gpu.devices for gpu in self.gpus)

    def pods(self) -> list[Pod]:
        gpus = self.gpus[SLURM_GPUS:]
        return [pod for gpu in gpus for each in gpu.devices.values() for pod in each.pods]

    @contextlib.contextmanager
    def fault_period(
        self, fault: Fault, gpu: Gpu | None = None, recovery: float = 0.0
    ) -> Iterator[FaultPeriod]:
        self.periods.append(period := FaultPeriod(fault, gpu, time.monotonic(), recovery=recovery))
        yield period
        period.ended = time.monotonic()
