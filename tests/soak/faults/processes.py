"""Faults of the agent, its workers and DCGM's engine."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterable

from soak import limits
from soak.delays import WORKER
from soak.faults.base import BaseFaults
from soak.page import CheckError
from soak.truth import Fault, Gpu


class ProcessFaults(BaseFaults):
    async def worker_kill(self, _gpu: Gpu, _seconds: float) -> None:
        # One that dies young is not replaced at once.
        is_young = self._was(time.monotonic() - limits.SETTLED, *WORKER)
        with (
            self._truth.fault_period(Fault.WORKER_SWITCH, recovery=limits.WORKER_SWITCH),
            self._truth.fault_period(
                Fault.NO_WORKER, recovery=limits.WORKER_SWITCH + is_young * limits.WORKER_RETRY
            ),
        ):
            _signal(self._node.worker(), signal.SIGKILL)

    async def worker_freeze(self, _gpu: Gpu, seconds: float) -> None:
        recovery = limits.WORKER_SWITCH + limits.WORKER_RETRY
        with self._truth.fault_period(Fault.FREEZE, recovery=recovery) as period:
            _signal(worker := self._node.worker(), signal.SIGSTOP)
            await self._wait_out(seconds)
            if worker and worker == self._node.worker():
                period.recovery = limits.WORKER_SWITCH
                _signal(worker, signal.SIGCONT)

    async def dcgm_outage(self, _gpu: Gpu, seconds: float) -> None:
        mode = self._random.choice(("stop", "freeze", "stall"))
        with self._truth.fault_period(Fault.DCGM, recovery=limits.DCGM_RETURN):
            self._note(f"DCGM's engine: {mode}")
            self._node.machine.set_dcgm(mode)
            await self._wait_out(seconds)
            self._node.machine.set_dcgm("restart" if mode == "stop" else "run")

    async def agent_freeze(self, _gpu: Gpu, seconds: float) -> None:
        agent = self._node.agent
        frozen = [agent.process.pid, *self._random.choice(([], agent.children()))]
        self._note(f"{len(frozen)} processes are frozen")
        with self._truth.fault_period(Fault.AGENT_FREEZE), self._node.time.stopped():
            _signal(frozen, signal.SIGSTOP)
            await asyncio.sleep(seconds)
            _signal(frozen, signal.SIGCONT)

    async def agent_restart(self, _gpu: Gpu, seconds: float) -> None:
        await self._replace_agent(signal.SIGTERM, seconds)

    async def agent_kill(self, _gpu: Gpu, seconds: float) -> None:
        await self._replace_agent(signal.SIGKILL, seconds)

    async def start_agent(self) -> None:
        """Start an agent, and wait until it serves every GPU."""
        with self._truth.fault_period(Fault.NO_AGENT), self._truth.fault_period(Fault.NO_WORKER):
            # It would refuse to start with an invalid file.
            self._node.write_counters(self._truth.marker.now)
            self._node.start_agent()
            self._truth.resets.add((0, 0), began := time.monotonic())
            await self.until(lambda: self._scraper.complete_at > began, "the agent does not start")

    async def _replace_agent(self, number: int, seconds: float) -> None:
        with self._truth.fault_period(Fault.NO_AGENT) as period:
            with self._node.time.stopped():
                status = await self._node.stop_agent(number)
                if status != (0 if number == signal.SIGTERM else -number):
                    raise CheckError(f"the agent ended with status {status}")
                await asyncio.sleep(seconds)
            await self.start_agent()
        self._postpone_recoveries(period.began, Fault.BAD_STATE, Fault.LOSS, *WORKER)


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
