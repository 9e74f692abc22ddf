"""Gives repairs the agent's view of the GPUs, and control over its reading workers."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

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


class RepairMonitor:
    """Implements `gpuwarden.repair.context.Monitor`, which documents the methods."""

    def __init__(
        self,
        health: HealthService,
        progress: RepairProgress,
        selector: Selector,
        supervisor: Supervisor,
        snapshot: Callable[[], Snapshot],
        next_cycle: Callable[[], Awaitable[None]],
    ) -> None:
        self._health = health
        self._progress = progress
        self._selector = selector
        self._supervisor = supervisor
        self._dcgm: DcgmSource | None = None
        self._supervisors = [supervisor]
        self._snapshot = snapshot
        self._next_cycle = next_cycle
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
        return [board.gpu for board in self._health.tracker.boards]

    def devices(self, gpu: Gpu) -> Sequence[Device]:
        selector = self._selector
        found = [each for each in self._snapshot().devices if each.gpu.uuid == gpu.uuid]
        sees_slices = selector.all_slices or gpu.uuid in selector.whole_gpus
        is_whole = selector.watches_board(gpu) and (
            sees_slices or all(e.allocatable for e in found)
        )
        return found if is_whole else []

    def issues(self, gpu: Gpu) -> Sequence[Issue]:
        return self._health.tracker.issues_of_gpu(gpu.uuid)

    def saved_setup(self, gpu: Gpu) -> Setup | None:
        return self._health.tracker.saved_setup(gpu.uuid)

    def hold(self) -> None:
        for each in self._supervisors:
            each.hold()

    async def release(self) -> None:
        self.hold()
        await self._supervisor.release()
        if self._dcgm and self._dcgm.has_started:
            await self._dcgm.supervisor.release()

    def resume(self) -> None:
        for each in self._supervisors:
            each.resume()

    async def read_now(self, gpus: Collection[Gpu]) -> None:
        asked = time.monotonic()

        def is_read(gpu: Gpu) -> bool:
            return all(each.read_from >= asked for each in self.devices(gpu))

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_LIMIT):
                while self._supervisor.is_resuming:
                    await self._next_cycle()
            async with asyncio.timeout(_READ_TIMEOUT):
                while unread := [gpu.uuid for gpu in gpus if not is_read(gpu)]:
                    self._supervisor.read_now(unread)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._next_cycle(), 0.5)

    def mark_reset_time(self) -> float:
        self._health.read_kernel_log(at_once=True)
        moment, self._clock_steps_at_reset = self._health.wall(), self._health.clock_steps
        return moment

    def faults_since(self, gpu: Gpu, moment: float) -> Sequence[str]:
        self._health.read_kernel_log(at_once=True)
        moment += self._health.clock_steps - self._clock_steps_at_reset
        return [f"XID {code}" for code in self._health.tracker.condemning_xids(gpu.uuid, moment)]

    async def add_issue(self, gpu: Gpu, issue: Issue) -> None:
        self._health.add_issue(gpu.uuid, issue)
        await self._health.save()  # before the journal's entry ends, or a crash would lose both

    async def clear_health(self, gpu: Gpu) -> None:
        await self._health.clear(gpu.uuid, was_reset=True)

    def show(self, stages: Mapping[str, Stage], fenced: Collection[str]) -> None:
        self._progress.stages = dict(stages)
        for uuid in self._fenced - set(fenced):
            self._health.lift_fence(uuid, _FENCE_HOLDER)
        for uuid in fenced:
            self._health.fence(uuid, _FENCE_HOLDER)
        self._fenced = set(fenced)
        self._health.changed()
