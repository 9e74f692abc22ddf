"""Faults of the schedulers, the files and the clock."""

import asyncio
import errno
import signal
import time

from soak import limits
from soak.faults.base import BaseFaults
from soak.node import MARKERS
from soak.truth import Fault, Gpu, Pod

_JUMPS = (-3 * 86400, -3600, -30, -2, 2, 30, 3600, 3 * 86400)


class NodeFaults(BaseFaults):
    async def kubelet_restart(self, _gpu: Gpu, seconds: float) -> None:
        kubelet = self._node.kubelet
        with self._truth.fault_period(Fault.KUBELET_RESTART, recovery=limits.PARTIAL_LIST_GRACE):
            # Only pods that the agent knows: a new one would be its sign that the list is complete.
            stages = set[Pod](), set(kubelet.last_answers[0][::2])
            self._workload.has_kubelet = False
            await kubelet.stop()
            await asyncio.sleep(self._random.choice((0, seconds / 3)))
            kubelet.known = set()
            await kubelet.start(time.time() + self._truth.clock_offset.now)
            for kubelet.known in stages:
                await asyncio.sleep(seconds / 3)
            kubelet.known, self._workload.has_kubelet = None, True

    async def slow_kubelet(self, _gpu: Gpu, seconds: float) -> None:
        lag = self._random.choice((0.4, 1.2))
        with self._truth.fault_period(Fault.SLOW_KUBELET, recovery=lag):
            self._node.kubelet.lag = lag
            await self._wait_out(seconds)
            self._node.kubelet.lag = 0.0

    async def slurm_outage(self, _gpu: Gpu, seconds: float) -> None:
        with self._truth.fault_period(Fault.NO_CONTROLLER, recovery=limits.CONTROLLER_RETRY):
            self._node.slurm.set_controller(is_up=False)
            # In real time, so that it is over before the agent's next call, and its pause doubles.
            await asyncio.sleep(seconds)
            self._node.slurm.set_controller(is_up=True)

    async def reload(self, _gpu: Gpu, _seconds: float) -> None:
        self._reload(self._random.choice([e for e in MARKERS if e != self._truth.marker.now]))

    async def bad_reload(self, _gpu: Gpu, _seconds: float) -> None:
        if not self._was(time.monotonic(), Fault.NO_AGENT):
            self._reload(None)

    async def clock_jump(self, _gpu: Gpu, _seconds: float) -> None:
        # A job whose start or end the agent has yet to learn would get Slurm's times as they are.
        await self._node.time.sleep(limits.NEW_OWNER)
        await self.until(self._knows_jobs, "Slurm or the agent does not come back")
        began, offset = time.monotonic(), self._truth.clock_offset.now + self._random.choice(_JUMPS)
        self._node.preload.set_clock_ahead(offset)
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

    def _knows_jobs(self) -> bool:
        since = self._node.time.before(time.monotonic(), limits.NEW_OWNER)
        return not self._was(since, Fault.NO_AGENT, Fault.AGENT_FREEZE, Fault.NO_CONTROLLER)

    def _reload(self, marker: str | None) -> None:
        self._node.write_counters(marker)
        # An agent that is starting has no handler yet.
        if self._random.random() < 0.5 and not self._was(time.monotonic(), Fault.NO_AGENT):
            self._node.agent.process.send_signal(signal.SIGHUP)
