"""Changes MIG layouts, one GPU after the other."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.model import operations as op
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.control import ApplyLayouts, LayoutRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Repair, Stage, Unrestored
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair import apply_setup
from gpuwarden.repair.cleanup import show, stranded_text
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.idle_wait import stop_if_given_up
from gpuwarden.repair.journal import Journal
from gpuwarden.repair.known_profiles import known_profiles
from gpuwarden.repair.placing import place
from gpuwarden.repair.target_state import TargetState, holders

# A scheduler's first answers may still be on their way.
DOUBT_TIMEOUT = 2.0


class Change(NamedTuple):
    gpu: Gpu
    wish: LayoutRequest
    present: Setup
    mig: bool
    # None while the profiles cannot be known.
    instances: tuple[Instance, ...] | None
    # What the present slices that are undersized can use, by their start.
    shortfalls: tuple[tuple[int, str], ...] = ()

    @property
    def is_needed(self) -> bool:
        present = self.present
        is_settled = bool(present.mig_pending) == self.mig
        return self.instances is None or not (
            is_settled and apply_setup.has_layout(present, self.mig, self.instances)
        )

    @property
    def to_destroy(self) -> list[Instance]:
        wanted = self.instances or ()
        return [old for old in self.present.instances if not any(map(old.satisfies, wanted))]

    def lines(self) -> Iterator[str]:
        yield from self._steps()
        shortfalls = dict(self.shortfalls)
        for old in self.present.instances:
            is_whole = [part.size for part in old.parts] == [old.compute_slices]
            if is_whole and old.start in shortfalls and old not in self.to_destroy:
                yield (
                    f"  {old} {shortfalls[old.start]}; to enlarge it, apply a layout without it, "
                    "and then this one"
                )

    def _steps(self) -> Iterator[str]:
        if not self.is_needed:
            yield f"GPU {self.gpu.index}: already {self.present.layout}"
            return
        yield f"GPU {self.gpu.index}:"
        for old in self.present.instances:
            yield f"  {'destroy' if old in self.to_destroy else 'keep'} {old}"
        if (self.present.mig, self.present.mig_pending) != (self.mig, self.mig):
            may_wait = self.present.traits.generation < 9 and self.present.mig != self.mig
            means = "a reboot" if self.present.traits.is_passthrough else "a reset"
            yield (
                f"  turn MIG {'on' if self.mig else 'off'}" + f", which may need {means}" * may_wait
            )
        if self.instances is None:
            yield "  place the slices then, since only then NVML tells this GPU's profiles"
        for new in self.instances or ():
            if not any(old.satisfies(new) for old in self.present.instances):
                yield f"  create {new}"


class Partitioner:
    """Everything here raises InputError or ActionError."""

    def __init__(self, context: RepairContext, journal: Journal, requester: Requester) -> None:
        self._context = context
        self._journal = journal
        self._requester = requester
        self._survey = TargetState(context, ())
        # The GPUs whose new mode `apply` has left pending.
        self.left_pending: list[Gpu] = []

    async def plan(self, request: ApplyLayouts) -> list[Change]:
        gpus = self._context.monitor.gpus()
        only = {find_gpu(name, gpus) for name in request.gpus}
        candidates: dict[Gpu, list[LayoutRequest]] = {}
        for wish in request.layouts:
            # A file that serves many nodes may name GPUs that this one lacks.
            named = gpus if wish.gpus is None else [g for g in gpus if str(g.index) in wish.gpus]
            for gpu in (each for each in named if each in only or not only):
                candidates.setdefault(gpu, []).append(wish)
        await self._context.schedulers.refresh()
        changes, has_skipped = [], False
        for gpu, wishes in sorted(candidates.items(), key=lambda item: item[0].index):
            present = await self._present(gpu)
            fitting = [wish for wish in wishes if _fits_model(wish, present)]
            if not fitting:
                continue
            wish = fitting[-1]
            # As in mig-parted, "all" means those that have MIG, unless this GPU was named.
            if wish.mig and present.mig is None and wish.gpus is None and not only:
                self._requester.say(f"GPU {gpu.index}: skipped, since {gpu.model} has no MIG")
                has_skipped = True
            else:
                changes.append(await self._change(gpu, wish, present))
        if not (changes or has_skipped):
            raise InputError(
                "no entry of that configuration is about these GPUs; check its devices"
            )
        return changes

    async def blockers(self, changes: Sequence[Change]) -> list[str]:
        needed = [change for change in changes if change.is_needed]
        if not needed:
            return []
        dra = await self._survey.dra(await self._survey.processes())
        found = [dra.objection] if dra.objection else []
        for change in needed:
            found += await self._in_the_way(change)
        return found

    async def apply(self, change: Change) -> None:
        """It leaves the journal for `Cleanup`, which undoes it unless this returns."""
        driver, gpu = self._context.driver, change.gpu
        stop_if_given_up(self._requester)
        repair = self._journal.state.repair = Repair((gpu,), Stage.PARTITION)
        show(self._context, self._journal)
        # Again, now that our device plugin hands nothing of it out.
        await self._context.schedulers.refresh()
        change = await self._change(gpu, change.wish, await self._present(gpu))
        if obstacles := await self._in_the_way(change):
            raise ActionError(obstacles[0])
        repair.setups[gpu.uuid] = change.present
        await self._journal.save()

        if change.present.mig == change.mig != change.present.mig_pending:
            await driver.do(op.SetMigMode(gpu, change.mig))
        elif change.present.mig != change.mig:
            try:
                await apply_setup.set_mode(self._context, gpu, change.mig)
            except apply_setup.ModePendingError as error:
                remedy = (
                    "reboot the node"
                    if error.needs_reboot
                    else f"run 'gpuwarden reset {gpu.index}'"
                )
                if change.present.instances:  # a pending mode would cost them at the next reset
                    raise ActionError(
                        f"{error}; run 'gpuwarden mig clear {gpu.index}' first, then this "
                        f"command, then {remedy}"
                    ) from error
                repair.setups.clear()
                self.left_pending.append(gpu)
                raise ActionError(
                    f"{error}, and is now pending; {remedy}, and then run this command again"
                ) from error
            self._context.monitor.resume()
            await self._context.monitor.read_now([gpu])
            change = await self._change(gpu, change.wish, await apply_setup.read_setup(driver, gpu))
        if change.instances is None:
            raise ActionError("NVML tells no profile, even with MIG on; see nvidia-smi mig -lgip")
        await apply_setup.set_layout(driver, gpu, change.instances)
        stop_if_given_up(self._requester)
        result = await apply_setup.read_setup(driver, gpu)
        if not apply_setup.has_layout(result, change.mig, change.instances):
            raise ActionError(f"it has {result.layout} instead; another program is changing it")
        repair.setups.clear()
        self._supersede_what_is_owed(gpu, result)
        await self._journal.save_if_possible()
        await self._context.monitor.read_now([gpu])
        self._requester.say(f"GPU {gpu.index}: now {result.layout}")

    async def spare_what_is_in_use(self, repair: Repair) -> None:
        """Since the crash, a scheduler may have handed out a slice that undoing would destroy."""
        await self._context.schedulers.refresh()
        for gpu in (each for each in repair.gpus if each.uuid in repair.setups):
            earlier = repair.setups[gpu.uuid]
            try:
                present, wish = await self._present(gpu), LayoutRequest(None, earlier.mig)
                users, doubts = await self._users_and_doubts(
                    Change(gpu, wish, present, bool(earlier.mig), earlier.instances)
                )
            except ActionError as error:
                users, doubts = [], [str(error)]
            if doubts:
                self._journal.state.unrestored[gpu.uuid] = Unrestored(
                    gpu, repair.setups.pop(gpu.uuid)
                )
                self._requester.say(stranded_text(gpu, doubts[0], earlier))
            elif users:
                del repair.setups[gpu.uuid]
                self._requester.say(
                    f"GPU {gpu.index} keeps {present.layout}, since {users[0]}. "
                    f"Before, it had {earlier.layout}."
                )

    def _supersede_what_is_owed(self, gpu: Gpu, result: Setup) -> None:
        stranded = self._journal.state.unrestored
        if (entry := stranded.get(gpu.uuid)) and entry.setup:
            owed = replace(
                entry.setup,
                mig=result.mig,
                mig_pending=result.mig_pending,
                instances=result.instances,
            )
            stranded[gpu.uuid] = replace(entry, setup=owed)

    async def _present(self, gpu: Gpu) -> Setup:
        self._survey.check_watched(gpu)
        answer = await self._survey.ask(op.ReadSetup(gpu))
        if answer is None:
            raise ActionError(f"GPU {gpu.index} does not answer; try 'gpuwarden reset {gpu.index}'")
        # Owners are known only for the slices that the agent has seen.
        if answer.setup != self._context.monitor.saved_setup(gpu):
            await self._context.monitor.read_now([gpu])
            await self._context.schedulers.refresh()
        return answer.setup

    async def _change(self, gpu: Gpu, wish: LayoutRequest, present: Setup) -> Change:
        mig = bool(present.mig) if wish.mig is None else wish.mig
        if mig and present.mig is None:
            raise InputError(f"GPU {gpu.index} ({gpu.model}) has no MIG; name only those that do")
        if not wish.slices:
            return Change(gpu, wish, present, mig, ())
        told = (await self._context.driver.do(op.ReadProfiles(gpu))).profiles
        profiles = told or (() if present.mig else known_profiles(present.traits.pci_device_id))
        if not profiles:
            return Change(gpu, wish, present, mig, None)
        in_use = {each.start for each in await self._survey.computing([gpu])}
        in_use |= {_start(each) for each in self._context.monitor.devices(gpu) if holders([each])}
        starts = {each for each in in_use if each is not None}
        try:
            instances = place(
                wish.slices, profiles, present.instances, starts, present.traits.generation
            )
        except InputError as error:
            raise InputError(f"GPU {gpu.index}: {error}") from error
        shortfalls = tuple(
            (part.placement.start, part.shortfall)
            for each in self._context.monitor.devices(gpu)
            if (part := each.slice) and part.placement and part.shortfall
        )
        return Change(gpu, wish, present, mig, instances, shortfalls)

    async def _in_the_way(self, change: Change) -> list[str]:
        users, doubts = await self._users_and_doubts(change)
        return [f"{each}; end that first" for each in users] + doubts

    async def _users_and_doubts(self, change: Change) -> tuple[list[str], list[str]]:
        gpu, starts = change.gpu, {each.start for each in change.to_destroy}
        changes_mode = bool(change.present.mig) != change.mig
        if not (starts or changes_mode):
            return [], []
        deadline = time.monotonic() + DOUBT_TIMEOUT
        while True:
            devices = [
                each
                for each in self._context.monitor.devices(gpu)
                if changes_mode or _start(each) in (*starts, None)
            ]
            found = holders(devices)
            found += [
                f"PID {each.pid} is at work on GPU {gpu.index}"
                for each in await self._survey.computing([gpu])
                if changes_mode or each.start in (*starts, None)
            ]
            if found:
                return found, []
            doubts = await self._context.schedulers.doubts(devices)
            if not doubts or time.monotonic() > deadline:
                return [], list(doubts)
            await asyncio.sleep(0.5)
            await self._context.schedulers.refresh()


def _start(device: Device) -> int | None:
    return device.slice.placement.start if device.slice and device.slice.placement else None


def _fits_model(wish: LayoutRequest, present: Setup) -> bool:
    traits = present.traits
    return not wish.models or any(
        device == traits.pci_device_id and subsystem in (0, traits.pci_subsystem_id)
        for device, subsystem in wish.models
    )
