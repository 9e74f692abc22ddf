"""Changes MIG layouts, one GPU after the other. Work on the slices that stay keeps running."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError, InputError, located
from gpuwarden.model import operations as op
from gpuwarden.model.control import ApplyLayouts, LayoutRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import MIG_LAYOUT, Result, Stage
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair import apply_setup, pausing
from gpuwarden.repair.context import Requester
from gpuwarden.repair.known_profiles import known_profiles
from gpuwarden.repair.placing import place
from gpuwarden.repair.procedure import ActiveRepair, DeferredError, Plan, Procedure
from gpuwarden.repair.target_state import TargetState, holders

# A scheduler's first answers may still be on their way.
DOUBT_TIMEOUT = 2.0


class _Change(NamedTuple):
    """The difference between a GPU's present layout and the wanted one."""

    gpu: Gpu
    layout: LayoutRequest
    present: Setup
    mig: bool
    # None while the profiles cannot be known.
    instances: tuple[Instance, ...] | None

    @property
    def is_needed(self) -> bool:
        is_mode_final = bool(self.present.mig_pending) == self.mig
        return self.instances is None or not (
            is_mode_final and apply_setup.has_layout(self.present, self.mig, self.instances)
        )

    @property
    def to_destroy(self) -> list[Instance]:
        wanted = self.instances or ()
        return [old for old in self.present.instances if not any(map(old.satisfies, wanted))]

    def _describe_changes(self) -> Iterator[str]:
        present = self.present
        if not self.is_needed:
            yield f"GPU {self.gpu.index}: already {present.layout}"
            return
        yield f"GPU {self.gpu.index}:"
        for old in present.instances:
            yield f"  {'destroy' if old in self.to_destroy else 'keep'} {old}"
        if (present.mig, present.mig_pending) != (self.mig, self.mig):
            line = f"  turn MIG {'on' if self.mig else 'off'}"
            if present.traits.generation < 9 and present.mig != self.mig:
                line += (
                    f", which may need a {'reboot' if present.traits.is_passthrough else 'reset'}"
                )
            yield line
        if self.instances is None:
            yield "  place the slices afterwards, since NVML lists profiles only once MIG is on"
        for new in self.instances or ():
            if not any(old.satisfies(new) for old in present.instances):
                yield f"  create {new}"

    def describe(self, devices: Sequence[Device]) -> Iterator[str]:
        """List the changes, and the kept slices that cannot use all of their SMs."""
        yield from self._describe_changes()
        shortfalls = {_start(each): each.slice.shortfall for each in devices if each.slice}
        for old in self.present.instances:
            is_whole = [part.size for part in old.parts] == [old.compute_slices]
            if is_whole and shortfalls.get(old.start) and old not in self.to_destroy:
                yield (
                    f"  {old} {shortfalls[old.start]}; to enlarge it, apply a layout without it, "
                    "and then this one"
                )


class MigLayoutProcedure(Procedure[ApplyLayouts]):
    """`gpuwarden mig apply` and `mig clear`. Each GPU is a plan of its own.

    `on_unchanged` is told of each GPU that already has the layout that was asked for.
    """

    name = MIG_LAYOUT
    noun = "layout change"
    request_type = ApplyLayouts
    needs_idle_gpus = False

    def __init__(self, on_unchanged: Callable[[Gpu, Setup], Awaitable[None]] | None = None) -> None:
        self._on_unchanged = on_unchanged

    async def plan(
        self, request: ApplyLayouts, targets: TargetState, requester: Requester
    ) -> list[Plan]:
        changes = await _requested_changes(request, targets, requester)
        for change in changes:
            for line in change.describe(targets.context.monitor.devices(change.gpu)):
                requester.say(line)
            if self._on_unchanged and not (change.is_needed or request.dry_run):
                await self._on_unchanged(change.gpu, change.present)
        plans: list[Plan] = []
        for change in (each for each in changes if each.is_needed):
            plan = Plan(dataclasses.replace(targets, gpus=[change.gpu]), partial(_apply, change))
            if not plans:
                await _plan_for_the_node(plan, requester)
            plan.blockers += await _blockers(targets, change)
            plans.append(plan)
        return plans

    async def restore(self, repair: ActiveRepair) -> None:
        if setups := repair.setups:
            await repair.context.journal.save_if_possible()
            repair.say("Put the layout back")
            await apply_setup.restore(repair, setups)

    def describe(self, gpus: Sequence[Gpu], result: Result, errors: Sequence[str]) -> str:
        return f"GPU {gpus[0].index} is not changed: {'. '.join(errors)}" if errors else ""

    def report(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        """Do nothing, since only the requester is told of a layout change."""


async def _plan_for_the_node(plan: Plan, requester: Requester) -> None:
    """Add what concerns the whole node to the first plan."""
    context, processes = plan.targets.context, await plan.targets.processes()
    await plan.ask_mig_guards(processes)
    for each in context.managed_clients:
        with plan.errors_as_blockers():
            await each.check_layout(processes)
    if not plan.blockers:
        await pausing.plan_pause(plan, requester)
        work = pausing.dependent_work(context, plan.pauses)
        plan.blockers += [f"{each}; end that first" for each in work]


async def _requested_changes(
    request: ApplyLayouts, targets: TargetState, requester: Requester
) -> list[_Change]:
    """Find each GPU's layout in the request, and place its slices."""
    changes, has_skipped = [], False
    for gpu in sorted(targets.gpus or targets.context.monitor.gpus(), key=lambda each: each.index):
        # A file that serves many nodes may name GPUs that this one lacks.
        layouts = [e for e in request.layouts if e.gpus is None or str(gpu.index) in e.gpus]
        if not layouts:
            continue
        present = await _present_setup(targets, gpu)
        layout = next((each for each in reversed(layouts) if _fits_model(each, present)), None)
        if layout is None:
            continue
        # As in mig-parted, "all" means those that have MIG, unless this GPU was named.
        if layout.mig and present.mig is None and layout.gpus is None and not targets.gpus:
            requester.say(f"GPU {gpu.index}: skipped, since {gpu.model} has no MIG")
            has_skipped = True
        else:
            changes.append(await _change_for(targets, gpu, layout, present))
    if not (changes or has_skipped):
        raise InputError("no entry of that configuration matches these GPUs; check its devices")
    return changes


async def _apply(planned: _Change, repair: ActiveRepair) -> None:
    """Give one GPU its layout. `restore` undoes that for as long as the entry has a setup."""
    entry, targets, context = repair.entry, repair.targets, repair.context
    driver, gpu, layout = context.driver, planned.gpu, planned.layout
    repair.requester.stop_if_cancelled()
    if repair.pauses:
        entry.stage = Stage.WAIT
        context.show_journal()
        await pausing.pause(repair, repair.pauses)
    entry.stage = Stage.PARTITION
    context.show_journal()
    # Look again, now that the device plugin offers nothing of this GPU.
    await context.monitor.refresh_owners()
    change = await _change_for(targets, gpu, layout, await _present_setup(targets, gpu))
    if blockers := await _blockers(targets, change):
        raise ActionError(blockers[0])
    entry.setups[gpu.uuid] = change.present
    await context.journal.save()

    if change.present.mig == change.mig != change.present.mig_pending:
        await driver.do(op.SetMigMode(gpu, change.mig))
    elif change.present.mig != change.mig:
        await _switch_mode(repair, change)
        change = await _change_for(targets, gpu, layout, await apply_setup.read_setup(driver, gpu))
    if change.instances is None:
        raise ActionError("NVML lists no profile although MIG is on; see nvidia-smi mig -lgip")
    await apply_setup.set_layout(driver, gpu, change.instances)
    repair.requester.stop_if_cancelled()
    result = await apply_setup.read_setup(driver, gpu)
    if not apply_setup.has_layout(result, change.mig, change.instances):
        raise ActionError(f"it has {result.layout} instead; another program is changing it")
    entry.setups.clear()
    # The new layout replaces one that an earlier repair left pending.
    unrestored = context.journal.state.unrestored
    if (earlier := unrestored.get(gpu.uuid)) and earlier.setup:
        pending = replace(
            earlier.setup,
            mig=result.mig,
            mig_pending=result.mig_pending,
            instances=result.instances,
        )
        unrestored[gpu.uuid] = replace(earlier, setup=pending)
    await context.journal.save_if_possible()
    await context.monitor.read_now([gpu])
    repair.say(f"GPU {gpu.index}: now {result.layout}")


async def _switch_mode(repair: ActiveRepair, change: _Change) -> None:
    context, gpu = repair.context, change.gpu
    try:
        await apply_setup.set_mode(context, gpu, change.mig)
    except apply_setup.ModePendingError as error:
        remedy = "reboot the node" if error.needs_reboot else f"run 'gpuwarden reset {gpu.index}'"
        if change.present.instances:  # a pending mode would destroy them at the next reset
            raise ActionError(
                f"{error}; run 'gpuwarden mig clear {gpu.index}' first, then this command, "
                f"then {remedy}"
            ) from error
        repair.entry.setups.clear()
        repair.say(f"GPU {gpu.index}: the new mode is pending")
        # The other GPUs follow, so that one reboot serves them all.
        raise DeferredError(
            f"{error}, and is now pending; {remedy}, and then run this command again"
        ) from error
    context.monitor.resume()
    await context.monitor.read_now([gpu])


async def _present_setup(targets: TargetState, gpu: Gpu) -> Setup:
    context = targets.context
    targets.check_watched(gpu)
    reply = await targets.read(op.ReadSetup(gpu))
    if reply is None:
        raise ActionError(f"GPU {gpu.index} does not answer; try 'gpuwarden reset {gpu.index}'")
    # Owners are known only for the slices that the agent has seen.
    if reply.setup != context.monitor.saved_setup(gpu):
        await context.monitor.read_now([gpu])
        await context.monitor.refresh_owners()
    return reply.setup


async def _change_for(
    targets: TargetState, gpu: Gpu, layout: LayoutRequest, present: Setup
) -> _Change:
    context = targets.context
    mig = bool(present.mig) if layout.mig is None else layout.mig
    if mig and present.mig is None:
        raise InputError(f"GPU {gpu.index} ({gpu.model}) has no MIG; name only those that do")
    if not layout.slices:
        return _Change(gpu, layout, present, mig, ())
    listed = (await context.driver.do(op.ReadProfiles(gpu))).profiles
    profiles = listed or (() if present.mig else known_profiles(present.traits.pci_device_id))
    if not profiles:
        return _Change(gpu, layout, present, mig, None)
    in_use = {each.start for each in await targets.computing([gpu])}
    in_use |= {_start(each) for each in context.monitor.devices(gpu) if holders([each])}
    starts = {each for each in in_use if each is not None}
    with located(f"GPU {gpu.index}"):
        generation = present.traits.generation
        placed = place(layout.slices, profiles, present.instances, starts, generation)
    return _Change(gpu, layout, present, mig, placed)


async def _blockers(targets: TargetState, change: _Change) -> list[str]:
    users, doubts = await _users_and_doubts(targets, change)
    return [f"{each}; end that first" for each in users] + doubts


async def _users_and_doubts(targets: TargetState, change: _Change) -> tuple[list[str], list[str]]:
    """Return who uses what the change would destroy, or else why that is not known."""
    context, gpu = targets.context, change.gpu
    starts = {each.start for each in change.to_destroy}
    changes_mode = bool(change.present.mig) != change.mig
    if not (starts or changes_mode):
        return [], []

    def is_affected(start: int | None) -> bool:
        return changes_mode or start in (*starts, None)

    deadline = context.clock.now() + DOUBT_TIMEOUT
    while True:
        devices = [each for each in context.monitor.devices(gpu) if is_affected(_start(each))]
        users = holders(devices) + [
            f"PID {each.pid} is using GPU {gpu.index}"
            for each in await targets.computing([gpu])
            if is_affected(each.start)
        ]
        if users:
            return users, []
        doubts = await context.monitor.doubts(devices)
        if not doubts or context.clock.now() > deadline:
            return [], list(doubts)
        await context.clock.sleep(0.5)
        await context.monitor.refresh_owners()


def _start(device: Device) -> int | None:
    return device.slice.placement.start if device.slice and device.slice.placement else None


def _fits_model(layout: LayoutRequest, present: Setup) -> bool:
    traits = present.traits
    return not layout.models or any(
        device == traits.pci_device_id and subsystem in (0, traits.pci_subsystem_id)
        for device, subsystem in layout.models
    )
