"""Makes the node's fences match a scope, and remembers which of them may be set."""

from typing import NamedTuple

from gpuwarden.base.errors import ActionError
from gpuwarden.model.fencing import HeldBack, Scope
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fences import Applied, Fence, NoRightsError


class Comparison(NamedTuple):
    """The result of making the fences match a scope once."""

    scope: Scope
    applied: dict[Fence, Applied]
    # By the fence's name, or an empty one for the fleet's limit.
    errors: dict[str, str]
    held_back: HeldBack | None


class FenceSet:
    """All of the node's fences together. Its coroutines raise nothing."""

    def __init__(self, context: RepairContext) -> None:
        self._context = context
        # By name, those that this process has set or tried to, so that a failure to lift matters.
        self._maybe_set: set[str] = set()
        # Those that an earlier agent's automation may have left, without a word in the journal.
        left = context.fences if context.settings.has_automation else ()
        self._unchecked = {each.name for each in left}

    @property
    def may_stand(self) -> bool:
        """Whether any of the agent's fences may be set."""
        return bool(self._maybe_set) or not self.is_checked

    @property
    def is_checked(self) -> bool:
        """Whether each fence has been set or lifted since the start, as far as that matters."""
        return not any(each.name in self._unchecked for each in self._in_use())

    @property
    def in_sight(self) -> set[str]:
        """The names of those whose scheduler can be found now."""
        return {each.name for each in self._context.fences if not each.is_out_of_sight}

    @property
    def may_stand_out_of_sight(self) -> bool:
        return any(each.is_out_of_sight for each in self._in_use())

    async def is_any_needed(self, scope: Scope) -> bool:
        return any([await each.is_needed(scope) for each in self._context.fences])

    async def find(self) -> tuple[list[str], bool]:
        """Return the reasons of the agent's own fences, and whether all that matter could tell."""
        reasons, is_complete = [], True
        for fence in self._in_use():
            try:
                if (reason := await fence.find()) is not None:
                    reasons.append(reason)
            except ActionError as error:
                self._note_failure(fence, error)
                is_complete &= not (self._is_maybe_set(fence) or fence.name in self._unchecked)
        return reasons, is_complete

    async def adjust(self, scope: Scope, held_back: HeldBack | None) -> Comparison:
        """Set, narrow or lift each fence."""
        comparison = Comparison(scope, {}, {}, held_back)
        for fence in self._in_use():
            await self._adjust(fence, comparison)
        return comparison

    async def _adjust(self, fence: Fence, comparison: Comparison) -> None:
        scope, is_needed = comparison.scope, False
        try:
            is_needed = bool(scope) and await fence.is_needed(scope)
            if is_needed:
                self._maybe_set.add(fence.name)
                self._unchecked.discard(fence.name)
                comparison.applied[fence] = await fence.apply(scope)
            # Its scheduler may be out of sight, as slurmd is after a boot, while the cause stands.
            elif not (scope.is_partial or (scope and fence.is_out_of_sight)):
                await fence.lift()
                self._maybe_set.discard(fence.name)
                self._unchecked.discard(fence.name)
        except ActionError as error:
            self._note_failure(fence, error)
            if is_needed:
                comparison.errors[fence.name] = f"cannot {fence.describe(scope)}: {error}"
            elif self._is_maybe_set(fence):
                problem = f"the node is still fenced, and the agent will try again: {error}"
                comparison.errors[fence.name] = problem

    def _note_failure(self, fence: Fence, error: ActionError) -> None:
        if isinstance(error, NoRightsError):  # so an earlier agent cannot have set it either
            self._unchecked.discard(fence.name)

    def _in_use(self) -> list[Fence]:
        """Leave out those whose scheduler this node does not seem to have."""
        return [e for e in self._context.fences if self._is_maybe_set(e) or not e.is_out_of_sight]

    def _is_maybe_set(self, fence: Fence) -> bool:
        stored = self._context.journal.state.fences
        return fence.name in self._maybe_set or any(
            each in stored for each in (fence.name, *fence.earlier_names)
        )
