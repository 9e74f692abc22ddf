"""Asks the schedulers to end the work on some devices."""

import math
from collections.abc import Callable, Sequence

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.context import Evictor, RepairContext, Workload

RETRY_PAUSE = 2.0
# Under --quarantine a disruption budget can refuse for days.
LONGEST_PAUSE = 60.0


def workloads_on(
    context: RepairContext, devices: Sequence[Device]
) -> list[tuple[Evictor, Workload]]:
    return [(each, workload) for each in context.evictors for workload in each.workloads(devices)]


class Evictions:
    """Evicts each workload once, and none that would only come back. `say` is told the results."""

    def __init__(self, context: RepairContext, say: Callable[[str], None]) -> None:
        self._context, self._say = context, say
        # When each is next tried, and the pauses after its refusals.
        self._next: dict[Workload, tuple[float, Backoff]] = {}

    async def evict(self, devices: Sequence[Device]) -> None:
        """Evict the workloads on `devices` whose try is due. It raises nothing."""
        clock, found = self._context.clock, workloads_on(self._context, devices)
        present = {workload for _, workload in found}
        self._next = {key: value for key, value in self._next.items() if key in present}
        for evictor, workload in found:
            due, backoff = self._next.get(
                workload, (-math.inf, Backoff(RETRY_PAUSE, LONGEST_PAUSE))
            )
            if clock.now() < due:
                continue
            try:
                if blocker := await evictor.blocker(workload):
                    raise ActionError(blocker)
                await evictor.evict(workload)
            except ActionError as error:
                self._say(f"{workload.title} is not evicted yet: {error}")
                self._next[workload] = clock.now() + backoff.next(), backoff
            else:
                self._say(f"evicted {workload.title}")
                self._next[workload] = math.inf, backoff
