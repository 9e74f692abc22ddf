"""The repair work that nobody asks for: recovery from the journal, and automatic resets."""

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING, NoReturn

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.cleanup import show
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError
from gpuwarden.repair.runner import RepairRunner

if TYPE_CHECKING:
    from gpuwarden.agent.core import Agent

log = logging.getLogger(__name__)

SOURCE = "repair"
LOOK_PERIOD = 0.5
RECOVERY_RETRY = 10.0
_SAVE_RETRY = 2.0


class RepairLoop:
    def __init__(
        self,
        agent: "Agent",
        context: RepairContext,
        runner: RepairRunner,
        automatic: AutoReset,
        closing: asyncio.Event,
    ) -> None:
        self._agent = agent
        self._context = context
        self._runner = runner
        self._journal = runner.journal
        self._automatic = automatic
        self._closing = closing
        self._is_open = False
        # Whether a command, or the nvidia-smi of an agent that died, was at work at our start.
        self._is_occupied = False
        # Whether an earlier agent may have left a journal.
        self._may_have_journal = True

    @property
    def knows_fences(self) -> bool:
        return self._journal.is_loaded or not self._may_have_journal

    def statuses(self) -> list[SourceStatus]:
        """There is one only while the journal cannot be read, or is behind."""
        journal = self._journal
        is_down = journal.problem and (journal.is_unsaved or not self.knows_fences)
        return [SourceStatus(SOURCE, False, journal.problem, None)] if is_down else []

    async def start(self) -> None:
        """Open if there is a journal or are automatic resets; else the first command does."""
        with contextlib.suppress(OSError):
            lock = self._journal.lock
            self._may_have_journal = await in_thread(lambda: lock.was_ever_used, IO_TIMEOUT)
        if self._may_have_journal or self._agent.settings.repair.auto_reset:
            await self.open(is_start=True)

    async def open(self, *, is_start: bool = False) -> None:
        """Read the journal, then begin to finish what it has, and to reset automatically."""
        agent = self._agent
        if self._is_open:
            return
        self._is_open = True
        if is_start:
            self._is_occupied = await self._is_locked_elsewhere() is not False
        if self._is_occupied:
            agent.supervisor.hold()
        await self._load_journal()
        if not agent.is_oneshot:
            agent.tasks.supervise(SOURCE, self._run)

    @property
    def _may_reset_automatically(self) -> bool:
        knows_verdicts = self._agent.cycle.health.tracker.is_restored
        return (
            self._agent.settings.repair.auto_reset and knows_verdicts and not self._closing.is_set()
        )

    async def _load_journal(self) -> None:
        with contextlib.suppress(ActionError):
            await self._journal.load()
            show(self._context, self._journal)

    async def catch_up(self) -> None:
        """Save a journal that is behind, or the next agent would redo a repair that has ended."""
        if self._journal.is_unsaved:
            with contextlib.suppress(ActionError):
                await self._journal.catch_up()

    async def _is_locked_elsewhere(self) -> bool | None:
        """None when that cannot be told now. A stalled disk must not keep the GPUs unread."""
        try:
            return await self._journal.is_locked_elsewhere()
        except ActionError:
            return False if self._journal.is_stalled else None

    async def _run(self) -> NoReturn:
        is_outdated, must_recover = False, self._is_occupied
        if self._is_occupied:
            await self._await_the_other_process()
            is_outdated = not await self._reload_verdicts()
        await self._agent.until_gpus_are_known()
        while True:
            pause = LOOK_PERIOD
            if is_outdated:
                is_outdated = not await self._reload_verdicts()
            if not self._journal.is_loaded:
                await self._load_journal()
            elif (must_recover or self._runner.has_pending_work) and not self._journal.is_in_use:
                must_recover, pause = False, await self._recover()
            elif self._may_reset_automatically and not is_outdated:
                await self._automatic.look(self._closing)
            if self._journal.is_unsaved:
                await self.catch_up()
                pause = max(pause, _SAVE_RETRY * self._journal.is_unsaved)
            await asyncio.sleep(pause)

    async def _await_the_other_process(self) -> None:
        """Keep the driver released until the lock is free, or has long been out of reach."""
        deadline = time.monotonic() + IO_TIMEOUT
        while (is_locked := await self._is_locked_elsewhere()) is not False:
            if is_locked:
                deadline = time.monotonic() + IO_TIMEOUT
            elif time.monotonic() > deadline:
                break
            await asyncio.sleep(LOOK_PERIOD)
        if not self._journal.is_in_use:  # else our own repair resumes when it is done
            self._agent.supervisor.resume()
        self._is_occupied = False

    async def _reload_verdicts(self) -> bool:
        try:
            await self._agent.cycle.health.reload()
        except OSError:
            return False
        return True

    async def _recover(self) -> float:
        try:
            await self._agent.refresh()
            await self._runner.recover()
        except BusyError:
            return LOOK_PERIOD
        except ActionError as error:
            log.warning("an interrupted repair has to wait: %s", error)
        return RECOVERY_RETRY if self._runner.has_pending_work else LOOK_PERIOD
