"""Fences the GPUs of a repair, and waits until no owner or process uses them. It kills nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuwarden.base.errors import ActionError
from gpuwarden.model.control import RepairRequest
from gpuwarden.model.repairs import Result, Stage
from gpuwarden.repair.clients import MPS
from gpuwarden.repair.context import Evictor, RepairContext, StopError, Workload
from gpuwarden.repair.fences import Fence, apply_fence
from gpuwarden.repair.procedure import ActiveRepair, Plan, Procedure
from gpuwarden.repair.target_state import TargetState, holders

POLL_PERIOD = 0.5
# For checks that cost a request to a scheduler, or a look through all processes.
SLOW_POLL_PERIOD = 2.0
# Work that a scheduler placed just before the fence needs this long to show on the node.
FENCE_DELAY = 1.0


async def plan_fences_and_wait(plan: Plan, request: RepairRequest) -> None:
    """Add to `plan` the fences that it needs, what it will wait for, and what blocks either."""
    targets, context, gpus = plan.targets, plan.targets.context, plan.targets.gpus
    for gpu in gpus:
        with plan.errors_as_blockers():
            targets.check_watched(gpu)
    awaited: list[str] = []
    with plan.errors_as_blockers():
        processes = await targets.processes()
        plan.fences = [each for each in context.fences if await each.confirm_need(gpus, processes)]
        _, awaited = await targets.users(processes)
        if not holders(targets.devices()):
            awaited += await context.monitor.doubts(targets.devices())
    for fence in plan.fences:
        plan.summary.append(f"Meanwhile, {fence.describe(gpus)}.")
        with plan.errors_as_blockers():
            await fence.check(gpus)
    names = [fence.name for fence in plan.fences]
    plan.summary += filter(None, (caveat(names) for caveat in context.caveats))
    for obstacle in holders(targets.devices()) + awaited:
        plan.summary.append(f"Wait up to {_timeout(context, request):g} s: {obstacle}.")
    for evictor, workload in _to_evict(targets, request):
        plan.summary.append(f"Evict {workload.title}.")
        with plan.errors_as_blockers():
            evictor.check()


async def fence_and_wait(
    procedure: Procedure[Any], repair: ActiveRepair, fences: Sequence[Fence], request: RepairRequest
) -> None:
    """Return once the GPUs are fenced and idle. Raises ActionError."""
    context, gpus, count = repair.context, repair.entry.gpus, procedure.stage_count

    async def apply(wanted: Sequence[Fence]) -> list[Fence]:
        """Return the fences that someone else has set."""
        foreign = []
        for fence in wanted:
            if await apply_fence(context.journal, fence, gpus, procedure.title(gpus)):
                repair.say(f"    {fence.describe(gpus)}")
            else:
                foreign.append(fence)
        return foreign

    await repair.enter_stage(Stage.FENCE, f"1/{count} Fence")
    foreign = await apply(fences)
    for fence in foreign:
        repair.say(f"    {fence.describe(gpus)}: someone else already has, and that will stay")
    if fences:
        await context.clock.sleep(FENCE_DELAY)
    await repair.enter_stage(Stage.WAIT, f"2/{count} Wait for owners and processes")
    wait = _IdleWait(repair, request)
    await wait.until_idle()
    # Someone else's fence may have been lifted meanwhile, and new work may have landed.
    while foreign and foreign != (still_foreign := await apply(foreign)):
        foreign = still_foreign
        await context.clock.sleep(FENCE_DELAY)
        await wait.until_idle()


def _timeout(context: RepairContext, request: RepairRequest) -> float:
    return context.settings.reset_wait if request.wait is None else request.wait


def _to_evict(targets: TargetState, request: RepairRequest) -> list[tuple[Evictor, Workload]]:
    evictors = targets.context.evictors if request.evict else ()
    return [(each, workload) for each in evictors for workload in each.workloads(targets.devices())]


@dataclass
class _IdleWait:
    """Polls the owners and the processes, and tells the requester of each obstacle once."""

    repair: ActiveRepair
    request: RepairRequest
    _next_eviction: dict[Workload, float] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    async def until_idle(self) -> None:
        repair, clock = self.repair, self.repair.context.clock
        timeout = _timeout(repair.context, self.request)
        deadline = clock.now() + timeout
        while True:
            await repair.context.monitor.refresh_owners()
            if obstacles := holders(repair.targets.devices()):
                await self._evict()
                pause = POLL_PERIOD
            elif obstacles := await self._other_obstacles():
                pause = SLOW_POLL_PERIOD
            else:
                return
            for obstacle in obstacles:
                self._say_once(f"waiting: {obstacle}")
            if (rest := deadline - clock.now()) <= 0:
                remedy = "" if self.request.evict else ", or give --evict for pods"
                raise StopError(
                    Result.TIMEOUT, f"after {timeout:g} s, {obstacles[0]}; wait longer{remedy}"
                )
            await clock.sleep(min(pause, rest), until=repair.requester.cancelled)
            repair.requester.stop_if_cancelled()

    async def _other_obstacles(self) -> list[str]:
        """Return what is in the way of GPUs that have no known owner, and note their clients."""
        context, targets = self.repair.context, self.repair.targets
        if doubts := await context.monitor.doubts(targets.devices()):
            return list(doubts)
        self.repair.clients, work = await targets.users(await targets.processes())
        if work or MPS not in self.repair.clients:
            return work
        # Stopping the server would end its clients on the other GPUs too.
        anywhere = await targets.computing(context.monitor.gpus())
        return [f"PID {e.pid} is a client of the MPS server" for e in anywhere if e.is_mps_client]

    async def _evict(self) -> None:
        clock = self.repair.context.clock
        for evictor, workload in _to_evict(self.repair.targets, self.request):
            if clock.now() < self._next_eviction.get(workload, -math.inf):
                continue
            try:
                await evictor.evict(workload)
            except ActionError as error:
                self._say_once(f"{workload.title} is not evicted yet: {error}")
                self._next_eviction[workload] = clock.now() + SLOW_POLL_PERIOD
            else:
                self._say_once(f"evicted {workload.title}")
                self._next_eviction[workload] = math.inf

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.repair.say(f"    {text}")
