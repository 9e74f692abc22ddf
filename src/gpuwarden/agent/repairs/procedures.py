"""The built-in procedures, with observers that store what must agree with the journal."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gpuwarden.model.control import ApplyLayouts, ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result
from gpuwarden.repair.context import Requester
from gpuwarden.repair.procedure import ActiveRepair, Plan
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.target_state import TargetState


class Observer(Protocol):
    """It is called under the journal's lock. It raises nothing, and waits only briefly."""

    async def before_plan(self, requester: Requester) -> None:
        """The journal is empty, and its next entry is this requester's."""

    async def after_restore(self, repair: ActiveRepair) -> None:
        """The work on the GPUs has ended, and the journal still has its entry."""


class ObservedReset(ResetProcedure):
    def __init__(
        self, on_result: Callable[[Sequence[Gpu], Result, str], None], observers: Sequence[Observer]
    ) -> None:
        super().__init__(on_result)
        self._observers = observers

    async def plan(
        self, request: ResetRequest, targets: TargetState, requester: Requester
    ) -> list[Plan]:
        for each in self._observers:
            await each.before_plan(requester)
        return await super().plan(request, targets, requester)

    async def restore(self, repair: ActiveRepair) -> None:
        await super().restore(repair)
        for each in self._observers:
            await each.after_restore(repair)


class ObservedLayout(MigLayoutProcedure):
    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    async def plan(
        self, request: ApplyLayouts, targets: TargetState, requester: Requester
    ) -> list[Plan]:
        for each in self._observers:
            await each.before_plan(requester)
        return await super().plan(request, targets, requester)

    async def restore(self, repair: ActiveRepair) -> None:
        await super().restore(repair)
        for each in self._observers:
            await each.after_restore(repair)
