"""Wires up the repairs, and answers the commands that change the node."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from gpuwarden.agent.control import ControlConnection
from gpuwarden.agent.repairs import commands
from gpuwarden.agent.repairs.loop import RepairLoop
from gpuwarden.base.errors import ActionError
from gpuwarden.base.installation import code_digest
from gpuwarden.base.threads import in_thread
from gpuwarden.health.service import HealthService
from gpuwarden.model import control
from gpuwarden.model.repairs import RepairProgress, Result
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError
from gpuwarden.repair.procedure import Procedure
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.runner import RepairRunner

log = logging.getLogger(__name__)

SOURCE = "repair"
# This is within the usual grace period of a container. The next start finishes what is left.
CLOSING_TIMEOUT = 25.0
_LAST_SAVE_TIMEOUT = 2.0
_DIGEST_RETRY = 5.0


class Announce(Protocol):
    """Publishes an event about the node."""

    def __call__(self, reason: str, message: str, *, is_warning: bool) -> None: ...


class RepairService:
    """The agent's repairs. An agent that serves only one command calls neither `load` nor `run`.

    `procedures` are those beyond the built-in ones. `wait_for_gpus` returns once the GPUs are
    listed or cannot be, with the reason for the latter. `has_nvml` is False if only DCGM is read.
    """

    def __init__(
        self,
        context: RepairContext,
        procedures: Sequence[Procedure[Any]],
        health: HealthService,
        progress: RepairProgress,
        announce: Announce,
        wait_for_gpus: Callable[[], Awaitable[str]],
        *,
        has_nvml: bool,
    ) -> None:
        self._context = context
        self._health = health
        self._progress = progress
        self._announce = announce
        self._wait_for_gpus = wait_for_gpus
        self._has_nvml = has_nvml
        built_in = (ResetProcedure(self._count_reset), MigLayoutProcedure())
        self._runner = RepairRunner(context, (*built_in, *procedures), self._check_code)
        automatic = AutoReset(context, self._runner, self._report_giving_up)
        progress.given_up = automatic.given_up
        self._closing = asyncio.Event()
        self._loop = RepairLoop(context, self._runner, automatic, health, self._closing)
        self._requesters: list[Requester] = []
        # Of the files that this process was started from. None while that is unknown.
        self._code_digest: bytes | None = None

    @property
    def knows_fences(self) -> bool:
        """Whether it is known which GPUs an earlier agent has left fenced."""
        return self._loop.knows_fences

    def statuses(self) -> list[SourceStatus]:
        """Report the source `repair` as down while the journal cannot be read, or is behind."""
        journal = self._context.journal
        is_down = journal.problem and (journal.is_unsaved or not self.knows_fences)
        return [SourceStatus(SOURCE, False, journal.problem, None)] if is_down else []

    async def load(self) -> None:
        """Read what an earlier agent has left. Call it before the first worker starts."""
        await self._loop.load()

    async def run(self) -> None:
        """Recover from the journal and reset GPUs automatically, for as long as the agent runs."""
        await asyncio.gather(self._note_code_digest(), self._loop.run(self._wait_for_gpus))

    async def close(self) -> None:
        """Cancel the repair under way, and wait a limited time for its safe end."""
        if not self._closing.is_set():
            self._closing.set()
            for requester in self._requesters:
                requester.cancelled.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._runner.until_idle(), CLOSING_TIMEOUT)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._context.journal.catch_up(), _LAST_SAVE_TIMEOUT)

    async def answer(self, request: control.Command, client: ControlConnection) -> control.Reply:
        """Carry out a command. Raises InputError or ActionError."""
        await self._loop.open()
        problem = await self._wait_for_gpus()
        if not self._context.monitor.gpus():
            raise ActionError(f"the agent knows no GPU: {problem or 'check --devices'}")
        if self._closing.is_set():
            raise ActionError("the agent is stopping; try again")
        if not isinstance(request, control.ShowLayouts):
            await self._health.require_stored_state()
        if isinstance(request, control.ClearHealth):
            return await commands.clear_health(self._health, self._runner, request)
        if not self._has_nvml:
            raise ActionError(
                "this agent reads only DCGM, and this command needs NVML; stop the agent, and run "
                "the command without it"
            )
        if isinstance(request, control.ShowLayouts):
            return await commands.show_layouts(self._context, request)

        def say(text: str) -> None:
            client.say(text)
            if not request.dry_run:
                log.info("%s", text.strip())

        requester = Requester(say, client.has_left)
        self._requesters.append(requester)
        try:
            return await self._runner.run(request, requester)
        except BusyError as error:
            return control.Finished(False, str(error))
        finally:
            self._requesters.remove(requester)

    async def _note_code_digest(self) -> None:
        while not self._code_digest:
            try:
                self._code_digest = await in_thread(code_digest)
            except OSError:
                await self._context.clock.sleep(_DIGEST_RETRY)

    async def _check_code(self) -> None:
        """Refuse a repair after an upgrade in place, since its workers would be the new release."""
        try:
            if self._code_digest and self._code_digest != await in_thread(code_digest, IO_TIMEOUT):
                raise ActionError("gpuwarden was upgraded while this agent ran; restart the agent")
        except OSError as error:
            raise ActionError(
                f"cannot read gpuwarden's own files: {error.strerror}; check their disk"
            ) from error

    def _count_reset(self, result: Result, message: str) -> None:
        self._progress.results[result] += 1
        failed = result is not Result.SUCCESS
        self._announce("GPUResetFailed" if failed else "GPUReset", message, is_warning=failed)
        self._health.changed()

    def _report_giving_up(self, message: str) -> None:
        log.error("%s", message)
        self._announce("GPUResetGivenUp", message, is_warning=True)
        self._health.changed()
