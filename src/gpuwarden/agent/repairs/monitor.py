"""The agent's hold on the driver and its knowledge of the GPUs, as a repair needs them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from gpuwarden.agent.cycle import Cycle
from gpuwarden.driver.change_worker import ChangeWorker
from gpuwarden.driver.dcgm_source import DcgmSource
from gpuwarden.driver.supervisor import START_LIMIT, Supervisor
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Issue
from gpuwarden.model.repairs import Stage
from gpuwarden.model.selector import Selector
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device

_FENCE_HOLDER = "repair"
_READ_TIMEOUT = 5.0


class RepairMonitor:
    def __init__(
        self,
        cycle: Cycle,
        selector: Selector,
        supervisor: Supervisor,
        change_worker: ChangeWorker,
        dcgm: DcgmSource | None,
        next_page: Callable[[], Awaitable[None]],
    ) -> None:
        self._cycle = cycle
        self._health = cycle.health
        self._selector = selector
        self._supervisor = supervisor
        self._change_worker = change_worker
        self._dcgm = dcgm
        self._next_page = next_page
        self._fenced: set[str] = set()
        self._steps_at_the_line = 0.0

    @property
    def is_stuck(self) -> bool:
        is_dcgm_stuck = self._dcgm is not None and self._dcgm.supervisor.is_stuck
        return self._supervisor.is_stuck or self._change_worker.is_stuck or is_dcgm_stuck

    def gpus(self) -> Sequence[Gpu]:
        return [board.gpu for board in self._health.tracker.boards]

    def devices(self, gpu: Gpu) -> Sequence[Device]:
        selector = self._selector
        found = [each for each in self._cycle.snapshot.devices if each.gpu.uuid == gpu.uuid]
        sees_slices = selector.all_slices or gpu.uuid in selector.whole_gpus
        is_whole = selector.watches_board(gpu) and (
            sees_slices or all(e.allocatable for e in found)
        )
        return found if is_whole else []

    def issues(self, gpu: Gpu) -> Sequence[Issue]:
        return self._health.tracker.issues_of_gpu(gpu.uuid)

    def saved_setup(self, gpu: Gpu) -> Setup | None:
        return self._health.tracker.saved_setup(gpu.uuid)

    async def release(self) -> None:
        if self._dcgm:
            self._dcgm.supervisor.hold()
        await self._supervisor.release()
        if self._dcgm and self._dcgm.has_started:
            await self._dcgm.supervisor.release()

    def resume(self) -> None:
        self._supervisor.resume()
        if self._dcgm:
            self._dcgm.supervisor.resume()

    async def read_now(self, gpus: Collection[Gpu]) -> None:
        asked = time.monotonic()

        def is_read(gpu: Gpu) -> bool:
            return all(each.read_from >= asked for each in self.devices(gpu))

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_LIMIT):
                while self._supervisor.is_resuming:
                    await self._next_page()
            async with asyncio.timeout(_READ_TIMEOUT):
                while unread := [gpu.uuid for gpu in gpus if not is_read(gpu)]:
                    self._supervisor.read_now(unread)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._next_page(), 0.5)

    def mark_reset_time(self) -> float:
        self._health.read_kernel_log(at_once=True)
        line, self._steps_at_the_line = self._health.wall(), self._health.clock_steps
        return line

    def faults_since(self, gpu: Gpu, moment: float) -> Sequence[str]:
        self._health.read_kernel_log(at_once=True)
        moment += self._health.clock_steps - self._steps_at_the_line
        return [f"XID {code}" for code in self._health.tracker.condemning_xids(gpu.uuid, moment)]

    async def clear_health(self, gpu: Gpu) -> None:
        await self._health.clear(gpu.uuid, was_reset=True)

    def show(self, steps: Mapping[str, Stage], fenced: Collection[str]) -> None:
        self._cycle.repairs.stages = dict(steps)
        for uuid in self._fenced - set(fenced):
            self._health.lift_fence(uuid, _FENCE_HOLDER)
        for uuid in fenced:
            self._health.fence(uuid, _FENCE_HOLDER)
        self._fenced = set(fenced)
        self._health.changed()
