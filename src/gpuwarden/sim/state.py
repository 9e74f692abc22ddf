"""The machine's state: one JSON file in a folder that several processes share."""

import contextlib
import fcntl
import functools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from gpuwarden.sim import MACHINE_FILE, SimError
from gpuwarden.sim.conditions import UNLISTED
from gpuwarden.sim.models import MODELS, ComputeProfile, MigProfile, Model, compute_profiles

_WRITE_LOCK = "write.lock"
# Every process that has the library open holds a shared lock on this.
OPEN_LOCK = "open.lock"
# NVML's types of event.
XID_EVENT, UNAVAILABLE_EVENT = 0x8, 0x4000


@functools.cache
def _uuid_of(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


class Load(Struct):
    """Work on a device: a share of its time, and memory in bytes."""

    ratio: float
    memory: int
    pid: int | None
    mps: bool = False


class LoadTarget(Struct, kw_only=True):
    """A GPU or GPU instance. `busy` counts its seconds of work up to the GPU's `settled` time."""

    loads: list[Load] = []
    busy: float = 0.0
    gpm_fault: bool = False
    # "ghost" or "stuck".
    dcgm_fault: str = ""

    @property
    def ratio(self) -> float:
        return min(1.0, sum(load.ratio for load in self.loads))

    @property
    def memory(self) -> int:
        return sum(load.memory for load in self.loads)


class Instance(LoadTarget, kw_only=True):
    """A GPU instance, with a MIG device index for each of its compute instances."""

    gi: int
    profile: str
    start: int
    slots: list[int] = []
    # The start and size of each compute instance, in compute slices.
    parts: list[tuple[int, int]] = []
    # The starts of the compute instances with the large one-slice profile.
    large_parts: list[int] = []
    # By the start of the compute instance.
    compute_modes: dict[int, int] = {}
    # Tells this instance from an identical earlier one, which NVML never does.
    serial: int


class Event(Struct, omit_defaults=True):
    """An event on a GPU, or on its GPU instance `gi`. `xid` is 0 unless it is an XID."""

    serial: int
    xid: int
    gi: int | None
    kind: int = XID_EVENT


class Gpu(LoadTarget, kw_only=True):
    """One GPU with its layout, settings and faults. The field names are the file's format."""

    index: int
    kind: str
    minor: int
    settled: float
    joules: float = 0.0
    mig: bool = False
    instances: list[Instance] = []
    events: list[Event] = []
    lost: bool = False
    unlisted: bool = False
    # A container was not given it, so it has no device file either.
    hidden: bool = False
    hanging: bool = False
    # A cgroup denies access to it.
    blocked: bool = False
    uncorrectable_errors: int = 0
    remap_pending: bool = False
    remap_failed: bool = False
    recovery_action: int = 0
    logged_recovery_action: int = 0
    # Its faults from the table CONDITIONS, each with its N.
    conditions: dict[str, float] = {}
    # What `total_at` gave at the `settled` time. A reset clears them.
    totals: dict[str, float] = {}
    # Those from before the last reset.
    earlier_corrected_errors: float = 0.0
    resets: int = 0
    # The number of library calls that have changed it.
    changes: int = 0
    mig_pending: bool | None = None
    persistence: bool = True
    compute_mode: int = 0
    power_limit: int | None = None
    # How many more times each library function fails, and the functions that block.
    failing: dict[str, int] = {}
    stalling: list[str] = []
    # Handles from an earlier attachment are stale.
    attachment: int = 0
    # The same for all GPUs of a machine. It tells their UUIDs and serial numbers from another's.
    seed: int = 0

    @property
    def model(self) -> Model:
        return MODELS[self.kind]

    @property
    def uuid(self) -> str:
        return "GPU-" + _uuid_of(f"{self.kind} {self.index} {self.seed or ''}".rstrip())

    @property
    def bus_id(self) -> str:
        domain, position = divmod(self.index, 12)
        return f"{domain:08X}:{0x1A + 0x11 * position:02X}:00.0"

    @property
    def address(self) -> str:
        """The bus id as the kernel writes it."""
        return self.bus_id[4:].lower()

    @property
    def ratio(self) -> float:
        if not self.mig:
            return super().ratio
        work = sum(each.ratio * self.profile_of(each).compute_slices for each in self.instances)
        return work / self.model.compute_slices

    @property
    def pending_mode(self) -> bool:
        return self.mig if self.mig_pending is None else self.mig_pending

    @property
    def all_loads(self) -> list[Load]:
        return [load for target in (self, *self.instances) for load in target.loads]

    @property
    def watts(self) -> float:
        return self.model.idle_watts + self.ratio * (self.model.max_watts - self.model.idle_watts)

    @property
    def celsius(self) -> int:
        return round(32 + 40 * self.ratio)

    @property
    def is_unreachable(self) -> bool:
        """Whether one of its conditions keeps NVML from it."""
        return "fallen-off" in self.conditions or not UNLISTED.isdisjoint(self.conditions)

    def amount(self, condition: str) -> int:
        """Return a condition's N, which is 1 if it takes none and 0 if the GPU does not have it."""
        return int(self.conditions.get(condition, 0))

    def total_at(self, condition: str, now: float) -> float:
        """Return a counter that grows by a condition's N in each second that it lasts."""
        growth = self.conditions.get(condition, 0) * max(0.0, now - self.settled)
        return self.totals.get(condition, 0.0) + growth

    def profile_of(self, instance: Instance) -> MigProfile:
        return next(each for each in self.model.profiles if each.name == instance.profile)

    def compute_profiles(self, instance: Instance) -> list[ComputeProfile]:
        return compute_profiles(self.model, self.profile_of(instance))

    def compute_profile_at(self, instance: Instance, start: int) -> ComputeProfile:
        kind = dict(instance.parts)[start], start in instance.large_parts
        return next(e for e in self.compute_profiles(instance) if (e.slices, e.is_large) == kind)

    def mig_uuid(self, instance: Instance, member: int = 0) -> str:
        """Return a MIG device's UUID. As in the driver, it depends only on the placement."""
        place = f"{self.uuid} {instance.start} {self.profile_of(instance).size} {member}"
        return "MIG-" + _uuid_of(place)

    def busy_at(self, target: LoadTarget, now: float) -> float:
        return target.busy + target.ratio * max(0.0, now - self.settled)

    def joules_at(self, now: float) -> float:
        return self.joules + self.watts * max(0.0, now - self.settled)

    def accumulate(self, now: float) -> None:
        """Add the work and energy so far to the counters. Call it before a load changes."""
        self.joules = self.joules_at(now)
        for target in (self, *self.instances):
            target.busy = self.busy_at(target, now)
        self.totals |= {name: self.total_at(name, now) for name in self.conditions}
        self.settled = now


class Dcgm(Struct):
    version: str = "4.5.3"
    mode: str = "run"
    starts: int = 0


class State(Struct, kw_only=True):
    gpus: list[Gpu]
    # New each time that the driver is loaded; None while it is not.
    driver_epoch: str | None
    driver_version: str = "590.48.01"
    privileged: bool = True
    unstable_minors: bool = False
    nvswitch: bool = False
    dcgm: Dcgm | None = None
    last_serial: int = 0
    # Pairs of GPUs are linked directly.
    bridged: bool = False
    # Empty in a file from a release that simulated no host.
    boot_id: str = ""
    # On the machine's clock.
    booted: float = 0.0
    # The number of records in the kernel log.
    logged: int = 0
    # These two are Unix times.
    driver_loaded: float = 0.0
    stalled_until: float = 0.0
    library_mismatch: bool = False
    fabric_manager_dead: bool = False
    # Fabric Manager runs with FABRIC_MODE=1, and has activated no partition.
    fabric_partitions: bool = False
    # By the name of a switch or its link, such as 1 or 1:4.
    switch_faults: dict[str, str] = {}

    @property
    def is_stalled(self) -> bool:
        return time.time() < self.stalled_until

    def next_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial


class Store:
    """Reads and writes the state file. Its methods raise SimError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: BinaryIO | None = None
        self._state: State | None = None
        self._lock = threading.Lock()

    def current(self) -> State | None:
        """The latest state, for reading only. None when there is no machine."""
        with self._lock:
            # Writers replace the file, which unlinks the one that we hold open.
            if self._file is None or os.fstat(self._file.fileno()).st_nlink == 0:
                if self._file:
                    self._file.close()
                self._file = self._state = None
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    self._file = (self.folder / MACHINE_FILE).open("rb")
                    self._state = msgspec.json.decode(self._file.read(), type=State)
            return self._state

    def load(self) -> State:
        try:
            return msgspec.json.decode((self.folder / MACHINE_FILE).read_bytes(), type=State)
        except (OSError, msgspec.DecodeError) as error:
            raise SimError(
                f"{self.folder} does not hold a usable machine ({error}); "
                "make one with 'gpuwarden sim new h100'"
            ) from error

    def save(self, state: State) -> None:
        draft = self.folder / f"{MACHINE_FILE}.new"
        draft.write_bytes(msgspec.json.encode(state))
        draft.replace(self.folder / MACHINE_FILE)

    @contextlib.contextmanager
    def changing(self, clock: Callable[[], float]) -> Iterator[State]:
        """Yield the state under the write lock, and save it unless the block raises."""
        if not (self.folder / MACHINE_FILE).exists():
            self.load()  # so that a missing machine is not reported as an unwritable folder
        with self.locked():
            state, now = self.load(), clock()
            for gpu in state.gpus:
                gpu.accumulate(now)
            yield state
            self.save(state)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with (self.folder / _WRITE_LOCK).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise SimError(
                f"cannot write in {self.folder}: {error.strerror}; choose another folder"
            ) from error
