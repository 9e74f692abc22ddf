"""A scheduler with its jobs, its fence and the rest of the fleet, and the agent's ways to it."""

import asyncio
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations import Parts
from gpuwarden.repair import fences
from gpuwarden.repair.context import Workload
from stateful.gpu_operator import Clients
from stateful.gpus import Card, overlap, span_of

TIMEOUT, LATEST_WRITE = 5.0, 30.0


@dataclass(eq=False)
class Job:
    number: int
    card: Card
    span: tuple[int, int] | None
    instance_id: int | None
    placed_at: float
    has_process: bool
    # It has ignored our fence, or came while someone else had taken that away.
    has_slipped: bool
    # A job takes a moment to show on the node.
    arrived_at: float = math.inf

    @property
    def has_arrived(self):
        return self.arrived_at < math.inf


class Named(NamedTuple):
    """What our fence names."""

    # A GPU's index, with the span of a slice or None.
    devices: frozenset
    is_whole_node: bool
    reason: str

    def names(self, card, span):
        devices = self.devices
        return self.is_whole_node or (card.index, None) in devices or (card.index, span) in devices


class Scheduler:
    def __init__(self, world):
        self._world = world
        self.jobs, self._numbers = [], itertools.count(100)
        self.ours = None
        self.is_drained = False
        # Whether a fence that we rely on has gone through no doing of the agent's.
        self.was_opened = False
        self.is_fleet_full = self.has_place = self.is_paused = self.is_reboot_pending = False
        self.pause_changed_at = self.removed_at = -math.inf
        # The agent cannot ask a site's program. So after a failed call, or a crash that has lost
        # the record of the last one, it cannot know what that has fenced.
        self.program_ran_at, self.is_program_in_doubt = -math.inf, False
        # None, "fails", "times out", or "loses writes", which only they do.
        self.fault = None
        self._unwell_until = -math.inf
        # While the node's source of owners cannot tell who holds what.
        self.blind_until = -math.inf

    @property
    def is_blind(self):
        return self._world.now < self.blind_until

    def reboot(self):
        self.jobs, self.is_reboot_pending = [], False

    @property
    def unwell_until(self):
        return self._world.now if self.fault else self._unwell_until

    def set_fault(self, fault):
        self._unwell_until, self.fault = max(self._unwell_until, self.unwell_until), fault

    def is_closed(self, card, span):
        """Whether a job that heeds fences stays off this device."""
        world = self._world
        if world.options.fence == "plugin":
            return self.is_drained or not (world.agent and world.agent.offers(card, span))
        if self.is_drained or self.ours is None:
            return self.is_drained
        return world.options.fence == "node" or self.ours.names(card, span)

    def jobs_on(self, card, span=None):
        return [e for e in self.jobs if e.card is card and e.has_arrived and overlap(e.span, span)]

    def place(self, card, part, *, ignores_fence):
        world, span = self._world, span_of(part)
        is_closed = self.is_closed(card, span)
        if is_closed and not ignores_fence:
            world.counts["job kept off"] += 1
        elif not any(each.card is card and overlap(each.span, span) for each in self.jobs):
            identity = next(self._numbers), card, span, part and part.instance_id
            job = Job(*identity, world.now, world.rng.random() < 0.6, is_closed or self.was_opened)
            world.note("job ignores the fence" if is_closed else "job", f"GPU {card.index} {span}")
            self.jobs.append(job)
            if world.options.fence == "plugin":  # the kubelet has asked the agent for it
                self._arrive(job)
            else:
                world.later(0, 0.5, self._arrive, job)
            world.later(1, world.rng.choice((5, 20, 20, 100)), self.end, job)

    def _arrive(self, job):
        ids = [each.instance_id for each in job.card.usable_slices]
        job.arrived_at = self._world.now
        self._world.node_changed()
        if job.span and job.instance_id not in ids:
            self.end(job)

    def end(self, job):
        if job in self.jobs:
            self._world.note("job ends", f"GPU {job.card.index} {job.span}")
            self.jobs.remove(job)
            self._world.node_changed()
            self._reboot_if_due()

    def end_jobs_unless_busy(self, card, span):
        """The driver refuses to take a device from a process, but knows nothing of owners."""
        if any(each.has_process for each in self.jobs_on(card, span)):
            return False
        for job in self.jobs_on(card, span):
            self.end(job)
        return True

    def _reboot_if_due(self):
        def reboot():
            if self.is_reboot_pending and not self.jobs:
                self._world.reboot()

        if self.is_reboot_pending:
            self._world.later(1, 90, reboot)

    def set_reboot_pending(self, is_pending):
        self.is_reboot_pending = is_pending
        self._reboot_if_due()

    def remove_our_fence(self):
        if self.ours:
            self.removed_at = self._world.now
        self.ours, self.was_opened = None, True
        self._world.truth.fence_is_disturbed()

    async def call(self, write=None):
        """Make one request. A write lands even if the agent dies, and may after a timeout."""
        world = self._world
        world.require_life()
        if self.fault == "times out" or (write and self.fault == "loses writes"):
            self._unwell_until = max(self._unwell_until, world.now + TIMEOUT)
            if write and world.rng.random() < 0.7:
                world.later(0, LATEST_WRITE, write, True)
            await asyncio.sleep(TIMEOUT)
            raise ActionError("the scheduler did not answer")
        if self.fault == "fails":
            await world.delay(0.01, 0.1)
            raise ActionError("the scheduler is down")
        seconds = world.rng.uniform(0.01, 0.1)
        if write:
            world.loop.call_later(seconds / 2, write, False)
        await asyncio.sleep(seconds)

    async def write(self, new, *, may_be_late=True):
        """Replace our fence."""
        world = self._world
        world.require_life()
        world.rules.fence_is_written(self.ours, new)

        def land(is_late):
            if is_late and not may_be_late:
                return
            world.note(("fence" if new else "lift") + (" lands late" if is_late else ""), new or "")
            if is_late:
                self.remove_our_fence()
                world.rules.late_write_at = world.now
            elif new:
                self.was_opened = False
            self.ours = new

        await self.call(land)

    async def run_fence_program(self, verb, environ):
        indexes = filter(None, environ.get("GPUWARDEN_GPU_INDEXES", "").split(","))
        devices = frozenset((int(each), None) for each in indexes)
        is_whole = environ.get("GPUWARDEN_WHOLE_NODE") == "true"
        new = Named(devices, is_whole, environ["GPUWARDEN_REASON"]) if verb == "fence" else None
        self.program_ran_at = self._world.now
        try:
            await self.write(new, may_be_late=False)  # a program that times out is killed
        except ActionError as error:
            self.is_program_in_doubt = True
            return 1, str(error)
        self.is_program_in_doubt = False
        return 0, ""

    def parts(self):
        world, kind = self._world, self._world.options.fence

        async def pause_switch():
            await self.call()
            return "by the operator" if self.is_paused else None

        return Parts(
            fences=[_Fence(world)] if kind in ("node", "device") else [],
            limiters=[_Limiter(world)],
            pause_switches=[] if world.options.has_pause_file else [pause_switch],
            rebooters=[_Rebooter(world)] if kind == "node" else [],
            evictors=[_Evictor(world)],
            managed_clients=[Clients(world)] if world.options.has_operator else [],
        )


class _Part:
    def __init__(self, world):
        self._world, self._scheduler = world, world.scheduler


class _Fence(_Part, fences.Fence):
    name = "fence"

    def describe(self, scope):
        return "fence"

    async def is_needed(self, scope):
        return True

    async def check(self, scope):
        await self._scheduler.call()

    async def find(self):
        await self._scheduler.call()
        return self._scheduler.ours and self._scheduler.ours.reason

    async def apply(self, scope):
        scheduler, is_drain = self._scheduler, self._world.options.fence == "node"
        await scheduler.call()
        old = scheduler.ours
        if is_drain and scheduler.is_drained and not old:
            return fences.Applied.FOREIGN
        devices = {(gpu.index, None) for gpu in scope.gpus}
        devices |= {(gpu.index, span_of(part)) for gpu, part in scope.slices}
        new = Named(frozenset(devices), scope.is_whole_node, scope.reason)
        if old and scope.is_partial:
            new = Named(old.devices | devices, old.is_whole_node or new.is_whole_node, old.reason)
        if new != old:
            await self._scheduler.write(new)
        cards = self._world.cards
        is_covered = old and all(old.names(cards[index], span) for index, span in devices)
        is_covered = old and (is_drain or (is_covered and old.is_whole_node >= new.is_whole_node))
        return fences.Applied.STANDING if is_covered else fences.Applied.NEW

    async def lift(self):
        await self._scheduler.call()
        if self._scheduler.ours:
            await self._scheduler.write(None)


class _Limiter(_Part, fences.Limiter):
    async def hold(self, limit, scope):
        scheduler = self._scheduler
        await scheduler.call()
        scheduler.has_place |= not scheduler.is_fleet_full
        self._world.counts["held back by the limit"] += not scheduler.has_place
        return None if scheduler.has_place else "other nodes"

    async def release(self):
        scheduler = self._scheduler
        await scheduler.call()
        if scheduler.has_place:
            self._world.note("place given back")
            self._world.rules.place_is_released()
            scheduler.has_place = False


class _Rebooter(_Part, fences.Rebooter):
    """As Slurm's, which waits for the node's jobs itself."""

    needs_free_gpus = False

    def is_available(self):
        return True

    async def request(self, reason):
        self._world.require_life()
        self._world.rules.reboot_is_asked(waits_for_jobs=True)
        await self._scheduler.call(lambda _: self._scheduler.set_reboot_pending(True))

    async def withdraw(self):
        await self._scheduler.call()
        if self._scheduler.is_reboot_pending:
            self._world.note("reboot withdrawn")
            self._scheduler.set_reboot_pending(False)


class _Evictor(_Part):
    def workloads(self, devices):
        owners = (owner for each in devices for owner in each.owners)
        return [Workload(each.title, (each.labels[0][1],)) for each in owners]

    def check(self):
        pass

    async def blocker(self, workload):
        return None

    async def evict(self, workload):
        world, scheduler = self._world, self._scheduler
        world.require_life()
        jobs = [each for each in scheduler.jobs if str(each.number) in workload.identity]
        for job in jobs:
            world.rules.job_is_evicted(job)
        await scheduler.call()
        for job in jobs:
            world.note("eviction", f"GPU {job.card.index} {job.span}")
            world.later(0.5, 5, scheduler.end, job)
