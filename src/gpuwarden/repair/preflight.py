"""Finds what would keep a reset from succeeding, before anything is changed."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action
from gpuwarden.model.repairs import Unrestored
from gpuwarden.model.setups import Setup, Traits
from gpuwarden.repair import commands
from gpuwarden.repair.clients import FABRIC_MANAGER, Users, is_named, sort_users
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.daemons import unreachable_daemons
from gpuwarden.repair.groups import needs_fabric_manager, reset_group
from gpuwarden.repair.target_state import TargetState, holders, holding_pods

REBOOT_NEEDED = "a worker is stuck in the driver and cannot be killed: reboot needed"
_IO_TIMEOUT = 5.0


class Preflight:
    def __init__(
        self, context: RepairContext, survey: TargetState, stranded: Mapping[str, Unrestored]
    ) -> None:
        self.blockers: list[str] = []
        self.fences: Sequence[str] = ()
        self._context = context
        self._survey = survey
        self._stranded = stranded
        self._setups: dict[Gpu, Setup | None] = {}
        self._hooked: list[str] = []
        self._awaited: list[str] = []

    async def run(self, *, evict: bool) -> None:
        context, survey = self._context, self._survey
        await context.schedulers.refresh()
        if context.monitor.is_stuck:
            self.blockers.append(REBOOT_NEEDED)
        with self._noting():
            await commands.find_smi(context)
        for gpu in survey.gpus:
            with self._noting():
                await self._check_gpu(gpu)
        with self._noting():
            processes = await survey.processes()
            self._check_groups(processes)
            await self._check_daemons(processes)
            dra = await survey.dra(processes)
            self.blockers += filter(None, [dra.objection])
            self.fences = context.schedulers.needed_fences(with_dra=dra.is_here)
            users = await find_users(context, survey, processes)
            self.blockers += await unhooked(context, users)
            self._awaited = await at_work(survey, users, processes)
            if not holders(survey.devices()):
                self._awaited += await context.schedulers.doubts(survey.devices())
            hooks = await commands.list_hooks(context.settings)
            self._hooked = [name for name in users.clients if name in hooks]
        for name in self.fences:
            with self._noting():
                await context.schedulers.fence(name).check()
        if evict and holding_pods(survey.devices()):
            with self._noting():
                context.schedulers.check_eviction()

    def plan(self, *, evict: bool, wait: float) -> Iterator[str]:
        context, devices = self._context, self._survey.devices()
        for gpu, setup in self._setups.items():
            causes = (
                ", ".join(issue.reason for issue in context.monitor.issues(gpu)) or "no known fault"
            )
            yield f"Reset {gpu.title}, which has {causes}."
            if setup is None:
                yield "  Its setup was never read, and cannot be put back."
            else:
                pending = "; MIG mode changes, as is pending" * (setup.mig != setup.mig_pending)
                yield f"  Put back: {setup.layout}{pending}."
        for name in self.fences:
            with contextlib.suppress(ActionError):
                yield f"Meanwhile, {context.schedulers.fence(name).description}."
        yield from context.schedulers.caveats()
        for holder in holders(devices) + self._awaited:
            yield f"Wait up to {wait:g} s: {holder}."
        for pod in holding_pods(devices) if evict else ():
            yield f"Evict pod {pod.namespace}/{pod.name}."
        for name in self._hooked:
            yield f"Stop {name} by its hook, and start it again."
        yield "No GPU has metrics during the reset itself. The others keep working."

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except ActionError as error:
            self.blockers.append(str(error))

    async def _check_gpu(self, gpu: Gpu) -> None:
        self._survey.check_watched(gpu)
        for issue in self._context.monitor.issues(gpu):
            if issue.action is Action.REBOOT:
                self.blockers.append(
                    f"GPU {gpu.index} has {issue.reason}, which no reset mends: reboot needed"
                )
        setup = self._setups[gpu] = await setup_to_restore(self._survey, gpu, self._stranded)
        if setup and setup.traits.is_guest:
            raise ActionError(f"GPU {gpu.index} is a vGPU, which its guest cannot reset; reboot it")

    async def _check_daemons(self, processes: Sequence[NamedProcess]) -> None:
        traits = [setup.traits for setup in self._setups.values() if setup]
        work = partial(
            unreachable_daemons,
            processes,
            {gpu.minor for gpu in self._survey.gpus},
            self._context.host_root,
            self._context.simulation,
            needs_fabric_manager=any(map(needs_fabric_manager, traits)),
        )
        try:
            self.blockers += await in_thread(work, _IO_TIMEOUT)
        except OSError as error:
            raise ActionError(f"cannot look for the daemons' sockets: {error.strerror}") from error

    def _check_groups(self, processes: Sequence[NamedProcess]) -> None:
        monitor = self._context.monitor
        setups = {gpu: monitor.saved_setup(gpu) for gpu in monitor.gpus()} | self._setups
        traits = {gpu: setup.traits if setup else Traits() for gpu, setup in setups.items()}
        # Where the host's processes are out of sight, nvidia-smi has to tell.
        sees_host = any(each.name == "kthreadd" for each in processes) or self._context.simulation
        lacks = bool(sees_host) and not any(is_named(each, FABRIC_MANAGER) for each in processes)
        group = {
            each
            for gpu in self._survey.gpus
            for each in reset_group(gpu, traits, lacks_fabric_manager=lacks)
        }
        if not group <= set(self._survey.gpus):
            indexes = " ".join(str(index) for index in sorted(gpu.index for gpu in group))
            self.blockers.append(f"NVLink makes the GPUs {indexes} reset together; name them all")


async def setup_to_restore(
    survey: TargetState, gpu: Gpu, stranded: Mapping[str, Unrestored]
) -> Setup | None:
    """What an earlier repair could not put back is still owed."""
    owed = stranded[gpu.uuid].setup if gpu.uuid in stranded else None
    return owed or await survey.setup(gpu)


async def find_users(
    context: RepairContext, survey: TargetState, processes: Sequence[NamedProcess]
) -> Users:
    computing = {each.pid for each in await survey.computing(survey.gpus)}
    hooks = await commands.list_hooks(context.settings)
    return sort_users(processes, survey.devices(), computing, hooks)


async def at_work(
    survey: TargetState, users: Users, processes: Sequence[NamedProcess]
) -> list[str]:
    names = {each.pid: each.name for each in processes}
    daemons = {pid for pids in users.clients.values() for pid in pids}
    busy = {each.pid for each in await survey.computing(survey.gpus)} - daemons
    busy |= {each.pid for each in users.work}
    return [f"PID {pid} ({names.get(pid, 'unknown')}) is at work" for pid in sorted(busy)]


async def unhooked(context: RepairContext, users: Users) -> list[str]:
    hooks = await commands.list_hooks(context.settings)
    return [
        f"{name} (PID {', '.join(map(str, pids))}) has the driver open; stop it, or put a hook "
        f"named {name} in --hooks-dir"
        for name, pids in users.clients.items()
        if name not in hooks
    ]
