"""Wires up the repairs, and answers the commands that change the node."""

import asyncio
import contextlib
import logging
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from gpuwarden.agent.control import ControlConnection
from gpuwarden.agent.repairs import commands
from gpuwarden.agent.repairs.loop import RepairLoop
from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.agent.repairs.schedulers import RepairSchedulers
from gpuwarden.base.errors import ActionError
from gpuwarden.base.installation import code_digest
from gpuwarden.base.threads import in_thread
from gpuwarden.driver.change_worker import ChangeWorker
from gpuwarden.model import control
from gpuwarden.model.repairs import Result
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError, Journal
from gpuwarden.repair.runner import RepairRunner

if TYPE_CHECKING:
    from gpuwarden.agent.core import Agent

log = logging.getLogger(__name__)

# Within Kubernetes's usual grace period. What is left then, the next start finishes.
CLOSING_TIMEOUT = 25.0
_NODE_ACTIONS = "gpuwarden.integrations.kubernetes.node_actions"
_IMPORT_TIMEOUT = 60.0
_LAST_SAVE_TIMEOUT = 2.0


class RepairService:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        settings, cycle = agent.settings, agent.cycle
        change_worker = ChangeWorker(agent.launcher)
        self._context = RepairContext(
            settings.repair,
            settings.host_root,
            settings.simulation,
            change_worker,
            RepairMonitor(
                cycle,
                settings.devices,
                agent.supervisor,
                change_worker,
                agent.dcgm,
                agent.next_page,
            ),
            RepairSchedulers(settings, agent.sources, lambda: cycle.snapshot, agent.refresh),
        )
        journal = Journal(settings.state_file("repair"), cycle.health.boot_id)
        self._runner = RepairRunner(self._context, journal, self._ended, self._check_code)
        automatic = AutoReset(self._context, self._runner, self._gave_up)
        cycle.repairs.given_up = automatic.given_up
        self._closing = asyncio.Event()
        self.loop = RepairLoop(agent, self._context, self._runner, automatic, self._closing)
        self._requesters: list[Requester] = []

    async def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            for requester in self._requesters:
                requester.gives_up.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._runner.until_idle(), CLOSING_TIMEOUT)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.loop.catch_up(), _LAST_SAVE_TIMEOUT)

    async def answer(
        self, request: control.Command, conversation: ControlConnection
    ) -> control.Reply:
        """Raises InputError or ActionError."""
        await self.loop.open()
        await self._until_gpus_are_known()
        if self._closing.is_set():
            raise ActionError("the agent is stopping; try again")
        if not isinstance(request, control.ShowLayouts):
            await self._agent.cycle.health.need_stored_verdicts()
        if isinstance(request, control.ClearHealth):
            return await commands.clear_health(self._agent.cycle.health, self._runner, request)
        if self._agent.settings.dcgm_only:
            raise ActionError("this agent reads only DCGM, and that takes NVML; run it without")
        if isinstance(request, control.ShowLayouts):
            return await commands.show_layouts(self._context, request)

        def say(text: str) -> None:
            conversation.say(text)
            if not request.dry_run:
                log.info("%s", text.strip())

        requester = Requester(say, conversation.has_left)
        self._requesters.append(requester)
        try:
            if isinstance(request, control.ResetRequest):
                return await self._runner.reset(request, requester)
            assert isinstance(request, control.ApplyLayouts)
            return await self._runner.apply_layouts(request, requester)
        except BusyError as error:
            return control.Finished(False, str(error))
        finally:
            self._requesters.remove(requester)

    async def _until_gpus_are_known(self) -> None:
        agent = self._agent
        await agent.until_gpus_are_known()
        if not self._context.monitor.gpus():
            raise ActionError(f"no GPU is known: {agent.cycle.page.not_ready or 'check --devices'}")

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
        self._agent.outputs.announce(reason, message, is_warning=is_warning)
        self._agent.cycle.health.changed()
