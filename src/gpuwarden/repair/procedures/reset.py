"""Checks that GPUs can be reset, resets them with nvidia-smi, and gives them their setup back."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.base import sockets
from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model import operations as op
from gpuwarden.model.control import ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action
from gpuwarden.model.repairs import RESET, Result, Stage
from gpuwarden.model.setups import Setup, Traits
from gpuwarden.repair import apply_setup, programs
from gpuwarden.repair.clients import FABRIC_MANAGER, MPS, PERSISTENCED, is_named
from gpuwarden.repair.context import RepairContext, Requester, StopError
from gpuwarden.repair.procedure import ActiveRepair, Plan, Procedure
from gpuwarden.repair.target_state import TargetState

CLIENT_TIMEOUT = 15.0
SILENT_GPU_TIMEOUT = 5.0
# After XID 119 a call to the driver takes 45 s, and a process cannot die before it returns.
RELEASE_TIMEOUT = 50.0
_REBOOT_NEEDED = "a worker is stuck in the driver and cannot be killed: reboot needed"
_IO_TIMEOUT = 5.0
_AMPERE = 8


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
        await _check(plan)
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
        for gpu in await apply_setup.restore(repair, setups):
            if fault := await _remaining_fault(context, gpu, entry.reset_at):
                repair.keep_fenced(gpu, fault)
            else:
                repair.say(f"7/7 Clear the faults of GPU {gpu.index} and lift the fence")
                await context.monitor.clear_health(gpu)
                context.journal.state.unrestored.pop(gpu.uuid, None)

    async def recover(self, repair: ActiveRepair) -> bool:
        await self.restore(repair)
        return repair.entry.reset_at is not None

    def report(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        super().report(gpus, result, message)
        self._on_result(gpus, result, message)


async def _check(plan: Plan) -> None:
    """Add to `plan` what blocks the reset, and the lines of its dry run."""
    targets, context = plan.targets, plan.targets.context
    setups: dict[Gpu, Setup | None] = {}
    if context.has_stuck_worker:
        plan.blockers.append(_REBOOT_NEEDED)
    with plan.errors_as_blockers():
        await programs.check_smi(context)
    for gpu in targets.gpus:
        with plan.errors_as_blockers():
            targets.check_watched(gpu)
            plan.blockers += [
                f"GPU {gpu.index} has {issue.reason}, which no reset can fix: reboot needed"
                for issue in context.monitor.issues(gpu)
                if issue.action is Action.REBOOT
            ]
            setups[gpu] = setup = await targets.setup_to_restore(gpu)
            plan.summary += _describe(context, gpu, setup)
            if setup and setup.traits.is_guest:
                raise ActionError(f"GPU {gpu.index} is a vGPU, which a VM cannot reset; reboot it")
    with plan.errors_as_blockers():
        processes = await targets.processes()
        with plan.errors_as_blockers():
            _check_nvlink_group(targets, setups, processes)
        plan.blockers += await _check_daemons(targets, setups, processes)
        await plan.ask_mig_guards(processes)
        clients, _ = await targets.users(processes)
        plan.blockers += await _clients_without_hook(context, clients)
        hooks = await programs.list_hooks(context.settings)
        plan.details += [
            f"Stop {e} by its hook, and start it again." for e in clients if e in hooks
        ]
    plan.details.append("No GPU has metrics during the reset itself. The other GPUs keep working.")


async def _clients_without_hook(
    context: RepairContext, clients: Mapping[str, Sequence[int]]
) -> list[str]:
    """Return a blocker for each client that no hook can stop."""
    hooks = await programs.list_hooks(context.settings)
    return [
        f"{name} (PID {', '.join(map(str, pids))}) has the driver open; stop it, or put a hook "
        f"named {name} in --hooks-dir"
        for name, pids in clients.items()
        if name not in hooks
    ]


def _describe(context: RepairContext, gpu: Gpu, setup: Setup | None) -> Iterator[str]:
    causes = ", ".join(issue.reason for issue in context.monitor.issues(gpu))
    yield f"Reset {gpu.title}, which has {causes or 'no known fault'}."
    if setup is None:
        yield "  Its setup was never read, and cannot be put back."
    elif setup.mig == setup.mig_pending:
        yield f"  Put back: {setup.layout}."
    else:
        yield f"  It has {setup.layout}, and its pending MIG mode takes effect."


def _check_nvlink_group(
    targets: TargetState, setups: Mapping[Gpu, Setup | None], processes: Sequence[NamedProcess]
) -> None:
    monitor = targets.context.monitor
    known = {gpu: monitor.saved_setup(gpu) for gpu in monitor.gpus()} | dict(setups)
    traits = {gpu: setup.traits if setup else Traits() for gpu, setup in known.items()}
    # Where the host's processes cannot be seen, nvidia-smi has to decide.
    sees_host = any(each.name == "kthreadd" for each in processes) or targets.context.simulation
    lacks = bool(sees_host) and not any(is_named(each, FABRIC_MANAGER) for each in processes)
    group = {
        e for gpu in targets.gpus for e in reset_group(gpu, traits, lacks_fabric_manager=lacks)
    }
    if not group <= set(targets.gpus):
        indexes = " ".join(str(index) for index in sorted(gpu.index for gpu in group))
        raise ActionError(f"NVLink makes the GPUs {indexes} reset together; name them all")


def reset_group(gpu: Gpu, traits: Mapping[Gpu, Traits], *, lacks_fabric_manager: bool) -> set[Gpu]:
    """Return the GPUs that NVLink forces to be reset together with `gpu`.

    From Ampere on a GPU is reset alone, though Ampere behind a switch needs the Fabric Manager.
    """
    own = traits.get(gpu, Traits())
    if own.has_switch and (
        own.generation < _AMPERE or (own.generation == _AMPERE and lacks_fabric_manager)
    ):
        return {other for other, theirs in traits.items() if theirs.has_switch}
    group, added = set[Gpu](), {gpu}
    while added:
        group |= added
        linked = (each for each in map(traits.get, added) if each and each.generation < _AMPERE)
        buses = {bus_id.upper() for each in linked for bus_id in each.peers}
        added = {other for other in traits if other.pci_bus_id.upper() in buses} - group
    return group


async def _check_daemons(
    targets: TargetState, setups: Mapping[Gpu, Setup | None], processes: Sequence[NamedProcess]
) -> list[str]:
    traits = [setup.traits for setup in setups.values() if setup]
    work = partial(
        unreachable_daemons,
        processes,
        {gpu.minor for gpu in targets.gpus},
        targets.context.host_root,
        targets.context.simulation,
        needs_fabric_manager=any(e.has_switch and e.generation == _AMPERE for e in traits),
    )
    try:
        return await in_thread(work, _IO_TIMEOUT)
    except OSError as error:
        raise ActionError(f"cannot look for the daemons' sockets: {error.strerror}") from error


def unreachable_daemons(
    processes: Sequence[NamedProcess],
    minors: Collection[int | None],
    host_root: Path,
    simulation: Path | None,
    *,
    needs_fabric_manager: bool,
) -> list[str]:
    """Return a blocker for each needed daemon whose socket is missing or stale. This can block.

    A daemon counts only if its socket shows in its own root, so a release that has none blocks
    nothing. `minors` are those of the GPUs to reset.
    """
    root, blockers = simulation or Path("/"), []
    for each in processes:
        if is_named(each, PERSISTENCED) and not each.minors.isdisjoint(minors):
            name, folder = PERSISTENCED, PERSISTENCED
        elif is_named(each, FABRIC_MANAGER) and needs_fabric_manager:
            name, folder = FABRIC_MANAGER, "nvidia-fabricmanager"
        else:
            continue
        # Not var/run, which as an absolute link would lead back into our own root.
        its_root = host_root / f"proc/{each.pid}/root" / root.relative_to("/")
        listening = sockets.identity(its_root / f"run/{folder}/socket")
        if listening and listening != sockets.identity(root / f"var/run/{folder}/socket"):
            blockers.append(
                f"the reset needs {name} (PID {each.pid}), whose socket is not at "
                f"/var/run/{folder}/socket here; mount that folder, or replace the pod if the "
                "daemon has restarted"
            )
    return blockers


async def _reset(repair: ActiveRepair) -> None:
    """Run stages 3 to 5 on GPUs that are fenced and idle."""
    entry, targets, context = repair.entry, repair.targets, repair.context
    if blockers := await _clients_without_hook(context, repair.clients):
        raise StopError(Result.BLOCKED, blockers[0])
    if MPS in repair.clients:
        await repair.stop_client(MPS)

    repair.say("3/7 Save the setup in the journal")
    setups = {gpu: await targets.setup_to_restore(gpu) for gpu in entry.gpus}
    repair.requester.stop_if_cancelled()
    entry.setups = {gpu.uuid: setup for gpu, setup in setups.items() if setup}
    entry.untouched = [gpu.uuid for gpu in entry.gpus if not targets.answers(gpu)]
    await repair.enter_stage(Stage.RELEASE, "4/7 Destroy the slices and release the driver")
    for gpu in repair.setups:
        try:
            await _prepare_gpu(repair, gpu)
        except ActionError as error:  # nvidia-smi decides whether what was done is enough
            repair.say(f"    GPU {gpu.index} is left as it is: {error}")
    for name in sorted(repair.clients.keys() - {MPS}):
        await repair.stop_client(name)
    await _wait_for_stopped_clients(repair)
    await _release_driver(context)

    repair.requester.stop_if_cancelled()
    entry.untouched = []  # even an nvidia-smi that fails may have reset it
    await repair.enter_stage(Stage.RESET, "5/7 Reset")
    try:
        await programs.run_smi(context, entry.gpus)
    except NoAnswerError as error:
        raise ActionError(f"{error}; if the GPU stays down, reboot the node") from error
    except ActionError as error:
        remedy = await _remedy_for_refusal(targets, str(error))
        raise StopError(Result.REFUSED, f"{str(error).rstrip('.')}; {remedy}") from error
    entry.reset_at = context.monitor.mark_reset_time()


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
    await context.driver.close()
    await context.monitor.release()
    deadline = context.clock.now() + min(RELEASE_TIMEOUT, context.settings.reset_timeout)
    while context.has_stuck_worker:
        if context.clock.now() > deadline:
            raise ActionError(_REBOOT_NEEDED)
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


async def _remaining_fault(context: RepairContext, gpu: Gpu, reset_at: float) -> str | None:
    try:
        action = (await context.driver.do(op.ReadSetup(gpu))).recovery_action
    except ActionError as error:
        return str(error)
    if action:
        return f"the driver still asks for recovery action {action}"
    faults = context.monitor.faults_since(gpu, reset_at)
    return f"it has had {', '.join(faults)} since the reset" if faults else None
