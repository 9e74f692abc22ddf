"""Compares the fences that should be set with those that are, again and again.

Nothing else sets or lifts a fence. So one that someone has removed, or that has landed late, needs
no code of its own.
"""

import asyncio
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from gpuwarden.base.backoff import Backoff
from gpuwarden.model.fencing import (
    QUARANTINE,
    FenceState,
    HeldBack,
    Hindrance,
    Scope,
    is_automatic,
)
from gpuwarden.repair.admission import Admission
from gpuwarden.repair.causes import Cause, scope_of
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fence_needs import FenceNeeds, Wanted
from gpuwarden.repair.fence_set import Comparison, FenceSet
from gpuwarden.repair.fences import Applied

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


class _Admitted(NamedTuple):
    """The automatic causes that get their fence, and what holds the others back."""

    causes: list[Cause]
    held_back: HeldBack | None = None
    # False if more of them may have a fence already, which must then stay.
    is_complete: bool = True


class FenceKeeper:
    """Keeps the fences as the verdicts and the repairs need them."""

    def __init__(self, context: RepairContext, admission: Admission) -> None:
        self._context, self.admission = context, admission
        self.needs, self._fences = FenceNeeds(context), FenceSet(context)
        # An agent that serves one command begins no quarantine, but keeps one that it finds.
        self.is_serving = self._has_found_quarantine = False
        # The last one.
        self.comparison = Comparison(Scope(), {}, {}, None)
        # When a fence last began to cover something that was open.
        self.last_new_fence = -math.inf
        self._lock = asyncio.Lock()
        self._wanted: Wanted | None = None
        self._in_sight: set[str] = set()
        self._due = -math.inf
        self._backoff = Backoff(REVIEW_PERIOD / 2, LONGEST_PAUSE)
        # The GPUs that the automatic fences may cover, and None for the node. At first that is
        # unknown, since an earlier agent's may stand.
        self._covered: set[object] | None = None
        self._may_hold_place = context.settings.has_automation
        self._shown = FenceState()

    async def run(self) -> NoReturn:
        while True:
            await self.compare_if_due()
            await self._context.clock.sleep(POLL_PERIOD)

    async def compare_if_due(self) -> Comparison:
        """Compare if anything has changed or the period is over. Return the last result."""
        async with self._lock:  # until this comparison has ended, the last is of other causes
            is_due = self._context.clock.now() >= self._due or self._want() != self._wanted
            if is_due or self._fences.in_sight != self._in_sight:
                await self._compare()
            return self.comparison

    async def compare(self) -> Comparison:
        """Set, narrow or lift each fence. It raises nothing."""
        async with self._lock:
            await self._compare()
            return self.comparison

    async def _compare(self) -> None:
        clock, began = self._context.clock, self._context.clock.now()
        if not (self.is_serving or self._has_found_quarantine):
            reasons, is_complete = await self._fences.find()
            self._has_found_quarantine = _has_quarantine(reasons) or not is_complete
        in_sight = self._fences.in_sight
        if in_sight - self._in_sight:  # as slurmd does after a boot, with an earlier agent's drain
            self._covered = None
        self._in_sight = in_sight
        self._wanted = wanted = self._want()
        if self._context.settings.quarantine and self._context.monitor.withdraws_devices:
            # The fault of a slice that was never seen condemns its GPU, but none of its slices.
            whole = [each.gpu for each in wanted.verdicts if each.gpu and not each.slice]
            self._context.monitor.withhold_slices(whole)
        admitted, held_back, is_complete = await self._admit(wanted)
        # Asking can take long, and a cause that has come meanwhile must not lose its fence.
        latest = self._want()
        is_complete &= not latest.is_partial and set(latest.automatic) <= set(wanted.automatic)
        is_complete &= self._fences.in_sight == in_sight
        admitted = [each for each in admitted if each in latest.automatic]
        scope = scope_of([*admitted, *latest.granted], is_partial=not is_complete)
        comparison = await self._fences.adjust(scope, held_back)
        if Applied.NEW in comparison.applied.values():
            self.last_new_fence = clock.now()
        is_exact = is_complete and not comparison.errors and self._fences.is_checked
        self._note_covered(admitted, is_exact=is_exact)
        if is_exact and not (admitted or is_automatic(scope.reason) or self.needs.keeps_place):
            await self._release_place(comparison)
        if wanted.automatic or scope or comparison.errors or self._fences.may_stand:
            self._backoff.reset()
            self._due = began + REVIEW_PERIOD
        else:
            self._due = clock.now() + self._backoff.next()
        self._show(comparison, [*admitted, *latest.granted])
        self.comparison = comparison

    def _want(self) -> Wanted:
        if self.is_serving:
            return self.needs.wanted(with_verdicts=self._context.settings.quarantine)
        wanted = self.needs.wanted(with_verdicts=self._has_found_quarantine)
        return wanted._replace(verdicts=[], granted=wanted.verdicts + wanted.granted)

    async def _admit(self, wanted: Wanted) -> _Admitted:
        context = self._context
        if not wanted.automatic:
            if self.is_serving and context.settings.has_automation:
                await self.admission.pause()
            return _Admitted([], self.comparison.held_back if self.needs.is_reset_due else None)
        scope = scope_of(wanted.automatic)
        if context.settings.quarantine and not await self._fences.is_any_needed(scope):
            if not context.monitor.withdraws_devices:
                # Nothing keeps work off it, but it can still be reset whenever it is idle.
                why = await self.admission.pause() or _NO_FENCE
                return _Admitted([], why, not self._fences.may_stand_out_of_sight)
            if not wanted.repairs:  # the plugin's own withdrawals are exempt
                return _Admitted(wanted.verdicts)
        self._may_hold_place = True
        if (held_back := await self.admission.ask(scope)) is None:
            return _Admitted(wanted.automatic)
        # What is fenced stays so. But a fence that an operator removes now is not set again.
        reasons, is_complete = await self._fences.find()
        if self._covered is None:
            kept = wanted.verdicts if _has_quarantine(reasons) else []
        else:
            kept = [e for e in wanted.verdicts if reasons and e.gpu_key in self._covered]
        return _Admitted(kept, held_back, is_complete)

    def _note_covered(self, admitted: Sequence[Cause], *, is_exact: bool) -> None:
        keys = {each.gpu_key for each in admitted}
        if is_exact:
            self._covered = keys
        elif self._covered is not None:
            self._covered |= keys

    async def _release_place(self, comparison: Comparison) -> None:
        if self.is_serving or self._may_hold_place or self._has_found_quarantine:
            problem = await self.admission.release()
            if problem and self._may_hold_place:
                comparison.errors[""] = problem
            self._may_hold_place &= bool(problem)

    def _show(self, comparison: Comparison, causes: Sequence[Cause]) -> None:
        before, scope = self._shown, comparison.scope
        own = (fence for fence, how in comparison.applied.items() if how is not Applied.FOREIGN)
        is_fenced = not comparison.errors.keys() - {""}
        self._shown = state = FenceState(
            {fence.name: fence.describe(scope) for fence in own},
            scope_of([e for e in causes if e.is_quarantine and is_fenced]),
            comparison.held_back,
            self.admission.is_paused,
            "; ".join(comparison.errors.values()),
        )
        for fence, how in comparison.applied.items():
            if how is Applied.NEW and scope.reason.startswith(QUARANTINE):
                log.warning("%s: %s", fence.describe(scope), scope.reason)
        if before.quarantined and not (state.quarantined or comparison.errors or scope.is_partial):
            log.info("the quarantine has ended")
        if state.held_back and state.held_back.hindrance != (
            before.held_back and before.held_back.hindrance
        ):
            log.warning("automatic fences and repairs are held back: %s", state.held_back.text)
        if state != before:
            self._context.monitor.show_fences(state)


def _has_quarantine(reasons: Sequence[str]) -> bool:
    return any(each.startswith(QUARANTINE) for each in reasons)
