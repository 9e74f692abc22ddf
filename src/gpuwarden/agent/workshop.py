"""All that changes the node: the commands of the control socket, and automatic repairs."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from gpuwarden.agent import commands
from gpuwarden.agent.control import Conversation
from gpuwarden.agent.monitor import RepairMonitor
from gpuwarden.agent.schedulers import RepairSchedulers
from gpuwarden.driver.surgeon import Surgeon
from gpuwarden.host.installation import code_digest
from gpuwarden.host.threads import in_thread
from gpuwarden.model import control
from gpuwarden.model.errors import ActionError
from gpuwarden.model.repairs import Result
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.ending import show
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError, Journal
from gpuwarden.repair.ports import Audience, World
from gpuwarden.repair.repairer import Repairer

if TYPE_CHECKING:
    from gpuwarden.agent.core import Agent

log = logging.getLogger(__name__)

SOURCE = "repair"
LOOK_PERIOD = 0.5
RECOVERY_RETRY = 10.0
# Within Kubernetes's usual grace period. What is left then, the next start finishes.
CLOSING_PATIENCE = 25.0
_NODE_ACTIONS = "gpuwarden.kubernetes.node_actions"
_IMPORT_TIMEOUT = 60.0
_SAVE_RETRY = 2.0
_LAST_SAVE_TIMEOUT = 2.0


class Workshop:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        settings, cycle = agent.settings, agent.cycle
        surgeon = Surgeon(agent.plan)
        self._world = World(
            settings.repair,
            settings.host_root,
            settings.simulation,
            surgeon,
            RepairMonitor(
                cycle, settings.devices, agent.supervisor, surgeon, agent.dcgm, agent.next_page
            ),
            RepairSchedulers(settings, agent.sources, lambda: cycle.snapshot, agent.refresh),
        )
        self._journal = Journal(settings.state_file("repair"), cycle.health.boot_id)
        self._repairer = Repairer(self._world, self._journal, self._ended, self._check_code)
        self._automatic = AutoReset(self._world, self._repairer, self._gave_up)
        cycle.repairs.given_up = self._automatic.given_up
        self._closing = asyncio.Event()
        self._audiences: list[Audience] = []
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
            await self._open(is_start=True)

    async def _open(self, *, is_start: bool = False) -> None:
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
        if not agent.visiting:
            agent.tasks.supervise(SOURCE, self._keep_order)

    async def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            for audience in self._audiences:
                audience.gives_up.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._repairer.until_idle(), CLOSING_PATIENCE)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._catch_up(), _LAST_SAVE_TIMEOUT)

    async def answer(self, request: control.Order, conversation: Conversation) -> control.Reply:
        """Raises InputError or ActionError."""
        await self._open()
        await self._until_gpus_are_known()
        if self._closing.is_set():
            raise ActionError("the agent is stopping; try again")
        if not isinstance(request, control.ShowLayouts):
            await self._agent.cycle.health.need_stored_verdicts()
        if isinstance(request, control.ClearHealth):
            return await commands.clear_health(self._agent.cycle.health, self._repairer, request)
        if self._agent.settings.dcgm_only:
            raise ActionError("this agent reads only DCGM, and that takes NVML; run it without")
        if isinstance(request, control.ShowLayouts):
            return await commands.show_layouts(self._world, request)

        def say(text: str) -> None:
            conversation.say(text)
            if not request.dry_run:
                log.info("%s", text.strip())

        audience = Audience(say, conversation.has_left)
        self._audiences.append(audience)
        try:
            if isinstance(request, control.Reset):
                return await self._repairer.reset(request, audience)
            return await self._repairer.apply_layouts(request, audience)
        except BusyError as error:
            return control.Finished(False, str(error))
        finally:
            self._audiences.remove(audience)

    async def _until_gpus_are_known(self) -> None:
        agent = self._agent
        await agent.until_gpus_are_known()
        if not self._world.monitor.gpus():
            raise ActionError(f"no GPU is known: {agent.cycle.page.not_ready or 'check --devices'}")

    @property
    def _may_reset_automatically(self) -> bool:
        knows_verdicts = self._agent.cycle.health.judge.is_restored
        return (
            self._agent.settings.repair.auto_reset and knows_verdicts and not self._closing.is_set()
        )

    async def _load_journal(self) -> None:
        with contextlib.suppress(ActionError):
            await self._journal.load()
            show(self._world, self._journal)

    async def _catch_up(self) -> None:
        """A journal that is behind would have the next agent redo a repair that has ended."""
        if self._journal.is_unsaved:
            with contextlib.suppress(ActionError):
                await self._journal.catch_up()

    async def _is_locked_elsewhere(self) -> bool | None:
        """None when that cannot be told now. A stalled disk must not keep the GPUs unread."""
        try:
            return await self._journal.is_locked_elsewhere()
        except ActionError:
            return False if self._journal.is_stalled else None

    async def _check_code(self) -> None:
        """Refuse a repair after an upgrade in place, since its workers would be the new release."""
        agent = self._agent
        try:
            if agent.code_digest and agent.code_digest != await in_thread(code_digest, IO_TIMEOUT):
                raise ActionError("gpuwarden was upgraded while this agent ran; restart the agent")
            if agent.settings.kubernetes.has_api:  # too large to load for those who never repair
                await in_thread(partial(import_module, _NODE_ACTIONS), _IMPORT_TIMEOUT)
        except OSError as error:
            raise ActionError(
                f"cannot read gpuwarden's own files: {error.strerror}; check their disk"
            ) from error

    async def _keep_order(self) -> NoReturn:
        is_outdated, must_recover = False, self._is_occupied
        if self._is_occupied:
            await self._await_the_other_process()
            is_outdated = not await self._reload_verdicts()
        with contextlib.suppress(ActionError):
            await self._until_gpus_are_known()
        while True:
            pause = LOOK_PERIOD
            if is_outdated:
                is_outdated = not await self._reload_verdicts()
            if not self._journal.is_loaded:
                await self._load_journal()
            elif (must_recover or self._repairer.has_loose_ends) and not self._journal.is_in_use:
                must_recover, pause = False, await self._recover()
            elif self._may_reset_automatically and not is_outdated:
                await self._automatic.look(self._closing)
            if self._journal.is_unsaved:
                await self._catch_up()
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
            await self._repairer.recover()
        except BusyError:
            return LOOK_PERIOD
        except ActionError as error:
            log.warning("an interrupted repair has to wait: %s", error)
        return RECOVERY_RETRY if self._repairer.has_loose_ends else LOOK_PERIOD

    def _ended(self, result: Result, message: str) -> None:
        self._agent.cycle.repairs.results[result] += 1
        succeeded = result is Result.SUCCESS
        log.log(logging.INFO if succeeded else logging.WARNING, "%s", message)
        self._announce(
            "GPUReset" if succeeded else "GPUResetFailed", message, is_warning=not succeeded
        )

    def _gave_up(self, message: str) -> None:
        log.error("%s", message)
        self._announce("GPUResetGivenUp", message, is_warning=True)

    def _announce(self, reason: str, message: str, *, is_warning: bool) -> None:
        self._agent.outlets.announce(reason, message, is_warning=is_warning)
        self._agent.cycle.health.changed()
