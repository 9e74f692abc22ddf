"""Answers the commands that change the node, recovers after a crash, and resets automatically."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import gpuwarden
from gpuwarden.agent.control import ControlConnection
from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.repairs.clearing import clear_health
from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.agent.settings import Settings
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.base.timeouts import up_to
from gpuwarden.driver.process import ChangeWorker, Launcher
from gpuwarden.health.history_service import HistoryService
from gpuwarden.integrations import Parts
from gpuwarden.model import control
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.model.snapshot import Device, SourceStatus
from gpuwarden.repair.admission import Admission
from gpuwarden.repair.auto_reboot import AutoReboot
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.context import Clock, Monitor, RepairContext, Requester
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError, Journal
from gpuwarden.repair.known_profiles import known_profiles
from gpuwarden.repair.procedure import Procedure
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.runner import RepairRunner
from gpuwarden.repair.site_programs import PauseFile, ProgramFence, ProgramRebooter

log = logging.getLogger(__name__)

POLL_PERIOD = 0.5
RECOVERY_RETRY = 10.0
# This is within the usual grace period of a container. The next start finishes what is left.
CLOSING_TIMEOUT = 25.0
_SAVE_RETRY = _LAST_SAVE_TIMEOUT = 2.0
_DIGEST_RETRY = 5.0
_PLANNING_TIMEOUT = 20.0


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
        site = _site_parts(settings, clock)
        self._context = context = RepairContext(
            settings.repair,
            settings.host_root,
            settings.simulation,
            clock,
            self._journal,
            ChangeWorker(launcher),
            self._monitor,
            (*parts.fences, *site.fences),
            parts.evictors,
            parts.mig_guards,
            parts.caveats,
        )
        switches = (*site.pause_switches, *parts.pause_switches)
        admission = Admission(settings.repair, parts.limiters, switches)
        self._keeper = keeper = FenceKeeper(context, admission)
        keeper.knows_repairs = lambda: self._journal.is_loaded and not self._must_recover
        procedures: list[Procedure[Any]] = [ResetProcedure(self._count_reset), MigLayoutProcedure()]
        procedures += parts.procedures
        self._runner = runner = RepairRunner(context, procedures, keeper, self._check_code)
        self._automatic = AutoReset(context, runner, keeper, self._at_limit, cycle.repairs.given_up)
        rebooters = (*site.rebooters, *parts.rebooters)
        self._reboot = AutoReboot(context, keeper, rebooters, self._rebooting)
        self._closing = asyncio.Event()
        self._may_have_journal = True
        # The background work sleeps until the journal is opened, which most nodes never need.
        self._is_opening, self._is_open = False, asyncio.Event()
        # Whether a command, or the nvidia-smi of a dead agent, had the lock when this one started.
        self._was_locked = self._must_recover = False
        # Of the files that this process was started from. None while that is unknown.
        self._code_digest: bytes | None = None

    @property
    def knows_fences(self) -> bool:
        """Whether it is known which GPUs an earlier agent has left fenced."""
        return self._journal.is_loaded or not self._may_have_journal

    def statuses(self) -> list[SourceStatus]:
        """Report on the journal and on the fences, but only while they fail."""
        is_down = self._journal.problem and (self._journal.is_unsaved or not self.knows_fences)
        problems = {"repair": self._journal.problem if is_down else ""}
        problems["fence"] = self._cycle.repairs.fences.problem
        return [SourceStatus(name, False, text, None) for name, text in problems.items() if text]

    async def load(self) -> None:
        """Read what an earlier agent has left. Call it before the first worker starts."""
        self._keeper.is_serving = True
        with contextlib.suppress(OSError):
            lock = self._journal.lock
            self._may_have_journal = await in_thread(lambda: lock.was_ever_used, IO_TIMEOUT)
        is_needed = self._may_have_journal or self._context.settings.has_automation
        if is_needed and not self._is_opening:
            self._is_opening = True
            self._was_locked = await self._is_locked_elsewhere() is not False
            self._must_recover = self._was_locked
            if self._was_locked:  # merely opening the driver would make that repair fail
                self._monitor.hold()
            await self._open_journal()

    async def run(self) -> None:
        await asyncio.gather(self._note_code_digest(), self._work_in_background())

    async def keep_fences(self) -> NoReturn:
        await self._is_open.wait()
        await self._keeper.run()

    async def close(self) -> None:
        """Cancel the repair under way, and wait a limited time for its safe end."""
        if not self._closing.is_set():
            self._closing.set()
            self._runner.close()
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
        if isinstance(request, control.CancelRepair):
            return self._cancel(request)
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

        try:
            async with up_to(_PLANNING_TIMEOUT):
                await self._automatic.is_settled.wait()
            await self._journal.catch_up()  # or a write in the background looks like a repair
            return await self._runner.run(request, Requester(say, client.has_left))
        except BusyError as error:
            return control.Finished(False, str(error))

    def _cancel(self, request: control.CancelRepair) -> control.Finished:
        """Raises InputError or ActionError."""
        known = self._monitor.gpus()
        gpus = [find_gpu(name, known) for name in request.gpus] or known
        ended = {*self._runner.cancel(gpus)}
        if self._context.settings.auto_reset:
            ended.update(self._automatic.cancel(gpus))
        texts = [f"the repair of GPU {gpu.index} is cancelled" for gpu in known if gpu in ended]
        if not request.gpus and self._reboot.cancel():
            texts.append("the automatic reboot is cancelled")
        for text in texts:
            log.info("%s by the operator", text)
        return control.Finished(bool(texts), "; ".join(texts) or "no repair is waiting")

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
        must_reload = self._was_locked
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
            elif self._journal.is_in_use:  # an operator's repair can take long
                if knows_health and self._context.settings.auto_reset:
                    self._automatic.review()
            elif self._must_recover or self._runner.has_pending_work:
                pause = await self._recover()
            elif knows_health and not self._closing.is_set():
                await self._act_on_verdicts()
            await self._journal.catch_up()
            if self._journal.is_unsaved:
                pause = max(pause, _SAVE_RETRY)
            await self._clock.sleep(pause)

    async def _act_on_verdicts(self) -> None:
        if self._context.settings.auto_reboot:
            await self._reboot.look()
        if self._context.settings.auto_reset:
            await self._automatic.look()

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
        self._must_recover = False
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

    def _rebooting(self, message: str) -> None:
        log.warning("%s", message)
        self._announce("GPUNodeReboot", message, is_warning=True)

    def _announce(self, reason: str, message: str, *, is_warning: bool) -> None:
        self._cycle.outputs.tell(lambda e: e.report_repair(reason, message, is_warning=is_warning))
        self._health.changed()


def _site_parts(settings: Settings, clock: Clock) -> Parts:
    """Wrap the programs and the file that the options name."""
    repair = settings.repair
    return Parts(
        fences=[ProgramFence(repair.fence_command, repair, clock)] if repair.fence_command else (),
        rebooters=[ProgramRebooter(repair.reboot_command, repair)] if repair.reboot_command else (),
        pause_switches=[PauseFile(repair.pause_file or settings.state_dir / "paused")],
    )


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
