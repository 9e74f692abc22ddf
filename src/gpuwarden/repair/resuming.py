"""Resumes the managed clients after a repair, and whenever it finds them paused without one."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.model.fencing import Verdict
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fence_keeper import LONGEST_PAUSE, REVIEW_PERIOD, FenceKeeper
from gpuwarden.repair.fence_needs import forgotten_by_plugin
from gpuwarden.repair.journal import BusyError

log = logging.getLogger(__name__)

_POLL_PERIOD = 1.0
# How long the recovery from a crash may take to begin, before the clients are resumed without it.
RECOVERY_TIMEOUT = 60.0


def _uuids(verdicts: Iterable[Verdict]) -> set[str]:
    return {each.gpu.uuid for each in verdicts if each.gpu and each.gpu.uuid}


class ClientResumer:
    """Ends the pause of the managed clients. Its coroutines raise nothing.

    A device plugin that starts anew offers every GPU. So before the clients are resumed, the
    unhealthy GPUs that it may have withdrawn are fenced, and noted in the journal to stay so.
    """

    def __init__(self, context: RepairContext, keeper: FenceKeeper) -> None:
        self._context, self._journal, self._keeper = context, context.journal, keeper
        self._backoff, self._due = Backoff(_POLL_PERIOD, LONGEST_PAUSE), -math.inf
        self._has_resumed = False

    async def resume(self, say: Callable[[str], None]) -> list[str]:
        """Resume what the journal says may be paused, and return the errors. It needs the lock."""
        state = self._journal.state
        if not state.has_paused_clients:
            return []
        errors = await self._fence_and_resume(say)
        # Until the verdicts are known, each that turns up counts as forgotten by the plugin.
        if not errors and self._context.monitor.knows_verdicts:
            state.kept_fenced = sorted(_uuids(forgotten_by_plugin(self._context)))
            state.has_paused_clients, state.all_offered_until = False, None
            await self._journal.save_if_possible()
            for gpu in self._context.monitor.gpus():
                if gpu.uuid in state.kept_fenced:
                    say(f"    GPU {gpu.index} is unhealthy, and stays fenced until it is healthy")
        return errors

    async def let_clients_in(self) -> None:
        """After `resume` and the end of the repair's own fence, adapt a fence that is left."""
        if self._has_resumed:
            self._has_resumed = False
            if await self._review() is not None:
                await self._keeper.compare()

    async def run(self) -> None:
        """Undo a pause that a crash, an outage or a late write has left, ever more seldom."""
        context, journal, clock = self._context, self._journal, self._context.clock
        is_on = any(each.is_on for each in context.managed_clients)
        recovery_deadline = clock.now() + RECOVERY_TIMEOUT
        while is_on or not journal.is_loaded or self._has_entries:
            awaits_recovery = journal.state.repair and clock.now() < recovery_deadline
            if not (journal.is_in_use or awaits_recovery):
                await self._forget_the_healthy()
                if (is_on or self._has_entries) and clock.now() >= self._due:
                    await self._look()
                    longest = 2 * REVIEW_PERIOD if journal.state.has_paused_clients else math.inf
                    self._due = clock.now() + min(self._backoff.next(), longest)
            await clock.sleep(_POLL_PERIOD)

    @property
    def _has_entries(self) -> bool:
        return self._journal.state.has_paused_clients or bool(self._journal.state.kept_fenced)

    def _unhealthy(self) -> set[str]:
        return _uuids(self._context.monitor.verdicts())

    async def _fence_and_resume(self, say: Callable[[str], None]) -> list[str]:
        await self._keeper.compare()
        errors = []
        for each in self._context.managed_clients:
            say(f"    resume {each.title}")
            try:
                await each.resume()
            except ActionError as error:
                errors.append(
                    f"{each.title} are still paused, and the agent will try again: {error}"
                )
            else:  # a pause that has timed out may still land
                self._backoff.reset()
        self._has_resumed, self._due = True, -math.inf
        return errors

    async def _review(self) -> bool | None:
        """Return whether any clients are paused, or None if that is unknown."""
        try:
            return any([await each.review() for each in self._context.managed_clients])
        except ActionError as error:
            log.debug("cannot tell whether clients of the driver are paused: %s", error)
            return None

    async def _look(self) -> None:
        journal, is_paused = self._journal, await self._review()
        can_finish = journal.state.has_paused_clients and self._context.monitor.knows_verdicts
        if is_paused is None or not (is_paused or can_finish):
            return
        try:
            async with journal.held():
                journal.state.has_paused_clients = True
                await journal.save_if_possible()
                errors = await self.resume(lambda _: None)
        except BusyError:
            return
        except ActionError:
            if journal.is_in_use or not is_paused:
                return
            # No repair can run while the disk fails. The state must not be saved over the file,
            # which may never have been read.
            journal.state.has_paused_clients = True
            errors = await self._fence_and_resume(lambda _: None)
        if errors:
            log.warning("%s", ". ".join(errors))
        elif is_paused:
            log.info("the agent has resumed the driver's clients that a repair had left paused")
        await self.let_clients_in()

    async def _forget_the_healthy(self) -> None:
        """Drop the GPUs that are healthy again, since the plugin sees their next fault itself."""
        journal, kept = self._journal, self._journal.state.kept_fenced
        if kept and self._context.monitor.knows_verdicts and not self._unhealthy() >= set(kept):
            with contextlib.suppress(ActionError):
                async with journal.held():
                    state = journal.state
                    state.kept_fenced = sorted(self._unhealthy().intersection(state.kept_fenced))
                    await journal.save_if_possible()
