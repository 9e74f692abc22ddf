"""The way into a reset, up to nvidia-smi. Whatever happens, `ending` is the way out."""

import asyncio
import time
from collections.abc import Sequence

from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.errors import ActionError, NoAnswerError
from gpuwarden.model.repairs import Repair, Result, Step
from gpuwarden.repair import commands, converging
from gpuwarden.repair.clients import MPS
from gpuwarden.repair.ending import show
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.ports import Audience, World
from gpuwarden.repair.preflight import REBOOT_NEEDED, find_users, setup_to_restore, unhooked
from gpuwarden.repair.survey import Survey
from gpuwarden.repair.waiting import StopError, Waiter, stop_if_given_up

# For work that the scheduler had just placed when the fence went up.
FENCE_SETTLING = 1.0
CLIENT_PATIENCE = 15.0
SILENT_GPU_PATIENCE = 5.0
# After XID 119 a call to the driver takes 45 s, and a process cannot die before it returns.
RELEASE_PATIENCE = 50.0


class Reset:
    def __init__(self, world: World, journal: Journal, survey: Survey, audience: Audience) -> None:
        self._world = world
        self._journal = journal
        self._survey = survey
        self._audience = audience
        self._repair = Repair(tuple(survey.gpus), Step.FENCE)

    async def run(self, fences: Sequence[str], wait: float, *, evict: bool) -> None:
        """Raises ActionError."""
        self._journal.state.repair = self._repair
        await self._begin(Step.FENCE, "1/7 Fence")
        borrowed = await self._fence(fences)
        await self._begin(Step.WAIT, "2/7 Wait for owners and processes")
        waiter = Waiter(self._world, self._survey, self._audience, evict=evict)
        users = await waiter.until_free(wait)
        # Someone else's fence may have been lifted meanwhile.
        while borrowed and borrowed != (still := await self._fence(borrowed, again=True)):
            borrowed, users = still, await waiter.until_free(wait)
        if latecomers := await unhooked(self._world, users):
            raise StopError(Result.BLOCKED, latecomers[0])
        if MPS in users.clients:
            await self._stop(MPS)

        self._audience.say("3/7 Journal the setup")
        stranded = self._journal.state.stranded
        known = {
            gpu: await setup_to_restore(self._survey, gpu, stranded) for gpu in self._survey.gpus
        }
        stop_if_given_up(self._audience)
        self._repair.setups = {gpu.uuid: setup for gpu, setup in known.items() if setup}
        self._repair.untouched = [gpu.uuid for gpu in known if not self._survey.answers(gpu)]
        await self._begin(Step.RELEASE, "4/7 Destroy the slices and let go of the driver")
        await self._dismantle()
        for name in sorted(users.clients.keys() - {MPS}):
            await self._stop(name)
        await self._await_the_stopped()
        await self._let_go()

        stop_if_given_up(self._audience)
        self._repair.untouched = []  # even an nvidia-smi that fails may have reset it
        await self._begin(Step.RESET, "5/7 Reset")
        try:
            await commands.run_smi(self._world, self._survey.gpus, self._journal.lock.descriptor)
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
        self._repair.reset_at = self._world.monitor.draw_a_line()

    async def _begin(self, step: Step, title: str) -> None:
        stop_if_given_up(self._audience)
        self._repair.step = step
        await self._journal.save()
        show(self._world, self._journal)
        self._audience.say(title)

    async def _fence(self, names: Sequence[str], *, again: bool = False) -> list[str]:
        """Returns those that someone else has set."""
        borrowed = []
        reason = f"reset of GPU {' '.join(str(gpu.index) for gpu in self._survey.gpus)}"
        for name in names:
            if name not in self._journal.state.fences:
                self._journal.state.fences.append(name)
                await self._journal.save()
            fence = self._world.schedulers.fence(name)
            is_ours = await fence.put_up(reason)
            if is_ours:
                self._audience.say(f"    {fence.deed}")
            else:
                borrowed.append(name)
                if not again:
                    self._audience.say(f"    {fence.deed}: someone else has, so it stays")
        if names and not (again and borrowed == names):
            await asyncio.sleep(FENCE_SETTLING)
        return borrowed

    async def _stop(self, name: str) -> None:
        self._repair.stopped_hooks.append(name)
        await self._journal.save()
        self._audience.say(f"    stop {name}")
        # It holds the lock, so that after a crash no start overtakes it.
        async with self._journal.lock_for_hook() as lock:
            await commands.run_hook(self._world.settings, name, "stop", self._survey.gpus, [lock])

    async def _dismantle(self) -> None:
        """As far as it goes: nvidia-smi decides whether that is enough."""
        driver = self._world.driver
        for gpu in (each for each in self._survey.gpus if each.uuid in self._repair.setups):
            try:
                if gpu.uuid in self._repair.untouched:
                    if self._repair.setups[gpu.uuid].persistence:
                        await self._try_persistence_off(gpu)
                    continue
                try:
                    await converging.set_layout(driver, gpu, ())
                except NoAnswerError:
                    raise
                except ActionError as error:
                    self._audience.say(f"    GPU {gpu.index}: {error}")
                if (await converging.read_setup(driver, gpu)).persistence:
                    await driver.do(op.SetPersistence(gpu, False))
            except ActionError as error:
                self._audience.say(f"    GPU {gpu.index} is left as it is: {error}")

    async def _try_persistence_off(self, gpu: Gpu) -> None:
        """On a silent GPU. That alone would block the reset, so it is worth a short wait."""
        try:
            async with asyncio.timeout(SILENT_GPU_PATIENCE):
                await self._world.driver.do(op.SetPersistence(gpu, False))
        except TimeoutError as error:
            await self._world.driver.close()
            raise NoAnswerError("no answer in time") from error
        self._repair.untouched.remove(gpu.uuid)

    async def _await_the_stopped(self) -> None:
        """A hook may return before its program has ended."""
        deadline = time.monotonic() + CLIENT_PATIENCE
        while self._repair.stopped_hooks and time.monotonic() < deadline:
            users = await find_users(self._world, self._survey, await self._survey.processes())
            if users.clients.keys().isdisjoint(self._repair.stopped_hooks):
                return
            stop_if_given_up(self._audience)
            await asyncio.sleep(0.2)

    async def _let_go(self) -> None:
        await self._world.driver.close()
        await self._world.monitor.release()
        deadline = time.monotonic() + min(RELEASE_PATIENCE, self._world.settings.smi_patience)
        while self._world.monitor.is_stuck:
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
