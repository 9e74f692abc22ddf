"""Faults of a GPU, and of the driver as a whole."""

import asyncio
import time

from soak import limits
from soak.checks.health import ISSUE, SHOWS_IN_TIME
from soak.checks.view import UP
from soak.delays import WORKER
from soak.faults.base import BaseFaults
from soak.truth import Fault, FaultPeriod, Gpu

# The states that are an issue once they have lasted, with that issue.
_ISSUES = {
    "pcie-width=8": "pcie_narrow",
    "power-brake": "power_brake",
    "hw-thermal": "thermal_slowdown",
    "pcie-replays": "pcie_replays",
}
# A short run has no time for the others.
_QUICKEST = "pcie-replays"
# These are never an issue, and the others not while they are brief.
_HARMLESS = ("power-cap", "pcie-idle")
_BRIEF, _BRIEF_ON_LINKS = ("pcie-width=8", "power-brake"), ("nvlink-down", "fabric=unhealthy")


class GpuFaults(BaseFaults):
    async def hang(self, gpu: Gpu, seconds: float) -> None:
        with self._truth.fault_period(Fault.HANG, gpu):
            self._set_fault(gpu, "hang")
            await self._wait_out(seconds)
            self._set_fault(gpu, "")

    async def loss(self, gpu: Gpu, seconds: float) -> None:
        with self._truth.fault_period(Fault.LOSS, gpu, limits.LOST_RETRY) as period:
            worker = self._node.worker()
            self._set_fault(gpu, "lost")
            await self._wait_out(seconds)
            self._set_fault(gpu, "")
        # A worker that started meanwhile cannot see it. A probe starts, and then a replacement.
        if worker != self._node.worker() or self._was(period.began, *WORKER):
            await self._await_search(gpu, period)

    async def _await_search(self, gpu: Gpu, loss: FaultPeriod) -> None:
        """Allow for the search for a GPU that is back, until the agent has found it."""
        loss.recovery = limits.PROBE_PERIOD + 2 * limits.WORKER_SWITCH
        with self._truth.fault_period(Fault.WORKER_SWITCH, recovery=loss.recovery) as search:
            pass
        # One search serves all GPUs. Its pause doubles, so it can be as long as that has lasted.
        since, back_at = loss.began, loss.ended
        for each in reversed(self._truth.periods):
            if each.fault is Fault.LOSS and each.began < since <= each.ended:
                since = each.began
        search.ended = loss.ended = 2 * back_at - since

        def is_found() -> bool:
            now = time.monotonic()
            if self._was(now, Fault.STALL):
                search.ended = loss.ended = 2 * now - since
            has_settled = self._node.time.between(back_at, now) > limits.VALUE
            return has_settled and self._scraper.page.of_gpu(gpu.index).value(UP) == 1

        await self.until(is_found, f"GPU {gpu.index} is not found again")
        search.ended = loss.ended = min(loss.ended, time.monotonic())

    async def driver_stall(self, _gpu: Gpu, seconds: float) -> None:
        with self._truth.fault_period(Fault.STALL) as period:
            self._set_stall(is_stalled=True)
            await self._wait_out(seconds)
            self._set_stall(is_stalled=False)
        # No worker can start meanwhile.
        self._postpone_recoveries(period.began, Fault.LOSS, *WORKER)

    async def brief_state(self, gpu: Gpu, seconds: float) -> None:
        """Put the GPU in a state that must not become an issue."""
        # The agent may take two states that follow closely for a single long one.
        is_rested = time.monotonic() > gpu.last_state + limits.ISSUE_SHOWS
        brief = _BRIEF + _BRIEF_ON_LINKS * gpu.is_slurms
        self._set_state(gpu, self._random.choice(_HARMLESS + brief * is_rested))
        # The agent's rules go by real time.
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self.is_cut_short:  # noqa: ASYNC110 (a flag is no event)
            await asyncio.sleep(0.05)
        self._set_state(gpu, "none")

    async def lasting_state(self, gpu: Gpu, _seconds: float) -> None:
        """Keep the GPU in a bad state until the agent shows its issue."""
        state = self._random.choice([*_ISSUES]) if self._checks[SHOWS_IN_TIME] else _QUICKEST
        reason = _ISSUES[state]
        # When the present agent was seen to read the GPU.
        spans, agent = list[tuple[float, float]](), self._node.agent
        with self._truth.fault_period(Fault.BAD_STATE, gpu, limits.ISSUE_ENDS) as period:
            period.reason = reason
            self._set_state(gpu, state)
            while not self.is_cut_short:
                began = time.monotonic()
                await asyncio.sleep(0.2)
                samples = self._scraper.page.of_gpu(gpu.index)
                if self._node.agent is not agent:
                    spans, agent = [], self._node.agent
                elif samples.value(UP):
                    spans.append((began, time.monotonic()))
                watched = sum(self._node.time.between(*each) for each in spans)
                if (issue := samples.find(ISSUE, reason=reason)) or watched > limits.ISSUE_SHOWS:
                    self._checks.expect(SHOWS_IN_TIME, issue, reason, samples)
                    break
            self._set_state(gpu, "none")

    def _set_fault(self, gpu: Gpu, fault: str) -> None:
        began = time.monotonic()
        self._node.machine.fault(str(gpu.index), fault or "none")
        gpu.note(began, fault=fault)
        gpu.failures += bool(fault)

    def _set_stall(self, *, is_stalled: bool) -> None:
        began = time.monotonic()
        self._node.machine.fault("node", "stall" if is_stalled else "none")
        for gpu in self._truth.gpus:
            gpu.note(began, is_stalled=is_stalled)

    def _set_state(self, gpu: Gpu, state: str) -> None:
        self._node.machine.fault(str(gpu.index), state)
        gpu.last_state = time.monotonic()
        self._note(f"GPU {gpu.index} is in the state {state}")
