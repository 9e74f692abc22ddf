"""Events that last. Each takes a GPU, which some ignore, and how long to go on."""

import asyncio
import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable
from random import Random

from soak import promises
from soak.allowance import WORKER
from soak.node import MARKERS, Node
from soak.page import BrokenPromiseError
from soak.truth import Gpu, Pod, Trouble
from soak.workload import Workload

_JUMPS = (-3 * 86400, -3600, -30, -2, 2, 30, 3600, 3 * 86400)


class Faults:
    def __init__(
        self, node: Node, workload: Workload, random: Random, tell: Callable[[str], None]
    ) -> None:
        self._node, self._truth, self._workload = node, node.truth, workload
        self._random, self._tell = random, tell
        self.is_cut_short = False

    async def hang(self, gpu: Gpu, seconds: float) -> None:
        with self._truth.spell(Trouble.HANG, gpu):
            self._set_fault(gpu, "hang")
            await self._go_on(seconds)
            self._set_fault(gpu, "")

    async def loss(self, gpu: Gpu, seconds: float) -> None:
        with self._truth.spell(Trouble.LOSS, gpu, promises.LOST_RETRY) as spell:
            worker = self._node.agent.children()[:1]
            self._set_fault(gpu, "lost")
            await self._go_on(seconds)
            self._set_fault(gpu, "")
        # A worker that started meanwhile cannot see it. A scout starts, and then a replacement.
        if worker != self._node.agent.children()[:1] or self._was(spell.began, *WORKER):
            aftermath = promises.SCOUT_PERIOD + 2 * promises.HANDOVER
            with self._truth.spell(Trouble.HANDOVER, aftermath=aftermath):
                pass

    async def worker_kill(self, _gpu: Gpu, _seconds: float) -> None:
        # One that dies young is not replaced at once.
        is_young = self._was(time.monotonic() - promises.SETTLED, *WORKER)
        with (
            self._truth.spell(Trouble.HANDOVER, aftermath=promises.HANDOVER),
            self._truth.spell(
                Trouble.NO_WORKER, aftermath=promises.HANDOVER + is_young * promises.WORKER_RETRY
            ),
        ):
            _signal(self._node.agent.children()[:1], signal.SIGKILL)

    async def worker_freeze(self, _gpu: Gpu, seconds: float) -> None:
        aftermath = promises.HANDOVER + promises.WORKER_RETRY
        with self._truth.spell(Trouble.FREEZE, aftermath=aftermath) as spell:
            _signal(worker := self._node.agent.children()[:1], signal.SIGSTOP)
            await self._go_on(seconds)
            if worker and worker == self._node.agent.children()[:1]:
                spell.aftermath = promises.HANDOVER
                _signal(worker, signal.SIGCONT)

    async def kubelet_restart(self, _gpu: Gpu, seconds: float) -> None:
        kubelet = self._node.kubelet
        with self._truth.spell(Trouble.KUBELET_RESTART, aftermath=promises.PARTIAL_LIST_GRACE):
            # Only pods that the agent knows: a new one would be its sign that the list is whole.
            stages = set[Pod](), set(kubelet.last_answers[0][::2])
            self._workload.admits = False
            await kubelet.stop()
            await asyncio.sleep(self._random.choice((0, seconds / 3)))
            kubelet.known = set()
            await kubelet.start()
            for kubelet.known in stages:
                await asyncio.sleep(seconds / 3)
            kubelet.known, self._workload.admits = None, True

    async def slow_kubelet(self, _gpu: Gpu, seconds: float) -> None:
        lag = self._random.choice((0.4, 1.2))
        with self._truth.spell(Trouble.SLOW_KUBELET, aftermath=lag):
            self._node.kubelet.lag = lag
            await self._go_on(seconds)
            self._node.kubelet.lag = 0.0

    async def reload(self, _gpu: Gpu, _seconds: float) -> None:
        self._reload(self._random.choice([e for e in MARKERS if e != self._truth.marker.now]))

    async def bad_reload(self, _gpu: Gpu, _seconds: float) -> None:
        self._reload(None)

    async def clock_jump(self, _gpu: Gpu, _seconds: float) -> None:
        began, offset = time.monotonic(), self._truth.clock_offset.now + self._random.choice(_JUMPS)
        self._node.clock.set_ahead(offset)
        self._truth.clock_offset.add(offset, began)
        self._tell(f"the clock is {offset} s ahead")

    async def full_disk(self, _gpu: Gpu, seconds: float) -> None:
        filler, began = self._node.state_dir / "filler", time.monotonic()
        with (
            self._truth.spell(Trouble.FULL_DISK, aftermath=promises.SAVE_RETRY),
            filler.open("wb", buffering=0) as file,
        ):
            # Again and again, since a save that was under way frees its old file.
            while self._goes_on(began, seconds):
                try:
                    file.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    await asyncio.sleep(0.1)
            filler.unlink()

    async def health_clear(self, gpu: Gpu, _seconds: float) -> None:
        began = time.monotonic()
        gpu.note(began, is_condemned=None if gpu.states.now.is_condemned else False)
        status, output = await self._node.command("health", "clear", gpu.index)
        # It fails over a verdict that it cannot save, or one that the driver still reported.
        if status and not self._was(began - promises.VALUE, *Trouble):
            raise BrokenPromiseError(f"health clear {gpu.index} failed", output)
        gpu.note(time.monotonic(), is_condemned=False)

    async def reset(self, gpu: Gpu, _seconds: float) -> None:
        self._workload.drain(gpu)
        self._workload.fatal_xid(gpu)
        await self.clock_jump(gpu, 0)
        began, (resets, layout) = time.monotonic(), self._setup(gpu)
        gpu.note(began, is_in_repair=True, is_condemned=None)
        self._truth.resets.add((self._truth.resets.now[0], self._truth.resets.now[1] + 1), began)
        with self._truth.spell(Trouble.NO_WORKER, aftermath=promises.HANDOVER):
            status, output = await self._node.command("reset", gpu.index, "--yes", "--wait", "30s")
        self._tell(f"the reset of GPU {gpu.index} ended with status {status}")
        # Without a journal it must not go on.
        is_excused = self._was(began, Trouble.FULL_DISK) and "cannot write the journal" in output
        # Nor for a GPU whose return it has yet to see. The scrapes tell whether that is late.
        was_lost = any(e.trouble is Trouble.LOSS and e.gpu is gpu for e in self._truth.spells)
        is_excused |= was_lost and f"GPU {gpu.index} has lost" in output
        if status and not is_excused:
            raise BrokenPromiseError(f"the reset of GPU {gpu.index} failed", output)
        if self._setup(gpu) != (resets + (status == 0), layout) or self._node.api.is_cordoned:
            found = self._setup(gpu), self._node.api.node
            raise BrokenPromiseError(
                f"GPU {gpu.index} is not back as it was", layout, found, output
            )
        done = self._truth.resets.now[0] + (status == 0)
        self._truth.resets.add((done, done), time.monotonic())
        self._workload.take_over_layout(gpu)
        gpu.note(time.monotonic(), is_condemned=status != 0)

    async def _go_on(self, seconds: float) -> None:
        began = time.monotonic()
        while self._goes_on(began, seconds):  # noqa: ASYNC110 (fair time has no events)
            await asyncio.sleep(0.05)

    def _goes_on(self, began: float, seconds: float) -> bool:
        return not self.is_cut_short and self._node.time.between(began, time.monotonic()) < seconds

    def _reload(self, marker: str | None) -> None:
        self._node.write_counters(marker)
        if self._random.random() < 0.5:
            self._node.agent.process.send_signal(signal.SIGHUP)

    def _set_fault(self, gpu: Gpu, fault: str) -> None:
        began = time.monotonic()
        self._node.machine.fault(str(gpu.index), fault or "none")
        gpu.note(began, fault=fault)

    def _setup(self, gpu: Gpu) -> tuple[int, object]:
        found = self._node.machine.describe()["gpus"][gpu.index]
        slices = [(each["profile"], each["start"]) for each in found["slices"]]
        return found["resets"], (found["mig"], found["persistence"], slices)

    def _was(self, since: float, *troubles: Trouble) -> bool:
        spells = self._truth.spells
        return any(e.trouble in troubles and e.ended + e.aftermath >= since for e in spells)


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
