"""Clients of the driver that a repair pauses through the scheduler, as the GPU Operator's are."""

import math

from gpuwarden.repair.managed_clients import ManagedClients, Pause


class Operator:
    def __init__(self, world):
        self._world = world
        self.is_paused = False
        # Whether the agent has got as far as a pause, whether or not that has landed.
        self.was_ever_paused = False
        self._gone_at = math.inf

    @property
    def is_running(self):
        return self._world.options.has_operator and self._world.now < self._gone_at

    def pause(self, is_late):
        world = self._world
        if not self.is_paused:
            world.note("clients paused" + " late" * is_late)
            self.is_paused, self._gone_at = True, world.now + world.rng.uniform(0, 3)

    def resume(self, _):
        if self.is_paused:
            self._world.note("clients resumed")
            self.is_paused, self._gone_at = False, math.inf
            self._world.rules.plugin_restarts()


class Clients(ManagedClients, Pause):
    """The agent's way to them."""

    title = "the clients"
    is_on = True

    def __init__(self, world):
        self._world, self._operator, self._call = world, world.operator, world.scheduler.call

    async def check_layout(self, processes):
        pass

    async def survey(self):
        await self._call()
        for card, history in zip(self._world.cards, self._world.truth.of, strict=True):
            if self._world.agent.stage_of(card) == "wait":
                history.attempts, self._operator.was_ever_paused = history.attempts + 1, True
        return self

    def ends(self, process):
        return False

    async def advance(self):
        await self._call()
        if not self._operator.is_paused:
            await self._call(self._operator.pause)
        return ["a pod has not ended"] if self._operator.is_running else []

    async def resume(self):
        if await self.review():
            # The write applies only to the version of the node that was read.
            await self._call(lambda is_late: is_late or self._operator.resume(is_late))

    async def review(self):
        await self._call()
        return self._operator.is_paused
