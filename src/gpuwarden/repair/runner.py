"""Runs one repair at a time: locks, fences, waits, calls the procedure, and releases."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.text import quoted
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.control import Finished, RepairRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import NOTHING_CHANGED, Repair, Result, Stage
from gpuwarden.model.setups import Setup
from gpuwarden.repair.context import RepairContext, Requester, StopError
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.idle_wait import HeldBackError, fence_and_wait, plan_fences_and_wait
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.pausing import pause_again
from gpuwarden.repair.procedure import ActiveRepair, DeferredError, Observer, Plan, Procedure
from gpuwarden.repair.resuming import ClientResumer
from gpuwarden.repair.target_state import TargetState

log = logging.getLogger(__name__)


class NotIdleError(ActionError):
    """Names what is still on the GPUs of a repair that was not to wait."""


class RepairRunner:
    """Runs procedures, and finishes or undoes the repair that a crash has left in the journal.

    `check_code` raises ActionError if no new repair may begin with the installed code.
    """

    def __init__(
        self,
        context: RepairContext,
        procedures: Sequence[Procedure[Any]],
        keeper: FenceKeeper,
        check_code: Callable[[], Awaitable[None]],
    ) -> None:
        self._keeper = keeper
        self.resumer = ClientResumer(context, keeper)
        # They are called in this order.
        self.observers: list[Observer] = []
        # The request that has the lock, and its GPUs.
        self._requester: Requester | None = None
        self.gpus_under_way: Sequence[Gpu] = ()
        self._is_closed = False
        self._context = context
        self._journal = context.journal
        self._procedures = {each.name: each for each in procedures}
        self._check_code = check_code
        self._running = asyncio.Lock()

    @property
    def has_pending_work(self) -> bool:
        """Whether the journal holds something to finish, undo or lift."""
        state = self._journal.state
        is_outdated = state.unrestored and not self._journal.is_of_this_boot
        return bool(state.repair or is_outdated or (state.fences and not state.unrestored))

    async def run(
        self, request: RepairRequest, requester: Requester, *, only_if_idle: bool = False
    ) -> Finished:
        """Carry out a request. Raises InputError, or ActionError if it cannot even begin."""
        context, procedure = self._context, self._procedure_for(request)
        gpus = list(dict.fromkeys(find_gpu(name, context.monitor.gpus()) for name in request.gpus))
        if procedure.needs_idle_gpus and not gpus:
            raise InputError("no GPU is named; give its index, UUID or PCI bus id")
        await self._check_code()
        async with self._locked():
            if self._is_closed:
                raise ActionError("the agent is stopping; try again")
            if not request.dry_run:
                self._requester, self.gpus_under_way = requester, gpus
                await self._recover(requester)
            await context.monitor.refresh_owners()
            for observer in self.observers:
                await observer.before_plan(requester)
            plans = await procedure.plan(request, TargetState(context, gpus), requester)
            for plan in plans:
                if procedure.needs_idle_gpus:
                    await plan_fences_and_wait(plan, request)
                if request.dry_run:
                    for line in plan.summary + plan.details:
                        requester.say(line)
            if blocked := [plan for plan in plans if plan.blockers]:
                for blocker in dict.fromkeys(each for plan in blocked for each in plan.blockers):
                    requester.say(f"Blocked: {blocker}")
                cause, held_up = blocked[0].blockers[0], blocked[0].targets.gpus
                if not request.dry_run:
                    message = f"the {procedure.title(held_up)} is blocked: {cause}"
                    procedure.report(held_up, Result.BLOCKED, message)
                return Finished(False, f"{NOTHING_CHANGED}: {cause}")
            if request.dry_run:
                return Finished(True, "")
            if only_if_idle and (obstacles := [e for plan in plans for e in plan.obstacles]):
                raise NotIdleError(obstacles[0])
            requester.on_begin()
            outcomes = []
            for plan in plans:
                outcome, is_deferred = await self._run_plan(procedure, plan, request, requester)
                outcomes.append(outcome)
                if not (outcome.succeeded or is_deferred):
                    break
            if not procedure.needs_idle_gpus:  # one pause has served all of its plans
                outcomes += [Finished(False, e) for e in await self.resumer.resume(requester.say)]
            await self.resumer.let_clients_in()
        message = ". ".join(each.message for each in outcomes if each.message)
        return Finished(all(each.succeeded for each in outcomes), message)

    async def recover(self) -> None:
        """Finish or undo what an earlier agent left. Raises ActionError."""
        async with self._locked():
            await self._recover(_unattended())

    async def give_up_on(self, gpu: Gpu) -> bool:
        """Lift the fence of an unrestored GPU. Return False if it had none. Raises ActionError."""
        journal = self._journal
        if journal.is_loaded and gpu.uuid not in journal.state.unrestored:
            return False
        async with self._locked():
            await self._recover(_unattended())
            before = dict(journal.state.unrestored)
            if journal.state.unrestored.pop(gpu.uuid, None) is None:
                return False
            try:
                await journal.save()
            except ActionError:
                journal.state.unrestored = before
                raise
            await self._end_entry()
        return True

    def cancel(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Cancel the repair under way if it has any of these GPUs, and return all of its own.

        Raises ActionError if it has got too far.
        """
        entry = self._journal.state.repair
        # A request for a layout need not name its GPUs.
        own = self.gpus_under_way or (entry.gpus if entry else ())
        if self._requester is None or set(gpus).isdisjoint(own):
            return ()
        if entry and not entry.stage.can_be_cancelled:
            raise ActionError(f"the repair is in the stage '{entry.stage}'; let it finish")
        self._requester.cancelled.set()
        return own

    def close(self) -> None:
        """Cancel the repair under way, and begin no other."""
        self._is_closed = True
        if self._requester:
            self._requester.cancelled.set()

    async def until_idle(self) -> None:
        """Wait until no repair or dry run is under way."""
        async with self._running:
            pass

    def _procedure_for(self, request: RepairRequest) -> Procedure[Any]:
        procedure = self._procedures.get(request.procedure)
        if procedure is None or not isinstance(request, procedure.request_type):
            raise InputError(
                f"this agent cannot run the procedure {quoted(request.procedure)} by name; "
                "check the name, and the agent's release and options"
            )
        return procedure

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        async with self._journal.held(), self._running:
            try:
                self._keeper.needs.may_lack_repair = False
                self._context.show_journal()
                yield
            finally:
                self._requester, self.gpus_under_way = None, ()
                needs = self._keeper.needs
                needs.repair_title, needs.is_repair_automatic = "", False
                # Even after a bug in the cleanup, the GPUs must be read again.
                self._context.monitor.resume()
                await self._context.driver.close()

    async def _run_plan(
        self, procedure: Procedure[Any], plan: Plan, request: RepairRequest, requester: Requester
    ) -> tuple[Finished, bool]:
        """Run one plan and clean up after it. Return its outcome, and whether it was deferred."""
        gpus, state = tuple(plan.targets.gpus), self._journal.state
        keeper, needs_fence = self._keeper, procedure.needs_idle_gpus
        keeper.needs.repair_title = procedure.title(gpus)
        keeper.needs.is_repair_automatic = requester.is_automatic
        state.repair = Repair(gpus, Stage.FENCE, procedure.name, needs_fence=needs_fence)
        repair = ActiveRepair(state.repair, plan.targets, requester, keeper)
        repair.check_plan, repair.pauses = plan.check_again, plan.pauses
        result, is_deferred = Result.SUCCESS, False
        try:
            if needs_fence:
                await fence_and_wait(procedure, repair, plan.fences, request)
            await plan.run(repair)
        except HeldBackError:
            await self._release(repair)
            raise
        except (ActionError, InputError) as error:
            result = error.result if isinstance(error, StopError) else Result.FAILED
            is_deferred = isinstance(error, DeferredError)
            repair.errors.append(str(error))
        except Exception as error:  # a bug must not leave a GPU without its slices either
            log.exception("a repair failed")
            result = Result.FAILED
            repair.errors.append(f"gpuwarden has a bug, please report it: {error!r}")
        await procedure.restore(repair)
        await self._tell_observers(repair)
        await self._release(repair)
        if result is Result.SUCCESS and repair.errors and self._is_unrestored(gpus):
            result = Result.FAILED
        message = procedure.describe(gpus, result, repair.errors)
        procedure.report(gpus, result, message)
        return Finished(not repair.errors, message), is_deferred

    async def _recover(self, requester: Requester) -> None:
        journal = self._journal
        if entry := journal.state.repair:
            await self._recover_entry(entry, requester)
        elif self.has_pending_work:
            for error in await self._end_entry():
                requester.say(error)
        # A journal with nothing to do may be from an earlier boot.
        journal.state.boot_id = journal.boot_id

    async def _recover_entry(self, entry: Repair, requester: Requester) -> None:
        repair = ActiveRepair(
            entry, TargetState(self._context, entry.gpus), requester, self._keeper
        )
        repair.is_recovered = True
        procedure, result = self._procedures.get(entry.procedure), Result.INTERRUPTED
        requester.say(f"An earlier repair was interrupted in the stage '{entry.stage}'.")
        if entry.is_done:
            procedure = None
        elif not self._journal.is_of_this_boot:
            for gpu in entry.gpus:
                _log_lost_layout(gpu, entry.setups.get(gpu.uuid))
        elif procedure is None:
            raise ActionError(
                f"the journal holds an interrupted repair of the kind {quoted(entry.procedure)}, "
                "which this agent does not have, so its GPUs stay fenced; start the agent with its "
                "earlier release and options, or reboot the node to give that repair up"
            )
        else:
            await pause_again(repair)
            result = Result.SUCCESS if await procedure.recover(repair) else result
            await self._tell_observers(repair)
        await self._release(repair)
        await self.resumer.let_clients_in()
        for error in repair.errors:
            requester.say(error)
        if procedure:
            outcome = "finished" if result is Result.SUCCESS else "undone"
            procedure.report(
                entry.gpus,
                Result.FAILED if self._is_unrestored(entry.gpus) else result,
                f"the interrupted {procedure.title(entry.gpus)}: "
                + (". ".join(repair.errors) or outcome),
            )

    async def _tell_observers(self, repair: ActiveRepair) -> None:
        for observer in self.observers:
            await observer.after_restore(repair)

    async def _release(self, repair: ActiveRepair) -> None:
        """Resume monitoring, start the stopped clients, and lift the fences. It raises nothing."""
        context = self._context
        context.monitor.resume()
        await context.driver.close()
        entry = repair.entry
        await repair.start_clients(set(entry.stopped_hooks) - set(entry.late_hooks))
        if entry.needs_fence or repair.is_recovered:
            repair.errors += await self.resumer.resume(repair.say)
        if entry.stopped_hooks:
            entry.is_done, entry.needs_fence, entry.setups = True, False, {}
            await context.journal.save_if_possible()
            await self._keeper.compare()
            await repair.start_clients(entry.late_hooks)
        repair.errors += await self._end_entry()

    async def _end_entry(self) -> list[str]:
        """End the repair, and lift the fences that have no other cause. Return their errors."""
        journal, state = self._journal, self._journal.state
        if not journal.is_of_this_boot:
            for each in state.unrestored.values():
                _log_lost_layout(each.gpu, each.setup)
            state.unrestored, state.boot_id = {}, journal.boot_id
        state.repair = None
        await journal.save_if_possible()
        self._context.show_journal()
        comparison = await self._keeper.compare()
        if state.unrestored or not state.fences:
            return []
        fences = self._context.fences
        known = {
            name: fence.name for fence in fences for name in (fence.name, *fence.earlier_names)
        }
        errors = {
            name: comparison.errors.get(known[name])
            if name in known
            else _unknown_fence(name, journal)
            for name in state.fences
        }
        state.fences = [name for name, error in errors.items() if error]
        await journal.save_if_possible()
        return list(dict.fromkeys(filter(None, errors.values())))

    def _is_unrestored(self, gpus: Sequence[Gpu]) -> bool:
        return any(gpu.uuid in self._journal.state.unrestored for gpu in gpus)


def _unknown_fence(name: str, journal: Journal) -> str:
    return (
        f"the journal names the fence {quoted(name)}, which this agent does not have; start the "
        "agent with its earlier release and options, or lift that fence yourself and remove its "
        f"name from {journal.path}"
    )


def _unattended() -> Requester:
    return Requester(lambda text: log.info("%s", text.strip()), asyncio.Event())


def _log_lost_layout(gpu: Gpu, setup: Setup | None) -> None:
    if setup and setup.instances:
        log.warning(
            "the node was rebooted during a repair of %s, and the agent leaves that GPU as it is; "
            "to get its slices back, run: gpuwarden mig apply %s %s",
            *(gpu.title, gpu.uuid, setup.layout),
        )
