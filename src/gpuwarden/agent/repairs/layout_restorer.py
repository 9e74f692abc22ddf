"""Carries out --restore-layout: applies the recorded layouts once after each boot."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuwarden.agent.repairs.layout_memory import LayoutMemory, notation_of
from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.model.cluster import Phase, RepairAction, RepairSpec
from gpuwarden.model.control import ApplyLayouts, Finished
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import WAS_CANCELLED, Stage
from gpuwarden.model.tracking import TrackedRepair
from gpuwarden.repair.admission import Admission
from gpuwarden.repair.context import RepairContext, Requester, without_repeats
from gpuwarden.repair.journal import BusyError
from gpuwarden.repair.layout_requests import parse_layout_or_mode
from gpuwarden.repair.procedure import ActiveRepair
from gpuwarden.repair.runner import RepairRunner

log = logging.getLogger(__name__)

# Just after a boot much is in the way that soon goes. Much later, a change would be a surprise.
RETRY_PAUSE, TIMEOUT = 10.0, 900.0


class LayoutRestorer:
    """Applies the layouts that are due. As an `Observer`, it learns of a change that has failed."""

    def __init__(
        self,
        context: RepairContext,
        runner: RepairRunner,
        admission: Admission,
        memory: LayoutMemory,
        closing: asyncio.Event,
    ) -> None:
        # Given each new attempt, if something shows them.
        self.on_tracked: Callable[[TrackedRepair], None] = lambda _: None
        self._context, self._runner, self._admission = context, runner, admission
        self._memory, self._closing = memory, closing
        self._is_loaded = False
        self._tracked: TrackedRepair | None = None
        self._failures: list[str] = []
        self._next_look = -math.inf
        self._blocked_since: dict[Gpu, float] = {}
        self._log_once = without_repeats(_log_obstacle)

    async def look(self) -> None:
        """Restore what can be restored now."""
        clock = self._context.clock
        is_cancelled = self._tracked and self._tracked.has_left.is_set()
        if (clock.now() < self._next_look and not is_cancelled) or not await self._load():
            return
        if self._due() and not self._tracked:
            self._begin()
        if tracked := self._tracked:
            try:
                await self._try(tracked)
            except BusyError:
                return
            finally:
                tracked.end_attempt()
                self._next_look = clock.now() + RETRY_PAUSE
            if not self._due():
                self._end(tracked)

    async def before_plan(self, requester: Requester) -> None:
        pass

    async def after_restore(self, repair: ActiveRepair) -> None:
        is_own = self._tracked and repair.requester.cancelled is self._tracked.has_left
        # Once the work on a GPU has begun, another try would disturb it again.
        has_failed = repair.errors and repair.entry.stage is Stage.PARTITION
        if is_own and has_failed and not self._closing.is_set():
            await self._give_up(repair.entry.gpus[0], ". ".join(repair.errors))

    async def _load(self) -> bool:
        if not self._is_loaded:
            try:
                await self._memory.load()
            except OSError as error:
                self._next_look = self._context.clock.now() + RETRY_PAUSE
                self._log_once(f"cannot read {self._memory.path}: {state_files.explain(error)}")
                return False
            self._is_loaded = True
            for uuid, layout in self._memory.due.items():
                log.info("the node has rebooted, and %s is to get %s back", uuid, layout)
        return True

    def _due(self) -> list[Gpu]:
        """List the GPUs to restore, of those that have been read. The driver may come late."""
        monitor, due = self._context.monitor, self._memory.due
        gpus = monitor.gpus() if due else ()
        return [gpu for gpu in gpus if gpu.uuid in due and monitor.saved_setup(gpu)]

    def _begin(self) -> None:
        gpus = tuple(str(gpu.index) for gpu in self._due())
        spec = RepairSpec(node_name="", action=RepairAction.MIG_LAYOUT, gpus=gpus, automatic=True)
        self._tracked, self._failures = TrackedRepair.of(spec), []
        self._tracked.say("The node has rebooted, and the GPUs get their layouts back.")
        self.on_tracked(self._tracked)

    def _end(self, tracked: TrackedRepair) -> None:
        self._tracked, self._next_look = None, -math.inf
        if not self._failures:
            tracked.finish(Phase.SUCCEEDED, "no layout is left to restore after the reboot")
        else:
            phase = Phase.CANCELLED if tracked.has_left.is_set() else Phase.FAILED
            tracked.finish(phase, ". ".join(self._failures))

    async def _try(self, tracked: TrackedRepair) -> None:
        if not tracked.has_left.is_set():
            await self._restore(tracked)
        # An agent that is stopping cancels too, and the next one goes on.
        if tracked.has_left.is_set() and not self._closing.is_set():
            for gpu in self._due():
                await self._give_up(gpu, WAS_CANCELLED)

    async def _restore(self, tracked: TrackedRepair) -> None:
        await self._skip_partitioned(tracked)
        if not self._due():
            return
        try:
            # The fleet's pause is known only once its scheduler has been found.
            await self._context.monitor.refresh_owners()
        except ActionError as error:
            self._wait(tracked, str(error))
            return
        if held_back := await self._admission.pause():
            self._blocked_since.clear()
            self._wait(tracked, held_back.text)
            return
        # One blocked GPU would stop a request for all of them.
        quiet = Requester(lambda _: None, asyncio.Event())
        outcomes = {gpu: await self._apply([gpu], quiet, dry_run=True) for gpu in self._due()}
        if ready := [gpu for gpu in self._due() if gpu in outcomes and outcomes[gpu].succeeded]:
            tracked.wait_for(None)
            requester = Requester(lambda text: self._say(tracked, text), tracked.has_left)
            outcomes |= dict.fromkeys(ready, await self._apply(ready, requester))
        now = self._context.clock.now()
        for gpu in (each for each in self._due() if each in outcomes):
            if now - self._blocked_since.setdefault(gpu, now) > TIMEOUT:
                await self._give_up(gpu, outcomes[gpu].message)
            else:
                self._wait(tracked, f"GPU {gpu.index}: {outcomes[gpu].message}")

    async def _skip_partitioned(self, tracked: TrackedRepair) -> None:
        """Leave alone the slices that someone else has created since the boot."""
        monitor = self._context.monitor
        await monitor.read_now(self._due())
        for gpu in self._due():
            setup, layout = monitor.saved_setup(gpu), self._memory.due[gpu.uuid]
            if setup and setup.mig and (setup.instances or layout == "on"):
                other = "" if notation_of(setup) == layout else f", not {layout}, and is left alone"
                self._say(tracked, f"GPU {gpu.index} already has {setup.layout}{other}")
                await self._memory.end_restoring([gpu])

    async def _apply(
        self, gpus: Sequence[Gpu], requester: Requester, *, dry_run: bool = False
    ) -> Finished:
        """Give these GPUs their recorded layouts. Raises BusyError."""
        due = self._memory.due
        if not (gpus := [gpu for gpu in gpus if gpu.uuid in due]):  # a command has come between
            return Finished(True, "")
        layouts = [replace(parse_layout_or_mode(due[e.uuid]), gpus=(str(e.index),)) for e in gpus]
        request = ApplyLayouts(tuple(layouts), tuple(gpu.uuid for gpu in gpus), dry_run)
        try:
            return await self._runner.run(request, requester)
        except BusyError:
            raise
        except (ActionError, InputError) as error:
            return Finished(False, str(error))

    async def _give_up(self, gpu: Gpu, cause: str) -> None:
        if (layout := self._memory.due.get(gpu.uuid)) is None:
            return
        command = (
            f"apply {gpu.index} {layout}" if layout != "on" else f"clear {gpu.index} --mode on"
        )
        text = (
            f"GPU {gpu.index} does not get its layout back ({cause}); run: gpuwarden mig {command}"
        )
        log.warning("%s", text)
        self._failures.append(text)
        await self._memory.end_restoring([gpu])

    def _say(self, tracked: TrackedRepair, text: str) -> None:
        log.info("restoring the layouts: %s", text.strip())
        tracked.say(text)

    def _wait(self, tracked: TrackedRepair, obstacle: str) -> None:
        self._log_once(obstacle)
        tracked.wait_for(obstacle)


def _log_obstacle(obstacle: str) -> None:
    log.warning("the layouts are not restored yet: %s", obstacle)
