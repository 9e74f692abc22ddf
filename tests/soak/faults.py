"""Events that take time. Each gets a GPU, which some ignore, and its length in seconds."""

import asyncio
import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable
from random import Random

from soak import limits
from soak.delays import WORKER
from soak.node import MARKERS, Node
from soak.page import CheckError
from soak.truth import Fault, Gpu, Pod
from soak.workload import Workload

_JUMPS = (-3 * 86400, -3600, -30, -2, 2, 30, 3600, 3 * 86400)


class Faults:
    def __init__(
        self, node: Node, workload: Workload, random: Random, note: Callable[[str], None]
    ) -> None:
        self._node, self._truth, self._workload = node, node.truth, workload
        self._random, self._note = random, note
        self.is_cut_short = False

    async def hang(self, gpu: Gpu, seconds: float) -> None:
        with self._truth.fault_period(Fault.HANG, gpu):
            self._set_fault(gpu, "hang")
            await self._wait_out(seconds)
            self._set_fault(gpu, "")

    async def loss(self, gpu: Gpu, seconds: float) -> None:
        with self._truth.fault_period(Fault.LOSS, gpu, limits.LOST_RETRY) as period:
            worker = self._node.agent.children()[:1]
            self._set_fault(gpu, "lost")
            await self._wait_out(seconds)
            self._set_fault(gpu, "")
        # A worker that started meanwhile cannot see it. A probe starts, and then a replacement.
        if worker != self._node.agent.children()[:1] or self._was(period.began, *WORKER):
            recovery = limits.PROBE_PERIOD + 2 * limits.WORKER_SWITCH
            with self._truth.fault_period(Fault.WORKER_SWITCH, recovery=recovery) as search:
                pass
            # The pause between probes doubles, so it can be as long as the loss has lasted.
            search.ended += period.ended - period.began

    async def worker_kill(self, _gpu: Gpu, _seconds: float) -> None:
        # One that dies young is not replaced at once.
        is_young = self._was(time.monotonic() - limits.SETTLED, *WORKER)
        with (
            self._truth.fault_period(Fault.WORKER_SWITCH, recovery=limits.WORKER_SWITCH),
            self._truth.fault_period(
                Fault.NO_WORKER, recovery=limits.WORKER_SWITCH + is_young * limits.WORKER_RETRY
            ),
        ):
            _signal(self._node.agent.children()[:1], signal.SIGKILL)

    async def worker_freeze(self, _gpu: Gpu, seconds: float) -> None:
        recovery = limits.WORKER_SWITCH + limits.WORKER_RETRY
        with self._truth.fault_period(Fault.FREEZE, recovery=recovery) as period:
            _signal(worker := self._node.agent.children()[:1], signal.SIGSTOP)
            await self._wait_out(seconds)
            if worker and worker == self._node.agent.children()[:1]:
                period.recovery = limits.WORKER_SWITCH
                _signal(worker, signal.SIGCONT)

    async def kubelet_restart(self, _gpu: Gpu, seconds: float) -> None:
        kubelet = self._node.kubelet
        with self._truth.fault_period(Fault.KUBELET_RESTART, recovery=limits.PARTIAL_LIST_GRACE):
            # Only pods that the agent knows: a new one would be its sign that the list is complete.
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
        with self._truth.fault_period(Fault.SLOW_KUBELET, recovery=lag):
            self._node.kubelet.lag = lag
            await self._wait_out(seconds)
            self._node.kubelet.lag = 0.0

    async def reload(self, _gpu: Gpu, _seconds: float) -> None:
        self._reload(self._random.choice([e for e in MARKERS if e != self._truth.marker.now]))

    async def bad_reload(self, _gpu: Gpu, _seconds: float) -> None:
        self._reload(None)

    async def clock_jump(self, _gpu: Gpu, _seconds: float) -> None:
        began, offset = time.monotonic(), self._truth.clock_offset.now + self._random.choice(_JUMPS)
        self._node.clock.set_ahead(offset)
        self._truth.clock_offset.add(offset, began)
        self._note(f"the clock is {offset} s ahead")

    async def full_disk(self, _gpu: Gpu, seconds: float) -> None:
        filler, began = self._node.state_dir / "filler", time.monotonic()
        with (
            self._truth.fault_period(Fault.FULL_DISK, recovery=limits.SAVE_RETRY),
            filler.open("wb", buffering=0) as file,
        ):
            # Again and again, since a save that was under way frees its old file.
            while self._is_lasting(began, seconds):
                try:
                    file.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    await asyncio.sleep(0.1)
            filler.unlink()

    async def health_clear(self, gpu: Gpu, _seconds: float) -> None:
        began = time.monotonic()
        gpu.note(began, is_unhealthy=None if gpu.states.now.is_unhealthy else False)
        status, output = await self._node.command("health", "clear", gpu.index)
        # It fails if it cannot save the health state, or if the driver still reports the issue.
        if status and not self._was(began - limits.VALUE, *Fault):
            raise CheckError(f"health clear {gpu.index} failed", output)
        gpu.note(time.monotonic(), is_unhealthy=False)

    async def reset(self, gpu: Gpu, _seconds: float) -> None:
        self._workload.drain(gpu)
        self._workload.fatal_xid(gpu)
        await self.clock_jump(gpu, 0)
        began, (resets, layout) = time.monotonic(), self._setup(gpu)
        gpu.note(began, is_in_repair=True, is_unhealthy=None)
        self._truth.resets.add((self._truth.resets.now[0], self._truth.resets.now[1] + 1), began)
        with self._truth.fault_period(Fault.NO_WORKER, recovery=limits.WORKER_SWITCH):
            status, output = await self._node.command("reset", gpu.index, "--yes", "--wait", "30s")
        self._note(f"the reset of GPU {gpu.index} ended with status {status}")
        # Without a journal it must not go on.
        is_excused = self._was(began, Fault.FULL_DISK) and "cannot write the journal" in output
        # Nor for a GPU whose return it has yet to see. The scrapes show whether that is late.
        was_lost = any(e.fault is Fault.LOSS and e.gpu is gpu for e in self._truth.periods)
        is_excused |= was_lost and f"GPU {gpu.index} has lost" in output
        if status and not is_excused:
            raise CheckError(f"the reset of GPU {gpu.index} failed", output)
        if self._setup(gpu) != (resets + (status == 0), layout) or self._node.api.is_tainted:
            found = self._setup(gpu), self._node.api.node
            raise CheckError(f"GPU {gpu.index} is not back as it was", layout, found, output)
        done = self._truth.resets.now[0] + (status == 0)
        self._truth.resets.add((done, done), time.monotonic())
        self._workload.adopt_layout(gpu)
        gpu.note(time.monotonic(), is_unhealthy=status != 0)

    async def _wait_out(self, seconds: float) -> None:
        began = time.monotonic()
        while self._is_lasting(began, seconds):  # noqa: ASYNC110 (running time has no events)
            await asyncio.sleep(0.05)

    def _is_lasting(self, began: float, seconds: float) -> bool:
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

    def _was(self, since: float, *faults: Fault) -> bool:
        periods = self._truth.periods
        return any(e.fault in faults and e.ended + e.recovery >= since for e in periods)


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
