"""Gives repairs the agent's view of the GPUs, and control over its reading workers."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuwarden.driver.dcgm_source import DcgmSource
from gpuwarden.driver.supervisor import START_LIMIT, Supervisor
from gpuwarden.health.service import HealthService
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Issue
from gpuwarden.model.repairs import RepairProgress, Stage
from gpuwarden.model.selector import Selector
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device, Snapshot

_FENCE_HOLDER = "repair"
_READ_TIMEOUT = 5.0


@dataclass
class RepairMonitor:
    """Implements `gpuwarden.repair.context.Monitor`, which documents the methods."""

    health: HealthService
    progress: RepairProgress
    selector: Selector
    supervisor: Supervisor
    snapshot: Callable[[], Snapshot]
    next_cycle: Callable[[], Awaitable[None]]

    def __post_init__(self) -> None:
        self._dcgm: DcgmSource | None = None
        self._supervisors = [self.supervisor]
        self._fenced: set[str] = set()
        # By how much the wall clock had been set when the reset's time was taken.
        self._clock_steps_at_reset = 0.0

    def add_dcgm(self, dcgm: DcgmSource) -> None:
        """Release DCGM's worker too for a reset."""
        self._dcgm = dcgm
        self._supervisors.append(dcgm.supervisor)

    @property
    def is_stuck(self) -> bool:
        return any(each.is_stuck for each in self._supervisors)

    def gpus(self) -> Sequence[Gpu]:
        return [board.gpu for board in self.health.tracker.gpus]

    def devices(self, gpu: Gpu) -> Sequence[Device]:
        found = [each for each in self.snapshot().devices if each.gpu.uuid == gpu.uuid]
        sees_slices = self.selector.all_slices or gpu.uuid in self.selector.whole_gpus
        sees_all = sees_slices or all(each.allocatable for each in found)
        return found if sees_all and self.selector.watches_board(gpu) else []

    def issues(self, gpu: Gpu) -> Sequence[Issue]:
        return self.health.tracker.issues_of_gpu(gpu.uuid)

    def saved_setup(self, gpu: Gpu) -> Setup | None:
        return self.health.tracker.saved_setup(gpu.uuid)

    def hold(self) -> None:
        for each in self._supervisors:
            each.hold()

    async def release(self) -> None:
        self.hold()
        await self.supervisor.release()
        if self._dcgm and self._dcgm.has_started:
            await self._dcgm.supervisor.release()

    def resume(self) -> None:
        for each in self._supervisors:
            each.resume()

    async def read_now(self, gpus: Collection[Gpu]) -> None:
        asked = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_LIMIT):
                while self.supervisor.is_resuming:
                    await self.next_cycle()
            async with asyncio.timeout(_READ_TIMEOUT):
                while unread := [
                    g for g in gpus if any(e.read_from < asked for e in self.devices(g))
                ]:
                    self.supervisor.read_now([gpu.uuid for gpu in unread])
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self.next_cycle(), 0.5)

    def mark_reset_time(self) -> float:
        self.health.read_kernel_log(at_once=True)
        moment, self._clock_steps_at_reset = self.health.wall(), self.health.clock_steps
        return moment

    def faults_since(self, gpu: Gpu, moment: float) -> Sequence[str]:
        self.health.read_kernel_log(at_once=True)
        moment += self.health.clock_steps - self._clock_steps_at_reset
        return [f"XID {code}" for code in self.health.tracker.fatal_xids(gpu.uuid, moment)]

    async def add_issue(self, gpu: Gpu, issue: Issue) -> None:
        self.health.add_issue(gpu.uuid, issue)
        await self.health.save()  # before the journal's entry ends, or a crash would lose both

    async def clear_health(self, gpu: Gpu) -> None:
        await self.health.clear(gpu.uuid, was_reset=True)

    def show(self, stages: Mapping[str, Stage], fenced: Collection[str]) -> None:
        self.progress.stages = dict(stages)
        for uuid in self._fenced - set(fenced):
            self.health.lift_fence(uuid, _FENCE_HOLDER)
        for uuid in fenced:
            self.health.fence(uuid, _FENCE_HOLDER)
        self._fenced = set(fenced)
        self.health.changed()
