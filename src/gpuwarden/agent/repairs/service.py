"""Answers the commands that change the node, recovers after a crash, and resets automatically."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import gpuwarden
from gpuwarden.agent.control import ControlConnection
from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.repairs.clearing import clear_health
from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.driver.process import ChangeWorker, Launcher
from gpuwarden.health.history_service import HistoryService
from gpuwarden.integrations import Parts
from gpuwarden.model import control
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.model.snapshot import Device, SourceStatus
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.context import Clock, Monitor, RepairContext, Requester
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError, Journal
from gpuwarden.repair.known_profiles import known_profiles
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.runner import RepairRunner

log = logging.getLogger(__name__)

POLL_PERIOD = 0.5
RECOVERY_RETRY = 10.0
# This is within the usual grace period of a container. The next start finishes what is left.
CLOSING_TIMEOUT = 25.0
_SAVE_RETRY = _LAST_SAVE_TIMEOUT = 2.0
_DIGEST_RETRY = 5.0


class RepairService:
    """The agent's repairs. An agent that serves only one command calls neither `load` nor `run`."""

    def __init__(
        self, cycle: Cycle, parts: Parts, history: HistoryService, launcher: Launcher, clock: Clock
    ) -> None:
        self._history = history
        self._cycle, self._health, self._clock = cycle, cycle.health, clock
        settings = cycle.settings
        self._journal = Journal(settings.state_file("repair"), cycle.health.boot_id)
        self._monitor = RepairMonitor(cycle)
        self._context = context = RepairContext(
            settings.repair,
            settings.host_root,
            settings.simulation,
            clock,
            self._journal,
            ChangeWorker(launcher),
            self._monitor,
            parts.fences,
            parts.evictors,
            parts.mig_guards,
            parts.caveats,
        )
        built_in = (ResetProcedure(self._count_reset), MigLayoutProcedure())
        self._runner = RepairRunner(context, (*built_in, *parts.procedures), self._check_code)
        self._automatic = AutoReset(context, self._runner, self._at_limit, cycle.repairs.given_up)
        self._requesters: list[Requester] = []
        self._closing = asyncio.Event()
        self._may_have_journal = True
        # The background work sleeps until the journal is opened, which most nodes never need.
        self._is_opening, self._is_open = False, asyncio.Event()
        # Whether a command, or the nvidia-smi of a dead agent, had the lock when this one started.
        self._was_locked = False
        # Of the files that this process was started from. None while that is unknown.
        self._code_digest: bytes | None = None

    @property
    def knows_fences(self) -> bool:
        """Whether it is known which GPUs an earlier agent has left fenced."""
        return self._journal.is_loaded or not self._may_have_journal

    def statuses(self) -> list[SourceStatus]:
        """Report the source `repair` as down while the journal cannot be read, or is behind."""
        is_down = self._journal.problem and (self._journal.is_unsaved or not self.knows_fences)
        return [SourceStatus("repair", False, self._journal.problem, None)] if is_down else []

    async def load(self) -> None:
        """Read what an earlier agent has left. Call it before the first worker starts."""
        with contextlib.suppress(OSError):
            lock = self._journal.lock
            self._may_have_journal = await in_thread(lambda: lock.was_ever_used, IO_TIMEOUT)
        if (self._may_have_journal or self._context.settings.auto_reset) and not self._is_opening:
            self._is_opening = True
            self._was_locked = await self._is_locked_elsewhere() is not False
            if self._was_locked:  # merely opening the driver would make that repair fail
                self._monitor.hold()
            await self._open_journal()

    async def run(self) -> None:
        await asyncio.gather(self._note_code_digest(), self._work_in_background())

    async def close(self) -> None:
        """Cancel the repair under way, and wait a limited time for its safe end."""
        if not self._closing.is_set():
            self._closing.set()
            for requester in self._requesters:
                requester.cancelled.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._runner.until_idle(), CLOSING_TIMEOUT)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._journal.catch_up(), _LAST_SAVE_TIMEOUT)

    async def answer(self, request: control.Command, client: ControlConnection) -> control.Reply:
        """Carry out a command. Raises InputError or ActionError."""
        if not self._is_opening:
            await self._open_journal()
        await self._cycle.until_gpus_are_known()
        if not (self._monitor.gpus() or isinstance(request, control.ClearHealth)):
            problem = self._cycle.page.not_ready or "check --devices"
            raise ActionError(f"the agent knows no GPU: {problem}")
        if self._closing.is_set():
            raise ActionError("the agent is stopping; try again")
        if not isinstance(request, control.ShowLayouts):
            await self._health.require_stored_state()
        if isinstance(request, control.ClearHealth):
            return await self.clear(request)
        if not self._cycle.driver.is_local:
            raise ActionError(
                "this agent reads only DCGM, and this command needs NVML; stop the agent, and run "
                "the command without it"
            )
        if isinstance(request, control.ShowLayouts):
            return await show_layouts(self._monitor, request)

        def say(text: str) -> None:
            client.say(text)
            if not request.dry_run:
                log.info("%s", text.strip())

        self._requesters.append(requester := Requester(say, client.has_left))
        try:
            await self._journal.catch_up()  # or a write in the background looks like a repair
            return await self._runner.run(request, requester)
        except BusyError as error:
            return control.Finished(False, str(error))
        finally:
            self._requesters.remove(requester)

    async def clear(self, request: control.ClearHealth) -> control.Cleared:
        """Carry out `health clear`. Raises InputError or ActionError."""
        return await clear_health(self._health, self._history, self._monitor, self._runner, request)

    async def _open_journal(self) -> None:
        self._is_opening = True
        with contextlib.suppress(ActionError):
            await self._journal.load()
            self._context.show_journal()
        self._is_open.set()

    async def _work_in_background(self) -> NoReturn:
        await self._is_open.wait()
        # The other process may have changed the journal and the health state.
        must_recover = must_reload = self._was_locked
        if self._was_locked:
            await self._wait_for_the_lock()
            must_reload = not await self._reload_health()
        await self._cycle.until_gpus_are_known()
        while True:
            pause = POLL_PERIOD
            must_reload = must_reload and not await self._reload_health()
            knows_health = self._health.tracker.is_restored and not must_reload
            if not self._journal.is_loaded:
                await self._open_journal()
            elif (must_recover or self._runner.has_pending_work) and not self._journal.is_in_use:
                must_recover, pause = False, await self._recover()
            elif self._context.settings.auto_reset and knows_health and not self._closing.is_set():
                await self._automatic.look(self._closing)
            await self._journal.catch_up()
            if self._journal.is_unsaved:
                pause = max(pause, _SAVE_RETRY)
            await self._clock.sleep(pause)

    async def _is_locked_elsewhere(self) -> bool | None:
        """Return None if that is unknown, but False on a stalled disk, so that GPUs are read."""
        try:
            return await self._journal.is_locked_elsewhere()
        except ActionError:
            return False if self._journal.is_stalled else None

    async def _wait_for_the_lock(self) -> None:
        """Keep the driver released until the lock is free, or has been unreadable for long."""
        deadline = self._clock.now() + IO_TIMEOUT
        while (is_locked := await self._is_locked_elsewhere()) is not False:
            if is_locked:
                deadline = self._clock.now() + IO_TIMEOUT
            elif self._clock.now() > deadline:
                break
            await self._clock.sleep(POLL_PERIOD)
        if not self._journal.is_in_use:  # else this agent's own repair resumes when it is done
            self._monitor.resume()
        self._was_locked = False

    async def _reload_health(self) -> bool:
        try:
            await self._health.reload()
        except OSError:
            return False
        return True

    async def _recover(self) -> float:
        """Try to recover, and return the pause before the next look at the journal."""
        try:
            await self._monitor.refresh_owners()
            await self._runner.recover()
        except BusyError:
            return POLL_PERIOD
        except ActionError as error:
            log.warning("the agent cannot recover from an interrupted repair yet: %s", error)
        return RECOVERY_RETRY if self._runner.has_pending_work else POLL_PERIOD

    async def _note_code_digest(self) -> None:
        while not self._code_digest:
            try:
                self._code_digest = await in_thread(_digest_of_code)
            except OSError:
                await self._clock.sleep(_DIGEST_RETRY)

    async def _check_code(self) -> None:
        """Refuse a repair after an upgrade in place, since its workers would be the new release."""
        try:
            if self._code_digest and self._code_digest != await in_thread(
                _digest_of_code, IO_TIMEOUT
            ):
                raise ActionError("gpuwarden was upgraded while this agent ran; restart the agent")
        except OSError as error:
            raise ActionError(
                f"cannot read gpuwarden's own files: {error.strerror}; check their disk"
            ) from error

    def _count_reset(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        self._cycle.repairs.results[result] += 1
        self._history.take_reset(gpus, result, message)
        failed = result is not Result.SUCCESS
        self._announce("GPUResetFailed" if failed else "GPUReset", message, is_warning=failed)

    def _at_limit(self, message: str) -> None:
        log.error("%s", message)
        self._announce("GPUResetGivenUp", message, is_warning=True)

    def _announce(self, reason: str, message: str, *, is_warning: bool) -> None:
        self._cycle.outputs.tell(lambda e: e.report_repair(reason, message, is_warning=is_warning))
        self._health.changed()


def _digest_of_code() -> bytes:
    """Return a digest of the installed source files. It blocks, and raises OSError."""
    digest = hashlib.sha256()
    for path in sorted(Path(gpuwarden.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


async def show_layouts(monitor: Monitor, request: control.ShowLayouts) -> control.Layouts:
    """Describe the layouts. It takes no lock, so it works during a repair. Raises InputError."""
    gpus = [find_gpu(name, monitor.gpus()) for name in request.gpus] or monitor.gpus()
    if up := [gpu for gpu in gpus if all(each.up for each in monitor.devices(gpu))]:
        await monitor.read_now(up)
    await monitor.refresh_owners()
    return control.Layouts(
        tuple(_shown(gpu, monitor.saved_setup(gpu), monitor.devices(gpu)) for gpu in gpus)
    )


def _shown(gpu: Gpu, setup: Setup | None, devices: Sequence[Device]) -> control.ShownGpu:
    state = "its layout cannot be read, which needs root"
    if setup:
        state = "no MIG" if setup.mig is None else f"MIG {'on' if setup.mig else 'off'}"
        if setup.mig != setup.mig_pending:
            means = "a reboot" if setup.traits.is_passthrough else "a reset"
            state += f", {'on' if setup.mig_pending else 'off'} after {means}"
    if not all(each.up for each in devices):
        state = f"down; last known: {state}" if setup else "down"
    if any(each.fenced for each in devices):
        state += ", fenced"
    by_start = {
        each.slice.placement.start: each for each in devices if each.slice and each.slice.placement
    }
    slices = tuple(_shown_slice(e, by_start.get(e.start)) for e in setup.instances) if setup else ()
    slots = 0
    if setup and setup.mig:
        sizes = [each.size for each in known_profiles(setup.traits.pci_device_id)]
        slots = max([*sizes, *(each.start + each.size for each in setup.instances)], default=0)
    whole = next((each for each in devices if each.slice is None), None)
    return control.ShownGpu(f"GPU {gpu.index}  {gpu.model}", state, slots, slices, _owners(whole))


def _shown_slice(instance: Instance, device: Device | None) -> control.ShownSlice:
    shortfall = device.slice.shortfall if device and device.slice else ""
    return control.ShownSlice(instance, _owners(device), shortfall)


def _owners(device: Device | None) -> tuple[str, ...]:
    if device is None:
        return ()
    if titles := tuple(dict.fromkeys(owner.title for owner in device.owners)):
        return titles
    if device.allocated is None:
        return ("owner unknown",) if device.doubted_by else ()
    return ("allocated",) if device.allocated else ("free",)
