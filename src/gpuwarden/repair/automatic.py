"""Resets a GPU whose health issues call for it, a few times a day at most."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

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
# How old an issue must be, since a worse fault may follow it, and a hang may end by itself.
MIN_AGE, MIN_TRANSIENT_AGE = 2.0, 60.0
FAILURE_PAUSE = 300.0


@dataclass
class AutoReset:
    """Decides on automatic resets. `on_limit` is told of each GPU that reaches its daily limit."""

    context: RepairContext
    runner: RepairRunner
    on_limit: Callable[[str], None]
    # The UUIDs of the GPUs that need a reset and have reached the limit.
    given_up: set[str]
    _paused_until: dict[str, float] = field(default_factory=dict)

    async def look(self, stopping: asyncio.Event) -> None:
        """Reset at most one GPU that is due."""
        limit = self.context.settings.auto_reset_limit
        faulty = [gpu for gpu in self.context.monitor.gpus() if self._needs_reset(gpu)]
        at_limit = [gpu for gpu in faulty if len(self._recent_attempts(gpu)) >= limit]
        for gpu in (each for each in at_limit if each.uuid not in self.given_up):
            self.on_limit(
                f"{gpu.title} needs a reset, but has reached its limit of {limit} automatic resets "
                "a day; have it checked, or run 'gpuwarden reset'"
            )
        self.given_up.clear()
        self.given_up.update(gpu.uuid for gpu in at_limit)
        node_issues = self.context.monitor.node_issues()
        if any(each.stops_auto_reset and each.action.is_fatal for each in node_issues):
            return
        if due := [gpu for gpu in faulty if gpu not in at_limit and self._is_due(gpu)]:
            await self._reset(due[0], stopping)

    def _needs_reset(self, gpu: Gpu) -> bool:
        issues = [each for each in self.context.monitor.issues(gpu) if each.action.is_fatal]
        now = self.context.clock.wall()
        return all(each.action is Action.RESET for each in issues) and any(
            abs(now - e.since) >= (MIN_TRANSIENT_AGE if e.is_transient else MIN_AGE) for e in issues
        )

    def _is_due(self, gpu: Gpu) -> bool:
        context = self.context
        # If no fence is needed, starting before the owners have left would only use up an attempt.
        is_fence_needed = any(fence.is_needed([gpu]) for fence in context.fences)
        may_start_early = context.settings.auto_reset_evict or is_fence_needed
        if not may_start_early and holders(context.monitor.devices(gpu)):
            return False
        return self.context.clock.now() >= self._paused_until.get(gpu.uuid, -math.inf)

    def _recent_attempts(self, gpu: Gpu) -> list[float]:
        attempts = self.context.journal.state.attempts.get(gpu.uuid, ())
        return [moment for moment in attempts if abs(self.context.clock.wall() - moment) < DAY]

    async def _reset(self, gpu: Gpu, stopping: asyncio.Event) -> None:
        def count_attempt() -> None:
            # It reaches the disk with the repair's first stage.
            attempts = self.context.journal.state.attempts
            attempts[gpu.uuid] = [*self._recent_attempts(gpu), self.context.clock.wall()]

        def say(text: str) -> None:
            log.info("automatic reset of GPU %d: %s", gpu.index, text.strip())

        request = ResetRequest((gpu.uuid,), evict=self.context.settings.auto_reset_evict)
        # Set beforehand, so that a bug is not run into again at once either.
        self._paused_until[gpu.uuid] = self.context.clock.now() + FAILURE_PAUSE
        try:
            finished = await self.runner.run(request, Requester(say, stopping, count_attempt))
        except BusyError:
            del self._paused_until[gpu.uuid]
        except (ActionError, InputError) as error:
            log.warning("%s is not reset automatically: %s", gpu.title, error)
        else:
            pause = 0.0 if finished.succeeded else FAILURE_PAUSE
            self._paused_until[gpu.uuid] = self.context.clock.now() + pause
