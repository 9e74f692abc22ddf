"""Fences the GPUs of a repair, and waits until no owner or process uses them. It kills nothing."""

from collections.abc import Sequence
from typing import Any

from gpuwarden.base.errors import ActionError
from gpuwarden.model.control import RepairRequest
from gpuwarden.model.fencing import Scope
from gpuwarden.model.repairs import Result, Stage
from gpuwarden.repair.clients import MPS
from gpuwarden.repair.context import RepairContext, StopError, without_repeats
from gpuwarden.repair.evictions import Evictions, workloads_on
from gpuwarden.repair.fence_set import Comparison
from gpuwarden.repair.fences import Applied, Fence
from gpuwarden.repair.pausing import dependent_work
from gpuwarden.repair.procedure import FENCE_DELAY, ActiveRepair, Plan, Procedure
from gpuwarden.repair.target_state import holders

POLL_PERIOD = 0.5
# For checks that cost a request to a scheduler, or a look through all processes.
SLOW_POLL_PERIOD = 2.0


class HeldBackError(ActionError):
    """The pause or the fleet's limit keeps an automatic repair from beginning."""


async def plan_fences_and_wait(plan: Plan, request: RepairRequest) -> None:
    """Add to `plan` the fences that it needs, what it will wait for, and what blocks either."""
    targets, context, gpus = plan.targets, plan.targets.context, plan.targets.gpus
    for gpu in gpus:
        with plan.errors_as_blockers():
            targets.check_watched(gpu)
    awaited: list[str] = []
    with plan.errors_as_blockers():
        _, awaited = await targets.users(await targets.processes())
        if not holders(targets.devices()):
            awaited += await context.monitor.doubts(targets.devices())
    scope = Scope(tuple(gpus), reason="a repair")
    plan.fences = [each for each in context.fences if await each.is_needed(scope)]
    for fence in plan.fences:
        with plan.errors_as_blockers():
            await fence.check(scope)
        plan.summary.append(f"Meanwhile, {fence.describe(scope)}.")
    names = [fence.name for fence in plan.fences]
    plan.summary += filter(None, (caveat(names) for caveat in context.caveats))
    plan.obstacles = holders(targets.devices()) + awaited
    plan.obstacles += dependent_work(context, plan.pauses)
    for obstacle in plan.obstacles:
        plan.summary.append(f"Wait up to {_timeout(context, request):g} s: {obstacle}.")
    for evictor, workload in workloads_on(context, targets.devices()):
        if blocker := await evictor.blocker(workload):
            plan.blockers.append(blocker)
        elif request.evict:
            plan.summary.append(f"Evict {workload.title}.")
            with plan.errors_as_blockers():
                evictor.check()


async def fence_and_wait(
    procedure: Procedure[Any], repair: ActiveRepair, fences: Sequence[Fence], request: RepairRequest
) -> None:
    """Return once the GPUs are fenced and idle. Raises ActionError."""
    context, count = repair.context, procedure.stage_count
    # So that the next process lifts them, even if it does not keep running.
    stored = context.journal.state.fences
    stored += [fence.name for fence in fences if fence.name not in stored]
    await repair.enter_stage(Stage.FENCE, f"1/{count} Fence")
    comparison = await repair.keeper.compare()
    held_back = comparison.held_back if repair.requester.is_automatic else None
    if held_back and held_back.stops_repairs:
        raise HeldBackError(held_back.text)
    wait = _IdleWait(repair, request)
    wait.tell_of(comparison)
    if errors := [
        comparison.errors[each.name] for each in fences if each.name in comparison.errors
    ]:
        raise ActionError("; ".join(errors))
    if fences:
        await context.clock.sleep(FENCE_DELAY)
    await repair.enter_stage(Stage.WAIT, f"2/{count} Wait for owners and processes")
    try:
        await wait.until_idle()
    finally:
        context.monitor.show_waiting(repair.entry.gpus, None)


def _timeout(context: RepairContext, request: RepairRequest) -> float:
    return context.settings.reset_wait if request.wait is None else request.wait


class _IdleWait:
    """Polls the owners and the processes, and tells the requester of each obstacle once."""

    def __init__(self, repair: ActiveRepair, request: RepairRequest) -> None:
        self.repair, self.request = repair, request
        self._say_once = without_repeats(lambda text: repair.say(f"    {text}"))

    def tell_of(self, comparison: Comparison) -> None:
        for fence, how in comparison.applied.items():
            foreign = ": someone else already has, and that will stay"
            self._say_once(
                fence.describe(comparison.scope) + (foreign if how is Applied.FOREIGN else "")
            )

    async def until_idle(self) -> None:
        repair, context, clock = self.repair, self.repair.context, self.repair.context.clock
        timeout = _timeout(context, self.request)
        deadline, evictions = clock.now() + timeout, Evictions(context, self._say_once)
        # A new fence gets time to take effect, but one that never holds must end the wait.
        latest = deadline + 5 * FENCE_DELAY
        while True:
            await repair.decide_again()
            await context.monitor.refresh_owners()
            if obstacles := holders(repair.targets.devices()):
                if self.request.evict:
                    await evictions.evict(repair.targets.devices())
                pause = POLL_PERIOD
            elif obstacles := await self._other_obstacles():
                pause = SLOW_POLL_PERIOD
            elif await self._is_still_fenced():
                return
            else:
                obstacles, pause = ["its fence was removed, and has been set again"], FENCE_DELAY
                deadline = max(deadline, min(clock.now() + 2 * pause, latest))
            context.monitor.show_waiting(repair.entry.gpus, obstacles[0])
            for obstacle in obstacles:
                self._say_once(f"waiting: {obstacle}")
            if (rest := deadline - clock.now()) <= 0:
                cause = f"after {timeout:g} s, {obstacles[0]}"
                raise StopError(Result.TIMEOUT, f"{cause}; {self._remedy_for_timeout()}")
            await clock.sleep(min(pause, rest), until=repair.requester.cancelled)
            self.tell_of(await repair.keeper.compare_if_due())

    def _remedy_for_timeout(self) -> str:
        longer, evict = "wait longer", "--evict"
        if self.repair.requester.is_automatic:
            longer, evict = "raise --reset-wait", "--auto-reset-evict"
        return longer if self.request.evict else f"{longer}, or give {evict} for pods"

    async def _is_still_fenced(self) -> bool:
        """Whether the fences have stood for long enough that all work placed before them shows."""
        keeper = self.repair.keeper
        self.tell_of(await keeper.compare())
        return self.repair.context.clock.now() >= keeper.last_new_fence + FENCE_DELAY

    async def _other_obstacles(self) -> list[str]:
        """Return what is in the way of GPUs that have no known owner, and note their clients."""
        repair, context, targets = self.repair, self.repair.context, self.repair.targets
        if doubts := await context.monitor.doubts(targets.devices()):
            return list(doubts)
        if dependent := dependent_work(context, repair.pauses):
            return dependent
        processes = await targets.processes()
        repair.clients, work = await targets.users(processes)
        in_pods = {each.pid for each in processes if each.origin.pod_uid}
        repair.entry.late_hooks = [
            name
            for name, pids in repair.clients.items()
            if name != MPS and in_pods.issuperset(pids)
        ]
        if work or MPS not in repair.clients:
            return work
        # Stopping the server would end its clients on the other GPUs too.
        anywhere = await targets.computing(context.monitor.gpus())
        return [f"PID {e.pid} is a client of the MPS server" for e in anywhere if e.is_mps_client]
