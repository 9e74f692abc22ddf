"""What a repair needs from the rest of the agent. Every method that acts raises ActionError."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuwarden.base.errors import ActionError
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import FenceState, Verdict
from gpuwarden.model.health import Issue
from gpuwarden.model.operations import Answer, Operation
from gpuwarden.model.repairs import WAS_CANCELLED, Result, Stage
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.fences import Fence
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.managed_clients import ManagedClients
from gpuwarden.repair.settings import RepairSettings


class Clock:
    """The real clock. A test passes a subclass, so that it need not wait."""

    def now(self) -> float:
        """Return the monotonic time, which is for durations."""
        return time.monotonic()

    def wall(self) -> float:
        """Return the wall time, which is for moments that outlast the agent."""
        return time.time()

    def booted_at(self) -> float:
        """Return the wall time of the boot, which moves whenever the wall clock is set."""
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

    def timeout(self, seconds: float) -> contextlib.AbstractAsyncContextManager[object]:
        """Raise TimeoutError if the `async with` block takes longer than `seconds`."""
        return asyncio.timeout(seconds)

    async def sleep(self, seconds: float, until: asyncio.Event | None = None) -> None:
        """Pause for `seconds`, or less if `until` is set."""
        with contextlib.suppress(TimeoutError):
            async with self.timeout(seconds):
                await (until or asyncio.Event()).wait()


class Driver(Protocol):
    """Reads and changes GPUs, one operation at a time."""

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""

    async def do(self, operation: Operation) -> Answer: ...

    async def close(self) -> None:
        """Close the driver. The next operation opens it again."""


class Monitor(Protocol):
    """The part of the agent that watches the GPUs and their owners. It has the driver open."""

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""

    def gpus(self) -> Sequence[Gpu]: ...

    def devices(self, gpu: Gpu) -> Sequence[Device]:
        """Return the GPU and its slices, or nothing unless all of them are watched."""

    def issues(self, gpu: Gpu) -> Sequence[Issue]: ...

    def node_issues(self) -> Sequence[Issue]:
        """List the issues of the node itself."""

    @property
    def knows_verdicts(self) -> bool:
        """Whether `verdicts` is complete. Once it has been, it stays so."""

    def verdicts(self) -> Sequence[Verdict]:
        """List the fatal issues of the node, and of each GPU and slice."""

    @property
    def withdraws_devices(self) -> bool:
        """Whether the agent itself hands out the devices, and so offers no unhealthy one."""

    @property
    def watches_all(self) -> bool:
        """Whether --devices leaves out nothing."""

    def has_joined_fabric(self, gpu: Gpu) -> bool | None:
        """Return None for a GPU that has no fabric, needs none under MIG, or does not answer."""

    def saved_setup(self, gpu: Gpu) -> Setup | None:
        """Return the setup that was last read from the GPU."""

    async def release(self) -> None:
        """Close the driver, and do without it until `resume`."""

    def resume(self) -> None: ...

    async def read_now(self, gpus: Collection[Gpu]) -> None:
        """Read the GPUs again, and wait a limited time for their values."""

    async def refresh_owners(self) -> None:
        """Bring the devices' owners up to date."""

    async def doubts(self, devices: Sequence[Device]) -> Sequence[str]:
        """List why any source of owners may hold `devices`, although they have no known owner."""

    def mark_reset_time(self) -> float:
        """Return a wall time that is after every XID so far, even those that are still unread.

        A reset's time that is given to the methods below is by the wall clock as it is now.
        """

    def faults_since(self, gpu: Gpu, moment: float) -> Sequence[str]:
        """Name the fatal XIDs that the GPU has had since `moment`."""

    async def add_issue(self, gpu: Gpu, issue: Issue) -> None: ...

    async def clear_health(self, gpu: Gpu, reset_at: float, *cured: str) -> None:
        """Clear what a reset at that moment has cured, and the issues with these reasons."""

    def show(self, stages: Mapping[str, Stage], fenced: Collection[str]) -> None:
        """Publish the repair's state, by UUID. The device plugin offers no `fenced` GPU."""

    def show_waiting(
        self, gpus: Collection[Gpu], obstacle: str | None, *, is_fenced: bool = True
    ) -> None:
        """Publish what their repair waits for. With `is_fenced`, the device plugin offers none."""

    def show_reboot_waiting(self, obstacle: str | None) -> None: ...

    def withhold_slices(self, gpus: Collection[Gpu]) -> None:
        """Have the device plugin offer no slice of just these GPUs, even one that looks healthy."""

    def withhold_all(self, *, is_on: bool) -> None:
        """Have the device plugin offer no GPU, for a reboot, or end that."""

    def show_fences(self, state: FenceState) -> None: ...


class Workload(NamedTuple):
    """Something that a scheduler can evict. Only its evictor understands `identity`."""

    title: str
    identity: tuple[str, ...]


class Evictor(Protocol):
    """Asks one scheduler to end the work on the GPUs, for `--evict`."""

    def workloads(self, devices: Sequence[Device]) -> Sequence[Workload]:
        """Return the owners of `devices` that this evictor is responsible for."""

    def check(self) -> None:
        """Raise if the agent is not set up to evict."""

    async def blocker(self, workload: Workload) -> str | None:
        """Say why it would come back through the fence, and the remedy. It raises nothing."""

    async def evict(self, workload: Workload) -> None: ...


# Given the node's processes, it raises if another program manages MIG here, or might.
MigGuard = Callable[[Sequence[NamedProcess]], Awaitable[None]]
# Given the names of the fences that a repair would set, it returns a warning for the dry run.
Caveat = Callable[[Collection[str]], str | None]


class RepairContext(NamedTuple):
    """What the runner and the procedures work with."""

    settings: RepairSettings
    host_root: Path
    # The folder of the simulated machine.
    simulation: Path | None
    clock: Clock
    journal: Journal
    driver: Driver
    monitor: Monitor
    fences: Sequence[Fence] = ()
    evictors: Sequence[Evictor] = ()
    mig_guards: Sequence[MigGuard] = ()
    caveats: Sequence[Caveat] = ()
    managed_clients: Sequence[ManagedClients] = ()

    @property
    def has_stuck_worker(self) -> bool:
        return self.monitor.is_stuck or self.driver.is_stuck

    def show_journal(self) -> None:
        """Publish the journal's repair, and mark its GPUs and the unrestored ones as fenced."""
        repair, unrestored = self.journal.state.repair, self.journal.state.unrestored
        stages = {gpu.uuid: repair.stage for gpu in repair.gpus} if repair else {}
        self.monitor.show(stages, {*stages, *unrestored})


class StopError(ActionError):
    """Ends a repair early, with a result of its own."""

    def __init__(self, result: Result, message: str) -> None:
        super().__init__(message)
        self.result = result


def without_repeats(say: Callable[[str], None]) -> Callable[[str], None]:
    """Return a function that passes each text on to `say` only the first time."""
    return functools.cache(say)


class Requester(NamedTuple):
    """Whoever asked for the repair."""

    say: Callable[[str], None]
    cancelled: asyncio.Event
    # Then the pause and the fleet's limit apply.
    is_automatic: bool = False
    # Called once nothing blocks the repair, just before the journal's first entry.
    on_begin: Callable[[], None] = lambda: None
    # Called just before the journal's entry for the first change to a GPU. What it returns is
    # called if the repair ends before that change after all.
    on_attempt: Callable[[], Callable[[], None]] = lambda: lambda: None
    # Raises StopError if the repair is no longer wanted.
    check_need: Callable[[], None] = lambda: None

    def stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise StopError(Result.CANCELLED, WAS_CANCELLED)
