"""The built-in procedures, with observers that store what must agree with the journal."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

from gpuwarden.agent.repairs.layout_memory import LayoutMemory
from gpuwarden.base.errors import ActionError
from gpuwarden.model.control import ApplyLayouts, ResetRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import Result, Stage
from gpuwarden.model.setups import Setup
from gpuwarden.repair.apply_setup import read_setup
from gpuwarden.repair.context import Requester
from gpuwarden.repair.procedure import ActiveRepair, Plan
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.target_state import TargetState


class Observer(Protocol):
    """It is called under the journal's lock. It raises nothing, and waits only briefly."""

    async def before_plan(self, requester: Requester) -> None:
        """The journal's next entry, if there is to be one, is this requester's."""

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
    """It also records each GPU's new layout, whether or not --restore-layout is on."""

    def __init__(self, memory: LayoutMemory, observers: Sequence[Observer]) -> None:
        self._memory, self._observers = memory, observers

    async def note_unchanged(self, gpu: Gpu, setup: Setup) -> None:
        await self._memory.record(gpu, setup)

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
        entry = repair.entry
        if entry.stage is Stage.PARTITION and not (entry.setups or repair.is_recovered):
            with contextlib.suppress(ActionError):
                setup = await read_setup(repair.context.driver, entry.gpus[0])
                # A mode that is only pending comes with an error, and is what the next boot brings.
                if not repair.errors or setup.mig != setup.mig_pending:
                    await self._memory.record(entry.gpus[0], setup)
