"""Runs one repair at a time, and sees each to an end."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.model import control
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.control import Finished
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result, Stage
from gpuwarden.repair.cleanup import Cleanup, show
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.idle_wait import StopError
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.partitioning import Partitioner
from gpuwarden.repair.preflight import Preflight
from gpuwarden.repair.reset import Reset
from gpuwarden.repair.target_state import TargetState

log = logging.getLogger(__name__)


class RepairRunner:
    """`ended` hears of each reset's result, with a sentence about it.

    `check_code` raises ActionError if no new repair may begin with the installed code.
    """

    def __init__(
        self,
        context: RepairContext,
        journal: Journal,
        ended: Callable[[Result, str], None],
        check_code: Callable[[], Awaitable[None]],
    ) -> None:
        self._check_code = check_code
        self.journal = journal
        self._context = context
        self._ended = ended
        # The driver's worker takes one operation at a time, also from those who only look.
        self._turn = asyncio.Lock()

    @property
    def has_pending_work(self) -> bool:
        state = self.journal.state
        is_outdated = state.unrestored and state.boot_id != self.journal.boot_id
        return bool(state.repair or is_outdated or (state.fences and not state.unrestored))

    async def reset(
        self,
        request: control.ResetRequest,
        requester: Requester,
        begins: Callable[[], None] = lambda: None,
    ) -> Finished:
        """Raises InputError, or ActionError if it cannot even begin."""
        context, journal = self._context, self.journal
        gpus = list(dict.fromkeys(find_gpu(name, context.monitor.gpus()) for name in request.gpus))
        if not gpus:
            raise InputError("no GPU is named; give its index, UUID or PCI bus id")
        wait = context.settings.wait if request.wait is None else request.wait
        title = f"the reset of GPU {' '.join(str(gpu.index) for gpu in gpus)}"
        await self._check_code()
        async with self._exclusively(requester, only_looking=request.dry_run):
            survey = TargetState(context, gpus)
            preflight = Preflight(context, survey, journal.state.unrestored)
            await preflight.run(evict=request.evict)
            if request.dry_run:
                for line in preflight.plan(evict=request.evict, wait=wait):
                    requester.say(line)
                return (
                    _blocked(preflight.blockers, requester)
                    if preflight.blockers
                    else Finished(True, "")
                )
            if preflight.blockers:
                self._ended(Result.BLOCKED, f"{title} is blocked: {preflight.blockers[0]}")
                return _blocked(preflight.blockers, requester)
            begins()
            work = Reset(context, journal, survey, requester).run(
                preflight.fences, wait, evict=request.evict
            )
            result, problems = await self._to_the_end(work, requester)
        message = (
            f"{title} did not succeed: {'. '.join(problems)}" if problems else f"{title} succeeded"
        )
        if result is Result.SUCCESS and problems:
            message = f"{title} succeeded, but {'. '.join(problems)}"
        self._ended(result, message)
        return Finished(not problems, message)

    async def apply_layouts(self, request: control.ApplyLayouts, requester: Requester) -> Finished:
        """Raises InputError or ActionError, before anything is changed."""
        await self._check_code()
        async with self._exclusively(requester, only_looking=request.dry_run):
            partitioner = Partitioner(self._context, self.journal, requester)
            changes = await partitioner.plan(request)
            for line in (line for change in changes for line in change.lines()):
                requester.say(line)
            if blockers := await partitioner.blockers(changes):
                return _blocked(blockers, requester)
            pending = []
            for change in () if request.dry_run else (each for each in changes if each.is_needed):
                _, problems = await self._to_the_end(partitioner.apply(change), requester)
                failure = f"GPU {change.gpu.index} is not changed: {'. '.join(problems)}"
                if change.gpu in partitioner.left_pending:  # one reboot is to serve them all
                    pending.append(failure)
                    requester.say(f"GPU {change.gpu.index}: the new mode is pending")
                elif problems:
                    return Finished(False, ". ".join([*pending, failure]))
        return Finished(not pending, ". ".join(pending))

    async def recover(self) -> None:
        """Finish or undo what an earlier agent left. Raises ActionError."""
        async with self._exclusively(
            Requester(lambda text: log.info("%s", text.strip()), asyncio.Event())
        ):
            pass

    async def give_up_on(self, gpu: Gpu) -> bool:
        """Lift the fence of a stranded GPU. False if it had none. Raises ActionError."""
        if self.journal.is_loaded and gpu.uuid not in self.journal.state.unrestored:
            return False
        async with self._exclusively(Requester(lambda _: None, asyncio.Event())):
            state = self.journal.state
            before = dict(state.unrestored)
            if state.unrestored.pop(gpu.uuid, None) is None:
                return False
            try:
                await self.journal.save()
            except ActionError:
                state.unrestored = before
                raise
            await Cleanup(self._context, self.journal, lambda _: None).run()
        return True

    async def until_idle(self) -> None:
        async with self._turn:
            pass

    @contextlib.asynccontextmanager
    async def _exclusively(
        self, requester: Requester, *, only_looking: bool = False
    ) -> AsyncIterator[None]:
        async with self.journal.held(), self._turn:
            try:
                show(self._context, self.journal)
                if not only_looking:
                    if self.has_pending_work:
                        await self._recover(requester)
                    # A journal at rest may be of an earlier boot.
                    self.journal.state.boot_id = self.journal.boot_id
                yield
            finally:
                # Even after a bug in the way out, the GPUs must be read again.
                self._context.monitor.resume()
                await self._context.driver.close()

    async def _recover(self, requester: Requester) -> None:
        state = self.journal.state
        repair, is_same_boot = state.repair, state.boot_id == self.journal.boot_id
        if repair:
            requester.say(f"An earlier repair was interrupted at the step '{repair.stage}'.")
        if repair and repair.stage is Stage.PARTITION and is_same_boot:
            await Partitioner(self._context, self.journal, requester).spare_what_is_in_use(repair)
        ending = Cleanup(self._context, self.journal, requester.say)
        await ending.run()
        for trouble in ending.errors:
            requester.say(trouble)
        if repair and repair.stage is not Stage.PARTITION:
            result = Result.SUCCESS if repair.reset_at and is_same_boot else Result.INTERRUPTED
            if any(gpu.uuid in state.unrestored for gpu in repair.gpus):
                result = Result.FAILED
            indexes = " ".join(str(gpu.index) for gpu in repair.gpus)
            fate = ". ".join(ending.errors) or (
                "finished" if result is Result.SUCCESS else "undone"
            )
            self._ended(result, f"the interrupted reset of GPU {indexes}: {fate}")

    async def _to_the_end(
        self, work: Awaitable[None], requester: Requester
    ) -> tuple[Result, list[str]]:
        result, problems = Result.SUCCESS, []
        try:
            await work
        except (ActionError, InputError) as error:
            result = error.result if isinstance(error, StopError) else Result.FAILED
            problems.append(str(error))
        except Exception as error:  # a bug must not leave a GPU dismantled either
            log.exception("a repair failed")
            result, problems = Result.FAILED, [f"a bug in gpuwarden, please report it: {error!r}"]
        state = self.journal.state
        gpus, was_reset = (state.repair.gpus, state.repair.reset_at) if state.repair else ((), None)
        ending = Cleanup(self._context, self.journal, requester.say)
        await ending.run()
        if was_reset and any(gpu.uuid in state.unrestored for gpu in gpus):
            result = Result.FAILED
        return result, problems + ending.errors


def _blocked(blockers: list[str], requester: Requester) -> Finished:
    for blocker in dict.fromkeys(blockers):
        requester.say(f"Blocked: {blocker}")
    return Finished(False, f"nothing was changed: {blockers[0]}")
