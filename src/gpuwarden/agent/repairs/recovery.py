"""Takes over what an earlier agent, or a command without an agent, has left in the journal."""

import asyncio
import contextlib
import logging

from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.health.service import HealthService
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fence_needs import FenceNeeds
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError
from gpuwarden.repair.runner import RepairRunner

log = logging.getLogger(__name__)

POLL_PERIOD = 0.5
RECOVERY_RETRY = 10.0


class Recovery:
    """Opens the journal, waits for another process's lock, and has its repair ended."""

    def __init__(
        self,
        context: RepairContext,
        monitor: RepairMonitor,
        health: HealthService,
        runner: RepairRunner,
        needs: FenceNeeds,
    ) -> None:
        self._context, self._journal, self._clock = context, context.journal, context.clock
        self._monitor, self._health, self._runner, self._needs = monitor, health, runner, needs
        self._may_have_journal = True
        # The background work sleeps until the journal is opened, which most nodes never need.
        self._is_opening, self.is_open = False, asyncio.Event()
        # Whether a command, or the nvidia-smi of a dead agent, had the lock when this one started.
        # It may have changed the health state as well as the journal.
        self._was_locked = self._must_reload_health = False

    @property
    def knows_fences(self) -> bool:
        """Whether it is known which GPUs an earlier agent has left fenced."""
        return self._journal.is_loaded or not self._may_have_journal

    @property
    def knows_health(self) -> bool:
        return self._health.tracker.is_restored and not self._must_reload_health

    @property
    def is_done(self) -> bool:
        has_work = self._needs.may_lack_repair or self._runner.has_pending_work
        return self._journal.is_loaded and not has_work

    async def load(self) -> None:
        """Open the journal if the node has one or will need one. No worker may run yet."""
        with contextlib.suppress(OSError):
            lock = self._journal.lock
            self._may_have_journal = await in_thread(lambda: lock.was_ever_used, IO_TIMEOUT)
        is_needed = self._may_have_journal or self._context.settings.has_automation
        is_needed |= any(each.is_on for each in self._context.managed_clients)
        if is_needed and not self._is_opening:
            self._is_opening = True
            if await self._is_locked_elsewhere() is not False:
                self._was_locked = self._must_reload_health = self._needs.may_lack_repair = True
                self._monitor.hold()  # merely opening the driver would make that repair fail
            await self._open_journal()
        if self._context.settings.quarantine and not self._may_have_journal:
            # The lock's file makes a later agent look for our fences, whatever its options.
            with contextlib.suppress(ActionError):
                async with self._journal.held():
                    pass

    async def open_journal(self) -> None:
        """Open it, unless that has been tried."""
        if not self._is_opening:
            await self._open_journal()

    async def wait_for_the_lock(self) -> None:
        """Keep the driver released until the lock is free, or has been unreadable for long."""
        if not self._was_locked:
            return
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
        await self._reload_health()

    async def advance(self) -> float:
        """Do whatever is left, if anything. Returns the pause before the next call."""
        await self._reload_health()
        if not self._journal.is_loaded:
            await self._open_journal()
        elif not (self.is_done or self._journal.is_in_use):
            return await self._recover()
        return POLL_PERIOD

    async def _open_journal(self) -> None:
        self._is_opening = True
        with contextlib.suppress(ActionError):
            await self._journal.load()
            self._context.show_journal()
        self.is_open.set()

    async def _is_locked_elsewhere(self) -> bool | None:
        """Return None if that is unknown, but False on a stalled disk, so that GPUs are read."""
        try:
            return await self._journal.is_locked_elsewhere()
        except ActionError:
            return False if self._journal.is_stalled else None

    async def _reload_health(self) -> None:
        if self._must_reload_health:
            with contextlib.suppress(OSError):
                await self._health.reload()
                self._must_reload_health = False

    async def _recover(self) -> float:
        try:
            # Reading it later would undo what the recovery finds or clears.
            await self._health.require_stored_state()
            await self._monitor.refresh_owners()
            await self._runner.recover()
        except BusyError:
            return POLL_PERIOD
        except ActionError as error:
            log.warning("the agent cannot recover from an interrupted repair yet: %s", error)
        self._needs.may_lack_repair = False
        return RECOVERY_RETRY if self._runner.has_pending_work else POLL_PERIOD
