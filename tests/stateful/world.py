"""All that exists in one episode: the options, the node, the scheduler and the agent."""

import asyncio
import math
import random
import traceback
from collections import deque
from typing import NamedTuple

from stateful.agent import Agent
from stateful.disk import Disk
from stateful.gpu_operator import Operator
from stateful.gpus import Card
from stateful.kernel import Kernel
from stateful.loop import Loop, VirtualTime
from stateful.programs import Programs
from stateful.rules import Rules
from stateful.scheduler import Scheduler
from stateful.truth import Truth


class Options(NamedTuple):
    # "node" or "device" is a scheduler's, "plugin" the agent's own, and "program" the site's.
    fence: str
    quarantine: bool
    auto_reset: bool
    auto_reboot: bool
    evict: bool
    daily_limit: int
    reset_wait: float
    verifies: bool
    has_kernel_log: bool
    # Where a daemon runs that has the driver open, and a hook: "", "host" or "pod".
    client: str
    has_pause_file: bool
    has_operator: bool

    @classmethod
    def draw(cls, rng):
        quarantine = rng.random() < 0.7
        fence = rng.choice(("node", "node", "device", "device", "plugin", "program"))
        return cls(
            fence=fence,
            quarantine=quarantine,
            auto_reset=rng.random() < 0.75,
            auto_reboot=quarantine and rng.random() < 0.5,
            evict=rng.random() < 0.3,
            daily_limit=rng.choice((1, 3, 50, 50)),
            reset_wait=rng.choice((10.0, 60.0)),
            verifies=rng.random() < 0.5,
            has_kernel_log=rng.random() < 0.7,
            client=rng.choice(("", "", "host", "pod")),
            has_pause_file=rng.random() < 0.5,
            has_operator=fence in ("node", "device") and rng.random() < 0.4,
        )


class World:
    def __init__(self, seed, counts):
        self.rng = random.Random(seed)
        self.options = Options.draw(self.rng)
        self.counts = counts
        self.trail = deque(maxlen=20_000)
        # The first rule that was broken.
        self.failure = None
        self.loop = Loop(self.fail_with)
        self.time = VirtualTime(self.loop)
        self.boot = 0
        self.cards = [Card(0, is_partitioned=True), Card(1, is_partitioned=False)]
        self.disk, self.kernel, self.programs = Disk(self), Kernel(self), Programs(self)
        self.scheduler, self.operator = Scheduler(self), Operator(self)
        self.truth = Truth(self)
        self.rules = Rules(self)
        self.agent = None
        self._is_dying = False

    @property
    def now(self):
        return self.loop.now

    def note(self, what, detail=""):
        """Count a kind of event, and put it into the trail."""
        self.counts[what] += 1
        self.trail.append((self.now, f"{what} {detail}"))

    def fail(self, rule):
        if not (self.failure or self._is_dying):
            self.failure = rule
            self.trail.append((self.now, f"the agent shows: {self.agent and self.agent.summary()}"))
            self.trail.append((self.now, f"BROKEN: {rule}"))

    def fail_with(self, error):
        self.fail("an exception was not handled: " + "".join(traceback.format_exception(error)))

    def later(self, shortest, longest, callback, *args):
        return self.loop.call_later(self.rng.uniform(shortest, longest), callback, *args)

    async def delay(self, shortest, longest):
        await asyncio.sleep(self.rng.uniform(shortest, longest))

    def require_life(self):
        """Keep the `finally` blocks of a killed agent from reaching the world."""
        if self._is_dying:
            raise asyncio.CancelledError

    def start_agent(self):
        if self.agent is None:
            self.note("start")
            self.agent = Agent(self)

    def kill_agent(self):
        if self.agent:
            self.truth.agent_ends()
            self.rules.agent_ends()
            self._is_dying = True
            self.loop.end_tasks()
            self._is_dying, self.agent = False, None
            self.disk.process_ends()
            self.later(0.1, self.rng.choice((1, 1, 30)), self.start_agent)

    def reboot(self):
        self.note("reboot")
        self.kill_agent()
        self.boot, self.time.booted_at = self.boot + 1, self.now
        for part in (*self.cards, self.disk, self.kernel, self.programs, self.scheduler):
            part.reboot()
        self.truth.reboot()

    @property
    def agent_started_at(self):
        return self.agent.started_at if self.agent else math.inf

    def node_changed(self):
        if self.agent:
            self.agent.reader.read_soon()
