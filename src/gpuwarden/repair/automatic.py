"""Resets a GPU whose verdict calls for it, a few times a day at most."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.model.control import ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.journal import BusyError
from gpuwarden.repair.runner import RepairRunner
from gpuwarden.repair.target_state import holders

log = logging.getLogger(__name__)

DAY = 86_400.0
# A worse fault may follow the first, and one slow reading counts as a hang.
SETTLING, HANG_SETTLING = 2.0, 60.0
FAILURE_PAUSE = 300.0


class AutoReset:
    """`gave_up` hears of each GPU that reaches its limit."""

    def __init__(
        self,
        context: RepairContext,
        runner: RepairRunner,
        gave_up: Callable[[str], None],
        wall: Callable[[], float] = time.time,
    ) -> None:
        # The UUIDs of the GPUs that need a reset and get none.
        self.given_up: set[str] = set()
        self._context = context
        self._runner = runner
        self._gave_up = gave_up
        self._wall = wall
        self._paused_until: dict[str, float] = {}

    async def look(self, stopping: asyncio.Event) -> None:
        """Repair at most one GPU."""
        limit = self._context.settings.auto_reset_limit
        needy = [gpu for gpu in self._context.monitor.gpus() if self._needs_reset(gpu)]
        spent = [gpu for gpu in needy if len(self._recent(gpu)) >= limit]
        for gpu in (each for each in spent if each.uuid not in self.given_up):
            self._gave_up(
                f"{gpu.title} needs a reset, and has had its {limit} automatic ones in a day; "
                "have it checked, or run 'gpuwarden reset'"
            )
        self.given_up.intersection_update(gpu.uuid for gpu in spent)
        self.given_up.update(gpu.uuid for gpu in spent)
        if due := [gpu for gpu in needy if gpu not in spent and self._is_due(gpu)]:
            await self._reset(due[0], stopping)

    def _needs_reset(self, gpu: Gpu) -> bool:
        issues = [each for each in self._context.monitor.issues(gpu) if each.action.is_fatal]
        return all(each.action is Action.RESET for each in issues) and any(
            abs(self._wall() - each.since) >= (HANG_SETTLING if each.reason == "hung" else SETTLING)
            for each in issues
        )

    def _is_due(self, gpu: Gpu) -> bool:
        context = self._context
        # Our plugin keeps new pods off it anyway, so waiting would only use up an attempt.
        can_wait = not context.settings.auto_reset_evict and not context.schedulers.needed_fences(
            with_dra=False
        )
        if can_wait and holders(context.monitor.devices(gpu)):
            return False
        return time.monotonic() >= self._paused_until.get(gpu.uuid, -math.inf)

    def _recent(self, gpu: Gpu) -> list[float]:
        attempts = self._runner.journal.state.attempts.get(gpu.uuid, ())
        return [moment for moment in attempts if abs(self._wall() - moment) < DAY]

    async def _reset(self, gpu: Gpu, stopping: asyncio.Event) -> None:
        def count() -> None:
            # It reaches the disk with the repair's first step.
            self._runner.journal.state.attempts[gpu.uuid] = [*self._recent(gpu), self._wall()]

        def say(text: str) -> None:
            log.info("automatic reset of GPU %d: %s", gpu.index, text.strip())

        request = ResetRequest((gpu.uuid,), evict=self._context.settings.auto_reset_evict)
        # Paused beforehand, so that a bug is not run into again at once either.
        self._paused_until[gpu.uuid] = time.monotonic() + FAILURE_PAUSE
        try:
            finished = await self._runner.reset(request, Requester(say, stopping), count)
        except BusyError:
            del self._paused_until[gpu.uuid]
        except (ActionError, InputError) as error:
            log.warning("%s is not reset automatically: %s", gpu.title, error)
        else:
            pause = 0.0 if finished.succeeded else FAILURE_PAUSE
            self._paused_until[gpu.uuid] = time.monotonic() + pause
