"""The repair work that nobody asks for: recovery from the journal, and automatic resets."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.health.service import HealthService
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError
from gpuwarden.repair.runner import RepairRunner

log = logging.getLogger(__name__)

POLL_PERIOD = 0.5
RECOVERY_RETRY = 10.0
_SAVE_RETRY = 2.0


class RepairLoop:
    """Polls for that work. It stays asleep on a node that has never had a repair."""

    def __init__(
        self,
        context: RepairContext,
        runner: RepairRunner,
        automatic: AutoReset,
        health: HealthService,
        closing: asyncio.Event,
    ) -> None:
        self._context = context
        self._journal = context.journal
        self._runner = runner
        self._automatic = automatic
        self._health = health
        self._closing = closing
        self._is_opening = False
        self._is_open = asyncio.Event()
        # Whether a command, or the nvidia-smi of a dead agent, had the lock when this one started.
        self._was_locked = False
        self._may_have_journal = True

    @property
    def knows_fences(self) -> bool:
        return self._journal.is_loaded or not self._may_have_journal

    async def load(self) -> None:
        """Open the journal if there may be one, or if resets are automatic."""
        with contextlib.suppress(OSError):
            lock = self._journal.lock
            self._may_have_journal = await in_thread(lambda: lock.was_ever_used, IO_TIMEOUT)
        if (self._may_have_journal or self._context.settings.auto_reset) and not self._is_opening:
            self._is_opening = True
            self._was_locked = await self._is_locked_elsewhere() is not False
            if self._was_locked:  # merely opening the driver would make that repair fail
                self._context.monitor.hold()
            await self._load_journal()
            self._is_open.set()

    async def open(self) -> None:
        """Open the journal for the first command, unless `load` has."""
        if not self._is_opening:
            self._is_opening = True
            await self._load_journal()
            self._is_open.set()

    async def run(self, wait_for_gpus: Callable[[], Awaitable[object]]) -> NoReturn:
        await self._is_open.wait()
        # The other process may have changed the journal and the health state.
        must_recover = must_reload = self._was_locked
        if self._was_locked:
            await self._wait_for_the_lock()
            must_reload = not await self._reload_health()
        await wait_for_gpus()
        while True:
            pause = POLL_PERIOD
            if must_reload:
                must_reload = not await self._reload_health()
            if not self._journal.is_loaded:
                await self._load_journal()
            elif (must_recover or self._runner.has_pending_work) and not self._journal.is_in_use:
                must_recover, pause = False, await self._recover()
            elif self._may_reset_automatically and not must_reload:
                await self._automatic.look(self._closing)
            await self._journal.catch_up()
            if self._journal.is_unsaved:
                pause = max(pause, _SAVE_RETRY)
            await self._context.clock.sleep(pause)

    @property
    def _may_reset_automatically(self) -> bool:
        is_on = self._context.settings.auto_reset and not self._closing.is_set()
        return is_on and self._health.tracker.is_restored

    async def _load_journal(self) -> None:
        with contextlib.suppress(ActionError):
            await self._journal.load()
            self._context.show_journal()

    async def _is_locked_elsewhere(self) -> bool | None:
        """Return None if that is unknown, but False on a stalled disk, so that GPUs are read."""
        try:
            return await self._journal.is_locked_elsewhere()
        except ActionError:
            return False if self._journal.is_stalled else None

    async def _wait_for_the_lock(self) -> None:
        """Keep the driver released until the lock is free, or has been unreadable for long."""
        clock = self._context.clock
        deadline = clock.now() + IO_TIMEOUT
        while (is_locked := await self._is_locked_elsewhere()) is not False:
            if is_locked:
                deadline = clock.now() + IO_TIMEOUT
            elif clock.now() > deadline:
                break
            await clock.sleep(POLL_PERIOD)
        if not self._journal.is_in_use:  # else this agent's own repair resumes when it is done
            self._context.monitor.resume()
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
            await self._context.owners.refresh()
            await self._runner.recover()
        except BusyError:
            return POLL_PERIOD
        except ActionError as error:
            log.warning("the agent cannot recover from an interrupted repair yet: %s", error)
        return RECOVERY_RETRY if self._runner.has_pending_work else POLL_PERIOD
