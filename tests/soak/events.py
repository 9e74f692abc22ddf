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
from soak.scraper import Scraper
from soak.truth import SLURM_GPUS, Gpu
from soak.workload import Workload

PER_SECOND = 20
# While the test only waits for faults to begin or end.
_PER_SECOND_MEANWHILE = 5
_MAX_BEHIND = 0.5
# Two GPUs at a time get most events, so that some pods last less than a cycle and others long.
_HOT_WEIGHT, _HOT_FOR = 8, 150


class Kind(NamedTuple):
    """A kind of event. `name` is a method of Workload or of Faults."""

    name: str
    weight: float
    # What no other event may use meanwhile. Each GPU has its own of those in _OF_GPU.
    needs: tuple[str, ...] = ()
    longest: float = 0.0
    # How long the first of its kind lasts, if less than the longest is enough to show.
    first: float = 0.0
    # "worker" or "agent".
    replaces: str = ""
    # For how long after its end those stay in use, so that the agent gets to see it.
    pause: float = 0.0
    # The first of its kind waits until one of that kind is over, which it would spoil.
    after: str = ""


_OF_GPU = _LAYOUT, _XIDS, _STATE = "layout", "xids", "state"
_RESET = (*_OF_GPU, "worker", "slurm")
# After a failure, the agent would wait 5 minutes.
_AUTO_RESET = (*_RESET, "disk", "kubelet")
_JOBS = tuple(f"{_LAYOUT} {index}" for index in range(SLURM_GPUS))
_RESTART = ("worker", "disk", "commands")
# The weights add up to about 1,000. A stretch opens with one of each new kind, in this order.
KINDS = (
    Kind("agent_freeze", 0.5, ("worker", "commands"), longest=11, first=4.5, replaces="agent"),
    Kind("agent_kill", 1.5, _RESTART, longest=2, first=0.5, replaces="agent"),
    Kind("agent_restart", 1, _RESTART, longest=2, first=0.5, replaces="agent"),
    Kind("lasting_state", 0.7, (_STATE,)),
    Kind("hang", 3, (_LAYOUT, _STATE), longest=9),
    Kind("loss", 3, (_LAYOUT, _STATE), longest=8),
    Kind("driver_stall", 0.8, ("worker",), longest=9),
    Kind("firmware_timeout", 0.4, _AUTO_RESET, replaces="worker"),
    Kind("auto_reset", 1.2, (*_AUTO_RESET, *_JOBS), replaces="worker"),
    Kind("reset", 0.8, _RESET, replaces="worker", after="auto_reset"),
    Kind("fatal_xid", 2, (_STATE, "commands"), longest=limits.QUARANTINE + 2),
    Kind("health_clear", 1, (_LAYOUT, _STATE, "commands")),
    Kind("brief_state", 4, (_STATE,), longest=8),
    Kind("reload", 8, ("counters",), pause=limits.RELOAD),
    Kind("bad_reload", 3, ("counters",), pause=limits.RELOAD),
    Kind("full_disk", 2, ("disk",), longest=3, pause=limits.USAGE_SAVE, after="reset"),
    Kind("slow_kubelet", 1, ("kubelet",), longest=3),
    Kind("dcgm_outage", 1.5, ("dcgm",), longest=5, replaces="worker"),
    Kind("slurm_outage", 0.7, ("slurm",), 3, pause=limits.CONTROLLER_RETRY, after="reset"),
    Kind("worker_freeze", 0.5, ("worker",), longest=5, first=4, replaces="worker", after="reset"),
    Kind("worker_kill", 1.5, ("worker",), replaces="worker", after="worker_freeze"),
    Kind("kubelet_restart", 1.2, ("kubelet",), 2, pause=limits.NEW_OWNER, after="auto_reset"),
    Kind("clock_jump", 5, _JOBS),
    Kind("xid_storm", 3, (_XIDS,)),
    Kind("xid", 120, (_XIDS,)),
    Kind("mig_switch", 6, (_LAYOUT,)),
    Kind("slice_add", 100, (_LAYOUT,)),
    Kind("slice_remove", 70, (_LAYOUT,)),
    Kind("pod_start", 190, (_LAYOUT,)),
    Kind("pod_end", 180, (_LAYOUT,)),
    Kind("pod_swap", 170, (_LAYOUT,)),
    Kind("load_change", 120, (_LAYOUT,)),
)
WITH_ONE_AGENT = [each for each in KINDS if each.replaces != "agent"]
WITH_ONE_WORKER = [each for each in KINDS if not each.replaces]
WITHOUT_FAULTS = [each for each in KINDS if hasattr(Workload, each.name)]


class Events:
    """Plays random events on a node, and logs them."""

    tasks: asyncio.TaskGroup

    def __init__(self, node: Node, scraper: Scraper, seed: int) -> None:
        self.counts = Counter[str]()
        self.log: list[str] = []
        self._gpus, self._random = node.truth.gpus, Random(seed)
        self._time = node.time
        self._workload = Workload(node, self._random)
        self.faults = Faults(node, scraper, self._workload, self._random, self.note)
        self._in_use: set[str] = set()
        # The names of those that were pending and are still running.
        self._first: set[str] = set()
        # These come next, and last long enough to show.
        self.pending: list[Kind] = []
        self._running = 0
        self._hot: list[Gpu] = []

    def note(self, text: str) -> None:
        self.log.append(f"{time.monotonic():.3f} {text}")

    def populate(self) -> None:
        """Give the node its first slices and pods."""
        for gpu in self._gpus:
            self._workload.mig_switch(gpu)
        for gpu in self._gpus:
            self._workload.slice_add(gpu)
            for _ in range(4):
                self._workload.pod_start(gpu)

    async def play(self, count: int, kinds: Sequence[Kind] = KINDS) -> None:
        """Play `count` events, and then more until no kind is pending."""
        end, due = self.counts.total() + count, time.monotonic()
        while self.pending or self._first or self.counts.total() < end:
            if self.counts.total() % _HOT_FOR == 0:
                self._hot = self._random.sample(self._gpus, 2)
            # Further faults would be in the way of those that are pending.
            is_over = self.counts.total() >= end
            drawn = WITHOUT_FAULTS if is_over or self.pending else kinds
            rate = _PER_SECOND_MEANWHILE if is_over else PER_SECOND
            due = max(due, time.monotonic() - _MAX_BEHIND) + self._random.expovariate(rate)
            anywhere = self._random.sample(self._gpus, len(self._gpus))
            if not any(self._try(kind, gpu) for kind in self.pending for gpu in anywhere):
                while not self._try(*self._draw(drawn)):
                    pass
            await asyncio.sleep(due - time.monotonic())

    def leave_one_pod(self) -> None:
        """Give the shared GPU a single owner, whose activity must then come from DCGM."""
        for gpu in (each for each in self._gpus if each.most_owners > 1):
            self._workload.drain(gpu)
            self._workload.pod_start(gpu)

    def end_all_owners(self) -> None:
        for gpu in self._gpus:
            self._workload.drain(gpu)

    async def finish(self) -> None:
        """End the faults that are still running."""
        self.faults.is_cut_short = True
        while self._running:  # noqa: ASYNC110 (a count has no events)
            await asyncio.sleep(0.05)
        self.faults.is_cut_short = False

    def _draw(self, kinds: Sequence[Kind]) -> tuple[Kind, Gpu]:
        (kind,) = self._random.choices(kinds, [each.weight for each in kinds])
        weights = [_HOT_WEIGHT if each in self._hot else 1 for each in self._gpus]
        (gpu,) = self._random.choices(self._gpus, weights)
        return kind, gpu

    def _try(self, kind: Kind, gpu: Gpu) -> bool:
        needs = {f"{e} {gpu.index}" if e in _OF_GPU else e for e in kind.needs}
        is_early = kind.after in self._first.union(each.name for each in self.pending)
        if needs & self._in_use or is_early:
            return False
        if kind in WITHOUT_FAULTS:
            if (done := getattr(self._workload, kind.name)(gpu)) is None:
                return False
        else:
            seconds = kind.longest * self._random.random()
            if kind in self.pending:
                seconds = kind.first or kind.longest
            done = f"for {seconds:.2f} s" if seconds else ""
            self._in_use |= needs
            self._running += 1
            self._first |= {kind.name} if kind in self.pending else set()
            self.tasks.create_task(self._run_fault(kind, gpu, seconds, needs))
        self.counts[kind.name] += 1
        self.pending = [each for each in self.pending if each != kind]
        where = f", GPU {gpu.index}" if set(kind.needs) & {*_OF_GPU} else ""
        self.note(f"{kind.name}{where} {done}")
        return True

    async def _run_fault(self, kind: Kind, gpu: Gpu, seconds: float, needs: set[str]) -> None:
        await getattr(self.faults, kind.name)(gpu, seconds)
        self._first.discard(kind.name)
        self._running -= 1
        await self._time.sleep(kind.pause)
        self._in_use -= needs
