"""Draws the events, and keeps apart those that cannot happen together."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from soak import limits
from soak.faults import Faults
from soak.node import Node
from soak.truth import Gpu
from soak.workload import Workload

PER_SECOND = 20
_MAX_BEHIND = 0.5
# Two GPUs at a time get most events, so that some pods last less than a cycle and others long.
_HOT_WEIGHT, _HOT_FOR = 8, 150


class Kind(NamedTuple):
    """A kind of event. `name` is a method of Workload or of Faults."""

    name: str
    weight: float
    # What no other event may use meanwhile. Each GPU has a "layout" and a "health".
    needs: tuple[str, ...] = ()
    longest: float = 0.0
    replaces_worker: bool = False
    # For how long after its end those stay in use, so that the agent gets to see it.
    pause: float = 0.0
    # The first of its kind waits until one of that kind is over, which it would spoil.
    after: str = ""


_LAYOUT, _HEALTH = ("layout",), ("health",)
# The weights add up to about 1,000. A run opens with one of each, in this order.
KINDS = (
    Kind("hang", 3, _LAYOUT, longest=9),
    Kind("loss", 3, _LAYOUT, longest=8),
    Kind("reset", 1.2, (*_LAYOUT, *_HEALTH, "worker"), replaces_worker=True),
    Kind("reload", 8, ("counters",), pause=limits.RELOAD),
    Kind("full_disk", 2, ("disk",), longest=3, after="reset"),
    Kind("bad_reload", 3, ("counters",), pause=limits.RELOAD),
    Kind("slow_kubelet", 1, ("kubelet",), longest=3),
    Kind("worker_freeze", 0.5, ("worker",), longest=5, replaces_worker=True, after="reset"),
    Kind("worker_kill", 1.5, ("worker",), replaces_worker=True, after="worker_freeze"),
    Kind("kubelet_restart", 1.2, ("kubelet",), 2, pause=limits.NEW_OWNER, after="worker_kill"),
    Kind("health_clear", 2, (*_LAYOUT, *_HEALTH)),
    Kind("clock_jump", 10),
    Kind("fatal_xid", 2, _HEALTH),
    Kind("xid_storm", 3, _HEALTH),
    Kind("xid", 120, _HEALTH),
    Kind("mig_switch", 6, _LAYOUT),
    Kind("slice_add", 100, _LAYOUT),
    Kind("slice_remove", 70, _LAYOUT),
    Kind("pod_start", 190, _LAYOUT),
    Kind("pod_end", 180, _LAYOUT),
    Kind("pod_swap", 170, _LAYOUT),
    Kind("load_change", 120, _LAYOUT),
)
WITH_ONE_WORKER = [each for each in KINDS if not each.replaces_worker]
WITHOUT_FAULTS = [each for each in KINDS if hasattr(Workload, each.name)]


class Events:
    """Plays random events on a node, and logs them."""

    tasks: asyncio.TaskGroup

    def __init__(self, node: Node, seed: int) -> None:
        self.counts = Counter[str]()
        self.log: list[str] = []
        self._gpus, self._random = node.truth.gpus, Random(seed)
        self._began, self._time = time.monotonic(), node.time
        self._workload = Workload(node, self._random)
        self._faults = Faults(node, self._workload, self._random, self.note)
        self._in_use: set[str] = set()
        self._finished = {""}
        # These come next, and last long enough to show.
        self.pending = list(KINDS)
        self._running = 0
        self._hot: list[Gpu] = []

    def note(self, text: str) -> None:
        self.log.append(f"{time.monotonic() - self._began:8.3f} {text}")

    def populate(self) -> None:
        """Give the node its first slices and pods."""
        for gpu in self._gpus[2:]:
            self._workload.mig_switch(gpu)
        for gpu in self._gpus:
            self._workload.slice_add(gpu)
            for _ in range(4):
                self._workload.pod_start(gpu)

    async def play(self, count: int, kinds: Sequence[Kind] = KINDS) -> None:
        """Play `count` events, and then more until no kind is pending."""
        end, due = self.counts.total() + count, time.monotonic()
        while self.pending or self.counts.total() < end:
            if self.counts.total() % _HOT_FOR == 0:
                self._hot = self._random.sample(self._gpus, 2)
            due = max(due, time.monotonic() - _MAX_BEHIND) + self._random.expovariate(PER_SECOND)
            anywhere = self._random.sample(self._gpus, len(self._gpus))
            if not any(self._try(kind, gpu) for kind in self.pending for gpu in anywhere):
                while not self._try(*self._draw(kinds)):
                    pass
            await asyncio.sleep(due - time.monotonic())

    async def finish(self) -> None:
        """End the faults that are still running."""
        self._faults.is_cut_short = True
        while self._running:  # noqa: ASYNC110 (a count has no events)
            await asyncio.sleep(0.05)
        self._faults.is_cut_short = False

    def _draw(self, kinds: Sequence[Kind]) -> tuple[Kind, Gpu]:
        (kind,) = self._random.choices(kinds, [each.weight for each in kinds])
        weights = [_HOT_WEIGHT if each in self._hot else 1 for each in self._gpus]
        (gpu,) = self._random.choices(self._gpus, weights)
        return kind, gpu

    def _try(self, kind: Kind, gpu: Gpu) -> bool:
        needs = {f"{e} {gpu.index}" if e in _LAYOUT + _HEALTH else e for e in kind.needs}
        if needs & self._in_use or kind.after not in self._finished:
            return False
        if kind in WITHOUT_FAULTS:
            if (done := getattr(self._workload, kind.name)(gpu)) is None:
                return False
        else:
            seconds = kind.longest * (1 if kind in self.pending else self._random.random())
            done = f"for {seconds:.2f} s" if seconds else ""
            self._in_use |= needs
            self._running += 1
            self.tasks.create_task(self._run_fault(kind, gpu, seconds, needs))
        self.counts[kind.name] += 1
        self.pending = [each for each in self.pending if each != kind]
        where = f", GPU {gpu.index}" if set(kind.needs) & {*_LAYOUT, *_HEALTH} else ""
        self.note(f"{kind.name}{where} {done}")
        return True

    async def _run_fault(self, kind: Kind, gpu: Gpu, seconds: float, needs: set[str]) -> None:
        await getattr(self._faults, kind.name)(gpu, seconds)
        self._finished.add(kind.name)
        self._running -= 1
        await self._time.sleep(kind.pause)
        self._in_use -= needs
