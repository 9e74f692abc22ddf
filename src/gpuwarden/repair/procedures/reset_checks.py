"""Finds what blocks a reset, before anything is changed."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from gpuwarden.base import sockets
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action
from gpuwarden.model.repairs import Result
from gpuwarden.model.setups import Setup, Traits
from gpuwarden.repair import programs
from gpuwarden.repair.clients import FABRIC_MANAGER, PERSISTENCED, is_named
from gpuwarden.repair.context import RepairContext, Requester, StopError
from gpuwarden.repair.pausing import not_paused, plan_pause
from gpuwarden.repair.procedure import Plan
from gpuwarden.repair.procedures.reset_verify import VERIFY_FAILED
from gpuwarden.repair.target_state import TargetState, holders

REBOOT_NEEDED = "a worker is stuck in the driver and cannot be killed: reboot needed"
_IO_TIMEOUT = 5.0
_AMPERE = 8


async def check(plan: Plan, requester: Requester) -> None:
    """Add to `plan` what blocks the reset, and the lines of its dry run."""
    targets, context = plan.targets, plan.targets.context
    setups: dict[Gpu, Setup | None] = {}
    # An operator may try a reset on a GPU that is to be replaced, but not unawares.
    known = {(gpu, each.reason) for gpu in targets.gpus for each in context.monitor.issues(gpu)}

    def check_again() -> None:
        for gpu in targets.gpus:
            for blocker in _incurable_issues(context, gpu, known):
                raise StopError(Result.BLOCKED, blocker)

    plan.check_again = check_again
    if context.has_stuck_worker:
        plan.blockers.append(REBOOT_NEEDED)
    with plan.errors_as_blockers():
        await programs.check_smi(context)
    for gpu in targets.gpus:
        with plan.errors_as_blockers():
            targets.check_watched(gpu)
            plan.blockers += _incurable_issues(context, gpu, known)
            setups[gpu] = setup = await targets.setup_to_restore(gpu)
            plan.summary += _describe(context, gpu, setup)
            if setup and setup.traits.is_guest:
                raise ActionError(f"GPU {gpu.index} is a vGPU, which a VM cannot reset; reboot it")
    await plan_pause(plan, requester)
    with plan.errors_as_blockers():
        processes = await targets.processes()
        with plan.errors_as_blockers():
            _check_nvlink_group(targets, setups, processes)
        plan.blockers += await _check_daemons(targets, setups, processes)
        # A DRA driver's slices go with their claims, so the reset looks again after its wait.
        if has_slices(setups) and not holders(targets.devices()):
            await plan.ask_mig_guards(processes)
        clients, _ = await targets.users(processes)
        clients = not_paused(clients, processes, plan.pauses)
        plan.blockers += await clients_without_hook(context, clients)
        hooks = await programs.list_hooks(context.settings)
        plan.details += [
            f"Stop {e} by its hook, and start it again." for e in clients if e in hooks
        ]
    if context.settings.verify_command:
        plan.details.append(f"Verify it with {context.settings.verify_command}.")
    plan.details.append("No GPU has metrics during the reset itself. The other GPUs keep working.")


def has_slices(setups: Mapping[Gpu, Setup | None]) -> bool:
    """Whether a reset would destroy slices, or might."""
    return any(setup is None or setup.instances for setup in setups.values())


def _incurable_issues(context: RepairContext, gpu: Gpu, known: Container[object]) -> Iterator[str]:
    for issue in context.monitor.issues(gpu):
        lead = f"GPU {gpu.index} has {issue.reason}, which no reset can fix"
        if issue.action is Action.REBOOT:
            yield f"{lead}: reboot needed"
        elif issue.action is Action.REPLACE and (gpu, issue.reason) not in known:
            yield f"{lead}: replacement needed"


async def clients_without_hook(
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
    for issue in context.monitor.issues(gpu):
        if issue.action is Action.REPLACE and issue.reason != VERIFY_FAILED.reason:
            yield f"  It keeps {issue.reason}, until you run 'gpuwarden health clear {gpu.index}'."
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
