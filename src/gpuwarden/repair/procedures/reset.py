"""Checks that GPUs can be reset, resets them with nvidia-smi, and gives them their setup back."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.model import operations as op
from gpuwarden.model.control import ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import RESET, Result, Stage
from gpuwarden.model.setups import Setup
from gpuwarden.repair import apply_setup, pausing, programs
from gpuwarden.repair.clients import MPS, sort_users
from gpuwarden.repair.context import RepairContext, Requester, StopError
from gpuwarden.repair.idle_wait import POLL_PERIOD
from gpuwarden.repair.managed_clients import Pause
from gpuwarden.repair.procedure import ActiveRepair, Plan, Procedure
from gpuwarden.repair.procedures import reset_checks
from gpuwarden.repair.procedures.reset_verify import verify
from gpuwarden.repair.target_state import TargetState, holders

CLIENT_TIMEOUT = 15.0
SILENT_GPU_TIMEOUT = 5.0
# After XID 119 a call to the driver takes 45 s, and a process cannot die before it returns.
RELEASE_TIMEOUT = 50.0
_LATE_WORK = "that began despite the fence, so stop whatever starts it"


class ResetProcedure(Procedure[ResetRequest]):
    """The reset. `on_result` is told how each one ended, for the metrics, events and history."""

    name = RESET
    noun = "reset"
    request_type = ResetRequest
    stage_count = 7

    def __init__(self, on_result: Callable[[Sequence[Gpu], Result, str], None]) -> None:
        self._on_result = on_result

    async def plan(
        self, request: ResetRequest, targets: TargetState, requester: Requester
    ) -> list[Plan]:
        plan = Plan(targets, _reset)
        await reset_checks.check(plan, requester)
        return [plan]

    async def restore(self, repair: ActiveRepair) -> None:
        entry, context = repair.entry, repair.context
        if entry.reset_at is None and not entry.setups:
            return
        has_smi_run = entry.stage in (Stage.RESET, Stage.RESTORE)
        if has_smi_run:
            entry.stage = Stage.RESTORE
        await context.journal.save_if_possible()
        context.show_journal()
        if entry.reset_at is None:
            repair.say("Put the layout back")
            await apply_setup.restore(repair, await _setups_to_undo(repair, has_smi_run))
            return
        repair.say("6/7 Restore and verify")
        setups = {gpu: _after_reset(entry.setups.get(gpu.uuid)) for gpu in entry.gpus}
        restored = await apply_setup.restore(repair, setups)
        for gpu in restored:
            entry.setups.pop(gpu.uuid, None)
        # Verifying can take long, and a crash meanwhile must not put the setups back again.
        await context.journal.save_if_possible()
        await verify(repair, restored, entry.reset_at)

    async def recover(self, repair: ActiveRepair) -> bool:
        entry, context = repair.entry, repair.context
        if entry.reset_at is not None:
            # The wall clock may have been set since, and a later XID must not look like an old one.
            booted_at = context.clock.booted_at()
            entry.reset_at += booted_at - (entry.booted_at or booted_at)
            entry.booted_at = booted_at
            context.monitor.mark_reset_time()
        await self.restore(repair)
        return entry.reset_at is not None

    def report(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        super().report(gpus, result, message)
        self._on_result(gpus, result, message)


async def _reset(repair: ActiveRepair) -> None:
    """Run stages 3 to 5 on GPUs that are fenced and idle."""
    entry, targets, context = repair.entry, repair.targets, repair.context
    # The wait may have been long, and the pods may be others by now.
    if pauses := await pausing.survey(context.managed_clients):
        repair.clients = pausing.not_paused(repair.clients, await targets.processes(), pauses)
    if blockers := await reset_checks.clients_without_hook(context, repair.clients):
        raise StopError(Result.BLOCKED, blockers[0])
    if MPS in repair.clients:
        await repair.decide_again(is_final=True)
        await repair.stop_client(MPS)

    repair.say("3/7 Save the setup in the journal")
    setups = {gpu: await targets.setup_to_restore(gpu) for gpu in entry.gpus}
    try:
        for guard in context.mig_guards if reset_checks.has_slices(setups) else ():
            await guard(await targets.processes())
    except ActionError as error:
        raise StopError(Result.BLOCKED, str(error)) from error
    await _check_still_idle(repair)
    if pauses:
        await _pause_clients(repair, pauses)
    await repair.decide_again(is_final=True)
    take_attempt_back = repair.requester.on_attempt()
    entry.had_fabric = [gpu.uuid for gpu in entry.gpus if _had_fabric(context, gpu)]
    entry.setups = {gpu.uuid: setup for gpu, setup in setups.items() if setup}
    entry.untouched = [gpu.uuid for gpu in entry.gpus if not targets.answers(gpu)]
    try:
        await repair.enter_stage(Stage.RELEASE, "4/7 Destroy the slices and release the driver")
        await _check_no_owner(repair)  # the disk may have taken a while
        await repair.decide_again()
    except ActionError:
        entry.setups = {}
        take_attempt_back()
        raise
    for gpu in repair.setups:
        try:
            await _prepare_gpu(repair, gpu)
        except ActionError as error:  # nvidia-smi decides whether what was done is enough
            repair.say(f"    GPU {gpu.index} is left as it is: {error}")
    for name in sorted(repair.clients.keys() - set(entry.stopped_hooks)):
        await repair.stop_client(name)
    await _wait_for_stopped_clients(repair)
    await _release_driver(context)

    await repair.decide_again()
    # Even an nvidia-smi that fails may have reset it.
    untouched, entry.untouched = entry.untouched, []
    try:
        entry.stage = Stage.RESET
        await context.journal.save()
        await repair.decide_again(is_final=True)
        await _check_still_unused(repair)
        await repair.decide_again()
    except ActionError:
        entry.stage, entry.untouched = Stage.RELEASE, untouched
        raise
    context.show_journal()
    repair.say("5/7 Reset")
    try:
        await programs.run_smi(context, entry.gpus)
    except NoAnswerError as error:
        raise ActionError(f"{error}; if the GPU stays down, reboot the node") from error
    except ActionError as error:
        remedy = await _remedy_for_refusal(targets, str(error))
        raise StopError(Result.REFUSED, f"{str(error).rstrip('.')}; {remedy}") from error
    entry.reset_at = context.monitor.mark_reset_time()
    entry.booted_at = context.clock.booted_at()


async def _pause_clients(repair: ActiveRepair, pauses: Sequence[Pause]) -> None:
    """Pause the managed clients, and note which clients are left for the hooks."""
    targets, context, clock = repair.targets, repair.context, repair.context.clock
    await repair.decide_again(is_final=True)
    # A reset that fails here has restarted them, and so must not be tried for ever.
    take_attempt_back = repair.requester.on_attempt()
    await pausing.pause(repair, pauses)
    # The processes of a pod that was deleted by force outlast it.
    deadline = clock.now() + CLIENT_TIMEOUT
    while True:
        repair.clients, _ = await targets.users(await targets.processes())
        if not (blockers := await reset_checks.clients_without_hook(context, repair.clients)):
            break
        if clock.now() > deadline:
            raise StopError(Result.BLOCKED, blockers[0])
        await repair.decide_again()
        await clock.sleep(POLL_PERIOD)
    await _check_still_idle(repair)
    take_attempt_back()


async def _check_still_idle(repair: ActiveRepair) -> None:
    """Stop if work has come through the fence since the wait ended."""
    targets = repair.targets
    _, work = await targets.users(await targets.processes())
    await _check_no_owner(repair)
    if work:
        raise StopError(Result.BLOCKED, f"{work[0]}; {_LATE_WORK}")


async def _check_no_owner(repair: ActiveRepair) -> None:
    """Stop if the GPUs have an owner, or if a scheduler can no longer tell."""
    await _check_no_holder(repair)
    if doubts := await repair.context.monitor.doubts(repair.targets.devices()):
        raise StopError(Result.BLOCKED, f"{doubts[0]}; try again once it is known to be free")


async def _check_no_holder(repair: ActiveRepair) -> None:
    await repair.context.monitor.refresh_owners()
    if found := holders(repair.targets.devices()):
        raise StopError(Result.BLOCKED, f"{found[0]}; {_LATE_WORK}")


async def _check_still_unused(repair: ActiveRepair) -> None:
    """Stop for new work, without the driver. With the slices gone, doubts mean nothing."""
    processes, devices = await repair.targets.processes(), repair.targets.devices()
    await _check_no_holder(repair)
    for each in sort_users(processes, devices, (), ()).work:
        raise StopError(
            Result.BLOCKED, f"PID {each.pid} ({each.name}) is using the GPU; {_LATE_WORK}"
        )


def _had_fabric(context: RepairContext, gpu: Gpu) -> bool:
    """Whether the GPU must join a fabric afterwards. On some machines no GPU ever does."""
    monitor = context.monitor
    own = monitor.has_joined_fabric(gpu)
    of_all = set(map(monitor.has_joined_fabric, monitor.gpus()))
    if not all(each.up for each in monitor.devices(gpu)):  # it is taken to be like its neighbours
        return True in of_all or False not in of_all
    # Being outside may be the very fault, or what an earlier reset has left.
    return own is not None and (True in of_all or gpu.uuid in context.journal.state.unrestored)


async def _prepare_gpu(repair: ActiveRepair, gpu: Gpu) -> None:
    """Destroy a GPU's slices and turn its persistence mode off, since either blocks a reset."""
    driver = repair.context.driver
    if gpu.uuid in repair.entry.untouched:
        if repair.entry.setups[gpu.uuid].persistence:
            await _try_persistence_off(repair, gpu)
        return
    try:
        await apply_setup.set_layout(driver, gpu, ())
    except NoAnswerError:
        raise
    except ActionError as error:
        repair.say(f"    GPU {gpu.index}: {error}")
    if (await apply_setup.read_setup(driver, gpu)).persistence:
        await driver.do(op.SetPersistence(gpu, False))


async def _try_persistence_off(repair: ActiveRepair, gpu: Gpu) -> None:
    """Turn persistence mode off on a GPU that does not answer. Gives up after 5 s."""
    context = repair.context
    try:
        async with context.clock.timeout(SILENT_GPU_TIMEOUT):
            await context.driver.do(op.SetPersistence(gpu, False))
    except TimeoutError as error:
        await context.driver.close()
        raise NoAnswerError("no answer in time") from error
    repair.entry.untouched.remove(gpu.uuid)


async def _wait_for_stopped_clients(repair: ActiveRepair) -> None:
    """Wait for the stopped clients to end, since a hook may return before its program has."""
    targets, clock, stopped = repair.targets, repair.context.clock, repair.entry.stopped_hooks
    deadline = clock.now() + CLIENT_TIMEOUT
    while stopped and clock.now() < deadline:
        clients, _ = await targets.users(await targets.processes())
        if clients.keys().isdisjoint(stopped):
            return
        repair.requester.stop_if_cancelled()
        await clock.sleep(0.2)


async def _release_driver(context: RepairContext) -> None:
    """End all of the agent's workers, and wait until none has the driver open."""
    await context.driver.close()
    await context.monitor.release()
    deadline = context.clock.now() + min(RELEASE_TIMEOUT, context.settings.reset_timeout)
    while context.has_stuck_worker:
        if context.clock.now() > deadline:
            raise ActionError(reset_checks.REBOOT_NEEDED)
        await context.clock.sleep(0.05)


async def _remedy_for_refusal(targets: TargetState, refusal: str) -> str:
    # No program is in the way then, as in a VM that may not reset its GPU.
    if "is not supported" in refusal:
        return "this machine cannot reset that GPU, so reboot the node"
    minors = {gpu.minor for gpu in targets.gpus}
    if found := [each for each in await targets.processes() if each.minors & minors]:
        return "it is open in " + ", ".join(f"{e.name} (PID {e.pid})" for e in found[:10])
    return "look for persistence mode, a display server or nvidia_drm"


async def _setups_to_undo(repair: ActiveRepair, has_smi_run: bool) -> dict[Gpu, Setup | None]:
    """Return the setups to put back after a reset that nvidia-smi has not confirmed.

    An nvidia-smi that failed may have reset a GPU all the same, and so applied a pending MIG mode.
    """
    setups: dict[Gpu, Setup | None] = dict(repair.setups)
    if not has_smi_run:  # so the agent has changed neither
        setups = {
            g: replace(e, power_limit=None, compute_mode=None) for g, e in repair.setups.items()
        }
    for gpu, setup in repair.setups.items():
        is_untouched = gpu.uuid in repair.entry.untouched
        may_have_switched = has_smi_run and setup.mig_pending != setup.mig
        if not (is_untouched or may_have_switched):
            continue
        try:
            present = await apply_setup.read_setup(repair.context.driver, gpu)
        except ActionError:
            if is_untouched:
                del setups[gpu]
                repair.say(f"    GPU {gpu.index} still does not answer; it had {setup.layout}")
        else:
            if may_have_switched and present.mig == setup.mig_pending:
                setups[gpu] = _after_reset(setup)
    return setups


def _after_reset(setup: Setup | None) -> Setup | None:
    """Return `setup` with its pending MIG mode in effect, as a reset leaves it."""
    if setup is None or setup.mig_pending in (None, setup.mig):
        return setup
    return replace(setup, mig=setup.mig_pending, instances=(), compute_mode=None)
