"""Resets a GPU whose health issues call for it, a few times a day at most."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from gpuwarden.base.durations import DAY
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.model.cluster import Phase, RepairAction, RepairSpec
from gpuwarden.model.control import Finished, ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import Scope
from gpuwarden.model.health import Action
from gpuwarden.model.repairs import WAS_CANCELLED, Result
from gpuwarden.model.tracking import TrackedRepair
from gpuwarden.repair.context import RepairContext, Requester, StopError, without_repeats
from gpuwarden.repair.evictions import Evictions
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.idle_wait import HeldBackError
from gpuwarden.repair.journal import BusyError
from gpuwarden.repair.runner import NotIdleError, RepairRunner
from gpuwarden.repair.target_state import holders

log = logging.getLogger(__name__)

# How old an issue must be, since a worse fault may follow it, and a hang may end by itself.
MIN_AGE, MIN_TRANSIENT_AGE = 2.0, 60.0
FAILURE_PAUSE = 300.0
# Between looks at the processes on a GPU without an owner, or at the fleet's limit.
RETRY_PAUSE = 10.0


class AutoReset:
    """Decides on automatic resets. `on_limit` is told of each GPU that reaches its daily limit.

    Under --quarantine a GPU waits here, fenced, so that its wait keeps no other repair out.
    """

    def __init__(
        self,
        context: RepairContext,
        runner: RepairRunner,
        keeper: FenceKeeper,
        on_limit: Callable[[str], None],
        given_up: set[str],
    ) -> None:
        """`given_up` gets the UUIDs of the GPUs that need a reset and have reached the limit."""
        self._context, self._runner, self._keeper = context, runner, keeper
        self._on_limit, self._given_up = on_limit, given_up
        # Set except while a reset is being planned, which keeps other repairs out for a moment.
        self.is_settled = asyncio.Event()
        self.is_settled.set()
        # All times here are monotonic, since the wall clock can be set. The keys are UUIDs.
        self._first_seen: dict[tuple[str, str], float] = {}
        self._paused_until: dict[str, float] = {}
        self._own_attempts: dict[str, list[float]] = defaultdict(list)
        self._cancelled: set[str] = set()
        self._under_way: list[Gpu] = []
        self._waiting: dict[Gpu, str] = {}
        self._evictions: dict[str, Evictions] = {}
        # One for each GPU that is to be reset. It lasts until an attempt has changed the GPU.
        self._tracked: dict[Gpu, TrackedRepair] = {}
        # Given each new one, if something shows them.
        self.on_tracked: Callable[[TrackedRepair], None] = lambda _: None

    def review(self) -> list[Gpu]:
        """List the GPUs that are to be reset, and have them fenced under --quarantine."""
        context = self._context
        self._note_issues()
        faulty = [gpu for gpu in context.monitor.gpus() if self._needs_reset(gpu)]
        self._cancelled |= {gpu.uuid for gpu, e in self._tracked.items() if e.has_left.is_set()}
        self._cancelled &= {uuid for uuid, _ in self._first_seen}
        at_limit = [gpu for gpu in faulty if self._is_at_limit(gpu)]
        # An operator's repair may still cure one.
        self._give_up_on([gpu for gpu in at_limit if gpu not in self._runner.gpus_under_way])
        wanted = [gpu for gpu in faulty if gpu not in at_limit and gpu.uuid not in self._cancelled]
        wanted = [] if self._node_blocker() else wanted
        if context.settings.quarantine:
            self._keeper.needs.awaiting_reset = wanted
        else:
            self._keeper.needs.is_reset_due = bool(wanted)
        for gpu in self._waiting.keys() - set(wanted):
            self._wait_for(gpu, None)
        for gpu in self._tracked.keys() - {*wanted, *self._under_way}:
            cause = "it has reached its limit" if gpu in at_limit else self._why_unwanted(gpu)
            self._tracked.pop(gpu).finish(Phase.CANCELLED, f"GPU {gpu.index} is not reset: {cause}")
        for gpu in (each for each in wanted if each not in self._tracked):
            self._track(gpu)
        return wanted

    async def look(self) -> None:
        """Reset at most one GPU that is due."""
        for gpu in self.review():
            if await self._is_due(gpu):
                await self._reset(gpu)
                self.review()
                return

    def cancel(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Leave GPUs alone until their verdict ends. Returns those that were to be reset."""
        # One that is under way may not be wanted at this moment, and be so again later.
        known = self.review() + self._under_way
        wanted = [gpu for gpu in gpus if gpu in known]
        self._cancelled.update(gpu.uuid for gpu in wanted)
        self.review()
        return wanted

    def _is_at_limit(self, gpu: Gpu) -> bool:
        """Whether the GPU's attempts of the last day are used up, and the last one has ended."""
        is_trying = gpu in self._under_way and gpu in self._runner.gpus_under_way
        return self._attempt_count(gpu) >= self._context.settings.auto_reset_limit and not is_trying

    def _give_up_on(self, gpus: Sequence[Gpu]) -> None:
        """Show just these GPUs as given up, and announce the new ones."""
        limit = self._context.settings.auto_reset_limit
        for gpu in (each for each in gpus if each.uuid not in self._given_up):
            self._on_limit(
                f"{gpu.title} needs a reset, but has reached its limit of {limit} automatic resets "
                f"a day; have it checked, or run 'gpuwarden reset {gpu.index}'"
            )
        self._given_up.clear()
        self._given_up.update(gpu.uuid for gpu in gpus)

    def _track(self, gpu: Gpu) -> None:
        context = self._context
        spec = RepairSpec(
            node_name="",
            action=RepairAction.RESET,
            gpus=(str(gpu.index),),
            evict=context.settings.auto_reset_evict,
            automatic=True,
        )
        reasons = ", ".join(each.reason for each in context.monitor.issues(gpu))
        self._tracked[gpu] = tracked = TrackedRepair.of(spec)
        tracked.say(f"{gpu.title} has {reasons}.")
        self.on_tracked(tracked)

    def _why_unwanted(self, gpu: Gpu) -> str | None:
        if gpu.uuid in self._cancelled:
            return WAS_CANCELLED
        if reason := self._node_blocker():
            return f"the node has {reason}"
        if self._needs_reset(gpu):
            return None
        issues = (each for each in self._context.monitor.issues(gpu) if each.action.is_fatal)
        graver = next((each.reason for each in issues if each.action is not Action.RESET), None)
        return f"a reset does not cure {graver}" if graver else "it no longer needs a reset"

    def _note_issues(self) -> None:
        """Note when each fatal issue was first seen, and forget those that have ended."""
        monitor, now = self._context.monitor, self._context.clock.now()
        self._first_seen = {
            (gpu.uuid, issue.reason): self._first_seen.get((gpu.uuid, issue.reason), now)
            for gpu in monitor.gpus()
            for issue in monitor.issues(gpu)
            if issue.action.is_fatal
        }

    def _needs_reset(self, gpu: Gpu) -> bool:
        issues = [each for each in self._context.monitor.issues(gpu) if each.action.is_fatal]
        now = self._context.clock.now()
        return all(each.action is Action.RESET for each in issues) and any(
            now - self._first_seen.get((gpu.uuid, each.reason), now)
            >= (MIN_TRANSIENT_AGE if each.is_transient else MIN_AGE)
            for each in issues
        )

    def _node_blocker(self) -> str | None:
        """Name an issue of the node that stops automatic resets, if there is one."""
        issues = self._context.monitor.node_issues()
        return next((e.reason for e in issues if e.stops_auto_reset and e.action.is_fatal), None)

    async def _is_due(self, gpu: Gpu) -> bool:
        """Whether to begin the reset now. If not, show what it waits for, and evict if allowed."""
        context, settings = self._context, self._context.settings
        devices = context.monitor.devices(gpu)
        is_too_soon = context.clock.now() < self._paused_until.get(gpu.uuid, -math.inf)
        if not settings.quarantine:
            if is_too_soon or settings.auto_reset_evict or not holders(devices):
                return not is_too_soon
            # If no fence is needed, starting before the owners have left would gain nothing.
            if any([await fence.is_needed(Scope((gpu,))) for fence in context.fences]):
                return True
            if tracked := self._tracked.get(gpu):
                tracked.wait_for(holders(devices)[0])
            return False
        comparison = await self._keeper.compare_if_due()
        if comparison.held_back and comparison.held_back.stops_repairs:
            self._wait_for(gpu, comparison.held_back.text, is_fenced=False)
        elif obstacles := [*comparison.errors.values(), *holders(devices)]:
            self._wait_for(gpu, obstacles[0])
            if settings.auto_reset_evict and not comparison.errors:
                await self._evict(gpu)
        else:
            return not is_too_soon
        return False

    async def _evict(self, gpu: Gpu) -> None:
        context = self._context
        # An eviction cannot be undone, and the fences may have taken a while.
        if gpu in self.review() and self._keeper.admission.is_paused is False:
            evictions = self._evictions.setdefault(gpu.uuid, Evictions(context, self._say_of(gpu)))
            await evictions.evict(context.monitor.devices(gpu))

    def _wait_for(self, gpu: Gpu, obstacle: str | None, *, is_fenced: bool = True) -> None:
        if obstacle is None:
            self._waiting.pop(gpu, None)
            self._evictions.pop(gpu.uuid, None)
        elif obstacle != self._waiting.get(gpu):
            self._waiting[gpu] = obstacle
            _log(gpu, f"waiting: {obstacle}")
        if obstacle and gpu in self._tracked:
            self._tracked[gpu].wait_for(obstacle)
        self._context.monitor.show_waiting([gpu], obstacle, is_fenced=is_fenced)

    def _say_of(self, gpu: Gpu) -> Callable[[str], None]:
        write_to_log = without_repeats(partial(_log, gpu))

        def say(text: str) -> None:
            write_to_log(text)
            if gpu in self._tracked:
                self._tracked[gpu].say_once(text)

        return say

    def _stored_attempts(self, gpu: Gpu) -> list[float]:
        attempts = self._context.journal.state.attempts.get(gpu.uuid, ())
        return [moment for moment in attempts if abs(self._context.clock.wall() - moment) < DAY]

    def _attempt_count(self, gpu: Gpu) -> int:
        own, now = self._own_attempts[gpu.uuid], self._context.clock.now()
        own[:] = [moment for moment in own if now - moment < DAY]
        return max(len(own), len(self._stored_attempts(gpu)))

    async def _reset(self, gpu: Gpu) -> None:
        context, clock, settings = self._context, self._context.clock, self._context.settings
        # A review may have ended it while the schedulers were asked.
        if (tracked := self._tracked.get(gpu)) is None:
            return

        def count_attempt() -> Callable[[], None]:
            # It reaches the disk with the stage that first changes the GPU.
            stored, own = self._stored_attempts(gpu), self._own_attempts[gpu.uuid]
            context.journal.state.attempts[gpu.uuid] = [*stored, clock.wall()]
            own.append(clock.now())

            def take_back() -> None:
                context.journal.state.attempts[gpu.uuid] = stored
                own.pop()

            return take_back

        def check_need() -> None:
            self._note_issues()
            if cause := self._why_unwanted(gpu):
                raise StopError(Result.CANCELLED, cause)

        requester = Requester(self._say_of(gpu), tracked.has_left, is_automatic=True)
        requester = requester._replace(
            on_begin=self.is_settled.set, on_attempt=count_attempt, check_need=check_need
        )
        # Under --quarantine the waiting is done here.
        wait = 0.0 if settings.quarantine else None
        request = ResetRequest((gpu.uuid,), evict=settings.auto_reset_evict, wait=wait)
        # Set beforehand, so that a bug is not run into again at once either.
        self._paused_until[gpu.uuid], pause = clock.now() + FAILURE_PAUSE, FAILURE_PAUSE
        earlier_attempts = len(self._own_attempts[gpu.uuid])
        self.is_settled.clear()
        self._under_way = [gpu]
        try:
            finished = await self._runner.run(request, requester, only_if_idle=settings.quarantine)
        except BusyError:
            pause = 0.0
        except (NotIdleError, HeldBackError) as error:
            pause = RETRY_PAUSE
            self._wait_for(gpu, str(error), is_fenced=isinstance(error, NotIdleError))
        except (ActionError, InputError) as error:
            log.warning("%s is not reset automatically: %s", gpu.title, error)
            self._wait_for_next_try(gpu, str(error))
        else:
            # A verdict that has ended and comes again is a new case.
            self._note_issues()
            has_tried = len(self._own_attempts[gpu.uuid]) > earlier_attempts
            is_unhealthy = any(uuid == gpu.uuid for uuid, _ in self._first_seen)
            has_failed = self._needs_reset(gpu) or (has_tried and is_unhealthy)
            pause = FAILURE_PAUSE if has_failed and not finished.succeeded else 0.0
            if has_tried or not pause or tracked.has_left.is_set():
                self._end(gpu, finished, has_tried=has_tried)
            self._wait_for_next_try(gpu, finished.message if pause else None)
        finally:
            tracked.end_attempt()
            self._under_way = []
            self.is_settled.set()
        self._paused_until[gpu.uuid] = clock.now() + pause

    def _end(self, gpu: Gpu, finished: Finished, *, has_tried: bool) -> None:
        tracked = self._tracked.pop(gpu)
        if tracked.has_left.is_set():
            self._cancelled.add(gpu.uuid)
        phase = tracked.phase_after(finished) if has_tried else Phase.CANCELLED
        tracked.finish(phase, finished.message)

    def _wait_for_next_try(self, gpu: Gpu, failure: str | None) -> None:
        obstacle = f"its next try, since {failure}" if failure else None
        self._wait_for(gpu, obstacle if self._context.settings.quarantine else None)
        if obstacle and gpu in self.review():
            self._tracked[gpu].wait_for(obstacle)


def _log(gpu: Gpu, text: str) -> None:
    log.info("automatic reset of GPU %d: %s", gpu.index, text.strip())
