"""The way into a reset, up to nvidia-smi. Whatever happens, `ending` is the way out."""

import asyncio
import time
from collections.abc import Sequence

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Repair, Result, Stage
from gpuwarden.repair import apply_setup, commands
from gpuwarden.repair.cleanup import show
from gpuwarden.repair.clients import MPS
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.idle_wait import IdleWait, StopError, stop_if_given_up
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.preflight import REBOOT_NEEDED, find_users, setup_to_restore, unhooked
from gpuwarden.repair.target_state import TargetState

# For work that the scheduler had just placed when the fence went up.
FENCE_SETTLING = 1.0
CLIENT_TIMEOUT = 15.0
SILENT_GPU_TIMEOUT = 5.0
# After XID 119 a call to the driver takes 45 s, and a process cannot die before it returns.
RELEASE_TIMEOUT = 50.0


class Reset:
    def __init__(
        self, context: RepairContext, journal: Journal, survey: TargetState, requester: Requester
    ) -> None:
        self._context = context
        self._journal = journal
        self._survey = survey
        self._requester = requester
        self._repair = Repair(tuple(survey.gpus), Stage.FENCE)

    async def run(self, fences: Sequence[str], wait: float, *, evict: bool) -> None:
        """Raises ActionError."""
        self._journal.state.repair = self._repair
        await self._begin(Stage.FENCE, "1/7 Fence")
        foreign = await self._fence(fences)
        await self._begin(Stage.WAIT, "2/7 Wait for owners and processes")
        waiter = IdleWait(self._context, self._survey, self._requester, evict=evict)
        users = await waiter.until_free(wait)
        # Someone else's fence may have been lifted meanwhile.
        while foreign and foreign != (still := await self._fence(foreign, again=True)):
            foreign, users = still, await waiter.until_free(wait)
        if latecomers := await unhooked(self._context, users):
            raise StopError(Result.BLOCKED, latecomers[0])
        if MPS in users.clients:
            await self._stop(MPS)

        self._requester.say("3/7 Journal the setup")
        stranded = self._journal.state.unrestored
        known = {
            gpu: await setup_to_restore(self._survey, gpu, stranded) for gpu in self._survey.gpus
        }
        stop_if_given_up(self._requester)
        self._repair.setups = {gpu.uuid: setup for gpu, setup in known.items() if setup}
        self._repair.untouched = [gpu.uuid for gpu in known if not self._survey.answers(gpu)]
        await self._begin(Stage.RELEASE, "4/7 Destroy the slices and let go of the driver")
        await self._dismantle()
        for name in sorted(users.clients.keys() - {MPS}):
            await self._stop(name)
        await self._await_the_stopped()
        await self._let_go()

        stop_if_given_up(self._requester)
        self._repair.untouched = []  # even an nvidia-smi that fails may have reset it
        await self._begin(Stage.RESET, "5/7 Reset")
        try:
            await commands.run_smi(self._context, self._survey.gpus, self._journal.lock.descriptor)
        except NoAnswerError as error:
            raise StopError(
                Result.FAILED, f"{error}; if the GPU stays down, reboot the node"
            ) from error
        except ActionError as error:
            # No program is in the way then, as in a VM that may not reset its GPU.
            if "is not supported" in str(error):
                advice = "; this machine cannot reset that GPU, so reboot the node"
            else:
                advice = await self._culprits()
            raise StopError(Result.REFUSED, f"{str(error).rstrip('.')}{advice}") from error
        self._repair.reset_at = self._context.monitor.mark_reset_time()

    async def _begin(self, step: Stage, title: str) -> None:
        stop_if_given_up(self._requester)
        self._repair.stage = step
        await self._journal.save()
        show(self._context, self._journal)
        self._requester.say(title)

    async def _fence(self, names: Sequence[str], *, again: bool = False) -> list[str]:
        """Returns those that someone else has set."""
        foreign = []
        reason = f"reset of GPU {' '.join(str(gpu.index) for gpu in self._survey.gpus)}"
        for name in names:
            if name not in self._journal.state.fences:
                self._journal.state.fences.append(name)
                await self._journal.save()
            fence = self._context.schedulers.fence(name)
            is_ours = await fence.apply(reason)
            if is_ours:
                self._requester.say(f"    {fence.description}")
            else:
                foreign.append(name)
                if not again:
                    self._requester.say(f"    {fence.description}: someone else has, so it stays")
        if names and not (again and foreign == names):
            await asyncio.sleep(FENCE_SETTLING)
        return foreign

    async def _stop(self, name: str) -> None:
        self._repair.stopped_hooks.append(name)
        await self._journal.save()
        self._requester.say(f"    stop {name}")
        # It holds the lock, so that after a crash no start overtakes it.
        async with self._journal.lock_for_hook() as lock:
            await commands.run_hook(self._context.settings, name, "stop", self._survey.gpus, [lock])

    async def _dismantle(self) -> None:
        """As far as it goes: nvidia-smi decides whether that is enough."""
        driver = self._context.driver
        for gpu in (each for each in self._survey.gpus if each.uuid in self._repair.setups):
            try:
                if gpu.uuid in self._repair.untouched:
                    if self._repair.setups[gpu.uuid].persistence:
                        await self._try_persistence_off(gpu)
                    continue
                try:
                    await apply_setup.set_layout(driver, gpu, ())
                except NoAnswerError:
                    raise
                except ActionError as error:
                    self._requester.say(f"    GPU {gpu.index}: {error}")
                if (await apply_setup.read_setup(driver, gpu)).persistence:
                    await driver.do(op.SetPersistence(gpu, False))
            except ActionError as error:
                self._requester.say(f"    GPU {gpu.index} is left as it is: {error}")

    async def _try_persistence_off(self, gpu: Gpu) -> None:
        """On a silent GPU. That alone would block the reset, so it is worth a short wait."""
        try:
            async with asyncio.timeout(SILENT_GPU_TIMEOUT):
                await self._context.driver.do(op.SetPersistence(gpu, False))
        except TimeoutError as error:
            await self._context.driver.close()
            raise NoAnswerError("no answer in time") from error
        self._repair.untouched.remove(gpu.uuid)

    async def _await_the_stopped(self) -> None:
        """A hook may return before its program has ended."""
        deadline = time.monotonic() + CLIENT_TIMEOUT
        while self._repair.stopped_hooks and time.monotonic() < deadline:
            users = await find_users(self._context, self._survey, await self._survey.processes())
            if users.clients.keys().isdisjoint(self._repair.stopped_hooks):
                return
            stop_if_given_up(self._requester)
            await asyncio.sleep(0.2)

    async def _let_go(self) -> None:
        await self._context.driver.close()
        await self._context.monitor.release()
        deadline = time.monotonic() + min(RELEASE_TIMEOUT, self._context.settings.smi_timeout)
        while self._context.monitor.is_stuck:
            if time.monotonic() > deadline:
                raise StopError(Result.FAILED, REBOOT_NEEDED)
            await asyncio.sleep(0.05)

    async def _culprits(self) -> str:
        minors = {gpu.minor for gpu in self._survey.gpus}
        found = [each for each in await self._survey.processes() if each.minors & minors]
        named = ", ".join(f"{each.name} (PID {each.pid})" for each in found[:10])
        if named:
            return f"; it is open in {named}"
        return "; look for persistence mode, a display server or nvidia_drm"
