"""What a repair needs from the rest of the agent. Whatever acts raises ActionError."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Issue
from gpuwarden.model.operations import Answer, Operation
from gpuwarden.model.owners import PodName
from gpuwarden.model.repairs import Stage
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.settings import RepairSettings


class Driver(Protocol):
    async def do(self, operation: Operation) -> Answer: ...

    async def close(self) -> None: ...


class Monitor(Protocol):
    """The agent's own hold on the driver, and what it knows of the GPUs."""

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""

    def gpus(self) -> Sequence[Gpu]: ...

    def devices(self, gpu: Gpu) -> Sequence[Device]:
        """Empty unless the GPU and all its slices are watched."""

    def issues(self, gpu: Gpu) -> Sequence[Issue]: ...

    def saved_setup(self, gpu: Gpu) -> Setup | None: ...

    async def release(self) -> None: ...

    def resume(self) -> None: ...

    async def read_now(self, gpus: Collection[Gpu]) -> None: ...

    def mark_reset_time(self) -> float:
        """A wall time that is after every XID so far, even those that are still unread."""

    def faults_since(self, gpu: Gpu, moment: float) -> Sequence[str]: ...

    async def clear_health(self, gpu: Gpu) -> None: ...

    def show(self, steps: Mapping[str, Stage], fenced: Collection[str]) -> None:
        """By UUID. Our own device plugin hands out nothing that is `fenced`."""


class Fence(Protocol):
    """Keeps a scheduler's new work off the node. It knows a fence of ours from anyone else's."""

    @property
    def description(self) -> str: ...

    async def check(self) -> None: ...

    async def apply(self, reason: str) -> bool:
        """False when someone else had already."""

    async def lift(self) -> None: ...


class Schedulers(Protocol):
    def needed_fences(self, *, with_dra: bool) -> Sequence[str]: ...

    def fence(self, name: str) -> Fence: ...

    def caveats(self) -> Sequence[str]: ...

    async def refresh(self) -> None:
        """Bring the devices' owners up to date."""

    async def doubts(self, devices: Sequence[Device]) -> Sequence[str]:
        """Why these may be held although they have no owner."""

    async def dra_manages_mig(self) -> bool | None:
        """None when there is no sign of a DRA driver."""

    def check_eviction(self) -> None: ...

    async def evict(self, pod: PodName, uid: str) -> None: ...


class RepairContext(NamedTuple):
    settings: RepairSettings
    host_root: Path
    # The folder of the simulated machine.
    simulation: Path | None
    driver: Driver
    monitor: Monitor
    schedulers: Schedulers


class Requester(NamedTuple):
    """Whoever asked for the repair."""

    say: Callable[[str], None]
    gives_up: asyncio.Event
