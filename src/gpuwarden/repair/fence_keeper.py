"""Compares the fences that should be set with those that are, again and again.

Nothing else sets or lifts a fence. So one that someone has removed, or that has landed late, needs
no code of its own.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import (
    AUTOMATIC,
    QUARANTINE,
    FenceState,
    HeldBack,
    Hindrance,
    Scope,
)
from gpuwarden.model.repairs import MIG_LAYOUT, Stage
from gpuwarden.repair import causes
from gpuwarden.repair.admission import Admission
from gpuwarden.repair.causes import Cause, scope_of
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fences import Applied, Fence

log = logging.getLogger(__name__)

POLL_PERIOD = 0.5
# Between comparisons while a fence is wanted, or cannot be lifted.
REVIEW_PERIOD = 5.0
# Otherwise the pause grows up to this, and only a fence that has landed late is to be found.
LONGEST_PAUSE = 300.0
_NO_FENCE = HeldBack(
    Hindrance.NO_FENCE,
    "the agent has found no scheduler that it can fence; give --fence-command, or see 'doctor'",
)


class Wanted(NamedTuple):
    """The causes that need admission, and those that do not."""

    automatic: list[Cause]
    granted: list[Cause]
    # Whether the automatic ones include a repair, and not only verdicts.
    has_repair: bool
    is_partial: bool


class Outcome(NamedTuple):
    """The result of one comparison."""

    scope: Scope
    applied: dict[Fence, Applied]
    # By the fence's name, or an empty one for the fleet's limit.
    errors: dict[str, str]
    held_back: HeldBack | None


class FenceKeeper:
    """Keeps the fences as the verdicts and the repairs need them."""

    def __init__(self, context: RepairContext, admission: Admission) -> None:
        self._context, self.admission = context, admission
        # An agent that serves one command begins no quarantine, but keeps one that it finds.
        self.is_serving = False
        # False while another process may have a repair that this one's journal lacks.
        self.knows_repairs: Callable[[], bool] = lambda: context.journal.is_loaded
        # The title of this process's repair, and whether nobody has asked for it.
        self.repair_title, self.is_repair_automatic = "", False
        # What waits for an automatic repair, under --quarantine.
        self.awaiting_reset: Sequence[Gpu] = ()
        self.awaits_reboot = False
        # While a reset is due without --quarantine, what has held it back stays on show.
        self.is_reset_due = False
        self.outcome = Outcome(Scope(), {}, {}, None)
        # When a fence last began to cover something that was open.
        self.last_new_fence = -math.inf
        self._lock = asyncio.Lock()
        self._wanted: Wanted | None = None
        self._due = -math.inf
        self._pause = Backoff(REVIEW_PERIOD / 2, LONGEST_PAUSE)
        # The subjects that have been admitted. None before any has: an earlier agent's may stand.
        self._admitted: set[object] | None = None
        self._has_found_quarantine: bool | None = None
        # The fences that may be set, so that a failure to lift them matters.
        self._maybe_set: set[str] = set()
        self._may_hold_place = False
        self._shown = FenceState()

    async def run(self) -> NoReturn:
        while True:
            await self.compare_if_due()
            await self._context.clock.sleep(POLL_PERIOD)

    async def compare_if_due(self) -> Outcome:
        if self._context.clock.now() >= self._due or self._want() != self._wanted:
            return await self.compare()
        return self.outcome

    async def compare(self) -> Outcome:
        """Set, narrow or lift each fence. It raises nothing."""
        async with self._lock:
            clock, began = self._context.clock, self._context.clock.now()
            if not self.is_serving and self._has_found_quarantine is None:
                self._has_found_quarantine = await self._finds_quarantine()
            wanted = self._want()
            admitted, held_back = await self._admit(wanted)
            # Asking can take long, and a cause that has come meanwhile must not lose its fence.
            self._wanted, latest = wanted, self._want()
            is_partial = latest.is_partial or bool(set(latest.automatic) - set(wanted.automatic))
            admitted = [each for each in admitted if each in latest.automatic]
            scope = scope_of([*admitted, *latest.granted], is_partial=is_partial)
            outcome = Outcome(scope, {}, {}, held_back)
            for fence in self._fences():
                await self._adjust(fence, outcome)
            if Applied.NEW in outcome.applied.values():
                self.last_new_fence = clock.now()
            await self._release_place(outcome, is_needed=bool(admitted))
            if wanted.automatic or scope or outcome.errors or self._maybe_set:
                self._pause.reset()
                self._due = began + REVIEW_PERIOD
            else:
                self._due = clock.now() + self._pause.next()
            self._show(outcome, admitted)
            self.outcome = outcome
            return outcome

    def _want(self) -> Wanted:
        context, state = self._context, self._context.journal.state
        automatic, granted = list[Cause](), list[Cause]()
        is_partial = not self.knows_repairs()
        if context.settings.quarantine if self.is_serving else self._has_found_quarantine:
            verdicts = causes.of_verdicts(context.monitor.verdicts())
            (automatic if self.is_serving else granted).extend(verdicts)
            is_partial |= not context.monitor.knows_verdicts
        verdict_count = len(automatic)
        automatic += [Cause("", gpu, is_quarantine=True) for gpu in self.awaiting_reset]
        automatic += [Cause("", is_quarantine=True)] if self.awaits_reboot else []
        entry = state.repair
        if entry and entry.needs_fence and entry.procedure != MIG_LAYOUT:
            title = self.repair_title or "an interrupted repair"
            is_automatic = self.is_repair_automatic
            # Once it has changed a GPU, it needs its fence whatever happens to the fleet.
            may_end = is_automatic and entry.stage in (Stage.FENCE, Stage.WAIT)
            text = AUTOMATIC + title if is_automatic else title
            (automatic if may_end else granted).extend(Cause(text, gpu) for gpu in entry.gpus)
        # A change of layout sets no fence, and so leaves none.
        for each in state.unrestored.values() if state.fences else ():
            granted.append(Cause(f"GPU {each.gpu.index} could not be restored", each.gpu))
        return Wanted(automatic, granted, len(automatic) > verdict_count, is_partial)

    async def _admit(self, wanted: Wanted) -> tuple[list[Cause], HeldBack | None]:
        """Return the automatic causes that get their fence, and what holds the others back."""
        context = self._context
        if not wanted.automatic:
            if not wanted.is_partial:
                self._admitted = set()
            if self.is_serving and context.settings.has_automation:
                await self.admission.pause()
            return [], self.outcome.held_back if self.is_reset_due else None
        scope = scope_of(wanted.automatic)
        has_fence = any([await each.is_needed(scope) for each in context.fences])
        if context.settings.quarantine and not has_fence:
            if not context.monitor.withdraws_devices:
                # Nothing keeps work off it, but it can still be reset whenever it is idle.
                return [], await self.admission.pause() or _NO_FENCE
            if not wanted.has_repair:  # the plugin's own withdrawals are exempt
                return wanted.automatic, None
        self._may_hold_place = True
        if (held_back := await self.admission.ask(scope)) is None:
            self._admitted = {each.subject for each in wanted.automatic}
            return wanted.automatic, None
        # What is fenced stays so. But a fence that an operator removes now is not set again.
        if await self._finds_quarantine() is False:
            return [], held_back
        known = self._admitted
        verdicts = (each for each in wanted.automatic if each.is_quarantine and each.text)
        return [each for each in verdicts if known is None or each.subject in known], held_back

    async def _finds_quarantine(self) -> bool | None:
        """Whether a quarantine of the agent's stands. None if a fence that matters cannot tell."""
        found: bool | None = False
        for fence in self._fences():
            try:
                if (await fence.find() or "").startswith(QUARANTINE):
                    return True
            except ActionError:
                found = None if self._is_maybe_set(fence) else found
        return found

    def _fences(self) -> list[Fence]:
        """Leave out those whose scheduler this node does not seem to have."""
        return [e for e in self._context.fences if self._is_maybe_set(e) or not e.is_out_of_sight]

    def _is_maybe_set(self, fence: Fence) -> bool:
        stored = self._context.journal.state.fences
        return fence.name in self._maybe_set or any(
            each in stored for each in (fence.name, *fence.earlier_names)
        )

    async def _adjust(self, fence: Fence, outcome: Outcome) -> None:
        scope, is_needed = outcome.scope, False
        try:
            is_needed = bool(scope) and await fence.is_needed(scope)
            if is_needed:
                self._maybe_set.add(fence.name)
                outcome.applied[fence] = await fence.apply(scope)
            # Its scheduler may be out of sight, as slurmd is after a boot, while the cause stands.
            elif not (scope.is_partial or (scope and fence.is_out_of_sight)):
                await fence.lift()
                self._maybe_set.discard(fence.name)
        except ActionError as error:
            if is_needed:
                outcome.errors[fence.name] = f"cannot {fence.describe(scope)}: {error}"
            elif self._is_maybe_set(fence):
                problem = f"the node is still fenced, and the agent will try again: {error}"
                outcome.errors[fence.name] = problem

    async def _release_place(self, outcome: Outcome, *, is_needed: bool) -> None:
        """Give the place back once no automatic cause is left, nor a GPU that one has stranded."""
        context, state = self._context, self._context.journal.state
        is_needed |= bool(state.unrestored) or outcome.scope.reason.startswith(QUARANTINE)
        is_needed |= bool(state.repair) and (self.is_repair_automatic or not self.repair_title)
        may_have_one = (
            context.settings.has_automation or self._has_found_quarantine or self.is_serving
        )
        if is_needed or outcome.errors or outcome.scope.is_partial or not may_have_one:
            return
        problem = await self.admission.release()
        if problem and self._may_hold_place:
            outcome.errors[""] = problem
        self._may_hold_place &= bool(problem)

    def _show(self, outcome: Outcome, admitted: Sequence[Cause]) -> None:
        before, scope = self._shown, outcome.scope
        own = (fence for fence, how in outcome.applied.items() if how is not Applied.FOREIGN)
        is_fenced = not outcome.errors.keys() - {""}
        self._shown = state = FenceState(
            {fence.name: fence.describe(scope) for fence in own},
            scope_of([e for e in admitted if e.is_quarantine and is_fenced]),
            outcome.held_back,
            self.admission.is_paused,
            "; ".join(outcome.errors.values()),
        )
        for fence, how in outcome.applied.items():
            if how is Applied.NEW and scope.reason.startswith(QUARANTINE):
                log.warning("%s: %s", fence.describe(scope), scope.reason)
        if before.quarantined and not (state.quarantined or outcome.errors or scope.is_partial):
            log.info("the quarantine has ended")
        if state.held_back and state.held_back.hindrance != (
            before.held_back and before.held_back.hindrance
        ):
            log.warning("automatic fences and repairs are held back: %s", state.held_back.text)
        if state != before:
            self._context.monitor.show_fences(state)
