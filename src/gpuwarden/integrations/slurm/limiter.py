"""Keeps the cluster's automatic drains within --quarantine-limit.

A node's place is its drain. Slurm has no compare-and-set, so a node drains itself, counts again,
and stays only once the total is within the limit. The last to count sees all that have stayed.
"""

import asyncio
import contextlib
import math
import random
from typing import NamedTuple

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.base.text import first_few
from gpuwarden.integrations.slurm.fence import Drain
from gpuwarden.integrations.slurm.nodes import NodeRecord
from gpuwarden.model.fencing import Limit, Scope, is_automatic
from gpuwarden.repair.fences import Limiter, NoRightsError

# Between counts, while the nodes that came too late back out.
LOOK_PAUSE = 1.0
# Between counts of a node that is held back. Each lists the whole cluster, so it grows with that.
SHORTEST_PAUSE, PAUSE_PER_NODE, LONGEST_PAUSE = 10.0, 0.5, 600.0
_MAX_NAMED = 5


class _Count(NamedTuple):
    # The nodes under automatic drains, the earliest first.
    holders: list[str]
    places: int
    cluster_size: int


class DrainLimiter(Limiter):
    """Takes a place by draining the node, and repeats a refusal to spare the controller."""

    def __init__(self, drain: Drain) -> None:
        self._drain = drain
        # The last answer that was not a place, and until when it is given again.
        self._refusal: str | ActionError = ""
        self._refused_until = -math.inf
        self._error_pause = Backoff(SHORTEST_PAUSE, LONGEST_PAUSE, jitter=0.5)

    async def hold(self, limit: Limit, scope: Scope) -> str | None:
        drain = self._drain
        if drain.is_out_of_sight:
            return None
        if drain.clock() < self._refused_until:
            if isinstance(self._refusal, str):
                return self._refusal
            raise self._refusal.with_traceback(None)
        async with drain.lock:
            node = await drain.read()
            if _has_automatic_drain(node) and not drain.lacks_place:
                return None
            drain.lacks_place = True
            if node.is_closed and not node.own:
                return None
            return await self._take_place(node, limit, scope)

    async def release(self) -> None:
        """Do nothing, since the place has gone with the drain."""

    async def _take_place(self, node: NodeRecord, limit: Limit, scope: Scope) -> str | None:
        if not _has_automatic_drain(node):
            count = await self._count(limit)
            if len(count.holders) >= count.places:
                return self._refuse(count, node)
            # The count may have taken long, and an operator's drain must not be overwritten.
            node = await self._drain.read()
            if node.is_closed and not node.own:
                return None
        try:
            await self._drain.write(node, scope.reason)
            count = await self._await_room(node.name, limit)
        except ActionError:
            with contextlib.suppress(ActionError):  # the keeper lifts it later
                await self._back_out(node)
            raise
        if len(count.holders) <= count.places:
            self._drain.lacks_place = node.name not in count.holders
            return None
        await self._back_out(node)
        return self._refuse(count, node)

    async def _await_room(self, name: str, limit: Limit) -> _Count:
        """Count until the total is within the limit, or this node should give way."""
        looks = 0
        while True:
            count, looks = await self._count(limit), looks + 1
            rank = count.holders.index(name) if name in count.holders else count.places
            # One that has its place may rank last, so the others give up too, the later first.
            max_looks = 5 - 3 * rank / count.places
            if len(count.holders) <= count.places or rank >= count.places or looks >= max_looks:
                return count
            await asyncio.sleep(LOOK_PAUSE)

    async def _back_out(self, before: NodeRecord) -> None:
        node = await self._drain.read()
        if not (before.own and before.is_closed):
            await self._drain.remove(node)
        elif node.own:  # a repair may rely on that drain
            await self._drain.write(node, before.own.text)

    async def _count(self, limit: Limit) -> _Count:
        try:
            nodes, name = await self._drain.nodes.all(), self._drain.nodes.name
            if not any(each.name == name for each in nodes):
                raise NoRightsError("Slurm hides its nodes; run the agent as root or Slurm's user")
        except ActionError as error:
            self._refusal = error
            self._refused_until = self._drain.clock() + self._error_pause.next()
            raise
        self._error_pause.reset()
        holders = sorted((e.reason_time, e.name) for e in nodes if _has_automatic_drain(e))
        places = limit.of(sum(each.has_gpus for each in nodes))
        return _Count([holder for _, holder in holders], places, len(nodes))

    def _refuse(self, count: _Count, before: NodeRecord) -> str:
        named = first_few([each for each in count.holders if each != before.name], _MAX_NAMED)
        self._refusal = refusal = f"{count.places} may be drained, and Slurm lists {named}"
        pause = min(LONGEST_PAUSE, max(SHORTEST_PAUSE, PAUSE_PER_NODE * count.cluster_size))
        # Nodes that have collided must not come back together.
        self._refused_until = self._drain.clock() + pause * random.uniform(0.5, 1)
        if not before.own:
            self._drain.absent_until = self._refused_until
        return refusal


def _has_automatic_drain(node: NodeRecord) -> bool:
    return node.is_closed and node.own is not None and is_automatic(node.own.text)
