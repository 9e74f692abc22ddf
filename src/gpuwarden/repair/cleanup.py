"""The way out of any repair, from the journal alone. So it also serves after a crash."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Repair, Stage, Unrestored
from gpuwarden.model.setups import Setup
from gpuwarden.repair import apply_setup, commands
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.journal import Journal

log = logging.getLogger(__name__)

# A GPU may need a moment after its reset.
RETRY_PAUSES = (0.5, 2.0)

_Work = Callable[[Gpu, Setup | None], Awaitable[None]]


def show(context: RepairContext, journal: Journal) -> None:
    repair, stranded = journal.state.repair, journal.state.unrestored
    steps = {gpu.uuid: repair.stage for gpu in repair.gpus} if repair else {}
    context.monitor.show(steps, {*steps, *stranded})


class Cleanup:
    """It raises nothing: what it cannot do is in `errors`."""

    def __init__(
        self, context: RepairContext, journal: Journal, say: Callable[[str], None]
    ) -> None:
        self.errors: list[str] = []
        self._context = context
        self._journal = journal
        self._say = say

    async def run(self) -> None:
        state = self._journal.state
        if repair := state.repair:
            if state.boot_id == self._journal.boot_id:
                await self._restore(repair)
            else:
                self._tell_what_the_reboot_wiped(repair.gpus, repair.setups)
            self._context.monitor.resume()
            await self._context.driver.close()
            await self._start_hooks(repair)
        if state.boot_id != self._journal.boot_id:
            owed = {uuid: each.setup for uuid, each in state.unrestored.items() if each.setup}
            self._tell_what_the_reboot_wiped(tuple(e.gpu for e in state.unrestored.values()), owed)
            state.unrestored, state.boot_id = {}, self._journal.boot_id
        state.repair = None
        await self._journal.save_if_possible()
        show(self._context, self._journal)
        await self._lift_fences()

    async def _restore(self, repair: Repair) -> None:
        was_reset, stranded = repair.reset_at is not None, self._journal.state.unrestored
        if not (was_reset or repair.setups):
            return
        # Once nvidia-smi has run, a pending mode may be in force.
        may_be_reset = repair.stage in (Stage.RESET, Stage.RESTORE)
        repair.stage = Stage.RESTORE if may_be_reset else repair.stage
        await self._journal.save_if_possible()
        show(self._context, self._journal)
        self._say("6/7 Restore and verify" if was_reset else "Put the layout back")
        if was_reset:
            setups = {uuid: _after_reset(each) for uuid, each in repair.setups.items()}
        else:
            setups = await self._owed_without_a_reset(repair, may_be_reset=may_be_reset)
        gpus = [gpu for gpu in repair.gpus if was_reset or gpu.uuid in setups]
        # Before monitoring resumes, since our own hold on the driver could block a change of mode.
        problems = {
            gpu: await self._persist(self._set_mode, gpu, setups.get(gpu.uuid)) for gpu in gpus
        }
        self._context.monitor.resume()
        for gpu in gpus:
            problems[gpu] = problems[gpu] or await self._persist(
                self._rebuild, gpu, setups.get(gpu.uuid)
            )
        await self._context.monitor.read_now(gpus)
        for gpu in gpus:
            problem = problems[gpu] or (await self._lasting_fault(gpu, repair.reset_at))
            if problem:
                earlier = stranded[gpu.uuid].setup if gpu.uuid in stranded else None
                owed = (earlier or repair.setups.get(gpu.uuid)) if problems[gpu] else None
                stranded[gpu.uuid] = Unrestored(gpu, owed)
                self.errors.append(stranded_text(gpu, problem, owed))
            elif was_reset:
                self._say(f"7/7 Clear the verdict of GPU {gpu.index} and lift the fence")
                await self._context.monitor.clear_health(gpu)
                stranded.pop(gpu.uuid, None)

    async def _owed_without_a_reset(
        self, repair: Repair, *, may_be_reset: bool
    ) -> dict[str, Setup]:
        """An nvidia-smi that failed may have reset a GPU all the same, so the GPU is asked."""
        setups = dict(repair.setups)
        for gpu in (each for each in repair.gpus if each.uuid in repair.setups):
            setup, is_untouched = setups[gpu.uuid], gpu.uuid in repair.untouched
            may_have_switched = may_be_reset and setup.mig_pending != setup.mig
            if not (is_untouched or may_have_switched):
                continue
            try:
                present = await apply_setup.read_setup(self._context.driver, gpu)
            except ActionError:
                if is_untouched:
                    del setups[gpu.uuid]
                    self._say(f"    GPU {gpu.index} still does not answer; it had {setup.layout}")
            else:
                if may_have_switched and present.mig == setup.mig_pending:
                    setups[gpu.uuid] = _after_reset(setup)
        return setups

    async def _persist(self, work: _Work, gpu: Gpu, setup: Setup | None) -> str:
        """Returns the last try's problem."""
        problem = ""
        for pause in (0.0, *RETRY_PAUSES):
            await asyncio.sleep(pause)
            try:
                await work(gpu, setup)
            except ActionError as error:
                problem = str(error)
                await self._context.driver.close()  # NVML finds GPUs only when it starts
                if isinstance(error, NoAnswerError):
                    break
            else:
                return ""
        return problem

    async def _set_mode(self, gpu: Gpu, setup: Setup | None) -> None:
        await apply_setup.set_mode(self._context, gpu, setup.mig if setup else None)
        if setup and setup.mig is not None and setup.mig_pending == setup.mig:
            driver = self._context.driver
            if (await apply_setup.read_setup(driver, gpu)).mig_pending != setup.mig:
                await driver.do(op.SetMigMode(gpu, setup.mig))

    async def _rebuild(self, gpu: Gpu, setup: Setup | None) -> None:
        if setup is None:
            return
        driver = self._context.driver
        try:
            await apply_setup.set_settings(driver, gpu, setup)
        finally:
            await apply_setup.set_layout(driver, gpu, setup.instances)
        await apply_setup.set_part_modes(driver, gpu, setup.instances)
        present = await apply_setup.read_setup(driver, gpu)
        if not apply_setup.has_layout(present, setup.mig, setup.instances):
            raise ActionError(f"it has {present.layout} instead")

    async def _lasting_fault(self, gpu: Gpu, reset_at: float | None) -> str:
        if reset_at is None:
            return ""
        try:
            asked_for = (await self._context.driver.do(op.ReadSetup(gpu))).recovery_action
        except ActionError as error:
            return str(error)
        if asked_for:
            return f"the driver still asks for recovery action {asked_for}"
        faults = self._context.monitor.faults_since(gpu, reset_at)
        return f"it has had {', '.join(faults)} since the reset" if faults else ""

    async def _start_hooks(self, repair: Repair) -> None:
        for name in reversed(repair.stopped_hooks):
            self._say(f"    start {name}")
            try:
                await commands.run_hook(self._context.settings, name, "start", repair.gpus)
            except ActionError as error:
                self.errors.append(str(error))

    async def _lift_fences(self) -> None:
        state = self._journal.state
        for name in [] if state.unrestored else list(state.fences):
            try:
                await self._context.schedulers.fence(name).lift()
            except ActionError as error:
                self.errors.append(f"the node's fence is still up, and is tried again: {error}")
            else:
                state.fences.remove(name)
                await self._journal.save_if_possible()

    def _tell_what_the_reboot_wiped(self, gpus: tuple[Gpu, ...], setups: dict[str, Setup]) -> None:
        for gpu in gpus:
            if (setup := setups.get(gpu.uuid)) and setup.instances:
                log.warning(
                    "the node was rebooted during a repair of %s, which is left as it is; its "
                    "slices come back with: gpuwarden mig apply %s %s",
                    *(gpu.title, gpu.uuid, setup.layout),
                )


def _after_reset(setup: Setup) -> Setup:
    """A change of mode that waited for a reset takes effect."""
    if setup.mig_pending in (None, setup.mig):
        return setup
    return replace(setup, mig=setup.mig_pending, instances=(), compute_mode=None)


def stranded_text(gpu: Gpu, problem: str, owed: Setup | None) -> str:
    layout = f" It had {owed.layout}, which the next reset puts back." if owed else ""
    return (
        f"GPU {gpu.index} is not back as it was ({problem}) and stays fenced.{layout} Reset it "
        f"again or power-cycle the node; 'gpuwarden health clear {gpu.index}' lifts the fence"
    )
