"""Stands in for the worker that reads the GPUs, the sources of owners, and the agent's cycle."""

import asyncio
import math
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from gpuwarden.base.timeouts import up_to
from gpuwarden.health import interconnect
from gpuwarden.model.checks import NodeState
from gpuwarden.model.devices import Status
from gpuwarden.model.health import GpuState
from gpuwarden.model.owners import Owner
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device, Snapshot, SourceStatus

# How long a GPU must be silent before it counts as hung.
HANG_AFTER = 3.0
_NO_READINGS = Readings()


class Reader:
    """The supervisor of the reading worker. It reads only when there is something new."""

    is_stuck = False

    def __init__(self, world, health):
        self._world, self._health = world, health
        self.is_held = self.is_resuming = self.is_listening = False
        self.node = None
        self._due = math.inf

    def read_soon(self, longest=1.0):
        world = self._world
        if (due := world.now + world.rng.uniform(longest / 10, longest)) < self._due:
            self._due = due
            world.loop.call_at(due, self._read)

    def read_now(self, uuids):
        self.read_soon(0.05)

    def hold(self):
        self.is_held, self.is_listening = True, False
        if self.node:
            gpus = [replace(each, status=Status.RELEASED, values={}) for each in self.node.gpus]
            self._publish(gpus, None)

    async def release(self):
        self._world.require_life()
        self._world.truth.driver_is_released()
        await self._world.delay(0.01, 0.2)

    def resume(self):
        if self.is_held:
            self.is_held, self.is_resuming = False, True
            self.read_soon(0.5)

    def _read(self):
        world, self._due = self._world, math.inf
        if world.agent and world.agent.reader is self and not self.is_held:
            self.is_resuming, self.is_listening = False, True
            self._publish(list(map(self._state_of, world.cards)), world.kernel.has_library_mismatch)
            world.truth.is_read(self.node)

    def _state_of(self, card):
        now = self._world.loop.time()
        if card.is_hung:
            status = Status.HUNG if now - card.hangs_since >= HANG_AFTER else Status.UNREADABLE
            slices = self.node.gpus[card.index].slices if self.node else ()
            return GpuState(card.gpu, status, card.is_partitioned, slices, {}, -math.inf, now)
        self._health.tracker.health_of(card.gpu.uuid).setup = card.setup()
        fabric = interconnect.JOINED if now >= card.fabric_at else interconnect.IN_PROGRESS
        values = {} if card.is_partitioned else {interconnect.FABRIC_STATUS: fabric}
        slices = tuple(card.usable_slices)
        return GpuState(card.gpu, Status.UP, card.is_partitioned, slices, values, now, now)

    def _publish(self, gpus, has_library_mismatch):
        self.node = NodeState(
            gpus=gpus,
            known=[each.gpu for each in gpus],
            listed_count=None if self.is_held else len(gpus),
            is_released=self.is_held,
            has_library_mismatch=has_library_mismatch,
        )
        self._health.changed()


class Owners:
    """Knows the jobs as of its last refresh, or of the last reading."""

    def __init__(self, world):
        self._world = world
        # None while it cannot tell.
        self.jobs = None

    def look(self):
        scheduler = self._world.scheduler
        self.jobs = None if scheduler.is_blind else [e for e in scheduler.jobs if e.has_arrived]

    async def refresh(self, timeout):
        self._world.require_life()
        await self._world.delay(0.005, 0.05)
        self.look()

    async def doubts(self, devices, snapshot):
        if self.jobs is None:
            return ["the owners are unknown"]
        known, gpus = {each.key for each in devices}, {each.gpu for each in devices}
        jobs = (each for each in self.jobs if each.card.gpu in gpus)
        return ["unresolved" for e in jobs if (e.card.gpu.uuid, e.instance_id) not in known]

    def resolve(self, device):
        if self.jobs is None:
            return replace(device, doubted_by=("jobs",))
        jobs = (e for e in self.jobs if (e.card.gpu.uuid, e.instance_id) == device.key)
        owners = tuple(Owner("jobs", (("job_id", str(each.number)),)) for each in jobs)
        return replace(device, owners=owners, allocated=bool(owners))


class Cycle:
    """What RepairService and RepairMonitor use of the real cycle."""

    dcgm = None

    def __init__(self, world, settings, health, reader):
        self.settings, self.health, self._reader = settings, health, reader
        self.driver = SimpleNamespace(supervisor=reader, is_local=True)
        self.entities = SimpleNamespace(supervisors=[])
        self.owners = Owners(world)
        plugin = SimpleNamespace(hands_out_devices=world.options.fence == "plugin")
        self.outputs = SimpleNamespace(all=[plugin], tell=lambda _: None)
        self.page = SimpleNamespace(not_ready="starting")
        self.repairs, self.snapshot = RepairProgress(), Snapshot("node")
        self._changed, self._published = asyncio.Event(), asyncio.Event()
        health.changed = self._changed.set
        self._node = self._inputs = None

    async def run(self):
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._reader.node:
                self._publish()
                self._published.set()
                self._published.clear()

    def _publish(self):
        tracker, node = self.health.tracker, self._reader.node
        if node is not self._node:
            self.owners.look()
        fenced = [uuid for uuid, holders in tracker.fences.items() if holders]
        inputs = msgspec.json.encode(tracker.state), fenced, self.owners.jobs, tracker.is_restored
        if node is self._node and inputs == self._inputs:  # most cycles, and the costly part
            return
        self._node, self._inputs = node, inputs
        self.health.take_node(node)
        devices = (tracker.with_health(each) for gpu in node.gpus for each in _devices(gpu))
        driver = SourceStatus("nvml", not node.is_released, "", None)
        self.snapshot = Snapshot("node", tuple(map(self.owners.resolve, devices)), driver)

    async def next_snapshot(self):
        await self._published.wait()

    async def until_gpus_are_known(self):
        async with up_to(60):
            while not self.health.knows_all_gpus:
                await self.next_snapshot()

    def call_again(self, uuid):
        return False


def _devices(state):
    is_up, at = state.status is Status.UP, state.read_at
    for part in (None, *state.slices):
        is_allocatable = bool(part) or not state.partitioned
        rest = None, _NO_READINGS, _NO_READINGS, None, is_allocatable, at, at
        yield Device(state.gpu, part, is_up, *rest)
