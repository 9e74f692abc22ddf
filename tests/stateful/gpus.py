"""The GPUs as they really are, and the worker through which a repair changes them."""

import asyncio
import itertools
import math

from gpuwarden.driver.process import WorkerGoneError
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu, Placement, Slice
from gpuwarden.model.setups import ComputeInstanceSpec, Instance, Setup

# The start and the size of each slice.
LAYOUTS = (((0, 4), (4, 4)), ((0, 2), (2, 2), (4, 4)))
DEFAULT_POWER = 700_000


class Card:
    def __init__(self, index, *, is_partitioned):
        self.gpu = Gpu(index, f"GPU-{index}", f"00000000:1{index}:00.0", "H100", index)
        self.index, self.is_partitioned = index, is_partitioned
        self._ids = itertools.cycle(range(1, 1000))
        self.reboot()

    def reboot(self):
        self.wipe()
        self.partition(LAYOUTS[0])
        self.wanted_power = self.power

    def wipe(self, fabric_at=-math.inf):
        # By start. The second has those that are still without a compute instance.
        self.slices, self._empty = {}, set()
        self.power, self.hangs_since = DEFAULT_POWER, None
        self.fabric_at = fabric_at

    def partition(self, layout):
        self.slices, self._empty = {}, set()
        for start, size in layout if self.is_partitioned else ():
            self.create(start, size)
            self.fill(start)

    def create(self, start, size):
        number = next(self._ids)
        place = Placement(size, start, size)
        self.slices[start] = Slice(number, (f"MIG-{number}",), f"{size}g", None, place)
        self._empty.add(start)

    def fill(self, start):
        self._empty.discard(start)

    @property
    def usable_slices(self):
        return [each for start, each in sorted(self.slices.items()) if start not in self._empty]

    @property
    def is_hung(self):
        return self.hangs_since is not None

    @property
    def has_whole_layout(self):
        return not self.is_partitioned or tuple(map(span_of, self.usable_slices)) in LAYOUTS

    def setup(self):
        instances = []
        for start, size in sorted(map(span_of, self.slices.values())):
            parts = () if start in self._empty else (ComputeInstanceSpec(size),)
            instances.append(Instance(f"{size}g", size, size, start, size, parts))
        mig = self.is_partitioned
        return Setup(mig, mig, tuple(instances), power_limit=self.power)


def span_of(part):
    return part and (part.placement.start, part.placement.size)


def overlap(one, other):
    """Whether two spans share hardware. None is the whole GPU."""
    return not (one and other) or (one[0] < sum(other) and other[0] < sum(one))


class Worker:
    """Stands in for the process beneath the real ChangeWorker."""

    def __init__(self, world):
        world.require_life()
        self._world, self._operation = world, None
        self.is_open = True

    def __enter__(self):
        return self

    def __exit__(self):
        self.is_open = False

    def is_gone(self):
        return True

    async def wait_until_gone(self, timeout):
        self._world.require_life()
        await self._world.delay(0, 0.02)

    def send(self, operation):
        self._operation = operation

    async def receive(self, timeout):
        world, operation = self._world, self._operation
        world.require_life()
        await world.delay(0.005, 0.05 if operation else 0.3)
        if operation is None:
            return op.Answer()
        card = world.cards[operation.gpu.index]
        if card.is_hung:
            await asyncio.sleep(timeout)
            raise TimeoutError
        if world.agent.worker_deaths and not (
            isinstance(operation, op.Read) and world.rng.random() < 0.9
        ):
            world.agent.worker_deaths -= 1
            world.note("worker dies", operation)
            world.truth.of[card.index].worker_deaths += 1
            if world.rng.random() < 0.5:
                self._do(card, operation)
            raise WorkerGoneError
        return self._do(card, operation)

    def _do(self, card, operation):
        world = self._world
        match operation:
            case op.ReadSetup():
                return op.Answer(setup=card.setup())
            case op.ReadProcesses():
                jobs = (each for each in world.scheduler.jobs_on(card) if each.has_process)
                found = (op.GpuProcess(e.number, e.span and e.span[0], False) for e in jobs)
                return op.Answer(processes=tuple(found))
            case op.DestroyInstance(start=start) if start in card.slices:
                world.note("slice destroyed", f"GPU {card.index} at {start}")
                span = span_of(card.slices[start])
                world.rules.slice_is_destroyed(card, span)
                if not world.scheduler.end_jobs_unless_busy(card, span):
                    return op.Answer("in use")
                del card.slices[start]
            case op.CreateInstance(start=start, size=size):
                if any(overlap((start, size), span_of(each)) for each in card.slices.values()):
                    return op.Answer("no room")
                world.note("slice created", f"GPU {card.index} at {start}")
                card.create(start, size)
            case op.CreatePart(start=start) if start in card.slices:
                card.fill(start)
            case op.SetPowerLimit(milliwatts=power):
                world.note("power limit restored", f"GPU {card.index} to {power}")
                world.rules.power_is_set(card, power)
                card.power = power
            case _:
                return op.Answer("not found")
        world.node_changed()
        return op.Answer()
