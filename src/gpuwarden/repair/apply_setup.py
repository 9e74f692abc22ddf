"""Takes a GPU from whatever state it is in to a given setup. Its functions raise ActionError."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError, NoAnswerError, WorkerDiedError
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.repair.context import Driver, RepairContext
from gpuwarden.repair.procedure import ActiveRepair
from gpuwarden.repair.target_state import holders

# Before each try, since a GPU may need a moment after its reset.
RETRY_PAUSES = (0.0, 0.5, 2.0)
_Work = Callable[[ActiveRepair, Gpu, Setup], Awaitable[None]]


class ModePendingError(ActionError):
    """The new MIG mode takes effect only with a reset or a reboot."""

    def __init__(self, on: bool, *, needs_reboot: bool) -> None:
        means = "a reboot, since this machine cannot reset the GPU" if needs_reboot else "a reset"
        super().__init__(f"turning MIG {'on' if on else 'off'} needs {means}")
        self.needs_reboot = needs_reboot


class InUseError(ActionError):
    """Putting a setup back would take a device from work that has got it since."""


async def restore(repair: ActiveRepair, setups: Mapping[Gpu, Setup | None]) -> list[Gpu]:
    """Give each GPU its setup, and return the GPUs for which that worked. It raises nothing.

    The others stay fenced. For a setup of None there is nothing to put back, nor is there for a
    GPU whose present layout is in use.
    """
    context = repair.context
    known = {gpu: setup for gpu, setup in setups.items() if setup}
    problems: dict[Gpu, str | None] = {}
    # The modes come before monitoring resumes, since its open driver could block their change.
    for work in (_restore_mode, _restore_rest):
        for gpu, setup in list(known.items()):
            try:
                problems[gpu] = problems.get(gpu) or await _retry(work, repair, gpu, setup)
            except InUseError as error:
                del known[gpu]
                repair.say(f"GPU {gpu.index} keeps {error}. Before, it had {setup.layout}.")
        context.monitor.resume()
    await context.monitor.read_now(setups)
    for gpu, problem in problems.items():
        if problem is not None:
            earlier = context.journal.state.unrestored.get(gpu.uuid)
            pending = (earlier and earlier.setup) or repair.entry.setups.get(gpu.uuid)
            repair.keep_fenced(gpu, problem, pending)
    return [gpu for gpu in setups if problems.get(gpu) is None]


async def _retry(work: _Work, repair: ActiveRepair, gpu: Gpu, setup: Setup) -> str | None:
    """Try `work` a few times. Return the last problem, or None once it has succeeded."""
    context, problem = repair.context, None
    for pause in RETRY_PAUSES:
        await context.clock.sleep(pause)
        try:
            await work(repair, gpu, setup)
        except InUseError:
            raise
        except ActionError as error:
            problem = str(error)
            await context.driver.close()  # NVML finds GPUs only when it starts
            if isinstance(error, NoAnswerError) and not isinstance(error, WorkerDiedError):
                break
        else:
            return None
    return problem


async def _restore_mode(repair: ActiveRepair, gpu: Gpu, setup: Setup) -> None:
    context = repair.context
    if setup.mig is None:
        return
    if (present := await read_setup(context.driver, gpu)).mig != setup.mig and repair.is_recovered:
        await _check_unused(context, gpu, present, None)
    await set_mode(context, gpu, setup.mig)
    if setup.mig_pending == setup.mig != (await read_setup(context.driver, gpu)).mig_pending:
        await context.driver.do(op.SetMigMode(gpu, setup.mig))


async def _restore_rest(repair: ActiveRepair, gpu: Gpu, setup: Setup) -> None:
    context, driver = repair.context, repair.context.driver
    if repair.is_recovered:
        setup = await _still_to_restore(context, gpu, setup)
    try:
        await _set_settings(driver, gpu, setup)
    finally:
        await set_layout(driver, gpu, setup.instances)
    await _set_compute_modes(driver, gpu, setup.instances)
    present = await read_setup(driver, gpu)
    if not has_layout(present, setup.mig, setup.instances):
        raise ActionError(f"it has {present.layout} instead")


async def _still_to_restore(context: RepairContext, gpu: Gpu, setup: Setup) -> Setup:
    """Compare an earlier process's setup with the GPU, which may have changed since."""
    present = await read_setup(context.driver, gpu)
    # One without a compute instance was left half made, and can have no work.
    extra = (e for e in present.instances if e.parts and not any(map(e.satisfies, setup.instances)))
    if starts := {each.start for each in extra}:
        await _check_unused(context, gpu, present, starts)
    # The settings are put back before the slices, so any that differs now is someone's choice.
    if setup.instances and has_layout(present, setup.mig, setup.instances):
        return replace(setup, power_limit=None)
    return setup


async def _check_unused(
    context: RepairContext, gpu: Gpu, present: Setup, starts: Collection[int] | None
) -> None:
    """Raise unless the slices at `starts`, or else all of the GPU, are known to be free."""
    monitor = context.monitor
    monitor.resume()
    await monitor.read_now([gpu])
    await monitor.refresh_owners()
    devices = monitor.devices(gpu)
    if not devices or not all(each.up for each in devices):
        raise ActionError("the agent cannot tell whether its present slices are in use")
    if starts is not None:
        slices = ((each, each.slice.placement) for each in devices if each.slice)
        devices = [each for each, place in slices if place is None or place.start in starts]
    processes = (await context.driver.do(op.ReadProcesses(gpu))).processes
    busy = [e for e in processes if starts is None or e.start in (*starts, None)]
    if users := holders(devices) + [f"PID {each.pid} is using it" for each in busy]:
        raise InUseError(f"{present.layout}, since {users[0]}")
    if doubts := await monitor.doubts(devices):
        raise ActionError(doubts[0])


async def read_setup(driver: Driver, gpu: Gpu) -> Setup:
    return (await driver.do(op.ReadSetup(gpu))).setup


async def set_mode(context: RepairContext, gpu: Gpu, on: bool) -> None:
    """Turn MIG on or off, which destroys all slices. It may leave the monitor released."""
    driver = context.driver
    if (await read_setup(driver, gpu)).mig == on:
        return
    await set_layout(driver, gpu, ())
    answer = await driver.do(op.SetMigMode(gpu, on))
    if not (answer.is_active or answer.needs_reboot):
        # The driver resets the GPU for this, which it cannot while the agent's worker has it open.
        await context.monitor.release()
        answer = await driver.do(op.SetMigMode(gpu, on))
    if not answer.is_active:
        raise ModePendingError(on, needs_reboot=answer.needs_reboot)


async def set_layout(driver: Driver, gpu: Gpu, wanted: Sequence[Instance]) -> None:
    """Destroy and create slices until the GPU has `wanted`. Matching slices are left alone."""
    present = (await read_setup(driver, gpu)).instances
    for old in present:
        if not any(old.satisfies(new) for new in wanted):
            await _change(driver, op.DestroyInstance(gpu, old.start), f"destroy {old}")
    for new in wanted:
        if not any(old.satisfies(new) for old in present):
            creation = op.CreateInstance(gpu, new.profile_id, new.start, new.size)
            await _change(driver, creation, f"create {new}")
            # Where the driver chooses the places, a small one could be in a large one's way.
            for part in sorted(new.parts, key=lambda each: -each.size):
                await _change(driver, op.CreatePart(gpu, new.start, part), f"fill {new}")


async def _set_compute_modes(driver: Driver, gpu: Gpu, wanted: Sequence[Instance]) -> None:
    """Give each compute instance of the wanted slices its compute mode, where that is known."""
    if all(part.compute_mode is None for each in wanted for part in each.parts):
        return
    for old in (await read_setup(driver, gpu)).instances:
        pairs = (pair for new in wanted if old.satisfies(new) for pair in old.paired_parts(new))
        for part, spec in pairs:
            if spec.compute_mode is not None and part.compute_mode not in (None, spec.compute_mode):
                position = old.parts.index(part)
                change = op.SetPartComputeMode(gpu, old.start, position, spec.compute_mode)
                await _change(driver, change, f"set the compute mode of {old}")


async def _set_settings(driver: Driver, gpu: Gpu, wanted: Setup) -> None:
    """Set the persistence mode, compute mode and power limit. Each is tried, even if one fails."""
    present, failures = await read_setup(driver, gpu), []
    changes: dict[str, op.Operation] = {}
    if wanted.persistence not in (None, present.persistence):
        changes["persistence mode"] = op.SetPersistence(gpu, bool(wanted.persistence))
    if wanted.compute_mode is not None and present.compute_mode not in (None, wanted.compute_mode):
        changes["compute mode"] = op.SetComputeMode(gpu, wanted.compute_mode)
    if wanted.power_limit is not None and wanted.power_limit != present.power_limit:
        changes["power limit"] = op.SetPowerLimit(gpu, wanted.power_limit)
    for name, change in changes.items():
        try:
            await _change(driver, change, f"set its {name}")
        except ActionError as error:
            failures.append(str(error))
    if failures:
        raise ActionError("; ".join(failures))


def has_layout(present: Setup, mig: bool | None, wanted: Sequence[Instance]) -> bool:
    pairs = zip(present.instances, wanted, strict=False)
    is_alike = len(present.instances) == len(wanted) and all(a.satisfies(b) for a, b in pairs)
    return is_alike and bool(present.mig) == bool(mig)


async def _change(driver: Driver, operation: op.Operation, what: str) -> None:
    try:
        await driver.do(operation)
    except ActionError as error:
        raise type(error)(f"cannot {what}: {error}") from error
